//! The decoder for any instruction set. It looks up one entry at a time, and uses vectors before and after that.

use super::blocks::{BLOCK_INDEX_VECTORS, BlockShape, DecodedGroup, GROUP_WORDS, SIGN_BITS};
use super::tables::{GridTables, MAX_ENTRIES};
use crate::prefetch::Prefetcher;
use crate::simd::{Bytes, Quads, Simd, unrolled, vectorized};
use bytemuck::cast_mut;

/// The indices of one index vector, each with its low byte first. All are below [`MAX_ENTRIES`].
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Indices([[u8; 2]; 64]);

/// Decodes whole blocks, and returns the prefetcher, advanced once for each group.
pub fn decode<S: Simd>(
    simd: S,
    shape: BlockShape,
    tables: &GridTables,
    stored: &[Quads],
    prefetcher: Prefetcher,
    decoded: &mut [DecodedGroup],
) -> Prefetcher {
    vectorized!(simd, {
        // A copy inside the block stays in registers.
        let mut prefetcher = prefetcher;
        let mut indices = [Indices([[0; 2]; 64]); BLOCK_INDEX_VECTORS];
        for (block, groups) in stored.chunks_exact(shape.vectors()).zip(decoded.chunks_exact_mut(shape.groups())) {
            match shape.index_bits - BLOCK_INDEX_VECTORS {
                0 => unpack_indices::<S, 0>(simd, block, &mut indices),
                1 => unpack_indices::<S, 1>(simd, block, &mut indices),
                2 => unpack_indices::<S, 2>(simd, block, &mut indices),
                _ => unpack_indices::<S, 3>(simd, block, &mut indices),
            }
            // Each of these loops reads what the one before it wrote long enough ago to have reached the cache.
            for (indices, group) in indices.chunks_exact(shape.entries_per_word).zip(&mut *groups) {
                prefetcher.advance::<2>(simd);
                match indices {
                    [low_nibbles, high_nibbles] => look_up(&tables.words, [low_nibbles, high_nibbles], cast_mut(group)),
                    _ => look_up(&tables.words, [&indices[0]], cast_mut(group)),
                }
            }
            for (number, group) in groups.iter_mut().enumerate() {
                let signs = shape.group_signs(simd, block, number);
                unrolled!(word in [0, 1, 2, 3] {
                    let signs = signs.shift_and_mask(word as i32 + 1 - GROUP_WORDS as i32, SIGN_BITS);
                    group[word] = simd.load_bytes(&group[word]).or(signs).to_array();
                });
            }
        }
        prefetcher
    })
}

/// Unpacks the indices of a block that has so many planes.
#[inline(always)]
fn unpack_indices<S: Simd, const PLANES: usize>(simd: S, block: &[Quads], out: &mut [Indices; BLOCK_INDEX_VECTORS]) {
    const { assert!(256 << PLANES <= MAX_ENTRIES) };
    let (low_bytes, planes) = block[..BLOCK_INDEX_VECTORS + PLANES].split_at(BLOCK_INDEX_VECTORS);
    for (k, (&low, Indices(indices))) in low_bytes.iter().zip(out).enumerate() {
        let mut high = simd.load_bytes(&[0; 64]);
        for plane in planes.iter().rev() {
            high = high.wrapping_add(high).or(simd.load_bytes(plane).shift_and_mask(k as i32, 1));
        }
        let high = high.to_array();
        for i in 0..64 {
            indices[i] = [low[i], high[i]];
        }
    }
}

/// Fills the words of a group from its one or two index vectors. It is kept apart from the vector code, because gathers
/// are slower than these loads on most processors.
#[inline(never)]
fn look_up<const VECTORS: usize>(table: &[u32; MAX_ENTRIES], vectors: [&Indices; VECTORS], words: &mut [[u32; 2]; 32]) {
    for (run, words) in words.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        for (pair, words) in (8 * run..).zip(words) {
            *words = [0; 2];
            for (nibble, Indices(indices)) in vectors.into_iter().enumerate() {
                // Loads are the bottleneck, so two indices share one.
                let both = u32::from_le_bytes(indices.as_flattened().as_chunks().0[pair]);
                for (word, index) in words.iter_mut().zip([both & 0xFFFF, both >> 16]) {
                    // SAFETY: `Indices` are below the table's length.
                    *word |= unsafe { table.get_unchecked(index as usize) } << (4 * nibble);
                }
            }
        }
    }
}
