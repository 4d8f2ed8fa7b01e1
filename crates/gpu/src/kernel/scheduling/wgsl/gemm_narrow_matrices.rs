//! The schedules of WGSL's narrow GEMM on cooperative matrices. A block has `warp_tiles` tiles, and all of its warps
//! split their columns.

use super::common::{blocks_of_part, with_threads};
use super::gemm::NARROW_SLOTS;
use super::gemm_matrices;
use crate::kernel::layout::TILE_ROWS;
use crate::kernel::schedule::{Schedule, WARP_THREADS};
use crate::kernel::spec::MatmulSpec;
use crate::kernel::target::{Target, WgslFeatures};
use lowbeam_plan::{Result, ensure};

const MAX_TILES: usize = 4;
/// The most chunks of weights that a warp has in flight.
const MAX_CHUNKS_IN_FLIGHT: usize = 8;
/// A thread finishes one result of each tile.
const MIN_THREADS: usize = NARROW_SLOTS * TILE_ROWS;

pub fn part_blocks(schedule: &Schedule, matmul: &MatmulSpec) -> Vec<usize> {
    matmul.parts.iter().map(|part| blocks_of_part(part, schedule.warp_tiles)).collect()
}

pub fn shared_bytes(schedule: &Schedule, features: WgslFeatures) -> usize {
    let warp_sums = TILE_ROWS * features.matrix_shape().side;
    gemm_matrices::shared_bytes(schedule) + size_of::<f32>() * warp_sums * schedule.warps()
}

pub fn check(schedule: &Schedule, matmul: &MatmulSpec, features: WgslFeatures) -> Result<()> {
    let &Schedule { threads, team, splits, stages, warp_tiles, .. } = schedule;
    let min_threads = MIN_THREADS.max(features.matrix_shape().max_subgroup_size);
    ensure!(
        threads.is_power_of_two() && threads >= min_threads,
        "{threads} threads are not a power of two of at least {min_threads}"
    );
    ensure!(team == WARP_THREADS && splits == schedule.warps(), "each warp must be one team and one split");
    let sides = matmul.parts[0].matrices();
    ensure!(
        (1..=MAX_TILES).contains(&warp_tiles) && warp_tiles.is_multiple_of(sides),
        "{warp_tiles} tiles a warp are not a multiple of {sides} within the limit of {MAX_TILES}"
    );
    ensure!(
        (1..=MAX_CHUNKS_IN_FLIGHT).contains(&(stages * warp_tiles)),
        "{stages} stages of {warp_tiles} tiles are outside the limit of 1 to {MAX_CHUNKS_IN_FLIGHT} chunks"
    );
    Ok(())
}

pub fn proposals(matmul: &MatmulSpec, target: &Target) -> Vec<Schedule> {
    let tiles: usize = matmul.parts.iter().map(|part| part.tiles() * part.matrices()).sum();
    let sm_tiles = tiles.div_ceil(target.multiprocessors);
    // A block's tiles share each load of activations. A small matrix gets one block for each SM, with many splits. A
    // large one gets small blocks, with more of their weights in flight.
    let is_large = sm_tiles > MAX_TILES;
    let wanted_tiles = if is_large { 2 } else { sm_tiles };
    let mut tile_counts: Vec<usize> = (1..=MAX_TILES).collect();
    tile_counts.sort_by_key(|count| count.abs_diff(wanted_tiles));
    let mut schedules = Vec::new();
    for warp_tiles in tile_counts {
        for splits in if is_large { [4, 8] } else { [8, 4] } {
            let block = Schedule { tokens: NARROW_SLOTS, team: WARP_THREADS, ..with_threads(WARP_THREADS * splits) };
            let stage_counts = if is_large { [2, 1] } else { [1, 2] };
            schedules.extend(stage_counts.map(|stages| Schedule { splits, warp_tiles, stages, ..block.clone() }));
        }
    }
    schedules
}
