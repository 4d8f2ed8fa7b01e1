//! Payloads are untrusted: whatever `Tensor::new` accepts can be read without a panic.

use crate::{forms::expand, samples};
use lowbeam_codec::{Codec, Row, Tensor};
use std::sync::Arc;

#[test]
fn corrupted_payloads_never_panic() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    let mut refused = 0;
    for sample in samples().into_iter().filter(|sample| sample.shape()[1] <= 256) {
        let codec = sample.codec();
        let intact = sample.to_bytes().unwrap();
        let has_tables = codec.payload_len(sample.shape()).unwrap().is_none();
        let attempts = if has_tables { 300 } else { 12 };
        for _ in 0..attempts {
            let mut bytes = intact.clone();
            let mut shape = sample.shape().to_vec();
            let len = intact.len();
            match rng.u8(..7) {
                0 => bytes.truncate(rng.usize(..len)),
                1 => bytes.resize(len + rng.usize(1..9), 0),
                2 => rng.fill(&mut bytes),
                3 => shape[rng.usize(..2)] = rng.choice([0, 1, 32, 26, 1 << 31, usize::MAX]).unwrap(),
                4 => bytes[rng.usize(..len.min(32))] = rng.u8(..),
                5 => bytes[rng.usize(len.saturating_sub(256)..len)] = rng.u8(..),
                _ => bytes[rng.usize(..len)] = 255,
            }
            let tensor = Tensor::new("w", codec, shape, Arc::new(bytes));
            match tensor.and_then(|tensor| Ok((tensor.to_f32()?, tensor.matrix()?.in_stored_basis().open()?))) {
                Ok((values, open)) => {
                    assert_eq!(expand(&open, &mut Row::default()).len(), values.len());
                    accepted += 1;
                }
                Err(error) => {
                    let message = error.to_string();
                    assert!(message.starts_with("tensor w: ") && !message.contains('\n'), "{message}");
                    refused += 1;
                }
            }
        }
    }
    assert!(accepted > 1000 && refused > 1000, "{accepted} accepted, {refused} refused");
}

/// Decodes the payload that is made of these parts.
fn decode_parts(codec: Codec, shape: [usize; 2], parts: &[&[u8]]) -> lowbeam_codec::Result<Vec<f32>> {
    Tensor::new("w", codec, shape.into(), Arc::new(parts.concat()))?.to_f32()
}

const F16_ONE: &[u8] = &[0x00, 0x3c];
const F16_FIVE: &[u8] = &[0x00, 0x45];

#[test]
fn outliers_replace_in_any_order_and_the_last_wins() {
    let entries = [&[9, 0, 0, 0], F16_ONE, &[2, 0, 0, 0], F16_FIVE, &[9, 0, 0, 0], F16_FIVE].concat();
    let values = decode_parts(Codec::Q1s, [1, 32], &[F16_ONE, &[0; 4], &[3, 0, 0, 0], &entries]).unwrap();
    assert_eq!(values, (0..32).map(|col| if col == 2 || col == 9 { 5.0 } else { -1.0 }).collect::<Vec<_>>());
    // 7 is 21 in base 3, so column 1 holds −1 under its outlier.
    let q1t = |column| {
        decode_parts(Codec::Q1t, [1, 32], &[F16_ONE, &[7; 7], &[0, 0, 0, 0, 1, 0, 0, 0], &[column, 0], F16_FIVE])
    };
    assert_eq!(q1t(1).unwrap()[..7], [1.0, 5.0, 0.0, 0.0, 0.0, 1.0, -1.0]);
    assert!(q1t(32).unwrap_err().to_string().contains("outside"));
}

#[test]
fn an_mxfp4_scale_of_nan_is_an_error() {
    assert_eq!(decode_parts(Codec::Mxfp4, [1, 32], &[&[0xf1; 16], &[127]]).unwrap()[..2], [0.5, -6.0]);
    assert!(decode_parts(Codec::Mxfp4, [1, 32], &[&[0xf1; 16], &[255]]).unwrap_err().to_string().contains("NaN"));
}

#[test]
fn an_fp8_weight_of_nan_is_an_error() {
    assert_eq!(decode_parts(Codec::GgufFp8, [1, 3], &[&[0x01, 0x7e, 0xb8]]).unwrap(), [1.0 / 512.0, 448.0, -1.0]);
    for nan in [0x7f, 0xff] {
        let error = decode_parts(Codec::GgufFp8, [1, 3], &[&[0x01, nan, 0xb8]]).unwrap_err();
        assert!(error.to_string().contains("a weight is NaN"), "{error}");
    }
}

#[test]
fn a_vast_blr_matrix_is_not_expanded() {
    let error = Tensor::random_blr("w", 1 << 17, 1 << 17, 1, 8, 0).unwrap().to_f32().unwrap_err();
    assert!(error.to_string().contains("values to expand"), "{error}");
}
