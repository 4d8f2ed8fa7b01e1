//! Samples a token on the host, and makes the parameters with which a device samples the same one.

use super::{Sampling, filters, random};
use crate::row;
use lowbeam_plan::SampleParams;

/// Scratch space, which all sequences share. A sample depends only on the arguments of its call.
#[derive(Default)]
pub struct Sampler {
    /// For each token id, 0 if the history does not have it, or else 1 plus its count in the answer. All are 0 between
    /// calls.
    occurrences: Vec<u32>,
    /// The tokens to penalise, each with its count in the answer.
    penalized_tokens: Vec<(u32, u32)>,
    penalized_logits: Vec<f32>,
    /// The ids of the tokens that top-k keeps. It is empty if top-k is off, and `weights` then has every token.
    kept_ids: Vec<u32>,
    /// Each kept token's probability divided by that of the best.
    weights: Vec<f32>,
    /// The numbers among which a filter looks for its threshold.
    candidates: Vec<f32>,
}

impl Sampler {
    /// Samples the token that follows `prompt` and `answer`. The logits must be finite.
    pub fn pick(&mut self, logits: &[f32], sampling: &Sampling, prompt: &[u32], answer: &[u32]) -> u32 {
        let mut penalized_tokens = std::mem::take(&mut self.penalized_tokens);
        penalized_tokens.clear();
        let params = self.describe(sampling, (prompt, answer), answer.len(), logits.len(), &mut penalized_tokens);
        let token = self.apply(logits, &params, &penalized_tokens);
        self.penalized_tokens = penalized_tokens;
        token
    }

    /// Makes the parameters for sampling an answer's token number `draw_index` from a row of `width` logits.
    ///
    /// If there are penalties, the tokens of `prompt` and `answer` are appended to `penalized_tokens`, which is the
    /// step's list, and the parameters name that range of it.
    pub fn describe(
        &mut self,
        sampling: &Sampling,
        (prompt, answer): (&[u32], &[u32]),
        draw_index: usize,
        width: usize,
        penalized_tokens: &mut Vec<(u32, u32)>,
    ) -> SampleParams {
        let first_penalized = penalized_tokens.len();
        if sampling.has_penalties() {
            self.count_tokens(prompt, answer, width, penalized_tokens);
        }
        SampleParams {
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            repetition_penalty: sampling.repetition_penalty,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
            uniform: random::uniform(sampling.seed, draw_index as u64),
            penalized_tokens: first_penalized..penalized_tokens.len(),
        }
    }

    /// Appends each distinct token that has a logit to `counts`, with its count in the answer.
    fn count_tokens(&mut self, prompt: &[u32], answer: &[u32], width: usize, counts: &mut Vec<(u32, u32)>) {
        self.occurrences.resize(width, 0);
        let history = || ids_below(prompt, width).chain(ids_below(answer, width));
        for id in history() {
            self.occurrences[id] = 1;
        }
        for id in ids_below(answer, width) {
            self.occurrences[id] += 1;
        }
        for id in history() {
            // Resetting the entry lists each token once, and leaves the table clean for the next call.
            let entry = std::mem::take(&mut self.occurrences[id]);
            if entry > 0 {
                counts.push((id as u32, entry - 1));
            }
        }
    }

    /// Samples the token that a device must sample with these parameters. `penalized_tokens` is the step's list. The
    /// logits must be finite.
    pub fn apply(&mut self, logits: &[f32], params: &SampleParams, penalized_tokens: &[(u32, u32)]) -> u32 {
        let mut scores = logits;
        if !params.penalized_tokens.is_empty() {
            self.penalize(logits, params, &penalized_tokens[params.penalized_tokens.clone()]);
            scores = &self.penalized_logits;
        }
        // The reciprocal of a smaller temperature might be infinite.
        if params.temperature < f32::MIN_POSITIVE {
            return row::argmax(scores) as u32;
        }

        self.kept_ids.clear();
        self.weights.clear();
        let has_top_k = (1..scores.len()).contains(&params.top_k);
        if has_top_k {
            let threshold = filters::kth_largest(scores, params.top_k, &mut self.candidates);
            row::visit_at_least(scores, threshold, |id, score| {
                self.kept_ids.push(id as u32);
                self.weights.push(score);
                threshold
            });
        } else {
            self.weights.extend_from_slice(scores);
        }

        let max_score = row::max(&self.weights);
        let inverse_temperature = params.temperature.recip();
        for weight in &mut self.weights {
            *weight = row::exp((*weight - max_score) * inverse_temperature);
        }

        // The best token's weight is 1, so min-p is a threshold as it stands. A token of weight 0 is never drawn.
        let top_p_threshold = filters::top_p_threshold(&self.weights, params.top_p, &mut self.candidates);
        let threshold = top_p_threshold.max(params.min_p).max(f32::MIN_POSITIVE);
        let index = filters::draw(&self.weights, threshold, params.uniform);
        self.kept_ids.get(index).copied().unwrap_or(index as u32)
    }

    /// Fills `penalized_logits` with the logits after all three penalties.
    fn penalize(&mut self, logits: &[f32], params: &SampleParams, penalized_tokens: &[(u32, u32)]) {
        self.penalized_logits.clear();
        self.penalized_logits.extend_from_slice(logits);
        for &(id, count) in penalized_tokens {
            let logit = logits[id as usize];
            let scaled =
                if logit < 0.0 { logit * params.repetition_penalty } else { logit / params.repetition_penalty };
            let presence = if count > 0 { params.presence_penalty } else { 0.0 };
            let score = scaled - presence - count as f32 * params.frequency_penalty;
            self.penalized_logits[id as usize] = score.clamp(f32::MIN, f32::MAX);
        }
    }
}

/// A model may embed more tokens than it has logits for. Those cannot be sampled, and need no penalty.
fn ids_below(tokens: &[u32], width: usize) -> impl Iterator<Item = usize> {
    tokens.iter().map(|&token| token as usize).filter(move |&id| id < width)
}
