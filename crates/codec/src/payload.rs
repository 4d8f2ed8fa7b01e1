//! The bytes of a matrix, with what it takes to find a row in them.

use crate::{
    Codec, Result, ensure,
    layout::{blr::Blr, outliers::Outliers, vbit},
};
use std::{ops::Range, sync::Arc};

/// Where a payload lives. Implemented for `Vec<u8>` here and for mapped files by the format crate.
pub trait Storage: Send + Sync {
    fn bytes(&self) -> &[u8];

    /// Checks the payload against its recorded hash, if it has one. Repeated calls are free.
    fn verify(&self) -> std::result::Result<(), String> {
        Ok(())
    }

    /// Hints that these bytes need not stay in memory. They remain readable.
    fn release(&self, _range: Range<usize>) {}
}

impl Storage for Vec<u8> {
    fn bytes(&self) -> &[u8] {
        self
    }
}

/// Holding one proves that the length and the inner tables agree with the shape.
pub(crate) struct Payload {
    pub codec: Codec,
    pub rows: usize,
    pub cols: usize,
    pub storage: Arc<dyn Storage>,
    pub index: Index,
    /// See [`Codec::strips`].
    strips: [usize; 3],
}

/// What was read from the tables of a codec of variable length.
pub(crate) enum Index {
    None,
    /// Where each vbit row's codes start, and where the last end.
    RowStarts(Vec<usize>),
    Outliers(Outliers),
    Blr(Blr),
}

impl Payload {
    pub fn new(codec: Codec, rows: usize, cols: usize, storage: Arc<dyn Storage>) -> Result<Self> {
        let bytes = storage.bytes();
        let (len, fixed) = (bytes.len(), codec.payload_len(&[rows, cols])?);
        let least = fixed.unwrap_or(codec.strips_len(rows, cols));
        ensure!(
            len == least || (fixed.is_none() && len > least),
            "{len} bytes do not hold {rows} × {cols} weights in {codec}"
        );
        let index = match codec {
            Codec::Vbit | Codec::VbitRo => Index::RowStarts(vbit::row_starts(codec, rows, cols, bytes)?),
            Codec::Q1s => Index::Outliers(Outliers::flat(rows, cols, &bytes[least..])?),
            Codec::Q1t => Index::Outliers(Outliers::by_row(rows, cols, &bytes[least..])?),
            Codec::Blr => Index::Blr(Blr::read(rows, cols, bytes)?),
            _ => Index::None,
        };
        Ok(Payload { codec, rows, cols, index, strips: codec.strips(cols), storage })
    }

    pub fn bytes(&self) -> &[u8] {
        self.storage.bytes()
    }

    /// One row's bytes in one strip.
    pub fn strip(&self, strip: usize, row: usize) -> &[u8] {
        let start = self.rows * self.strips[..strip].iter().sum::<usize>();
        &self.bytes()[start + row * self.strips[strip]..][..self.strips[strip]]
    }

    /// Everything after the first `strips` strips.
    pub fn after(&self, strips: usize) -> &[u8] {
        &self.bytes()[self.rows * self.strips[..strips].iter().sum::<usize>()..]
    }

    /// Where the codes of these rows lie: the bulk of their bytes.
    pub fn code_range(&self, rows: Range<usize>) -> Range<usize> {
        match &self.index {
            Index::RowStarts(starts) => starts[rows.start]..starts[rows.end],
            _ => rows.start * self.strips[0]..rows.end * self.strips[0],
        }
    }

    /// Releases the codes of these rows, and all that is not codes.
    pub fn release(&self, rows: Range<usize>) {
        let (codes, len) = (self.code_range(0..self.rows), self.bytes().len());
        if rows.len() == self.rows {
            return self.storage.release(0..len);
        }
        for range in [0..codes.start, self.code_range(rows), codes.end..len] {
            if !range.is_empty() {
                self.storage.release(range);
            }
        }
    }
}
