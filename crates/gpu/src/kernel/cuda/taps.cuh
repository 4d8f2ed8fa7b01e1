// What `conv.cu` does, for one row of WIDTH channels, by the threads that make that row. It saves a kernel.

// One thread's channel. It does nothing unless it is `used`, which needs TAPS.
template <u32 WIDTH> struct Channel {
    const Convolution& convolution;
    const u32 channel;
    const bool used;
    float *state, taps[TAPS + 1], past[TAPS + 1], sum = 0;

    // Starts the loads, none of which needs the kernel before.
    INLINE Channel(const Convolution& convolution, const Span& span, u32 channel, bool used)
        : convolution(convolution), channel(channel), used(used), state((float*)(span.state + convolution.state_start) + channel) {
        UNROLL for (int i = 0; i < TAPS && used; i++)
            taps[i] = convolution.weights[channel * TAPS + i], past[i] = i + 1 < TAPS && span.position ? state[i * WIDTH] : 0;
    }

    // Sums the past, and moves it back a place.
    INLINE void shift() {
        UNROLL for (int i = 0; i + 1 < TAPS && used; i++) {
            sum = fmaf(taps[i], past[i], sum);
            if (i) state[(i - 1) * WIDTH] = past[i];
        }
    }

    INLINE void finish(float x) const {
#if TAPS
        if (used) state[(TAPS - 2) * WIDTH] = x, convolution.out[channel] = activate(convolution.activation, fmaf(taps[TAPS - 1], x, sum));
#endif
    }
};
