//! A back end that runs the CUDA kernels on the host, to test them where there is no GPU.
//!
//! The packing, the lowering, the schedules and the kernels' source are the real ones. The system's C++ compiler
//! compiles that source against headers that imitate a GPU, and device addresses are the host's own.
//!
//! | File | Job |
//! | --- | --- |
//! | `compiler.rs` | compiles, loads and launches a kernel |
//! | `ptx.rs`, `ptx.h` | inline PTX, as calls of one function for each instruction |
//! | `intrinsics.h` | CUDA's keywords, vectors and built-in functions |
//! | `block.cpp` | threads as fibers, with their barriers, shared memory and asynchronous copies |
//! | `tensor_cores.cpp` | `mma` and `wgmma` |
//!
//! It cannot show a fault of NVRTC or of the driver, a race between blocks or between launches, or any speed.

mod compiler;
mod ptx;

use compiler::{Kernel, Runtime};
use lowbeam_gpu::kernel::{Schedule, Spec, Target, generate};
use lowbeam_gpu::{
    DeviceMemory, DeviceModel, GraphKey, Launch, Schedules, StepAddresses, StepLog, lower, write_batch_metadata,
};
use lowbeam_plan::{
    Backend, CacheKind, Capacity, Error, Executor, MatmulPrecision, NgramLookups, Plan, Result, Skill, Step, StepCheck,
    Ticket, Value,
};
use std::collections::HashMap;
use std::sync::LazyLock;
use std::{ptr, slice};

static RUNTIME: LazyLock<Option<Runtime>> = LazyLock::new(|| Runtime::can_be_built().then(|| Runtime::new().unwrap()));

const STAND_IN_ROWS: usize = 512;

#[derive(Clone, Copy)]
pub struct Emulator {
    runtime: &'static Runtime,
    target: Target,
    deterministic: bool,
    /// Whether every step runs in a bucket of [`STAND_IN_ROWS`], as while its own kernels are being compiled.
    uses_stand_ins: bool,
}

impl Emulator {
    /// Gives `None` if there is no C++ compiler that can build it.
    pub fn new(target: Target) -> Option<Self> {
        Some(Self { runtime: RUNTIME.as_ref()?, target, deterministic: false, uses_stand_ins: false })
    }

    pub fn deterministic(self) -> Self {
        Self { deterministic: true, ..self }
    }

    pub fn with_stand_ins(self) -> Self {
        Self { uses_stand_ins: true, ..self }
    }
}

impl Backend for Emulator {
    fn describe(&self) -> String {
        "the CUDA emulator".into()
    }

    fn preferred_rows(&self) -> usize {
        2048
    }

    fn matmul_precision(&self) -> MatmulPrecision {
        MatmulPrecision::F16
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        let mut memory = Memory::default();
        Ok(Box::new(EmulatedExecutor {
            emulator: *self,
            schedules: Schedules::new(self.target),
            model: DeviceModel::load(plan, capacity, &self.target, &mut memory)?,
            memory,
            cache_items: HashMap::new(),
            kernels: HashMap::new(),
            ngrams: NgramLookups::new(plan)?,
            check: StepCheck::new(plan, capacity).with_sampling(),
            log: StepLog::default(),
            sampled_tokens: Default::default(),
        }))
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(256))]
struct AlignedBytes([u8; 256]);

/// Allocations that are only ever reached through their addresses.
#[derive(Default)]
struct Memory(Vec<Vec<AlignedBytes>>);

impl DeviceMemory for Memory {
    fn zeroed(&mut self, bytes: usize) -> Result<u64> {
        let mut allocation = vec![AlignedBytes([0; 256]); bytes.div_ceil(256).max(1)];
        let address = allocation.as_mut_ptr() as u64;
        self.0.push(allocation);
        Ok(address)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        let address = self.zeroed(bytes.len())?;
        // SAFETY: the new allocation has at least so many bytes.
        unsafe { ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()) };
        Ok(address)
    }
}

struct EmulatedExecutor {
    emulator: Emulator,
    schedules: Schedules,
    model: DeviceModel,
    memory: Memory,
    /// The address of each page and slot that a step has named, by its kind and number.
    cache_items: HashMap<(usize, u32), u64>,
    kernels: HashMap<(Spec, Schedule), Kernel>,
    ngrams: NgramLookups,
    check: StepCheck,
    log: StepLog,
    /// The sampled tokens of the last two steps, by the parity of their tickets.
    sampled_tokens: [Vec<u32>; 2],
}

impl EmulatedExecutor {
    fn key_of(&self, step: &Step) -> GraphKey {
        let key = GraphKey::of(step, &self.model, &self.emulator.target);
        if !self.emulator.uses_stand_ins {
            return key;
        }
        let rows = STAND_IN_ROWS;
        let capacity = Capacity { rows, outputs: rows, context: 0, pages: 0, window_pages: 0, slots: 0 };
        GraphKey::essential(&self.model, capacity)[1..].iter().find_map(|larger| key.within(larger)).unwrap_or(key)
    }

    /// Copies the step's recurrent states, and returns its batch metadata.
    fn prepare(&mut self, step: &Step, key: Option<&GraphKey>) -> Result<Vec<u32>> {
        let mut locate = |kind: CacheKind, number: u32| {
            let allocate = || self.memory.zeroed(self.model.cache_bytes[kind as usize]).unwrap();
            Ok::<u64, Error>(*self.cache_items.entry((kind as usize, number)).or_insert_with(allocate))
        };
        let slot_bytes = self.model.cache_bytes[CacheKind::Slot as usize];
        for &(from, to) in &step.state_copies {
            let source = locate(CacheKind::Slot, from)?;
            let destination = locate(CacheKind::Slot, to)?;
            // SAFETY: both slots were allocated with this size.
            unsafe { ptr::copy(source as *const u8, destination as *mut u8, slot_bytes) };
        }
        let mut metadata = Vec::new();
        if let Some(key) = key {
            write_batch_metadata(step, key, &self.model, locate, &mut metadata)?;
        }
        Ok(metadata)
    }

    fn run(&mut self, key: &GraphKey, metadata: &[u32]) -> Result<()> {
        let lower = |addresses| lower(&self.model, &self.schedules, self.emulator.deterministic, key, addresses);
        let mut step_memory = Memory::default();
        let metadata = step_memory.upload(bytemuck::cast_slice(metadata))?;
        let mut addresses = StepAddresses { metadata, ..StepAddresses::default() };
        for (kind, bytes) in lower(StepAddresses::default())?.scratch_bytes {
            addresses.scratch.insert(kind, step_memory.zeroed(bytes)?);
        }
        for launch in lower(addresses)?.launches {
            self.launch(&launch).map_err(|error| Error::new(format!("{}: {error}", launch.name)))?;
        }
        Ok(())
    }

    fn launch(&mut self, Launch { spec, schedule, grid, args, .. }: &Launch) -> Result<()> {
        let Emulator { runtime, target, .. } = self.emulator;
        let key = (spec.clone(), schedule.clone());
        if !self.kernels.contains_key(&key) {
            self.kernels.insert(key.clone(), runtime.compile(&generate(spec, schedule, &target))?);
        }
        let shared_bytes = schedule.shared_bytes(spec, &target);
        // SAFETY: lowering made the arguments for this kernel, from the addresses of live allocations.
        unsafe { runtime.launch(&self.kernels[&key], args, *grid, schedule.threads, shared_bytes) }
    }
}

impl Executor for EmulatedExecutor {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.check.check(step)?;
        let key = (!step.tokens.is_empty()).then(|| self.key_of(step));
        let metadata = self.prepare(step, key.as_ref())?;
        self.ngrams.run(step, &self.sampled_tokens[self.log.ended_steps as usize % 2], |value, numbers| {
            let address = self.model.checked_address(value, numbers.len())?;
            // SAFETY: the value's buffer has room for so many numbers.
            unsafe { ptr::copy(numbers.as_ptr(), address as *mut f32, numbers.len()) };
            Ok(())
        })?;
        if let Some(key) = key {
            self.run(&key, &metadata)?;
        }
        if step.ends() {
            self.log.end(step);
            // SAFETY: the model has room for a token for each output.
            let tokens = unsafe { slice::from_raw_parts(self.model.sampled_tokens as *const u32, step.samples.len()) };
            self.sampled_tokens[self.log.ended_steps as usize % 2] = tokens.to_vec();
        }
        Ok(Ticket(self.log.ended_steps))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        let (address, len) = self.log.logits(&self.model, self.log.outputs(ticket)?)?;
        // SAFETY: the logits lie in one of the model's buffers, which nothing writes while `self` is borrowed.
        Ok(unsafe { slice::from_raw_parts(address as *const f32, len) })
    }

    fn samples_tokens(&self) -> bool {
        true
    }

    fn wait_for_samples(&mut self, ticket: Ticket) -> Result<&[u32]> {
        Ok(&self.sampled_tokens[self.log.sample_buffer(ticket)?])
    }

    fn write(&mut self, value: Value, numbers: &[f32]) -> Result<()> {
        let address = self.model.checked_address(value, numbers.len())?;
        // SAFETY: the value's buffer has room for so many numbers.
        unsafe { ptr::copy(numbers.as_ptr(), address as *mut f32, numbers.len()) };
        Ok(())
    }

    fn read(&mut self, value: Value, numbers: &mut [f32]) -> Result<()> {
        let address = self.model.checked_address(value, numbers.len())?;
        // SAFETY: the value's buffer has so many numbers.
        unsafe { ptr::copy(address as *const f32, numbers.as_mut_ptr(), numbers.len()) };
        Ok(())
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        self.model.remove_skill(slot);
        if let Some(skill) = skill {
            self.model.add_skill(slot, skill, &self.emulator.target, &mut self.memory)?;
        }
        self.check.set_skill(slot, skill.is_some()).map(drop)
    }
}
