// Sums and maxima over the threads of a block, all of which must call them and get the result.
//
// Order: each of the first 16 threads takes every 16th thread's number in turn, and then those 16 are taken in turn.

// A word for each thread, and then one for each of the 16 partial results.
var<workgroup> reduce_scratch: array<u32, THREADS + 16u>;

// Operation 0 adds the floats that have these bits.
fn reduce_operation_0(x: u32, y: u32) -> u32 {
    return bitcast<u32>(bitcast<f32>(x) + bitcast<f32>(y));
}

// Operation 1 takes the greater integer.
fn reduce_operation_1(x: u32, y: u32) -> u32 {
    return max(x, y);
}

// WGSL has no generics, so the reduction is written out for each operation.
#for operation 2
    fn block_reduce_$operation(thread: u32, x: u32) -> u32 {
        reduce_scratch[thread] = x;
        workgroupBarrier();
        if thread < 16u {
            var partial = x;
            for (var i = 16u; i < THREADS; i += 16u) {
                partial = reduce_operation_$operation(partial, reduce_scratch[thread + i]);
            }
            reduce_scratch[THREADS + thread] = partial;
        }
        workgroupBarrier();
        var result = reduce_scratch[THREADS];
        for (var i = 1u; i < 16u; i++) {
            result = reduce_operation_$operation(result, reduce_scratch[THREADS + i]);
        }
        return result;
    }
#end

fn block_reduce_sum(thread: u32, x: f32) -> f32 {
    return bitcast<f32>(block_reduce_0(thread, bitcast<u32>(x)));
}

fn block_reduce_max(thread: u32, x: u32) -> u32 {
    return block_reduce_1(thread, x);
}
