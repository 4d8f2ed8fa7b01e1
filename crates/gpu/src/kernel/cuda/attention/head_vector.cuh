// A query, a key or a value on its way into attention: normalised, rotated by RoPE, and scaled to fit f16 or a byte.
//
// HEAD_LANES lanes share a vector, and take its dimensions in turn. That number divides ROPE_PAIRS, so the two
// dimensions that rotate together are in one lane.

#include "attention/kv_cache.cuh"
#include "common/reduce.cuh"

struct HeadVector {
    static constexpr int LANE_DIMS = PADDED_DIM / HEAD_LANES;
    static constexpr int LANE_PAIRS = ROPE_PAIRS / HEAD_LANES;

    // This lane's numbers, each below 256 in magnitude. They are zeros if the vector is not finite.
    float x[LANE_DIMS];
    // What the numbers were divided by, and its base-2 logarithm.
    float scale;
    float exponent;
    bool is_finite;

    INLINE static u32 dimension(int i) {
        return threadIdx.x % HEAD_LANES + i * HEAD_LANES;
    }

    // Loads one of the `heads` of a row. `is_kv` says that it is for the KV cache. Whole warps must call this.
    INLINE HeadVector(const HeadSource& source, u32 row, u32 heads, u32 head, bool is_kv) {
        constexpr int ROTATED_DIMS = 2 * ROPE_PAIRS;
        const u64 index = (u64)row * heads + head;
        const bool has_tail = VALUES_ARE_KEYS && source.tail;
        const float* input = source.x + index * (has_tail ? ROTATED_DIMS : HEAD_DIM);
        // The dimensions past the rotated ones count from here.
        const float* tail = has_tail ? source.tail + index * (HEAD_DIM - ROTATED_DIMS) - ROTATED_DIMS : input;
        const Norm& norm = source.norm;
        auto exists = [&](int i) { return (i + 1) * HEAD_LANES <= HEAD_DIM || dimension(i) < HEAD_DIM; };
        float norm_weights[LANE_DIMS];
        float mean = 0;
        float sum_of_squares = 0;
        // The spare entry keeps the array from being empty.
        float2 cos_sin[LANE_PAIRS + 1];
        UNROLL
        for (int i = 0; i < LANE_DIMS; i++) {
            x[i] = exists(i) ? (i < 2 * LANE_PAIRS ? input : tail)[dimension(i)] : 0;
            norm_weights[i] = norm.weight && exists(i) ? norm.weight[dimension(i)] : 1;
            if (i < LANE_PAIRS) {
                cos_sin[i] = source.cos_sin ? source.cos_sin[row * ROPE_PAIRS + dimension(i)] : float2{1, 0};
            }
            mean += x[i];
        }

        // The vectors of one warp can have different norms, but all lanes must take part in the shuffles.
        if (__any_sync(FULL_WARP, norm.kind == LAYER)) {
            mean = warp_reduce_sum<HEAD_LANES>(mean) / HEAD_DIM;
        }
        UNROLL
        for (int i = 0; i < LANE_DIMS; i++) {
            if (norm.kind == LAYER && exists(i)) {
                x[i] = __fsub_rn(x[i], mean);
            }
            sum_of_squares = fmaf(x[i], x[i], sum_of_squares);
        }
        sum_of_squares = warp_reduce_sum<HEAD_LANES>(sum_of_squares);
        const float inverse_rms =
            norm.kind == NO_NORM ? 1 : rsqrtf(fmaf(sum_of_squares, 1.0f / HEAD_DIM, norm.epsilon));
        UNROLL
        for (int i = 0; i < LANE_DIMS; i++) {
            x[i] = fmaf(x[i] * inverse_rms, norm_weights[i], norm.bias && exists(i) ? norm.bias[dimension(i)] : 0);
        }

        rotate(cos_sin);
        scale_down(is_kv);
    }

    INLINE void rotate(const float2 (&cos_sin)[LANE_PAIRS + 1]) {
        UNROLL
        for (int i = 0; i < LANE_PAIRS; i++) {
            const float first = x[i];
            const float second = x[i + LANE_PAIRS];
            x[i] = fmaf(first, cos_sin[i].x, -second * cos_sin[i].y);
            x[i + LANE_PAIRS] = fmaf(second, cos_sin[i].x, first * cos_sin[i].y);
        }
    }

    // Chooses the scale, and divides by it.
    INLINE void scale_down(bool is_kv) {
        u32 max_abs = 0;
        UNROLL
        for (int i = 0; i < LANE_DIMS; i++) {
            max_abs = max(max_abs, abs_bits(x[i]));
        }
        max_abs = warp_reduce_max<HEAD_LANES>(max_abs);
        is_finite = max_abs < INFINITY_BITS;
        // A tiny vector is raised by at most 2^40, because a value's exponent takes up some of the softmax's range.
        const int power = is_finite ? max(scaling_exponent(max_abs, 8), -40) : 0;
        float inverse = power_of_two(-power);
        scale = power_of_two(power);
        exponent = power;
        if (KV_INT8 && is_kv && is_finite) {
            scale = fmaxf(__uint_as_float(max_abs) * (1.0f / 127), 0x1p-40f);
            inverse = __fdividef(1, scale);
            exponent = __log2f(scale);
        }
        UNROLL
        for (int i = 0; i < LANE_DIMS; i++) {
            x[i] = is_finite ? x[i] * inverse : 0;
        }
    }

    INLINE float scale_or_nan() const {
        return is_finite ? scale : QUIET_NAN;
    }

    // Writes it as one of 16 vectors.
    template <class Vectors>
    INLINE void store(Vectors& vectors, u32 index) const {
        UNROLL
        for (int i = 0; i < LANE_DIMS; i++) {
            vectors.at(index, dimension(i)) = Vectors::encode(x[i]);
        }
    }

    // Writes it with its scale, unless `block` is null. Vectors 2n and 2n + 1 must be a key and its value, and in
    // one warp unless they are the same. Whole warps must call this.
    INLINE void store_to_cache(KvBlock* block, u32 index) const {
        const bool is_value = threadIdx.x / HEAD_LANES % 2;
        const bool partner_is_finite = VALUES_ARE_KEYS || __shfl_xor_sync(FULL_WARP, is_finite, HEAD_LANES);
        if (!block) {
            return;
        }
        if (!VALUES_ARE_KEYS || !is_value) {
            store(is_value ? block->values : block->keys, index);
        }
        if (threadIdx.x % HEAD_LANES != 0) {
            return;
        }
        if (is_value) {
            block->value_exponents[index] = exponent;
        } else {
            block->key_scales[index] = partner_is_finite ? scale_or_nan() : QUIET_NAN;
        }
    }
};
