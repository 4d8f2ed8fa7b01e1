//! A compiled plan: records a graph for each bucket that it meets, and replays it for each step.

use crate::Cuda;
use crate::driver::{Allocation, Graph, Kernel, Mailbox, Stream};
use crate::memory::{Arena, Slabs};
use lowbeam_codec::Matrix;
use lowbeam_gpu::{Args, Bucket, Model, Places, SMALLER_MODEL, STATE, frame, lower};
use lowbeam_kernels::{Schedule, Spec};
use lowbeam_plan::{Capacity, Executor, Interval, Plan, Result, Step, StepCheck, Ticket, ensure};
use std::collections::HashMap;
use std::time::Instant;

const FIRST_FRAME_BYTES: usize = 1 << 20;
const SMALLER_CHUNK: &str = "lower --chunk or the number of sequences";

pub struct Machine {
    cuda: Cuda,
    stream: Stream,
    model: Model,
    check: StepCheck,
    /// Full pages, window pages and states.
    kept: [Slabs; 3],
    /// Of the schedules that the programs were made with.
    generation: u64,
    programs: HashMap<Bucket, Program>,
    words: Vec<u32>,
    frame: (Allocation, usize),
    /// The picks of the last two steps, by the parity of their tickets.
    mailboxes: [Mailbox; 2],
    logits: Vec<f32>,
    /// The last step's rows of logits.
    outputs: usize,
    steps: u64,
    /// While profiling: the intervals so far, and the time at which the first began.
    profile: Option<(Vec<Interval>, Option<u64>)>,
    _weights: Vec<Allocation>,
}

struct Program {
    graph: Graph,
    names: Vec<String>,
    stamps: u64,
    _scratch: Allocation,
}

impl Machine {
    pub fn new(cuda: Cuda, plan: &Plan, capacity: Capacity) -> Result<Self> {
        let device = &cuda.modules.device;
        device.enter()?;
        let stream = Stream::new(device)?;
        let least = |matrix: &Matrix| matrix.stored_bytes().min(2 * matrix.rows() * matrix.cols());
        let weights: usize = plan.weights().iter().map(least).sum();
        if weights > device.memory()?.0 {
            return Err(stream.shortage(weights, "the weights", SMALLER_MODEL));
        }
        let mut arena = Arena { stream: &stream, blocks: Vec::new(), free: 0..0 };
        let (model, _weights) = (Model::load(plan, capacity, &cuda.schedules.target, &mut arena)?, arena.blocks);
        Ok(Self {
            check: StepCheck::new(plan, capacity).with_picks(),
            kept: model.kept_bytes.map(Slabs::new),
            generation: cuda.schedules.generation(),
            programs: HashMap::new(),
            words: Vec::new(),
            frame: (stream.allocate(FIRST_FRAME_BYTES, "a step", SMALLER_CHUNK)?, FIRST_FRAME_BYTES),
            mailboxes: [stream.mailbox(capacity.outputs)?, stream.mailbox(capacity.outputs)?],
            logits: Vec::new(),
            outputs: 0,
            steps: 0,
            profile: None,
            cuda,
            stream,
            model,
            _weights,
        })
    }

    fn record(&self, bucket: Bucket) -> Result<Program> {
        let Cuda { modules, schedules, deterministic } = &self.cuda;
        let target = &schedules.target;
        let (launches, needs) = lower(&self.model, schedules, *deterministic, bucket, Places::default())?;
        let stamp_bytes = (8 * (launches.len() + 1)).next_multiple_of(1024);
        let bytes = Places::packed(stamp_bytes as u64, needs.clone()).frame as usize;
        let memory = self.stream.allocate(bytes, "a step's scratch memory", SMALLER_CHUNK)?;
        let (stamps, frame) = (memory.address(), self.frame.0.address());
        let scratch = Places::packed(stamps + stamp_bytes as u64, needs).scratch;
        let places = Places { frame, stamps: self.profile.as_ref().map(|_| stamps), scratch };

        let (launches, _) = lower(&self.model, schedules, *deterministic, bucket, places)?;
        let functions = modules
            .functions(&launches.iter().map(|launch| (&launch.spec, &launch.schedule)).collect::<Vec<_>>(), target)?;
        let kernels = launches.iter().zip(functions).enumerate().map(|(index, (launch, function))| Kernel {
            function,
            grid: launch.grid,
            threads: launch.schedule.threads,
            shared_bytes: launch.schedule.shared_bytes(&launch.spec, target),
            args: &launch.args,
            overlaps: index > 0 && target.level >= 90,
        });
        let graph = self.stream.record(kernels)?;
        Ok(Program { graph, names: launches.into_iter().map(|launch| launch.name).collect(), stamps, _scratch: memory })
    }

    fn run(&mut self, step: &Step) -> Result<()> {
        let bucket = Bucket::of(step, &self.cuda.schedules.target);
        if std::mem::replace(&mut self.generation, self.cuda.schedules.generation()) != self.generation {
            self.forget_programs()?;
        }
        frame::write(
            step,
            bucket,
            &self.model,
            |kind, number| self.kept[kind].address(number, &self.stream),
            &mut self.words,
        )?;
        if 4 * self.words.len() > self.frame.1 {
            // The graphs hold the frame's address.
            self.forget_programs()?;
            self.frame = (self.stream.allocate(8 * self.words.len(), "a step", SMALLER_CHUNK)?, 8 * self.words.len());
        }
        if !self.programs.contains_key(&bucket) {
            self.programs.insert(bucket, self.record(bucket)?);
        }
        let program = &self.programs[&bucket];
        self.stream.upload(self.frame.0.address(), bytemuck::cast_slice(&self.words))?;
        self.stream.replay(&program.graph)?;
        if let Some((intervals, origin)) = &mut self.profile {
            let mut stamps = vec![0u64; program.names.len()];
            self.stream.download(program.stamps, &mut stamps)?;
            intervals.extend(lowbeam_gpu::intervals(
                program.names.iter(),
                &stamps,
                *origin.get_or_insert(stamps[0]),
                1e-9,
            ));
        }
        Ok(())
    }

    fn forget_programs(&mut self) -> Result<()> {
        self.stream.finish()?;
        self.programs.clear();
        Ok(())
    }

    /// The best of several reads of memory many times larger than L2.
    fn time_reads(&self) -> Result<f64> {
        let (modules, target) = (&self.cuda.modules, &self.cuda.schedules.target);
        modules.device.enter()?;
        let bytes = (modules.device.memory()?.0 / 2).min(4 << 30) >> 20 << 20;
        let (memory, schedule) =
            (self.stream.allocate(bytes, "timing the bus", SMALLER_MODEL)?, Schedule::choose(&Spec::Read, target)?);
        let function = modules.functions(&[(&Spec::Read, &schedule)], target)?[0];
        let args = Args::default().addresses([memory.address()]).finish();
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
        if self.model.kept_bytes[STATE] > 0 {
            let states = &mut self.kept[STATE];
            for &(from, to) in &step.state_copies {
                self.stream.copy(
                    states.address(from, &self.stream)?,
                    states.address(to, &self.stream)?,
                    states.bytes,
                )?;
            }
        }
        if !step.tokens.is_empty() {
            self.run(step)?;
        }
        (self.steps, self.outputs) = (self.steps + 1, if step.picks.is_empty() { step.outputs.len() } else { 0 });
        self.stream.post(self.model.picked, step.picks.len(), &mut self.mailboxes[self.steps as usize % 2])?;
        Ok(Ticket(self.steps))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        ensure!(ticket.0 == self.steps, "only the last step's logits are kept");
        self.cuda.modules.device.enter()?;
        self.logits.resize(self.outputs * self.model.plan.output_width(), 0.0);
        self.stream.download(self.model.address(self.model.plan.output()), &mut self.logits)?;
        Ok(&self.logits)
    }

    fn picks_tokens(&self) -> bool {
        true
    }

    fn wait_for_picks(&mut self, ticket: Ticket) -> Result<&[u32]> {
        ensure!(ticket.0 <= self.steps && ticket.0 + 2 > self.steps, "only the last two steps' picks are kept");
        self.cuda.modules.device.enter()?;
        self.mailboxes[ticket.0 as usize % 2].read()
    }

    fn measure_bandwidth(&mut self) -> Option<f64> {
        self.time_reads().ok()
    }

    fn start_profile(&mut self) -> Result<()> {
        self.cuda.modules.device.enter()?;
        self.profile = Some((Vec::new(), None));
        self.forget_programs()
    }

    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        self.cuda.modules.device.enter()?;
        self.forget_programs()?;
        Ok(self.profile.take().unwrap_or_default().0)
    }
}

impl Drop for Machine {
    /// A step that was submitted ahead may still be writing to memory that is about to be freed.
    fn drop(&mut self) {
        let _ = self.cuda.modules.device.enter().and_then(|()| self.stream.finish());
    }
}
