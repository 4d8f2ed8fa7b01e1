//! The GPU kernel generator. Its interface is not yet stable.
//!
//! A [`Spec`] says what a kernel computes, a [`Schedule`] how, and [`generate`] turns them into source for a
//! [`Target`], as a pure function. [`Schedule::choose`] is the cost model. [`pack`] writes weights in the layouts that
//! the kernels read. Nothing here touches a GPU.

mod cache;
mod cost;
mod generate;
mod layout;
pub mod pack;
mod schedule;
mod spec;

pub use cache::{Cache, Digest};
pub use generate::{Source, generate};
pub use layout::{CHUNK_COLUMNS, Layout, TILE_ROWS};
pub use schedule::{Schedule, Target};
pub use spec::{AttentionSpec, MAX_PARTS, PartShape, Product, Routing, Spec};
