// What a block of `delta.cu` keeps in shared memory, and the step for a single token.

#include "common/reduce.cuh"
#include "recurrent/delta_head.cuh"

constexpr int WARPS = THREADS / 32;
// When a warp holds one token's vectors, a lane has so many dimensions of each.
constexpr int LANE_KEY_DIMS = (KEY_DIM + 31) / 32;
constexpr int LANE_VALUE_DIMS = (VALUE_DIM + 31) / 32;

// One lane's share of the state.
using State = float[KEY_TILES][4];

// A chunk of up to 16 tokens. The rows are padded against bank conflicts.
struct Shared {
    // The 16 keys, and then the 16 queries.
    float keys_and_queries[32][32 * LANE_KEY_DIMS + 8];
    // The results take the place of the values.
    float values[16][32 * LANE_VALUE_DIMS + 4];
    float log_decays[16];
    float betas[16];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host must allot all of the shared memory");

// The recurrent form, for one token of the chunk:
//     δ = β · (v − decay · kᵀS)      S = decay · S + k · δᵀ      o = qᵀS
// Mamba-2 has δ = β · v, and adds skip · v to the result.
INLINE void recurrent_step(Shared& memory, State& state, u32 token, float skip) {
    const float2* key = (const float2*)memory.keys_and_queries[token] + threadIdx.x % 4;
    const float2* query = (const float2*)memory.keys_and_queries[16 + token] + threadIdx.x % 4;
    const float decay = expf(memory.log_decays[token]);
    float* value = memory.values[token] + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    float predicted[4] = {};
    float results[4] = {};
    float deltas[2];
    UNROLL
    for (int i = 0; i < 4 * KEY_TILES; i++) {
        predicted[i % 4] = fmaf(state[i / 4][i % 4], i % 2 ? key[i / 4 * 4].y : key[i / 4 * 4].x, predicted[i % 4]);
    }
    UNROLL
    for (int r = 0; r < 2; r++) {
        const float error =
            MAMBA2 ? value[8 * r]
                   : fmaf(-decay, warp_reduce_sum<4>(predicted[2 * r] + predicted[2 * r + 1]), value[8 * r]);
        deltas[r] = memory.betas[token] * error;
    }
    UNROLL
    for (int i = 0; i < 4 * KEY_TILES; i++) {
        float& entry = state[i / 4][i % 4];
        entry = fmaf(deltas[i % 4 / 2], i % 2 ? key[i / 4 * 4].y : key[i / 4 * 4].x, __fmul_rn(entry, decay));
        results[i % 4] = fmaf(entry, i % 2 ? query[i / 4 * 4].y : query[i / 4 * 4].x, results[i % 4]);
    }
    __syncwarp();
    UNROLL
    for (int r = 0; r < 2; r++) {
        const float result = warp_reduce_sum<4>(results[2 * r] + results[2 * r + 1]);
        if (threadIdx.x % 4 == 0) {
            value[8 * r] = MAMBA2 ? fmaf(skip, value[8 * r], result) : result;
        }
    }
}
