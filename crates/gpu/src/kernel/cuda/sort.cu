// Gives routed rows their slots: each expert's rows fill whole blocks of `block_slots` slots. Grid: one block.
// The order within an expert is left to chance, since no row's result depends on its slot.

KERNEL(THREADS, 1) {
    u32 *counts = (u32*)shared, *next = counts + a.expert_count;
    const u32 rows = count_of(a.batch, a.count_index) * a.top_k;
    for (u32 e = threadIdx.x; e < a.expert_count; e += THREADS) counts[e] = 0;
    await_inputs(a.batch);
    for (u32 slot = threadIdx.x; slot < a.blocks * a.block_slots; slot += THREADS) a.sorted[slot] = NONE;
    for (u32 block = threadIdx.x; block < a.blocks; block += THREADS) a.experts[block] = NONE;
    auto expert = [&](u32 row) { return (u32)a.route[row / a.top_k * 2 * a.top_k + row % a.top_k]; };
    __syncthreads();
    for (u32 row = threadIdx.x; row < rows; row += THREADS) atomicAdd(counts + expert(row), 1);
    __syncthreads();
    for (u32 e = threadIdx.x; e < a.expert_count; e += THREADS) {
        u32 first = 0;
        for (u32 before = 0; before < e; before++) first += (counts[before] + a.block_slots - 1) >> (31 - __clz(a.block_slots));
        next[e] = first * a.block_slots;
        for (u32 block = 0; block * a.block_slots < counts[e]; block++) a.experts[first + block] = e;
    }
    __syncthreads();
    for (u32 row = threadIdx.x; row < rows; row += THREADS) a.sorted[atomicAdd(next + expert(row), 1)] = row;
}
