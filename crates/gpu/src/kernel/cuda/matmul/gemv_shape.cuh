// How `gemv.cu` divides a part among blocks, warps and threads, and what a block keeps in shared memory.
//
// The host sizes the shared memory for the largest part, with these constants:
//   STREAMING_WARPS  the warps that fetch and multiply weights, each with a ring of RING_BYTES
//   MAX_BLOCK_TILES  the most tiles of a block, counting both matrices of a pair
//   PARTIAL_SUMS     the most partial sums of a tile that a block's warps leave
//   INPUT_CHUNKS     the chunks of one token's input, with any column factors
//   INPUT_GROUPS     the `ActivationGroup`s of that input
//   GRID_TABLE_BYTES the largest table among the layouts' grids
// MAX_FETCH_BYTES limits how many small chunks are fetched together.

#include "matmul/integer_dot.cuh"
#include "matmul/weight_ring.cuh"

// One token's activations.
struct __align__(16) GemvInput {
    // Each chunk is 128 f16 numbers, or their digits. A pair of matrices has two inputs if they differ, or if column
    // factors are multiplied into them. When dequantising, the first token has the column factors before its input.
    u8 chunks[INPUT_CHUNKS][256];
    // When dequantising, this is padding that puts the tokens in different banks.
    ActivationGroup groups[INPUT_GROUPS];
    float scratch[NORM_SCRATCH_WORDS];
};

struct Shared {
    u8 rings[STREAMING_WARPS][RING_BYTES];
    // A block's tiles are those of the first matrix and then, in a pair, those of the second.
    RowHeader headers[MAX_BLOCK_TILES][16];
    // The sums that warp w has of the block's tile i are at i + w. If DETERMINISTIC, each segment has an entry.
    float partial_sums[PARTIAL_SUMS][TOKENS][16];
    GemvInput inputs[TOKENS];
};
// The table of a grid follows it, and then the vectors that the warps exchange for a Hadamard transform.
constexpr u32 EXCHANGE_START = sizeof(Shared) + GRID_TABLE_BYTES;
static_assert(EXCHANGE_START + (HADAMARD_LEN ? 32 * THREADS : 0) <= SHARED_BYTES,
              "the host must allot all of the shared memory");

// The chunks that a warp takes in one unrolled step. It is the most, up to `max_step`, that divides a tile's `chunks`
// and lengthens the warps' runs by no more than an eighth.
constexpr u32 choose_step(u32 max_step, u32 chunks, u32 tiles, u32 warps) {
    u32 step = max_step;
    while (
        step > 1
        && (chunks % step || 8 * step * div_ceil(tiles * chunks / step, warps) > 9 * div_ceil(tiles * chunks, warps))) {
        step--;
    }
    return step;
}

// All that follows from a part's layout and shape. With K_SLICES, PART_COLS is the width of one slice.
template <class L, u32 PART_ROWS, u32 PART_COLS, u32 IS_PAIR, u32 PART_BLOCKS>
struct GemvShape {
    using Layout = L;
    static constexpr u32 ROWS = PART_ROWS;
    static constexpr u32 COLS = PART_COLS;
    static constexpr u32 PAIRED = IS_PAIR;
    static constexpr u32 BLOCKS = PART_BLOCKS;
    // Whether it takes the path of `integer_dot.cuh`.
    static constexpr bool INTEGER = !DEQUANTIZE && L::SCALES != SCALES_FLOATS && !L::FLOAT_CODES;

    static constexpr u32 TILES = div_ceil(ROWS, 16);
    static constexpr u32 TILE_CHUNKS = div_ceil(COLS, 128);
    static constexpr int CHUNK_BYTES = Matrix<L>::CHUNK_BYTES;
    static constexpr u32 TILE_BYTES = TILE_CHUNKS * CHUNK_BYTES;
    // The most tiles that a block has of each matrix, and the warps that share them.
    static constexpr u32 BLOCK_TILES = div_ceil(TILES, BLOCKS);
    static constexpr u32 MATRIX_WARPS = STREAMING_WARPS >> PAIRED;
    // If all of a block's weights fit the rings' memory, it loads them at once, which takes fewer instructions.
    static constexpr bool PRELOADS = !L::BIT_PLANES && BLOCK_TILES * TILE_BYTES << PAIRED <= sizeof(Shared::rings);

    static constexpr u32 MAX_FETCH_CHUNKS =
        constexpr_min(CHUNK_BYTES < MAX_FETCH_BYTES ? MAX_FETCH_BYTES : CHUNK_BYTES, RING_BYTES) / CHUNK_BYTES;
    static constexpr u32 STEP_CHUNKS =
        DETERMINISTIC ? 1 : choose_step(MAX_FETCH_CHUNKS, TILE_CHUNKS, BLOCK_TILES, MATRIX_WARPS);
    // Work is dealt to the warps in units, which are segments if DETERMINISTIC and otherwise steps.
    static constexpr u32 TILE_UNITS = DETERMINISTIC ? SEGMENTS : TILE_CHUNKS / STEP_CHUNKS;
    static constexpr u32 WARP_UNITS = div_ceil(BLOCK_TILES * TILE_UNITS, MATRIX_WARPS);
    static constexpr u32 WARP_CHUNKS = div_ceil(WARP_UNITS * TILE_CHUNKS, TILE_UNITS);

    // The most warps whose runs touch one tile. If each tile is whole runs, all tiles have so many.
    static constexpr bool RUNS_ALIGN = TILE_UNITS % WARP_UNITS == 0;
    static constexpr u32 TILE_WARPS = RUNS_ALIGN ? TILE_UNITS / WARP_UNITS : div_ceil(TILE_UNITS - 1, WARP_UNITS) + 1;

    // A stage of a warp's ring is whole steps.
    static constexpr u32 STAGE_CHUNKS = K_SLICES > 1 ? STEP_CHUNKS : MAX_FETCH_CHUNKS / STEP_CHUNKS * STEP_CHUNKS;
    static constexpr u32 STAGE_BYTES = STAGE_CHUNKS * CHUNK_BYTES;
    static constexpr u32 STAGES = PRELOADS ? 0 : RING_BYTES / STAGE_BYTES;
    // The groups of cp.async copies of weights that the prologue commits.
    static constexpr u32 WEIGHT_COPY_GROUPS = PRELOADS ? 1 : STAGES;

    // A warp's ring for chunks `begin` to `end`, which count from the block's first tile.
    INLINE static auto ring(const u8* buffers, const Matrix<L>& matrix, u32 first_tile, u32 slice_start, u32 begin,
                            u32 end) {
        if constexpr (L::BIT_PLANES) {
            static_assert(STAGE_CHUNKS == 1 && K_SLICES == 1 && BLOCK_TILES <= 32);
            return BitPlaneRing<L, STAGES, TILE_CHUNKS>(buffers, matrix, first_tile, begin, end);
        } else {
            return WeightRing<STAGE_BYTES, WEIGHT_COPY_GROUPS, TILE_BYTES, K_SLICES>(
                buffers, matrix.chunk(first_tile, slice_start), begin * CHUNK_BYTES, end * CHUNK_BYTES);
        }
    }

    // A warp gives the PDL trigger when so many of its chunks remain. The next kernel's first fetches are best placed
    // right after this one's last. But if some blocks have ended by then, two of its blocks share an SM. That costs a
    // pair, which is the longest GEMV, a tenth of its time; so the kernels that can come before one trigger earlier.
    static constexpr u32 TRIGGER_CHUNKS = STAGES * STAGE_CHUNKS + (PAIRED ? 0 : 2);

    // A part with few tiles prefetches early and far. It is a few rows of floats beside matrices of small codes, and
    // would otherwise end long after those.
    static constexpr bool PREFETCHES_EARLY = TILES <= 8;

    static constexpr u32 INPUT_WIDTH = COLS << (TWO_INPUTS & PAIRED);
    // The chunk of a `GemvInput` at which the input begins, and the chunks from there to the second matrix's input.
    static constexpr u32 INPUT_START = DEQUANTIZE && L::COLUMN_FACTORS ? TILE_CHUNKS << PAIRED : 0;
    static constexpr u32 SECOND_INPUT = PAIRED && (TWO_INPUTS || (L::COLUMN_FACTORS && !DEQUANTIZE)) ? TILE_CHUNKS : 0;
    static_assert(!INTEGER || 4 * IntegerDot<L>::SUBGROUPS * (SECOND_INPUT + TILE_CHUNKS) <= INPUT_GROUPS,
                  "the host must allot all of the input's groups");
    // A thread's share of the input: so many rounds on the integer path, and otherwise such a row.
    static constexpr int ROUNDS = div_ceil(INPUT_WIDTH, 8 * THREADS);
    using FloatRow = InputRow<div_ceil(TOKENS* INPUT_WIDTH, 4 * THREADS), THREADS / TOKENS>;
};
