//! A matrix whose bytes are verified and at hand.

use crate::{Form, InputTransform, decode, payload::Payload, row_map::RowMap};
use std::ops::Range;

/// A matrix that is ready to be read. Dropping it releases the source pages of its rows.
pub struct OpenMatrix {
    pub(crate) payload: Payload,
    pub(crate) rows: RowMap,
    pub(crate) transform: Option<InputTransform>,
}

impl OpenMatrix {
    pub(crate) fn new(payload: Payload, rows: RowMap) -> Self {
        Self { payload, rows, transform: None }
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn cols(&self) -> usize {
        self.payload.cols
    }

    /// Writes the exact weights of one row, with no allocation for the common codecs.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.cols());
        decode::decode_row(&self.payload, self.rows.get(row), out);
        self.restore_basis(out);
    }

    /// Hints that one row will soon be decoded, and those around it will not.
    pub fn prefetch_row(&self, row: usize) {
        self.prefetch_rows(row..row + 1);
    }

    /// Hints that these rows will soon be read, and those around them will not.
    pub fn prefetch_rows(&self, rows: Range<usize>) {
        self.payload.prefetch(self.rows.covering_span(rows));
    }

    /// Hints that these rows, and those around them, will not be read for a while.
    pub fn release_around(&self, rows: Range<usize>) {
        self.payload.release_around(self.rows.covering_span(rows));
    }

    /// Fills `out` with the weights of whole rows from `first_row` on, and releases those rows.
    pub fn take_rows(&self, first_row: usize, out: &mut [f32]) {
        let rows = first_row..first_row + out.len() / self.cols();
        let payload_rows: Vec<usize> = rows.clone().map(|row| self.rows.get(row)).collect();
        decode::decode_rows(&self.payload, &payload_rows, out);
        self.restore_basis(out);
        self.release_rows(rows);
    }

    fn restore_basis(&self, rows: &mut [f32]) {
        if let Some(transform) = &self.transform {
            for row in rows.chunks_mut(self.cols()) {
                transform.restore(row);
            }
        }
    }

    /// Whether it has an [input transform](crate::Matrix::input_transform). Its rows can then only be decoded.
    pub fn is_transformed(&self) -> bool {
        self.transform.is_some()
    }

    /// Hints that these rows have been read for the last time. The range may reach past the last row.
    pub fn release_rows(&self, rows: Range<usize>) {
        let end = rows.end.min(self.rows());
        let payload_rows = self.rows.covering_span(rows.start.min(end)..end);
        self.payload.storage.release(self.payload.code_range(payload_rows));
    }

    /// # Panics
    /// If it [is transformed](Self::is_transformed).
    pub fn form(&self) -> Form<'_> {
        assert!(!self.is_transformed(), "only a matrix in its stored basis has a form");
        Form::new(&self.payload, &self.rows)
    }

    /// The little-endian values of one row, at any alignment. The codec must be a float, and not transformed.
    pub fn float_row(&self, row: usize) -> &[u8] {
        assert!(self.payload.codec.is_float() && !self.is_transformed());
        self.payload.main_strip(self.rows.get(row))
    }
}

impl Drop for OpenMatrix {
    fn drop(&mut self) {
        self.payload.release(self.rows.covering_span(0..self.rows()));
    }
}
