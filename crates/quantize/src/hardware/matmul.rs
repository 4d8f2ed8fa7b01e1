//! Matmuls over all the calibration tokens, which go to a GPU as plans of one op.
//!
//! In `a · b`, a piece of `a` is the plan's weights, and the columns of `b` pass through it as tokens. A GPU holds both
//! as f16 with a power of two for each row, so no outlier overflows, and it sums in f32. Both are first rounded here to
//! the precision of f16. So the two sides of a Gram matrix are the same numbers, and it stays positive semi-definite.

use super::WindowExecutor;
use crate::{
    Result, floats,
    linalg::{self, copy_in_tiles, mirror_lower_triangle},
};
use faer::{Mat, MatMut, MatRef};
use lowbeam_plan::{Backend, Builder};
use rayon::prelude::*;

/// A matmul with a shorter side than this stays on the CPU.
const MIN_SIDE: usize = 64;
/// The most rows and columns of a piece of `a`, which then takes 256 MiB on the GPU.
const PIECE: Piece = Piece { rows: 8192, cols: 16_384 };
/// Pieces are padded with zeros to multiples of this. Kernels are compiled for each shape, and so are reused.
const PADDING: usize = 256;
/// The columns of `b` in one step.
const STEP_COLUMNS: usize = 512;

/// Multiplies matrices on a GPU if it has one, and by default on the CPU.
#[derive(Clone, Copy, Default)]
pub struct Multiplier<'a> {
    pub(super) gpu: Option<&'a dyn Backend>,
}

#[derive(Clone, Copy)]
struct Piece {
    rows: usize,
    cols: usize,
}

/// The part of a result that must be computed.
#[derive(Clone, Copy)]
enum Region {
    Whole,
    LowerTriangle,
}

impl Multiplier<'_> {
    /// `a · b`.
    pub fn matmul(self, a: MatRef<f32>, b: MatRef<f32>) -> Result<Mat<f32>> {
        let Some(gpu) = self.gpu.filter(|_| a.nrows().min(a.ncols()).min(b.ncols()) >= MIN_SIDE) else {
            return Ok(linalg::matmul(a, b));
        };
        let mut result = Mat::zeros(a.nrows(), b.ncols());
        add_product(gpu, result.as_mut(), a, b, Region::Whole, PIECE)?;
        Ok(result)
    }

    /// `xᵀ · x`.
    pub fn gram(self, x: MatRef<f32>) -> Result<Mat<f32>> {
        let mut result = Mat::zeros(x.ncols(), x.ncols());
        self.add_gram(&mut result, x)?;
        Ok(result)
    }

    /// Adds `xᵀ · x` to a symmetric matrix.
    pub fn add_gram(self, sum: &mut Mat<f32>, x: MatRef<f32>) -> Result<()> {
        match self.gpu.filter(|_| x.nrows().min(x.ncols()) >= MIN_SIDE) {
            Some(gpu) => add_product(gpu, sum.as_mut(), x.transpose(), x, Region::LowerTriangle, PIECE)?,
            None => linalg::add_to_lower_triangle(sum.as_mut(), x.transpose(), x, 1.0),
        }
        mirror_lower_triangle(sum.as_mut());
        Ok(())
    }
}

/// Adds `a · b` to at least a region of `sum`.
fn add_product(
    gpu: &dyn Backend,
    mut sum: MatMut<f32>,
    a: MatRef<f32>,
    b: MatRef<f32>,
    region: Region,
    most: Piece,
) -> Result<()> {
    let equal_parts = |len: usize, most: usize| len.div_ceil(len.div_ceil(most)).next_multiple_of(PADDING);
    let piece = Piece { rows: equal_parts(a.nrows(), most.rows), cols: equal_parts(a.ncols(), most.cols) };
    for first_inner in (0..a.ncols()).step_by(piece.cols) {
        let inner = piece.cols.min(a.ncols() - first_inner);
        for first_row in (0..a.nrows()).step_by(piece.rows) {
            let rows = piece.rows.min(a.nrows() - first_row);
            let cols = match region {
                Region::Whole => b.ncols(),
                Region::LowerTriangle => first_row + rows,
            };
            let part_of_a = a.submatrix(first_row, first_inner, rows, inner);
            let part_of_b = b.submatrix(first_inner, 0, inner, cols);
            add_piece(gpu, sum.as_mut().submatrix_mut(first_row, 0, rows, cols), part_of_a, part_of_b, piece)?;
        }
    }
    Ok(())
}

/// Adds `a · b` to `sum`, where `a` fits in a piece.
fn add_piece(gpu: &dyn Backend, mut sum: MatMut<f32>, a: MatRef<f32>, b: MatRef<f32>, piece: Piece) -> Result<()> {
    let weights = floats::into_tensor("activations", piece.cols, operand(a, piece))?;
    let mut builder = Builder::default();
    let weights = builder.weight(weights.matrix()?);
    let input = builder.input("columns", piece.cols)?;
    let product = builder.linear(input, weights, None)?;
    let output = builder.gather(product)?;
    let mut executor = WindowExecutor::on_gpu(gpu, &builder.finish(output)?, STEP_COLUMNS)?;

    for first_col in (0..b.ncols()).step_by(STEP_COLUMNS) {
        let cols = STEP_COLUMNS.min(b.ncols() - first_col);
        executor.write(input, &operand(b.subcols(first_col, cols).transpose(), Piece { rows: cols, ..piece }))?;
        let results = MatRef::from_column_major_slice(executor.run(&vec![0; cols])?, piece.rows, cols);
        linalg::add(sum.as_mut().subcols_mut(first_col, cols), results.subrows(0, a.nrows()));
    }
    Ok(())
}

/// A matrix row by row, padded to a piece and rounded.
fn operand(matrix: MatRef<f32>, piece: Piece) -> Vec<f32> {
    let mut values = vec![0.0; piece.rows * piece.cols];
    let transposed = MatMut::from_column_major_slice_mut(&mut values, piece.cols, piece.rows);
    copy_in_tiles(transposed.submatrix_mut(0, 0, matrix.ncols(), matrix.nrows()), matrix.transpose());
    values.par_chunks_mut(piece.cols).for_each(|row| {
        for value in row {
            *value = with_f16_precision(*value);
        }
    });
    values
}

/// Rounds to the 11 significant bits of an f16, and keeps the range of an f32.
fn with_f16_precision(value: f32) -> f32 {
    const DROPPED_BITS: u32 = f32::MANTISSA_DIGITS - half::f16::MANTISSA_DIGITS;
    f32::from_bits(value.to_bits().wrapping_add(1 << (DROPPED_BITS - 1)) >> DROPPED_BITS << DROPPED_BITS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use lowbeam_plan::reference::Reference;

    #[test]
    fn a_product_of_several_pieces_and_steps_is_that_of_the_rounded_operands() {
        let mut rng = fastrand::Rng::with_seed(0);
        let x = Mat::from_fn(300, STEP_COLUMNS + 9, |_, _| rng.f32() - 0.5);
        let rounded = Mat::from_fn(x.nrows(), x.ncols(), |row, col| with_f16_precision(x[(row, col)]));
        assert!((&rounded - &x).norm_max() <= 0.25 / 2048.0);
        let expected = linalg::gram(rounded.as_ref());
        for region in [Region::Whole, Region::LowerTriangle] {
            let mut sum = Mat::zeros(x.ncols(), x.ncols());
            let piece = Piece { rows: PADDING, cols: PADDING };
            add_product(&Reference, sum.as_mut(), x.transpose(), x.as_ref(), region, piece).unwrap();
            if let Region::LowerTriangle = region {
                mirror_lower_triangle(sum.as_mut());
            }
            assert!((sum - &expected).norm_max() < 1e-4);
        }
    }
}
