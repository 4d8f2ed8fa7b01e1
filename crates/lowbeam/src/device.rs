use crate::{CpuIsa, Error, ErrorKind, Result, error::OrKind};
use lowbeam_cpu::Cpu;
use lowbeam_cuda::Cuda;
use lowbeam_gpu::tune::Tunable;
use lowbeam_plan::{Backend, reference::Reference};
use lowbeam_wgpu::{Wgpu, Without, may_have_gpu};
use std::{fmt, str::FromStr};

/// Where a model runs. It parses from and displays as `auto`, `cpu`, `reference`, `cuda[:N]`, `wgpu[:N]` or `ane`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The first NVIDIA GPU through CUDA, or else the first real GPU through wgpu, or else the CPU. If a GPU cannot be
    /// used, the model's [notes](crate::Model::notes) say why. What does not fit goes to further GPUs, then to the CPU.
    #[default]
    Auto,
    /// The CPU, with the best kernels that it runs.
    Cpu,
    /// Slow, plain f32 arithmetic: what every other device is tested against.
    Reference,
    /// An NVIDIA GPU, by number.
    Cuda(usize),
    /// A Vulkan, Metal or DirectX GPU, by number.
    Wgpu(usize),
    /// Apple's Neural Engine, only as a [prefill device](crate::ModelBuilder::prefill_device). It has not yet run on Apple
    /// hardware.
    Ane,
}

/// The devices here, GPUs first, each with a description or the reason why it cannot be used.
pub fn devices() -> Vec<(Device, Result<String>)> {
    let describe = |device| (device, Opened::new(device, Settings::default()).map(|opened| opened.backend.describe()));
    let software = lowbeam_wgpu::adapters().iter().enumerate().filter(|(_, adapter)| adapter.is_software());
    let slow = software.map(|(ordinal, _)| Device::Wgpu(ordinal)).chain([Device::Reference]);
    (0..lowbeam_cuda::device_count())
        .map(Device::Cuda)
        .chain(real_adapters())
        .chain(cfg!(target_os = "macos").then_some(Device::Ane))
        .chain([Device::Cpu])
        .chain(slow)
        .map(describe)
        .collect()
}

/// CUDA's, or else wgpu's.
pub(crate) fn gpus(cuda: bool) -> Vec<Device> {
    if cuda { (0..lowbeam_cuda::device_count()).map(Device::Cuda).collect() } else { real_adapters().collect() }
}

/// The wgpu devices that are not emulated on the CPU.
fn real_adapters() -> impl Iterator<Item = Device> {
    let adapters = lowbeam_wgpu::adapters().iter().enumerate();
    adapters.filter(|(_, adapter)| !adapter.is_software()).map(|(ordinal, _)| Device::Wgpu(ordinal))
}

/// How a device is opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// For the CPU.
    pub threads: Option<usize>,
    /// Likewise.
    pub cpu_isa: Option<CpuIsa>,
    /// A row's bits then depend on neither its batch nor its chunk.
    pub deterministic: bool,
    /// The older compute capability whose kernels a GPU is to use.
    pub cuda_level: Option<u32>,
    /// Whether a wgpu device is to do without every optional feature, and with small bindings.
    pub wgpu_baseline: bool,
}

/// A device, ready to compile plans.
pub struct Opened {
    /// Never `auto`.
    pub device: Device,
    /// What runs them.
    pub backend: Box<dyn Backend + Send + Sync>,
    /// The same, if it is an NVIDIA GPU.
    pub cuda: Option<Cuda>,
    /// The same, if it is any GPU.
    pub gpu: Option<Box<dyn Tunable>>,
    /// Why `auto` passed over a GPU.
    pub note: Option<String>,
}

impl Opened {
    /// Opens the device, or the one that `auto` stands for.
    pub fn new(device: Device, settings: Settings) -> Result<Self> {
        let Settings { threads, cpu_isa: isa, deterministic, cuda_level: level, wgpu_baseline: off } = settings;
        let unusable = |cause| {
            Error::new(
                ErrorKind::Device,
                format!("{device} cannot be used: {}", crate::error::with_option_names(&cause)),
            )
        };
        let on_host = |backend| Self { device, backend, cuda: None, gpu: None, note: None };
        Ok(match device {
            Device::Auto => return Self::fastest(settings),
            Device::Cpu => {
                let options = lowbeam_cpu::Options { threads, deterministic, isa, emulate_amx: false };
                on_host(Box::new(Cpu::new(options).or_kind(ErrorKind::Device)?))
            }
            Device::Reference => on_host(Box::new(Reference)),
            Device::Ane => on_host(Box::new(lowbeam_coreml::open().map_err(unusable)?)),
            Device::Cuda(ordinal) => {
                let cuda = Cuda::new(lowbeam_cuda::Options { ordinal, deterministic, level }).map_err(unusable)?;
                Self {
                    device,
                    backend: Box::new(cuda.clone()),
                    cuda: Some(cuda.clone()),
                    gpu: Some(Box::new(cuda)),
                    note: None,
                }
            }
            Device::Wgpu(ordinal) => {
                let without = Without { subgroups: off, matrices: off, integer_dots: off, mapping: off };
                let bank_bytes = off.then_some(16 << 20);
                let options =
                    lowbeam_wgpu::Options { ordinal, deterministic, without, bank_bytes, like_hardware: false };
                let wgpu = Wgpu::new(options).map_err(unusable)?;
                Self { device, backend: Box::new(wgpu.clone()), cuda: None, gpu: Some(Box::new(wgpu)), note: None }
            }
        })
    }

    fn fastest(settings: Settings) -> Result<Self> {
        let cuda = (lowbeam_cuda::device_count() > 0).then_some(Device::Cuda(0));
        // Looking for adapters takes time, so it waits until CUDA is out.
        let gpus = cuda
            .into_iter()
            .chain(std::iter::once_with(|| may_have_gpu().then(real_adapters)).flatten().flatten().take(1));
        let mut refusals = Vec::new();
        let opened = gpus
            .map(|gpu| Self::new(gpu, settings))
            .find_map(|opened| opened.map_err(|error| refusals.push(error.to_string())).ok());
        let note = (!refusals.is_empty()).then(|| format!("passed over a GPU, because {}", refusals.join("; and ")));
        Ok(Self { note, ..opened.map_or_else(|| Self::new(Device::Cpu, settings), Ok)? })
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        match lower.split_once(':').map_or((lower.as_str(), None), |(name, number)| (name, Some(number.parse()))) {
            ("auto", None) => Ok(Self::Auto),
            ("cpu", None) => Ok(Self::Cpu),
            ("reference", None) => Ok(Self::Reference),
            ("ane", None) => Ok(Self::Ane),
            ("cuda", None) => Ok(Self::Cuda(0)),
            ("wgpu", None) => Ok(Self::Wgpu(0)),
            ("cuda", Some(Ok(number))) => Ok(Self::Cuda(number)),
            ("wgpu", Some(Ok(number))) => Ok(Self::Wgpu(number)),
            _ => Err(Error::new(
                ErrorKind::InvalidOption,
                format!("{text:?} is not a device; use auto, cpu, reference, cuda[:N] or wgpu[:N]"),
            )),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Reference => f.write_str("reference"),
            Self::Ane => f.write_str("ane"),
            Self::Cuda(number) => write!(f, "cuda:{number}"),
            Self::Wgpu(number) => write!(f, "wgpu:{number}"),
        }
    }
}
