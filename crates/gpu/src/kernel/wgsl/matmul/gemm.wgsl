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
// The block's sums are dealt among TEAMS teams, and a subgroup does the work of one team at a time. The driver chooses
// the size of a subgroup. If there are fewer subgroups than teams they make several passes over the columns, and if
// there are more, the spare ones repeat the work of others.
//
// Order: chunk after chunk.
//
// Constants, beside those of `parts.wgsl`, `weights.wgsl` and `dequantize.wgsl`:
//   TEAMS_ARE_SUBGROUPS  whether the block is known to have one subgroup for each team
//   MMA_SIDE             the side of a cooperative matrix. Their types are `WeightMatrix`, `InputMatrix`, `SumMatrix`.
//   MMA_STEPS            the cooperative matrices that are unrolled, and loaded ahead: those of half a chunk, or 1
//   SHORT_CODE           whether that is 1. Software takes a fifth of a second to compile each multiplication.
//   ROW_MMAS, SLOT_MMAS  those that a team sums: down the rows of the weights, and across the slots
//   ACTIVATIONS          a bit for each kind of activation among the parts
//   HAS_TIMES, HAS_PLUS  whether any part has `times` or `plus`

#include "common/batch.wgsl"
#include "matmul/dequantize.wgsl"
#include "matmul/gemm_operand.wgsl"
#include "matmul/parts.wgsl"

// Both are the heap, under the types that cooperative loads and stores need.
@group(0) @binding(5) var<storage, read_write> heap_floats: array<f32>;
@group(0) @binding(6) var<storage, read_write> heap_halves: array<f16>;

// The rows of weights that a block takes, and the rows of results that they give.
const BLOCK_ROWS = THREADS / 2u;
const OUTPUT_ROWS = BLOCK_ROWS >> PAIRED;
// In the epilogue, the block's threads cover so many slots at a time.
const EPILOGUE_SLOTS = THREADS / OUTPUT_ROWS;
// The teams that lie side by side across the slots.
const SLOT_TEAMS = TOKENS / (SLOT_MMAS * MMA_SIDE);
// A row of a chunk in shared memory has 128 numbers, and some padding.
const ROW_STRIDE = 136u;
// Keeps the dequantised weights within the range of f16.
const WEIGHT_SCALE = select(1.0 / 512.0, 1.0, FLOAT_WEIGHTS) * select(1.0, 1.0 / 2048.0, COLUMN_FACTORS == 1u);

// One chunk of each of the block's tiles, with permuted columns.
var<workgroup> dequantized: array<f16, BLOCK_ROWS * ROW_STRIDE>;

// Writes the lane's columns 4j to 4j + 3 to shared memory. A quad's become the permuted columns 16j to 16j + 15.
fn stage_weights(fragment: FragmentPointer, matrix: Matrix, chunk: u32, j: u32, thread: u32, headers: vec4<f32>) {
    #for half 2
        var weights_$half = dequantize_four(fragment, $half, j, vec2(headers[2 * $half], headers[2 * $half + 1]));
        #if COLUMN_FACTORS
            weights_$half *= four_column_factors(matrix, 128u * chunk + 32u * (thread % 4u) + 4u * j);
        #end
        let rounded_$half = vec4<f16>(weights_$half);
        let row_$half = thread / 32u * 16u + thread % 32u / 4u + 8u * $half;
        #for i 4
            dequantized[row_$half * ROW_STRIDE + 16u * j + 4u * (thread % 4u) + $i] = rounded_$half[$i];
        #end
    #end
}

// The x and y of a row's header, changed so that its scales include WEIGHT_SCALE.
fn scaled_header(matrix: Matrix, row: u32) -> vec2<f32> {
    let header = row_header(matrix, row);
    return vec2(select(header.x * WEIGHT_SCALE, header.x + log2(WEIGHT_SCALE), SCALES == SCALES_LADDER), header.y);
}

// The sum of a row's outliers, each times its activation. The matrix's input begins at `first_chunk` of the slot.
fn dot_outliers(matrix: Matrix, row: u32, slot: u32, first_chunk: u32) -> f32 {
    var sum = 0.0;
    let range = outlier_range(matrix, row);
    for (var i = range.x; i < range.y; i++) {
        let outlier = outlier_at(matrix, i);
        let column = 128u * first_chunk + permuted_column(outlier.column);
        sum += outlier.amount * f32(heap_halves[args.operand.x / 2u + operand_index(args.width, slot, column)]);
    }
    return sum;
}

// Multiplies the block's tiles by its slots, and stores one team's sums from `sums_start` on. The whole block must call
// this. Its warps dequantise `tile` of `matrix`, which has no chunks if the block is idle.
fn multiply(thread: u32, team: u32, part: Part, matrix: Matrix, tile: u32, first_slot: u32, sums_start: u32) {
    let lane = thread % 32u;
    let lane_row = 16u * tile + lane / 4u;
    let headers = vec4(scaled_header(matrix, lane_row), scaled_header(matrix, lane_row + 8u));

    // The team finds the first of the block's rows and slots that it multiplies.
    let team_row = team / SLOT_TEAMS * ROW_MMAS * MMA_SIDE;
    let team_slot = team % SLOT_TEAMS * SLOT_MMAS * MMA_SIDE;
    let input_chunk = part.first_chunk + TWO_INPUTS * (team_row / OUTPUT_ROWS) * matrix.chunks;
    #for m ROW_MMAS
        #for n SLOT_MMAS
            var sums_$m_$n = SumMatrix();
        #end
    #end

    // The prologue brings in the weights and the activations of the first half of the first chunk.
    var fragment: WeightFragment;
    if matrix.chunks > 0u {
        fragment = load_fragment(matrix, tile, 0u, lane);
    }
    #for n SLOT_MMAS
        let input_slot_$n = first_slot + team_slot + $n * MMA_SIDE;
        let input_start_$n = args.operand.x / 2u + operand_index(args.width, input_slot_$n, 128u * input_chunk);
        #for k MMA_STEPS
            var inputs_$k_$n = coopLoad<InputMatrix>(&heap_halves[input_start_$n + $k * MMA_SIDE * MMA_SIDE], MMA_SIDE);
        #end
    #end
    #for j 4
        stage_weights(&fragment, matrix, 0u, $j, thread, headers);
    #end
    workgroupBarrier();

    for (var chunk = 0u; chunk < matrix.chunks; chunk++) {
        // After the last chunk, that one is loaded again and not used.
        let next_chunk = min(chunk + 1u, matrix.chunks - 1u);
        let next_fragment = load_fragment(matrix, tile, next_chunk, lane);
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
                        let start_$m = (team_row + $m * MMA_SIDE) * ROW_STRIDE + column;
                        let weights_$m = coopLoadT<WeightMatrix>(&dequantized[start_$m], ROW_STRIDE);
                        #for n SLOT_MMAS
                            sums_$m_$n = coopMultiplyAdd(weights_$m, inputs_$k_$n, sums_$m_$n);
                        #end
                    #end
                    let ahead = column + MMA_STEPS * MMA_SIDE;
                    let input_offset = (128u * select(chunk, next_chunk, ahead >= 128u) + ahead % 128u) * MMA_SIDE;
                    #for n SLOT_MMAS
                        inputs_$k_$n = coopLoad<InputMatrix>(&heap_halves[input_start_$n + input_offset], MMA_SIDE);
                    #end
                    if column % 16u == 0u {
                        let j = (column + 64u) % 128u / 16u;
                        stage_weights(&fragment, matrix, select(chunk, next_chunk, $half == 1), j, thread, headers);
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
    let side = thread / 2u / OUTPUT_ROWS;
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
            let pair_sums_$i = vec2(heap_floats[sum_index_$i], heap_floats[sum_index_$i + PAIRED * OUTPUT_ROWS]);
            var results_$i = pair_sums_$i * row_factors;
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
