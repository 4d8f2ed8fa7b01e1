//! Drafting with a smaller model, which has a KV cache of its own. It computes a sequence's new tokens only when a
//! draft is wanted, and rolls its own draft tokens back at once.

use super::{DraftRequest, greedy::run_greedily};
use crate::{
    Layout, Limits,
    kv_cache::{BlockTables, KvCacheManager},
    scope::Origin,
    sequence::{Sequence, SequenceId},
};
use lowbeam_plan::{Backend, CacheMemory, Capacity, Executor, Plan, Result, Step};
use std::collections::BTreeMap;

/// A compiled draft model.
pub struct DraftModel {
    device: Box<dyn Executor>,
    capacity: Capacity,
    cache: KvCacheManager,
    /// The block tables of the running sequences that it has drafted for. The map is ordered, so that pages are freed
    /// in the same order on every run.
    blocks: BTreeMap<SequenceId, BlockTables>,
}

/// A draft that is being made.
struct GrowingDraft {
    request: DraftRequest,
    /// The token that the last step predicted, which has not joined the draft yet.
    token: u32,
}

/// What a sequence got of a step of catching up.
enum Chunk {
    /// It has tokens left for a further step.
    Partial,
    /// The step runs its last token, and has an output for it.
    Last,
    NoMemory,
}

/// What to restore of a sequence once its draft is made.
struct Rollback {
    /// The sequence's index in the running queue.
    index: usize,
    /// The slot with a copy of its recurrent state, if the model has one.
    saved_state: Option<u32>,
}

impl DraftModel {
    /// Compiles the plan, which loads its weights.
    pub fn new(backend: &dyn Backend, plan: &Plan, limits: Limits) -> Result<Self> {
        let layout = Layout::of(plan);
        let executor = backend.compile(plan, layout.capacity(limits))?;
        Ok(Self::with_executor(executor, layout, limits))
    }

    /// Takes an executor that was compiled for `layout.capacity(limits)`.
    pub fn with_executor(executor: Box<dyn Executor>, layout: Layout, limits: Limits) -> Self {
        let capacity = layout.capacity(limits);
        let max_prefixes = limits.sequences;
        let cache = KvCacheManager::new(layout, capacity, max_prefixes);
        Self { device: executor, capacity, cache, blocks: BTreeMap::new() }
    }

    pub(crate) fn cache_memory(&self) -> CacheMemory {
        self.device.cache_memory()
    }

    pub(crate) fn limit_pages(&mut self, pages: usize) {
        self.cache.limit_pages(pages);
    }

    /// Takes back the memory of a sequence that stops running. A later one may start from what was computed of it.
    pub(crate) fn release_to_prefix_cache(&mut self, sequence: &Sequence) {
        if let Some(blocks) = self.blocks.remove(&sequence.id) {
            self.cache.release_to_prefix_cache(blocks, &sequence.tokens);
        }
    }

    /// Takes back the memory of a sequence that stops running, and keeps nothing.
    pub(crate) fn discard(&mut self, sequence: &Sequence) {
        if let Some(blocks) = self.blocks.remove(&sequence.id) {
            self.cache.discard(blocks);
        }
    }

    /// Makes the drafts that are asked for, of tokens below the model's `vocabulary`. A sequence for which there is no
    /// room gets a shorter draft, or none.
    pub(super) fn draft(
        &mut self,
        mut requests: Vec<DraftRequest>,
        running: &mut [Sequence],
        vocabulary: usize,
    ) -> Result<()> {
        self.cache.retry_allocations();
        requests.retain(|request| self.admit(&running[request.index], request.length));
        let mut drafts = self.catch_up(requests, running)?;
        let rollbacks = self.save_states(&mut drafts, running);

        let vocabulary = vocabulary.min(self.cache.layout().vocabulary);
        loop {
            let mut step = Step::default();
            drafts.retain(|draft| {
                let is_known = (draft.token as usize) < vocabulary;
                is_known && self.extend_draft(draft, &mut running[draft.request.index], &mut step)
            });
            if drafts.is_empty() {
                break;
            }
            for (draft, token) in drafts.iter_mut().zip(self.run(&mut step)?) {
                draft.token = token;
            }
        }

        for Rollback { index, saved_state } in rollbacks {
            let sequence = &running[index];
            let blocks = self.blocks.get_mut(&sequence.id).expect("the sequence was admitted");
            self.cache.roll_back(blocks, sequence.tokens.len(), saved_state);
        }
        Ok(())
    }

    /// Says whether this model can run a sequence and a draft of `length`, and reserves the pages for that.
    fn admit(&mut self, sequence: &Sequence, length: usize) -> bool {
        let tokens = &sequence.tokens;
        let blocks = self.blocks.entry(sequence.id).or_insert_with(|| {
            // The draft model has no skills, and reads an image's tokens as text.
            let origin = Origin { scope: sequence.origin.scope.clone(), ..Origin::default() };
            let prefix = self.cache.find_prefix(&tokens[..tokens.len() - 1], &origin);
            // Adopting a prefix only pins pages, for which there is always room.
            self.cache.adopt(prefix, origin, self.device.as_mut())
        });
        let vocabulary = self.cache.layout().vocabulary;
        // The last draft token is never run.
        let end = tokens.len() + length - 1;
        tokens[blocks.len..].iter().all(|&token| (token as usize) < vocabulary)
            && end <= self.capacity.context
            && self.cache.reserve_pages(blocks, end, self.device.as_mut())
    }

    /// Runs the tokens that this model has not seen, in as many steps as that takes. Each sequence has at least one:
    /// the token that was just sampled. Returns the start of a draft for each that found the memory.
    fn catch_up(&mut self, mut requests: Vec<DraftRequest>, running: &[Sequence]) -> Result<Vec<GrowingDraft>> {
        let mut drafts = Vec::new();
        while !requests.is_empty() {
            let mut step = Step::default();
            let mut caught_up = Vec::new();
            requests.retain(|&request| match self.add_chunk(&running[request.index], &mut step) {
                Chunk::Partial => true,
                Chunk::Last => {
                    caught_up.push(request);
                    false
                }
                Chunk::NoMemory => false,
            });
            if !step.tokens.is_empty() {
                for (request, token) in caught_up.into_iter().zip(self.run(&mut step)?) {
                    drafts.push(GrowingDraft { request, token });
                }
            }
            for blocks in self.blocks.values_mut() {
                self.cache.commit(blocks, blocks.len);
            }
        }
        Ok(drafts)
    }

    /// Adds as many of a sequence's unseen tokens to a step as it has rows left.
    fn add_chunk(&mut self, sequence: &Sequence, step: &mut Step) -> Chunk {
        let blocks = self.blocks.get_mut(&sequence.id).expect("the sequence was admitted");
        let start = blocks.len;
        let free_rows = self.capacity.rows - step.tokens.len();
        let end = sequence.tokens.len().min(start + free_rows);
        if self.cache.reserve_span(blocks, end, self.device.as_mut()) < end {
            return Chunk::NoMemory;
        }
        let is_last = end == sequence.tokens.len();
        if end > start {
            let outputs = if is_last { 1 } else { 0 };
            blocks.push_span(step, start, &sequence.tokens[start..end], outputs);
            blocks.len = end;
        }
        if is_last { Chunk::Last } else { Chunk::Partial }
    }

    /// Copies each recurrent state before draft tokens change it, and drops the drafts for whose copy there is no slot.
    fn save_states(&mut self, drafts: &mut Vec<GrowingDraft>, running: &[Sequence]) -> Vec<Rollback> {
        let mut rollbacks = Vec::new();
        drafts.retain(|draft| {
            let index = draft.request.index;
            let mut saved_state = None;
            if let Some(slot) = self.blocks[&running[index].id].state_slot {
                saved_state = self.cache.copy_state(slot, self.device.as_mut());
                if saved_state.is_none() {
                    return false;
                }
            }
            rollbacks.push(Rollback { index, saved_state });
            true
        });
        rollbacks
    }

    /// Appends the predicted token to a sequence's draft. If another is wanted and there is the memory, it adds this
    /// one to the step, and says so.
    fn extend_draft(&mut self, draft: &GrowingDraft, sequence: &mut Sequence, step: &mut Step) -> bool {
        sequence.draft.tokens.push(draft.token);
        if sequence.draft.tokens.len() >= draft.request.length {
            return false;
        }
        let blocks = self.blocks.get_mut(&sequence.id).expect("the sequence was admitted");
        let end = blocks.len + 1;
        if self.cache.reserve_span(blocks, end, self.device.as_mut()) < end {
            return false;
        }
        blocks.push_span(step, blocks.len, &[draft.token], 1);
        blocks.len = end;
        true
    }

    fn run(&mut self, step: &mut Step) -> Result<Vec<u32>> {
        self.cache.move_state_copies_to(step);
        run_greedily(self.device.as_mut(), step, self.cache.layout().logits)
    }
}
