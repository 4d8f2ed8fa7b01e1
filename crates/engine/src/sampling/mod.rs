//! The settings by which a token is sampled from a row of logits. They apply in transformers' order: penalties,
//! temperature, top-k, top-p, min-p.

mod filters;
mod random;
mod sampler;

pub use sampler::Sampler;

use crate::{Error, Result};
use std::ops::RangeInclusive;

/// The default is greedy, with every filter and penalty off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits. With 0, the best token is taken.
    pub temperature: f32,
    /// Keeps this many of the best tokens, and any that tie with the last; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest best tokens whose probability reaches this, and any that tie with the last.
    pub top_p: f32,
    /// Drops the tokens whose probability is less than this share of the best token's.
    pub min_p: f32,
    /// Divides the positive, and multiplies the negative, logit of each token in the prompt or the answer.
    pub repetition_penalty: f32,
    /// Is subtracted from the logit of each token in the answer.
    pub presence_penalty: f32,
    /// Is subtracted from a token's logit once for each time that the token is in the answer.
    pub frequency_penalty: f32,
    /// With the index of a token in the answer, this decides the random number that samples it.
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
    /// Checks that every setting is in its range.
    pub fn check(&self) -> Result<()> {
        check_range("the temperature", self.temperature, 0.0..=f32::MAX, "0 or more")?;
        check_range("top-p", self.top_p, 0.0..=1.0, "from 0 to 1")?;
        check_range("min-p", self.min_p, 0.0..=1.0, "from 0 to 1")?;
        check_range("the repetition penalty", self.repetition_penalty, 0.01..=100.0, "from 0.01 to 100 (1 is none)")?;
        check_range("the presence penalty", self.presence_penalty, -100.0..=100.0, "from -100 to 100")?;
        check_range("the frequency penalty", self.frequency_penalty, -100.0..=100.0, "from -100 to 100")
    }

    pub(crate) fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}

fn check_range(name: &'static str, value: f32, allowed: RangeInclusive<f32>, in_words: &'static str) -> Result<()> {
    if allowed.contains(&value) { Ok(()) } else { Err(Error::Sampling { name, range: in_words, value }) }
}
