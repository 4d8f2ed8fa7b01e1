// The epilogue of `gemm.cu`. It finishes the split-K reduction. Then each thread turns its own `sums` into
// `activation(y + bias) · times + plus`, and writes them.
{
    if (KEEPS_TOTALS) {
        UNROLL
        for (int i = 0; i < 4 * WARP_ACCUMULATORS; i++) {
            sums[i / 4 / TILE_ACCUMULATORS][i / 4 % TILE_ACCUMULATORS][i % 4] = totals[i / 4][i % 4];
        }
    } else if (gridDim.z > 1) {
        if (SEGMENTS == 1) {
            finish_segment();
        }
        if (!is_last_block(args.counters + split_group, gridDim.z)) {
            return;
        }
        // The last split adds up the segments of all. The loop is unrolled so that about eight loads are in flight.
        constexpr int LOADED_SEGMENTS = WARP_ACCUMULATORS < 8 ? 8 / WARP_ACCUMULATORS : 1;
        UNROLL_BY(LOADED_SEGMENTS)
        for (u32 i = 0; i < segment_count; i++) {
            UNROLL
            for (int n = 0; n < WARP_ACCUMULATORS; n++) {
                const float4 partial = __ldcg(partials + (i * WARP_ACCUMULATORS + n) * THREADS);
                float (&sum)[4] = sums[n / TILE_ACCUMULATORS][n % TILE_ACCUMULATORS];
                sum[0] += partial.x;
                sum[1] += partial.y;
                sum[2] += partial.z;
                sum[3] += partial.w;
            }
        }
    }

    // The two tiles of a pair make one tile of results.
    constexpr int OUTPUT_TILES = PAIRED ? 1 : WARP_TILES;
    float biases[OUTPUT_TILES][2];
    UNROLL
    for (int i = 0; i < 2 * OUTPUT_TILES; i++) {
        const u32 row = rows[i / 2] + i % 2 * 8;
        biases[i / 2][i % 2] = part.bias && row < part.rows ? part.bias[row] : 0;
    }

    // The rest goes in passes of as many slots as there are registers for. A lane has two slots of each accumulator,
    // and `s` counts those of a pass. A pass has its loads apart from all else, so that they are in flight together.
    constexpr int PASS_ACCUMULATORS = TILE_ACCUMULATORS < 4 ? TILE_ACCUMULATORS : 4;
    constexpr int PASS_SLOTS = 2 * PASS_ACCUMULATORS;
    UNROLL
    for (int first = 0; first < TILE_ACCUMULATORS; first += PASS_ACCUMULATORS) {
        if (SKIPS_QUARTERS && 8 * first >= used_quarters * TOKENS / 4) {
            break;
        }
        auto slot_index = [&](int s) { return first_slot + (first + s / 2) * 8 + lane % 4 * 2 + s % 2; };
        Slot slots[PASS_SLOTS];
        UNROLL
        for (int s = 0; s < PASS_SLOTS; s++) {
            slots[s] = args.slots[slot_index(s)];
        }
        // Calls `visit(s, m, r, exists, index)` for each of this thread's results. `index` is its place in `out`,
        // `times`, `plus` and the addends.
        auto for_each_result = [&](auto visit) {
            UNROLL
            for (int s = 0; s < PASS_SLOTS; s++) {
                UNROLL
                for (int m = 0; m < OUTPUT_TILES; m++) {
                    UNROLL
                    for (int r = 0; r < 2; r++) {
                        const u32 output_row = ROUTED ? slots[s].row : slot_index(s);
                        const u32 row = rows[m] + 8 * r;
                        const bool exists = (ROUTED ? output_row != NONE : output_row < token_count) && row < part.rows;
                        visit(s, m, r, exists, output_row * part.stride + row);
                    }
                }
            }
        };

        float times[PASS_SLOTS][OUTPUT_TILES][2];
        float pluses[PASS_SLOTS][OUTPUT_TILES][2];
        for_each_result([&](int s, int m, int r, bool exists, u32 index) {
            times[s][m][r] = HAS_TIMES && exists && part.times ? part.times[index] : 1;
            pluses[s][m][r] = HAS_PLUS && exists && part.plus ? part.plus[index] : 0;
        });

        // The results take the place of the sums.
        for_each_result([&](int s, int m, int r, bool exists, u32 index) {
            const int n = first + s / 2;
            const int c = 2 * r + s % 2;
            // The result of one of the warp's tiles, with its outliers and any LoRA.
            auto matmul_result = [&](int tile) {
                auto activation_at = [&](u32 column) {
                    column += 128 * (part.first_chunk + TWO_INPUTS * tile * tile_chunks);
                    return unpack_half(
                        *(const u16*)(args.operand + operand_offset(args.slot_count, slot_index(s), column)), 0);
                };
                const float unscaled = fmaf(
                    sums[tile][n][c], result_factors[tile][r],
                    Layout0::OUTLIERS && exists ? matrices[tile].dot_outliers(rows[tile] + 8 * r, activation_at) : 0);
                const float y = __fmul_rn(unscaled, slots[s].factor);
                if (!HAS_LORA) {
                    return y;
                }
                return __fadd_rn(y, EARLY_ADDENDS ? addends[tile * TILE_ACCUMULATORS + n][c]
                                                  : lora_addend(part, PAIRED * tile, exists ? index : 0));
            };
            const float factor = PAIRED ? matmul_result(WARP_TILES - 1) : times[s][m][r];
            const float activated = activate<ACTIVATIONS>(part.activation, __fadd_rn(matmul_result(m), biases[m][r]));
            sums[m][n][c] = fmaf(activated, factor, pluses[s][m][r]);
        });

        for_each_result([&](int s, int m, int r, bool exists, u32 index) {
            if (exists) {
                part.out[index] = sums[m][first + s / 2][2 * r + s % 2];
            }
        });
    }
}
