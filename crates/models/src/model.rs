//! A model whose plan has been built.

use crate::Result;
use crate::builder::{ModelBuilder, MtpHead, RopeUse};
use crate::encoder::Encoder;
use crate::family::{Architecture, Family};
use crate::rope::RopeArgs;
use crate::vision::ImageInput;
use crate::weights::{Record, Weights};
use lowbeam_error::ensure;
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
    /// With LongRoPE, the longest context that the plan is for, unless it is [fitted](Self::fit_to_context) to more.
    pub short_context: Option<usize>,
    /// The context that the plan has been fitted to, which is 0 at first.
    pub fitted_context: usize,
    /// What the checkpoint holds and the plan knowingly leaves out, in words.
    pub skipped: Vec<String>,
    /// This is present if the model embeds or reranks. The plan's output is then its last hidden states.
    pub encoder: Option<Encoder>,
    /// How the plan takes images, if it was built for a vision tower.
    pub images: Option<ImageInput>,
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
        images: Option<ImageInput>,
    ) -> Result<Self> {
        let dimensions = architecture.dimensions();
        let mut builder = ModelBuilder::new(dimensions, weights, mtp_head);
        builder.images = images;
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
            short_context: ropes.iter().find_map(|used| Some(used.args.long.as_ref()?.original_context)),
            fitted_context: 0,
            skipped: Vec::new(),
            encoder: None,
            images,
            origin: Arc::new(Origin { family, weights, ropes }),
        })
    }

    /// Gives LongRoPE its long divisors if the context needs them. Cached keys cannot be rotated anew, so the choice
    /// holds for sequences of every length.
    pub fn fit_to_context(&mut self, context: usize) -> Result<()> {
        ensure!(self.fitted_context == 0, "a model can be fitted to a context only once");
        self.fitted_context = context;
        for RopeUse { args, rope } in &self.origin.ropes {
            if let Some(long) = args.long.as_ref().filter(|long| context > long.original_context) {
                let stretched = RopeArgs { divisors: Some(long.divisors.clone()), ..args.clone() };
                self.plan.replace_frequencies(rope, &stretched.build(rope.head_dim)?.frequencies)?;
            }
        }
        Ok(())
    }
}
