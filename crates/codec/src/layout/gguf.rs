//! GGUF's block codecs. `d` is a block's f16 scale and `m` its f16 minimum.

use super::bits::{BITS, blocks, half_at, merge_runs, signed};
use crate::{Codec, Row};

pub(super) fn unpack(codec: Codec, bytes: &[u8], out: &mut Row) {
    match codec {
        // d | 16 bytes of nibbles
        Codec::Q4_0 | Codec::Iq4Nl => blocks::<18, 32>(bytes, out, |b, codes, row| {
            row.halves.push(half_at(b, 0));
            merge_runs::<16, 4>(&b[2..], 0, codes);
        }),
        // d | m | nibbles
        Codec::Q4_1 => blocks::<20, 32>(bytes, out, |b, codes, row| {
            scale_and_min(b, row);
            merge_runs::<16, 4>(&b[4..], 0, codes);
        }),
        // d | fifth bits | nibbles
        Codec::Q5_0 => blocks::<22, 32>(bytes, out, |b, codes, row| {
            row.halves.push(half_at(b, 0));
            five_bits(&b[2..], codes);
        }),
        // d | m | fifth bits | nibbles
        Codec::Q5_1 => blocks::<24, 32>(bytes, out, |b, codes, row| {
            scale_and_min(b, row);
            five_bits(&b[4..], codes);
        }),
        // d | signed bytes
        Codec::Q8_0 => blocks::<34, 32>(bytes, out, |b, codes, row| {
            row.halves.push(half_at(b, 0));
            signed(&b[2..], codes);
        }),
        // exponent | nibbles
        Codec::GgufMxfp4 => blocks::<17, 32>(bytes, out, |b, codes, row| {
            row.subs.push(b[0]);
            merge_runs::<16, 4>(&b[1..], 0, codes);
        }),
        // 16 bytes of a 4-bit scale and minimum | 2-bit codes | d | m
        Codec::Q2K => blocks::<84, 256>(bytes, out, |b, codes, row| {
            scale_and_min(&b[80..], row);
            row.subs.extend(b[..16].iter().map(|byte| byte & 15));
            row.sub_mins.extend(b[..16].iter().map(|byte| byte >> 4));
            merge_runs::<32, 2>(&b[16..80], 0, codes);
        }),
        // third bits | 2-bit codes | 16 scales: low nibbles, then high pairs | d
        Codec::Q3K => blocks::<110, 256>(bytes, out, |b, codes, row| {
            let mut subs = [0; 16];
            merge_runs::<8, 4>(&b[96..104], 0, &mut subs);
            merge_runs::<4, 2>(&b[104..108], 4, &mut subs);
            row.subs.extend(subs.map(|sub| sub.wrapping_sub(32)));
            row.halves.push(half_at(b, 108));
            merge_runs::<32, 2>(&b[32..96], 0, codes);
            merge_runs::<32, 1>(&b[..32], 2, codes);
        }),
        // d | m | 12 bytes of scales and minima | nibbles
        Codec::Q4K => blocks::<144, 256>(bytes, out, |b, codes, row| {
            six_bit_scales(b, row);
            merge_runs::<32, 4>(&b[16..], 0, codes);
        }),
        // d | m | 12 bytes of scales and minima | fifth bits | nibbles
        Codec::Q5K => blocks::<176, 256>(bytes, out, |b, codes, row| {
            six_bit_scales(b, row);
            merge_runs::<32, 4>(&b[48..], 0, codes);
            merge_runs::<32, 1>(&b[16..48], 4, codes);
        }),
        // nibbles | high pairs | 16 signed scales | d
        Codec::Q6K => blocks::<210, 256>(bytes, out, |b, codes, row| {
            row.subs.extend_from_slice(&b[192..208]);
            row.halves.push(half_at(b, 208));
            merge_runs::<64, 4>(&b[..128], 0, codes);
            merge_runs::<32, 2>(&b[128..192], 4, codes);
        }),
        // d | 8 scales: high pairs, then low nibbles | nibbles
        Codec::Iq4Xs => blocks::<136, 256>(bytes, out, |b, codes, row| {
            let mut subs = [0; 8];
            merge_runs::<1, 2>(&b[2..4], 4, &mut subs);
            merge_runs::<1, 4>(&b[4..8], 0, &mut subs);
            row.subs.extend(subs.map(|sub| sub.wrapping_sub(32)));
            row.halves.push(half_at(b, 0));
            merge_runs::<16, 4>(&b[8..], 0, codes);
        }),
        // runs of 32 and 16 bytes of five trits, and of 4 bytes of four | d
        Codec::Tq1_0 => blocks::<54, 256>(bytes, out, |b, codes, row| {
            row.halves.push(half_at(b, 52));
            trits::<32>(&b[..32], &mut codes[..160]);
            trits::<16>(&b[32..48], &mut codes[160..240]);
            trits::<4>(&b[48..52], &mut codes[240..]);
        }),
        // 2-bit codes | d
        Codec::Tq2_0 => blocks::<66, 256>(bytes, out, |b, codes, row| {
            row.halves.push(half_at(b, 64));
            merge_runs::<32, 2>(&b[..64], 0, codes);
        }),
        _ => unreachable!("{codec} is not a GGUF block codec"),
    }
}

#[inline]
fn scale_and_min(bytes: &[u8], row: &mut Row) {
    row.halves.push(half_at(bytes, 0));
    row.half_mins.push(half_at(bytes, 2));
}

/// Eight codes at a time: a byte of fifth bits over the low, and then the high, halves of eight bytes.
#[inline(always)]
fn five_bits(bytes: &[u8], codes: &mut [u8; 32]) {
    let nibbles = bytes[4..20].as_chunks::<8>().0;
    for (i, codes) in codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let low = (u64::from_le_bytes(nibbles[i % 2]) >> (4 * (i / 2))) & 0x0f0f_0f0f_0f0f_0f0f;
        *codes = (low | (u64::from_le_bytes(BITS[usize::from(bytes[i])]) << 4)).to_le_bytes();
    }
}

/// Eight 6-bit scales and as many minima. The first four of each have a byte to themselves, whose top two bits are
/// those of the last four; the last four bytes hold the remaining nibbles.
#[inline]
fn six_bit_scales(block: &[u8], row: &mut Row) {
    scale_and_min(block, row);
    let eight = |at: usize, nibble: u32| -> [u8; 8] {
        std::array::from_fn(|i| match i {
            0..4 => block[at + i] & 63,
            _ => ((block[8 + i] >> nibble) & 15) | ((block[at + i - 4] >> 6) << 4),
        })
    };
    row.subs.extend(eight(4, 0));
    row.sub_mins.extend(eight(8, 4));
}

/// Each byte is a fraction of 256 whose base-3 digits are read from the top.
#[inline(always)]
fn trits<const RUN: usize>(run: &[u8], codes: &mut [u8]) {
    for (codes, power) in codes.as_chunks_mut::<RUN>().0.iter_mut().zip([1u8, 3, 9, 27, 81]) {
        for (code, byte) in codes.iter_mut().zip(run) {
            *code = ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8;
        }
    }
}
