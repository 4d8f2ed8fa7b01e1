//! The encoders on hard inputs. Their error is compared with cortiq's in the format crate's tests.

use crate::{decode, rms};
use lowbeam_codec::{Codec, Encoder, Matrix, Rounding, Tensor};
use std::sync::Arc;

const ENCODERS: [Codec; 6] = [Codec::F32, Codec::F16, Codec::Bf16, Codec::Q4tp, Codec::Q4Tiled, Codec::Q8TwoField];

/// Seeded numbers that are nearly Gaussian, with a variance of 1.
fn gaussian(count: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(3);
    (0..count).map(|_| (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0).collect()
}

fn encoded(values: &[f32], cols: usize, codec: Codec) -> Matrix {
    Tensor::from_f32("w", vec![values.len() / cols, cols], values).matrix().unwrap().encode(codec).unwrap()
}

/// The RMS of the error over that of the wanted values.
fn relative_error(got: &[f32], want: &[f32]) -> f64 {
    rms(got.iter().zip(want).map(|(a, b)| a - b)) / rms(want.iter().copied())
}

#[test]
fn floats_round_to_nearest_even() {
    let values = [gaussian(997), vec![1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0, 1e-7]].concat();
    let rounded = |round: fn(f32) -> f32| values.iter().map(|&value| round(value)).collect::<Vec<_>>();
    assert_eq!(decode(&encoded(&values, 10, Codec::F16)), rounded(|value| half::f16::from_f32(value).to_f32()));
    assert_eq!(decode(&encoded(&values, 10, Codec::Bf16)), rounded(|value| half::bf16::from_f32(value).to_f32()));
}

#[test]
fn the_error_does_not_depend_on_the_size_of_the_weights() {
    for (codec, cols, bound) in [
        (Codec::Q4tp, 32, 0.095),
        (Codec::Q4tp, 416, 0.095),
        (Codec::Q8TwoField, 45, 0.007),
        (Codec::Q8TwoField, 416, 0.008),
    ] {
        for size in [1e-7, 0.02, 5000.0] {
            let values: Vec<f32> = gaussian(70 * cols).iter().map(|value| value * size).collect();
            let matrix = encoded(&values, cols, codec);
            assert_eq!(Some(matrix.stored_bytes()), codec.payload_len(&[70, cols]).unwrap());
            let error = relative_error(&decode(&matrix), &values);
            assert!(error < bound, "{codec}, {cols} columns of {size}: {error}");
        }
    }
}

#[test]
fn each_codec_nears_its_best_error_and_spares_the_columns_that_matter() {
    let rows = 70;
    let cols = 384;
    let values = gaussian(rows * cols);
    let importance: Vec<f32> = (0..cols).map(|column| if column % 32 == 5 { 300.0 } else { 1.0 }).collect();
    let important = |values: &[f32]| values.iter().skip(5).step_by(32).copied().collect::<Vec<_>>();
    // The best that fixed levels can do on a Gaussian is 0.60 with two, 0.44 with three and 0.34 with four.
    let mut cases = vec![
        (Codec::Q1g, None, 0.61),
        (Codec::Q1, None, 0.6),
        (Codec::Q1t, None, 0.43),
        (Codec::Q2tp, None, 0.33),
        (Codec::Mxfp4, None, 0.115),
        (Codec::Q4Tiled, None, 0.083),
        (Codec::Q4tp, None, 0.088),
    ];
    cases.extend(Encoder::WIDTHS.map(|width| (Codec::VbitRo, Some(width), 1.35 / f64::from(1u16 << width))));
    for (codec, width, bound) in cases {
        let widths = width.map_or(Vec::new(), |width| vec![width; rows]);
        let decoded = |rounding| {
            let encoder = Encoder { codec, rows, cols, widths: &widths, rounding };
            let bytes =
                encoder.encode(&|first, out| out.copy_from_slice(&values[first * cols..][..out.len()])).unwrap();
            Tensor::new("w", codec, vec![rows, cols], Arc::new(bytes)).unwrap().to_f32().unwrap()
        };
        let plain = decoded(Rounding::Plain);
        let weighted = decoded(Rounding::Weighted(&importance));
        let error = relative_error(&plain, &values);
        assert!(error < bound, "{codec} {width:?}: {error}");

        let plain_error = relative_error(&important(&plain), &important(&values));
        let weighted_error = relative_error(&important(&weighted), &important(&values));
        assert!(weighted_error < 0.97 * plain_error, "{codec} {width:?}: {weighted_error} against {plain_error}");
    }
}

#[test]
fn zeros_stay_zero_and_odd_groups_do_not_spoil_their_row() {
    let mut values = gaussian(4 * 512);
    values[..512 + 32].fill(0.0);
    values[1024..1024 + 32].fill(1e-30);
    values[1536] = 3000.0;
    for codec in ENCODERS {
        assert_eq!(decode(&encoded(&[0.0; 64], 32, codec)), [0.0; 64]);
        let got = decode(&encoded(&values, 512, codec));
        assert_eq!(got[..512 + 32], [0.0; 512 + 32]);
        for rest in (1..4).map(|row| row * 512 + 32..(row + 1) * 512) {
            assert!(relative_error(&got[rest.clone()], &values[rest]) < 0.11, "{codec}");
        }
    }
}

#[test]
fn the_result_does_not_depend_on_the_threads() {
    let values = gaussian(1100 * 64);
    for codec in ENCODERS {
        let pool = |threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let decoded_with = |threads| pool(threads).install(|| decode(&encoded(&values, 64, codec)));
        assert_eq!(decoded_with(1), decoded_with(5));
    }
}

#[test]
fn weights_that_cannot_be_held_are_errors() {
    for codec in [Codec::F16, Codec::Bf16, Codec::Q4tp, Codec::Q8TwoField] {
        for (weight, message) in [(f32::NAN, "NaN"), (f32::NEG_INFINITY, "infinite"), (-f32::MAX, "too large")] {
            let mut values = gaussian(40 * 32);
            values[1270] = weight;
            let error = encoded(&values, 32, codec).open().err().unwrap().to_string();
            assert!(error.starts_with("tensor w: ") && error.contains(message), "{error}");
        }
    }
}
