//! Writes a row's symbols as `trellis_layout.rs` describes them.

use super::chunk::{Share, lane_word_index};
use crate::kernel::layout::{Layout, QUAD_LANES};
use crate::kernel::trellis_layout::TrellisLayout;

/// A chunk's lanes that lie past the row's end keep their zeros.
pub fn write_symbols(layout: &Layout, trellis: TrellisLayout, symbols: &[u16], row_index: usize, chunks: &mut [u8]) {
    let Share { lane: first_lane, lane_row, .. } = Share::of(row_index, 0, layout);
    let quad = first_lane / QUAD_LANES;
    let middle_len = trellis.middle_len();

    // These are the places in a chunk, counted in half-words, of the row's half-words in turn.
    let edge_place = |edge: usize| 2 * trellis.edge_word(quad, edge) + lane_row;
    let mut places = Vec::with_capacity(QUAD_LANES * (middle_len + 1));
    for group in 0..QUAD_LANES {
        for index in lane_row * middle_len..(lane_row + 1) * middle_len {
            places.push(2 * lane_word_index(middle_len, index / 2, first_lane + group) + 1 - index % 2);
        }
        places.push(edge_place(group + 1));
    }

    let mut string = trellis.0.words(symbols).flat_map(|word| [(word >> 16) as u16, word as u16]);
    let mut latest = 0u16;
    for chunk in chunks.chunks_exact_mut(layout.chunk_bytes()) {
        let (half_words, _) = chunk.as_chunks_mut();
        half_words[edge_place(0)] = latest.to_le_bytes();
        for (&place, half_word) in places.iter().zip(&mut string) {
            half_words[place] = half_word.to_le_bytes();
            latest = half_word;
        }
    }
}
