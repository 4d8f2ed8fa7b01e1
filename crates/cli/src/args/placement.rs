//! The options that choose devices.

use lowbeam::{Device, ModelBuilder};

#[derive(Clone, clap::Args)]
pub struct Devices {
    /// auto, cpu, reference, cuda[:N] or wgpu[:N]; or a list, such as cuda:0,cuda:1,cpu, to split a model by layers
    #[arg(long, default_value = "auto", value_delimiter = ',', action = clap::ArgAction::Set)]
    pub device: Vec<Device>,
    /// A second device for the products of prompts: off, auto, cuda[:N], wgpu[:N], or ane, which has not yet run on Apple
    /// hardware [default: auto with --device auto, or else off]
    #[arg(long, value_name = "DEVICE", value_parser = prefill)]
    pub prefill_device: Option<Prefill>,
}

#[derive(Clone, Copy)]
pub struct Prefill(pub Option<Device>);

fn prefill(text: &str) -> Result<Prefill, lowbeam::Error> {
    (!text.eq_ignore_ascii_case("off")).then(|| text.parse()).transpose().map(Prefill)
}

#[derive(Clone, clap::Args)]
pub struct Placement {
    #[command(flatten)]
    devices: Devices,
    /// The layers of each listed device, such as 20,12; the last may be left out [default: from the free memory]
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', action = clap::ArgAction::Set)]
    layers: Option<Vec<usize>>,
    /// Leave all routed experts on the CPU [default: those that fit no GPU]
    #[arg(long)]
    experts_on_cpu: bool,
    /// Cap every GPU (without one, the CPU), as in 8GB, or one device, as in cuda:1=8GB or cpu=16GB; can be repeated
    #[arg(long, value_name = "[DEVICE=]BYTES", value_delimiter = ',', value_parser = cap)]
    max_memory: Vec<(Device, u64)>,
}

fn cap(text: &str) -> Result<(Device, u64), String> {
    let (device, bytes) = text.split_once('=').unwrap_or(("auto", text));
    Ok((device.parse().map_err(|error: lowbeam::Error| error.to_string())?, crate::convert::size(bytes)?))
}

impl Placement {
    pub fn apply(&self, builder: ModelBuilder) -> ModelBuilder {
        let builder = builder.devices(self.devices.device.clone()).experts_on_cpu(self.experts_on_cpu);
        let builder = crate::load::set(builder, self.layers.clone(), ModelBuilder::layers);
        let builder =
            crate::load::set(builder, self.devices.prefill_device.map(|own| own.0), ModelBuilder::prefill_device);
        let cap = |builder: ModelBuilder, &(device, bytes): &(Device, u64)| builder.max_memory(device, bytes as usize);
        self.max_memory
            .iter()
            .fold(builder, cap)
            .on_warning(|warning| crate::output::tell(format!("warning: {warning}")))
    }
}
