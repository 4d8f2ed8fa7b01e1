//! The ops with a recurrent state: the n-gram hash, the causal convolution, the gated delta rule and Mamba-2's scan.

use super::math::dot;
use crate::{Conv, Delta, NgramHash, StateUpdate, Step};
use std::collections::HashMap;

/// One op's state for each sequence, by slot.
#[derive(Default)]
pub struct RecurrentStates {
    by_slot: HashMap<u32, Vec<f32>>,
}

impl RecurrentStates {
    pub fn copy(&mut self, from: u32, to: u32) {
        let state = self.by_slot.get(&from).cloned().unwrap_or_default();
        self.by_slot.insert(to, state);
    }

    /// Calls `advance(row, state)` for each row in turn, with its sequence's state of `state_len` numbers, and joins
    /// the rows that it returns.
    pub fn scan(&mut self, step: &Step, state_len: usize, advance: impl Fn(usize, &mut [f32]) -> Vec<f32>) -> Vec<f32> {
        let mut out = Vec::new();
        for span in &step.spans {
            let mut state = self.by_slot.remove(&span.slot).unwrap_or_default();
            if span.position == 0 {
                state.clear();
            }
            state.resize(state_len, 0.0);
            let mut saved_slots = step.saved_states(span).iter();
            for row in span.rows.clone() {
                out.extend(advance(row, &mut state));
                if let Some(&slot) = saved_slots.next() {
                    self.by_slot.insert(slot, state.clone());
                }
            }
            self.by_slot.insert(span.slot, state);
        }
        out
    }
}

/// The rows of an n-gram table for the token at a position. `history` holds the tokens before it, the newest first.
pub fn ngram_rows(hash: &NgramHash, token: u32, position: usize, history: &mut [f32]) -> Vec<usize> {
    if position == 0 {
        history.fill(hash.separator as f32);
    }
    let recent: Vec<u32> = [token].into_iter().chain(history.iter().map(|&earlier| earlier as u32)).collect();
    history.rotate_right(1);
    history[0] = token as f32;
    hash.rows(&recent).collect()
}

/// Convolves one token. `history` holds the last `taps − 1` inputs of each channel, oldest first.
pub fn convolve(conv: &Conv, x: &[f32], history: &mut [f32]) -> Vec<f32> {
    let past_taps = conv.taps - 1;
    let mut y = Vec::with_capacity(x.len());
    for (channel, kernel) in conv.weights.chunks(conv.taps).enumerate() {
        let past = &mut history[channel * past_taps..][..past_taps];
        let bias = conv.bias.as_ref().map_or(0.0, |bias| bias[channel]);
        y.push(dot(&kernel[..past_taps], past) + kernel[past_taps] * x[channel] + bias);
        if past_taps > 0 {
            past.rotate_left(1);
            past[past_taps - 1] = x[channel];
        }
    }
    y
}

/// Applies the gated delta rule, or Mamba-2's, to one token. `state` is `[value_heads, value_dim, key_dim]`.
pub fn delta_rule(delta: &Delta, qkv: &[f32], a: &[f32], b: &[f32], state: &mut [f32]) -> Vec<f32> {
    let Delta { key_heads, key_dim, value_dim, .. } = *delta;
    let (queries, rest) = qkv.split_at(key_heads * key_dim);
    let (keys, values) = rest.split_at(key_heads * key_dim);
    let mut y = Vec::with_capacity(values.len());
    for (head, head_state) in state.chunks_mut(value_dim * key_dim).enumerate() {
        let key_head = delta.key_head(head);
        let mut query = queries[key_head * key_dim..][..key_dim].to_vec();
        let mut key = keys[key_head * key_dim..][..key_dim].to_vec();
        if delta.update == StateUpdate::DeltaRule {
            query = with_length(&query, (key_dim as f32).sqrt().recip());
            key = with_length(&key, 1.0);
        }
        let value = &values[head * value_dim..][..value_dim];
        let decay = delta.log_decay(head, a[head]).exp();
        let beta = delta.strength(head, b[head]);

        for (state_row, value) in head_state.chunks_mut(key_dim).zip(value) {
            for entry in state_row.iter_mut() {
                *entry *= decay;
            }
            let (written, skipped) = match &delta.update {
                // Move what the state predicts for this key towards the value.
                StateUpdate::DeltaRule => (beta * (value - dot(state_row, &key)), 0.0),
                StateUpdate::Mamba2 { skip } => (beta * value, skip[head] * value),
            };
            for (entry, key) in state_row.iter_mut().zip(&key) {
                *entry += key * written;
            }
            y.push(dot(state_row, &query) + skipped);
        }
    }
    y
}

/// Scales a vector to a Euclidean length.
fn with_length(x: &[f32], length: f32) -> Vec<f32> {
    let scale = length / (dot(x, x) + Delta::EPSILON).sqrt();
    x.iter().map(|x| x * scale).collect()
}
