//! A model on a GPU: its weights, its KV cache and recurrent states, and the stream on which its steps run.

use crate::bandwidth;
use crate::driver::{Allocation, MemoryUsage, PinnedBuffer, PinnedMemory, StagingMemory, Stream};
use crate::graphs::Graphs;
use crate::kernels::Kernels;
use crate::memory::{self, Arena, BLOCK_BYTES, GRANULE_BYTES, Pool, SMALLER_STEP};
use lowbeam_gpu::{
    BlockWeights, DeviceCopy, DeviceModel, GraphKey, HostBytes, Precompiler, Profiler, SMALLER_MODEL, SlotExecutor,
    StepAddresses, StepLog, write_batch_metadata,
};
use lowbeam_plan::{
    CacheKind, CacheMemory, Capacity, Executor, Interval, NgramLookups, Plan, Result, Skill, Step, StepCheck, Ticket,
    Value, host_cache_room,
};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

/// This much is held back for the graphs and kernels of later steps, in case another program fills the device.
const RESERVE_BYTES: usize = 128 << 20;

pub struct CudaExecutor {
    kernels: Arc<Kernels>,
    precompiler: Precompiler,
    stream: Stream,
    /// This copies experts while `stream` runs.
    copy_stream: Stream,
    model: DeviceModel,
    ngrams: NgramLookups,
    check: StepCheck,
    /// What a cap on the memory leaves for the KV cache and the recurrent states.
    cache_budget: usize,
    /// A pool for each [`CacheKind`].
    pools: [Pool; 3],
    /// The [`RESERVE_BYTES`]. They are taken before the KV cache grows, and given up when a step finds no memory.
    reserve: Option<Allocation>,
    graphs: Graphs,
    /// The batch metadata of the last step, on the host.
    metadata: Vec<u32>,
    /// The sampled tokens of the last two steps, by the parity of their tickets.
    sampled_tokens: [PinnedBuffer; 2],
    /// The rows of logits that were last asked for. They are pinned, which makes their copy several times as fast.
    logits: StagingMemory,
    log: StepLog,
    /// The memory of `model`, which knows it only by address.
    _model_memory: Vec<Allocation>,
    /// The memory of each skill, by its slot.
    skill_memory: HashMap<u32, Vec<Allocation>>,
    /// The host's memory of offloaded experts, which queued copies read.
    pinned_experts: Vec<PinnedMemory>,
}

impl CudaExecutor {
    /// Loads a plan. With `blocks`, it also returns the weights of each block, which are not yet on the device.
    pub fn new(
        kernels: Arc<Kernels>,
        plan: &Plan,
        capacity: Capacity,
        blocks: Option<&[Range<usize>]>,
    ) -> Result<(Self, Vec<BlockWeights>)> {
        let device = kernels.device();
        device.make_current()?;
        let stream = Stream::new(device)?;
        // Packing takes long, so a model that cannot fit is refused first.
        let min_weight_bytes = if blocks.is_none() { min_weight_bytes(plan) } else { 0 };
        plan.memory_left_after(min_weight_bytes)?;
        if min_weight_bytes > device.memory()?.free {
            return Err(device.out_of_memory(min_weight_bytes, "the weights", SMALLER_MODEL));
        }

        let mut arena = Arena::new(&stream, BLOCK_BYTES);
        let (model, block_weights) = DeviceModel::load_staged(plan, capacity, kernels.target(), &mut arena, blocks)?;
        let used_bytes = arena.used_bytes;
        tracing::debug!("allocated {} MB on the device", used_bytes / 1_000_000);
        let precompiler = kernels.precompile(&model, capacity)?;
        let largest_steps = GraphKey::largest(&model, capacity);
        let scratch_bytes = Graphs::scratch_bytes_for(&kernels, &model, &largest_steps)?;
        let allocations = arena.finish(plan)?;
        precompiler.wait_for_essentials();
        // Loading one step's kernels shows that NVRTC, the driver and the card work together.
        kernels.functions(&kernels.lower(&model, &largest_steps[0], StepAddresses::default())?.launches)?;
        let executor = Self {
            cache_budget: plan.memory_left_after(used_bytes + scratch_bytes)?,
            ngrams: NgramLookups::new(plan)?,
            check: StepCheck::new(plan, capacity).with_sampling(),
            pools: model.cache_bytes.map(Pool::new),
            reserve: None,
            graphs: Graphs::new(kernels.clone(), &stream, scratch_bytes)?,
            metadata: Vec::new(),
            sampled_tokens: [
                PinnedBuffer::new(device, capacity.outputs)?,
                PinnedBuffer::new(device, capacity.outputs)?,
            ],
            copy_stream: Stream::new(device)?,
            logits: StagingMemory::new(device, 0)?,
            log: StepLog::default(),
            kernels,
            precompiler,
            stream,
            model,
            _model_memory: allocations,
            skill_memory: HashMap::new(),
            pinned_experts: Vec::new(),
        };
        Ok((executor, block_weights))
    }

    fn make_current(&self) -> Result<()> {
        self.kernels.device().make_current()
    }

    /// Writes the step's batch metadata, and makes any pages, slots and graph that it lacks. It launches nothing, so it
    /// can be tried again.
    fn prepare(&mut self, step: &Step, key: &GraphKey) -> Result<()> {
        self.graphs.clear_if_outdated(&self.stream)?;
        let locate = |kind: CacheKind, number| self.pools[kind as usize].address(number, &self.stream);
        write_batch_metadata(step, key, &self.model, locate, &mut self.metadata)?;
        self.graphs.reserve_metadata(&self.stream, size_of_val(self.metadata.as_slice()))?;
        self.graphs.record(&self.stream, &self.model, key, self.log.profiler.is_some())
    }

    /// Prepares a step. If that fails, it gives up the reserve and tries once more.
    fn prepare_using_reserve(&mut self, step: &Step, key: &GraphKey) -> Result<()> {
        match self.prepare(step, key) {
            Err(_) if self.reserve.is_some() => {
                self.reserve = None;
                self.prepare(step, key)
            }
            result => result,
        }
    }

    fn copy_states(&mut self, step: &Step) -> Result<()> {
        let slots = &mut self.pools[CacheKind::Slot as usize];
        if slots.item_bytes == 0 {
            return Ok(());
        }
        // The copies cannot be repeated, so all their memory is found before the first.
        for &(from, to) in &step.state_copies {
            slots.address(from, &self.stream)?;
            slots.address(to, &self.stream)?;
        }
        for &(from, to) in &step.state_copies {
            let source = slots.address(from, &self.stream)?;
            let destination = slots.address(to, &self.stream)?;
            self.stream.copy(source, destination, slots.item_bytes)?;
        }
        Ok(())
    }

    /// Uploads the step's n-gram embeddings. The host hashes their tokens, so it waits for any that are being sampled.
    fn look_up_ngrams(&mut self, step: &Step) -> Result<()> {
        let last_samples = &mut self.sampled_tokens[self.log.ended_steps as usize % 2];
        let sampled = if self.ngrams.needs_samples(step) { last_samples.wait()? } else { &[] };
        self.ngrams.run(step, sampled, |value, numbers| {
            self.stream.upload(self.model.address(value), bytemuck::cast_slice(numbers))
        })
    }

    /// The bytes to which the KV cache and the recurrent states may grow.
    fn cache_room(&self, usage: MemoryUsage) -> usize {
        // The scratch memory may have to grow, and each pool may leave a block nearly empty.
        let used_pools = self.pools.iter().filter(|pool| pool.item_bytes > 0).count();
        let later_bytes = self.graphs.scratch_bytes() + used_pools * BLOCK_BYTES;
        // Those are guesses, so they never take more than three quarters.
        let within_cap = self.cache_budget.saturating_sub(later_bytes).max(self.cache_budget / 4);
        let within_device = usage.free.saturating_sub(memory::headroom(usage) + later_bytes).max(usage.free / 4);
        // Unified memory must also serve the host's other programs.
        let within_host = if self.kernels.device().is_integrated { host_cache_room(later_bytes) } else { None };
        within_device.min(within_cap).min(within_host.unwrap_or(usize::MAX))
    }
}

/// A lower bound on what a plan's weights take on the device, where f32 becomes f16.
fn min_weight_bytes(plan: &Plan) -> usize {
    plan.resident_weights().map(|(_, matrix)| matrix.stored_bytes().min(2 * matrix.rows() * matrix.cols())).sum()
}

impl Executor for CudaExecutor {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.check.check(step)?;
        self.make_current()?;
        if step.tokens.is_empty() {
            self.copy_states(step)?;
            self.look_up_ngrams(step)?;
        } else {
            let key = GraphKey::of(step, &self.model, self.kernels.target());
            let key = self.precompiler.ready_key(key, &self.model, &self.kernels.schedules);
            self.prepare_using_reserve(step, &key)?;
            self.copy_states(step)?;
            self.look_up_ngrams(step)?;
            self.graphs.replay(&self.stream, &key, &self.metadata, self.log.profiler.as_mut())?;
        }
        if step.ends() {
            self.log.end(step);
            let buffer = &mut self.sampled_tokens[self.log.ended_steps as usize % 2];
            self.stream.start_download(self.model.sampled_tokens, step.samples.len(), buffer)?;
        }
        Ok(Ticket(self.log.ended_steps))
    }

    fn write(&mut self, value: Value, numbers: &[f32]) -> Result<()> {
        self.make_current()?;
        self.stream.upload(self.model.checked_address(value, numbers.len())?, bytemuck::cast_slice(numbers))
    }

    fn read(&mut self, value: Value, numbers: &mut [f32]) -> Result<()> {
        self.make_current()?;
        self.stream.download(self.model.checked_address(value, numbers.len())?, numbers)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        self.logits_of(self.log.outputs(ticket)?)
    }

    fn logits_of(&mut self, outputs: Range<usize>) -> Result<&[f32]> {
        let (address, len) = self.log.logits(&self.model, outputs)?;
        self.make_current()?;
        let bytes = len * size_of::<f32>();
        if bytes > self.logits.len() {
            self.logits = StagingMemory::new(self.kernels.device(), bytes.next_power_of_two())?;
        }
        self.stream.download(address, &mut self.logits[..bytes])?;
        Ok(bytemuck::cast_slice(&self.logits[..bytes]))
    }

    fn cache_memory(&self) -> CacheMemory {
        let [page, window_page, slot] = self.pools.each_ref().map(Pool::item_cost);
        let usage = self.make_current().and_then(|()| self.kernels.device().memory()).ok();
        CacheMemory { page, window_page, slot, room: usage.map(|usage| self.cache_room(usage)) }
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        self.make_current()?;
        if self.reserve.is_none() {
            self.reserve = self.stream.allocate(RESERVE_BYTES, "later steps", SMALLER_STEP).ok();
        }
        let pool = &mut self.pools[kind as usize];
        if pool.item_bytes > 0 {
            pool.address(number, &self.stream)?;
        }
        Ok(())
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        self.check.set_skill(slot, false)?;
        self.make_current()?;
        // A running step may still read the old skill's memory.
        self.stream.synchronize()?;
        let graphs_are_outdated = self.model.remove_skill(slot);
        if graphs_are_outdated {
            self.graphs.clear_those_with_skills(&self.stream)?;
        }
        self.skill_memory.remove(&slot);
        let Some(skill) = skill else { return Ok(()) };

        let mut arena = Arena::new(&self.stream, GRANULE_BYTES);
        let graphs_are_outdated = self.model.add_skill(slot, skill, self.kernels.target(), &mut arena)?;
        let allocations = arena.finish(skill.plan()).inspect_err(|_| {
            self.model.remove_skill(slot);
        })?;
        self.skill_memory.insert(slot, allocations);
        if graphs_are_outdated {
            self.graphs.clear_those_with_skills(&self.stream)?;
        }
        self.check.set_skill(slot, true)?;
        Ok(())
    }

    fn samples_tokens(&self) -> bool {
        true
    }

    fn wait_for_samples(&mut self, ticket: Ticket) -> Result<&[u32]> {
        self.make_current()?;
        self.sampled_tokens[self.log.sample_buffer(ticket)?].wait()
    }

    fn measure_bandwidth(&mut self) -> Option<f64> {
        bandwidth::measure(&self.kernels, &self.stream).ok()
    }

    /// Whether the kernels write timestamps is part of a graph, so the graphs are recorded again before and after.
    fn start_profile(&mut self) -> Result<()> {
        self.make_current()?;
        self.log.profiler = Some(Profiler::default());
        self.graphs.clear(&self.stream)
    }

    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        self.make_current()?;
        self.graphs.clear(&self.stream)?;
        Ok(self.log.take_profile())
    }
}

impl SlotExecutor for CudaExecutor {
    fn model(&self) -> &DeviceModel {
        &self.model
    }

    fn pin(&mut self, memory: HostBytes) -> Result<()> {
        self.make_current()?;
        self.pinned_experts.extend(PinnedMemory::new(self.kernels.device(), memory));
        Ok(())
    }

    /// The only pinned bytes that it can be given are those of `pinned_experts`, which outlive the copy.
    fn upload(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.make_current()?;
        self.stream.upload(address, bytes)
    }

    fn upload_beside(&mut self, copies: &[DeviceCopy]) -> Result<()> {
        self.make_current()?;
        self.copy_stream.upload_all(copies)?;
        self.stream.synchronize()
    }

    fn synchronize(&mut self) -> Result<()> {
        self.make_current()?;
        self.stream.synchronize()
    }
}

impl Drop for CudaExecutor {
    /// A step that was submitted ahead may still be writing to memory that is about to be freed.
    fn drop(&mut self) {
        let _ = self.make_current().and_then(|()| self.stream.synchronize());
    }
}
