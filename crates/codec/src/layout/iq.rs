//! GGUF's types of 1 to 3 bits whose super-blocks hold indices into a [`Grid`].
//!
//! Each function appends one super-block's indices, signs and scales to the row. Its comment lists the fields under the
//! names of ggml's `block_*` structs. `d` is the f16 scale.

use super::bits::half_at;
use crate::{Grid, Row};
use half::f16;

pub(crate) fn unpack(grid: Grid, row: &[u8], out: &mut Row) {
    out.factor = row_factor(grid);
    match grid {
        Grid::Iq1S => unpack_super_blocks(row, out, iq1_s),
        Grid::Iq1M => unpack_super_blocks(row, out, iq1_m),
        Grid::Iq2Xxs => unpack_super_blocks(row, out, iq2_xxs),
        Grid::Iq2Xs => unpack_super_blocks(row, out, iq2_xs),
        Grid::Iq2S => unpack_super_blocks(row, out, iq2_s),
        Grid::Iq3Xxs => unpack_super_blocks(row, out, iq3_xxs),
        Grid::Iq3S => unpack_super_blocks(row, out, iq3_s),
        Grid::Ternary => unreachable!("no IQ type has the ternary grid"),
    }
    grid.expand_codes(out);
}

/// ggml's sub-scales and IQ1's levels are fractions. Here both are integers, and this factor makes up for that.
pub(crate) fn row_factor(grid: Grid) -> f32 {
    match grid {
        Grid::Iq1S | Grid::Iq1M | Grid::Iq2Xxs | Grid::Iq2Xs | Grid::Iq2S => 0.125,
        Grid::Iq3Xxs => 0.25,
        Grid::Iq3S | Grid::Ternary => 1.0,
    }
}

#[inline]
fn unpack_super_blocks<const BYTES: usize>(
    bytes: &[u8],
    out: &mut Row,
    unpack_super_block: impl Fn(&[u8; BYTES], &mut Row),
) {
    for super_block in bytes.as_chunks().0 {
        unpack_super_block(super_block, out);
    }
}

/// - `0..2`: `d`
/// - `2..34`: `qs`, the low 8 bits of each index
/// - `34..50`: `qh`, a `u16` for each block of 32: the high 3 bits of its four indices, a 3-bit sub-scale and a sign
fn iq1_s(block: &[u8; 50], row: &mut Row) {
    row.halves.push(half_at(block, 0));
    for (low_bits, high) in block[2..34].as_chunks::<4>().0.iter().zip(words_16(&block[34..])) {
        row.indices.extend((0..4).map(|i| u16::from(low_bits[i]) | (((high >> (3 * i)) & 7) << 8)));
        row.subs.push((high >> 12) as u8 & 7);
        row.signs.extend([all_signs(high >> 15 != 0); 4]);
    }
}

/// - `0..32`: `qs`, the low 8 bits of each index
/// - `32..48`: `qh`, a nibble for each index, with its high 3 bits and a sign
/// - `48..56`: `scales`, four `u16`, each with four 3-bit sub-scales and above them a nibble of `d`
fn iq1_m(block: &[u8; 56], row: &mut Row) {
    let high = |i: usize| (block[32 + i / 2] >> (4 * (i % 2))) & 15;
    row.indices.extend((0..32).map(|i| u16::from(block[i]) | (u16::from(high(i) & 7) << 8)));
    row.signs.extend((0..32).map(|i| all_signs(high(i) & 8 != 0)));
    let mut scale_bits = 0;
    for (nibble, scales) in words_16(&block[48..]).enumerate() {
        row.subs.extend((0..4).map(|i| (scales >> (3 * i)) as u8 & 7));
        scale_bits |= (scales >> 12) << (4 * nibble);
    }
    row.halves.push(f16::from_bits(scale_bits));
}

/// - `0..2`: `d`
/// - `2..66`: `qs`, for each block of 32 four indices of a byte, and then a `u32` with its signs and sub-scale
fn iq2_xxs(block: &[u8; 66], row: &mut Row) {
    row.halves.push(half_at(block, 0));
    for [indices, signs_and_scale] in block[2..].as_chunks::<4>().0.as_chunks().0 {
        row.indices.extend(indices.map(u16::from));
        push_signs_and_sub_scale(*signs_and_scale, row);
    }
}

/// - `0..2`: `d`
/// - `2..66`: `qs`, a `u16` for each 8 weights, with a 9-bit index and above it seven signs
/// - `66..74`: `scales`, a nibble for each block of 16
fn iq2_xs(block: &[u8; 74], row: &mut Row) {
    row.halves.push(half_at(block, 0));
    row.indices.extend(words_16(&block[2..66]).map(|word| word & 511));
    row.signs.extend(words_16(&block[2..66]).map(|word| with_even_parity((word >> 9) as u8)));
    push_nibble_sub_scales(&block[66..], row);
}

/// - `0..2`: `d`
/// - `2..66`: `qs`, the low 8 bits of each index, and then the signs
/// - `66..74`: `qh`, the high 2 bits of each index
/// - `74..82`: `scales`, a nibble for each block of 16
fn iq2_s(block: &[u8; 82], row: &mut Row) {
    row.halves.push(half_at(block, 0));
    let high = |i: usize| (block[66 + i / 4] >> (2 * (i % 4))) & 3;
    row.indices.extend((0..32).map(|i| u16::from(block[2 + i]) | (u16::from(high(i)) << 8)));
    row.signs.extend_from_slice(&block[34..66]);
    push_nibble_sub_scales(&block[74..], row);
}

/// - `0..2`: `d`
/// - `2..98`: `qs`, 64 indices of a byte, and then for each block of 32 a `u32` with its signs and sub-scale
fn iq3_xxs(block: &[u8; 98], row: &mut Row) {
    row.halves.push(half_at(block, 0));
    row.indices.extend(block[2..66].iter().map(|&index| u16::from(index)));
    for &signs_and_scale in block[66..].as_chunks().0 {
        push_signs_and_sub_scale(signs_and_scale, row);
    }
}

/// - `0..2`: `d`
/// - `2..66`: `qs`, the low 8 bits of each index
/// - `66..74`: `qh`, the high bit of each index
/// - `74..106`: `signs`
/// - `106..110`: `scales`, a nibble for each block of 32
fn iq3_s(block: &[u8; 110], row: &mut Row) {
    row.halves.push(half_at(block, 0));
    let high = |i: usize| (block[66 + i / 8] >> (i % 8)) & 1;
    row.indices.extend((0..64).map(|i| u16::from(block[2 + i]) | (u16::from(high(i)) << 8)));
    row.signs.extend_from_slice(&block[74..106]);
    push_nibble_sub_scales(&block[106..], row);
}

#[inline]
fn words_16(bytes: &[u8]) -> impl Iterator<Item = u16> {
    bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair))
}

/// The `u32` has four fields of seven signs, and above them a 4-bit sub-scale.
#[inline]
fn push_signs_and_sub_scale(bytes: [u8; 4], row: &mut Row) {
    let word = u32::from_le_bytes(bytes);
    row.signs.extend((0..4).map(|i| with_even_parity((word >> (7 * i)) as u8 & 127)));
    row.subs.push((word >> 28) as u8);
}

#[inline]
fn push_nibble_sub_scales(bytes: &[u8], row: &mut Row) {
    row.subs.extend(bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]));
}

/// Adds the eighth sign to seven, as ggml's table `ksigns_iq2xs` does.
#[inline]
fn with_even_parity(seven_signs: u8) -> u8 {
    seven_signs | ((seven_signs.count_ones() as u8 & 1) << 7)
}

#[inline]
fn all_signs(is_negative: bool) -> u8 {
    if is_negative { u8::MAX } else { 0 }
}
