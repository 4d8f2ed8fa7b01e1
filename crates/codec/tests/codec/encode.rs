//! The encoders on hard inputs. Their error is compared with cortiq's in the format crate's tests.

use crate::{decode, rms};
use lowbeam_codec::{Codec, Matrix, Tensor};

const ENCODERS: [Codec; 5] = [Codec::F32, Codec::F16, Codec::Bf16, Codec::Q4tp, Codec::Q8TwoField];

fn bell(count: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(3);
    (0..count).map(|_| (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0).collect()
}

fn encoded(values: &[f32], cols: usize, codec: Codec) -> Matrix {
    Tensor::from_f32("w", vec![values.len() / cols, cols], values).matrix().unwrap().encode(codec).unwrap()
}

fn error(got: &[f32], want: &[f32]) -> f64 {
    rms(got.iter().zip(want).map(|(a, b)| a - b)) / rms(want.iter().copied())
}

#[test]
fn floats_round_to_nearest_even() {
    let values = [bell(997), vec![1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0, 1e-7]].concat();
    let each = |round: fn(f32) -> f32| values.iter().map(|&value| round(value)).collect::<Vec<_>>();
    assert_eq!(decode(&encoded(&values, 10, Codec::F16)), each(|value| half::f16::from_f32(value).to_f32()));
    assert_eq!(decode(&encoded(&values, 10, Codec::Bf16)), each(|value| half::bf16::from_f32(value).to_f32()));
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
            let values: Vec<f32> = bell(70 * cols).iter().map(|value| value * size).collect();
            let matrix = encoded(&values, cols, codec);
            assert_eq!(Some(matrix.stored_bytes()), codec.payload_len(&[70, cols]).unwrap());
            let error = error(&decode(&matrix), &values);
            assert!(error < bound, "{codec}, {cols} columns of {size}: {error}");
        }
    }
}

#[test]
fn zeros_stay_zero_and_odd_groups_do_not_spoil_their_row() {
    let mut values = bell(4 * 512);
    values[..512 + 32].fill(0.0);
    values[1024..1024 + 32].fill(1e-30);
    values[1536] = 3000.0;
    for codec in ENCODERS {
        assert_eq!(decode(&encoded(&[0.0; 64], 32, codec)), [0.0; 64]);
        let got = decode(&encoded(&values, 512, codec));
        assert_eq!(got[..512 + 32], [0.0; 512 + 32]);
        for rest in (1..4).map(|row| row * 512 + 32..(row + 1) * 512) {
            assert!(error(&got[rest.clone()], &values[rest]) < 0.11, "{codec}");
        }
    }
}

#[test]
fn the_result_does_not_depend_on_the_threads() {
    let values = bell(1100 * 64);
    for codec in ENCODERS {
        let pool = |threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let on = |threads| pool(threads).install(|| decode(&encoded(&values, 64, codec)));
        assert_eq!(on(1), on(5));
    }
}

#[test]
fn weights_that_cannot_be_held_are_errors() {
    for codec in [Codec::F16, Codec::Bf16, Codec::Q4tp, Codec::Q8TwoField] {
        for (weight, message) in [(f32::NAN, "NaN"), (f32::NEG_INFINITY, "infinite"), (-f32::MAX, "too large")] {
            let mut values = bell(40 * 32);
            values[1270] = weight;
            let error = encoded(&values, 32, codec).open().err().unwrap().0;
            assert!(error.starts_with("tensor w: ") && error.contains(message), "{error}");
        }
    }
}
