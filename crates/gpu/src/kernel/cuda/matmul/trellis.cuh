// Decodes a trellis code to ordinary 8-bit codes. `trellis_layout.rs` describes the bytes.
//
// The codes of a pair of columns are a hash of a window: the pair's symbol, and the 16 bits before it. A layout with a
// trellis has the constants of that hash: MULTIPLIER, HASH_MASK, MIXER and CODE_BIAS.
//
// An SM has one pipe for shifts, masks and permutations, and another for multiplications. A pair of columns takes about
// three instructions on each.

#include "common/math.cuh"
#include "matmul/weights.cuh"

// Writes a lane's SYMBOL_BITS + 2 words, as one string of bits from the highest on. Between 16 bits at each end that
// mean nothing, it has for each of the lane's two rows the edge before its columns, its middle, and the edge after.
template <class L>
INLINE void load_trellis_string(u32* string, const u8* chunk, u32 lane) {
    constexpr int MIDDLE_WORDS = L::SYMBOL_BITS - 1;
    constexpr int HALFWAY = MIDDLE_WORDS / 2;
    u32 middles[MIDDLE_WORDS];
    load_lane_words<MIDDLE_WORDS>(middles, chunk, lane);
    const u32* edges = (const u32*)chunk + 32 * MIDDLE_WORDS + lane % 4 * 8 + lane / 4;
    const u32 before = edges[0];
    const u32 after = edges[8];

    string[0] = before;
    UNROLL
    for (int i = 0; i < MIDDLE_WORDS; i++) {
        string[i < HALFWAY ? i + 1 : i + 2] = middles[i];
    }
    string[MIDDLE_WORDS + 2] = after;
    // The first row's last edge and the second row's first go between the middles, which may meet within a word.
    if (MIDDLE_WORDS % 2) {
        string[HALFWAY + 1] = __byte_perm(middles[HALFWAY], after, 0x3254);
        string[HALFWAY + 2] = __byte_perm(middles[HALFWAY], before, 0x7610);
    } else {
        string[HALFWAY + 1] = __byte_perm(before, after, 0x5432);
    }
}

// The window of one of the 16 pairs of a row. `r` is 0 for row g and 1 for row g + 8.
template <class L>
INLINE u32 trellis_window(const u32* string, int r, int pair) {
    constexpr int WINDOW_BITS = 16 + L::SYMBOL_BITS;
    const int start = 16 + 16 * (L::SYMBOL_BITS + 1) * r + pair * L::SYMBOL_BITS;
    u32 word = string[start / 32];
    int offset = start % 32;
    if (offset + WINDOW_BITS > 32) {
        // As many neighbouring windows as fit a word share the shift that joins their two words.
        offset = pair % (16 / L::SYMBOL_BITS) * L::SYMBOL_BITS;
        const int first = start - offset;
        word = __funnelshift_l(string[first / 32 + 1], string[first / 32], first % 32);
    }
    if (offset + WINDOW_BITS == 32) {
        return word & ((1u << WINDOW_BITS) - 1);
    }
    // The left shift becomes a multiplication. With a plain `>>` after it, the compiler would shift once and mask.
    return __funnelshift_r(word << offset, 0, 32 - WINDOW_BITS);
}

// Returns a word whose bytes 2 and 3 are the codes of that pair.
template <class L>
INLINE u32 trellis_codes(const u32* string, int r, int pair) {
    return (trellis_window<L>(string, r, pair) * L::MULTIPLIER & L::HASH_MASK) * L::MIXER + L::CODE_BIAS;
}
