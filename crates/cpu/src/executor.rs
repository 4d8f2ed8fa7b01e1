//! A compiled plan: its stages, its memory, and the loop that runs a step.

use crate::Cpu;
use crate::memory::{Region, Shared, Slabs};
use crate::ops::cache::head_bytes;
use crate::ops::{Context, Scratch, Values, attention, conv::Taps, delta, linear};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd};
use crate::weights::Weights;
use lowbeam_plan::stage::Stage;
use lowbeam_plan::{
    Buffers, CacheMemory, Capacity, Executor, Interval, PAGE_TOKENS, Plan, Result, Step, StepCheck, Ticket, Value,
    available_memory, ensure, fuse,
};
use std::time::Instant;

pub struct Machine<S> {
    s: S,
    deterministic: bool,
    plan: Plan,
    check: StepCheck,
    stages: Vec<Compiled>,
    weights: Weights,
    pool: Pool<Scratch>,
    buffers: Buffers,
    /// Where each buffer starts in `memory`, and where the last one ends.
    starts: Vec<usize>,
    memory: Region,
    /// Full pages and window pages; each holds its positions for every layer of that kind.
    pages: [Slabs; 2],
    /// How many positions a row sees, for each kind of page that the plan has.
    windows: [Option<usize>; 2],
    states: Option<Slabs>,
    linear: linear::Workspace,
    attention: attention::Workspace,
    steps: u64,
    outputs: usize,
    /// While profiling: when that began, and the intervals so far.
    profile: Option<(Instant, Vec<Interval>)>,
}

struct Compiled {
    stage: Stage,
    /// One of its outputs, all of which have the same rows.
    out: Value,
    /// Where its share of a page or of a state begins.
    start: usize,
    taps: Option<Taps>,
}

impl<S: Simd> Machine<S> {
    pub fn new(s: S, cpu: &Cpu, plan: &Plan, capacity: Capacity) -> Result<Self> {
        let stages = fuse(plan)?;
        let buffers = Buffers::new(plan, &stages, capacity);
        let mut starts = vec![0];
        buffers
            .lengths
            .iter()
            .for_each(|length| starts.push(starts[starts.len() - 1] + length.next_multiple_of(LANES)));

        let (mut page_bytes, mut state_vectors) = ([0; 2], 0);
        let compile = |stage: Stage| {
            let taps = if let Stage::Conv { conv, .. } = &stage { Some(Taps::new(conv)) } else { None };
            let (total, share) = match &stage {
                Stage::Attend(attend) => {
                    let layer = &attend.attention;
                    (
                        &mut page_bytes[usize::from(layer.window.is_some())],
                        layer.kv_heads * head_bytes(layer.head_dim, plan.has_byte_cache()),
                    )
                }
                Stage::Recur(recur) => (&mut state_vectors, delta::state_len(&recur.delta)),
                _ => (&mut state_vectors, taps.as_ref().map_or(0, Taps::state_len)),
            };
            Compiled { out: stage.outputs()[0], stage, start: std::mem::replace(total, *total + share), taps }
        };
        Ok(Self {
            s,
            deterministic: cpu.deterministic,
            plan: plan.clone(),
            check: StepCheck::new(plan, capacity),
            stages: stages.into_iter().map(compile).collect(),
            weights: Weights::load(plan)?,
            pool: Pool::new(cpu.threads)?,
            memory: Region::new(starts[starts.len() - 1] * size_of::<f32>())?,
            buffers,
            starts,
            pages: page_bytes.map(Slabs::new),
            windows: [plan.has_full_attention().then_some(usize::MAX), plan.window()],
            states: plan.is_recurrent().then(|| Slabs::new(state_vectors * size_of::<Lanes>())),
            linear: Default::default(),
            attention: Default::default(),
            steps: 0,
            outputs: 0,
            profile: None,
        })
    }

    /// Allocates the pages and states that the step is the first to name, and copies states.
    fn prepare(&mut self, step: &Step) -> Result<()> {
        for span in &step.spans {
            for (kind, window) in self.windows.iter().enumerate() {
                let Some(window) = *window else { continue };
                let seen = (span.position + 1).saturating_sub(window) / PAGE_TOKENS..span.end().div_ceil(PAGE_TOKENS);
                step.table(span, kind == 1)[seen].iter().try_for_each(|&page| self.pages[kind].ensure(page))?;
            }
        }
        if let Some(states) = &mut self.states {
            // Copies cannot be repeated, so nothing may fail once they have begun.
            let copied = step.state_copies.iter().flat_map(|&(from, to)| [from, to]);
            copied.chain(step.spans.iter().map(|span| span.slot)).try_for_each(|slot| states.ensure(slot))?;
            step.state_copies.iter().for_each(|&(from, to)| states.copy(from, to));
        }
        Ok(())
    }
}

impl<S: Simd> Executor for Machine<S> {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.check.check(step)?;
        self.prepare(step)?;
        self.attention.begin(step);
        let memory = Shared::new(self.memory.get_mut(0..self.starts[self.starts.len() - 1]));
        let values = Values { plan: &self.plan, step, buffers: &self.buffers, starts: &self.starts, memory };
        let mut context = Context { s: self.s, pool: &mut self.pool, weights: &self.weights, step, values: &values };
        let states = || self.states.as_ref().expect("a plan with recurrent stages has states");
        for Compiled { stage, start, taps, .. } in self.stages.iter().filter(|stage| values.output(stage.out).rows > 0)
        {
            let began = self.profile.as_ref().map(|_| Instant::now());
            match stage {
                &Stage::Embed { table, index, scale, out } => context.embed(table, index, scale, out),
                Stage::Map(map) => context.map(map),
                Stage::Stack(stack) => context.stack(stack, &mut self.linear),
                Stage::Attend(attend) => {
                    let pages = &self.pages[usize::from(attend.attention.window.is_some())];
                    match self.plan.has_byte_cache() {
                        true => context.attend::<[i8; LANES]>(attend, pages, *start, &mut self.attention),
                        false => context.attend::<[i16; LANES]>(attend, pages, *start, &mut self.attention),
                    }
                }
                &Stage::Conv { x, activation, out, .. } => {
                    context.convolve(
                        [x, out],
                        taps.as_ref().expect("made with the stage"),
                        activation,
                        states(),
                        *start,
                    );
                }
                Stage::Recur(recur) => context.recur(recur, states(), *start, !self.deterministic),
                Stage::Route { scores, route, out } => context.route(*scores, route, *out),
                &Stage::Combine { x, route, plus, out } => context.combine(x, route, plus, out),
                &Stage::Gather { x, out } => context.gather(x, out),
            }
            if let (Some((origin, intervals)), Some(began)) = (&mut self.profile, began) {
                let (seconds, start) = (began.elapsed().as_secs_f64(), (began - *origin).as_secs_f64());
                intervals.push(Interval { name: name(&self.plan, stage), start, seconds });
            }
        }
        (self.steps, self.outputs) = (self.steps + 1, step.outputs.len());
        Ok(Ticket(self.steps))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        ensure!(ticket.0 == self.steps, "only the last step's logits are kept");
        let start = self.starts[self.buffers.home(self.plan.output())];
        Ok(self.memory.get(start..start + self.outputs * self.plan.output_width()))
    }

    fn cache_memory(&self) -> CacheMemory {
        CacheMemory {
            page: self.pages[0].bytes,
            window_page: self.pages[1].bytes,
            slot: self.states.as_ref().map_or(0, |states| states.bytes),
            // The activations are still untouched.
            room: available_memory().map(|bytes| bytes.saturating_sub(self.memory.len()) / 2),
        }
    }

    fn start_profile(&mut self) -> Result<()> {
        self.profile = Some((Instant::now(), Vec::new()));
        Ok(())
    }

    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        Ok(self.profile.take().map(|(_, intervals)| intervals).unwrap_or_default())
    }

    fn measure_bandwidth(&mut self) -> Option<f64> {
        Some(crate::bandwidth::measure(self.s, &mut self.pool, &self.weights.arena))
    }
}

/// What a profile calls a stage.
fn name(plan: &Plan, stage: &Stage) -> String {
    match stage {
        Stage::Stack(stack) => {
            let rows = stack.projections.iter().map(|p| plan.shape(p.out).width << usize::from(p.up.is_some()));
            let kind = if stack.route.is_some() { "experts" } else { "linear" };
            format!("{kind} {}x{}", rows.sum::<usize>(), plan.shape(stack.x).width)
        }
        Stage::Embed { .. } => "embed".into(),
        Stage::Map(_) => "map".into(),
        Stage::Attend(_) => "attention".into(),
        Stage::Conv { .. } => "convolution".into(),
        Stage::Recur(_) => "delta rule".into(),
        Stage::Route { .. } => "route".into(),
        Stage::Combine { .. } => "combine".into(),
        Stage::Gather { .. } => "gather".into(),
    }
}
