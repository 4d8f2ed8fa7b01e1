//! What `logits` and `eval` compute from the logits of one position.

/// The greedy token and the normaliser of the softmax.
pub struct SoftmaxSummary {
    /// The first of the tokens with the largest logit.
    pub top_token: usize,
    /// log Σ exp(logit). A logit less this is its token's log-probability.
    pub log_sum_exp: f64,
}

impl SoftmaxSummary {
    pub fn of(logits: &[f32]) -> Self {
        // The largest logit is taken off before `exp`, which then cannot overflow.
        let max = logits.iter().copied().fold(f32::MIN, f32::max);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - max).exp())).sum();
        Self {
            top_token: logits.iter().position(|&logit| logit == max).unwrap_or(0),
            log_sum_exp: f64::from(max) + sum.ln(),
        }
    }

    pub fn log_probability(&self, logit: f32) -> f64 {
        f64::from(logit) - self.log_sum_exp
    }
}
