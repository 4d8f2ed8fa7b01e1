// Normalised rows times their LoRAs' `down`. Grid: x runs over blocks of rows, y over fours of the rank, z over sides.
// Order: a thread sums its columns in turn, then the lanes are added, then the warps.

KERNEL(THREADS, RESIDENT) {
    const u32 first = blockIdx.x * a.block_rows, end = min(first + a.block_rows, all_rows(a)), pitch = (a.width + 7) / 8 * 2;
    InputRow<HELD> x, gain;
    if (NORM != NO_NORM) gain.load(a.norm.weight, a.width);
    if (a.route) await_inputs(a.batch);
    uint2 weights[4][HELD];
    const uint4* held = nullptr;
    float* sums = (float*)shared + 96;
    for (u32 row = first; row < end; row++) {
        const Adapter adapter = adapter_of(a, row);
        const bool busy = 4 * blockIdx.y < adapter.rank;
        if (busy && adapter.down != held) {
            held = adapter.down;
            UNROLL for (int k = 0; k < 4; k++) UNROLL for (int i = 0; i < HELD; i++)
                weights[k][i] = x.column(i) < a.width ? __ldg((const uint2*)held + (4 * blockIdx.y + k) * pitch + x.column(i) / 4) : uint2{0, 0};
        }
        if (row == first && !a.route) await_inputs(a.batch);
        if (!busy) continue;
        x.load(a.x + (u64)(row / a.copies) * a.width, a.width);
        const float factor = x.condition(a.norm, gain, a.width, (float*)shared) * adapter.factor;
        UNROLL for (int k = 0; k < 4; k++) {
            float sum = 0;
            x.each([&](float& x, int i, int c) { sum = fmaf(x, unpack(c < 2 ? weights[k][i].x : weights[k][i].y, c % 2), sum); });
            sum = lanes_sum(sum);
            if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32 * 4 + k] = sum;
        }
        __syncthreads();
        float sum = 0;
        UNROLL for (int warp = 0; warp < THREADS / 32; warp++) sum += sums[4 * warp + threadIdx.x % 4];
        if (threadIdx.x < 4) middle_of(a, row)[4 * blockIdx.y + threadIdx.x] = sum * factor;
    }
}
