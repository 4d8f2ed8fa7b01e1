//! The tests of the CUDA back end. Those in `compile` need only NVRTC, and most in `device` need a GPU.

mod compile;
mod device;
#[path = "../../../../tests/skip.rs"]
mod skip;
mod wide;
