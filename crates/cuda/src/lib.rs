//! The CUDA back end. Internal to lowbeam.
//!
//! The launches of each size of step are recorded as a graph and replayed. The driver and NVRTC are loaded at run time,
//! so building needs no toolkit.

mod driver;
mod executor;
mod memory;
mod modules;
mod nvrtc;

pub use nvrtc::Compiler;

use driver::{Device, Stream};
use lowbeam_codec::Matrix;
use lowbeam_gpu::kernel::{Cache, Schedule, Spec, Target};
use lowbeam_gpu::{Schedules, tune::Tunable};
use lowbeam_plan::{Assistant, Backend, Capacity, Executor, Plan, Remedy, Result, ensure};
use modules::Modules;
use std::{ops::Range, sync::Arc};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The device's number.
    pub ordinal: usize,
    /// A row's bits then depend on neither its batch nor its chunk.
    pub deterministic: bool,
    /// Uses the kernels, and no more than the shared memory, of this older compute capability: 75 or 80.
    pub level: Option<u32>,
}

#[derive(Clone)]
pub struct Cuda {
    modules: Arc<Modules>,
    schedules: Arc<Schedules>,
    deterministic: bool,
}

/// The devices that the driver offers: none if there is no driver, and one if it is too broken to say, so that opening
/// that one tells the user why.
pub fn device_count() -> usize {
    if driver::is_present() { driver::count().unwrap_or(1) } else { 0 }
}

impl Cuda {
    pub fn new(options: Options) -> Result<Self> {
        let device = Arc::new(Device::open(options.ordinal)?);
        let (name, capability) = (&device.name, device.capability);
        ensure!(
            capability >= 75,
            [Remedy::UseCpu],
            "{name} is older than compute capability 7.5, which the kernels need"
        );
        // Later generations have dropped Hopper's `wgmma`.
        let own = if capability == 90 { 90 } else { capability.min(80) };
        let level = options.level.unwrap_or(own);
        ensure!([75, 80, 90].contains(&level) && level <= own, "{name} cannot run the kernels of level {level}");
        let shared_bytes = match level {
            _ if level == own => device.shared_bytes,
            75 => 64 << 10,
            _ => 99 << 10,
        };
        let target = Target::cuda(level, device.multiprocessors, shared_bytes);
        let compiler = Compiler::find(Some(device.driver_major))?;
        let identity =
            format!("{name}, CUDA {}.{}, NVRTC {:?}", device.driver_major, device.driver_minor, compiler.version);
        let modules = Modules::new(compiler, Cache::of_user(), device);
        Ok(Self {
            modules: Arc::new(modules),
            schedules: Arc::new(Schedules::of_device(target, identity)),
            deterministic: options.deterministic,
        })
    }

    /// The kernels that were compiled, and not found in the cache, so far.
    pub fn compiled(&self) -> usize {
        self.modules.compiled()
    }
}

impl Tunable for Cuda {
    fn schedules(&self) -> &Schedules {
        &self.schedules
    }

    fn precompile(&self, spec: &Spec, schedule: &Schedule) {
        let _ = self.modules.functions(&[(spec, schedule)], &self.schedules.target);
    }
}

impl Backend for Cuda {
    fn describe(&self) -> String {
        let (device, level) = (&self.modules.device, self.schedules.target.sm_arch().unwrap_or_default());
        format!("cuda:{} ({}, kernels for {}.{})", device.ordinal, device.name, level / 10, level % 10)
    }

    fn preferred_rows(&self) -> usize {
        2048
    }

    fn row_costs(&self) -> lowbeam_plan::RowCosts {
        lowbeam_plan::RowCosts { fixed: 0.25, per_row: 0.02 }
    }

    /// Dense f16 products at the boost clock, which is more than a card sustains within its power limit.
    fn peak_flops(&self) -> Option<f64> {
        let device = &self.modules.device;
        let each_cycle = match device.capability {
            75 | 86 | 89 => 1024.0,
            80 => 2048.0,
            90 => 4096.0,
            _ => return None,
        };
        Some(each_cycle * device.multiprocessors as f64 * device.hertz)
    }

    fn matmul_precision(&self) -> lowbeam_plan::MatmulPrecision {
        lowbeam_plan::MatmulPrecision::F16
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        Ok(Box::new(executor::Machine::new(self.clone(), plan, capacity, None)?.0))
    }

    fn free_memory(&self, cap: Option<usize>) -> Option<usize> {
        let device = &self.modules.device;
        let memory = device.enter().and_then(|()| device.memory()).ok();
        let free = memory.map(|(free, total)| free.saturating_sub(executor::PROGRAM_BYTES + total / 50));
        // The model, the pages and the states may each leave a block nearly empty.
        free.into_iter().chain(cap).min().map(|bytes| bytes.saturating_sub(3 * memory::BLOCK_BYTES))
    }

    fn weight_bytes(&self, matrix: &Matrix) -> usize {
        lowbeam_gpu::weight_bytes(matrix)
    }

    /// The weights travel on a stream of their own.
    fn assist(&self, plan: &Plan, capacity: Capacity, blocks: &[Range<usize>]) -> Result<Assistant> {
        let (machine, images) = executor::Machine::new(self.clone(), plan, capacity, Some(blocks))?;
        let (device, stream) = (self.modules.device.clone(), Stream::new(&self.modules.device)?);
        let stage = move |block: usize| {
            device.enter()?;
            images[block].iter().try_for_each(|(address, bytes)| stream.upload(*address, bytes))?;
            stream.finish()
        };
        Ok(Assistant { executor: Box::new(machine), stage: Box::new(stage) })
    }
}
