//! The decoder for any instruction set. It looks up one entry at a time, and uses vectors before and after that.

use super::tables::{GridTables, MAX_ENTRIES};
use super::{BLOCK_INDEX_VECTORS, BlockShape, DecodedGroup, GROUP_WORDS, SIGN_BITS, StoredSigns, eighth_index_vector};
use crate::prefetch::Prefetcher;
use crate::simd::{Bytes, Quads, Simd, unrolled, vectorized};
use bytemuck::cast_slice_mut;

type IndexVector = [u16; 64];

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
        let mut indices = [[0; 64]; BLOCK_INDEX_VECTORS];
        for (block, groups) in stored.chunks_exact(shape.vectors()).zip(decoded.chunks_exact_mut(shape.groups())) {
            unpack_indices(simd, &block[..shape.index_bits], &mut indices);
            for (indices, group) in indices.chunks_exact(shape.entries_per_word).zip(&mut *groups) {
                prefetcher.advance::<3>(simd);
                look_up(&tables.words, indices, cast_slice_mut(group));
            }
            if shape.signs != StoredSigns::None {
                for (number, group) in groups.iter_mut().enumerate() {
                    let signs = shape.group_signs(simd, block, number);
                    unrolled!(word in [0, 1, 2, 3] {
                        let signs = signs.shift_and_mask(word as i32 + 1 - GROUP_WORDS as i32, SIGN_BITS);
                        group[word] = simd.load_bytes(&group[word]).or(signs).to_array();
                    });
                }
            }
        }
        prefetcher
    })
}

/// Unpacks a block's indices from their stored vectors. They are all below [`MAX_ENTRIES`].
#[inline(always)]
fn unpack_indices<S: Simd>(simd: S, stored: &[Quads], indices: &mut [IndexVector; BLOCK_INDEX_VECTORS]) {
    for (k, indices) in indices.iter_mut().enumerate() {
        let low = match stored.len() {
            7 if k == 7 => eighth_index_vector(simd, stored),
            7 => simd.load_bytes(&stored[k]).shift_and_mask(0, 127),
            _ => simd.load_bytes(&stored[k]),
        };
        let mut high = simd.load_bytes(&[0; 64]);
        for plane in stored.iter().skip(BLOCK_INDEX_VECTORS).take(3).rev() {
            high = high.wrapping_add(high).or(simd.load_bytes(plane).shift_and_mask(k as i32, 1));
        }
        let low = low.to_array();
        let high = high.to_array();
        for i in 0..64 {
            indices[i] = u16::from_le_bytes([low[i], high[i]]);
        }
    }
}

/// Fills the words of a group from its one or two index vectors. It is kept apart from the vector code, because gathers
/// are slower than these loads on most processors.
#[inline(never)]
fn look_up(table: &[u32; MAX_ENTRIES], indices: &[IndexVector], words: &mut [u32]) {
    let entry = |index: u16| table[usize::from(index) % MAX_ENTRIES];
    let words = &mut words[..64];
    match indices {
        [low_nibbles, high_nibbles] => {
            for i in 0..64 {
                words[i] = entry(low_nibbles[i]) | entry(high_nibbles[i]) << 4;
            }
        }
        _ => {
            for i in 0..64 {
                words[i] = entry(indices[0][i]);
            }
        }
    }
}
