//! Translating, checking and autotuning your own GPU kernels. Nothing here touches a GPU.
//!
//! A [`Kernel`] is a function from a *schedule*, which is a value for each tuning parameter, to WGSL. It can be
//! [emitted](Kernel::emit) for a [`Platform`], [checked](Kernel::check) against the answers in a [`Trial`] on a
//! [`Runner`], and [tuned](Kernel::tune). The `lowbeam` crate has all of this, and a runner, in `lowbeam::kernels`.

mod cache;
mod custom;
mod emit;
mod error;
mod platform;
mod translate;

pub use custom::{Access, Job, Kernel, Params, Runner, Trial, Tuned};
pub use emit::Emitted;
pub use error::{Error, ErrorKind, Result};
pub use platform::{Feature, Language, Platform};

// The runtime keeps its own kernels in the same cache. These two are no part of the interface.
#[doc(hidden)]
pub use cache::{Cache, Digest};
