//! The main pass of a stage whose experts stay in their mapped file.
//!
//! The router has just chosen the experts, so the system is told to read them whole, which is far faster than a page
//! fault at a time. The jobs run in batches: while one is multiplied, the disk reads the next. A finished batch leaves
//! the process's memory. The page cache keeps it for as long as there is room, and so is the cache of recent experts.

use super::MainPass;
use super::schedule::ProjectionJob;
use crate::simd::Simd;
use crate::threads::Pool;
use lowbeam_codec::OpenMatrix;
use std::iter::once;

/// A batch ends with the job that brings its weights to this size.
const BATCH_BYTES: usize = 16 << 20;

impl<S: Simd> MainPass<'_, S> {
    pub(super) fn reads_from_file(&self) -> bool {
        self.schedule.jobs.iter().any(|job| self.matrices_in_file(job).next().is_some())
    }

    /// Runs all tasks.
    pub(super) fn run_from_file(&self, pool: &mut Pool) {
        let (mut batch, mut later) = self.split_batch(&self.schedule.jobs);
        self.prefetch(pool, batch);
        while let Some(first_job) = batch.first() {
            let end_task = later.first().map_or(self.schedule.task_count, |job| job.first_task);
            let (next_batch, rest) = self.split_batch(later);
            self.prefetch(pool, next_batch);

            let first_task = first_job.first_task;
            pool.run(end_task - first_task, |scratch, task| self.run_task(scratch, first_task + task));
            for matrix in batch.iter().flat_map(|job| self.matrices_in_file(job)) {
                matrix.release_around(0..matrix.rows());
            }
            batch = next_batch;
            later = rest;
        }
    }

    /// The first batch of some jobs, and the jobs after it.
    fn split_batch<'j>(&self, jobs: &'j [ProjectionJob]) -> (&'j [ProjectionJob], &'j [ProjectionJob]) {
        let mut bytes = 0;
        let mut count = 0;
        while count < jobs.len() && bytes < BATCH_BYTES {
            let job = &jobs[count];
            for operand in once(job.main).chain(job.up) {
                bytes += job.tile_count * self.weights.get(operand.weight).tile_bytes();
            }
            count += 1;
        }
        jobs.split_at(count)
    }

    /// Starts the reading of some jobs' matrices. All threads take part, since the system must find pages for them.
    fn prefetch(&self, pool: &mut Pool, jobs: &[ProjectionJob]) {
        pool.run(jobs.len(), |_, index| {
            for matrix in self.matrices_in_file(&jobs[index]) {
                matrix.prefetch_rows(0..matrix.rows());
            }
        });
    }

    fn matrices_in_file(&self, job: &ProjectionJob) -> impl Iterator<Item = &OpenMatrix> {
        once(job.main).chain(job.up).filter_map(|operand| self.weights.get(operand.weight).in_file())
    }
}
