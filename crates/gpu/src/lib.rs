//! What the GPU back ends share: the way from a plan to kernel launches. Internal to lowbeam.
//!
//! 1. `load` packs a plan's weights and uploads them, once. The result is a [`DeviceModel`].
//! 2. `step` sorts each step into a [`Bucket`] of sizes and gives it a [`GraphKey`]. All that varies between the steps
//!    of one key travels in one buffer, the batch metadata ([`write_batch_metadata`]).
//! 3. [`lower()`] turns the model's stages into a list of [`Launch`]es, once for each key. A back end records the list
//!    as a CUDA graph, or keeps it as wgpu dispatches, and replays it for each step.
//! 4. [`kernel`] generates the source of each launch, with the schedule that [`Schedules`] gives: the cost model's, or
//!    a faster one that [`tune`] has found. The [`Precompiler`] has a back end compile them before steps need them.
//!
//! Nothing here calls a GPU's API, so all of it can be tested without a GPU.

mod cards;
pub mod kernel;
mod load;
mod lower;
mod precompile;
mod schedules;
mod step;
pub mod tune;

pub use cards::lacks_tensor_cores;
pub use kernel::args::ARGS_BYTES;
pub use load::{BlockWeights, DeviceMemory, DeviceModel, NullMemory, RopeTable, SMALLER_MODEL, weight_bytes};
pub use load::{DeviceCopy, UnpackedMatrix, UploadQueue, bank_of};
pub use load::{ExpertSlots, HostBytes, OffloadedLayer, SlotBackend, SlotExecutor, SlotMatrix, SlotPool};
pub use lower::{Launch, Lowered, Scratch, StepAddresses, lower, sources};
pub use precompile::Precompiler;
pub use schedules::Schedules;
pub use step::{Bucket, GraphKey, Profiler, StepLog, write_batch_metadata};

/// A hash of the kernels and of the code that schedules them. What was found of a GPU holds only for one such version.
pub const KERNELS_VERSION: &str = env!("LOWBEAM_KERNELS_VERSION");
