//! What the schedules of all WGSL templates share.

use crate::kernel::schedule::Schedule;
use crate::kernel::spec::PartShape;
use crate::kernel::target::WgslFeatures;

/// The threads that normalise and rotate one head.
pub const TEAM: usize = 16;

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

/// The shared memory that `as_uniform` of `common/prelude.wgsl` takes in any kernel, with its padding.
pub fn prelude_shared_bytes(features: WgslFeatures) -> usize {
    if features.subgroups { 0 } else { 16 }
}
