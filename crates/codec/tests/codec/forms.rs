//! What a back end computes from a `Form`, following only its documentation, is what `decode_row` gives.

use crate::{decode, rms, samples};
use lowbeam_codec::{Codec, Form, OpenMatrix, Plane, Row, Scales, Tensor};
use std::collections::HashSet;

/// `row` is shared between planes on purpose: nothing may be left in it from the last.
fn expand_plane(plane: &Plane, row: &mut Row) -> Vec<Vec<f32>> {
    let (scheme, factors) = (plane.scheme(), plane.col_factors());
    let expand_row = |r| {
        plane.unpack_row(r, row);
        assert_eq!(row.codes.len(), plane.cols().next_multiple_of(32));
        assert!(row.codes.iter().all(|&code| u32::from(code) < 1 << scheme.bits));
        let half = |i: usize| row.halves[i].to_f32();
        let weight = |c: usize| {
            let (scale, min) = match scheme.scales {
                Scales::Row => (half(0), 0.0),
                Scales::Half { group, min } => {
                    let g = c / usize::from(group);
                    (half(g), if min { row.half_mins[g].to_f32() } else { 0.0 })
                }
                Scales::TwoLevel { group, min } => {
                    let g = c / usize::from(group);
                    let min = if min { -row.half_mins[c / 256].to_f32() * f32::from(row.sub_mins[g]) } else { 0.0 };
                    (half(c / 256) * f32::from(row.subs[g] as i8), min)
                }
                Scales::Ladder { zero_rung } => match (row.subs[c / 32], zero_rung) {
                    (k, false) => ((half(0) + f32::from(k) * half(1)).exp2(), 0.0),
                    (0, true) => (0.0, 0.0),
                    (k, true) => ((half(0) + f32::from(k - 1) * half(1)).exp2() / 2.0, 0.0),
                },
                Scales::Exponent => ((f32::from(row.subs[c / 32]) - 128.0).exp2(), 0.0),
            };
            (scheme.levels.level(row.codes[c]) as f32 * scale + min) * factors.as_ref().map_or(1.0, |t| t[c])
        };
        let mut weights: Vec<f32> = (0..plane.cols()).map(weight).collect();
        assert!(row.outliers.is_sorted_by(|a, b| a.0 < b.0));
        row.outliers.iter().for_each(|&(c, amount)| weights[c as usize] += amount);
        weights
    };
    (0..plane.rows()).map(expand_row).collect()
}

pub fn expand(open: &OpenMatrix, row: &mut Row) -> Vec<f32> {
    let value = |codec, bytes: &[u8]| match codec {
        Codec::F32 => f32::from_le_bytes(bytes.try_into().unwrap()),
        Codec::F16 => half::f16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
        _ => half::bf16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
    };
    match open.form() {
        Form::Float(codec) => (0..open.rows())
            .flat_map(|r| open.float_row(r).chunks(open.float_row(r).len() / open.cols()))
            .map(|bytes| value(codec, bytes))
            .collect(),
        Form::Plane(plane) => expand_plane(&plane, row).concat(),
        Form::Sum(terms) => {
            let mut sum = vec![vec![0.0; open.cols()]; open.rows()];
            for term in terms {
                let inner = term.inner.map(|plane| expand_plane(&plane, row));
                for (r, outer) in expand_plane(&term.outer, row).into_iter().enumerate() {
                    for (c, out) in sum[term.rows.as_ref().map_or(r, |rows| rows[r] as usize)].iter_mut().enumerate() {
                        *out += match &inner {
                            Some(inner) => outer.iter().zip(inner).map(|(u, v)| u * v[c]).sum(),
                            None => outer[c],
                        };
                    }
                }
            }
            sum.concat()
        }
    }
}

#[test]
fn forms_agree_with_the_scalar_decode() {
    let mut row = Row::default();
    for tensor in samples() {
        let whole = tensor.matrix().unwrap();
        for matrix in [whole.select_rows([20, 3, 3, 11]).unwrap(), whole.slice_rows(7..8).unwrap(), whole] {
            let (got, want) = (expand(&matrix.open().unwrap(), &mut row), decode(&matrix));
            let slack = 1e-5 * rms(want.iter().copied()) as f32;
            assert_eq!(got.len(), want.len());
            assert!(got.iter().zip(&want).all(|(a, b)| (a - b).abs() <= slack + 1e-5 * b.abs()), "{tensor:?}");
        }
    }
}

#[test]
fn random_weights_are_seeded_centred_and_of_unit_gain() {
    for &codec in Codec::ALL {
        for cols in [256, 2048] {
            let random = |seed| Tensor::random("w", codec, 64, cols, seed).unwrap().to_f32().unwrap();
            let values = random(1);
            let (size, mean) = (rms(values.iter().copied()), values.iter().sum::<f32>() / values.len() as f32);
            let gain = size * (cols as f64).sqrt();
            assert!((0.7..1.42).contains(&gain), "{codec}: gain {gain}");
            assert!(f64::from(mean.abs()) < 0.08 * size, "{codec}: mean {mean}");
            assert!(values == random(1) && values != random(2), "{codec}");
        }
    }
}

#[test]
fn random_weights_use_every_code_and_outliers() {
    for &codec in Codec::ALL {
        let open = Tensor::random("w", codec, 32, 256, 1).unwrap().matrix().unwrap().open().unwrap();
        let planes = match open.form() {
            Form::Float(_) => continue,
            Form::Plane(plane) => vec![plane],
            Form::Sum(terms) => terms.into_iter().map(|term| term.outer).collect(),
        };
        assert_eq!(planes.len() == 5, matches!(codec, Codec::Vbit | Codec::VbitRo));
        let (plane, mut row, mut seen, mut outliers) = (&planes[0], Row::default(), HashSet::new(), 0);
        for r in 0..plane.rows() {
            plane.unpack_row(r, &mut row);
            seen.extend(row.codes.iter().copied());
            outliers += row.outliers.len();
        }
        assert_eq!(seen.len(), if matches!(codec, Codec::Q1t | Codec::Tq1_0) { 3 } else { 1 << plane.scheme().bits });
        assert_eq!(outliers > 0, matches!(codec, Codec::Q1s | Codec::Q1t));
    }
}
