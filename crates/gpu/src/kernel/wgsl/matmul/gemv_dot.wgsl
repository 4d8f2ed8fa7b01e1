// The dot products of `gemv.wgsl`: a lane's fragment, or a row's outliers, times one token's activations.
//
// With INTEGERS, the codes meet the high bytes and the low bytes of the 16-bit activations in two chains of packed dot
// products. Otherwise they become floats, and the activations are f16. The scales are applied once for each group.

#include "matmul/dequantize.wgsl"
#include "matmul/gemv_shared.wgsl"

// Adds to the sums of the lane's two rows their dot products with one group of a chunk in shared memory. `headers` has
// the x and y of each row's header.
fn dot_fragment(
    fragment: FragmentPointer,
    headers: vec4<f32>,
    slab_chunk: u32,
    group: u32,
    old_sums: vec2<f32>,
) -> vec2<f32> {
    let stats = group_stats[4u * slab_chunk + group];
    #for octet 4
        let x_$octet = shared_vectors[16u * slab_chunk + 4u * $octet + group];
    #end
    var sums = old_sums;
    #for half 2
    {
        let header = select(headers.xy, headers.zw, $half == 1);
        #if F16_WEIGHTS
            var sum = vec4<f32>();
            #for octet 4
                let first_$octet = dequantize_four(fragment, $half, 2u * $octet, header);
                sum = fma(first_$octet, unpack_halves(x_$octet.x, x_$octet.y), sum);
                let second_$octet = dequantize_four(fragment, $half, 2u * $octet + 1u, header);
                sum = fma(second_$octet, unpack_halves(x_$octet.z, x_$octet.w), sum);
            #end
            sums[$half] = fma(sum_of_four(sum), stats.x, sums[$half]);
        #else
            #if INTEGERS
                var high_sum = 0;
                var low_sum = 0;
            #else
                var sum = vec2<f32>();
            #end
            #for octet 4
            {
                let x = x_$octet;
                #if INTEGERS
                    let first = four_codes(fragment, $half, 2u * $octet);
                    let second = four_codes(fragment, $half, 2u * $octet + 1u);
                    high_sum = dot4I8Packed(second, x.z) + (dot4I8Packed(first, x.x) + high_sum);
                    low_sum = dot4I8Packed(second, x.w) + (dot4I8Packed(first, x.y) + low_sum);
                #else
                    let first = four_levels(fragment, $half, 2u * $octet);
                    let second = four_levels(fragment, $half, 2u * $octet + 1u);
                    sum = fma(first.zw, unpack2x16float(x.y), fma(first.xy, unpack2x16float(x.x), sum));
                    sum = fma(second.zw, unpack2x16float(x.w), fma(second.xy, unpack2x16float(x.z), sum));
                #end
                // The weights' scale is applied after the last octet that shares it.
                if $octet == 3 || ($octet == 1 && SUB_BLOCK_SCALES == 1u) {
                    let scaling = scale_and_minimum(fragment, $half, $octet / 2u, header);
                    let x_sum = select(stats.y, stats[1 + $octet / 2], SUB_BLOCK_SCALES == 1u);
                    #if INTEGERS
                        let unscaled = fma(f32(256 * high_sum + low_sum), stats.x, -CODE_OFFSET * x_sum);
                        high_sum = 0;
                        low_sum = 0;
                    #else
                        let unscaled = fma(sum.x + sum.y, stats.x, -HALF_OFFSET * x_sum);
                        sum = vec2<f32>();
                    #end
                    sums[$half] = fma(scaling.x, unscaled, sums[$half]);
                    if MINIMA == 1u {
                        sums[$half] = fma(scaling.y, x_sum, sums[$half]);
                    }
                }
            }
            #end
        #end
    }
    #end
    return sums;
}

// With DEFERRED_RMS, the norm's factor is left for the results.
fn norm_stats_of(token: u32) -> NormStats {
    #if NORM_FIRST
        return token_norms[token];
    #else
        return NormStats(0.0, 1.0);
    #end
}

// The sum of a row's outliers, each times its activation, which is loaded again from the heap.
fn dot_outliers(matrix: Matrix, row: u32, row_start: u32, width: u32, token: u32) -> f32 {
    var sum = 0.0;
    let range = outlier_range(matrix, row);
    for (var i = range.x; i < range.y; i++) {
        let outlier = outlier_at(matrix, i);
        let column = outlier.column / 4u * 4u;
        let x = normalize_four(load_four(args.x, row_start, column, width), norm_stats_of(token), column, width);
        sum = fma(outlier.amount, x[outlier.column % 4u], sum);
    }
    return sum;
}
