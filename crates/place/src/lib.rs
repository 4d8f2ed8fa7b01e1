//! Runs one plan on several devices. Internal to lowbeam.
//!
//! There are two ways, and each is a back end made of other back ends, of which it knows only the trait:
//!
//! - A [`Split`] is a pipeline split: each stage runs on one device, and [`arrange`] chooses which.
//! - [`Assisted`] is a main device with a prefill device beside it, which takes over the matmuls of prompts.
//!
//! Both rest on one mechanism. Every device compiles the whole plan, but holds only some stages' weights and cache. A
//! step names a range of stages, and the host carries the values that pass from one range to the next.
//!
//! [`f16_matmul`] makes a prefill device of hardware that can do nothing but multiply matrices.

mod dataflow;
pub mod f16_matmul;
mod footprint;
mod host_values;
mod memory;
mod prefill;
mod split;
mod timeline;

pub use footprint::Footprint;
pub use prefill::{Assisted, Warn};
pub use split::{AllOnHost, Offload, Split, Wishes, arrange, room_for_weights};

use lowbeam_plan::Backend;
use std::sync::Arc;

/// A device that shares in running a model, and the memory that it may take.
#[derive(Clone)]
pub struct Member {
    /// The device as the user names it. Members with the same name share one memory.
    pub name: String,
    pub backend: Arc<dyn Backend + Send + Sync>,
    /// The most bytes that all members of this name may take together.
    pub cap: Option<usize>,
    /// Whether it is the CPU, which gets only what fits nowhere else.
    pub is_host: bool,
    /// How a GPU runs with experts in the host's memory, if it can.
    pub offload: Option<Arc<dyn Offload>>,
}

impl Member {
    /// A device that is not the CPU, and has no cap.
    pub fn new(name: impl ToString, backend: Arc<dyn Backend + Send + Sync>) -> Self {
        Self { name: name.to_string(), backend, cap: None, is_host: false, offload: None }
    }

    /// Whether what it holds takes the host's memory. That is so for the CPU, and for a GPU with unified memory.
    pub fn uses_host_memory(&self) -> bool {
        self.is_host || self.backend.shares_host_memory()
    }

    /// How many of the members share its memory, itself included.
    fn memory_sharers(&self, members: &[Member]) -> usize {
        members.iter().filter(|other| other.name == self.name).count()
    }
}
