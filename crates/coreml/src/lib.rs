//! Apple's Neural Engine, through Core ML, as a prefill device. Internal to lowbeam.
//!
//! The Neural Engine only multiplies matrices here, and `lowbeam_place::f16_matmul` does the rest. It has not yet run
//! on Apple hardware. Only `apple.rs` needs macOS.

#[cfg(target_os = "macos")]
mod apple;
pub mod program;
mod protobuf;
mod self_test;

use lowbeam_place::f16_matmul::{F16Backend, MatmulUnit, WeightFormat};
use lowbeam_plan::Result;
use std::sync::Arc;

/// Opens the Neural Engine, with int8 weights where Core ML takes them (from macOS 26), and otherwise with f16.
pub fn open() -> Result<F16Backend> {
    self_test::narrowest_sound_unit(open_unit).map(F16Backend::new)
}

#[cfg(target_os = "macos")]
fn open_unit(format: WeightFormat) -> Result<Arc<dyn MatmulUnit>> {
    Ok(Arc::new(apple::NeuralEngine::new(format)?))
}

#[cfg(not(target_os = "macos"))]
fn open_unit(_: WeightFormat) -> Result<Arc<dyn MatmulUnit>> {
    Err(lowbeam_plan::Error::new("only a Mac has a Neural Engine"))
}
