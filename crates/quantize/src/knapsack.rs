//! A greedy solution of the multiple-choice knapsack problem: spending a budget where it lowers a loss most.
//!
//! It allocates bits to the rows of a vbit matrix, and bytes to the matrices of a model.

use std::{cmp::Reverse, collections::BinaryHeap};

/// One way to store an item.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// This is in the unit of the budget.
    pub size: u64,
    pub loss: f64,
}

/// A change of one item to a candidate that is no smaller and loses less. The greatest is the best, and a tie goes to
/// the first item.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Upgrade {
    /// The bits of the loss that is saved for each unit of size. Positive floats have the order of their bits.
    saving_rate: u64,
    item: Reverse<usize>,
    candidate: usize,
    extra_size: u64,
}

/// Chooses one of each item's candidates, and returns their indices.
///
/// Every item starts at its first candidate, which must be its smallest, even if that is over the budget. Then the
/// upgrade that saves the most for its size is made, until none fits.
pub fn allocate(items: &[impl AsRef<[Candidate]>], budget: u64) -> Vec<usize> {
    let mut chosen = vec![0; items.len()];
    let mut unspent = budget.saturating_sub(items.iter().map(|candidates| candidates.as_ref()[0].size).sum());
    // This holds at most one upgrade for each item.
    let mut upgrades: BinaryHeap<Upgrade> =
        (0..items.len()).filter_map(|item| best_upgrade(item, items[item].as_ref(), 0, unspent)).collect();
    while let Some(Upgrade { item: Reverse(item), candidate, extra_size, .. }) = upgrades.pop() {
        // Other items may have taken the room since the upgrade was found.
        if extra_size <= unspent {
            chosen[item] = candidate;
            unspent -= extra_size;
        }
        upgrades.extend(best_upgrade(item, items[item].as_ref(), chosen[item], unspent));
    }
    chosen
}

fn best_upgrade(item: usize, candidates: &[Candidate], present: usize, unspent: u64) -> Option<Upgrade> {
    // An upgrade that takes no more room counts as taking this much, so that its rate is finite.
    const LEAST_EXTRA_SIZE: f64 = 0.5;
    let present = candidates[present];
    let upgrades = candidates.iter().enumerate().filter_map(|(index, candidate)| {
        let extra_size = candidate.size.checked_sub(present.size)?;
        let rate = (present.loss - candidate.loss) / (extra_size as f64).max(LEAST_EXTRA_SIZE);
        let upgrade = Upgrade { saving_rate: rate.to_bits(), item: Reverse(item), candidate: index, extra_size };
        (extra_size <= unspent && rate > 0.0).then_some(upgrade)
    });
    upgrades.max()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_goes_where_it_saves_most_and_the_rest_is_used_up() {
        let item = |candidates: [(u64, f64); 3]| candidates.map(|(size, loss)| Candidate { size, loss });
        let items = [item([(1, 9.0), (2, 8.9), (5, 1.0)]), item([(1, 3.0), (2, 2.0), (3, 2.0)])];
        let chosen = [0, 2, 3, 4, 6, 7, 99].map(|budget| allocate(&items, budget));
        assert_eq!(chosen, [[0, 0], [0, 0], [0, 1], [1, 1], [2, 0], [2, 1], [2, 1]]);
    }
}
