//! How a tile holds the indices and signs of a grid, and the 4-bit codes that they are decoded to.
//!
//! A decoded group is four vectors of 16 words, one word for each row and each 8 columns. Byte `c` of a word has column
//! `c` in its low nibble and column `4 + c` in its high one. The top bit of a nibble is the sign.
//!
//! An *index vector* has 64 indices of one group, in the order of its words. Where an entry has 4 weights, a group has
//! two such vectors: one for the low nibbles, and then one for the high. Eight of them make a *block*, which has:
//!
//! 1. The low 8 bits of each index vector.
//! 2. A *plane* for each further bit, whose bytes have that bit of index vector `k` at bit `k`.
//! 3. The signs: see [`StoredSigns`].

use crate::simd::{LANES, Quads, Simd};
use crate::weights::q8::GROUP;
use bytemuck::{cast, cast_slice_mut};
use lowbeam_codec::{Grid, Row, Signs};

/// The index vectors of a block.
pub const BLOCK_INDEX_VECTORS: usize = 8;
/// The columns of one word of decoded codes.
const WORD_COLS: usize = 8;
/// The words that each row has in a group, which are also the vectors of a decoded group.
pub const GROUP_WORDS: usize = GROUP / WORD_COLS;
/// The bits of a byte of decoded codes that are signs.
pub const SIGN_BITS: u8 = 0x88;

pub type DecodedGroup = [Quads; GROUP_WORDS];

/// How a block holds its signs. Each vector has a word for each row.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StoredSigns {
    /// There is one vector. Bit `4 · group + word` is the sign of all 8 columns of that word of decoded codes.
    ByWord,
    /// Each group has a vector. Each nibble is for the same nibble of the decoded words: bit `j` for word `j`.
    ByWeight,
}

/// What the blocks of one grid hold.
#[derive(Clone, Copy)]
pub struct BlockShape {
    /// From 8 to 11. This is also the number of vectors before the signs.
    pub index_bits: usize,
    /// The entries in a word of decoded codes, which are also the index vectors of a group: 1 or 2.
    pub entries_per_word: usize,
    signs: StoredSigns,
}

impl BlockShape {
    /// The shape for a grid with signs.
    pub fn of(grid: Grid) -> Option<Self> {
        let signs = match grid.signs() {
            Signs::None => return None,
            Signs::SharedBy32 | Signs::SharedBy8 => StoredSigns::ByWord,
            Signs::EvenParity | Signs::Free => StoredSigns::ByWeight,
        };
        Some(Self { index_bits: grid.index_bits(), entries_per_word: WORD_COLS / grid.entry_len(), signs })
    }

    #[inline(always)]
    pub fn groups(self) -> usize {
        BLOCK_INDEX_VECTORS / self.entries_per_word
    }

    /// The stored vectors of a block.
    #[inline(always)]
    pub fn vectors(self) -> usize {
        self.index_bits
            + match self.signs {
                StoredSigns::ByWord => 1,
                StoredSigns::ByWeight => self.groups(),
            }
    }

    /// One group's signs, as [`StoredSigns::ByWeight`] has them.
    #[inline(always)]
    pub fn group_signs<S: Simd>(self, simd: S, block: &[Quads], group: usize) -> S::B {
        match self.signs {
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

    /// Stores one row's indices and signs in one lane of a tile.
    pub fn pack(self, lane: usize, row: &Row, stored: &mut [Quads]) {
        let block_indices = row.indices.as_chunks::<{ BLOCK_INDEX_VECTORS * GROUP_WORDS }>().0;
        for (number, (block, indices)) in stored.chunks_exact_mut(self.vectors()).zip(block_indices).enumerate() {
            let (index_vectors, sign_vectors) = block.split_at_mut(self.index_bits);
            for word in 0..GROUP_WORDS {
                let by_vector = std::array::from_fn(|vector| match self.entries_per_word {
                    1 => indices[vector * GROUP_WORDS + word],
                    _ => indices[(vector / 2 * GROUP_WORDS + word) * 2 + vector % 2],
                });
                pack_indices(by_vector, LANES * word + lane, index_vectors);
            }
            let count = self.groups() * GROUP_WORDS;
            pack_signs(self.signs, &row.signs[number * count..][..count], lane, cast_slice_mut(sign_vectors));
        }
    }
}

/// Stores the indices that a block's eight index vectors have at one position.
#[inline(always)]
fn pack_indices(indices: [u16; BLOCK_INDEX_VECTORS], position: usize, stored: &mut [Quads]) {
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
