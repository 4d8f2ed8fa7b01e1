//! The scheduler: which sequences run, which wait, and what each gets of the next step. It is integer logic, and knows
//! no tensor.
//!
//! A sequence starts in the waiting queue. Admission moves it to the running queue, where it has a sequence slot and
//! memory. Preemption moves it back and leaves its KV cache in the prefix cache, so it recomputes only what has been
//! evicted when it starts again.
//!
//! Slots and memory go by [rank](crate::sequence::Rank). A sequence that has no room yet is passed by those that have,
//! and takes the room back from them as soon as that would let it run. The first in rank always runs, or fails if it
//! cannot fit alone. So nobody starves.

mod admission;
mod batch;

use crate::{
    Client, Ending, Error, Interest, Layout, Limits, Request, Result,
    queue::Queue,
    resources::Resources,
    sequence::{Sequence, SequenceId},
    span::ScheduledSpan,
};
use batch::Batcher;
use lowbeam_plan::Capacity;

/// Owns every sequence from its arrival to its end.
pub(crate) struct Scheduler {
    /// The sequences that are new or preempted. They hold no memory.
    waiting: Queue,
    /// The sequences that have a sequence slot, paused ones included.
    running: Queue,
    /// The most sequences that run at once.
    sequence_slots: usize,
    layout: Layout,
    /// The most positions in a sequence.
    context: usize,
    batcher: Batcher,
    /// The number of requests so far, from which ids are made.
    arrivals: u64,
    departures: Departures,
    counters: SchedulerCounters,
}

/// What the scheduler has planned for the next step.
pub(crate) struct SchedulerOutput<'a> {
    /// The spans in the step's order, with their memory reserved. There may be none.
    pub spans: &'a mut [ScheduledSpan],
    /// The running sequences, which the spans name by index.
    pub running: &'a mut [Sequence],
    /// Whether a sequence was preempted or has ended, so that scheduling again may find work even if this found none.
    pub should_retry: bool,
}

/// What has freed room since scheduling for the present step began.
#[derive(Default)]
struct Departures {
    has_preempted: bool,
    has_finished: bool,
}

/// The scheduler's part of the [`Totals`](crate::Totals).
#[derive(Clone, Copy, Default)]
pub(crate) struct SchedulerCounters {
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub preemptions: u64,
}

impl Scheduler {
    /// `limits` and `capacity` must have been fitted to the memory.
    pub fn new(layout: Layout, capacity: Capacity, limits: Limits) -> Self {
        Self {
            waiting: Queue::default(),
            running: Queue::default(),
            sequence_slots: limits.sequences,
            layout,
            context: capacity.context,
            batcher: Batcher::new(layout, capacity, limits),
            arrivals: 0,
            departures: Departures::default(),
            counters: SchedulerCounters::default(),
        }
    }

    pub fn sequence_slots(&self) -> usize {
        self.sequence_slots
    }

    pub fn counters(&self) -> SchedulerCounters {
        self.counters
    }

    pub fn waiting(&self) -> &Queue {
        &self.waiting
    }

    pub fn running(&self) -> &Queue {
        &self.running
    }

    pub fn running_mut(&mut self) -> &mut Queue {
        &mut self.running
    }

    /// Finds a sequence in either queue, unless it has ended.
    pub fn sequence_mut(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        self.running.get_mut(id).or_else(|| self.waiting.get_mut(id))
    }

    /// Puts a request, which must have passed its check, in the waiting queue.
    pub fn add(&mut self, request: Request, client: Box<dyn Client>) {
        self.arrivals += 1;
        let mut sequence = Sequence::new(SequenceId(self.arrivals), request, client, self.layout, self.context);
        sequence.index_in_group = self.sequences().filter(|older| older.shares_group_with(&sequence)).count();
        self.waiting.insert(sequence);
    }

    /// Plans the next step, and reserves the memory for it.
    pub fn schedule(&mut self, resources: &mut Resources) -> SchedulerOutput<'_> {
        self.departures = Departures::default();
        self.poll_clients(resources);
        self.reserve_for_running(resources);
        // If the running sequences did not all fit, there is no room for another.
        if !self.departures.has_preempted {
            self.admit_waiting(resources);
        }

        let has_freed_room = self.departures.has_preempted || self.departures.has_finished;
        let should_retry = has_freed_room && self.sequences().any(|sequence| !sequence.is_paused);
        let running = self.running.as_mut_slice();
        let spans = self.batcher.fill_step(running, resources);
        SchedulerOutput { spans, running, should_retry }
    }

    /// Ends a sequence of either queue, and tells its client. Only one that did not fail leaves a cached prefix.
    pub fn finish(&mut self, id: SequenceId, outcome: Result<Ending>, resources: &mut Resources) {
        let sequence = if let Some(mut sequence) = self.running.remove(id) {
            match outcome {
                Ok(_) => resources.release(&mut sequence),
                Err(_) => resources.discard(&mut sequence),
            }
            sequence
        } else {
            self.waiting.remove(id).expect("a sequence ends only once")
        };
        for other in self.running.iter_mut().chain(self.waiting.iter_mut()) {
            if other.id > id && other.shares_group_with(&sequence) {
                other.index_in_group -= 1;
            }
        }
        self.departures.has_finished = true;
        sequence.client.end(outcome);
    }

    /// Ends all that depend on the device: the running sequences, and preempted ones whose next token is in flight.
    pub fn fail_running(&mut self, error: Error, resources: &mut Resources) {
        let preempted = self.waiting.iter().filter(|sequence| sequence.output_in_flight.is_some());
        let failed = self.running.iter().chain(preempted).map(|sequence| sequence.id).collect();
        self.finish_youngest_first(failed, Err(error), resources);
    }

    fn finish_youngest_first(&mut self, mut ids: Vec<SequenceId>, outcome: Result<Ending>, resources: &mut Resources) {
        ids.sort_unstable();
        for id in ids.into_iter().rev() {
            self.finish(id, outcome.clone(), resources);
        }
    }

    /// Pauses and resumes sequences as their clients wish, and ends those whose clients have gone.
    fn poll_clients(&mut self, resources: &mut Resources) {
        let mut abandoned = Vec::new();
        for sequence in self.running.iter_mut().chain(self.waiting.iter_mut()) {
            match sequence.client.interest() {
                Interest::Now => sequence.is_paused = false,
                Interest::Later => sequence.is_paused = true,
                Interest::Gone => abandoned.push(sequence.id),
            }
        }
        self.finish_youngest_first(abandoned, Ok(Ending::Abandoned), resources);
    }

    /// Reserves the memory for each running sequence's next token, from the youngest to the oldest.
    fn reserve_for_running(&mut self, resources: &mut Resources) {
        // Preemption changes the queue on the way, so the walk goes by id and not by index.
        let mut next = self.running.youngest();
        while let Some(sequence) = next {
            let id = sequence.id;
            if sequence.pending_tokens() > 0 {
                self.reserve_or_preempt(id, resources);
            }
            next = self.running.next_older(id);
        }
    }

    /// While a sequence's next token does not fit, preempts a paused sequence, or else the last in rank. That may be
    /// the sequence itself.
    fn reserve_or_preempt(&mut self, id: SequenceId, resources: &mut Resources) {
        while !resources.reserve_next_token(&mut self.running[id]) {
            if self.running.len() == 1 {
                return self.reserve_alone_or_fail(id, resources);
            }
            let victim = self.youngest_paused().or(self.running.last_in_rank()).expect("several sequences run").id;
            self.preempt(victim, resources);
            if victim == id {
                return;
            }
        }
    }

    /// Asks the device once more for the memory of the only running sequence, which fails if that is refused.
    fn reserve_alone_or_fail(&mut self, id: SequenceId, resources: &mut Resources) {
        resources.cache.retry_allocations();
        let sequence = &mut self.running[id];
        if !resources.reserve_next_token(sequence) {
            let error = resources.out_of_memory(sequence);
            self.finish(id, Err(error), resources);
        }
    }

    /// Moves a running sequence back to the waiting queue, and its KV cache to the prefix cache.
    fn preempt(&mut self, id: SequenceId, resources: &mut Resources) {
        let mut sequence = self.running.remove(id).expect("only a running sequence is preempted");
        resources.release(&mut sequence);
        self.waiting.insert(sequence);
        self.departures.has_preempted = true;
        self.counters.preemptions += 1;
    }

    /// The first choice for preemption: a sequence that has a slot and makes no use of it.
    fn youngest_paused(&self) -> Option<&Sequence> {
        self.running.iter().rfind(|sequence| sequence.is_paused)
    }

    fn sequences(&self) -> impl Iterator<Item = &Sequence> {
        self.running.iter().chain(self.waiting.iter())
    }
}
