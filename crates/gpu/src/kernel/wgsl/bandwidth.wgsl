// Only reads memory, so that the host can measure the memory bandwidth.
//
// Grid: a block for each 128 · THREADS bytes of the first bank.

#include "common/prelude.wgsl"

@group(0) @binding(3) var<storage, read> bank: array<vec4<u32>>;

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    var bits = vec4<u32>();
    #for i 8
        bits |= bank[(8u * block.x + $i) * THREADS + thread];
    #end
    // The bank is zero, so this never happens; but the compiler must keep the loads.
    if any(bits != vec4<u32>()) {
        heap[0] = 0u;
    }
}
