//! What an SM has to share among its resident blocks.

use crate::kernel::schedule::Schedule;
use crate::kernel::target::Target;

/// The most threads in a block.
pub const MAX_THREADS: usize = 1024;
/// The most threads that are resident on an SM.
pub const SM_THREADS: usize = 2048;
pub const SM_REGISTERS: usize = 1 << 16;
pub const MAX_THREAD_REGISTERS: usize = 255;

/// The shared memory that a template needs for a sum over its block.
pub const BLOCK_SUM_BYTES: usize = 384;

/// The shared memory that the driver takes for each block.
const DRIVER_BYTES: usize = 1024;

/// The most shared memory that a block can have, if `resident` blocks are to fit one SM.
pub fn shared_bytes_among(resident: usize, target: &Target) -> usize {
    (target.shared_bytes + DRIVER_BYTES) / resident - DRIVER_BYTES
}

/// The schedule with the deepest pipeline, of at most `max_stages`, that `fits`.
pub fn deepest_pipeline(schedule: &Schedule, max_stages: usize, fits: impl Fn(&Schedule) -> bool) -> Option<Schedule> {
    (1..=max_stages).rev().map(|stages| Schedule { stages, ..schedule.clone() }).find(fits)
}
