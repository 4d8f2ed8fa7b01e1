// Lists the KEPT_BLOCKS best blocks of keys of each row that has more, in ascending order. A tie goes to the earlier.
//
// Layout: see `index_cache.wgsl`.
// Grid: x runs over groups, and y over the rows of one. A radix select finds the worst score that is kept, a byte at a
// time, with a thread for each bin. Then each thread takes a run of the blocks of keys: it counts those that it keeps,
// and writes them after those of the threads before.

#include "indexer/index_cache.wgsl"

var<workgroup> bins: array<atomic<u32>, THREADS>;
// For each thread's run, the scores that are better than the worst that is kept, and those that equal it.
var<workgroup> run_counts: array<vec2<u32>, THREADS>;
// The bin in which a pass reaches its target, and how much of the target lies within that bin.
var<workgroup> found: vec2<u32>;

// No score is negative, so these integers have their order.
fn key_at(index: u32) -> u32 {
    return word(args.scores, index) << 1u;
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let group = find_group(block.x);
    let row_blocks = select(0u, (group.position + block.y + 1u) / BLOCK_LEN, block.y < group.row_count);
    let whole_blocks = as_uniform(thread, row_blocks);
    if whole_blocks <= KEPT_BLOCKS {
        return;
    }
    let start = (block.x * GROUP_ROWS + block.y) * args.max_blocks;

    // The worst kept key's bytes so far, and how many are still to be kept among the keys that begin with them.
    var worst_key = 0u;
    var remaining = KEPT_BLOCKS;
    for (var bytes_known = 0u; bytes_known < 4u; bytes_known++) {
        let shift = 24u - 8u * bytes_known;
        atomicStore(&bins[thread], 0u);
        workgroupBarrier();
        for (var scored = thread; scored < whole_blocks; scored += THREADS) {
            let leading_bytes = key_at(start + scored) >> shift;
            if leading_bytes >> 8u == worst_key {
                atomicAdd(&bins[leading_bytes % THREADS], 1u);
            }
        }
        workgroupBarrier();
        var better = 0u;
        for (var bin = thread + 1u; bin < THREADS; bin++) {
            better += atomicLoad(&bins[bin]);
        }
        if better < remaining && remaining <= better + atomicLoad(&bins[thread]) {
            found = vec2(thread, remaining - better);
        }
        workgroupBarrier();
        worst_key = worst_key * THREADS + found.x;
        remaining = found.y;
    }

    let run_len = div_ceil(whole_blocks, THREADS);
    let run_end = min((thread + 1u) * run_len, whole_blocks);
    var counts = vec2<u32>();
    for (var scored = thread * run_len; scored < run_end; scored++) {
        let key = key_at(start + scored);
        counts += vec2(u32(key > worst_key), u32(key == worst_key));
    }
    run_counts[thread] = counts;
    workgroupBarrier();

    var before = vec2<u32>();
    for (var earlier = 0u; earlier < thread; earlier++) {
        before += run_counts[earlier];
    }
    let selection = (group.first_row + block.y) * KEPT_BLOCKS;
    for (var scored = thread * run_len; scored < run_end; scored++) {
        let key = key_at(start + scored);
        if key > worst_key || (key == worst_key && before.y < remaining) {
            store_float(args.out, selection + before.x + min(before.y, remaining), f32(scored));
        }
        before += vec2(u32(key > worst_key), u32(key == worst_key));
    }
}
