//! Your own GPU kernels: emitted for any platform, checked against your CPU code, and tuned.
//!
//! ```no_run
#![doc = include_str!("../examples/kernel_affine.rs")]
//! ```

pub use lowbeam_kernels::{
    Access, Emitted, Error, ErrorKind, Feature, Job, Kernel, Language, Params, Platform, Result, Runner, Trial, Tuned,
};

use crate::error::with_option_names;
use lowbeam_wgpu::Wgpu;
use std::{fmt, time::Duration};

/// A Vulkan, Metal or DirectX 12 device on which kernels are checked and tuned.
pub struct Gpu(Wgpu);

impl Gpu {
    /// Opens the device that [`Device::Wgpu`](crate::Device::Wgpu) has under this number.
    pub fn open(ordinal: usize) -> Result<Self> {
        let wgpu = Wgpu::new(lowbeam_wgpu::Options { ordinal, ..Default::default() }).map_err(|cause| {
            Error::new(ErrorKind::Device, format!("wgpu:{ordinal} cannot be used: {}", with_option_names(&cause)))
        })?;
        Ok(Self(wgpu))
    }
}

impl Runner for Gpu {
    fn platform(&self) -> Platform {
        self.0.platform()
    }

    fn identity(&self) -> String {
        Runner::identity(&self.0)
    }

    fn run(&self, job: &Job) -> Result<Vec<Vec<u8>>> {
        self.0.run(job)
    }

    fn time(&self, job: &Job) -> Result<Duration> {
        Runner::time(&self.0, job)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.identity()).finish()
    }
}
