// A query, a key or a value on its way into attention: normalised, rotated by RoPE, and perhaps stored in the KV cache.
//
// A team of HEAD_LANES neighbouring threads shares a head, and takes its dimensions in turn, four at a time. RoPE
// rotates dimension i with dimension i + ROPE_PAIRS.
//
// Order: a thread sums its dimensions in turn, and then the team's threads are added in turn.
//
// Constants:
//   BLOCK_HEADS  the heads that a block keeps, one for each of its first teams
//   HEAD_ROUNDS  the vectors of four dimensions that a thread takes

#include "attention/kv_cache.wgsl"
#include "common/math.wgsl"

const HEAD_LANES = 16u;
// The vectors of four in a head.
const HEAD_VECTORS = PADDED_DIM / 4u;

// The heads after the norm and RoPE, as [team][dimension].
var<workgroup> heads: array<vec4<f32>, BLOCK_HEADS * HEAD_VECTORS>;
// For each thread, the sum of its numbers and that of their squares, before the norm.
var<workgroup> thread_sums: array<vec2<f32>, THREADS>;
// For each thread, the `max_abs_bits` of its numbers in `heads`.
var<workgroup> thread_max_abs: array<u32, THREADS>;

// Four dimensions of a head before the norm, with the norm's vectors for them.
struct RawDims {
    x: vec4<f32>,
    norm_weight: vec4<f32>,
    norm_bias: vec4<f32>,
}

// Loads the numbers at `start + indices`, or `fallback` if the address is null. With ALIGNED they must be one vector.
fn gather_four(address: Address, start: u32, indices: vec4<u32>, fallback: f32) -> vec4<f32> {
    #if ALIGNED
        let is_null = address.x == 0u;
        return select(load_vector(address, select((start + indices.x) / 4u, 0u, is_null)), vec4(fallback), is_null);
    #else
        return vec4(
            load_float_or(address, start + indices.x, fallback),
            load_float_or(address, start + indices.y, fallback),
            load_float_or(address, start + indices.z, fallback),
            load_float_or(address, start + indices.w, fallback),
        );
    #end
}

fn load_raw_dims(source: HeadSource, head_start: u32, dims: vec4<u32>) -> RawDims {
    let x = gather_four(source.x, head_start, dims, 0.0);
    let norm_weight = gather_four(source.norm.weight, 0u, dims, 1.0);
    let norm_bias = gather_four(source.norm.bias, 0u, dims, 0.0);
    return RawDims(x, norm_weight, norm_bias);
}

// `stats` has the head's mean and its 1 / rms.
fn normalize_dims(raw: RawDims, stats: vec2<f32>) -> vec4<f32> {
    return fma((raw.x - stats.x) * stats.y, raw.norm_weight, raw.norm_bias);
}

// Each of the first BLOCK_HEADS teams fills its place in `heads` with the head that begins at number `head_start` of
// its source. `row` is the head's row of the step. The whole block must call this.
fn load_heads(thread: u32, source: HeadSource, row: u32, head_start: u32) {
    let team = thread / HEAD_LANES;
    var sums = vec2<f32>();
    #for i HEAD_ROUNDS
        // In place of the padding, a thread loads the head's first dimensions, and later replaces them with zeros.
        let first_dim_$i = 4u * (thread % HEAD_LANES + $i * HEAD_LANES);
        let exists_$i = are_within(first_dim_$i, HEAD_DIM);
        let dims_$i = select(vec4(0u, 1u, 2u, 3u) % HEAD_DIM, vec4(first_dim_$i) + vec4(0u, 1u, 2u, 3u), exists_$i);
        let rotates_$i = (dims_$i < vec4(2u * ROPE_PAIRS)) & vec4(source.cos_sin.x != 0u);
        let is_second_$i = dims_$i >= vec4(ROPE_PAIRS);
        let pairs_$i = row * ROPE_PAIRS + select(dims_$i, dims_$i - ROPE_PAIRS, is_second_$i);
        let cos_indices_$i = 2u * pairs_$i * vec4<u32>(rotates_$i);
        let raw_$i = load_raw_dims(source, head_start, dims_$i);
        let partner_dims_$i = select(dims_$i + ROPE_PAIRS, dims_$i - ROPE_PAIRS, is_second_$i);
        let partner_$i = load_raw_dims(source, head_start, select(dims_$i, partner_dims_$i, rotates_$i));
        #if ALIGNED
            let cos_sin_$i = array(
                load_vector(source.cos_sin, cos_indices_$i.x / 4u),
                load_vector(source.cos_sin, cos_indices_$i.x / 4u + 1u),
            );
            let cosines_$i = vec4(cos_sin_$i[0].xz, cos_sin_$i[1].xz);
            let sines_$i = vec4(cos_sin_$i[0].yw, cos_sin_$i[1].yw);
        #else
            let cosines_$i = gather_four(source.cos_sin, 0u, cos_indices_$i, 1.0);
            let sines_$i = gather_four(source.cos_sin, 1u, cos_indices_$i, 0.0);
        #end
        let x_$i = select(vec4<f32>(), raw_$i.x, exists_$i);
        sums += vec2(sum_of_four(x_$i), dot(x_$i, x_$i));
    #end
    thread_sums[thread] = sums;
    workgroupBarrier();

    var max_abs = 0u;
    if team < BLOCK_HEADS {
        sums = vec2<f32>();
        for (var lane = 0u; lane < HEAD_LANES; lane++) {
            sums += thread_sums[team * HEAD_LANES + lane];
        }
        let mean = select(0.0, sums.x / f32(HEAD_DIM), source.norm.kind == LAYER);
        let inverse_rms = inverseSqrt(max(sums.y / f32(HEAD_DIM) - mean * mean, 0.0) + source.norm.epsilon);
        let stats = vec2(mean, select(inverse_rms, 1.0, source.norm.kind == NO_NORM));
        #for i HEAD_ROUNDS
            if first_dim_$i < PADDED_DIM {
                let normed = normalize_dims(raw_$i, stats);
                let signed_sines = select(-sines_$i, sines_$i, is_second_$i);
                let rotated = fma(normed, cosines_$i, normalize_dims(partner_$i, stats) * signed_sines);
                let x = select(vec4<f32>(), select(normed, rotated, rotates_$i), exists_$i);
                heads[team * HEAD_VECTORS + first_dim_$i / 4u] = x;
                max_abs = max(max_abs, max_abs_bits(x));
            }
        #end
    }
    thread_max_abs[thread] = max_abs;
    workgroupBarrier();
}

// A team writes its head to the KV cache: an even team as a key, and an odd one as a value. `page` comes from
// `find_page`, and `slot` is the position within it.
fn store_to_cache(thread: u32, page: u32, slot: u32) {
    let team = thread / HEAD_LANES;
    var max_abs = 0u;
    for (var lane = 0u; lane < HEAD_LANES; lane++) {
        max_abs = max(max_abs, thread_max_abs[team * HEAD_LANES + lane]);
    }
    // For f16 only the exponent is kept, so that scaling rounds nothing. A NaN stays one.
    max_abs = select(max_abs & INFINITY_BITS, max_abs, KV_INT8 == 1u || max_abs >= INFINITY_BITS);
    let top = f32(128u - KV_INT8);
    let factor = scaling_factor(max_abs, top);
    for (var piece = thread % HEAD_LANES; piece < KV_PIECES; piece += HEAD_LANES) {
        #if KV_INT8
            #for i 4
                let word_$i = pack4x8snorm(round(heads[team * HEAD_VECTORS + 4u * piece + $i] * factor) / top);
            #end
            let rounded = vec4(word_0, word_1, word_2, word_3);
        #else
            let low = heads[team * HEAD_VECTORS + 2u * piece] * factor;
            let high = heads[team * HEAD_VECTORS + 2u * piece + 1u] * factor;
            let rounded = vec4(
                pack2x16float(low.xy),
                pack2x16float(low.zw),
                pack2x16float(high.xy),
                pack2x16float(high.zw),
            );
        #end
        let words = select(vec4<u32>(), rounded, max_abs < INFINITY_BITS);
        if team % 2u == 0u {
            kv_cache_vectors[page / 4u + piece * PAGE_TOKENS + slot] = words;
        } else if VALUES_ARE_KEYS == 0u {
            #for i 4
                kv_cache[page + VALUES_START + slot * KV_WORDS + 4u * piece + $i] = words[$i];
            #end
        }
    }
    if thread % HEAD_LANES == 0u {
        kv_cache[page + SCALES_START + team % 2u * PAGE_TOKENS + slot] = bitcast<u32>(bitcast<f32>(max_abs) / top);
    }
}
