// Brings a slab of the input of `gemv.wgsl` into shared memory: normalised, times any column factors, and rounded to 16
// bits with a scale for each group of 32.
//
// A thread takes an octet at a time, so four neighbouring threads hold a group. Items number the slab's octets as
// [token][input copy][octet].

#include "matmul/dequantize.wgsl"
#include "matmul/gemv_shared.wgsl"
#include "matmul/split_bytes.wgsl"

// What a group's greatest magnitude is scaled to.
const GROUP_TOP = select(16384.0, INTEGER_TOP, INTEGERS == 1u);

// Says where a slab comes from.
struct Slab {
    // The part's first matrix, and the `base` of both, whose column factors apply to the input.
    matrix: Matrix,
    bases: vec2<u32>,
    // Where the first token's row begins in `args.x`, and its columns.
    row_start: u32,
    width: u32,
    first_column: u32,
    // The octets of each token and input copy. The last slab may have fewer than fit.
    octets: u32,
}

struct Octet {
    low: vec4<f32>,
    high: vec4<f32>,
    // With DEFERRED_RMS, that of the numbers before the norm's weight.
    sum_of_squares: f32,
}

// A slab has a row for each token and input copy. With one token, no division is needed to find an item's.
fn slab_row_of(slab: Slab, item: u32) -> u32 {
    return select(item / slab.octets, HAS_SECOND_COPY * u32(item >= slab.octets), TOKENS == 1u);
}

fn load_octet(slab: Slab, item: u32) -> Octet {
    let slab_row = slab_row_of(slab, item);
    let side = slab_row % INPUT_COPIES;
    let token = slab_row / INPUT_COPIES;
    let row_start = slab.row_start + token * args.width + TWO_INPUTS * side * slab.width;
    let column = slab.first_column + 8u * (item - slab_row * slab.octets);
    var x = Octet(
        load_four(args.x, row_start, column, slab.width),
        load_four(args.x, row_start, column + 4u, slab.width),
        0.0,
    );
    #if DEFERRED_RMS
        x = Octet(
            x.low * load_four(args.norm.weight, 0u, column, slab.width),
            x.high * load_four(args.norm.weight, 0u, column + 4u, slab.width),
            dot(x.low, x.low) + dot(x.high, x.high),
        );
    #end
    #if NORM_FIRST
        x = Octet(
            normalize_four(x.low, token_norms[token], column, slab.width),
            normalize_four(x.high, token_norms[token], column + 4u, slab.width),
            0.0,
        );
    #end
    #if COLUMN_FACTORS
        let base = select(slab.bases.x, slab.bases.y, side == 1u);
        let factors = eight_column_factors(Matrix(side, base, slab.matrix.tiles, slab.matrix.chunks), column);
        x = Octet(
            x.low * unpack_halves(factors.x, factors.y),
            x.high * unpack_halves(factors.z, factors.w),
            x.sum_of_squares,
        );
    #end
    return x;
}

// Rounds four numbers within ±GROUP_TOP. For integers, x gets their high bytes and y their low bytes.
fn round_four(x: vec4<f32>) -> vec2<u32> {
    #if INTEGERS
        return split_into_bytes(x);
    #else
        return vec2(pack2x16float(x.xy), pack2x16float(x.zw));
    #end
}

// Rounds an octet into shared memory. A thread whose item does not exist must still take part in the shuffles.
fn store_octet(slab: Slab, item: u32, x: Octet, exists: bool) {
    var max_abs = max(max_abs_bits(x.low), max_abs_bits(x.high));
    // These become the sums of this thread's half of the group, of the other half, and of all the squares.
    var sums = vec3(sum_of_four(x.low + x.high), 0.0, x.sum_of_squares);
    #if SUBGROUPS
        max_abs = max(max_abs, subgroupShuffleXor(max_abs, 1u));
        max_abs = max(max_abs, subgroupShuffleXor(max_abs, 2u));
        sums.x += subgroupShuffleXor(sums.x, 1u);
        sums.y = subgroupShuffleXor(sums.x, 2u);
        #if DEFERRED_RMS
            sums.z += subgroupShuffleXor(sums.z, 1u);
            sums.z += subgroupShuffleXor(sums.z, 2u);
        #end
    #else
        // With no shuffles, each thread loads the group's other octets for itself.
        for (var neighbour = 1u; neighbour < 4u; neighbour++) {
            let other = load_octet(slab, item ^ neighbour);
            max_abs = max(max_abs, max(max_abs_bits(other.low), max_abs_bits(other.high)));
            let its_half = select(vec2(0.0, 1.0), vec2(1.0, 0.0), neighbour == 1u);
            sums += vec3(sum_of_four(other.low + other.high) * its_half, other.sum_of_squares);
        }
    #end
    if !exists {
        return;
    }
    // In shared memory, each row has the room of a whole slab.
    let octet = item + slab_row_of(slab, item) * (16u * SLAB_CHUNKS - slab.octets);
    let factor = scaling_factor(max_abs, GROUP_TOP);
    let index = octet / 16u * 16u + octet % 4u * 4u + octet % 16u / 4u;
    shared_vectors[index] = vec4(round_four(x.low * factor), round_four(x.high * factor));
    if octet % 4u == 0u {
        let first_sum = select(sums.x + sums.y, sums.x, SUB_BLOCK_SCALES == 1u);
        group_stats[octet / 4u] = vec4(bitcast<f32>(max_abs) / GROUP_TOP, first_sum, sums.yz);
    }
}

// The whole block must call this, and then pass a barrier. Each thread has LOAD_ROUNDS octets in flight together.
fn stage_slab(thread: u32, slab: Slab, tokens: u32) {
    let items = tokens * INPUT_COPIES * slab.octets;
    for (var first_item = 0u; first_item < items; first_item += LOAD_ROUNDS * THREADS) {
        #for round LOAD_ROUNDS
            let item_$round = first_item + $round * THREADS + thread;
            let x_$round = load_octet(slab, min(item_$round, items - 1u));
        #end
        #for round LOAD_ROUNDS
            store_octet(slab, min(item_$round, items - 1u), x_$round, item_$round < items);
        #end
    }
}
