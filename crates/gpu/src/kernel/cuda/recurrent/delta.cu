// The gated delta rule of a delta-net layer, or Mamba-2's scan, token by token, and then each head's norm and gate.
//
// Layout: a block keeps a head's state in its registers, as `delta_head.cuh` describes.
// Grid: x runs over value heads, and y over spans. A block has a warp for each 16 value dimensions.
// Order: the span's tokens in turn.
//
// Constants:
//   KEY_DIM, VALUE_DIM  the dimensions of a head
//   CHUNK_TOKENS        the tokens that are loaded together: 16, or 1 when decoding
//   MAMBA2              whether the update is Mamba-2's, which scales no keys and corrects no prediction

#include "common/batch.cuh"
#include "common/pdl.cuh"
#include "recurrent/delta_state.cuh"

// A chunk's tokens are dealt to the warps in turn, for loading and for the norm. `n` counts those of one warp.
constexpr int WARP_TOKENS = (CHUNK_TOKENS + WARPS - 1) / WARPS;

// A lane has dimensions `lane + 32 · i` of a token's vectors.
INLINE bool has_value_dim(int i) {
    return threadIdx.x % 32 + 32 * i < VALUE_DIM;
}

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
        const u32 warp = threadIdx.x / 32;
        const u32 lane = threadIdx.x % 32;
        UNROLL
        for (int n = 0; n < WARP_TOKENS; n++) {
            const u32 row = min(first_row + warp + n * WARPS, end_row - 1);
            UNROLL
            for (int is_query = 0; is_query < 2; is_query++) {
                UNROLL
                for (int i = 0; i < LANE_KEY_DIMS; i++) {
                    keys_and_queries[n][is_query][i] =
                        lane + 32 * i < KEY_DIM ? head.key_or_query(row, is_query)[lane + 32 * i] : 0;
                }
            }
            UNROLL
            for (int i = 0; i < LANE_VALUE_DIMS; i++) {
                values[n][i] = has_value_dim(i) ? head.value(row)[lane + 32 * i] : 0;
                gates[n][i] = args.gate && has_value_dim(i) ? args.gate[head.output_index(row) + lane + 32 * i] : 1;
            }
        }
        const u32 index = min(first_row + lane % 16, end_row - 1) * head.value_heads + head.value_head;
        if (warp == WARPS - 1) {
            decay_input = args.decay_inputs[index];
            beta_input = args.beta_inputs[index];
        }
    }

    // Writes the key and the query of the warp's token `n` to shared memory, scaled.
    INLINE void stage_key_and_query(Shared& memory, int n, u32 token, u32 lane) const {
        UNROLL
        for (int is_query = 0; is_query < 2; is_query++) {
            const float (&x)[LANE_KEY_DIMS] = keys_and_queries[n][is_query];
            float sum_of_squares = 0;
            UNROLL
            for (int i = 0; i < LANE_KEY_DIMS; i++) {
                sum_of_squares = fmaf(x[i], x[i], sum_of_squares);
            }
            const float scale = MAMBA2 ? 1 : DeltaHead::scale(warp_reduce_sum(sum_of_squares), is_query);
            UNROLL
            for (int i = 0; i < LANE_KEY_DIMS; i++) {
                memory.keys_and_queries[16 * is_query + token][lane + 32 * i] = x[i] * scale;
            }
        }
    }
};

KERNEL(THREADS, 1) {
    Shared& memory = *(Shared*)shared;
    if (blockIdx.y >= count_of(args.batch, COUNT_OF_SPANS)) {
        return;
    }
    const Span span = args.batch.spans[blockIdx.y];
    if (CHUNK_TOKENS > 1 && args.chunks && span.row_count >= MIN_CHUNKED_ROWS) {
        return pdl_wait_and_trigger(args.batch);
    }
    const u32 warp = threadIdx.x / 32;
    const u32 lane = threadIdx.x % 32;
    const DeltaHead head(args);
    const StatePlace<KEY_TILES> place(head, 0, threadIdx.x);
    State state;
    place.load(state, span);
    float norm_weights[LANE_VALUE_DIMS];
    UNROLL
    for (int i = 0; i < LANE_VALUE_DIMS; i++) {
        norm_weights[i] = args.norm.weight && has_value_dim(i) ? args.norm.weight[lane + 32 * i] : 1;
    }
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
            const u32 token = warp + n * WARPS;
            if (token >= token_count) {
                break;
            }
            inputs.stage_key_and_query(memory, n, token, lane);
            UNROLL
            for (int i = 0; i < LANE_VALUE_DIMS; i++) {
                memory.values[token][lane + 32 * i] = inputs.values[n][i];
                gates[n][i] = inputs.gates[n][i];
            }
        }
        if (warp == WARPS - 1 && lane < 16) {
            memory.log_decays[lane] = head.log_decay(inputs.decay_input);
            memory.betas[lane] = head.beta(inputs.beta_input);
        }
        __syncthreads();

        if (CHUNK_TOKENS > 1 && first_row + CHUNK_TOKENS < end_row) {
            inputs.load(head, first_row + CHUNK_TOKENS, end_row);
        }
        for (u32 token = 0; token < token_count; token++) {
            recurrent_step(memory, state, token, head.skip);
            // A span of draft tokens is shorter than a chunk, and saves the state after each token but its last.
            if (CHUNK_TOKENS > 1 && span.saved_states && token + 1 < token_count) {
                place.store(state, saved_state(args.batch, span, token));
            }
        }
        if (CHUNK_TOKENS == 1) {
            place.store(state, span.state);
        }
        __syncthreads();

        // Each warp normalises its tokens' results, multiplies them by the gate, and writes them.
        UNROLL
        for (int n = 0; n < WARP_TOKENS; n++) {
            const u32 token = warp + n * WARPS;
            if (token >= token_count) {
                break;
            }
            float x[LANE_VALUE_DIMS];
            float mean = 0;
            float sum_of_squares = 0;
            UNROLL
            for (int i = 0; i < LANE_VALUE_DIMS; i++) {
                x[i] = has_value_dim(i) ? memory.values[token][lane + 32 * i] : 0;
                mean += x[i];
            }
            mean = args.norm.kind == LAYER ? warp_reduce_sum(mean) / VALUE_DIM : 0;
            UNROLL
            for (int i = 0; i < LANE_VALUE_DIMS; i++) {
                x[i] = has_value_dim(i) ? __fsub_rn(x[i], mean) : 0;
                sum_of_squares = fmaf(x[i], x[i], sum_of_squares);
            }
            const float inverse_rms =
                args.norm.kind == NO_NORM
                    ? 1
                    : rsqrtf(fmaf(warp_reduce_sum(sum_of_squares), 1.0f / VALUE_DIM, args.norm.epsilon));
            float* out = args.out + head.output_index(first_row + token) + lane;
            UNROLL
            for (int i = 0; i < LANE_VALUE_DIMS; i++) {
                if (has_value_dim(i)) {
                    out[32 * i] =
                        fmaf(x[i] * inverse_rms, norm_weights[i], args.norm.bias ? args.norm.bias[lane + 32 * i] : 0)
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
        place.store(state, span.state);
    }
}
