//! Encodes one tensor, with whatever is known about its inputs.
//!
//! The codec crate searches scales and lays out the bytes. This adds what needs linear algebra or a view of the whole
//! matrix: GPTQ's error feedback, the widths of vbit's rows, the search of a trellis, and blr's factorisation. `ggml`
//! writes GGUF's types.

mod blr;
mod ggml;
mod gptq;
pub mod trellis;
pub mod vbit;

use crate::{
    Error, Result,
    input_stats::InputStats,
    linalg::{difference, row_major, sum_of_squares},
    target::Target,
};
use blr::BlrShape;
use faer::Mat;
use ggml::GgmlType;
use gptq::Gptq;
use lowbeam_codec::{Band, BlrPath, Codec, Encoder, OpenMatrix, Rounding, Tensor, Trellis};
use lowbeam_engine::is_finite;
use lowbeam_error::ensure;
use rayon::prelude::*;
use std::sync::Arc;
use trellis::Ldlq;

/// What is known about a matrix's inputs.
#[derive(Clone, Copy)]
pub enum InputInfo<'a> {
    Unknown,
    /// An estimate of each input's mean square, which is the Hessian's diagonal. llama.cpp calls it an imatrix.
    Importance(&'a [f32]),
    Calibrated(&'a InputStats),
}

/// A tensor as it goes into the file.
pub struct Encoded {
    pub tensor: Tensor,
    /// See [`relative_error`].
    pub relative_error: f64,
}

/// Encodes a matrix. `row_importance` bears only on vbit's widths.
pub fn matrix(source: &Tensor, target: Target, inputs: InputInfo, row_importance: Option<&[f64]>) -> Result<Tensor> {
    let matrix = source.matrix()?.open()?;
    match target {
        Target::Fixed(codec) if codec.is_float() => round(source, &matrix, codec, &[], InputInfo::Unknown),
        Target::Fixed(codec) if codec == source.codec() => Ok(source.clone()),
        Target::Fixed(Codec::Trellis(trellis)) => search_trellis(source, &matrix, trellis, inputs),
        Target::Fixed(codec) => match GgmlType::of(codec) {
            Some(kind) => {
                let payload = kind.encode(source.name(), &matrix, inputs)?;
                Ok(Tensor::new(source.name(), codec, source.shape().to_vec(), Arc::new(payload))?)
            }
            None => round(source, &matrix, codec, &[], inputs),
        },
        Target::Vbit { bits } => {
            let widths = vbit::choose_widths(&vbit::row_energies(&matrix, row_importance), bits);
            round(source, &matrix, Codec::VbitRo, &widths, inputs)
        }
        Target::Blr { bits, paths } => {
            factorise(source, &matrix, BlrShape::new(matrix.rows(), matrix.cols(), bits, paths), inputs)
        }
    }
}

/// The most bytes that [`matrix()`] makes.
pub fn max_payload_len(source: &Tensor, target: Target) -> usize {
    let rows = source.shape()[0];
    let cols = source.shape()[1];
    match target {
        Target::Fixed(codec) if codec == source.codec() => source.payload_len(),
        Target::Fixed(codec) => match codec.payload_len(source.shape()) {
            Ok(Some(len)) => len,
            _ => Encoder::new(codec, rows, cols).payload_len(),
        },
        Target::Vbit { bits } => {
            // An encoder without widths counts all but the codes.
            let without_codes = Encoder::new(Codec::VbitRo, rows, cols).payload_len();
            without_codes + cols / 8 * vbit::width_budget(rows, bits) as usize
        }
        Target::Blr { bits, paths } => {
            let BlrShape { paths, rank } = BlrShape::new(rows, cols, bits, paths);
            BlrPath::payload_len(paths, rank, rows, cols)
        }
    }
}

/// Encodes a small tensor in the first of f16, bf16 and f32 that changes none of its values.
pub fn exactly(source: &Tensor) -> Result<Tensor> {
    let values = source.to_f32()?;
    check_finite(source, &values)?;
    for codec in [Codec::F16, Codec::Bf16] {
        // The encoder refuses a value that is beyond the codec's range.
        if let Ok(bytes) = Encoder::new(codec, 1, values.len()).encode(&|_, out| out.copy_from_slice(&values)) {
            let tensor = Tensor::new(source.name(), codec, source.shape().to_vec(), Arc::new(bytes))?;
            if tensor.to_f32()? == values {
                return Ok(tensor);
            }
        }
    }
    Ok(Tensor::from_f32(source.name(), source.shape().to_vec(), &values))
}

/// Encodes a matrix in any codec but blr. `widths` is for vbit.
fn round(source: &Tensor, matrix: &OpenMatrix, codec: Codec, widths: &[u8], inputs: InputInfo) -> Result<Tensor> {
    let encode_with = |rounding: Rounding| {
        let encoder = Encoder { codec, rows: matrix.rows(), cols: matrix.cols(), widths, rounding };
        encoder.encode(&|first_row, out| read_corrected_rows(matrix, inputs, first_row, out))
    };
    let bytes = match (inputs, codec.encoded_block_len()) {
        // The codecs without blocks always round to the nearest value.
        (_, None) => encode_with(Rounding::Plain),
        // Equal importances make the encoder try more scales than `Plain` would.
        (InputInfo::Unknown, Some(_)) => encode_with(Rounding::Weighted(&vec![1.0; matrix.cols()])),
        (InputInfo::Importance(importance), Some(_)) => encode_with(Rounding::Weighted(importance)),
        (InputInfo::Calibrated(stats), Some(block_len)) => {
            let gptq = stats.factorised(block_len, Gptq::new)?;
            encode_with(Rounding::Custom(&|band: &mut Band| gptq.round(band)))
        }
    };
    let bytes = bytes.map_err(|error| Error::model(format!("tensor {}: {error}", source.name())))?;
    Ok(Tensor::new(source.name(), codec, source.shape().to_vec(), Arc::new(bytes))?)
}

/// Encodes a matrix in a trellis codec.
fn search_trellis(source: &Tensor, matrix: &OpenMatrix, trellis: Trellis, inputs: InputInfo) -> Result<Tensor> {
    let ldlq = match inputs {
        InputInfo::Unknown => Ldlq::new(Mat::identity(matrix.cols(), matrix.cols()).as_ref())?.into(),
        InputInfo::Importance(importance) => Ldlq::new(diagonal_matrix(importance).as_ref())?.into(),
        InputInfo::Calibrated(stats) => stats.factorised(0, |hessian, _| Ldlq::new(hessian))?,
    };
    let read_rows = |first_row: usize, out: &mut [f32]| {
        read_corrected_rows(matrix, inputs, first_row, out);
        check_finite(source, out)
    };
    let payload = trellis::encode(source.name(), trellis, &ldlq, matrix.rows(), &read_rows)?;
    Ok(Tensor::new(source.name(), Codec::Trellis(trellis), source.shape().to_vec(), Arc::new(payload))?)
}

fn diagonal_matrix(diagonal: &[f32]) -> Mat<f32> {
    Mat::from_fn(diagonal.len(), diagonal.len(), |row, col| if row == col { diagonal[row] } else { 0.0 })
}

/// Encodes a matrix in blr.
fn factorise(source: &Tensor, matrix: &OpenMatrix, shape: BlrShape, inputs: InputInfo) -> Result<Tensor> {
    let cols = matrix.cols();
    let mut weights = vec![0.0; matrix.rows() * cols];
    read_corrected_rows(matrix, inputs, 0, &mut weights);
    check_finite(source, &weights)?;
    let weights = row_major(&weights, cols);

    let encode_with_diagonal =
        |diagonal: &[f32]| blr::encode(weights, diagonal_matrix(diagonal).as_ref(), shape, blr::ADMM_ROUNDS);
    let paths = match inputs {
        InputInfo::Unknown => encode_with_diagonal(&vec![1.0; cols])?,
        InputInfo::Importance(importance) => encode_with_diagonal(importance)?,
        InputInfo::Calibrated(stats) => {
            blr::encode(weights, stats.hessian.as_ref(), shape, blr::CALIBRATED_ADMM_ROUNDS)?
        }
    };
    Ok(Tensor::from_blr(source.name(), &paths)?)
}

/// Fills `out` with whole rows of the weights that the encoding is to approximate.
fn read_corrected_rows(matrix: &OpenMatrix, inputs: InputInfo, first_row: usize, out: &mut [f32]) {
    matrix.take_rows(first_row, out);
    if let InputInfo::Calibrated(stats) = inputs {
        stats.correct_weights(first_row, out);
    }
}

fn check_finite(source: &Tensor, values: &[f32]) -> Result<()> {
    ensure!(is_finite(values), "tensor {} holds a NaN or an infinity: download the model again", source.name());
    Ok(())
}

/// The RMS of the error over that of the original. With calibration it is measured on the results of a sample of the
/// rows, and otherwise on all weights.
pub fn relative_error(source: &Tensor, encoded: &Tensor, inputs: InputInfo) -> Result<f64> {
    let source = source.matrix()?.open()?;
    let encoded = encoded.matrix()?.open()?;
    let (error, original) = match inputs {
        InputInfo::Calibrated(stats) => output_energies(&source, &encoded, stats),
        InputInfo::Unknown | InputInfo::Importance(_) => weight_energies(&source, &encoded),
    };
    Ok((error / original.max(f64::MIN_POSITIVE)).sqrt())
}

/// The sums of squares of the weights' errors, and of the weights.
fn weight_energies(source: &OpenMatrix, encoded: &OpenMatrix) -> (f64, f64) {
    const ROWS_PER_TASK: usize = 128;
    let measure_rows = |first_row: usize| {
        let wanted = read_rows(source, first_row, ROWS_PER_TASK);
        let decoded = read_rows(encoded, first_row, ROWS_PER_TASK);
        (sum_of_squares(&difference(&decoded, &wanted)), sum_of_squares(&wanted))
    };
    // The parts are collected before they are summed, so that the sums do not depend on the threads.
    let (errors, originals): (Vec<f64>, Vec<f64>) =
        (0..source.rows()).into_par_iter().step_by(ROWS_PER_TASK).map(measure_rows).unzip();
    (errors.iter().sum(), originals.iter().sum())
}

/// The sums of squares of the results' errors, and of the results, for a few runs of rows from all over the matrix.
fn output_energies(source: &OpenMatrix, encoded: &OpenMatrix, stats: &InputStats) -> (f64, f64) {
    const RUNS: usize = 8;
    const ROWS_PER_RUN: usize = 8;
    let mut errors = Vec::new();
    let mut all_wanted = Vec::new();
    for first_row in (0..source.rows()).step_by(source.rows().div_ceil(RUNS).max(ROWS_PER_RUN)) {
        let mut wanted = read_rows(source, first_row, ROWS_PER_RUN);
        let decoded = read_rows(encoded, first_row, ROWS_PER_RUN);
        // Rows that were only copied did not aim at the corrected weights, and have no error.
        if wanted != decoded {
            stats.correct_weights(first_row, &mut wanted);
        }
        errors.extend(difference(&decoded, &wanted));
        all_wanted.extend(wanted);
    }
    (stats.output_energy(&errors), stats.output_energy(&all_wanted))
}

/// So many rows from `first_row` on, or as many as there are.
fn read_rows(matrix: &OpenMatrix, first_row: usize, count: usize) -> Vec<f32> {
    let mut values = vec![0.0; count.min(matrix.rows() - first_row) * matrix.cols()];
    matrix.take_rows(first_row, &mut values);
    values
}
