//! Finding the devices of this machine, and opening the back end of one. A new kind of device is added here.

use super::name::Device;
use crate::error::{Error, ErrorKind, OrKind, Result, with_option_names};
use lowbeam_cpu::{Cpu, Isa};
use lowbeam_cuda::Cuda;
use lowbeam_gpu::{SlotBackend, tune::Tunable};
use lowbeam_offload::Offloader;
use lowbeam_plan::{Backend, reference::Reference};
use lowbeam_wgpu::{Profile, Wgpu, Without};
use serde_json::json;
use std::sync::Arc;

pub(crate) type SharedBackend = Arc<dyn Backend + Send + Sync>;

/// The size of a wgpu device's bindings under [`DeviceSettings::wgpu_baseline`].
const BASELINE_BINDING_BYTES: usize = 16 << 20;

/// How a device is opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceSettings {
    /// The CPU's threads; by default, one for each physical performance core.
    pub threads: Option<usize>,
    /// The CPU's instruction set; by default, the fastest that it runs.
    pub cpu_isa: Option<Isa>,
    /// Whether a row's bits must be independent of the batch that it is in.
    pub deterministic: bool,
    /// An older SM architecture, such as 75, whose kernels an NVIDIA GPU is to use in place of its own.
    pub sm_architecture: Option<u32>,
    /// The kind of GPU to whose features and limits a wgpu device is held.
    pub wgpu_profile: Option<Profile>,
    /// Whether a wgpu device is to do without every optional feature, and with small bindings.
    pub wgpu_baseline: bool,
}

/// What a GPU says of itself.
#[derive(Clone, Debug)]
pub struct GpuInfo {
    /// It names the card, its driver and its profile, and is part of the key of what is remembered about it.
    pub identity: String,
    /// The kernels that multiply matrices in prefill, in a few words.
    pub matmul_path: String,
    /// Whether it is an NVIDIA card on which CUDA's kernels must emulate tensor cores, as on the GTX 16 series.
    pub emulates_tensor_cores: bool,
    /// All that a bug report needs.
    pub report: serde_json::Value,
}

impl GpuInfo {
    fn of_cuda(cuda: &Cuda) -> Self {
        let report = cuda.report();
        Self {
            identity: cuda.identity(),
            matmul_path: report.matmul_path.to_string(),
            emulates_tensor_cores: !cuda.has_tensor_cores(),
            report: json!(report),
        }
    }

    fn of_wgpu(wgpu: &Wgpu) -> Self {
        let report = wgpu.report();
        Self {
            identity: wgpu.identity(),
            matmul_path: report.matmul_path.to_string(),
            emulates_tensor_cores: false,
            report: json!(report),
        }
    }
}

/// A device that is ready to compile plans.
#[derive(Clone)]
pub(crate) struct OpenDevice {
    /// The device that was opened, which is never [`Device::Auto`].
    pub device: Device,
    pub backend: SharedBackend,
    /// A second handle to the back end if it is CUDA, for its count of compiled kernels.
    pub cuda: Option<Cuda>,
    /// A second handle to the back end if it is any GPU, for the autotuner.
    pub tunable: Option<Arc<dyn Tunable>>,
    /// This is there for CUDA and wgpu.
    pub gpu: Option<GpuInfo>,
    /// This is there for CUDA and wgpu too, which can leave experts in the host's memory.
    pub offloader: Option<Offloader>,
}

impl OpenDevice {
    /// Opens a device. `auto` must have been resolved before.
    pub(super) fn new(device: Device, settings: DeviceSettings) -> Result<Self> {
        let DeviceSettings { threads, cpu_isa, deterministic, sm_architecture, .. } = settings;
        let cpu = lowbeam_cpu::Options { threads, deterministic, isa: cpu_isa, emulate_amx: false };
        let unusable =
            |cause| Error::new(ErrorKind::Device, format!("{device} cannot be used: {}", with_option_names(&cause)));
        match device {
            Device::Auto => Err(Error::invalid_option("auto is no device by itself; name one")),
            Device::Cpu => Ok(Self::with_backend(device, Cpu::new(cpu).or_kind(ErrorKind::Device)?)),
            Device::Reference => Ok(Self::with_backend(device, Reference)),
            Device::Ane => Ok(Self::with_backend(device, lowbeam_coreml::open().map_err(unusable)?)),
            Device::Cuda(ordinal) => {
                let options = lowbeam_cuda::Options { ordinal, deterministic, sm_arch: sm_architecture };
                let cuda = Cuda::new(options).map_err(unusable)?;
                let info = GpuInfo::of_cuda(&cuda);
                Ok(Self { cuda: Some(cuda.clone()), ..Self::with_gpu(device, cuda, info, cpu) })
            }
            Device::Wgpu(ordinal) => {
                let wgpu = Wgpu::new(wgpu_options(ordinal, settings)).map_err(unusable)?;
                let info = GpuInfo::of_wgpu(&wgpu);
                Ok(Self::with_gpu(device, wgpu, info, cpu))
            }
        }
    }

    pub(super) fn with_backend(device: Device, backend: impl Backend + Send + Sync + 'static) -> Self {
        Self { device, backend: Arc::new(backend), cuda: None, tunable: None, gpu: None, offloader: None }
    }

    fn with_gpu(
        device: Device,
        gpu: impl Tunable + SlotBackend + Clone + 'static,
        info: GpuInfo,
        cpu: lowbeam_cpu::Options,
    ) -> Self {
        let offloader = Some(Offloader::new(Arc::new(gpu.clone()), cpu));
        Self { tunable: Some(Arc::new(gpu.clone())), gpu: Some(info), offloader, ..Self::with_backend(device, gpu) }
    }

    /// Whether it computes on the CPU.
    pub(super) fn is_host(&self) -> bool {
        matches!(self.device, Device::Cpu | Device::Reference)
    }
}

fn wgpu_options(ordinal: usize, settings: DeviceSettings) -> lowbeam_wgpu::Options {
    let baseline = settings.wgpu_baseline;
    lowbeam_wgpu::Options {
        ordinal,
        deterministic: settings.deterministic,
        profile: settings.wgpu_profile,
        without: Without { subgroups: baseline, matrices: baseline, integer_dots: baseline, mapping: baseline },
        bank_bytes: baseline.then_some(BASELINE_BINDING_BYTES),
        ..lowbeam_wgpu::Options::default()
    }
}

/// The devices here, GPUs first, each with a description or the reason why it cannot be used.
pub fn devices() -> Vec<(Device, Result<String>)> {
    let mut found: Vec<Device> = cuda_gpus().chain(wgpu_gpus()).collect();
    if cfg!(target_os = "macos") {
        found.push(Device::Ane);
    }
    found.push(Device::Cpu);
    found.extend(wgpu_software_adapters());
    found.push(Device::Reference);

    let describe = |device| Ok(OpenDevice::new(device, DeviceSettings::default())?.backend.describe());
    found.into_iter().map(|device| (device, describe(device))).collect()
}

pub(super) fn cuda_gpus() -> impl Iterator<Item = Device> {
    (0..lowbeam_cuda::device_count()).map(Device::Cuda)
}

/// The wgpu adapters that are real GPUs.
pub(super) fn wgpu_gpus() -> impl Iterator<Item = Device> {
    let adapters = lowbeam_wgpu::adapters().iter().enumerate();
    adapters.filter(|(_, adapter)| !adapter.is_software()).map(|(ordinal, _)| Device::Wgpu(ordinal))
}

/// The wgpu adapters that are emulated on the CPU, such as lavapipe.
fn wgpu_software_adapters() -> impl Iterator<Item = Device> {
    let adapters = lowbeam_wgpu::adapters().iter().enumerate();
    adapters.filter(|(_, adapter)| adapter.is_software()).map(|(ordinal, _)| Device::Wgpu(ordinal))
}
