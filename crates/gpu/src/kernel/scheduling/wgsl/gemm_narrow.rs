//! The schedules of WGSL's narrow GEMM. As in its GEMV, a *team* of `splits` warps shares `warp_tiles` tiles, and its
//! warps take their chunks in turn.

use super::common::{blocks_of_part, splits_to_fill_device, with_threads};
use crate::kernel::schedule::{Schedule, WARP_THREADS};
use crate::kernel::spec::MatmulSpec;
use crate::kernel::target::{Target, WgslFeatures};
use lowbeam_plan::{Result, ensure};

pub fn part_blocks(schedule: &Schedule, matmul: &MatmulSpec) -> Vec<usize> {
    let block_tiles = schedule.warps() / schedule.splits.max(1) * schedule.warp_tiles;
    matmul.parts.iter().map(|part| blocks_of_part(part, block_tiles)).collect()
}

pub fn shared_bytes(schedule: &Schedule, features: WgslFeatures) -> usize {
    // Subgroups add up each four threads' sums beforehand.
    let threads_per_sum = if features.subgroups { 4 } else { 1 };
    16 * schedule.tokens * schedule.threads / threads_per_sum
}

pub fn check(schedule: &Schedule, matmul: &MatmulSpec) -> Result<()> {
    let &Schedule { splits, warp_tiles, .. } = schedule;
    let warps = schedule.warps();
    ensure!(warps.is_multiple_of(splits), "{splits} splits do not divide the {warps} warps");
    let min_tiles = matmul.parts[0].matrices();
    ensure!(
        (min_tiles..=2).contains(&warp_tiles),
        "{warp_tiles} tiles a warp are outside the limit of {min_tiles} to 2"
    );
    Ok(())
}

pub fn proposals(matmul: &MatmulSpec, target: &Target, features: WgslFeatures) -> Vec<Schedule> {
    let tokens = matmul.slots_per_block(target);
    let min_tiles = matmul.parts[0].matrices();
    let mut schedules = Vec::new();
    // Two tiles share each load of activations. But a fragment of floats takes 32 registers, and two are in flight.
    let tile_counts = if matmul.layouts[0].bits > 8 { [1, 2] } else { [2, 1] };
    for warp_tiles in tile_counts.into_iter().filter(|&warp_tiles| warp_tiles >= min_tiles) {
        let wanted_splits = wanted_splits(matmul, target, warp_tiles);
        let mut split_counts = [8_usize, 4, 2, 1];
        split_counts.sort_by_key(|splits| splits.ilog2().abs_diff(wanted_splits.ilog2()));
        for splits in split_counts {
            for warps in [4, 8, 2].into_iter().filter(|&warps| warps >= splits) {
                schedules.push(Schedule { tokens, splits, warp_tiles, ..with_threads(WARP_THREADS * warps) });
            }
        }
    }
    if features.emulated {
        // All shapes share this one, and so their kernels.
        schedules.insert(0, Schedule { tokens, warp_tiles: min_tiles, ..with_threads(64) });
    }
    schedules
}

/// The splits that fill the device. They set the order of the sums, so those of a deterministic matmul are chosen for
/// one token whatever the step.
fn wanted_splits(matmul: &MatmulSpec, target: &Target, warp_tiles: usize) -> usize {
    let slot_blocks = match matmul.deterministic {
        true => matmul.choices(),
        false => matmul.slot_blocks(matmul.slots_per_block(target)),
    };
    splits_to_fill_device(matmul, target, warp_tiles, slot_blocks)
}
