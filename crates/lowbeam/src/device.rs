use crate::{Error, ErrorKind, Result, error::OrKind};
use lowbeam_cpu::Cpu;
use lowbeam_cuda::Cuda;
use lowbeam_plan::{Backend, reference::Reference};
use std::{fmt, str::FromStr};

/// Where a model runs. It parses from and displays as `auto`, `cpu`, `reference`, `cuda[:N]` or `wgpu[:N]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The first NVIDIA GPU if there is one, and otherwise the CPU. If that GPU cannot be used, the model's
    /// [notes](crate::Model::notes) say why.
    #[default]
    Auto,
    /// The CPU, with the best kernels that it runs.
    Cpu,
    /// Slow, plain f32 arithmetic: what every other device is tested against.
    Reference,
    /// An NVIDIA GPU, by number.
    Cuda(usize),
    /// A Vulkan, Metal or DirectX GPU, by number. Not in this build.
    Wgpu(usize),
}

/// The devices here, GPUs first, each with a description or the reason why it cannot be used.
pub fn devices() -> Vec<(Device, Result<String>)> {
    let describe = |device| (device, Opened::new(device, Settings::default()).map(|opened| opened.backend.describe()));
    (0..lowbeam_cuda::device_count()).map(Device::Cuda).chain([Device::Cpu, Device::Reference]).map(describe).collect()
}

/// How a device is opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// For the CPU.
    pub threads: Option<usize>,
    /// A row's bits then depend on neither its batch nor its chunk.
    pub deterministic: bool,
    /// The older compute capability whose kernels a GPU is to use.
    pub cuda_level: Option<u32>,
}

/// A device, ready to compile plans.
pub struct Opened {
    /// What runs them.
    pub backend: Box<dyn Backend + Send + Sync>,
    /// The same, if it is an NVIDIA GPU.
    pub cuda: Option<Cuda>,
    /// Why `auto` passed over a GPU.
    pub note: Option<String>,
}

impl Opened {
    /// Opens the device, or the one that `auto` stands for.
    pub fn new(device: Device, settings: Settings) -> Result<Self> {
        let Settings { threads, deterministic, cuda_level: level } = settings;
        let (backend, cuda): (Box<dyn Backend + Send + Sync>, _) = match device {
            Device::Auto if lowbeam_cuda::device_count() > 0 => {
                return Self::new(Device::Cuda(0), settings).or_else(|error| {
                    let note = Some(format!("running on the CPU, because {error}"));
                    Ok(Self { note, ..Self::new(Device::Cpu, settings)? })
                });
            }
            Device::Auto | Device::Cpu => {
                let options = lowbeam_cpu::Options { threads, deterministic, ..Default::default() };
                (Box::new(Cpu::new(options).or_kind(ErrorKind::Device)?), None)
            }
            Device::Reference => (Box::new(Reference), None),
            Device::Cuda(ordinal) => {
                let cuda = Cuda::new(lowbeam_cuda::Options { ordinal, deterministic, level });
                let cuda =
                    cuda.map_err(|cause| format!("{device} cannot be used: {cause}")).or_kind(ErrorKind::Device)?;
                (Box::new(cuda.clone()), Some(cuda))
            }
            Device::Wgpu(_) => {
                let message = format!("the device {device} is not in this build; use cpu or cuda");
                return Err(Error::new(ErrorKind::Device, message));
            }
        };
        Ok(Self { backend, cuda, note: None })
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.to_ascii_lowercase();
        match lower.split_once(':').map_or((lower.as_str(), None), |(name, number)| (name, Some(number.parse()))) {
            ("auto", None) => Ok(Self::Auto),
            ("cpu", None) => Ok(Self::Cpu),
            ("reference", None) => Ok(Self::Reference),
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
            Self::Cuda(number) => write!(f, "cuda:{number}"),
            Self::Wgpu(number) => write!(f, "wgpu:{number}"),
        }
    }
}
