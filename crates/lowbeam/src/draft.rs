//! Who guesses the next tokens.

use crate::{Error, ErrorKind, ModelFiles, Result, Tokenizer, error::OrKind};
use lowbeam_engine::Drafting;
use lowbeam_models::Model;
use lowbeam_plan::{Backend, Op, Plan, RowCosts};
use std::{convert::Infallible, path::PathBuf, str::FromStr};

/// What a drafter's step costs beyond reading its weights, as a share of the model's.
const STEP_OVERHEAD: f32 = 0.03;
/// The share of a further row's experts that no row before it has read.
const NEW_EXPERTS: f32 = 0.7;

/// Who guesses the next tokens, so that one step can verify several. Guesses change the speed and not the answer, and
/// stop where they do not pay. It parses from `auto`, `off`, `lookup`, `mtp`, or a model's path or hub name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// `Lookup`, and also `Mtp` if the model can.
    #[default]
    Auto,
    /// Nobody.
    Off,
    /// The text so far, where it repeats.
    Lookup,
    /// The model's own multi-token prediction head.
    Mtp,
    /// A smaller model with the same tokenizer.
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
    /// The model, with its head if that is to draft.
    pub(crate) fn build(&self, files: &ModelFiles, notes: &mut Vec<String>) -> Result<Model> {
        let plain = files.build()?;
        if !matches!(self, Self::Auto | Self::Mtp) {
            return Ok(plain);
        }
        match (lowbeam_models::build_with_head(&files.checkpoint), self) {
            (Ok(model), _) => Ok(model.unwrap_or(plain)),
            (Err(cause), Self::Mtp) => {
                Err(format!("the multi-token prediction head is unusable: {cause}")).or_kind(ErrorKind::Model)
            }
            (Err(cause), _) => {
                notes.push(format!("only lookup drafts, since the multi-token prediction head is unusable: {cause}"));
                Ok(plain)
            }
        }
    }

    /// The costs, with no drafter yet. `other` is the plan of a draft model.
    pub(crate) fn costs(&self, backend: &dyn Backend, plan: &Plan, other: Option<&Plan>) -> Result<Drafting> {
        if *self == Self::Mtp && plan.mtp_head().is_none() {
            return Err(Error::new(
                ErrorKind::InvalidOption,
                "the model has no multi-token prediction head; draft by lookup",
            ));
        }
        let of_experts = |node: &lowbeam_plan::Node| match &node.op {
            Op::Experts { weights, .. } => {
                plan.weights()[weights[0].0].stored_bytes() * node.shape.choices.unwrap_or(1)
            }
            _ => 0,
        };
        let RowCosts { fixed, per_row } = backend.row_costs();
        let share = |bytes: usize| bytes as f32 / plan.bytes_per_token() as f32;
        Ok(Drafting {
            lookup: matches!(self, Self::Auto | Self::Lookup),
            drafter: None,
            row_costs: RowCosts {
                fixed,
                per_row: per_row.max(NEW_EXPERTS * share(plan.nodes().iter().map(of_experts).sum())),
            },
            drafter_cost: STEP_OVERHEAD + share(other.map_or(plan.draft_bytes(), Plan::bytes_per_token)),
        })
    }
}

/// A draft model with other tokens would only ever be wrong.
pub(crate) fn check_tokens(own: &Result<Tokenizer>, other: &ModelFiles, vocabulary: usize) -> Result<()> {
    let (Ok(own), Ok(other)) = (own, other.tokenizer()) else { return Ok(()) };
    let differ = (0..vocabulary as u32).filter(|&id| own.bytes(id) != other.bytes(id)).count();
    if differ > vocabulary / 20 {
        let message =
            format!("the draft model differs in {differ} of its tokens; choose one with the model's tokenizer");
        return Err(Error::new(ErrorKind::InvalidOption, message));
    }
    Ok(())
}
