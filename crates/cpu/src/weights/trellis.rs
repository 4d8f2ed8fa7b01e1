//! The tiles of trellis codecs, which hold each row's symbols in its lane, and decode straight to a panel.
//!
//! A *block* is two groups. Its 32 symbols fill as many words as a symbol has bits.

use super::codes::CodeLayout;
use super::int_kernels;
use super::q8::{ActivationFormat, GROUP, GROUP_QUADS, Q8Block, WIDENED};
use crate::prefetch::Prefetcher;
use crate::simd::{Floats, LANES, Lanes, Quads, Simd, unrolled, vectorized};
use bytemuck::{cast_slice, cast_slice_mut};
use lowbeam_codec::{Row, Trellis};
use std::ops::Range;

const BLOCK_GROUPS: usize = Trellis::COL_MULTIPLE / GROUP;
const BLOCK_QUADS: usize = BLOCK_GROUPS * GROUP_QUADS;
/// A GEMV decodes so many groups at a time, which stay in the first-level cache.
const GEMV_GROUPS: usize = 8;

/// A word for each lane: 32 bits of its symbols, or the codes of a quad.
type Words = [u32; LANES];

#[derive(Clone, Copy)]
pub struct TrellisLayout(Trellis);

impl TrellisLayout {
    /// The layout for rows of `cols` weights, if they are whole blocks.
    pub fn new(trellis: Trellis, cols: usize) -> Option<Self> {
        cols.is_multiple_of(Trellis::COL_MULTIPLE).then_some(Self(trellis))
    }

    /// What the decoded codes mean. They are all below 128.
    pub fn code_layout(self) -> CodeLayout {
        CodeLayout::of_panel(ActivationFormat { split: WIDENED, zero_point: Trellis::ZERO_CODE })
    }

    /// The stored bytes for each group of a tile.
    pub fn group_bytes(self) -> usize {
        self.0.symbol_bits() as usize * size_of::<Words>() / BLOCK_GROUPS
    }

    /// Stores one row in one lane of a tile.
    pub fn pack(self, lane: usize, row: &Row, stored: &mut [Quads]) {
        for (words, word) in cast_slice_mut::<_, Words>(stored).iter_mut().zip(self.0.words(&row.indices)) {
            words[lane] = word;
        }
    }

    /// Decodes some groups of a tile, which are whole blocks, into a panel.
    pub fn unpack<S: Simd>(self, simd: S, stored: &[Quads], groups: Range<usize>, panel: &mut [Quads]) {
        let unpack_blocks = match self.0.symbol_bits() {
            3 => unpack_blocks::<S, 3>,
            4 => unpack_blocks::<S, 4>,
            5 => unpack_blocks::<S, 5>,
            6 => unpack_blocks::<S, 6>,
            7 => unpack_blocks::<S, 7>,
            8 => unpack_blocks::<S, 8>,
            9 => unpack_blocks::<S, 9>,
            10 => unpack_blocks::<S, 10>,
            bits => unreachable!("no trellis has symbols of {bits} bits"),
        };
        let panel = cast_slice_mut(&mut panel[..groups.len() * GROUP_QUADS]);
        unpack_blocks(simd, self.0.multiplier(), cast_slice(stored), groups.start / BLOCK_GROUPS, panel);
    }

    /// Multiplies a tile by one row of activations.
    pub fn gemv<S: Simd>(
        self,
        simd: S,
        stored: &[Quads],
        mut prefetcher: Prefetcher,
        scale: &Lanes,
        x: &[Q8Block],
        panel: &mut [Quads],
    ) -> Lanes {
        let mut total = [0.0; LANES];
        for (first_group, x) in (0..).step_by(GEMV_GROUPS).zip(x.chunks(GEMV_GROUPS)) {
            self.unpack(simd, stored, first_group..first_group + x.len(), panel);
            total = vectorized!(simd, {
                let mut total = simd.load(&total);
                for (codes, block) in panel.as_chunks().0.iter().zip(x) {
                    prefetcher.advance_any_pace(simd);
                    total = int_kernels::add_widened_group(simd, codes, scale, block, total);
                }
                total.to_array()
            });
        }
        total
    }
}

/// Fills `panel` with the codes of the blocks from `first_block` on.
fn unpack_blocks<S: Simd, const SYMBOL_BITS: usize>(
    simd: S,
    multiplier: u32,
    stored: &[Words],
    first_block: usize,
    panel: &mut [Words],
) {
    vectorized!(simd, {
        let (earlier, stored) = stored.split_at(first_block * SYMBOL_BITS);
        let mut previous = earlier.last().unwrap_or(&[0; LANES]);
        for (block, quads) in stored.as_chunks::<SYMBOL_BITS>().0.iter().zip(panel.as_chunks_mut().0) {
            unpack_block(multiplier, previous, block, quads);
            previous = &block[SYMBOL_BITS - 1];
        }
    })
}

/// `previous` is the word before the block. The compiler vectorises the loop over the lanes.
#[inline(always)]
fn unpack_block<const SYMBOL_BITS: usize>(
    multiplier: u32,
    previous: &Words,
    block: &[Words; SYMBOL_BITS],
    quads: &mut [Words; BLOCK_QUADS],
) {
    for lane in 0..LANES {
        unrolled!(quad in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
            let first = Trellis::mix(window(previous, block, lane, 2 * quad).wrapping_mul(multiplier));
            let second = Trellis::mix(window(previous, block, lane, 2 * quad + 1).wrapping_mul(multiplier));
            quads[quad][lane] = first >> 16 | second & 0xFFFF_0000;
        });
    }
}

/// The window of one of a block's symbols.
#[inline(always)]
fn window<const SYMBOL_BITS: usize>(previous: &Words, block: &[Words; SYMBOL_BITS], lane: usize, symbol: usize) -> u32 {
    let last_bit = (symbol + 1) * SYMBOL_BITS - 1;
    let word = last_bit / 32;
    let shift = 31 - last_bit % 32;
    let word_before = if word == 0 { previous[lane] } else { block[word - 1][lane] };
    let from_before = if shift == 0 { 0 } else { word_before << (32 - shift) };
    (from_before | block[word][lane] >> shift) & ((1 << (Trellis::STATE_BITS as usize + SYMBOL_BITS)) - 1)
}
