//! How each codec lays out its bytes: one function a codec, from a stored row to a [`Row`].

mod bits;
pub(crate) mod blr;
mod cmf;
mod gguf;
pub(crate) mod outliers;
pub(crate) mod vbit;

pub(crate) use bits::halves;

use crate::{
    Codec, Form, Plane, Row, Scheme, Term,
    float::{self, widen},
    payload::{Index, Payload},
    rows::Rows,
};
use std::cell::RefCell;

/// Which of a payload's planes is meant.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Whole,
    /// The vbit rows of one width.
    Width(u8),
    /// Of the two q4_block groups under each 32 columns, the first (0) or the second (1).
    Straddle(usize),
    /// One factor of one blr path.
    Factor(blr::Factor),
}

impl Part {
    pub fn cols(self, payload: &Payload) -> usize {
        match self {
            Part::Factor(factor) => factor.cols,
            _ => payload.cols,
        }
    }

    pub fn scheme(self, payload: &Payload) -> Scheme {
        match self {
            Part::Width(width) => vbit::scheme(width),
            _ => payload.codec.scheme().expect("floats have no planes"),
        }
    }

    /// An f16 for each column.
    pub fn col_factors(self, payload: &Payload) -> Option<&[u8]> {
        match self {
            Part::Factor(factor) => factor.col_factors(payload.bytes()),
            _ => (payload.codec == Codec::Q8TwoField).then(|| payload.after(2)),
        }
    }

    pub fn unpack(self, payload: &Payload, row: usize, out: &mut Row) {
        out.codes.resize(self.cols(payload).next_multiple_of(32), 0);
        out.codes[self.cols(payload)..].fill(0);
        out.halves.clear();
        out.half_mins.clear();
        out.subs.clear();
        out.sub_mins.clear();
        out.outliers.clear();
        match self {
            Part::Whole if payload.codec >= Codec::Q4_0 => gguf::unpack(payload.codec, payload.strip(0, row), out),
            Part::Whole => cmf::unpack(payload, row, out),
            Part::Width(width) => vbit::unpack(payload, row, width, out),
            Part::Straddle(side) => cmf::unpack_straddling(payload, row, side, out),
            Part::Factor(factor) => factor.unpack(payload.bytes(), row, out),
        }
    }
}

pub(crate) fn straddles(codec: Codec, cols: usize) -> bool {
    codec == Codec::Q4Block && !cols.is_multiple_of(32)
}

pub(crate) fn form<'a>(payload: &'a Payload, rows: &Rows) -> Form<'a> {
    let plane = |part, rows| Plane { payload, part, rows };
    let term = |part| Term { inner: None, outer: plane(part, rows.clone()), rows: None };
    let path = |[u, v]: [blr::Factor; 2]| Term {
        inner: Some(plane(Part::Factor(v), Rows::all(u.cols))),
        ..term(Part::Factor(u))
    };
    let of_width = |width| {
        let picks = (0..rows.len()).filter(|&i| vbit::width(payload, rows.get(i)) == width);
        let outer = plane(Part::Width(width), rows.select(picks.clone()));
        let outputs = (outer.rows() < rows.len()).then(|| picks.map(|i| i as u32).collect());
        (outer.rows() > 0).then_some(Term { inner: None, outer, rows: outputs })
    };
    match &payload.index {
        Index::Blr(blr) => Form::Sum(blr.factors(payload.rows, payload.cols).map(path).collect()),
        Index::RowStarts(_) => Form::Sum(vbit::WIDTHS.into_iter().filter_map(of_width).collect()),
        _ if straddles(payload.codec, payload.cols) => Form::Sum([0, 1].map(Part::Straddle).map(term).into()),
        _ if payload.codec.is_float() => Form::Float(payload.codec),
        _ => Form::Plane(plane(Part::Whole, rows.clone())),
    }
}

/// The exact values of one row.
pub(crate) fn decode_row(payload: &Payload, row: usize, out: &mut [f32]) {
    match &payload.index {
        Index::Blr(_) => decode_rows(payload, &[row], out),
        Index::RowStarts(_) => decode_part(payload, Part::Width(vbit::width(payload, row)), row, out),
        Index::Outliers(outliers) => {
            decode_part(payload, Part::Whole, row, out);
            outliers.of_row(row).for_each(|(column, value)| out[column] = value);
        }
        Index::None if straddles(payload.codec, payload.cols) => {
            let mut second = vec![0.0; payload.cols];
            decode_part(payload, Part::Straddle(0), row, out);
            decode_part(payload, Part::Straddle(1), row, &mut second);
            out.iter_mut().zip(second).for_each(|(out, value)| *out += value);
        }
        Index::None if payload.codec.is_float() => float::decode(payload.codec, payload.strip(0, row), out),
        Index::None => decode_part(payload, Part::Whole, row, out),
    }
}

/// The same for several. In blr they share the unpacking of the inner factors, which is most of the work.
pub(crate) fn decode_rows(payload: &Payload, rows: &[usize], out: &mut [f32]) {
    let Index::Blr(blr) = &payload.index else {
        return out.chunks_mut(payload.cols).zip(rows).for_each(|(out, &row)| decode_row(payload, row, out));
    };
    out.fill(0.0);
    let (mut v_row, mut u_rows) = (vec![0.0; payload.cols], vec![0.0; rows.len() * blr.rank]);
    for [u, v] in blr.factors(payload.rows, payload.cols) {
        u_rows.chunks_mut(blr.rank).zip(rows).for_each(|(out, &row)| decode_part(payload, Part::Factor(u), row, out));
        for k in 0..blr.rank {
            decode_part(payload, Part::Factor(v), k, &mut v_row);
            for (out, u_row) in out.chunks_mut(payload.cols).zip(u_rows.chunks(blr.rank)) {
                out.iter_mut().zip(&v_row).for_each(|(out, value)| *out += u_row[k] * value);
            }
        }
    }
}

pub(crate) fn decode_part(payload: &Payload, part: Part, row: usize, out: &mut [f32]) {
    thread_local!(static SCRATCH: RefCell<Row> = RefCell::default());
    SCRATCH.with_borrow_mut(|scratch| {
        part.unpack(payload, row, scratch);
        scratch.decode(part.scheme(payload), out);
    });
    if let Some(factors) = part.col_factors(payload) {
        out.iter_mut().zip(halves(factors)).for_each(|(out, factor)| *out *= widen(factor));
    }
}
