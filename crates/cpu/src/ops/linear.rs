//! A stack of projections: one pass that normalises and rounds the rows, then one over the tiles of every matrix.
//!
//! Routed rows are first sorted by expert, so that each matrix meets one run of rows. A plain stack is one such run.

use super::{Context, Scratch};
use crate::gemm::Left;
use crate::math::{activate, normalize};
use crate::memory::{Aligned, Shared, grown};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd, vectorized};
use crate::weights::{Arena, Block, Input, Term, Tiles, Weight, Weights};
use lowbeam_plan::WeightId;
use lowbeam_plan::stage::{Projection, Stack};
use std::ops::Range;

/// The rows that one task prepares.
const PREPARE_ROWS: usize = 4;

/// Lists that keep their memory from step to step.
#[derive(Default)]
pub struct Workspace {
    /// The (expert, output row) of each sorted row.
    order: Vec<(u32, u32)>,
    roundings: Vec<Rounding>,
    jobs: Vec<Job>,
    floats: Aligned,
    blocks: Vec<Block>,
    sums: Sums,
}

/// A run of sorted rows, rounded as `weight` needs them, from `blocks[start]` on.
struct Rounding {
    rows: Range<usize>,
    weight: WeightId,
    start: usize,
}

/// One projection of a run of sorted rows, with a task for each tile.
struct Job {
    rows: Range<usize>,
    projection: usize,
    main: Operand,
    up: Option<Operand>,
    first_task: usize,
}

/// A matrix, and where its input starts in the blocks or, for a [`Weight::Sum`], where its finished product does.
#[derive(Clone, Copy)]
struct Operand {
    weight: WeightId,
    start: usize,
}

/// What a stack needs in all.
#[derive(Default)]
struct Totals {
    blocks: usize,
    products: usize,
    tasks: usize,
}

impl Workspace {
    fn lay_out(&mut self, stack: &Stack, weights: &Weights, width: impl Fn(&Projection) -> usize) -> Totals {
        let (mut totals, mut first) = (Totals::default(), 0);
        self.roundings.clear();
        self.jobs.clear();
        for run in self.order.chunk_by(|a, b| a.0 == b.0) {
            let (expert, rows, own) = (run[0].0 as usize, first..first + run.len(), self.roundings.len());
            first = rows.end;
            for (projection, spec) in stack.projections.iter().enumerate() {
                let (first_task, tiles) = (totals.tasks, width(spec).div_ceil(LANES));
                totals.tasks += tiles;
                let mut operand = |weight: WeightId| {
                    let take = |total: &mut usize, each: usize| std::mem::replace(total, *total + each * rows.len());
                    let Weight::Tiled(new) = weights.get(weight) else {
                        return Operand { weight, start: take(&mut totals.products, tiles) };
                    };
                    let suits = |old: &&Rounding| matches!(weights.get(old.weight), Weight::Tiled(old) if old.shared_diet().is_some_and(|diet| Some(diet) == new.shared_diet()));
                    let start = self.roundings[own..].iter().find(suits).map(|old| old.start).unwrap_or_else(|| {
                        self.roundings.push(Rounding { rows: rows.clone(), weight, start: totals.blocks });
                        take(&mut totals.blocks, new.blocks())
                    });
                    Operand { weight, start }
                };
                let (main, up) = (operand(spec.weights[expert]), spec.up.as_ref().map(|up| operand(up[expert])));
                self.jobs.push(Job { rows: rows.clone(), projection, main, up, first_task });
            }
        }
        totals
    }
}

impl<S: Simd> Context<'_, S> {
    pub fn stack(&mut self, stack: &Stack, work: &mut Workspace) {
        let Self { s, weights, values, .. } = *self;
        let (x, count) = (values.input(stack.x), values.output(stack.projections[0].out).rows);
        let route = stack.route.map(|route| values.input(route));
        let expert =
            |row: usize| route.map_or(0, |route| route.row(row / (route.width / 2))[row % (route.width / 2)] as u32);
        work.order.clear();
        work.order.extend((0..count).map(|row| (expert(row), row as u32)));
        work.order.sort_unstable();
        let totals = work.lay_out(stack, weights, |projection| values.plan.shape(projection.out).width);
        let Workspace { order, roundings, jobs, floats, blocks, sums } = work;

        // Several output rows read one input row when the input is not yet routed.
        let copies = count / (x.data.len() / x.width);
        let in_place = stack.norm.is_none() && route.is_none();
        let stride = if in_place { x.width } else { x.width.next_multiple_of(LANES) + LANES };
        let (floats, blocks) =
            (floats.take::<f32>(if in_place { 0 } else { count * stride }), grown(blocks, totals.blocks));
        let (shared_floats, shared_blocks) = (Shared::new(floats), Shared::new(blocks));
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
                        let start = rounding.start + (i - rounding.rows.start) * tiles.blocks();
                        // SAFETY: roundings do not overlap, and within each this row belongs to this task.
                        tiles.quantize(s, row, unsafe { shared_blocks.part(start, tiles.blocks()) });
                    }
                }
            }
        });
        let (floats, blocks) = (if in_place { x.data } else { &*floats }, &*blocks);
        let left = |rows: &Range<usize>| Left { data: &floats[rows.start * stride..], stride, rows: rows.len() };

        grown(&mut sums.products, totals.products).fill([0.0; LANES]);
        for job in jobs.iter().filter(|_| totals.products > 0) {
            let tiles = values.output(stack.projections[job.projection].out).width.div_ceil(LANES);
            for operand in [Some(job.main), job.up].into_iter().flatten() {
                if let Weight::Sum { terms, .. } = weights.get(operand.weight) {
                    let at = operand.start..operand.start + tiles * job.rows.len();
                    terms
                        .iter()
                        .for_each(|term| sums.add(s, self.pool, &weights.arena, term, left(&job.rows), at.clone()));
                }
            }
        }

        self.pool.run(totals.tasks, |scratch, task| {
            let job = &jobs[jobs.partition_point(|job| job.first_task <= task) - 1];
            let (spec, tile, rows) = (&stack.projections[job.projection], task - job.first_task, job.rows.len());
            let (out, plus) = (values.output(spec.out), spec.plus.map(|plus| values.input(plus)));
            let (main, up) = scratch.floats.take::<Lanes>(2 * rows).split_at_mut(rows);
            for (operand, result) in [(Some(job.main), &mut *main), (job.up, &mut *up)] {
                let Some(Operand { weight, start }) = operand else { continue };
                match weights.get(weight) {
                    Weight::Tiled(tiles) => {
                        let x = Input { floats: left(&job.rows), blocks: &blocks[start..][..rows * tiles.blocks()] };
                        tiles.multiply(s, &weights.arena, tile, x, &mut scratch.tile, result);
                    }
                    Weight::Sum { .. } => {
                        let products = sums.products[start + tile..].iter().step_by(out.width.div_ceil(LANES));
                        result.iter_mut().zip(products).for_each(|(result, product)| *result = *product);
                    }
                }
            }
            vectorized!(s, {
                let bias = s.read(spec.bias.as_ref().map_or(&[0.0; LANES], |bias| &bias[tile * LANES..]));
                for (i, &(_, row)) in order[job.rows.clone()].iter().enumerate() {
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
            })
        });
    }
}

/// The products of matrices that are sums of terms, made before the main pass.
#[derive(Default)]
struct Sums {
    /// Whole tiles for each row.
    products: Vec<Lanes>,
    middle: Vec<Lanes>,
    term: Vec<Lanes>,
    blocks: Vec<Block>,
}

impl Sums {
    fn add<S: Simd>(&mut self, s: S, pool: &mut Pool<Scratch>, arena: &Arena, term: &Term, x: Left, at: Range<usize>) {
        let Self { products, middle, term: result, blocks } = self;
        let x = match &term.inner {
            Some(inner) => multiply(s, pool, arena, inner, x, blocks, middle),
            None => x,
        };
        let y = multiply(s, pool, arena, &term.outer, x, blocks, result);
        let products = products[at].as_flattened_mut();
        for (sum, y) in products.chunks_mut(products.len() / y.rows).zip(y.data.chunks(y.stride)) {
            match &term.rows {
                Some(rows) => rows.iter().zip(y).for_each(|(&row, y)| sum[row as usize] += y),
                None => sum.iter_mut().zip(y).for_each(|(sum, y)| *sum += y),
            }
        }
    }
}

/// `tiles · x`, with nothing fused.
fn multiply<'a, S: Simd>(
    s: S,
    pool: &mut Pool<Scratch>,
    arena: &Arena,
    tiles: &Tiles,
    x: Left,
    blocks: &mut Vec<Block>,
    out: &'a mut Vec<Lanes>,
) -> Left<'a> {
    let (groups, count) = (tiles.blocks(), tiles.count());
    let (blocks, out) = (grown(blocks, x.rows * groups), grown(out, x.rows * count));
    let (shared_blocks, shared_out) = (Shared::new(blocks), Shared::new(out));
    pool.run(x.rows, |_, row| {
        // SAFETY: each task has its own row.
        tiles.quantize(s, &x.data[row * x.stride..][..tiles.cols], unsafe { shared_blocks.part(row * groups, groups) });
    });
    pool.run(count, |scratch, tile| {
        let result = scratch.floats.take(x.rows);
        tiles.multiply(s, arena, tile, Input { floats: x, blocks }, &mut scratch.tile, result);
        for (row, result) in result.iter().enumerate() {
            // SAFETY: each task has its own tile of every row.
            let out = unsafe { shared_out.part(row * count + tile, 1) };
            out[0] = *result;
        }
    });
    Left { data: out.as_flattened(), stride: count * LANES, rows: x.rows }
}
