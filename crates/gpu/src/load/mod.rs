//! Loading: puts a plan's weights and buffers on a device.
//!
//! - `model.rs` has the [`DeviceModel`], which loads each stage in turn, and later the skills.
//! - `stage.rs` uploads the constants of one stage.
//! - `passes.rs` arranges the matrices of fused projections for the matmul kernels.
//! - `weights.rs` packs and uploads matrices and embedding tables, each once. `queue.rs` does both at the same time.
//! - `expert_slots.rs` makes room for experts that lie in the host's memory.
//! - `lora.rs` packs a skill's LoRA adapters.
//! - `memory.rs` has what all these ask of a device, and `streamed.rs` a way to keep the matrices on the host.

mod expert_slots;
mod lora;
mod memory;
mod model;
mod passes;
mod queue;
mod stage;
mod streamed;
mod transform;
mod weights;

pub use expert_slots::{ExpertSlots, HostBytes, OffloadedLayer, SlotBackend, SlotExecutor, SlotMatrix, SlotPool};
pub use memory::{DeviceMemory, NullMemory, SMALLER_MODEL, bank_of, weight_bytes};
pub use model::{DeviceModel, RopeTable};
pub use passes::{Buffer, Part, Pass, Variant};
pub(crate) use queue::cannot_start_thread;
pub use queue::{DeviceCopy, UnpackedMatrix, UploadQueue};
pub use stage::LoadedStage;
pub use streamed::BlockWeights;
pub(crate) use transform::DeviceTransform;
