//! Top-k, top-p and the draw itself, without sorting the vocabulary. Each filter is a threshold, and the draw walks the
//! tokens that reach it in the order of their ids. A *weight* is a probability that has not been normalised.

use crate::row;

/// Weights are summed in f32 within a block of this many, and in f64 across blocks.
const BLOCK: usize = 512;
/// Top-p first tries whether the weights above one of these are enough, since a real model's nucleus is a sliver of its
/// vocabulary.
const COARSE_THRESHOLDS: [f32; 3] = [1e-2, 1e-4, 1e-6];

/// The `k`th largest score, counting from 1. One pass keeps the best `k` so far in `best`, and thins them whenever as
/// many again have come.
pub(super) fn kth_largest(scores: &[f32], k: usize, best: &mut Vec<f32>) -> f32 {
    best.clear();
    let mut threshold = f32::MIN;
    row::visit_at_least(scores, threshold, |_, score| {
        best.push(score);
        if best.len() == 2 * k {
            threshold = keep_largest(best, k);
        }
        threshold
    });
    keep_largest(best, k)
}

/// Keeps the `k` largest scores, and returns the least of them.
fn keep_largest(scores: &mut Vec<f32>, k: usize) -> f32 {
    let (_, &mut kth, _) = scores.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a));
    scores.truncate(k);
    kth
}

/// The sum of the weights that are at least `threshold`.
fn mass(weights: &[f32], threshold: f32) -> f64 {
    weights.chunks(BLOCK).map(|block| f64::from(row::sum_at_least(block, threshold))).sum()
}

/// The least weight that top-p keeps. `candidates` is scratch space.
pub(super) fn top_p_threshold(weights: &[f32], top_p: f32, candidates: &mut Vec<f32>) -> f32 {
    if top_p >= 1.0 {
        return 0.0;
    }
    let mut needed_mass = f64::from(top_p) * mass(weights, 0.0);
    let coarse = COARSE_THRESHOLDS.into_iter().find(|&coarse| mass(weights, coarse) >= needed_mass).unwrap_or(0.0);
    candidates.clear();
    row::visit_at_least(weights, coarse, |_, weight| {
        candidates.push(weight);
        coarse
    });

    // The candidates are halved around their median until only the one that completes the mass is left.
    let mut remaining = candidates.as_mut_slice();
    while remaining.len() > 1 {
        let half = remaining.len() / 2;
        remaining.select_nth_unstable_by(half, |a, b| b.total_cmp(a));
        let (larger, smaller) = remaining.split_at_mut(half);
        let larger_mass: f64 = larger.iter().copied().map(f64::from).sum();
        if larger_mass >= needed_mass {
            remaining = larger;
        } else {
            remaining = smaller;
            needed_mass -= larger_mass;
        }
    }
    remaining[0]
}

/// Draws among the weights that are at least `threshold`. Returns the index at which their running sum passes the share
/// `uniform` of their total.
pub(super) fn draw(weights: &[f32], threshold: f32, uniform: f64) -> usize {
    let mut mass_to_pass = uniform * mass(weights, threshold);
    for (block_index, block) in weights.chunks(BLOCK).enumerate() {
        let block_mass = f64::from(row::sum_at_least(block, threshold));
        if mass_to_pass >= block_mass {
            mass_to_pass -= block_mass;
            continue;
        }
        let mut chosen = 0;
        row::visit_at_least(block, threshold, |index, weight| {
            chosen = index;
            mass_to_pass -= f64::from(weight);
            if mass_to_pass < 0.0 { f32::INFINITY } else { threshold }
        });
        return block_index * BLOCK + chosen;
    }
    // Rounding has carried the draw past the end.
    row::argmax(weights)
}
