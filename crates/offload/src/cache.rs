//! Which expert lies in which of the GPU's slots. This is plain bookkeeping, and copies nothing.
//!
//! Time is counted in *visits*: each is one layer of one step. A slot has a *rank*, which is a time, and the slot with
//! the lowest is replaced first.

use std::collections::BTreeSet;

/// Which of the experts that have just been given slots are to stay there.
#[derive(Clone, Copy, PartialEq)]
pub enum Admission {
    /// All, so that the cache is an LRU one.
    Always,
    /// Those whose use before this one was no earlier than the last use of the experts that they would displace. A step
    /// that needs more experts than the cache holds would otherwise replace each just before the next step needs it.
    IfRecent,
}

pub struct ExpertCache {
    layers: Vec<Layer>,
    pools: Vec<Pool>,
    /// The number of the present visit, from 1.
    now: u64,
}

struct Layer {
    pool: usize,
    experts: Vec<Expert>,
}

#[derive(Clone, Copy, Default)]
struct Expert {
    slot: Option<usize>,
    /// The last visit in which a token chose it, or 0.
    last_use: u64,
}

struct Pool {
    slots: Vec<Slot>,
    /// The rank and the index of each slot.
    by_rank: BTreeSet<(u64, usize)>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// The layer and the number of its expert.
    holds: Option<(usize, usize)>,
    rank: u64,
    /// The last visit whose kernels read it.
    needed_at: u64,
}

impl Pool {
    fn set_rank(&mut self, slot: usize, rank: u64) {
        self.by_rank.remove(&(self.slots[slot].rank, slot));
        self.by_rank.insert((rank, slot));
        self.slots[slot].rank = rank;
    }
}

impl ExpertCache {
    /// An empty cache. Each layer is given as its pool and its number of experts, and each pool as its number of slots.
    pub fn new(layers: impl Iterator<Item = (usize, usize)>, pools: impl Iterator<Item = usize>) -> Self {
        let layers = layers.map(|(pool, count)| Layer { pool, experts: vec![Expert::default(); count] });
        let pools = pools.map(|count| Pool {
            slots: vec![Slot::default(); count],
            by_rank: (0..count).map(|slot| (0, slot)).collect(),
        });
        Self { layers: layers.collect(), pools: pools.collect(), now: 0 }
    }

    pub fn slot_of(&self, layer: usize, expert: usize) -> Option<usize> {
        self.layers[layer].experts[expert].slot
    }

    /// The last visit in which a token chose an expert.
    pub fn last_use(&self, layer: usize, expert: usize) -> u64 {
        self.layers[layer].experts[expert].last_use
    }

    /// Begins a visit that needs these experts. It keeps those that are in slots there, and returns the others.
    pub fn visit(&mut self, layer: usize, needed: impl Iterator<Item = usize>) -> Vec<usize> {
        self.now += 1;
        let Layer { pool, experts } = &self.layers[layer];
        let mut misses = Vec::new();
        for expert in needed {
            match experts[expert].slot {
                Some(slot) => self.pools[*pool].slots[slot].needed_at = self.now,
                None => misses.push(expert),
            }
        }
        misses
    }

    /// Whether a layer's experts all fit in slots while the kernels of another layer still read all of theirs.
    pub fn holds_both(&self, layer: usize, other: usize) -> bool {
        let [layer, other] = [&self.layers[layer], &self.layers[other]];
        layer.pool != other.pool || layer.experts.len() + other.experts.len() <= self.pools[layer.pool].slots.len()
    }

    /// Gives slots to some misses of the present visit, and returns those in order. The experts that this visit needs
    /// stay, and with `spares_last_visit` so do those of the one before. The new ones are the next to go, unless
    /// [`record_use`](Self::record_use) admits them.
    pub fn insert(&mut self, layer: usize, misses: &[usize], spares_last_visit: bool) -> Vec<usize> {
        let pool = &mut self.pools[self.layers[layer].pool];
        let first_spared = self.now - u64::from(spares_last_visit);
        let by_rank = pool.by_rank.iter().map(|&(_, slot)| slot);
        let replaceable = by_rank.filter(|&slot| pool.slots[slot].needed_at < first_spared);
        let slots: Vec<usize> = replaceable.take(misses.len()).collect();
        assert_eq!(slots.len(), misses.len(), "a pool has a slot for each expert of a layer");

        for (&expert, &slot) in misses.iter().zip(&slots) {
            if let Some((old_layer, old_expert)) = pool.slots[slot].holds.replace((layer, expert)) {
                self.layers[old_layer].experts[old_expert].slot = None;
            }
            self.layers[layer].experts[expert].slot = Some(slot);
            pool.slots[slot].needed_at = self.now;
            pool.set_rank(slot, 0);
        }
        slots
    }

    /// Notes that tokens of the present visit chose these experts, of which some have just been
    /// [inserted](Self::insert).
    pub fn record_use(
        &mut self,
        layer: usize,
        used: impl Iterator<Item = usize>,
        inserted: &[usize],
        admission: Admission,
    ) {
        let Layer { pool, experts } = &mut self.layers[layer];
        let pool = &mut self.pools[*pool];
        // The slots of the lowest ranks, one layer's worth, are where experts pass through.
        let least_last_use = match admission {
            Admission::Always => 0,
            Admission::IfRecent => pool.by_rank.iter().nth(experts.len()).map_or(0, |&(rank, _)| rank),
        };
        for expert in used {
            let Expert { slot, last_use } = &mut experts[expert];
            if let Some(slot) = *slot
                && (*last_use >= least_last_use || !inserted.contains(&expert))
            {
                pool.set_rank(slot, self.now);
            }
            *last_use = self.now;
        }
    }

    /// Gives empty slots to a layer's first experts, as a visit that needs nothing. Returns the slots in order.
    pub fn preload(&mut self, layer: usize, count: usize) -> Vec<usize> {
        self.now += 1;
        let pool = &mut self.pools[self.layers[layer].pool];
        let empty = (0..pool.slots.len()).filter(|&slot| pool.slots[slot].holds.is_none());
        let slots: Vec<usize> = empty.take(count).collect();
        for (expert, &slot) in slots.iter().enumerate() {
            pool.slots[slot].holds = Some((layer, expert));
            self.layers[layer].experts[expert].slot = Some(slot);
        }
        slots
    }

    /// Empties the slots of a layer's experts.
    pub fn evict(&mut self, layer: usize) {
        let Layer { pool, experts } = &mut self.layers[layer];
        let pool = &mut self.pools[*pool];
        for slot in experts.iter_mut().filter_map(|expert| expert.slot.take()) {
            pool.slots[slot].holds = None;
            pool.set_rank(slot, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYERS: usize = 6;
    const EXPERTS: usize = 8;

    fn cache(slots: usize) -> ExpertCache {
        ExpertCache::new([(0, EXPERTS); LAYERS].into_iter(), [slots].into_iter())
    }

    /// Fetches every miss, and returns their number.
    fn use_experts(cache: &mut ExpertCache, layer: usize, experts: &[usize], admission: Admission) -> usize {
        let misses = cache.visit(layer, experts.iter().copied());
        cache.insert(layer, &misses, false);
        cache.record_use(layer, experts.iter().copied(), &misses, admission);
        misses.len()
    }

    #[test]
    fn the_least_recently_used_expert_goes() {
        let mut cache = cache(EXPERTS);
        use_experts(&mut cache, 0, &[0, 1, 2, 3], Admission::Always);
        use_experts(&mut cache, 1, &[0, 1, 2, 3], Admission::Always);
        assert_eq!(use_experts(&mut cache, 0, &[0, 1, 3], Admission::Always), 0);
        assert_eq!(use_experts(&mut cache, 2, &[7], Admission::Always), 1);
        let kept: Vec<bool> = (0..4).map(|expert| cache.slot_of(0, expert).is_some()).collect();
        assert_eq!(kept, [true, true, false, true]);
    }

    #[test]
    fn steps_that_need_every_expert_do_not_thrash_it() {
        let all: Vec<usize> = (0..EXPERTS).collect();
        let misses_of_last_step = |admission| {
            let mut cache = cache(4 * EXPERTS);
            let mut step = || (0..LAYERS).map(|layer| use_experts(&mut cache, layer, &all, admission)).sum::<usize>();
            (0..5).map(|_| step()).last().unwrap()
        };
        assert_eq!(misses_of_last_step(Admission::Always), LAYERS * EXPERTS);
        assert!(misses_of_last_step(Admission::IfRecent) <= 3 * EXPERTS);
    }

    #[test]
    fn streaming_keeps_the_experts_that_decoding_uses() {
        let mut cache = cache(3 * EXPERTS);
        for layer in 0..LAYERS {
            use_experts(&mut cache, layer, &[layer], Admission::Always);
        }
        for layer in 0..LAYERS {
            let misses = cache.visit(layer, 0..EXPERTS);
            cache.insert(layer, &misses, layer > 0);
        }
        assert!((0..LAYERS).all(|layer| cache.slot_of(layer, layer).is_some()));
    }

    #[test]
    fn no_expert_loses_its_slot_while_a_kernel_reads_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        for slots in [EXPERTS, EXPERTS + 3, 2 * EXPERTS, 5 * EXPERTS] {
            let mut cache = cache(slots);
            let mut contents = vec![None; slots];
            let mut running: Vec<(usize, usize)> = Vec::new();
            for layer in (0..LAYERS).cycle().take(2000) {
                let needed: Vec<usize> = (0..EXPERTS).filter(|_| rng.bool()).collect();
                let overlaps = rng.bool() && !running.is_empty() && cache.holds_both(layer, running[0].0);
                if rng.u8(..8) == 0 {
                    cache.evict(layer);
                }
                let misses = cache.visit(layer, needed.iter().copied());
                for (&expert, slot) in misses.iter().zip(cache.insert(layer, &misses, overlaps)) {
                    contents[slot] = Some((layer, expert));
                }
                let admission = if rng.bool() { Admission::Always } else { Admission::IfRecent };
                cache.record_use(layer, needed.iter().copied(), &misses, admission);

                let now: Vec<(usize, usize)> = needed.iter().map(|&expert| (layer, expert)).collect();
                for &(layer, expert) in now.iter().chain(running.iter().filter(|_| overlaps)) {
                    assert_eq!(contents[cache.slot_of(layer, expert).unwrap()], Some((layer, expert)));
                }
                running = now;
            }
        }
    }
}
