//! The tiles of grids, which hold indices and signs. One decoder turns those into 4-bit codes as `codes` stores them,
//! for every grid, and the kernels for such codes do the rest.
//!
//! A decoded group is four vectors of 16 words, one word for each row and each 8 columns. Byte `c` of a word has column
//! `c` in its low nibble and column `4 + c` in its high one. The top bit of a nibble is the sign.
//!
//! An *index vector* has 64 indices of one group, in the order of its words. Where an entry has 4 weights, a group has
//! two such vectors: one for the low nibbles, and then one for the high. Eight of them make a *block*, which has:
//!
//! 1. The low 8 bits of each index vector. With 7 bits, vector `k` of the first seven has bit `k` of the eighth on top.
//! 2. A *plane* for each further bit, whose bytes have that bit of index vector `k` at bit `k`.
//! 3. The signs, if the grid has any: see [`StoredSigns`].

mod scalar;
mod tables;
#[cfg(target_arch = "x86_64")]
mod vbmi;

use super::q8::GROUP;
use crate::memory::AlignedBuffer;
use crate::prefetch::Prefetcher;
use crate::simd::{Bytes, LANES, Quads, Simd, Vbmi};
use bytemuck::{cast, cast_slice_mut};
use lowbeam_codec::{Grid, Levels, Row, Scheme, Signs};
use std::sync::Arc;
use tables::GridTables;

/// The index vectors of a block.
const BLOCK_INDEX_VECTORS: usize = 8;
/// The columns of one word of decoded codes.
const WORD_COLS: usize = 8;
/// The words that each row has in a group, which are also the vectors of a decoded group.
const GROUP_WORDS: usize = GROUP / WORD_COLS;
/// The bits of a byte of decoded codes that are signs.
const SIGN_BITS: u8 = 0x88;

type DecodedGroup = [Quads; GROUP_WORDS];

/// How a block holds its signs. Each vector has a word for each row.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StoredSigns {
    None,
    /// There is one vector. Bit `4 · group + word` is the sign of all 8 columns of that word of decoded codes.
    ByWord,
    /// Each group has a vector. Each nibble is for the same nibble of the decoded words: bit `j` for word `j`.
    ByWeight,
}

/// How a matrix's indices and signs are stored, and what decodes them.
pub struct GridLayout {
    /// The scheme of the decoded codes.
    pub decoded_scheme: Scheme,
    shape: BlockShape,
    tables: Arc<GridTables>,
    /// If there is this token, it decodes in place of the caller's.
    vbmi: Option<Vbmi>,
}

#[derive(Clone, Copy)]
struct BlockShape {
    /// From 7 to 11. This is also the number of vectors before the signs.
    index_bits: usize,
    /// The entries in a word of decoded codes, which are also the index vectors of a group: 1 or 2.
    entries_per_word: usize,
    signs: StoredSigns,
}

impl BlockShape {
    const fn of(grid: Grid) -> Self {
        let signs = match grid.signs() {
            Signs::None => StoredSigns::None,
            Signs::SharedBy32 | Signs::SharedBy8 => StoredSigns::ByWord,
            Signs::EvenParity | Signs::Free => StoredSigns::ByWeight,
        };
        Self { index_bits: grid.index_bits(), entries_per_word: WORD_COLS / grid.entry_len(), signs }
    }

    #[inline(always)]
    fn groups(self) -> usize {
        BLOCK_INDEX_VECTORS / self.entries_per_word
    }

    /// The stored vectors of a block.
    #[inline(always)]
    fn vectors(self) -> usize {
        self.index_bits
            + match self.signs {
                StoredSigns::None => 0,
                StoredSigns::ByWord => 1,
                StoredSigns::ByWeight => self.groups(),
            }
    }

    /// One group's signs, as [`StoredSigns::ByWeight`] has them.
    #[inline(always)]
    fn group_signs<S: Simd>(self, simd: S, block: &[Quads], group: usize) -> S::B {
        match self.signs {
            StoredSigns::None => simd.load_bytes(&[0; 64]),
            StoredSigns::ByWord => {
                let mut words: [u32; LANES] = cast(block[self.index_bits]);
                for lane in 0..LANES {
                    words[lane] = (words[lane] >> (GROUP_WORDS * group) & 15) * 0x1111_1111;
                }
                simd.load_bytes(&cast(words))
            }
            StoredSigns::ByWeight => simd.load_bytes(&block[self.index_bits + group]),
        }
    }
}

impl GridLayout {
    /// The layout for rows of `cols` weights, if the scheme's codes are its grid's and the rows are whole blocks.
    pub fn new(scheme: Scheme, cols: usize, vbmi: Option<Vbmi>) -> Option<Self> {
        let grid = scheme.grid?;
        let shape = BlockShape::of(grid);
        if scheme.bits != grid.code_bits() || !cols.is_multiple_of(shape.groups() * GROUP) {
            return None;
        }
        let levels = match scheme.levels {
            Levels::Table(table) if shape.signs != StoredSigns::None => {
                // The sign moves to the top of the nibble. A decoder may leave anything in a bit between.
                let magnitudes = 1 << (scheme.bits - 1);
                Levels::Table(std::array::from_fn(|nibble| table[nibble / 8 * magnitudes + nibble % magnitudes]))
            }
            Levels::Offset(offset) if shape.signs == StoredSigns::None => Levels::Offset(offset),
            _ => return None,
        };
        let decoded_scheme = Scheme { bits: 4, levels, grid: None, ..scheme };
        Some(Self { decoded_scheme, shape, tables: GridTables::of(grid), vbmi })
    }

    /// The stored bytes for each group of a tile.
    pub fn group_bytes(&self) -> usize {
        self.shape.vectors() * size_of::<Quads>() / self.shape.groups()
    }

    /// Stores one row's indices and signs in one lane of a tile, which starts as zeros.
    pub fn pack(&self, lane: usize, row: &Row, stored: &mut [Quads]) {
        let shape = self.shape;
        let block_indices = row.indices.as_chunks::<{ BLOCK_INDEX_VECTORS * GROUP_WORDS }>().0;
        for (number, (block, indices)) in stored.chunks_exact_mut(shape.vectors()).zip(block_indices).enumerate() {
            let (index_vectors, sign_vectors) = block.split_at_mut(shape.index_bits);
            for word in 0..GROUP_WORDS {
                let by_vector = std::array::from_fn(|vector| match shape.entries_per_word {
                    1 => indices[vector * GROUP_WORDS + word],
                    _ => indices[(vector / 2 * GROUP_WORDS + word) * 2 + vector % 2],
                });
                pack_indices(by_vector, LANES * word + lane, index_vectors);
            }
            if shape.signs != StoredSigns::None {
                let count = shape.groups() * GROUP_WORDS;
                pack_signs(shape.signs, &row.signs[number * count..][..count], lane, cast_slice_mut(sign_vectors));
            }
        }
    }

    /// Decodes whole blocks. The prefetcher advances once for each group.
    pub fn decode<'a, S: Simd>(
        &self,
        simd: S,
        stored: &[Quads],
        prefetcher: &mut Prefetcher,
        scratch: &'a mut AlignedBuffer,
    ) -> &'a [Quads] {
        let decoded = scratch.take::<DecodedGroup>(stored.len() / self.shape.vectors() * self.shape.groups());
        *prefetcher = match self.vbmi {
            #[cfg(target_arch = "x86_64")]
            Some(token) => vbmi::decode(token, self.shape, &self.tables, stored, *prefetcher, decoded),
            _ => scalar::decode(simd, self.shape, &self.tables, stored, *prefetcher, decoded),
        };
        decoded.as_flattened()
    }
}

/// Stores the indices that a block's eight index vectors have at one position.
#[inline(always)]
fn pack_indices(indices: [u16; BLOCK_INDEX_VECTORS], position: usize, stored: &mut [Quads]) {
    if stored.len() < BLOCK_INDEX_VECTORS {
        for (k, vector) in stored.iter_mut().enumerate() {
            vector[position] = (indices[k] | (indices[7] >> k & 1) << 7) as u8;
        }
        return;
    }
    let (low_bytes, planes) = stored.split_at_mut(BLOCK_INDEX_VECTORS);
    for (vector, index) in low_bytes.iter_mut().zip(indices) {
        vector[position] = index as u8;
    }
    let high_bytes = u64::from_le_bytes(indices.map(|index| (index >> 8) as u8));
    for (bit, plane) in planes.iter_mut().enumerate() {
        // The product has the lowest bit of each byte in its top byte.
        plane[position] = ((high_bytes >> bit & 0x0101_0101_0101_0101).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
    }
}

/// Stores the signs of one row of a block, which have a byte for each word of decoded codes.
#[inline(always)]
fn pack_signs(form: StoredSigns, signs: &[u8], lane: usize, stored: &mut [[u32; LANES]]) {
    if form == StoredSigns::ByWord {
        stored[0][lane] = signs.iter().rev().fold(0, |bits, &byte| bits << 1 | u32::from(byte & 1));
        return;
    }
    // The product has bit `c` of a nibble at the bottom of byte `c`.
    let spread = |nibble: u8| (u32::from(nibble) * 0x0020_4081) & 0x0101_0101;
    for (vector, bytes) in stored.iter_mut().zip(signs.as_chunks::<GROUP_WORDS>().0) {
        let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 1 | spread(byte & 15) | spread(byte >> 4) << 4);
        vector[lane] = bits.to_le();
    }
}

/// The eighth index vector of a block whose indices have 7 bits.
#[inline(always)]
fn eighth_index_vector<S: Simd>(simd: S, block: &[Quads]) -> S::B {
    let mut indices = simd.load_bytes(&[0; 64]);
    for k in 0..7 {
        indices = indices.or(simd.load_bytes(&block[k]).shift_and_mask(7 - k as i32, 1 << k));
    }
    indices
}
