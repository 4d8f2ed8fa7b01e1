// A row of activations on its way into a product: held in a block's registers, normalised, and scaled to fit f16.

// Zeros past the width.
INLINE void load_four(float (&x)[4], const float* row, u32 column, u32 width) {
    if (width % 4 == 0) {
        const float4 v = column < width ? *(const float4*)(row + column) : float4{0, 0, 0, 0};
        x[0] = v.x, x[1] = v.y, x[2] = v.z, x[3] = v.w;
    } else {
        UNROLL for (int c = 0; c < 4; c++) x[c] = column + c < width ? row[column + c] : 0;
    }
}

// Of each TEAM of threads, which has a row and a room of its own, thread n holds columns 4n to 4n + 3 of every 4 · TEAM.
template <int COUNT, int TEAM = THREADS> struct InputRow {
    float x[COUNT][4];

    INLINE static u32 member() { return TEAM < THREADS ? threadIdx.x % TEAM : threadIdx.x; }
    INLINE static u32 column(int i) { return 4 * (member() + i * TEAM); }

    INLINE void load(const float* row, u32 width) { UNROLL for (int i = 0; i < COUNT; i++) load_four(x[i], row, column(i), width); }

    // Returns the factor by which the results must be multiplied. `room` is 96 words.
    INLINE float condition(const Norm& norm, const InputRow& gain, u32 width, float* room) {
        float mean = 0, squares = 0, factor = 1;
        u32 peak = 0;
        if (NORM == LAYER && norm.kind == LAYER) {
            each([&](float& x, int, int) { mean += x; });
            mean = block_sum<TEAM>(mean, room) / width;
            each([&](float& x, int i, int c) { x = column(i) + c < width ? x - mean : 0; });
        }
        auto find_peak = [&](u32* room) {
            each([&](float& x, int, int) { peak = max(peak, magnitude(x)); });
            peak = lanes_max(peak);
            if (threadIdx.x % 32 == 0) room[member() / 32] = peak;
        };
        u32* peaks = (u32*)room + 64;
        if (NORM != NO_NORM) each([&](float& x, int i, int c) { squares = fmaf(x, x, squares), x *= gain.x[i][c]; });
        // Without a bias, one barrier serves both the norm and the peak.
        const bool biased = NORM == LAYER && norm.bias;
        if (!biased) find_peak(peaks);
        if (NORM != NO_NORM) factor = rsqrtf(__fdividef(block_sum<TEAM>(squares, room + 32), width) + norm.epsilon);
        if (biased) {
            each([&](float& x, int i, int c) { x = column(i) + c < width ? fmaf(x, factor, norm.bias[column(i) + c]) : 0; });
            factor = 1, find_peak(peaks);
        }
        if (NORM == NO_NORM || biased) __syncthreads();
        const int e = excess(lanes_max(peaks[threadIdx.x % (TEAM / 32)]), 15);
        each([&](float& x, int, int) { x *= power_of_two(-e); });
        return factor * power_of_two(e);
    }

    template <class F> INLINE void each(F f) {
        UNROLL for (int i = 0; i < COUNT; i++) UNROLL for (int c = 0; c < 4; c++) f(x[i][c], i, c);
    }

    INLINE uint2 halves(int i) const { return {pack(x[i][0], x[i][1]), pack(x[i][2], x[i][3])}; }
};
