// One row of activations as 16-bit integers with scales, and its product with codes on the integer tensor cores.
//
// One row leaves the result's eight columns free, so an integer is cut into digits that take a column each. A warp rounds
// 256 columns at a time, eight a lane, and the four lanes of each 32 columns leave a `Group`.

// What a lane's products are multiplied by, and the sum of its 32 activations; both times 2^−24, as headers expect.
struct __align__(8) Group { float unit, total; };

// The integers are in the low bits of the results, plus OFFSET. WIDTH lanes share a unit, which it returns.
template <int WIDTH, int OFFSET> INLINE float round_eight(u32 (&rounded)[8], const float (&x)[2][4]) {
    u32 peak = 0x17800000;
    UNROLL for (int c = 0; c < 8; c++) peak = max(peak, magnitude(x[c / 4][c % 4]));
    const float unit = __uint_as_float(lanes_max<WIDTH>(peak)) * (1.0f / 32512), inverse = reciprocal(unit);
    UNROLL for (int c = 0; c < 8; c++) rounded[c] = __float_as_uint(fmaf(x[c / 4][c % 4], inverse, 0x1.8p23f + OFFSET));
    return unit * 0x1p-24f;
}

// Two signed bytes, with a unit for each 32. Each lane's 32 columns of a chunk get two columns of the result to themselves.
// A chunk's lie as [half][lane's group][digit][16 bytes], each in the place of its code in `Chunk::bytes`.
template <class L> struct Bytes {
    using C = Chunk<L>;
    // Groups of 16 have a total each. A lane's second four columns are APART from its first.
    static constexpr int HALVES = L::SCALES == TWO_LEVEL_16 ? 2 : 1, APART = C::APART;

    // Stays zero in the lanes that are given no digits.
    uint4 b[2] = {};

    INLINE static u32 lane_place() { return threadIdx.x % 32 / 4 * 16; }

    INLINE static void store(u8* digits, Group* groups, u32 group, bool real, const float (&x)[2][4]) {
        u32 rounded[8], words[2][2], quarter = threadIdx.x % 4;
        // With 128 added, the upper byte is the first digit.
        const float unit = round_eight<4, 128>(rounded, x);
        int totals[2] = {};
        UNROLL for (int w = 0; w < 2; w++) {
            const u32* first = rounded + (C::MASKED ? 2 : 4) * w;
            const u32* second = first + (C::MASKED ? 4 : 2);
            const u32 even = __byte_perm(first[0], second[0], 0x5140), odd = __byte_perm(first[1], second[1], 0x5140);
            words[0][w] = __byte_perm(even, odd, 0x7632), words[1][w] = __byte_perm(even, odd, 0x5410) ^ 0x80808080;
            UNROLL for (int d = 0; d < 2; d++) asm("dp4a.s32.s32 %0, %1, 0x01010101, %0;" : "+r"(totals[d]) : "r"(words[d][w]));
        }
        const float total = lanes_sum<4 / HALVES>(256 * totals[0] + totals[1]) * unit;
        if (!real) return;
        UNROLL for (int d = 0; d < 2; d++)
            *(uint2*)(digits + group / 4 * 256 + quarter / 2 * 128 + group % 4 * 32 + 16 * d + quarter % 2 * 8) = {words[d][0], words[d][1]};
        if (quarter % (4 / HALVES) == 0) groups[HALVES * group + quarter / 2] = {unit / (1 << C::RAISED), total};
    }

    // An activation as it was rounded.
    INLINE static float read(const u8* digits, const Group* groups, u32 column) {
        const u32 pair = column % 32 / 2, each = C::MASKED ? APART / 2 : 1, word = pair / (2 * each) * each + pair % each;
        const signed char* at = (const signed char*)digits + column / 128 * 256 + word / 4 * 128 + column % 128 / 32 * 32 + word % 4 * 4 + column % 2 * 2 + pair / each % 2;
        return (256 * at[0] + at[16]) * (0x1p24f * (1 << C::RAISED)) * groups[column / 32 * HALVES].unit;
    }

    // The lane's products with rows g and g + 8, for each half. `digits` is at its place in the chunk's.
    INLINE void multiply(int (&results)[HALVES][2], const C& weights, const u8* digits) {
        UNROLL for (int v = 0; v < 2; v++) if (threadIdx.x % 32 / 8 == threadIdx.x % 4) b[v] = ((const uint4*)digits)[8 * v];
        UNROLL for (int half = 0; half < HALVES; half++) {
            int products[4] = {};
            UNROLL for (int j = 2 * half; j < 2 * half + 4 / HALVES; j++) {
                const u32 codes[4] = {weights.bytes(0, 2 * j), weights.bytes(1, 2 * j), weights.bytes(0, 2 * j + 1), weights.bytes(1, 2 * j + 1)};
                mma(products, codes, j % 2 ? b[j / 2].z : b[j / 2].x, j % 2 ? b[j / 2].w : b[j / 2].y);
            }
            UNROLL for (int r = 0; r < 2; r++) results[half][r] = 256 * products[2 * r] + products[2 * r + 1];
        }
    }
};

// Sixteen planes of bits, with a unit for each 256, for signs whose scale holds for a chunk. The tensor cores count the
// bits that a plane shares with a row, so codes need no unpacking at all. Lane 4g + t gets planes 4t to 4t + 3.
// A chunk's lie as [4 planes][group][plane], a word each, with its bits in the order of the codes.
template <class L> struct Planes {
    static constexpr int HALVES = 1, APART = 4;

    INLINE static u32 lane_place() { return threadIdx.x % 32 / 8 * 64 + threadIdx.x % 4 * 16 + threadIdx.x % 8 / 4 * 8; }

    INLINE static void store(u8* digits, Group* groups, u32 group, bool real, const float (&x)[2][4]) {
        u32 rounded[8], words[4], sum = 0, quarter = threadIdx.x % 4;
        const float unit = round_eight<32, 0>(rounded, x);
        UNROLL for (int c = 0; c < 8; c++) sum += rounded[c] - __float_as_uint(0x1.8p23f);
        const float total = lanes_sum<4>((int)sum) * unit;
        // The four lanes hold 16 pairs of 16 bits. Four exchanges transpose them.
        UNROLL for (int w = 0; w < 4; w++) words[w] = __byte_perm(rounded[2 * w], rounded[2 * w + 1], 0x5410);
        auto mix = [](u32 mask, u32 inside, u32 outside) { return (inside & mask) | (outside & ~mask); };
        UNROLL for (int by = 1; by < 4; by *= 2) UNROLL for (int w = 0; w < 4; w++) {
            if (w & by) continue;
            const u32 mask = by == 1 ? 0x55555555 : 0x33333333, low = words[w], high = words[w + by];
            words[w] = mix(mask, low, high << by), words[w + by] = mix(mask, low >> by, high);
        }
        UNROLL for (int w = 0; w < 4; w++) {
            const u32 other = __shfl_xor_sync(NONE, words[w], 1);
            words[w] = mix(quarter % 2 ? 0xF0F0F0F0 : 0x0F0F0F0F, words[w], __funnelshift_l(other, other, quarter % 2 ? 28 : 4));
            words[w] = __byte_perm(words[w], __shfl_xor_sync(NONE, words[w], 2), quarter / 2 ? 0x3715 : 0x6240);
        }
        if (!real) return;
        *(uint4*)(digits + group / 4 * 256 + quarter * 64 + group % 4 * 16) = {words[0], words[1], words[2], words[3]};
        if (quarter == 0) groups[group] = {unit * (1 << group % 4 * 4), total};
    }

    INLINE void multiply(int (&results)[1][2], const Chunk<L>& weights, const u8* digits) {
        const uint2 planes = *(const uint2*)digits;
        int counts[2][4];
        UNROLL for (int i = 0; i < 2; i++)
            asm("mma.sync.aligned.m16n8k128.row.col.s32.b1.b1.s32.and.popc {%0,%1,%2,%3}, {%4,%5}, {%6}, {0,0,0,0};"
                : "=r"(counts[i][0]), "=r"(counts[i][1]), "=r"(counts[i][2]), "=r"(counts[i][3])
                : "r"(weights.words[0]), "r"(weights.words[1]), "r"(i ? planes.y : planes.x));
        const int last = threadIdx.x % 4 == 3 ? -8 : 8;
        UNROLL for (int r = 0; r < 2; r++) results[0][r] = counts[0][2 * r] + 2 * counts[1][2 * r] + 4 * counts[0][2 * r + 1] + last * counts[1][2 * r + 1];
    }
};

template <bool FIRST, class A, class B> struct Either : B {};
template <class A, class B> struct Either<true, A, B> : A {};

// Later GPUs only emulate the products of bits.
template <class L> struct Digits : Either<LEVEL == 90 && L::BITS == 1 && (L::SCALES == ROW || L::SCALES == WIDE) && !L::OUTLIERS, Planes<L>, Bytes<L>> {
    // The first of the thread's first or second four columns in a round.
    INLINE static u32 column(int round, int second) {
        constexpr u32 APART = Digits::APART, TOGETHER = APART / 4;
        return 8 * THREADS * round + threadIdx.x / 4 * 32 + (threadIdx.x % 4 / TOGETHER * 2 + second) * APART + threadIdx.x % TOGETHER * 4;
    }

    template <int ROUNDS> INLINE static void load(float (&x)[ROUNDS][2][4], const float* row, u32 width) {
        UNROLL for (int i = 0; i < 2 * ROUNDS; i++) load_four(x[i / 2][i % 2], row, column(i / 2, i % 2), width);
    }

    // Whole warps must call this. Column factors lie where the digits will.
    INLINE static void round(u8* digits, Group* groups, int round, u32 chunks, const float (&raw)[2][4]) {
        const bool real = column(round, 0) < 128 * chunks;
        float x[2][4];
        UNROLL for (int h = 0; h < 2; h++) {
            const uint2 factors = L::COLUMN_FACTORS && real ? *(const uint2*)(digits + lane_order(column(round, h))) : uint2{};
            UNROLL for (int c = 0; c < 4; c++) x[h][c] = raw[h][c] * (L::COLUMN_FACTORS ? unpack(c < 2 ? factors.x : factors.y, c % 2) : 1);
        }
        if (L::COLUMN_FACTORS) __syncwarp();
        Digits::store(digits, groups, THREADS / 4 * round + threadIdx.x / 4, real, x);
    }

    // Adds a chunk's products to this lane's sums of its two rows. `groups` is at those of t.
    INLINE void add(float (&sums)[4], const Chunk<L>& weights, const float2 (&headers)[2], const u8* digits, const Group* groups) {
        int products[Digits::HALVES][2];
        this->multiply(products, weights, digits);
        UNROLL for (int half = 0; half < Digits::HALVES; half++) UNROLL for (int r = 0; r < 2; r++) {
            const float2 scale = weights.scale(r, half, headers[r]);
            sums[2 * r] = fmaf(scale.x, fmaf(products[half][r], groups[half].unit, -L::OFFSET * groups[half].total), sums[2 * r]);
            if (L::MINIMA) sums[2 * r] = fmaf(scale.y, groups[half].total, sums[2 * r]);
        }
    }
};
