//! Causal or bidirectional attention over a paged KV cache.

use super::math::dot;
use crate::{Attention, PAGE_TOKENS, Sparsity, Step};
use rayon::prelude::*;
use std::collections::HashMap;

/// The keys and the values of all KV heads at one position.
#[derive(Clone)]
struct Entry {
    keys: Vec<f32>,
    values: Vec<f32>,
}

/// One KV cache. Its entries are found by their page, and by their offset within that.
#[derive(Default)]
pub struct PagedKvCache {
    entries: HashMap<(u32, usize), Entry>,
}

impl PagedKvCache {
    /// Writes the keys and the values of a step's tokens at their positions.
    pub fn store(&mut self, attention: &Attention, step: &Step, k: &[f32], v: &[f32]) {
        let key_width = attention.kv_heads * attention.head_dim;
        let value_width = attention.kv_heads * attention.value_dim;
        for span in &step.spans {
            let block_table = step.block_table(span, attention.window.is_some());
            for row in span.rows.clone() {
                let keys = k[row * key_width..][..key_width].to_vec();
                let values = v[row * value_width..][..value_width].to_vec();
                self.entries.insert(locate(block_table, span.position_of(row)), Entry { keys, values });
            }
        }
    }

    /// The result of each query of a step, whose own keys and values have been stored. Sparse attention has the
    /// indexer's `selections`.
    pub fn attend(
        &self,
        attention: &Attention,
        sinks: Option<&[f32]>,
        step: &Step,
        q: &[f32],
        selections: Option<(&[f32], Sparsity)>,
    ) -> Vec<f32> {
        let Attention { heads, kv_heads, head_dim, value_dim, .. } = *attention;
        let mut out = vec![0.0; step.tokens.len() * heads * value_dim];
        out.par_chunks_mut(heads * value_dim).enumerate().for_each(|(row, out_row)| {
            let span = step.span_of(row);
            let position = span.position_of(row);
            let block_table = step.block_table(span, attention.window.is_some());
            let positions: Vec<usize> = match selections {
                Some((selections, sparsity)) => {
                    let selection = &selections[row * sparsity.kept_blocks..][..sparsity.kept_blocks];
                    let indices = 0..sparsity.visible_count(position);
                    indices.map(|index| sparsity.visible_position(selection, position, index)).collect()
                }
                None => (attention.first_visible(position)..=attention.last_visible(position, span)).collect(),
            };
            let visible: Vec<&Entry> =
                positions.into_iter().filter_map(|earlier| self.entries.get(&locate(block_table, earlier))).collect();
            for (head, out_head) in out_row.chunks_mut(value_dim).enumerate() {
                let query = &q[(row * heads + head) * head_dim..][..head_dim];
                // In GQA, each group of consecutive query heads shares one KV head.
                let kv_head = head / (heads / kv_heads);
                let sink = sinks.map(|sinks| sinks[head]);
                attend_one_head(attention, query, sink, kv_head, &visible, out_head);
            }
        });
        out
    }
}

/// The page that holds a position of a sequence, and the offset within it.
pub fn locate(block_table: &[u32], position: usize) -> (u32, usize) {
    (block_table[position / PAGE_TOKENS], position % PAGE_TOKENS)
}

/// Adds `softmax(scale · query · keysᵀ) · values` to `out`.
fn attend_one_head(
    attention: &Attention,
    query: &[f32],
    sink: Option<f32>,
    kv_head: usize,
    visible: &[&Entry],
    out: &mut [f32],
) {
    let Attention { head_dim, value_dim, scale, softcap, .. } = *attention;
    let mut scores = Vec::with_capacity(visible.len());
    for entry in visible {
        let key = &entry.keys[kv_head * head_dim..][..head_dim];
        let score = dot(query, key) * scale;
        scores.push(softcap.map_or(score, |cap| cap * (score / cap).tanh()));
    }
    // A sink is one more score, with no value to go with it.
    scores.extend(sink);

    let max_score = scores.iter().copied().fold(f32::MIN, f32::max);
    let total: f32 = scores.iter().map(|score| (score - max_score).exp()).sum();
    for (score, entry) in scores.iter().zip(visible) {
        let probability = (score - max_score).exp() / total;
        let value = &entry.values[kv_head * value_dim..][..value_dim];
        for (out, value) in out.iter_mut().zip(value) {
            *out += probability * value;
        }
    }
}

/// Rounds each head to whole 127ths of its greatest magnitude, as an 8-bit KV cache does.
pub fn round_to_int8(x: &[f32], head_dim: usize) -> Vec<f32> {
    // This keeps a head of zeros from being divided by zero.
    const LEAST_PEAK: f32 = 1e-30;
    let mut rounded = Vec::with_capacity(x.len());
    for head in x.chunks(head_dim) {
        let peak = head.iter().fold(LEAST_PEAK, |peak, x| peak.max(x.abs()));
        let scale = peak / 127.0;
        rounded.extend(head.iter().map(|x| (x / scale).round_ties_even() * scale));
    }
    rounded
}
