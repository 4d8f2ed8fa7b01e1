//! The sequences, from their start to their release.

use crate::{
    Error, Layout, Limits, Request, Result, Sampler, SequenceId, Status,
    cache::{Cache, Held},
    sequence::Sequence,
    step::Member,
};
use lowbeam_plan::{Backend, Capacity, Executor, Plan, Step, Ticket};

/// The parts of the cache in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub pages: usize,
    pub window_pages: usize,
    pub slots: usize,
}

pub struct Engine {
    pub(crate) executor: Box<dyn Executor>,
    pub(crate) capacity: Capacity,
    pub(crate) cache: Cache,
    /// Oldest start first.
    pub(crate) sequences: Vec<Sequence>,
    max_sequences: usize,
    started: u64,
    pub(crate) sampler: Sampler,
    pub(crate) step: Step,
    /// One for each span of `step`.
    pub(crate) members: Vec<Member>,
    /// The step that the device picks tokens for and that has not been waited for, and its members.
    pub(crate) flight: Option<Ticket>,
    pub(crate) in_flight: Vec<Member>,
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
            flight: None,
            in_flight: Vec::new(),
        }
    }

    /// The device, to measure or profile it. Steps go through [`step`](Self::step).
    pub fn executor(&mut self) -> &mut dyn Executor {
        self.land();
        self.executor.as_mut()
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
        // A cache can be trusted only once the step that writes it has ended well.
        self.land();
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
        let sequence = Sequence {
            id,
            status,
            tokens,
            held,
            prompt_len,
            max_tokens,
            sampling,
            logits_from,
            boundary,
            output: None,
            picked: None,
        };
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

    pub(crate) fn find(&self, id: SequenceId) -> Option<usize> {
        id.find_in(&self.sequences)
    }
}
