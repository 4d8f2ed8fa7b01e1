//! How a chunk holds the symbols of a [`Trellis`], in place of codes.
//!
//! A row's string of symbols is cut into half-words of 16 bits, of which a lane's 32 columns have as many as a symbol
//! has bits. The last of those is an *edge*: it is also the state from which the next lane's first window begins. The
//! others are the lane's *middle*. So a lane decodes the edge before its columns, its middle, and the edge after.
//!
//! A chunk has, in order:
//!
//! 1. Each lane's two middles, the second row's following the first's at once. They fill its words from the highest bit
//!    down, and the lanes' words lie in planes of four, two and one.
//! 2. The edges. Word `8e + g` has those before column `32e`: that of row `g` in its low half, and that of row `g + 8`
//!    in its high half. The first eight words repeat the last of the chunk before, and nothing else is stored twice.
//!
//! A kernel hashes each window, and so has ordinary codes of 8 bits.

use crate::kernel::layout::{QUAD_LANES, QUADS};
use crate::kernel::schedule::WARP_THREADS;
use lowbeam_codec::Trellis;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TrellisLayout(pub Trellis);

impl TrellisLayout {
    /// The instructions that find and hash the windows of a chunk: about five for each of a lane's 32 pairs.
    pub const HASH_INSTRUCTIONS: usize = 160;

    /// The half-words of one middle, which are also the words of a lane's two.
    pub fn middle_len(self) -> usize {
        self.0.symbol_bits() as usize - 1
    }

    /// The index among a chunk's words of a quad's edges before the columns of one of its lanes, or after the last.
    pub fn edge_word(self, quad: usize, edge: usize) -> usize {
        WARP_THREADS * self.middle_len() + QUADS * edge + quad
    }

    pub fn chunk_bytes(self) -> usize {
        size_of::<u32>() * (WARP_THREADS * self.middle_len() + QUADS * (QUAD_LANES + 1))
    }

    /// The constants of the hash, under their names in `trellis.cuh` and `trellis.wgsl`.
    pub fn hash_constants(self) -> [(&'static str, u32); 4] {
        [
            ("MULTIPLIER", self.0.multiplier()),
            ("HASH_MASK", Trellis::HASH_MASK),
            ("MIXER", Trellis::MIXER),
            ("CODE_BIAS", Trellis::BIAS),
        ]
    }
}
