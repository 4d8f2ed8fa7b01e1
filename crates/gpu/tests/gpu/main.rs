//! Lowering and kernel generation, with no GPU.

mod launches;
mod loading;
mod skills;
#[path = "../../../../tests/skip.rs"]
mod skip;
mod support;
mod translate;
