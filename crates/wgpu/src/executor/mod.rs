//! A compiled plan. It prepares a list of dispatches for each graph key that it meets, and encodes that for each step.

mod dispatches;
mod measure;
mod receipts;
mod samples;
mod slots;
#[cfg(test)]
mod tests;
mod work;

use crate::device::{Bindings, Buffer, Device};
use crate::memory::{Allocations, CacheBuffers, Store, load_into};
use dispatches::{DispatchList, compile_all};
use lowbeam_gpu::kernel::{Schedule, Spec};
use lowbeam_gpu::{
    BlockWeights, DeviceModel, GraphKey, Launch, Precompiler, Profiler, SMALLER_MODEL, Schedules, StepAddresses,
    StepLog, lower, weight_bytes, write_batch_metadata,
};
use lowbeam_plan::{
    CacheKind, CacheMemory, Capacity, Executor, Interval, NgramLookups, Plan, Result, RopePosition, Skill, Step,
    StepCheck, Ticket, Value, check_host_memory, ensure,
};
use receipts::Receipts;
use samples::SampleBuffer;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use wgpu::BufferUsages;
use work::cut_into_submissions;

const RUNNING: &str = "running a step";

pub struct WgpuExecutor {
    device: Arc<Device>,
    schedules: Arc<Schedules>,
    deterministic: bool,
    precompiler: Precompiler,
    model: DeviceModel,
    ngrams: NgramLookups,
    step_check: StepCheck,
    step_log: StepLog,
    /// A step with more work than this is cut into several submissions.
    max_submission_flops: u64,
    receipts: Receipts,

    store: Store,
    /// What each skill has taken of the store, by its slot.
    skills: HashMap<u32, Allocations>,
    cache: CacheBuffers,
    /// This is bound in place of a bank where a kernel reads none.
    empty_bank: Buffer,

    /// These are dropped whenever the heap, a bank or a buffer of the cache is replaced.
    graphs: HashMap<GraphKey, Graph>,
    /// That of the schedules with which the graphs were made. Tuning changes it.
    schedules_generation: u64,
    /// The batch metadata of the step that is being submitted.
    metadata: Vec<u32>,
    /// For each RoPE table, the positions whose cos and sin it holds.
    rope_positions: Vec<Vec<RopePosition>>,
    /// The sampled tokens of the last two steps, by the parity of their tickets.
    sample_buffers: [SampleBuffer; 2],
    /// The rows of logits that were last asked for.
    logits: Vec<f32>,
}

/// What runs the steps of one graph key.
struct Graph {
    dispatches: DispatchList,
    /// Where in the heap its kernels read the batch metadata.
    metadata_address: u64,
}

impl WgpuExecutor {
    /// Loads the plan. A prefill device passes its `blocks` of stages. Their weights then stay on the host, and are
    /// returned.
    pub fn load(
        device: Arc<Device>,
        schedules: Arc<Schedules>,
        deterministic: bool,
        plan: &Plan,
        capacity: Capacity,
        blocks: Option<&[Range<usize>]>,
    ) -> Result<(Self, Vec<BlockWeights>)> {
        let all_weight_bytes: usize = plan.resident_weights().map(|(_, matrix)| weight_bytes(matrix)).sum();
        let expected_bytes = match blocks {
            // A prefill device holds two blocks at a time.
            Some(blocks) => all_weight_bytes.min(2 * all_weight_bytes / blocks.len()),
            None => all_weight_bytes + plan.expert_cache_bytes(),
        };
        if device.adapter.shares_host_memory() {
            check_host_memory(expected_bytes, "the model's weights", SMALLER_MODEL)?;
        }
        let mut store = Store::new(&device)?;
        let ((model, block_weights, precompiler), _) =
            load_into(&mut store, &device, plan, expected_bytes, |memory| {
                let (model, block_weights) =
                    DeviceModel::load_staged(plan, capacity, &schedules.target, memory, blocks)?;
                let device = device.clone();
                let compile = move |spec: &Spec, schedule: &Schedule| drop(device.pipeline(spec, schedule));
                let precompiler = Precompiler::start(&model, &schedules, deterministic, capacity, compile)?;
                Ok((model, block_weights, precompiler))
            })?;
        precompiler.wait_for_essentials();
        // This fails if the model is over its cap.
        plan.memory_left_after(store.bytes())?;
        // A layer for which no kernel fits this adapter is refused now, while another device can still be chosen.
        for (index, key) in GraphKey::largest(&model, capacity).iter().enumerate() {
            let launches = lower(&model, &schedules, deterministic, key, StepAddresses::default())?.launches;
            // So is a driver that cannot compile the decoding step. Software compiles too slowly to do that unasked.
            if index == 0 && !device.capabilities.kernel_features().emulated {
                compile_all(&device, &launches)?;
            }
        }

        let new_sample_buffer = || SampleBuffer::new(&device, capacity.outputs);
        let executor = Self {
            deterministic,
            precompiler,
            rope_positions: vec![Vec::new(); model.rope_tables.len()],
            model,
            ngrams: NgramLookups::new(plan)?,
            step_check: StepCheck::new(plan, capacity).with_sampling(),
            step_log: StepLog::default(),
            max_submission_flops: device.capabilities.max_submission_flops,
            receipts: Receipts::new(&device)?,
            store,
            skills: HashMap::new(),
            cache: CacheBuffers::default(),
            empty_bank: device.allocate(0, BufferUsages::STORAGE, "an empty bank")?,
            graphs: HashMap::new(),
            schedules_generation: schedules.generation(),
            metadata: Vec::new(),
            sample_buffers: [new_sample_buffer()?, new_sample_buffer()?],
            logits: Vec::new(),
            schedules,
            device,
        };
        Ok((executor, block_weights))
    }

    /// The banks of weights, by their numbers.
    pub fn banks(&self) -> &BTreeMap<usize, Buffer> {
        &self.store.banks
    }

    /// Writes the step's batch metadata on the host, and gives memory to each page and state slot that it names.
    fn prepare_metadata(&mut self, step: &Step, key: &GraphKey) -> Result<()> {
        let locate = |kind, number| Ok(self.cache.index_of(kind, number) as u64);
        write_batch_metadata(step, key, &self.model, locate, &mut self.metadata)?;
        if self.model.cache_bytes[CacheKind::Slot as usize] > 0 {
            for &(source_slot, destination_slot) in &step.state_copies {
                self.cache.index_of(CacheKind::Slot, source_slot);
                self.cache.index_of(CacheKind::Slot, destination_slot);
            }
        }
        let has_grown = self.cache.reserve(&self.device, &self.model, self.store.bytes_with_scratch());
        self.drop_graphs_if_grown(has_grown)
    }

    /// Takes the result of growing the cache. A failure may have replaced some of its buffers too.
    fn drop_graphs_if_grown(&mut self, has_grown: Result<bool>) -> Result<()> {
        if !matches!(has_grown, Ok(false)) {
            self.graphs.clear();
        }
        has_grown.map(drop)
    }

    /// Sees to it that the key has a graph, and that the heap has room for the batch metadata.
    fn prepare_graph(&mut self, key: &GraphKey) -> Result<()> {
        let generation = self.schedules.generation();
        if generation != self.schedules_generation {
            self.schedules_generation = generation;
            self.graphs.clear();
        }
        let metadata_bytes = size_of_val(self.metadata.as_slice());
        if let Some(graph) = self.graphs.get(key)
            && graph.metadata_address as usize + metadata_bytes <= self.store.heap.bytes()
        {
            return Ok(());
        }
        if GraphKey::are_too_many(self.graphs.keys(), &self.model) {
            self.graphs.retain(|key, _| !key.has_skills());
        }

        // The first lowering only finds out how much scratch memory the step needs.
        let lower_at = |addresses| lower(&self.model, &self.schedules, self.deterministic, key, addresses);
        let scratch_bytes = lower_at(StepAddresses::default())?.scratch_bytes;
        let addresses = StepAddresses::packed(self.store.persistent_bytes() as u64, scratch_bytes);
        let metadata_address = addresses.metadata;
        if self.store.reserve_heap(&self.device, metadata_address as usize + metadata_bytes)? {
            self.graphs.clear();
        }
        let launches = lower_at(addresses)?.launches;
        let dispatches = DispatchList::new(&self.device, &launches, |launch| self.bindings_of(launch))?;
        self.graphs.insert(key.clone(), Graph { dispatches, metadata_address });
        Ok(())
    }

    fn bindings_of(&self, launch: &Launch) -> Bindings<'_> {
        let heap = &self.store.heap;
        let banks = launch.banks.map(|number| &**self.store.banks.get(&number).unwrap_or(&self.empty_bank));
        let cache = launch.cache_region.map_or(heap, |region| self.cache.buffer(region));
        Bindings { heap, banks, cache }
    }

    /// Queues the writes of the RoPE cos and sin, which WGSL cannot compute precisely enough. The later parts of a step
    /// find them there.
    fn write_rope_tables(&mut self, step: &Step) -> Result<()> {
        for (table, written) in self.model.rope_tables.iter().zip(&mut self.rope_positions) {
            if step.rope_positions(table.lag).eq(written.iter().copied()) {
                continue;
            }
            written.clear();
            let mut cos_sin: Vec<[f32; 2]> = Vec::new();
            for position in step.rope_positions(table.lag) {
                let pairs = 0..table.rope.frequencies.len();
                cos_sin.extend(pairs.map(|pair| <[f32; 2]>::from(table.rope.cos_sin(position, pair))));
            }
            let bytes = bytemuck::cast_slice(&cos_sin);
            self.device.guarded(RUNNING, || self.device.queue.write_buffer(&self.store.heap, table.cos_sin, bytes))?;
            written.extend(step.rope_positions(table.lag));
        }
        Ok(())
    }

    /// Uploads the step's n-gram embeddings. The host hashes their tokens, so it waits for any that are being sampled.
    fn look_up_ngrams(&mut self, step: &Step) -> Result<()> {
        let last_samples = &mut self.sample_buffers[self.step_log.ended_steps as usize % 2];
        let sampled = if self.ngrams.needs_samples(step) { last_samples.wait(&self.device)? } else { &[] };
        self.ngrams.run(step, sampled, |value, numbers| {
            self.device.guarded(RUNNING, || {
                let address = self.model.address(value);
                self.device.queue.write_buffer(&self.store.heap, address, bytemuck::cast_slice(numbers));
            })
        })
    }

    /// Submits a prepared step: its copies of states, its dispatches, and the copy of its sampled tokens.
    fn encode_and_submit(&mut self, step: &Step, key: &GraphKey) -> Result<()> {
        let device = &self.device;
        let buffer_index = (self.step_log.ended_steps + 1) as usize % 2;
        if step.ends() {
            // The buffer is still mapped if nobody asked for the tokens of the step before the last.
            self.sample_buffers[buffer_index].wait(device)?;
        }
        let mut state_copies = (!step.state_copies.is_empty()).then(|| device.encoder());
        if let Some(encoder) = &mut state_copies {
            self.cache.copy_states(&step.state_copies, device, &self.model, encoder)?;
        }

        let graph = if step.tokens.is_empty() { None } else { Some(&self.graphs[key]) };
        let mut timestamps = None;
        device.guarded(RUNNING, || {
            if let Some(graph) = graph {
                if self.step_log.profiler.is_some() {
                    timestamps = Some(measure::create_timestamps(device, &graph.dispatches));
                }
                let metadata = bytemuck::cast_slice(&self.metadata);
                device.queue.write_buffer(&self.store.heap, graph.metadata_address, metadata);
            }
        })?;
        self.receipts.begin_step(device, state_copies.as_mut())?;

        let work = graph.map_or(&[][..], |graph| &graph.dispatches.work);
        let mut last_submission = None;
        for indices in cut_into_submissions(work, step, self.max_submission_flops) {
            let is_last = indices.end == work.len();
            let mut encoder = state_copies.take().unwrap_or_else(|| device.encoder());
            let commands = device.guarded(RUNNING, || {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                if let Some(graph) = graph {
                    graph.dispatches.encode(&mut pass, indices, timestamps.as_ref());
                }
                self.receipts.encode_signature(&mut pass);
                drop(pass);
                if is_last && step.ends() {
                    let tokens = self.model.sampled_tokens;
                    let tokens = tokens..tokens + (size_of::<u32>() * step.samples.len()) as u64;
                    let sample_buffer = self.sample_buffers[buffer_index].buffer();
                    self.receipts.encode_copy(&mut encoder, &self.store.heap, tokens, sample_buffer);
                }
                encoder.finish()
            })?;
            last_submission = self.receipts.submit(device, commands)?;
        }

        if step.ends() {
            let pending = self.receipts.request(device, self.sample_buffers[buffer_index].buffer(), last_submission)?;
            self.sample_buffers[buffer_index].expect(pending, step.samples.len());
            self.step_log.end(step);
        }
        if let (Some(graph), Some(timestamps), Some(profiler)) = (graph, timestamps, &mut self.step_log.profiler) {
            measure::add_to_profile(device, &graph.dispatches, &timestamps, profiler)?;
        }
        Ok(())
    }
}

impl Executor for WgpuExecutor {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.step_check.check(step)?;
        let mut key = GraphKey::of(step, &self.model, &self.device.capabilities.target);
        if !step.tokens.is_empty() {
            key = self.precompiler.ready_key(key, &self.model, &self.schedules);
        }
        self.prepare_metadata(step, &key)?;
        // A step with no tokens only copies states.
        if !step.tokens.is_empty() {
            self.prepare_graph(&key)?;
            self.write_rope_tables(step)?;
        }
        self.look_up_ngrams(step)?;
        self.encode_and_submit(step, &key)?;
        Ok(Ticket(self.step_log.ended_steps))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        self.logits_of(self.step_log.outputs(ticket)?)
    }

    fn write(&mut self, value: Value, numbers: &[f32]) -> Result<()> {
        let address = self.model.checked_address(value, numbers.len())?;
        self.device.guarded("taking activations", || {
            self.device.queue.write_buffer(&self.store.heap, address, bytemuck::cast_slice(numbers));
        })
    }

    fn read(&mut self, value: Value, numbers: &mut [f32]) -> Result<()> {
        let address = self.model.checked_address(value, numbers.len())?;
        self.receipts.read(&self.device, &self.store.heap, address, bytemuck::cast_slice_mut(numbers))
    }

    fn cache_memory(&self) -> CacheMemory {
        let [page, window_page, slot] = self.model.cache_bytes;
        let room = self.cache.room(&self.device, &self.model, self.store.bytes_with_scratch());
        CacheMemory { page, window_page, slot, room: Some(room) }
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        let has_grown = self.cache.allocate(kind, number, &self.device, &self.model, self.store.bytes_with_scratch());
        self.drop_graphs_if_grown(has_grown)
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        self.step_check.set_skill(slot, false)?;
        // Every graph's scratch memory begins where the skills' constants end.
        self.graphs.clear();
        self.model.remove_skill(slot);
        if let Some(allocations) = self.skills.remove(&slot) {
            self.store.free(&allocations);
        }
        let Some(skill) = skill else { return Ok(()) };

        // Packing adds a little to its weights.
        let expected_bytes = skill.bytes() + skill.bytes() / 8;
        let loaded = load_into(&mut self.store, &self.device, skill.plan(), expected_bytes, |memory| {
            self.model.add_skill(slot, skill, &self.device.capabilities.target, memory)
        });
        match loaded {
            Ok((_, allocations)) => {
                self.skills.insert(slot, allocations);
                self.step_check.set_skill(slot, true).map(drop)
            }
            Err(error) => {
                self.model.remove_skill(slot);
                Err(error)
            }
        }
    }

    fn samples_tokens(&self) -> bool {
        true
    }

    fn wait_for_samples(&mut self, ticket: Ticket) -> Result<&[u32]> {
        let buffer_index = self.step_log.sample_buffer(ticket)?;
        self.sample_buffers[buffer_index].wait(&self.device)
    }

    fn logits_of(&mut self, outputs: Range<usize>) -> Result<&[f32]> {
        let (address, len) = self.step_log.logits(&self.model, outputs)?;
        self.logits.resize(len, 0.0);
        self.receipts.read(&self.device, &self.store.heap, address, bytemuck::cast_slice_mut(&mut self.logits))?;
        Ok(&self.logits)
    }

    fn start_profile(&mut self) -> Result<()> {
        let has_timestamps = self.device.capabilities.features.contains(wgpu::Features::TIMESTAMP_QUERY_INSIDE_PASSES);
        ensure!(has_timestamps, "{} cannot time single kernels: leave the profile out", self.device.adapter);
        self.step_log.profiler = Some(Profiler::default());
        Ok(())
    }

    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        Ok(self.step_log.take_profile())
    }

    fn measure_bandwidth(&mut self) -> Option<f64> {
        measure::memory_bandwidth(&self.device, &self.store.heap).ok()
    }
}
