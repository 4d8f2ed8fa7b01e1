// Sums and maxima over a block, in a fixed order. Every thread must call them.

var<workgroup> reduced: array<u32, THREADS + 16u>;

#for which 2
fn reduce_$which(thread: u32, x: u32) -> u32 {
    reduced[thread] = x;
    workgroupBarrier();
    if thread < 16u {
        var own = x;
        for (var i = 16u; i < THREADS; i += 16u) { own = combine_$which(own, reduced[thread + i]); }
        reduced[THREADS + thread] = own;
    }
    workgroupBarrier();
    var whole = reduced[THREADS];
    for (var i = 1u; i < 16u; i++) { whole = combine_$which(whole, reduced[THREADS + i]); }
    return whole;
}
#end

fn combine_0(x: u32, y: u32) -> u32 { return bitcast<u32>(bitcast<f32>(x) + bitcast<f32>(y)); }
fn combine_1(x: u32, y: u32) -> u32 { return max(x, y); }
fn block_sum(thread: u32, x: f32) -> f32 { return bitcast<f32>(reduce_0(thread, bitcast<u32>(x))); }
fn block_max(thread: u32, x: u32) -> u32 { return reduce_1(thread, x); }

// Bits that order as the numbers do, and never 0.
fn rank_of(x: f32) -> u32 {
    let bits = select(bitcast<u32>(x), 0u, x == 0.0);
    return max(select(bits | 0x80000000u, ~bits, bits >> 31u == 1u), 1u);
}
