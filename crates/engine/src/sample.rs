//! Picks a token from a row of logits, in transformers' order: penalties, temperature, top-k, top-p, min-p.
//!
//! Each filter is a threshold, found without sorting, and the draw walks the tokens in the order of their ids.

use crate::{Error, Result, row};
use lowbeam_plan::SampleParams;

/// Weights are summed in f32 within a block of this many, and in f64 across blocks.
const BLOCK: usize = 512;

/// The default is greedy, with every filter and penalty off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// 0 picks the best token.
    pub temperature: f32,
    /// Keeps so many of the best tokens, and any that tie with the last; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest best tokens whose probability reaches this, and any that tie with the last.
    pub top_p: f32,
    /// Drops tokens less likely than this share of the best.
    pub min_p: f32,
    /// Divides the positive, and multiplies the negative, logit of each token in the prompt or the answer.
    pub repetition_penalty: f32,
    /// Subtracted from the logit of each token in the answer.
    pub presence_penalty: f32,
    /// Subtracted once for each time that the token is in the answer.
    pub frequency_penalty: f32,
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: 0,
        }
    }
}

impl Sampling {
    pub fn check(&self) -> Result<()> {
        let settings = [
            ("the temperature", self.temperature, 0.0..=f32::MAX, "0 or more"),
            ("top-p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min-p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("the repetition penalty", self.repetition_penalty, 0.01..=100.0, "from 0.01 to 100 (1 is none)"),
            ("the presence penalty", self.presence_penalty, -100.0..=100.0, "from -100 to 100"),
            ("the frequency penalty", self.frequency_penalty, -100.0..=100.0, "from -100 to 100"),
        ];
        match settings.into_iter().find(|(_, value, allowed, _)| !allowed.contains(value)) {
            Some((name, value, _, range)) => Err(Error::Sampling { name, range, value }),
            None => Ok(()),
        }
    }

    pub(crate) fn penalises(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}

/// Scratch space, shared by all sequences. A pick depends only on its arguments.
#[derive(Default)]
pub struct Sampler {
    penalised: Vec<f32>,
    /// By token, 0 between picks: 1 for being seen at all, plus its count in the answer.
    counts: Vec<u32>,
    seen: Vec<(u32, u32)>,
    /// The tokens that top-k keeps. If there are none, `weights` has every token.
    ids: Vec<u32>,
    /// Probabilities over that of the best token.
    weights: Vec<f32>,
    select: Vec<f32>,
}

impl Sampler {
    /// The token that follows `prompt` and `answer`. The logits must be finite.
    pub fn pick(&mut self, logits: &[f32], sampling: &Sampling, prompt: &[u32], answer: &[u32]) -> u32 {
        let mut seen = std::mem::take(&mut self.seen);
        seen.clear();
        let pick = self.describe(sampling, (prompt, answer), answer.len(), logits.len(), &mut seen);
        let token = self.apply(logits, &pick, &seen);
        self.seen = seen;
        token
    }

    /// How to pick from `width` logits after `drawn` picks. With penalties, their tokens are added to `seen`.
    pub fn describe(
        &mut self,
        sampling: &Sampling,
        (prompt, answer): (&[u32], &[u32]),
        drawn: usize,
        width: usize,
        seen: &mut Vec<(u32, u32)>,
    ) -> SampleParams {
        let first = seen.len();
        if sampling.penalises() {
            self.counts.resize(width, 0);
            let scored = |tokens| ids_below(tokens, width);
            scored(prompt).chain(scored(answer)).for_each(|id| self.counts[id] = 1);
            scored(answer).for_each(|id| self.counts[id] += 1);
            let once = |id: usize| Some((id as u32, std::mem::take(&mut self.counts[id]).checked_sub(1)?));
            seen.extend(scored(prompt).chain(scored(answer)).filter_map(once));
        }
        let Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty,
            presence_penalty,
            frequency_penalty,
            seed,
        } = *sampling;
        let (point, seen) = (uniform(seed, drawn as u64), first..seen.len());
        SampleParams {
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty,
            presence_penalty,
            frequency_penalty,
            uniform: point,
            penalized_tokens: seen,
        }
    }

    /// The token that a device must pick, `seen` being its step's. The logits must be finite.
    pub fn apply(&mut self, logits: &[f32], pick: &SampleParams, seen: &[(u32, u32)]) -> u32 {
        let mut scores = logits;
        if !pick.penalized_tokens.is_empty() {
            self.penalise(logits, pick, &seen[pick.penalized_tokens.clone()]);
            scores = &self.penalised;
        }
        if pick.temperature < f32::MIN_POSITIVE {
            return row::argmax(scores) as u32;
        }
        self.ids.clear();
        self.weights.clear();
        if (1..scores.len()).contains(&pick.top_k) {
            let floor = kth_largest(scores, pick.top_k, &mut self.select);
            row::for_each_from(scores, floor, |id, score| {
                self.ids.push(id as u32);
                self.weights.push(score);
                floor
            });
        } else {
            self.weights.extend_from_slice(scores);
        }
        let (max, cold) = (row::max(&self.weights), pick.temperature.recip());
        self.weights.iter_mut().for_each(|weight| *weight = row::exp((*weight - max) * cold));
        let floor = nucleus_floor(&self.weights, pick.top_p, &mut self.select).max(pick.min_p);
        let at = draw(&self.weights, floor.max(f32::MIN_POSITIVE), pick.uniform);
        self.ids.get(at).copied().unwrap_or(at as u32)
    }

    fn penalise(&mut self, logits: &[f32], pick: &SampleParams, seen: &[(u32, u32)]) {
        self.penalised.clear();
        self.penalised.extend_from_slice(logits);
        for &(id, count) in seen {
            let (logit, penalty) = (logits[id as usize], pick.repetition_penalty);
            let scaled = if logit < 0.0 { logit * penalty } else { logit / penalty };
            let presence = if count > 0 { pick.presence_penalty } else { 0.0 };
            let score = scaled - presence - count as f32 * pick.frequency_penalty;
            self.penalised[id as usize] = score.clamp(f32::MIN, f32::MAX);
        }
    }
}

fn ids_below(tokens: &[u32], limit: usize) -> impl Iterator<Item = usize> {
    tokens.iter().map(|&token| token as usize).filter(move |&id| id < limit)
}

/// One pass that keeps the best `k` so far, and thins them whenever as many again have come.
fn kth_largest(scores: &[f32], k: usize, best: &mut Vec<f32>) -> f32 {
    let thin = |best: &mut Vec<f32>| {
        let kth = *best.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1;
        best.truncate(k);
        kth
    };
    best.clear();
    let mut floor = f32::MIN;
    row::for_each_from(scores, floor, |_, score| {
        best.push(score);
        if best.len() == 2 * k {
            floor = thin(best);
        }
        floor
    });
    thin(best)
}

fn mass(weights: &[f32], floor: f32) -> f64 {
    weights.chunks(BLOCK).map(|block| f64::from(row::sum_from(block, floor))).sum()
}

/// The least weight that top-p keeps.
fn nucleus_floor(weights: &[f32], top_p: f32, candidates: &mut Vec<f32>) -> f32 {
    if top_p >= 1.0 {
        return 0.0;
    }
    let mut needed = f64::from(top_p) * mass(weights, 0.0);
    // A coarse bound first: a real model's nucleus is a sliver of its vocabulary.
    let bound = [1e-2, 1e-4, 1e-6].into_iter().find(|&bound| mass(weights, bound) >= needed).unwrap_or(0.0);
    candidates.clear();
    row::for_each_from(weights, bound, |_, weight| {
        candidates.push(weight);
        bound
    });
    // Halves the candidates around their median until the one that completes the mass is left.
    let mut rest = candidates.as_mut_slice();
    while rest.len() > 1 {
        let half = rest.len() / 2;
        rest.select_nth_unstable_by(half, |a, b| b.total_cmp(a));
        let (better, worse) = rest.split_at_mut(half);
        let sum: f64 = better.iter().copied().map(f64::from).sum();
        (rest, needed) = if sum >= needed { (better, needed) } else { (worse, needed - sum) };
    }
    rest[0]
}

/// The place at which the running sum of the weights from `floor` up passes the share `point` of their total.
fn draw(weights: &[f32], floor: f32, point: f64) -> usize {
    let mut left = point * mass(weights, floor);
    for (b, block) in weights.chunks(BLOCK).enumerate() {
        let sum = f64::from(row::sum_from(block, floor));
        if left >= sum {
            left -= sum;
            continue;
        }
        let mut chosen = 0;
        row::for_each_from(block, floor, |at, weight| {
            (chosen, left) = (at, left - f64::from(weight));
            if left < 0.0 { f32::INFINITY } else { floor }
        });
        return b * BLOCK + chosen;
    }
    // Rounding carried the point past the end.
    row::argmax(weights)
}

/// Number `index` of a seed's stream, in `[0, 1)`: SplitMix64, which keeps no state, from the mixed seed.
fn uniform(seed: u64, index: u64) -> f64 {
    (split_mix(split_mix(seed, 0), index) >> 11) as f64 / (1u64 << 53) as f64
}

fn split_mix(state: u64, index: u64) -> u64 {
    let z = state.wrapping_add((index + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

#[cfg(test)]
mod tests {
    /// The values are those of Java's `SplittableRandom(1234567).nextLong()`.
    #[test]
    fn the_generator_is_split_mix_64() {
        let expected = [6457827717110365317, 3203168211198807973, 9817491932198370423];
        assert_eq!([0, 1, 2].map(|index| super::split_mix(1234567, index)), expected);
    }
}
