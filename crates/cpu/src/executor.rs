//! A compiled plan: its stages, its memory, and the loop that runs a step.

use crate::Cpu;
use crate::memory::{Region, Shared, Slabs};
use crate::ops::cache::head_bytes;
use crate::ops::{Context, Scratch, Values, adapter::Adapter, attention, conv::Taps, linear};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd};
use crate::weights::Weights;
use lowbeam_plan::stage::Stage;
use lowbeam_plan::{
    Buffers, CacheKind, CacheLayout, CacheMemory, Capacity, Executor, HostBudget, Interval, PAGE_TOKENS, Plan, Remedy,
    Result, SKILL_SLOTS, Skill, State, Step, StepCheck, Ticket, Value, WeightId, check_host_memory, ensure, fuse,
    host_cache_room,
};
use std::{collections::HashMap, sync::Arc, time::Instant};

const SMALLER_MODEL: &[Remedy] = &[Remedy::SmallerModel, Remedy::Advice("free some memory")];

pub struct Machine<S> {
    s: S,
    deterministic: bool,
    plan: Plan,
    check: StepCheck,
    /// What a cap on the memory leaves for the cache.
    left: usize,
    stages: Vec<Compiled>,
    weights: Arc<Weights>,
    /// By slot.
    skills: Vec<Option<LoadedSkill>>,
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
    budget: HostBudget,
    linear: linear::Workspace,
    attention: attention::Workspace,
    steps: u64,
    /// The last step's logits, and their rows.
    logits: (Value, usize),
    /// While profiling: when that began, and the intervals so far.
    profile: Option<(Instant, Vec<Interval>)>,
}

struct Compiled {
    stage: Stage,
    /// One of its outputs, all of which have the same rows.
    out: Value,
    /// The byte at which its region of a page or of a state slot begins.
    start: usize,
    taps: Option<Taps>,
}

impl Compiled {
    fn new(stage: Stage, start: usize) -> Self {
        let taps = if let Stage::Conv { conv, .. } = &stage { Some(Taps::new(conv)) } else { None };
        Self { out: stage.outputs()[0], stage, start, taps }
    }
}

pub struct LoadedSkill {
    plan: Plan,
    weights: Weights,
    /// Those that differ from the model's, by number.
    stages: HashMap<usize, Compiled>,
    pub adapters: HashMap<WeightId, Adapter>,
}

impl<S: Simd> Machine<S> {
    pub fn new(s: S, cpu: &Cpu, plan: &Plan, capacity: Capacity) -> Result<Self> {
        let stages = fuse(plan);
        let buffers = Buffers::new(plan, &stages, capacity);
        let mut starts = vec![0];
        buffers
            .lengths
            .iter()
            .for_each(|length| starts.push(starts[starts.len() - 1] + length.next_multiple_of(LANES)));

        let unequal = |state| matches!(state, State::KvCache(cache) if cache.key_dim != cache.value_dim);
        ensure!(!plan.states().any(|(_, state)| unequal(state)), "the CPU needs keys and values of one width");
        let layout = CacheLayout::new(plan, &stages, |state| region_bytes(plan, state));
        let compile = |(index, stage)| Compiled::new(stage, layout.region(index).map_or(0, |region| region.start));
        let activation_bytes = starts[starts.len() - 1] * size_of::<f32>();
        let weight_bytes: usize = plan.held_weights().map(|(_, matrix)| matrix.stored_bytes()).sum();
        plan.memory_left_after(weight_bytes)?;
        check_host_memory(weight_bytes + activation_bytes, "the model's weights and activations", SMALLER_MODEL)?;
        let weights = Arc::new(Weights::load(plan, None, cpu.amx)?);
        let taken = weights.arena.contents().map(<[u8]>::len).sum::<usize>() + activation_bytes;
        Ok(Self {
            s,
            left: plan.memory_left_after(taken)?,
            deterministic: cpu.deterministic,
            plan: plan.clone(),
            check: StepCheck::new(plan, capacity),
            stages: stages.into_iter().enumerate().map(compile).collect(),
            weights,
            skills: (0..=SKILL_SLOTS).map(|_| None).collect(),
            pool: Pool::new(cpu.threads)?,
            memory: Region::new(activation_bytes)?,
            buffers,
            starts,
            pages: [CacheKind::Page, CacheKind::WindowPage].map(|kind| Slabs::new(layout.bytes(kind))),
            windows: [plan.has_full_attention().then_some(usize::MAX), plan.window()],
            states: plan.is_recurrent().then(|| Slabs::new(layout.bytes(CacheKind::Slot))),
            budget: HostBudget::default(),
            linear: Default::default(),
            attention: Default::default(),
            steps: 0,
            logits: (plan.output(), 0),
            profile: None,
        })
    }

    /// Allocates the pages and states that the step is the first to name, and copies states.
    fn prepare(&mut self, step: &Step) -> Result<()> {
        for span in &step.spans {
            for (kind, window) in self.windows.iter().enumerate() {
                let Some(window) = *window else { continue };
                let seen = (span.position + 1).saturating_sub(window) / PAGE_TOKENS..span.end().div_ceil(PAGE_TOKENS);
                step.block_table(span, kind == 1)[seen].iter().try_for_each(|&page| self.pages[kind].ensure(page))?;
            }
        }
        if let Some(states) = &mut self.states {
            // Copies cannot be repeated, so nothing may fail once they have begun.
            let copied = step.state_copies.iter().flat_map(|&(from, to)| [from, to]);
            let written = step.spans.iter().flat_map(|span| step.saved_states(span).iter().copied().chain([span.slot]));
            copied.chain(written).try_for_each(|slot| states.ensure(slot))?;
            step.state_copies.iter().for_each(|&(from, to)| states.copy(from, to));
        }
        Ok(())
    }
}

impl<S: Simd> Executor for Machine<S> {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.check.check(step)?;
        self.prepare(step)?;
        let memory = &Shared::new(self.memory.get_mut(0..self.starts[self.starts.len() - 1]));
        let states = || self.states.as_ref().expect("a plan with recurrent stages has states");
        let (model, skills) = (&self.plan, &self.skills[..]);
        let stages = self.stages.iter().enumerate().take(step.stages().end).skip(step.stages().start);
        let stages = stages.filter(|(_, shared)| model.runs(shared.out, step.drafting) && model.holds(shared.out));
        let runs = stages.flat_map(|(at, shared)| {
            let has_own =
                move |slot: u32| skills[slot as usize].as_ref().is_some_and(|skill| skill.stages.contains_key(&at));
            step.runs(has_own).map(move |(slot, spans)| (at, shared, &skills[slot as usize], spans))
        });
        for (at, shared, skill, spans) in runs {
            let (plan, weights, Compiled { stage, out, start, taps }) = match skill {
                Some(skill) => (&skill.plan, &skill.weights, &skill.stages[&at]),
                None => (model, &*self.weights, shared),
            };
            let slice = (spans.len() < step.spans.len()).then(|| step.slice(spans));
            let (step, before) = slice.as_ref().map_or((step, Default::default()), |(step, before)| (step, *before));
            let values = Values { plan, model, step, before, buffers: &self.buffers, starts: &self.starts, memory };
            if values.output(*out).rows == 0 {
                continue;
            }
            let mut context = Context { s: self.s, pool: &mut self.pool, weights, skills, step, values: &values };
            let began = self.profile.as_ref().map(|_| Instant::now());
            match stage {
                &Stage::Embed { table, index, scale, out } => context.embed(table, index, scale, out),
                Stage::Input { .. } => {}
                Stage::Rope { x, rope, out } => context.rope(*x, rope, *out),
                Stage::Elementwise(map) => context.map(map),
                Stage::Projections(stack) => context.stack(stack, &mut self.linear),
                Stage::Attention(attend) => {
                    let pages = &self.pages[usize::from(attend.attention.window.is_some())];
                    match self.plan.has_int8_kv_cache() {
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
                        *start / size_of::<Lanes>(),
                    );
                }
                Stage::Delta(recur) => context.recur(recur, states(), *start / size_of::<Lanes>(), !self.deterministic),
                Stage::Route { scores, route, out } => context.route(*scores, route, *out),
                &Stage::Combine { x, route, plus, out } => context.combine(x, route, plus, out),
                &Stage::Gather { x, out } => context.gather(x, out),
                &Stage::MtpHidden { x, out } => context.recall(x, out),
            }
            if let (Some((origin, intervals)), Some(began)) = (&mut self.profile, began) {
                let (seconds, start) = (began.elapsed().as_secs_f64(), (began - *origin).as_secs_f64());
                intervals.push(Interval { name: name(plan, stage), lane: String::new(), start, seconds });
            }
        }
        if step.ends() {
            (self.steps, self.logits) = (self.steps + 1, (self.plan.logits(step.drafting), step.outputs.len()));
        }
        Ok(Ticket(self.steps))
    }

    fn write(&mut self, value: Value, numbers: &[f32]) -> Result<()> {
        let start = self.starts[self.buffers.checked_buffer_of(value, numbers.len())?];
        self.pool.copy(numbers, self.memory.get_mut(start..start + numbers.len()));
        Ok(())
    }

    fn read(&mut self, value: Value, numbers: &mut [f32]) -> Result<()> {
        let start = self.starts[self.buffers.checked_buffer_of(value, numbers.len())?];
        self.pool.copy(self.memory.get(start..start + numbers.len()), numbers);
        Ok(())
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        ensure!(ticket.0 == self.steps, "only the last step's logits are kept");
        let start = self.starts[self.buffers.buffer_of(self.logits.0)];
        Ok(self.memory.get(start..start + self.logits.1 * self.plan.output_width()))
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        let index = self.check.set_skill(slot, false)?;
        self.skills[index] = None;
        let Some(skill) = skill else { return Ok(()) };
        let stages = skill.stages(self.stages.iter().map(|compiled| &compiled.stage))?.into_iter();
        let adapters = skill.adapters().iter().map(|(&id, adapter)| Ok((id, Adapter::new(adapter)?)));
        self.skills[index] = Some(LoadedSkill {
            plan: skill.plan().clone(),
            weights: Weights::load(skill.plan(), Some(self.weights.clone()), self.weights.arena.amx)?,
            stages: stages.map(|(at, stage)| (at, Compiled::new(stage, self.stages[at].start))).collect(),
            adapters: adapters.collect::<Result<_>>()?,
        });
        self.check.set_skill(slot, true).map(drop)
    }

    fn cache_memory(&self) -> CacheMemory {
        CacheMemory {
            page: self.pages[0].bytes,
            window_page: self.pages[1].bytes,
            slot: self.states.as_ref().map_or(0, |states| states.bytes),
            // The activations are still untouched.
            room: Some(host_cache_room(self.memory.len()).unwrap_or(usize::MAX).min(self.left)),
        }
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        let slabs = match kind {
            CacheKind::Page => Some(&mut self.pages[0]),
            CacheKind::WindowPage => Some(&mut self.pages[1]),
            CacheKind::Slot => self.states.as_mut(),
        };
        let Some(slabs) = slabs else { return Ok(()) };
        self.budget.take(slabs.bytes, "more of the KV cache", &[Remedy::SmallerContext])?;
        slabs.ensure(number)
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

/// The bytes that a state takes in one page, or in one sequence's slot.
fn region_bytes(plan: &Plan, state: &State) -> usize {
    match *state {
        State::KvCache(cache) => cache.kv_heads * head_bytes(cache.key_dim, plan.has_int8_kv_cache()),
        State::ConvHistory { channels, positions } => channels.div_ceil(LANES) * positions * size_of::<Lanes>(),
        State::LinearAttention { heads, key_dim, value_dim } => {
            heads * value_dim.div_ceil(LANES) * key_dim * size_of::<Lanes>()
        }
    }
}

/// What a profile calls a stage.
fn name(plan: &Plan, stage: &Stage) -> String {
    match stage {
        Stage::Projections(stack) => {
            let rows = stack.projections.iter().map(|p| plan.shape(p.out).width << usize::from(p.up.is_some()));
            let kind = if stack.route.is_some() { "experts" } else { "linear" };
            format!("{kind} {}x{}", rows.sum::<usize>(), plan.shape(stack.x).width)
        }
        Stage::Input { .. } => "input".into(),
        Stage::Rope { .. } => "rope".into(),
        Stage::Embed { .. } => "embed".into(),
        Stage::Elementwise(_) => "map".into(),
        Stage::Attention(_) => "attention".into(),
        Stage::Conv { .. } => "convolution".into(),
        Stage::Delta(_) => "delta rule".into(),
        Stage::Route { .. } => "route".into(),
        Stage::Combine { .. } => "combine".into(),
        Stage::Gather { .. } | Stage::MtpHidden { .. } => "gather".into(),
    }
}
