//! The encoders of every CMF codec that is written, except blr. Their bytes do not depend on the number of threads.
//!
//! Rows are encoded in parallel, a *band* of them at a time. In the codecs with blocks, a [`Band`] takes several
//! candidate scales for each block (`candidates`), rounds the block with each and keeps the best (`search`), and then
//! lays out the codes (`pack`). The 8-bit codecs have one scale for a row, and an encoder of their own (`q8`).

mod band;
mod candidates;
mod lanes;
mod pack;
mod q8;
mod search;
mod trained;

pub use band::Band;
pub use search::Metric;

use crate::{Codec, Result, ensure, float, layout::vbit, strips::Strips};
use half::{bf16, f16};
use rayon::prelude::*;

/// The rows of a band, which one thread encodes at a time.
const BAND_ROWS: usize = 32;

/// Fills a buffer with whole rows of the source, from the given row on.
type ReadRows<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// What the codecs with blocks minimise. The others just take the nearest value.
#[derive(Clone, Copy)]
pub enum Rounding<'a> {
    /// The squared error. This is the fastest, since it tries the fewest scales.
    Plain,
    /// The squared error times an importance for each column, as with llama.cpp's imatrix.
    Weighted(&'a [f32]),
    /// Whatever this function does, which must call [`Band::round`] once for every block of every row.
    Custom(&'a (dyn Fn(&mut Band) + Sync)),
}

/// The settings with which one matrix is encoded.
#[derive(Clone, Copy)]
pub struct Encoder<'a> {
    pub codec: Codec,
    pub rows: usize,
    pub cols: usize,
    /// For vbit_ro, each row's bits: one of [`Encoder::WIDTHS`]. Other codecs ignore it.
    pub widths: &'a [u8],
    pub rounding: Rounding<'a>,
}

impl Encoder<'_> {
    pub const WIDTHS: [u8; 5] = vbit::WIDTHS;

    /// An encoder with plain rounding and no widths.
    pub fn new(codec: Codec, rows: usize, cols: usize) -> Self {
        Self { codec, rows, cols, widths: &[], rounding: Rounding::Plain }
    }

    /// The bytes that [`encode`](Self::encode) makes.
    pub fn payload_len(&self) -> usize {
        let mut len = self.codec.strips_len(self.rows, self.cols) + self.table_len();
        if self.codec == Codec::VbitRo {
            len += self.widths.iter().map(|&width| vbit::codes_len(self.cols, width)).sum::<usize>();
        }
        len
    }

    /// Makes the payload. `read_rows` fills a buffer with whole rows, from the given row on.
    pub fn encode(&self, read_rows: ReadRows) -> Result<Vec<u8>> {
        self.check()?;
        let col_factors = if self.codec == Codec::Q8TwoField { Some(q8::col_factors(self, read_rows)?) } else { None };

        // No codec has both a table and a tail, except vbit_ro, whose codes come after its table.
        let mut payload = vec![0; self.payload_len()];
        let row_lens = self.codec.strips(self.cols);
        let (main, rest) = payload.split_at_mut(self.rows * row_lens.main);
        let (scales, rest) = rest.split_at_mut(self.rows * row_lens.scales);
        let (table, tail) = rest.split_at_mut(self.table_len());
        if let Some(col_factors) = &col_factors {
            float::encode(Codec::F16, col_factors, table);
        } else if self.codec == Codec::VbitRo {
            self.write_row_offsets(table);
        }

        let mut unassigned = Strips { main, scales, tail };
        let mut tasks = Vec::new();
        for first_row in (0..self.rows).step_by(BAND_ROWS) {
            let band_rows = first_row..self.rows.min(first_row + BAND_ROWS);
            tasks.push((first_row, unassigned.split_off(band_rows.map(|row| self.row_lens(row)).sum())));
        }
        tasks.into_par_iter().try_for_each_init(
            || Band::new(self),
            |band, (first_row, out)| {
                self.read_band(read_rows, first_row, &mut band.values)?;
                self.encode_band(band, first_row, col_factors.as_deref(), out);
                Ok(())
            },
        )?;
        Ok(payload)
    }

    fn check(&self) -> Result<()> {
        let Self { codec, rows, cols, widths, .. } = *self;
        ensure!(codec.can_encode() || codec == Codec::VbitRo, "{codec} has no encoder here");
        codec.payload_len(&[rows, cols])?;
        if codec == Codec::VbitRo {
            let has_widths = widths.len() == rows && widths.iter().all(|width| Self::WIDTHS.contains(width));
            ensure!(has_widths, "{codec} needs a width for each row");
            ensure!(u32::try_from(self.payload_len()).is_ok(), "{codec} holds at most 4 GiB; use q4tp");
        }
        Ok(())
    }

    /// The bytes of one row in each strip, with vbit's codes as its tail.
    fn row_lens(&self, row: usize) -> Strips<usize> {
        let mut lens = self.codec.strips(self.cols);
        if self.codec == Codec::VbitRo {
            lens.tail = vbit::codes_len(self.cols, self.widths[row]);
        }
        lens
    }

    /// The bytes of the table that follows the scales.
    fn table_len(&self) -> usize {
        match self.codec {
            Codec::Q8TwoField => 2 * self.cols,
            Codec::VbitRo => vbit::offset_table_len(self.codec, self.rows),
            // No outliers are written, so the table is only its index, and all zeros.
            Codec::Q1t => 4 * (self.rows + 1),
            _ => 0,
        }
    }

    /// Fills vbit_ro's table, whose first entry stays 0.
    fn write_row_offsets(&self, table: &mut [u8]) {
        let mut row_end = 0;
        for (entry, &width) in table.as_chunks_mut().0[1..].iter_mut().zip(self.widths) {
            row_end += vbit::codes_len(self.cols, width) as u32;
            *entry = row_end.to_le_bytes();
        }
    }

    /// Reads the band that starts at `first_row`, and checks that the codec can hold its weights.
    fn read_band(&self, read_rows: ReadRows, first_row: usize, values: &mut Vec<f32>) -> Result<()> {
        values.resize(BAND_ROWS.min(self.rows - first_row) * self.cols, 0.0);
        read_rows(first_row, values);
        let largest = lanes::max_magnitude(values);
        ensure!(largest.is_finite(), "a weight is NaN or infinite; the checkpoint is damaged");
        let limit = match self.codec {
            Codec::F32 => f32::MAX,
            Codec::Bf16 => bf16::MAX.to_f32(),
            // The quantised codecs have f16 scales.
            _ => f16::MAX.to_f32(),
        };
        ensure!(largest <= limit, "a weight of {largest:e} is too large for {}; keep the file's own codec", self.codec);
        Ok(())
    }

    /// Encodes a band that has been read into its part of each strip.
    fn encode_band(&self, band: &mut Band, first_row: usize, col_factors: Option<&[f32]>, mut out: Strips<&mut [u8]>) {
        let has_blocks = self.codec.encoded_block_len().is_some();
        if has_blocks {
            band.round_all(first_row);
        }
        for row in 0..band.rows() {
            let row_out = out.split_off(self.row_lens(first_row + row));
            let weights = &mut band.values[row * self.cols..][..self.cols];
            if has_blocks {
                band.pack_row(row, row_out);
            } else if self.codec.is_float() {
                float::encode(self.codec, weights, row_out.main);
            } else {
                q8::encode_row(weights, col_factors, row_out);
            }
        }
    }
}
