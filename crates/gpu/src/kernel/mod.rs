//! The runtime's own kernels. A [`Spec`] says what a kernel computes and a [`Schedule`] how, and [`generate`] turns the
//! two into source for a [`Target`], as a pure function. [`pack`] writes weights in the layouts that the kernels read.

pub mod args;
mod candidates;
mod cost;
mod generate;
mod layout;
mod limits;
pub mod pack;
mod schedule;
mod spec;
mod wgsl;

pub use generate::{Source, generate};
pub use layout::{CHUNK_COLUMNS, Layout, TILE_ROWS};
pub use lowbeam_kernels::{Cache, Digest};
pub use schedule::{Schedule, Target, Wgsl};
pub use spec::{AttentionSpec, MAX_PARTS, PartShape, Product, Routing, Spec};
