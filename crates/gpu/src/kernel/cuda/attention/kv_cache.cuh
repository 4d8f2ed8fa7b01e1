// The layout of the paged KV cache.
//
// A page has PAGE_TOKENS positions, and a KV head's share of it is four blocks of 16. Each vector is stored in f16,
// scaled by a power of two of its own so that it cannot overflow.
//
// With KV_INT8 each number is a byte instead: whole 127ths of the vector's greatest magnitude, plus 128. The bytes
// reach the tensor cores as the subnormal f16 numbers byte · 2^−24, so they need no conversion.
//
// With VALUES_ARE_KEYS a value has no numbers of its own, but only its exponent.

#include "common/math.cuh"
#include "common/mma.cuh"

constexpr int PAGE_TOKENS = 64;
// HEAD_DIM is padded with zeros to whole `mma` steps.
constexpr int PADDED_DIM = (HEAD_DIM + 15) / 16 * 16;

// COUNT vectors in f16. They lie as [8 dimensions][vector][8], which the tensor cores read without bank conflicts.
template <int COUNT>
struct F16Vectors {
    u16 numbers[PADDED_DIM / 8][COUNT][8];

    INLINE static u16 encode(float number) {
        return pack_half2(number, 0);
    }

    INLINE u16& at(u32 vector, u32 dimension) {
        return numbers[dimension / 8][vector][dimension % 8];
    }

    // Loads the `mma` fragment for dimensions 16 · step to 16 · step + 15 of 16 vectors, from shared memory.
    template <bool TRANSPOSED>
    INLINE void load_fragment(u32 (&fragment)[4], int step) const {
        ldmatrix_x4<TRANSPOSED>(fragment, (const u8*)numbers + 512 * step + 16 * (threadIdx.x % 32));
    }
};

// A half2 of 128 · 2^−24. An `mma` with it gives what the bytes' offset adds to a result. It is subtracted afterwards,
// because a constant operand must not be negative: on SM 7.5, NVRTC 13.0 then flips the sign of its lower half.
constexpr u32 INT8_OFFSETS = 0x00800080;

#if KV_INT8
// 16 vectors in bytes. The two bytes of each 16-bit place are 8 dimensions apart, so that a fragment has the same order
// as one of `F16Vectors`.
struct Int8Vectors {
    u8 numbers[PADDED_DIM / 16][16][8][2];

    INLINE static u8 encode(float number) {
        return __float2int_rn(number) + 128;
    }

    INLINE u8& at(u32 vector, u32 dimension) {
        return numbers[dimension / 16][vector][dimension % 8][dimension / 8 % 2];
    }

    template <bool TRANSPOSED>
    INLINE void load_fragment(u32 (&fragment)[4], int step) const {
        const u32 row = shared_address(numbers) + 256 * step + 16 * (threadIdx.x % 16);
        u32 bytes[2];
        ldmatrix_x2<TRANSPOSED>(bytes, row);
        // Each register's even bytes, and then its odd ones, are widened to 16 bits.
        UNROLL
        for (int i = 0; i < 4; i++) {
            fragment[i] = __byte_perm(bytes[i % 2], 0, 0x4240 + i / 2 * 0x101);
        }
    }
};
using KvVectors = Int8Vectors;
#else
using KvVectors = F16Vectors<16>;
#endif

// 16 positions of one KV head.
struct KvBlock {
#if VALUES_ARE_KEYS
    union {
        KvVectors keys;
        KvVectors values;
    };
#else
    KvVectors keys;
    KvVectors values;
#endif
    // The stored numbers are always finite. If a key or its value was not, the key's scale is NaN.
    float key_scales[16];
    // The base-2 logarithms of the values' scales.
    float value_exponents[16];
};

// Looks a position of one KV head up in the span's block table.
INLINE KvBlock* find_kv_block(const KvCache& kv_cache, const Batch& batch, const Span& span, u32 kv_head,
                              u32 position) {
    const u32* block_table = batch.words + (kv_cache.windowed ? span.window_block_table : span.block_table);
    u8* page = ((u8* const*)block_table)[position / PAGE_TOKENS];
    __builtin_assume(__isGlobal(page));
    return (KvBlock*)(page + kv_cache.start) + kv_head * (PAGE_TOKENS / 16) + position % PAGE_TOKENS / 16;
}
