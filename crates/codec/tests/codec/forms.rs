//! What a back end computes from a `Form`, following only its documentation, is what `decode_row` gives.

use crate::{decode, rms, samples};
use half::{bf16, f16};
use lowbeam_codec::{Codec, Form, Grid, Levels, OpenMatrix, Plane, Row, Scales, Signs, Tensor, Term, e4m3_to_f32};
use std::collections::HashSet;

/// The scale and the min of a column, by the formulas of [`Scales`].
fn scale_and_min(scales: Scales, row: &Row, col: usize) -> (f32, f32) {
    let half = |index: usize| row.halves[index].to_f32();
    match scales {
        Scales::Row => (half(0), 0.0),
        Scales::Half { group, min: has_min } => {
            let block = col / usize::from(group);
            (half(block), if has_min { row.half_mins[block].to_f32() } else { 0.0 })
        }
        Scales::TwoLevel { group, min: has_min } => {
            let block = col / usize::from(group);
            let super_block = col / 256;
            let min = if has_min { -row.half_mins[super_block].to_f32() * f32::from(row.sub_mins[block]) } else { 0.0 };
            (half(super_block) * f32::from(row.subs[block] as i8), min)
        }
        Scales::ZeroPoint { group } => {
            let block = col / usize::from(group);
            (half(block), -half(block) * f32::from(row.sub_mins[block]))
        }
        Scales::OddSteps { group } => (half(col / 256) * f32::from(2 * row.subs[col / usize::from(group)] + 1), 0.0),
        Scales::E4m3 => (e4m3_to_f32(row.subs[col / 16]), 0.0),
        Scales::Ladder { zero_rung } => match row.subs[col / 32] {
            rung if !zero_rung => ((half(0) + f32::from(rung) * half(1)).exp2(), 0.0),
            0 => (0.0, 0.0),
            rung => ((half(0) + f32::from(rung - 1) * half(1)).exp2() / 2.0, 0.0),
        },
        Scales::Exponent => ((f32::from(row.subs[col / 32]) - 128.0).exp2(), 0.0),
    }
}

/// A row's codes, from only as many bits of its indices and signs as the grid says are needed.
fn codes_from_grid(grid: Grid, row: &Row) -> Vec<u8> {
    let field_bits = 16 / grid.entry_len();
    let code = |col: usize| {
        let index = usize::from(row.indices[col / grid.entry_len()]) % (1 << grid.index_bits());
        let field = (grid.entries()[index] >> (col % grid.entry_len() * field_bits)) % (1 << field_bits);
        let sign = match grid.signs() {
            Signs::None => 0,
            Signs::SharedBy32 => row.signs[col / 32 * 4] & 1,
            Signs::SharedBy8 => row.signs[col / 8] & 1,
            Signs::EvenParity if col % 8 == 7 => (row.signs[col / 8] & 127).count_ones() as u8 & 1,
            Signs::EvenParity | Signs::Free => (row.signs[col / 8] >> (col % 8)) & 1,
        };
        field as u8 | (sign << (grid.code_bits() - 1))
    };
    (0..row.codes.len()).map(code).collect()
}

/// The weights of each row of a plane. `unpacked` is shared between planes on purpose: nothing may be left in it from
/// the last.
fn expand_plane(plane: &Plane, unpacked: &mut Row) -> Vec<Vec<f32>> {
    let scheme = plane.scheme();
    let col_factors = plane.col_factors().unwrap_or(vec![1.0; plane.cols()]);
    let mut rows = Vec::new();
    for row in 0..plane.rows() {
        plane.unpack_row(row, unpacked);
        assert_eq!(unpacked.codes.len(), plane.cols().next_multiple_of(32));
        assert!(unpacked.codes.iter().all(|&code| u32::from(code) < 1 << scheme.bits));
        assert!(unpacked.outliers.is_sorted_by(|(col, _), (next_col, _)| col < next_col));
        assert!(scheme.row_factor || unpacked.factor == 1.0);
        if let Some(grid) = scheme.grid {
            assert_eq!(codes_from_grid(grid, unpacked), unpacked.codes);
        }
        let weight = |col: usize| {
            let (scale, min) = scale_and_min(scheme.scales, unpacked, col);
            (scheme.levels.level(unpacked.codes[col]) as f32 * scale + min) * unpacked.factor * col_factors[col]
        };
        let mut weights: Vec<f32> = (0..plane.cols()).map(weight).collect();
        for &(col, amount) in &unpacked.outliers {
            weights[col as usize] += amount;
        }
        rows.push(weights);
    }
    rows
}

/// Adds a term's weights to the rows of `sum`.
fn add_term(term: &Term, unpacked: &mut Row, sum: &mut [Vec<f32>]) {
    let inner = term.inner.as_ref().map(|plane| expand_plane(plane, unpacked));
    for (row, outer_row) in expand_plane(&term.outer, unpacked).into_iter().enumerate() {
        let output = term.rows.as_ref().map_or(row, |rows| rows[row] as usize);
        for (col, weight) in sum[output].iter_mut().enumerate() {
            *weight += match &inner {
                Some(inner) => outer_row.iter().zip(inner).map(|(outer, inner_row)| outer * inner_row[col]).sum(),
                None => outer_row[col],
            };
        }
    }
}

fn expand_floats(codec: Codec, bytes: &[u8]) -> Vec<f32> {
    match codec {
        Codec::F32 => bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
        Codec::F16 => bytes.as_chunks().0.iter().map(|&value| f16::from_le_bytes(value).to_f32()).collect(),
        Codec::Bf16 => bytes.as_chunks().0.iter().map(|&value| bf16::from_le_bytes(value).to_f32()).collect(),
        _ => panic!("{codec} is not a float"),
    }
}

/// All weights of a matrix, row by row, computed from its form.
pub fn expand(matrix: &OpenMatrix, unpacked: &mut Row) -> Vec<f32> {
    match matrix.form() {
        Form::Float(codec) => (0..matrix.rows()).flat_map(|row| expand_floats(codec, matrix.float_row(row))).collect(),
        Form::Plane(plane) => expand_plane(&plane, unpacked).concat(),
        Form::Sum(terms) => {
            let mut sum = vec![vec![0.0; matrix.cols()]; matrix.rows()];
            for term in &terms {
                add_term(term, unpacked, &mut sum);
            }
            sum.concat()
        }
    }
}

#[test]
fn forms_agree_with_the_scalar_decode() {
    let mut row = Row::default();
    for tensor in samples() {
        let whole = tensor.matrix().unwrap().in_stored_basis();
        for matrix in [whole.select_rows([20, 3, 3, 11]).unwrap(), whole.slice_rows(7..8).unwrap(), whole] {
            let got = expand(&matrix.open().unwrap(), &mut row);
            let want = decode(&matrix);
            let slack = 1e-5 * rms(want.iter().copied()) as f32;
            assert_eq!(got.len(), want.len());
            assert!(got.iter().zip(&want).all(|(a, b)| (a - b).abs() <= slack + 1e-5 * b.abs()), "{tensor:?}");
        }
    }
}

#[test]
fn random_weights_are_seeded_centred_and_of_unit_gain() {
    for codec in Codec::every() {
        for cols in [256, 2048] {
            let random = |seed| Tensor::random("w", codec, 64, cols, seed).unwrap().to_f32().unwrap();
            let values = random(1);
            let size = rms(values.iter().copied());
            let mean = values.iter().sum::<f32>() / values.len() as f32;
            let gain = size * (cols as f64).sqrt();
            assert!((0.7..1.42).contains(&gain), "{codec}: gain {gain}");
            assert!(f64::from(mean.abs()) < 0.08 * size, "{codec}: mean {mean}");
            assert!(values == random(1) && values != random(2), "{codec}");
        }
    }
}

#[test]
fn random_weights_use_every_code_and_outliers() {
    for codec in Codec::every() {
        let open = Tensor::random("w", codec, 32, 256, 1).unwrap().matrix().unwrap().in_stored_basis().open().unwrap();
        let planes = match open.form() {
            Form::Float(_) => continue,
            Form::Plane(plane) => vec![plane],
            Form::Sum(terms) => terms.into_iter().map(|term| term.outer).collect(),
        };
        assert_eq!(planes.len() == 5, matches!(codec, Codec::Vbit | Codec::VbitRo));
        let plane = &planes[0];
        let mut row = Row::default();
        let mut seen = HashSet::new();
        let mut outliers = 0;
        for index in 0..plane.rows() {
            plane.unpack_row(index, &mut row);
            seen.extend(row.codes.iter().copied());
            outliers += row.outliers.len();
        }
        let scheme = plane.scheme();
        let code_count = match codec {
            Codec::Q1t | Codec::Tq1_0 | Codec::Ptq1_0 => 3,
            // It has no scale, so only its small codes give weights of the right size.
            Codec::GgufFp8 => continue,
            // Its codes are nearly Gaussian, so the outermost are rare.
            Codec::Trellis(_) => continue,
            _ if scheme.levels == Levels::E4m3 => 254,
            _ if scheme.grid.is_some() && scheme.bits == 3 => 6,
            _ => 1 << scheme.bits,
        };
        assert_eq!(seen.len(), code_count, "{codec}");
        assert_eq!(outliers > 0, matches!(codec, Codec::Q1s | Codec::Q1t));
    }
}
