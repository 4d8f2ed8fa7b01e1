// Turns a chunk of quantised weights into operands for the tensor cores, in registers.
//
// Lane 4g + t holds columns 32t to 32t + 31 of rows g and g + 8, so it needs only one scale for each row. A chunk takes
// eight `mma` steps in f16. Step j takes columns 32t + 4j to 32t + 4j + 3 from each t, and the activations are permuted
// to suit.
//
// A code q in the low bits of an f16 is the subnormal number q · 2^−24, so one multiply-add turns two codes into two
// weights. Each row's scales are raised to near 2^15 for that, and its header's `result_factor` undoes both. An FP8
// code is instead moved to the bits that it has in an f16.

#include "common/math.cuh"
#include "matmul/bit_planes.cuh"
#include "matmul/grid.cuh"
#include "matmul/trellis.cuh"
#include "matmul/weights.cuh"

// One lane's share of a chunk. In its methods, `r` is 0 for row g and 1 for row g + 8, and `pair` stands for columns
// 2 · pair and 2 · pair + 1 of the lane's 32. A `header` is the `scale` and the `ladder_step` of a `RowHeader`.
template <class L>
struct WeightFragment {
    static constexpr int BITS = L::BITS;
    // Codes of 3, 5 and 6 bits have their high bits in a second plane.
    static constexpr int LOW_BITS = BITS == 3 ? 2 : BITS == 5 || BITS == 6 ? 4 : BITS;
    static constexpr int HIGH_BITS = BITS - LOW_BITS;

    // The codes of row g, and then those of row g + 8. Even columns lie in the words' low halves, and odd ones above.
    // For a trellis, they are instead the string from which each code is found when it is used.
    u32 words[2 * BITS];
    // For a grid, these are the sub-scales of each row.
    u32 lane_scales[2];
    // With groups of 64, each half of a quad has its own.
    u32 quad_scales[2];
    // A byte for each row.
    u32 zero_points;
    // A half2 for each pair.
    u32 column_factors[16];

    INLINE WeightFragment(const u8* chunk, const u8* chunk_factors, const u32* grid_table, const float2 (&headers)[2],
                          u32 lane) {
        if constexpr (L::BIT_PLANES) {
            load_bit_planes(words, chunk, headers, lane);
        } else if constexpr (L::GRID_ENTRIES > 0) {
            const GridFragment<L> grid(chunk, lane);
            UNROLL
            for (int r = 0; r < 2; r++) {
                grid.decode(words + BITS * r, r, grid_table);
                lane_scales[r] = grid.sub_scales(r);
            }
        } else if constexpr (L::SYMBOL_BITS > 0) {
            load_trellis_string<L>(words, chunk, lane);
        } else if constexpr (BITS % 2 == 0) {
            UNROLL
            for (int i = 0; i < BITS / 2; i++) {
                copy_words(words + 4 * i, ((const uint4*)chunk)[32 * i + lane]);
            }
        } else {
            UNROLL
            for (int i = 0; i < BITS; i++) {
                copy_words(words + 2 * i, ((const uint2*)chunk)[32 * i + lane]);
            }
        }
        const u8* scales = chunk + L::CODE_BYTES;
        load_scales<L::LANE_SCALE_BYTES>(lane_scales, scales, lane);
        constexpr int QUAD_GROUPS = L::SCALES == SCALES_GROUP_64 ? 2 : 1;
        load_scales<L::QUAD_SCALE_BYTES / QUAD_GROUPS>(quad_scales, scales + 32 * L::LANE_SCALE_BYTES,
                                                       lane / (4 / QUAD_GROUPS));
        if constexpr (L::ZERO_POINT_BYTES > 0) {
            load_scales<2>(&zero_points, chunk + Matrix<L>::ZERO_POINTS_START, lane / L::SHARING_LANES);
        }
        UNROLL
        for (int i = 0; i < 4; i++) {
            if (L::COLUMN_FACTORS) {
                copy_words(column_factors + 4 * i, ((const uint4*)chunk_factors)[4 * i + lane % 4]);
            }
        }
    }

    // Loads entry `index` of an array whose entries have so many BYTES.
    template <int BYTES>
    INLINE static void load_scales(u32* destination, const u8* scales, u32 index) {
        if (BYTES == 2) {
            destination[0] = ((const u16*)scales)[index];
        }
        if (BYTES == 4) {
            destination[0] = ((const u32*)scales)[index];
        }
        if (BYTES == 8) {
            copy_words(destination, ((const uint2*)scales)[index]);
        }
    }

    // Converts a byte of a word by way of the bits of 2^23 + byte, which is faster than `cvt`.
    INLINE static float byte_to_float(u32 word, int index) {
        return __uint_as_float(__byte_perm(word, 0x4B000000, 0x7650 + index)) - 0x1p23f;
    }

    // The code that stands for a level of 0.
    INLINE float offset(int r) const {
        return L::ZERO_POINT_BYTES ? byte_to_float(zero_points, r) : L::OFFSET;
    }

    // The scale (x) and the minimum (y) of the first or the second `half` of the lane's 32 columns. Signed bytes are
    // stored plus 128.
    INLINE float2 scale_and_minimum(int r, int half, float2 header) const {
        float scale = 1;
        float minimum = 0;
        if (L::SCALES == SCALES_GROUP) {
            scale = unpack_half(lane_scales[0], r);
            minimum = L::HAS_MIN ? unpack_half(lane_scales[1], r) : 0;
        }
        if (L::SCALES == SCALES_WIDE || L::SCALES == SCALES_GROUP_64) {
            scale = unpack_half(quad_scales[0], r);
            minimum = L::HAS_MIN ? unpack_half(quad_scales[1], r) : 0;
        }
        if (L::SCALES == SCALES_E4M3) {
            // Each byte becomes the f16 that is 2^−8 times its value. The header makes up for that.
            scale = unpack_half((r ? lane_scales[0] >> 1 : lane_scales[0] << 7) & 0x3F803F80, half);
        }
        if constexpr (L::SCALES == SCALES_ODD_STEPS_32 || L::SCALES == SCALES_ODD_STEPS_16) {
            const u32 sub_scale = lane_scales[r] >> half % L::SUBS * L::SUB_BITS & ((1 << L::SUB_BITS) - 1);
            // These are the bits of 2^23 + 2 · sub_scale + 1.
            scale = unpack_half(quad_scales[0], r) * (__uint_as_float(0x4B000001 | sub_scale << 1) - 0x1p23f);
        }
        if (L::SCALES == SCALES_LADDER) {
            const float rung = byte_to_float(lane_scales[0], r);
            return {L::ZERO_RUNG && rung == 0 ? 0 : fast_exp2(fmaf(rung, header.y, header.x)), 0};
        }
        if (L::SCALES == SCALES_TWO_LEVEL_32) {
            scale = unpack_half(quad_scales[0], r) * (byte_to_float(lane_scales[0], r) - 128);
            if (L::HAS_MIN) {
                minimum = -unpack_half(quad_scales[1], r) * byte_to_float(lane_scales[0], 2 + r);
            }
        }
        if (L::SCALES == SCALES_TWO_LEVEL_16) {
            const int byte = 2 * half + r;
            if (L::HAS_MIN) {
                // The scale is in the byte's low nibble, and the minimum in its high one.
                scale = unpack_half(quad_scales[0], r) * byte_to_float(lane_scales[0] & 0x0F0F0F0F, byte);
                minimum = -unpack_half(quad_scales[1], r) * byte_to_float(lane_scales[0] >> 4 & 0x0F0F0F0F, byte);
            } else {
                scale = unpack_half(quad_scales[0], r) * (byte_to_float(lane_scales[0], byte) - 128);
            }
        }
        return {scale * header.x, minimum * header.x};
    }

    // The bit at which `code_pair` leaves a pair's codes. Those that already lie in an f16's mantissa are not shifted.
    INLINE static constexpr int code_shift(int pair) {
        return HIGH_BITS || L::HAS_CODEBOOK ? 0 : pair * LOW_BITS % 8;
    }

    // Looks up the `code_bytes` of a small codebook. A code with its top bit set makes `permute_bytes` repeat the top
    // bit of an entry, which is 0. So each half of the codebook gives zeros for the codes of the other.
    INLINE u32 small_levels(int r, int set) const {
        const u32 nibbles = words[r * BITS + set / 2] >> set % 2 * 16;
        return permute_bytes(L::CODEBOOK_0, L::CODEBOOK_1, nibbles)
               + permute_bytes(L::CODEBOOK_2, L::CODEBOOK_3, nibbles ^ 0x88888888);
    }

    // The two FP8 codes of a pair as f16, which are 2^−8 times their values.
    INLINE u32 float_pair(int r, int pair) const {
        const u32 in_high_bytes = words[r * BITS + pair / 2] << (pair % 2 ? 0 : 8);
        return (in_high_bytes & 0x80008000) | (in_high_bytes >> 1 & 0x3F803F80);
    }

    // The two codes of a pair, one in each half of the result.
    INLINE u32 code_pair(int r, int pair) const {
        if constexpr (L::SYMBOL_BITS > 0) {
            return __byte_perm(trellis_codes<L>(words, r, pair), 0, 0x4342);
        }
        const u32 word = words[r * BITS + pair * LOW_BITS / 16];
        if (L::SCALES == SCALES_FLOATS) {
            return word;
        }
        if constexpr (L::BIT_PLANES || L::GRID_ENTRIES > 0) {
            return __byte_perm(word, 0, pair % 2 ? 0x4341 : 0x4240);
        }
        if constexpr (L::SMALL_CODEBOOK) {
            // The selector's 8s give bytes of zeros.
            const int even_set = pair / 4 * 2;
            return permute_bytes(small_levels(r, even_set), small_levels(r, even_set + 1), pair % 4 * 0x101 + 0x8480);
        }
        if (L::HAS_CODEBOOK) {
            // `__byte_perm` looks four codes up at once, but only among 8 bytes. So both halves of the codebook are
            // looked up, and each code's top bit chooses between them.
            u32 levels[2];
            UNROLL
            for (int odd = 0; odd < 2; odd++) {
                const u32 nibbles = word >> 16 * odd;
                const u32 low_bits = nibbles & 0x7777;
                const u32 from_lower = __byte_perm(L::CODEBOOK_0, L::CODEBOOK_1, low_bits);
                const u32 from_upper = __byte_perm(L::CODEBOOK_2, L::CODEBOOK_3, low_bits);
                levels[odd] = __byte_perm(from_lower, from_upper, 0x3210 | (nibbles & 0x8888) >> 1);
            }
            return __byte_perm(levels[0], levels[1], pair % 4 * 0x101 + 0x400) & 0x00FF00FF;
        }
        constexpr u32 LOW_MASK = ((1u << LOW_BITS) - 1) * 0x10001;
        u32 codes = (word >> (pair * LOW_BITS % 16 - code_shift(pair))) & (LOW_MASK << code_shift(pair));
        if (HIGH_BITS) {
            constexpr u32 HIGH_MASK = ((1u << HIGH_BITS) - 1) * 0x10001;
            const u32 high_word = words[r * BITS + LOW_BITS + pair * HIGH_BITS / 16];
            const int shift = pair * HIGH_BITS % 16 - LOW_BITS;
            codes |= (shift < 0 ? high_word << -shift : high_word >> shift) & (HIGH_MASK << LOW_BITS);
        }
        return codes;
    }

    // Whether one shift and one mask of a word give four codes as bytes.
    static constexpr bool MASKABLE = BITS < 8 && !HIGH_BITS && !L::HAS_CODEBOOK;
    // The columns between the two pairs that such a mask picks. For other layouts it is the 4 of one `code_bytes`.
    static constexpr int PAIR_DISTANCE = MASKABLE ? 16 / BITS : 4;
    // `code_bytes` gives each code times 2^BYTE_SHIFT.
    static constexpr int BYTE_SHIFT = MASKABLE ? 8 - BITS : 0;

    // Two sets of `code_bytes` hold 4 neighbouring columns and the 4 that are PAIR_DISTANCE further on. This says which
    // of those 8 lies in a byte of the first or of the second set.
    INLINE static constexpr int column_in_byte(int set, int byte) {
        if (L::SMALL_CODEBOOK) {
            return 2 * byte + set;
        }
        return MASKABLE ? 2 * set + byte % 2 * 4 + byte / 2 : 4 * set + byte % 2 * 2 + byte / 2;
    }

    // Four codes, a byte each, for the integer tensor cores. A row has eight such sets.
    INLINE u32 code_bytes(int r, int set) const {
        if constexpr (MASKABLE) {
            constexpr u32 MASK = (((1u << BITS) - 1) << BYTE_SHIFT) * 0x01010101;
            return (words[r * BITS + set * BITS / 8] << (BYTE_SHIFT - set * BITS % 8)) & MASK;
        }
        if constexpr (L::SMALL_CODEBOOK) {
            return small_levels(r, set);
        }
        if constexpr (L::SYMBOL_BITS > 0) {
            return __byte_perm(trellis_codes<L>(words, r, 2 * set), trellis_codes<L>(words, r, 2 * set + 1), 0x7362);
        }
        return BITS == 8 ? words[r * BITS + set] : code_pair(r, 2 * set) + 256 * code_pair(r, 2 * set + 1);
    }

    INLINE static u32 broadcast_half2(float x) {
        return pack_half2(x, x);
    }

    INLINE static constexpr u32 power_of_two_half2(int exponent) {
        return (15 + exponent) * 0x04000400;
    }

    // Writes the f16 operand `a` of one of the chunk's eight `mma` steps.
    INLINE void dequantize(u32 (&a)[4], int step, const float2 (&headers)[2]) const {
        UNROLL
        for (int i = 0; i < 4; i++) {
            const int r = i % 2;
            const int pair = 2 * step + i / 2;
            if (L::SCALES == SCALES_FLOATS) {
                a[i] = code_pair(r, pair);
                continue;
            }
            const float2 group = scale_and_minimum(r, pair / 8, headers[r]);
            const u32 codes = code_pair(r, pair);
            const int shift = code_shift(pair);
            if constexpr (L::FLOAT_CODES) {
                a[i] = mul_half2(float_pair(r, pair), broadcast_half2(group.x));
            } else if constexpr (L::ZERO_POINT_BYTES > 0) {
                // The zero point is subtracted first, which is exact.
                const u32 levels =
                    fma_half2(codes, power_of_two_half2(14 - shift), broadcast_half2(offset(r) * -0x1p-10f));
                a[i] = mul_half2(levels, broadcast_half2(group.x * 0x1p-14f));
            } else if (L::HAS_MIN || L::OFFSET == 1.5f) {
                // Here the offset times the scale would be rounded, with the same error for a whole group. So the codes
                // are centred first, which is exact.
                constexpr float CENTRE = ((1 << BITS) - 1) / 2.0f;
                const u32 centred =
                    fma_half2(codes, power_of_two_half2(14 - shift), broadcast_half2(-CENTRE * 0x1p-10f));
                const u32 scale = broadcast_half2(group.x * 0x1p-14f);
                const u32 bias = broadcast_half2(fmaf(group.x, CENTRE - L::OFFSET, group.y) * 0x1p-24f);
                a[i] = fma_half2(centred, scale, bias);
            } else {
                const u32 scale =
                    shift ? mul_half2(broadcast_half2(group.x), power_of_two_half2(-shift)) : broadcast_half2(group.x);
                const u32 bias = broadcast_half2(group.x * (-L::OFFSET * 0x1p-24f));
                a[i] = fma_half2(codes, scale, bias);
            }
            if (L::COLUMN_FACTORS) {
                a[i] = mul_half2(a[i], column_factors[pair]);
            }
        }
    }
};
