//! CMF's codecs, but for vbit and blr. `a | b` are the strips of a payload, or the fields of a group of 32.

use super::bits::{blocks, digits, half_at, halves, nibbles, pairs, signed, singles};
use crate::{
    Codec, Row,
    float::widen,
    payload::{Index, Payload},
};

pub(super) fn unpack(payload: &Payload, row: usize, out: &mut Row) {
    let (codec, first, second) = (payload.codec, payload.strip(0, row), payload.strip(1, row));
    match codec {
        // strips: codes | f16 scales
        Codec::Q8Row | Codec::Q8TwoField | Codec::Q4Block | Codec::Q1g => {
            match codec {
                Codec::Q4Block => nibbles(first, &mut out.codes),
                Codec::Q1g => singles(first, &mut out.codes),
                _ => signed(first, &mut out.codes),
            }
            out.halves.extend(halves(second));
        }
        // strips: nibbles | exponents
        Codec::Mxfp4 => {
            nibbles(first, &mut out.codes);
            out.subs.extend_from_slice(second);
        }
        // strips: codes | f16 lo and step | 5-bit rungs
        Codec::Q4tp | Codec::Q2tp => {
            match codec {
                Codec::Q4tp => nibbles(first, &mut out.codes),
                _ => pairs(first, &mut out.codes),
            }
            out.halves.extend(halves(second));
            let rungs = payload.strip(2, row);
            out.subs.extend((0..payload.cols / 32).map(|group| {
                let (byte, bit) = (5 * group / 8, 5 * group % 8);
                (u16::from_le_bytes([rungs[byte], *rungs.get(byte + 1).unwrap_or(&0)]) >> bit) as u8 & 31
            }));
        }
        // group: f16 scale | nibbles
        Codec::Q4Tiled => blocks::<18, 32>(first, out, |b, codes, row| {
            row.halves.push(half_at(b, 0));
            nibbles(&b[2..], codes);
        }),
        // group: f16 scale | signs
        Codec::Q1 | Codec::Q1s => blocks::<6, 32>(first, out, |b, codes, row| {
            row.halves.push(half_at(b, 0));
            singles(&b[2..], codes);
        }),
        // group: f16 scale | 7 bytes of five base-3 digits, which mean 0, +1 and −1
        Codec::Q1t => blocks::<9, 32>(first, out, |b, codes, row| {
            const TRITS: [[u8; 8]; 256] = digits([1, 2, 0]);
            row.halves.push(half_at(b, 0));
            let five = |i: usize| u64::from_le_bytes(TRITS[usize::from(b[2 + i])]) & 0xff_ffff_ffff;
            let words = [
                five(0) | (five(1) << 40),
                (five(1) >> 24) | (five(2) << 16) | (five(3) << 56),
                (five(3) >> 8) | (five(4) << 32),
                (five(4) >> 32) | (five(5) << 8) | (five(6) << 48),
            ];
            codes.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        }),
        _ => unreachable!("{codec} is not a single CMF plane"),
    }
    if let (Index::Outliers(outliers), Some(scheme)) = (&payload.index, codec.scheme()) {
        let coded = |column: usize| scheme.levels.level(out.codes[column]) as f32 * widen(out.halves[column / 32]);
        out.outliers.extend(outliers.of_row(row).map(|(column, value)| (column as u32, value - coded(column))));
    }
}

/// q4_block groups the flattened tensor, so 32 columns of a row can lie in two groups. This keeps the weights of the
/// first (`side` 0) or the second (1), and gives level 0 to the rest.
pub(super) fn unpack_straddling(payload: &Payload, row: usize, side: usize, out: &mut Row) {
    let groups = (payload.rows * payload.cols).div_ceil(32);
    let (codes, scales) = payload.bytes().split_at(16 * groups);
    let (first, skipped) = (row * payload.cols / 32, row * payload.cols % 32);
    for (i, out_codes) in out.codes.chunks_exact_mut(32).enumerate() {
        let group = (first + i + side).min(groups - 1);
        let mut window = [8; 64];
        nibbles(&codes[16 * group..][..16], &mut window[32 * side..]);
        out_codes.copy_from_slice(&window[skipped..][..32]);
        out.halves.push(half_at(scales, 2 * group));
    }
    out.codes[payload.cols..].fill(8);
}
