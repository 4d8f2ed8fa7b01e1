//! The names of devices, as users write them.

use crate::error::{Error, Result};
use std::{fmt, str::FromStr};

/// Where a model runs. It parses from and displays as `auto`, `cpu`, `reference`, `cuda[:N]`, `wgpu[:N]` or `ane`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU that works through CUDA, or else through wgpu, or else the CPU. An integrated GPU must be faster
    /// than the CPU. If a GPU is passed over, the model's [notes](crate::Model::notes) say why. What does not fit goes
    /// to further discrete GPUs, then to the CPU.
    #[default]
    Auto,
    /// The CPU, with the best kernels that it runs.
    Cpu,
    /// Slow, plain f32 arithmetic: what every other device is tested against.
    Reference,
    /// An NVIDIA GPU through CUDA, by number.
    Cuda(usize),
    /// A GPU through Vulkan, Metal or DirectX 12, by number.
    Wgpu(usize),
    /// Apple's Neural Engine, only as a [prefill device](crate::ModelBuilder::prefill_device). It has not yet run on
    /// Apple hardware.
    Ane,
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let (name, ordinal) = match lower.split_once(':') {
            Some((name, ordinal)) => (name, Some(ordinal.parse())),
            None => (lower.as_str(), None),
        };
        match (name, ordinal) {
            ("auto", None) => Ok(Self::Auto),
            ("cpu", None) => Ok(Self::Cpu),
            ("reference", None) => Ok(Self::Reference),
            ("ane", None) => Ok(Self::Ane),
            ("cuda", None) => Ok(Self::Cuda(0)),
            ("wgpu", None) => Ok(Self::Wgpu(0)),
            ("cuda", Some(Ok(ordinal))) => Ok(Self::Cuda(ordinal)),
            ("wgpu", Some(Ok(ordinal))) => Ok(Self::Wgpu(ordinal)),
            _ => Err(Error::invalid_option(format!(
                "{text:?} is not a device; use auto, cpu, reference, cuda[:N] or wgpu[:N]"
            ))),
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
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Wgpu(ordinal) => write!(f, "wgpu:{ordinal}"),
        }
    }
}
