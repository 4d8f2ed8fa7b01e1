// Finishes projections whose matrices have their rows sorted by width. It fetches each result from where the matmuls
// left it, and computes `activation(y + bias) · times + plus`, where `times` is the result of a pair's second matrix.
//
// Layout: the results, the addends, `plus` and `out` are all rows of the part's `width`.
// Grid: x runs over rows, y over columns, a thread for each, and z over the parts.

#include "common/activation.wgsl"
#include "common/batch.wgsl"

// The result of one matrix, with what any LoRA adapter adds. `place` has the row, the column and the expert.
fn matmul_result(results: Address, positions: Address, addends: Address, width: u32, place: vec3<u32>) -> f32 {
    let row_start = place.x * width;
    var position = place.y;
    if positions.x != 0u {
        position = word(positions, place.z * width + place.y);
    }
    return load_float(results, row_start + position) + load_float_or(addends, row_start + place.y, 0.0);
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let part = args.parts[block.z];
    let row = block.x;
    let column = block.y * THREADS + thread;
    if row >= count_of(args.count_index) * args.choices || column >= part.width {
        return;
    }
    let expert = u32(load_float_or(args.route, row / args.choices * args.choices + row, 0.0));
    let place = vec3(row, column, expert);
    let y = matmul_result(part.results_0, part.positions_0, part.addends_0, part.width, place);
    var times = 1.0;
    if part.results_1.x != 0u {
        times = matmul_result(part.results_1, part.positions_1, part.addends_1, part.width, place);
    }
    let activated = activate(part.activation_kind, part.activation_constant, y + load_float_or(part.bias, column, 0.0));
    let index = row * part.width + column;
    store_float(part.out, index, fma(activated, times, load_float_or(part.plus, index, 0.0)));
}
