//! Lazy views of a tensor as a matrix, which may transpose it, select its rows and change its codec.

use super::{Source, Tensor};
use crate::{
    Codec, Encoder, InputTransform, OpenMatrix, Result, codec::Sides, ensure, float, in_tensor, payload::Payload,
    row_map::RowMap,
};
use rayon::prelude::*;
use std::{ops::Range, sync::Arc};

/// The rows of a transposed view that one thread makes at a time.
const TRANSPOSED_ROWS_PER_TASK: usize = 32;

/// A lazy view of a tensor as `[outputs, inputs]`. Cloning is cheap, and nothing is read before `open`.
#[derive(Clone, Debug)]
pub struct Matrix {
    tensor: Tensor,
    transposed: bool,
    /// These are rows of the tensor after any transposition.
    rows: RowMap,
    cols: usize,
    /// If this is not the tensor's codec, `open` encodes the rows.
    codec: Codec,
}

impl Matrix {
    pub(super) fn whole(tensor: Tensor) -> Self {
        let Sides { rows, cols } = tensor.sides();
        Matrix { codec: tensor.codec(), tensor, transposed: false, rows: RowMap::all(rows), cols }
    }

    /// The name of its tensor.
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

    /// Its tensor's [transform](Tensor::input_transform), unless the weights are to be encoded anew.
    pub fn input_transform(&self) -> Option<&InputTransform> {
        self.tensor.input_transform().filter(|_| self.codec == self.tensor.codec())
    }

    /// The matrix without its [input transform](Self::input_transform). A back end that packs this must apply that to
    /// the input of each matmul.
    pub fn in_stored_basis(&self) -> Matrix {
        match self.input_transform() {
            Some(_) => Matrix { tensor: self.tensor.changed(|inner| inner.transform = None), ..self.clone() },
            None => self.clone(),
        }
    }

    /// The bytes of this view's rows in its codec. For a codec of variable length, that is their share of the payload.
    pub fn stored_bytes(&self) -> usize {
        if let Ok(Some(len)) = self.codec.payload_len(&[self.rows(), self.cols]) {
            return len;
        }
        (self.tensor.payload_len() as u128 * self.rows() as u128 / self.tensor.sides().rows as u128) as usize
    }

    /// Whether the two are the same view of one tensor, and not merely equal in their weights.
    pub fn is(&self, other: &Matrix) -> bool {
        self.tensor.is(&other.tensor)
            && self.transposed == other.transposed
            && self.rows == other.rows
            && self.codec == other.codec
    }

    /// Row `i` of the result is row `rows[i]` of this view.
    pub fn select_rows(&self, rows: impl IntoIterator<Item = usize>) -> Result<Matrix> {
        let mut selected = Vec::new();
        for row in rows {
            ensure!(row < self.rows(), self.tensor.error(format!("no row {row} among {}", self.rows())));
            selected.push(row);
        }
        ensure!(!selected.is_empty(), self.tensor.error("no rows were selected"));
        Ok(Matrix { rows: self.rows.select(selected), ..self.clone() })
    }

    /// Like [`select_rows`](Self::select_rows), but stores no list.
    pub fn slice_rows(&self, rows: Range<usize>) -> Result<Matrix> {
        let is_inside = !rows.is_empty() && rows.end <= self.rows();
        ensure!(is_inside, self.tensor.error(format!("no rows {rows:?} among {}", self.rows())));
        Ok(Matrix { rows: self.rows.slice(rows), ..self.clone() })
    }

    /// Only floats can be transposed, and only before any rows are selected.
    pub fn transposed(&self) -> Result<Matrix> {
        for codec in [self.tensor.codec(), self.codec] {
            ensure!(codec.is_float(), self.tensor.error(format!("{codec} cannot be transposed; use f32, f16 or bf16")));
        }
        let is_plain = self.tensor.input_transform().is_none();
        ensure!(is_plain, self.tensor.error("a matrix with an input transform cannot be transposed"));
        let sides = self.tensor.sides();
        let all_rows = RowMap::all(if self.transposed { sides.cols } else { sides.rows });
        ensure!(self.rows == all_rows, self.tensor.error("a selection of rows cannot be transposed"));
        Ok(Matrix { transposed: !self.transposed, rows: RowMap::all(self.cols), cols: self.rows(), ..self.clone() })
    }

    /// The same matrix, to be encoded as `codec` when it is opened. One that has that codec already stays as it is.
    pub fn encode(&self, codec: Codec) -> Result<Matrix> {
        ensure!(
            codec.can_encode() || codec == self.tensor.codec(),
            self.tensor.error(format!("{codec} can be read but not written; use q4tp, q8_2f, f16, bf16 or f32"))
        );
        codec.payload_len(&[self.rows(), self.cols]).map_err(|error| in_tensor(error, self.name()))?;
        Ok(Matrix { codec, ..self.clone() })
    }

    /// The same rows of another tensor of the same shape, in that tensor's codec.
    pub fn over(&self, tensor: &Tensor) -> Result<Matrix> {
        let fits = tensor.sides() == self.tensor.sides() && !self.transposed;
        ensure!(fits, tensor.error(format!("its shape is not that of {:?}", self.tensor)));
        Ok(Matrix { rows: self.rows.clone(), ..Matrix::whole(tensor.clone()) })
    }

    /// Whether [`open`](Self::open) shows the stored bytes themselves, and so takes no memory.
    pub fn opens_in_place(&self) -> bool {
        matches!(self.tensor.0.source, Source::Stored(_)) && self.codec == self.tensor.codec() && !self.transposed
    }

    /// Whether its [form](OpenMatrix::form) is floats or one plane without outliers. Any rows can then be repacked by
    /// themselves.
    pub fn has_plain_rows(&self) -> bool {
        let has_tables = matches!(self.codec, Codec::Vbit | Codec::VbitRo | Codec::Blr | Codec::Q1s | Codec::Q1t);
        !has_tables && !self.codec.straddles_rows(self.cols)
    }

    /// Verifies the hash, and does any pending generation, transposition or encoding. That work is parallel, and
    /// releases the source's pages as it goes. A weight that is not finite is an error when encoding.
    pub fn open(&self) -> Result<OpenMatrix> {
        // Each row of a transposed view needs all rows of the tensor.
        let source_rows = if self.transposed { RowMap::all(self.cols) } else { self.rows.clone() };
        let source = self.tensor.open(source_rows)?;
        let bytes = if self.codec != self.tensor.codec() {
            self.encode_rows(&source).map_err(|error| in_tensor(error, self.name()))?
        } else if self.transposed {
            self.transpose_all_rows(&source)
        } else {
            return Ok(source);
        };
        let payload = Payload::new(self.codec, self.rows(), self.cols, Arc::new(bytes))?;
        Ok(OpenMatrix::new(payload, RowMap::all(self.rows())))
    }

    /// The payload of this view in its new codec.
    fn encode_rows(&self, source: &OpenMatrix) -> Result<Vec<u8>> {
        Encoder::new(self.codec, self.rows(), self.cols).encode(&|first_row, out| {
            if self.transposed {
                let mut bytes = vec![0; out.len() / self.cols * self.transposed_row_len()];
                self.transpose_rows(source, first_row, &mut bytes);
                float::decode(self.tensor.codec(), &bytes, out);
            } else {
                source.take_rows(first_row, out);
            }
        })
    }

    /// The payload of this transposed view, in the tensor's own codec.
    fn transpose_all_rows(&self, source: &OpenMatrix) -> Vec<u8> {
        let row_len = self.transposed_row_len();
        let mut bytes = vec![0; self.rows() * row_len];
        bytes.par_chunks_mut(TRANSPOSED_ROWS_PER_TASK * row_len).enumerate().for_each(|(task, out)| {
            self.transpose_rows(source, task * TRANSPOSED_ROWS_PER_TASK, out);
        });
        bytes
    }

    /// Fills `out` with whole rows of this transposed view, from `first_row` on, in the tensor's own codec.
    fn transpose_rows(&self, source: &OpenMatrix, first_row: usize, out: &mut [u8]) {
        let rows = first_row..first_row + out.len() / self.transposed_row_len();
        let source_columns: Vec<usize> = rows.map(|row| self.rows.get(row)).collect();
        float::transpose(self.tensor.codec(), source.payload.bytes(), source.cols(), &source_columns, out);
    }

    fn transposed_row_len(&self) -> usize {
        self.tensor.codec().strips(self.cols).main
    }
}
