// What `shrink.cu` left, times the LoRAs' `up`: the addends of a stack's products, which are zeros for a row with none.
// Grid: x runs over blocks of at most 32 rows, y over a side's columns, four a thread; z over sides. Order: by rank.

KERNEL(THREADS, RESIDENT) {
    const Side& side = a.sides[blockIdx.z];
    const u32 first = blockIdx.x * a.block_rows, first_column = blockIdx.y * 4 * THREADS;
    if (first >= all_rows(a) || first_column >= side.rows) return;
    const u32 count = min(a.block_rows, all_rows(a) - first);
    if (a.route) await_inputs(a.batch);
    // Each lane looks up one row's.
    const Adapter adapter = threadIdx.x % 32 < count ? adapter_of(a, first + threadIdx.x % 32) : Adapter{};
    auto column = [&](int i) { return first_column + i * THREADS + threadIdx.x; };
    float4 (*middle)[4] = (float4(*)[4])shared;
    for (u32 k = 0; k < a.rank; k += 16) {
        uint4 weights[4][2];
        u64 held = 1;
        // Returns how many of these 16 ranks the row has, or more.
        auto hold = [&](u32 row) {
            const u64 up = __shfl_sync(NONE, (u64)adapter.up, row);
            const int ranks = __shfl_sync(NONE, adapter.rank, row) - k;
            if (up != held) UNROLL for (int i = 0; i < 4; i++) UNROLL for (int h = 0; h < 2; h++)
                weights[i][h] = 8 * h < ranks ? __ldg((const uint4*)up + (k / 8 + h) * side.rows + min(column(i), side.rows - 1)) : uint4{};
            held = up;
            return ranks;
        };
        hold(0);
        for (u32 row = 1; row < count; row++) {
            const u64 up = __shfl_sync(NONE, (u64)adapter.up, row), before = __shfl_sync(NONE, (u64)adapter.up, row - 1);
            const u32 eighth = k / 8 + threadIdx.x / 64, own = first_column + threadIdx.x % 64 * 8;
            if (8 * eighth < __shfl_sync(NONE, adapter.rank, row) && up != before && own < side.rows) prefetch((const uint4*)up + eighth * side.rows + own);
        }
        if (k == 0 && !a.route) await_inputs(a.batch);
        if (k > 0) __syncthreads();
        const u32 row = threadIdx.x / 4, rank = k + threadIdx.x % 4 * 4;
        const bool real = rank < __shfl_sync(NONE, adapter.rank, row);
        middle[row][threadIdx.x % 4] = real ? *(const float4*)(middle_of(a, first + row) + rank) : float4{};
        __syncthreads();
        for (u32 row = 0; row < count; row++) {
            if (hold(row) <= 0 && k > 0) continue;
            float* out = side.out + (u64)(first + row) * side.rows;
            float sums[4];
            UNROLL for (int i = 0; i < 4; i++) sums[i] = k > 0 && column(i) < side.rows ? out[column(i)] : 0;
            UNROLL for (int quad = 0; quad < 4; quad++) {
                const float4 x = middle[row][quad];
                UNROLL for (int i = 0; i < 4; i++) {
                    const uint4& w = weights[i][quad / 2];
                    const u32 low = quad % 2 ? w.z : w.x, high = quad % 2 ? w.w : w.y;
                    sums[i] = fmaf(x.w, unpack(high, 1), fmaf(x.z, unpack(high, 0), fmaf(x.y, unpack(low, 1), fmaf(x.x, unpack(low, 0), sums[i]))));
                }
            }
            UNROLL for (int i = 0; i < 4; i++) if (column(i) < side.rows) out[column(i)] = sums[i];
        }
    }
}
static_assert(THREADS == 4 * 32, "");
