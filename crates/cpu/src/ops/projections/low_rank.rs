//! The inner factors of all low-rank matrices in a stage.
//!
//! They take two passes, however many paths there are. One quantises the rows for each path, and the other multiplies
//! and quantises its own results. The outer factors are left to the stage's main pass.

use super::QUANTIZE_TASK_ROWS;
use crate::gemm::Lhs;
use crate::memory::reserve;
use crate::simd::{LANES, Lanes, Simd};
use crate::threads::{Pool, task_range};
use crate::weights::{Arena, LowRankPath, MatmulInput, QuantizedActivations, Reservation, Weight, Weights};
use lowbeam_plan::WeightId;
use std::ops::Range;

/// The paths of one stage, and their activations.
#[derive(Default)]
pub struct LowRankPass {
    jobs: Vec<PathJob>,
    /// The rows, quantised for each inner factor.
    inputs: QuantizedActivations,
    /// The inner factors' results, quantised for the outer ones.
    inner_results: QuantizedActivations,
    quantize_tasks: usize,
    multiply_tasks: usize,
}

/// One path of one matrix, for a run of input rows.
struct PathJob {
    weight: WeightId,
    path: usize,
    rows: Range<usize>,
    input: Reservation,
    inner_result: Reservation,
    /// This is even, so that a task's results are whole groups of 32.
    tiles_per_task: usize,
    first_quantize_task: usize,
    first_multiply_task: usize,
}

impl PathJob {
    fn path<'a>(&self, weights: &'a Weights) -> &'a LowRankPath {
        let Weight::LowRank { paths, .. } = weights.get(self.weight) else {
            unreachable!("only low-rank matrices are added");
        };
        &paths[self.path]
    }
}

impl LowRankPass {
    pub fn clear(&mut self) {
        self.jobs.clear();
        self.inputs.clear();
        self.inner_results.clear();
        self.quantize_tasks = 0;
        self.multiply_tasks = 0;
    }

    /// Adds the paths of a matrix, and returns the index of the first.
    pub fn add(
        &mut self,
        arena: &Arena,
        threads: usize,
        weight: WeightId,
        paths: &[LowRankPath],
        rows: &Range<usize>,
    ) -> usize {
        let first_path = self.jobs.len();
        for (path, LowRankPath { inner, outer }) in paths.iter().enumerate() {
            let tiles_per_task = inner.tiles_per_task(arena, rows.len(), threads).next_multiple_of(2);
            self.jobs.push(PathJob {
                weight,
                path,
                rows: rows.clone(),
                input: self.inputs.reserve(inner, rows.len()),
                inner_result: self.inner_results.reserve(outer, rows.len()),
                tiles_per_task,
                first_quantize_task: reserve(&mut self.quantize_tasks, rows.len().div_ceil(QUANTIZE_TASK_ROWS)),
                first_multiply_task: reserve(&mut self.multiply_tasks, inner.tile_count().div_ceil(tiles_per_task)),
            });
        }
        first_path
    }

    /// Multiplies the input rows `x` by every inner factor.
    pub fn multiply_inner<S: Simd>(&mut self, simd: S, pool: &mut Pool, weights: &Weights, x: Lhs) {
        let jobs = &self.jobs;
        let writer = self.inputs.writer();
        pool.run(self.quantize_tasks, |_, task| {
            let job = &jobs[jobs.partition_point(|job| job.first_quantize_task <= task) - 1];
            let inner = &job.path(weights).inner;
            let x = x.slice(&job.rows);
            for row in task_range(task - job.first_quantize_task, QUANTIZE_TASK_ROWS, x.rows) {
                // SAFETY: each row of a job belongs to one task.
                unsafe { writer.write_row(simd, inner, job.input, row, x.row(row, inner.cols)) };
            }
        });

        let inputs = &self.inputs;
        let writer = self.inner_results.writer();
        pool.run(self.multiply_tasks, |scratch, task| {
            let job = &jobs[jobs.partition_point(|job| job.first_multiply_task <= task) - 1];
            let LowRankPath { inner, outer } = job.path(weights);
            let x = x.slice(&job.rows);
            let tiles = task_range(task - job.first_multiply_task, job.tiles_per_task, inner.tile_count());
            let columns = LANES * tiles.start..inner.rows.min(LANES * tiles.end);
            let (one_row, by_tile) = scratch.floats.take::<Lanes>((1 + x.rows) * tiles.len()).split_at_mut(tiles.len());
            let arena = weights.arena_of(job.weight);
            inner.multiply(simd, arena, tiles, inputs.input(job.input, x), &mut scratch.matmul, by_tile);
            for row in 0..x.rows {
                for (to, from) in one_row.iter_mut().zip(by_tile[row..].iter().step_by(x.rows)) {
                    *to = *from;
                }
                let results = &one_row.as_flattened()[..columns.len()];
                // SAFETY: each pair of a job's tiles, and so each group of its results, belongs to one task.
                unsafe { writer.write_columns(simd, outer, job.inner_result, row, columns.start, results) };
            }
        });
    }

    /// The input of the outer factor of the path with this index.
    pub fn inner_result(&self, path: usize) -> MatmulInput<'_> {
        let job = &self.jobs[path];
        // Only outliers would read the floats, and an outer factor with outliers is refused at load.
        let no_floats = Lhs { data: &[], stride: 0, rows: job.rows.len() };
        self.inner_results.input(job.inner_result, no_floats)
    }
}
