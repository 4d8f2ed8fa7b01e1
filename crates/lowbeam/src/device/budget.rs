//! The accounts of several models that share the memory of their devices.
//!
//! A KV cache takes memory only as it fills, so a device's free memory does not tell what is still to be had. Each
//! model therefore reserves all that it may grow to, and the next is let in only if its own reservation fits beside.

use crate::error::HolderId;
use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// One budget for each device, shared by the models that are [loaded with it](crate::ModelBuilder::budget). Clones
/// share their accounts. A model's share returns when its last handle is dropped.
///
/// ```no_run
/// # use lowbeam::{MemoryBudget, Model};
/// let budget = MemoryBudget::new();
/// let first = Model::builder().budget(&budget).load("first.gguf")?;
/// let second = match Model::builder().budget(&budget).load("second.gguf") {
///     Err(error) if first.is_in_the_way_of(&error) => {
///         drop(first);
///         Model::builder().budget(&budget).load("second.gguf")?
///     }
///     loaded => loaded?,
/// };
/// # Ok::<(), lowbeam::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct MemoryBudget {
    ledger: Arc<Mutex<Ledger>>,
}

/// A memory that several models may draw on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pool {
    /// What the device with this name offers, within its cap.
    Device(String),
    /// The host's memory, which the CPU shares with any GPU that has none of its own.
    Host,
}

/// What a model asks of one pool.
#[derive(Clone, Debug)]
pub(crate) struct Claim {
    pub pool: Pool,
    pub bytes: usize,
    /// Whether the model would use more than is free, and so wants the pool to itself.
    pub is_exclusive: bool,
    /// The bytes that are free in the pool now, if that is known.
    pub free_bytes: Option<usize>,
}

#[derive(Default)]
struct Ledger {
    next_id: u64,
    claims: Vec<(HolderId, Claim)>,
    /// What each pool had free when it last held no model.
    pool_sizes: HashMap<Pool, Option<usize>>,
}

/// A model's share of a budget. Dropping it gives the share back.
pub(crate) struct Reservation {
    budget: MemoryBudget,
    pub id: HolderId,
}

impl MemoryBudget {
    /// A budget that no model draws on yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Grants all of a model's claims, each on a pool of its own, or returns the models that are in the way. A claim on
    /// a pool that holds no model is always granted, since the model then loads as it would without a budget.
    pub(crate) fn reserve(&self, claims: Vec<Claim>) -> Result<Reservation, Vec<HolderId>> {
        let mut ledger = self.ledger();
        let refused = claims.iter().filter(|claim| !ledger.has_room_for(claim));
        let in_the_way = ledger.holders_of(refused.map(|claim| &claim.pool));
        if !in_the_way.is_empty() {
            return Err(in_the_way);
        }
        let id = HolderId(ledger.next_id);
        ledger.next_id += 1;
        for claim in claims {
            if ledger.claims_on(&claim.pool).next().is_none() {
                ledger.pool_sizes.insert(claim.pool.clone(), claim.free_bytes);
            }
            ledger.claims.push((id, claim));
        }
        Ok(Reservation { budget: self.clone(), id })
    }

    /// The models that hold some of these pools.
    pub(crate) fn holders_of(&self, pools: &[Pool]) -> Vec<HolderId> {
        self.ledger().holders_of(pools.iter())
    }

    /// What a device would have free without the models that it holds, if it holds any and that is known.
    pub(crate) fn size_of(&self, device: &str) -> Option<usize> {
        let pool = Pool::Device(device.to_owned());
        let ledger = self.ledger();
        ledger.claims_on(&pool).next()?;
        ledger.pool_sizes[&pool]
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ledger {
    fn claims_on(&self, pool: &Pool) -> impl Iterator<Item = &(HolderId, Claim)> {
        self.claims.iter().filter(move |(_, claim)| claim.pool == *pool)
    }

    fn holders_of<'a>(&self, pools: impl Iterator<Item = &'a Pool>) -> Vec<HolderId> {
        let mut holders: Vec<HolderId> = pools.flat_map(|pool| self.claims_on(pool)).map(|&(id, _)| id).collect();
        holders.sort_unstable();
        holders.dedup();
        holders
    }

    /// Whether a claim fits beside those on its pool. A pool of unknown size has room for nothing beside another.
    fn has_room_for(&self, claim: &Claim) -> bool {
        let mut wanted_bytes = claim.bytes;
        for (_, other) in self.claims_on(&claim.pool) {
            if other.is_exclusive {
                return false;
            }
            wanted_bytes = wanted_bytes.saturating_add(other.bytes);
        }
        let size = self.pool_sizes.get(&claim.pool).copied().flatten();
        // Other programs may have taken memory since the size was measured.
        let is_free = claim.free_bytes.is_some_and(|free| claim.bytes <= free);
        !claim.is_exclusive && is_free && size.is_some_and(|size| wanted_bytes <= size)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.ledger().claims.retain(|&(id, _)| id != self.id);
    }
}

impl fmt::Debug for MemoryBudget {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("MemoryBudget").field("claims", &self.ledger().claims).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(device: &str, bytes: usize, free_bytes: usize) -> Claim {
        Claim { pool: Pool::Device(device.into()), bytes, is_exclusive: false, free_bytes: Some(free_bytes) }
    }

    #[test]
    fn a_cache_that_has_not_filled_yet_still_counts() {
        let budget = MemoryBudget::new();
        let first = budget.reserve(vec![claim("cuda:0", 60, 100)]).unwrap();
        // The first model has touched only 10 of its bytes.
        assert_eq!(budget.reserve(vec![claim("cuda:0", 50, 90)]).err().unwrap(), [first.id]);
        let second = budget.reserve(vec![claim("cuda:0", 40, 90)]).unwrap();
        assert_eq!(budget.reserve(vec![claim("cuda:0", 1, 80)]).err().unwrap(), [first.id, second.id]);
        drop(first);
        assert!(budget.reserve(vec![claim("cuda:0", 60, 90)]).is_ok());
    }

    #[test]
    fn only_the_models_on_a_full_device_are_in_the_way() {
        let budget = MemoryBudget::new();
        let _roomy = budget.reserve(vec![claim("cpu", 10, 100)]).unwrap();
        let full = budget.reserve(vec![claim("cuda:0", 95, 100)]).unwrap();
        let split = vec![claim("cuda:0", 10, 100), claim("cuda:1", 10, 100), claim("cpu", 10, 100)];
        assert_eq!(budget.reserve(split).err().unwrap(), [full.id]);
        // The refusal has reserved nothing.
        assert!(budget.holders_of(&[Pool::Device("cuda:1".into())]).is_empty());
    }

    #[test]
    fn some_models_must_be_alone() {
        let small = claim("wgpu:0", 1, 100);
        let exclusive = Claim { is_exclusive: true, ..small.clone() };
        let unknown_size = Claim { free_bytes: None, ..small.clone() };
        for lone in [exclusive, unknown_size, claim("wgpu:0", 200, 100)] {
            for (first, second) in [(&lone, &small), (&small, &lone)] {
                let budget = MemoryBudget::new();
                let holder = budget.reserve(vec![first.clone()]).unwrap();
                assert_eq!(budget.reserve(vec![second.clone()]).err().unwrap(), [holder.id]);
            }
        }
    }

    #[test]
    fn memory_that_another_program_has_taken_is_not_offered() {
        let budget = MemoryBudget::new();
        let first = budget.reserve(vec![claim("cuda:0", 10, 100)]).unwrap();
        assert_eq!(budget.reserve(vec![claim("cuda:0", 30, 20)]).err().unwrap(), [first.id]);
    }
}
