//! The CUDA back end. Internal to lowbeam.
//!
//! `lowbeam_gpu` turns a plan into kernel launches and generates their source. This crate compiles those kernels with
//! NVRTC, records the launches of each size of step as a CUDA graph, and replays it. The driver and NVRTC are loaded at
//! run time, so building needs no toolkit.
//!
//! | Module | Job |
//! | --- | --- |
//! | `backend` | [`Cuda`], which opens a GPU with some [`Options`] and compiles plans for it |
//! | `architecture` | which set of kernels each generation of cards takes |
//! | `executor` | one loaded model: its weights, its KV cache and its steps |
//! | `graphs` | that model's CUDA graphs, and the buffers whose addresses they hold |
//! | `kernels` | one back end's choice of kernels, by SM architecture and schedule |
//! | `gpu` | the one owner of a GPU's context and loaded kernels, which all models of the process share |
//! | `memory` | the allocators for weights and for the KV cache |
//! | `bandwidth` | the measurement of the memory bandwidth |
//! | `report` | what a bug report says about a GPU |
//! | `driver`, `nvrtc` | safe wrappers around NVIDIA's two libraries |

mod architecture;
mod backend;
mod bandwidth;
mod driver;
mod executor;
mod gpu;
mod graphs;
mod kernels;
mod memory;
mod nvrtc;
mod report;

pub use backend::{Cuda, Options, device_count};
pub use nvrtc::{Compiled, Compiler};
pub use report::Report;
