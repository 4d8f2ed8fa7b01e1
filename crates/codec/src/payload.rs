//! The bytes of a matrix, with what it takes to find a row in them.

use crate::{
    Codec, Result, e4m3_is_nan, ensure,
    layout::{blr::BlrLayout, outliers::Outliers, repacked::RowParts, vbit},
    strips::Strips,
};
use std::{ops::Range, sync::Arc};

/// In mxfp4 and mxfp8, this exponent means NaN.
const NAN_EXPONENT: u8 = 255;
/// One page fault may map this many bytes of a file, if the page cache holds them as one piece.
const MAX_MAPPED_TOGETHER: usize = 2 << 20;

/// Where a payload lives. It is implemented here for `Vec<u8>`, and by the format crate for mapped files.
pub trait Storage: Send + Sync {
    fn bytes(&self) -> &[u8];

    /// Checks the payload against its recorded hash, if it has one. Repeated calls are free.
    fn verify(&self) -> std::result::Result<(), String> {
        Ok(())
    }

    /// Hints that these bytes need not stay in memory. They remain readable.
    fn release(&self, _range: Range<usize>) {}

    /// Hints that these bytes will soon be read, and those around them will not.
    fn prefetch(&self, _range: Range<usize>) {}
}

impl Storage for Vec<u8> {
    fn bytes(&self) -> &[u8] {
        self
    }
}

/// A payload whose length and inner tables are known to agree with its shape, so that no row lies out of bounds.
pub(crate) struct Payload {
    pub codec: Codec,
    pub rows: usize,
    pub cols: usize,
    pub storage: Arc<dyn Storage>,
    pub tables: Tables,
    /// The bytes of one row in each strip.
    row_lens: Strips<usize>,
}

/// What was read from the tables of a codec whose length depends on its contents.
pub(crate) enum Tables {
    /// The codec's length follows from the shape.
    None,
    /// The offset of each vbit row's codes, and then the end of the last.
    VbitRowStarts(Vec<usize>),
    Outliers(Outliers),
    Blr(BlrLayout),
}

impl Payload {
    pub fn new(codec: Codec, rows: usize, cols: usize, storage: Arc<dyn Storage>) -> Result<Self> {
        let bytes = storage.bytes();
        let len = bytes.len();
        let fixed_len = codec.payload_len(&[rows, cols])?;
        let strips_len = codec.strips_len(rows, cols);
        let is_long_enough = match fixed_len {
            Some(fixed_len) => len == fixed_len,
            None => len >= strips_len,
        };
        ensure!(is_long_enough, "{len} bytes do not hold {rows} × {cols} weights in {codec}");
        let tables = match codec {
            Codec::Vbit | Codec::VbitRo => Tables::VbitRowStarts(vbit::row_starts(codec, rows, cols, bytes)?),
            Codec::Q1s => Tables::Outliers(Outliers::read_q1s(rows, cols, &bytes[strips_len..])?),
            Codec::Q1t => Tables::Outliers(Outliers::read_q1t(rows, cols, &bytes[strips_len..])?),
            Codec::Blr => Tables::Blr(BlrLayout::read(rows, cols, bytes)?),
            _ => Tables::None,
        };
        Ok(Payload { codec, rows, cols, tables, row_lens: codec.strips(cols), storage })
    }

    pub fn bytes(&self) -> &[u8] {
        self.storage.bytes()
    }

    /// One row's bytes in the main strip.
    pub fn main_strip(&self, row: usize) -> &[u8] {
        &self.bytes()[row * self.row_lens.main..][..self.row_lens.main]
    }

    /// One row's bytes in each strip.
    pub fn strips(&self, row: usize) -> Strips<&[u8]> {
        let lens = self.row_lens;
        let (all_main, rest) = self.bytes().split_at(self.rows * lens.main);
        let (all_scales, all_tails) = rest.split_at(self.rows * lens.scales);
        Strips {
            main: &all_main[row * lens.main..][..lens.main],
            scales: &all_scales[row * lens.scales..][..lens.scales],
            tail: &all_tails[row * lens.tail..][..lens.tail],
        }
    }

    /// Looks for an 8-bit NaN in one row, and says whether it is a "scale" or a "weight". Kernels would read it as a
    /// large number, and so give a wrong result that nothing shows.
    pub fn part_with_nan(&self, row: usize) -> Option<&'static str> {
        let (exponents, e4m3_codes): (&[u8], &[u8]) = match self.codec {
            Codec::Mxfp4 => (self.strips(row).scales, &[]),
            Codec::GgufFp8 => (&[], self.main_strip(row)),
            Codec::Fp8 | Codec::Fp8Block | Codec::Mxfp8 => {
                let parts = RowParts::lens(self.codec, self.cols).split(self.main_strip(row));
                (if self.codec == Codec::Mxfp8 { parts.scales } else { &[] }, parts.codes)
            }
            _ => return None,
        };
        // Unlike `any`, a fold vectorises.
        let has_nan_code = e4m3_codes.iter().fold(false, |found, &code| found | e4m3_is_nan(code));
        if exponents.contains(&NAN_EXPONENT) { Some("scale") } else { has_nan_code.then_some("weight") }
    }

    /// All that follows the strips.
    pub fn after_strips(&self) -> &[u8] {
        &self.bytes()[self.rows * self.row_lens.total()..]
    }

    /// The bits of each code in a row of vbit.
    pub fn vbit_width(&self, row: usize) -> u8 {
        self.main_strip(row)[0]
    }

    /// Where the codes of these rows lie, which are the bulk of their bytes.
    pub fn code_range(&self, rows: Range<usize>) -> Range<usize> {
        match &self.tables {
            Tables::VbitRowStarts(starts) => starts[rows.start]..starts[rows.end],
            _ => rows.start * self.row_lens.main..rows.end * self.row_lens.main,
        }
    }

    /// Starts reading some rows' strips from the disk.
    pub fn prefetch(&self, rows: Range<usize>) {
        let Strips { main, scales, tail } = self.row_lens;
        let mut strip_start = 0;
        for len in [main, scales, tail].into_iter().filter(|&len| len > 0) {
            self.storage.prefetch(strip_start + rows.start * len..strip_start + rows.end * len);
            strip_start += self.rows * len;
        }
    }

    /// Releases these rows, and those that the system may have mapped along with them.
    pub fn release_around(&self, rows: Range<usize>) {
        let margin = MAX_MAPPED_TOGETHER.div_ceil(self.row_lens.main.max(1));
        self.release(rows.start.saturating_sub(margin)..self.rows.min(rows.end + margin));
    }

    /// Releases the codes of these rows, and all that is not codes.
    pub fn release(&self, rows: Range<usize>) {
        let len = self.bytes().len();
        if rows.len() == self.rows {
            self.storage.release(0..len);
            return;
        }
        let all_codes = self.code_range(0..self.rows);
        for range in [0..all_codes.start, self.code_range(rows), all_codes.end..len] {
            if !range.is_empty() {
                self.storage.release(range);
            }
        }
    }
}
