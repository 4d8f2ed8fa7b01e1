//! The inner products of all the low-rank matrices in a stack. They take two passes, however many paths there are: one
//! rounds the rows for each path, and one multiplies and rounds its own results. The outer factors are left to the
//! stack's main pass.

use super::Scratch;
use super::linear::PREPARE_ROWS;
use crate::gemm::Left;
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd};
use crate::weights::{Arena, Path, Rounded, Slot, TileScratch, Weight, Weights};
use lowbeam_plan::WeightId;
use std::ops::Range;

#[derive(Default)]
pub struct LowRank {
    jobs: Vec<Job>,
    inputs: Rounded,
    middles: Rounded,
    /// The tasks of each pass.
    tasks: [usize; 2],
}

/// One path of a matrix, for a run of sorted rows.
struct Job {
    weight: WeightId,
    path: usize,
    rows: Range<usize>,
    input: Slot,
    middle: Slot,
    /// The inner tiles of a task: an even number, so that its results are whole groups of 32.
    run: usize,
    first_tasks: [usize; 2],
}

impl LowRank {
    pub fn clear(&mut self) {
        self.jobs.clear();
        self.inputs.clear();
        self.middles.clear();
        self.tasks = [0; 2];
    }

    /// Lists a matrix, and returns the number that [`Self::finish`] knows it by.
    pub fn push(
        &mut self,
        arena: &Arena,
        threads: usize,
        (weight, paths): (WeightId, &[Path]),
        rows: &Range<usize>,
    ) -> usize {
        for (path, Path { inner, outer }) in paths.iter().enumerate() {
            let (input, middle) = (self.inputs.reserve(inner, rows.len()), self.middles.reserve(outer, rows.len()));
            let run = arena.tiles_a_task([inner.count(), inner.tile_bytes], rows.len(), threads).next_multiple_of(2);
            self.jobs.push(Job { weight, path, rows: rows.clone(), input, middle, run, first_tasks: self.tasks });
            self.tasks[0] += rows.len().div_ceil(PREPARE_ROWS);
            self.tasks[1] += inner.count().div_ceil(run);
        }
        self.jobs.len() - paths.len()
    }

    /// Multiplies the sorted rows `x` by every inner factor.
    pub fn begin<S: Simd>(&mut self, s: S, pool: &mut Pool<Scratch>, weights: &Weights, x: Left) {
        let Self { jobs, inputs, middles, tasks } = self;
        let find = |pass: usize, task: usize| {
            let job = &jobs[jobs.partition_point(|job| job.first_tasks[pass] <= task) - 1];
            let Weight::LowRank { paths, .. } = weights.get(job.weight) else { unreachable!("only these are pushed") };
            (job, &paths[job.path], task - job.first_tasks[pass], x.slice(&job.rows))
        };
        let filling = inputs.filling();
        pool.run(tasks[0], |_, task| {
            let (job, Path { inner, .. }, task, x) = find(0, task);
            for row in task * PREPARE_ROWS..x.rows.min((task + 1) * PREPARE_ROWS) {
                // SAFETY: one task has each row of a job.
                unsafe { filling.row(s, inner, job.input, row, &x.data[row * x.stride..][..inner.cols]) };
            }
        });
        let filling = middles.filling();
        pool.run(tasks[1], |scratch, task| {
            let (job, Path { inner, outer }, task, x) = find(1, task);
            let tiles = task * job.run..inner.count().min((task + 1) * job.run);
            let columns = LANES * tiles.start..inner.rows.min(LANES * tiles.end);
            let (middle, results) = scratch.floats.take::<Lanes>((1 + x.rows) * tiles.len()).split_at_mut(tiles.len());
            inner.multiply(
                s,
                weights.arena_of(job.weight),
                tiles,
                inputs.input(job.input, x),
                &mut scratch.tile,
                results,
            );
            for row in 0..x.rows {
                middle.iter_mut().zip(results[row..].iter().step_by(x.rows)).for_each(|(to, from)| *to = *from);
                let middle = &middle.as_flattened()[..columns.len()];
                // SAFETY: one task has each pair of a job's tiles, and so each group of its results.
                unsafe { filling.columns(s, outer, job.middle, row, columns.start, middle) };
            }
        });
    }

    /// Some tiles of the products of matrix `number`. `spare` is as long as `out`.
    pub fn finish<S: Simd>(
        &self,
        s: S,
        arena: &Arena,
        (number, paths): (usize, &[Path]),
        tiles: Range<usize>,
        scratch: &mut TileScratch,
        [out, spare]: [&mut [Lanes]; 2],
    ) {
        for (job, path) in self.jobs[number..].iter().zip(paths) {
            // Signs have no outliers, which alone would read the floats.
            let x = self.middles.input(job.middle, Left { data: &[], stride: 0, rows: job.rows.len() });
            path.outer.multiply(s, arena, tiles.clone(), x, scratch, if job.path == 0 { out } else { spare });
            if job.path > 0 {
                out.as_flattened_mut().iter_mut().zip(spare.as_flattened()).for_each(|(sum, y)| *sum += y);
            }
        }
    }
}
