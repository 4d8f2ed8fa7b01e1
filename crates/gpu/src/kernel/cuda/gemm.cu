// Matrices of one layout times prepared rows, on the tensor cores: `wgmma` at level 90, else `mma`.
//
// Grid: x runs over blocks of TOKENS slots, y over the parts' tiles, z over the splits of K. A warp has TILES tiles (in
// a pair, the same tile of each matrix) and decodes them in its registers; it streams them through a ring of its own,
// and the block streams the activations through another. Order: a split is SEGMENTS runs of chunks, each summed
// in turn from zero. The segments are added in turn, by their one block or by the last to finish. So the bits depend on
// the number of all segments, and on neither TOKENS nor the splits.

using L = Layout0;
using M = Matrix<L>;
constexpr int WARPS = THREADS / 32, INPUTS = 1 + TWO_INPUTS, COLUMNS = TOKENS / 8, HALF_BYTES = TOKENS * 128;

struct Shared {
    u8 x[STAGES][2 * INPUTS][HALF_BYTES];
    u8 rings[WARPS][STAGES][TILES][M::SLOT];
    u64 full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "");

#if LEVEL >= 90
INLINE void await_phase(u64* barrier, u32 parity) {
    asm volatile("{.reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra WAIT;}"
        :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}

// A whole warp calls this, and arrives once at the barrier.
template <u32 BYTES> INLINE void copy_bulk(void* to, const void* from, u64* barrier) {
    asm volatile("{.reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF; @chosen mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
        "@chosen cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];}"
        :: "r"(shared_address(to)), "l"(from), "n"(BYTES), "r"(shared_address(barrier)) : "memory");
}

// Rows of 128 swizzled bytes, in groups of 8.
INLINE u64 descriptor(const u8* x) { return (shared_address(x) & 0x3FFFF) >> 4 | 1 << 16 | 64ull << 32 | 1ull << 62; }
#endif

KERNEL(THREADS, RESIDENT) {
    Shared& memory = *(Shared*)shared;
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_slot = blockIdx.x * TOKENS, tokens = count_of(a.batch, a.count_index);
    const Part& part = part_of(a.parts, blockIdx.y);
    u64 handles[2] = {part.matrices[0], part.matrices[PAIRED]};
    if (ROUTED) {
        await_inputs(a.batch);
        const u32 expert = a.experts[blockIdx.x];
        if (expert == NONE) return;
        UNROLL for (int m = 0; m < 2; m++) handles[m] = ((const u64*)handles[m])[expert];
        if ((handles[0] & 255) != a.layout_index) return;
    } else if (first_slot >= tokens) {
        return;
    }
    const M matrices[2] = {M(handles[0], part.rows, part.cols), M(handles[1], part.rows, part.cols)};
    const u32 chunks = matrices[0].chunks, begin = blockIdx.z * chunks / gridDim.z, count = (blockIdx.z + 1) * chunks / gridDim.z - begin;

    // A warp past the last tile repeats it, and writes nothing.
    u32 rows[TILES];
    const u8* sources[TILES];
    float2 headers[TILES][2];
    float factors[TILES][2];
    UNROLL for (int m = 0; m < TILES; m++) {
        const u32 wanted = (blockIdx.y - part.first_block) * WARPS * (PAIRED ? 1 : TILES) + warp + (PAIRED ? 0 : m * WARPS);
        const u32 tile = min(wanted, matrices[m].tiles - 1);
        rows[m] = 16 * wanted + lane / 4, sources[m] = matrices[m].chunk(tile, begin) + 16 * lane;
        UNROLL for (int r = 0; r < 2; r++) {
            const Header header = matrices[m].headers(tile)[lane / 4 + 8 * r];
            headers[m][r] = {header.a, header.b}, factors[m][r] = header.factor;
        }
    }
    auto fetch_weights = [&](u32 i, u32 stage) {
        if (i >= count) return;
        UNROLL for (int m = 0; m < TILES; m++)
            M::fetch(shared_address(memory.rings[warp][stage][m]) + 16 * lane, sources[m] + i * M::BYTES, matrices[m].factors(begin + i) + 16 * lane);
    };
    auto input = [&](u32 i, int half) {
        return a.operand + ((u64)(2 * (part.first_chunk + begin + i + half / 2 * chunks) + half % 2) * a.slot_count + first_slot) * 128;
    };
    constexpr int VECTORS = TILES * COLUMNS;
    float sums[TILES][COLUMNS][4] = {}, totals[VECTORS][4] = {};
    const u32 block = blockIdx.y * gridDim.x + blockIdx.x, segments = gridDim.z * SEGMENTS;
    float4* partials = a.partials + (u64)block * segments * VECTORS * THREADS + threadIdx.x;
    u32 segment = blockIdx.z * SEGMENTS, segment_end = (segment + 1) * chunks / segments - begin;
    auto close_segment = [&] {
        UNROLL for (int v = 0; v < VECTORS; v++) {
            float (&sum)[4] = sums[v / COLUMNS][v % COLUMNS];
            if (!KEEPS_TOTALS) __stcg(partials + (segment * VECTORS + v) * THREADS, float4{sum[0], sum[1], sum[2], sum[3]});
            UNROLL for (int c = 0; c < 4; c++) totals[v][c] += sum[c], sum[c] = 0;
        }
        segment++, segment_end = (segment + 1) * chunks / segments - begin;
    };

    // A few addends are worth their registers, since they are then there when the sums are.
    constexpr bool EARLY = ADAPTED && !ROUTED && VECTORS <= 8;
    float addends[VECTORS][4];
    auto fetch_addends = [&] {
        UNROLL for (int n = 0; EARLY && n < 4 * VECTORS; n++) {
            const u32 m = n / 4 / COLUMNS, token = first_slot + n / 4 % COLUMNS * 8 + lane % 4 * 2 + n % 2, row = rows[m] + n % 4 / 2 * 8;
            addends[n / 4][n % 4] = addend(part, PAIRED * m, token < tokens && row < part.rows ? token * part.stride + row : 0);
        }
    };

#if LEVEL >= 90
    // The copy engine brings the activations. Warp groups drift apart, so that one decodes while another multiplies.
    // With few tokens, starting a copy takes about as long as a chunk's products; so each half has a warp of its own.
    constexpr u32 HALVES = 2 * INPUTS;
    const u32 group = __shfl_sync(NONE, warp / 4, 0), member = __shfl_sync(NONE, warp % 4, 0);
    auto fetch_half = [&](const u8* from, u32 stage) { copy_bulk<HALF_BYTES>(memory.x[stage][member], from, &memory.full[stage]); };
    UNROLL for (int i = 0; i < STAGES; i++) fetch_weights(i, i), commit_copies();
    if (threadIdx.x < STAGES) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(&memory.full[threadIdx.x])), "n"(HALVES));
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(&memory.empty[threadIdx.x])), "n"(WARPS));
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
    const u8* const first_input = input(0, member);
    const u64 input_stride = 256ull * a.slot_count;
    if (!ROUTED) await_inputs(a.batch);
    UNROLL for (u32 i = 0; i < STAGES; i++)
        if (member < HALVES && group == i % (WARPS / 4) && i < count) fetch_half(first_input + i * input_stride, i);
    fetch_addends();

    const u8* next_input = first_input + (STAGES - 1) * input_stride;
    for (u32 i = 0, stage = 0, phase = 0, last_stage = 0, last_phase = 0; i < count; i++, next_input += input_stride) {
        await_copies<STAGES - 1>();
        __syncwarp();
        u32 operands[TILES][8][4];
        UNROLL for (int m = 0; m < TILES; m++) {
            const Chunk<L> weights(memory.rings[warp][stage][m], memory.rings[warp][stage][m] + M::BYTES, lane);
            UNROLL for (int j = 0; j < 8; j++) weights.operand(operands[m][j], j, headers[m]);
        }
        // Pinning the operands here keeps their decoding out of the asynchronous region.
        UNROLL for (int n = 0; n < TILES * 32; n++) asm volatile("" : "+r"(operands[n / 32][n / 4 % 8][n % 4]));
        await_phase(&memory.full[stage], phase);
        __syncwarp();
        const u64 x = descriptor(memory.x[stage][0]);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL for (int j = 0; j < 8; j++) UNROLL for (int m = 0; m < TILES; m++)
            WGMMA(sums[m], operands[m][j], x + ((2 * TWO_INPUTS * m + j / 4) * HALF_BYTES + j % 4 * 32) / 16);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");

        fetch_weights(i + STAGES, stage), commit_copies();
        if (member < HALVES && group == i % (WARPS / 4) && i > 0 && i - 1 + STAGES < count) {
            await_phase(&memory.empty[last_stage], last_phase);
            fetch_half(next_input, last_stage);
        }
        __syncwarp();
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        UNROLL for (int n = 0; n < TILES * COLUMNS * 4; n++) asm volatile("" : "+f"(sums[n / 4 / COLUMNS][n / 4 % COLUMNS][n % 4]));
        if (lane == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(&memory.empty[stage])) : "memory");
        if (SEGMENTS > 1 && i + 1 == segment_end) close_segment();
        last_stage = stage, last_phase = phase;
        if (++stage == STAGES) stage = 0, phase ^= 1;
    }
#else
    auto fetch = [&](u32 i) {
        fetch_weights(i, i % STAGES);
        if (i < count) {
            UNROLL for (int half = 0; half < 2 * INPUTS; half++)
                copy_bytes<HALF_BYTES, THREADS>(shared_address(memory.x[i % STAGES][half]) + 16 * threadIdx.x, input(i, half) + 16 * threadIdx.x, threadIdx.x);
        }
        commit_copies();
    };
    if (!ROUTED) await_inputs(a.batch);
    UNROLL for (int i = 0; i < STAGES - 1; i++) fetch(i);
    fetch_addends();
    for (u32 i = 0; i < count; i++) {
        const u32 stage = i % STAGES;
        if (STAGES == 1) __syncthreads(), fetch(i);
        await_copies<STAGES == 1 ? 0 : STAGES - 2>();
        __syncthreads();
        if (STAGES > 1) fetch(i + STAGES - 1);
        const Chunk<L> weights[2] = {
            Chunk<L>(memory.rings[warp][stage][0], memory.rings[warp][stage][0] + M::BYTES, lane),
            Chunk<L>(memory.rings[warp][stage][TILES - 1], memory.rings[warp][stage][TILES - 1] + M::BYTES, lane)};
        UNROLL for (int j = 0; j < 8; j += 2) {
            u32 operands[TILES][2][4], b[4];
            UNROLL for (int n = 0; n < 2 * TILES; n++) weights[n / 2].operand(operands[n / 2][n % 2], j + n % 2, headers[n / 2]);
            UNROLL for (int n = 0; n < COLUMNS; n++) UNROLL for (int m = 0; m < TILES; m++) {
                if (m < INPUTS) load_matrices(b, memory.x[stage][2 * m + j / 4] + (8 * n + lane % 8) * 128 + ((2 * j % 8 + lane / 8) ^ lane % 8) * 16);
                mma(sums[m][n], operands[m][0], b[0], b[1]);
                mma(sums[m][n], operands[m][1], b[2], b[3]);
            }
        }
        if (SEGMENTS > 1 && i + 1 == segment_end) close_segment();
    }
#endif

    if (KEEPS_TOTALS) {
        UNROLL for (int n = 0; n < 4 * VECTORS; n++) sums[n / 4 / COLUMNS][n / 4 % COLUMNS][n % 4] = totals[n / 4][n % 4];
    } else if (gridDim.z > 1) {
        if (SEGMENTS == 1) close_segment();
        if (!is_last_block(a.counters + block, gridDim.z)) return;
        constexpr int TOGETHER = VECTORS < 8 ? 8 / VECTORS : 1;
        _Pragma("unroll TOGETHER") for (u32 z = 0; z < segments; z++) UNROLL for (int v = 0; v < VECTORS; v++) {
            const float4 partial = __ldcg(partials + (z * VECTORS + v) * THREADS);
            float (&sum)[4] = sums[v / COLUMNS][v % COLUMNS];
            sum[0] += partial.x, sum[1] += partial.y, sum[2] += partial.z, sum[3] += partial.w;
        }
    }

    // Loads are apart from all else, so that they are in flight together: for so many columns as there are registers.
    constexpr int OUTPUTS = PAIRED ? 1 : TILES, AT_ONCE = COLUMNS < 4 ? COLUMNS : 4;
    float biases[OUTPUTS][2];
    UNROLL for (int n = 0; n < 2 * OUTPUTS; n++) {
        const u32 row = rows[n / 2] + n % 2 * 8;
        biases[n / 2][n % 2] = part.bias && row < part.rows ? part.bias[row] : 0;
    }
    UNROLL for (int first = 0; first < COLUMNS; first += AT_ONCE) {
        auto index = [&](int s) { return first_slot + (first + s / 2) * 8 + lane % 4 * 2 + s % 2; };
        Slot slots[2 * AT_ONCE];
        UNROLL for (int s = 0; s < 2 * AT_ONCE; s++) slots[s] = a.slots[index(s)];
        auto each_result = [&](auto visit) {
            UNROLL for (int s = 0; s < 2 * AT_ONCE; s++) UNROLL for (int m = 0; m < OUTPUTS; m++) UNROLL for (int r = 0; r < 2; r++) {
                const u32 out_row = ROUTED ? slots[s].row : index(s), row = rows[m] + 8 * r;
                visit(s, m, r, (ROUTED ? out_row != NONE : out_row < tokens) && row < part.rows, out_row * part.stride + row);
            }
        };
        float times[2 * AT_ONCE][OUTPUTS][2], pluses[2 * AT_ONCE][OUTPUTS][2];
        each_result([&](int s, int m, int r, bool real, u32 at) {
            times[s][m][r] = TIMES && real && part.times ? part.times[at] : 1, pluses[s][m][r] = PLUS && real && part.plus ? part.plus[at] : 0;
        });
        each_result([&](int s, int m, int r, bool real, u32 at) {
            const int n = first + s / 2, c = 2 * r + s % 2;
            auto result = [&](int m) {
                auto x = [&](u32 column) {
                    column += 128 * (part.first_chunk + TWO_INPUTS * m * chunks);
                    return unpack(*(const u16*)(a.operand + operand_offset(a.slot_count, index(s), column)), 0);
                };
                const float y = fmaf(sums[m][n][c], factors[m][r], L::OUTLIERS && real ? matrices[m].outliers(rows[m] + 8 * r, x) : 0);
                const float product = __fmul_rn(y, slots[s].factor);
                return !ADAPTED ? product : __fadd_rn(product, EARLY ? addends[m * COLUMNS + n][c] : addend(part, PAIRED * m, real ? at : 0));
            };
            const float other = PAIRED ? result(TILES - 1) : times[s][m][r];
            sums[m][n][c] = fmaf(activate<ACTIVATIONS>(part.activation, __fadd_rn(result(m), biases[m][r])), other, pluses[s][m][r]);
        });
        each_result([&](int s, int m, int r, bool real, u32 at) { if (real) part.out[at] = sums[m][first + s / 2][2 * r + s % 2]; });
    }
}
