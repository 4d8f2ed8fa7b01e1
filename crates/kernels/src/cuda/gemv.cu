// Matrices times TOKENS rows, one or a few, with their norm before and the epilogue after.
//
// Grid: x runs over the parts' tiles, dealt evenly to each part's blocks; y over the chosen experts. A block's chunks,
// tile after tile, are split among its warps in equal runs (in a pair, half the warps take each matrix). Each warp
// streams its run through a ring in shared memory, which it fills before the inputs are ready.
// Order: a lane sums its groups of a tile in turn, then the lanes of a row are added, then the warps in turn.
//
// For one row, codes are only masked, not scaled. That row leaves the tensor cores' other columns free, so each lane's 32
// columns get a column of the result to themselves, and their scale is applied to that in f32. Several rows take a column
// each, and weights are DECODED as in `gemm.cu`.
//
// ORDERED, for one row, gives the bits of `gemm.cu`. Weights are decoded, and a run is whole segments, of which a tile
// has SEGMENTS. Each is one chain of products, and they are added in turn.

#define DECODED (ORDERED || TOKENS > 1)

struct Args {
    Frame frame;
    const float *x, *route;
    u32 x_stride;  // between the rows of different tokens or choices
    u32 of_outputs;
    Norm norm;
    Part parts[MAX_PARTS];
};

// A pair has two inputs if they differ, or if its column factors do. DECODED keeps the factors apart, before them.
struct Input {
    u8 x[INPUT_CHUNKS][256];
    float totals[TOKENS > 1 ? 2 : INPUT_CHUNKS][8];  // of each 16 activations; or padding, so that rows differ in their banks
    float room[96];
};

struct Shared {
    Header headers[MAX_ITEMS][16];
    float sums[SUMS][TOKENS][16];  // of item i by warp w, at i + w; if ORDERED, of each segment
    u8 rings[STREAMS][RING_BYTES];
    Input inputs[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "");

// Writes four activations, from `column` on, times their column factors (which lie in their place) and over 2^place.
template <class L> INLINE void put_inputs(Input& input, u32 column, const float (&x)[4]) {
    uint2& stored = *(uint2*)(input.x[0] + lane_order(column));
    u32 pairs[2] = {};
    float total = 0;
    if (L::COLUMN_FACTORS) pairs[0] = stored.x, pairs[1] = stored.y;
    UNROLL for (int h = 0; h < 2; h++) {
        const int place = Chunk<L>::place(threadIdx.x % 8 * 2 + h);
        auto scaled = [&](int c) { return x[2 * h + c] * power_of_two(-place - 11 * L::COLUMN_FACTORS) * (L::COLUMN_FACTORS ? unpack(pairs[h], c) : 1); };
        pairs[h] = pack(scaled(0), scaled(1));
        total = fmaf(unpack(pairs[h], 0) + unpack(pairs[h], 1), power_of_two(place - 24), total);
    }
    if (L::SCALES != FLOATS) total = L::SCALES == TWO_LEVEL_16 ? lanes_sum<4>(total) : lanes_sum<8>(total);
    stored = {pairs[0], pairs[1]};
    if (L::SCALES != FLOATS && threadIdx.x % 4 == 0) input.totals[0][column / 16] = total;
}

// Adds a chunk's products to this lane's sums of its two rows. `b` stays zero in the lanes that are given no input.
template <class L> INLINE void add_chunk(float (&sums)[2], const Chunk<L>& weights, const float2 (&headers)[2], uint4 (&b)[4], const Input& input, u32 chunk) {
    constexpr int HALVES = L::SCALES == TWO_LEVEL_16 ? 2 : 1;
    const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    UNROLL for (int v = 0; v < 4; v++) if (g == 2 * t + v / 2 % HALVES) b[v] = ((const uint4*)input.x[chunk])[4 * v + t];
    float products[4] = {};
    UNROLL for (int j = 0; j < 8; j++) {
        const u32 codes[4] = {weights.codes(0, 2 * j), weights.codes(1, 2 * j), weights.codes(0, 2 * j + 1), weights.codes(1, 2 * j + 1)};
        mma(products, codes, j % 2 ? b[j / 2].z : b[j / 2].x, j % 2 ? b[j / 2].w : b[j / 2].y);
    }
    UNROLL for (int half = 0; half < HALVES; half++) UNROLL for (int r = 0; r < 2; r++) {
        if (L::SCALES == FLOATS) {
            sums[r] += products[2 * r];
            continue;
        }
        const float2 scale = weights.scale(r, half, headers[r]);
        const float total = input.totals[chunk][2 * t + half];
        sums[r] = fmaf(scale.x, fmaf(-L::OFFSET, total, products[2 * r + half]), sums[r]);
        if (L::MINIMA) sums[r] = fmaf(scale.y, total, sums[r]);
    }
}

// Continues a chain of products. Each four lanes give the row of one column of the result.
template <class L> INLINE void chain_chunk(float (&sums)[4], const Chunk<L>& weights, const float2 (&headers)[2], const u8* x) {
    UNROLL for (int v = 0; v < 4; v++) {
        const uint4 b = TOKENS == 1 || threadIdx.x % 32 < 4 * TOKENS ? ((const uint4*)x)[4 * v + threadIdx.x % 4] : uint4{};
        u32 operand[4];
        weights.operand(operand, 2 * v, headers), mma(sums, operand, b.x, b.y);
        weights.operand(operand, 2 * v + 1, headers), mma(sums, operand, b.z, b.w);
    }
}

template <class L> INLINE void run(const Args& a, const Part& part, u64 first_handle, u64 second_handle) {
    using M = Matrix<L>;
    // Small chunks are fetched several at a time.
    constexpr int BATCH = M::BYTES < BATCH_BYTES ? BATCH_BYTES / M::BYTES : 1, SLOT = BATCH * M::BYTES, DEPTH = RING_BYTES / SLOT;
    Shared& memory = *(Shared*)shared;
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;

    // An item is one of the block's tiles: those of the first matrix, and then in a pair those of the second.
    auto matrix = [&](u32 side) { return M(side ? second_handle : first_handle, part.rows, part.cols); };
    const u32 paired = second_handle != 0, block = blockIdx.x - part.first_block, chunks = matrix(0).chunks;
    const u32 first_tile = block * matrix(0).tiles / part.blocks, tiles = (block + 1) * matrix(0).tiles / part.blocks - first_tile;
    // Runs are dealt in units: segments if ORDERED, and otherwise chunks.
    const u32 team = STREAMS >> paired, side = paired && warp >= team, units = tiles * (ORDERED ? SEGMENTS : chunks), share = (units + team - 1) / team;
    const u32 first_unit = min((warp - side * team) * share, units);
    auto first_chunk = [&](u32 unit) { return ORDERED ? unit * chunks / SEGMENTS : unit; };
    const u32 begin = first_chunk(first_unit), end = first_chunk(min(first_unit + share, units));
    const u32 first_input = DECODED && L::COLUMN_FACTORS ? chunks << paired : 0;
    const u32 second_input = (TWO_INPUTS || (L::COLUMN_FACTORS && !DECODED)) * paired * chunks;

    for (u32 s = 0; s <= paired; s++) {
        for (u32 i = threadIdx.x; i < 16 * tiles; i += THREADS) copy_16(shared_address(memory.headers[s * tiles]) + 16 * i, matrix(s).headers(first_tile) + i);
        for (u32 i = threadIdx.x; L::COLUMN_FACTORS && i < 16 * chunks; i += THREADS) copy_16(shared_address(memory.inputs[0].x[s * chunks]) + 16 * i, matrix(s).factors(0) + 16 * i);
    }
    commit_copies();

    const u8* ring = memory.rings[min(warp, STREAMS - 1)];
    const u8* next = matrix(side).chunk(first_tile, begin) + 16 * lane;
    const u32 own_ring = shared_address(ring) + 16 * lane;
    auto fetch = [&](u32 i, u32 slot) {
        // The last batch may pass the matrix's end, which is padded for that.
        if (i < end) copy_bytes<SLOT, 32>(own_ring + slot, next, lane);
        commit_copies();
        next += SLOT;
    };
    UNROLL for (int i = 0; i < DEPTH; i++) fetch(begin + i * BATCH, i * SLOT);

    const u32 width = part.cols << (TWO_INPUTS & paired);
    InputRow<HELD, THREADS / TOKENS> x, gain;
    if (NORM != NO_NORM) gain.load(a.norm.gain, width);
    // Each of the first threads will finish one result of each token.
    const u32 row = 16 * first_tile + threadIdx.x, at = blockIdx.y * part.stride + row, count = TOKENS > 1 ? a.frame.count(a.of_outputs) : 1;
    const bool finishes = threadIdx.x < 16 * tiles && row < part.rows;
    const float bias = finishes && part.bias ? part.bias[row] : 0;

    if (!ROUTED) await_inputs(a.frame, false);
    const u32 token = TOKENS > 1 ? threadIdx.x / (THREADS / TOKENS) : 0;
    Input& input = memory.inputs[token];
    x.load(a.x + (blockIdx.y + min(token, count - 1)) * a.x_stride + 128 * part.first_chunk, width);
    float pluses[TOKENS];
    auto load_pluses = [&] { UNROLL for (u32 i = 0; i < TOKENS; i++) pluses[i] = finishes && part.plus && i < count ? part.plus[at + i * part.stride] : 0; };
    if (TOKENS == 1) load_pluses();
    await_copies<DEPTH>();
    const float x_factor = x.condition(a.norm, gain, width, input.room);
    if (TOKENS > 1) input.room[0] = x_factor, load_pluses();
    // The next kernel's first fetches must not delay the input, and are best placed right after this one's last.
    constexpr u32 LEAD = (DEPTH + 2) * BATCH;
    if (end - begin <= LEAD) release_next_kernel();
    UNROLL for (int i = 0; i < HELD; i++) {
        if (x.column(i) / 128 * 128 >= width) break;
        if (DECODED) *(uint2*)(input.x[first_input] + lane_order(x.column(i))) = x.halves(i);
        else put_inputs<L>(input, x.column(i), x.x[i]);
        if (!DECODED && L::COLUMN_FACTORS && paired) put_inputs<L>(input, 128 * chunks + x.column(i), x.x[i]);
    }
    __syncthreads();

    u32 item = side * tiles + begin / chunks, chunk = side * second_input + begin % chunks;
    const u32 last_chunk = side * second_input + chunks;
    float2 headers[2];
    float sums[2], chain[4] = {};
    u32 unit = first_unit, unit_end = first_chunk(unit + 1);
    uint4 b[4] = {};
    auto open_item = [&] {
        UNROLL for (int r = 0; r < 2; r++) headers[r] = *(float2*)&memory.headers[item][lane / 4 + 8 * r], sums[r] = 0;
    };
    if (begin < end) open_item();
    _Pragma("unroll 1") for (u32 i = begin, slot = 0; i < end; i += BATCH) {
        await_copies<DEPTH - 1>();
        __syncwarp();
        Chunk<L> weights[BATCH];
        UNROLL for (int n = 0; n < BATCH; n++) weights[n] = Chunk<L>(ring + slot + n * M::BYTES, ring, lane);
        __syncwarp();
        fetch(i + DEPTH * BATCH, slot);
        slot = slot == (DEPTH - 1) * SLOT ? 0 : slot + SLOT;
        if (end - i - LEAD - 1 < BATCH) release_next_kernel();
        UNROLL for (int n = 0; n < BATCH; n++) {
#if DECODED
            weights[n].read_factors(memory.inputs[0].x[chunk + side * (chunks - second_input)], lane);
            chain_chunk(chain, weights[n], headers, memory.inputs[lane / 4 % TOKENS].x[first_input + chunk++]);
#else
            add_chunk(sums, weights[n], headers, b, memory.inputs[0], chunk++);
#endif
#if ORDERED
            if (i + n + 1 != unit_end) continue;
            UNROLL for (int r = 0; r < 2; r++) if (lane % 4 == 0) memory.sums[side * units + unit][0][lane / 4 + 8 * r] = chain[2 * r];
            UNROLL for (int c = 0; c < 4; c++) chain[c] = 0;
            if (unit_end == end) break;
            unit++, unit_end = first_chunk(unit + 1);
            if (chunk != last_chunk) continue;
#else
            if (chunk != last_chunk && i + n + 1 != end) continue;
            UNROLL for (int r = 0; r < 2; r++) UNROLL for (int c = 0; c < 1 + DECODED; c++) {
                const float sum = DECODED ? chain[2 * r + c] : lanes_sum<4>(sums[r]);
                if (lane % 4 * 2 < TOKENS) memory.sums[item + warp][DECODED * (lane % 4 * 2 + c)][lane / 4 + 8 * r] = sum;
                chain[2 * r + c] = 0;
            }
            if (i + n + 1 == end) break;
#endif
            item++, chunk -= chunks, open_item();
        }
    }
    __syncthreads();
    if (!finishes) return;

    const u32 tile = threadIdx.x / 16, first_warp = __fdividef(tile * chunks + 0.5f, share);
    float results[TOKENS];
    UNROLL for (int token = 0; token < TOKENS; token++) {
        const Input& input = memory.inputs[token];
        const u32 own = at + min(token, count - 1) * part.stride;
        auto result = [&](u32 side) {
            const u32 item = side * tiles + tile;
            float sum = 0;
            UNROLL for (int s = 0; s < ORDERED * SEGMENTS; s++) sum += memory.sums[item * SEGMENTS + s][0][row % 16];
            for (u32 w = first_warp; !ORDERED && w * share < (tile + 1) * chunks; w++) sum += memory.sums[item + side * team + w][token][row % 16];
            const float outliers = matrix(side).outliers(row, [&](u32 column) {
                const float x = unpack(*(const u16*)(input.x[first_input + side * second_input] + lane_order(column)), 0);
                return DECODED ? x : x * power_of_two(Chunk<L>::place(column % 32 / 2));
            });
            const float y = fmaf(sum, memory.headers[item][row % 16].factor * (L::COLUMN_FACTORS && !DECODED ? 0x1p11f : 1), outliers);
            const float product = __fmul_rn(y, TOKENS > 1 ? input.room[0] : x_factor);
            return ADAPTED ? __fadd_rn(product, addend(part, side, own)) : product;
        };
        const float times = paired ? result(1) : part.times ? part.times[own] : 1;
        results[token] = fmaf(activate(part.activation, __fadd_rn(result(0), bias)), times, pluses[token]);
    }
    UNROLL for (int token = 0; token < TOKENS; token++) if (token < count) part.out[at + token * part.stride] = results[token];
}

KERNEL(THREADS, RESIDENT) {
    const Part& part = part_of(a.parts, blockIdx.x);
    u64 first = part.matrices[0], second = part.matrices[1];
    if (ROUTED) {
        await_inputs(a.frame, false);
        const u32 expert = a.route[blockIdx.y];
        first = ((const u64*)first)[expert], second = second ? ((const u64*)second)[expert] : 0;
    }
#define RUN(index, L) if ((first & 255) == index) run<L>(a, part, first, second);
    EACH_LAYOUT(RUN)
}
