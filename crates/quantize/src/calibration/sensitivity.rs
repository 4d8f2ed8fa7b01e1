//! Measures each matrix's sensitivity: the KL divergence of the model's output when only that matrix is in q4tp.
//! For a GGUF, Q4_0 takes the place of q4tp throughout.
//!
//! Running the rest of the model once for each matrix would take too long, so it is done once for each block. The
//! changes that a block's matrices make to its output are added up, and that one *perturbation* runs on to the logits.
//! Its divergence is shared among the matrices by the sizes of their own changes. All this uses the first window only.

use super::runner::{Block, BlockRunner, NO_OVERRIDES, Overrides, Routing};
use crate::{
    Result,
    encode::InputInfo,
    input_stats::InputStats,
    linalg::{difference, sum_of_squares},
    pending::Pending,
};
use lowbeam_plan::Value;
use rayon::prelude::*;
use std::collections::{BTreeMap, HashSet};

/// The share of importance that is spread over all tokens alike, for the texts that calibration has not seen.
const UNIFORM_SHARE: f64 = 0.2;

pub struct Sensitivities {
    /// The KL divergence that each matrix causes in q4tp, by name.
    pub by_matrix: BTreeMap<String, f64>,
    /// How much each token's rows in the embedding and the LM head matter, by how likely the model finds that token.
    /// The mean is 1.
    pub by_token: Vec<f64>,
}

/// The names of the matrices that cause one perturbation, each with its share of it.
type Shares = Vec<(String, f64)>;

/// The perturbations so far, which follow the original model from block to block.
pub(super) struct Perturbations<'a> {
    runner: &'a BlockRunner<'a>,
    pending: &'a Pending,
    /// The present residual boundary on the first window, once for each perturbation.
    perturbed_windows: Vec<f32>,
    /// This has an entry for each of those windows.
    causes: Vec<Shares>,
}

impl<'a> Perturbations<'a> {
    /// Starts with the perturbation that the token embedding causes.
    pub fn at_embedding(runner: &'a BlockRunner<'a>, pending: &'a Pending, tokens: &[u32]) -> Result<Self> {
        let name = runner.token_embedding_name();
        let overrides = fake_quantised(pending, name, InputInfo::Unknown)?;
        let perturbed_windows = runner.embed(&tokens[..runner.window], &overrides)?;
        Ok(Self { runner, pending, perturbed_windows, causes: vec![vec![(name.into(), 1.0)]] })
    }

    /// Runs the perturbations through a block, and adds the block's own. `input` and `output` are the block's in the
    /// original model, on all windows.
    pub fn pass_block(&mut self, block: Block, input: &[f32], output: &[f32]) -> Result<()> {
        self.perturbed_windows = self.runner.of_first_window().run(block, &self.perturbed_windows, NO_OVERRIDES)?;

        let width = self.runner.width(block.output);
        let first_input = &input[..self.runner.window * width];
        let first_output = &output[..self.runner.window * width];
        let mut perturbed = first_output.to_vec();
        let mut shares = Shares::new();
        for overrides in self.fake_quantise_each_op(block, input)? {
            let change = difference(&self.runner.run(block, first_input, &overrides)?, first_output);
            for (value, change) in perturbed.iter_mut().zip(&change) {
                *value += change;
            }
            let size_per_matrix = relative_size(&change, first_output, width) / overrides.len() as f64;
            shares.extend(overrides.into_keys().map(|name| (name, size_per_matrix)));
        }
        let total = shares.iter().map(|(_, size)| size).sum::<f64>().max(f64::MIN_POSITIVE);
        for (_, share) in &mut shares {
            *share /= total;
        }
        self.perturbed_windows.extend(perturbed);
        self.causes.push(shares);
        Ok(())
    }

    /// For each of a block's ops, its matrices as they would be in q4tp. The experts of one op come together.
    fn fake_quantise_each_op(&self, block: Block, hidden: &[f32]) -> Result<Vec<Overrides>> {
        let mut by_op: BTreeMap<Value, Overrides> = BTreeMap::new();
        let mut routing = Routing::default();
        for input in self.runner.linear_inputs(block) {
            let activations = self.runner.capture(&input, block, hidden, &mut routing, NO_OVERRIDES)?;
            let width = self.runner.width(input.value);
            let stats = (!activations.is_empty()).then(|| InputStats::new(&activations, width));
            let inputs = stats.as_ref().map_or(InputInfo::Unknown, InputInfo::Calibrated);
            for reader in &input.readers {
                by_op.entry(reader.output).or_default().extend(fake_quantised(self.pending, reader.name, inputs)?);
            }
        }
        // Two ops may read different rows of one tensor, which must count only once.
        let mut seen_names = HashSet::new();
        let mut ops: Vec<Overrides> = by_op.into_values().collect();
        ops.retain(|overrides| overrides.keys().next().is_some_and(|name| seen_names.insert(name.clone())));
        Ok(ops)
    }

    /// Runs the perturbations to the logits, and adds the LM head's own. `hidden` is the original model's last residual
    /// boundary on all windows, and `head_stats` describes the LM head's inputs there.
    pub fn finish(mut self, hidden: &[f32], head_stats: &InputStats) -> Result<Sensitivities> {
        let runner = self.runner;
        let head = runner.head_block();
        let OriginalOutput { first_window_logprobs, token_importance } = OriginalOutput::compute(runner, hidden)?;

        let mut divergences = Vec::new();
        let mut measure = |logits: &[f32]| {
            divergences.push(mean_kl_divergence(&first_window_logprobs, logits, runner.width(head.output)));
        };
        runner.of_first_window().run_by_window(head, &self.perturbed_windows, NO_OVERRIDES, &mut measure)?;
        let head_name = runner.lm_head_name();
        let overrides = fake_quantised(self.pending, head_name, InputInfo::Calibrated(head_stats))?;
        runner.run_by_window(head, &hidden[..runner.window * runner.width(head.input)], &overrides, &mut measure)?;
        self.causes.push(vec![(head_name.into(), 1.0)]);

        // A tied matrix gets the sum of its two uses.
        let mut by_matrix = BTreeMap::new();
        for (divergence, shares) in divergences.into_iter().zip(self.causes) {
            for (name, share) in shares {
                *by_matrix.entry(name).or_default() += divergence * share;
            }
        }
        Ok(Sensitivities { by_matrix, by_token: token_importance })
    }
}

/// What is kept of the original model's logits.
struct OriginalOutput {
    first_window_logprobs: Vec<f32>,
    /// See [`Sensitivities::by_token`].
    token_importance: Vec<f64>,
}

impl OriginalOutput {
    /// `hidden` is the last residual boundary.
    fn compute(runner: &BlockRunner, hidden: &[f32]) -> Result<Self> {
        let head = runner.head_block();
        let vocabulary = runner.width(head.output);
        let token_count = hidden.len() / runner.width(head.input);
        let importance_per_probability = (1.0 - UNIFORM_SHARE) * vocabulary as f64 / token_count as f64;
        let mut token_importance = vec![UNIFORM_SHARE; vocabulary];
        let mut first_window_logprobs = None;
        runner.run_by_window(head, hidden, NO_OVERRIDES, &mut |logits| {
            let mut logprobs = logits.to_vec();
            logprobs.par_chunks_mut(vocabulary).for_each(log_softmax);
            for row in logprobs.chunks(vocabulary) {
                for (importance, logprob) in token_importance.iter_mut().zip(row) {
                    *importance += importance_per_probability * f64::from(logprob.exp());
                }
            }
            first_window_logprobs.get_or_insert(logprobs);
        })?;
        Ok(Self { first_window_logprobs: first_window_logprobs.expect("there is a window"), token_importance })
    }
}

/// The override of one matrix by its values in q4tp. It is empty if the matrix has another target.
fn fake_quantised(pending: &Pending, name: &str, inputs: InputInfo) -> Result<Overrides> {
    let mut overrides = Overrides::new();
    if let Some(tensor) = pending.fake_quantised(name, inputs)? {
        overrides.insert(name.into(), tensor);
    }
    Ok(overrides)
}

/// The squared size of a change to activations. Each row counts relative to its own size, since a norm comes next.
fn relative_size(change: &[f32], activations: &[f32], width: usize) -> f64 {
    let rows = change.chunks(width).zip(activations.chunks(width));
    rows.map(|(change, row)| sum_of_squares(change) / sum_of_squares(row).max(f64::MIN_POSITIVE)).sum()
}

pub fn log_softmax(logits: &mut [f32]) {
    let max = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - max).exp())).sum();
    let log_normaliser = max + sum.ln() as f32;
    for logit in logits {
        *logit -= log_normaliser;
    }
}

/// The KL divergence of `logits` from the original's log-probabilities, averaged over their rows of `vocabulary`.
fn mean_kl_divergence(logprobs: &[f32], logits: &[f32], vocabulary: usize) -> f64 {
    let rows = logprobs.par_chunks(vocabulary).zip(logits.par_chunks(vocabulary));
    let divergences: Vec<f64> = rows.map(|(logprobs, logits)| kl_divergence(logprobs, logits)).collect();
    divergences.iter().sum::<f64>() / divergences.len() as f64
}

/// The divergence to second order, which no rounding makes negative: half the variance of the change in the logits,
/// under the original's probabilities.
fn kl_divergence(logprobs: &[f32], logits: &[f32]) -> f64 {
    let mut total_probability = 0.0;
    let mut sum = 0.0;
    let mut sum_of_squares = 0.0;
    for (&logprob, &logit) in logprobs.iter().zip(logits) {
        let probability = f64::from(logprob.exp());
        let change = f64::from(logit) - f64::from(logprob);
        total_probability += probability;
        sum += probability * change;
        sum_of_squares += probability * change * change;
    }
    let variance = sum_of_squares / total_probability - (sum / total_probability).powi(2);
    variance.max(0.0) / 2.0
}
