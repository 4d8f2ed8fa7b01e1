// What the GEMMs without cooperative matrices share: the work of a block, the arithmetic, and the epilogue.
//
// With INTEGERS, a row's levels meet the high bytes and then the low bytes of a group of activations in one exact chain
// of packed dot products, to which the scales are applied once. Otherwise the weights are dequantised to f32.
//
// Constants, beside those of `parts.wgsl`, `weights.wgsl` and `dequantize.wgsl`:
//   INTEGERS  whether the operand is in integers, and not in floats
//   SIDES     the matrices of a part: 1, or 2 for a pair

#include "matmul/dequantize.wgsl"
#include "matmul/parts.wgsl"
#include "matmul/plain_operand.wgsl"

// The row of the output that a slot holds, or NONE. The slots in use come first in their block.
fn out_row_of(slot: u32) -> u32 {
    return word(args.slots, 2u * slot + 1u);
}

// The handles of the block's two matrices, in xy and zw. They are zeros if the block has nothing to do.
fn block_handles(part: Part, slot_block: u32) -> vec4<u32> {
    #if ROUTED
        let expert = word(args.experts, slot_block);
        return select(expert_handles(part, select(expert, 0u, expert == NONE)), vec4<u32>(), expert == NONE);
    #else
        return select(vec4(part.matrices_0, part.matrices_1), vec4<u32>(), out_row_of(slot_block * TOKENS) == NONE);
    #end
}

fn matrix_of_side(part: Part, handles: vec4<u32>, side: u32) -> Matrix {
    return matrix_at(side, select(handles.xy, handles.zw, side == 1u), part.rows, part.cols);
}

// The chunk of a slot at which the input of one of a part's matrices begins.
fn first_input_chunk(part: Part, side: u32) -> u32 {
    return part.first_chunk + TWO_INPUTS * side * div_ceil(part.cols, 128u);
}

// The x and y of the headers of a lane's two rows.
fn lane_headers(matrix: Matrix, tile: u32, lane: u32) -> vec4<f32> {
    let row = 16u * tile + lane / 4u;
    return vec4(row_header(matrix, row).xy, row_header(matrix, row + 8u).xy);
}

fn operand_vector(index: u32) -> vec4<u32> {
    return heap_vectors[args.operand.x / 16u + index];
}

#if INTEGERS
    // A group of one row. Each weight is `scale · level + minimum`.
    struct IntegerWeights {
        // The levels of the first 16 columns and of the last 16, as signed bytes.
        levels_0: vec4<u32>,
        levels_1: vec4<u32>,
        // The scale and the minimum of the first 16 columns in x and y, and those of the last 16 in z and w.
        scaling: vec4<f32>,
    }

    // If the offset ends in a half, levels are doubled so that they are whole.
    const LEVEL_SHIFT = TWICE_OFFSET % 2u;

    fn four_level_bytes(fragment: FragmentPointer, half: u32, j: u32) -> u32 {
        const OFFSETS = 0x01010101u * u32(CODE_OFFSET * f32(1u + LEVEL_SHIFT));
        let codes = four_codes(fragment, half, j);
        // The top bit of each byte keeps it from borrowing from the next.
        return select((((codes << LEVEL_SHIFT) | 0x80808080u) - OFFSETS) ^ 0x80808080u, codes, OFFSETS == 0u);
    }

    fn integer_weights(fragment: FragmentPointer, half: u32, headers: vec4<f32>) -> IntegerWeights {
        let header = select(headers.xy, headers.zw, half == 1u);
        let units = vec2(1.0 / f32(1u + LEVEL_SHIFT), 1.0);
        #for sub_block 2
            let levels_$sub_block = vec4(
                #for j 4
                    four_level_bytes(fragment, half, 4u * $sub_block + $j),
                #end
            );
            let scaling_$sub_block = scale_and_minimum(fragment, half, $sub_block, header) * units;
        #end
        return IntegerWeights(levels_0, levels_1, vec4(scaling_0, scaling_1));
    }

    fn add_dot_of_bytes(x: vec4<u32>, y: vec4<u32>, old_sum: i32) -> i32 {
        var sum = old_sum;
        #for i 4
            sum = dot4I8Packed(x[$i], y[$i]) + sum;
        #end
        return sum;
    }

    // Whether no level's magnitude is over 8, as with most codes of up to 4 bits.
    const HAS_SMALL_LEVELS = TABLED + GRID == 0u
        && (max(i32(TWICE_OFFSET), i32(2u << BITS) - 2 - i32(TWICE_OFFSET)) << LEVEL_SHIFT) <= 16;

    // Multiplies a group's dot product by the activations' scale.
    fn times_scale(whole: i32, scale: f32) -> f32 {
        if HAS_SMALL_LEVELS {
            // These are the bits of 1.5 · 2^23 + whole. The addition joins those of the dot product, and so saves the
            // conversion.
            return fma(bitcast<f32>(whole + 0x4B400000), scale, -12582912.0 * scale);
        }
        return f32(whole) * scale;
    }

    // Adds the dot product of a group of weights and a group of activations to a sum.
    fn add_dot(weights: IntegerWeights, x: IntegerInputs, old_sum: f32) -> f32 {
        var sum = old_sum;
        #if SUB_BLOCK_SCALES
            #for sub_block 2
            {
                let high = add_dot_of_bytes(weights.levels_$sub_block, x.high_$sub_block, 0);
                let whole = add_dot_of_bytes(weights.levels_$sub_block, x.low_$sub_block, high << 8u);
                sum = fma(weights.scaling[2 * $sub_block], f32(whole) * x.stats.x, sum);
                #if MINIMA
                    sum = fma(weights.scaling[2 * $sub_block + 1], x.stats[1 + $sub_block], sum);
                #end
            }
            #end
        #else
            let high = add_dot_of_bytes(weights.levels_1, x.high_1, add_dot_of_bytes(weights.levels_0, x.high_0, 0));
            let partial = add_dot_of_bytes(weights.levels_0, x.low_0, high << 8u);
            let whole = add_dot_of_bytes(weights.levels_1, x.low_1, partial);
            sum = fma(weights.scaling.x, times_scale(whole, x.stats.x), sum);
            #if MINIMA
                sum = fma(weights.scaling.y, x.stats.w, sum);
            #end
        #end
        return sum;
    }

    fn operand_number(slot: u32, column: u32) -> f32 {
        let group = column / 32u;
        #for digit 2
            let vector_$digit = integers_index(slot, group, column % 32u / 16u * 2u + $digit);
            let bytes_$digit = bitcast<i32>(word(args.operand, 4u * vector_$digit + column % 16u / 4u));
            let digit_$digit = extractBits(bytes_$digit, column % 4u * 8u, 8u);
        #end
        return f32(256 * digit_0 + digit_1) * load_float(args.operand, 4u * integers_index(slot, group, 4u));
    }
#else
    // The weights of the lane's columns 4j to 4j + 3, where the first of its group is `group_column`.
    fn float_weights(
        fragment: FragmentPointer,
        half: u32,
        j: u32,
        headers: vec4<f32>,
        matrix: Matrix,
        group_column: u32,
    ) -> vec4<f32> {
        var weights = dequantize_four(fragment, half, j, select(headers.xy, headers.zw, half == 1u));
        #if COLUMN_FACTORS
            weights *= four_column_factors(matrix, group_column + 4u * j);
        #end
        return weights;
    }

    // Adds the dot product of four weights and four activations to a sum, in four instructions.
    fn add_dot(weights: vec4<f32>, x: vec4<f32>, sum: f32) -> f32 {
        return fma(weights.w, x.w, fma(weights.z, x.z, fma(weights.y, x.y, fma(weights.x, x.x, sum))));
    }

    fn operand_number(slot: u32, column: u32) -> f32 {
        return load_float(args.operand, 4u * floats_index(slot, column / 4u * 4u) + column % 4u);
    }
#end

// What the epilogue must load for one result.
struct ResultTerms {
    terms: EpilogueTerms,
    // The factor of the row of each matrix of a pair.
    row_factors: vec2<f32>,
}

// This has no branch, so that the loads for several results can be in flight together. The result need not exist.
fn load_result_terms(part: Part, handles: vec4<u32>, out_row: u32, row: u32) -> ResultTerms {
    let loaded_row = min(row, part.rows - 1u);
    var row_factors = vec2<f32>();
    #for side SIDES
        row_factors[$side] = row_header(matrix_of_side(part, handles, $side), loaded_row).z * HEADER_UNIT;
    #end
    return ResultTerms(load_epilogue_terms(part, select(out_row, 0u, out_row == NONE), loaded_row), row_factors);
}

// Finishes and stores the result of one row of the weights for one slot, if both exist. `sums` has the dot product of
// each matrix of a pair.
fn finish_result(
    part: Part,
    handles: vec4<u32>,
    slot: u32,
    out_row: u32,
    row: u32,
    sums: vec2<f32>,
    loaded: ResultTerms,
) {
    if out_row == NONE || row >= part.rows {
        return;
    }
    var results = sums * loaded.row_factors;
    #if OUTLIERS
        #for side SIDES
        {
            let matrix = matrix_of_side(part, handles, $side);
            let range = outlier_range(matrix, row);
            for (var i = range.x; i < range.y; i++) {
                let outlier = outlier_at(matrix, i);
                let column = 128u * first_input_chunk(part, $side) + outlier.column;
                results[$side] = fma(outlier.amount, operand_number(slot, column), results[$side]);
            }
        }
        #end
    #end
    store_result(part, out_row, row, results, loaded.terms);
}
