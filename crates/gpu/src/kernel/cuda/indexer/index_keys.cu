// Stores each row's key for the indexer of sparse attention. A row that ends a block stores the mean of that block's
// keys in its place, after the norm and RoPE. It also normalises and rotates the queries.
//
// Grid: x runs over rows. The first along y takes the key, and any further ones a query head each.
// Order: a block's keys in turn. For the norm a thread sums its dimensions in turn, then the lanes are added, and then
// the warps.

#include "common/pdl.cuh"
#include "common/reduce.cuh"
#include "indexer/index_cache.cuh"

struct Shared {
    float scratch[32];
    float vector[HEAD_DIM];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host must allot all of the shared memory");

KERNEL(THREADS, 1) {
    Shared& memory = *(Shared*)shared;
    const u32 row_index = min(blockIdx.x, count_of(args.batch, COUNT_OF_TOKENS) - 1);
    const Row row = row_at(args.batch, row_index);
    const Span span = args.batch.spans[row.span];
    const bool is_key = blockIdx.y == 0;
    const HeadSource& source = args.sources[is_key ? 0 : 1];
    const u64 start = (is_key ? row_index : (u64)row_index * HEADS + blockIdx.y - 1) * HEAD_DIM;
    float* stored_key = (float*)find_index_key(args, span, row.position);
    // Where a dimension lies from the start of a stored key, and how far before that the previous position has it.
    auto offset_of = [](u32 dimension) { return dimension / 4 * 4 * PAGE_BLOCKS + dimension % 4; };
    constexpr u32 POSITION_STRIDE = HEAD_DIM * PAGE_BLOCKS;
    pdl_wait_and_trigger(args.batch);
    if (row_index != blockIdx.x) {
        return;
    }

    if (is_key && (row.position + 1) % BLOCK_LEN != 0) {
        for (u32 dimension = threadIdx.x; dimension < HEAD_DIM; dimension += THREADS) {
            stored_key[offset_of(dimension)] = source.x[start + dimension];
        }
        return;
    }

    float sum_of_squares = 0;
    for (u32 dimension = threadIdx.x; dimension < HEAD_DIM; dimension += THREADS) {
        float x = source.x[start + dimension];
        if (is_key) {
            // The keys of this step's rows may not have been stored yet.
            UNROLL
            for (u32 age = 1; age < BLOCK_LEN; age++) {
                x += row.position - age >= span.position ? source.x[start - age * HEAD_DIM + dimension]
                                                         : (stored_key - age * POSITION_STRIDE)[offset_of(dimension)];
            }
            x /= BLOCK_LEN;
        }
        sum_of_squares = fmaf(x, x, sum_of_squares);
        memory.vector[dimension] = x * source.norm.weight[dimension];
    }
    const float inverse_rms =
        rsqrtf(block_reduce_sum<THREADS>(sum_of_squares, memory.scratch) / HEAD_DIM + source.norm.epsilon);

    for (u32 dimension = threadIdx.x; dimension < HEAD_DIM; dimension += THREADS) {
        float x = memory.vector[dimension];
        if (dimension < 2 * ROPE_PAIRS) {
            const float2 cos_sin = source.cos_sin[row_index * ROPE_PAIRS + dimension % ROPE_PAIRS];
            const float partner =
                dimension < ROPE_PAIRS ? -memory.vector[dimension + ROPE_PAIRS] : memory.vector[dimension - ROPE_PAIRS];
            x = fmaf(x, cos_sin.x, partner * cos_sin.y);
        }
        (is_key ? stored_key[offset_of(dimension)] : args.queries[start + dimension]) = x * inverse_rms;
    }
}
