// A row of activations on its way into a matmul: held in registers, normalised, and scaled to fit f16.
//
// The kernel must define NORM as NO_NORM, RMS or LAYER. An RMSNorm with a bias is compiled as LAYER, and its arguments
// give its true kind.

#include "common/math.cuh"
#include "common/reduce.cuh"

// The words of shared memory that `InputRow::normalize` needs: 32 each for the mean, the squares and the maximum.
constexpr int NORM_SCRATCH_WORDS = 96;

// Loads four neighbouring numbers of a row, or zeros past its width.
INLINE void load_four(float (&x)[4], const float* row, u32 column, u32 width) {
    if (width % 4 == 0) {
        const float4 vector = column < width ? *(const float4*)(row + column) : float4{0, 0, 0, 0};
        x[0] = vector.x;
        x[1] = vector.y;
        x[2] = vector.z;
        x[3] = vector.w;
    } else {
        UNROLL
        for (int c = 0; c < 4; c++) {
            x[c] = column + c < width ? row[column + c] : 0;
        }
    }
}

// One thread's share of a row, which is so many VECTORS of four numbers. A team of TEAM_THREADS holds the whole row:
// its thread n has columns 4n to 4n + 3 of every 4 · TEAM_THREADS.
template <int VECTORS, int TEAM_THREADS = THREADS>
struct InputRow {
    float values[VECTORS][4];

    INLINE static u32 thread_in_team() {
        return TEAM_THREADS < THREADS ? threadIdx.x % TEAM_THREADS : threadIdx.x;
    }

    // The first column of one of this thread's vectors.
    INLINE static u32 column(int vector) {
        return 4 * (thread_in_team() + vector * TEAM_THREADS);
    }

    INLINE void load(const float* row, u32 width) {
        UNROLL
        for (int i = 0; i < VECTORS; i++) {
            load_four(values[i], row, column(i), width);
        }
    }

    // Applies the norm, and scales the row to just under 2^15. Returns the factor by which the matmul's results must be
    // multiplied: it undoes that scaling and, unless there is a bias, includes the norm's 1 / rms.
    // The whole block must call this, each team with a `scratch` of its own.
    INLINE float normalize(const Norm& norm, const InputRow& norm_weight, u32 width, float* scratch) {
        float mean = 0;
        float sum_of_squares = 0;
        float factor = 1;
        u32 max_abs = 0;
        if (NORM == LAYER && norm.kind == LAYER) {
            for_each([&](float& x, int, int) { mean += x; });
            mean = block_reduce_sum<TEAM_THREADS>(mean, scratch) / width;
            for_each([&](float& x, int i, int c) { x = column(i) + c < width ? x - mean : 0; });
        }
        auto store_warp_maximum = [&](u32* warp_maxima) {
            for_each([&](float& x, int, int) { max_abs = max(max_abs, abs_bits(x)); });
            max_abs = warp_reduce_max(max_abs);
            if (threadIdx.x % 32 == 0) {
                warp_maxima[thread_in_team() / 32] = max_abs;
            }
        };
        u32* warp_maxima = (u32*)scratch + 64;
        if (NORM != NO_NORM) {
            for_each([&](float& x, int i, int c) {
                sum_of_squares = fmaf(x, x, sum_of_squares);
                x *= norm_weight.values[i][c];
            });
        }

        // Without a bias, one barrier serves both the sum of squares and the maximum.
        const bool has_bias = NORM == LAYER && norm.bias;
        if (!has_bias) {
            store_warp_maximum(warp_maxima);
        }
        if (NORM != NO_NORM) {
            const float row_squares = block_reduce_sum<TEAM_THREADS>(sum_of_squares, scratch + 32);
            factor = rsqrtf(__fdividef(row_squares, width) + norm.epsilon);
        }
        if (has_bias) {
            for_each([&](float& x, int i, int c) {
                x = column(i) + c < width ? fmaf(x, factor, norm.bias[column(i) + c]) : 0;
            });
            factor = 1;
            store_warp_maximum(warp_maxima);
        }
        if (NORM == NO_NORM || has_bias) {
            __syncthreads();
        }

        const int exponent = scaling_exponent(warp_reduce_max(warp_maxima[threadIdx.x % (TEAM_THREADS / 32)]), 15);
        for_each([&](float& x, int, int) { x *= power_of_two(-exponent); });
        return factor * power_of_two(exponent);
    }

    // Calls `visit(value, vector, index within the vector)` for each of this thread's numbers.
    template <class F>
    INLINE void for_each(F visit) {
        UNROLL
        for (int i = 0; i < VECTORS; i++) {
            UNROLL
            for (int c = 0; c < 4; c++) {
                visit(values[i][c], i, c);
            }
        }
    }

    INLINE uint2 to_f16(int vector) const {
        return {pack_half2(values[vector][0], values[vector][1]), pack_half2(values[vector][2], values[vector][3])};
    }
};
