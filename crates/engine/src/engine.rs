//! The requests, from their arrival to their end.

use crate::{
    Client, Drafter, Drafting, Ending, Error, Layout, Limits, Request, Result, Sampler,
    cache::Cache,
    prefix::page_start,
    schedule::Share,
    sequence::Sequence,
    skills::Skills,
    step::{Flight, Member},
};
use lowbeam_plan::{Backend, CacheMemory, Capacity, Executor, Plan, Skill, Step};
use std::sync::Arc;

/// What the engine is doing, and has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub running: usize,
    pub waiting: usize,
    /// The full pages of running sequences.
    pub pinned_pages: usize,
    /// These three count the prefix cache too.
    pub pages: usize,
    pub window_pages: usize,
    pub slots: usize,
    /// The window pages of running sequences, a shared one once for each.
    pub pinned_window_pages: usize,
    /// The skills on the device, and how often one has been put there.
    pub skills: usize,
    pub skill_loads: u64,
    pub totals: Totals,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub steps: u64,
    pub rows: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub preemptions: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
}

pub struct Engine {
    pub(crate) executor: Box<dyn Executor>,
    /// As much of the executor's as the memory holds.
    pub(crate) capacity: Capacity,
    /// The most sequences that run at once.
    pub(crate) places: usize,
    /// See [`Limits::interleaved_rows`].
    pub(crate) interleaved_rows: usize,
    /// The work that long prompts have earned and not yet done, while short requests run beside them.
    pub(crate) long_prompt_credit: Option<isize>,
    pub(crate) cache: Cache,
    /// What the cache's pages and slots cost.
    pub(crate) memory: CacheMemory,
    pub(crate) skills: Skills,
    pub(crate) drafting: Drafting,
    /// See [`Limits::saves`].
    pub(crate) saves: usize,
    /// Running and waiting alike, oldest first.
    pub(crate) sequences: Vec<Sequence>,
    arrivals: u64,
    pub(crate) totals: Totals,
    pub(crate) step: Step,
    /// One for each span of `step`.
    pub(crate) members: Vec<Member>,
    /// The step that has not been waited for, and its members.
    pub(crate) flight: Option<Flight>,
    pub(crate) in_flight: Vec<Member>,
    // Scratch space.
    pub(crate) sampler: Sampler,
    pub(crate) shares: Vec<Share>,
    pub(crate) picks: Vec<u32>,
    pub(crate) steered: Vec<f32>,
}

impl Engine {
    /// Compiles the plan, which loads its weights.
    pub fn new(backend: &dyn Backend, plan: &Plan, limits: Limits) -> lowbeam_plan::Result<Self> {
        let layout = Layout::of(plan);
        Ok(Self::with_executor(backend.compile(plan, layout.capacity(limits))?, layout, limits))
    }

    /// Takes an executor made for `layout.capacity(limits)`.
    pub fn with_executor(executor: Box<dyn Executor>, layout: Layout, asked: Limits) -> Self {
        Self::with_drafting(executor, layout, asked, Drafting::default())
    }

    pub fn with_drafting(executor: Box<dyn Executor>, layout: Layout, asked: Limits, mut drafting: Drafting) -> Self {
        let mut memory = executor.cache_memory();
        let skill_bytes = asked.skill_bytes.or(memory.room.map(|room| room / 8)).unwrap_or(usize::MAX);
        if let Some(Drafter::Model(model)) = &drafting.drafter {
            let own = model.memory();
            memory.page += own.page;
            memory.slot += own.slot;
        }
        let limits = layout.fit(asked, memory);
        let capacity = layout.capacity(limits);
        if let Some(Drafter::Model(model)) = drafting.drafter.as_mut().filter(|_| layout.full_attention) {
            model.limit_pages(capacity.pages);
        }
        Self {
            executor,
            capacity,
            places: limits.sequences,
            interleaved_rows: limits.interleaved_rows,
            long_prompt_credit: None,
            cache: Cache::new(layout, capacity, asked.max_prefixes()),
            memory,
            skills: Skills::new(skill_bytes),
            drafting,
            saves: limits.saves,
            sequences: Vec::new(),
            arrivals: 0,
            totals: Totals::default(),
            step: Step::default(),
            members: Vec::new(),
            flight: None,
            in_flight: Vec::new(),
            sampler: Sampler::default(),
            shares: Vec::new(),
            picks: Vec::new(),
            steered: Vec::new(),
        }
    }

    /// The room that the engine uses, which may be less than was asked for.
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// The most sequences that run at once, which may be fewer than were asked for.
    pub fn places(&self) -> usize {
        self.places
    }

    /// Runs until there is nothing to do, and lends the device, to measure or profile it.
    pub fn executor(&mut self) -> &mut dyn Executor {
        while self.step() {}
        self.executor.as_mut()
    }

    pub fn usage(&self) -> Usage {
        let running = self.sequences.iter().filter(|sequence| sequence.running);
        Usage {
            running: running.clone().count(),
            waiting: self.sequences.len() - running.clone().count(),
            pinned_pages: self.cache.pins.distinct,
            pages: self.cache.pages.used(),
            window_pages: self.cache.window_pages.used(),
            slots: self.cache.slots.used(),
            pinned_window_pages: running.map(|sequence| sequence.held.window_pages.held().len()).sum(),
            skills: self.skills.count(),
            skill_loads: self.skills.loads,
            totals: self.totals,
        }
    }

    /// Empties the prefix cache.
    pub fn forget(&mut self) {
        self.cache.clear_prefixes();
    }

    /// Puts a skill on the device now, unless those in use leave no room for it.
    pub fn load_skill(&mut self, skill: &Arc<Skill>) -> Result<()> {
        self.place_skill(skill).map(drop)
    }

    pub(crate) fn place_skill(&mut self, skill: &Arc<Skill>) -> Result<Option<u32>> {
        let busy: Vec<u32> = self.sequences.iter().filter(|own| own.running).map(|own| own.skill_slot).collect();
        let placed = self
            .skills
            .sweep(self.executor.as_mut())
            .and_then(|()| self.skills.place(skill, &busy, self.executor.as_mut()));
        placed.map_err(|error| Error::Skill(error.to_string()))
    }

    /// Queues a request. One that fails its [check](Request::check) ends at once.
    pub fn add(&mut self, mut request: Request, client: Box<dyn Client>) {
        if let Err(error) = request.check(self.capacity.context, self.cache.layout.vocabulary) {
            return client.end(Err(error));
        }
        let mut marks = std::mem::take(&mut request.boundaries);
        if marks.is_empty() {
            marks.push(request.prompt.len() - 1);
        }
        marks.retain(|_| self.cache.layout.forgets() && !request.transient);
        marks.iter_mut().for_each(|mark| *mark = page_start(request.prompt.len().min(*mark)));
        self.arrivals += 1;
        let turn = self.sequences.iter().filter(|older| older.is_in_group(request.group)).count();
        self.sequences.push(Sequence { marks, turn, ..Sequence::new(self.arrivals, request, client) });
    }

    pub(crate) fn end(&mut self, at: usize, outcome: Result<Ending>) {
        self.vacate(at, outcome.is_ok());
        let ended = self.sequences.remove(at);
        let younger = self.sequences[at..].iter_mut().filter(|younger| younger.is_in_group(ended.group));
        younger.for_each(|younger| younger.turn -= 1);
        ended.client.end(outcome);
    }

    /// Takes a sequence's place and its cache, which goes to the prefix cache if it is `sound`.
    pub(crate) fn vacate(&mut self, at: usize, sound: bool) {
        let Sequence { id, held, tokens, transient, running, draft, .. } = &mut self.sequences[at];
        let tokens = (sound && !*transient).then_some(&tokens[..]);
        self.cache.give_back(std::mem::take(held), tokens);
        if let Some(Drafter::Model(model)) = &mut self.drafting.drafter {
            model.release(*id, tokens);
        }
        draft.tokens.clear();
        *running = false;
    }
}

/// Where a sequence is, if it has not ended.
pub(crate) fn position(sequences: &[Sequence], id: u64) -> Option<usize> {
    sequences.binary_search_by_key(&id, |sequence| sequence.id).ok()
}
