//! What the schedules of all WGSL templates share.

use crate::kernel::schedule::Schedule;
use crate::kernel::spec::{MatmulSpec, PartShape};
use crate::kernel::target::{Target, WgslFeatures};

/// The threads that normalise and rotate one head.
pub const TEAM: usize = 16;
/// The warps that each SM needs in order to hide the latency of memory, if each takes few slots. With more slots, a
/// warp has more to do between its loads, and half as many fit.
const WARPS_PER_SM: usize = 16;
const FEW_SLOTS: usize = 32;
/// The chunks that a warp should at least take, to be worth its share of the reduction.
const MIN_WARP_CHUNKS: usize = 2;

/// The schedule from which each proposal starts.
pub fn with_threads(threads: usize) -> Schedule {
    Schedule { threads, resident: 1, splits: 1, warp_tiles: 1, team: TEAM, ..Schedule::default() }
}

/// The shared memory that a template needs for a sum over its block.
pub fn block_sum_bytes(threads: usize) -> usize {
    4 * (threads + 16)
}

/// The blocks of a part, if each takes `block_tiles` tiles. The two matrices of a pair share those.
pub fn blocks_of_part(part: &PartShape, block_tiles: usize) -> usize {
    part.tiles().div_ceil((block_tiles / part.matrices()).max(1))
}

/// The split-K with which a GEMM has enough warps, if each takes `warp_tiles` tiles for one of the `slot_blocks`.
pub fn splits_to_fill_device(matmul: &MatmulSpec, target: &Target, warp_tiles: usize, slot_blocks: usize) -> usize {
    let tiles: usize = matmul.parts.iter().map(|part| part.tiles() * part.matrices()).sum();
    let unsplit_warps = tiles.div_ceil(warp_tiles) * slot_blocks;
    let chunks = matmul.parts.iter().map(PartShape::chunks).max().unwrap_or(1);
    let sm_warps = if matmul.slots_per_block(target) <= FEW_SLOTS { WARPS_PER_SM } else { WARPS_PER_SM / 2 };
    (sm_warps * target.multiprocessors).div_ceil(unsplit_warps.max(1)).min(chunks / MIN_WARP_CHUNKS).max(1)
}

/// The shared memory that `as_uniform` of `common/prelude.wgsl` takes in any kernel, with its padding.
pub fn prelude_shared_bytes(features: WgslFeatures) -> usize {
    if features.subgroups { 0 } else { 16 }
}
