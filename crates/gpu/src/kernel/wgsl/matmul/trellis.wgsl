// Decodes a trellis code to ordinary 8-bit codes. `trellis_layout.rs` describes the bytes. A fragment has the lane's
// middles, then the edges before its columns, and then those after.
//
// The codes of a pair of columns are a hash of a window: the pair's symbol, and the 16 bits before it.
//
// Constants, beside those of `weights.wgsl`: those of the hash, which are MULTIPLIER, HASH_MASK, MIXER and CODE_BIAS.

#include "matmul/weights.wgsl"

// Returns a word of one string of bits, which runs from the highest on. Between 16 bits at each end that mean nothing,
// it has for each of the lane's two rows the edge before its columns, its middle, and the edge after. The `index` is a
// constant once this is inlined.
fn string_word(fragment: FragmentPointer, index: u32) -> u32 {
    const HALFWAY = LANE_WORDS / 2u;
    const MEET_WITHIN_WORD = LANE_WORDS % 2u == 1u;
    let before = (*fragment).words[LANE_WORDS];
    let after = (*fragment).words[LANE_WORDS + 1u];
    let middle = (*fragment).words[min(index - min(index, select(2u, 1u, index <= HALFWAY + 1u)), LANE_WORDS - 1u)];
    // The first row's last edge and the second row's first go between the middles.
    let joined_edges = (after << 16u) | (before >> 16u);
    let end_of_first = select(joined_edges, (middle & 0xFFFF0000u) | (after & 0xFFFFu), MEET_WITHIN_WORD);
    let start_of_second = select(middle, (before & 0xFFFF0000u) | (middle & 0xFFFFu), MEET_WITHIN_WORD);
    var word = select(middle, before, index == 0u);
    word = select(word, end_of_first, index == HALFWAY + 1u);
    word = select(word, start_of_second, index == HALFWAY + 2u);
    return select(word, after, index >= LANE_WORDS + 2u);
}

// Returns a word whose two upper bytes are the codes of one of the 16 pairs of a row.
fn trellis_codes(fragment: FragmentPointer, half: u32, pair: u32) -> u32 {
    const WINDOW_BITS = 16u + SYMBOL_BITS;
    let start = 16u + 16u * (SYMBOL_BITS + 1u) * half + pair * SYMBOL_BITS;
    let high = string_word(fragment, start / 32u) << (start % 32u);
    let low = string_word(fragment, start / 32u + 1u) >> ((32u - start % 32u) % 32u);
    let window = select(high, high | low, start % 32u + WINDOW_BITS > 32u) >> (32u - WINDOW_BITS);
    return ((window * MULTIPLIER) & HASH_MASK) * MIXER + CODE_BIAS;
}

// Returns the codes of the lane's columns 4j to 4j + 3.
fn four_trellis_codes(fragment: FragmentPointer, half: u32, j: u32) -> u32 {
    return (trellis_codes(fragment, half, 2u * j) >> 16u) | (trellis_codes(fragment, half, 2u * j + 1u) & 0xFFFF0000u);
}
