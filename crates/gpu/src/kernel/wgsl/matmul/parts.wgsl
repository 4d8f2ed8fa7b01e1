// The parts of a matmul's launch, which are the fused projections of one input, and their epilogue.
//
// A result is `activation(y + bias) · times + plus`. A part may be a pair of matrices, as in SwiGLU, whose second
// result takes the place of `times`.
//
// Constants:
//   PARTS       the length of `args.parts`
//   PAIRED      whether the parts are pairs
//   TWO_INPUTS  whether the matrices of a pair have different inputs, as in the second matmul of a low-rank codec
//   ROUTED      whether this is a MoE layer, where the router's result chooses the matrices
//   HAS_LORA    whether any part has LoRA addends
//   ONE_TOKEN   whether the step is known to have one token. FIRST_BLOCK_0 and so on then say where each part begins.

#include "common/activation.wgsl"
#include "common/prelude.wgsl"

// The bias, `times` and `plus` of one result, in x, y and z.
alias EpilogueTerms = vec3<f32>;

// Each argument that a kernel reads in turn costs a wait for memory, so for one token the first blocks are constants.
fn part_of_block(block: u32) -> Part {
    var index = 0u;
    #for part PARTS
        #if ONE_TOKEN
            index += u32($part > 0 && block >= FIRST_BLOCK_$part);
        #else
            index += u32($part > 0 && block >= args.parts[$part].first_block);
        #end
    #end
    return args.parts[index];
}

// Returns the handles of an expert's two matrices, in xy and zw. They are zeros if the expert has another layout, or
// lies in other banks, than this launch is for.
fn expert_handles(part: Part, expert: u32) -> vec4<u32> {
    let second_table = select(part.matrices_0, part.matrices_1, PAIRED == 1u);
    let handles = vec4(
        word(part.matrices_0, 2u * expert),
        word(part.matrices_0, 2u * expert + 1u),
        word(second_table, 2u * expert),
        word(second_table, 2u * expert + 1u),
    );
    let is_for_this_launch = handles.x % 256u == args.layout_index
        && handles.y == args.first_bank
        && handles.w == args.second_bank;
    return select(vec4<u32>(), handles, is_for_this_launch);
}

// `out_row` is a row of the output, and `row` is one of the matrix, and so a column of the output.
fn load_epilogue_terms(part: Part, out_row: u32, row: u32) -> EpilogueTerms {
    let index = out_row * part.stride + row;
    let bias = load_float_or(part.bias, row, 0.0);
    let times = load_float_or(part.times, index, 1.0);
    let plus = load_float_or(part.plus, index, 0.0);
    return EpilogueTerms(bias, times, plus);
}

// Applies the epilogue and stores one result. `sums` has the dot product of each matrix of a pair.
fn store_result(part: Part, out_row: u32, row: u32, sums: vec2<f32>, terms: EpilogueTerms) {
    let index = out_row * part.stride + row;
    var results = sums;
    #if HAS_LORA
        results += vec2(load_float_or(part.addends_0, index, 0.0), load_float_or(part.addends_1, index, 0.0));
    #end
    let times = select(terms.y, results.y, PAIRED == 1u);
    let activated = activate(part.activation_kind, part.activation_constant, results.x + terms.x);
    store_float(part.out, index, fma(activated, times, terms.z));
}
