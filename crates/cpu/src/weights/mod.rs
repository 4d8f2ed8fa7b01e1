//! A plan's matrices, repacked for the CPU, and the matmul kernels that read them.
//!
//! The terms used throughout:
//!
//! - A *tile* is 16 consecutive rows of a matrix, one for each SIMD lane, stored as one run of memory.
//! - A *group* is 32 consecutive columns. Activations are quantised to 8 bits with a scale for each group.
//! - A *code* is a weight's stored integer. It stands for a *level*, and the weight is `level · scale + minimum`.
//! - A *grid* is a vector codebook. An index into it stands for the codes of 8 or 4 consecutive columns.
//! - A *panel* is a tile's codes unpacked to a byte each, so that a GEMM decodes them once for all rows. A GEMV reads
//!   the stored codes directly.

mod activations;
mod amx_gemm;
mod arena;
mod codes;
mod expert_cache;
mod file_tiles;
mod float_tiles;
mod fp8_tiles;
mod grid;
mod int16_tiles;
mod int_kernels;
mod low_bit;
mod operands;
mod outliers;
mod packed;
mod q8;
mod quantized_tiles;
mod row_factors;
mod scales;
mod sign_tables;
#[cfg(test)]
mod tests;
mod trellis;

pub use activations::{QuantizedActivations, Reservation};
pub use arena::Arena;
pub use expert_cache::ExpertCache;
pub use operands::{MatmulInput, MatmulScratch};
pub use packed::PackedMatrix;

use crate::isa::MatmulExtensions;
use crate::simd::{Lanes, Simd};
use lowbeam_codec::{Form, InputTransform, Matrix, OpenMatrix, Plane, printable};
use lowbeam_plan::{Op, Plan, Result, WeightId, WeightRole, ensure};
use packed::PlaneShape;
use std::{cmp::Reverse, sync::Arc};

/// The matrices of a model, or those that a skill adds to a model.
pub struct Weights {
    pub arena: Arena,
    /// For a skill, the model's weights. The skill's own ids continue where those end.
    base: Option<Arc<Weights>>,
    /// A matrix is `None` if another device holds it.
    matrices: Vec<Option<Weight>>,
    /// Each matrix is packed in its stored basis, to which these take its inputs.
    transforms: Vec<Option<InputTransform>>,
}

/// One matrix of a plan. A `source` is kept only for an embedding table, whose rows are then decoded from the file.
pub enum Weight {
    Packed(PackedMatrix),
    /// A sum of low-rank factorisations, as in blr.
    LowRank {
        paths: Vec<LowRankPath>,
        source: Option<OpenMatrix>,
    },
    /// A sum of matrices, as in vbit, which has one for the rows of each bit width.
    Sum {
        terms: Vec<SumTerm>,
        source: Option<OpenMatrix>,
    },
}

/// `y += outer · (inner · x)`.
pub struct LowRankPath {
    pub inner: PackedMatrix,
    pub outer: PackedMatrix,
}

/// `y[rows] += matrix · x`.
pub struct SumTerm {
    pub matrix: PackedMatrix,
    /// The output that each row of the matrix adds to. `None` means all outputs, in order.
    pub rows: Option<Vec<u32>>,
}

impl Weights {
    /// Repacks the matrices that the plan holds and `base` lacks. It takes one matrix at a time, each in parallel, so
    /// that at most one is ever in memory twice. Those that stay in their file are only checked.
    pub fn load(plan: &Plan, base: Option<Arc<Weights>>, extensions: MatmulExtensions) -> Result<Self> {
        const SIZE_CLASS_BYTES: usize = 64 << 20;
        let first_id = base.as_ref().map_or(0, |base| base.matrices.len());
        let mut to_load: Vec<(WeightId, &Matrix)> = plan.held_weights().filter(|(id, _)| id.0 >= first_id).collect();
        // The largest go first, while there is the most room beside them. The rest keep the plan's order.
        to_load.sort_by_key(|(_, matrix)| Reverse(matrix.stored_bytes() / SIZE_CLASS_BYTES));

        let resident = to_load.iter().filter(|&&(id, _)| !plan.is_offloaded(id));
        let mut arena = Arena::new(resident.map(|(_, matrix)| matrix.stored_bytes()).sum(), extensions);
        let embedding_tables = embedding_tables(plan);
        let mut matrices: Vec<Option<Weight>> = plan.weights()[first_id..].iter().map(|_| None).collect();
        for (id, matrix) in to_load {
            let opened = matrix.in_stored_basis().open()?;
            let mut weight = if plan.is_offloaded(id) {
                Weight::leave_in_file(matrix.name(), opened, extensions)?
            } else {
                let mut weight = Weight::pack(&mut arena, matrix.name(), &opened)?;
                if let Weight::LowRank { source, .. } | Weight::Sum { source, .. } = &mut weight {
                    *source = embedding_tables.contains(&id).then_some(opened);
                }
                weight
            };
            // The delta rule's results are normalised head by head, which magnifies the rounding of its queries and
            // keys wherever they are nearly orthogonal. And its state keeps the error.
            if let Weight::Packed(packed) = &mut weight
                && plan.role(id) == WeightRole::RecurrentInput
            {
                packed.refine_activations();
            }
            matrices[id.0 - first_id] = Some(weight);
            plan.report_loaded(id);
        }
        let transforms = plan.weights()[first_id..].iter().map(|matrix| matrix.input_transform().cloned()).collect();
        Ok(Self { arena, base, matrices, transforms })
    }

    pub fn input_transform(&self, id: WeightId) -> Option<&InputTransform> {
        let (owner, index) = self.locate(id);
        owner.transforms[index].as_ref()
    }

    pub fn get(&self, id: WeightId) -> &Weight {
        let (owner, index) = self.locate(id);
        owner.matrices[index].as_ref().expect("only stages that the plan holds are run")
    }

    /// The arena that has a matrix's tiles.
    pub fn arena_of(&self, id: WeightId) -> &Arena {
        let (owner, _) = self.locate(id);
        &owner.arena
    }

    /// Whether the model or the skill has a matrix, and at which index.
    fn locate(&self, id: WeightId) -> (&Weights, usize) {
        match &self.base {
            None => (self, id.0),
            Some(base) if id.0 < base.matrices.len() => (base, id.0),
            Some(base) => (self, id.0 - base.matrices.len()),
        }
    }

    /// Dequantises one row of an embedding table.
    pub fn decode_row<S: Simd>(
        &self,
        simd: S,
        table: WeightId,
        row: usize,
        scratch: &mut MatmulScratch,
        out: &mut [f32],
    ) {
        match self.get(table) {
            Weight::Packed(matrix) => matrix.decode_row(simd, self.arena_of(table), row, scratch, out),
            Weight::LowRank { source, .. } | Weight::Sum { source, .. } => {
                source.as_ref().expect("an embedding table keeps its source").decode_row(row, out)
            }
        }
        if let Some(transform) = self.input_transform(table) {
            transform.restore(out);
        }
    }
}

fn embedding_tables(plan: &Plan) -> Vec<WeightId> {
    let table_of = |op: &Op| if let Op::Embed { table, .. } = op { Some(*table) } else { None };
    plan.nodes().iter().filter_map(|node| table_of(&node.op)).collect()
}

impl Weight {
    /// The bytes that the main pass of a projection reads for one tile of outputs.
    pub fn tile_bytes(&self) -> usize {
        match self {
            Self::Packed(matrix) => matrix.tile_bytes,
            Self::LowRank { paths, .. } => paths.iter().map(|path| path.outer.tile_bytes).sum(),
            Self::Sum { .. } => size_of::<Lanes>(),
        }
    }

    /// The matrix itself, if it stays in its file.
    pub fn in_file(&self) -> Option<&OpenMatrix> {
        match self {
            Self::Packed(matrix) => matrix.in_file(),
            Self::LowRank { .. } | Self::Sum { .. } => None,
        }
    }

    fn leave_in_file(name: &str, matrix: OpenMatrix, extensions: MatmulExtensions) -> Result<Self> {
        // Checking its hash has mapped its pages.
        matrix.release_around(0..matrix.rows());
        let packed = PackedMatrix::from_file(matrix, extensions);
        Ok(Self::Packed(packed.map_err(|error| error.map_cause(|cause| format!("{}: {cause}", printable(name))))?))
    }

    /// Repacks a matrix into the arena, or says why there is no kernel for it.
    fn pack(arena: &mut Arena, name: &str, matrix: &OpenMatrix) -> Result<Self> {
        let name = printable(name);
        let terms = match matrix.form() {
            Form::Float(codec) => return Ok(Self::Packed(PackedMatrix::from_floats(arena, matrix, codec)?)),
            Form::Plane(plane) => return Ok(Self::Packed(pack_plane(arena, &name, &plane, Some(matrix))?)),
            Form::Sum(terms) => terms,
        };
        let mut paths = Vec::new();
        let mut plain_terms = Vec::new();
        for term in terms {
            if let Some(inner) = &term.inner {
                let inner = pack_plane(arena, &name, inner, None)?;
                let outer = pack_plane(arena, &name, &term.outer, None)?;
                let is_plain = term.rows.is_none() && outer.col_factors().is_none() && !outer.has_outliers();
                ensure!(is_plain, "{name}: the CPU has no kernel for the outer factor of this low-rank matrix");
                paths.push(LowRankPath { inner, outer });
            } else {
                plain_terms.push(SumTerm { matrix: pack_plane(arena, &name, &term.outer, None)?, rows: term.rows });
            }
        }
        if paths.is_empty() {
            return Ok(Self::Sum { terms: plain_terms, source: None });
        }
        ensure!(plain_terms.is_empty(), "{name}: the CPU has no kernel for a sum of low-rank and full matrices");
        Ok(Self::LowRank { paths, source: None })
    }
}

/// `source` is the matrix whose rows are the plane's own, if there is one.
fn pack_plane(arena: &mut Arena, name: &str, plane: &Plane, source: Option<&OpenMatrix>) -> Result<PackedMatrix> {
    let shape =
        PlaneShape { scheme: plane.scheme(), rows: plane.rows(), cols: plane.cols(), col_factors: plane.col_factors() };
    PackedMatrix::from_quantized(arena, shape, source, |row, out| plane.unpack_row(row, out))
        .map_err(|error| error.map_cause(|cause| format!("{name}: {cause}")))
}
