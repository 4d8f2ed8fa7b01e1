// `delta.wgsl` for spans of one token.
//
// Grid: a block is KEY_SLICES slices, each with a lane for every value dimension. The slices take the key's vectors in
// turn, THREAD_VECTORS each, so that all of a block's loads are in flight at once.
// Order: a thread sums its vectors in turn, and then the slices are added in turn. For the norm, each of 8 threads adds
// every 8th result, and then those 8 are added in turn.

#include "common/activation.wgsl"
#include "common/batch.wgsl"
#include "recurrent/delta_state.wgsl"

const SLICE_LANES = THREADS / KEY_SLICES;

// Each thread's share of Sᵀ k and Sᵀ q.
var<workgroup> thread_dots: array<vec2<f32>, THREADS>;
// Each slice's share of k · k, q · q and k · q.
var<workgroup> slice_dots: array<vec4<f32>, KEY_SLICES>;
// Each result with its square, and then the 8 partial sums of those.
var<workgroup> results: array<vec2<f32>, SLICE_LANES + 8u>;

@compute @workgroup_size(THREADS)
fn main_kernel(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    // A span past the step's is all zeros, and writes nothing.
    let row = block.y;
    let span = span_at(row);
    let head = block.x;
    let value_heads = grid.x;
    let key_head = select(head / (value_heads / args.key_heads), head % args.key_heads, args.tiled == 1u);
    let row_start = row * (2u * args.key_heads * KEY_DIM + value_heads * VALUE_DIM);
    let head_index = row * value_heads + head;
    let slice = thread / SLICE_LANES;
    let dim = min(thread % SLICE_LANES, VALUE_DIM - 1u);

    let value = load_float(args.qkv, row_start + 2u * args.key_heads * KEY_DIM + head * VALUE_DIM + dim);
    let decay_rate = load_float(args.decay, head);
    let dt_bias = load_float(args.dt_bias, head);
    let decay_input = load_float(args.decay_inputs, head_index);
    let beta_input = load_float(args.beta_inputs, head_index);
    let norm_weight = load_float_or(args.norm.weight, dim, 1.0);
    let norm_bias = load_float_or(args.norm.bias, dim, 0.0);
    let gate = load_float_or(args.gate, head_index * VALUE_DIM + dim, 1.0);
    let state_start = span.state * (args.state_bytes.x / 16u) + head * KEY_VECTORS * VALUE_DIM + dim;
    #for i THREAD_VECTORS
        let vector_$i = $i * KEY_SLICES + slice;
        let key_$i = load_four(args.qkv, row_start + (args.key_heads + key_head) * KEY_DIM, 4u * vector_$i, KEY_DIM);
        let query_$i = load_four(args.qkv, row_start + key_head * KEY_DIM, 4u * vector_$i, KEY_DIM);
    #end
    #for i THREAD_VECTORS
        let stored_$i = states[state_start + min(vector_$i, KEY_VECTORS - 1u) * VALUE_DIM];
        let state_$i = select(stored_$i, vec4<f32>(), span.position == 0u);
    #end

    // All dot products are with the old state, and with the key and the query before they are scaled.
    var sums = vec2<f32>();
    var key_query_dots = vec4<f32>();
    #for i THREAD_VECTORS
        sums += vec2(dot(state_$i, key_$i), dot(state_$i, query_$i));
        key_query_dots += vec4(dot(key_$i, key_$i), dot(query_$i, query_$i), dot(key_$i, query_$i), 0.0);
    #end
    thread_dots[thread] = sums;
    if thread % SLICE_LANES == 0u {
        slice_dots[slice] = key_query_dots;
    }
    workgroupBarrier();
    sums = vec2<f32>();
    key_query_dots = vec4<f32>();
    #for slice KEY_SLICES
        sums += thread_dots[$slice * SLICE_LANES + thread % SLICE_LANES];
        key_query_dots += slice_dots[$slice];
    #end

    // The new state is `decay · S + key · update`, so its product with the query follows from those of the old one.
    let decay = exp(decay_rate * softplus(decay_input + dt_bias));
    #if MAMBA2
        let update = softplus(beta_input + dt_bias) * value;
        let result = fma(load_float(args.skip, head), value, fma(update, key_query_dots.z, decay * sums.y));
    #else
        let scales = inverseSqrt((key_query_dots.xy + LENGTH_EPSILON) * vec2(1.0, f32(KEY_DIM)));
        let key_scale = scales.x;
        let query_scale = scales.y;
        let beta = activate(SIGMOID, 0.0, beta_input);
        let update = key_scale * beta * fma(-decay * key_scale, sums.x, value);
        let result = fma(update, key_query_dots.z, decay * sums.y) * query_scale;
    #end
    let exists = thread % SLICE_LANES < VALUE_DIM && span.row_count > 0u;
    #for i THREAD_VECTORS
        if exists && vector_$i < KEY_VECTORS {
            states[state_start + vector_$i * VALUE_DIM] = fma(vec4(update), key_$i, state_$i * decay);
        }
    #end

    // The first slice normalises and stores the results.
    if slice == 0u {
        results[thread] = select(vec2<f32>(), vec2(result, result * result), exists);
    }
    workgroupBarrier();
    if thread < 8u {
        sums = vec2<f32>();
        for (var i = 0u; i < SLICE_LANES; i += 8u) {
            sums += results[thread + i];
        }
        results[SLICE_LANES + thread] = sums;
    }
    workgroupBarrier();
    if slice > 0u || !exists {
        return;
    }
    sums = vec2<f32>();
    for (var i = 0u; i < 8u; i++) {
        sums += results[SLICE_LANES + i];
    }
    let normed = fma(normalize_result(result, sums), norm_weight, norm_bias);
    store_float(args.out, head_index * VALUE_DIM + dim, normed * gate);
}
