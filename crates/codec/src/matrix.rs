//! Views of a tensor as `[outputs, inputs]`: lazy, and opened.

use crate::{Codec, Encoder, Form, Result, Tensor, float, layout, payload::Payload, rows::Rows};
use rayon::prelude::*;
use std::{ops::Range, sync::Arc};

/// Rows that one thread transposes or encodes at a time.
pub(crate) const CHUNK_ROWS: usize = 32;

/// A lazy view of a tensor as `[outputs, inputs]`. Cloning is cheap, and nothing is read before `open`.
#[derive(Clone, Debug)]
pub struct Matrix {
    tensor: Tensor,
    transposed: bool,
    /// Of the tensor after any transposition.
    rows: Rows,
    cols: usize,
    codec: Codec,
}

impl Matrix {
    pub(crate) fn of(tensor: Tensor) -> Self {
        let (rows, cols) = tensor.sides();
        Matrix { codec: tensor.codec(), tensor, transposed: false, rows: Rows::all(rows), cols }
    }

    pub fn name(&self) -> &str {
        self.tensor.name()
    }

    /// The codec that `open` will give.
    pub fn codec(&self) -> Codec {
        self.codec
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    /// This view's share of the payload, after encoding.
    pub fn stored_bytes(&self) -> usize {
        let share = || self.tensor.payload_len() as u128 * self.rows() as u128 / self.tensor.sides().0 as u128;
        self.codec.payload_len(&[self.rows(), self.cols]).ok().flatten().unwrap_or_else(|| share() as usize)
    }

    /// Whether the two are one view of one tensor, and not merely equal.
    pub fn is(&self, other: &Matrix) -> bool {
        self.tensor.is(&other.tensor)
            && (self.transposed, &self.rows, self.codec) == (other.transposed, &other.rows, other.codec)
    }

    /// Row `i` of the result is row `rows[i]` of this view.
    pub fn select_rows(&self, rows: impl IntoIterator<Item = usize>) -> Result<Matrix> {
        let mut outside = None;
        let inside = |&row: &usize| row < self.rows() || outside.replace(row).is_some();
        let rows = self.rows.select(rows.into_iter().take_while(inside));
        self.tensor.require(outside.is_none(), || format!("no row {} among {}", outside.unwrap_or(0), self.rows()))?;
        self.tensor.require(rows.len() > 0, || "no rows were selected".into())?;
        Ok(Matrix { rows, ..self.clone() })
    }

    /// Like `select_rows`, storing no list.
    pub fn slice_rows(&self, rows: Range<usize>) -> Result<Matrix> {
        let inside = !rows.is_empty() && rows.end <= self.rows();
        self.tensor.require(inside, || format!("no rows {rows:?} among {}", self.rows()))?;
        Ok(Matrix { rows: self.rows.slice(rows), ..self.clone() })
    }

    /// Float codecs only, before any row selection.
    pub fn transposed(&self) -> Result<Matrix> {
        for codec in [self.tensor.codec(), self.codec] {
            self.tensor.require(codec.is_float(), || format!("{codec} cannot be transposed; use f32, f16 or bf16"))?;
        }
        let (rows, cols) = self.tensor.sides();
        let whole = self.rows == Rows::all(if self.transposed { cols } else { rows });
        self.tensor.require(whole, || "a selection of rows cannot be transposed".into())?;
        Ok(Matrix { transposed: !self.transposed, rows: Rows::all(self.cols), cols: self.rows(), ..self.clone() })
    }

    /// The same matrix, to be encoded as `codec` when it is opened. One that has that codec already stays as it is.
    pub fn encode(&self, codec: Codec) -> Result<Matrix> {
        self.tensor.require(codec.can_encode() || codec == self.tensor.codec(), || {
            format!("{codec} can be read but not written; use q4tp, q8_2f, f16, bf16 or f32")
        })?;
        codec.payload_len(&[self.rows(), self.cols]).map_err(|error| crate::in_tensor(error, self.name()))?;
        Ok(Matrix { codec, ..self.clone() })
    }

    /// The same view of another tensor of the same shape.
    pub fn over(&self, tensor: &Tensor) -> Result<Matrix> {
        let fits = tensor.sides() == self.tensor.sides() && !self.transposed;
        tensor.require(fits, || format!("its shape is not that of {:?}", self.tensor))?;
        Ok(Matrix { rows: self.rows.clone(), ..Matrix::of(tensor.clone()) })
    }

    /// Verifies the hash and does any pending generation, transposition or encoding (in parallel, releasing source
    /// pages as it goes; a weight that is not finite is an error when encoding).
    pub fn open(&self) -> Result<OpenMatrix> {
        let stored = self.tensor.codec();
        let shown = if self.transposed { Rows::all(self.cols) } else { self.rows.clone() };
        let source = self.tensor.open(shown)?;
        let row_len = stored.strips(self.cols)[0];
        let transpose = |first: usize, out: &mut [u8]| {
            let columns: Vec<usize> = (first..first + out.len() / row_len).map(|i| self.rows.get(i)).collect();
            float::transpose(stored, source.payload.bytes(), source.cols(), &columns, out);
        };
        let read = |first: usize, out: &mut [f32]| {
            let count = out.len() / self.cols;
            if self.transposed {
                let mut bytes = vec![0; count * row_len];
                transpose(first, &mut bytes);
                float::decode(stored, &bytes, out);
            } else {
                source.take_rows(first, out);
            }
        };
        let bytes = if self.codec != stored {
            let encoder = Encoder::new(self.codec, self.rows(), self.cols);
            encoder.encode(&read).map_err(|error| crate::in_tensor(error, self.name()))?
        } else if self.transposed {
            let mut bytes = vec![0; self.rows() * row_len];
            bytes.par_chunks_mut(CHUNK_ROWS * row_len).enumerate().for_each(|(i, out)| transpose(i * CHUNK_ROWS, out));
            bytes
        } else {
            return Ok(source);
        };
        let payload = Payload::new(self.codec, self.rows(), self.cols, Arc::new(bytes))?;
        Ok(OpenMatrix { payload, rows: Rows::all(self.rows()) })
    }
}

/// A matrix ready to be read. Dropping it releases the source pages of its rows.
pub struct OpenMatrix {
    pub(crate) payload: Payload,
    pub(crate) rows: Rows,
}

impl OpenMatrix {
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn cols(&self) -> usize {
        self.payload.cols
    }

    /// The exact scalar decode of one row, with no allocation for the common codecs.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.cols());
        layout::decode_row(&self.payload, self.rows.get(row), out);
    }

    /// Fills `out` with whole rows from `first` on, and releases them.
    pub fn take_rows(&self, first: usize, out: &mut [f32]) {
        let rows = first..first + out.len() / self.cols();
        layout::decode_rows(&self.payload, &Vec::from_iter(rows.clone().map(|row| self.rows.get(row))), out);
        self.release_rows(rows);
    }

    /// Hints that these rows have been read for the last time.
    pub fn release_rows(&self, rows: Range<usize>) {
        let end = rows.end.min(self.rows());
        self.payload.storage.release(self.payload.code_range(self.rows.hull(rows.start.min(end)..end)));
    }

    pub fn form(&self) -> Form<'_> {
        layout::form(&self.payload, &self.rows)
    }

    /// The little-endian values of one row, at any alignment. Float codecs only.
    pub fn float_row(&self, row: usize) -> &[u8] {
        assert!(self.payload.codec.is_float());
        self.payload.strip(0, self.rows.get(row))
    }
}

impl Drop for OpenMatrix {
    fn drop(&mut self) {
        self.payload.release(self.rows.hull(0..self.rows()));
    }
}
