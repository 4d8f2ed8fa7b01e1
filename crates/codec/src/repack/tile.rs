//! Transposes and reorders codes, for many rows at once.
//!
//! A tile holds the streams of neighbouring rows as GPTQ does: word by word, with a lane for each row. So every step
//! does the same to all lanes, and vectorises.

use super::{Stack, codes::CodeLayout};
use std::array;

/// With this many rows, a tile takes 64 bytes, a cache line, from each row of AWQ's tensor.
pub(super) const TILE_ROWS: usize = 128;
/// The words in which AWQ has one column of a tile, each with eight rows.
const OCTETS: usize = TILE_ROWS / 8;
/// Which nibble of an AWQ word belongs to each of its eight rows.
pub(super) const AWQ_NIBBLE_OF_ROW: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
/// The words of each row that are moved together. Their lanes stay in the first-level cache.
const WORDS_AT_ONCE: usize = 16;

type Word = [u8; 4];
/// The same word of every row's stream.
type Lanes = [u32; TILE_ROWS];

/// It keeps its memory from one load to the next.
#[derive(Default)]
pub(super) struct Tile {
    words: Vec<Lanes>,
    /// Where `reorder` builds the new words.
    spare: Vec<Lanes>,
}

impl Tile {
    /// Loads the rows from `first_row` on, which is a multiple of [`TILE_ROWS`]. Lanes past the last row are stale.
    pub fn load(&mut self, layout: CodeLayout, codes: &[u8], stack: Stack, first_row: usize) {
        let source: &[Word] = codes.as_chunks().0;
        let words_per_row = source.len() / stack.rows;
        let row_count = TILE_ROWS.min(stack.rows - first_row);
        self.words.resize(words_per_row, [0; TILE_ROWS]);
        match layout {
            CodeLayout::Gptq => {
                for (lanes, of_all_rows) in self.words.iter_mut().zip(source.chunks_exact(stack.rows)) {
                    read_words(&of_all_rows[first_row..][..row_count], lanes);
                }
            }
            CodeLayout::Awq => {
                // Eight columns of the source make one word of each row. They are copied first, in a loop that does
                // nothing else, so that many of its cache misses overlap.
                let octets = self.words.as_flattened_mut().as_chunks_mut::<OCTETS>().0;
                for (octet, column) in octets.iter_mut().zip(source.chunks_exact(stack.rows / 8)) {
                    read_words(&column[first_row / 8..][..row_count / 8], octet);
                }
                for lanes in &mut self.words {
                    let mut octets: [[u32; OCTETS]; 8] = array::from_fn(|column| lanes.as_chunks().0[column]);
                    transpose_nibbles(&mut octets);
                    for (index, eight_rows) in lanes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                        *eight_rows = array::from_fn(|row| octets[AWQ_NIBBLE_OF_ROW[row]][index]);
                    }
                }
            }
            CodeLayout::Rows => {
                let rows = &source[first_row * words_per_row..][..row_count * words_per_row];
                for (chunk, words) in self.words.chunks_mut(WORDS_AT_ONCE).enumerate() {
                    for (lane, row) in rows.chunks_exact(words_per_row).enumerate() {
                        for (lanes, &word) in words.iter_mut().zip(&row[chunk * WORDS_AT_ONCE..]) {
                            lanes[lane] = u32::from_le_bytes(word);
                        }
                    }
                }
            }
            CodeLayout::SignedBytes | CodeLayout::GgufNvfp4 => unreachable!("{layout:?} has no streams"),
        }
    }

    /// Makes column `i` of every row what was its column `order[i]`.
    pub fn reorder(&mut self, bits: usize, order: &[u32]) {
        let mask = (1 << bits) - 1;
        self.spare.clear();
        self.spare.resize(self.words.len(), [0; TILE_ROWS]);
        for (col, &source_col) in order.iter().enumerate() {
            let from = FieldPlace::of(source_col as usize, bits);
            let mut codes: Lanes = array::from_fn(|lane| self.words[from.word][lane] >> from.shift);
            if from.straddles {
                merge(&mut codes, &self.words[from.word + 1], |word| word << (32 - from.shift));
            }
            let to = FieldPlace::of(col, bits);
            merge(&mut self.spare[to.word], &codes, |code| (code & mask) << to.shift);
            if to.straddles {
                merge(&mut self.spare[to.word + 1], &codes, |code| (code & mask) >> (32 - to.shift));
            }
        }
        std::mem::swap(&mut self.words, &mut self.spare);
    }

    /// Writes some rows' streams. Each comes with the index of its row in the matrix.
    pub fn store(&self, streams: &mut [(usize, &mut [u8])]) {
        for (chunk, words) in self.words.chunks(WORDS_AT_ONCE).enumerate() {
            for (row, stream) in streams.iter_mut() {
                let lane = *row % TILE_ROWS;
                for (out, lanes) in stream.as_chunks_mut().0[chunk * WORDS_AT_ONCE..].iter_mut().zip(words) {
                    *out = lanes[lane].to_le_bytes();
                }
            }
        }
    }
}

/// Where a column's code lies in a stream.
struct FieldPlace {
    word: usize,
    shift: usize,
    /// Whether its upper bits are in the next word.
    straddles: bool,
}

impl FieldPlace {
    fn of(col: usize, bits: usize) -> Self {
        let shift = col * bits % 32;
        Self { word: col * bits / 32, shift, straddles: shift + bits > 32 }
    }
}

#[inline]
fn merge(into: &mut Lanes, from: &Lanes, place: impl Fn(u32) -> u32) {
    into.iter_mut().zip(from).for_each(|(into, &from)| *into |= place(from));
}

#[inline]
fn read_words<const N: usize>(source: &[Word], out: &mut [u32; N]) {
    match <&[Word; N]>::try_from(source) {
        // With a constant length, this needs no call.
        Ok(whole) => *out = whole.map(u32::from_le_bytes),
        Err(_) => out.iter_mut().zip(source).for_each(|(out, &word)| *out = u32::from_le_bytes(word)),
    }
}

/// In each lane, swaps nibble `i` of word `j` with nibble `j` of word `i`. It swaps ever smaller squares.
#[inline]
fn transpose_nibbles(words: &mut [[u32; OCTETS]; 8]) {
    swap_squares::<4>(words, 0x0000_ffff);
    swap_squares::<2>(words, 0x00ff_00ff);
    swap_squares::<1>(words, 0x0f0f_0f0f);
}

/// `mask` has the nibbles of the left squares, which are `SIDE` nibbles wide.
#[inline]
fn swap_squares<const SIDE: usize>(words: &mut [[u32; OCTETS]; 8], mask: u32) {
    for band in words.chunks_exact_mut(2 * SIDE) {
        let (upper_half, lower_half) = band.split_at_mut(SIDE);
        for (upper, lower) in upper_half.as_flattened_mut().iter_mut().zip(lower_half.as_flattened_mut()) {
            let difference = ((*upper >> (4 * SIDE)) ^ *lower) & mask;
            *upper ^= difference << (4 * SIDE);
            *lower ^= difference;
        }
    }
}
