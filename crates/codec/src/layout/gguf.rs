//! GGUF's quantisation types. A row is a list of blocks or super-blocks, each with its scales and its codes.
//!
//! Each function unpacks one of them, and its comment lists the fields under the names of ggml's `block_*` structs. `d`
//! is the f16 scale, and `m` or `dmin` the f16 min. For the order of codes within their bytes, see [`merge_fields`].
//! The types with a grid are in [`iq`].

use super::{
    bits::{BITS_OF_BYTE, half_at, merge_fields, unpack_1_bit, unpack_2_bit, unpack_blocks, unpack_signed_bytes},
    iq,
    repacked::unpack_e4m3,
};
use crate::{BLOCK_LEN, Codec, Row, SUPER_BLOCK_LEN, fp8::unsigned_e4m3, grid::ternary_index};
use half::f16;

type BlockCodes = [u8; BLOCK_LEN];
type SuperBlockCodes = [u8; SUPER_BLOCK_LEN];

/// Q3_K and IQ4_XS store each signed sub-scale plus this.
const SUB_SCALE_OFFSET: u8 = 32;

pub(crate) fn unpack(codec: Codec, row: &[u8], out: &mut Row) {
    match codec {
        // These two differ only in their levels.
        Codec::Q4_0 | Codec::Iq4Nl => unpack_blocks(row, out, q4_0),
        Codec::Q4_1 => unpack_blocks(row, out, q4_1),
        Codec::Q5_0 => unpack_blocks(row, out, q5_0),
        Codec::Q5_1 => unpack_blocks(row, out, q5_1),
        Codec::Q8_0 => unpack_blocks(row, out, q8_0),
        Codec::GgufMxfp4 => unpack_blocks(row, out, mxfp4),
        Codec::Q2K => unpack_blocks(row, out, q2_k),
        Codec::Q3K => unpack_blocks(row, out, q3_k),
        Codec::Q4K => unpack_blocks(row, out, q4_k),
        Codec::Q5K => unpack_blocks(row, out, q5_k),
        Codec::Q6K => unpack_blocks(row, out, q6_k),
        Codec::Iq4Xs => unpack_blocks(row, out, iq4_xs),
        Codec::Tq1_0 => unpack_blocks(row, out, tq1_0),
        Codec::Tq2_0 => unpack_blocks(row, out, tq2_0),
        Codec::Q1_0 => unpack_blocks(row, out, q1_0),
        Codec::Q2_0 => unpack_blocks::<18, 64>(row, out, q2_0),
        Codec::Pq2_0 => unpack_blocks::<34, 128>(row, out, q2_0),
        Codec::Ptq1_0 => unpack_blocks(row, out, ptq1_0),
        Codec::GgufNvfp4 => {
            // The levels are twice the codes' values.
            out.factor = 0.5;
            unpack_blocks(row, out, nvfp4);
        }
        Codec::GgufFp8 => {
            out.halves.push(f16::ONE);
            unpack_e4m3(row, out);
        }
        _ => iq::unpack(codec.scheme().and_then(|scheme| scheme.grid).expect("the other types have grids"), row, out),
    }
}

/// - `0..2`: `d`
/// - `2..18`: `qs`, the 4-bit codes
#[inline(always)]
fn q4_0(block: &[u8; 18], codes: &mut BlockCodes, row: &mut Row) {
    row.halves.push(half_at(block, 0));
    merge_fields::<16, 4>(&block[2..], 0, codes);
}

/// - `0..4`: `d` and `m`
/// - `4..20`: `qs`, the 4-bit codes
#[inline(always)]
fn q4_1(block: &[u8; 20], codes: &mut BlockCodes, row: &mut Row) {
    push_scale_and_min(block, row);
    merge_fields::<16, 4>(&block[4..], 0, codes);
}

/// - `0..2`: `d`
/// - `2..6`: `qh`, the high bit of each code
/// - `6..22`: `qs`, the low 4 bits
#[inline(always)]
fn q5_0(block: &[u8; 22], codes: &mut BlockCodes, row: &mut Row) {
    row.halves.push(half_at(block, 0));
    unpack_5_bit(&block[2..6], &block[6..], codes);
}

/// - `0..4`: `d` and `m`
/// - `4..8`: `qh`, the high bit of each code
/// - `8..24`: `qs`, the low 4 bits
#[inline(always)]
fn q5_1(block: &[u8; 24], codes: &mut BlockCodes, row: &mut Row) {
    push_scale_and_min(block, row);
    unpack_5_bit(&block[4..8], &block[8..], codes);
}

/// - `0..2`: `d`
/// - `2..34`: `qs`, the signed levels
#[inline(always)]
fn q8_0(block: &[u8; 34], codes: &mut BlockCodes, row: &mut Row) {
    row.halves.push(half_at(block, 0));
    unpack_signed_bytes(&block[2..], codes);
}

/// - `0`: `e`, the exponent of the scale
/// - `1..17`: `qs`, the 4-bit floats
#[inline(always)]
fn mxfp4(block: &[u8; 17], codes: &mut BlockCodes, row: &mut Row) {
    row.subs.push(block[0]);
    merge_fields::<16, 4>(&block[1..], 0, codes);
}

/// - `0..16`: `scales`, a byte for each block of 16, with its sub-scale in the low nibble and its sub-min in the high
/// - `16..80`: `qs`, the 2-bit codes
/// - `80..84`: `d` and `dmin`
#[inline(always)]
fn q2_k(block: &[u8; 84], codes: &mut SuperBlockCodes, row: &mut Row) {
    push_scale_and_min(&block[80..], row);
    row.subs.extend(block[..16].iter().map(|byte| byte & 15));
    row.sub_mins.extend(block[..16].iter().map(|byte| byte >> 4));
    merge_fields::<32, 2>(&block[16..80], 0, codes);
}

/// - `0..32`: `hmask`, the high bit of each code
/// - `32..96`: `qs`, the low 2 bits
/// - `96..108`: `scales`, sixteen 6-bit sub-scales: 8 bytes of their low 4 bits, then 4 bytes of their high 2
/// - `108..110`: `d`
#[inline(always)]
fn q3_k(block: &[u8; 110], codes: &mut SuperBlockCodes, row: &mut Row) {
    let mut sub_scales = [0; 16];
    merge_fields::<8, 4>(&block[96..104], 0, &mut sub_scales);
    merge_fields::<4, 2>(&block[104..108], 4, &mut sub_scales);
    row.subs.extend(sub_scales.map(|stored| stored.wrapping_sub(SUB_SCALE_OFFSET)));
    row.halves.push(half_at(block, 108));
    merge_fields::<32, 2>(&block[32..96], 0, codes);
    merge_fields::<32, 1>(&block[..32], 2, codes);
}

/// - `0..4`: `d` and `dmin`
/// - `4..16`: `scales`, eight 6-bit sub-scales and as many sub-mins
/// - `16..144`: `qs`, the 4-bit codes
#[inline(always)]
fn q4_k(block: &[u8; 144], codes: &mut SuperBlockCodes, row: &mut Row) {
    push_scale_and_min(block, row);
    push_6_bit_sub_scales(&block[4..16], row);
    merge_fields::<32, 4>(&block[16..], 0, codes);
}

/// - `0..4`: `d` and `dmin`
/// - `4..16`: `scales`, eight 6-bit sub-scales and as many sub-mins
/// - `16..48`: `qh`, the high bit of each code
/// - `48..176`: `qs`, the low 4 bits
#[inline(always)]
fn q5_k(block: &[u8; 176], codes: &mut SuperBlockCodes, row: &mut Row) {
    push_scale_and_min(block, row);
    push_6_bit_sub_scales(&block[4..16], row);
    merge_fields::<32, 4>(&block[48..], 0, codes);
    merge_fields::<32, 1>(&block[16..48], 4, codes);
}

/// - `0..128`: `ql`, the low 4 bits of each code
/// - `128..192`: `qh`, the high 2 bits
/// - `192..208`: `scales`, a signed byte for each block of 16
/// - `208..210`: `d`
#[inline(always)]
fn q6_k(block: &[u8; 210], codes: &mut SuperBlockCodes, row: &mut Row) {
    row.subs.extend_from_slice(&block[192..208]);
    row.halves.push(half_at(block, 208));
    merge_fields::<64, 4>(&block[..128], 0, codes);
    merge_fields::<32, 2>(&block[128..192], 4, codes);
}

/// - `0..2`: `d`
/// - `2..4`: `scales_h`, the high 2 bits of eight sub-scales
/// - `4..8`: `scales_l`, their low 4 bits
/// - `8..136`: `qs`, the 4-bit indices into the codebook
#[inline(always)]
fn iq4_xs(block: &[u8; 136], codes: &mut SuperBlockCodes, row: &mut Row) {
    let mut sub_scales = [0; 8];
    merge_fields::<1, 2>(&block[2..4], 4, &mut sub_scales);
    merge_fields::<1, 4>(&block[4..8], 0, &mut sub_scales);
    row.subs.extend(sub_scales.map(|stored| stored.wrapping_sub(SUB_SCALE_OFFSET)));
    row.halves.push(half_at(block, 0));
    merge_fields::<16, 4>(&block[8..], 0, codes);
}

/// - `0..48`: `qs`, a run of 32 bytes and one of 16, with five ternary codes in each byte
/// - `48..52`: `qh`, a run of 4 bytes with four in each
/// - `52..54`: `d`
#[inline(always)]
fn tq1_0(block: &[u8; 54], codes: &mut SuperBlockCodes, row: &mut Row) {
    row.halves.push(half_at(block, 52));
    unpack_ternary::<32>(&block[..32], &mut codes[..160]);
    unpack_ternary::<16>(&block[32..48], &mut codes[160..240]);
    unpack_ternary::<4>(&block[48..52], &mut codes[240..]);
}

/// - `0..64`: `qs`, the ternary codes in 2 bits each
/// - `64..66`: `d`
#[inline(always)]
fn tq2_0(block: &[u8; 66], codes: &mut SuperBlockCodes, row: &mut Row) {
    row.halves.push(half_at(block, 64));
    merge_fields::<32, 2>(&block[..64], 0, codes);
}

/// - `0..2`: `d`
/// - `2..18`: `qs`, the signs of 128 weights in order
#[inline(always)]
fn q1_0(block: &[u8; 18], codes: &mut [u8; 128], row: &mut Row) {
    row.halves.push(half_at(block, 0));
    unpack_1_bit(&block[2..], codes);
}

/// Q2_0 has 64 weights in a block, and PQ2_0 has 128.
///
/// - `0..2`: `d`
/// - `2..`: `qs`, the 2-bit codes in order
#[inline(always)]
fn q2_0<const BYTES: usize, const COLS: usize>(block: &[u8; BYTES], codes: &mut [u8; COLS], row: &mut Row) {
    row.halves.push(half_at(block, 0));
    unpack_2_bit(&block[2..], codes);
}

/// - `0..24`: `qs`, a run of 16 bytes and one of 8, with five ternary codes in each byte
/// - `24..26`: `qh`, a run of 2 bytes with four in each
/// - `26..28`: `d`
#[inline(always)]
fn ptq1_0(block: &[u8; 28], codes: &mut [u8; 128], row: &mut Row) {
    row.halves.push(half_at(block, 26));
    unpack_ternary::<16>(&block[..16], &mut codes[..80]);
    unpack_ternary::<8>(&block[16..24], &mut codes[80..120]);
    unpack_ternary::<2>(&block[24..26], &mut codes[120..]);
    row.indices.extend(codes.as_chunks().0.iter().map(|&four_codes| ternary_index(four_codes)));
}

/// - `0..4`: `d`, an E4M3 scale for each 16 weights
/// - `4..36`: `qs`, the 4-bit floats
#[inline(always)]
fn nvfp4(block: &[u8; 36], codes: &mut [u8; 64], row: &mut Row) {
    row.subs.extend(block[..4].iter().map(|&scale| unsigned_e4m3(scale)));
    merge_fields::<8, 4>(&block[4..], 0, codes);
}

/// Takes the two f16 at the start of the bytes.
#[inline]
fn push_scale_and_min(bytes: &[u8], row: &mut Row) {
    row.halves.push(half_at(bytes, 0));
    row.half_mins.push(half_at(bytes, 2));
}

/// Unpacks eight codes at a time, as the bytes of a `u64`. Bit `i` of `high_bits` belongs to code `i`, and byte `i` of
/// `low_bits` to the codes `i` and `i + 16`.
#[inline(always)]
fn unpack_5_bit(high_bits: &[u8], low_bits: &[u8], codes: &mut BlockCodes) {
    const LOW_NIBBLES: u64 = 0x0f0f_0f0f_0f0f_0f0f;
    let low_words = low_bits.as_chunks::<8>().0;
    for (index, eight_codes) in codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let low = (u64::from_le_bytes(low_words[index % 2]) >> (4 * (index / 2))) & LOW_NIBBLES;
        let high = u64::from_le_bytes(BITS_OF_BYTE[usize::from(high_bits[index])]);
        *eight_codes = (low | (high << 4)).to_le_bytes();
    }
}

/// Unpacks the 12 bytes of Q4_K's and Q5_K's `scales`, as ggml's `get_scale_min_k4` does.
///
/// - `0..4`: the sub-scales 0 to 3 in the low 6 bits, and the high 2 bits of the sub-scales 4 to 7 above them
/// - `4..8`: the same for the sub-mins
/// - `8..12`: the low 4 bits of the sub-scales 4 to 7, and above them those of the sub-mins
#[inline(always)]
fn push_6_bit_sub_scales(scales: &[u8], row: &mut Row) {
    let low_bits = &scales[8..12];
    let eight = |first_four: &[u8], nibble_shift: u32| -> [u8; 8] {
        std::array::from_fn(|i| match i {
            0..4 => first_four[i] & 63,
            _ => ((low_bits[i - 4] >> nibble_shift) & 15) | ((first_four[i - 4] >> 6) << 4),
        })
    };
    row.subs.extend(eight(&scales[..4], 0));
    row.sub_mins.extend(eight(&scales[4..8], 4));
}

/// Each byte is a fraction of 256 whose base-3 digits are the codes, read from the top. Multiplying by a power of 3
/// drops the digits before the wanted one. As in [`merge_fields`], a run gives the first digit of each of its bytes,
/// then the second, and so on.
#[inline(always)]
fn unpack_ternary<const RUN: usize>(run: &[u8], codes: &mut [u8]) {
    for (digit_codes, power) in codes.as_chunks_mut::<RUN>().0.iter_mut().zip([1u8, 3, 9, 27, 81]) {
        for (code, byte) in digit_codes.iter_mut().zip(run) {
            *code = ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8;
        }
    }
}
