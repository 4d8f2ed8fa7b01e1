// Gives routed rows their slots: each expert's rows fill whole blocks of `size` slots. Grid: one block.
// The order within an expert is left to chance, since no row's result depends on its slot.

struct Args { Frame frame; const float* route; u32 *sorted, *experts; u32 top_k, of_outputs, expert_count, size, blocks; };

KERNEL(THREADS, 1) {
    u32 *counts = (u32*)shared, *next = counts + a.expert_count;
    const u32 rows = a.frame.count(a.of_outputs) * a.top_k;
    for (u32 e = threadIdx.x; e < a.expert_count; e += THREADS) counts[e] = 0;
    await_inputs(a.frame);
    for (u32 slot = threadIdx.x; slot < a.blocks * a.size; slot += THREADS) a.sorted[slot] = NONE;
    for (u32 block = threadIdx.x; block < a.blocks; block += THREADS) a.experts[block] = NONE;
    auto expert = [&](u32 row) { return (u32)a.route[row / a.top_k * 2 * a.top_k + row % a.top_k]; };
    __syncthreads();
    for (u32 row = threadIdx.x; row < rows; row += THREADS) atomicAdd(counts + expert(row), 1);
    __syncthreads();
    for (u32 e = threadIdx.x; e < a.expert_count; e += THREADS) {
        u32 first = 0;
        for (u32 before = 0; before < e; before++) first += (counts[before] + a.size - 1) >> (31 - __clz(a.size));
        next[e] = first * a.size;
        for (u32 block = 0; block * a.size < counts[e]; block++) a.experts[first + block] = e;
    }
    __syncthreads();
    for (u32 row = threadIdx.x; row < rows; row += THREADS) a.sorted[atomicAdd(next + expert(row), 1)] = row;
}
