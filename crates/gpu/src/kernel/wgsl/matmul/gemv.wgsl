// GEMV: matrices of one layout times one row of activations, or a few. One launch runs all the fused projections of an
// input, which are its parts, with the norm before them and the epilogue of `parts.wgsl` after.
//
// Layout: `weights.wgsl` has that of the weights, and `gemv_shared.wgsl` that of the input in shared memory.
//
// Grid: x runs over the parts' blocks, y over blocks of TOKENS rows, and z over a token's experts. Within a block there
// is split-K: a team of K_SPLITS warps shares WARP_TILES tiles, and its warps take their chunks in turn. In a pair,
// those are the same tile of each matrix.
//
// Order: a lane sums its groups in turn, and then the lanes of a row are added, warp by warp. That does not depend on
// TOKENS.
//
// Constants, beside those of `parts.wgsl`, `weights.wgsl` and `dequantize.wgsl`:
//   SIDES            the matrices of a part: 1, or 2 for a pair
//   STAGES           the chunks of each tile that a warp has in flight. They are a batch.
//   SLAB_BATCHES     the batches that one slab of the input serves
//   ONE_BATCH        whether the first batch is all that a warp has to load
//   LOAD_ROUNDS      the octets of the input that a thread has in flight
//   INPUT_COPIES     the rounded copies of a row: 2 for a pair whose inputs or column factors differ, and otherwise 1
//   HAS_SECOND_COPY  whether there are 2
//   KNOWN_COLS       the columns of every part, or 0 if they must be read from the arguments
//   DEFERRED_RMS     whether the norm is an RMSNorm with no bias, whose 1 / rms can wait for the results
//   NORM_FIRST       whether it is any other norm, which needs a pass over the input before the main loop
//   CO_LAUNCHED      whether the blocks from FIRST_CO_LAUNCHED_BLOCK on run `gemv_co_launched.wgsl`
//   SUBGROUPS        whether the device has shuffles among four neighbouring threads
//   INTEGERS         whether the weights are integer codes, and `dot4I8Packed` is one instruction

#include "common/batch.wgsl"
#include "matmul/gemv_dot.wgsl"
#include "matmul/gemv_input.wgsl"
#include "matmul/parts.wgsl"
#if CO_LAUNCHED
    #include "matmul/gemv_co_launched.wgsl"
#end

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    // The block finds its part, its tokens and its matrices.
    var part = part_of_block(block.x);
    #if KNOWN_COLS
        part.cols = KNOWN_COLS;
    #end
    #if CO_LAUNCHED
        if block.x >= FIRST_CO_LAUNCHED_BLOCK {
            co_launched_gemv(thread, block.x - part.first_block, part);
            return;
        }
    #end
    let first_token = block.y * TOKENS;
    #if ONE_TOKEN
        let tokens = 1u;
    #else
        let token_count = as_uniform(thread, count_of(args.count_index));
        if first_token >= token_count {
            return;
        }
        let tokens = min(TOKENS, token_count - first_token);
    #end
    #if ROUTED
        let expert = u32(load_float(args.route, 2u * first_token * args.top_k + block.z));
        let handles = expert_handles(part, expert);
        if as_uniform(thread, handles.y) == 0u {
            return;
        }
    #else
        let handles = vec4(part.matrices_0, part.matrices_1);
    #end

    // The warp finds its tiles. A team past the last tile repeats that one, and writes nothing.
    let lane = thread % 32u;
    let split = thread / 32u % K_SPLITS;
    let team = thread / 32u / K_SPLITS;
    let first_tile = (block.x - part.first_block) * TEAMS * OUTPUT_TILES;
    #for m WARP_TILES
        let handle_$m = select(handles.xy, handles.zw, $m * PAIRED == 1u);
        let matrix_$m = matrix_at($m * PAIRED, handle_$m, part.rows, part.cols);
        let tile_$m = min(first_tile + team + $m * (1u - PAIRED) * TEAMS, matrix_$m.tiles - 1u);
        let lane_row_$m = 16u * tile_$m + lane / 4u;
        let headers_$m = vec4(row_header(matrix_$m, lane_row_$m).xy, row_header(matrix_$m, lane_row_$m + 8u).xy);
        // For each token, the sums of the lane's two rows.
        var sums_$m: array<vec2<f32>, TOKENS>;
    #end
    let chunks = matrix_0.chunks;
    let first_out_row = first_token * args.top_k + block.z;
    let input_start = first_out_row / args.copies * args.width + 128u * part.first_chunk;

    // The prologue starts the loads of the first batch of weights, and of all that the epilogue needs for the first
    // result that this thread will finish.
    #for stage STAGES
        #for m WARP_TILES
            var next_$stage_$m = load_fragment(matrix_$m, tile_$m, min($stage * K_SPLITS + split, chunks - 1u), lane);
        #end
    #end
    var row = min(16u * first_tile + thread % BLOCK_ROWS, part.rows - 1u);
    var terms = load_epilogue_terms(part, first_out_row + min(thread / BLOCK_ROWS, tokens - 1u), row);
    var row_factors = vec2<f32>();
    #for side SIDES
        row_factors[$side] = row_header(matrix_$side, row).z;
    #end
    #if NORM_FIRST
        for (var token = 0u; token < tokens; token++) {
            let stats = norm_stats(thread, input_start + token * args.width, part.cols);
            if thread == 0u {
                token_norms[token] = stats;
            }
        }
        workgroupBarrier();
    #end

    // The main loop stages a slab of the input, and multiplies it by one batch of weights while it loads the next.
    var sums_of_squares: array<f32, TOKENS>;
    for (var slab_start = 0u; slab_start < chunks; slab_start += SLAB_CHUNKS) {
        let bases = vec2(matrix_0.base, matrix_at(1u, handles.zw, part.rows, part.cols).base);
        let octets = 16u * min(SLAB_CHUNKS, chunks - slab_start);
        stage_slab(thread, Slab(matrix_0, bases, input_start, part.cols, 128u * slab_start, octets), tokens);
        workgroupBarrier();
        for (var chunk = slab_start + split; chunk < min(slab_start + SLAB_CHUNKS, chunks); chunk += BATCH_CHUNKS) {
            #for stage STAGES
                #for m WARP_TILES
                    var fragment_$stage_$m = next_$stage_$m;
                    #if !ONE_BATCH
                        if chunk + BATCH_CHUNKS + $stage * K_SPLITS < chunks {
                            let next_chunk = chunk + BATCH_CHUNKS + $stage * K_SPLITS;
                            next_$stage_$m = load_fragment(matrix_$m, tile_$m, next_chunk, lane);
                        }
                    #end
                #end
            #end
            #for stage STAGES
                // The tokens' `if`s nest, so that each can use the codes that the one before it unpacked. The first
                // tests whether the chunk exists, and the others whether their token does.
                #for token TOKENS
                    if select($token < tokens, chunk + $stage * K_SPLITS < chunks, $token == 0) {
                        let slab_chunk = $token * INPUT_COPIES * SLAB_CHUNKS + chunk - slab_start + $stage * K_SPLITS;
                        sums_of_squares[$token] += group_stats[4u * slab_chunk + lane % 4u].w;
                        #for m WARP_TILES
                            sums_$m[$token] = dot_fragment(
                                &fragment_$stage_$m,
                                headers_$m,
                                slab_chunk + $m * HAS_SECOND_COPY * SLAB_CHUNKS,
                                lane % 4u,
                                sums_$m[$token],
                            );
                        #end
                #end
                #for token TOKENS
                    }
                #end
            #end
            #if ONE_BATCH
                break;
            #end
        }
        workgroupBarrier();
        #if ONE_BATCH
            break;
        #end
    }

    // The lanes' sums take the place of the slab in shared memory.
    #for token TOKENS
    {
        var lane_sums = vec4<f32>();
        #for m WARP_TILES
            lane_sums[2 * $m] = sums_$m[$token].x;
            lane_sums[2 * $m + 1] = sums_$m[$token].y;
        #end
        #if SUBGROUPS
            lane_sums += subgroupShuffleXor(lane_sums, 1u);
            lane_sums += subgroupShuffleXor(lane_sums, 2u);
        #end
        if thread % THREADS_PER_SUM == 0u {
            shared_vectors[$token * SUMS_PER_TOKEN + thread / THREADS_PER_SUM] = bitcast<vec4<u32>>(lane_sums);
        }
        #if DEFERRED_RMS
            #if SUBGROUPS
                sums_of_squares[$token] += subgroupShuffleXor(sums_of_squares[$token], 1u);
                sums_of_squares[$token] += subgroupShuffleXor(sums_of_squares[$token], 2u);
            #end
            // Every quad has seen the same input, so the first of each warp of the first team speaks for all.
            if thread < 32u * K_SPLITS && lane < 4u {
                group_stats[($token * K_SPLITS + split) * 4u + lane].w = sums_of_squares[$token];
            }
        #end
    }
    #end
    workgroupBarrier();

    // In the epilogue a thread finishes one result at a time. The block's rows are [tile of a warp][team][16].
    for (var item = thread; item < tokens * BLOCK_ROWS; item += THREADS) {
        let token = item / BLOCK_ROWS;
        let block_row = item % BLOCK_ROWS;
        if 16u * first_tile + block_row >= part.rows {
            continue;
        }
        if TOKENS * BLOCK_ROWS > THREADS && item >= THREADS {
            row = 16u * first_tile + block_row;
            terms = load_epilogue_terms(part, first_out_row + token, row);
            #for side SIDES
                row_factors[$side] = row_header(matrix_$side, row).z;
            #end
        }

        // The row's sums are with one quad of each warp of its team.
        let first_thread = block_row / 16u % TEAMS * K_SPLITS * 32u + block_row % 8u * 4u;
        var sums = vec4<f32>();
        var sum_of_squares = 0.0;
        for (var i = 0u; i < 4u * K_SPLITS; i += THREADS_PER_SUM) {
            let source_thread = first_thread + i / 4u * 32u + i % 4u;
            sums += bitcast<vec4<f32>>(shared_vectors[token * SUMS_PER_TOKEN + source_thread / THREADS_PER_SUM]);
            sum_of_squares += group_stats[token * K_SPLITS * 4u + i].w;
        }
        let mean_square = sum_of_squares / f32(part.cols);
        let inverse_rms = select(1.0, inverseSqrt(mean_square + args.norm.epsilon), DEFERRED_RMS == 1u);
        let tile_sums = select(sums.xz, sums.yw, block_row % 16u >= 8u);
        var results = select(tile_sums, tile_sums.yy, block_row >= 16u * TEAMS);
        let row_start = input_start + token * args.width;
        #for side SIDES
            let outliers_$side = dot_outliers(matrix_$side, row, row_start, part.cols, token);
            results[$side] = fma(results[$side], row_factors[$side] * HEADER_UNIT, outliers_$side) * inverse_rms;
        #end
        store_result(part, first_out_row + token, row, results, terms);
    }
}
