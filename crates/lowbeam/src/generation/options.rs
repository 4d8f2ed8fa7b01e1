//! The settings of one answer: sampling, limits, logits processors and privacy.

use super::sampling;
use crate::{
    cancel::Cancel,
    error::{Error, Result},
    text::Constraint,
};
use lowbeam_engine::Sampling;
use lowbeam_format::SamplingDefaults;
use lowbeam_text::Deadline;
use std::{collections::BTreeMap, sync::Arc, time::Duration};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_LOGPROBS: usize = 20;
const MAX_BIASES: usize = 4096;
/// The bound on a logit bias either way. As in OpenAI's API, its negative bans the token.
const MAX_BIAS: f32 = 100.0;
/// The longest that rendering a prompt and compiling its grammar may take.
const MAX_PREPARATION: Duration = Duration::from_secs(10);

/// The settings of one answer. What is not set comes from the model's own recommendations; if neither gives any
/// sampling setting, those of llama.cpp apply: a temperature of 0.8, top-k 40, top-p 0.95 and min-p 0.05. Penalties
/// apply first, then the temperature, top-k, top-p and min-p, as in transformers.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GenerateOptions {
    /// The sampling settings that the caller has set.
    chosen: SamplingDefaults,
    seed: Option<u64>,
    pub(super) max_tokens: Option<usize>,
    pub(super) stops: Vec<String>,
    pub(super) ignore_eos: bool,
    pub(super) cancel: Cancel,
    pub(super) logprobs: Option<usize>,
    pub(super) prompt_logprobs: Option<usize>,
    pub(super) constraint: Option<Constraint>,
    /// The logit biases by token id.
    biases: BTreeMap<u32, f32>,
    pub(super) cache_salt: Option<Arc<str>>,
    pub(super) end_user: Option<Arc<str>>,
    pub(super) group: Option<u64>,
}

/// What a Modelfile sets for each answer whose options do not.
#[derive(Clone, Default)]
pub(crate) struct AnswerDefaults {
    pub stops: Vec<String>,
    pub max_tokens: Option<usize>,
    pub seed: Option<u64>,
}

impl GenerateOptions {
    /// The model's defaults, and no limit on length but the context.
    pub fn new() -> Self {
        Self::default()
    }

    /// Always the likeliest token, with no penalties, whatever the model recommends.
    pub fn greedy() -> Self {
        Self::new().temperature(0.0).repetition_penalty(1.0).presence_penalty(0.0).frequency_penalty(0.0)
    }

    /// The most tokens in the answer. With no limit, an answer that falls into a loop ends with
    /// [`Finish::Repetition`](crate::Finish::Repetition).
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.max_tokens = Some(tokens);
        self
    }

    /// Divides the logits; 0 is greedy. If a filter is set and neither you nor the model give one above 0, it is 1.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.chosen.temperature = Some(temperature);
        self
    }

    /// Keeps the `k` likeliest tokens; 0 keeps all.
    pub fn top_k(mut self, k: usize) -> Self {
        self.chosen.top_k = Some(k);
        self
    }

    /// Keeps the fewest likeliest tokens whose probability reaches `p`; 1 keeps all.
    pub fn top_p(mut self, p: f32) -> Self {
        self.chosen.top_p = Some(p);
        self
    }

    /// Drops tokens less than `p` times as likely as the likeliest; 0 keeps all.
    pub fn min_p(mut self, p: f32) -> Self {
        self.chosen.min_p = Some(p);
        self
    }

    /// Scales down the logit of each token in the prompt or the answer; 1 is none.
    pub fn repetition_penalty(mut self, penalty: f32) -> Self {
        self.chosen.repetition_penalty = Some(penalty);
        self
    }

    /// Subtracted from the logit of each token already in the answer.
    pub fn presence_penalty(mut self, penalty: f32) -> Self {
        self.chosen.presence_penalty = Some(penalty);
        self
    }

    /// Subtracted from a token's logit once for each time that it is in the answer.
    pub fn frequency_penalty(mut self, penalty: f32) -> Self {
        self.chosen.frequency_penalty = Some(penalty);
        self
    }

    /// Makes sampling repeatable: the same seed and logits give the same token on every machine.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Adds a text that ends the answer and is left out of it. At most 64, of at most 1,024 bytes each.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    /// Goes on past the model's end-of-text tokens.
    pub fn ignore_eos(mut self, ignore: bool) -> Self {
        self.ignore_eos = ignore;
        self
    }

    /// Gives each [`Token`](crate::Token) its log-probability, and those of the `top` likeliest, at most 20. They are
    /// the model's own: no bias, penalty or temperature changes them.
    pub fn logprobs(mut self, top: usize) -> Self {
        self.logprobs = Some(top);
        self
    }

    /// Gives log-probabilities for the prompt's tokens too, as [`Part::PromptToken`](crate::Part::PromptToken). The
    /// whole prompt is then prefilled, since the prefix cache holds no logits.
    pub fn prompt_logprobs(mut self, top: usize) -> Self {
        self.prompt_logprobs = Some(top);
        self
    }

    /// Adds from -100 to 100 to a token's logit, before all else; -100 bans it. For at most 4,096 tokens.
    pub fn logit_bias(mut self, token: u32, bias: f32) -> Self {
        self.biases.insert(token, bias);
        self
    }

    /// Constrains the answer's text to a form, which a stop string may cut short. It cannot go with
    /// [`ignore_eos`](Self::ignore_eos).
    pub fn constraint(mut self, constraint: Constraint) -> Self {
        self.constraint = Some(constraint);
        self
    }

    /// Lets another thread stop the generation, even during prefill.
    pub fn cancel(mut self, cancel: &Cancel) -> Self {
        self.cancel = cancel.clone();
        self
    }

    /// Keeps the prompt and the answer apart in the prefix cache from those of generations with another salt, or with
    /// none. The number of cached tokens, and the speed, would otherwise tell how much of them another prompt matches.
    pub fn cache_salt(mut self, salt: impl Into<String>) -> Self {
        self.cache_salt = Some(salt.into().into());
        self
    }

    /// Like a [salt](Self::cache_salt), but the system prompt and the tools stay shared with other end users.
    pub fn end_user(mut self, name: impl Into<String>) -> Self {
        self.end_user = Some(name.into().into());
        self
    }

    /// Generations with one number, such as several answers to one prompt, get one share of the batch between them when
    /// others have to wait.
    pub fn group(mut self, number: u64) -> Self {
        self.group = Some(number);
        self
    }

    /// Refuses settings that are out of range. Generating does so too; this needs no model.
    pub fn check(&self) -> Result<()> {
        if self.stops.len() > MAX_STOPS || self.stops.iter().any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
            let message = format!("give at most {MAX_STOPS} stop strings, of 1 to {MAX_STOP_BYTES} bytes each");
            return Err(Error::invalid_option(message));
        }
        if let Some(top) = self.logprobs.max(self.prompt_logprobs).filter(|&top| top > MAX_LOGPROBS) {
            let message = format!("ask for the log-probabilities of at most {MAX_LOGPROBS} tokens, not {top}");
            return Err(Error::invalid_option(message));
        }
        if self.biases.len() > MAX_BIASES || !self.biases.values().all(|bias| bias.abs() <= MAX_BIAS) {
            let message = format!("give at most {MAX_BIASES} logit biases, each from -{MAX_BIAS} to {MAX_BIAS}");
            return Err(Error::invalid_option(message));
        }
        self.sampling(&SamplingDefaults::default())?;
        Ok(())
    }

    /// Like [`check`](Self::check), with the gaps filled by a model's own settings.
    pub(crate) fn check_with(&self, defaults: &AnswerDefaults, recommended: &SamplingDefaults) -> Result<()> {
        self.with_defaults(defaults).check()?;
        self.sampling(recommended)?;
        Ok(())
    }

    /// Fills in what is not set. With `ignore_eos` or a constraint, default stop strings would end the answer early.
    pub(super) fn with_defaults(&self, defaults: &AnswerDefaults) -> Self {
        let mut options = self.clone();
        options.max_tokens = self.max_tokens.or(defaults.max_tokens);
        options.seed = self.seed.or(defaults.seed);
        if self.stops.is_empty() && !self.ignore_eos && self.constraint.is_none() {
            options.stops = defaults.stops.clone();
        }
        options
    }

    /// When to give up on rendering the prompt and compiling its grammar, counted from now.
    pub(super) fn deadline(&self) -> Deadline {
        let cancel = self.cancel.clone();
        // A generation that is cancelled before it starts ends as any other does, and not with an error.
        let was_cancelled = cancel.is_cancelled();
        Deadline::new(MAX_PREPARATION, move || !was_cancelled && cancel.is_cancelled())
    }

    /// The logit biases, for a model with `logit_count` logits. Its own `suppressed` tokens are banned.
    pub(super) fn logit_biases(&self, logit_count: usize, suppressed: &[u32]) -> Result<Vec<LogitBias>> {
        let mut biases = Vec::new();
        for (&token, &bias) in &self.biases {
            let token = token as usize;
            if token >= logit_count {
                return Err(Error::invalid_option(format!(
                    "the logit bias names token {token}, outside the model's vocabulary of {logit_count}"
                )));
            }
            let is_ban = bias == -MAX_BIAS;
            biases.push(LogitBias { token, bias: if is_ban { f32::MIN } else { bias } });
        }
        // As in transformers, an id outside the vocabulary suppresses nothing.
        let suppressed = suppressed.iter().map(|&token| token as usize).filter(|&token| token < logit_count);
        biases.extend(suppressed.map(|token| LogitBias { token, bias: f32::MIN }));
        Ok(biases)
    }

    /// The sampler's checked settings, with the gaps filled from what the model recommends.
    pub(super) fn sampling(&self, recommended: &SamplingDefaults) -> Result<Sampling> {
        let seed = self.seed.unwrap_or_else(|| fastrand::u64(..));
        let sampling = sampling::resolve(&self.chosen, recommended, seed);
        sampling.check().map_err(Error::from_engine)?;
        Ok(sampling)
    }
}

/// A number to add to one token's logit.
pub(super) struct LogitBias {
    pub token: usize,
    pub bias: f32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_caller_overrides_the_model_setting_by_setting() {
        let model = |temperature, top_k| SamplingDefaults { temperature, top_k, ..SamplingDefaults::default() };
        let cases = [
            (GenerateOptions::new(), model(None, None), (0.8, 40)),
            (GenerateOptions::new().presence_penalty(0.5), model(None, None), (0.8, 40)),
            (GenerateOptions::new().temperature(0.5), model(None, None), (0.5, 0)),
            (GenerateOptions::new(), model(Some(0.6), Some(20)), (0.6, 20)),
            (GenerateOptions::new(), model(None, Some(20)), (1.0, 20)),
            (GenerateOptions::new(), model(Some(0.0), Some(20)), (0.0, 20)),
            (GenerateOptions::new().top_k(5), model(Some(0.0), None), (1.0, 5)),
            (GenerateOptions::new().top_k(5), model(Some(0.6), Some(20)), (0.6, 5)),
            (GenerateOptions::greedy(), model(Some(0.6), Some(20)), (0.0, 20)),
        ];
        for (options, model, expected) in cases {
            let sampling = options.sampling(&model).unwrap();
            assert_eq!((sampling.temperature, sampling.top_k), expected, "{options:?} over {model:?}");
        }
    }
}
