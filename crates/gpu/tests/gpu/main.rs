//! Lowering and kernel generation, with no GPU.

mod fxc;
mod launches;
mod loading;
mod precompile;
mod skills;
#[path = "../../../../tests/skip.rs"]
mod skip;
mod support;
mod translate;
mod upload_queue;
