//! Writes a row's indices, signs and sub-scales as `grid_layout.rs` describes them, and makes WGSL's table of a grid.

use super::chunk::{Share, lane_word_index};
use crate::kernel::grid_layout::GridLayout;
use crate::kernel::layout::{LANE_COLUMNS, Layout};
use crate::kernel::schedule::WARP_THREADS;
use lowbeam_codec::Row;

const GROUP_OCTETS: usize = LANE_COLUMNS / 8;

/// A lane's bits for one row. The longest has 108.
#[derive(Default)]
struct BitString {
    bits: u128,
    len: usize,
}

impl BitString {
    /// Appends the low `count` bits of a field.
    #[inline]
    fn push(&mut self, field: u32, count: usize) {
        self.bits |= u128::from(u64::from(field) & ((1 << count) - 1)) << self.len;
        self.len += count;
    }
}

pub fn write_indices(layout: &Layout, grid: &GridLayout, row: &Row, row_index: usize, chunks: &mut [u8]) {
    let spread_signs = SpreadSigns::new(grid.sign_order(layout.bytewise));
    for (group_index, indices) in row.indices.chunks_exact(LANE_COLUMNS / grid.entry_len).enumerate() {
        let mut string = BitString::default();
        if grid.sign_bits > 0 {
            let signs = &row.signs[GROUP_OCTETS * group_index..][..GROUP_OCTETS];
            let word = signs.iter().enumerate().fold(0, |word, (octet, &signs)| word | spread_signs.of(signs) << octet);
            // Where an octet or the whole group shares a sign, the lowest bits are the ones to keep.
            string.push(word, grid.sign_bits);
        }
        for &index in indices {
            string.push(index.into(), grid.index_bits);
        }
        for &sub_scale in &row.subs[grid.subs * group_index..][..grid.subs] {
            string.push(sub_scale.into(), grid.sub_bits);
        }
        write_string(grid, &Share::of(row_index, group_index, layout), &string, chunks);
    }
}

/// For each value of the low and of the high nibble of an octet's signs, their bits in the word of the first octet.
struct SpreadSigns([[u32; 16]; 2]);

impl SpreadSigns {
    fn new(sign_order: [usize; 8]) -> Self {
        let spread = |signs: usize| (0..8).map(|n| (signs as u32 >> sign_order[n] & 1) << (4 * n)).sum();
        Self([0, 4].map(|shift| std::array::from_fn(|nibble| spread(nibble << shift))))
    }

    #[inline]
    fn of(&self, signs: u8) -> u32 {
        self.0[0][usize::from(signs & 15)] | self.0[1][usize::from(signs >> 4)]
    }
}

/// Adds a row's string to its lane's words and tail, which it shares with the lane's other row.
#[inline]
fn write_string(grid: &GridLayout, share: &Share, string: &BitString, chunks: &mut [u8]) {
    let (words, tail_bits) = grid.words_and_tail_bits();
    let chunk = &mut chunks[share.chunk_start..];
    let first_bit = share.lane_row * string.len;
    let shifted = string.bits << (first_bit % 32);
    for word in first_bit / 32..(first_bit + string.len).div_ceil(32) {
        let value = (shifted >> (32 * (word - first_bit / 32))) as u32;
        let chunk_bit = if word < words {
            32 * lane_word_index(words, word, share.lane)
        } else {
            32 * WARP_THREADS * words + share.lane * tail_bits
        };
        // A tail and its offset within a byte fit a word. Scales follow the last, so that word lies within the chunk.
        let bytes = chunk[chunk_bit / 8..].first_chunk_mut().expect("a chunk ends with scales");
        *bytes = (u32::from_le_bytes(*bytes) | value << (chunk_bit % 8)).to_le_bytes();
    }
}

/// The table that `grid.wgsl` reads. It has the weights of all entries in turn: their levels as signed bytes or, if
/// signs shift, their codes without the sign, each 16 in a word like a bytewise layout's codes of 2 bits.
pub fn table(grid: &GridLayout) -> Vec<u8> {
    if !grid.signs_shift() {
        return grid.fields().map(|field| grid.levels[usize::from(field)] as u8).collect();
    }
    let mut table = vec![0; grid.table_bytes()];
    for (weight, field) in grid.fields().enumerate() {
        table[weight / 16 * 4 + weight % 4] |= field << (weight % 16 / 4 * 2);
    }
    table
}
