//! Lays out a row's levels and scales: the inverse of `layout/cmf.rs` and `layout/vbit.rs`.

use super::{ROUNDER, scales::Ladder};
use crate::Codec;

/// The strips start as zeros.
pub fn row(codec: Codec, width: u8, levels: &[f32], scales: &[u16], ladder: Option<&Ladder>, strips: [&mut [u8]; 3]) {
    let [first, second, third] = strips;
    let whole = |number: f32| (number + ROUNDER).to_bits() as u8;
    let nibbles = |levels: &[f32], out: &mut [u8]| fields::<2>(levels, out, |level| whole(level + 8.0));
    let signs = |levels: &[f32], out: &mut [u8]| fields::<8>(levels, out, |level| u8::from(level > 0.0));
    let halves = |out: &mut [u8]| out.as_chunks_mut().0.iter_mut().zip(scales).for_each(|(b, s)| *b = s.to_le_bytes());
    match codec {
        Codec::Q4tp => nibbles(levels, first),
        Codec::Q2tp => fields::<4>(levels, first, |level| whole(level + 1.5)),
        Codec::Q4Tiled => blocks(levels, scales, first, nibbles),
        Codec::Q1 => blocks(levels, scales, first, signs),
        Codec::Q1t => blocks(levels, scales, first, |levels, out| {
            let digit = |level: f32| if level < 0.0 { 2 } else { level as u8 };
            for (byte, five) in out.iter_mut().zip(levels.chunks(5)) {
                *byte = five.iter().rev().fold(0, |sum, &level| 3 * sum + digit(level));
            }
        }),
        Codec::Q1g => {
            signs(levels, first);
            halves(second);
        }
        Codec::Mxfp4 => {
            // By twice the magnitude.
            const CODES: [u8; 13] = [0, 1, 2, 3, 4, 0, 5, 0, 6, 0, 0, 0, 7];
            fields::<2>(levels, first, |level| CODES[(2.0 * level.abs()) as usize] | (u8::from(level < 0.0) << 3));
            second.iter_mut().zip(scales).for_each(|(byte, &exponent)| *byte = exponent as u8);
        }
        Codec::VbitRo => {
            first[0] = width;
            halves(second);
            let zero = f32::from((1u8 << (width - 1)) - 1);
            for (out, eight) in third.chunks_exact_mut(width.into()).zip(levels.as_chunks::<8>().0) {
                let word = eight.iter().fold(0u64, |word, level| (word << width) | u64::from(whole(level + zero)));
                out.copy_from_slice(&word.to_be_bytes()[8 - out.len()..]);
            }
        }
        _ => unreachable!("{codec} has no groups"),
    }
    if let Some(ladder) = ladder {
        second.copy_from_slice([ladder.lo, ladder.step].map(half::f16::to_le_bytes).as_flattened());
        for (group, rung) in scales.iter().enumerate() {
            let shifted = (rung << (5 * group % 8)).to_le_bytes();
            third[5 * group / 8..].iter_mut().zip(shifted).for_each(|(byte, bits)| *byte |= bits);
        }
    }
}

/// `N` codes to a byte, from its lowest bits.
#[inline]
fn fields<const N: usize>(levels: &[f32], out: &mut [u8], code: impl Fn(f32) -> u8) {
    for (byte, levels) in out.iter_mut().zip(levels.as_chunks::<N>().0) {
        *byte = (0..N).fold(0, |byte, i| byte | (code(levels[i]) << (8 / N * i)));
    }
}

/// Each group's scale and then its codes.
fn blocks(levels: &[f32], scales: &[u16], out: &mut [u8], codes: impl Fn(&[f32], &mut [u8])) {
    for ((block, levels), scale) in out.chunks_exact_mut(out.len() / scales.len()).zip(levels.chunks(32)).zip(scales) {
        block[..2].copy_from_slice(&scale.to_le_bytes());
        codes(levels, &mut block[2..]);
    }
}
