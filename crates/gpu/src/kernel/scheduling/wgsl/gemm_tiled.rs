//! The schedules of WGSL's tiled GEMM. A block has `warp_tiles` tiles for each of its warps, and each thread keeps an
//! equal share of the block's sums in registers.

use super::common::{blocks_of_part, with_threads};
use crate::kernel::layout::TILE_ROWS;
use crate::kernel::schedule::Schedule;
use crate::kernel::spec::MatmulSpec;
use crate::kernel::target::{Target, WgslFeatures};
use lowbeam_plan::{Result, ensure};

/// The most sums of a thread, past which they would not stay in registers.
const MAX_THREAD_SUMS: usize = 64;
/// The warps that each SM should get.
const SM_WARPS: usize = 8;

impl Schedule {
    /// The sums that one thread of WGSL's tiled GEMM keeps: `[down the weights' rows, across the tokens]`.
    ///
    /// A square needs the fewest loads. But a row's integers take nine registers, so they are held for fewer rows.
    pub(crate) fn thread_tile(&self, matmul: &MatmulSpec, features: WgslFeatures) -> [usize; 2] {
        let sums = thread_sums(self);
        let is_tall = self.warp_tiles == 2 || (sums == MAX_THREAD_SUMS && !matmul.multiplies_integers(features));
        let rows = if is_tall { 8 } else { 4 };
        [rows, sums / rows]
    }

    /// The vectors of 16 bytes that the activations of a slab take in WGSL's tiled GEMM.
    pub(crate) fn slab_input_vectors(&self, matmul: &MatmulSpec, features: WgslFeatures) -> usize {
        let slot_vectors = if matmul.multiplies_integers(features) { 5 } else { 4 };
        matmul.inputs() * self.tokens * slot_vectors
    }
}

fn block_tiles(schedule: &Schedule) -> usize {
    schedule.warps() * schedule.warp_tiles
}

fn thread_sums(schedule: &Schedule) -> usize {
    schedule.tokens * schedule.warp_tiles / 2
}

pub fn part_blocks(schedule: &Schedule, matmul: &MatmulSpec) -> Vec<usize> {
    matmul.parts.iter().map(|part| blocks_of_part(part, block_tiles(schedule))).collect()
}

pub fn shared_bytes(schedule: &Schedule, matmul: &MatmulSpec, features: WgslFeatures) -> usize {
    let row_vectors = if matmul.multiplies_integers(features) { 3 } else { 4 };
    let weight_vectors = row_vectors * TILE_ROWS * block_tiles(schedule);
    16 * (weight_vectors + schedule.slab_input_vectors(matmul, features))
}

pub fn check(schedule: &Schedule) -> Result<()> {
    let &Schedule { threads, splits, warp_tiles, .. } = schedule;
    ensure!(threads.is_power_of_two() && threads >= 64, "{threads} threads are not a power of two of at least 64");
    ensure!(splits == 1, "this gemm has a limit of one split");
    ensure!((1..=2).contains(&warp_tiles), "{warp_tiles} tiles a warp are outside the limit of 1 to 2");
    let sums = thread_sums(schedule);
    ensure!(sums <= MAX_THREAD_SUMS, "{sums} sums a thread exceed the limit of {MAX_THREAD_SUMS}");
    Ok(())
}

pub fn proposals(matmul: &MatmulSpec, target: &Target, features: WgslFeatures) -> Vec<Schedule> {
    let tokens = matmul.slots_per_block(target);
    let tiles: usize = matmul.parts.iter().map(|part| part.tiles() * part.matrices()).sum();
    let fills_device = |warp_tiles: usize| {
        !features.emulated && tiles / warp_tiles * matmul.slot_blocks(tokens) >= SM_WARPS * target.multiprocessors
    };
    // Two tiles a warp need fewer loads, but halve the warps. Integers are bound by their arithmetic, and gain more
    // from the warps, and from large blocks that share their loads of activations.
    let multiplies_integers = matmul.multiplies_integers(features);
    let tile_counts = if fills_device(2) && !multiplies_integers { [2, 1] } else { [1, 2] };
    let thread_counts = if fills_device(1) && multiplies_integers { [256, 128, 64] } else { [128, 256, 64] };
    let mut schedules = Vec::new();
    for warp_tiles in tile_counts {
        schedules.extend(thread_counts.map(|threads| Schedule { tokens, warp_tiles, ..with_threads(threads) }));
    }
    schedules
}
