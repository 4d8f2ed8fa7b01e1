// `delta.wgsl` for spans of any length.
//
// Grid: a thread holds one value dimension of the state in its registers, so the tokens go by, one by one, with no
// barrier. Their inputs are brought into shared memory TOKENS at a time.
// Order: the key's vectors in turn, and then the four numbers of a vector. For the norm, each of 8 threads adds every
// 8th result, and then those 8 are added in turn.

#include "common/activation.wgsl"
#include "common/batch.wgsl"
#include "recurrent/delta_state.wgsl"

// Where a token's decay and β lie among its four `token_factors`. The scales of its key and its query come first.
const DECAY = 2u;
const BETA = 3u;

// For each token, its key and then its query, before they are scaled.
var<workgroup> keys_and_queries: array<vec4<f32>, 2u * TOKENS * KEY_VECTORS>;
// The values as [token][thread]. Each result takes the place of its value.
var<workgroup> values: array<f32, TOKENS * THREADS>;
var<workgroup> token_factors: array<f32, 4u * TOKENS>;
// For each token, 8 partial sums of its results and of their squares.
var<workgroup> norm_sums: array<vec2<f32>, 8u * TOKENS>;

@compute @workgroup_size(THREADS)
fn main_kernel(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    if block.y >= as_uniform(thread, count_of(COUNT_OF_SPANS)) {
        return;
    }
    let span = uniform_span_at(thread, block.y);
    let head = block.x;
    let value_heads = grid.x;
    let key_head = select(head / (value_heads / args.key_heads), head % args.key_heads, args.tiled == 1u);
    // A row of `args.qkv` has all queries, then all keys, and then all values.
    let values_start = 2u * args.key_heads * KEY_DIM;
    let width = values_start + value_heads * VALUE_DIM;
    let dim = min(thread, VALUE_DIM - 1u);
    let slot_vectors = args.state_bytes.x / 16u;
    let state_start = span.state * slot_vectors + head * KEY_VECTORS * VALUE_DIM + dim;
    #for v KEY_VECTORS
        var state_$v = select(states[state_start + $v * VALUE_DIM], vec4<f32>(), span.position == 0u);
    #end
    let norm_weight = load_float_or(args.norm.weight, dim, 1.0);

    for (var first_row = span.first_row; first_row < span.first_row + span.row_count; first_row += TOKENS) {
        // The block loads the next tokens' inputs, and computes their factors.
        let end_row = span.first_row + span.row_count;
        let tokens = min(TOKENS, end_row - first_row);
        for (var i = thread; i < 2u * tokens * KEY_VECTORS; i += THREADS) {
            let row = first_row + i / KEY_VECTORS / 2u;
            let is_query = i / KEY_VECTORS % 2u == 1u;
            let head_start = row * width + (select(args.key_heads, 0u, is_query) + key_head) * KEY_DIM;
            keys_and_queries[i] = load_four(args.qkv, head_start, 4u * (i % KEY_VECTORS), KEY_DIM);
        }
        #for token TOKENS
            let row_$token = first_row + min($token, tokens - 1u);
            let value_index_$token = row_$token * width + values_start + head * VALUE_DIM + dim;
            values[$token * THREADS + thread] = load_float(args.qkv, value_index_$token);
            let out_index_$token = (row_$token * value_heads + head) * VALUE_DIM + dim;
            let gate_$token = load_float_or(args.gate, out_index_$token, 1.0);
        #end
        if thread < tokens {
            let head_index = (first_row + thread) * value_heads + head;
            let decay_rate = load_float(args.decay, head);
            let time_step = softplus(load_float(args.decay_inputs, head_index) + load_float(args.dt_bias, head));
            token_factors[4u * thread + DECAY] = exp(decay_rate * time_step);
            let beta_input = load_float(args.beta_inputs, head_index);
            #if MAMBA2
                token_factors[4u * thread + BETA] = softplus(beta_input + load_float(args.dt_bias, head));
            #else
                token_factors[4u * thread + BETA] = activate(SIGMOID, 0.0, beta_input);
            #end
        }
        workgroupBarrier();
        #if MAMBA2
            let skip = load_float(args.skip, head);
        #else
            if thread < 2u * tokens {
                // An even thread takes a key, and an odd one a query.
                var squares = vec4<f32>();
                for (var i = 0u; i < KEY_VECTORS; i++) {
                    let index = thread * KEY_VECTORS + i;
                    squares = fma(keys_and_queries[index], keys_and_queries[index], squares);
                }
                let squared_length = sum_of_four(squares) + LENGTH_EPSILON;
                let scale = inverseSqrt(squared_length * select(1.0, f32(KEY_DIM), thread % 2u == 1u));
                token_factors[thread / 2u * 4u + thread % 2u] = scale;
            }
            workgroupBarrier();
        #end

        // This is the recurrence.
        for (var token = 0u; token < tokens; token++) {
            let key_start = 2u * token * KEY_VECTORS;
            let query_start = (2u * token + 1u) * KEY_VECTORS;
            let decay = token_factors[4u * token + DECAY];
            var result = vec4<f32>();
            #if MAMBA2
                let value = values[token * THREADS + thread];
                let update = vec4(token_factors[4u * token + BETA] * value);
            #else
                var state_dot_key = vec4<f32>();
                #for v KEY_VECTORS
                    state_dot_key = fma(state_$v, keys_and_queries[key_start + $v], state_dot_key);
                #end
                let scaled_beta = token_factors[4u * token] * token_factors[4u * token + BETA];
                let scaled_decay = -decay * token_factors[4u * token];
                let error = fma(scaled_decay, sum_of_four(state_dot_key), values[token * THREADS + thread]);
                let update = vec4(scaled_beta * error);
            #end
            #for v KEY_VECTORS
                state_$v = fma(update, keys_and_queries[key_start + $v], state_$v * decay);
                result = fma(state_$v, keys_and_queries[query_start + $v], result);
            #end
            #if MAMBA2
                values[token * THREADS + thread] = fma(skip, value, sum_of_four(result));
            #else
                values[token * THREADS + thread] = sum_of_four(result) * token_factors[4u * token + 1u];
            #end
            // The state after each row but the last is saved, if the span asks for that.
            if span.saved_states > 0u && first_row + token + 1u < end_row && thread < VALUE_DIM {
                let saved_slot = saved_state(span, first_row + token - span.first_row);
                let saved_start = state_start + (saved_slot - span.state) * slot_vectors;
                #for v KEY_VECTORS
                    states[saved_start + $v * VALUE_DIM] = state_$v;
                #end
            }
        }
        workgroupBarrier();

        // The block normalises and stores the results.
        for (var i = thread; i < 8u * tokens; i += THREADS) {
            var sums = vec2<f32>();
            for (var j = i % 8u; j < VALUE_DIM; j += 8u) {
                let x = values[i / 8u * THREADS + j];
                sums = fma(vec2(1.0, x), vec2(x), sums);
            }
            norm_sums[i] = sums;
        }
        workgroupBarrier();
        #for token TOKENS
            if $token < tokens && thread < VALUE_DIM {
                var sums = vec2<f32>();
                for (var i = 0u; i < 8u; i++) {
                    sums += norm_sums[8u * $token + i];
                }
                let unweighted = normalize_result(values[$token * THREADS + thread], sums);
                let normed = fma(unweighted, norm_weight, load_float_or(args.norm.bias, dim, 0.0));
                store_float(args.out, out_index_$token, normed * gate_$token);
            }
        #end
    }

    if thread >= VALUE_DIM {
        return;
    }
    #for v KEY_VECTORS
        states[state_start + $v * VALUE_DIM] = state_$v;
    #end
}
