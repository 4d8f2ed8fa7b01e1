//! The main pass of a stage whose experts stay in their mapped file.
//!
//! The router has just chosen the experts. The system is told to read whole those that the expert cache lacks, which is
//! faster than a page fault at a time. The jobs run in batches: while one is multiplied, the disk reads the next. The
//! pages of a finished batch leave the process's memory.

use super::MainPass;
use super::schedule::ProjectionJob;
use crate::simd::Simd;
use crate::threads::Pool;
use lowbeam_codec::OpenMatrix;
use lowbeam_plan::WeightId;

/// A batch ends with the job that brings what it reads from the file to this size.
const BATCH_BYTES: usize = 16 << 20;

impl<S: Simd> MainPass<'_, S> {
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
            for matrix in batch.iter().flat_map(|job| self.matrices_to_read(job)) {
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
            for weight in job.weights().filter(|&weight| self.to_read(weight).is_some()) {
                bytes += job.tile_count * self.weights.get(weight).tile_bytes();
            }
            count += 1;
        }
        jobs.split_at(count)
    }

    /// Starts the reading of some jobs' matrices. All threads take part, since the system must find pages for them.
    fn prefetch(&self, pool: &mut Pool, jobs: &[ProjectionJob]) {
        pool.run(jobs.len(), |_, index| {
            for matrix in self.matrices_to_read(&jobs[index]) {
                matrix.prefetch_rows(0..matrix.rows());
            }
        });
    }

    fn matrices_to_read(&self, job: &ProjectionJob) -> impl Iterator<Item = &OpenMatrix> {
        job.weights().filter_map(|weight| self.to_read(weight))
    }

    /// The matrix in its file, unless its tiles are in memory.
    fn to_read(&self, weight: WeightId) -> Option<&OpenMatrix> {
        let is_cached = self.expert_cache.slot(weight).is_some_and(|slot| slot.is_filled);
        self.weights.get(weight).in_file().filter(|_| !is_cached)
    }
}
