//! Packs a matrix of integer codes and their scales, exactly.
//!
//! CUDA takes a code `q` in the low bits of an f16 as the subnormal number `q · 2^−24`. So each row's scales are raised
//! to just under 2^15, and the row's header has the factor that undoes both. Codes that are floats need no such
//! factor for their reading.

use super::chunk::{column_factor_index, write_codes, write_scales};
use super::grid::write_indices;
use super::matrix::{Outliers, Packed, Packer, RowHeader, Scratch, Shape};
use super::range::{lifting_exponent, lifting_factor, peak};
use super::trellis::write_symbols;
use crate::kernel::layout::{CHUNK_COLUMNS, E4M3_IN_F16, Layout};
use crate::kernel::target::Target;
use half::f16;
use lowbeam_codec::{Codec, Row, Scales, Scheme, e4m3_to_f32};
use lowbeam_plan::Result;
use std::sync::{Mutex, PoisonError};

/// A row's largest scale is raised to just under 2 to this power.
const SCALE_EXPONENT: i32 = 15;
/// Likewise the largest column factor.
const COLUMN_FACTOR_EXPONENT: i32 = 11;
/// Undoes the reading of codes as subnormal f16.
const SUBNORMAL_FACTOR: f32 = (1 << 24) as f32;

/// A quantised matrix that can be read a row at a time.
pub struct Quantized<'a> {
    /// Is named in errors.
    pub codec: Codec,
    pub scheme: Scheme,
    pub shape: Shape,
    pub column_factors: Option<Vec<f32>>,
    pub unpack_row: &'a (dyn Fn(usize, &mut Row) + Sync),
}

impl Quantized<'_> {
    pub fn pack(&self, target: &Target) -> Result<Packed> {
        let Self { codec, scheme, shape, .. } = *self;
        let layout = Layout::of(codec, scheme, self.column_factors.is_some(), target.profile().bytewise_codes)?;
        let outliers = Mutex::new(Outliers::new());
        let unpack_row = |row_index: usize, row: &mut Row| {
            (self.unpack_row)(row_index, row);
            if !row.outliers.is_empty() {
                outliers.lock().unwrap_or_else(PoisonError::into_inner).insert(row_index, row.outliers.clone());
            }
        };
        let mut packed = packer(layout, scheme, shape, self.column_factors.as_deref(), unpack_row).pack();
        packed.append_outliers(&outliers.into_inner().unwrap_or_else(PoisonError::into_inner));
        Ok(packed)
    }
}

/// Packs the codes and scales of the rows that `unpack_row` gives, without any outliers.
pub fn packer<'a>(
    layout: Layout,
    scheme: Scheme,
    shape: Shape,
    column_factors: Option<&[f32]>,
    unpack_row: impl Fn(usize, &mut Row) + Sync + 'a,
) -> Packer<'a> {
    let reading_factor = if layout.float_codes { 1.0 } else { SUBNORMAL_FACTOR };
    let code_factor = reading_factor * layout.level_step(scheme.levels);
    let (column_factors, column_lift) = lift_column_factors(&layout, column_factors);
    Packer::of_rows(layout, shape, &column_factors, move |Scratch { row, .. }, row_index, chunks| {
        unpack_row(row_index, row);
        match (&layout.grid, layout.trellis) {
            (Some(grid), _) => write_indices(&layout, grid, row, row_index, chunks),
            (None, Some(trellis)) => write_symbols(&layout, trellis, &row.indices, row_index, chunks),
            (None, None) => write_codes(&layout, &row.codes, row_index, chunks),
        }
        write_scales(&layout, scheme.scales, row, row_index, chunks);
        let header = raise_scales(scheme.scales, row);
        RowHeader { result_factor: header.result_factor * row.factor * code_factor / column_lift, ..header }
    })
}

/// The column factors as they are stored, if there are any, and the power of two by which they were multiplied.
fn lift_column_factors(layout: &Layout, factors: Option<&[f32]>) -> (Vec<f16>, f32) {
    let Some(factors) = factors else { return (Vec::new(), 1.0) };
    let lift = lifting_factor(peak(factors.iter().copied()), COLUMN_FACTOR_EXPONENT);
    let mut stored = vec![f16::ZERO; factors.len().next_multiple_of(CHUNK_COLUMNS)];
    for (column, factor) in factors.iter().enumerate() {
        stored[column_factor_index(layout, column)] = f16::from_f32(factor * lift);
    }
    (stored, lift)
}

/// The header that raises a row's scales to just under 2^15, with the result factor that undoes that.
fn raise_scales(scales: Scales, row: &Row) -> RowHeader {
    let largest_min = largest_magnitude(&row.half_mins);
    match scales {
        Scales::Row => {
            // No scale is stored, so the kernels use the header's alone.
            let scale_factor = (1 << (SCALE_EXPONENT - 1)) as f32;
            RowHeader { scale_factor, ladder_step: 0.0, result_factor: row.halves[0].to_f32() / scale_factor }
        }
        // Mins are not multiplied by a code, so they may be raised further than scales.
        Scales::Half { .. } => raise_to_fit(largest_magnitude(&row.halves).max(largest_min / 256.0)),
        Scales::ZeroPoint { .. } => raise_to_fit(largest_magnitude(&row.halves)),
        Scales::OddSteps { .. } => raise_to_fit(largest_magnitude(&row.halves) * f32::from(2 * largest_sub(row) + 1)),
        Scales::E4m3 => {
            let header = raise_to_fit(e4m3_to_f32(largest_sub(row)));
            RowHeader { scale_factor: header.scale_factor * E4M3_IN_F16, ..header }
        }
        Scales::TwoLevel { .. } => {
            let largest_sub_scale = peak(row.subs.iter().map(|&sub_scale| (sub_scale as i8).into()));
            raise_to_fit((largest_magnitude(&row.halves) * largest_sub_scale).max(largest_min / 4.0))
        }
        Scales::Exponent => raise_ladder(-128.0, 1.0, &row.subs),
        Scales::Ladder { zero_rung } => {
            let start = row.halves[0].to_f32();
            let step = row.halves[1].to_f32();
            // With a rung for zero, the ladder starts at rung 1 and its scales are halved.
            raise_ladder(if zero_rung { start - step - 1.0 } else { start }, step, &row.subs)
        }
    }
}

fn raise_to_fit(largest_scale: f32) -> RowHeader {
    let scale_factor = lifting_factor(largest_scale, SCALE_EXPONENT);
    RowHeader { scale_factor, ladder_step: 0.0, result_factor: scale_factor.recip() }
}

/// The scale at rung `k` is `2^(start + k · step)`, so adding to `start` raises them all.
fn raise_ladder(start: f32, step: f32, rungs: &[u8]) -> RowHeader {
    let top_rung = f32::from(rungs.iter().copied().max().unwrap_or(0));
    let largest_scale = start.max(start + top_rung * step).exp2();
    let exponent = lifting_exponent(largest_scale, SCALE_EXPONENT);
    RowHeader { scale_factor: start + exponent as f32, ladder_step: step, result_factor: 2f32.powi(-exponent) }
}

fn largest_sub(row: &Row) -> u8 {
    row.subs.iter().copied().max().unwrap_or(0)
}

fn largest_magnitude(halves: &[f16]) -> f32 {
    const ALL_BUT_SIGN: u16 = 0x7FFF;
    f16::from_bits(halves.iter().map(|half| half.to_bits() & ALL_BUT_SIGN).max().unwrap_or(0)).to_f32()
}
