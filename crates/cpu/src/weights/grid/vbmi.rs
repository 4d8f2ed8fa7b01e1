//! The decoder for AVX-512 VBMI. It looks up one byte of 64 entries at a time: in each 128 entries of the table with a
//! permutation, and then it chooses among those results by the indices' higher bits.

use super::tables::GridTables;
use super::{BLOCK_INDEX_VECTORS, BlockShape, DecodedGroup, SIGN_BITS, eighth_index_vector};
use crate::prefetch::Prefetcher;
use crate::simd::{Bytes, Quads, Vbmi, unrolled};
use bytemuck::cast;
use std::arch::x86_64::*;

/// The bits of an index that one permutation resolves.
const PERMUTED_BITS: usize = 7;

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
        (7, 2) => decode_blocks::<7, 2>,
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
    shape: BlockShape,
    tables: &GridTables,
    stored: &[Quads],
    mut prefetcher: Prefetcher,
    decoded: &mut [DecodedGroup],
) -> Prefetcher {
    let simd = token.avx512();
    let shape = BlockShape { index_bits: INDEX_BITS, entries_per_word: ENTRIES_PER_WORD, ..shape };
    for (block, groups) in stored.chunks_exact(shape.vectors()).zip(decoded.chunks_exact_mut(shape.groups())) {
        let mut planes = [_mm512_setzero_si512(); 3];
        for plane in BLOCK_INDEX_VECTORS..INDEX_BITS {
            planes[plane - BLOCK_INDEX_VECTORS] = transpose_words(block[plane]);
        }
        for (number, group) in groups.iter_mut().enumerate() {
            prefetcher.advance::<3>(simd);
            let mut entries = [[_mm512_setzero_si512(); 2]; ENTRIES_PER_WORD];
            for (k, entries) in (ENTRIES_PER_WORD * number..).zip(&mut entries) {
                let low = if k < INDEX_BITS { block[k] } else { eighth_index_vector(simd, block).to_array() };
                let low = transpose_words(low);
                let mut high_bits = [_mm512_movepi8_mask(low); 4];
                for plane in 0..3 {
                    high_bits[1 + plane] = _mm512_test_epi8_mask(planes[plane], _mm512_set1_epi8(1 << k));
                }
                // SAFETY: this function has the features that the other needs.
                *entries = unsafe {
                    [
                        look_up::<INDEX_BITS>(&tables.bytes[0], low, high_bits),
                        look_up::<INDEX_BITS>(&tables.bytes[1], low, high_bits),
                    ]
                };
            }

            let words = match entries[..] {
                [low_nibbles, high_nibbles] => words_of_short_entries(low_nibbles, high_nibbles),
                _ => words_of_long_entries(entries[0]),
            };
            let mut signs = cast(shape.group_signs(simd, block, number).to_array());
            unrolled!(word in [3, 2, 1, 0] {
                group[word] = cast(select(SIGN_BITS, signs, words[word]));
                signs = _mm512_add_epi8(signs, signs);
            });
        }
    }
    prefetcher
}

/// One byte of each index's entry. `high_bits` has the indices' bits from 7 up.
///
/// # Safety
/// The CPU must have AVX-512 VBMI.
#[inline(always)]
unsafe fn look_up<const INDEX_BITS: usize>(table: &[Quads; 32], low: __m512i, high_bits: [__mmask64; 4]) -> __m512i {
    let levels = INDEX_BITS - PERMUTED_BITS;
    let mut candidates = [low; 16];
    for part in 0..1 << levels {
        // SAFETY: the caller promises the instruction.
        candidates[part] = unsafe { _mm512_permutex2var_epi8(cast(table[2 * part]), low, cast(table[2 * part + 1])) };
    }
    unrolled!(level in [0, 1, 2, 3] {
        for pair in 0..1 << levels >> (level + 1) {
            let [if_clear, if_set] = [candidates[2 * pair], candidates[2 * pair + 1]];
            // SAFETY: the caller promises the instruction.
            candidates[pair] = unsafe { _mm512_mask_blend_epi8(high_bits[level], if_clear, if_set) };
        }
    });
    candidates[0]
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
