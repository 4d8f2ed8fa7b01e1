// What the GEMMs on cooperative matrices share: each warp dequantises a chunk of weights to f16 in shared memory, and
// cooperative matrices load those and the activations.
//
// Constants, beside those of `parts.wgsl`, `weights.wgsl`, `dequantize.wgsl` and `gemm_operand.wgsl`:
//   TEAMS_ARE_SUBGROUPS  whether the block is known to have one subgroup for each of its TEAMS
//   UNEVEN_SPLITS        whether the last turn of split-K may have no chunk for some splits
//   HALF_ARITHMETIC      whether each weight is a whole number times an f16. Multiplying those in f16 then gives the
//                        same bits as in f32, with half of the instructions.
// The matrices' types are `WeightMatrix`, `InputMatrix` and `SumMatrix`.

#include "matmul/dequantize.wgsl"
#include "matmul/gemm_operand.wgsl"
#include "matmul/parts.wgsl"

// The heap, under the type that cooperative loads need.
@group(0) @binding(6) var<storage, read_write> heap_halves: array<f16>;

// A row of a chunk in shared memory has 128 numbers, and some padding.
const ROW_STRIDE = 136u;
// Keeps the dequantised weights within the range of f16.
const WEIGHT_SCALE = select(1.0 / 512.0, 1.0, FLOAT_WEIGHTS) * select(1.0, 1.0 / 2048.0, COLUMN_FACTORS == 1u);

// A chunk for each warp, with permuted columns.
var<workgroup> dequantized: array<f16, THREADS / 2u * ROW_STRIDE>;

// The x and y of the headers of a lane's two rows, changed so that their scales include WEIGHT_SCALE.
fn scaled_headers(matrix: Matrix, tile: u32, lane: u32) -> vec4<f32> {
    let first = row_header(matrix, 16u * tile + lane / 4u);
    let second = row_header(matrix, 16u * tile + lane / 4u + 8u);
    let scales = vec2(first.x, second.x);
    let scaled = select(scales * WEIGHT_SCALE, scales + log2(WEIGHT_SCALE), SCALES == SCALES_LADDER);
    return vec4(scaled.x, first.y, scaled.y, second.y);
}

// The weights of the lane's columns 4j to 4j + 3, in the order 0, 2, 1, 3. Those begin at `column` of the matrix.
fn half_weights(
    fragment: FragmentPointer,
    half: u32,
    j: u32,
    header: vec2<f32>,
    matrix: Matrix,
    column: u32,
) -> vec4<f16> {
    #if HALF_ARITHMETIC
        // A code becomes an f16 by way of the bits of 1024 + code. Compilers join an AND and an OR in one instruction
        // only if at most one has a constant, so this hides those bits from them. No width has its top bit set.
        let bits_of_1024 = 0x64006400u | (args.width >> 31u);
        let pairs = code_pairs(fragment, half, j) | vec2(bits_of_1024);
        let levels = vec4<f16>(unpack_halves(pairs.x, pairs.y)) - f16(1024u + TWICE_OFFSET / 2u);
        return levels * f16(scale_and_minimum(fragment, half, j / 4u, header).x);
    #else
        var weights = dequantize_four(fragment, half, j, header);
        #if COLUMN_FACTORS
            weights *= four_column_factors(matrix, column);
        #end
        return vec4<f16>(weights.xzyw);
    #end
}

// Writes the lane's columns 4j to 4j + 3 of a chunk to shared memory. A chunk past the matrix's last gives zeros.
fn stage_weights(fragment: FragmentPointer, matrix: Matrix, chunk: u32, j: u32, thread: u32, headers: vec4<f32>) {
    let column = 128u * min(chunk, max(matrix.chunks, 1u) - 1u) + 32u * (thread % 4u) + 4u * j;
    let start = (thread / 32u * 16u + thread % 32u / 4u) * ROW_STRIDE + 4u * permuted_vector(thread % 4u, 0u);
    #for half 2
    {
        var weights = half_weights(fragment, $half, j, select(headers.xy, headers.zw, $half == 1), matrix, column);
        #if UNEVEN_SPLITS
            weights = select(weights, vec4<f16>(), chunk >= matrix.chunks);
        #end
        #for i 4
            dequantized[start + 8u * $half * ROW_STRIDE + 4u * permuted_vector(0u, j) + $i] = weights[$i];
        #end
    }
    #end
}

// `row` counts the rows in shared memory, and `column` is permuted.
fn load_weights(row: u32, column: u32) -> WeightMatrix {
    return coopLoadT<WeightMatrix>(&dequantized[row * ROW_STRIDE + column], ROW_STRIDE);
}

// Where in `heap_halves` a slot's chunk begins.
fn input_index(slot: u32, chunk: u32) -> u32 {
    return args.operand.x / 2u + operand_index(args.width, slot, 128u * chunk);
}

fn load_inputs(index: u32) -> InputMatrix {
    return coopLoad<InputMatrix>(&heap_halves[index], MMA_SIDE);
}

// The sum of a row's outliers, each times its activation. The matrix's input begins at `first_chunk` of the slot.
fn dot_outliers(matrix: Matrix, row: u32, slot: u32, first_chunk: u32) -> f32 {
    var sum = 0.0;
    let range = outlier_range(matrix, row);
    for (var i = range.x; i < range.y; i++) {
        let outlier = outlier_at(matrix, i);
        let index = operand_index(args.width, slot, 128u * first_chunk + permuted_column(outlier.column));
        sum += outlier.amount * unpack2x16float(word(args.operand, index / 2u))[index % 2u];
    }
    return sum;
}
