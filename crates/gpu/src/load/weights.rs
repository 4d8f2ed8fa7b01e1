//! Packs matrices and embedding tables for the kernels, and uploads each of them once.

use super::memory::DeviceMemory;
use super::passes::Pass;
use super::queue::UnpackedMatrix;
use super::transform::DeviceTransform;
use crate::kernel::pack::{self, Packed, Sections};
use crate::kernel::{CHUNK_COLUMNS, Layout, TILE_ROWS, Target};
use lowbeam_codec::{Codec, InputTransform};
use lowbeam_plan::{Plan, Remedy, Result, WeightId, ensure, stage::Projection};
use rayon::prelude::*;
use std::collections::HashMap;
use std::ops::Range;

/// So many experts that cannot be queued are packed in parallel, and are in the host's memory together.
const EXPERTS_AT_ONCE: usize = 32;

/// A packed matrix on the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceMatrix {
    pub address: u64,
    pub layout: Layout,
    pub rows: usize,
    pub cols: usize,
}

/// The matrices of one projection. Each list has a matrix for each expert, or a single one outside a MoE layer.
pub struct Factors {
    /// A list for each of blr's inner factors. Other codecs have none.
    pub inner: Vec<Vec<DeviceMatrix>>,
    /// The matrices themselves, or blr's outer factors.
    pub outer: Vec<DeviceMatrix>,
    /// They are packed in their stored basis, to which this takes their input.
    pub transform: Option<DeviceTransform>,
}

impl Factors {
    /// Whether one block of a kernel can multiply by both these and `other`, as by the gate and the up of SwiGLU.
    pub fn pairs_with(&self, other: &Factors) -> bool {
        let mut experts = self.outer.iter().zip(&other.outer);
        self.inner.is_empty() == other.inner.is_empty()
            && self.transform == other.transform
            && experts.all(|(a, b)| a.layout == b.layout && a.cols == b.cols)
    }
}

/// The rows of an embedding table that lie in one bank.
#[derive(Clone)]
pub struct TablePiece {
    pub address: u64,
    /// There is none where packing would round the rows. They are then plain f32.
    pub layout: Option<Layout>,
    pub rows: Range<usize>,
}

/// What is on the device already, so that a tied LM head, an MTP head or a skill can share it.
#[derive(Clone, Default)]
pub struct UploadedWeights {
    /// The factors of each piece of a matrix, by the matrix and the piece's first row. The outer factor is the last.
    factors: HashMap<(WeightId, usize), Vec<DeviceMatrix>>,
    tables: HashMap<WeightId, Vec<TablePiece>>,
    /// The key has a transform for each expert, or one for all.
    pub(super) transforms: HashMap<Vec<Option<InputTransform>>, DeviceTransform>,
    /// The passes of the projections whose experts lie in the host's memory.
    pub(super) offloaded_passes: Vec<(Vec<Projection>, Vec<Pass>)>,
}

impl UploadedWeights {
    /// Takes a whole matrix to be on the device.
    pub(super) fn assume_uploaded(&mut self, id: WeightId, matrix: DeviceMatrix) {
        self.factors.insert((id, 0), vec![matrix]);
    }
}

/// Uploads the weights of one plan.
pub struct Uploader<'a> {
    pub plan: &'a Plan,
    pub target: &'a Target,
    pub memory: &'a mut dyn DeviceMemory,
    pub uploaded: UploadedWeights,
}

impl Uploader<'_> {
    /// Cuts a matrix's rows into pieces that each fit a bank, if no weight takes more than `bytes_per_weight`.
    pub fn row_pieces(&self, id: WeightId, bytes_per_weight: usize) -> Vec<Range<usize>> {
        let matrix = &self.plan.weights()[id.0];
        let rows = matrix.rows();
        // This allows for each row's header, and the spare tile below for what else a packed matrix has.
        let row_bytes = bytes_per_weight * matrix.cols().next_multiple_of(CHUNK_COLUMNS) + 32;
        let piece_rows = match self.memory.bank_bytes() {
            Some(bank_bytes) => (bank_bytes / (TILE_ROWS * row_bytes)).saturating_sub(1).max(1) * TILE_ROWS,
            None => rows,
        };
        (0..rows).step_by(piece_rows).map(|first| first..rows.min(first + piece_rows)).collect()
    }

    /// Uploads an embedding table in its stored basis, unless it is there already.
    pub fn table(&mut self, id: WeightId) -> Result<Vec<TablePiece>> {
        if let Some(pieces) = self.uploaded.tables.get(&id) {
            return Ok(pieces.clone());
        }
        let table = self.plan.weights()[id.0].in_stored_basis();
        let groups_straddle_rows = table.codec() == Codec::Q4Block && !table.cols().is_multiple_of(32);
        let as_f32 = groups_straddle_rows || matches!(table.codec(), Codec::F32 | Codec::Blr);
        let mut pieces = Vec::new();
        for rows in self.row_pieces(id, if as_f32 { 4 } else { 2 }) {
            if as_f32 {
                let matrix = table.slice_rows(rows.clone())?.open()?;
                let mut values = vec![0.0; matrix.rows() * matrix.cols()];
                values.par_chunks_mut(matrix.cols()).enumerate().for_each(|(row, out)| matrix.decode_row(row, out));
                let address = self.memory.upload_matrix(bytemuck::cast_slice(&values))?;
                self.report_loaded(id, &rows);
                pieces.push(TablePiece { address, layout: None, rows });
            } else {
                // A tied LM head shares this matrix.
                self.upload_missing(&[id], &rows)?;
                let packed = self.uploaded.factors[&(id, rows.start)][0];
                pieces.push(TablePiece { address: packed.address, layout: Some(packed.layout), rows });
            }
        }
        self.uploaded.tables.insert(id, pieces.clone());
        Ok(pieces)
    }

    /// Uploads one [piece](Self::row_pieces) of a projection's matrices, but for those that are there already.
    pub fn factors(&mut self, experts: &[WeightId], rows: Range<usize>) -> Result<Factors> {
        self.upload_missing(experts, &rows)?;
        let transform = self.input_transform(experts)?;
        let by_expert: Vec<&Vec<DeviceMatrix>> =
            experts.iter().map(|&id| &self.uploaded.factors[&(id, rows.start)]).collect();
        let shapes = |factors: &[DeviceMatrix]| factors.iter().map(|one| (one.rows, one.cols)).collect::<Vec<_>>();
        ensure!(
            by_expert.iter().all(|factors| shapes(factors) == shapes(by_expert[0])),
            [Remedy::UseCpu],
            "{} and the experts beside it are not all blr of one rank, as a GPU needs",
            self.plan.weights()[experts[0].0].name()
        );
        let of_each_expert = |factor: usize| by_expert.iter().map(|factors| factors[factor]).collect();
        let last = by_expert[0].len() - 1;
        Ok(Factors { inner: (0..last).map(of_each_expert).collect(), outer: of_each_expert(last), transform })
    }

    fn upload_missing(&mut self, experts: &[WeightId], rows: &Range<usize>) -> Result<()> {
        let plan = self.plan;
        let target = self.target;
        let pack_factors = |id: &WeightId| -> Result<Vec<Packed>> {
            let whole = plan.weights()[id.0].in_stored_basis();
            let matrix = whole.slice_rows(rows.clone())?.open()?;
            Ok(match pack::low_rank(&matrix, whole.codec(), target)? {
                Some(blr) => blr.inner.into_iter().chain([blr.outer]).collect(),
                None => vec![pack::whole(&matrix, whole.codec(), target)?],
            })
        };
        let mut missing = Vec::new();
        for &id in experts {
            if !self.uploaded.factors.contains_key(&(id, rows.start)) && !self.queue(id, rows)? {
                missing.push(id);
            }
        }
        for ids in missing.chunks(EXPERTS_AT_ONCE) {
            let packed = ids.par_iter().map(pack_factors).collect::<Result<Vec<_>>>()?;
            for (&id, factors) in ids.iter().zip(packed) {
                let factors = factors.into_iter().map(|factor| self.upload(factor)).collect::<Result<_>>()?;
                self.uploaded.factors.insert((id, rows.start), factors);
                self.report_loaded(id, rows);
            }
        }
        Ok(())
    }

    /// Leaves some rows of a matrix to the memory's queue, and returns whether it could.
    fn queue(&mut self, id: WeightId, rows: &Range<usize>) -> Result<bool> {
        let matrix = self.plan.weights()[id.0].in_stored_basis().slice_rows(rows.clone())?;
        let Some(sections) = Sections::of(&matrix, self.target)? else { return Ok(false) };
        let unpacked = UnpackedMatrix { matrix, sections, completes: self.completed_by(id, rows) };
        let Some(address) = self.memory.queue_matrix(unpacked)? else { return Ok(false) };
        let Sections { layout, rows: row_count, cols } = sections;
        self.uploaded.factors.insert((id, rows.start), vec![DeviceMatrix { address, layout, rows: row_count, cols }]);
        Ok(true)
    }

    /// The weight, if these are its last rows.
    fn completed_by(&self, id: WeightId, rows: &Range<usize>) -> Option<WeightId> {
        (rows.end == self.plan.weights()[id.0].rows()).then_some(id)
    }

    fn report_loaded(&self, id: WeightId, rows: &Range<usize>) {
        if let Some(id) = self.completed_by(id, rows) {
            self.plan.report_loaded(id);
        }
    }

    fn upload(&mut self, packed: Packed) -> Result<DeviceMatrix> {
        let address = self.memory.upload_matrix(&packed.bytes)?;
        Ok(DeviceMatrix { address, layout: packed.layout, rows: packed.rows, cols: packed.cols })
    }
}
