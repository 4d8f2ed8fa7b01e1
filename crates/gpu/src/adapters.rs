//! LoRAs: a skill's as one run of bytes, and the two launches that make a stack's addends. `adapters.cuh` has the layout.

use crate::lower::{Lowering, Scratch};
use crate::model::Loaded;
use half::f16;
use lowbeam_kernels::{MAX_PARTS, Spec};
use lowbeam_plan::stage::{Stack, Stage};
use lowbeam_plan::{Adapter, Result, Skill};
use rayon::prelude::*;
use std::collections::BTreeMap;

/// The greatest rank for each side of a stack that has an adapter, by the side's first entry.
pub type Ranks = BTreeMap<usize, usize>;

/// A side's number, its first entry, and its rank.
type Side = (usize, usize, usize);

/// Empty if the skill has no adapters.
pub fn pack(skill: &Skill, stages: &[Loaded]) -> Result<(Vec<[u32; 4]>, Ranks)> {
    let (mut ranks, mut all) = (Ranks::new(), Vec::new());
    for loaded in stages {
        let Stage::Stack(stack) = &loaded.stage else { continue };
        for ids in stack.sides() {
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
fn pack_one(adapter: &Adapter) -> Result<(usize, f32, [Vec<[u32; 4]>; 2])> {
    let (rank, cols, rows, values) = (adapter.rank(), adapter.down.cols(), adapter.up.rows(), adapter.values()?);
    let peaks = values.each_ref().map(|values| values.iter().fold(1e-15, |peak: f32, x| peak.max(x.abs())));
    let scales = peaks.map(|peak| peak.log2().floor().exp2());
    let unit = |which: usize, row: &[f32], first: usize| -> [u32; 4] {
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

impl Lowering<'_> {
    /// Fills `addends` for the stack's sides that some loaded skill adapts.
    pub fn adapt(&mut self, stack: &Stack, loaded: &Loaded) -> Result<()> {
        let (mut entry, mut sides) = (loaded.first_entry, Vec::<Side>::new());
        for (side, ids) in stack.sides().enumerate().filter(|(_, ids)| self.adapted && !ids.is_empty()) {
            sides.extend(self.model.ranks.get(&entry).map(|&rank| (side, entry, rank)));
            entry += ids.len();
        }
        self.addends.clear();
        sides.chunks(MAX_PARTS).try_for_each(|sides| self.adapt_sides(stack, loaded, sides))
    }

    fn adapt_sides(&mut self, stack: &Stack, loaded: &Loaded, sides: &[Side]) -> Result<()> {
        let (plan, (tokens, count)) = (self.plan, self.rows(stack.x));
        let (input, choices) = (plan.shape(stack.x), plan.shape(stack.projections[0].out).choices.unwrap_or(1));
        let (rows, rank) = (tokens * choices, sides.iter().map(|side| side.2).max().unwrap_or(0));
        let (middle, mut outputs) = (self.scratch(Scratch::Middle, 4 * rows * sides.len() * rank), Vec::new());
        for &(side, entry, _) in sides {
            let width = plan.shape(stack.projections[side / 2].out).width;
            outputs.push((self.scratch(Scratch::Addends(side), 4 * rows * width), [entry, width]));
            self.addends.insert(side, outputs[outputs.len() - 1].0);
        }
        let args = |lowering: &Self, block: usize| {
            let args = lowering.args().addresses([lowering.address(stack.x), lowering.optional(stack.route), middle]);
            let counts = [input.width, count, choices / input.choices.unwrap_or(1), choices, rank, block];
            let args = args.counts(counts).norm(loaded.norms[0]);
            outputs.iter().fold(args, |args, &(out, counts)| args.addresses([out]).counts(counts))
        };
        // A block of CUDA's keeps its weights for as long as its rows share them.
        let [shrunk, expanded] = match self.target.wgsl {
            Some(_) => [1, 1],
            None => [rows.div_ceil(64).min(16), rows.div_ceil(64).clamp(4, 32)],
        };
        let spec = Spec::Shrink { width: input.width, norm: loaded.norms[0].map(|norm| norm.kind) };
        self.launch("LoRA down", spec, args(self, shrunk), |_| [rows.div_ceil(shrunk), rank / 4, sides.len()])?;
        let widest = outputs.iter().map(|(_, [_, width])| *width).max().unwrap_or(0);
        self.launch("LoRA up", Spec::Expand, args(self, expanded), |s| {
            [rows.div_ceil(expanded), widest.div_ceil(s.threads), sides.len()]
        })
    }
}
