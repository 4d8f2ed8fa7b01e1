//! A compiled plan: records a graph for each bucket that it meets, and replays it for each step.

use crate::Cuda;
use crate::driver::{Allocation, Graph, Kernel, Mailbox, Stream};
use crate::memory::{Arena, BLOCK_BYTES, GRAIN_BYTES, Slabs};
use lowbeam_codec::Matrix;
use lowbeam_gpu::kernel::args::{BandwidthArgs, DeviceStruct, Language};
use lowbeam_gpu::kernel::{Schedule, Spec};
use lowbeam_gpu::{
    BlockWeights, Bucket, DeviceModel, GraphKey, Lowered, Profiler, SMALLER_MODEL, Scratch, StepAddresses, StepLog,
    lower, write_batch_metadata,
};
use lowbeam_plan::{
    CacheKind, CacheMemory, Capacity, Executor, Interval, Plan, Remedy, Result, Skill, Step, StepCheck, Ticket, Value,
};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::time::Instant;

const FIRST_FRAME_BYTES: usize = 1 << 20;
/// What the graphs and kernels of all buckets may come to, with a larger frame.
pub const PROGRAM_BYTES: usize = 512 << 20;
/// Held back for the graphs and kernels of steps, in case a neighbour fills the rest of the device.
const RESERVE_BYTES: usize = 128 << 20;
const SMALLER_CHUNK: &[Remedy] = &[Remedy::SmallerPrefillBatch, Remedy::FewerSequences];

pub struct Machine {
    cuda: Cuda,
    stream: Stream,
    model: DeviceModel,
    check: StepCheck,
    /// What a cap on the memory leaves for the cache.
    left: usize,
    /// Full pages, window pages and states.
    kept: [Slabs; 3],
    /// See [`RESERVE_BYTES`]. It is taken before the cache grows, and given up when a step finds no memory.
    reserve: Option<Allocation>,
    /// Of the schedules that the programs were made with.
    generation: u64,
    programs: HashMap<GraphKey, Program>,
    words: Vec<u32>,
    frame: (Allocation, usize),
    /// Shared by all programs.
    scratch: (Allocation, usize),
    /// The picks of the last two steps, by the parity of their tickets.
    mailboxes: [Mailbox; 2],
    logits: Vec<f32>,
    ledger: StepLog,
    /// By the slot of their skill; the model's have 0.
    weights: HashMap<u32, Vec<Allocation>>,
}

struct Program {
    graph: Graph,
    names: Vec<String>,
    stamps: u64,
    /// Its stamps, and its counters, which must stay zero between its steps.
    _own: Allocation,
}

/// The bytes of a program's counters, what it needs of the shared scratch memory, and its launches.
fn scratch_needs(
    cuda: &Cuda,
    model: &DeviceModel,
    outline: &GraphKey,
) -> Result<(usize, BTreeMap<Scratch, usize>, usize)> {
    let Lowered { launches, scratch_bytes: mut needs } =
        lower(model, &cuda.schedules, cuda.deterministic, outline, StepAddresses::default())?;
    Ok((needs.remove(&Scratch::Counters).unwrap_or(0), needs, launches.len()))
}

impl Machine {
    /// With `blocks`, it also returns their weights, which are not yet on the device.
    pub fn new(
        cuda: Cuda,
        plan: &Plan,
        capacity: Capacity,
        blocks: Option<&[Range<usize>]>,
    ) -> Result<(Self, Vec<BlockWeights>)> {
        let (device, target) = (&cuda.modules.device, &cuda.schedules.target);
        device.enter()?;
        let stream = Stream::new(device)?;
        let least = |(_, matrix): (_, &Matrix)| matrix.stored_bytes().min(2 * matrix.rows() * matrix.cols());
        let weights: usize = plan.held_weights().filter(|_| blocks.is_none()).map(least).sum();
        plan.memory_left_after(weights)?;
        if weights > device.memory()?.0 {
            return Err(stream.shortage(weights, "the weights", SMALLER_MODEL));
        }
        let mut arena = Arena::new(&stream, BLOCK_BYTES);
        let (model, images) = DeviceModel::load_staged(plan, capacity, target, &mut arena, blocks)?;
        let (blocks, taken) = (arena.blocks, arena.bytes);
        stream.finish()?;
        let needs = Bucket::largest(capacity)
            .into_iter()
            .filter_map(|bucket| scratch_needs(&cuda, &model, &bucket.into()).ok());
        let scratch_bytes =
            needs.map(|(_, needs, _)| StepAddresses::packed(0, needs).metadata as usize).max().unwrap_or(0);
        let machine = Self {
            left: plan.memory_left_after(taken + scratch_bytes)?,
            check: StepCheck::new(plan, capacity).with_sampling(),
            kept: model.cache_bytes.map(Slabs::new),
            reserve: None,
            generation: cuda.schedules.generation(),
            programs: HashMap::new(),
            words: Vec::new(),
            frame: (stream.allocate(FIRST_FRAME_BYTES, "a step", SMALLER_CHUNK)?, FIRST_FRAME_BYTES),
            scratch: (stream.allocate(scratch_bytes, "a step's scratch memory", SMALLER_CHUNK)?, scratch_bytes),
            mailboxes: [stream.mailbox(capacity.outputs)?, stream.mailbox(capacity.outputs)?],
            logits: Vec::new(),
            ledger: StepLog::default(),
            cuda,
            stream,
            model,
            weights: HashMap::from([(0, blocks)]),
        };
        Ok((machine, images))
    }

    fn record(&mut self, outline: &GraphKey) -> Result<Program> {
        let (counter_bytes, needs, launches) = scratch_needs(&self.cuda, &self.model, outline)?;
        let bytes = StepAddresses::packed(0, needs.clone()).metadata as usize;
        if bytes > self.scratch.1 {
            self.forget_programs()?;
            self.scratch = (self.stream.allocate(bytes, "a step's scratch memory", SMALLER_CHUNK)?, bytes);
        }
        let Cuda { modules, schedules, deterministic } = &self.cuda;
        let target = &schedules.target;
        let stamp_bytes = (8 * (launches + 1)).next_multiple_of(1024);
        let memory = self.stream.allocate(stamp_bytes + counter_bytes, "a step's counters", SMALLER_CHUNK)?;
        let (stamps, frame) = (memory.address(), self.frame.0.address());
        let mut scratch = StepAddresses::packed(self.scratch.0.address(), needs).scratch;
        scratch.insert(Scratch::Counters, stamps + stamp_bytes as u64);
        let places =
            StepAddresses { metadata: frame, timestamps: self.ledger.profiler.as_ref().map(|_| stamps), scratch };

        let launches = lower(&self.model, schedules, *deterministic, outline, places)?.launches;
        let functions = modules
            .functions(&launches.iter().map(|launch| (&launch.spec, &launch.schedule)).collect::<Vec<_>>(), target)?;
        let kernels = launches.iter().zip(functions).enumerate().map(|(index, (launch, function))| Kernel {
            function,
            grid: launch.grid,
            threads: launch.schedule.threads,
            shared_bytes: launch.schedule.shared_bytes(&launch.spec, target),
            args: &launch.args,
            overlaps: index > 0 && target.profile().has_pdl,
        });
        let graph = self.stream.record(kernels)?;
        Ok(Program { graph, names: launches.into_iter().map(|launch| launch.name).collect(), stamps, _own: memory })
    }

    /// Writes the frame's words, and makes what the step's rows lack.
    fn prepare(&mut self, step: &Step, outline: &GraphKey) -> Result<()> {
        if std::mem::replace(&mut self.generation, self.cuda.schedules.generation()) != self.generation {
            self.forget_programs()?;
        }
        write_batch_metadata(
            step,
            outline,
            &self.model,
            |kind, number| self.kept[kind as usize].address(number, &self.stream),
            &mut self.words,
        )?;
        if 4 * self.words.len() > self.frame.1 {
            // The graphs hold the frame's address.
            self.forget_programs()?;
            self.frame = (self.stream.allocate(8 * self.words.len(), "a step", SMALLER_CHUNK)?, 8 * self.words.len());
        }
        if !self.programs.contains_key(outline) {
            self.forget_skills(self.programs.len() >= GraphKey::MAX_CACHED_GRAPHS)?;
            let program = self.record(outline)?;
            self.programs.insert(outline.clone(), program);
        }
        Ok(())
    }

    /// Copies cannot be repeated, so all their memory is found before the first.
    fn copy_states(&mut self, step: &Step) -> Result<()> {
        let (states, stream) = (&mut self.kept[CacheKind::Slot as usize], &self.stream);
        let copies = if states.bytes > 0 { &step.state_copies[..] } else { &[] };
        copies.iter().flat_map(|&(from, to)| [from, to]).try_for_each(|slot| states.address(slot, stream).map(drop))?;
        copies.iter().try_for_each(|&(from, to)| {
            stream.copy(states.address(from, stream)?, states.address(to, stream)?, states.bytes)
        })
    }

    fn run(&mut self, outline: &GraphKey) -> Result<()> {
        let program = &self.programs[outline];
        self.stream.upload(self.frame.0.address(), bytemuck::cast_slice(&self.words))?;
        self.stream.replay(&program.graph)?;
        if let Some(profile) = &mut self.ledger.profiler {
            let mut stamps = vec![0u64; program.names.len()];
            self.stream.download(program.stamps, &mut stamps)?;
            profile.add(program.names.iter(), &stamps, 1e-9);
        }
        Ok(())
    }

    fn forget_programs(&mut self) -> Result<()> {
        self.stream.finish()?;
        self.programs.clear();
        Ok(())
    }

    fn forget_skills(&mut self, wanted: bool) -> Result<()> {
        if wanted {
            self.stream.finish()?;
            self.programs.retain(|outline, _| !outline.has_skills());
        }
        Ok(())
    }

    /// The best of several reads of memory many times larger than L2.
    fn time_reads(&self) -> Result<f64> {
        let (modules, target) = (&self.cuda.modules, &self.cuda.schedules.target);
        modules.device.enter()?;
        let bytes = (modules.device.memory()?.0 / 2).min(4 << 30) >> 20 << 20;
        let (memory, schedule) = (
            self.stream.allocate(bytes, "timing the bus", SMALLER_MODEL)?,
            Schedule::choose(&Spec::Bandwidth, target)?,
        );
        let function = modules.functions(&[(&Spec::Bandwidth, &schedule)], target)?[0];
        let args = BandwidthArgs { memory: memory.address(), ..BandwidthArgs::default() }.to_bytes(Language::Cuda);
        let kernel = Kernel {
            function,
            grid: [bytes / (128 * schedule.threads), 1, 1],
            threads: schedule.threads,
            shared_bytes: 0,
            args: &args,
            overlaps: false,
        };
        let pass = |_| {
            self.stream.finish()?;
            let start = Instant::now();
            (0..4).try_for_each(|_| self.stream.launch(&kernel))?;
            self.stream.finish().map(|()| 4.0 * bytes as f64 / start.elapsed().as_secs_f64())
        };
        (0..5).map(pass).try_fold(0.0, |best, rate| rate.map(|rate| rate.max(best)))
    }
}

impl Executor for Machine {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.check.check(step)?;
        self.cuda.modules.device.enter()?;
        let outline = (!step.tokens.is_empty()).then(|| GraphKey::of(step, &self.model, &self.cuda.schedules.target));
        if let Some(outline) = &outline
            && let Err(error) = self.prepare(step, outline)
        {
            self.reserve.take().ok_or(error)?;
            self.prepare(step, outline)?;
        }
        self.copy_states(step)?;
        outline.iter().try_for_each(|outline| self.run(outline))?;
        if step.ends() {
            self.ledger.end(step);
            self.stream.post(
                self.model.sampled_tokens,
                step.samples.len(),
                &mut self.mailboxes[self.ledger.ended_steps as usize % 2],
            )?;
        }
        Ok(Ticket(self.ledger.ended_steps))
    }

    fn write(&mut self, value: Value, numbers: &[f32]) -> Result<()> {
        self.cuda.modules.device.enter()?;
        self.stream.upload(self.model.checked_address(value, numbers.len())?, bytemuck::cast_slice(numbers))
    }

    fn read(&mut self, value: Value, numbers: &mut [f32]) -> Result<()> {
        self.cuda.modules.device.enter()?;
        self.stream.download(self.model.checked_address(value, numbers.len())?, numbers)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        self.logits_of(self.ledger.outputs(ticket)?)
    }

    fn logits_of(&mut self, outputs: Range<usize>) -> Result<&[f32]> {
        let (address, len) = self.ledger.logits(&self.model, outputs)?;
        self.cuda.modules.device.enter()?;
        self.logits.resize(len, 0.0);
        self.stream.download(address, &mut self.logits)?;
        Ok(&self.logits)
    }

    fn cache_memory(&self) -> CacheMemory {
        let (device, [page, window_page, slot]) = (&self.cuda.modules.device, self.kept.each_ref().map(Slabs::cost));
        // The scratch memory may have to grow, each kind may leave a block nearly empty, and others use the card too.
        let later = self.scratch.1 + self.kept.iter().filter(|kind| kind.bytes > 0).count() * BLOCK_BYTES;
        let capped = self.left.saturating_sub(later).max(self.left / 4);
        let room = |(free, total): (usize, usize)| {
            free.saturating_sub(PROGRAM_BYTES + later + total / 50).max(free / 4).min(capped)
        };
        CacheMemory { page, window_page, slot, room: device.enter().and_then(|()| device.memory()).ok().map(room) }
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        self.cuda.modules.device.enter()?;
        if self.reserve.is_none() {
            self.reserve = self.stream.allocate(RESERVE_BYTES, "later steps", SMALLER_CHUNK).ok();
        }
        let slabs = &mut self.kept[kind as usize];
        if slabs.bytes == 0 { Ok(()) } else { slabs.address(number, &self.stream).map(drop) }
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        self.check.set_skill(slot, false)?;
        self.cuda.modules.device.enter()?;
        self.stream.finish()?;
        let outdated = self.model.remove_skill(slot);
        self.forget_skills(outdated)?;
        self.weights.remove(&slot);
        let Some(skill) = skill else { return Ok(()) };
        let mut arena = Arena::new(&self.stream, GRAIN_BYTES);
        let outdated = self.model.add_skill(slot, skill, &self.cuda.schedules.target, &mut arena)?;
        self.weights.insert(slot, arena.blocks);
        self.forget_skills(outdated)?;
        self.check.set_skill(slot, true).map(drop)
    }

    fn samples_tokens(&self) -> bool {
        true
    }

    fn wait_for_samples(&mut self, ticket: Ticket) -> Result<&[u32]> {
        self.cuda.modules.device.enter()?;
        self.mailboxes[self.ledger.sample_buffer(ticket)?].read()
    }

    fn measure_bandwidth(&mut self) -> Option<f64> {
        self.time_reads().ok()
    }

    fn start_profile(&mut self) -> Result<()> {
        self.cuda.modules.device.enter()?;
        self.ledger.profiler = Some(Profiler::default());
        self.forget_programs()
    }

    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        self.cuda.modules.device.enter()?;
        self.forget_programs()?;
        Ok(self.ledger.take_profile())
    }
}

impl Drop for Machine {
    /// A step that was submitted ahead may still be writing to memory that is about to be freed.
    fn drop(&mut self) {
        let _ = self.cuda.modules.device.enter().and_then(|()| self.stream.finish());
    }
}
