// The second half of LoRA: multiplies what `shrink.cu` left by each row's own `up`. The results are the addends of the
// matmuls that follow, and are zeros for a row with no adapter.
//
// Grid: x runs over blocks of at most 32 rows, y over a side's columns, and z over sides.
// Order: the ranks in turn. They come in passes of 16, between which the sums wait in the output.

#include "common/math.cuh"
#include "common/pdl.cuh"
#include "lora/adapters.cuh"

constexpr int THREAD_COLUMNS = 4;
static_assert(THREADS == 4 * 32, "each of 32 rows needs four threads to load its 16 ranks");

// Adds the dot product of `x` with four f16 weights to `sum`.
INLINE float dot_four(const float4& x, u32 low_pair, u32 high_pair, float sum) {
    const float w3 = unpack_half(high_pair, 1);
    const float w2 = unpack_half(high_pair, 0);
    const float w1 = unpack_half(low_pair, 1);
    const float w0 = unpack_half(low_pair, 0);
    return fmaf(x.w, w3, fmaf(x.z, w2, fmaf(x.y, w1, fmaf(x.x, w0, sum))));
}

KERNEL(THREADS, BLOCKS_PER_SM) {
    const Side& side = args.sides[blockIdx.z];
    const u32 first_row = blockIdx.x * args.block_rows;
    const u32 first_column = blockIdx.y * THREAD_COLUMNS * THREADS;
    if (first_row >= total_rows(args) || first_column >= side.rows) {
        return;
    }
    const u32 row_count = min(args.block_rows, total_rows(args) - first_row);
    // In a MoE layer the adapters depend on the router. Otherwise they can be loaded before the PDL wait.
    if (args.route) {
        pdl_wait_and_trigger(args.batch);
    }
    // Lane n looks up the adapter of the block's row n, and the other lanes get it by shuffles.
    const Adapter adapter = threadIdx.x % 32 < row_count ? adapter_of(args, first_row + threadIdx.x % 32) : Adapter{};
    auto column = [&](int i) { return first_column + i * THREADS + threadIdx.x; };
    // The 16 inputs of each row for this pass.
    float4(*inputs)[4] = (float4(*)[4])shared;

    for (u32 first_rank = 0; first_rank < args.rank; first_rank += 16) {
        // The weights stay in registers for as long as the rows have the same adapter. No address is 1.
        uint4 weights[THREAD_COLUMNS][2];
        u64 loaded_up = 1;
        // Returns the ranks that the row has from `first_rank` on.
        auto load_weights = [&](u32 row) {
            const u64 up = __shfl_sync(FULL_WARP, (u64)adapter.up, row);
            const int ranks = __shfl_sync(FULL_WARP, adapter.rank, row) - first_rank;
            if (up != loaded_up) {
                UNROLL
                for (int i = 0; i < THREAD_COLUMNS; i++) {
                    UNROLL
                    for (int half = 0; half < 2; half++) {
                        weights[i][half] = 8 * half < ranks
                                               ? __ldg((const uint4*)up + (first_rank / 8 + half) * side.rows
                                                       + min(column(i), side.rows - 1))
                                               : uint4{};
                    }
                }
            }
            loaded_up = up;
            return ranks;
        };
        load_weights(0);

        // The other rows' weights are prefetched. Each thread takes a cache line, which is 8 columns of 8 ranks.
        for (u32 row = 1; row < row_count; row++) {
            const u64 up = __shfl_sync(FULL_WARP, (u64)adapter.up, row);
            const u64 previous_up = __shfl_sync(FULL_WARP, (u64)adapter.up, row - 1);
            const u32 rank_group = first_rank / 8 + threadIdx.x / 64;
            const u32 line_column = first_column + threadIdx.x % 64 * 8;
            if (8 * rank_group < __shfl_sync(FULL_WARP, adapter.rank, row) && up != previous_up
                && line_column < side.rows) {
                prefetch_to_l2((const uint4*)up + rank_group * side.rows + line_column);
            }
        }

        if (first_rank == 0 && !args.route) {
            pdl_wait_and_trigger(args.batch);
        }
        if (first_rank > 0) {
            __syncthreads();
        }
        const u32 input_row = threadIdx.x / 4;
        const u32 input_rank = first_rank + threadIdx.x % 4 * 4;
        const bool has_input = input_rank < __shfl_sync(FULL_WARP, adapter.rank, input_row);
        inputs[input_row][threadIdx.x % 4] =
            has_input ? *(const float4*)(shrunk_row(args, first_row + input_row) + input_rank) : float4{};
        __syncthreads();

        for (u32 row = 0; row < row_count; row++) {
            if (load_weights(row) <= 0 && first_rank > 0) {
                continue;
            }
            float* out = side.out + (u64)(first_row + row) * side.rows;
            float sums[THREAD_COLUMNS];
            UNROLL
            for (int i = 0; i < THREAD_COLUMNS; i++) {
                sums[i] = first_rank > 0 && column(i) < side.rows ? out[column(i)] : 0;
            }
            UNROLL
            for (int vector = 0; vector < 4; vector++) {
                const float4 x = inputs[row][vector];
                UNROLL
                for (int i = 0; i < THREAD_COLUMNS; i++) {
                    const uint4& eight = weights[i][vector / 2];
                    sums[i] = dot_four(x, vector % 2 ? eight.z : eight.x, vector % 2 ? eight.w : eight.y, sums[i]);
                }
            }
            UNROLL
            for (int i = 0; i < THREAD_COLUMNS; i++) {
                if (column(i) < side.rows) {
                    out[column(i)] = sums[i];
                }
            }
        }
    }
}
