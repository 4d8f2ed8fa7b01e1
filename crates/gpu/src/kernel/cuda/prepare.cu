// Normalises rows and writes them as the operand of `gemm.cu`. Grid: a block a slot.

KERNEL(THREADS, 1) {
    InputRow<HELD> x, gain;
    if (NORM != NO_NORM) gain.load(a.norm.weight, a.width);
    const u32 slot = blockIdx.x, count = count_of(a.batch, a.count_index);
    if (a.after_shrink) release_next_kernel(); else await_inputs(a.batch);
    const u32 row = a.sorted ? a.sorted[slot] : slot < count ? slot : NONE;
    float factor = 0;
    if (row != NONE) {
        x.load(a.x + (u64)(row / a.copies) * a.width, a.width);
        factor = x.condition(a.norm, gain, a.width, (float*)shared);
        UNROLL for (int i = 0; i < HELD; i++) {
            if (x.column(i) / 128 * 128 >= a.width) break;
            // Lanes 8 apart trade halves, so that each writes 8 consecutive bytes.
            const uint2 own = x.halves(i);
            const bool odd = threadIdx.x & 8;
            const u32 traded = __shfl_xor_sync(NONE, odd ? own.x : own.y, 8);
            const u32 column = odd ? x.column(i) - 32 + 2 : x.column(i);
            *(uint2*)(a.operand + operand_offset(gridDim.x, slot, column)) = odd ? uint2{traded, own.y} : uint2{own.x, traded};
        }
    }
    if (threadIdx.x == 0) a.slots[slot] = {factor, row};
    if (a.after_shrink && slot == 0) await_inputs(a.batch);
}
