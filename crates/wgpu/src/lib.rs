//! The Vulkan, Metal and DirectX 12 back end, through the wgpu library. Internal to lowbeam.
//!
//! `lowbeam-gpu` lowers a plan to launches of WGSL kernels, and this crate runs them:
//!
//! - `adapter` finds the GPUs, and `registry` opens one `device` for each, which all models of the process share.
//! - `memory` holds a model's weights, activations and KV cache, in buffers that each fit a binding.
//! - `executor` turns the launches of each bucket of step sizes into a list of dispatches. A step is one compute pass
//!   over that list, in one submission.
//! - `backend` offers all that to the engine, and `custom` runs the kernels that users write.

mod adapter;
mod backend;
mod custom;
mod device;
mod executor;
mod memory;
mod options;
mod registry;

pub use adapter::{Adapter, adapters, may_have_gpu};
pub use backend::Wgpu;
pub use device::Device;
pub use options::{Options, Without};
