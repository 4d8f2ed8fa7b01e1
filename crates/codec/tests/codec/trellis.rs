//! The trellis codecs against their description in docs/formats.md, which this follows bit by bit.

use half::f16;
use lowbeam_codec::{Codec, Tensor, Trellis, TrellisRow};
use std::sync::Arc;

const MULTIPLIERS: [u64; 8] =
    [0xCEDC1ADF, 0xCDB3AA99, 0x56B162E7, 0x144319F7, 0x255EAF7F, 0x77F452ED, 0xC8AB64EB, 0x3D4B7077];

/// A row's weights in the rotated basis, before its scale.
fn levels(string: &[u8], symbol_bits: usize) -> Vec<f64> {
    let bit = |index: usize| u64::from(string[index / 8] >> (7 - index % 8) & 1);
    let pair = |end: usize| {
        let window = (end.saturating_sub(16 + symbol_bits)..end).fold(0, |window, index| 2 * window + bit(index));
        let bytes = (window * MULTIPLIERS[symbol_bits - 3]).to_le_bytes();
        let [a, b, c, d] = [bytes[0] % 64, bytes[1] % 32, bytes[2] % 32, bytes[3] % 64].map(f64::from);
        [b + c - a, c + d - b - 32.0]
    };
    (symbol_bits..=8 * string.len()).step_by(symbol_bits).flat_map(pair).collect()
}

fn unrotated(stored: &[f64], block_len: usize) -> Vec<f64> {
    let blocks = stored.len() / block_len;
    let mut weights = vec![0.0; stored.len()];
    for col in 0..stored.len() {
        let (block, place) = (col / block_len, col % block_len);
        let term = |k: usize| stored[block * block_len + k] * (-1f64).powi((k & place).count_ones() as i32);
        let hash = (col as u32).wrapping_mul(0x9E3779B9);
        let sign = if (hash ^ hash >> 16).wrapping_mul(0x9E3779B9) >= 1 << 31 { -1.0 } else { 1.0 };
        let input = if block_len < 256 { place * blocks + block } else { col };
        weights[input] = sign * (0..block_len).map(term).sum::<f64>() / (block_len as f64).sqrt();
    }
    weights
}

#[test]
fn every_width_decodes_as_described() {
    let shapes = [(64, 64), (576, 64), (384, 128), (768, 256), (2048, 1024)];
    for (trellis, (cols, block_len)) in Trellis::all().zip(shapes.into_iter().cycle()) {
        let tensor = Tensor::random("weights", Codec::Trellis(trellis), 2, cols, 1).unwrap();
        let payload = tensor.to_bytes().unwrap();
        let (strings, scales) = payload.split_at(payload.len() - 4);
        assert_eq!(8.0 * strings.len() as f64, 2.0 * cols as f64 * trellis.bits());
        let rows = strings.chunks(strings.len() / 2).zip(scales.as_chunks().0);
        for ((string, &scale), decoded) in rows.zip(tensor.to_f32().unwrap().chunks(cols)) {
            let expected = unrotated(&levels(string, (2.0 * trellis.bits()) as usize), block_len);
            for (expected, &weight) in expected.iter().zip(decoded) {
                assert!((expected * f16::from_le_bytes(scale).to_f64() - f64::from(weight)).abs() < 1e-6, "{tensor:?}");
            }
        }
    }
}

#[test]
fn symbols_are_written_with_their_highest_bit_first() {
    let trellis = Trellis::with_bits(1.5).unwrap();
    let symbols = [0b100, 0b110, 0b001, 0b011, 0, 0, 0, 0b111].repeat(4);
    let payload = trellis.payload(&[TrellisRow { symbols, scale: f16::ONE }]);
    assert_eq!(payload, [[0b1001_1000, 0b1011_0000, 0b0000_0111].repeat(4), vec![0x00, 0x3C]].concat());
}

#[test]
fn a_width_past_the_limit_is_refused() {
    let cols = Trellis::MAX_COLS + 64;
    let payload = Arc::new(vec![0; cols * 3 / 8 + 2]);
    let error = Tensor::new("wide", Codec::TRELLIS, vec![1, cols], payload).unwrap_err();
    assert!(error.to_string().contains("1048576 columns"), "{error}");
}
