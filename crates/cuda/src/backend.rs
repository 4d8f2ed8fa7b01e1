//! The back end: opens a GPU, chooses the SM architecture of its kernels, and compiles plans to executors.

use crate::architecture::{least_shared_bytes, runnable_sets};
use crate::driver::{self, Device, Stream};
use crate::executor::CudaExecutor;
use crate::gpu::Gpu;
use crate::kernels::Kernels;
use crate::memory::{self, BLOCK_BYTES};
use crate::report::{Report, dotted};
use lowbeam_codec::Matrix;
use lowbeam_gpu::kernel::{Schedule, Spec, Target};
use lowbeam_gpu::{Schedules, SlotBackend, SlotExecutor, tune::Tunable};
use lowbeam_plan::{Assistant, Backend, Capacity, Executor, MatmulPrecision, Plan, Result, RowCosts, ensure};
use std::{ops::Range, sync::Arc};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The device's number.
    pub ordinal: usize,
    /// Whether a row's bits must depend on neither its batch nor the prefill batch size.
    pub deterministic: bool,
    /// Uses the kernels, and no more than the shared memory, of this other SM architecture: 75, 80 or 100.
    pub sm_arch: Option<u32>,
}

/// A CUDA GPU as a back end. Clones share their schedules and their count of compiled kernels.
#[derive(Clone)]
pub struct Cuda {
    kernels: Arc<Kernels>,
    sm_arch: u32,
}

/// The number of devices that the driver offers, or 0 if there is no driver. A driver that is too broken to say counts
/// as one device, so that opening it tells the user what is wrong.
pub fn device_count() -> usize {
    if driver::is_present() { driver::device_count().unwrap_or(1) } else { 0 }
}

impl Cuda {
    pub fn new(options: Options) -> Result<Self> {
        let gpu = Gpu::shared(options.ordinal)?;
        let device = &gpu.device;
        let runnable = runnable_sets(device.capability);
        let native_arch = runnable[runnable.len() - 1];
        let sm_arch = options.sm_arch.unwrap_or(native_arch);
        ensure!(
            runnable.contains(&sm_arch),
            "{} cannot run the kernels of SM architecture {sm_arch}: choose one of {runnable:?}",
            device.name
        );
        let shared_bytes = if sm_arch == native_arch { device.shared_bytes } else { least_shared_bytes(sm_arch) };
        let target = Target::cuda(sm_arch, device.multiprocessors, shared_bytes);
        let schedules = Schedules::of_device(target, gpu.identity());
        Ok(Self { kernels: Arc::new(Kernels::new(gpu, schedules, options.deterministic)), sm_arch })
    }

    /// The number of kernels that this back end has had to compile so far, because no cache had them.
    pub fn compiled(&self) -> usize {
        self.kernels.compiled_count()
    }

    /// Names the card, its driver, NVRTC and the set of kernels: all that a remembered result depends on.
    pub fn identity(&self) -> String {
        format!("{}, kernels for {}", self.kernels.gpu().identity(), dotted(self.sm_arch))
    }

    pub fn report(&self) -> Report {
        Report::new(&self.kernels, self.sm_arch)
    }

    /// Every matmul kernel is written for tensor cores. A card without them gets right results, but slowly, and is
    /// better served through Vulkan.
    pub fn has_tensor_cores(&self) -> bool {
        self.device().has_tensor_cores()
    }

    fn device(&self) -> &Arc<Device> {
        self.kernels.device()
    }
}

impl Tunable for Cuda {
    fn schedules(&self) -> &Schedules {
        &self.kernels.schedules
    }

    fn precompile(&self, spec: &Spec, schedule: &Schedule) {
        // A kernel that fails here fails again in the step that needs it, which reports that.
        let _ = self.kernels.function(spec, schedule);
    }
}

impl SlotBackend for Cuda {
    fn target(&self) -> Target {
        *self.kernels.target()
    }

    fn has_dma(&self) -> bool {
        true
    }

    fn compile_with_slots(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn SlotExecutor>> {
        let (executor, _) = CudaExecutor::new(self.kernels.clone(), plan, capacity, None)?;
        Ok(Box::new(executor))
    }
}

impl Backend for Cuda {
    fn describe(&self) -> String {
        let device = self.device();
        let caveat = if self.has_tensor_cores() { "" } else { ", no tensor cores" };
        format!("cuda:{} ({}, kernels for {}{caveat})", device.ordinal, device.name, dotted(self.sm_arch))
    }

    /// Without tensor cores, a larger step would be no more efficient, and would hold up the display for seconds.
    fn preferred_rows(&self) -> usize {
        if self.has_tensor_cores() { 2048 } else { 256 }
    }

    fn row_costs(&self) -> RowCosts {
        RowCosts { fixed: 0.25, per_row: 0.02 }
    }

    /// This is for dense f16 matmuls at the boost clock, which is more than a card sustains within its power limit.
    fn peak_flops(&self) -> Option<f64> {
        let device = self.device();
        let flops_per_sm_cycle = match device.capability {
            _ if !self.has_tensor_cores() => return None,
            75 | 86 | 89 => 1024.0,
            80 => 2048.0,
            90 => 4096.0,
            _ => return None,
        };
        Some(flops_per_sm_cycle * device.multiprocessors as f64 * device.clock_hertz)
    }

    fn matmul_precision(&self) -> MatmulPrecision {
        MatmulPrecision::F16
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        let (executor, _) = CudaExecutor::new(self.kernels.clone(), plan, capacity, None)?;
        Ok(Box::new(executor))
    }

    fn free_memory(&self, cap: Option<usize>) -> Option<usize> {
        let device = self.device();
        let usage = device.make_current().and_then(|()| device.memory()).ok();
        let usable = usage.map(|usage| usage.free.saturating_sub(memory::headroom(usage)));
        let capped = usable.into_iter().chain(cap).min()?;
        // The weights, the KV cache and the recurrent states may each leave a block nearly empty.
        Some(capped.saturating_sub(3 * BLOCK_BYTES))
    }

    fn shares_host_memory(&self) -> bool {
        self.device().is_integrated
    }

    fn weight_bytes(&self, matrix: &Matrix) -> usize {
        lowbeam_gpu::weight_bytes(matrix)
    }

    /// The weights travel on a stream of their own, so that one block's upload overlaps another's work.
    fn assist(&self, plan: &Plan, capacity: Capacity, blocks: &[Range<usize>]) -> Result<Assistant> {
        let (executor, block_weights) = CudaExecutor::new(self.kernels.clone(), plan, capacity, Some(blocks))?;
        let device = self.device().clone();
        let stream = Stream::new(&device)?;
        let stage = move |block: usize| {
            device.make_current()?;
            for (address, bytes) in &block_weights[block] {
                stream.upload(*address, bytes)?;
            }
            stream.synchronize()
        };
        Ok(Assistant { executor: Box::new(executor), stage: Box::new(stage) })
    }
}
