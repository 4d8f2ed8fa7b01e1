//! How the chunks hold rows whose codes differ in *width*, as vbit's do, in no more bits than their file.
//!
//! A code is moved to the top of a byte, so that all rows are ordinary codes of 8 bits whose low bits may be zeros. A
//! lane's 32 codes of a row are then 8 words, and transposing their bits gives 8 *planes*: word `b` has bit `b` of each
//! code. Planes of zeros are left out. A kernel loads the others and transposes them back.
//!
//! A chunk has, in order:
//!
//! 1. planes 5 to 7, which every row has, laid out as the words of a layout of 3 bits;
//! 2. the scales;
//! 3. each of the [`EXTRA_PLANES`] in turn, for those rows that have it. A row's entry has the words of its four lanes.
//!
//! So the chunks of a tile all have one size, and tiles differ. Sizes and places count vectors of 16 bytes. In a row's
//! header, the second word has a byte for each of the `EXTRA_PLANES`: the place of its entry in a chunk, or 0 if it has
//! none. The fourth word has the size of the tile's chunks in its low byte, and above that the sum of those sizes over
//! the tiles before.

use crate::kernel::layout::{CHUNK_COLUMNS, TILE_ROWS};
use std::ops::Range;

pub(crate) const VECTOR_BYTES: usize = 16;
/// The planes that every row has.
pub(crate) const COMMON_PLANES: usize = 3;
/// The planes that only wider rows have. vbit has no width of 7, so the last two go together.
pub(crate) const EXTRA_PLANES: [Range<usize>; 4] = [4..5, 3..4, 2..3, 0..2];
/// The bytes of those in a chunk whose rows all have 8 bits.
pub(crate) const MAX_EXTRA_PLANE_BYTES: usize = (8 - COMMON_PLANES) * TILE_ROWS * CHUNK_COLUMNS / 8;

/// Swaps bit `b` of each byte of word `w` with bit `w` of that byte of word `b`. That turns codes into planes.
pub(crate) fn transpose_bits(mut words: [u32; 8]) -> [u32; 8] {
    for (distance, mask) in [(1, 0x5555_5555), (2, 0x3333_3333), (4, 0x0F0F_0F0F)] {
        for low in (0..8).filter(|low| low & distance == 0) {
            let differences = (words[low] >> distance ^ words[low + distance]) & mask;
            words[low] ^= differences << distance;
            words[low + distance] ^= differences;
        }
    }
    words
}
