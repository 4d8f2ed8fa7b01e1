//! The requests, from their arrival to their end.

use crate::{
    Client, Ending, Layout, Limits, Request, Result, Sampler,
    cache::Cache,
    prefix::page_start,
    sequence::Sequence,
    step::{Flight, Member},
};
use lowbeam_plan::{Backend, Capacity, Executor, Plan, Step};

/// The most prefixes that are kept, for each place. It bounds the search for one, and the memory that they tie up.
const PREFIXES_PER_PLACE: usize = 8;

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
}

pub struct Engine {
    pub(crate) executor: Box<dyn Executor>,
    /// As much of the executor's as the memory holds.
    pub(crate) capacity: Capacity,
    /// The most sequences that run at once.
    pub(crate) places: usize,
    pub(crate) cache: Cache,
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
    pub(crate) readers: Vec<(usize, usize)>,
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
        let limits = layout.fit(asked, executor.cache_memory());
        let capacity = layout.capacity(limits);
        Self {
            executor,
            capacity,
            places: limits.sequences,
            cache: Cache::new(layout, capacity, PREFIXES_PER_PLACE * limits.sequences),
            sequences: Vec::new(),
            arrivals: 0,
            totals: Totals::default(),
            step: Step::default(),
            members: Vec::new(),
            flight: None,
            in_flight: Vec::new(),
            sampler: Sampler::default(),
            readers: Vec::new(),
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
            totals: self.totals,
        }
    }

    /// Empties the prefix cache.
    pub fn forget(&mut self) {
        self.cache.clear_prefixes();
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
        self.sequences.push(Sequence { marks, ..Sequence::new(self.arrivals, request, client) });
    }

    pub(crate) fn end(&mut self, at: usize, outcome: Result<Ending>) {
        let Sequence { held, tokens, transient, client, .. } = self.sequences.remove(at);
        self.cache.give_back(held, (outcome.is_ok() && !transient).then_some(&tokens));
        client.end(outcome);
    }
}

/// Where a sequence is, if it has not ended.
pub(crate) fn position(sequences: &[Sequence], id: u64) -> Option<usize> {
    sequences.binary_search_by_key(&id, |sequence| sequence.id).ok()
}
