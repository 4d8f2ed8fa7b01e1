// GEMM for a few rows, such as a token of each of eight sequences: matrices of one layout times the rows that
// `prepare_plain.wgsl` wrote. The weights go from memory to registers as in the GEMV, and the activations come through
// the cache, so the main loop has no barrier. A deterministic matmul takes this kernel for any number of rows.
//
// Layout: `weights.wgsl` has that of the weights, and `plain_operand.wgsl` that of the activations.
//
// Grid: x runs over blocks of TOKENS slots, and y over the parts' blocks of rows. Within a block there is split-K: a
// team of K_SPLITS warps shares WARP_TILES tiles, and its warps take their chunks in turn. In a pair, those are the
// same tile of each matrix.
//
// Order: a lane sums its groups in turn, and then the lanes of a row are added, warp by warp. That depends on neither
// the slot nor the other rows.
//
// Constants, beside those of `plain_gemm.wgsl`:
//   GROUP_STEPS  the steps in which a lane multiplies its group
//   SUBGROUPS    whether the device has shuffles among four neighbouring threads

#include "matmul/plain_gemm.wgsl"

const TEAMS = THREADS / 32u / K_SPLITS;
// The rows of results, as [tile of a warp][team][16]. The two tiles of a pair give one tile of them.
const OUTPUT_ROWS = 16u * TEAMS * (WARP_TILES - PAIRED);
// With subgroups, the four lanes of a quad add their sums before those go to shared memory.
const THREADS_PER_SUM = 1u + 3u * SUBGROUPS;
const SUMS_PER_SLOT = THREADS / THREADS_PER_SUM;

// [slot][sum]. A vector has two rows of each of a warp's tiles.
var<workgroup> shared_sums: array<vec4<f32>, TOKENS * SUMS_PER_SLOT>;

#if INTEGERS
    fn load_inputs(slot: u32, column: u32) -> IntegerInputs {
        return IntegerInputs(
            #for i 4
                operand_vector(integers_index(slot, column / 32u, $i)),
            #end
            bitcast<vec4<f32>>(operand_vector(integers_index(slot, column / 32u, 4u))),
        );
    }
#else
    fn load_inputs(slot: u32, column: u32) -> vec4<f32> {
        return bitcast<vec4<f32>>(operand_vector(floats_index(slot, column)));
    }
#end

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let part = part_of_block(block.y);
    let handles = block_handles(part, block.x);
    if as_uniform(thread, handles.y) == 0u {
        return;
    }
    let first_slot = block.x * TOKENS;
    let first_row = (block.y - part.first_block) * OUTPUT_ROWS;
    let chunks = div_ceil(part.cols, 128u);

    // A branch would keep loads from being in flight together, so empty slots are skipped only from two places on.
    let has_second_slot = out_row_of(first_slot + 1u) != NONE;
    let has_fifth_slot = TOKENS > 4u && out_row_of(first_slot + min(4u, TOKENS - 1u)) != NONE;

    // The warp finds its tiles. A team past the last tile repeats that one, and writes nothing.
    let lane = thread % 32u;
    let split = thread / 32u % K_SPLITS;
    let team = thread / 32u / K_SPLITS;
    #for m WARP_TILES
        let matrix_$m = matrix_of_side(part, handles, $m * PAIRED);
        let tile_$m = min(first_row / 16u + team + $m * (1u - PAIRED) * TEAMS, matrix_$m.tiles - 1u);
        let headers_$m = lane_headers(matrix_$m, tile_$m, lane);
        var next_$m = load_fragment(matrix_$m, tile_$m, min(split, chunks - 1u), lane);
    #end
    #for n TOKENS
        var sums_$n = vec4<f32>();
    #end

    for (var chunk = split; chunk < chunks; chunk += K_SPLITS) {
        #for m WARP_TILES
            var fragment_$m = next_$m;
            if chunk + K_SPLITS < chunks {
                next_$m = load_fragment(matrix_$m, tile_$m, chunk + K_SPLITS, lane);
            }
        #end
        let group_column = 128u * chunk + 32u * (lane % 4u);
        // Floats are multiplied four columns at a time, and a group of integers all at once.
        for (var step = 0u; step < GROUP_STEPS; step++) {
            #for m WARP_TILES
                let column_$m = 128u * first_input_chunk(part, $m * PAIRED) + group_column + 4u * step;
            #end
            #if INTEGERS
                var weights: array<IntegerWeights, 2u * WARP_TILES>;
            #else
                var weights: array<vec4<f32>, 2u * WARP_TILES>;
            #end
            // Only the decoding is unrolled, which needs constant indices to keep the fragments in registers.
            #for j GROUP_STEPS
                if step == $j {
                    #for m WARP_TILES
                        #for half 2
                            #if INTEGERS
                                weights[2 * $m + $half] = integer_weights(&fragment_$m, $half, headers_$m);
                            #else
                                weights[2 * $m + $half] =
                                    float_weights(&fragment_$m, $half, $j, headers_$m, matrix_$m, group_column);
                            #end
                        #end
                    #end
                }
            #end
            // These `if`s nest.
            #for n TOKENS
                if ($n != 1 || has_second_slot) && ($n != 4 || has_fifth_slot) {
                    var x = load_inputs(first_slot + $n, column_0);
                    #for m WARP_TILES
                        if $m * TWO_INPUTS == 1u {
                            x = load_inputs(first_slot + $n, column_$m);
                        }
                        #for half 2
                            sums_$n[2 * $m + $half] = add_dot(weights[2 * $m + $half], x, sums_$n[2 * $m + $half]);
                        #end
                    #end
            #end
            #for n TOKENS
                }
            #end
        }
    }

    #for n TOKENS
        #if SUBGROUPS
            sums_$n += subgroupShuffleXor(sums_$n, 1u);
            sums_$n += subgroupShuffleXor(sums_$n, 2u);
        #end
        if thread % THREADS_PER_SUM == 0u {
            shared_sums[$n * SUMS_PER_SLOT + thread / THREADS_PER_SUM] = sums_$n;
        }
    #end
    workgroupBarrier();

    // In the epilogue a thread finishes one result at a time. Its sums are with one quad of each warp of a team.
    for (var item = thread; item < TOKENS * OUTPUT_ROWS; item += THREADS) {
        let block_slot = item / OUTPUT_ROWS;
        let block_row = item % OUTPUT_ROWS;
        let first_thread = block_row / 16u % TEAMS * K_SPLITS * 32u + block_row % 8u * 4u;
        var sums = vec4<f32>();
        for (var i = 0u; i < 4u * K_SPLITS; i += THREADS_PER_SUM) {
            let source_thread = first_thread + i / 4u * 32u + i % 4u;
            sums += shared_sums[block_slot * SUMS_PER_SLOT + source_thread / THREADS_PER_SUM];
        }
        let tile_sums = select(sums.xz, sums.yw, block_row % 16u >= 8u);
        let pair_sums = select(tile_sums, tile_sums.yy, block_row >= 16u * TEAMS);
        let slot = first_slot + block_slot;
        let out_row = out_row_of(slot);
        let row = first_row + block_row;
        finish_result(part, handles, slot, out_row, row, pair_sums, load_result_terms(part, handles, out_row, row));
    }
}
