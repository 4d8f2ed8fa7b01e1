//! Measures each matrix's sensitivity: the KL divergence of the model's output when only that matrix is in q4tp.
//! For a GGUF, Q4_0 takes the place of q4tp throughout.
//!
//! Running the rest of the model once for each matrix would take time in the square of the layers. So the changes that
//! a block's matrices make to its output are added up, and that one *perturbation* runs on towards the logits. Only a
//! fixed number run at a time: to make room, two neighbours that have both come some way are added up too. Whenever
//! changes are added, their sizes say how they will share the divergence of their sum.

use super::{
    block_run::{BlockRun, Routing},
    noise::{SegmentedStats, with_rounding_noise},
    runner::{Block, BlockRunner, NO_OVERRIDES, Overrides},
};
use crate::{
    Result,
    encode::{self, InputInfo},
    input_stats::InputStats,
    linalg::{difference, sum_of_squares},
    pending::Pending,
};
use lowbeam_codec::Tensor;
use lowbeam_engine::Softmax;
use lowbeam_plan::Value;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashSet};

/// Perturbations are followed on so many of the first tokens.
const PROBE_TOKENS: usize = 256;
/// The most perturbations that pass through a block.
const MAX_PERTURBATIONS: usize = 10;
/// The share of importance that is spread over all tokens alike, for the texts that calibration has not seen.
const UNIFORM_SHARE: f64 = 0.2;

#[derive(Serialize, Deserialize)]
pub struct Sensitivities {
    /// The KL divergence that each matrix causes in q4tp, by name.
    pub by_matrix: BTreeMap<String, f64>,
    /// How much each token's rows in the embedding and the LM head matter, by how likely the model finds that token.
    /// The mean is 1.
    pub by_token: Vec<f64>,
}

/// A change to the present residual boundary, on the probe's tokens.
struct Perturbation {
    change: Vec<f32>,
    /// The names of the matrices that cause it, each with its share. The shares add up to 1.
    causes: Vec<(String, f64)>,
    /// The blocks that it has passed since its last cause.
    age: usize,
    /// The number of blocks that its causes are in.
    span: usize,
}

impl Perturbation {
    /// The change that these matrices, in equal shares, make to the `original` activations.
    fn new(perturbed: &[f32], original: &[f32], overrides: &Overrides) -> Self {
        let causes = overrides.keys().map(|name| (name.clone(), 1.0 / overrides.len() as f64)).collect();
        Self { change: difference(perturbed, original), causes, age: 0, span: 1 }
    }

    /// Adds up changes to the `original` activations, which have rows of `width`. The sum counts as one block's.
    fn sum(parts: Vec<Self>, original: &[f32], width: usize) -> Self {
        let sizes: Vec<f64> = parts.iter().map(|part| relative_size(&part.change, original, width)).collect();
        let total = sizes.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let mut sum = Self { change: vec![0.0; original.len()], causes: Vec::new(), age: 0, span: 1 };
        for (part, size) in parts.into_iter().zip(sizes) {
            for (sum, change) in sum.change.iter_mut().zip(part.change) {
                *sum += change;
            }
            sum.causes.extend(part.causes.into_iter().map(|(name, share)| (name, share * size / total)));
        }
        sum
    }
}

/// The perturbations so far, which follow the original model from block to block.
pub(super) struct Perturbations<'a> {
    runner: &'a BlockRunner<'a>,
    /// This runs the first [`PROBE_TOKENS`] alone.
    probe: BlockRunner<'a>,
    pending: &'a Pending,
    /// The oldest comes first.
    running: Vec<Perturbation>,
}

impl<'a> Perturbations<'a> {
    /// Starts with the perturbation that the token embedding causes.
    pub fn at_embedding(runner: &'a BlockRunner<'a>, pending: &'a Pending) -> Result<Self> {
        let probe = runner.of_first_tokens(PROBE_TOKENS);
        let overrides = fake_quantised(pending, runner.token_embedding_name(), InputInfo::Unknown)?;
        let original = probe.embed(&probe.tokens, NO_OVERRIDES)?;
        let running = vec![Perturbation::new(&probe.embed(&probe.tokens, &overrides)?, &original, &overrides)];
        Ok(Self { runner, probe, pending, running })
    }

    /// Runs the perturbations through a block, and adds the block's own. `input` is the block's in the original model,
    /// on all windows. Returns its output there.
    pub fn pass_block(&mut self, block: Block, input: &[f32]) -> Result<Vec<f32>> {
        let mut run = self.runner.start(block, input);
        let noisy_ops = self.add_noise_to_each_op(block, &mut run)?;
        let output = run.advance()?;
        let width = self.runner.width(block.output);
        let original = &output[..self.probe.window * width];
        let mut changes = Vec::new();
        for (op, overrides) in noisy_ops {
            changes.push(Perturbation::new(&run.rewound(&self.probe, op).output(&overrides)?, original, &overrides));
        }

        let passed = self.probe.start(block, &self.perturbed(input)).output(NO_OVERRIDES)?;
        for (perturbation, perturbed) in self.running.iter_mut().zip(passed.chunks(original.len())) {
            perturbation.change = difference(perturbed, original);
            perturbation.age += 1;
        }
        if self.running.len() == MAX_PERTURBATIONS {
            self.merge_two(original, width);
        }
        self.running.push(Perturbation::sum(changes, original, width));
        Ok(output)
    }

    /// The probe's rows of `hidden`, once with each perturbation.
    fn perturbed(&self, hidden: &[f32]) -> Vec<f32> {
        let changed = self.running.iter().flat_map(|perturbation| perturbation.change.iter().zip(hidden));
        changed.map(|(change, original)| original + change).collect()
    }

    /// Adds up the two neighbours whose causes lie closest together for their age. The longer two changes have run, the
    /// more alike they have become, and the better their sizes tell their harm.
    fn merge_two(&mut self, original: &[f32], width: usize) {
        let spread = |index: usize| {
            let older = &self.running[index];
            let younger = &self.running[index + 1];
            (older.span + younger.span) as f64 / younger.age as f64
        };
        let pairs = 0..self.running.len() - 1;
        let index = pairs.min_by(|&a, &b| spread(a).total_cmp(&spread(b))).expect("several are running");
        let pair: Vec<Perturbation> = self.running.drain(index..index + 2).collect();
        let age = pair[1].age;
        let span = pair[0].span + pair[1].span;
        self.running.insert(index, Perturbation { age, span, ..Perturbation::sum(pair, original, width) });
    }

    /// For each of a block's ops, its matrices with errors like those of q4tp. The experts of one op come together.
    fn add_noise_to_each_op(&self, block: Block, run: &mut BlockRun) -> Result<BTreeMap<Value, Overrides>> {
        let mut by_op: BTreeMap<Value, Overrides> = BTreeMap::new();
        let mut routing = Routing::default();
        // Two ops may read different rows of one tensor, which must count only once.
        let mut seen_names = HashSet::new();
        for input in self.runner.linear_inputs(block) {
            let activations = run.capture(&input, &mut routing, NO_OVERRIDES)?;
            let mut stats = None;
            for reader in input.readers.iter().filter(|reader| seen_names.insert(reader.name)) {
                let Some(matrix) = self.pending.to_measure(reader.name) else { continue };
                if stats.is_none() && !activations.is_empty() {
                    let block_len = matrix.target.codec().col_multiple();
                    stats = Some(SegmentedStats::new(&activations, self.runner.width(input.value), block_len));
                }
                let noisy = with_rounding_noise(matrix, stats.as_ref(), reader.output.0 as u64)?;
                by_op.entry(reader.output).or_default().insert(reader.name.into(), noisy);
            }
        }
        Ok(by_op)
    }

    /// Runs the perturbations to the logits, and adds the LM head's own. `hidden` is the original model's last residual
    /// boundary on all windows, and `head_stats` describes the LM head's inputs there.
    pub fn finish(self, hidden: &[f32], head_stats: &InputStats) -> Result<Sensitivities> {
        let probe = &self.probe;
        let OriginalOutput { first_predictions, token_importance } = OriginalOutput::compute(self.runner, hidden)?;

        let mut divergences = Vec::new();
        let mut measure =
            |predictions: Vec<Softmax>| divergences.push(mean_divergence(&first_predictions, &predictions));
        probe.predict(&self.perturbed(hidden), NO_OVERRIDES, &mut measure)?;
        let head_name = probe.lm_head_name();
        let overrides = fake_quantised(self.pending, head_name, InputInfo::Calibrated(head_stats))?;
        probe.predict(&hidden[..probe.window * probe.width(probe.head_block().input)], &overrides, &mut measure)?;

        // A tied matrix gets the sum of its two uses.
        let causes = self.running.into_iter().map(|perturbation| perturbation.causes);
        let mut by_matrix = BTreeMap::new();
        for (divergence, shares) in divergences.into_iter().zip(causes.chain([vec![(head_name.into(), 1.0)]])) {
            for (name, share) in shares {
                *by_matrix.entry(name).or_default() += divergence * share;
            }
        }
        Ok(Sensitivities { by_matrix, by_token: token_importance })
    }
}

/// What is kept of the original model's logits.
struct OriginalOutput {
    /// The predictions on the first window.
    first_predictions: Vec<Softmax>,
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
        let mut first_predictions = None;
        runner.predict(hidden, NO_OVERRIDES, &mut |predictions| {
            for prediction in &predictions {
                for (importance, probability) in token_importance.iter_mut().zip(prediction.probabilities()) {
                    *importance += importance_per_probability * probability;
                }
            }
            first_predictions.get_or_insert(predictions);
        })?;
        Ok(Self { first_predictions: first_predictions.expect("there is a window"), token_importance })
    }
}

/// The override of the embedding or the LM head by its values in q4tp. It is empty if the matrix has another target.
///
/// So few of their rows matter on a short text that no sample can stand for them. They come as floats, so that a back
/// end adds no error of its own by rounding the activations.
fn fake_quantised(pending: &Pending, name: &str, inputs: InputInfo) -> Result<Overrides> {
    let Some(matrix) = pending.to_measure(name) else { return Ok(Overrides::new()) };
    let quantised = encode::matrix(&matrix.source, matrix.target, inputs, None)?;
    Ok(Overrides::from([(name.into(), Tensor::view(name, quantised.matrix()?, None)?)]))
}

/// The squared size of a change to activations. Each row counts relative to its own size, since a norm comes next.
fn relative_size(change: &[f32], activations: &[f32], width: usize) -> f64 {
    let rows = change.chunks(width).zip(activations.chunks(width));
    rows.map(|(change, row)| sum_of_squares(change) / sum_of_squares(row).max(f64::MIN_POSITIVE)).sum()
}

/// The mean KL divergence of some predictions from the first of the original's.
fn mean_divergence(original: &[Softmax], predictions: &[Softmax]) -> f64 {
    let divergences: Vec<f64> = original.par_iter().zip(predictions).map(|(p, q)| second_order_kl(p, q)).collect();
    divergences.iter().sum::<f64>() / divergences.len() as f64
}

/// The divergence to second order, which no rounding makes negative: half the variance of the change in the logits,
/// under the original's probabilities.
fn second_order_kl(original: &Softmax, other: &Softmax) -> f64 {
    let mut total_probability = 0.0;
    let mut sum = 0.0;
    let mut sum_of_squares = 0.0;
    for (probability, (&before, &after)) in original.probabilities().zip(original.logits.iter().zip(&other.logits)) {
        let change = f64::from(after) - f64::from(before);
        total_probability += probability;
        sum += probability * change;
        sum_of_squares += probability * change * change;
    }
    let variance = sum_of_squares / total_probability - (sum / total_probability).powi(2);
    variance.max(0.0) / 2.0
}
