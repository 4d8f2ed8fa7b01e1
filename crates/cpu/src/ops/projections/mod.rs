//! Fused projections: all matmuls of one input, dense or MoE, with the norm before them and their epilogues.
//!
//! One pass normalises the rows, takes them to any other basis in which a matrix is stored, and quantises them. LoRAs,
//! low-rank matrices and sums of matrices then have passes of their own, if there are any. The main pass has tasks over
//! the tiles of every matrix, and finishes the results.
//!
//! Routed rows are first sorted by expert, so that each matrix meets one run of rows. A dense stage is one such run.

mod from_file;
mod lora;
mod low_rank;
mod schedule;
mod term_sums;

pub use lora::Lora;

use super::StageContext;
use super::buffers::StepBuffers;
use crate::gemm::Lhs;
use crate::math::{activate, add_assign, normalize};
use crate::memory::{AlignedBuffer, SharedSlice};
use crate::simd::{LANES, Lanes, Simd, vectorized};
use crate::threads::{Scratch, task_range};
use crate::weights::{ExpertCache, MatmulScratch, Weight, Weights};
use lora::{LoraJob, LoraPass};
use lowbeam_plan::Rows;
use lowbeam_plan::stage::FusedProjections;
use schedule::{Operand, ProjectionJob, Schedule, SortedRow};
use std::ops::Range;

/// The rows that one task normalises and quantises.
const QUANTIZE_TASK_ROWS: usize = 4;

/// The memory that projections keep from step to step.
#[derive(Default)]
pub struct ProjectionWorkspace {
    schedule: Schedule,
    /// The input's rows, sorted, normalised and transformed, unless they need none of that.
    sorted_rows: AlignedBuffer,
    loras: LoraPass,
    expert_cache: ExpertCache,
}

impl ProjectionWorkspace {
    pub fn new(expert_cache: ExpertCache) -> Self {
        Self { expert_cache, ..Self::default() }
    }
}

impl<'a, S: Simd> StageContext<'a, S> {
    pub fn projections(&mut self, stage: &FusedProjections, workspace: &mut ProjectionWorkspace) {
        let Self { simd, weights, buffers, .. } = *self;
        let ProjectionWorkspace { schedule, sorted_rows, loras, expert_cache } = workspace;
        schedule.rebuild(stage, buffers, weights, self.pool.threads());
        let x = self.prepare_rows(stage, schedule, sorted_rows);

        let lora_jobs = self.lora_jobs(stage, &schedule.rows);
        loras.run(simd, self.pool, &lora_jobs, 2 * stage.projections.len(), x.slice(&(0..schedule.rows.len())));
        schedule.low_rank.multiply_inner(simd, self.pool, weights, x);
        self.multiply_term_sums(schedule, x);

        let may_read_file = stage.route.is_some() && !expert_cache.is_idle();
        if may_read_file {
            expert_cache.begin_pass(schedule.jobs.iter().flat_map(ProjectionJob::weights));
        }
        let main_pass = MainPass { simd, stage, weights, buffers, schedule, loras, expert_cache, x };
        if may_read_file {
            main_pass.run_from_file(self.pool);
            expert_cache.end_pass();
        } else {
            self.pool.run(schedule.task_count, |scratch, task| main_pass.run_task(scratch, task));
        }
    }

    /// Sorts, normalises, transforms and quantises the stage's input. Returns the schedule's input rows in f32.
    fn prepare_rows<'x>(
        &mut self,
        stage: &FusedProjections,
        schedule: &mut Schedule,
        memory: &'x mut AlignedBuffer,
    ) -> Lhs<'x>
    where
        'a: 'x,
    {
        let Self { simd, weights, buffers, .. } = *self;
        let Schedule { rows, input_row_count, transformations, quantizations, activations, .. } = schedule;
        let x = buffers.input(stage.x);
        // Where the input is not yet routed, each of a token's experts reads the same row.
        let readers_per_row = rows.len() / buffers.row_count(stage.x);
        let in_place = stage.norm.is_none() && stage.route.is_none() && transformations.is_empty();
        // An extra vector keeps rows whose width is a power of two from competing for the same cache sets.
        let stride = if in_place { x.width } else { x.width.next_multiple_of(LANES) + LANES };
        let sorted = memory.take::<f32>(if in_place { 0 } else { *input_row_count * stride });

        let shared_sorted = SharedSlice::new(sorted);
        let writer = activations.writer();
        self.pool.run(rows.len().div_ceil(QUANTIZE_TASK_ROWS), |_, task| {
            for index in task_range(task, QUANTIZE_TASK_ROWS, rows.len()) {
                let mut row = x.row(rows[index].output_row as usize / readers_per_row);
                if !in_place {
                    // SAFETY: each sorted row belongs to one task.
                    let normalized = unsafe { shared_sorted.slice_mut(index * stride, x.width) };
                    vectorized!(simd, normalize(simd, stage.norm.as_ref(), row, normalized));
                    row = normalized;
                }
                let first = transformations.partition_point(|transformation| transformation.rows.end <= index);
                for transformation in transformations[first..].iter().take_while(|next| next.rows.start <= index) {
                    let transform = weights.input_transform(transformation.weight).expect("it was scheduled for this");
                    let input_row = transformation.first_input_row + index - transformation.rows.start;
                    // SAFETY: this row of each transformation belongs to this task.
                    let transformed = unsafe { shared_sorted.slice_mut(input_row * stride, x.width) };
                    vectorized!(simd, transform.apply(row, transformed));
                }
                let first = quantizations.partition_point(|quantization| quantization.rows.end <= index);
                for quantization in quantizations[first..].iter().take_while(|next| next.rows.start <= index) {
                    if let Weight::Packed(matrix) = weights.get(quantization.weight) {
                        let row_in_run = index - quantization.rows.start;
                        if !in_place {
                            let input_row = quantization.first_input_row + row_in_run;
                            // SAFETY: this task has just written that input row, and no other task touches it.
                            row = unsafe { shared_sorted.slice(input_row * stride, x.width) };
                        }
                        // SAFETY: this row of each quantisation belongs to this task.
                        unsafe { writer.write_row(simd, matrix, quantization.reservation, row_in_run, row) };
                    }
                }
            }
        });
        Lhs { data: if in_place { x.data } else { sorted }, stride, rows: *input_row_count }
    }

    /// The LoRAs' work on each run of sorted rows that share an expert and a skill.
    fn lora_jobs(&self, stage: &FusedProjections, sorted_rows: &[SortedRow]) -> Vec<LoraJob<'a>> {
        let Self { buffers, step, loras, .. } = *self;
        let mut jobs = Vec::new();
        if step.spans.iter().all(|span| span.skill == 0) {
            return jobs;
        }
        let shape = buffers.plan.shape(stage.projections[0].out);
        let skill_of = |row: &SortedRow| {
            let index = row.output_row as usize / shape.choices.unwrap_or(1);
            let token = if shape.rows == Rows::Tokens { index } else { step.outputs[index] as usize };
            step.span_of(token).skill as usize
        };
        let mut first_row = 0;
        for run in sorted_rows.chunk_by(|a, b| a.expert == b.expert && skill_of(a) == skill_of(b)) {
            let rows = first_row..first_row + run.len();
            first_row = rows.end;
            for (weight_list, by_expert) in stage.weight_lists().enumerate() {
                if let Some(weight) = by_expert.get(run[0].expert as usize)
                    && let Some(lora) = loras[skill_of(&run[0])].get(weight)
                {
                    jobs.extend(LoraJob::split(lora, weight_list, rows.clone()));
                }
            }
        }
        jobs
    }

    /// Computes the whole result of each matrix that is a sum of terms.
    fn multiply_term_sums(&mut self, schedule: &mut Schedule, x: Lhs) {
        if schedule.term_sums.is_empty() {
            return;
        }
        for job in &schedule.jobs {
            for operand @ Operand { weight, prepared, .. } in std::iter::once(job.main).chain(job.up) {
                if let Weight::Sum { terms, .. } = self.weights.get(weight) {
                    let arena = self.weights.arena_of(weight);
                    let results = prepared..prepared + job.tile_count * job.rows.len();
                    let x = x.slice(&operand.input_rows(job));
                    schedule.term_sums.multiply(self.simd, self.pool, arena, terms, x, results);
                }
            }
        }
    }
}

/// What the tasks of the main pass read.
struct MainPass<'a, S> {
    simd: S,
    stage: &'a FusedProjections,
    weights: &'a Weights,
    buffers: &'a StepBuffers<'a>,
    schedule: &'a Schedule,
    loras: &'a LoraPass,
    expert_cache: &'a ExpertCache,
    /// The schedule's input rows.
    x: Lhs<'a>,
}

impl<S: Simd> MainPass<'_, S> {
    /// Computes some tiles of one projection, for one expert's rows.
    fn run_task(&self, scratch: &mut Scratch, task: usize) {
        let job = self.schedule.job_of(task);
        let tiles = task_range(task - job.first_task, job.tiles_per_task, job.tile_count);
        let len = tiles.len() * job.rows.len();
        let (main, memory) = scratch.floats.take::<Lanes>(3 * len).split_at_mut(len);
        let (up, spare) = memory.split_at_mut(len);

        self.multiply(job, job.main, &tiles, &mut scratch.matmul, spare, main);
        self.loras.add_to(2 * job.projection, &job.rows, tiles.clone(), main);
        if let Some(operand) = job.up {
            self.multiply(job, operand, &tiles, &mut scratch.matmul, spare, up);
            self.loras.add_to(2 * job.projection + 1, &job.rows, tiles.clone(), up);
        }
        self.epilogue(job, tiles, main, up);
    }

    /// Some tiles of one matrix times a job's rows. `out` is `[tile][row]`, and `spare` is as long.
    fn multiply(
        &self,
        job: &ProjectionJob,
        operand: Operand,
        tiles: &Range<usize>,
        scratch: &mut MatmulScratch,
        spare: &mut [Lanes],
        out: &mut [Lanes],
    ) {
        let Self { simd, weights, schedule, .. } = *self;
        let Operand { weight, prepared, .. } = operand;
        let arena = weights.arena_of(weight);
        match weights.get(weight) {
            Weight::Packed(matrix) => {
                let reservation = schedule.quantizations[prepared].reservation;
                let x = schedule.activations.input(reservation, self.x.slice(&operand.input_rows(job)));
                match self.expert_cache.slot(weight) {
                    // SAFETY: only one job has a slot that is being filled, and each of its tiles belongs to one task.
                    Some(slot) => unsafe { matrix.multiply_in_slot(simd, &slot, tiles.clone(), x, scratch, out) },
                    None => matrix.multiply(simd, arena, tiles.clone(), x, scratch, out),
                }
            }
            Weight::LowRank { paths, .. } => {
                for (index, path) in paths.iter().enumerate() {
                    let x = schedule.low_rank.inner_result(prepared + index);
                    if index == 0 {
                        path.outer.multiply(simd, arena, tiles.clone(), x, scratch, out);
                    } else {
                        path.outer.multiply(simd, arena, tiles.clone(), x, scratch, spare);
                        add_assign(out.as_flattened_mut(), spare.as_flattened());
                    }
                }
            }
            Weight::Sum { .. } => {
                let by_row = schedule.term_sums.results_from(prepared);
                for (tile, out) in tiles.clone().zip(out.chunks_mut(job.rows.len())) {
                    for (out, result) in out.iter_mut().zip(by_row[tile..].iter().step_by(job.tile_count)) {
                        *out = *result;
                    }
                }
            }
        }
    }

    /// Writes `activation(main + bias) · up + plus` to the output's own rows. `up` is read only if the job has that.
    fn epilogue(&self, job: &ProjectionJob, tiles: Range<usize>, main: &[Lanes], up: &[Lanes]) {
        let simd = self.simd;
        let projection = &self.stage.projections[job.projection];
        let out = self.buffers.output(projection.out);
        let plus = projection.plus.map(|value| self.buffers.input(value));
        let rows = &self.schedule.rows[job.rows.clone()];
        vectorized!(simd, {
            for (tile, first_result) in tiles.zip((0..).step_by(rows.len())) {
                let column = tile * LANES;
                let bias = match &projection.bias {
                    Some(bias) => simd.load_partial(&bias[column..]),
                    None => simd.splat(0.0),
                };
                for (result, row) in (first_result..).zip(rows) {
                    let row = row.output_row as usize;
                    let mut y = activate(simd, projection.activation, simd.load(&main[result]) + bias);
                    if job.up.is_some() {
                        y = y * simd.load(&up[result]);
                    }
                    if let Some(plus) = plus {
                        y = y + simd.load_partial(&plus.row(row)[column..]);
                    }
                    // SAFETY: each tile of each row of a projection belongs to one task.
                    simd.store_partial(unsafe { out.slice_mut(row, column, LANES) }, y);
                }
            }
        })
    }
}
