// The sizes that follow from the constants of `attention.cu`, and what a block keeps in shared memory.

#include "attention/attention_wgmma.cuh"
#include "attention/kv_cache.cuh"

// The queries that one instruction multiplies.
constexpr int MMA_QUERIES = USES_WGMMA ? 64 : 16;
// The `KvBlock`s in a tile, and those of them that one warp takes.
constexpr int TILE_KV_BLOCKS = TILE_KEYS / 16;
constexpr int WARP_KV_BLOCKS = TILE_KV_BLOCKS / KEY_WARPS;
// A query's result is so many pieces of four dimensions.
constexpr int RESULT_PIECES = PADDED_DIM / 4;
// The dimensions of the results that one warp sums.
constexpr int WARP_DIMS = PADDED_DIM / VALUE_WARPS;
// Whether the warps hand their results on through shared memory, to be merged with those of other keys.
constexpr bool MERGES = QUERY_WARPS == 1 && KEY_WARPS * VALUE_WARPS > 1;
// With MERGES: the most queries of a block, and the pieces of their results that each thread merges.
constexpr int MERGED_QUERIES = DECODING ? constexpr_min(GQA_GROUP, BLOCK_QUERIES) : 16;
constexpr int THREAD_PIECES = MERGES ? div_ceil(MERGED_QUERIES * RESULT_PIECES, THREADS) : 1;
// Whether the stage of the tile before is refilled while `wgmma` finds a tile's scores, and not when that tile ends.
constexpr bool REFILLS_LATE = USES_WGMMA && STAGES > 1;
// The greatest score before any key is seen. It is finite, so that subtracting it from itself gives 0.
constexpr float NO_MAX_SCORE = -1e30f;

#if !USES_WGMMA
struct Tile {
    KvBlock blocks[TILE_KV_BLOCKS];
};
#endif

struct Shared {
    union {
        Tile tiles[STAGES];
        // With MERGES: each key warp's result for each query, followed by its greatest score and its softmax sum.
        float4 results[KEY_WARPS][MERGES ? 16 : 1][RESULT_PIECES + 1];
    };
    F16Vectors<MMA_QUERIES> queries[div_ceil(BLOCK_QUERIES, MMA_QUERIES)];
    float query_scales[BLOCK_QUERIES];
    // When decoding: the row's key and value, encoded as in the KV cache.
    u16 new_kv[2][PADDED_DIM];
    // That key's scale and that value's exponent. Each is NaN if its vector is not finite.
    float new_kv_scales[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host must allot all of the shared memory");
