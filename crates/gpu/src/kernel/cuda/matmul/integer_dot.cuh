// The integer path of `gemv.cu`: one row of activations is quantised to 16 bits, and the integer tensor cores multiply
// it by the weights' codes, which are never dequantised.
//
// With one row, the eight columns of an `mma`'s result are free. So each activation is cut into digits, and each digit
// takes a column. The digits are two bytes (`ByteDigits`) or 16 bits (`BitDigits`). Either way, those of a chunk take
// 256 bytes.
//
// A warp quantises 256 columns at a time, eight in each lane. Each quad thus has a group of 32 columns.

#include "common/mma.cuh"
#include "matmul/dequantize.cuh"
#include "matmul/input_row.cuh"

// Both numbers include a factor of 2^−24, which the rows' headers expect of dequantised weights.
struct __align__(8) ActivationGroup {
    // Multiplies a lane's integer dot products.
    float scale;
    // The sum of the group's activations, for the weights' offset and minimum.
    float sum;
};

// Adding this to a small float leaves the nearest integer in the low bits of the sum.
constexpr float ROUNDING_BIAS = 0x1.8p23f;
// The greatest magnitude of a quantised activation. It is 127 · 256, so that both digits fit signed bytes.
constexpr int MAX_QUANTIZED = 32512;

// Quantises a lane's eight activations, with a scale that LANES lanes share. The integers, plus OFFSET, are left in the
// low bits of `quantized`. Returns the scale, times 2^−24.
template <int LANES, int OFFSET>
INLINE float quantize_eight(u32 (&quantized)[8], const float (&x)[2][4]) {
    // Starting from 2^−80 keeps the reciprocal finite.
    u32 max_abs = 0x17800000;
    UNROLL
    for (int c = 0; c < 8; c++) {
        max_abs = max(max_abs, abs_bits(x[c / 4][c % 4]));
    }
    const float scale = __uint_as_float(warp_reduce_max<LANES>(max_abs)) * (1.0f / MAX_QUANTIZED);
    const float inverse = fast_reciprocal(scale);
    UNROLL
    for (int c = 0; c < 8; c++) {
        quantized[c] = __float_as_uint(fmaf(x[c / 4][c % 4], inverse, ROUNDING_BIAS + OFFSET));
    }
    return scale * 0x1p-24f;
}

// Each activation is two signed bytes, with a scale for each 32. The operand `b` is block-diagonal: the group of lane
// 4g + t gets columns 2t and 2t + 1 of the result to itself, so that the lane can apply that group's scales.
//
// A chunk's digits lie as [half of a group][group][digit][16 bytes], each in the place that its code has in
// `WeightFragment::code_bytes`.
template <class L>
struct ByteDigits {
    using Weights = WeightFragment<L>;
    // The `ActivationGroup`s for each 32 columns. Weights with a scale for each 16 need a sum for each 16.
    static constexpr int SUBGROUPS = HAS_SCALES_OF_16<L> ? 2 : 1;
    // The columns from the first four activations that a lane quantises to its second four.
    static constexpr int VECTOR_DISTANCE = Weights::PAIR_DISTANCE;

    // It stays zero in the lanes that are off the diagonal.
    uint4 b[2] = {};

    // The offset in bytes at which this lane reads a chunk's digits.
    INLINE static u32 lane_offset() {
        return threadIdx.x % 32 / 4 * 16;
    }

    // A quad quantises a group, and stores it if it is `in_range`. Whole warps must call this.
    INLINE static void store(u8* digits, ActivationGroup* groups, u32 group, bool in_range, const float (&x)[2][4]) {
        u32 quantized[8];
        u32 words[2][2];  // [digit][word]
        const u32 t = threadIdx.x % 4;
        // With 128 added, the upper byte is the high digit, and the lower byte is the low digit plus 128.
        const float scale = quantize_eight<4, 128>(quantized, x);
        int digit_sums[2] = {};
        UNROLL
        for (int word = 0; word < 2; word++) {
            auto for_byte = [&](int byte) { return quantized[Weights::column_in_byte(word, byte)]; };
            const u32 first_two = __byte_perm(for_byte(0), for_byte(1), 0x5140);
            const u32 last_two = __byte_perm(for_byte(2), for_byte(3), 0x5140);
            words[0][word] = __byte_perm(first_two, last_two, 0x7632);
            words[1][word] = __byte_perm(first_two, last_two, 0x5410) ^ 0x80808080;
            UNROLL
            for (int digit = 0; digit < 2; digit++) {
                asm("dp4a.s32.s32 %0, %1, 0x01010101, %0;" : "+r"(digit_sums[digit]) : "r"(words[digit][word]));
            }
        }
        const float sum = warp_reduce_sum<4 / SUBGROUPS>(256 * digit_sums[0] + digit_sums[1]) * scale;
        if (!in_range) {
            return;
        }
        UNROLL
        for (int digit = 0; digit < 2; digit++) {
            u8* destination = digits + group / 4 * 256 + t / 2 * 128 + group % 4 * 32 + 16 * digit + t % 2 * 8;
            *(uint2*)destination = {words[digit][0], words[digit][1]};
        }
        if (t % (4 / SUBGROUPS) == 0) {
            groups[SUBGROUPS * group + t / 2] = {scale / (1 << Weights::BYTE_SHIFT), sum};
        }
    }

    // Reads one activation back, as it was rounded.
    INLINE static float activation_at(const u8* digits, const ActivationGroup* groups, u32 column) {
        static_assert(!L::OUTLIERS || !L::SMALL_CODEBOOK, "the columns of a small codebook have another order");
        const u32 pair = column % 32 / 2;
        const u32 pairs_apart = Weights::MASKABLE ? VECTOR_DISTANCE / 2 : 1;
        const u32 word = pair / (2 * pairs_apart) * pairs_apart + pair % pairs_apart;
        const signed char* group_digits =
            (const signed char*)digits + column / 128 * 256 + word / 4 * 128 + column % 128 / 32 * 32;
        const signed char* high_digit = group_digits + word % 4 * 4 + column % 2 * 2 + pair / pairs_apart % 2;
        const int quantized = 256 * high_digit[0] + high_digit[16];
        return quantized * (0x1p24f * (1 << Weights::BYTE_SHIFT)) * groups[column / 32 * SUBGROUPS].scale;
    }

    // Sets `dots` to the lane's dot products, as [subgroup][row g or g + 8]. `digits` includes the `lane_offset`.
    INLINE void multiply(int (&dots)[SUBGROUPS][2], const Weights& weights, const u8* digits) {
        UNROLL
        for (int half = 0; half < 2; half++) {
            if (threadIdx.x % 32 / 8 == threadIdx.x % 4) {
                b[half] = ((const uint4*)digits)[8 * half];
            }
        }
        UNROLL
        for (int subgroup = 0; subgroup < SUBGROUPS; subgroup++) {
            int c[4] = {};
            UNROLL
            for (int step = 2 * subgroup; step < 2 * subgroup + 4 / SUBGROUPS; step++) {
                const u32 a[4] = {weights.code_bytes(0, 2 * step), weights.code_bytes(1, 2 * step),
                                  weights.code_bytes(0, 2 * step + 1), weights.code_bytes(1, 2 * step + 1)};
                mma_int8(c, a, step % 2 ? b[step / 2].z : b[step / 2].x, step % 2 ? b[step / 2].w : b[step / 2].y);
            }
            UNROLL
            for (int r = 0; r < 2; r++) {
                dots[subgroup][r] = 256 * c[2 * r] + c[2 * r + 1];
            }
        }
    }
};

// Each activation is 16 bit planes in two's complement, with a scale for each 256. This is for 1-bit weights whose
// scale holds for a whole chunk. The binary tensor cores count the bits that a plane shares with a row, so the codes
// need no unpacking at all. Lane 4g + t gets the counts of planes 4t to 4t + 3.
//
// A chunk's digits lie as [four planes][group][plane], a word each, whose bits are in the order of the codes. The
// members mean what those of `ByteDigits` do.
template <class L>
struct BitDigits {
    static constexpr int SUBGROUPS = 1;
    static constexpr int VECTOR_DISTANCE = 4;

    INLINE static u32 lane_offset() {
        return threadIdx.x % 32 / 8 * 64 + threadIdx.x % 4 * 16 + threadIdx.x % 8 / 4 * 8;
    }

    INLINE static void store(u8* digits, ActivationGroup* groups, u32 group, bool in_range, const float (&x)[2][4]) {
        u32 quantized[8];
        u32 words[4];
        u32 lane_sum = 0;
        const u32 t = threadIdx.x % 4;
        const float scale = quantize_eight<32, 0>(quantized, x);
        UNROLL
        for (int c = 0; c < 8; c++) {
            lane_sum += quantized[c] - __float_as_uint(ROUNDING_BIAS);
        }
        const float sum = warp_reduce_sum<4>((int)lane_sum) * scale;

        // The quad holds 16 pairs of 16-bit numbers, and four exchanges transpose their bits. The first two are among a
        // lane's own words, and the others are between lanes.
        UNROLL
        for (int i = 0; i < 4; i++) {
            words[i] = __byte_perm(quantized[2 * i], quantized[2 * i + 1], 0x5410);
        }
        UNROLL
        for (int distance = 1; distance < 4; distance *= 2) {
            UNROLL
            for (int i = 0; i < 4; i++) {
                if (i & distance) {
                    continue;
                }
                const u32 mask = distance == 1 ? 0x55555555 : 0x33333333;
                const u32 low = words[i];
                const u32 high = words[i + distance];
                words[i] = select_bits(mask, low, high << distance);
                words[i + distance] = select_bits(mask, low >> distance, high);
            }
        }
        UNROLL
        for (int i = 0; i < 4; i++) {
            const u32 neighbour = __shfl_xor_sync(FULL_WARP, words[i], 1);
            words[i] = select_bits(t % 2 ? 0xF0F0F0F0 : 0x0F0F0F0F, words[i],
                                   __funnelshift_l(neighbour, neighbour, t % 2 ? 28 : 4));
            words[i] = __byte_perm(words[i], __shfl_xor_sync(FULL_WARP, words[i], 2), t / 2 ? 0x3715 : 0x6240);
        }

        if (!in_range) {
            return;
        }
        *(uint4*)(digits + group / 4 * 256 + t * 64 + group % 4 * 16) = {words[0], words[1], words[2], words[3]};
        // The lanes that will read this entry have planes from 4 · (group % 4) on, so it includes their place value.
        if (t == 0) {
            groups[group] = {scale * (1 << group % 4 * 4), sum};
        }
    }

    INLINE void multiply(int (&dots)[1][2], const WeightFragment<L>& weights, const u8* digits) {
        const uint2 planes = *(const uint2*)digits;
        int counts[2][4];
        UNROLL
        for (int i = 0; i < 2; i++) {
            asm("mma.sync.aligned.m16n8k128.row.col.s32.b1.b1.s32.and.popc {%0,%1,%2,%3}, {%4,%5}, {%6}, {0,0,0,0};"
                : "=r"(counts[i][0]), "=r"(counts[i][1]), "=r"(counts[i][2]), "=r"(counts[i][3])
                : "r"(weights.words[0]), "r"(weights.words[1]), "r"(i ? planes.y : planes.x));
        }
        // The very last plane is the sign bit.
        const int top_place_value = threadIdx.x % 4 == 3 ? -8 : 8;
        UNROLL
        for (int r = 0; r < 2; r++) {
            dots[0][r] = counts[0][2 * r] + 2 * counts[1][2 * r] + 4 * counts[0][2 * r + 1]
                         + top_place_value * counts[1][2 * r + 1];
        }
    }
};

// Derives from A if CONDITION holds, and otherwise from B.
template <bool CONDITION, class A, class B>
struct Conditional : B {};
template <class A, class B>
struct Conditional<true, A, B> : A {};

// GPUs after Hopper only emulate the binary `mma`.
template <class L>
constexpr bool USES_BIT_DIGITS =
    SM_ARCH == 90 && L::BITS == 1 && (L::SCALES == SCALES_ROW || L::SCALES == SCALES_WIDE) && !L::OUTLIERS;

// What both kinds of digits share. The block takes a row in rounds of 8 · THREADS columns, in each of which a thread
// has two vectors of four columns.
template <class L>
struct IntegerDot : Conditional<USES_BIT_DIGITS<L>, BitDigits<L>, ByteDigits<L>> {
    // The first column of one of this thread's two vectors.
    INLINE static u32 column(int round, int vector) {
        constexpr u32 DISTANCE = IntegerDot::VECTOR_DISTANCE;
        // So many lanes have their vectors side by side.
        constexpr u32 ADJACENT = DISTANCE / 4;
        const u32 group_start = 8 * THREADS * round + threadIdx.x / 4 * 32;
        return group_start + (threadIdx.x % 4 / ADJACENT * 2 + vector) * DISTANCE + threadIdx.x % ADJACENT * 4;
    }

    template <int ROUNDS>
    INLINE static void load(float (&x)[ROUNDS][2][4], const float* row, u32 width) {
        UNROLL
        for (int i = 0; i < 2 * ROUNDS; i++) {
            load_four(x[i / 2][i % 2], row, column(i / 2, i % 2), width);
        }
    }

    // Quantises one round of a row of so many `chunks`. Whole warps must call this. If the layout has column factors,
    // they must lie in `digits`: they are multiplied into the activations, and then overwritten.
    INLINE static void quantize(u8* digits, ActivationGroup* groups, int round, u32 chunks, const float (&x)[2][4]) {
        const bool in_range = column(round, 0) < 128 * chunks;
        float scaled[2][4];
        UNROLL
        for (int vector = 0; vector < 2; vector++) {
            const uint2 factors = L::COLUMN_FACTORS && in_range
                                      ? *(const uint2*)(digits + permuted_offset(column(round, vector)))
                                      : uint2{};
            UNROLL
            for (int c = 0; c < 4; c++) {
                scaled[vector][c] =
                    x[vector][c] * (L::COLUMN_FACTORS ? unpack_half(c < 2 ? factors.x : factors.y, c % 2) : 1);
            }
        }
        if (L::COLUMN_FACTORS) {
            __syncwarp();
        }
        IntegerDot::store(digits, groups, THREADS / 4 * round + threadIdx.x / 4, in_range, scaled);
    }

    // Adds a chunk's dot products to this lane's sums: sums[0] for row g, and sums[2] for row g + 8. `groups` points to
    // those of the lane's own 32 columns.
    INLINE void accumulate(float (&sums)[4], const WeightFragment<L>& weights, const float2 (&headers)[2],
                           const u8* digits, const ActivationGroup* groups) {
        int dots[IntegerDot::SUBGROUPS][2];
        this->multiply(dots, weights, digits);
        UNROLL
        for (int subgroup = 0; subgroup < IntegerDot::SUBGROUPS; subgroup++) {
            UNROLL
            for (int r = 0; r < 2; r++) {
                const float2 weight_group = weights.scale_and_minimum(r, subgroup, headers[r]);
                const float dot =
                    fmaf(dots[subgroup][r], groups[subgroup].scale, -weights.offset(r) * groups[subgroup].sum);
                sums[2 * r] = fmaf(weight_group.x, dot, sums[2 * r]);
                if (L::HAS_MIN) {
                    sums[2 * r] = fmaf(weight_group.y, groups[subgroup].sum, sums[2 * r]);
                }
            }
        }
    }
};
