// The causal depthwise convolution with CONV_TAPS taps, and with a bias if HAS_BIAS, and then an activation.
//
// Layout: the state is the last CONV_TAPS − 1 inputs, as [slot][tap][channel]. Only a span's first block reads it, so
// that block also updates it.
// Grid: x runs over blocks of BLOCK_ROWS rows of a span, and y over channels, a thread for each. When decoding,
// BLOCK_ROWS is 1 and each span has one row, or none if it is past the step's.
// Order: the bias, and then the taps in turn, from the oldest input on.

#include "common/activation.wgsl"
#include "common/batch.wgsl"

@group(0) @binding(5) var<storage, read_write> states: array<f32>;

const STATE_ROWS = CONV_TAPS - 1u;

// `index` counts the rows of the state, and then those of the span.
fn input_at(span: Span, channel: u32, index: u32) -> f32 {
    if index >= STATE_ROWS {
        let row = span.first_row + min(index - STATE_ROWS, span.row_count - 1u);
        return load_float(args.x, row * args.width + channel);
    }
    let stored = states[span.state * (args.state_bytes.x / 4u) + index * args.width + channel];
    return select(stored, 0.0, span.position == 0u);
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    var span_and_row = vec2(block.x, 0u);
    if BLOCK_ROWS > 1u {
        span_and_row = find_span(block.x, 1u, BLOCK_ROWS);
    }
    var span = span_at(span_and_row.x);
    // The block's first row within its span.
    let first_row = span_and_row.y;
    let channel = block.y * THREADS + thread;
    if first_row >= span.row_count || channel >= args.width {
        return;
    }
    // This changes nothing, but makes the count a constant.
    if BLOCK_ROWS == 1u {
        span.row_count = 1u;
    }

    var sums: array<f32, BLOCK_ROWS>;
    #if HAS_BIAS
        let bias = load_float(args.bias, channel);
        #for i BLOCK_ROWS
            sums[$i] = bias;
        #end
    #end
    for (var tap = 0u; tap < CONV_TAPS; tap++) {
        let weight = load_float(args.weights, channel * CONV_TAPS + tap);
        #for i BLOCK_ROWS
            sums[$i] = fma(weight, input_at(span, channel, first_row + $i + tap), sums[$i]);
        #end
    }

    // The state after each row but the last is saved, if the span asks for that, before the old state is overwritten.
    for (var row = 0u; span.saved_states > 0u && row + 1u < span.row_count && first_row == 0u; row++) {
        for (var i = 0u; i < STATE_ROWS; i++) {
            let state_start = saved_state(span, row) * (args.state_bytes.x / 4u);
            states[state_start + i * args.width + channel] = input_at(span, channel, row + 1u + i);
        }
    }
    for (var i = 0u; i < STATE_ROWS && first_row == 0u; i++) {
        let state_start = span.state * (args.state_bytes.x / 4u);
        states[state_start + i * args.width + channel] = input_at(span, channel, span.row_count + i);
    }

    #for i BLOCK_ROWS
        if first_row + $i < span.row_count {
            let result = activate(args.activation_kind, args.activation_constant, sums[$i]);
            store_float(args.out, (span.first_row + first_row + $i) * args.width + channel, result);
        }
    #end
}
