//! A tensor as the numbers that training may change, so that a trainer need not know any codec's bytes.
//!
//! A tensor is a sum of terms, and a term is one plane or the product of two. `encode/trained.rs` takes them back.

use crate::{Codec, Form, Plane, Result, Row, Scales, Tensor, float::widen, layout::vbit};

/// The values that training may give a plane's levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alphabet {
    /// They cannot change.
    Fixed,
    /// −1 and +1.
    Binary,
    /// −1, 0 and +1.
    Ternary,
    /// Any number, as in a norm's weight.
    Real,
}

/// The weight in row `r` and column `c` is `levels[r][c] · scales[r][block of c] · col_factors[c]`.
#[derive(Clone, Debug, Default)]
pub struct PlaneValues {
    /// `[rows, cols]`, in the model's own basis. Fixed ones include whatever else cannot change, so they need not be
    /// integers.
    pub levels: Vec<f32>,
    /// `[rows, blocks]`, where the blocks divide a row evenly. It is empty if there are none to train.
    pub scales: Vec<f32>,
    /// `[cols]`, or empty.
    pub col_factors: Vec<f32>,
}

#[derive(Clone, Debug)]
pub struct TrainablePlane {
    pub rows: usize,
    pub cols: usize,
    pub alphabet: Alphabet,
    pub values: PlaneValues,
    /// The weights that replace coded ones and cannot change, each after its index among the levels.
    pub outliers: Vec<(usize, f32)>,
}

/// How a tensor's payload holds what can be trained.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Training {
    /// Nothing can be: it is a matrix of floats, or its scales are too coarse or shared among rows.
    Frozen,
    /// The floats of a tensor with one dimension.
    Vector,
    /// A factor for each row, which moves the start of its ladder.
    Ladder,
    /// The f16 scales of its rows or blocks, any column factors, and the levels if they are binary or ternary.
    Halves,
    /// All signs and scales of each path.
    Blr,
}

impl Training {
    pub fn of(tensor: &Tensor) -> Self {
        let codec = tensor.codec();
        if codec.is_float() {
            return if tensor.shape().len() == 1 { Self::Vector } else { Self::Frozen };
        }
        // vbit has a scheme for each width, but they all have the same scales.
        let scheme = codec.scheme().unwrap_or(vbit::scheme(vbit::WIDTHS[0]));
        let cols = tensor.shape().last().copied().unwrap_or(1);
        if codec.is_gguf() || codec.is_repacked() || codec.straddles_rows(cols) {
            return Self::Frozen;
        }
        // A transform mixes the columns, so of all factors only that of a whole row can be taken out of it.
        let is_transformed = tensor.input_transform().is_some();
        match scheme.scales {
            Scales::Ladder { .. } => Self::Ladder,
            _ if is_transformed && matches!(codec, Codec::Blr | Codec::Q8TwoField) => Self::Frozen,
            _ if codec == Codec::Blr => Self::Blr,
            Scales::Row => Self::Halves,
            Scales::Half { .. } if !is_transformed => Self::Halves,
            _ => Self::Frozen,
        }
    }
}

impl Alphabet {
    /// That of a codec with f16 scales.
    pub(crate) fn of(codec: Codec) -> Self {
        match codec {
            Codec::Q1 | Codec::Q1s | Codec::Q1g | Codec::Blr => Self::Binary,
            Codec::Q1t => Self::Ternary,
            _ => Self::Fixed,
        }
    }
}

impl Tensor {
    /// The terms whose sum is this tensor, each as the planes whose product it is. A vector is one row.
    pub fn to_trainable(&self) -> Result<Vec<Vec<TrainablePlane>>> {
        let matrix = self.matrix()?;
        let training = Training::of(self);
        if matches!(training, Training::Frozen | Training::Vector | Training::Ladder) {
            let alphabet = if training == Training::Vector { Alphabet::Real } else { Alphabet::Fixed };
            let mut plane = TrainablePlane::zeros(matrix.rows(), matrix.cols(), alphabet);
            matrix.open()?.take_rows(0, &mut plane.values.levels);
            if training == Training::Ladder {
                plane.values.scales = vec![1.0; plane.rows];
            }
            return Ok(vec![vec![plane]]);
        }

        let stored = matrix.in_stored_basis().open()?;
        let mut whole = TrainablePlane::zeros(matrix.rows(), matrix.cols(), Alphabet::of(self.codec()));
        match stored.form() {
            Form::Sum(terms) if training == Training::Blr => {
                let factors = terms.into_iter().map(|term| [term.outer].into_iter().chain(term.inner));
                return Ok(factors
                    .map(|planes| planes.map(|plane| TrainablePlane::of_signs(&plane)).collect())
                    .collect());
            }
            // The terms of vbit each have the rows of one width.
            Form::Sum(terms) => {
                for term in terms {
                    whole.fill_rows(&term.outer, term.rows.as_deref());
                }
            }
            Form::Plane(plane) => whole.fill_rows(&plane, None),
            Form::Float(_) => unreachable!("floats have no scales"),
        }
        if let Some(transform) = matrix.input_transform() {
            for row in whole.values.levels.chunks_mut(whole.cols) {
                transform.restore(row);
            }
        }
        Ok(vec![vec![whole]])
    }
}

impl TrainablePlane {
    fn zeros(rows: usize, cols: usize, alphabet: Alphabet) -> Self {
        let values = PlaneValues { levels: vec![0.0; rows * cols], ..PlaneValues::default() };
        Self { rows, cols, alphabet, values, outliers: Vec::new() }
    }

    fn of_signs(source: &Plane) -> Self {
        let mut plane = Self::zeros(source.rows(), source.cols(), Alphabet::Binary);
        plane.fill_rows(source, None);
        plane
    }

    /// Takes these of its rows, or all, from a plane with f16 scales.
    fn fill_rows(&mut self, source: &Plane, rows: Option<&[u32]>) {
        let scheme = source.scheme();
        let block_len = scheme.scales.group_size().unwrap_or(self.cols);
        let blocks = self.cols / block_len;
        let values = &mut self.values;
        values.scales.resize(self.rows * blocks, 0.0);
        values.col_factors = source.col_factors().unwrap_or_default();
        let mut unpacked = Row::default();
        for source_row in 0..source.rows() {
            source.unpack_row(source_row, &mut unpacked);
            let row = rows.map_or(source_row, |rows| rows[source_row] as usize);
            let levels = &mut values.levels[row * self.cols..][..self.cols];
            for (level, &code) in levels.iter_mut().zip(&unpacked.codes) {
                *level = scheme.levels.level(code) as f32;
            }
            let scales = &mut values.scales[row * blocks..][..blocks];
            for (scale, &half) in scales.iter_mut().zip(&unpacked.halves) {
                *scale = widen(half);
            }
            for &(col, excess) in &unpacked.outliers {
                let col = col as usize;
                self.outliers.push((row * self.cols + col, levels[col] * scales[col / block_len] + excess));
            }
        }
    }
}
