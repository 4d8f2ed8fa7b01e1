//! The GPU kernel generator. Nothing here touches a GPU.
//!
//! A [`Kernel`] is your own WGSL, written for each of its schedules. It can be [emitted](Kernel::emit) for a
//! [`Platform`], [checked](Kernel::check) against the answers in a [`Trial`] on a [`Runner`], and [tuned](Kernel::tune).
//! The `lowbeam` crate has all of this, and a runner, in `lowbeam::kernels`.

mod cache;
mod candidates;
mod cost;
mod custom;
mod emit;
mod error;
mod generate;
mod layout;
mod limits;
#[doc(hidden)]
pub mod pack;
mod platform;
mod schedule;
mod spec;
mod translate;
mod wgsl;

pub use custom::{Access, Job, Kernel, Params, Runner, Trial, Tuned};
pub use emit::Emitted;
pub use error::{Error, ErrorKind, Result};
pub use platform::{Feature, Language, Platform};

// The runtime's own kernels. These are no part of the interface, and change without notice. A `Spec` says what a kernel
// computes, a `Schedule` how, and `generate` turns them into source for a `Target`, as a pure function.
// `Schedule::choose` is the cost model. `pack` writes weights in the layouts that the kernels read.
#[doc(hidden)]
pub use cache::{Cache, Digest};
#[doc(hidden)]
pub use generate::{Source, generate};
#[doc(hidden)]
pub use layout::{CHUNK_COLUMNS, Layout, TILE_ROWS};
#[doc(hidden)]
pub use schedule::{Schedule, Target, Wgsl};
#[doc(hidden)]
pub use spec::{AttentionSpec, MAX_PARTS, PartShape, Product, Routing, Spec};
