// The main loop of `gemm.cu` on all but Hopper. It adds the split's chunks to the prologue's `sums` with `mma`, and
// includes the PDL wait, unless a MoE layer has already waited.
{
    // Starts copying a chunk's weights and activations, if the split has that chunk, as one group of copies.
    auto fetch_chunk = [&](u32 chunk) {
        fetch_weights(chunk, chunk % STAGES);
        if (chunk < chunk_count) {
            UNROLL
            for (int half = 0; half < 2 * INPUTS; half++) {
                const u32 destination = shared_address(memory.activations[chunk % STAGES][half]) + 16 * threadIdx.x;
                cp_async_bytes<HALF_CHUNK_BYTES, THREADS>(destination, activations_of(chunk, half) + 16 * threadIdx.x,
                                                          threadIdx.x);
            }
        }
        cp_async_commit();
    };
    if (!ROUTED) {
        pdl_wait_and_trigger(args.batch);
    }
    UNROLL
    for (int i = 0; i < STAGES - 1; i++) {
        fetch_chunk(i);
    }
    load_addends();

    // Each turn refills the stage of the turn before, so one barrier is enough unless there is only one stage.
    for (u32 chunk = 0; chunk < chunk_count; chunk++) {
        const u32 stage = chunk % STAGES;
        if (STAGES == 1) {
            __syncthreads();
            fetch_chunk(chunk);
        }
        cp_async_wait<STAGES == 1 ? 0 : STAGES - 2>();
        __syncthreads();
        if (STAGES > 1) {
            fetch_chunk(chunk + STAGES - 1);
        }

        auto fragment_of = [&](int m) {
            const u8* staged = memory.weights[warp][stage][m];
            return WeightFragment<Layout0>(staged, staged + Weights::CHUNK_BYTES, grid_table, headers[m], lane);
        };
        const WeightFragment<Layout0> weights[2] = {fragment_of(0), fragment_of(WARP_TILES - 1)};
        // One `ldmatrix` loads the activations of 8 slots for two of the chunk's eight steps.
        UNROLL
        for (int step = 0; step < 8; step += 2) {
            u32 a[WARP_TILES][2][4];
            u32 b[4];
            UNROLL
            for (int i = 0; i < 2 * WARP_TILES; i++) {
                weights[i / 2].dequantize(a[i / 2][i % 2], step + i % 2, headers[i / 2]);
            }
            UNROLL
            for (int n = 0; n < TILE_ACCUMULATORS; n++) {
                UNROLL
                for (int m = 0; m < WARP_TILES; m++) {
                    if (m < INPUTS) {
                        const u8* slot = memory.activations[stage][2 * m + step / 4] + (8 * n + lane % 8) * 128;
                        const u32 swizzled_piece = (2 * step % 8 + lane / 8) ^ lane % 8;
                        ldmatrix_x4(b, slot + swizzled_piece * 16);
                    }
                    mma_f16(sums[m][n], a[m][0], b[0], b[1]);
                    mma_f16(sums[m][n], a[m][1], b[2], b[3]);
                }
            }
        }
        if (SEGMENTS > 1 && chunk + 1 == segment_end) {
            finish_segment();
        }
    }
}
