// The gated delta rule of a delta-net layer, or Mamba-2's scan, and then each head's norm and gate.
//
// Layout: a block keeps a head's state in its registers, as `delta_state.cuh` describes. A slot stores it in the same
// order, as [value head][key tile][thread][4].
// Grid: x runs over value heads, and y over spans. A block has a warp for each 16 value dimensions.
// Order: the span's chunks in turn. Within a chunk the tokens go in turn too, unless it takes the chunked form.
//
// Constants:
//   KEY_DIM, VALUE_DIM  the dimensions of a head
//   CHUNK_TOKENS        the tokens that are loaded together: 16, or 1 when decoding
//   CHUNKED             whether a full chunk takes the form of `delta_chunk.cuh`
//   MAMBA2              whether the update is Mamba-2's, which scales no keys and corrects no prediction

#include "common/activation.cuh"
#include "common/batch.cuh"
#include "common/pdl.cuh"
#include "recurrent/delta_chunk.cuh"

// A chunk's tokens are dealt to the warps in turn, for loading and for the norm. `n` counts those of one warp.
constexpr int WARP_TOKENS = (CHUNK_TOKENS + WARPS - 1) / WARPS;

// The head of this block.
struct DeltaHead {
    const Args& args;
    u32 warp;
    u32 lane;
    u32 value_head;
    u32 value_heads;
    u32 key_head;
    // The numbers in a row of `qkv`.
    u32 qkv_width;

    INLINE DeltaHead(const Args& args) : args(args) {
        warp = threadIdx.x / 32;
        lane = threadIdx.x % 32;
        value_head = blockIdx.x;
        value_heads = gridDim.x;
        key_head = args.tiled ? value_head % args.key_heads : value_head / (value_heads / args.key_heads);
        qkv_width = 2 * args.key_heads * KEY_DIM + value_heads * VALUE_DIM;
    }

    // A lane has dimensions `lane + 32 · i` of a token's vectors.
    INLINE bool has_value_dim(int i) const {
        return lane + 32 * i < VALUE_DIM;
    }

    // This thread's first four numbers of the state in a slot.
    INLINE float4* state_in(u8* slot) const {
        return (float4*)(slot + args.state_start) + value_head * KEY_TILES * THREADS + threadIdx.x;
    }

    INLINE void store_state(const State& state, u8* slot) const {
        UNROLL
        for (int k = 0; k < KEY_TILES; k++) {
            state_in(slot)[k * THREADS] = {state[k][0], state[k][1], state[k][2], state[k][3]};
        }
    }
};

// This thread's share of a chunk's inputs. They wait in registers while the block works on the chunk before.
struct ChunkInputs {
    // A token's key, and then its query.
    float keys_and_queries[WARP_TOKENS][2][LANE_KEY_DIMS];
    float values[WARP_TOKENS][LANE_VALUE_DIMS];
    float gates[WARP_TOKENS][LANE_VALUE_DIMS];
    // Only the last warp has these, with a lane for each token.
    float decay_input;
    float beta_input;

    // A token past the span's end repeats its last row.
    INLINE void load(const DeltaHead& head, u32 first_row, u32 end_row) {
        const Args& args = head.args;
        UNROLL
        for (int n = 0; n < WARP_TOKENS; n++) {
            const u64 row = min(first_row + head.warp + n * WARPS, end_row - 1);
            const float* qkv = args.qkv + row * head.qkv_width + head.lane;
            UNROLL
            for (int is_query = 0; is_query < 2; is_query++) {
                UNROLL
                for (int i = 0; i < LANE_KEY_DIMS; i++) {
                    keys_and_queries[n][is_query][i] =
                        head.lane + 32 * i < KEY_DIM
                            ? qkv[((is_query ? 0 : args.key_heads) + head.key_head) * KEY_DIM + 32 * i]
                            : 0;
                }
            }
            UNROLL
            for (int i = 0; i < LANE_VALUE_DIMS; i++) {
                values[n][i] = head.has_value_dim(i)
                                   ? qkv[2 * args.key_heads * KEY_DIM + head.value_head * VALUE_DIM + 32 * i]
                                   : 0;
                gates[n][i] =
                    args.gate && head.has_value_dim(i)
                        ? args.gate[(row * head.value_heads + head.value_head) * VALUE_DIM + head.lane + 32 * i]
                        : 1;
            }
        }
        const u32 index = min(first_row + head.lane % 16, end_row - 1) * head.value_heads + head.value_head;
        if (head.warp == WARPS - 1) {
            decay_input = args.decay_inputs[index];
            beta_input = args.beta_inputs[index];
        }
    }

    // Writes the key and the query of the warp's token `n` to shared memory. The key is scaled to a length of 1, and
    // the query to 1 / sqrt(KEY_DIM), but not for Mamba-2.
    INLINE void stage_key_and_query(Shared& memory, int n, u32 token, u32 lane) const {
        UNROLL
        for (int is_query = 0; is_query < 2; is_query++) {
            const float (&x)[LANE_KEY_DIMS] = keys_and_queries[n][is_query];
            float sum_of_squares = 0;
            UNROLL
            for (int i = 0; i < LANE_KEY_DIMS; i++) {
                sum_of_squares = fmaf(x[i], x[i], sum_of_squares);
            }
            const float scale =
                MAMBA2 ? 1 : rsqrtf((warp_reduce_sum(sum_of_squares) + 1e-6f) * (is_query ? KEY_DIM : 1));
            UNROLL
            for (int i = 0; i < LANE_KEY_DIMS; i++) {
                memory.keys_and_queries[16 * is_query + token][lane + 32 * i] = x[i] * scale;
            }
        }
    }

    // The last warp writes each token's decay and β to shared memory.
    INLINE void stage_decays(Shared& memory, u32 lane, float decay_rate, float dt_bias) const {
        const float log_decay = decay_rate * softplus(decay_input + dt_bias);
        // A decay that forgets everything is capped, so that differences of the cumulative sum stay precise.
        float cumulative = log_decay < -40 ? -40 : log_decay;
        UNROLL
        for (int offset = 1; offset < CHUNK_TOKENS; offset *= 2) {
            const float earlier = __shfl_up_sync(FULL_WARP, cumulative, offset);
            if (lane >= offset) {
                cumulative += earlier;
            }
        }
        if (lane < 16) {
            memory.log_decays[lane] = log_decay;
            memory.cumulative_log_decays[lane] = cumulative;
            memory.betas[lane] = MAMBA2 ? softplus(beta_input + dt_bias) : times_sigmoid(1, beta_input);
        }
    }
};

KERNEL(THREADS, 1) {
    Shared& memory = *(Shared*)shared;
    if (blockIdx.y >= count_of(args.batch, COUNT_OF_SPANS)) {
        return;
    }
    const Span span = args.batch.spans[blockIdx.y];
    const DeltaHead head(args);
    State state;
    float norm_weights[LANE_VALUE_DIMS];
    // At position 0 the state starts from zero.
    UNROLL
    for (int k = 0; k < KEY_TILES; k++) {
        const float4 tile = span.position ? head.state_in(span.state)[k * THREADS] : float4{0, 0, 0, 0};
        state[k][0] = tile.x;
        state[k][1] = tile.y;
        state[k][2] = tile.z;
        state[k][3] = tile.w;
    }
    UNROLL
    for (int i = 0; i < LANE_VALUE_DIMS; i++) {
        norm_weights[i] = args.norm.weight && head.has_value_dim(i) ? args.norm.weight[head.lane + 32 * i] : 1;
    }
    const float decay_rate = args.decay[head.value_head];
    const float dt_bias = args.dt_bias[head.value_head];
    const float skip = MAMBA2 ? args.skip[head.value_head] : 0;
    pdl_wait_and_trigger(args.batch);

    ChunkInputs inputs;
    // The gates of the current chunk, which are used after the next chunk's are loaded.
    float gates[WARP_TOKENS][LANE_VALUE_DIMS];
    const u32 end_row = span.first_row + span.row_count;
    inputs.load(head, span.first_row, end_row);
    for (u32 first_row = span.first_row; first_row < end_row; first_row += CHUNK_TOKENS) {
        const u32 token_count = min(CHUNK_TOKENS, end_row - first_row);
        UNROLL
        for (int n = 0; n < WARP_TOKENS; n++) {
            const u32 token = head.warp + n * WARPS;
            if (token >= token_count) {
                break;
            }
            inputs.stage_key_and_query(memory, n, token, head.lane);
            UNROLL
            for (int i = 0; i < LANE_VALUE_DIMS; i++) {
                memory.values[token][head.lane + 32 * i] = inputs.values[n][i];
                gates[n][i] = inputs.gates[n][i];
            }
        }
        if (head.warp == WARPS - 1) {
            inputs.stage_decays(memory, head.lane, decay_rate, dt_bias);
        }
        __syncthreads();

        if (CHUNK_TOKENS > 1 && first_row + CHUNK_TOKENS < end_row) {
            inputs.load(head, first_row + CHUNK_TOKENS, end_row);
        }
        if (CHUNKED && token_count == 16) {
#if CHUNKED
            chunked_step(memory, state, skip);
#endif
        } else {
            for (u32 token = 0; token < token_count; token++) {
                recurrent_step(memory, state, token, skip);
                // A span of draft tokens is shorter than a chunk, and saves the state after each token but its last.
                if (CHUNK_TOKENS > 1 && span.saved_states && token + 1 < token_count) {
                    head.store_state(state, saved_state(args.batch, span, token));
                }
            }
        }
        if (CHUNK_TOKENS == 1) {
            head.store_state(state, span.state);
        }
        __syncthreads();

        // Each warp normalises its tokens' results, multiplies them by the gate, and writes them.
        UNROLL
        for (int n = 0; n < WARP_TOKENS; n++) {
            const u32 token = head.warp + n * WARPS;
            if (token >= token_count) {
                break;
            }
            float x[LANE_VALUE_DIMS];
            float mean = 0;
            float sum_of_squares = 0;
            UNROLL
            for (int i = 0; i < LANE_VALUE_DIMS; i++) {
                x[i] = head.has_value_dim(i) ? memory.values[token][head.lane + 32 * i] : 0;
                mean += x[i];
            }
            mean = args.norm.kind == LAYER ? warp_reduce_sum(mean) / VALUE_DIM : 0;
            UNROLL
            for (int i = 0; i < LANE_VALUE_DIMS; i++) {
                x[i] = head.has_value_dim(i) ? __fsub_rn(x[i], mean) : 0;
                sum_of_squares = fmaf(x[i], x[i], sum_of_squares);
            }
            const float inverse_rms =
                args.norm.kind == NO_NORM
                    ? 1
                    : rsqrtf(fmaf(warp_reduce_sum(sum_of_squares), 1.0f / VALUE_DIM, args.norm.epsilon));
            float* out =
                args.out + ((u64)(first_row + token) * head.value_heads + head.value_head) * VALUE_DIM + head.lane;
            UNROLL
            for (int i = 0; i < LANE_VALUE_DIMS; i++) {
                if (head.has_value_dim(i)) {
                    out[32 * i] = fmaf(x[i] * inverse_rms, norm_weights[i],
                                       args.norm.bias ? args.norm.bias[head.lane + 32 * i] : 0)
                                  * gates[n][i];
                }
            }
        }
        // When decoding, a span has one row.
        if (CHUNK_TOKENS == 1) {
            break;
        }
    }
    if (CHUNK_TOKENS > 1) {
        head.store_state(state, span.state);
    }
}
