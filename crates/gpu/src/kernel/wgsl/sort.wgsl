// Gives routed rows their slots: each expert's rows fill whole blocks of `block_slots` slots. Grid: one block.
// The order within an expert is left to chance, since no row's result depends on its slot.

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
var<workgroup> next: array<atomic<u32>, EXPERTS>;

fn expert_of(row: u32) -> u32 { return u32(float_at(a.route, row / a.top_k * 2u * a.top_k + row % a.top_k)); }

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32) {
    let rows = count_of(a.count_index) * a.top_k;
    for (var e = thread; e < EXPERTS; e += THREADS) { atomicStore(&counts[e], 0u); }
    for (var slot = thread; slot < a.blocks * a.block_slots; slot += THREADS) { memory[a.sorted.x / 4u + slot] = NONE; }
    for (var block = thread; block < a.blocks; block += THREADS) { memory[a.experts.x / 4u + block] = NONE; }
    workgroupBarrier();
    storageBarrier();
    for (var row = thread; row < rows; row += THREADS) { atomicAdd(&counts[expert_of(row)], 1u); }
    workgroupBarrier();
    for (var e = thread; e < EXPERTS; e += THREADS) {
        var first = 0u;
        for (var before = 0u; before < e; before++) { first += (atomicLoad(&counts[before]) + a.block_slots - 1u) >> firstLeadingBit(a.block_slots); }
        atomicStore(&next[e], first * a.block_slots);
        for (var block = 0u; block * a.block_slots < atomicLoad(&counts[e]); block++) { memory[a.experts.x / 4u + first + block] = e; }
    }
    workgroupBarrier();
    for (var row = thread; row < rows; row += THREADS) { memory[a.sorted.x / 4u + atomicAdd(&next[expert_of(row)], 1u)] = row; }
}
