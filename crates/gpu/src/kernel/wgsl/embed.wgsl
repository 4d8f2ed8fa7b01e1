// Looks rows up in a piece of a table. Grid: x runs over rows, y over a row's groups of 32 columns, a thread each.

// A token with this bit is the one picked for that output of the step before.
const PICKED = 0x80000000u;

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let first = 32u * (block.y * THREADS + thread);
    if block.x >= count_of(COUNT_OF_TOKENS) || first >= a.cols { return; }
    var wanted = row_at(block.x).token;
    if wanted >= PICKED { wanted = word(a.sampled, wanted - PICKED); }
    // A failed pick is no token. The host discards this step once it learns of that.
    let row = min(select(wanted, row_at(block.x).position, a.by_position == 1u), a.all_rows - 1u) - a.first_row;
    if row >= a.rows { return; }
    let m = matrix_at(0u, a.table, a.rows, a.cols);
    let start = block.x * a.cols;
#if PLAIN
    for (var c = first; c < min(first + 32u, a.cols); c++) { put(a.out, start + c, bitcast<f32>(stored_word(m, 0u, row * a.cols + c)) * a.scale); }
#else
    let header = header_of(m, row);
    var chunk = load_chunk(m, row / 16u, first / 128u, row % 8u * 4u + first % 128u / 32u);
#for j 8
    {
        var x = select(weights_of(&chunk, 0u, $ju, header.xy), weights_of(&chunk, 1u, $ju, header.xy), row % 16u >= 8u) * (header.z * UNIT * a.scale);
#if COLUMN_FACTORS
        x *= column_factors(m, first + 4u * $j);
#end
#for i 4
        if first + 4u * $j + $i < a.cols { put(a.out, start + first + 4u * $j + $i, x[$i]); }
#end
    }
#end
    let range = outliers_of(m, row);
    for (var i = range.x; i < range.y; i++) {
        let outlier = outlier_at(m, i);
        if outlier.column - first < 32u { put(a.out, start + outlier.column, fma(outlier.amount, a.scale, float_at(a.out, start + outlier.column))); }
    }
#end
}
