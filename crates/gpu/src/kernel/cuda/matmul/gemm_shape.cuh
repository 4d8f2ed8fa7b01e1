// The sizes that follow from the constants of `gemm.cu`, and what a block keeps in shared memory.
//
// A warp's results are `mma` accumulators of 16 rows by 8 slots. Lane 4g + t holds slots 2t and 2t + 1 of rows g and
// g + 8, which `r` counts. `m` counts the warp's tiles.

#include "matmul/dequantize.cuh"
#include "matmul/gemm_operand.cuh"

using Weights = Matrix<Layout0>;
constexpr int WARPS = THREADS / 32;
constexpr int INPUTS = 1 + TWO_INPUTS;
// The accumulators of each tile, and of each warp.
constexpr int TILE_ACCUMULATORS = TOKENS / 8;
constexpr int WARP_ACCUMULATORS = WARP_TILES * TILE_ACCUMULATORS;
// A few LoRA addends are worth their registers: loaded before the main loop, they are there when the sums are.
constexpr bool EARLY_ADDENDS = HAS_LORA && !ROUTED && WARP_ACCUMULATORS <= 8;
// The block's activations for half of a chunk, which is 64 columns.
constexpr int HALF_CHUNK_BYTES = TOKENS * 128;

struct Shared {
    u8 activations[STAGES][2 * INPUTS][HALF_CHUNK_BYTES];
    u8 weights[WARPS][STAGES][WARP_TILES][Weights::STAGE_BYTES];
    // On Hopper, these barriers say that a stage of `activations` has arrived, and that all warps are done with it.
    u64 full[STAGES];
    u64 empty[STAGES];
};
// The table of a grid follows it.
static_assert(sizeof(Shared) + GRID_TABLE_BYTES <= SHARED_BYTES, "the host must allot all of the shared memory");
