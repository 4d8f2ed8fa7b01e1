//! All that the choice of devices learns about the machine. The tests put described machines in its place.

use super::{
    name::Device,
    open::{DeviceSettings, OpenDevice, cuda_gpus, wgpu_gpus},
};
use crate::error::{ErrorKind, OrKind, Result};
use lowbeam_diagnostics::check::{Verdict, WeightFormat, check_briefly, check_weight_formats, speed::request_seconds};
use lowbeam_gpu::kernel::Cache;

/// A way to reach GPUs. One card may be reached in both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Api {
    Cuda,
    Wgpu,
}

impl Api {
    /// The order in which `auto` tries them.
    pub const ALL: [Self; 2] = [Self::Cuda, Self::Wgpu];

    pub fn of(device: Device) -> Option<Self> {
        match device {
            Device::Cuda(_) => Some(Self::Cuda),
            Device::Wgpu(_) => Some(Self::Wgpu),
            _ => None,
        }
    }
}

pub(super) trait Machine: Send + Sync {
    /// The real GPUs of an API, with discrete ones first.
    fn gpus(&self, api: Api) -> Vec<Device>;

    fn open(&self, device: Device, settings: DeviceSettings) -> Result<OpenDevice>;

    /// The host's free bytes, if the system tells.
    fn host_memory(&self) -> Option<usize>;

    /// Where the results of the methods below are remembered, if the user has a cache folder.
    fn records(&self) -> Option<Cache>;

    /// Compares a GPU with the reference for a few seconds.
    fn check(&self, gpu: &OpenDevice) -> Verdict;

    /// The same for the kernels that read some formats of weights.
    fn check_formats(&self, gpu: &OpenDevice, formats: &[WeightFormat]) -> Verdict;

    /// Measures how long a device takes for a usual request.
    fn request_seconds(&self, device: &OpenDevice) -> Result<f64>;
}

/// The machine that the program runs on.
pub(super) struct ThisMachine;

impl Machine for ThisMachine {
    fn gpus(&self, api: Api) -> Vec<Device> {
        match api {
            Api::Cuda => cuda_gpus().collect(),
            Api::Wgpu if lowbeam_wgpu::may_have_gpu() => wgpu_gpus().collect(),
            Api::Wgpu => Vec::new(),
        }
    }

    fn open(&self, device: Device, settings: DeviceSettings) -> Result<OpenDevice> {
        OpenDevice::new(device, settings)
    }

    fn host_memory(&self) -> Option<usize> {
        lowbeam_plan::available_memory()
    }

    fn records(&self) -> Option<Cache> {
        Some(Cache::of_user()?.beside("devices"))
    }

    fn check(&self, gpu: &OpenDevice) -> Verdict {
        check_briefly(gpu.backend.as_ref())
    }

    fn check_formats(&self, gpu: &OpenDevice, formats: &[WeightFormat]) -> Verdict {
        check_weight_formats(gpu.backend.as_ref(), formats)
    }

    fn request_seconds(&self, device: &OpenDevice) -> Result<f64> {
        request_seconds(device.backend.as_ref()).or_kind(ErrorKind::Device)
    }
}
