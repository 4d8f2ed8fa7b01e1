//! A stack of projections: one pass that normalises and rounds the rows, then one over the tiles of every matrix.
//!
//! Routed rows are first sorted by expert, so that each matrix meets one run of rows. A plain stack is one such run.

use super::Context;
use super::adapter::{self, Addends};
use super::low_rank::LowRank;
use super::sums::Sums;
use crate::gemm::Left;
use crate::math::{activate, normalize};
use crate::memory::{Aligned, Shared, grown};
use crate::simd::{LANES, Lanes, Simd, vectorized};
use crate::weights::{Rounded, Slot, Weight, Weights};
use lowbeam_plan::stage::{FusedProjections, Projection};
use lowbeam_plan::{Rows, WeightId};
use std::ops::Range;

/// The rows that one task prepares.
pub(super) const PREPARE_ROWS: usize = 4;

/// Lists that keep their memory from step to step.
#[derive(Default)]
pub struct Workspace {
    /// The (expert, output row) of each sorted row.
    order: Vec<(u32, u32)>,
    roundings: Vec<Rounding>,
    jobs: Vec<Job>,
    floats: Aligned,
    rounded: Rounded,
    low_rank: LowRank,
    sums: Sums,
    addends: Addends,
}

/// A run of sorted rows, rounded as `weight` needs them.
struct Rounding {
    rows: Range<usize>,
    weight: WeightId,
    slot: Slot,
}

/// One projection of a run of sorted rows, with a task for each `run` tiles.
struct Job {
    rows: Range<usize>,
    projection: usize,
    main: Operand,
    up: Option<Operand>,
    run: usize,
    first_task: usize,
}

/// A matrix, and the number of what the earlier passes leave for it: a rounding, its low-rank job, or for a
/// [`Weight::Sum`] the first tile of its finished product.
#[derive(Clone, Copy)]
struct Operand {
    weight: WeightId,
    start: usize,
}

/// What a stack needs in all.
#[derive(Default)]
struct Totals {
    products: usize,
    tasks: usize,
}

impl Workspace {
    fn lay_out(
        &mut self,
        stack: &FusedProjections,
        weights: &Weights,
        threads: usize,
        width: impl Fn(&Projection) -> usize,
    ) -> Totals {
        let (mut totals, mut first) = (Totals::default(), 0);
        self.roundings.clear();
        self.jobs.clear();
        self.rounded.clear();
        self.low_rank.clear();
        for run in self.order.chunk_by(|a, b| a.0 == b.0) {
            let (expert, rows, own) = (run[0].0 as usize, first..first + run.len(), self.roundings.len());
            first = rows.end;
            for (projection, spec) in stack.projections.iter().enumerate() {
                let (tiles, mut bytes) = (width(spec).div_ceil(LANES), 0);
                let mut operand = |weight: WeightId| {
                    bytes += weights.get(weight).tile_bytes();
                    let start = match weights.get(weight) {
                        Weight::Tiled(new) => {
                            let suits = |old: &Rounding| matches!(weights.get(old.weight), Weight::Tiled(old) if old.shared_diet().is_some_and(|diet| Some(diet) == new.shared_diet()));
                            self.roundings[own..].iter().position(suits).map(|old| own + old).unwrap_or_else(|| {
                                let slot = self.rounded.reserve(new, rows.len());
                                self.roundings.push(Rounding { rows: rows.clone(), weight, slot });
                                self.roundings.len() - 1
                            })
                        }
                        Weight::LowRank { paths, .. } => {
                            self.low_rank.push(&weights.arena, threads, (weight, paths), &rows)
                        }
                        Weight::Sum { .. } => {
                            totals.products += tiles * rows.len();
                            totals.products - tiles * rows.len()
                        }
                    };
                    Operand { weight, start }
                };
                let (main, up) = (operand(spec.weights[expert]), spec.up.as_ref().map(|up| operand(up[expert])));
                let run = weights.arena.tiles_a_task([tiles, bytes], rows.len(), threads);
                self.jobs.push(Job { rows: rows.clone(), projection, main, up, run, first_task: totals.tasks });
                totals.tasks += tiles.div_ceil(run);
            }
        }
        totals
    }
}

impl<'a, S: Simd> Context<'a, S> {
    /// The LoRAs' work on each run of sorted rows that share an expert and a skill.
    fn adapter_jobs(&self, stack: &FusedProjections, order: &[(u32, u32)]) -> Vec<adapter::Job<'a>> {
        let Self { values, step, skills, .. } = *self;
        let (shape, mut adapted, mut first) = (values.plan.shape(stack.projections[0].out), Vec::new(), 0);
        let skill_of = |row: u32| {
            let token = row as usize / shape.choices.unwrap_or(1);
            step.span_of(if shape.rows == Rows::Tokens { token } else { step.outputs[token] as usize }).skill as usize
        };
        let rows = if step.spans.iter().any(|span| span.skill > 0) { order } else { &[] };
        for run in rows.chunk_by(|a, b| a.0 == b.0 && skill_of(a.1) == skill_of(b.1)) {
            let (rows, (expert, row)) = (first..first + run.len(), run[0]);
            first = rows.end;
            for (side, ids) in stack.weight_lists().enumerate() {
                let adapter =
                    skills[skill_of(row)].as_ref().and_then(|skill| skill.adapters.get(ids.get(expert as usize)?));
                adapted.extend(
                    adapter.into_iter().flat_map(|adapter| adapter::Job { adapter, side, rows: rows.clone() }.split()),
                );
            }
        }
        adapted
    }

    pub fn stack(&mut self, stack: &FusedProjections, work: &mut Workspace) {
        let Self { s, weights, values, .. } = *self;
        let (x, count) = (values.input(stack.x), values.output(stack.projections[0].out).rows);
        let route = stack.route.map(|route| values.input(route));
        let expert =
            |row: usize| route.map_or(0, |route| route.row(row / (route.width / 2))[row % (route.width / 2)] as u32);
        work.order.clear();
        work.order.extend((0..count).map(|row| (expert(row), row as u32)));
        work.order.sort_unstable();
        let totals =
            work.lay_out(stack, weights, self.pool.threads(), |projection| values.plan.shape(projection.out).width);
        let Workspace { order, roundings, jobs, floats, rounded, low_rank, sums, addends } = work;

        // Several output rows read one input row when the input is not yet routed.
        let copies = count / (x.data.len() / x.width);
        let in_place = stack.norm.is_none() && route.is_none();
        let stride = if in_place { x.width } else { x.width.next_multiple_of(LANES) + LANES };
        let floats = floats.take::<f32>(if in_place { 0 } else { count * stride });
        let (shared_floats, filling) = (Shared::new(floats), rounded.filling());
        self.pool.run(count.div_ceil(PREPARE_ROWS), |_, task| {
            for i in task * PREPARE_ROWS..count.min((task + 1) * PREPARE_ROWS) {
                let mut row = x.row(order[i].1 as usize / copies);
                if !in_place {
                    // SAFETY: sorted row `i` belongs to this task.
                    let normalized = unsafe { shared_floats.part(i * stride, x.width) };
                    vectorized!(s, normalize(s, stack.norm.as_ref(), row, normalized));
                    row = normalized;
                }
                let own = &roundings[roundings.partition_point(|rounding| rounding.rows.end <= i)..];
                for rounding in own.iter().take_while(|rounding| rounding.rows.start <= i) {
                    if let Weight::Tiled(tiles) = weights.get(rounding.weight) {
                        // SAFETY: this row of each rounding belongs to this task.
                        unsafe { filling.row(s, tiles, rounding.slot, i - rounding.rows.start, row) };
                    }
                }
            }
        });
        let sorted = Left { data: if in_place { x.data } else { &*floats }, stride, rows: count };

        let adapted = self.adapter_jobs(stack, order);
        addends.make(s, self.pool, &adapted, 2 * stack.projections.len(), sorted);
        low_rank.begin(s, self.pool, weights, sorted);
        grown(&mut sums.products, totals.products).fill([0.0; LANES]);
        for job in jobs.iter().filter(|_| totals.products > 0) {
            let tiles = values.output(stack.projections[job.projection].out).width.div_ceil(LANES);
            for operand in [Some(job.main), job.up].into_iter().flatten() {
                if let Weight::Sum { terms, .. } = weights.get(operand.weight) {
                    let at = operand.start..operand.start + tiles * job.rows.len();
                    let x = sorted.slice(&job.rows);
                    terms
                        .iter()
                        .for_each(|term| sums.add(s, self.pool, weights.arena_of(operand.weight), term, x, at.clone()));
                }
            }
        }

        self.pool.run(totals.tasks, |scratch, task| {
            let job = &jobs[jobs.partition_point(|job| job.first_task <= task) - 1];
            let (spec, task, rows) = (&stack.projections[job.projection], task - job.first_task, job.rows.len());
            let (out, plus) = (values.output(spec.out), spec.plus.map(|plus| values.input(plus)));
            let tiles = task * job.run..out.width.div_ceil(LANES).min((task + 1) * job.run);
            let len = tiles.len() * rows;
            let (main, rest) = scratch.floats.take::<Lanes>(3 * len).split_at_mut(len);
            let (up, spare) = rest.split_at_mut(len);
            for (side, operand, result) in [(0, Some(job.main), &mut *main), (1, job.up, &mut *up)] {
                let Some(Operand { weight, start }) = operand else { continue };
                let (arena, scratch) = (weights.arena_of(weight), &mut scratch.tile);
                match weights.get(weight) {
                    Weight::Tiled(matrix) => {
                        let x = rounded.input(roundings[start].slot, sorted.slice(&job.rows));
                        matrix.multiply(s, arena, tiles.clone(), x, scratch, result);
                    }
                    Weight::LowRank { paths, .. } => {
                        low_rank.finish(s, arena, (start, paths), tiles.clone(), scratch, [result, spare]);
                    }
                    Weight::Sum { .. } => {
                        for (tile, result) in tiles.clone().zip(result.chunks_mut(rows)) {
                            let products = sums.products[start + tile..].iter().step_by(out.width.div_ceil(LANES));
                            result.iter_mut().zip(products).for_each(|(result, product)| *result = *product);
                        }
                    }
                }
                addends.add(2 * job.projection + side, &job.rows, tiles.clone(), result);
            }
            vectorized!(s, {
                for (tile, first) in tiles.zip((0..).step_by(rows)) {
                    let bias = s.read(spec.bias.as_ref().map_or(&[0.0; LANES], |bias| &bias[tile * LANES..]));
                    for (i, &(_, row)) in (first..).zip(&order[job.rows.clone()]) {
                        let mut y = activate(s, spec.activation, s.load(&main[i]) + bias);
                        if job.up.is_some() {
                            y = y * s.load(&up[i]);
                        }
                        if let Some(plus) = plus {
                            y = y + s.read(&plus.row(row as usize)[tile * LANES..]);
                        }
                        // SAFETY: one task has each tile of each row of a projection.
                        s.write(unsafe { out.part(row as usize, tile * LANES, LANES) }, y);
                    }
                }
            })
        });
    }
}
