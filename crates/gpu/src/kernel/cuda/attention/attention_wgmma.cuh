// The two matmuls of `attention.cu` with USES_WGMMA. The four warps of a warpgroup multiply their 64 queries together,
// so that each key is read from shared memory once for all of them. Their accumulators are laid out as those of `mma`.

#include "attention/kv_cache.cuh"
#include "common/cp_async.cuh"
#include "common/hopper.cuh"

#if USES_WGMMA
using WarpgroupVectors = F16Vectors<64>;
// The bytes from 8 vectors to the next 8, and from 8 dimensions to the next 8.
constexpr u32 VECTOR_STRIDE = 128;
constexpr u32 DIMENSION_STRIDE = 1024;

// A page's four `KvBlock`s, whose vectors are interleaved so that they have one stride.
struct Tile {
#if VALUES_ARE_KEYS
    union {
        WarpgroupVectors keys;
        WarpgroupVectors values;
    };
#else
    WarpgroupVectors keys;
    WarpgroupVectors values;
#endif
    struct {
        float key_scales[16];
        float value_exponents[16];
    } blocks[4];

    // The whole block starts copying it. A `KvBlock` is rows of 16 pieces of 16 bytes, and then its scales.
    INLINE void fetch(const KvBlock* source) {
        constexpr u32 ROWS = (VALUES_ARE_KEYS ? 1 : 2) * PADDED_DIM / 8;
        const u32 first_row = threadIdx.x / 64;
        const u8* piece = (const u8*)(source + threadIdx.x / 16 % 4) + 256 * first_row + threadIdx.x % 16 * 16;
        UNROLL
        for (u32 row = 0; row < ROWS; row += THREADS / 64) {
            if (row + THREADS / 64 <= ROWS || row + first_row < ROWS) {
                cp_async_16(shared_address(this) + DIMENSION_STRIDE * row + 16 * threadIdx.x, piece + 256 * row);
            }
        }
        if (threadIdx.x < 32) {
            cp_async_16(shared_address(blocks) + 16 * threadIdx.x,
                        (const u8*)(source + threadIdx.x / 8) + 256 * ROWS + threadIdx.x % 8 * 16);
        }
    }
};

template <class T, int COUNT>
INLINE void pin_registers(T (&registers)[COUNT][4]) {
    UNROLL
    for (int i = 0; i < 4 * COUNT; i++) {
        pin_register(registers[i / 4][i % 4]);
    }
}

template <int COUNT>
INLINE void wait_for_sums(float (&sums)[COUNT][4]) {
    wgmma_wait();
    pin_registers(sums);
}

// Starts adding Q · Kᵀ to the scores, which must then be waited for.
INLINE void start_adding_scores(float (&scores)[8][4], const WarpgroupVectors& queries, const Tile& tile) {
    const u64 a = unswizzled_wgmma_descriptor(&queries, DIMENSION_STRIDE, VECTOR_STRIDE);
    const u64 b = unswizzled_wgmma_descriptor(&tile.keys, DIMENSION_STRIDE, VECTOR_STRIDE);
    pin_registers(scores);
    wgmma_fence();
    UNROLL
    for (int step = 0; step < PADDED_DIM / 16; step++) {
        const u32 offset = 2 * step * DIMENSION_STRIDE / 16;
        WGMMA_SCORES(scores, a + offset, b + offset);
    }
    wgmma_commit();
}

// Adds P · V to the sums of the dimensions from `first_dimension` on. One instruction takes WGMMA_DIMS of them.
template <int ACCUMULATORS>
INLINE void add_values(float (&sums)[ACCUMULATORS][4], u32 (&weights)[4][4], const Tile& tile, u32 first_dimension) {
    const u64 b =
        unswizzled_wgmma_descriptor(tile.values.numbers[first_dimension / 8], VECTOR_STRIDE, DIMENSION_STRIDE);
    pin_registers(sums);
    pin_registers(weights);
    wgmma_fence();
    UNROLL
    for (int step = 0; step < 4; step++) {
        UNROLL
        for (int first = 0; first < ACCUMULATORS; first += WGMMA_DIMS / 8) {
            WGMMA_VALUES((sums + first), weights[step], b + (2 * step * VECTOR_STRIDE + first * DIMENSION_STRIDE) / 16);
        }
    }
    wgmma_commit();
    wait_for_sums(sums);
}
#endif
