//! The user's options for placing a model on devices, and which of them go together.

use super::{budget::MemoryBudget, name::Device};
use crate::error::{Error, Result};
use lowbeam_error::ensure;
use lowbeam_place::Warn;

/// More than any machine has GPUs.
const MAX_DEVICES: usize = 64;

/// Which devices a model is to take, and what each may hold.
#[derive(Clone, Default)]
pub struct Placement {
    /// The devices in the order of their layers. An empty list means [`Device::Auto`].
    pub devices: Vec<Device>,
    /// The number of layers on each device; by default, it follows from their free memory.
    pub layers: Option<Vec<usize>>,
    /// Whether a MoE model's routed experts stay on the CPU even if they fit a GPU.
    pub experts_on_cpu: bool,
    /// The caps on memory. The last one that covers a device counts.
    pub memory_caps: Vec<MemoryCap>,
    /// The accounts that the model shares with others, for all of which the caps then hold together.
    pub budget: Option<MemoryBudget>,
    /// The second device that runs the matmuls of prefill.
    pub prefill: PrefillDevice,
    /// Is told when the prefill device fails. By default that goes to stderr.
    pub warn: Option<Warn>,
}

/// The most bytes that a model may take of a device.
#[derive(Clone, Copy)]
pub struct MemoryCap {
    /// [`Device::Auto`] covers every GPU or, if none is used, the CPU.
    pub device: Device,
    pub bytes: usize,
}

/// The choice of a second device for prefill.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum PrefillDevice {
    /// The user has not chosen. With `auto` as the main device, a GPU may help with the CPU's layers.
    #[default]
    Unset,
    /// There is to be none.
    Off,
    /// This device. [`Device::Auto`] takes a GPU, and only where that measures faster.
    Named(Device),
}

impl From<Option<Device>> for PrefillDevice {
    fn from(device: Option<Device>) -> Self {
        device.map_or(Self::Off, Self::Named)
    }
}

impl Placement {
    /// Whether the main devices are left for lowbeam to choose.
    pub(super) fn is_auto(&self) -> bool {
        matches!(self.devices[..], [] | [Device::Auto])
    }

    /// Whether the user has named one main device, though perhaps several times.
    pub(super) fn names_one_device(&self) -> bool {
        !self.is_auto() && self.devices.iter().all(|&device| device == self.devices[0])
    }

    /// Whether the prefill device may be left out where it does not help or does not fit.
    pub(super) fn is_prefill_optional(&self) -> bool {
        matches!(self.prefill, PrefillDevice::Unset | PrefillDevice::Named(Device::Auto))
    }

    /// The bytes of the last cap whose device `covers` accepts.
    pub(super) fn last_cap(&self, covers: impl Fn(Device) -> bool) -> Option<usize> {
        self.memory_caps.iter().rfind(|cap| covers(cap.device)).map(|cap| cap.bytes)
    }

    /// The cap on a device other than the CPU.
    pub(super) fn cap_of_gpu(&self, gpu: Device) -> Option<usize> {
        self.last_cap(|capped| capped == gpu || capped == Device::Auto)
    }

    /// Refuses options that contradict each other.
    pub(super) fn check(&self, deterministic: bool) -> Result<()> {
        let lists = |device| self.devices.contains(&device);
        let is_split = self.devices.len() > 1;
        let has_prefill_device = matches!(self.prefill, PrefillDevice::Named(_));

        ensure!(
            self.devices.len() <= MAX_DEVICES,
            Error::invalid_option(format!("a model can take at most {MAX_DEVICES} devices"))
        );
        ensure!(
            !(lists(Device::Auto) && is_split),
            Error::invalid_option("auto stands alone; name each device of a list")
        );
        ensure!(
            !lists(Device::Ane),
            Error::invalid_option("ane runs only the matmuls of prefill; name it as the prefill device")
        );
        ensure!(
            !(lists(Device::Reference) && (is_split || self.experts_on_cpu || has_prefill_device)),
            Error::invalid_option("the reference runs a whole model alone; use cpu")
        );
        ensure!(
            self.prefill != PrefillDevice::Named(Device::Reference),
            Error::invalid_option("the reference cannot be the prefill device; use cpu")
        );
        ensure!(
            self.layers.is_none() || is_split,
            Error::invalid_option("layers can be shared out only among a list of devices")
        );
        ensure!(
            !(deterministic && has_prefill_device),
            Error::invalid_option(
                "a prefill device changes the bits of prompts; do without it, or without determinism"
            )
        );
        Ok(())
    }
}
