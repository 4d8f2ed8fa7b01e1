// GEMM: matrices of one layout times the rows that `prepare.wgsl` wrote, in cooperative matrices of f16 with f32 sums.
// One launch runs all the fused projections of an input, with the epilogue of `parts.wgsl`.
//
// Layout: `weights.wgsl` has that of the weights, and `gemm_operand.wgsl` that of the activations. The sums pass
// through `args.partials` on their way to the epilogue, as [block of rows][slot][BLOCK_ROWS].
//
// Grid: x runs over blocks of TOKENS slots, and y over the parts' blocks of rows. Each warp dequantises one tile into
// shared memory; in a pair, half of the warps take each matrix. While one half of a chunk is multiplied, the next half
// is dequantised and its activations are loaded.
//
// Within a block there is split-K, so that a few slots fill the device too. The block's rows are [split][matrix of a
// pair][row], and the K_SPLITS take the chunks in turn.
//
// The block's sums are dealt among TEAMS teams, and a subgroup does the work of one team at a time. The driver chooses
// the size of a subgroup. If there are fewer subgroups than teams they make several passes over the columns, and if
// there are more, the spare ones repeat the work of others.
//
// Order: a split sums its chunks in turn, and then the splits are added in turn.
//
// Constants, beside those of `matrix_gemm.wgsl`:
//   MMA_STEPS            the cooperative matrices that are unrolled, and loaded ahead: those of half a chunk, or 1
//   SHORT_CODE           whether that is 1. Software takes a fifth of a second to compile each multiplication.
//   ROW_MMAS, SLOT_MMAS  those that a team sums: down the rows of the weights, and across the slots
//   ACTIVATIONS          a bit for each kind of activation among the parts
//   HAS_TIMES, HAS_PLUS  whether any part has `times` or `plus`

#include "common/batch.wgsl"
#include "matmul/matrix_gemm.wgsl"

// The heap, under the type that cooperative stores need.
@group(0) @binding(5) var<storage, read_write> heap_floats: array<f32>;

// The rows of weights that a block holds, those of one split, and the rows of results that they give.
const BLOCK_ROWS = THREADS / 2u;
const SPLIT_ROWS = BLOCK_ROWS / K_SPLITS;
const OUTPUT_ROWS = SPLIT_ROWS >> PAIRED;
// In the epilogue, the block's threads cover so many slots at a time.
const EPILOGUE_SLOTS = THREADS / OUTPUT_ROWS;
// The teams that lie side by side across the slots.
const SLOT_TEAMS = TOKENS / (SLOT_MMAS * MMA_SIDE);

// The chunk that one of the block's rows takes in a turn. It may lie past the matrix's last.
fn chunk_in_turn(turn: u32, block_row: u32) -> u32 {
    return turn * K_SPLITS + block_row / SPLIT_ROWS;
}

// The same, where any such chunk becomes the last, so that it can be loaded.
fn loaded_chunk(matrix: Matrix, turn: u32, block_row: u32) -> u32 {
    return min(chunk_in_turn(turn, block_row), max(matrix.chunks, 1u) - 1u);
}

// Multiplies the block's tiles by its slots, and stores one team's sums from `sums_start` on. The whole block must call
// this. Its warps dequantise `tile` of `matrix`, which has no chunks if the block is idle.
fn multiply(thread: u32, team: u32, part: Part, matrix: Matrix, tile: u32, first_slot: u32, sums_start: u32) {
    let lane = thread % 32u;
    let headers = scaled_headers(matrix, tile, lane);

    // The team finds the first of the block's rows and slots that it multiplies.
    let team_row = team / SLOT_TEAMS * ROW_MMAS * MMA_SIDE;
    let team_slot = team % SLOT_TEAMS * SLOT_MMAS * MMA_SIDE;
    let input_chunk = part.first_chunk + TWO_INPUTS * (team_row % SPLIT_ROWS / OUTPUT_ROWS) * matrix.chunks;
    #for m ROW_MMAS
        #for n SLOT_MMAS
            var sums_$m_$n = SumMatrix();
        #end
    #end

    // The prologue brings in the weights and the activations of the first half of the first turn.
    let turns = div_ceil(matrix.chunks, K_SPLITS);
    var fragment: WeightFragment;
    if turns > 0u {
        fragment = load_fragment(matrix, tile, loaded_chunk(matrix, 0u, thread / 2u), lane);
    }
    let first_offset = 128u * loaded_chunk(matrix, 0u, team_row) * MMA_SIDE;
    #for n SLOT_MMAS
        let input_start_$n = input_index(first_slot + team_slot + $n * MMA_SIDE, input_chunk);
        #for k MMA_STEPS
            var inputs_$k_$n = load_inputs(input_start_$n + first_offset + $k * MMA_SIDE * MMA_SIDE);
        #end
    #end
    #for j 4
        stage_weights(&fragment, matrix, chunk_in_turn(0u, thread / 2u), $j, thread, headers);
    #end
    workgroupBarrier();

    for (var turn = 0u; turn < turns; turn++) {
        // After the last chunk, that one is loaded again and not used.
        let next_fragment = load_fragment(matrix, tile, loaded_chunk(matrix, turn + 1u, thread / 2u), lane);
        #for half 2
            #if SHORT_CODE
                for (var first_column = 0u; first_column < 64u; first_column += MMA_STEPS * MMA_SIDE) {
            #else
                {
                const first_column = 0u;
            #end
                #for k MMA_STEPS
                {
                    let column = 64u * $half + first_column + $k * MMA_SIDE;
                    #for m ROW_MMAS
                        let weights_$m = load_weights(team_row + $m * MMA_SIDE, column);
                        #for n SLOT_MMAS
                            sums_$m_$n = coopMultiplyAdd(weights_$m, inputs_$k_$n, sums_$m_$n);
                        #end
                    #end
                    let ahead = column + MMA_STEPS * MMA_SIDE;
                    let input_column = 128u * loaded_chunk(matrix, turn + ahead / 128u, team_row) + ahead % 128u;
                    #for n SLOT_MMAS
                        inputs_$k_$n = load_inputs(input_start_$n + input_column * MMA_SIDE);
                    #end
                    if column % 16u == 0u {
                        let chunk = chunk_in_turn(turn + $half, thread / 2u);
                        stage_weights(&fragment, matrix, chunk, (column + 64u) % 128u / 16u, thread, headers);
                    }
                }
                #end
            }
            fragment = next_fragment;
            workgroupBarrier();
        #end
    }

    #for m ROW_MMAS
        #for n SLOT_MMAS
            let index_$m_$n = sums_start + (team_slot + $n * MMA_SIDE) * BLOCK_ROWS + team_row + $m * MMA_SIDE;
            coopStore(sums_$m_$n, &heap_floats[index_$m_$n], BLOCK_ROWS);
        #end
    #end
}

// Adds up one row's sums for one slot. Those of a pair's second matrix go to y.
fn sum_of_splits(first_index: u32) -> vec2<f32> {
    var sums = vec2<f32>();
    #for split K_SPLITS
        let index_$split = first_index + $split * SPLIT_ROWS;
        sums += vec2(heap_floats[index_$split], heap_floats[index_$split + PAIRED * OUTPUT_ROWS]);
    #end
    return sums;
}

@compute @workgroup_size(THREADS)
fn main_kernel(
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(workgroup_id) block: vec3<u32>,
) {
    // No return may come before a cooperative operation, so an idle block takes a matrix with no chunks instead.
    let part = part_of_block(block.y);
    let first_slot = block.x * TOKENS;
    #if ROUTED
        let expert = word(args.experts, block.x);
        let handles = expert_handles(part, select(expert, 0u, expert == NONE));
        let is_idle = expert == NONE || handles.y == 0u;
    #else
        let handles = vec4(part.matrices_0, part.matrices_1);
        let is_idle = first_slot >= count_of(args.count_index);
    #end

    // The warp finds the tile that it dequantises.
    let first_row = (block.y - part.first_block) * OUTPUT_ROWS;
    let side = thread / 2u % SPLIT_ROWS / OUTPUT_ROWS;
    let matrix_handle = select(handles.xy, handles.zw, side == 1u);
    let matrix = matrix_at(side, matrix_handle, select(part.rows, 1u, is_idle), select(part.cols, 0u, is_idle));
    let tile = min((first_row + thread / 2u % OUTPUT_ROWS) / 16u, matrix.tiles - 1u);

    let sums_start = args.partials.x / 4u + (block.y * args.slot_count + first_slot) * BLOCK_ROWS;
    #if TEAMS_ARE_SUBGROUPS
        multiply(thread, subgroup, part, matrix, tile, first_slot, sums_start);
    #else
        for (var first_team = 0u; first_team < TEAMS; first_team += subgroups) {
            multiply(thread, (first_team + subgroup) % TEAMS, part, matrix, tile, first_slot, sums_start);
        }
    #end
    storageBarrier();

    // In the epilogue a thread takes one row of the matrix, for EPILOGUE_ROUNDS slots at a time.
    let row = first_row + thread % OUTPUT_ROWS;
    if is_idle || row >= part.rows {
        return;
    }
    let first_matrix = matrix_at(0u, handles.xy, part.rows, part.cols);
    let second_matrix = matrix_at(PAIRED, select(handles.xy, handles.zw, PAIRED == 1u), part.rows, part.cols);
    let header_factors = vec2(row_header(first_matrix, row).z, row_header(second_matrix, row).z);
    let row_factors = header_factors * (HEADER_UNIT / WEIGHT_SCALE);
    let bias = load_float_or(part.bias, row, 0.0);
    // If all parts have one kind of activation, it is a constant, and the code for the others is left out.
    let activation = select(part.activation_kind, firstTrailingBit(ACTIVATIONS), countOneBits(ACTIVATIONS) == 1u);
    let row_count = count_of(args.count_index);
    for (var block_slot = thread / OUTPUT_ROWS; block_slot < TOKENS; block_slot += EPILOGUE_ROUNDS * EPILOGUE_SLOTS) {
        // All loads come before the stores, so that they are in flight together.
        #for i EPILOGUE_ROUNDS
            let slot_$i = first_slot + block_slot + $i * EPILOGUE_SLOTS;
            let sum_index_$i = sums_start + (slot_$i - first_slot) * BLOCK_ROWS + thread % OUTPUT_ROWS;
            #if ROUTED
                let out_row_$i = word(args.slots, 2u * slot_$i + 1u);
            #else
                let out_row_$i = select(NONE, slot_$i, slot_$i < row_count);
            #end
            let out_index_$i = select(out_row_$i, 0u, out_row_$i == NONE) * part.stride + row;
            var results_$i = sum_of_splits(sum_index_$i) * row_factors;
            #if OUTLIERS
                results_$i += vec2(
                    dot_outliers(first_matrix, row, slot_$i, part.first_chunk),
                    dot_outliers(second_matrix, row, slot_$i, part.first_chunk + TWO_INPUTS * matrix.chunks),
                );
            #end
            results_$i *= load_float(args.slots, 2u * slot_$i);
            #if HAS_LORA
                results_$i += vec2(
                    load_float_or(part.addends_0, out_index_$i, 0.0),
                    load_float_or(part.addends_1, out_index_$i, 0.0),
                );
            #end
            var times_$i = select(1.0, results_$i.y, PAIRED == 1u);
            var plus_$i = 0.0;
            if HAS_TIMES > PAIRED {
                times_$i = load_float_or(part.times, out_index_$i, 1.0);
            }
            if HAS_PLUS == 1u {
                plus_$i = load_float_or(part.plus, out_index_$i, 0.0);
            }
        #end
        #for i EPILOGUE_ROUNDS
            if out_row_$i != NONE {
                let activated = activate(activation, part.activation_constant, results_$i.x + bias);
                store_float(part.out, out_index_$i, fma(activated, times_$i, plus_$i));
            }
        #end
    }
}
