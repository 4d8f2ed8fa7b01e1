//! Plans the work of a stage of fused projections: which rows are quantised for which matrices, and the tasks.

use super::low_rank::LowRankPass;
use super::term_sums::TermSums;
use crate::memory::reserve;
use crate::ops::buffers::StepBuffers;
use crate::simd::LANES;
use crate::weights::{PackedMatrix, QuantizedActivations, Reservation, Weight, Weights};
use lowbeam_plan::WeightId;
use lowbeam_plan::stage::FusedProjections;
use std::ops::Range;

/// One row of the output. Rows are sorted by expert, so that each matrix meets one run of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SortedRow {
    /// This is 0 in a stage with no route.
    pub expert: u32,
    pub output_row: u32,
}

/// A run of sorted rows that must be taken to the stored basis of `weight`, and of any matrices that have the same.
pub struct Transformation {
    pub rows: Range<usize>,
    pub weight: WeightId,
    /// Where the results begin among the input rows.
    pub first_input_row: usize,
}

/// A run of sorted rows that must be quantised for `weight`, and for any matrices that take the same format.
pub struct Quantization {
    pub rows: Range<usize>,
    pub weight: WeightId,
    /// Where the rows begin among the input rows, in the matrix's basis.
    pub first_input_row: usize,
    pub reservation: Reservation,
}

/// One projection of one expert's run of sorted rows.
pub struct ProjectionJob {
    pub rows: Range<usize>,
    /// The index of the projection in its stage.
    pub projection: usize,
    pub main: Operand,
    /// The second matrix of a gated projection, such as SwiGLU's.
    pub up: Option<Operand>,
    /// The tiles of 16 outputs.
    pub tile_count: usize,
    pub tiles_per_task: usize,
    pub first_task: usize,
}

impl ProjectionJob {
    /// Its one or two matrices.
    pub fn weights(&self) -> impl Iterator<Item = WeightId> + Clone + use<> {
        std::iter::once(self.main).chain(self.up).map(|operand| operand.weight)
    }
}

/// A matrix of a job, with the place of what the earlier passes leave for it.
#[derive(Clone, Copy)]
pub struct Operand {
    pub weight: WeightId,
    /// Where the job's rows begin among the input rows, in the matrix's basis.
    pub first_input_row: usize,
    /// For [`Weight::Packed`], the index of its [`Quantization`]. For [`Weight::LowRank`], that of its first path in
    /// the [`LowRankPass`]. For [`Weight::Sum`], that of its first result in the [`TermSums`].
    pub prepared: usize,
}

impl Operand {
    /// The input rows that it multiplies in a job.
    pub fn input_rows(&self, job: &ProjectionJob) -> Range<usize> {
        self.first_input_row..self.first_input_row + job.rows.len()
    }
}

/// The work of one stage, with room reserved for the results of the passes before the main one.
#[derive(Default)]
pub struct Schedule {
    pub rows: Vec<SortedRow>,
    /// The number of *input rows*, which are the sorted rows and then the results of each transformation.
    pub input_row_count: usize,
    /// These two lists are in the order of their rows.
    pub transformations: Vec<Transformation>,
    pub quantizations: Vec<Quantization>,
    pub jobs: Vec<ProjectionJob>,
    pub task_count: usize,
    pub activations: QuantizedActivations,
    pub low_rank: LowRankPass,
    pub term_sums: TermSums,
}

impl Schedule {
    /// Replaces the schedule by that of a stage.
    pub fn rebuild(&mut self, stage: &FusedProjections, buffers: &StepBuffers, weights: &Weights, threads: usize) {
        self.transformations.clear();
        self.quantizations.clear();
        self.jobs.clear();
        self.task_count = 0;
        self.activations.clear();
        self.low_rank.clear();
        self.term_sums.clear();
        self.sort_rows(stage, buffers);
        self.input_row_count = self.rows.len();

        let mut first_row = 0;
        while first_row < self.rows.len() {
            let expert = self.rows[first_row].expert;
            let rows = first_row..self.rows.partition_point(|row| row.expert <= expert);
            first_row = rows.end;
            for (index, projection) in stage.projections.iter().enumerate() {
                let tile_count = buffers.width(projection.out).div_ceil(LANES);
                let mut tile_bytes = 0;
                let mut add_operand = |by_expert: &[WeightId]| {
                    let weight = by_expert[expert as usize];
                    tile_bytes += weights.get(weight).tile_bytes();
                    let first_input_row = self.find_or_add_transformation(weights, weight, &rows);
                    let prepared = match weights.get(weight) {
                        Weight::Packed(matrix) => {
                            self.find_or_add_quantization(weights, weight, matrix, &rows, first_input_row)
                        }
                        Weight::LowRank { paths, .. } => {
                            let input_rows = first_input_row..first_input_row + rows.len();
                            self.low_rank.add(&weights.arena, threads, weight, paths, &input_rows)
                        }
                        Weight::Sum { .. } => self.term_sums.reserve(tile_count * rows.len()),
                    };
                    Operand { weight, first_input_row, prepared }
                };
                let main = add_operand(&projection.weights);
                let up = projection.up.as_deref().map(add_operand);
                let tiles_per_task = weights.arena.tiles_per_task(tile_count, tile_bytes, rows.len(), threads);
                let first_task = reserve(&mut self.task_count, tile_count.div_ceil(tiles_per_task));
                let rows = rows.clone();
                self.jobs.push(ProjectionJob {
                    rows,
                    projection: index,
                    main,
                    up,
                    tile_count,
                    tiles_per_task,
                    first_task,
                });
            }
        }
    }

    fn sort_rows(&mut self, stage: &FusedProjections, buffers: &StepBuffers) {
        let route = stage.route.map(|value| buffers.input(value));
        let expert_of = |output_row: usize| {
            let Some(route) = route else { return 0 };
            // A token has `top_k` output rows. Its row of the route begins with their experts.
            let top_k = route.width / 2;
            route.row(output_row / top_k)[output_row % top_k] as u32
        };
        let row_count = buffers.row_count(stage.projections[0].out);
        self.rows.clear();
        self.rows.extend((0..row_count).map(|row| SortedRow { expert: expert_of(row), output_row: row as u32 }));
        self.rows.sort_unstable();
    }

    /// Where the latest run of rows begins among the input rows, in a matrix's stored basis.
    fn find_or_add_transformation(&mut self, weights: &Weights, weight: WeightId, rows: &Range<usize>) -> usize {
        let Some(transform) = weights.input_transform(weight) else { return rows.start };
        let mut of_run = self.transformations.iter().rev().take_while(|known| known.rows == *rows);
        if let Some(known) = of_run.find(|known| weights.input_transform(known.weight) == Some(transform)) {
            return known.first_input_row;
        }
        let first_input_row = reserve(&mut self.input_row_count, rows.len());
        self.transformations.push(Transformation { rows: rows.clone(), weight, first_input_row });
        first_input_row
    }

    /// The index of a quantisation of the latest run of rows that suits a matrix.
    fn find_or_add_quantization(
        &mut self,
        weights: &Weights,
        weight: WeightId,
        matrix: &PackedMatrix,
        rows: &Range<usize>,
        first_input_row: usize,
    ) -> usize {
        for (index, known) in self.quantizations.iter().enumerate().rev().take_while(|(_, known)| known.rows == *rows) {
            if known.first_input_row == first_input_row
                && matches!(weights.get(known.weight), Weight::Packed(other) if matrix.shares_activations_with(other))
            {
                return index;
            }
        }
        let reservation = self.activations.reserve(matrix, rows.len());
        self.quantizations.push(Quantization { rows: rows.clone(), weight, first_input_row, reservation });
        self.quantizations.len() - 1
    }

    /// The job that a task of the main pass belongs to.
    pub fn job_of(&self, task: usize) -> &ProjectionJob {
        &self.jobs[self.jobs.partition_point(|job| job.first_task <= task) - 1]
    }
}
