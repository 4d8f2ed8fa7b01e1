//! A number for each block of weights: a scale, a min or a zero point.

use super::Stack;
use crate::{Codec, Result, Storage, e4m3_is_nan, e4m3_to_f32, ensure, float};
use half::{f16, slice::HalfFloatSliceExt};
use std::{fmt, sync::Arc};

/// The type of a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    F32,
    F16,
    Bf16,
    E4m3,
    /// A byte that stands for `2^(byte − 127)`, or for NaN if it is 255.
    E8m0,
}

impl Number {
    pub(super) fn is_wide_float(self) -> bool {
        self.len() > 1
    }

    fn len(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::E4m3 | Self::E8m0 => 1,
        }
    }

    fn decode(self, bytes: &[u8], out: &mut [f32]) {
        let mut decode_bytes = |decode: fn(u8) -> f32| {
            out.iter_mut().zip(bytes).for_each(|(value, &byte)| *value = decode(byte));
        };
        match self {
            Self::E4m3 => decode_bytes(|byte| if e4m3_is_nan(byte) { f32::NAN } else { e4m3_to_f32(byte) }),
            Self::E8m0 => decode_bytes(|byte| if byte == u8::MAX { f32::NAN } else { power_of_two(byte) }),
            Self::F32 => float::decode(Codec::F32, bytes, out),
            Self::F16 => float::decode(Codec::F16, bytes, out),
            Self::Bf16 => float::decode(Codec::Bf16, bytes, out),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// `2^(exponent − 127)`.
fn power_of_two(exponent: u8) -> f32 {
    if exponent == 0 { f32::MIN_POSITIVE / 2.0 } else { f32::from_bits(u32::from(exponent) << 23) }
}

/// A table with a number for each block of each matrix.
#[derive(Clone)]
pub struct BlockValues {
    pub number: Number,
    pub storage: Arc<dyn Storage>,
    /// The rows and the columns of a block. Those at a matrix's edges are cut short.
    pub block: [usize; 2],
    /// Whether the table is `[column blocks, row blocks]`, as in AWQ and GPTQ.
    pub is_transposed: bool,
}

impl BlockValues {
    /// The blocks down and across one matrix.
    pub(super) fn counts(&self, stack: Stack) -> [usize; 2] {
        [stack.rows.div_ceil(self.block[0]), stack.cols.div_ceil(self.block[1])]
    }

    pub(super) fn fits(&self, stack: Stack) -> bool {
        if self.block.contains(&0) || (self.is_transposed && stack.matrices > 1) {
            return false;
        }
        let [down, across] = self.counts(stack);
        self.storage.bytes().len() == stack.matrices * down * across * self.number.len()
    }

    /// Fills `out` with the stored number of each of a row's groups, which have `group_size` columns.
    pub(super) fn copy_row(&self, stack: Stack, row: usize, group_size: usize, out: &mut [u8]) {
        match self.number.len() {
            1 => self.copy_numbers::<1>(stack, row, group_size, out),
            2 => self.copy_numbers::<2>(stack, row, group_size, out),
            _ => self.copy_numbers::<4>(stack, row, group_size, out),
        }
    }

    /// Each number has `N` bytes.
    fn copy_numbers<const N: usize>(&self, stack: Stack, row: usize, group_size: usize, out: &mut [u8]) {
        let [down, across] = self.counts(stack);
        let table_row = row / stack.rows * down + row % stack.rows / self.block[0];
        let table = self.storage.bytes().as_chunks::<N>().0;
        let out = out.as_chunks_mut::<N>().0;
        let repeats = self.block[1].div_ceil(group_size);
        if self.is_transposed {
            repeat_each(table[table_row..].iter().step_by(down).copied(), repeats, out);
        } else {
            repeat_each(table[table_row * across..][..across].iter().copied(), repeats, out);
        }
    }

    /// Like [`copy_row`](Self::copy_row), but decodes the numbers, and fails unless they are finite.
    pub(super) fn read_row(&self, stack: Stack, row: usize, group_size: usize, out: &mut Decoded) -> Result<()> {
        let groups = stack.cols.div_ceil(group_size);
        out.stored.resize(groups * self.number.len(), 0);
        out.values.resize(groups, 0.0);
        self.copy_row(stack, row, group_size, &mut out.stored);
        self.number.decode(&out.stored, &mut out.values);
        // Without their signs, floats are ordered as their bits are, with NaN last. That search vectorises.
        let largest = out.values.iter().map(|value| value.abs().to_bits()).max();
        out.largest = f32::from_bits(largest.unwrap_or(0));
        ensure!(out.largest.is_finite(), "a scale is NaN or infinite; the file is damaged");
        Ok(())
    }

    pub(super) fn release(&self) {
        self.storage.release(0..self.storage.bytes().len());
    }
}

/// Fills `out` with each value so many times, until it is full.
#[inline]
pub(super) fn repeat_each<T: Copy>(values: impl Iterator<Item = T>, repeats: usize, out: &mut [T]) {
    if repeats == 1 {
        out.iter_mut().zip(values).for_each(|(out, value)| *out = value);
    } else {
        out.chunks_mut(repeats).zip(values).for_each(|(out, value)| out.fill(value));
    }
}

/// One row's numbers from a table. It keeps its memory from row to row.
#[derive(Default)]
pub(super) struct Decoded {
    stored: Vec<u8>,
    values: Vec<f32>,
    halves: Vec<f16>,
    /// The largest magnitude among the values.
    pub largest: f32,
}

impl Decoded {
    pub fn first(&self) -> f32 {
        self.values[0]
    }

    /// Writes each value, divided by the row's factor, as an f16.
    pub fn write_halves(&mut self, factor: f32, out: &mut [u8]) {
        self.values.iter_mut().for_each(|value| *value /= factor);
        self.halves.resize(self.values.len(), f16::ZERO);
        self.halves.convert_from_f32_slice(&self.values);
        for (out, half) in out.as_chunks_mut().0.iter_mut().zip(&self.halves) {
            *out = half.to_le_bytes();
        }
    }
}

/// The factor of a row whose scales become f16, from the largest of them.
///
/// It brings that one to between 1 and 2. For bf16 and E8M0 it is a power of two, so every scale down to 2⁻¹⁷ of the
/// largest stays exact. For f32 it is the largest itself, so a row with one scale loses nothing.
pub(super) fn row_factor(number: Number, largest: f32) -> f32 {
    const EXPONENT: u32 = 255 << 23;
    match number {
        Number::F16 => 1.0,
        _ if !largest.is_normal() => 1.0,
        Number::F32 => largest,
        _ => f32::from_bits(largest.to_bits() & EXPONENT),
    }
}
