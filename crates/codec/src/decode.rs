//! The scalar decode of a payload's rows, which defines the weights of every codec.

use crate::{
    float::{self, widen},
    layout::{blr::BlrLayout, cmf::StraddledBlock},
    payload::{Payload, Tables},
    plane::PlaneId,
};

/// Writes the exact weights of one row.
pub(crate) fn decode_row(payload: &Payload, row: usize, out: &mut [f32]) {
    match &payload.tables {
        Tables::Blr(layout) => decode_blr_rows(payload, *layout, &[row], out),
        Tables::VbitRowStarts(_) => PlaneId::Vbit { width: payload.vbit_width(row) }.decode_row(payload, row, out),
        Tables::Outliers(outliers) => {
            PlaneId::Only.decode_row(payload, row, out);
            for outlier in outliers.of_row(row) {
                out[outlier.col as usize] = widen(outlier.value);
            }
        }
        Tables::None if payload.codec.straddles_rows(payload.cols) => {
            let mut second_term = vec![0.0; payload.cols];
            PlaneId::Straddled(StraddledBlock::First).decode_row(payload, row, out);
            PlaneId::Straddled(StraddledBlock::Second).decode_row(payload, row, &mut second_term);
            for (weight, term) in out.iter_mut().zip(second_term) {
                *weight += term;
            }
        }
        Tables::None if payload.codec.is_float() => float::decode(payload.codec, payload.main_strip(row), out),
        Tables::None => PlaneId::Only.decode_row(payload, row, out),
    }
}

/// Writes the exact weights of several rows, one after another.
pub(crate) fn decode_rows(payload: &Payload, rows: &[usize], out: &mut [f32]) {
    if let Tables::Blr(layout) = &payload.tables {
        decode_blr_rows(payload, *layout, rows, out);
    } else {
        for (weights, &row) in out.chunks_mut(payload.cols).zip(rows) {
            decode_row(payload, row, weights);
        }
    }
}

/// The rows share the decoding of the inner factors, which is most of the work.
fn decode_blr_rows(payload: &Payload, layout: BlrLayout, rows: &[usize], out: &mut [f32]) {
    out.fill(0.0);
    let mut outer_rows = vec![0.0; rows.len() * layout.rank];
    let mut inner_row = vec![0.0; payload.cols];
    for path in layout.path_factors(payload.rows, payload.cols) {
        for (outer_row, &row) in outer_rows.chunks_mut(layout.rank).zip(rows) {
            PlaneId::BlrFactor(path.outer).decode_row(payload, row, outer_row);
        }
        for k in 0..layout.rank {
            PlaneId::BlrFactor(path.inner).decode_row(payload, k, &mut inner_row);
            for (weights, outer_row) in out.chunks_mut(payload.cols).zip(outer_rows.chunks(layout.rank)) {
                let coefficient = outer_row[k];
                for (weight, inner) in weights.iter_mut().zip(&inner_row) {
                    *weight += coefficient * inner;
                }
            }
        }
    }
}
