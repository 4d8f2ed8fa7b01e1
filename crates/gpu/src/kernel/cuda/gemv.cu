// Matrices times TOKENS rows, one or a few, with their norm before and the epilogue after.
//
// Grid: x runs over the parts' tiles, dealt evenly to each part's blocks; y over the chosen experts, or over SLICES of
// the columns, whose results the next kernel adds up as its SUMMANDS. A block's chunks, tile after tile, are split among
// its warps in equal runs (in a pair, half the warps take each matrix). Each warp streams its run through a ring, which
// it fills before the inputs are ready.
// Order: a lane sums its groups of a tile in turn, then the lanes of a row are added, then the warps in turn.
//
// A step is a chain of these kernels, and for small matrices their instructions cost more than their bytes. So each
// part's shape is a constant, and one row meets quantised weights as integers. Otherwise weights are DECODED as in
// `gemm.cu`, and each row takes a column of the result.
//
// ORDERED, for one row, gives the bits of `gemm.cu`. A run is then whole segments, of which a tile has SEGMENTS. Each is
// one chain of products, and they are added in turn.

// A pair has two inputs if they differ, or if its column factors do. DECODED keeps the factors apart, before them.
struct __align__(16) Input {
    u8 x[INPUT_CHUNKS][256];
    Group groups[GROUPS];  // or padding, so that rows differ in their banks
    float room[96];
};

struct Shared {
    u8 rings[STREAMS][RING_BYTES];
    Header headers[MAX_ITEMS][16];
    float sums[SUMS][TOKENS][16];  // of item i by warp w, at i + w; if ORDERED, of each segment
    Input inputs[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "");

// Continues a chain of products. Each four lanes give the row of one column of the result.
template <class L> INLINE void chain_chunk(float (&sums)[4], const Chunk<L>& weights, const float2 (&headers)[2], const u8* x) {
    UNROLL for (int v = 0; v < 4; v++) {
        const uint4 b = TOKENS == 1 || threadIdx.x % 32 < 4 * TOKENS ? ((const uint4*)x)[4 * v] : uint4{};
        u32 operand[4];
        weights.operand(operand, 2 * v, headers), mma(sums, operand, b.x, b.y);
        weights.operand(operand, 2 * v + 1, headers), mma(sums, operand, b.z, b.w);
    }
}

// The block starts copying `bytes`, of which there are at most MOST.
template <u32 MOST> INLINE void copy_some(void* to, const void* from, u32 bytes) {
    UNROLL for (u32 at = 0; at < MOST; at += 16 * THREADS)
        if (at + 16 * threadIdx.x < bytes) copy_16(shared_address(to) + 16 * threadIdx.x + at, (const u8*)from + 16 * threadIdx.x + at);
}

// The chunks that a warp takes at once: up to `most`, as far as that leaves the runs about as short.
constexpr u32 step_of(u32 most, u32 chunks, u32 tiles, u32 team) {
    u32 step = most;
    while (step > 1 && (chunks % step || 8 * step * div_ceil(tiles * chunks / step, team) > 9 * div_ceil(tiles * chunks, team))) step--;
    return step;
}

template <class L, u32 ROWS, u32 COLS, u32 PAIRED, u32 BLOCKS> INLINE void run(const Args& a, const Part& part, u32 block, const u64 (&handles)[2]) {
    using M = Matrix<L>;
    using D = Digits<L>;
    constexpr bool WHOLE = !DECODED && L::SCALES != FLOATS;
    constexpr u32 TILES = div_ceil(ROWS, 16), CHUNKS = div_ceil(COLS, 128), MOST = div_ceil(TILES, BLOCKS), TEAM = STREAMS >> PAIRED;
    // A block whose chunks fit the rings HOLDS them all, which takes fewer instructions.
    constexpr u32 TILE_BYTES = CHUNKS * M::BYTES;
    constexpr bool HOLDS = MOST * TILE_BYTES << PAIRED <= sizeof(Shared::rings);
    // Runs are dealt in units, of which a tile has UNITS: segments if ORDERED, and otherwise steps.
    constexpr u32 BATCH = least(M::BYTES < BATCH_BYTES ? BATCH_BYTES : M::BYTES, RING_BYTES) / M::BYTES, STEP = ORDERED ? 1 : step_of(BATCH, CHUNKS, MOST, TEAM);
    constexpr u32 UNITS = ORDERED ? SEGMENTS : CHUNKS / STEP, SHARE = div_ceil(MOST * UNITS, TEAM), RUN = div_ceil(SHARE * CHUNKS, UNITS);
    // Small chunks are fetched several at a time.
    constexpr u32 FETCH = SLICES > 1 ? STEP : BATCH / STEP * STEP, SLOT = FETCH * M::BYTES, DEPTH = HOLDS ? 0 : RING_BYTES / SLOT;
    constexpr u32 WIDTH = COLS << (TWO_INPUTS & PAIRED), FIRST_INPUT = DECODED && L::COLUMN_FACTORS ? CHUNKS << PAIRED : 0;
    constexpr u32 SECOND_INPUT = (TWO_INPUTS || (L::COLUMN_FACTORS && !DECODED)) * PAIRED * CHUNKS;
    // The shuffles tell the compiler that a warp's lanes agree, and keep it from finding the same again and again.
    Shared& memory = *(Shared*)__cvta_shared_to_generic(__shfl_sync(NONE, shared_address(shared), 0));
    const u32 warp = __shfl_sync(NONE, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

    // An item is one of the block's tiles: those of the first matrix, and then in a pair those of the second.
    auto matrix = [&](u32 side) { return M(side ? handles[1] : handles[0], ROWS, COLS * SLICES); };
    const u32 first_tile = block * TILES / BLOCKS, tiles = (block + 1) * TILES / BLOCKS - first_tile, side = PAIRED && warp >= TEAM;
    auto first_chunk = [&](u32 unit) { return ORDERED ? unit * CHUNKS / UNITS : unit * STEP; };
    u32 unit = min((warp - side * TEAM) * SHARE, tiles * UNITS);
    const u32 begin = first_chunk(unit), end = first_chunk(min(unit + SHARE, tiles * UNITS));
    const u32 slice = SLICES > 1 ? blockIdx.y * CHUNKS : 0;

    constexpr int ROUNDS = div_ceil(WIDTH, 8 * THREADS);
    float numbers[SUMMANDS][ROUNDS][2][4], gains[ROUNDS][2][4];
    InputRow<div_ceil(TOKENS * WIDTH, 4 * THREADS), THREADS / TOKENS> x, gain;
    if (NORM != NO_NORM) WHOLE ? D::load(gains, a.norm.weight, WIDTH) : gain.load(a.norm.weight, WIDTH);
    UNROLL for (u32 s = 0; s <= PAIRED; s++) {
        copy_some<256 * MOST>(memory.headers[s * MOST], matrix(s).headers(first_tile), 256 * tiles);
        if (L::COLUMN_FACTORS) copy_some<256 * CHUNKS>(memory.inputs[0].x[s * CHUNKS], matrix(s).factors(slice), 256 * CHUNKS);
    }
    commit_copies();
    // Each of the first threads will finish one result of each token.
    const u32 row = 16 * first_tile + threadIdx.x, at = blockIdx.y * part.stride + row, count = TOKENS > 1 ? count_of(a.batch, a.count_index) : 1;
    const bool finishes = threadIdx.x < 16 * tiles && row < ROWS;
    const float bias = finishes && part.bias ? part.bias[row] : 0;
    const bool convolves = TAPS && finishes && &part == a.parts;
    const Span span = convolves ? a.batch.spans[0] : Span{};
    u8* const held = (u8*)memory.rings;
    Ring<SLOT, HOLDS + DEPTH, TILE_BYTES, SLICES> ring(memory.rings[min(warp, STREAMS - 1)], matrix(side).chunk(first_tile, slice), begin * M::BYTES, end * M::BYTES);
    UNROLL for (int i = 0; i < DEPTH; i++) ring.advance();
    // A few tiles of floats beside small codes would otherwise end long after those.
    if (!HOLDS && TILES <= 8) ring.template prefetch_next<8192>();
    UNROLL for (u32 s = 0; s < HOLDS << PAIRED; s++) {
        if (SLICES == 1) copy_some<MOST * TILE_BYTES>(held + s * MOST * TILE_BYTES, matrix(s).chunk(first_tile, 0), tiles * TILE_BYTES);
        UNROLL for (u32 t = 0; SLICES > 1 && t < MOST; t++) if (t < tiles) copy_some<TILE_BYTES>(held + t * TILE_BYTES, matrix(0).chunk(first_tile + t, slice), TILE_BYTES);
    }
    if (HOLDS) commit_copies(), release_next_kernel();
    Channel<ROWS> channel(a.convolution, span, row, convolves);

    // The next kernel's first fetches are best placed right after this one's last. But if some blocks have ended by then,
    // two of its blocks share a multiprocessor, which costs a pair, the longest product, a tenth.
    constexpr u32 LEAD = DEPTH * FETCH + (PAIRED ? 0 : 2);
    if (!ROUTED) await_inputs(a.batch, false);
    const u32 token = TOKENS > 1 ? threadIdx.x / (THREADS / TOKENS) : 0;
    Input& input = memory.inputs[token];
    const float* source = a.x + (ROUTED || TOKENS * SLICES > 1 ? (blockIdx.y + min(token, count - 1)) * a.x_stride : 0) + 128 * part.first_chunk;
    UNROLL for (int s = 0; s < SUMMANDS; s++) WHOLE ? D::load(numbers[s], source + s * a.x_stride, WIDTH) : x.load(source, WIDTH);
    float pluses[TOKENS];
    auto load_pluses = [&] { UNROLL for (u32 i = 0; i < TOKENS; i++) pluses[i] = PLUS && finishes && part.plus && i < count ? part.plus[at + i * part.stride] : 0; };
    if (TOKENS == 1) load_pluses();
    // This keeps the bus busy while the input is rounded.
    if (!HOLDS && TILES > 8) ring.template prefetch_next<ORDERED && PAIRED ? 4096 : 2048>();
    if (!HOLDS && (RUN <= LEAD || end - begin <= LEAD)) release_next_kernel();
    float x_factor = 1;
    if constexpr (WHOLE) {
        if (L::COLUMN_FACTORS) await_copies<HOLDS + DEPTH>(), __syncthreads();
        float squares = 0;
        UNROLL for (int i = 0; i < ROUNDS; i++) {
            constexpr u32 HELD = div_ceil(WIDTH, 128);
            if (8 * THREADS * i + 256 * warp >= WIDTH) break;
            UNROLL for (int c = 0; c < 8; c++) {
                float& number = numbers[0][i][c / 4][c % 4];
                UNROLL for (int s = 1; s < SUMMANDS; s++) number += numbers[s][i][c / 4][c % 4];
                if (NORM != NO_NORM) squares = fmaf(number, number, squares), number *= gains[i][c / 4][c % 4];
            }
            D::round(input.x[0], input.groups, i, HELD, numbers[0][i]);
            if (SECOND_INPUT && !TWO_INPUTS) D::round(input.x[SECOND_INPUT], input.groups + 4 * D::HALVES * SECOND_INPUT, i, HELD, numbers[0][i]);
        }
        if (NORM != NO_NORM && 256 * warp < WIDTH) input.room[warp] = lanes_sum(squares);
    } else {
        x_factor = x.condition(a.norm, gain, WIDTH, input.room);
        if (TOKENS > 1) input.room[0] = x_factor, load_pluses();
        x.each([&](float&, int i, int c) {
            if (c == 0 && x.column(i) < div_ceil(WIDTH, 128) * 128) *(uint2*)(input.x[FIRST_INPUT] + lane_order(x.column(i))) = x.halves(i);
        });
    }
    channel.shift();
    await_copies<DEPTH>();
    __syncthreads();

    // The lane's places among the inputs and the column factors of the next chunk.
    const u32 chunk = side * SECOND_INPUT + begin % CHUNKS;
    const u8* inputs = WHOLE ? input.x[chunk] + D::lane_place() : memory.inputs[lane / 4 % TOKENS].x[FIRST_INPUT + chunk] + lane % 4 * 16;
    const u8* factors = memory.inputs[0].x[side * CHUNKS + begin % CHUNKS];
    const Group* groups = input.groups + D::HALVES * (4 * chunk + lane % 4);
    auto move = [&](int chunks) { inputs += 256 * chunks, factors += 256 * chunks, groups += 4 * D::HALVES * chunks; };
    u32 item = side * MOST + begin / CHUNKS, tile_end = begin / CHUNKS * CHUNKS + CHUNKS, closing;
    float2 headers[2];
    float sums[4];
    D digits;
    auto open = [&] {
        UNROLL for (int r = 0; r < 2; r++) headers[r] = *(float2*)&memory.headers[0][16 * item + lane / 4 + 8 * r], sums[2 * r] = sums[2 * r + 1] = 0;
        closing = ORDERED ? first_chunk(unit + 1) : min(end, tile_end);
    };
    open();
    _Pragma("unroll 1") for (u32 i = begin; i < end;) {
        const u8* from = HOLDS ? held + (side * MOST * CHUNKS + begin) * M::BYTES : ring.oldest();
        const u32 last = HOLDS ? end : min(i + FETCH, end);
        _Pragma("unroll 1") do {
            UNROLL for (int n = 0; n < STEP; n++, from += M::BYTES, move(1)) {
                const Chunk<L> weights(from, factors, lane);
                if constexpr (WHOLE) digits.add(sums, weights, headers, inputs, groups);
                else chain_chunk(sums, weights, headers, inputs);
            }
            if ((i += STEP) != closing) continue;
            auto& kept = memory.sums[ORDERED ? side * MOST * UNITS + unit++ : item + warp];
            if (WHOLE) {
                const float sum = (lane % 2 ? sums[2] : sums[0]) + __shfl_xor_sync(NONE, lane % 2 ? sums[0] : sums[2], 1);
                kept[0][lane / 4 + lane % 2 * 8] = sum + __shfl_xor_sync(NONE, sum, 2);
            }
            UNROLL for (int n = 0; n < 4 * !WHOLE; n++) if (lane % 4 * 2 + n % 2 < TOKENS) kept[lane % 4 * 2 + n % 2][lane / 4 + n / 2 * 8] = sums[n];
            if (!ORDERED || i == tile_end) item++, tile_end += CHUNKS, move(-(int)CHUNKS);
            open();
        } while ((HOLDS ? RUN : FETCH) > STEP && i < last);
        if (HOLDS) break;
        __syncwarp();
        ring.advance();
        if (RUN > LEAD && end - i <= LEAD) release_next_kernel();
    }
    if (WHOLE && NORM != NO_NORM && finishes) {
        float squares = 0;
        UNROLL for (int w = 0; w < THREADS / 32 && 256 * w < WIDTH; w++) squares += input.room[w];
        x_factor = rsqrtf(fmaf(squares, 1.0f / WIDTH, a.norm.epsilon));
    }
    __syncthreads();
    if (!finishes) return;

    const u32 tile = threadIdx.x / 16, first_warp = tile * UNITS / SHARE;
    constexpr u32 SHARERS = ORDERED ? 0 : UNITS % SHARE ? div_ceil(UNITS - 1, SHARE) + 1 : UNITS / SHARE;
    float results[TOKENS];
    UNROLL for (int token = 0; token < TOKENS; token++) {
        const Input& input = memory.inputs[token];
        const u32 own = at + min(token, count - 1) * part.stride;
        auto result = [&](u32 side) {
            const u32 item = side * MOST + tile;
            float sum = 0;
            UNROLL for (int s = 0; s < ORDERED * SEGMENTS; s++) sum += memory.sums[item * SEGMENTS + s][0][row % 16];
            UNROLL for (u32 n = 0, w = first_warp; n < SHARERS; n++, w++)
                if (UNITS % SHARE == 0 || w * SHARE < (tile + 1) * UNITS) sum += memory.sums[item + side * TEAM + w][token][row % 16];
            const float outliers = matrix(side).outliers(row, [&](u32 column) {
                column += 128 * (FIRST_INPUT + side * SECOND_INPUT);
                return WHOLE ? Bytes<L>::read(input.x[0], input.groups, column) : unpack(*(const u16*)(input.x[0] + lane_order(column)), 0);
            });
            const float product = __fmul_rn(fmaf(sum, memory.headers[item][row % 16].factor, outliers), TOKENS > 1 ? input.room[0] : x_factor);
            return ADAPTED ? __fadd_rn(product, addend(part, side, own)) : product;
        };
        const float times = PAIRED ? result(1) : TIMES && part.times ? part.times[own] : 1;
        results[token] = fmaf(activate<ACTIVATIONS>(part.activation, __fadd_rn(result(0), bias)), times, pluses[token]);
    }
    UNROLL for (int token = 0; token < TOKENS; token++) if (token < count) part.out[at + token * part.stride] = results[token];
    channel.finish(results[0]);
}

// Only a route lets a part's layout vary; otherwise the size of its chunks rules most out.
template <u32 ROWS, u32 COLS, u32 PAIRED, u32 BLOCKS, u32 BYTES> INLINE void run_part(const Args& a, const Part& part, u32 block) {
    u64 handles[2] = {part.matrices[0], part.matrices[PAIRED]};
    if (ROUTED) {
        await_inputs(a.batch, false);
        const u32 expert = a.route[blockIdx.y];
        UNROLL for (int m = 0; m <= PAIRED; m++) handles[m] = ((const u64*)handles[m])[expert];
    }
#define RUN_LAYOUT(index, L) \
    if constexpr (Matrix<L>::BYTES == BYTES || (ROUTED && Matrix<L>::BYTES < BYTES)) \
        if ((handles[0] & 255) == index) return run<L, ROWS, COLS, PAIRED, BLOCKS>(a, part, block, handles);
    EACH_LAYOUT(RUN_LAYOUT)
}

KERNEL(THREADS, RESIDENT) {
#define RUN_PARTS(first, count, first_block, blocks, rows, cols, paired, bytes) \
    if (const u32 block = blockIdx.x - first_block; block < count * blocks) \
        return run_part<rows, cols, paired, blocks, bytes>(a, a.parts[first + block / blocks % count], block % blocks);
    EACH_SHAPE(RUN_PARTS)
}
