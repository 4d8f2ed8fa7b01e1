// Decodes vector codebooks, which ggml calls grids: the IQ types, and ternary weights in base 3. Every grid becomes
// ordinary 8-bit codes, each a level plus 128, so nothing else in the kernels knows of grids.
//
// A lane has a string of bits for each of its two rows: the signs, an index for each entry, and the sub-scales.
// `layout` describes them. An index picks a word of the layout's table, which `layouts.rs` writes into the source:
// - An entry of 8 weights is 8 nibbles. With the signs put in, they are selectors among the 8 bytes of levels.
// - An entry of 4 weights is their 4 codes, if all signs are positive.
// Entries and signs are ordered so that the codes come out as an 8-bit layout stores them: columns 0, 2, 1, 3.
//
// A layout with a grid has these further constants:
//   ENTRY_WEIGHTS       8 or 4
//   INDEX_BITS          the bits of an index
//   SIGN_BITS           a row's signs: 32, 28 if every eighth is the parity of the others, 4, 1 or 0
//   SUB_BITS, SUBS      the bits of a sub-scale, and how many a row has
//   LEVELS_0, LEVELS_1  for entries of 8, the codes of the four magnitudes with each sign; otherwise those of all 8
//   grid_table()        the table in global memory

#include "common/cp_async.cuh"
#include "common/math.cuh"
#include "matmul/weights.cuh"

// Turns four codes that are a positive level plus 128 into those of the opposite levels. No byte borrows from another.
INLINE u32 negate_levels(u32 codes) {
    return 0x01010100 - codes;
}

// One lane's share of a chunk's codes. In its methods, `r` is 0 for row g and 1 for row g + 8.
template <class L>
struct GridFragment {
    static constexpr int INDICES = 32 / L::ENTRY_WEIGHTS;
    static constexpr int SUBS_START = L::SIGN_BITS + INDICES * L::INDEX_BITS;
    static constexpr int ROW_BITS = SUBS_START + L::SUBS * L::SUB_BITS;
    static constexpr int WHOLE_WORDS = 2 * ROW_BITS / 32;
    static constexpr int TAIL_BITS = 2 * ROW_BITS % 32;
    static_assert(L::CODE_BYTES == 8 * ROW_BITS);

    u32 words[WHOLE_WORDS + 1];

    // A chunk has the lanes' whole words, and then their tails with no gaps between them.
    INLINE GridFragment(const u8* chunk, u32 lane) {
        load_lane_words<WHOLE_WORDS>(words, chunk, lane);
        const u8* tails = chunk + 128 * WHOLE_WORDS;
        if constexpr (TAIL_BITS == 16) {
            words[WHOLE_WORDS] = ((const u16*)tails)[lane];
        } else if constexpr (TAIL_BITS > 0) {
            // The last lanes read a word of the scales, and ignore it.
            const u32* tail = (const u32*)tails + lane * TAIL_BITS / 32;
            words[WHOLE_WORDS] = __funnelshift_r(tail[0], tail[1], lane * TAIL_BITS);
        }
    }

    // Returns a word that has `count` bits of a row, from bit `start` on, at bit `place`. Its other bits are arbitrary.
    // That takes one shift, even if the bits lie in two words.
    INLINE u32 bits_at(int r, int start, int count, int place = 0) const {
        const int word = (r * ROW_BITS + start) / 32;
        const int offset = (r * ROW_BITS + start) % 32;
        if (offset + count > 32) {
            return __funnelshift_r(words[word], words[word + 1], offset - place);
        }
        return offset < place ? words[word] << (place - offset) : words[word] >> (offset - place);
    }

    // A row's sub-scales, the first lowest. The bits above them are arbitrary.
    INLINE u32 sub_scales(int r) const {
        return L::SUBS ? bits_at(r, SUBS_START, L::SUBS * L::SUB_BITS) : 0;
    }

    // If each weight has a sign, those of the 8 weights of an octet are a nibble apart, from bit `octet` on.
    INLINE u32 signs(int r) const {
        const u32 stored = bits_at(r, 0, L::SIGN_BITS);
        if (L::SIGN_BITS != 28) {
            return stored;
        }
        // The top nibble of `sums` gets the XOR of all eight. Adding it to the stored word leaves that of the seven.
        u32 sums = stored ^ stored << 16;
        sums ^= sums << 8;
        sums ^= sums << 4;
        return stored ^ (sums & 0xF0000000);
    }

    INLINE u32 entry(int r, int index, const u32* table) const {
        constexpr u32 OFFSET_MASK = 4 * (L::GRID_ENTRIES - 1);
        const u32 offset = bits_at(r, L::SIGN_BITS + index * L::INDEX_BITS, L::INDEX_BITS, 2) & OFFSET_MASK;
        return *(const u32*)((const u8*)table + offset);
    }

    // Writes a row's 32 codes.
    INLINE void decode(u32* codes, int r, const u32* table) const {
        const u32 row_signs = signs(r);
        UNROLL
        for (int octet = 0; octet < 4; octet++) {
            if constexpr (L::ENTRY_WEIGHTS == 8) {
                decode_eight(codes + 2 * octet, entry(r, octet, table), row_signs, octet);
            } else {
                UNROLL
                for (int half = 0; half < 2; half++) {
                    const u32 positive = entry(r, 2 * octet + half, table);
                    codes[2 * octet + half] =
                        L::SIGN_BITS ? with_signs(positive, row_signs, octet + 4 * half) : positive;
                }
            }
        }
    }

    INLINE static void decode_eight(u32* codes, u32 selectors, u32 row_signs, int octet) {
        u32 first_levels = L::LEVELS_0;
        if (L::SIGN_BITS >= 28) {
            selectors |= (octet < 2 ? row_signs << (2 - octet) : row_signs >> (octet - 2)) & 0x44444444;
        } else if (row_signs >> octet * L::SIGN_BITS / 4 & 1) {
            first_levels = L::LEVELS_1;
        }
        codes[0] = permute_bytes(first_levels, L::LEVELS_1, selectors);
        codes[1] = permute_bytes(first_levels, L::LEVELS_1, selectors >> 16);
    }

    // The signs of the four codes are a byte apart, from `first_bit` on.
    INLINE static u32 with_signs(u32 positive, u32 row_signs, int first_bit) {
        constexpr u32 SPREAD_TOP_BITS = 0xBA98;
        const u32 is_negative = permute_bytes(row_signs << (7 - first_bit), 0, SPREAD_TOP_BITS);
        // An odd number is negated by flipping all of its other bits.
        if constexpr ((L::LEVELS_0 & L::LEVELS_1 & 0x01010101) == 0x01010101) {
            return positive ^ (is_negative & 0xFEFEFEFE);
        } else {
            return (negate_levels(positive) & is_negative) | (positive & ~is_negative);
        }
    }
};

// The whole block starts copying the layout's table, if it has one, to shared memory.
template <class L>
INLINE void fetch_grid_table(u32* table) {
    if constexpr (L::GRID_ENTRIES > 0) {
        cp_async_by_block<4 * L::GRID_ENTRIES>(table, L::grid_table(), 4 * L::GRID_ENTRIES);
    }
}
