//! RMSNorm and LayerNorm.

use crate::Result;
use crate::builder::ModelBuilder;
use crate::weights::Name;
use lowbeam_plan::{Norm, NormKind, Value};

#[derive(Clone, Copy)]
pub struct NormArgs {
    /// LayerNorm has a bias, and RMSNorm has none.
    pub kind: NormKind,
    pub epsilon: f32,
}

impl NormArgs {
    pub fn rms(epsilon: f64) -> Self {
        Self { kind: NormKind::Rms, epsilon: epsilon as f32 }
    }

    pub fn layer(epsilon: f64) -> Self {
        Self { kind: NormKind::Layer, epsilon: epsilon as f32 }
    }
}

/// Normalises each run of `len` numbers, which is a whole row or one head.
pub fn norm(model: &mut ModelBuilder, x: Value, name: Name, len: usize, args: NormArgs) -> Result<Value> {
    let weight = model.weights.norm_weight(name, len)?;
    let bias = match args.kind {
        NormKind::Layer => Some(model.weights.norm_bias(name, len)?),
        NormKind::Rms => None,
    };
    model.plan.norm(x, Norm { kind: args.kind, weight, bias, epsilon: args.epsilon })
}
