//! The tests of the CUDA back end. Those in `compile` need only NVRTC, those in `emulated` only a C++ compiler, and
//! most in `device` need a GPU.

mod compile;
mod device;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod emulated;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod emulator;
#[path = "../../../../tests/skip.rs"]
mod skip;
mod wide;
