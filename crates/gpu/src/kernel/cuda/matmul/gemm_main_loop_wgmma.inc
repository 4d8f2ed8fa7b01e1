// The main loop of `gemm.cu` on Hopper. It adds the split's chunks to the prologue's `sums` with `wgmma`, and includes
// the PDL wait, unless a MoE layer has already waited.
//
// No barrier holds the warpgroups together. They drift apart, so that one dequantises while another multiplies. They
// take turns at having the TMA fetch the activations. With few tokens, starting a copy takes about as long as a chunk's
// `wgmma`s, so each half of a chunk is fetched by a different warp of the warpgroup.
{
    constexpr u32 HALVES = 2 * INPUTS;
    // The shuffles tell the compiler that a warp's lanes agree.
    const u32 warpgroup = __shfl_sync(FULL_WARP, warp / 4, 0);
    const u32 half = __shfl_sync(FULL_WARP, warp % 4, 0);
    auto fetch_half = [&](const u8* source, u32 stage) {
        tma_copy<HALF_CHUNK_BYTES>(memory.activations[stage][half], source, &memory.full[stage]);
    };

    // Both rings are filled: that of the weights before the PDL wait, and that of the activations after it.
    UNROLL
    for (int i = 0; i < STAGES; i++) {
        fetch_weights(i, i);
        cp_async_commit();
    }
    if (threadIdx.x < STAGES) {
        mbarrier_init<HALVES>(&memory.full[threadIdx.x]);
        mbarrier_init<WARPS>(&memory.empty[threadIdx.x]);
        fence_async_proxy();
    }
    if (Layout0::GRID_ENTRIES > 0) {
        cp_async_wait<STAGES>();
    }
    __syncthreads();
    const u8* const first_source = activations_of(0, half);
    const u64 chunk_stride = 256ull * args.slot_count;
    if (!ROUTED) {
        pdl_wait_and_trigger(args.batch);
    }
    UNROLL
    for (u32 i = 0; i < STAGES; i++) {
        if (half < HALVES && warpgroup == i % (WARPS / 4) && i < chunk_count) {
            fetch_half(first_source + i * chunk_stride, i);
        }
    }
    load_addends();

    // Each turn refills the activations' stage of the turn before. A barrier's phase flips with each lap of the ring.
    const u8* next_source = first_source + (STAGES - 1) * chunk_stride;
    u32 chunk = 0;
    u32 stage = 0;
    u32 phase = 0;
    u32 previous_stage = 0;
    u32 previous_phase = 0;
    for (; chunk < chunk_count; chunk++, next_source += chunk_stride) {
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        // The operands of eight `wgmma` steps for each tile.
        u32 a[WARP_TILES][8][4];
        UNROLL
        for (int m = 0; m < WARP_TILES; m++) {
            const WeightFragment<Layout0> weights(memory.weights[warp][stage][m],
                                                  memory.weights[warp][stage][m] + Weights::CHUNK_BYTES, grid_table,
                                                  headers[m], lane);
            UNROLL
            for (int step = 0; step < 8; step++) {
                weights.dequantize(a[m][step], step, headers[m]);
            }
        }
        // Pinning the operands here keeps their dequantisation out of the asynchronous region.
        UNROLL
        for (int i = 0; i < WARP_TILES * 32; i++) {
            pin_register(a[i / 32][i / 4 % 8][i % 4]);
        }

        mbarrier_wait(&memory.full[stage], phase);
        __syncwarp();
        const u64 b = wgmma_descriptor(memory.activations[stage][0]);
        // `multiply(d, a, b)` is a `wgmma` of some number of slots.
        auto multiply_chunk = [&](auto multiply) {
            wgmma_fence();
            UNROLL
            for (int step = 0; step < 8; step++) {
                UNROLL
                for (int m = 0; m < WARP_TILES; m++) {
                    // A step takes 32 bytes of each slot's activations.
                    multiply(sums[m], a[m][step],
                             b + ((2 * TWO_INPUTS * m + step / 4) * HALF_CHUNK_BYTES + step % 4 * 32) / 16);
                }
            }
            wgmma_commit();
        };
#if SKIPS_QUARTERS
        if (used_quarters == 1) {
            multiply_chunk([](auto& d, auto& a, u64 b) { WGMMA_1_QUARTERS(d, a, b); });
        } else if (used_quarters == 2) {
            multiply_chunk([](auto& d, auto& a, u64 b) { WGMMA_2_QUARTERS(d, a, b); });
        } else if (used_quarters == 3) {
            multiply_chunk([](auto& d, auto& a, u64 b) { WGMMA_3_QUARTERS(d, a, b); });
        } else
#endif
        {
            multiply_chunk([](auto& d, auto& a, u64 b) { WGMMA(d, a, b); });
        }

        // The rings are refilled while the `wgmma`s run.
        fetch_weights(chunk + STAGES, stage);
        cp_async_commit();
        if (half < HALVES && warpgroup == chunk % (WARPS / 4) && chunk > 0 && chunk - 1 + STAGES < chunk_count) {
            mbarrier_wait(&memory.empty[previous_stage], previous_phase);
            fetch_half(next_source, previous_stage);
        }
        __syncwarp();

        wgmma_wait();
        UNROLL
        for (int i = 0; i < 4 * WARP_ACCUMULATORS; i++) {
            pin_register(sums[i / 4 / TILE_ACCUMULATORS][i / 4 % TILE_ACCUMULATORS][i % 4]);
        }
        if (lane == 0) {
            mbarrier_arrive(&memory.empty[stage]);
        }
        if (SEGMENTS > 1 && chunk + 1 == segment_end) {
            finish_segment();
        }
        previous_stage = stage;
        previous_phase = phase;
        if (++stage == STAGES) {
            stage = 0;
            phase ^= 1;
        }
    }
}
