// Looks rows up in an embedding table, and dequantises them in f32. A table that is larger than a bank has a launch for
// each of its pieces, which skips the rows that lie in the others.
//
// Layout: with F32_TABLE the table is plain f32, and otherwise it is a repacked matrix as in `weights.wgsl`.
// Grid: x runs over rows, and y over a row's groups of 32 columns, a thread for each.

#include "common/batch.wgsl"
#include "matmul/dequantize.wgsl"

// A token with this bit is not an id, but the index of an output of the step before. It stands for what was sampled
// there.
const SAMPLED = 0x80000000u;

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let out_row = block.x;
    let first_column = 32u * (block.y * THREADS + thread);
    if out_row >= count_of(COUNT_OF_TOKENS) || first_column >= args.cols {
        return;
    }
    var token = row_at(out_row).token;
    if token >= SAMPLED {
        token = word(args.sampled, token - SAMPLED);
    }
    // If the sampling failed, the token is NONE. The host discards this step once it learns of that.
    let table_row = min(select(token, row_at(out_row).position, args.by_position == 1u), args.all_rows - 1u);
    // For a row before this piece, the difference wraps around.
    let row = table_row - args.first_row;
    if row >= args.rows {
        return;
    }
    let table = matrix_at(0u, args.table, args.rows, args.cols);
    let out_start = out_row * args.cols;

    #if F32_TABLE
        for (var column = first_column; column < min(first_column + 32u, args.cols); column++) {
            let x = bitcast<f32>(matrix_word(table, 0u, row * args.cols + column));
            store_float(args.out, out_start + column, x * args.scale);
        }
    #else
        // The thread's 32 columns are one half of a lane's fragment.
        let header = row_header(table, row);
        let lane = row % 8u * 4u + first_column % 128u / 32u;
        var fragment = load_fragment(table, row / 16u, first_column / 128u, lane);
        #for j 8
        {
            let first_half = dequantize_four(&fragment, 0u, $j, header.xy);
            let second_half = dequantize_four(&fragment, 1u, $j, header.xy);
            var x = select(first_half, second_half, row % 16u >= 8u) * (header.z * HEADER_UNIT * args.scale);
            #if COLUMN_FACTORS
                x *= four_column_factors(table, first_column + 4u * $j);
            #end
            #for i 4
                if first_column + 4u * $j + $i < args.cols {
                    store_float(args.out, out_start + first_column + 4u * $j + $i, x[$i]);
                }
            #end
        }
        #end

        let range = outlier_range(table, row);
        for (var i = range.x; i < range.y; i++) {
            let outlier = outlier_at(table, i);
            if outlier.column - first_column < 32u {
                let index = out_start + outlier.column;
                store_float(args.out, index, fma(outlier.amount, args.scale, load_float(args.out, index)));
            }
        }
    #end
}
