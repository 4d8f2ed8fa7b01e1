// Co-launched matrices: a few rows of f16 weights that join a one-token `gemv.wgsl` of another layout, to save a
// launch. They are the last parts, and lie in the second bank.
//
// Grid: 8 blocks for each tile, of which block g takes rows g and g + 8. A thread takes every THREADS-th octet.
// Order: a thread sums its octets in turn, then each of 16 threads adds every 16th thread's sum, and then those 16 are
// added in turn.

#include "matmul/gemv_shared.wgsl"
#include "matmul/parts.wgsl"
#include "matmul/weights.wgsl"

// `block` counts among the part's blocks.
fn co_launched_gemv(thread: u32, block: u32, part: Part) {
    let matrix = matrix_at(1u, part.matrices_0, part.rows, part.cols);
    let tile = block / 8u;
    // Threads 0 and 1 will each finish one of the two rows.
    let row = tile * 16u + block % 8u + thread % 2u * 8u;
    let terms = load_epilogue_terms(part, 0u, min(row, part.rows - 1u));
    let row_factor = row_header(matrix, row).z;

    // x and y are the two rows' sums, and z is that of the input's squares.
    var sums = vec4<f32>();
    for (var item = thread; item < 16u * matrix.chunks; item += THREADS) {
        let chunk = item / 16u;
        let group = item % 4u;
        let octet = item % 16u / 4u;
        let column = chunk * 128u + group * 32u + octet * 8u;
        // The kernel's constants are for the other layout. A chunk of f16 is 256 vectors, as [half][octet][lane].
        let chunk_start = 16u * matrix.tiles + (tile * matrix.chunks + chunk) * 256u;
        let offset = chunk_start + octet * 32u + block % 8u * 4u + group;
        var low = load_four(args.x, 0u, column, part.cols);
        var high = load_four(args.x, 0u, column + 4u, part.cols);
        #if DEFERRED_RMS
            sums.z += dot(low, low) + dot(high, high);
            low *= load_four(args.norm.weight, 0u, column, part.cols);
            high *= load_four(args.norm.weight, 0u, column + 4u, part.cols);
        #end
        #for half 2
            let weights_$half = matrix_vector(matrix, offset + 128u * $half);
            sums[$half] += dot(unpack_halves(weights_$half.x, weights_$half.y), low)
                + dot(unpack_halves(weights_$half.z, weights_$half.w), high);
        #end
    }

    shared_vectors[thread] = bitcast<vec4<u32>>(sums);
    workgroupBarrier();
    if thread < 16u {
        for (var i = 16u; i < THREADS; i += 16u) {
            sums += bitcast<vec4<f32>>(shared_vectors[thread + i]);
        }
        shared_vectors[thread] = bitcast<vec4<u32>>(sums);
    }
    workgroupBarrier();
    if thread >= 2u || row >= part.rows {
        return;
    }
    sums = vec4<f32>();
    for (var i = 0u; i < 16u; i++) {
        sums += bitcast<vec4<f32>>(shared_vectors[i]);
    }
    let inverse_rms = select(1.0, inverseSqrt(sums.z / f32(part.cols) + args.norm.epsilon), DEFERRED_RMS == 1u);
    let result = select(sums.x, sums.y, thread == 1u) * row_factor * inverse_rms;
    store_result(part, 0u, row, vec2(result, 0.0), terms);
}
