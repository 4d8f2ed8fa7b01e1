//! What the LoRA adapters of a step's rows add to a stage's matmuls: `up · (down · x)`, in f32.
//!
//! Two passes before the main one compute that, *shrink* for `down` and *expand* for `up`.

use crate::gemm::{Lhs, Rhs, gemm};
use crate::math::add_assign;
use crate::memory::{SharedSlice, grow_to, reserve};
use crate::simd::{LANES, Lanes, Simd};
use crate::threads::Pool;
use lowbeam_plan::{Adapter, Result};
use std::ops::Range;

/// The most rows in a job.
const JOB_ROWS: usize = 12;
/// The tiles of outputs in one task of the expand pass.
const TASK_TILES: usize = 32;

/// One matrix's LoRA, with both factors packed as [`Rhs`] has them.
pub struct Lora {
    rank: usize,
    cols: usize,
    down: Vec<Lanes>,
    /// This includes the LoRA's scale.
    up: Vec<Lanes>,
}

impl Lora {
    pub fn new(adapter: &Adapter) -> Result<Self> {
        let rank = adapter.rank();
        let cols = adapter.down.cols();
        let [down, up] = adapter.values()?;
        Ok(Self { rank, cols, down: pack_tiles(&down, cols), up: pack_tiles(&up, rank) })
    }

    fn rank_tiles(&self) -> usize {
        self.rank.div_ceil(LANES)
    }

    fn output_tiles(&self) -> usize {
        self.up.len() / self.rank
    }
}

/// Rearranges a row-major matrix as `[tile of rows][column]`, padded with rows of zeros.
fn pack_tiles(matrix: &[f32], cols: usize) -> Vec<Lanes> {
    let mut packed = Vec::new();
    for tile in matrix.chunks(LANES * cols) {
        for col in 0..cols {
            packed.push(std::array::from_fn(|row| tile.get(row * cols + col).copied().unwrap_or(0.0)));
        }
    }
    packed
}

/// One LoRA, for a few sorted rows that share it.
pub struct LoraJob<'a> {
    lora: &'a Lora,
    /// The matrix that it adds to, as an index of the stage's
    /// [`weight_lists`](lowbeam_plan::stage::FusedProjections::weight_lists).
    weight_list: usize,
    rows: Range<usize>,
}

impl<'a> LoraJob<'a> {
    /// The jobs for a run of rows.
    pub fn split(lora: &'a Lora, weight_list: usize, rows: Range<usize>) -> impl Iterator<Item = Self> {
        let end = rows.end;
        rows.step_by(JOB_ROWS).map(move |first| Self { lora, weight_list, rows: first..end.min(first + JOB_ROWS) })
    }
}

/// Where a job's data and tasks begin; or, after the last job, their totals.
#[derive(Clone, Copy, Default)]
struct JobOffsets {
    shrunk: usize,
    result: usize,
    expand_task: usize,
}

/// Where one row's results lie.
#[derive(Clone, Copy)]
struct RowResults {
    /// The index of its first tile.
    start: usize,
    /// The distance from its tiles in one task to those in the next.
    task_stride: usize,
}

/// The results of all LoRAs in a stage.
#[derive(Default)]
pub struct LoraPass {
    /// `down · x`, as `[job][row][tile of the rank]`.
    shrunk: Vec<Lanes>,
    /// `[job][task][row][tile of the task]`.
    results: Vec<Lanes>,
    /// `[weight list][sorted row]`, with `None` where no LoRA applies. It is empty if there are no jobs.
    row_results: Vec<Option<RowResults>>,
    row_count: usize,
}

impl LoraPass {
    /// Runs both passes on the sorted rows `x`.
    pub fn run<S: Simd>(&mut self, simd: S, pool: &mut Pool, jobs: &[LoraJob], weight_lists: usize, x: Lhs) {
        self.row_results.clear();
        if jobs.is_empty() {
            return;
        }
        self.row_count = x.rows;
        self.row_results.resize(weight_lists * x.rows, None);
        let (offsets, totals) = self.lay_out(jobs);

        let shrunk = SharedSlice::new(grow_to(&mut self.shrunk, totals.shrunk));
        pool.run(jobs.len(), |_, job| {
            let LoraJob { lora, rows, .. } = &jobs[job];
            let down = Rhs { data: &lora.down, stride: lora.cols, tiles: lora.rank_tiles() };
            // SAFETY: each job has its own part.
            let out = unsafe { shrunk.slice_mut(offsets[job].shrunk, rows.len() * down.tiles) };
            gemm(simd, x.slice(rows), down, lora.cols, out, down.tiles);
        });

        let shrunk = &self.shrunk;
        let results = SharedSlice::new(grow_to(&mut self.results, totals.result));
        pool.run(totals.expand_task, |_, task| {
            let job = offsets.partition_point(|offsets| offsets.expand_task <= task) - 1;
            let LoraJob { lora, rows, .. } = &jobs[job];
            let offsets = offsets[job];
            let task_in_job = task - offsets.expand_task;
            let first_tile = task_in_job * TASK_TILES;
            let x = Lhs {
                data: shrunk[offsets.shrunk..].as_flattened(),
                stride: LANES * lora.rank_tiles(),
                rows: rows.len(),
            };
            let tiles = TASK_TILES.min(lora.output_tiles() - first_tile);
            let up = Rhs { data: &lora.up[first_tile * lora.rank..], stride: lora.rank, tiles };
            let task_len = rows.len() * TASK_TILES;
            // SAFETY: each task has its own results.
            let out = unsafe { results.slice_mut(offsets.result + task_in_job * task_len, task_len) };
            gemm(simd, x, up, lora.rank, out, TASK_TILES);
        });
    }

    /// Notes where each row's results will lie. Returns the offsets of each job, and the totals.
    fn lay_out(&mut self, jobs: &[LoraJob]) -> (Vec<JobOffsets>, JobOffsets) {
        let mut offsets = Vec::with_capacity(jobs.len());
        let mut totals = JobOffsets::default();
        for LoraJob { lora, weight_list, rows } in jobs {
            let tasks = lora.output_tiles().div_ceil(TASK_TILES);
            let task_stride = rows.len() * TASK_TILES;
            let shrunk = reserve(&mut totals.shrunk, rows.len() * lora.rank_tiles());
            let result = reserve(&mut totals.result, tasks * task_stride);
            let expand_task = reserve(&mut totals.expand_task, tasks);
            offsets.push(JobOffsets { shrunk, result, expand_task });
            for (index, row) in rows.clone().enumerate() {
                let start = result + index * TASK_TILES;
                self.row_results[weight_list * self.row_count + row] = Some(RowResults { start, task_stride });
            }
        }
        (offsets, totals)
    }

    /// Adds the LoRAs' share to some tiles of a matmul of some sorted rows. `out` is `[tile][row]`.
    pub fn add_to(&self, weight_list: usize, rows: &Range<usize>, tiles: Range<usize>, out: &mut [Lanes]) {
        if self.row_results.is_empty() {
            return;
        }
        let row_results = &self.row_results[weight_list * self.row_count..][rows.clone()];
        for (tile, out) in tiles.zip(out.chunks_mut(rows.len())) {
            for (out, row_results) in out.iter_mut().zip(row_results) {
                if let Some(RowResults { start, task_stride }) = row_results {
                    add_assign(out, &self.results[start + tile / TASK_TILES * task_stride + tile % TASK_TILES]);
                }
            }
        }
    }
}
