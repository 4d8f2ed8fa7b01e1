//! One back end's kernels: the launches that a step needs with its settings, and the function for each.

use crate::driver::{Device, Function};
use crate::gpu::Gpu;
use lowbeam_gpu::kernel::{Schedule, Spec, Target, generate};
use lowbeam_gpu::{DeviceModel, GraphKey, Launch, Lowered, Precompiler, Schedules, StepAddresses, lower};
use lowbeam_plan::{Capacity, Result};
use rayon::prelude::*;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub struct Kernels {
    gpu: Arc<Gpu>,
    pub schedules: Schedules,
    deterministic: bool,
    compiled_count: AtomicUsize,
}

impl Kernels {
    pub fn new(gpu: Arc<Gpu>, schedules: Schedules, deterministic: bool) -> Self {
        Self { gpu, schedules, deterministic, compiled_count: AtomicUsize::new(0) }
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.gpu.device
    }

    pub fn target(&self) -> &Target {
        &self.schedules.target
    }

    /// The number of kernels that had to be compiled so far.
    pub fn compiled_count(&self) -> usize {
        self.compiled_count.load(Relaxed)
    }

    pub fn lower(&self, model: &DeviceModel, key: &GraphKey, addresses: StepAddresses) -> Result<Lowered> {
        lower(model, &self.schedules, self.deterministic, key, addresses)
    }

    pub fn function(&self, spec: &Spec, schedule: &Schedule) -> Result<Function> {
        let source = generate(spec, schedule, self.target());
        self.gpu.function(&source, schedule.shared_bytes(spec, self.target()), &self.compiled_count)
    }

    /// Starts to compile and load a model's kernels on other threads.
    pub fn precompile(self: &Arc<Self>, model: &DeviceModel, capacity: Capacity) -> Result<Precompiler> {
        let kernels = self.clone();
        let compile = move |spec: &Spec, schedule: &Schedule| drop(kernels.function(spec, schedule));
        Precompiler::start(model, &self.schedules, self.deterministic, capacity, compile)
    }

    /// Returns the function of each launch. Those that are missing are compiled in parallel.
    pub fn functions(&self, launches: &[Launch]) -> Result<Vec<Function>> {
        let kernels: Vec<_> = launches.iter().map(|launch| (&launch.spec, &launch.schedule)).collect();
        let distinct: HashSet<_> = kernels.iter().copied().collect();
        let functions: HashMap<_, _> = distinct
            .into_par_iter()
            .map(|(spec, schedule)| Ok(((spec, schedule), self.function(spec, schedule)?)))
            .collect::<Result<_>>()?;
        Ok(kernels.iter().map(|kernel| functions[kernel]).collect())
    }
}
