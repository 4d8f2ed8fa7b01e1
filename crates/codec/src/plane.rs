//! The canonical form of every codec, from which back ends repack: floats, one plane of codes, or a sum of planes.

use crate::{
    BLOCK_LEN, Codec, Row, Scheme,
    float::widen,
    layout::{
        bits::halves,
        blr::{BlrLayout, Factor},
        cmf::{self, StraddledBlock},
        gguf,
        outliers::Outliers,
        repacked, vbit,
    },
    payload::{Payload, Tables},
    row_map::RowMap,
};
use std::cell::RefCell;

/// A matrix in the terms that back ends know.
pub enum Form<'a> {
    /// `F32`, `F16` or `Bf16`.
    Float(Codec),
    /// One plane with the matrix's own shape. This is every quantised codec but those below.
    Plane(Plane<'a>),
    /// A sum of terms. blr has one for each path, and vbit one for each width. A q4_block whose blocks straddle rows
    /// has two, each with level 0 where the other has the weight.
    Sum(Vec<Term<'a>>),
}

/// One term of a matmul: `y[rows] += outer · (inner · x)`.
pub struct Term<'a> {
    /// Only blr has this. Without it, `outer` reads `x` itself.
    pub inner: Option<Plane<'a>>,
    pub outer: Plane<'a>,
    /// The output that each row of `outer` adds to. `None` stands for all outputs, in order.
    pub rows: Option<Vec<u32>>,
}

/// A matrix of codes with their scales. The weight in column `c` of a row, in block `b`, is
/// `(level(code[c]) · scale[b] + min[b]) · row_factor · col_factor[c] + outlier[c]`.
pub struct Plane<'a> {
    payload: &'a Payload,
    id: PlaneId,
    rows: RowMap,
}

impl<'a> Form<'a> {
    /// The form of these rows of a payload.
    pub(crate) fn new(payload: &'a Payload, rows: &RowMap) -> Self {
        let plane = |id| Plane { payload, id, rows: rows.clone() };
        match &payload.tables {
            Tables::Blr(layout) => Form::Sum(blr_terms(payload, *layout, rows)),
            Tables::VbitRowStarts(_) => Form::Sum(vbit_terms(payload, rows)),
            _ if payload.codec.straddles_rows(payload.cols) => {
                let term = |block| Term { inner: None, outer: plane(PlaneId::Straddled(block)), rows: None };
                Form::Sum(vec![term(StraddledBlock::First), term(StraddledBlock::Second)])
            }
            _ if payload.codec.is_float() => Form::Float(payload.codec),
            _ => Form::Plane(plane(PlaneId::Only)),
        }
    }
}

fn blr_terms<'a>(payload: &'a Payload, layout: BlrLayout, rows: &RowMap) -> Vec<Term<'a>> {
    let terms = layout.path_factors(payload.rows, payload.cols).map(|path| Term {
        inner: Some(Plane { payload, id: PlaneId::BlrFactor(path.inner), rows: RowMap::all(layout.rank) }),
        outer: Plane { payload, id: PlaneId::BlrFactor(path.outer), rows: rows.clone() },
        rows: None,
    });
    terms.collect()
}

/// A term for each width that some of the rows have.
fn vbit_terms<'a>(payload: &'a Payload, rows: &RowMap) -> Vec<Term<'a>> {
    let mut terms = Vec::new();
    for width in vbit::WIDTHS {
        let outputs: Vec<u32> =
            (0..rows.len()).filter(|&row| payload.vbit_width(rows.get(row)) == width).map(|row| row as u32).collect();
        if outputs.is_empty() {
            continue;
        }
        let rows_of_width = rows.select(outputs.iter().map(|&row| row as usize));
        let outer = Plane { payload, id: PlaneId::Vbit { width }, rows: rows_of_width };
        terms.push(Term { inner: None, outer, rows: (outputs.len() < rows.len()).then_some(outputs) });
    }
    terms
}

impl Plane<'_> {
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn cols(&self) -> usize {
        self.id.cols(self.payload)
    }

    pub fn scheme(&self) -> Scheme {
        self.id.scheme(self.payload)
    }

    /// A factor for each column, which q8_2f and the inner factors of blr have.
    pub fn col_factors(&self) -> Option<Vec<f32>> {
        self.id.col_factors(self.payload).map(|bytes| halves(bytes).map(widen).collect())
    }

    /// Writes the weights of one row, without outliers.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        self.id.decode_row(self.payload, self.rows.get(row), out);
    }

    /// Fills `out`, resizing its fields. It allocates nothing when `out` is reused.
    pub fn unpack_row(&self, row: usize, out: &mut Row) {
        self.id.unpack_row(self.payload, self.rows.get(row), out);
    }
}

/// Which of a payload's planes is meant. Its methods count rows as the payload does.
#[derive(Clone, Copy)]
pub(crate) enum PlaneId {
    /// The plane of a codec that has just one.
    Only,
    /// The vbit rows of one width.
    Vbit {
        width: u8,
    },
    /// The weights of a q4_block that come from one of the two blocks under each 32 columns.
    Straddled(StraddledBlock),
    BlrFactor(Factor),
}

impl PlaneId {
    fn cols(self, payload: &Payload) -> usize {
        match self {
            Self::BlrFactor(factor) => factor.cols,
            _ => payload.cols,
        }
    }

    fn scheme(self, payload: &Payload) -> Scheme {
        match self {
            Self::Vbit { width } => vbit::scheme(width),
            _ => payload.codec.scheme().expect("floats have no planes"),
        }
    }

    /// The bytes of an f16 for each column.
    fn col_factors(self, payload: &Payload) -> Option<&[u8]> {
        match self {
            Self::BlrFactor(factor) => factor.col_factors(payload.bytes()),
            _ if payload.codec == Codec::Q8TwoField => Some(payload.after_strips()),
            _ => None,
        }
    }

    fn unpack_row(self, payload: &Payload, row: usize, out: &mut Row) {
        let Payload { codec, rows, cols, .. } = *payload;
        out.reset(self.cols(payload));
        match self {
            Self::Only if codec.is_gguf() => gguf::unpack(codec, payload.main_strip(row), out),
            Self::Only if codec.is_repacked() => repacked::unpack(codec, cols, payload.main_strip(row), out),
            Self::Only => {
                if let Codec::Trellis(trellis) = codec {
                    return trellis.unpack(payload.strips(row), out);
                }
                cmf::unpack(codec, payload.strips(row), out);
                if let Tables::Outliers(outliers) = &payload.tables {
                    add_outliers(outliers, row, self.scheme(payload), out);
                }
            }
            Self::Vbit { width } => {
                let codes = &payload.bytes()[payload.code_range(row..row + 1)];
                vbit::unpack(width, payload.strips(row).scales, codes, out);
            }
            Self::Straddled(block) => cmf::unpack_straddled(payload.bytes(), rows, cols, row, block, out),
            Self::BlrFactor(factor) => factor.unpack(payload.bytes(), row, out),
        }
    }

    /// Writes the weights of one row, without outliers.
    pub fn decode_row(self, payload: &Payload, row: usize, out: &mut [f32]) {
        thread_local!(static SCRATCH: RefCell<Row> = RefCell::default());
        SCRATCH.with_borrow_mut(|unpacked| {
            self.unpack_row(payload, row, unpacked);
            unpacked.decode(self.scheme(payload), out);
        });
        if let Some(col_factors) = self.col_factors(payload) {
            for (weight, factor) in out.iter_mut().zip(halves(col_factors)) {
                *weight *= widen(factor);
            }
        }
    }
}

/// In a file an outlier replaces the coded weight. In a [`Row`] it is added to it, which a matmul can do afterwards.
fn add_outliers(outliers: &Outliers, row: usize, scheme: Scheme, out: &mut Row) {
    for outlier in outliers.of_row(row) {
        let col = outlier.col as usize;
        let coded = scheme.levels.level(out.codes[col]) as f32 * widen(out.halves[col / BLOCK_LEN]);
        out.outliers.push((outlier.col, widen(outlier.value) - coded));
    }
}
