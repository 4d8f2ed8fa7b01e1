// GEMM without cooperative matrices, for many rows: matrices of one layout times the rows that `prepare_plain.wgsl`
// wrote. One launch runs all the fused projections of an input, with the epilogue of `parts.wgsl`.
//
// Layout: `weights.wgsl` has that of the weights, and `plain_operand.wgsl` that of the activations.
//
// Grid: x runs over blocks of TOKENS slots, and y over the parts' blocks of rows. The columns pass through shared
// memory a slab at a time, where each weight is decoded once: a group of integers, or four floats of each of a chunk's
// groups. A thread keeps the sums of THREAD_ROWS rows for THREAD_SLOTS slots in registers. Neighbouring threads take
// neighbouring rows and the same slots, so no load from shared memory has a bank conflict.
//
// Order: slab after slab.
//
// Constants, beside those of `plain_gemm.wgsl`:
//   WARP_TILES      the fragments of each chunk that a thread decodes
//   THREAD_OUTPUTS  the rows of results that a thread's rows give. In a pair, its first half are of the first matrix.
//   INPUT_COPIES    the inputs of a part: 2 with TWO_INPUTS, and otherwise 1
//   COPY_ROWS       those of a thread's rows that meet one input
//   LOAD_ROUNDS     the vectors of a slab's activations that a thread loads

#include "matmul/plain_gemm.wgsl"

// The rows of weights that a block takes, and the rows of results that they give.
const BLOCK_ROWS = THREADS / 2u * WARP_TILES;
const OUTPUT_ROWS = BLOCK_ROWS / SIDES;
// The threads that lie side by side down the rows, and across the slots.
const ROW_THREADS = BLOCK_ROWS / THREAD_ROWS;
const SLOT_THREADS = TOKENS / THREAD_SLOTS;

const CHUNK_SLABS = select(8u, 4u, INTEGERS == 1u);
// The vectors that a slab has for each row, and for each slot.
const ROW_VECTORS = select(4u, 3u, INTEGERS == 1u);
const SLOT_VECTORS = select(4u, GROUP_VECTORS, INTEGERS == 1u);
const INPUT_VECTORS = INPUT_COPIES * TOKENS * SLOT_VECTORS;

// [vector][row]. For integers, a row's vectors are those of an `IntegerWeights`.
var<workgroup> slab_weights: array<vec4<u32>, ROW_VECTORS * BLOCK_ROWS>;
// [input copy][slot][vector].
var<workgroup> slab_inputs: array<vec4<u32>, INPUT_VECTORS>;

// Where in the operand the first slab has the vector that belongs at `item` of `slab_inputs`.
fn input_start(part: Part, first_slot: u32, item: u32) -> u32 {
    let slot = first_slot + item / SLOT_VECTORS % TOKENS;
    let chunk = first_input_chunk(part, item / SLOT_VECTORS / TOKENS);
    #if INTEGERS
        return integers_index(slot, 4u * chunk, item % SLOT_VECTORS);
    #else
        return floats_index(slot, 128u * chunk) + item % SLOT_VECTORS;
    #end
}

// How much further on a later slab has it.
fn slab_offset(slab: u32) -> u32 {
    #if INTEGERS
        return integers_index(0u, slab, 0u);
    #else
        return slab * SLOT_VECTORS;
    #end
}

#if INTEGERS
    fn shared_weights(row: u32) -> IntegerWeights {
        let scaling = bitcast<vec4<f32>>(slab_weights[2u * BLOCK_ROWS + row]);
        return IntegerWeights(slab_weights[row], slab_weights[BLOCK_ROWS + row], scaling);
    }

    fn shared_inputs(start: u32) -> IntegerInputs {
        return IntegerInputs(
            #for i 4
                slab_inputs[start + $i],
            #end
            bitcast<vec4<f32>>(slab_inputs[start + 4u]),
        );
    }
#else
    fn shared_weights(index: u32) -> vec4<f32> {
        return bitcast<vec4<f32>>(slab_weights[index]);
    }

    fn shared_inputs(index: u32) -> vec4<f32> {
        return bitcast<vec4<f32>>(slab_inputs[index]);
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

    // Each quarter of the block decodes one group of every chunk. A tile past the last repeats that one.
    let group = thread / (THREADS / 4u);
    let lane = thread % 8u * 4u + group;
    #for t WARP_TILES
        let decoded_row_$t = (thread % (THREADS / 4u) / 8u + $t * THREADS / 32u) * 16u + thread % 8u;
        let matrix_$t = matrix_of_side(part, handles, PAIRED * (decoded_row_$t / OUTPUT_ROWS));
        let tile_$t = min((first_row + decoded_row_$t % OUTPUT_ROWS) / 16u, matrix_$t.tiles - 1u);
        let headers_$t = lane_headers(matrix_$t, tile_$t, lane);
        var fragment_$t = load_fragment(matrix_$t, tile_$t, 0u, lane);
    #end
    #for round LOAD_ROUNDS
        let input_start_$round = input_start(part, first_slot, min($round * THREADS + thread, INPUT_VECTORS - 1u));
        var next_input_$round = operand_vector(input_start_$round);
    #end

    let row_thread = thread % ROW_THREADS;
    let slot_thread = thread / ROW_THREADS;
    // [slot][row]. Every index is a constant.
    var sums: array<f32, THREAD_SLOTS * THREAD_ROWS>;

    for (var slab = 0u; slab < chunks * CHUNK_SLABS; slab++) {
        // The slab goes from registers to shared memory.
        let chunk = slab / CHUNK_SLABS;
        #if INTEGERS
            let uses_up_fragments = slab % CHUNK_SLABS == group;
            if uses_up_fragments {
                #for t WARP_TILES
                    #for half 2
                    {
                        let weights = integer_weights(&fragment_$t, $half, headers_$t);
                        let row = decoded_row_$t + 8u * $half;
                        slab_weights[row] = weights.levels_0;
                        slab_weights[BLOCK_ROWS + row] = weights.levels_1;
                        slab_weights[2u * BLOCK_ROWS + row] = bitcast<vec4<u32>>(weights.scaling);
                    }
                    #end
                #end
            }
        #else
            let uses_up_fragments = slab % CHUNK_SLABS == CHUNK_SLABS - 1u;
            let group_column = 128u * chunk + 32u * group;
            #for j 8
                if slab % CHUNK_SLABS == $j {
                    #for t WARP_TILES
                        #for half 2
                            slab_weights[group * BLOCK_ROWS + decoded_row_$t + 8u * $half] = bitcast<vec4<u32>>(
                                float_weights(&fragment_$t, $half, $j, headers_$t, matrix_$t, group_column),
                            );
                        #end
                    #end
                }
            #end
        #end
        #for round LOAD_ROUNDS
            if ($round + 1u) * THREADS <= INPUT_VECTORS || $round * THREADS + thread < INPUT_VECTORS {
                slab_inputs[$round * THREADS + thread] = next_input_$round;
            }
        #end
        workgroupBarrier();

        // What comes next is loaded while this slab is multiplied. After the last, that one is loaded again.
        if uses_up_fragments {
            #for t WARP_TILES
                fragment_$t = load_fragment(matrix_$t, tile_$t, min(chunk + 1u, chunks - 1u), lane);
            #end
        }
        let next_slab = min(slab + 1u, chunks * CHUNK_SLABS - 1u);
        #for round LOAD_ROUNDS
            next_input_$round = operand_vector(input_start_$round + slab_offset(next_slab));
        #end

        // Floats are multiplied four columns at a time, and a group of integers all at once.
        for (var vector = 0u; vector < select(4u, 1u, INTEGERS == 1u); vector++) {
            #for copy INPUT_COPIES
            {
                const FIRST = $copy * COPY_ROWS;
                #for m COPY_ROWS
                    let weights_$m = shared_weights(vector * BLOCK_ROWS + (FIRST + $m) * ROW_THREADS + row_thread);
                #end
                #for n THREAD_SLOTS
                {
                    let slab_slot = $copy * TOKENS + $n * SLOT_THREADS + slot_thread;
                    let x = shared_inputs(slab_slot * SLOT_VECTORS + vector);
                    const START = $n * THREAD_ROWS + FIRST;
                    #for m COPY_ROWS
                        sums[START + $m] = add_dot(weights_$m, x, sums[START + $m]);
                    #end
                }
                #end
            }
            #end
        }
        workgroupBarrier();
    }

    // The epilogue is long, so it is a loop. Each turn finishes the first slot's sums, and moves the others down.
    var next_out_row = out_row_of(first_slot + slot_thread);
    for (var slot = first_slot + slot_thread; slot < first_slot + TOKENS; slot += SLOT_THREADS) {
        // All loads come before the stores, so that they are in flight together.
        let out_row = next_out_row;
        next_out_row = out_row_of(min(slot + SLOT_THREADS, first_slot + TOKENS - 1u));
        #for m THREAD_OUTPUTS
            let row_$m = first_row + $m * ROW_THREADS + row_thread;
            let terms_$m = load_result_terms(part, handles, out_row, row_$m);
        #end
        #for m THREAD_OUTPUTS
            let pair_sums_$m = vec2(sums[$m], sums[$m + PAIRED * THREAD_OUTPUTS]);
            finish_result(part, handles, slot, out_row, row_$m, pair_sums_$m, terms_$m);
        #end
        #for n THREAD_SLOTS
            #for m THREAD_ROWS
                sums[$n * THREAD_ROWS + $m] = sums[min($n + 1u, THREAD_SLOTS - 1u) * THREAD_ROWS + $m];
            #end
        #end
    }
}
