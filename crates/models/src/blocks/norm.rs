//! RMSNorm and LayerNorm.

use crate::Result;
use crate::builder::ModelBuilder;
use crate::weights::{Channels, Name, VectorKind};
use lowbeam_plan::{Norm, NormKind, Value};

#[derive(Clone, Copy)]
pub struct NormArgs {
    /// LayerNorm has a bias, and RMSNorm has none.
    pub kind: NormKind,
    pub epsilon: f32,
    pub weight: NormWeight,
}

/// Where a norm's factors come from.
#[derive(Clone, Copy)]
pub enum NormWeight {
    /// A tensor, which the layout may store less 1.
    Usual,
    /// A tensor that every layout stores as it is.
    Plain,
    /// There is no tensor, and every factor is 1.
    Ones,
}

impl NormArgs {
    pub fn rms(epsilon: f64) -> Self {
        Self { kind: NormKind::Rms, epsilon: epsilon as f32, weight: NormWeight::Usual }
    }

    pub fn layer(epsilon: f64) -> Self {
        Self { kind: NormKind::Layer, epsilon: epsilon as f32, weight: NormWeight::Usual }
    }
}

/// Normalises each run of `len` numbers, which is a whole row or one head.
pub fn norm(model: &mut ModelBuilder, x: Value, name: Name, len: usize, args: NormArgs) -> Result<Value> {
    let weight = match args.weight {
        NormWeight::Usual => model.weights.norm_weight(name, len)?,
        NormWeight::Plain => model.weights.vector(name, VectorKind::PlainNormWeight, len, Channels::Plain)?,
        NormWeight::Ones => vec![1.0; len].into(),
    };
    let bias = match args.kind {
        NormKind::Layer => Some(model.weights.norm_bias(name, len)?),
        NormKind::Rms => None,
    };
    model.plan.norm(x, Norm { kind: args.kind, weight, bias, epsilon: args.epsilon })
}
