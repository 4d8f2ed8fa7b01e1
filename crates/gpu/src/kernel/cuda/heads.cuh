// Queries, keys and values on their way into attention, and the cache that holds the last two.
//
// A head's share of a page is four blocks of 16 positions. Vectors are f16, each scaled by a power of two so that it
// cannot overflow, and lie as [8 dimensions][16 positions][8], which `ldmatrix` reads without conflicts.
// With BYTE_CACHE, keys and values are whole 127ths of their peak, plus 128, and the two bytes of each 16-bit place are
// dimensions 8 apart. They reach the tensor cores in the same order, as the subnormal f16 numbers byte · 2^−24.

constexpr int PAGE = 64, PADDED = (HEAD_DIM + 15) / 16 * 16;

struct Vectors {
    u16 x[PADDED / 8][16][8];

    INLINE static u16 encode(float number) { return pack(number, 0); }
    INLINE u16& at(u32 slot, u32 dimension) { return x[dimension / 8][slot][dimension % 8]; }
    // 16 dimensions from 16 · s on, of all 16 positions.
    template <bool TRANSPOSED> INLINE void load(u32 (&r)[4], int s) const {
        load_matrices<TRANSPOSED>(r, (const u8*)x + 512 * s + 16 * (threadIdx.x % 32));
    }
};

// A pair of 128 · 2^−24, whose product is what the bytes' offset adds. A constant operand of `mma` must not be negative:
// for the shape of level 75, NVRTC 13.0 then flips the sign of its lower half.
constexpr u32 OFFSETS = 0x00800080;

#if BYTE_CACHE
struct Entries {
    u8 x[PADDED / 16][16][8][2];

    INLINE static u8 encode(float number) { return __float2int_rn(number) + 128; }
    INLINE u8& at(u32 slot, u32 dimension) { return x[dimension / 16][slot][dimension % 8][dimension / 8 % 2]; }
    template <bool TRANSPOSED> INLINE void load(u32 (&r)[4], int s) const {
        const u32 row = shared_address(x) + 256 * s + 16 * (threadIdx.x % 16);
        u32 bytes[2];
        if (TRANSPOSED) asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];" : "=r"(bytes[0]), "=r"(bytes[1]) : "r"(row) : "memory");
        else asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];" : "=r"(bytes[0]), "=r"(bytes[1]) : "r"(row) : "memory");
        UNROLL for (int i = 0; i < 4; i++) r[i] = __byte_perm(bytes[i % 2], 0, 0x4240 + i / 2 * 0x101);
    }
};
#else
using Entries = Vectors;
#endif

struct Block {
    Entries keys, values;
    float key_scales[16];  // NaN if the key or the value was not finite; what is stored always is
    float value_exponents[16];  // the logarithms of their scales
};

// TEAM lanes share a head; it divides HALF, so that the two numbers that rotate together are in one lane.
struct Head {
    static constexpr int COUNT = PADDED / TEAM;
    float x[COUNT];
    float unit, exponent;  // what `x` was divided by, and its logarithm
    bool finite;

    INLINE static u32 dimension(int i) { return threadIdx.x % TEAM + i * TEAM; }

    // Whole warps must call this. Leaves `x` below 256.
    INLINE Head(const HeadSource& source, u32 row, u32 heads, u32 head, bool is_entry) {
        const float* from = source.x + ((u64)row * heads + head) * HEAD_DIM;
        const Norm& norm = source.norm;
        auto real = [&](int i) { return (i + 1) * TEAM <= HEAD_DIM || dimension(i) < HEAD_DIM; };
        float gains[COUNT], mean = 0, squares = 0;
        float2 turns[HALF / TEAM + 1];
        UNROLL for (int i = 0; i < COUNT; i++) {
            x[i] = real(i) ? from[dimension(i)] : 0;
            gains[i] = norm.weight && real(i) ? norm.weight[dimension(i)] : 1;
            if (i < HALF / TEAM) turns[i] = source.cos_sin ? source.cos_sin[row * HALF + dimension(i)] : float2{1, 0};
            mean += x[i];
        }
        if (__any_sync(NONE, norm.kind == LAYER)) mean = lanes_sum<TEAM>(mean) / HEAD_DIM;
        UNROLL for (int i = 0; i < COUNT; i++) {
            if (norm.kind == LAYER && real(i)) x[i] = __fsub_rn(x[i], mean);
            squares = fmaf(x[i], x[i], squares);
        }
        squares = lanes_sum<TEAM>(squares);
        const float factor = norm.kind == NO_NORM ? 1 : rsqrtf(fmaf(squares, 1.0f / HEAD_DIM, norm.epsilon));
        UNROLL for (int i = 0; i < COUNT; i++) x[i] = fmaf(x[i] * factor, gains[i], norm.bias && real(i) ? norm.bias[dimension(i)] : 0);
        UNROLL for (int i = 0; i < HALF / TEAM; i++) {
            const float first = x[i], second = x[i + HALF / TEAM];
            x[i] = fmaf(first, turns[i].x, -second * turns[i].y), x[i + HALF / TEAM] = fmaf(second, turns[i].x, first * turns[i].y);
        }
        u32 peak = 0;
        UNROLL for (int i = 0; i < COUNT; i++) peak = max(peak, magnitude(x[i]));
        peak = lanes_max<TEAM>(peak);
        // Tiny vectors are not raised all the way: a value's exponent weighs on the softmax's range.
        finite = peak < 0x7F800000;
        const int e = finite ? max(excess(peak, 8), -40) : 0;
        float inverse = power_of_two(-e);
        unit = power_of_two(e), exponent = e;
        if (BYTE_CACHE && is_entry && finite) {
            unit = fmaxf(__uint_as_float(peak) * (1.0f / 127), 0x1p-40f);
            inverse = __fdividef(1, unit), exponent = __log2f(unit);
        }
        UNROLL for (int i = 0; i < COUNT; i++) x[i] = finite ? x[i] * inverse : 0;
    }

    INLINE float scale() const { return finite ? unit : __uint_as_float(0x7FC00000); }

    template <class To> INLINE void store(To& to, u32 slot) const {
        UNROLL for (int i = 0; i < COUNT; i++) to.at(slot, dimension(i)) = To::encode(x[i]);
    }

    // Teams 2n and 2n + 1 of a warp hold a key and its value, and whole warps must call this.
    INLINE void store_entry(Block* block, u32 slot) const {
        const bool is_value = threadIdx.x / TEAM % 2, other_finite = __shfl_xor_sync(NONE, finite, TEAM);
        if (!block) return;
        store(is_value ? block->values : block->keys, slot);
        if (threadIdx.x % TEAM != 0) return;
        if (is_value) block->value_exponents[slot] = exponent;
        else block->key_scales[slot] = other_finite ? scale() : __uint_as_float(0x7FC00000);
    }
};

// The block that holds a position of one head.
INLINE Block* kv_block(const KvCache& kv_cache, const Batch& batch, const Span& span, u32 kv_head, u32 position) {
    const u32* block_table = batch.words + (kv_cache.windowed ? span.window_block_table : span.block_table);
    u8* page = ((u8* const*)block_table)[position / PAGE];
    __builtin_assume(__isGlobal(page));
    return (Block*)(page + kv_cache.start) + kv_head * (PAGE / 16) + position % PAGE / 16;
}
