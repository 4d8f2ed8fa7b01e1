// The causal convolution of `conv.cu` for a single row, done by the threads of `gemv.cu` that make that row. This saves
// a launch in each delta-net layer. CONV_TAPS is 0 if the kernel has no convolution.

#include "common/activation.cuh"

// One thread's channel, of so many CHANNELS. The state is the last CONV_TAPS − 1 inputs, as [tap][channel].
template <u32 CHANNELS>
struct FusedConv {
    const Convolution& convolution;
    const u32 channel;
    // If this is false, every method does nothing.
    const bool active;
    float* state;
    // The spare entries keep the arrays from being empty.
    float weights[CONV_TAPS + 1];
    float past_inputs[CONV_TAPS + 1];
    float sum = 0;

    // Starts the loads, none of which needs the PDL wait.
    INLINE FusedConv(const Convolution& convolution, const Span& span, u32 channel, bool active)
        : convolution(convolution), channel(channel), active(active),
          state((float*)(span.state + convolution.state_start) + channel) {
        UNROLL
        for (int tap = 0; tap < CONV_TAPS && active; tap++) {
            weights[tap] = convolution.weights[channel * CONV_TAPS + tap];
            past_inputs[tap] = tap + 1 < CONV_TAPS && span.position ? state[tap * CHANNELS] : 0;
        }
    }

    // Sums the taps of the past inputs, and moves those back by one place in the state.
    INLINE void shift_state() {
        UNROLL
        for (int tap = 0; tap + 1 < CONV_TAPS && active; tap++) {
            sum = fmaf(weights[tap], past_inputs[tap], sum);
            if (tap > 0) {
                state[(tap - 1) * CHANNELS] = past_inputs[tap];
            }
        }
    }

    // Adds the new input to the state, and writes the result.
    INLINE void finish(float input) const {
#if CONV_TAPS
        if (active) {
            state[(CONV_TAPS - 2) * CHANNELS] = input;
            convolution.out[channel] = activate(convolution.activation, fmaf(weights[CONV_TAPS - 1], input, sum));
        }
#endif
    }
};
