//! Lowers the LoRA adapters of fused projections to two launches. Each row uses its own span's adapters.
//!
//! `shrink` multiplies the normalised input by the adapters' `down`, and `expand` multiplies that by their `up`. The
//! results are the *addends*, which the matmul adds to its own before the epilogue. A *side* is one of the stage's
//! [weight lists](FusedProjections::weight_lists): a projection's matrix or its up, or all experts' of either.

use crate::kernel::args::{LoraArgs, LoraSideArgs, NormArgs};
use crate::kernel::{MAX_PARTS, Spec};
use crate::load::LoadedStage;
use crate::lower::context::Lowering;
use crate::lower::launch::Scratch;
use lowbeam_plan::Result;
use lowbeam_plan::stage::FusedProjections;
use std::collections::HashMap;

/// The ranks that a block of `shrink` computes.
const SHRINK_BLOCK_RANKS: usize = 4;

/// The LoRA launches of one stage.
pub struct Lora<'a> {
    fused: &'a FusedProjections,
    norm: NormArgs,
    /// The address of each side's addends, by the side's index.
    addends: HashMap<usize, u64>,
    /// What `expand` has yet to be launched for.
    pending: Option<Shrunk>,
}

/// A side that some loaded skill adapts.
struct AdaptedSide {
    index: usize,
    /// Its first entry in a skill's table of adapters.
    entry: usize,
    /// The greatest rank that any loaded skill has for it.
    rank: usize,
}

/// The sides of one launch of `shrink`.
struct Shrunk {
    sides: Vec<LoraSideArgs>,
    /// The address of its results.
    low_rank: u64,
    /// The greatest rank among the sides.
    rank: usize,
}

impl<'a> Lora<'a> {
    /// Launches `shrink`, if the step has adapters for this stage. The addends are ready once [`expand`](Self::expand)
    /// has been called.
    pub fn shrink(lowering: &mut Lowering, loaded: &LoadedStage, fused: &'a FusedProjections) -> Result<Self> {
        let mut lora = Self { fused, norm: loaded.norm, addends: HashMap::new(), pending: None };
        if lowering.has_lora {
            for sides in adapted_sides(lowering, loaded, fused).chunks(MAX_PARTS) {
                // Each launch of `shrink` writes the same scratch memory, so the one before must be expanded first.
                lora.expand(lowering)?;
                lora.launch_shrink(lowering, sides)?;
            }
        }
        Ok(lora)
    }

    /// Launches `expand`, unless that has been done or there is nothing to expand.
    pub fn expand(&mut self, lowering: &mut Lowering) -> Result<()> {
        let Some(shrunk) = self.pending.take() else { return Ok(()) };
        let profile = lowering.profile();
        let rows = self.rows(lowering);
        let block_rows = profile.expand_block_rows(rows);
        let widths = shrunk.sides.iter().map(|side| side.rows);
        let name = format!("LoRA up {}", widths.clone().sum::<usize>());
        let widest = widths.max().unwrap_or(0);
        let args = self.args(lowering, &shrunk, block_rows);
        lowering.launch(name, Spec::Expand, args, |schedule| {
            let block_cols = profile.expand_thread_cols * schedule.threads;
            [rows.div_ceil(block_rows), widest.div_ceil(block_cols), shrunk.sides.len()]
        })
    }

    pub fn has_addends(&self) -> bool {
        !self.addends.is_empty()
    }

    /// The address of a side's addends, if it has any.
    pub fn addends(&self, side: usize) -> Option<u64> {
        self.addends.get(&side).copied()
    }

    fn launch_shrink(&mut self, lowering: &mut Lowering, sides: &[AdaptedSide]) -> Result<()> {
        let rows = self.rows(lowering);
        let rank = sides.iter().map(|side| side.rank).max().unwrap_or(0);
        let low_rank = lowering.scratch_numbers(Scratch::LowRank, rows * sides.len() * rank);
        let mut shrunk = Shrunk { sides: Vec::new(), low_rank, rank };
        for side in sides {
            let out_width = lowering.plan.shape(self.fused.projections[side.index / 2].out).width;
            let addends = lowering.scratch_numbers(Scratch::LoraAddends(side.index), rows * out_width);
            shrunk.sides.push(LoraSideArgs { out: addends, entry: side.entry, rows: out_width });
            self.addends.insert(side.index, addends);
        }

        let block_rows = lowering.profile().shrink_block_rows(rows);
        let width = lowering.plan.shape(self.fused.x).width;
        let name = format!("LoRA down {}x{width}", sides.len() * rank);
        let spec = Spec::Shrink { width, norm: self.norm.compiled_kind() };
        let args = self.args(lowering, &shrunk, block_rows);
        lowering.launch(name, spec, args, |_| [rows.div_ceil(block_rows), rank / SHRINK_BLOCK_RANKS, sides.len()])?;
        self.pending = Some(shrunk);
        Ok(())
    }

    /// The rows of results that each token has: one for each of its experts, or 1.
    fn choices(&self, lowering: &Lowering) -> usize {
        lowering.plan.shape(self.fused.projections[0].out).choices.unwrap_or(1)
    }

    /// The most rows of results in this bucket.
    fn rows(&self, lowering: &Lowering) -> usize {
        lowering.tokens(self.fused.x) * self.choices(lowering)
    }

    /// Both kernels take the same arguments.
    fn args(&self, lowering: &Lowering, shrunk: &Shrunk, block_rows: usize) -> LoraArgs {
        let input = lowering.plan.shape(self.fused.x);
        let choices = self.choices(lowering);
        let mut sides = [LoraSideArgs::default(); MAX_PARTS];
        sides[..shrunk.sides.len()].copy_from_slice(&shrunk.sides);
        LoraArgs {
            batch: lowering.batch(),
            x: lowering.address(self.fused.x),
            route: lowering.address_or_null(self.fused.route),
            middle: shrunk.low_rank,
            width: input.width,
            count_index: lowering.count_index(self.fused.x),
            copies: choices / input.choices.unwrap_or(1),
            choices,
            rank: shrunk.rank,
            block_rows,
            norm: self.norm,
            sides,
        }
    }
}

fn adapted_sides(lowering: &Lowering, loaded: &LoadedStage, fused: &FusedProjections) -> Vec<AdaptedSide> {
    let mut sides = Vec::new();
    let mut entry = loaded.first_lora_entry;
    for (index, matrices) in fused.weight_lists().enumerate() {
        // An empty list has no entry of its own, and must not take the next list's.
        if !matrices.is_empty()
            && let Some(&rank) = lowering.model.lora_ranks.get(&entry)
        {
            sides.push(AdaptedSide { index, entry, rank });
        }
        entry += matrices.len();
    }
    sides
}
