// The epilogue of `gemv.cu`. One thread for each row adds up the warps' partial sums, and writes
// `activation(y + bias) · times + plus` for each token.
//
// From the prologue it takes this thread's row (`has_row`, `row`, `output_index`), what that loaded for it (`bias`,
// `pluses`, `conv`), and the `input_factor`.
{
    // The integer path finishes its RMSNorm here, from the warps' sums of squares.
    if (S::INTEGER && NORM != NO_NORM && has_row) {
        float sum_of_squares = 0;
        UNROLL
        for (int i = 0; i < THREADS / 32 && 256 * i < S::INPUT_WIDTH; i++) {
            sum_of_squares += input.scratch[i];
        }
        input_factor = rsqrtf(fmaf(sum_of_squares, 1.0f / S::INPUT_WIDTH, args.norm.epsilon));
    }
    __syncthreads();
    if (!has_row) {
        return;
    }

    // The row's tile among the block's tiles of one matrix, and the first of that matrix's warps to have worked on it.
    const u32 tile = threadIdx.x / 16;
    const u32 first_warp = tile * S::TILE_UNITS / S::WARP_UNITS;
    float results[TOKENS];
    UNROLL
    for (int token = 0; token < TOKENS; token++) {
        const GemvInput& token_input = memory.inputs[token];
        const u32 index = output_index + min(token, token_count - 1) * part.stride;
        // The result of one matrix, with its outliers and any LoRA.
        auto matmul_result = [&](u32 side) {
            const u32 block_tile = side * S::BLOCK_TILES + tile;
            float sum = 0;
            if (DETERMINISTIC) {
                UNROLL
                for (int segment = 0; segment < SEGMENTS; segment++) {
                    sum += memory.partial_sums[block_tile * SEGMENTS + segment][0][row % 16];
                }
            } else {
                UNROLL
                for (u32 i = 0, tile_warp = first_warp; i < S::TILE_WARPS; i++, tile_warp++) {
                    if (S::RUNS_ALIGN || tile_warp * S::WARP_UNITS < (tile + 1) * S::TILE_UNITS) {
                        sum += memory.partial_sums[block_tile + side * S::MATRIX_WARPS + tile_warp][token][row % 16];
                    }
                }
            }
            const float outliers = matrix(side).dot_outliers(row, [&](u32 column) {
                column += 128 * (S::INPUT_START + side * S::SECOND_INPUT);
                return S::INTEGER ? ByteDigits<L>::activation_at(token_input.chunks[0], token_input.groups, column)
                                  : unpack_half(*(const u16*)(token_input.chunks[0] + permuted_offset(column)), 0);
            });
            const float unscaled = fmaf(sum, memory.headers[block_tile][row % 16].result_factor, outliers);
            const float y = __fmul_rn(unscaled, TOKENS > 1 ? token_input.scratch[0] : input_factor);
            return HAS_LORA ? __fadd_rn(y, lora_addend(part, side, index)) : y;
        };
        const float times = S::PAIRED ? matmul_result(1) : HAS_TIMES && part.times ? part.times[index] : 1;
        const float activated = activate<ACTIVATIONS>(part.activation, __fadd_rn(matmul_result(0), bias));
        results[token] = fmaf(activated, times, pluses[token]);
    }
    UNROLL
    for (int token = 0; token < TOKENS; token++) {
        if (token < token_count) {
            part.out[output_index + token * part.stride] = results[token];
        }
    }
    conv.finish(results[0]);
}
