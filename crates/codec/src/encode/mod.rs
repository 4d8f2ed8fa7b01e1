//! The encoders of every CMF codec that is written, but blr. Their bytes do not depend on the number of threads.
//!
//! Rows are encoded in bands. In the codecs with a scale for each group, a [`Band`] tries several scales for a group
//! (`scales`), rounds with each and keeps the best (`search`), and then lays the codes out (`pack`).

mod band;
mod eight;
mod pack;
mod scales;
mod search;

pub use band::Band;
pub use search::Metric;

use crate::{Codec, Result, ensure, float, layout::vbit, matrix::CHUNK_ROWS};
use half::{bf16, f16};
use rayon::prelude::*;

/// Fills a buffer with whole rows of the source, from the given row on.
type Read<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// What the codecs with groups minimise. The others just take the nearest value.
#[derive(Clone, Copy)]
pub enum Rounding<'a> {
    /// The squared error.
    Plain,
    /// The squared error, times a weight for each column.
    Weighted(&'a [f32]),
    /// Whatever this does, which must call [`Band::round`] once for every group of every row.
    Custom(&'a (dyn Fn(&mut Band) + Sync)),
}

#[derive(Clone, Copy)]
pub struct Encoder<'a> {
    pub codec: Codec,
    pub rows: usize,
    pub cols: usize,
    /// For vbit_ro, each row's bits: one of [`Encoder::WIDTHS`].
    pub widths: &'a [u8],
    pub rounding: Rounding<'a>,
}

impl Encoder<'_> {
    pub const WIDTHS: [u8; 5] = vbit::WIDTHS;

    pub fn new(codec: Codec, rows: usize, cols: usize) -> Self {
        Self { codec, rows, cols, widths: &[], rounding: Rounding::Plain }
    }

    /// The bytes that [`encode`](Self::encode) makes.
    pub fn payload_len(&self) -> usize {
        let Self { codec, rows, cols, .. } = *self;
        let codes = self.widths.iter().map(|&width| cols / 8 * usize::from(width));
        codec.strips_len(rows, cols) + self.table_len() + if codec == Codec::VbitRo { codes.sum() } else { 0 }
    }

    /// The payload. `read` fills a buffer with whole rows, from the given row on.
    pub fn encode(&self, read: Read) -> Result<Vec<u8>> {
        let Self { codec, rows, cols, widths, .. } = *self;
        let variable = codec == Codec::VbitRo;
        ensure!(codec.can_encode() || variable, "{codec} has no encoder here");
        codec.payload_len(&[rows, cols])?;
        let legal = widths.len() == rows && widths.iter().all(|width| Self::WIDTHS.contains(width));
        ensure!(legal || !variable, "{codec} needs a width for each row");
        ensure!(!variable || u32::try_from(self.payload_len()).is_ok(), "{codec} holds at most 4 GiB; use q4tp");

        let factors = if codec == Codec::Q8TwoField { eight::column_factors(self, read)? } else { Vec::new() };
        let lens = |row: usize| match codec.strips(cols) {
            [a, b, _] if variable => [a, b, cols / 8 * usize::from(widths[row])],
            strips => strips,
        };
        let mut bytes = vec![0; self.payload_len()];
        let (mut a, rest) = bytes.split_at_mut(rows * lens(0)[0]);
        let (mut b, rest) = rest.split_at_mut(rows * lens(0)[1]);
        // No codec with a table has a third strip before it. q1t's table of outliers stays empty.
        let (table, mut c) = rest.split_at_mut(self.table_len());
        float::encode(Codec::F16, &factors, table);
        if variable {
            let mut end = 0;
            for (row, entry) in table.as_chunks_mut().0[1..].iter_mut().enumerate() {
                end += lens(row)[2] as u32;
                *entry = end.to_le_bytes();
            }
        }

        let band_lens = |first: usize| {
            let rows = (first..rows.min(first + CHUNK_ROWS)).map(lens);
            rows.fold([0; 3], |sums, row| std::array::from_fn(|i| sums[i] + row[i]))
        };
        let firsts = (0..rows).step_by(CHUNK_ROWS);
        let bands: Vec<_> = firsts.map(|first| (first, take([&mut a, &mut b, &mut c], band_lens(first)))).collect();
        bands.into_par_iter().try_for_each_init(
            || Band::new(self),
            |band, (first, [mut a, mut b, mut c])| {
                self.read_band(read, first, &mut band.values)?;
                if codec.group().is_some() {
                    band.round_all(first);
                }
                for row in 0..band.rows() {
                    let out = take([&mut a, &mut b, &mut c], lens(first + row));
                    let values = &mut band.values[row * cols..][..cols];
                    match codec {
                        Codec::Q8Row | Codec::Q8TwoField => eight::row(values, &factors, out),
                        _ if codec.is_float() => float::encode(codec, values, out[0]),
                        _ => band.pack(row, out),
                    }
                }
                Ok(())
            },
        )?;
        Ok(bytes)
    }

    fn table_len(&self) -> usize {
        match self.codec {
            Codec::Q8TwoField => 2 * self.cols,
            Codec::VbitRo | Codec::Q1t => 4 * (self.rows + 1),
            _ => 0,
        }
    }

    /// Reads the band that starts at row `first`, and checks that the codec can hold its weights.
    fn read_band(&self, read: Read, first: usize, values: &mut Vec<f32>) -> Result<()> {
        values.resize(CHUNK_ROWS.min(self.rows - first) * self.cols, 0.0);
        read(first, values);
        let largest = largest(values);
        ensure!(largest.is_finite(), "a weight is NaN or infinite; the checkpoint is damaged");
        let limit = match self.codec {
            Codec::F32 => f32::MAX,
            Codec::Bf16 => bf16::MAX.to_f32(),
            _ => f16::MAX.to_f32(),
        };
        ensure!(largest <= limit, "a weight of {largest:e} is too large for {}; keep the file's own codec", self.codec);
        Ok(())
    }
}

/// Splits so many bytes off the front of each strip.
fn take<'a>(rest: [&mut &'a mut [u8]; 3], lens: [usize; 3]) -> [&'a mut [u8]; 3] {
    std::array::from_fn(|i| rest[i].split_off_mut(..lens[i]).unwrap_or_default())
}

/// Sums side by side: a fixed order that the compiler can vectorise.
const LANES: usize = 8;
/// Adding this to a small f32 rounds it to an integer, ties to even, and leaves that integer in its low bits.
const ROUNDER: f32 = 12_582_912.0;

/// The largest magnitude, or NaN. As integers, magnitudes keep their order and NaN is the largest.
#[inline]
fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |most, w| most.max(w.abs().to_bits() as i32)) as u32)
}

/// `f32::clamp` in two instructions.
#[inline(always)]
fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if x < high { x } else { high };
    if x > low { x } else { low }
}

/// The smallest scale at which levels from `-below` to `above` reach every weight.
#[inline]
fn reaching_scale(weights: &[f32], below: f32, above: f32) -> f32 {
    let (up, down) = (1.0 / above, -1.0 / below);
    let needed = |w: f32| if w > 0.0 { w * up } else { w * down };
    f32::from_bits(weights.iter().fold(0, |most, &w| most.max(needed(w).to_bits() as i32)) as u32)
}
