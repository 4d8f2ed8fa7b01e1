// The causal convolution. Grid: x runs over blocks of ROWS rows of a span, y over channels, a thread each.
// The state is the last TAPS − 1 inputs, as [tap][channel]. Only a span's first block reads it, so that one renews it.

@group(0) @binding(5) var<storage, read_write> states: array<f32>;

const KEPT = TAPS - 1u;

// Input `i` of the state followed by the span.
fn input_at(span: Span, channel: u32, i: u32) -> f32 {
    if i >= KEPT { return float_at(a.x, (span.first_row + min(i - KEPT, span.row_count - 1u)) * a.width + channel); }
    return select(states[span.state * (a.state_bytes.x / 4u) + i * a.width + channel], 0.0, span.position == 0u);
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    // With one row a block, each span has one row, or none if it is past the step's.
    var place = vec2(block.x, 0u);
    if ROWS > 1u { place = locate(block.x, 1u, ROWS); }
    var span = span_at(place.x);
    let channel = block.y * THREADS + thread;
    if place.y >= span.row_count || channel >= a.width { return; }
    if ROWS == 1u { span.row_count = 1u; }
    var sums: array<f32, ROWS>;
    for (var tap = 0u; tap < TAPS; tap++) {
        let weight = float_at(a.weights, channel * TAPS + tap);
#for i ROWS
        sums[$i] = fma(weight, input_at(span, channel, place.y + $i + tap), sums[$i]);
#end
    }
    for (var row = 0u; span.saved_states > 0u && row + 1u < span.row_count && place.y == 0u; row++) {
        for (var i = 0u; i < KEPT; i++) { states[saved_state(span, row) * (a.state_bytes.x / 4u) + i * a.width + channel] = input_at(span, channel, row + 1u + i); }
    }
    for (var i = 0u; i < KEPT && place.y == 0u; i++) {
        states[span.state * (a.state_bytes.x / 4u) + i * a.width + channel] = input_at(span, channel, span.row_count + i);
    }
#for i ROWS
    if place.y + $i < span.row_count { put(a.out, (span.first_row + place.y + $i) * a.width + channel, activate(a.activation_kind, a.activation_constant, sums[$i])); }
#end
}
