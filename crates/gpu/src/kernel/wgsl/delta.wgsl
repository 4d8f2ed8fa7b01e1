// The gated delta rule, then each head's norm and gate. Grid: x runs over value heads, y over spans.
//
// A thread holds one value dimension of the state in its registers, so the tokens go by, one by one, with no barrier.
// Their keys and queries are brought into shared memory TOKENS at a time. With DECODING each span is one token, and
// SLICES threads share a value dimension, so that all that a block reads is in flight at once.

@group(0) @binding(5) var<storage, read_write> states: array<vec4<f32>>;

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    return select(0.0, x, x > 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.02);
}

// `sums` are those of a head's results and of their squares.
fn normalized(x: f32, sums: vec2<f32>) -> f32 {
    let mean = select(0.0, sums.x / f32(VALUE_DIM), a.norm.kind == LAYER);
    return (x - mean) * select(inverseSqrt(max(sums.y / f32(VALUE_DIM) - mean * mean, 0.0) + a.norm.epsilon), 1.0, a.norm.kind == NO_NORM);
}

#if DECODING
const LANES = THREADS / SLICES;

// Each thread's share of the state's products with the key and the query; and each slice's of key², query² and both.
var<workgroup> products: array<vec2<f32>, THREADS>;
var<workgroup> lengths: array<vec4<f32>, SLICES>;
var<workgroup> results: array<vec2<f32>, LANES + 8u>;

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    // A span past the step's is all zeros, and writes nothing.
    let span = span_at(block.y);
    let key_head = select(block.x / (grid.x / a.key_heads), block.x % a.key_heads, a.tiled == 1u);
    let start = block.y * (2u * a.key_heads * KEY_DIM + grid.x * VALUE_DIM);
    let head = block.y * grid.x + block.x;
    let slice = thread / LANES;
    let d = min(thread % LANES, VALUE_DIM - 1u);
    let value = float_at(a.qkv, start + 2u * a.key_heads * KEY_DIM + block.x * VALUE_DIM + d);
    let inputs = vec4(float_at(a.decay, block.x), float_at(a.dt_bias, block.x), float_at(a.decay_inputs, head), float_at(a.beta_inputs, head));
    let epilogue = vec3(float_or(a.norm.weight, d, 1.0), float_or(a.norm.bias, d, 0.0), float_or(a.gate, head * VALUE_DIM + d, 1.0));
    let stored = span.state * (a.state_bytes.x / 16u) + block.x * KEY_QUADS * VALUE_DIM + d;
#for k OWNED
    let quad_$k = $k * SLICES + slice;
    let key_$k = read_four(a.qkv, start + (a.key_heads + key_head) * KEY_DIM, 4u * quad_$k, KEY_DIM);
    let query_$k = read_four(a.qkv, start + key_head * KEY_DIM, 4u * quad_$k, KEY_DIM);
#end
#for k OWNED
    let state_$k = select(states[stored + min(quad_$k, KEY_QUADS - 1u) * VALUE_DIM], vec4<f32>(), span.position == 0u);
#end
    var sums = vec2<f32>();
    var squares = vec4<f32>();
#for k OWNED
    sums += vec2(dot(state_$k, key_$k), dot(state_$k, query_$k));
    squares += vec4(dot(key_$k, key_$k), dot(query_$k, query_$k), dot(key_$k, query_$k), 0.0);
#end
    products[thread] = sums;
    if thread % LANES == 0u { lengths[slice] = squares; }
    workgroupBarrier();

    sums = vec2<f32>();
    squares = vec4<f32>();
#for s SLICES
    sums += products[$s * LANES + thread % LANES];
    squares += lengths[$s];
#end
    let scales = inverseSqrt((squares.xy + 1e-6) * vec2(1.0, f32(KEY_DIM)));
    let decay = exp(inputs.x * softplus(inputs.z + inputs.y));
    let change = scales.x * activate(4u, 0.0, inputs.w) * fma(-decay * scales.x, sums.x, value);
    let result = fma(change, squares.z, decay * sums.y) * scales.y;
    let writes = thread % LANES < VALUE_DIM && span.row_count > 0u;
#for k OWNED
    if writes && quad_$k < KEY_QUADS { states[stored + quad_$k * VALUE_DIM] = fma(vec4(change), key_$k, state_$k * decay); }
#end
    if slice == 0u { results[thread] = select(vec2<f32>(), vec2(result, result * result), writes); }
    workgroupBarrier();
    if thread < 8u {
        sums = vec2<f32>();
        for (var i = 0u; i < LANES; i += 8u) { sums += results[thread + i]; }
        results[LANES + thread] = sums;
    }
    workgroupBarrier();
    if slice > 0u || !writes { return; }
    sums = vec2<f32>();
    for (var i = 0u; i < 8u; i++) { sums += results[LANES + i]; }
    put(a.out, head * VALUE_DIM + d, fma(normalized(result, sums), epilogue.x, epilogue.y) * epilogue.z);
}
#else
// For each token: its key, then its query.
var<workgroup> keys: array<vec4<f32>, 2u * TOKENS * KEY_QUADS>;
// The values, and then the results.
var<workgroup> values: array<f32, TOKENS * THREADS>;
// For each token: the scales of its key and query, its decay and its strength.
var<workgroup> factors: array<f32, 4u * TOKENS>;
var<workgroup> partial: array<vec2<f32>, 8u * TOKENS>;

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    if block.y >= count_of(COUNT_OF_SPANS) { return; }
    let span = span_at(block.y);
    let head = block.x;
    let key_head = select(head / (grid.x / a.key_heads), head % a.key_heads, a.tiled == 1u);
    let width = 2u * a.key_heads * KEY_DIM + grid.x * VALUE_DIM;
    let d = min(thread, VALUE_DIM - 1u);
    let stored = span.state * (a.state_bytes.x / 16u) + head * KEY_QUADS * VALUE_DIM + d;
#for k KEY_QUADS
    var state_$k = select(states[stored + $k * VALUE_DIM], vec4<f32>(), span.position == 0u);
#end
    let gain = float_or(a.norm.weight, d, 1.0);

    for (var first = span.first_row; first < span.first_row + span.row_count; first += TOKENS) {
        let count = min(TOKENS, span.first_row + span.row_count - first);
        for (var i = thread; i < 2u * count * KEY_QUADS; i += THREADS) {
            let start = (first + i / KEY_QUADS / 2u) * width + (select(a.key_heads, 0u, i / KEY_QUADS % 2u == 1u) + key_head) * KEY_DIM;
            keys[i] = read_four(a.qkv, start, 4u * (i % KEY_QUADS), KEY_DIM);
        }
#for n TOKENS
        let row_$n = first + min($nu, count - 1u);
        values[$n * THREADS + thread] = float_at(a.qkv, row_$n * width + 2u * a.key_heads * KEY_DIM + head * VALUE_DIM + d);
        let gate_$n = float_or(a.gate, (row_$n * grid.x + head) * VALUE_DIM + d, 1.0);
#end
        if thread < count {
            let at = (first + thread) * grid.x + head;
            factors[4u * thread + 2u] = exp(float_at(a.decay, head) * softplus(float_at(a.decay_inputs, at) + float_at(a.dt_bias, head)));
            factors[4u * thread + 3u] = activate(4u, 0.0, float_at(a.beta_inputs, at));
        }
        workgroupBarrier();
        if thread < 2u * count {
            var squares = vec4<f32>();
            for (var i = 0u; i < KEY_QUADS; i++) { squares = fma(keys[thread * KEY_QUADS + i], keys[thread * KEY_QUADS + i], squares); }
            factors[thread / 2u * 4u + thread % 2u] = inverseSqrt((add_up(squares) + 1e-6) * select(1.0, f32(KEY_DIM), thread % 2u == 1u));
        }
        workgroupBarrier();

        for (var n = 0u; n < count; n++) {
            let decay = factors[4u * n + 2u];
            var recalled = vec4<f32>();
            var result = vec4<f32>();
#for k KEY_QUADS
            recalled = fma(state_$k, keys[2u * n * KEY_QUADS + $k], recalled);
#end
            let change = vec4(factors[4u * n] * factors[4u * n + 3u] * fma(-decay * factors[4u * n], add_up(recalled), values[n * THREADS + thread]));
#for k KEY_QUADS
            state_$k = fma(change, keys[2u * n * KEY_QUADS + $k], state_$k * decay);
            result = fma(state_$k, keys[(2u * n + 1u) * KEY_QUADS + $k], result);
#end
            values[n * THREADS + thread] = add_up(result) * factors[4u * n + 1u];
            if span.saved_states > 0u && first + n + 1u < span.first_row + span.row_count && thread < VALUE_DIM {
                let other = stored + (saved_state(span, first + n - span.first_row) - span.state) * (a.state_bytes.x / 16u);
#for k KEY_QUADS
                states[other + $k * VALUE_DIM] = state_$k;
#end
            }
        }
        workgroupBarrier();

        for (var i = thread; i < 8u * count; i += THREADS) {
            var sums = vec2<f32>();
            for (var j = i % 8u; j < VALUE_DIM; j += 8u) {
                let x = values[i / 8u * THREADS + j];
                sums = fma(vec2(1.0, x), vec2(x), sums);
            }
            partial[i] = sums;
        }
        workgroupBarrier();
#for n TOKENS
        if $n < count && thread < VALUE_DIM {
            var sums = vec2<f32>();
            for (var i = 0u; i < 8u; i++) { sums += partial[8u * $n + i]; }
            let y = fma(normalized(values[$n * THREADS + thread], sums), gain, float_or(a.norm.bias, d, 0.0));
            put(a.out, (row_$n * grid.x + head) * VALUE_DIM + d, y * gate_$n);
        }
#end
    }
    if thread >= VALUE_DIM { return; }
#for k KEY_QUADS
    states[stored + $k * VALUE_DIM] = state_$k;
#end
}
#end
