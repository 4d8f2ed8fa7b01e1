//! A model's prediction at one position, in the precision that comparing two models needs.

use crate::row;

/// The distribution that one row of logits stands for.
pub struct Softmax {
    pub logits: Vec<f32>,
    /// The first of the tokens with the largest logit.
    pub top_token: usize,
    /// log Σ exp(logit). A logit less this is its token's log-probability.
    pub log_sum_exp: f64,
}

impl Softmax {
    pub fn new(logits: Vec<f32>) -> Self {
        // The largest logit is taken off before `exp`, which then cannot overflow.
        let max = row::max(&logits);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - max).exp())).sum();
        Self { top_token: row::argmax(&logits), log_sum_exp: f64::from(max) + sum.ln(), logits }
    }

    /// The log-probability of each token in turn.
    pub fn log_probabilities(&self) -> impl Iterator<Item = f64> {
        self.logits.iter().map(|&logit| f64::from(logit) - self.log_sum_exp)
    }

    /// The probability of each token in turn.
    pub fn probabilities(&self) -> impl Iterator<Item = f64> {
        self.log_probabilities().map(|log_p| f64::from((log_p as f32).exp()))
    }

    /// KL(self ‖ other) = Σ p · (log p − log q), in nats. Rounding can take it just below 0.
    pub fn kl_divergence(&self, other: &Self) -> f64 {
        let log_ratios = self.log_probabilities().zip(other.log_probabilities()).map(|(log_p, log_q)| log_p - log_q);
        self.probabilities().zip(log_ratios).map(|(p, log_ratio)| p * log_ratio).sum()
    }
}
