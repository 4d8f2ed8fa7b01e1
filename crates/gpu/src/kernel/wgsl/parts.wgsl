// The projections of one launch. A result goes through `activation(y + bias) · times + plus`, where in a pair `times` is
// the second matrix's result.

// Each argument that a kernel reads in turn costs a wait for memory, so for one token the first blocks are constants.
fn part_of(block: u32) -> Part {
    var index = 0u;
#for i PARTS
#if ONE_TOKEN
    index += u32($i > 0 && block >= FIRST_BLOCK_$i);
#else
    index += u32($i > 0 && block >= a.parts[$i].first_block);
#end
#end
    return a.parts[index];
}

// The addresses of an expert's two matrices; or zeros, if they are of a layout or in banks that another launch reads.
fn expert_matrices(part: Part, expert: u32) -> vec4<u32> {
    let second = select(part.matrices_0, part.matrices_1, PAIRED == 1u);
    let found = vec4(word(part.matrices_0, 2u * expert), word(part.matrices_0, 2u * expert + 1u), word(second, 2u * expert), word(second, 2u * expert + 1u));
    return select(vec4<u32>(), found, found.x % 256u == a.layout_index && found.y == a.first_bank && found.w == a.second_bank);
}

// The bias, the factor and the addend of one result.
fn epilogue_of(part: Part, out_row: u32, row: u32) -> vec3<f32> {
    let at = out_row * part.stride + row;
    return vec3(float_or(part.bias, row, 0.0), float_or(part.times, at, 1.0), float_or(part.plus, at, 0.0));
}

fn finish(part: Part, out_row: u32, row: u32, products: vec2<f32>, epilogue: vec3<f32>) {
    let at = out_row * part.stride + row;
    var results = products;
#if ADAPTED
    results += vec2(float_or(part.addends_0, at, 0.0), float_or(part.addends_1, at, 0.0));
#end
    let times = select(epilogue.y, results.y, PAIRED == 1u);
    put(part.out, at, fma(activate(part.activation_kind, part.activation_constant, results.x + epilogue.x), times, epilogue.z));
}
