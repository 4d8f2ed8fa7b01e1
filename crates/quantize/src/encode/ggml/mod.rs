//! Encodes a matrix in one of ggml's quantisation types.
//!
//! In all of them a weight is `scale · level + offset`, with a scale and an offset for each block. The K types and
//! IQ4_XS store those as small integers, which a super-block's f16 *units* multiply. So a row is encoded in two passes:
//! the first finds the units from the scales that its blocks would like, and the second rounds each block (`search`).

mod pack;
mod search;

use super::{InputInfo, gptq::Gptq, read_corrected_rows};
use crate::{Error, Result};
use half::f16;
use lowbeam_codec::{
    Codec::{self, *},
    Metric, OpenMatrix,
};
use lowbeam_engine::is_finite;
use lowbeam_error::ensure;
use rayon::prelude::*;
use search::{Grid, Levels};
use std::ops::RangeInclusive;

const SUPER_BLOCK_LEN: usize = 256;
/// The rows that one thread encodes at a time. Being fixed, it fixes the order of each sum.
const ROWS_PER_TASK: usize = 32;

/// How a type stores a block.
pub struct GgmlType {
    codec: Codec,
    block_len: usize,
    levels: Levels,
    has_offset: bool,
    /// The sub-scales that a type with super-blocks can store. Its sub-mins have the same range.
    sub_scales: Option<RangeInclusive<f32>>,
}

impl GgmlType {
    /// Gives `None` for any codec that is not written here.
    pub fn of(codec: Codec) -> Option<Self> {
        let integers = |lowest: i8, highest: i8| Levels::Integers { lowest: lowest.into(), highest: highest.into() };
        let (block_len, levels, has_offset, sub_scales) = match codec {
            Q4_0 => (32, integers(-8, 7), false, None),
            Q4_1 => (32, integers(0, 15), true, None),
            Q5_0 => (32, integers(-16, 15), false, None),
            Q5_1 => (32, integers(0, 31), true, None),
            // llama.cpp's kernels negate these levels, so −128 is left out.
            Q8_0 => (32, integers(-127, 127), false, None),
            Iq4Nl => (32, Levels::Iq4, false, None),
            Q2K => (16, integers(0, 3), true, Some(0.0..=15.0)),
            Q3K => (16, integers(-4, 3), false, Some(-32.0..=31.0)),
            Q4K => (32, integers(0, 15), true, Some(0.0..=63.0)),
            Q5K => (32, integers(0, 31), true, Some(0.0..=63.0)),
            Q6K => (16, integers(-32, 31), false, Some(-128.0..=127.0)),
            Iq4Xs => (32, Levels::Iq4, false, Some(-32.0..=31.0)),
            _ => return None,
        };
        Some(Self { codec, block_len, levels, has_offset, sub_scales })
    }

    /// The payload of the matrix, whose width must suit the type.
    pub fn encode(&self, name: &str, matrix: &OpenMatrix, inputs: InputInfo) -> Result<Vec<u8>> {
        let cols = matrix.cols();
        let mut gptq = None;
        let importance = match inputs {
            InputInfo::Unknown => vec![1.0; cols],
            InputInfo::Importance(importance) => importance.to_vec(),
            InputInfo::Calibrated(stats) => {
                gptq = Some(stats.factorised(self.block_len, Gptq::new)?);
                (0..cols).map(|col| stats.hessian[(col, col)]).collect()
            }
        };
        let row_len = self.codec.payload_len(&[cols])?.expect("ggml's types have fixed sizes");
        let mut payload = vec![0; matrix.rows() * row_len];
        payload.par_chunks_mut(ROWS_PER_TASK * row_len).enumerate().try_for_each(|(task, out)| {
            let mut weights = vec![0.0; out.len() / row_len * cols];
            read_corrected_rows(matrix, inputs, task * ROWS_PER_TASK, &mut weights);
            ensure!(is_finite(&weights), "tensor {name} holds a NaN or an infinity: download the model again");
            let rows = self.round_rows(&mut weights, &importance, gptq.as_deref());
            // The weights have their rounded values now.
            ensure!(
                is_finite(&weights),
                Error::model(format!("tensor {name} has weights too large for {}: keep it in bf16", self.codec))
            );
            out.copy_from_slice(&rows.iter().flat_map(|row| pack::row(self, row)).collect::<Vec<u8>>());
            Ok::<(), Error>(())
        })?;
        Ok(payload)
    }

    /// Rounds whole rows, and replaces their weights by the values that they get.
    fn round_rows(&self, weights: &mut [f32], importance: &[f32], gptq: Option<&Gptq>) -> Vec<RoundedRow> {
        let cols = importance.len();
        let mut rows: Vec<RoundedRow> = weights.chunks(cols).map(|row| self.start_row(row, importance)).collect();
        let originals = weights.to_vec();
        let mut round_block = |row: usize, columns: &[usize], block: &mut [f32], metric: Metric| {
            let RoundedRow { units, grids, codes } = &mut rows[row];
            let units = units.get(columns[0] / SUPER_BLOCK_LEN);
            let rounded = search::round(self, block, metric, |grid| self.nearest_storable(grid, units));
            grids[columns[0] / self.block_len] = rounded.grid;
            for ((&column, value), level) in columns.iter().zip(block).zip(rounded.levels) {
                codes[column] = self.levels.code(level);
                *value = rounded.grid.scale * level + rounded.grid.offset;
                weights[row * cols + column] = *value;
            }
        };
        if let Some(gptq) = gptq {
            gptq.round_rows(&originals, &mut round_block);
        } else {
            let all_columns: Vec<usize> = (0..cols).collect();
            for (row, values) in originals.chunks(cols).enumerate() {
                let mut values = values.to_vec();
                for (columns, block) in all_columns.chunks(self.block_len).zip(values.chunks_mut(self.block_len)) {
                    let importance = &importance[columns[0]..][..self.block_len];
                    round_block(row, columns, block, Metric { importance, feedback: &[] });
                }
            }
        }
        rows
    }

    /// A row that has its units, and room for the rest.
    fn start_row(&self, weights: &[f32], importance: &[f32]) -> RoundedRow {
        let mut units = Vec::new();
        if let Some(sub_scales) = &self.sub_scales {
            for (weights, importance) in weights.chunks(SUPER_BLOCK_LEN).zip(importance.chunks(SUPER_BLOCK_LEN)) {
                units.push(self.choose_units(weights, importance, sub_scales));
            }
        }
        let grids = vec![Grid::default(); weights.len() / self.block_len];
        RoundedRow { units, grids, codes: vec![0; weights.len()] }
    }

    /// The units with which the largest scale and offset that a super-block's blocks would like can just be stored.
    fn choose_units(&self, weights: &[f32], importance: &[f32], sub_scales: &RangeInclusive<f32>) -> Grid {
        let mut largest = Grid::default();
        for (block, importance) in weights.chunks(self.block_len).zip(importance.chunks(self.block_len)) {
            let wanted = search::round(self, block, Metric { importance, feedback: &[] }, |grid| grid).grid;
            if wanted.scale.abs() > largest.scale.abs() {
                largest.scale = wanted.scale;
            }
            largest.offset = largest.offset.min(wanted.offset);
        }
        let largest_sub_scale = if self.has_offset { sub_scales.end() } else { sub_scales.start() };
        Grid { scale: to_half(largest.scale / largest_sub_scale), offset: to_half(largest.offset / sub_scales.end()) }
    }

    fn nearest_storable(&self, grid: Grid, units: Option<&Grid>) -> Grid {
        let (Some(units), Some(range)) = (units, &self.sub_scales) else {
            return Grid { scale: to_half(grid.scale), offset: to_half(grid.offset) };
        };
        let multiple = |value: f32, unit: f32| unit * count_units(value, unit).clamp(*range.start(), *range.end());
        Grid { scale: multiple(grid.scale, units.scale), offset: multiple(grid.offset, units.offset) }
    }
}

struct RoundedRow {
    /// For each super-block, what one step of its sub-scales and of its sub-mins is worth. The second is not positive.
    units: Vec<Grid>,
    /// The scale and the offset of each block.
    grids: Vec<Grid>,
    codes: Vec<u8>,
}

/// The whole number of units that comes nearest to a value.
fn count_units(value: f32, unit: f32) -> f32 {
    if unit == 0.0 { 0.0 } else { search::nearest_integer(value / unit) }
}

fn to_half(value: f32) -> f32 {
    f16::from_f32(value).to_f32()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        encode::relative_error,
        input_stats::InputStats,
        linalg::{difference, sum_of_squares},
    };
    use lowbeam_codec::Tensor;
    use std::sync::Arc;

    const COLS: usize = 512;
    /// The squared error that `ggml_quantize_chunk` leaves of a unit Gaussian, with no importance matrix.
    const LLAMA_CPP_ERRORS: [(Codec, f64); 12] = [
        (Q4_0, 7.41e-03),
        (Q4_1, 6.13e-03),
        (Q5_0, 1.83e-03),
        (Q5_1, 1.44e-03),
        (Q8_0, 2.88e-05),
        (Iq4Nl, 5.81e-03),
        (Q2K, 8.82e-02),
        (Q3K, 2.28e-02),
        (Q4K, 5.11e-03),
        (Q5K, 1.31e-03),
        (Q6K, 3.15e-04),
        (Iq4Xs, 5.90e-03),
    ];

    fn gaussian(count: usize) -> Vec<f32> {
        let mut rng = fastrand::Rng::with_seed(count as u64);
        let mut draw = || (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
        (0..count).map(|_| draw()).collect()
    }

    fn matrix_of(weights: &[f32]) -> Tensor {
        Tensor::from_f32("w", vec![weights.len() / COLS, COLS], weights)
    }

    fn encoded(source: &Tensor, codec: Codec, inputs: InputInfo) -> Result<Tensor> {
        let payload = GgmlType::of(codec).unwrap().encode("w", &source.matrix()?.open()?, inputs)?;
        Ok(Tensor::new("w", codec, source.shape().to_vec(), Arc::new(payload))?)
    }

    #[test]
    fn every_type_has_less_error_than_llama_cpp_leaves() {
        let weights = gaussian(64 * COLS);
        for (codec, theirs) in LLAMA_CPP_ERRORS {
            let decoded = encoded(&matrix_of(&weights), codec, InputInfo::Unknown).unwrap().to_f32().unwrap();
            let error = sum_of_squares(&difference(&decoded, &weights)) / sum_of_squares(&weights);
            assert!(error < 1.01 * theirs, "{codec}: {error} against {theirs}");
        }
    }

    #[test]
    fn feedback_halves_the_error_on_correlated_inputs() {
        let mut inputs = gaussian(2048 * COLS);
        for index in 1..inputs.len() {
            inputs[index] += 0.95 * inputs[index - 1];
        }
        let stats = InputStats::new(crate::linalg::row_major(&inputs, COLS));
        let calibrated = InputInfo::Calibrated(&stats);
        let source = matrix_of(&gaussian(8 * COLS));
        for (codec, _) in LLAMA_CPP_ERRORS {
            let error =
                |inputs| relative_error(&source, &encoded(&source, codec, inputs).unwrap(), calibrated).unwrap();
            assert!(error(calibrated).powi(2) < 0.5 * error(InputInfo::Unknown).powi(2), "{codec}");
        }
    }

    #[test]
    fn constant_rows_survive_and_unstorable_ones_are_refused() {
        for (codec, _) in LLAMA_CPP_ERRORS {
            let encode = |value: f32| encoded(&matrix_of(&[value; COLS]), codec, InputInfo::Unknown);
            for value in [0.0, 0.5, -0.5, 1e-30] {
                let decoded = encode(value).unwrap().to_f32().unwrap();
                assert!(decoded.iter().all(|got| (got - value).abs() < 0.01), "{codec}: {value} as {}", decoded[0]);
            }
            assert!(encode(f32::NAN).unwrap_err().to_string().contains("NaN"), "{codec}");
            assert!(encode(1e12).unwrap_err().to_string().contains("too large"), "{codec}");
        }
    }
}
