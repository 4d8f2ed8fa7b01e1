//! Keeps the tiles of the most recently used experts among those that stay in their file.
//!
//! All layers share the cache. Matrices of one size share a pool of slots, and every pool holds the same share of its
//! matrices. A matrix replaces the least recently used one only if its own previous use was later than that. So a
//! prefill, which sweeps over all experts, does not flush the cache.
//!
//! A *pass* is the main pass of one stage. Its tasks fill the slots that it has newly been given.

use super::{Weight, Weights};
use crate::memory::{Region, SharedSlice};
use lowbeam_plan::{Op, Plan, Result, WeightId};
use memmap2::MmapRaw;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct ExpertCache {
    /// By the id of a weight, there is an entry for each expert's matrix that stays in the file.
    entries: Vec<Option<Entry>>,
    pools: Vec<SlotPool>,
    /// The number of the present pass, from 1.
    pass: u64,
    /// The matrices whose slots the present pass fills.
    filling: Vec<WeightId>,
}

#[derive(Clone, Copy)]
struct Entry {
    pool: usize,
    /// The pass that last used it, or 0.
    last_use: u64,
    /// Its slot in its pool.
    slot: Option<usize>,
    state: SlotState,
}

#[derive(Clone, Copy, PartialEq)]
enum SlotState {
    Unused,
    Filling,
    Filled,
}

struct SlotPool {
    memory: MmapRaw,
    slot_bytes: usize,
    slot_count: usize,
    /// The matrices that have a slot, each with its last use. Slots are given out in order, and never become free.
    by_last_use: BTreeSet<(u64, WeightId)>,
}

/// The memory of one matrix in the cache.
pub struct Slot<'a> {
    pub(super) memory: SharedSlice<'a, u8>,
    /// If it is not, each task must repack its own tiles into it.
    pub is_filled: bool,
}

impl ExpertCache {
    /// A cache of at most the bytes that the plan allows. Its memory is taken as it fills.
    pub fn new(plan: &Plan, weights: &Weights) -> Result<Self> {
        let mut ids_by_size: BTreeMap<usize, BTreeSet<WeightId>> = BTreeMap::new();
        for node in plan.nodes().iter().filter(|node| matches!(node.op, Op::Experts { .. })) {
            for &id in node.op.weights().iter().filter(|&&id| plan.is_offloaded(id)) {
                if let Weight::Packed(matrix) = weights.get(id) {
                    ids_by_size.entry(matrix.slot_bytes()).or_default().insert(id);
                }
            }
        }
        let mut cache = Self { entries: vec![None; plan.weights().len()], ..Self::default() };
        let all_bytes: usize = ids_by_size.iter().map(|(slot_bytes, ids)| slot_bytes * ids.len()).sum();
        let cache_bytes = plan.expert_cache_bytes().min(all_bytes);
        for (pool, (slot_bytes, ids)) in ids_by_size.into_iter().enumerate() {
            let slot_count = (ids.len() as u128 * cache_bytes as u128 / all_bytes as u128) as usize;
            let memory = Region::new(slot_count * slot_bytes)?.into_raw();
            cache.pools.push(SlotPool { memory, slot_bytes, slot_count, by_last_use: BTreeSet::new() });
            for id in ids {
                cache.entries[id.0] = Some(Entry { pool, last_use: 0, slot: None, state: SlotState::Unused });
            }
        }
        Ok(cache)
    }

    /// Whether no expert stays in the file.
    pub fn is_idle(&self) -> bool {
        self.pools.is_empty()
    }

    /// Records that a pass is about to use these matrices, and gives slots to those that deserve one.
    pub fn begin_pass(&mut self, weights: impl Iterator<Item = WeightId> + Clone) {
        // A pass that has panicked may have filled its slots only in part.
        self.set_filling_to(SlotState::Unused);
        self.pass += 1;
        // The hits go first, so that none of them loses its slot to another.
        for id in weights.clone() {
            if self.entry(id).is_some_and(|entry| entry.state == SlotState::Filled) {
                self.record_use(id);
            }
        }
        for id in weights {
            if self.entry(id).is_some_and(|entry| entry.state != SlotState::Filled) {
                self.record_use(id);
            }
        }
    }

    /// Records that all tasks of the pass have run.
    pub fn end_pass(&mut self) {
        self.set_filling_to(SlotState::Filled);
    }

    /// The slot that the present pass is to use for a matrix, if any.
    pub fn slot(&self, id: WeightId) -> Option<Slot<'_>> {
        let entry = self.entry(id).filter(|entry| entry.state != SlotState::Unused)?;
        let pool = &self.pools[entry.pool];
        let start = entry.slot? * pool.slot_bytes;
        let memory = SharedSlice::of_map(&pool.memory, start..start + pool.slot_bytes);
        Some(Slot { memory, is_filled: entry.state == SlotState::Filled })
    }

    /// A skill's own matrices lie past the end of the list.
    fn entry(&self, id: WeightId) -> Option<Entry> {
        *self.entries.get(id.0)?
    }

    fn record_use(&mut self, id: WeightId) {
        let Some(mut entry) = self.entry(id) else { return };
        if entry.last_use == self.pass {
            // Two jobs use this matrix, and they must not both write its slot.
            if entry.state == SlotState::Filling {
                self.entries[id.0] = Some(Entry { state: SlotState::Unused, ..entry });
            }
            return;
        }
        entry.slot = entry.slot.or_else(|| self.take_slot(entry));
        if entry.slot.is_some() {
            let by_last_use = &mut self.pools[entry.pool].by_last_use;
            by_last_use.remove(&(entry.last_use, id));
            by_last_use.insert((self.pass, id));
            if entry.state == SlotState::Unused {
                entry.state = SlotState::Filling;
                self.filling.push(id);
            }
        }
        self.entries[id.0] = Some(Entry { last_use: self.pass, ..entry });
    }

    /// A slot that is still free, or that of a matrix which has not been used since this one was.
    fn take_slot(&mut self, entry: Entry) -> Option<usize> {
        let pool = &mut self.pools[entry.pool];
        if pool.by_last_use.len() < pool.slot_count {
            return Some(pool.by_last_use.len());
        }
        let &(_, oldest_id) = pool.by_last_use.first().filter(|&&(last_use, _)| last_use < entry.last_use)?;
        pool.by_last_use.pop_first();
        let oldest = self.entries[oldest_id.0].as_mut()?;
        oldest.state = SlotState::Unused;
        oldest.slot.take()
    }

    fn set_filling_to(&mut self, state: SlotState) {
        for id in self.filling.drain(..) {
            if let Some(entry) = self.entries[id.0].as_mut().filter(|entry| entry.state == SlotState::Filling) {
                entry.state = state;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A cache with two slots for four matrices.
    fn cache() -> ExpertCache {
        let memory = Region::new(2).unwrap().into_raw();
        let pool = SlotPool { memory, slot_bytes: 1, slot_count: 2, by_last_use: BTreeSet::new() };
        let entry = Entry { pool: 0, last_use: 0, slot: None, state: SlotState::Unused };
        ExpertCache { entries: vec![Some(entry); 4], pools: vec![pool], ..ExpertCache::default() }
    }

    /// Runs a pass for each digit, and says whether its matrix was a hit, was filled in, or passed the cache by.
    fn outcomes(cache: &mut ExpertCache, digits: &str) -> String {
        let run_pass = |digit: u8| {
            let id = WeightId(usize::from(digit - b'0'));
            cache.begin_pass([id].into_iter());
            let outcome = cache.slot(id).map_or('-', |slot| if slot.is_filled { 'h' } else { 'f' });
            cache.end_pass();
            outcome
        };
        digits.bytes().map(run_pass).collect()
    }

    #[test]
    fn a_sweep_keeps_the_cache_and_a_new_favourite_enters_it() {
        assert_eq!(outcomes(&mut cache(), "012301230123"), "ff--hh--hh--");
        assert_eq!(outcomes(&mut cache(), "0122210"), "ff-fhh-");
    }

    #[test]
    fn a_slot_is_filled_by_one_job_and_counts_only_once_its_pass_has_ended() {
        let mut cache = cache();
        cache.begin_pass([0, 1, 1].map(WeightId).into_iter());
        assert!(cache.slot(WeightId(0)).is_some() && cache.slot(WeightId(1)).is_none());
        assert_eq!(outcomes(&mut cache, "0101"), "ffhh");
    }
}
