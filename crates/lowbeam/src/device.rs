use crate::{Error, ErrorKind, Result, error::OrKind};
use lowbeam_cpu::Cpu;
use lowbeam_plan::{Backend, reference::Reference};
use std::{fmt, str::FromStr};

pub(crate) type SharedBackend = Box<dyn Backend + Send + Sync>;

/// Where a model runs. It parses from and displays as `auto`, `cpu`, `reference`, `cuda[:N]` or `wgpu[:N]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The fastest device present.
    #[default]
    Auto,
    /// The CPU, with the best kernels that it runs.
    Cpu,
    /// Slow, plain f32 arithmetic: what every other device is tested against.
    Reference,
    /// An NVIDIA GPU, by number. Not in this build.
    Cuda(usize),
    /// A Vulkan, Metal or DirectX GPU, by number. Not in this build.
    Wgpu(usize),
}

/// The devices that can run a model here, each with a description. [`Device::Auto`] takes the first.
pub fn devices() -> Vec<(Device, String)> {
    let describe = |device: Device| Some((device, device.open(None, false).ok()?.describe()));
    [Device::Cpu, Device::Reference].into_iter().filter_map(describe).collect()
}

impl Device {
    pub(crate) fn open(self, threads: Option<usize>, deterministic: bool) -> Result<SharedBackend> {
        match self {
            Self::Auto | Self::Cpu => {
                let options = lowbeam_cpu::Options { threads, deterministic, ..Default::default() };
                Ok(Box::new(Cpu::new(options).or_kind(ErrorKind::Device)?))
            }
            Self::Reference => Ok(Box::new(Reference)),
            Self::Cuda(_) | Self::Wgpu(_) => {
                Err(Error::new(ErrorKind::Device, format!("the device {self} is not in this build; use cpu")))
            }
        }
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
