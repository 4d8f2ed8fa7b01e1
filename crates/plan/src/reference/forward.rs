//! The forward pass: each op of a plan in turn, on all rows of a step.

use super::attention::{PagedKvCache, round_to_int8};
use super::indexer::IndexKeys;
use super::math::{normalize, rotate};
use super::matmul::LoadedPlan;
use super::recurrent::{RecurrentStates, convolve, delta_rule, ngram_rows};
use super::streams::{gate_streams, mix, normalize_streams, spread};
use crate::{Index, KvCacheId, Op, Step, Value, fill_head_route};
use std::collections::HashMap;

/// Activations by value, each as `[rows, width]`.
pub type Activations = HashMap<Value, Vec<f32>>;

/// All that the ops keep from step to step.
#[derive(Default)]
pub struct Caches {
    pub kv: HashMap<KvCacheId, PagedKvCache>,
    /// These are found by the value that their op makes.
    pub recurrent: HashMap<Value, RecurrentStates>,
    pub index_keys: HashMap<Value, IndexKeys>,
}

/// One pass over spans that all have the same skill.
pub struct Forward<'a> {
    pub model: &'a LoadedPlan,
    pub step: &'a Step,
    /// The hidden states that the step before left for the MTP head.
    pub mtp_hidden: &'a [f32],
    /// At the start, this holds the named inputs.
    pub activations: Activations,
}

impl Forward<'_> {
    /// Runs the model, or the MTP head in a drafting step. The result holds at least the `wanted` values.
    pub fn run(mut self, caches: &mut Caches, wanted: &[Value]) -> Activations {
        let plan = &self.model.plan;
        let values = (0..plan.nodes().len()).map(Value).filter(|&value| plan.runs(value, self.step.drafting));
        let values: Vec<Value> = values.collect();
        let mut last_readers = HashMap::new();
        for &value in &values {
            for input in plan.nodes()[value.0].op.inputs() {
                last_readers.insert(input, value);
            }
        }

        for value in values {
            let result = self.compute(value, caches);
            self.activations.insert(value, result);
            // A long prompt's activations are large, so each is freed after its last use.
            for input in plan.nodes()[value.0].op.inputs() {
                if last_readers[&input] == value && !wanted.contains(&input) {
                    self.activations.remove(&input);
                }
            }
        }
        self.activations
    }

    fn all(&self, value: Value) -> &[f32] {
        &self.activations[&value]
    }

    fn row(&self, value: Value, row: usize) -> &[f32] {
        let width = self.model.plan.shape(value).width;
        &self.all(value)[row * width..][..width]
    }

    /// Runs the op that makes a value.
    fn compute(&self, value: Value, caches: &mut Caches) -> Vec<f32> {
        let step = self.step;
        let plan = &self.model.plan;
        let op = &plan.nodes()[value.0].op;
        let shape = plan.shape(value);
        let row_count = shape.row_count(step.tokens.len(), step.outputs.len());
        let state_len = op.state().map_or(0, |state| state.number_count());
        // Calls `fill(row, y)` for each row of the result, which starts as zeros.
        let by_rows = |fill: &dyn Fn(usize, &mut [f32])| {
            let mut out = vec![0.0; row_count * shape.width];
            for (row, y) in out.chunks_mut(shape.width).enumerate() {
                fill(row, y);
            }
            out
        };

        match *op {
            Op::Input { .. } => self.all(value).to_vec(),
            Op::Embed { table, index, scale } => by_rows(&|row, y| {
                let entry = match index {
                    Index::Token => step.tokens[row] as usize,
                    Index::Position => step.span_of(row).position_of(row),
                };
                self.model.weights[table.0].decode_row(entry, y);
                for y in y {
                    *y *= scale;
                }
            }),
            Op::NgramEmbed { ref table } => {
                let states = caches.recurrent.entry(value).or_default();
                states.scan(step, state_len, |row, history| {
                    let position = step.span_of(row).position_of(row);
                    let rows = ngram_rows(&table.hash, step.tokens[row], position, history);
                    rows.into_iter().flat_map(|row| self.model.ngram_row(value, table, row)).collect()
                })
            }
            Op::ImageFeatures { x, start } => by_rows(&|row, y| {
                y.copy_from_slice(self.row(x, row));
                let span = step.span_of(row);
                span.images.apply_features(span.position_of(row), start, y);
            }),
            Op::Spread { x, gates, ref scales } => {
                by_rows(&|row, y| spread(self.row(x, row), gates.map(|gates| self.row(gates, row)), scales, y))
            }
            Op::Mix { x, gates, ref scales } => {
                by_rows(&|row, y| mix(self.row(x, row), gates.map(|gates| self.row(gates, row)), scales, y))
            }
            Op::StreamNorm { x, ref norm } => by_rows(&|row, y| normalize_streams(norm, self.row(x, row), y)),
            Op::StreamGate { a, b } => by_rows(&|row, y| gate_streams(self.row(a, row), self.row(b, row), y)),
            Op::SelectBlocks { q, k, ref indexer } => {
                caches.index_keys.entry(value).or_default().select_blocks(indexer, step, self.all(q), self.all(k))
            }
            Op::Norm { x, ref norm } => {
                self.all(x).chunks(norm.weight.len()).flat_map(|x| normalize(norm, x)).collect()
            }
            Op::Linear { x, weight, ref bias } => {
                let mut out = self.model.linear(weight, self.all(x));
                if let Some(bias) = bias {
                    for (y, bias) in out.iter_mut().zip(bias.iter().cycle()) {
                        *y += bias;
                    }
                }
                out
            }
            Op::Rope { x, ref rope } => by_rows(&|row, y| {
                y.copy_from_slice(self.row(x, row));
                for head in y.chunks_mut(rope.head_dim) {
                    rotate(rope, step.span_of(row).rope_position_of(row), head);
                }
            }),
            Op::Attention { q, k, v, cache, ref attention, ref sinks, selection } => {
                let cache = caches.kv.entry(cache).or_default();
                if plan.has_int8_kv_cache() {
                    let k = round_to_int8(self.all(k), attention.head_dim);
                    let v = round_to_int8(self.all(v), attention.value_dim);
                    cache.store(attention, step, &k, &v);
                } else {
                    cache.store(attention, step, self.all(k), self.all(v));
                }
                let selections = selection.and_then(|value| Some((self.all(value), plan.sparsity_of(value)?)));
                cache.attend(attention, sinks.as_deref(), step, self.all(q), selections)
            }
            Op::Conv { x, ref conv } => {
                let states = caches.recurrent.entry(value).or_default();
                states.scan(step, state_len, |row, history| convolve(conv, self.row(x, row), history))
            }
            Op::Delta { qkv, a, b, ref delta } => {
                let states = caches.recurrent.entry(value).or_default();
                states.scan(step, state_len, |row, state| {
                    delta_rule(delta, self.row(qkv, row), self.row(a, row), self.row(b, row), state)
                })
            }
            Op::Activate { x, activation } => self.all(x).iter().map(|&x| activation.apply(x)).collect(),
            Op::Add { a, b } => self.all(a).iter().zip(self.all(b)).map(|(a, b)| a + b).collect(),
            Op::Mul { a, b } => by_rows(&|row, y| {
                let factors = self.row(b, row);
                let run_len = shape.width / factors.len();
                for (column, (y, a)) in y.iter_mut().zip(self.row(a, row)).enumerate() {
                    *y = a * factors[column / run_len];
                }
            }),
            Op::ClampedSwiglu { gate, up, swiglu } => {
                self.all(gate).iter().zip(self.all(up)).map(|(&gate, &up)| swiglu.apply(gate, up)).collect()
            }
            Op::Slice { x, start } => by_rows(&|row, y| y.copy_from_slice(&self.row(x, row)[start..][..shape.width])),
            Op::Regroup { x, tail, regroup } => {
                by_rows(&|row, y| regroup.fill_row(self.all(x), tail.map_or(&[], |tail| self.all(tail)), row, y))
            }
            Op::HeadRoute => by_rows(&|_, y| fill_head_route(y)),
            Op::Route { scores, ref route } => by_rows(&|row, y| route.choose(self.row(scores, row), y)),
            Op::Experts { x, route, ref weights } => by_rows(&|row, y| {
                let top_k = shape.choices.unwrap_or(1);
                let token = row / top_k;
                let expert = self.row(route, token)[row % top_k] as usize;
                let is_routed = plan.shape(x).choices.is_some();
                let input = self.row(x, if is_routed { row } else { token });
                y.copy_from_slice(&self.model.linear(weights[expert], input));
            }),
            Op::ExpertBias { x, route, ref bias } => by_rows(&|row, y| {
                let top_k = shape.choices.unwrap_or(1);
                let expert = self.row(route, row / top_k)[row % top_k] as usize;
                for ((y, x), bias) in y.iter_mut().zip(self.row(x, row)).zip(&bias[expert * shape.width..]) {
                    *y = x + bias;
                }
            }),
            Op::Combine { x, route } => by_rows(&|token, y| {
                let top_k = plan.shape(route).width / 2;
                let expert_weights = &self.row(route, token)[top_k..];
                for (choice, weight) in expert_weights.iter().enumerate() {
                    for (y, x) in y.iter_mut().zip(self.row(x, token * top_k + choice)) {
                        *y += weight * x;
                    }
                }
            }),
            Op::Gather { x } => by_rows(&|output, y| y.copy_from_slice(self.row(x, step.outputs[output] as usize))),
            Op::MtpHidden { .. } => by_rows(&|row, y| {
                let span = step.span_of(row);
                let source_row = span.mtp_hidden_row + row - span.rows.start;
                y.copy_from_slice(&self.mtp_hidden[source_row * shape.width..][..shape.width]);
            }),
        }
    }
}
