// The prologue of `gemm.cu`. It finds the work of this block and this warp, and defines the loads and the split-K
// bookkeeping that both main loops use.

// 1. The block's slots and matrices.

Shared& memory = *(Shared*)shared;
const u32 warp = threadIdx.x / 32;
const u32 lane = threadIdx.x % 32;
const u32 first_slot = blockIdx.x * TOKENS;
const u32 token_count = count_of(args.batch, args.count_index);
const Part& part = find_part(args.parts, blockIdx.y);
u64 handles[2] = {part.matrices[0], part.matrices[PAIRED]};
// With SKIPS_QUARTERS, so many quarters of the slots have any rows. An expert's empty slots are its last.
u32 used_quarters = 4;
if (ROUTED) {
    pdl_wait_and_trigger(args.batch);
    if (SKIPS_QUARTERS) {
        const bool is_used = lane < 4 && args.slots[first_slot + lane * TOKENS / 4].row != NONE;
        used_quarters = __popc(__ballot_sync(FULL_WARP, is_used));
    }
    const u32 expert = args.experts[blockIdx.x];
    if (expert == NONE) {
        return;
    }
    UNROLL
    for (int side = 0; side < 2; side++) {
        handles[side] = ((const u64*)handles[side])[expert];
    }
    // Each layout among the experts has a launch of its own.
    if ((handles[0] & LAYOUT_INDEX_MASK) != args.layout_index) {
        return;
    }
} else if (first_slot >= token_count) {
    return;
}
// The matrix of each of a warp's tiles. Both are the same unless the part is a pair.
const Weights matrices[2] = {Weights(handles[0], part.rows, part.cols), Weights(handles[1], part.rows, part.cols)};
// The chunks of a whole tile, and those that this split takes. From here on, a `chunk` counts from the split's first.
const u32 tile_chunks = matrices[0].chunks;
const u32 first_chunk = blockIdx.z * tile_chunks / gridDim.z;
const u32 chunk_count = (blockIdx.z + 1) * tile_chunks / gridDim.z - first_chunk;

// 2. The warp's tiles, and the loads.

// Any grid's table is the first group of copies.
u32* const grid_table = (u32*)(shared + sizeof(Shared));
if (Layout0::GRID_ENTRIES > 0) {
    fetch_grid_table<Layout0>(grid_table);
    cp_async_commit();
}

// For each tile: this lane's row g, its first 16 bytes of the split's weights, the size of a chunk, and the headers of
// its two rows.
u32 rows[WARP_TILES];
const u8* sources[WARP_TILES];
u32 chunk_bytes[WARP_TILES];
float2 headers[WARP_TILES][2];
float result_factors[WARP_TILES][2];
UNROLL
for (int m = 0; m < WARP_TILES; m++) {
    // A warp past the last tile repeats that one, and writes nothing.
    const u32 grid_tile =
        (blockIdx.y - part.first_block) * WARPS * (PAIRED ? 1 : WARP_TILES) + warp + (PAIRED ? 0 : m * WARPS);
    const u32 tile = min(grid_tile, matrices[m].tiles - 1);
    rows[m] = 16 * grid_tile + lane / 4;
    sources[m] = matrices[m].chunk(tile, first_chunk) + 16 * lane;
    chunk_bytes[m] = matrices[m].chunk_bytes(tile);
    UNROLL
    for (int r = 0; r < 2; r++) {
        const RowHeader header = matrices[m].headers(tile)[lane / 4 + 8 * r];
        headers[m][r] = {header.scale, header.ladder_step};
        result_factors[m][r] = header.result_factor;
    }
}

// Starts copying a chunk of each of the warp's tiles, if the split has that chunk.
auto fetch_weights = [&](u32 chunk, u32 stage) {
    if (chunk >= chunk_count) {
        return;
    }
    UNROLL
    for (int m = 0; m < WARP_TILES; m++) {
        Weights::fetch_chunk(shared_address(memory.weights[warp][stage][m]) + 16 * lane,
                             sources[m] + chunk * chunk_bytes[m], chunk_bytes[m],
                             matrices[m].column_factors(first_chunk + chunk) + 16 * lane);
    }
};

// The block's activations for a half of a chunk, in global memory. Halves 2 and 3 are those of a second input.
auto activations_of = [&](u32 chunk, int half) {
    return args.operand
           + ((u64)(2 * (part.first_chunk + first_chunk + chunk + half / 2 * tile_chunks) + half % 2) * args.slot_count
              + first_slot)
                 * 128;
};

// 3. The sums, and their segments.

// This thread's sums of the current segment, and with KEEPS_TOTALS those of the finished ones.
float sums[WARP_TILES][TILE_ACCUMULATORS][4] = {};
float totals[WARP_ACCUMULATORS][4] = {};
// The index of the group of blocks that differ only in their split, and the segments of all those blocks.
const u32 split_group = blockIdx.y * gridDim.x + blockIdx.x;
const u32 segment_count = gridDim.z * SEGMENTS;
// This thread's first entry of the group's sums, which lie as [segment][accumulator][thread].
float4* partials = args.partials + (u64)split_group * segment_count * WARP_ACCUMULATORS * THREADS + threadIdx.x;
// The current segment, and the chunk at which it ends.
u32 segment = blockIdx.z * SEGMENTS;
u32 segment_end = (segment + 1) * tile_chunks / segment_count - first_chunk;

// Moves the sums to `totals` or to `partials`, and starts the next segment from zero.
auto finish_segment = [&] {
    UNROLL
    for (int n = 0; n < WARP_ACCUMULATORS; n++) {
        float (&sum)[4] = sums[n / TILE_ACCUMULATORS][n % TILE_ACCUMULATORS];
        if (!KEEPS_TOTALS) {
            __stcg(partials + (segment * WARP_ACCUMULATORS + n) * THREADS, float4{sum[0], sum[1], sum[2], sum[3]});
        }
        UNROLL
        for (int c = 0; c < 4; c++) {
            totals[n][c] += sum[c];
            sum[c] = 0;
        }
    }
    segment++;
    segment_end = (segment + 1) * tile_chunks / segment_count - first_chunk;
};

// With EARLY_ADDENDS, the main loop loads the LoRA addends of this thread's results right after the PDL wait.
float addends[WARP_ACCUMULATORS][4];
auto load_addends = [&] {
    UNROLL
    for (int i = 0; EARLY_ADDENDS && i < 4 * WARP_ACCUMULATORS; i++) {
        const u32 m = i / 4 / TILE_ACCUMULATORS;
        const u32 token = first_slot + i / 4 % TILE_ACCUMULATORS * 8 + lane % 4 * 2 + i % 2;
        const u32 row = rows[m] + i % 4 / 2 * 8;
        addends[i / 4][i % 4] =
            lora_addend(part, PAIRED * m, token < token_count && row < part.rows ? token * part.stride + row : 0);
    }
};
