//! One plan on several devices. Internal to lowbeam.
//!
//! [`Split`] gives each stage to one device, and [`arrange`] chooses which. [`Assisted`] lends a device a second engine for
//! the products of prompts. Both are back ends made of back ends, and know none of them.

mod arrange;
mod assisted;
mod chunks;
mod flow;
pub mod half;
mod layers;
mod pipeline;
mod split;
mod timeline;
mod trial;

pub use arrange::{Wishes, arrange};
pub use assisted::{Assisted, Warn};
pub use split::Split;

use lowbeam_plan::Backend;
use std::sync::Arc;

/// A device, and what it may take.
#[derive(Clone)]
pub struct Member {
    /// As the user names it. Members of one name share a memory.
    pub name: String,
    pub backend: Arc<dyn Backend + Send + Sync>,
    /// The most bytes that all of that name may take.
    pub cap: Option<usize>,
    /// Whether it is the CPU, which gets only what fits nowhere else.
    pub is_host: bool,
}

impl Member {
    pub fn new(name: impl ToString, backend: Arc<dyn Backend + Send + Sync>) -> Self {
        Self { name: name.to_string(), backend, cap: None, is_host: false }
    }

    /// How many of `all` share its memory, itself included.
    fn sharers(&self, all: &[Member]) -> usize {
        all.iter().filter(|other| other.name == self.name).count()
    }
}
