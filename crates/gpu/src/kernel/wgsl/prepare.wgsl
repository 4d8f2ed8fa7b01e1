// Normalises rows and writes them as the operand of `gemm.wgsl`. Grid: a block a slot.

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let slot = block.x;
    var row = select(NONE, slot, slot < count_of(a.count_index));
    if a.sorted.x != 0u { row = word(a.sorted, slot); }
    if thread == 0u { memory[a.slots.x / 4u + 2u * slot + 1u] = row; }
    if row == NONE { return; }
    let start = row / a.copies * a.width;
    let found = moments(thread, start, a.width);
    var peak = 0u;
    for (var c = 4u * thread; c < a.width; c += 4u * THREADS) {
        peak = max(peak, magnitude(normalize_four(read_four(a.x, start, c, a.width), found, c, a.width)));
    }
    // A power of two, so that scaling rounds nothing; a NaN stays one.
    peak = block_max(thread, peak);
    peak = select(peak & INFINITE, peak, peak >= INFINITE);
    if thread == 0u { put(a.slots, 2u * slot, bitcast<f32>(peak) / 16384.0); }
    for (var c = 4u * thread; c < blocks_of(a.width, 128u) * 128u; c += 4u * THREADS) {
        let x = normalize_four(read_four(a.x, start, c, a.width), found, c, a.width) * lift(peak, 16384.0);
        let at = a.operand.x / 4u + operand_index(a.width, slot, reordered(c)) / 2u;
        memory[at] = pack2x16float(x.xy);
        memory[at + 1u] = pack2x16float(x.zw);
    }
}
