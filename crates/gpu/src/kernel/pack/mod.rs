//! Repacks matrices into a [`Layout`](crate::kernel::Layout).
//!
//! Integer codes and their scales are kept exactly. Floats become f16 with a power of two for each row, which holds f16
//! and bf16 and gives f32 the precision of TF32.
//!
//! Most matrices have [`Sections`] that are known before a byte of them is read, and a [`Packer`] writes them to any
//! memory. [`whole`] and [`low_rank`] take every matrix, and allocate their results.

mod chunk;
mod floats;
mod grid;
mod matrix;
mod quantized;
mod range;
#[cfg(test)]
mod read_back;
#[cfg(test)]
mod tests;
mod trellis;
mod vbit;

pub use matrix::{Packed, Packer, Sections};

use crate::kernel::layout::{CHUNK_COLUMNS, Layout, unsupported};
use crate::kernel::target::Target;
use lowbeam_codec::{Codec, Form, Matrix, OpenMatrix, Plane, Row, Scales, Scheme, Term};
use lowbeam_plan::{Result, ensure};
use matrix::Shape;
use quantized::Quantized;

/// A blr matrix as `outer · concat(inner · x)`. Each inner factor is padded with zero rows to whole chunks of the outer
/// one.
pub struct LowRank {
    pub inner: Vec<Packed>,
    pub outer: Packed,
}

impl Sections {
    /// Those of a matrix in its stored basis, without reading it. It gives `None` where they depend on its contents.
    ///
    /// It fails if the kernels cannot read the codec's scheme.
    pub fn of(matrix: &Matrix, target: &Target) -> Result<Option<Self>> {
        if !matrix.has_plain_rows() {
            return Ok(None);
        }
        let codec = matrix.codec();
        let layout = match codec.scheme() {
            Some(scheme) => Layout::of(codec, scheme, codec == Codec::Q8TwoField, target.profile().bytewise_codes)?,
            None => Layout::FLOATS,
        };
        Ok(Some(Self { layout, rows: matrix.rows(), cols: matrix.cols() }))
    }
}

impl<'a> Packer<'a> {
    /// `sections` must be [those of the matrix](Sections::of).
    pub fn new(matrix: &'a OpenMatrix, sections: &Sections) -> Self {
        let Form::Plane(plane) = matrix.form() else { return floats::packer(matrix) };
        let scheme = plane.scheme();
        let shape = Shape::unpadded(plane.rows(), plane.cols());
        let column_factors = plane.col_factors();
        let unpack_row = move |row_index: usize, row: &mut Row| plane.unpack_row(row_index, row);
        quantized::packer(sections.layout, scheme, shape, column_factors.as_deref(), unpack_row)
    }
}

/// Packs a matrix of `codec` in one piece. Sums of terms that fit no layout, blr among them, are expanded to floats.
///
/// It fails if the kernels cannot read the codec's scheme.
pub fn whole(matrix: &OpenMatrix, codec: Codec, target: &Target) -> Result<Packed> {
    match matrix.form() {
        Form::Plane(plane) => pack_plane(&plane, plane.rows(), codec, target),
        Form::Sum(terms) if matches!(codec, Codec::Vbit | Codec::VbitRo) => vbit::pack(matrix, &terms, codec, target),
        Form::Float(_) | Form::Sum(_) => Ok(floats::packer(matrix).pack()),
    }
}

/// Packs the factors of a blr matrix as sign bits, or gives `None` for any other matrix. The outer factors of its paths
/// lie side by side, so that one matmul adds them.
pub fn low_rank(matrix: &OpenMatrix, codec: Codec, target: &Target) -> Result<Option<LowRank>> {
    let Form::Sum(paths) = matrix.form() else { return Ok(None) };
    let inner_planes: Option<Vec<&Plane>> = paths.iter().map(|path| path.inner.as_ref()).collect();
    let Some(inner_planes) = inner_planes else { return Ok(None) };
    let Some(first_path) = paths.first() else { return Ok(None) };
    let padded_rank = first_path.outer.cols().next_multiple_of(CHUNK_COLUMNS);
    let inner = inner_planes.into_iter().map(|plane| pack_plane(plane, padded_rank, codec, target));
    let inner = inner.collect::<Result<_>>()?;
    let outer = pack_outer_factors(&paths, padded_rank, codec, target)?;
    Ok(Some(LowRank { inner, outer }))
}

fn pack_plane(plane: &Plane, padded_rows: usize, codec: Codec, target: &Target) -> Result<Packed> {
    let quantized = Quantized {
        codec,
        scheme: plane.scheme(),
        shape: Shape { rows: plane.rows(), padded_rows, cols: plane.cols() },
        column_factors: plane.col_factors(),
        unpack_row: &|row_index, row| plane.unpack_row(row_index, row),
    };
    quantized.pack(target)
}

/// Joins the outer factors of blr's paths, each padded to `padded_rank` columns. A path's one scale for a row becomes
/// the scale of each of its chunks.
fn pack_outer_factors(paths: &[Term], padded_rank: usize, codec: Codec, target: &Target) -> Result<Packed> {
    let path_scheme = Scheme { scales: Scales::Row, ..paths[0].outer.scheme() };
    let can_join = |path: &Term| path.outer.scheme() == path_scheme && path.outer.col_factors().is_none();
    ensure!(paths.iter().all(can_join), unsupported(codec, "outer factors with more than one scale for a row"));

    let cols = paths.len() * padded_rank;
    let unpack_row = |row_index: usize, row: &mut Row| {
        let mut codes = Vec::with_capacity(cols);
        let mut chunk_scales = Vec::new();
        for (index, path) in paths.iter().enumerate() {
            let path_end = (index + 1) * padded_rank;
            path.outer.unpack_row(row_index, row);
            codes.extend_from_slice(&row.codes);
            codes.resize(path_end, 0);
            chunk_scales.resize(path_end / CHUNK_COLUMNS, row.halves[0]);
        }
        row.codes = codes;
        row.halves = chunk_scales;
    };
    let quantized = Quantized {
        codec,
        scheme: Scheme { scales: Scales::Half { group: CHUNK_COLUMNS as u16, min: false }, ..path_scheme },
        shape: Shape::unpadded(paths[0].outer.rows(), cols),
        column_factors: None,
        unpack_row: &unpack_row,
    };
    quantized.pack(target)
}
