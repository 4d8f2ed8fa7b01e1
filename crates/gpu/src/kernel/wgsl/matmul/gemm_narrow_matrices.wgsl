// GEMM on cooperative matrices for up to 8 rows, such as a token of each of eight sequences: matrices of one layout
// times the rows that `prepare.wgsl` wrote. One launch runs all the fused projections of an input, with the epilogue of
// `parts.wgsl`.
//
// Layout: `weights.wgsl` has that of the weights, and `gemm_operand.wgsl` that of the activations. A cooperative matrix
// of 16 has room for the 8 slots twice, so it is folded: one load brings the activations of two steps. Each step then
// has sums of its own, half of which mean nothing.
//
// Grid: y runs over the parts' blocks, each of WARP_TILES tiles. In a pair, those are of each matrix in turn. Within a
// block there is split-K: every warp has all the tiles, and the warps take their chunks in turn. Each warp is a team as
// in `gemm.wgsl`, whose multiplications a subgroup makes.
//
// Order: a warp sums its chunks in turn, apart for each fold, and then the folds and the warps are added in turn.
//
// Constants, beside those of `matrix_gemm.wgsl`:
//   SIDES          the matrices of a part: 1, or 2 for a pair
//   OUTPUT_TILES   the tiles of results: WARP_TILES / SIDES
//   STAGES         the chunks of each tile that a warp has in flight
//   FOLDS          the steps whose activations one cooperative matrix holds
//   INPUT_LOADS    the cooperative matrices that hold a chunk of activations
//   ROW_MMAS       those that cover a tile's rows

#include "common/batch.wgsl"
#include "matmul/matrix_gemm.wgsl"

// The results of a tile, as [slot][row]. The block has at least as many threads.
const TILE_RESULTS = 16u * TOKENS;

// One fold of each team's sums of one tile, as [team][column of a cooperative matrix][row].
var<workgroup> team_sums: array<f32, TEAMS * MMA_SIDE * 16u>;

// Returns this thread's result of each tile, if it is one of the first TILE_RESULTS. The whole block must call this.
// The subgroups serve the teams from `first_team` on, and this one serves `team`.
fn multiply(thread: u32, part: Part, first_tile: u32, team: u32, first_team: u32, end_team: u32) -> vec4<f32> {
    let lane = thread % 32u;
    let chunks = div_ceil(part.cols, 128u);
    #for m WARP_TILES
        let handle_$m = select(part.matrices_0, part.matrices_1, $m % SIDES == 1u);
        let matrix_$m = matrix_at($m % SIDES, handle_$m, part.rows, part.cols);
        let tile_$m = min(first_tile + $m / SIDES, matrix_$m.tiles - 1u);
        #for stage STAGES
            let chunk_$stage_$m = min($stage * TEAMS + thread / 32u, chunks - 1u);
            var next_$stage_$m = load_fragment(matrix_$m, tile_$m, chunk_$stage_$m, lane);
        #end
        let headers_$m = scaled_headers(matrix_$m, tile_$m, lane);
        #for fold FOLDS
            #for r ROW_MMAS
                var sums_$m_$fold_$r = SumMatrix();
            #end
        #end
    #end

    for (var first_chunk = 0u; first_chunk < chunks; first_chunk += STAGES * TEAMS) {
        // A wait for one load of weights is a wait for all. So the next ones start together, just after that wait.
        #for stage STAGES
            #for m WARP_TILES
                var fragment_$stage_$m = next_$stage_$m;
            #end
        #end
        if first_chunk + STAGES * TEAMS < chunks {
            #for stage STAGES
                let next_chunk_$stage = min(first_chunk + (STAGES + $stage) * TEAMS + thread / 32u, chunks - 1u);
                #for m WARP_TILES
                    next_$stage_$m = load_fragment(matrix_$m, tile_$m, next_chunk_$stage, lane);
                #end
            #end
        }
        #for stage STAGES
        {
            let turn_chunk = first_chunk + $stage * TEAMS;
            if $stage > 0 && turn_chunk >= chunks {
                break;
            }
            let chunk = turn_chunk + thread / 32u;
            let input_chunk = part.first_chunk + min(turn_chunk + team, chunks - 1u);
            #for i INPUT_LOADS
                var inputs_$i: InputMatrix;
            #end
            #for m WARP_TILES
                if $m == 0 || TWO_INPUTS == 1u {
                    let start = input_index(0u, input_chunk + $m % SIDES * chunks);
                    #for i INPUT_LOADS
                        inputs_$i = load_inputs(start + $i * MMA_SIDE * MMA_SIDE);
                    #end
                }
                #for j 8
                    stage_weights(&fragment_$stage_$m, matrix_$m, chunk, $j, thread, headers_$m);
                #end
                workgroupBarrier();
                #for i INPUT_LOADS
                    #for fold FOLDS
                        #for r ROW_MMAS
                        {
                            let weights = load_weights(16u * team + $r * MMA_SIDE, ($i * FOLDS + $fold) * MMA_SIDE);
                            sums_$m_$fold_$r = coopMultiplyAdd(weights, inputs_$i, sums_$m_$fold_$r);
                        }
                        #end
                    #end
                #end
                workgroupBarrier();
            #end
        }
        #end
    }

    var results = vec4<f32>();
    #for m WARP_TILES
        #for fold FOLDS
            #for r ROW_MMAS
                coopStore(sums_$m_$fold_$r, &team_sums[(16u * team + $r) * MMA_SIDE], 16u);
            #end
            workgroupBarrier();
            for (var other = first_team; other < end_team; other++) {
                results[$m] += team_sums[16u * other * MMA_SIDE + $fold * TILE_RESULTS + thread % TILE_RESULTS];
            }
            workgroupBarrier();
        #end
    #end
    return results;
}

@compute @workgroup_size(THREADS)
fn main_kernel(
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(workgroup_id) block: vec3<u32>,
) {
    let part = part_of_block(block.y);
    let first_tile = (block.y - part.first_block) * OUTPUT_TILES;
    #if TEAMS_ARE_SUBGROUPS
        let sums = multiply(thread, part, first_tile, subgroup, 0u, TEAMS);
    #else
        var sums = vec4<f32>();
        for (var first_team = 0u; first_team < TEAMS; first_team += subgroups) {
            let end_team = min(first_team + subgroups, TEAMS);
            sums += multiply(thread, part, first_tile, (first_team + subgroup) % TEAMS, first_team, end_team);
        }
    #end

    // All loads come before the stores, so that they are in flight together. Each slot has a row in the step's bucket.
    if thread >= TILE_RESULTS {
        return;
    }
    let slot = thread / 16u;
    let row_count = count_of(args.count_index);
    let slot_factor = load_float(args.slots, 2u * slot);
    #for side SIDES
        let matrix_$side = matrix_at($side, part.matrices_$side, part.rows, part.cols);
    #end
    #for m OUTPUT_TILES
        let row_$m = 16u * (first_tile + $m) + thread % 16u;
        let terms_$m = load_epilogue_terms(part, slot, min(row_$m, part.rows - 1u));
        var row_factors_$m = vec2<f32>();
        #for side SIDES
            row_factors_$m[$side] = row_header(matrix_$side, min(row_$m, part.rows - 1u)).z;
        #end
    #end
    #for m OUTPUT_TILES
        if slot < row_count && row_$m < part.rows {
            var results = vec2<f32>();
            #for side SIDES
                let input_chunk_$side = part.first_chunk + TWO_INPUTS * $side * matrix_$side.chunks;
                let outliers_$side = dot_outliers(matrix_$side, row_$m, slot, input_chunk_$side);
                let row_factor_$side = row_factors_$m[$side] * (HEADER_UNIT / WEIGHT_SCALE);
                results[$side] = fma(sums[$m * SIDES + $side], row_factor_$side, outliers_$side) * slot_factor;
            #end
            store_result(part, slot, row_$m, results, terms_$m);
        }
    #end
}
