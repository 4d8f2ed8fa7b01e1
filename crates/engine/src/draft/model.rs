//! Drafting with a smaller model, which has a cache of its own. It reads a sequence's new tokens only when a draft is
//! wanted, and keeps nothing of its guesses.

use super::run_greedily;
use crate::{
    Layout, Limits,
    cache::{Cache, Held},
    scope::Origin,
    sequence::Sequence,
};
use lowbeam_plan::{Backend, CacheMemory, Capacity, Executor, Plan, Result, Step};
use std::collections::HashMap;

pub struct DraftModel {
    executor: Box<dyn Executor>,
    capacity: Capacity,
    cache: Cache,
    /// By the ids of running sequences.
    held: HashMap<u64, Held>,
}

impl DraftModel {
    pub fn new(backend: &dyn Backend, plan: &Plan, limits: Limits) -> Result<Self> {
        let layout = Layout::of(plan);
        Ok(Self::with_executor(backend.compile(plan, layout.capacity(limits))?, layout, limits))
    }

    pub fn with_executor(executor: Box<dyn Executor>, layout: Layout, limits: Limits) -> Self {
        let capacity = layout.capacity(limits);
        Self { executor, capacity, cache: Cache::new(layout, capacity, limits.sequences), held: HashMap::new() }
    }

    /// Its cache grows with the model's, and so adds to what that costs.
    pub(crate) fn memory(&self) -> CacheMemory {
        self.executor.cache_memory()
    }

    pub(crate) fn limit_pages(&mut self, pages: usize) {
        self.cache.pages.capacity = self.cache.pages.capacity.min(pages);
    }

    /// With the sequence's `tokens`, a later one may start from what was read of them.
    pub(crate) fn release(&mut self, id: u64, tokens: Option<&[u32]>) {
        self.held.remove(&id).into_iter().for_each(|held| self.cache.give_back(held, tokens));
    }

    /// Guesses so many tokens, below `vocabulary`, for each of the sequences at these places. Those that it has no room
    /// for get none.
    pub(super) fn run(
        &mut self,
        sequences: &mut [Sequence],
        mut asked: Vec<(usize, usize)>,
        vocabulary: usize,
    ) -> Result<()> {
        self.cache.forget_refusals();
        asked.retain(|&(at, count)| self.admit(&sequences[at], count));
        let (mut unread, mut going) = (asked.clone(), Vec::new());
        while !unread.is_empty() {
            let (mut step, first) = (Step::default(), going.len());
            unread.retain(|&(at, count)| {
                let Sequence { id, tokens, .. } = &sequences[at];
                let held = self.held.get_mut(id).expect("it is admitted");
                let end = tokens.len().min(held.len + self.capacity.rows - step.tokens.len());
                if self.cache.reserve_span(held, end, self.executor.as_mut()) < end {
                    return false;
                }
                if end > held.len {
                    self.cache.add_span(held, &tokens[held.len..end], usize::from(end == tokens.len()), &mut step);
                    held.len = end;
                    going.extend((end == tokens.len()).then_some((at, count, 0)));
                }
                end < tokens.len()
            });
            if !step.tokens.is_empty() {
                going[first..].iter_mut().zip(self.step(&mut step)?).for_each(|(own, token)| own.2 = token);
            }
            self.held.values_mut().for_each(|held| self.cache.commit(held, held.len));
        }

        // A recurrent state is saved before the guesses change it.
        let mut snapshots = Vec::new();
        going.retain(|&(at, ..)| {
            let slot = self.held[&sequences[at].id].slot;
            let copy = slot.and_then(|slot| self.cache.copy_slot(slot, self.executor.as_mut()));
            let is_safe = slot.is_none() || copy.is_some();
            snapshots.extend(is_safe.then_some((at, copy)));
            is_safe
        });
        let vocabulary = vocabulary.min(self.cache.layout.vocabulary);
        while !going.is_empty() {
            let mut step = Step::default();
            going.retain(|&(at, count, token)| {
                let (Sequence { id, draft, .. }, known) = (&mut sequences[at], (token as usize) < vocabulary);
                draft.tokens.extend(known.then_some(token));
                let held = self.held.get_mut(id).filter(|_| known && draft.tokens.len() < count);
                let Some(held) = held else { return false };
                let end = held.len + 1;
                let fits = self.cache.reserve_span(held, end, self.executor.as_mut()) == end;
                if fits {
                    self.cache.add_span(held, &[token], 1, &mut step);
                    held.len = end;
                }
                fits
            });
            if !going.is_empty() {
                going.iter_mut().zip(self.step(&mut step)?).for_each(|(own, token)| own.2 = token);
            }
        }
        for (at, snapshot) in snapshots {
            let held = self.held.get_mut(&sequences[at].id).expect("it is admitted");
            self.cache.go_back(held, sequences[at].tokens.len(), snapshot);
        }
        Ok(())
    }

    fn admit(&mut self, Sequence { id, tokens, origin, .. }: &Sequence, count: usize) -> bool {
        // Adopting pins pages, for which there is always room.
        let held = self.held.entry(*id).or_insert_with(|| {
            let origin = Origin { skill: 0, ..origin.clone() };
            let found = self.cache.find(&tokens[..tokens.len() - 1], &origin);
            self.cache.adopt(found, origin, self.executor.as_mut())
        });
        let (known, end) = (|&token: &u32| (token as usize) < self.cache.layout.vocabulary, tokens.len() + count - 1);
        tokens[held.len..].iter().all(known)
            && end <= self.capacity.context
            && self.cache.reserve(held, end, self.executor.as_mut())
    }

    fn step(&mut self, step: &mut Step) -> Result<Vec<u32>> {
        step.state_copies.append(&mut self.cache.copies);
        run_greedily(self.executor.as_mut(), step, self.cache.layout.logits)
    }
}
