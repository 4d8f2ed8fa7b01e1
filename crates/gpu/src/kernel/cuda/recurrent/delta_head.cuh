// What the kernels of the delta rule share: where a head's inputs and its state lie, and its decay and β.

#include "common/activation.cuh"

// The `mma` accumulators of a warp's state, each for 8 key dimensions.
constexpr int KEY_TILES = (KEY_DIM + 7) / 8;
// The threads that hold one key tile of a head's state.
constexpr int HEAD_THREADS = 32 * div_ceil(VALUE_DIM, 16);
// A shorter span never takes the chunked form. One of draft tokens is always shorter.
constexpr u32 MIN_CHUNKED_ROWS = 16;

// The value head of this block, which the grid's x runs over.
struct DeltaHead {
    const Args& args;
    u32 value_head;
    u32 value_heads;
    u32 key_head;
    float decay_rate;
    float dt_bias;
    float skip;

    INLINE DeltaHead(const Args& args) : args(args) {
        value_head = blockIdx.x;
        value_heads = gridDim.x;
        key_head = args.tiled ? value_head % args.key_heads : value_head / (value_heads / args.key_heads);
        decay_rate = args.decay[value_head];
        dt_bias = args.dt_bias[value_head];
        skip = MAMBA2 ? args.skip[value_head] : 0;
    }

    INLINE const float* qkv(u32 row) const {
        return args.qkv + (u64)row * (2 * args.key_heads * KEY_DIM + value_heads * VALUE_DIM);
    }

    INLINE const float* key_or_query(u32 row, bool is_query) const {
        return qkv(row) + ((is_query ? 0 : args.key_heads) + key_head) * KEY_DIM;
    }

    INLINE const float* value(u32 row) const {
        return qkv(row) + 2 * args.key_heads * KEY_DIM + value_head * VALUE_DIM;
    }

    // The index of its first number in a row of `out` or of `gate`.
    INLINE u64 output_index(u32 row) const {
        return ((u64)row * value_heads + value_head) * VALUE_DIM;
    }

    INLINE float log_decay(float input) const {
        return decay_rate * softplus(input + dt_bias);
    }

    INLINE float beta(float input) const {
        return MAMBA2 ? softplus(input + dt_bias) : times_sigmoid(1, input);
    }

    // What scales a key to a length of 1, and a query to 1 / sqrt(KEY_DIM). Mamba-2 scales neither.
    INLINE static float scale(float sum_of_squares, bool is_query) {
        return MAMBA2 ? 1 : rsqrtf((sum_of_squares + 1e-6f) * (is_query ? KEY_DIM : 1));
    }
};

// A thread's place in the state of a head. It holds TILES key tiles, from `first_tile` on.
//
// A warp has 16 value dimensions. Of tile k, lane 4g + t holds key dimensions 8k + 2t and 8k + 2t + 1: those for value
// dimension g in entries 0 and 1, and those for g + 8 in entries 2 and 3. A slot stores the state in the same order, as
// [value head][key tile][thread][4].
template <int TILES>
struct StatePlace {
    // In bytes, from the start of a slot.
    u64 offset;

    INLINE StatePlace(const DeltaHead& head, u32 first_tile, u32 thread)
        : offset(head.args.state_start + 16 * ((head.value_head * KEY_TILES + first_tile) * HEAD_THREADS + thread)) {}

    // At position 0 the state starts from zero.
    INLINE void load(float (&state)[TILES][4], const Span& span) const {
        UNROLL
        for (int k = 0; k < TILES; k++) {
            const float4 tile = span.position ? ((float4*)(span.state + offset))[k * HEAD_THREADS] : float4{0, 0, 0, 0};
            state[k][0] = tile.x;
            state[k][1] = tile.y;
            state[k][2] = tile.z;
            state[k][3] = tile.w;
        }
    }

    INLINE void store(const float (&state)[TILES][4], u8* slot) const {
        UNROLL
        for (int k = 0; k < TILES; k++) {
            ((float4*)(slot + offset))[k * HEAD_THREADS] = {state[k][0], state[k][1], state[k][2], state[k][3]};
        }
    }
};
