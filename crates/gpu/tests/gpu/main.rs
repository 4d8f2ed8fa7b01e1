//! Lowering and kernel generation, with no GPU.

#[path = "../../../../tests/skip.rs"]
mod skip;
mod translate;
