// Normalises rows and writes them as the operand of `gemm.cu`. Grid: a block a slot.

struct Args {
    Frame frame;
    const float* x;
    const u32* sorted;  // with a route: the output row of each slot
    u8* operand;
    Slot* slots;
    u32 width, of_outputs;
    u32 copies;  // the output rows that read one input row
    Norm norm;
    // After `shrink.cu`, which lets it start only when their common input is ready, it runs beside that.
    u32 beside;
};

KERNEL(THREADS, 1) {
    InputRow<HELD> x, gain;
    if (NORM != NO_NORM) gain.load(a.norm.gain, a.width);
    const u32 slot = blockIdx.x, count = a.frame.count(a.of_outputs);
    if (a.beside) release_next_kernel(); else await_inputs(a.frame);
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
    if (a.beside && slot == 0) await_inputs(a.frame);
}
