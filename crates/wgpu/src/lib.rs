//! The Vulkan, Metal and DirectX 12 back end. Internal to lowbeam.
//!
//! The launches of each size of step become a list of dispatches with their bind groups, and a step is one compute pass
//! over that list in one submission.

mod custom;
pub mod device;
mod executor;
mod memory;
mod program;

pub use device::{Adapter, adapters, may_have_gpu};

use device::Device;
use lowbeam_codec::Matrix;
use lowbeam_gpu::kernel::{Schedule, Spec, generate};
use lowbeam_gpu::{Schedules, tune::Tunable};
use lowbeam_plan::{Assistant, Backend, Capacity, Executor, Plan, Result};
use std::{ops::Range, sync::Arc};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The adapter's place in [`adapters`].
    pub ordinal: usize,
    /// A row's bits then depend on neither its batch nor its chunk.
    pub deterministic: bool,
    /// What to do without, although the adapter has it.
    pub without: Without,
    /// Lowers the most bytes of weights that one binding holds.
    pub bank_bytes: Option<usize>,
    /// Gives a software adapter the schedules of a real GPU, to test those.
    pub like_hardware: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Without {
    pub subgroups: bool,
    /// Cooperative matrices, and with them f16 arithmetic.
    pub matrices: bool,
    pub integer_dots: bool,
    /// Weights written straight into the device's memory, where the host shares it.
    pub mapping: bool,
}

#[derive(Clone)]
pub struct Wgpu {
    pub device: Arc<Device>,
    pub schedules: Arc<Schedules>,
    deterministic: bool,
}

impl Wgpu {
    pub fn new(options: Options) -> Result<Self> {
        let device = Arc::new(Device::open(&options)?);
        let info = &device.adapter.info;
        let identity = format!("{}, {} {}", device.adapter, info.driver, info.driver_info);
        Ok(Self {
            schedules: Arc::new(Schedules::of_device(device.target, identity)),
            device,
            deterministic: options.deterministic,
        })
    }
}

impl Tunable for Wgpu {
    fn schedules(&self) -> &Schedules {
        &self.schedules
    }

    fn precompile(&self, spec: &Spec, schedule: &Schedule) {
        let _ = self.device.pipeline(&generate(spec, schedule, &self.device.target));
    }
}

impl Backend for Wgpu {
    fn describe(&self) -> String {
        let features = self.device.target.wgsl_features().into_iter().flat_map(|wgsl| {
            [(wgsl.subgroups, ", subgroups"), (wgsl.cooperative_matrices.is_some(), ", cooperative matrices")]
        });
        let features: String = features.filter_map(|(used, name)| used.then_some(name)).collect();
        format!("wgpu:{} ({}{features})", self.device.ordinal, self.device.adapter)
    }

    fn preferred_rows(&self) -> usize {
        // A step's activations must fit one binding.
        if self.device.binding_bytes >= 1 << 30 { 512 } else { 128 }
    }

    fn matmul_precision(&self) -> lowbeam_plan::MatmulPrecision {
        lowbeam_plan::MatmulPrecision::F16
    }

    fn row_costs(&self) -> lowbeam_plan::RowCosts {
        lowbeam_plan::RowCosts { fixed: 0.4, per_row: 0.2 }
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        Ok(Box::new(executor::Machine::new(self.clone(), plan, capacity, None)?.0))
    }

    /// What other programs use is not known. Buffers are made with a little to spare.
    fn free_memory(&self, cap: Option<usize>) -> Option<usize> {
        let free = memory::own_bytes(&self.device).map(|bytes| bytes.saturating_sub(bytes / 16 + (768 << 20)));
        free.into_iter().chain(cap).min().map(|bytes| bytes.saturating_sub(4 << 20))
    }

    fn weight_bytes(&self, matrix: &Matrix) -> usize {
        lowbeam_gpu::weight_bytes(matrix)
    }

    fn assist(&self, plan: &Plan, capacity: Capacity, blocks: &[Range<usize>]) -> Result<Assistant> {
        let (machine, images) = executor::Machine::new(self.clone(), plan, capacity, Some(blocks))?;
        let (device, banks) = (self.device.clone(), machine.store.banks.clone());
        let stage = move |block: usize| memory::stage(&device, &banks, &images[block]);
        Ok(Assistant { executor: Box::new(machine), stage: Box::new(stage) })
    }
}
