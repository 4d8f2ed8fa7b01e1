// The causal convolution. Grid: x runs over blocks of ROWS rows of a span, y over channels, a thread each.
// The state is the last TAPS − 1 inputs, as [tap][channel]. Only a span's first block reads it, so that one renews it.

constexpr int KEPT = TAPS - 1;
static_assert(ROWS >= KEPT || ROWS == 1, "");

KERNEL(THREADS, 1) {
    // The delta rule that follows has much state to fetch.
    release_next_kernel();
    const u32 channel = blockIdx.y * THREADS + threadIdx.x;
    // With one row a block, each span has one row.
    u32 first = blockIdx.x < count_of(a.batch, COUNT_OF_TOKENS) ? 0 : 1;
    const Span span = ROWS == 1 ? a.batch.spans[first ? 0 : blockIdx.x] : locate(a.batch, blockIdx.x, 1, ROWS, first);
    if (first >= span.row_count || channel >= a.width) return;
    float* state = (float*)(span.state + a.state_start) + channel;
    const float* x = a.x + (u64)span.first_row * a.width + channel;
    float taps[TAPS], inputs[KEPT + ROWS], renewed[KEPT + 1];
    UNROLL for (int tap = 0; tap < TAPS; tap++) taps[tap] = a.weights[channel * TAPS + tap];
    auto past = [&](int row) { return span.position ? state[(KEPT + row) * a.width] : 0; };
    if (first == 0) {
        UNROLL for (int i = 0; i < KEPT; i++) inputs[i] = past(i - KEPT), renewed[i] = i + span.row_count < KEPT ? past(i + span.row_count - KEPT) : 0;
    }
    await_inputs(a.batch);
    UNROLL for (int i = 0; i < KEPT + ROWS; i++) {
        const int row = first + i - KEPT;
        if (row >= 0) inputs[i] = row < span.row_count ? x[(u64)row * a.width] : 0;
    }
    if (first == 0) {
        UNROLL for (int i = 0; i < KEPT; i++) if (i + span.row_count >= KEPT) renewed[i] = x[(u64)(i + span.row_count - KEPT) * a.width];
        UNROLL for (int i = 0; i < KEPT; i++) state[i * a.width] = renewed[i];
        UNROLL for (int row = 0; row + 1 < ROWS; row++) {
            if (!span.saved_states || row + 1 >= span.row_count) break;
            float* saved = (float*)(saved_state(a.batch, span, row) + a.state_start) + channel;
            UNROLL for (int i = 0; i < KEPT; i++) saved[i * a.width] = inputs[row + 1 + i];
        }
    }
    UNROLL for (int i = 0; i < ROWS; i++) {
        float sum = 0;
        UNROLL for (int tap = 0; tap < TAPS; tap++) sum = fmaf(taps[tap], inputs[i + tap], sum);
        if (first + i < span.row_count) a.out[(u64)(span.first_row + first + i) * a.width + channel] = activate(a.activation, sum);
    }
}
