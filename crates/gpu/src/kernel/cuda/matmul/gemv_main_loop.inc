// The main loop of `gemv.cu`. Each warp multiplies its run of chunks by the input, and leaves a partial sum in shared
// memory for each tile, or each segment, that its run touches. The warps do not wait for one another.
//
// From the prologue it takes the warp's run (`warp_side`, `unit`, `begin_chunk`, `end_chunk`), its weights (`ring` or
// `preloaded`), and the `input`.
{
    // These point to what this lane reads for the next chunk.
    const u32 input_chunk = warp_side * S::SECOND_INPUT + begin_chunk % S::TILE_CHUNKS;
    const u8* activations = S::INTEGER
                                ? input.chunks[input_chunk] + Dot::lane_offset()
                                : memory.inputs[lane / 4 % TOKENS].chunks[S::INPUT_START + input_chunk] + lane % 4 * 16;
    const u8* column_factors = memory.inputs[0].chunks[warp_side * S::TILE_CHUNKS + begin_chunk % S::TILE_CHUNKS];
    const ActivationGroup* groups = input.groups + Dot::SUBGROUPS * (4 * input_chunk + lane % 4);
    auto advance_input = [&](int chunks) {
        activations += 256 * chunks;
        column_factors += 256 * chunks;
        groups += 4 * Dot::SUBGROUPS * chunks;
    };

    // The current tile among the block's, and the chunks at which that tile and the current partial sum end.
    u32 tile = warp_side * S::BLOCK_TILES + begin_chunk / S::TILE_CHUNKS;
    u32 tile_end = begin_chunk / S::TILE_CHUNKS * S::TILE_CHUNKS + S::TILE_CHUNKS;
    u32 sum_end;
    float2 headers[2];
    float sums[4];
    Dot dot;
    auto start_partial_sum = [&] {
        UNROLL
        for (int r = 0; r < 2; r++) {
            headers[r] = *(float2*)&memory.headers[0][16 * tile + lane / 4 + 8 * r];
            sums[2 * r + 1] = 0;
            sums[2 * r] = 0;
        }
        sum_end = DETERMINISTIC ? first_chunk_of(unit + 1) : min(end_chunk, tile_end);
    };
    start_partial_sum();

    // The outer loop takes a stage of the ring at a time, and the inner loop a step. A preloaded run is a single stage.
    constexpr bool SEVERAL_STEPS = (S::PRELOADS ? S::WARP_CHUNKS : S::STAGE_CHUNKS) > S::STEP_CHUNKS;
    UNROLL_BY(1)
    for (u32 chunk = begin_chunk; chunk < end_chunk;) {
        const u8* weight_bytes =
            S::PRELOADS ? preloaded + (warp_side * S::BLOCK_TILES * S::TILE_CHUNKS + begin_chunk) * S::CHUNK_BYTES
                        : ring.wait_for_oldest();
        const u32 stage_end = S::PRELOADS ? end_chunk : min(chunk + S::STAGE_CHUNKS, end_chunk);
        UNROLL_BY(1)
        do {
            UNROLL
            for (int i = 0; i < S::STEP_CHUNKS; i++, weight_bytes += S::CHUNK_BYTES, advance_input(1)) {
                const WeightFragment<L> weights(weight_bytes, column_factors, grid_table, headers, lane);
                if constexpr (S::INTEGER) {
                    dot.accumulate(sums, weights, headers, activations, groups);
                } else {
                    accumulate_f16(sums, weights, headers, activations);
                }
            }
            chunk += S::STEP_CHUNKS;
            if (chunk != sum_end) {
                continue;
            }

            auto& partial_sums =
                memory.partial_sums[DETERMINISTIC ? warp_side * S::BLOCK_TILES * S::TILE_UNITS + unit++ : tile + warp];
            if (S::INTEGER) {
                // Each lane of a quad has summed its own columns. Even lanes add up row g, and odd ones row g + 8.
                const float sum =
                    (lane % 2 ? sums[2] : sums[0]) + __shfl_xor_sync(FULL_WARP, lane % 2 ? sums[0] : sums[2], 1);
                partial_sums[0][lane / 4 + lane % 2 * 8] = sum + __shfl_xor_sync(FULL_WARP, sum, 2);
            } else {
                // The accumulator's columns are the tokens.
                UNROLL
                for (int i = 0; i < 4; i++) {
                    if (lane % 4 * 2 + i % 2 < TOKENS) {
                        partial_sums[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums[i];
                    }
                }
            }
            if (!DETERMINISTIC || chunk == tile_end) {
                tile++;
                tile_end += S::TILE_CHUNKS;
                advance_input(-(int)S::TILE_CHUNKS);
            }
            start_partial_sum();
        } while (SEVERAL_STEPS && chunk < stage_end);
        if (S::PRELOADS) {
            break;
        }
        __syncwarp();
        ring.refill();
        if (S::WARP_CHUNKS > S::TRIGGER_CHUNKS && end_chunk - chunk <= S::TRIGGER_CHUNKS) {
            pdl_trigger();
        }
    }
}
