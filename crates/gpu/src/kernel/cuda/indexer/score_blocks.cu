// Scores the whole blocks of keys for a group of rows: the sum over the query heads of `relu(query · key)`.
//
// Grid: x runs over groups. The threads along y take the blocks of keys in turn, and each multiplies its key by all of
// the group's queries.
// Order: the dimensions in turn, and then the heads. That does not depend on the batch.

#include "common/pdl.cuh"
#include "indexer/index_cache.cuh"

// The vectors of a key whose loads are in flight together. Few sums leave registers for many.
constexpr int LOADED_VECTORS = GROUP_ROWS * HEADS <= 16 ? 16 : 4;

KERNEL(THREADS, 1) {
    const Span group = find_group(args, blockIdx.x);
    const u32 whole_blocks = (group.position + group.row_count) / BLOCK_LEN;
    pdl_wait_and_trigger(args.batch);
    if (group.row_count == 0 || whole_blocks <= KEPT_BLOCKS) {
        return;
    }

    // A row that the group lacks repeats its last one.
    const float4* queries[GROUP_ROWS];
    UNROLL
    for (u32 row = 0; row < GROUP_ROWS; row++) {
        const u64 step_row = group.first_row + min(row, group.row_count - 1);
        queries[row] = (const float4*)args.queries + step_row * HEADS * HEAD_VECTORS;
    }

    for (u32 block = blockIdx.y * THREADS + threadIdx.x; block < whole_blocks; block += gridDim.y * THREADS) {
        const float4* key = find_index_key(args, group, (block + 1) * BLOCK_LEN - 1);
        float dots[GROUP_ROWS][HEADS] = {};
        UNROLL_BY(1)
        for (u32 first = 0; first < HEAD_VECTORS; first += LOADED_VECTORS) {
            auto exists = [&](int i) { return HEAD_VECTORS % LOADED_VECTORS == 0 || first + i < HEAD_VECTORS; };
            float4 k[LOADED_VECTORS];
            UNROLL
            for (int i = 0; i < LOADED_VECTORS; i++) {
                k[i] = key[(exists(i) ? first + i : 0) * PAGE_BLOCKS];
            }
            UNROLL
            for (int i = 0; i < LOADED_VECTORS; i++) {
                UNROLL
                for (int query = 0; query < GROUP_ROWS * HEADS; query++) {
                    if (exists(i)) {
                        const float4 q = queries[query / HEADS][query % HEADS * HEAD_VECTORS + first + i];
                        float& dot = dots[query / HEADS][query % HEADS];
                        dot = fmaf(q.w, k[i].w, fmaf(q.z, k[i].z, fmaf(q.y, k[i].y, fmaf(q.x, k[i].x, dot))));
                    }
                }
            }
        }
        UNROLL
        for (int row = 0; row < GROUP_ROWS; row++) {
            float score = 0;
            UNROLL
            for (int head = 0; head < HEADS; head++) {
                score += fmaxf(dots[row][head], 0.0f);
            }
            args.scores[((u64)blockIdx.x * GROUP_ROWS + row) * args.max_blocks + block] = score;
        }
    }
}
