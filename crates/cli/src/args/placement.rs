//! The options that choose devices, and what each of them holds.

use super::{SetIfGiven, size::parse_size};
use crate::terminal::output::tell;
use lowbeam::{Device, ModelBuilder, WgpuProfile};

#[derive(Clone, clap::Args)]
pub struct DeviceArgs {
    /// auto, cpu, reference, cuda[:N] or wgpu[:N] (Vulkan, Metal or DirectX 12); or a list, such as cuda:0,cuda:1,cpu,
    /// to split a model by layers
    #[arg(long, default_value = "auto", value_delimiter = ',', action = clap::ArgAction::Set)]
    pub device: Vec<Device>,
    /// A second device for the matmuls of prefill: off, auto, cuda[:N], wgpu[:N], or ane, which has not yet run on
    /// Apple hardware [default: auto with --device auto, or else off]
    #[arg(long, value_name = "DEVICE", value_parser = parse_device_or_off)]
    pub prefill_device: Option<DeviceOrOff>,
    /// Hold a wgpu device to another GPU's features, limits and kernels: apple, amd, intel or no-matrices
    #[arg(long, value_name = "NAME")]
    pub wgpu_profile: Option<WgpuProfile>,
}

/// The value of `--prefill-device`, in which `None` is `off`.
#[derive(Clone, Copy)]
pub struct DeviceOrOff(pub Option<Device>);

fn parse_device_or_off(text: &str) -> Result<DeviceOrOff, lowbeam::Error> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(DeviceOrOff(None));
    }
    Ok(DeviceOrOff(Some(text.parse()?)))
}

#[derive(Clone, clap::Args)]
pub struct PlacementArgs {
    #[command(flatten)]
    devices: DeviceArgs,
    /// The layers of each listed device, such as 20,12; the last may be left out [default: from the free memory]
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', action = clap::ArgAction::Set)]
    layers: Option<Vec<usize>>,
    /// Leave all routed experts of a MoE model in the host's memory, and cache none on the GPU [default: those that
    /// fit no GPU, with a cache]
    #[arg(long)]
    experts_on_cpu: bool,
    /// Cap every GPU (without one, the CPU), as in 8GB, or one device, as in cuda:1=8GB or cpu=16GB; can be repeated
    #[arg(long, value_name = "[DEVICE=]BYTES", value_delimiter = ',', value_parser = parse_memory_cap)]
    max_memory: Vec<MemoryCap>,
}

/// One value of `--max-memory`.
#[derive(Clone, Copy)]
struct MemoryCap {
    device: Device,
    bytes: u64,
}

fn parse_memory_cap(text: &str) -> Result<MemoryCap, String> {
    let (device, size) = text.split_once('=').unwrap_or(("auto", text));
    let device = device.parse::<Device>().map_err(|error| error.to_string())?;
    Ok(MemoryCap { device, bytes: parse_size(size)? })
}

impl PlacementArgs {
    /// Passes these options on to a builder.
    pub fn apply(&self, mut builder: ModelBuilder) -> ModelBuilder {
        for cap in &self.max_memory {
            builder = builder.max_memory(cap.device, cap.bytes as usize);
        }
        builder
            .devices(self.devices.device.clone())
            .experts_on_cpu(self.experts_on_cpu)
            .set_if_given(self.layers.clone(), ModelBuilder::layers)
            .set_if_given(self.devices.prefill_device.map(|choice| choice.0), ModelBuilder::prefill_device)
            .set_if_given(self.devices.wgpu_profile, ModelBuilder::wgpu_profile)
            .on_warning(|warning| tell(format!("warning: {warning}")))
    }
}
