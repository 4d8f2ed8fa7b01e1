//! LoRAs: a skill's as one run of bytes, and the two launches that make a stack's addends. `adapters.cuh` has the layout.

use crate::kernel::args::{LoraArgs, LoraSideArgs, NormArgs};
use crate::kernel::{MAX_PARTS, Spec};
use crate::lower::{Lowering, Scratch};
use crate::model::Loaded;
use half::f16;
use lowbeam_plan::stage::{FusedProjections, Stage};
use lowbeam_plan::{Adapter, Result, Skill};
use rayon::prelude::*;
use std::collections::BTreeMap;

/// The greatest rank for each side of a stack that has an adapter, by the side's first entry.
pub type Ranks = BTreeMap<usize, usize>;

/// A side's number, its first entry, and its rank.
type Side = (usize, usize, usize);

/// What a kernel loads at once.
type Unit = [u32; 4];

/// Empty if the skill has no adapters.
pub fn pack(skill: &Skill, stages: &[Loaded]) -> Result<(Vec<Unit>, Ranks)> {
    let (mut ranks, mut all) = (Ranks::new(), Vec::new());
    for loaded in stages {
        let Stage::Projections(stack) = &loaded.stage else { continue };
        for ids in stack.weight_lists() {
            let adapters = ids.iter().map(|id| skill.adapters().get(id));
            let rank = adapters.clone().flatten().map(Adapter::rank).max();
            ranks.extend(rank.map(|rank| (all.len(), rank.next_multiple_of(8))));
            all.extend(adapters);
        }
    }
    let packed: Vec<_> = all.par_iter().map(|adapter| adapter.map(pack_one).transpose()).collect::<Result<_>>()?;
    let mut units = vec![[0; 4]; if ranks.is_empty() { 0 } else { all.len() }];
    for (entry, (rank, factor, [down, up])) in packed.into_iter().enumerate().filter_map(|(at, own)| Some((at, own?))) {
        units[entry] = [units.len() as u32, (units.len() + down.len()) as u32, rank as u32, factor.to_bits()];
        units.extend(down.into_iter().chain(up));
    }
    Ok((units, ranks))
}

/// The padded rank, what undoes the scaling of both matrices to the middle of f16's range, and those.
fn pack_one(adapter: &Adapter) -> Result<(usize, f32, [Vec<Unit>; 2])> {
    let (rank, cols, rows, values) = (adapter.rank(), adapter.down.cols(), adapter.up.rows(), adapter.values()?);
    let peaks = values.each_ref().map(|values| values.iter().fold(1e-15, |peak: f32, x| peak.max(x.abs())));
    let scales = peaks.map(|peak| peak.log2().floor().exp2());
    let unit = |which: usize, row: &[f32], first: usize| -> Unit {
        let halves: [f16; 8] =
            std::array::from_fn(|i| f16::from_f32(row.get(first + i).unwrap_or(&0.0) / scales[which]));
        bytemuck::cast(halves)
    };
    let (padded, unit) = (rank.next_multiple_of(8), &unit);
    let mut down: Vec<_> =
        values[0].chunks(cols).flat_map(|row| (0..cols).step_by(8).map(move |c| unit(0, row, c))).collect();
    down.resize(padded * cols.div_ceil(8), [0; 4]);
    let up = (0..padded / 8 * rows).map(|at| unit(1, &values[1][at % rows * rank..][..rank], at / rows * 8)).collect();
    Ok((padded, scales[0] * scales[1], [down, up]))
}

/// A stack's sides that `shrink` has been launched for.
pub struct Shrunk {
    /// Each one's addends, first entry and width.
    sides: Vec<(u64, [usize; 2])>,
    middle: u64,
    rank: usize,
    norm: NormArgs,
}

impl Lowering<'_> {
    /// Begins to fill `addends` for the stack's sides that some loaded skill adapts. [`Self::expand`] ends that.
    pub fn shrink(&mut self, stack: &FusedProjections, loaded: &Loaded) -> Result<()> {
        let (mut entry, mut sides) = (loaded.first_entry, Vec::<Side>::new());
        for (side, ids) in stack.weight_lists().enumerate().filter(|(_, ids)| self.adapted && !ids.is_empty()) {
            sides.extend(self.model.ranks.get(&entry).map(|&rank| (side, entry, rank)));
            entry += ids.len();
        }
        self.addends.clear();
        let (plan, rows, norm) = (self.plan, self.adapted_rows(stack), loaded.norms[0]);
        for sides in sides.chunks(MAX_PARTS) {
            self.expand(stack)?;
            let rank = sides.iter().map(|side| side.2).max().unwrap_or(0);
            let middle = self.scratch(Scratch::Middle, 4 * rows * sides.len() * rank);
            let mut shrunk = Shrunk { sides: Vec::new(), middle, rank, norm };
            for &(side, entry, _) in sides {
                let width = plan.shape(stack.projections[side / 2].out).width;
                let addends = self.scratch(Scratch::Addends(side), 4 * rows * width);
                shrunk.sides.push((addends, [entry, width]));
                self.addends.insert(side, addends);
            }
            // A block of CUDA's keeps its weights for as long as its rows share them.
            let block = if self.target.wgsl_features().is_some() { 1 } else { rows.div_ceil(64).min(16) };
            let (width, args) = (plan.shape(stack.x).width, self.adapter_args(stack, &shrunk, block));
            let spec = Spec::Shrink { width, norm: norm.compiled_kind() };
            self.launch(format!("LoRA down {}x{width}", sides.len() * rank), spec, args, |_| {
                [rows.div_ceil(block), rank / 4, sides.len()]
            })?;
            self.shrunk = Some(shrunk);
        }
        Ok(())
    }

    pub fn expand(&mut self, stack: &FusedProjections) -> Result<()> {
        let Some(shrunk) = self.shrunk.take() else { return Ok(()) };
        let (rows, widths) = (self.adapted_rows(stack), shrunk.sides.iter().map(|(_, [_, width])| *width));
        let [block, columns] =
            if self.target.wgsl_features().is_some() { [1, 1] } else { [rows.div_ceil(32).clamp(4, 32), 4] };
        let (name, widest) = (format!("LoRA up {}", widths.clone().sum::<usize>()), widths.max().unwrap_or(0));
        self.launch(name, Spec::Expand, self.adapter_args(stack, &shrunk, block), |s| {
            [rows.div_ceil(block), widest.div_ceil(columns * s.threads), shrunk.sides.len()]
        })
    }

    fn adapted_rows(&self, stack: &FusedProjections) -> usize {
        self.rows(stack.x).0 * self.plan.shape(stack.projections[0].out).choices.unwrap_or(1)
    }

    fn adapter_args(&self, stack: &FusedProjections, shrunk: &Shrunk, block: usize) -> LoraArgs {
        let (input, choices) =
            (self.plan.shape(stack.x), self.plan.shape(stack.projections[0].out).choices.unwrap_or(1));
        let mut sides = [LoraSideArgs::default(); MAX_PARTS];
        for (side, &(out, [entry, rows])) in sides.iter_mut().zip(&shrunk.sides) {
            *side = LoraSideArgs { out, entry, rows };
        }
        LoraArgs {
            batch: self.batch(),
            x: self.address(stack.x),
            route: self.optional(stack.route),
            middle: shrunk.middle,
            width: input.width,
            count_index: self.rows(stack.x).1,
            copies: choices / input.choices.unwrap_or(1),
            choices,
            rank: shrunk.rank,
            block_rows: block,
            norm: shrunk.norm,
            sides,
        }
    }
}
