// The gated delta rule, then each head's norm and gate. Grid: x runs over value heads, y over spans.
//
// A warp holds 16 value dimensions of the state in its registers, laid out as tensor-core results, and the state is
// stored in that order. Tokens go one by one or, with CHUNKED, 16 at a time as products in tf32, which cannot overflow:
//     Δ = (I + A)⁻¹ · β(V − E·K·S)      O = E·Q·S + (Q·Kᵀ ⊙ M)·Δ      S = E[last]·S + Kᵀ·M[last]·Δ
// where M[i][j] is the decay from token j to i, E that from before the chunk, and A = β(K·Kᵀ ⊙ M) below the diagonal.

constexpr int WARPS = THREADS / 32, KEY_TILES = (KEY_DIM + 7) / 8, KEY_LANES = (KEY_DIM + 31) / 32, VALUE_LANES = (VALUE_DIM + 31) / 32;

struct Shared {
    float keys[32][32 * KEY_LANES + 8];    // 16 keys, then 16 queries
    float values[16][32 * VALUE_LANES + 4];  // then the results
    float overlaps[2][16][24];             // A, then its inverse in its place; and Q·Kᵀ ⊙ M
    float log_decays[16], strengths[16], running[16];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "");

#if CHUNKED
INLINE u32 tf32(float x) {
    u32 rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
    return rounded;
}

// c += a · b for 16 × 8 by 8 × 8, with `a` laid out as a result is: lane 4g + t gives rows 2t and 2t + 1 of column g of b.
INLINE void product(float (&c)[4], const float (&a)[4], float2 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(tf32(a[0])), "r"(tf32(a[2])), "r"(tf32(a[1])), "r"(tf32(a[3])), "r"(tf32(b.x)), "r"(tf32(b.y)));
}

INLINE void at_once(Shared& memory, float (&state)[KEY_TILES][4]) {
    const u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    auto pair = [&](const float* row, int tile) { return *(const float2*)(row + 8 * tile + 2 * t); };
    for (u32 w = warp; w < 4; w += WARPS) {
        const u32 side = w / 2, n = w % 2;
        // Nearly orthogonal vectors cancel, and the norm magnifies what is left; so what tf32 misses is added back.
        auto rest = [](float x) { return x - __uint_as_float(tf32(x) & 0xFFFFE000); };
        float overlap[4] = {}, missed[2][4] = {};
        UNROLL for (int k = 0; k < KEY_TILES; k++) {
            const float2 upper = pair(memory.keys[16 * side + g], k), lower = pair(memory.keys[16 * side + g + 8], k);
            const float2 key = pair(memory.keys[8 * n + g], k);
            product(overlap, {upper.x, upper.y, lower.x, lower.y}, key);
            product(missed[0], {rest(upper.x), rest(upper.y), rest(lower.x), rest(lower.y)}, key);
            product(missed[1], {upper.x, upper.y, lower.x, lower.y}, {rest(key.x), rest(key.y)});
        }
        UNROLL for (int e = 0; e < 4; e++) {
            const u32 i = g + e / 2 * 8, j = 8 * n + 2 * t + e % 2;
            const float weight = side ? 1 : memory.strengths[i];
            memory.overlaps[side][i][j] = j < i + side ? (overlap[e] + missed[0][e] + missed[1][e]) * weight * __expf(memory.running[i] - memory.running[j]) : 0;
        }
    }
    __syncthreads();
    if (warp == WARPS - 1) {
        // Each lane solves for one column of the inverse.
        float column[16];
        UNROLL for (int i = 0; i < 16; i++) {
            column[i] = i == threadIdx.x % 16;
            UNROLL for (int j = 0; j < i; j++) column[i] = fmaf(-memory.overlaps[0][i][j], column[j], column[i]);
        }
        __syncwarp();
        UNROLL for (int i = 0; i < 16; i++) if (threadIdx.x % 32 < 16) memory.overlaps[0][i][threadIdx.x % 16] = column[i];
    }
    // All that follows is transposed: value dimensions by tokens.
    float recalled[4][4] = {}, changes[2][4] = {};
    UNROLL for (int k = 0; k < KEY_TILES; k++) UNROLL for (int n = 0; n < 4; n++) product(recalled[n], state[k], pair(memory.keys[8 * n + g], k));
    auto token = [&](int e) { return e / 4 * 8 + 2 * t + e % 2; };
    auto value = [&](int e) -> float& { return memory.values[token(e)][16 * warp + g + e % 4 / 2 * 8]; };
    UNROLL for (int e = 0; e < 8; e++) {
        const float from_start = __expf(memory.running[token(e)]);
        recalled[e / 4][e % 4] = memory.strengths[token(e)] * (value(e) - from_start * recalled[e / 4][e % 4]);
        recalled[2 + e / 4][e % 4] *= from_start;
    }
    __syncthreads();
    UNROLL for (int n = 0; n < 2; n++) UNROLL for (int k = 0; k <= n; k++) product(changes[n], recalled[k], pair(memory.overlaps[0][8 * n + g], k));
    UNROLL for (int n = 0; n < 2; n++) UNROLL for (int k = 0; k <= n; k++) product(recalled[2 + n], changes[k], pair(memory.overlaps[1][8 * n + g], k));
    UNROLL for (int e = 0; e < 8; e++) {
        value(e) = recalled[2 + e / 4][e % 4];
        changes[e / 4][e % 4] *= __expf(memory.running[15] - memory.running[token(e)]);
    }
    const float decay = expf(memory.running[15]);
    UNROLL for (int n = 0; n < KEY_TILES; n++) {
        UNROLL for (int e = 0; e < 4; e++) state[n][e] *= decay;
        UNROLL for (int k = 0; k < 2; k++) product(state[n], changes[k], {memory.keys[8 * k + 2 * t][8 * n + g], memory.keys[8 * k + 2 * t + 1][8 * n + g]});
    }
}
#endif

INLINE void one_token(Shared& memory, float (&state)[KEY_TILES][4], u32 i) {
    const float2 *key = (const float2*)memory.keys[i] + threadIdx.x % 4, *query = (const float2*)memory.keys[16 + i] + threadIdx.x % 4;
    const float decay = expf(memory.log_decays[i]);
    float* value = memory.values[i] + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    float recalled[4] = {}, results[4] = {}, changes[2];
    UNROLL for (int e = 0; e < 4 * KEY_TILES; e++) recalled[e % 4] = fmaf(state[e / 4][e % 4], e % 2 ? key[e / 4 * 4].y : key[e / 4 * 4].x, recalled[e % 4]);
    UNROLL for (int r = 0; r < 2; r++) changes[r] = memory.strengths[i] * fmaf(-decay, lanes_sum<4>(recalled[2 * r] + recalled[2 * r + 1]), value[8 * r]);
    UNROLL for (int e = 0; e < 4 * KEY_TILES; e++) {
        float& s = state[e / 4][e % 4];
        s = fmaf(changes[e % 4 / 2], e % 2 ? key[e / 4 * 4].y : key[e / 4 * 4].x, __fmul_rn(s, decay));
        results[e % 4] = fmaf(s, e % 2 ? query[e / 4 * 4].y : query[e / 4 * 4].x, results[e % 4]);
    }
    __syncwarp();
    UNROLL for (int r = 0; r < 2; r++) {
        const float result = lanes_sum<4>(results[2 * r] + results[2 * r + 1]);
        if (threadIdx.x % 4 == 0) value[8 * r] = result;
    }
}

KERNEL(THREADS, 1) {
    Shared& memory = *(Shared*)shared;
    if (blockIdx.y >= count_of(a.batch, COUNT_OF_SPANS)) return;
    const Span span = a.batch.spans[blockIdx.y];
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, head = blockIdx.x, heads = gridDim.x;
    const u32 key_head = a.tiled ? head % a.key_heads : head / (heads / a.key_heads), width = 2 * a.key_heads * KEY_DIM + heads * VALUE_DIM;
    auto place = [&](u8* slot) { return (float4*)(slot + a.state_start) + head * KEY_TILES * THREADS + threadIdx.x; };
    float state[KEY_TILES][4], gains[VALUE_LANES];
    auto store = [&](u8* slot) { UNROLL for (int k = 0; k < KEY_TILES; k++) place(slot)[k * THREADS] = {state[k][0], state[k][1], state[k][2], state[k][3]}; };
    UNROLL for (int k = 0; k < KEY_TILES; k++) {
        const float4 s = span.position ? place(span.state)[k * THREADS] : float4{0, 0, 0, 0};
        state[k][0] = s.x, state[k][1] = s.y, state[k][2] = s.z, state[k][3] = s.w;
    }
    auto real = [&](int i) { return lane + 32 * i < VALUE_DIM; };
    UNROLL for (int i = 0; i < VALUE_LANES; i++) gains[i] = a.norm.weight && real(i) ? a.norm.weight[lane + 32 * i] : 1;
    const float rate = a.decay[head], dt_bias = a.dt_bias[head];
    await_inputs(a.batch);

    // A warp loads and finishes the tokens with its own number; a chunk is loaded while the one before is worked on.
    constexpr int OWNED = (TOKENS + WARPS - 1) / WARPS;
    float keys[OWNED][2][KEY_LANES], values[OWNED][VALUE_LANES], next_gates[OWNED][VALUE_LANES], gates[OWNED][VALUE_LANES], raw_a, raw_b;
    const u32 end = span.first_row + span.row_count;
    auto load = [&](u32 first) {
        UNROLL for (int n = 0; n < OWNED; n++) {
            const u64 row = min(first + warp + n * WARPS, end - 1);
            const float* x = a.qkv + row * width + lane;
            UNROLL for (int side = 0; side < 2; side++) UNROLL for (int i = 0; i < KEY_LANES; i++)
                keys[n][side][i] = lane + 32 * i < KEY_DIM ? x[((side ? 0 : a.key_heads) + key_head) * KEY_DIM + 32 * i] : 0;
            UNROLL for (int i = 0; i < VALUE_LANES; i++) {
                values[n][i] = real(i) ? x[2 * a.key_heads * KEY_DIM + head * VALUE_DIM + 32 * i] : 0;
                next_gates[n][i] = a.gate && real(i) ? a.gate[(row * heads + head) * VALUE_DIM + lane + 32 * i] : 1;
            }
        }
        const u32 at = min(first + lane % 16, end - 1) * heads + head;
        if (warp == WARPS - 1) raw_a = a.decay_inputs[at], raw_b = a.beta_inputs[at];
    };
    load(span.first_row);
    for (u32 first = span.first_row; first < end; first += TOKENS) {
        const u32 count = min(TOKENS, end - first);
        UNROLL for (int n = 0; n < OWNED; n++) {
            const u32 token = warp + n * WARPS;
            if (token >= count) break;
            UNROLL for (int side = 0; side < 2; side++) {
                float squares = 0;
                UNROLL for (int i = 0; i < KEY_LANES; i++) squares = fmaf(keys[n][side][i], keys[n][side][i], squares);
                const float scale = rsqrtf((lanes_sum(squares) + 1e-6f) * (side ? KEY_DIM : 1));
                UNROLL for (int i = 0; i < KEY_LANES; i++) memory.keys[16 * side + token][lane + 32 * i] = keys[n][side][i] * scale;
            }
            UNROLL for (int i = 0; i < VALUE_LANES; i++) memory.values[token][lane + 32 * i] = values[n][i], gates[n][i] = next_gates[n][i];
        }
        if (warp == WARPS - 1) {
            const float x = raw_a + dt_bias, log_decay = rate * (x > 20 ? x : log1pf(expf(x)));
            // A decay that forgets everything is capped, so that differences of the running sum stay precise.
            float running = log_decay < -40 ? -40 : log_decay;
            UNROLL for (int by = 1; by < TOKENS; by *= 2) {
                const float before = __shfl_up_sync(NONE, running, by);
                if (lane >= by) running += before;
            }
            if (lane < 16) memory.log_decays[lane] = log_decay, memory.running[lane] = running, memory.strengths[lane] = logistic(1, raw_b);
        }
        __syncthreads();
        if (TOKENS > 1 && first + TOKENS < end) load(first + TOKENS);
#if CHUNKED
        if (count == 16) at_once(memory, state);
        else
#endif
        for (u32 i = 0; i < count; i++) {
            one_token(memory, state, i);
            if (TOKENS > 1 && span.saved_states && i + 1 < count) store(saved_state(a.batch, span, i));
        }
        if (TOKENS == 1) store(span.state);
        __syncthreads();

        UNROLL for (int n = 0; n < OWNED; n++) {
            const u32 token = warp + n * WARPS;
            if (token >= count) break;
            float x[VALUE_LANES], mean = 0, squares = 0;
            UNROLL for (int i = 0; i < VALUE_LANES; i++) x[i] = real(i) ? memory.values[token][lane + 32 * i] : 0, mean += x[i];
            mean = a.norm.kind == LAYER ? lanes_sum(mean) / VALUE_DIM : 0;
            UNROLL for (int i = 0; i < VALUE_LANES; i++) x[i] = real(i) ? __fsub_rn(x[i], mean) : 0, squares = fmaf(x[i], x[i], squares);
            const float factor = a.norm.kind == NO_NORM ? 1 : rsqrtf(fmaf(lanes_sum(squares), 1.0f / VALUE_DIM, a.norm.epsilon));
            float* out = a.out + ((u64)(first + token) * heads + head) * VALUE_DIM + lane;
            UNROLL for (int i = 0; i < VALUE_LANES; i++)
                if (real(i)) out[32 * i] = fmaf(x[i] * factor, gains[i], a.norm.bias ? a.norm.bias[lane + 32 * i] : 0) * gates[n][i];
        }
        if (TOKENS == 1) break;
    }
    if (TOKENS > 1) store(span.state);
}
