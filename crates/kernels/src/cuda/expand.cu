// What `shrink.cu` left, times the LoRAs' `up`: the addends of a stack's products, which are zeros for a row with none.
// Grid: x runs over blocks of at most 32 rows, y over a side's columns, a thread each; z over sides. Order: by rank.

KERNEL(THREADS, 1) {
    const Side& side = a.sides[blockIdx.z];
    const u32 first = blockIdx.x * a.rows, column = blockIdx.y * THREADS + threadIdx.x, own = min(column, side.rows - 1);
    if (first >= all_rows(a) || blockIdx.y * THREADS >= side.rows) return;
    const u32 count = min(a.rows, all_rows(a) - first);
    if (a.route) await_inputs(a.frame);
    // Each lane looks up one row's.
    const Adapter adapter = threadIdx.x % 32 < count ? adapter_of(a, first + threadIdx.x % 32) : Adapter{};
    for (u32 start = 0; start < count; start += 4) {
        const uint4* ups[4];
        u32 ranks[4];
        UNROLL for (int i = 0; i < 4; i++) {
            ups[i] = (const uint4*)__shfl_sync(NONE, (u64)adapter.up, start + i) + own;
            ranks[i] = __shfl_sync(NONE, adapter.rank, start + i);
        }
        float sums[4] = {};
        for (u32 k = 0; k < a.rank; k += 16) {
            uint4 weights[4][2];
            UNROLL for (int i = 0; i < 4; i++) UNROLL for (int h = 0; h < 2; h++)
                if (k + 8 * h < ranks[i]) weights[i][h] = __ldg(ups[i] + (k / 8 + h) * side.rows);
            if (start + k == 0 && !a.route) await_inputs(a.frame);
            UNROLL for (int i = 0; i < 4; i++) UNROLL for (int h = 0; h < 2; h++) {
                const bool real = k + 8 * h < ranks[i];
                const float4* middle = (const float4*)(middle_of(a, first + start + i) + k + 8 * h);
                const float4 low = real ? middle[0] : float4{}, high = real ? middle[1] : float4{};
                const float x[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
                const u32 pairs[4] = {weights[i][h].x, weights[i][h].y, weights[i][h].z, weights[i][h].w};
                UNROLL for (int c = 0; c < 8; c++) sums[i] = fmaf(x[c], unpack(real ? pairs[c / 2] : 0, c % 2), sums[i]);
            }
        }
        UNROLL for (int i = 0; i < 4; i++) if (start + i < count && column < side.rows) side.out[(u64)(first + start + i) * side.rows + column] = sums[i];
    }
}
