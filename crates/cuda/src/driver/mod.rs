//! The part of the CUDA driver API that lowbeam uses, with its failures as errors and its objects freed on drop.

mod call;
mod device;
mod objects;
mod stream;

pub use device::{Device, Function, MemoryUsage, device_count, is_present};
pub use objects::{Allocation, Graph, PinnedBuffer, PinnedMemory, StagingMemory};
pub use stream::{KernelLaunch, Stream};
