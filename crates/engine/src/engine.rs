//! The one place where steps are made and submitted, and tokens picked.

use crate::{
    Error, Layout, Limits, Request, Result, Sampler, SequenceId, Status,
    cache::{Cache, Held},
    row,
    sequence::Sequence,
};
use lowbeam_plan::{Backend, Capacity, Executor, Plan, Step};

/// What a step found out about a sequence.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// The logits, all finite, of the next position that the request asked for.
    Logits(&'a [f32]),
    /// The token picked, which the sequence's next step will run.
    Token(u32),
}

/// The parts of the cache in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub pages: usize,
    pub window_pages: usize,
    pub slots: usize,
}

pub struct Engine {
    executor: Box<dyn Executor>,
    capacity: Capacity,
    cache: Cache,
    /// Oldest start first.
    sequences: Vec<Sequence>,
    max_sequences: usize,
    started: u64,
    sampler: Sampler,
    step: Step,
    /// For each span of `step`, its place in `sequences` and its number of outputs.
    members: Vec<(usize, usize)>,
}

impl Engine {
    /// Compiles the plan, which loads its weights.
    pub fn new(backend: &dyn Backend, plan: &Plan, limits: Limits) -> Result<Self> {
        let layout = Layout::of(plan);
        Ok(Self::with_executor(backend.compile(plan, layout.capacity(limits))?, layout, limits))
    }

    /// Takes an executor made for `layout.capacity(limits)`.
    pub fn with_executor(executor: Box<dyn Executor>, layout: Layout, limits: Limits) -> Self {
        let capacity = layout.capacity(limits);
        Self {
            executor,
            capacity,
            cache: Cache::new(layout, capacity),
            sequences: Vec::new(),
            max_sequences: limits.sequences,
            started: 0,
            sampler: Sampler::default(),
            step: Step::default(),
            members: Vec::new(),
        }
    }

    /// How fast the device reads its memory, in bytes a second.
    pub fn measure_bandwidth(&mut self) -> Option<f64> {
        self.executor.measure_bandwidth()
    }

    pub fn usage(&self) -> Usage {
        self.cache.usage()
    }

    /// `None` once the sequence is released, resumed or evicted.
    pub fn status(&self, id: SequenceId) -> Option<Status> {
        self.find(id).map(|at| self.sequences[at].status)
    }

    /// The positions of a sequence that the cache has. Right after `start`, those that it need not run.
    pub fn cached(&self, id: SequenceId) -> usize {
        self.find(id).map_or(0, |at| self.sequences[at].held.len())
    }

    /// Makes a running sequence, evicting the oldest parked one if there is no room. A refusal changes nothing.
    pub fn start(&mut self, request: &Request) -> Result<SequenceId> {
        self.check(request)?;
        let Request { prompt, max_tokens, sampling, .. } = *request;
        let logits_from = request.logits_from.unwrap_or(usize::MAX);
        let resumed = request.resume.and_then(|id| self.find(id));
        let mut held = match resumed.filter(|&at| self.sequences[at].status == Status::Parked) {
            Some(at) => {
                let Sequence { tokens, mut held, .. } = self.sequences.remove(at);
                let shared = tokens.iter().zip(prompt).take_while(|(old, new)| old == new).count();
                // Logits are not cached, so a token whose logits are needed runs again.
                self.cache.rewind(&mut held, shared.min(prompt.len() - 1).min(logits_from));
                held
            }
            None => {
                self.make_room()?;
                Held::default()
            }
        };
        let boundary = request.boundary.filter(|_| self.cache.layout.forgets()).map(|at| at.min(prompt.len() - 1));
        if boundary == Some(held.len()) && held.len() > 0 {
            self.cache.snapshot(&mut held).inspect_err(|_| self.cache.clear(&mut held))?;
        }
        self.started += 1;
        let (id, status, tokens) = (SequenceId(self.started), Status::Running, prompt.to_vec());
        let prompt_len = prompt.len();
        let sequence = Sequence { id, status, tokens, held, prompt_len, max_tokens, sampling, logits_from, boundary };
        self.sequences.push(sequence);
        Ok(id)
    }

    /// Ends a sequence but keeps its cache for [`Request::resume`].
    pub fn park(&mut self, id: SequenceId) {
        if let Some(at) = self.find(id) {
            self.sequences[at].status = Status::Parked;
        }
    }

    /// Ends a sequence and frees its cache.
    pub fn release(&mut self, id: SequenceId) {
        if let Some(at) = self.find(id) {
            self.cache.clear(&mut self.sequences.remove(at).held);
        }
    }

    /// Runs one step for those of `ids` that are running: a row for each that decodes, and in the room left, chunks
    /// of the others' prompts in the order given. Returns the rows run, which are 0 only if none was running.
    ///
    /// Logits that are not finite fail their own sequence alone; any other error fails all that were in the step.
    pub fn step(&mut self, ids: &[SequenceId], mut report: impl FnMut(SequenceId, Event)) -> Result<usize> {
        match self.fill(ids).and_then(|()| self.run(&mut report)) {
            Ok(()) => Ok(self.step.tokens.len()),
            Err(error) => {
                for &(at, _) in &self.members {
                    let sequence = &mut self.sequences[at];
                    if sequence.status == Status::Failed || !matches!(error, Error::NotFinite { .. }) {
                        sequence.status = Status::Failed;
                        self.cache.clear(&mut sequence.held);
                    }
                }
                Err(error)
            }
        }
    }

    fn fill(&mut self, ids: &[SequenceId]) -> Result<()> {
        self.step.clear();
        self.members.clear();
        for decoding in [true, false] {
            for &id in ids {
                let Some(at) = self.find(id) else { continue };
                let sequence = &mut self.sequences[at];
                if sequence.status != Status::Running || (sequence.pending() == 1) != decoding {
                    continue;
                }
                let Capacity { rows, outputs, .. } = self.capacity;
                let (rows, outputs) =
                    sequence.next_span(rows - self.step.tokens.len(), outputs - self.step.outputs.len());
                if rows > 0 {
                    self.members.push((at, outputs));
                    let tokens = &sequence.tokens[sequence.held.len()..][..rows];
                    self.cache.add_span(&mut sequence.held, tokens, outputs, &mut self.step)?;
                }
            }
        }
        Ok(())
    }

    fn run(&mut self, report: &mut impl FnMut(SequenceId, Event)) -> Result<()> {
        if self.members.is_empty() {
            return Ok(());
        }
        let ticket = self.executor.submit(&self.step)?;
        let width = self.cache.layout.logits;
        let mut logits = self.executor.wait(ticket)?;
        let mut outcome = Ok(());
        for (span, &(at, outputs)) in self.step.spans.iter().zip(&self.members) {
            let sequence = &mut self.sequences[at];
            let (id, end) = (sequence.id, span.end());
            let rows;
            (rows, logits) = logits.split_at(outputs * width);
            self.cache.commit(&mut sequence.held, end);
            if sequence.boundary == Some(end) {
                self.cache.snapshot(&mut sequence.held)?;
            }
            if let Some(bad) = rows.chunks(width).position(|row| !row::is_finite(row)) {
                sequence.status = Status::Failed;
                outcome = outcome.and(Err(Error::NotFinite { sequence: id, position: end - outputs + bad }));
                continue;
            }
            let unasked = sequence.logits_from.saturating_sub(end - outputs);
            rows.chunks(width).skip(unasked).for_each(|row| report(id, Event::Logits(row)));
            if sequence.pending() == 0 {
                if sequence.max_tokens > 0 {
                    let (prompt, answer) = sequence.tokens.split_at(sequence.prompt_len);
                    let token = self.sampler.pick(&rows[rows.len() - width..], &sequence.sampling, prompt, answer);
                    sequence.tokens.push(token);
                    report(id, Event::Token(token));
                }
                sequence.status = sequence.status_after_pick(self.capacity.context);
            }
        }
        outcome
    }

    fn check(&self, request: &Request) -> Result<()> {
        let (tokens, context, vocabulary) = (request.prompt.len(), self.capacity.context, self.cache.layout.vocabulary);
        if tokens == 0 {
            return Err(Error::EmptyPrompt);
        }
        if tokens > context {
            return Err(Error::PromptTooLong { tokens, context });
        }
        if let Some(&token) = request.prompt.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::UnknownToken { token, vocabulary });
        }
        request.sampling.check()
    }

    fn make_room(&mut self) -> Result<()> {
        if self.sequences.len() == self.max_sequences {
            let parked = self.sequences.iter().find(|sequence| sequence.status == Status::Parked);
            self.release(parked.ok_or(Error::Busy(self.max_sequences))?.id);
        }
        Ok(())
    }

    fn find(&self, id: SequenceId) -> Option<usize> {
        self.sequences.binary_search_by_key(&id.0, |sequence| sequence.id.0).ok()
    }
}
