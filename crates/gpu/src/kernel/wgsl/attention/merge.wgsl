// Merges the results of the segments that the splits of `attention.wgsl` left.
//
// Layout: see `segments.wgsl`.
// Grid: x runs over rows, and y over query heads. A thread takes every THREADS-th dimension.
// Order: the segments in turn.

#include "attention/segments.wgsl"
#include "attention/sparse.wgsl"
#include "common/batch.wgsl"

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let row = block.x;
    let query_head = block.y;
    if row >= count_of(COUNT_OF_TOKENS) {
        return;
    }
    let position = last_seen_index(row_at(row).position);
    let segment_count = position / SEGMENT_KEYS + 1u - first_visible(position) / SEGMENT_KEYS;
    for (var dim = thread; dim < HEAD_DIM; dim += THREADS) {
        var merged = SoftmaxState(0.0, LOWEST_SCORE, 0.0);
        for (var first_segment = 0u; first_segment < segment_count; first_segment += 8u) {
            // The loads of eight segments come first, so that they are in flight together.
            #for i 8
                let partial_$i = partial_start(row, query_head, min(first_segment + $i, segment_count - 1u));
                let segment_$i = SoftmaxState(
                    load_float(args.partials, partial_$i + dim),
                    load_float(args.partials, partial_$i + PADDED_DIM),
                    load_float(args.partials, partial_$i + PADDED_DIM + 1u),
                );
            #end
            #for i 8
                if first_segment + $i < segment_count {
                    merged = merge_softmax(merged, segment_$i);
                }
            #end
        }
        store_output(row, query_head, dim, merged);
    }
}
