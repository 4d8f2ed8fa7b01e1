// The prologue of `gemv.cu`. It starts fetching the weights while the kernel before still runs. After the PDL wait, it
// normalises the input and writes it to shared memory, as f16 or as integers.

// 1. The tiles of this block, and the run of chunks of this warp.

// The shuffles tell the compiler that a warp's lanes agree, so that it does not compute these values again and again.
Shared& memory = *(Shared*)__cvta_shared_to_generic(__shfl_sync(FULL_WARP, shared_address(shared), 0));
const u32 warp = __shfl_sync(FULL_WARP, threadIdx.x / 32, 0);
const u32 lane = threadIdx.x % 32;
// A `side` is 1 for the second matrix of a pair.
auto matrix = [&](u32 side) { return Matrix<L>(side ? handles[1] : handles[0], S::ROWS, S::COLS * K_SLICES); };
const u32 first_tile = block * S::TILES / S::BLOCKS;
const u32 tile_count = (block + 1) * S::TILES / S::BLOCKS - first_tile;
const u32 warp_side = S::PAIRED && warp >= S::MATRIX_WARPS;
// The warp's run counts from the start of the block's first tile.
auto first_chunk_of = [&](u32 unit) {
    return DETERMINISTIC ? unit * S::TILE_CHUNKS / S::TILE_UNITS : unit * S::STEP_CHUNKS;
};
u32 unit = min((warp - warp_side * S::MATRIX_WARPS) * S::WARP_UNITS, (tile_count * S::TILE_UNITS));
const u32 begin_chunk = first_chunk_of(unit);
const u32 end_chunk = first_chunk_of(min(unit + S::WARP_UNITS, (tile_count * S::TILE_UNITS)));
// The chunk of each tile at which this block's slice of the columns begins.
const u32 slice_start = K_SLICES > 1 ? blockIdx.y * S::TILE_CHUNKS : 0;

// 2. Every load that does not depend on the kernel before.

// This thread's share of the input and of the norm weight, for the integer path and for the f16 one.
float integer_x[INPUT_SLICES][S::ROUNDS][2][4];
float integer_norm_weight[S::ROUNDS][2][4];
typename S::FloatRow float_x;
typename S::FloatRow float_norm_weight;
if (NORM != NO_NORM) {
    if (S::INTEGER) {
        Dot::load(integer_norm_weight, args.norm.weight, S::INPUT_WIDTH);
    } else {
        float_norm_weight.load(args.norm.weight, S::INPUT_WIDTH);
    }
}
#if HADAMARD_LEN
static_assert(S::INTEGER, "only the integer path has the Hadamard transform");
u32 signs[S::ROUNDS];
UNROLL
for (int round = 0; round < S::ROUNDS; round++) {
    signs[round] = load_signs(args.signs, Dot::column(round, 0), S::INPUT_WIDTH);
}
#endif

// Any grid's table, the rows' headers and any column factors are the first group of copies.
u32* const grid_table = (u32*)(shared + sizeof(Shared));
fetch_grid_table<L>(grid_table);
UNROLL
for (u32 side = 0; side <= S::PAIRED; side++) {
    cp_async_by_block<256 * S::BLOCK_TILES>(memory.headers[side * S::BLOCK_TILES], matrix(side).headers(first_tile),
                                            256 * tile_count);
    if (L::COLUMN_FACTORS) {
        cp_async_by_block<256 * S::TILE_CHUNKS>(memory.inputs[0].chunks[side * S::TILE_CHUNKS],
                                                matrix(side).column_factors(slice_start), 256 * S::TILE_CHUNKS);
    }
}
cp_async_commit();

// In the epilogue, the block's first threads will finish one row of the matrix each. `output_index` is the place of the
// first token's result in `out`, `times`, `plus` and the addends.
const u32 row = 16 * first_tile + threadIdx.x;
const u32 output_index = blockIdx.y * part.stride + row;
const u32 token_count = TOKENS > 1 ? count_of(args.batch, args.count_index) : 1;
const bool has_row = threadIdx.x < 16 * tile_count && row < S::ROWS;
const float bias = has_row && part.bias ? part.bias[row] : 0;
const bool convolves = CONV_TAPS && has_row && &part == args.parts;
const Span span = convolves ? args.batch.spans[0] : Span{};

// The weights go to each warp's ring, or all at once to `preloaded`. A warp that does not stream has an empty run, so
// it never touches the ring that it is given.
u8* const preloaded = (u8*)memory.rings;
auto ring = S::ring(memory.rings[min(warp, STREAMING_WARPS - 1)], matrix(warp_side), first_tile, slice_start,
                    begin_chunk, end_chunk);
UNROLL
for (int stage = 0; stage < S::STAGES; stage++) {
    ring.refill();
}
if (!S::PRELOADS && S::PREFETCHES_EARLY) {
    ring.template prefetch_ahead<8192>();
}
UNROLL
for (u32 side = 0; side < (S::PRELOADS ? 1 + S::PAIRED : 0); side++) {
    constexpr u32 MATRIX_BYTES = S::BLOCK_TILES * S::TILE_BYTES;
    if (K_SLICES == 1) {
        cp_async_by_block<MATRIX_BYTES>(preloaded + side * S::BLOCK_TILES * S::TILE_BYTES,
                                        matrix(side).chunk(first_tile, 0), tile_count * S::TILE_BYTES);
    }
    // The tiles' slices are not contiguous. A sliced part is never a pair.
    UNROLL
    for (u32 tile = 0; K_SLICES > 1 && tile < S::BLOCK_TILES; tile++) {
        if (tile < tile_count) {
            cp_async_by_block<S::TILE_BYTES>(preloaded + tile * S::TILE_BYTES,
                                             matrix(0).chunk(first_tile + tile, slice_start), S::TILE_BYTES);
        }
    }
}
if (S::PRELOADS) {
    cp_async_commit();
    pdl_trigger();
}
FusedConv<S::ROWS> conv(args.convolution, span, row, convolves);

// 3. The loads that need the PDL wait. A MoE layer has already waited, for its router.

if (!ROUTED) {
    pdl_wait(args.batch);
}
// Each token has a team of threads to load it. A token that the step lacks repeats its last one.
const u32 input_token = TOKENS > 1 ? threadIdx.x / (THREADS / TOKENS) : 0;
GemvInput& input = memory.inputs[input_token];
constexpr bool SEVERAL_ROWS = ROUTED || TOKENS * K_SLICES > 1;
const float* source = args.x + (SEVERAL_ROWS ? (blockIdx.y + min(input_token, token_count - 1)) * args.x_stride : 0)
                      + 128 * part.first_chunk;
UNROLL
for (int slice = 0; slice < INPUT_SLICES; slice++) {
    if (S::INTEGER) {
        Dot::load(integer_x[slice], source + slice * args.x_stride, S::INPUT_WIDTH);
    } else {
        float_x.load(source, S::INPUT_WIDTH);
    }
}
// The epilogue adds these, such as the residual, to this thread's result for each token.
float pluses[TOKENS];
auto load_pluses = [&] {
    UNROLL
    for (u32 token = 0; token < TOKENS; token++) {
        pluses[token] =
            HAS_PLUS && has_row && part.plus && token < token_count ? part.plus[output_index + token * part.stride] : 0;
    }
};
if (TOKENS == 1) {
    load_pluses();
}
// This keeps the memory busy while the input is converted.
if (!S::PRELOADS && !S::PREFETCHES_EARLY) {
    ring.template prefetch_ahead<(DETERMINISTIC && S::PAIRED ? 4096 : 2048)>();
}
if (!S::PRELOADS && (S::WARP_CHUNKS <= S::TRIGGER_CHUNKS || end_chunk - begin_chunk <= S::TRIGGER_CHUNKS)) {
    pdl_trigger();
}

// 4. The input goes to shared memory.

// This multiplies the results if there is one token. Several tokens have theirs in the first word of their scratch.
float input_factor = 1;
if constexpr (S::INTEGER) {
    // The slices are added up, multiplied by the norm weight and quantised. The RMSNorm's division is left to the
    // epilogue, for which each warp leaves its sum of squares in the scratch memory.
    constexpr u32 CHUNKS = div_ceil(S::INPUT_WIDTH, 128);
    if (L::COLUMN_FACTORS) {
        cp_async_wait<S::WEIGHT_COPY_GROUPS>();
        __syncthreads();
    }
    float sum_of_squares = 0;
    UNROLL
    for (int round = 0; round < S::ROUNDS; round++) {
        // Every warp must come to the barriers of a Hadamard transform.
        if (!HADAMARD_LEN && 8 * THREADS * round + 256 * warp >= S::INPUT_WIDTH) {
            break;
        }
        UNROLL
        for (int c = 0; c < 8; c++) {
            float& x = integer_x[0][round][c / 4][c % 4];
            UNROLL
            for (int slice = 1; slice < INPUT_SLICES; slice++) {
                x += integer_x[slice][round][c / 4][c % 4];
            }
            if (NORM != NO_NORM) {
                sum_of_squares = fmaf(x, x, sum_of_squares);
                x *= integer_norm_weight[round][c / 4][c % 4];
            }
        }
#if HADAMARD_LEN
        UNROLL
        for (int vector = 0; vector < 2; vector++) {
            flip_and_scale(integer_x[0][round][vector], signs[round], Dot::column(round, vector), rsqrtf(HADAMARD_LEN));
        }
        hadamard<HADAMARD_LEN, 2>(integer_x[0][round], (float4*)(shared + EXCHANGE_START));
#endif
        Dot::quantize(input.chunks[0], input.groups, round, CHUNKS, integer_x[0][round]);
        if (S::SECOND_INPUT && !TWO_INPUTS) {
            // The second matrix takes the same row, times column factors of its own.
            Dot::quantize(input.chunks[S::SECOND_INPUT], input.groups + 4 * Dot::SUBGROUPS * S::SECOND_INPUT, round,
                          CHUNKS, integer_x[0][round]);
        }
    }
    if (NORM != NO_NORM && 256 * warp < S::INPUT_WIDTH) {
        input.scratch[warp] = warp_reduce_sum(sum_of_squares);
    }
} else {
    input_factor = float_x.normalize(args.norm, float_norm_weight, S::INPUT_WIDTH, input.scratch);
    if (TOKENS > 1) {
        input.scratch[0] = input_factor;
        load_pluses();
    }
    // The row is padded with zeros to whole chunks.
    float_x.for_each([&](float&, int vector, int c) {
        if (c == 0 && float_x.column(vector) < div_ceil(S::INPUT_WIDTH, 128) * 128) {
            *(uint2*)(input.chunks[S::INPUT_START] + permuted_offset(float_x.column(vector))) = float_x.to_f16(vector);
        }
    });
}
conv.shift_state();
cp_async_wait<S::STAGES>();
__syncthreads();
