//! The back end as the engine and the autotuner see it.

use crate::device::Device;
use crate::executor::WgpuExecutor;
use crate::memory::{room_after_gaps, upload_to_banks};
use crate::options::Options;
use crate::registry::shared_device;
use crate::report::Report;
use lowbeam_codec::Matrix;
use lowbeam_gpu::kernel::{Schedule, Spec, Target};
use lowbeam_gpu::tune::Tunable;
use lowbeam_gpu::{BlockWeights, Schedules, SlotBackend, SlotExecutor};
use lowbeam_plan::{Assistant, Backend, Capacity, Executor, MatmulPrecision, Plan, Result, RowCosts};
use std::ops::Range;
use std::sync::Arc;

/// What a model takes beside its weights and activations, such as its kernels' arguments.
const MODEL_OVERHEAD_BYTES: usize = 4 << 20;

/// A handle to a Vulkan, Metal or DirectX 12 device. All handles to one adapter share its [`Device`], and clones also
/// share their schedules.
#[derive(Clone)]
pub struct Wgpu {
    device: Arc<Device>,
    schedules: Arc<Schedules>,
    deterministic: bool,
}

impl Wgpu {
    pub fn new(options: Options) -> Result<Self> {
        let device = shared_device(options)?;
        let schedules = Schedules::of_device(device.capabilities.target, device.adapter.identity());
        Ok(Self { device, schedules: Arc::new(schedules), deterministic: options.deterministic })
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub fn report(&self) -> Report {
        Report::of(&self.device)
    }

    /// Names the GPU, its driver, the profile and the kernels that follow from those. It is the key for what is
    /// remembered of them.
    pub fn identity(&self) -> String {
        let capabilities = &self.device.capabilities;
        let matmul_path = capabilities.kernel_features().matmul_path();
        format!("{}{}, {matmul_path}", self.device.adapter.identity(), self.profile_note())
    }

    fn profile_note(&self) -> String {
        self.device.capabilities.profile.map_or(String::new(), |profile| format!(", profile {profile}"))
    }

    fn load(
        &self,
        plan: &Plan,
        capacity: Capacity,
        blocks: Option<&[Range<usize>]>,
    ) -> Result<(WgpuExecutor, Vec<BlockWeights>)> {
        WgpuExecutor::load(self.device.clone(), self.schedules.clone(), self.deterministic, plan, capacity, blocks)
    }
}

impl Backend for Wgpu {
    fn describe(&self) -> String {
        let features = self.device.capabilities.kernel_features();
        let subgroups = if features.subgroups { ", subgroups" } else { "" };
        let matrices = if features.cooperative_matrices.is_some() { ", cooperative matrices" } else { "" };
        let profile = self.profile_note();
        format!("wgpu:{} ({}{profile}{subgroups}{matrices})", self.device.ordinal, self.device.adapter)
    }

    fn preferred_rows(&self) -> usize {
        self.device.capabilities.preferred_rows
    }

    /// Some kernels have a workgroup for each choice of each token: an expert, or a head of latent attention. Steps
    /// are padded to a power of two.
    fn max_rows(&self, plan: &Plan) -> usize {
        let workgroups = self.device.raw.limits().max_compute_workgroups_per_dimension as usize;
        let choices = plan.nodes().iter().filter_map(|node| node.shape.choices).max().unwrap_or(1);
        1 << (workgroups / choices).max(1).ilog2()
    }

    fn matmul_precision(&self) -> MatmulPrecision {
        MatmulPrecision::F16
    }

    fn row_costs(&self) -> RowCosts {
        RowCosts { fixed: 0.4, per_row: 0.2 }
    }

    fn free_memory(&self, cap: Option<usize>) -> Option<usize> {
        let limits = [self.device.memory.free_for_model(), cap];
        let free_bytes = limits.into_iter().flatten().min()?;
        Some(room_after_gaps(&self.device, free_bytes).saturating_sub(MODEL_OVERHEAD_BYTES))
    }

    fn shares_host_memory(&self) -> bool {
        self.device.adapter.shares_host_memory()
    }

    fn weight_bytes(&self, matrix: &Matrix) -> usize {
        lowbeam_gpu::weight_bytes(matrix)
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        let (executor, _) = self.load(plan, capacity, None)?;
        Ok(Box::new(executor))
    }

    fn assist(&self, plan: &Plan, capacity: Capacity, blocks: &[Range<usize>]) -> Result<Assistant> {
        let (executor, block_weights) = self.load(plan, capacity, Some(blocks))?;
        let device = self.device.clone();
        let banks = executor.banks().clone();
        let stage = move |block: usize| {
            let copies: Vec<_> = block_weights[block].iter().map(|(address, bytes)| (*address, &bytes[..])).collect();
            upload_to_banks(&device, &banks, &copies)
        };
        Ok(Assistant { executor: Box::new(executor), stage: Box::new(stage) })
    }
}

impl SlotBackend for Wgpu {
    fn target(&self) -> Target {
        self.schedules.target
    }

    /// wgpu cannot pin memory, so the host first copies everything to staging memory.
    fn has_dma(&self) -> bool {
        false
    }

    fn compile_with_slots(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn SlotExecutor>> {
        let (executor, _) = self.load(plan, capacity, None)?;
        Ok(Box::new(executor))
    }
}

impl Tunable for Wgpu {
    fn schedules(&self) -> &Schedules {
        &self.schedules
    }

    fn precompile(&self, spec: &Spec, schedule: &Schedule) {
        // A kernel that fails here fails again in the step that needs it, which reports that.
        let _ = self.device.pipeline(spec, schedule);
    }
}
