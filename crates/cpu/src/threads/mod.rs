//! The threads that kernels run on: a fork-join [`Pool`], and the [`SharedPool`] through which executors take turns
//! at it. `topology` says how many there should be.

mod pool;
mod sharing;
mod topology;

pub use pool::{Pool, task_range};
pub use sharing::SharedPool;
pub use topology::default_threads;

use crate::memory::AlignedBuffer;
use crate::weights::MatmulScratch;

/// The memory that each thread has to itself. No task may expect to find what an earlier one left there.
#[derive(Default)]
pub struct Scratch {
    /// This is for the matmul kernels.
    pub matmul: MatmulScratch,
    /// This is for the stage's own intermediate results.
    pub floats: AlignedBuffer,
}
