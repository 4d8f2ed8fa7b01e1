// The causal depthwise convolution with CONV_TAPS taps, and with a bias if HAS_BIAS, and then an activation.
//
// The state is the last CONV_TAPS − 1 inputs, as [tap][channel]. Only a span's first block reads it, so that block also
// updates it.
//
// Grid: x runs over blocks of BLOCK_ROWS rows of a span, and y over channels, a thread for each. When decoding,
// BLOCK_ROWS is 1 and each span has one row.
// Order: the bias, and then the taps in turn, from the oldest input on.

#include "common/activation.cuh"
#include "common/batch.cuh"
#include "common/pdl.cuh"

constexpr int STATE_ROWS = CONV_TAPS - 1;
static_assert(BLOCK_ROWS >= STATE_ROWS || BLOCK_ROWS == 1, "only a span's first block may need the state");

KERNEL(THREADS, 1) {
    // The trigger comes early, because the delta rule that follows has much state to fetch.
    pdl_trigger();
    const u32 channel = blockIdx.y * THREADS + threadIdx.x;
    // The block's first row within its span. When decoding, a spare block takes row 1 of span 0, which does not exist.
    u32 first_row = blockIdx.x < count_of(args.batch, COUNT_OF_TOKENS) ? 0 : 1;
    const Span span = BLOCK_ROWS == 1 ? args.batch.spans[first_row ? 0 : blockIdx.x]
                                      : find_span(args.batch, blockIdx.x, 1, BLOCK_ROWS, first_row);
    if (first_row >= span.row_count || channel >= args.width) {
        return;
    }

    float* state = (float*)(span.state + args.state_start) + channel;
    const float* x = args.x + (u64)span.first_row * args.width + channel;
    float weights[CONV_TAPS];
    // The inputs of the STATE_ROWS rows before the block's, and then those of its own.
    float inputs[STATE_ROWS + BLOCK_ROWS];
    // The spare entry keeps the array from being empty.
    float new_state[STATE_ROWS + 1];
    UNROLL
    for (int tap = 0; tap < CONV_TAPS; tap++) {
        weights[tap] = args.weights[channel * CONV_TAPS + tap];
    }
    const float bias = HAS_BIAS ? args.bias[channel] : 0;
    // `row` is negative, since it counts from the span's start.
    auto past_input = [&](int row) { return span.position ? state[(STATE_ROWS + row) * args.width] : 0; };
    if (first_row == 0) {
        UNROLL
        for (int i = 0; i < STATE_ROWS; i++) {
            inputs[i] = past_input(i - STATE_ROWS);
            // A short span leaves some of the old state in the new one.
            new_state[i] = i + span.row_count < STATE_ROWS ? past_input(i + span.row_count - STATE_ROWS) : 0;
        }
    }

    pdl_wait_and_trigger(args.batch);
    UNROLL
    for (int i = 0; i < STATE_ROWS + BLOCK_ROWS; i++) {
        const int row = first_row + i - STATE_ROWS;
        if (row >= 0) {
            inputs[i] = row < span.row_count ? x[(u64)row * args.width] : 0;
        }
    }

    if (first_row == 0) {
        UNROLL
        for (int i = 0; i < STATE_ROWS; i++) {
            if (i + span.row_count >= STATE_ROWS) {
                new_state[i] = x[(u64)(i + span.row_count - STATE_ROWS) * args.width];
            }
        }
        UNROLL
        for (int i = 0; i < STATE_ROWS; i++) {
            state[i * args.width] = new_state[i];
        }
        // A span of draft tokens also saves the state after each row but its last.
        UNROLL
        for (int row = 0; row + 1 < BLOCK_ROWS; row++) {
            if (!span.saved_states || row + 1 >= span.row_count) {
                break;
            }
            float* saved = (float*)(saved_state(args.batch, span, row) + args.state_start) + channel;
            UNROLL
            for (int i = 0; i < STATE_ROWS; i++) {
                saved[i * args.width] = inputs[row + 1 + i];
            }
        }
    }

    UNROLL
    for (int i = 0; i < BLOCK_ROWS; i++) {
        float sum = bias;
        UNROLL
        for (int tap = 0; tap < CONV_TAPS; tap++) {
            sum = fmaf(weights[tap], inputs[i + tap], sum);
        }
        if (first_row + i < span.row_count) {
            args.out[(u64)(span.first_row + first_row + i) * args.width + channel] = activate(args.activation, sum);
        }
    }
}
