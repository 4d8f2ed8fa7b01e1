//! A model whose plan has been built.

use crate::Result;
use crate::builder::{ModelBuilder, MtpHead, RopeUse};
use crate::family::{Architecture, Family};
use crate::weights::{Record, Weights};
use lowbeam_plan::Plan;
use std::sync::Arc;

#[derive(Clone)]
pub struct Model {
    pub plan: Plan,
    /// The family's name, which is the same for every format: `llama`, `qwen3_moe`, `gemma3` and so on.
    pub family: String,
    pub layers: usize,
    pub hidden: usize,
    /// The most positions that it was trained for.
    pub context: usize,
    /// What the checkpoint holds and the plan knowingly leaves out, in words.
    pub skipped: Vec<String>,
    pub(crate) origin: Arc<Origin>,
}

/// What was recorded while the plan was built, beyond the plan itself.
pub(crate) struct Origin {
    pub family: &'static Family,
    pub weights: Record,
    pub ropes: Vec<RopeUse>,
}

impl Model {
    /// Runs a family's forward pass to build its plan.
    pub(crate) fn new(
        family: &'static Family,
        architecture: &dyn Architecture,
        weights: Weights,
        mtp_head: MtpHead,
    ) -> Result<Self> {
        let dimensions = architecture.dimensions();
        let mut builder = ModelBuilder::new(dimensions, weights, mtp_head);
        let mut logits = architecture.forward(&mut builder)?;
        if mtp_head == MtpHead::Included {
            logits = architecture.mtp_head(&mut builder)?;
        }
        let (plan, weights, ropes) = builder.finish(logits)?;
        let stretched_context = ropes.iter().map(|used| used.args.stretched_context()).max().unwrap_or(0);
        Ok(Self {
            plan,
            family: family.name.into(),
            layers: dimensions.layers,
            hidden: dimensions.hidden,
            context: dimensions.context.max(stretched_context),
            skipped: Vec::new(),
            origin: Arc::new(Origin { family, weights, ropes }),
        })
    }
}
