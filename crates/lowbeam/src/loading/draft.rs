//! Speculative decoding: where draft tokens come from, and what they are expected to cost.

use crate::{
    error::{Error, ErrorKind, Result},
    files::{ModelFiles, PlannedModel},
    text::Tokenizer,
};
use lowbeam_engine::Drafting;
use lowbeam_models::vision::ImageInput;
use lowbeam_plan::{Backend, Op, Plan, RowCosts};
use std::{convert::Infallible, path::PathBuf, str::FromStr};

/// What a drafter's step costs beyond reading its weights, as a share of a step of the target model.
const DRAFTER_STEP_OVERHEAD: f32 = 0.03;
/// In a MoE model, the share of a further row's experts that no row before it in the step has read.
const NEW_EXPERT_SHARE: f32 = 0.7;
/// A draft model's vocabulary may differ from the target's in one token out of so many, such as in its control tokens.
const TOKENS_PER_TOLERATED_DIFFERENCE: usize = 20;

/// Where speculative decoding gets the draft tokens that one step verifies together. Drafts change the speed and not
/// the answer, and stop where they do not pay. It parses from `auto`, `off`, `lookup`, `mtp`, or a model's path or hub
/// name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// `Lookup`, and also `Mtp` if the model can.
    #[default]
    Auto,
    /// No speculative decoding.
    Off,
    /// Prompt lookup: the text so far, where its n-grams repeat.
    Lookup,
    /// The model's own multi-token prediction (MTP) head.
    Mtp,
    /// A draft model: a smaller one with the same tokenizer.
    Model(PathBuf),
}

impl FromStr for Draft {
    type Err = Infallible;

    fn from_str(text: &str) -> std::result::Result<Self, Infallible> {
        Ok(match text {
            "auto" => Self::Auto,
            "off" => Self::Off,
            "lookup" => Self::Lookup,
            "mtp" => Self::Mtp,
            source => Self::Model(source.into()),
        })
    }
}

impl Draft {
    /// Builds the plan of the target model, with its MTP head if that is to draft.
    pub(super) fn build_target(
        &self,
        files: &ModelFiles,
        images: Option<ImageInput>,
        notes: &mut Vec<String>,
    ) -> Result<PlannedModel> {
        // This comes first so that a fault of the model itself is not blamed on the head.
        let without_head = files.build(images)?;
        if !matches!(self, Self::Auto | Self::Mtp) {
            return Ok(without_head);
        }
        match files.build_with_mtp_head(images) {
            Ok(with_head) => Ok(with_head.unwrap_or(without_head)),
            Err(cause) if *self == Self::Mtp => {
                Err(Error::new(ErrorKind::Model, format!("the multi-token prediction head is unusable: {cause}")))
            }
            Err(cause) => {
                notes.push(format!("only lookup drafts, since the multi-token prediction head is unusable: {cause}"));
                Ok(without_head)
            }
        }
    }

    /// The engine's settings for drafting, with no drafter yet. Costs are shares of one decode step of `target`, which
    /// is bound by memory bandwidth, so they follow from the bytes that are read.
    pub(super) fn drafting(&self, backend: &dyn Backend, target: &Plan, draft: Option<&Plan>) -> Result<Drafting> {
        if *self == Self::Mtp && target.mtp_head().is_none() {
            return Err(Error::invalid_option("the model has no multi-token prediction head; draft by lookup"));
        }
        let share_of_step = |bytes: usize| bytes as f32 / target.bytes_per_token() as f32;
        let RowCosts { fixed, per_row } = backend.row_costs();
        let new_experts_cost = NEW_EXPERT_SHARE * share_of_step(expert_bytes_per_token(target));
        let drafter_bytes = draft.map_or(target.draft_bytes(), Plan::bytes_per_token);
        Ok(Drafting {
            lookup: matches!(self, Self::Auto | Self::Lookup),
            drafter: None,
            row_costs: RowCosts { fixed, per_row: per_row.max(new_experts_cost) },
            drafter_cost: DRAFTER_STEP_OVERHEAD + share_of_step(drafter_bytes),
        })
    }
}

/// The bytes of the routed experts that one token reads. It is 0 for a dense model.
fn expert_bytes_per_token(plan: &Plan) -> usize {
    let mut bytes = 0;
    for node in plan.nodes() {
        if let Op::Experts { weights, .. } = &node.op
            && !plan.is_matmul_by_head(&node.op)
        {
            // All experts of an op have the same size.
            let expert_bytes = plan.weights()[weights[0].0].stored_bytes();
            bytes += expert_bytes * node.shape.choices.unwrap_or(1);
        }
    }
    bytes
}

/// Refuses a draft model with another vocabulary, whose drafts would all be rejected. One with no tokenizer passes.
pub(super) fn check_same_vocabulary(target: &Tokenizer, draft_files: &ModelFiles, vocabulary: usize) -> Result<()> {
    let Ok(draft) = draft_files.tokenizer() else { return Ok(()) };
    let differing = (0..vocabulary as u32).filter(|&id| target.bytes(id) != draft.bytes(id)).count();
    if differing > vocabulary / TOKENS_PER_TOLERATED_DIFFERENCE {
        return Err(Error::invalid_option(format!(
            "the draft model differs in {differing} of its tokens; choose one with the model's tokenizer"
        )));
    }
    Ok(())
}
