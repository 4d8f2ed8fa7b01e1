//! The decoder for AVX-512 VBMI. It looks up one byte of 64 entries at a time: in each 128 entries of the table with a
//! permutation, and then it chooses among those results by the indices' higher bits.

use super::blocks::{BLOCK_INDEX_VECTORS, BlockShape, DecodedGroup, SIGN_BITS};
use super::tables::GridTables;
use crate::prefetch::Prefetcher;
use crate::simd::{Bytes, Quads, Vbmi, unrolled};
use bytemuck::cast;
use std::arch::x86_64::*;

/// The bits of an index that one permutation resolves.
const PERMUTED_BITS: usize = 7;
/// The bits of an index within a *part* of a table, which is as much as the registers hold.
const PART_BITS: usize = 10;
const PART_VECTORS: usize = (1 << PART_BITS) / size_of::<Quads>();

/// Decodes whole blocks, and returns the prefetcher, advanced once for each group.
pub fn decode(
    token: Vbmi,
    shape: BlockShape,
    tables: &GridTables,
    stored: &[Quads],
    prefetcher: Prefetcher,
    decoded: &mut [DecodedGroup],
) -> Prefetcher {
    let kernel = match (shape.index_bits, shape.entries_per_word) {
        (8, 1) => decode_blocks::<8, 1>,
        (9, 1) => decode_blocks::<9, 1>,
        (10, 1) => decode_blocks::<10, 1>,
        (11, 1) => decode_blocks::<11, 1>,
        (8, 2) => decode_blocks::<8, 2>,
        (9, 2) => decode_blocks::<9, 2>,
        _ => return super::scalar::decode(token.avx512(), shape, tables, stored, prefetcher, decoded),
    };
    // SAFETY: the token proves that the CPU has the kernel's instructions.
    unsafe { kernel(token, shape, tables, stored, prefetcher, decoded) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi")]
fn decode_blocks<const INDEX_BITS: usize, const ENTRIES_PER_WORD: usize>(
    token: Vbmi,
    mut shape: BlockShape,
    tables: &GridTables,
    stored: &[Quads],
    mut prefetcher: Prefetcher,
    decoded: &mut [DecodedGroup],
) -> Prefetcher {
    let simd = token.avx512();
    // As constants, these let the loops be unrolled.
    shape.index_bits = INDEX_BITS;
    shape.entries_per_word = ENTRIES_PER_WORD;
    let mut entries = [[_mm512_setzero_si512(); BLOCK_INDEX_VECTORS]; 2];
    for (block, groups) in stored.chunks_exact(shape.vectors()).zip(decoded.chunks_exact_mut(shape.groups())) {
        for (table, bytes) in tables.bytes.iter().zip(&mut entries) {
            for _ in 0..shape.groups() / 2 {
                prefetcher.advance::<2>(simd);
            }
            for (part, table) in table[..(1 << INDEX_BITS) / size_of::<Quads>()].chunks(PART_VECTORS).enumerate() {
                look_up::<INDEX_BITS>(table, part, block, bytes);
            }
        }
        let [first_bytes, second_bytes] = &entries;
        for (number, group) in groups.iter_mut().enumerate() {
            let k = ENTRIES_PER_WORD * number;
            let words = match ENTRIES_PER_WORD {
                1 => words_of_long_entries([first_bytes[k], second_bytes[k]]),
                _ => {
                    words_of_short_entries([first_bytes[k], second_bytes[k]], [first_bytes[k + 1], second_bytes[k + 1]])
                }
            };
            let signs = cast(shape.group_signs(simd, block, number).to_array());
            *group = cast([
                select(SIGN_BITS, _mm512_slli_epi16::<3>(signs), words[0]),
                select(SIGN_BITS, _mm512_slli_epi16::<2>(signs), words[1]),
                select(SIGN_BITS, _mm512_slli_epi16::<1>(signs), words[2]),
                select(SIGN_BITS, signs, words[3]),
            ]);
        }
    }
    prefetcher
}

/// Looks up a block's indices in one part of a table, which stays in registers. The second part replaces only the
/// results of its own indices. The results are [transposed](transpose_words).
#[inline(never)]
#[target_feature(enable = "avx512bw,avx512vbmi")]
fn look_up<const INDEX_BITS: usize>(table: &[Quads], part: usize, block: &[Quads], out: &mut [__m512i; 8]) {
    let levels = INDEX_BITS.min(PART_BITS) - PERMUTED_BITS;
    let table = &table[..2 << levels];
    let mut planes = [_mm512_setzero_si512(); 3];
    for (plane, &stored) in planes.iter_mut().zip(&block[BLOCK_INDEX_VECTORS..INDEX_BITS]) {
        *plane = transpose_words(stored);
    }
    let mut plane_bit = _mm512_set1_epi8(1);
    for (&low, out) in block.iter().zip(out) {
        let low = transpose_words(low);
        let high_bits = [
            _mm512_movepi8_mask(low),
            _mm512_test_epi8_mask(planes[0], plane_bit),
            _mm512_test_epi8_mask(planes[1], plane_bit),
        ];
        let mut candidates = [low; PART_VECTORS / 2];
        for i in 0..1 << levels {
            candidates[i] = _mm512_permutex2var_epi8(cast(table[2 * i]), low, cast(table[2 * i + 1]));
        }
        unrolled!(level in [0, 1, 2] {
            for i in 0..1 << levels >> (level + 1) {
                candidates[i] = _mm512_mask_blend_epi8(high_bits[level], candidates[2 * i], candidates[2 * i + 1]);
            }
        });
        if INDEX_BITS > PART_BITS && part > 0 {
            candidates[0] = _mm512_mask_blend_epi8(_mm512_test_epi8_mask(planes[2], plane_bit), *out, candidates[0]);
        }
        *out = candidates[0];
        plane_bit = _mm512_add_epi8(plane_bit, plane_bit);
    }
}

/// The words of entries of 8 weights. Each code has 2 bits, and the bits above it are left as they come.
#[inline]
#[target_feature(enable = "avx512bw")]
fn words_of_long_entries([first, second]: [__m512i; 2]) -> [__m512i; 4] {
    let bytes_0_and_1 = interleave_bytes(first, second);
    let bytes_2_and_3 = [_mm512_srli_epi16::<2>(bytes_0_and_1[0]), _mm512_srli_epi16::<2>(bytes_0_and_1[1])];
    interleave_pairs(bytes_0_and_1, bytes_2_and_3)
}

/// The words of two entries of 4 weights each.
#[inline]
#[target_feature(enable = "avx512bw")]
fn words_of_short_entries(low: [__m512i; 2], high: [__m512i; 2]) -> [__m512i; 4] {
    let byte_0 = select(0x0F, low[0], _mm512_slli_epi16::<4>(high[0]));
    let byte_1 = select(0x0F, low[1], _mm512_slli_epi16::<4>(high[1]));
    let byte_2 = select(0x0F, _mm512_srli_epi16::<4>(low[0]), high[0]);
    let byte_3 = select(0x0F, _mm512_srli_epi16::<4>(low[1]), high[1]);
    interleave_pairs(interleave_bytes(byte_0, byte_1), interleave_bytes(byte_2, byte_3))
}

/// Transposes 4 × 4 words. Interleaving works within each quarter of a register, and this makes up for that beforehand.
#[inline]
#[target_feature(enable = "avx512bw")]
fn transpose_words(vector: Quads) -> __m512i {
    const ORDER: [u32; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
    _mm512_permutexvar_epi32(cast(ORDER), cast(vector))
}

#[inline]
#[target_feature(enable = "avx512bw")]
fn interleave_bytes(even: __m512i, odd: __m512i) -> [__m512i; 2] {
    [_mm512_unpacklo_epi8(even, odd), _mm512_unpackhi_epi8(even, odd)]
}

#[inline]
#[target_feature(enable = "avx512bw")]
fn interleave_pairs(even: [__m512i; 2], odd: [__m512i; 2]) -> [__m512i; 4] {
    [
        _mm512_unpacklo_epi16(even[0], odd[0]),
        _mm512_unpackhi_epi16(even[0], odd[0]),
        _mm512_unpacklo_epi16(even[1], odd[1]),
        _mm512_unpackhi_epi16(even[1], odd[1]),
    ]
}

/// In each byte, the bits of `chosen` where the mask is set, and elsewhere those of `other`.
#[inline]
#[target_feature(enable = "avx512bw")]
fn select(mask: u8, chosen: __m512i, other: __m512i) -> __m512i {
    const IF_THEN_ELSE: i32 = 0xCA;
    _mm512_ternarylogic_epi32::<IF_THEN_ELSE>(_mm512_set1_epi8(mask as i8), chosen, other)
}
