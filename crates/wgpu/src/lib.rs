//! The Vulkan, Metal and DirectX 12 back end, through the wgpu library. Internal to lowbeam.
//!
//! `lowbeam-gpu` lowers a plan to launches of WGSL kernels, and this crate runs them:
//!
//! - `adapter` finds the GPUs, and `registry` opens one `device` for each, which all models of the process share.
//!   `native` asks the graphics APIs what wgpu does not tell, and a `profile` makes one adapter stand in for another.
//! - `memory` holds a model's weights, activations and KV cache, in buffers that each fit a binding.
//! - `executor` turns the launches of each bucket of step sizes into a list of dispatches. A step runs that list in as
//!   few submissions as a watchdog allows.
//! - `backend` offers all that to the engine, and `custom` runs the kernels that users write.

mod adapter;
mod backend;
mod custom;
mod device;
mod executor;
mod memory;
mod native;
mod options;
mod profile;
mod registry;
mod report;
#[cfg(test)]
#[path = "../../../tests/skip.rs"]
mod skip;

pub use adapter::{Adapter, adapters, may_have_gpu};
pub use backend::Wgpu;
pub use device::Device;
pub use options::{Options, Without};
pub use profile::Profile;
pub use report::Report;
