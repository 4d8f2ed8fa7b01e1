// `activation(norm(x)) · times + plus`; also gathers the outputs' rows, or recalled ones.
// Grid: x runs over rows, y over a row's runs.

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    if block.x >= count_of(a.count_index) * a.choices { return; }
    var row = block.x;
    if a.gather == GATHER_OUTPUTS { row = word(a.batch.outputs, row); }
    if a.gather == GATHER_MTP_HIDDEN {
        let span = span_at(row_at(row).span);
        row += span.mtp_hidden_row - span.first_row;
    }
    let first = block.y * a.run;
    let run = min(a.run, a.width - first);
    let found = moments(thread, row * a.width + first, run);
    for (var c = 4u * thread; c < run; c += 4u * THREADS) {
        let x = normalize_four(read_four(a.x, row * a.width + first, c, run), found, c, run);
        let at = block.x * a.width + first + c;
        for (var i = 0u; i < min(4u, run - c); i++) {
            let times = float_or(a.times, select(at + i, block.x, a.times_width == 1u), 1.0);
            put(a.out, at + i, fma(activate(a.activation_kind, a.activation_constant, x[i]), times, float_or(a.plus, at + i, 0.0)));
        }
    }
}
