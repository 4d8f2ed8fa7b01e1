//! The devices of a conversion: the one that calibrates, and the one that the new model is to fit.

use crate::{
    device::{Device, DeviceSet, DeviceSettings, Placement, SharedBackend},
    error::{Error, ErrorKind, OrKind, Result},
    loading::{ModelBuilder, WeightRoom},
};
use lowbeam_cpu::Cpu;
use lowbeam_error::ensure;

/// The room for weights divided by this is left free, since a device's free memory varies and its needs are estimates.
const FIT_MARGIN_DIVISOR: usize = 50;

/// What the user has said about devices.
#[derive(Clone, Copy, Default)]
pub(super) struct DeviceChoice {
    pub device: Option<Device>,
    /// Whether the size is to come from a device's memory.
    pub fits: bool,
    pub context: Option<usize>,
    pub max_memory: Option<usize>,
}

/// The devices that calibrate. They are deterministic, so that the file does not depend on the threads.
pub(super) struct Calibrator {
    pub gpu: Option<SharedBackend>,
    /// It names all that the results' bits depend on.
    pub identity: String,
    pub notes: Vec<String>,
}

impl DeviceChoice {
    /// Opens the device that was named. By default calibration has the CPU alone.
    pub fn open_calibrator(self) -> Result<Calibrator> {
        let mut calibrator = Calibrator { gpu: None, identity: open_cpu(1)?.isa().to_string(), notes: Vec::new() };
        let Some(device) = self.device else { return Ok(calibrator) };
        let placement = Placement { devices: vec![device], ..Placement::default() };
        let devices = DeviceSet::open(&placement, DeviceSettings { deterministic: true, ..DeviceSettings::default() })?;
        let member = devices.first_member();
        calibrator.notes = devices.notes();
        if member.name != Device::Cpu.to_string() {
            let name = devices.gpus().next().map_or(&member.name, |(_, gpu)| &gpu.identity);
            calibrator.identity += name;
            calibrator.notes.push(format!("the model runs on {}", member.backend.describe()));
            calibrator.gpu = Some(member.backend.clone());
        } else if device == Device::Auto {
            calibrator.notes.push("there is no GPU to use, so the model runs on the CPU".into());
        }
        Ok(calibrator)
    }

    /// The options with which the new model is to load whole, if it is to fit a device. They have been checked.
    pub fn loader(self) -> Result<Option<ModelBuilder>> {
        if !self.fits {
            let message = "a cap on the memory is for a model that is to fit a device; ask for that, or give a size";
            ensure!(self.max_memory.is_none(), Error::invalid_option(message));
            return Ok(None);
        }
        let mut builder = ModelBuilder::default().device(self.device.unwrap_or_default());
        if let Some(context) = self.context {
            builder = builder.context(context);
        }
        if let Some(bytes) = self.max_memory {
            builder = builder.max_memory(Device::Auto, bytes);
        }
        builder.check()?;
        Ok(Some(builder))
    }
}

pub(super) fn open_cpu(threads: usize) -> Result<Cpu> {
    let options = lowbeam_cpu::Options { threads: Some(threads), deterministic: true, ..Default::default() };
    Cpu::new(options).or_kind(ErrorKind::Device)
}

impl WeightRoom {
    /// The size that a model is converted to.
    pub(super) fn size(&self) -> u64 {
        (self.bytes - self.bytes / FIT_MARGIN_DIVISOR) as u64
    }

    pub(super) fn in_words(&self) -> String {
        let Self { device, context, .. } = self;
        format!(
            "{device} has room for {:.1} MB of weights beside a context of {context} tokens",
            self.size() as f64 / 1e6
        )
    }
}
