//! A compiled plan: prepares a program for each bucket that it meets, and encodes it for each step.

use crate::Wgpu;
use crate::memory::{Caches, Holding, Store, room, shares_memory};
use crate::program::Program;
use lowbeam_gpu::kernel::args::{BandwidthArgs, DeviceStruct, Language};
use lowbeam_gpu::kernel::{Schedule, Spec};
use lowbeam_gpu::{
    BlockWeights, DeviceModel, GraphKey, Launch, Profiler, RopeTable, SMALLER_MODEL, StepAddresses, StepLog, lower,
    write_batch_metadata,
};
use lowbeam_plan::{
    CacheKind, CacheMemory, Capacity, Executor, Interval, Plan, Result, Skill, Step, StepCheck, Ticket, Value,
    check_host_memory, ensure,
};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::mpsc;
use std::time::Instant;
use wgpu::{Buffer, BufferUsages};

pub struct Machine {
    wgpu: Wgpu,
    model: DeviceModel,
    check: StepCheck,
    pub store: Store,
    /// By slot.
    skills: HashMap<u32, Holding>,
    /// What is bound in place of a bank where a kernel reads none.
    no_bank: Buffer,
    caches: Caches,
    /// Each with the address of its frame.
    programs: HashMap<GraphKey, (Program, u64)>,
    /// Of the schedules that the programs were made with.
    generation: u64,
    words: Vec<u32>,
    /// The picks of the last two steps, by the parity of their tickets.
    mailboxes: [Mailbox; 2],
    logits: Vec<f32>,
    ledger: StepLog,
}

struct Mailbox {
    buffer: Buffer,
    pending: Option<(Option<wgpu::SubmissionIndex>, mpsc::Receiver<bool>)>,
    tokens: Vec<u32>,
}

impl Machine {
    /// With `blocks`, it also returns their weights, which are not yet on the device.
    pub fn new(
        wgpu: Wgpu,
        plan: &Plan,
        capacity: Capacity,
        blocks: Option<&[Range<usize>]>,
    ) -> Result<(Self, Vec<BlockWeights>)> {
        let (device, all) = (&wgpu.device, plan.held_weights().map(|(_, matrix)| matrix.stored_bytes()).sum::<usize>());
        let (mut store, expected) = (Store::new(device)?, blocks.map_or(all, |blocks| all.min(2 * all / blocks.len())));
        if shares_memory(device) {
            check_host_memory(expected, "the model's weights", SMALLER_MODEL)?;
        }
        let ((model, images), _) = store.load(device, expected, |memory| {
            DeviceModel::load_staged(plan, capacity, &device.target, memory, blocks)
        })?;
        plan.memory_left_after(store.bytes())?;
        let mailbox = || {
            let buffer = device.buffer(4 * capacity.outputs, BufferUsages::MAP_READ | BufferUsages::COPY_DST, "tokens");
            buffer.map(|buffer| Mailbox { buffer, pending: None, tokens: Vec::new() })
        };
        let machine = Self {
            model,
            check: StepCheck::new(plan, capacity).with_sampling(),
            store,
            skills: HashMap::new(),
            no_bank: device.buffer(16, BufferUsages::STORAGE, "nothing")?,
            caches: Caches::default(),
            programs: HashMap::new(),
            generation: wgpu.schedules.generation(),
            words: Vec::new(),
            mailboxes: [mailbox()?, mailbox()?],
            logits: Vec::new(),
            ledger: StepLog::default(),
            wgpu,
        };
        Ok((machine, images))
    }

    /// Makes room for the step and its program. Bind groups hold buffers, so a new buffer ends the old programs.
    fn prepare(&mut self, step: &Step, outline: &GraphKey) -> Result<()> {
        let Wgpu { device, schedules, deterministic } = &self.wgpu;
        write_batch_metadata(
            step,
            outline,
            &self.model,
            |kind, number| Ok(self.caches.place(kind as usize, number) as u64),
            &mut self.words,
        )?;
        for slot in step
            .state_copies
            .iter()
            .flat_map(|&(from, to)| [from, to])
            .filter(|_| self.model.cache_bytes[CacheKind::Slot as usize] > 0)
        {
            self.caches.place(CacheKind::Slot as usize, slot);
        }
        let retuned = std::mem::replace(&mut self.generation, schedules.generation()) != self.generation;
        if self.caches.reserve(device, &self.model).inspect_err(|_| self.programs.clear())? || retuned {
            self.programs.clear();
        }
        let frame_bytes = 4 * self.words.len();
        let fits = |(_, frame): &(Program, u64)| frame + frame_bytes as u64 <= self.store.heap.size();
        if step.tokens.is_empty() || self.programs.get(outline).is_some_and(fits) {
            return Ok(());
        }
        if self.programs.len() >= GraphKey::MAX_CACHED_GRAPHS {
            self.programs.retain(|outline, _| !outline.has_skills());
        }
        let needs = lower(&self.model, schedules, *deterministic, outline, StepAddresses::default())?.scratch_bytes;
        let places = StepAddresses::packed(self.store.fixed() as u64, needs);
        if self.store.reserve(device, places.metadata as usize + frame_bytes)? {
            self.programs.clear();
        }
        let frame = places.metadata;
        let launches = lower(&self.model, schedules, *deterministic, outline, places)?.launches;
        let (heap, bank) = (&self.store.heap, |number: usize| self.store.bank(number).unwrap_or(&self.no_bank));
        let program = Program::new(device, launches, |launch| {
            let kept = launch.cache_region.map_or(heap, |kept| &self.caches.buffers[&kept]);
            [heap, heap, bank(launch.banks[0]), bank(launch.banks[1]), kept, kept]
        })?;
        self.programs.insert(outline.clone(), (program, frame));
        Ok(())
    }

    /// A buffer cannot be copied onto itself, so states pass through another.
    fn copy_states(&mut self, step: &Step, encoder: &mut wgpu::CommandEncoder) -> Result<()> {
        for kept in
            self.model.cache_regions().filter(|kept| kept.kind == CacheKind::Slot && !step.state_copies.is_empty())
        {
            let between =
                self.wgpu.device.buffer(kept.bytes, BufferUsages::COPY_SRC | BufferUsages::COPY_DST, "a state")?;
            for &(from, to) in &step.state_copies {
                let [from, to] =
                    [from, to].map(|slot| (self.caches.place(CacheKind::Slot as usize, slot) * kept.bytes) as u64);
                encoder.copy_buffer_to_buffer(&self.caches.buffers[&kept], from, &between, 0, kept.bytes as u64);
                encoder.copy_buffer_to_buffer(&between, 0, &self.caches.buffers[&kept], to, kept.bytes as u64);
            }
        }
        Ok(())
    }

    fn write_turns(&self, step: &Step) {
        for RopeTable { rope, cos_sin: address, .. } in &self.model.rope_tables {
            let pairs =
                step.positions().flat_map(|position| (0..rope.frequencies.len()).map(move |i| (position as u32, i)));
            let turns: Vec<[f32; 2]> = pairs.map(|(position, i)| rope.cos_sin(position, i).into()).collect();
            self.wgpu.device.queue.write_buffer(&self.store.heap, *address, bytemuck::cast_slice(&turns));
        }
    }

    fn open_mailbox(&mut self, which: usize) -> Result<&[u32]> {
        let (device, mailbox) = (&self.wgpu.device, &mut self.mailboxes[which]);
        if let Some((submission, request)) = mailbox.pending.take() {
            device.wait(submission)?;
            device.collect(&mailbox.buffer, &request, bytemuck::cast_slice_mut(&mut mailbox.tokens))?;
        }
        Ok(&mailbox.tokens)
    }

    fn note_stamps(&mut self, outline: &GraphKey, stamps: &wgpu::QuerySet) -> Result<()> {
        let (device, dispatches) = (&self.wgpu.device, &self.programs[outline].0.dispatches);
        let mut times = vec![0u64; dispatches.len() + 1];
        let resolved =
            device.buffer(8 * times.len(), BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC, "a profile")?;
        let mut encoder = device.device.create_command_encoder(&Default::default());
        encoder.resolve_query_set(stamps, 0..times.len() as u32, &resolved, 0);
        device.queue.submit([encoder.finish()]);
        device.read(&resolved, 0, bytemuck::cast_slice_mut(&mut times))?;
        if let Some(profile) = &mut self.ledger.profiler {
            let tick = 1e-9 * f64::from(device.queue.get_timestamp_period());
            profile.add(dispatches.iter().map(|dispatch| &dispatch.name), &times, tick);
        }
        Ok(())
    }

    /// The best of several reads of memory many times larger than a cache, each so long that submitting it hardly counts.
    fn time_reads(&self) -> Result<f64> {
        const SECONDS: f64 = 0.05;
        let device = &self.wgpu.device;
        let (bytes, schedule) =
            (device.binding_bytes.min(1 << 30) >> 20 << 20, Schedule::choose(&Spec::Bandwidth, &device.target)?);
        let (bank, heap, grid) = (
            device.buffer(bytes, BufferUsages::STORAGE, "timing the bus")?,
            &self.store.heap,
            [bytes / (128 * schedule.threads), 1, 1],
        );
        let launch = |_| Launch {
            name: "read".into(),
            spec: Spec::Bandwidth,
            schedule: schedule.clone(),
            grid,
            args: BandwidthArgs::default().to_bytes(Language::Wgsl),
            banks: [0; 2],
            cache_region: None,
        };
        let pass = |reads: usize| {
            let program =
                Program::new(device, (0..reads).map(launch).collect(), |_| [heap, heap, &bank, &bank, heap, heap])?;
            let mut encoder = device.device.create_command_encoder(&Default::default());
            program.encode(&mut encoder, None);
            let (commands, start) = (encoder.finish(), Instant::now());
            device
                .wait(device.queue.submit([commands]))
                .map(|()| (reads * bytes) as f64 / start.elapsed().as_secs_f64())
        };
        (0..5).try_fold(0.0, |best: f64, _| Ok(best.max(pass(1 + (SECONDS * best) as usize / bytes)?)))
    }
}

impl Executor for Machine {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.check.check(step)?;
        let (device, which) = (self.wgpu.device.clone(), (self.ledger.ended_steps + 1) as usize % 2);
        let outline = &GraphKey::of(step, &self.model, &device.target);
        self.prepare(step, outline)?;
        if step.ends() {
            self.open_mailbox(which)?;
        }
        let mut encoder = device.device.create_command_encoder(&Default::default());
        self.copy_states(step, &mut encoder)?;
        let program = self.programs.get(outline).filter(|_| !step.tokens.is_empty());
        let mailbox = &self.mailboxes[which].buffer;
        let (stamps, pending) = device.guarded("running a step", || {
            let stamps = program.filter(|_| self.ledger.profiler.is_some()).map(|(program, _)| {
                let count = program.dispatches.len() as u32 + 1;
                device.device.create_query_set(&wgpu::QuerySetDescriptor {
                    label: None,
                    ty: wgpu::QueryType::Timestamp,
                    count,
                })
            });
            if let Some((program, frame)) = program {
                device.queue.write_buffer(&self.store.heap, *frame, bytemuck::cast_slice(&self.words));
                self.write_turns(step);
                program.encode(&mut encoder, stamps.as_ref());
            }
            if step.ends() {
                encoder.copy_buffer_to_buffer(
                    &self.store.heap,
                    self.model.sampled_tokens,
                    mailbox,
                    0,
                    4 * step.samples.len() as u64,
                );
            }
            let submission = device.queue.submit([encoder.finish()]);
            (stamps, step.ends().then(|| (submission, device.request(mailbox))))
        })?;
        if step.ends() {
            let mailbox = &mut self.mailboxes[which];
            mailbox.pending = pending;
            mailbox.tokens.resize(step.samples.len(), 0);
            self.ledger.end(step);
        }
        stamps.map_or(Ok(()), |stamps| self.note_stamps(outline, &stamps))?;
        Ok(Ticket(self.ledger.ended_steps))
    }

    fn write(&mut self, value: Value, numbers: &[f32]) -> Result<()> {
        let (device, address) = (&self.wgpu.device, self.model.checked_address(value, numbers.len())?);
        device.guarded("taking activations", || {
            device.queue.write_buffer(&self.store.heap, address, bytemuck::cast_slice(numbers))
        })
    }

    fn read(&mut self, value: Value, numbers: &mut [f32]) -> Result<()> {
        let address = self.model.checked_address(value, numbers.len())?;
        self.wgpu.device.read(&self.store.heap, address, bytemuck::cast_slice_mut(numbers))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        self.logits_of(self.ledger.outputs(ticket)?)
    }

    fn logits_of(&mut self, outputs: Range<usize>) -> Result<&[f32]> {
        let (address, len) = self.ledger.logits(&self.model, outputs)?;
        self.logits.resize(len, 0.0);
        self.wgpu.device.read(&self.store.heap, address, bytemuck::cast_slice_mut(&mut self.logits))?;
        Ok(&self.logits)
    }

    fn cache_memory(&self) -> CacheMemory {
        let [page, window_page, slot] = self.model.cache_bytes;
        CacheMemory { page, window_page, slot, room: Some(room(&self.wgpu.device, &self.model, self.store.bytes())) }
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        let has_new_buffers = self.caches.allocate(kind as usize, number, &self.wgpu.device, &self.model);
        if !matches!(has_new_buffers, Ok(false)) {
            self.programs.clear();
        }
        has_new_buffers.map(drop)
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        self.check.set_skill(slot, false)?;
        // Their scratch memory begins where the constants end.
        self.programs.clear();
        self.model.remove_skill(slot);
        self.skills.remove(&slot).inspect(|holding| self.store.free(holding));
        let Some(skill) = skill else { return Ok(()) };
        let device = &self.wgpu.device;
        let loaded =
            self.store.load(device, skill.bytes(), |memory| self.model.add_skill(slot, skill, &device.target, memory));
        self.skills.insert(slot, loaded.inspect_err(|_| _ = self.model.remove_skill(slot))?.1);
        self.check.set_skill(slot, true).map(drop)
    }

    fn samples_tokens(&self) -> bool {
        true
    }

    fn wait_for_samples(&mut self, ticket: Ticket) -> Result<&[u32]> {
        self.open_mailbox(self.ledger.sample_buffer(ticket)?)
    }

    fn measure_bandwidth(&mut self) -> Option<f64> {
        self.time_reads().ok()
    }

    fn start_profile(&mut self) -> Result<()> {
        let device = &self.wgpu.device;
        let timed = device.device.features().contains(wgpu::Features::TIMESTAMP_QUERY_INSIDE_PASSES);
        ensure!(timed, "{} cannot time single kernels: leave the profile out", device.adapter);
        self.ledger.profiler = Some(Profiler::default());
        Ok(())
    }

    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        Ok(self.ledger.take_profile())
    }
}
