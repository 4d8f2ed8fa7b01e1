//! The gated delta rule (Gated DeltaNet) and Mamba-2's scan, with a task for each value head of each sequence.
//!
//! A head's state is `[tile of value_dim][key_dim]` vectors. Tokens go through it one by one, or 16 at a time as GEMMs.

use super::buffers::InputRows;
use super::{LayerCache, StageContext};
use crate::gemm::{Lhs, Rhs, gemm};
use crate::math::{mul_assign, normalize, scale_into, sum_of_squares};
use crate::simd::{Floats, LANES, Lanes, Simd, vectorized};
use lowbeam_plan::{Delta, StateUpdate, stage::FusedDelta};
use std::ops::Range;

/// The tokens in a whole chunk.
const CHUNK: usize = LANES;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeltaMode {
    /// Every token goes through the state by itself, so its bits do not depend on its chunk.
    Recurrent,
    /// Whole chunks go through as GEMMs, which is faster and rounds differently.
    Chunked,
}

/// The values that the stage reads. See [`Delta`] for their meaning.
#[derive(Clone, Copy)]
struct DeltaInputs<'a> {
    /// A row has all queries, then all keys, and then all values.
    qkv: InputRows<'a>,
    a: InputRows<'a>,
    b: InputRows<'a>,
}

/// Up to [`CHUNK`] tokens of one head.
struct Chunk<'a> {
    key_dim: usize,
    /// The vectors in one token's value.
    value_tiles: usize,
    /// [`CHUNK`] keys and then as many queries. For the delta rule they are normalised.
    keys_and_queries: &'a mut [f32],
    /// `[token][tile]`: the values on the way in, and the results on the way out.
    values: &'a mut [Lanes],
    log_decays: [f32; CHUNK],
    /// The strength `β` with which each token writes to the state.
    betas: [f32; CHUNK],
    /// The intermediate results of the chunked forms.
    scratch: &'a mut [Lanes],
}

impl<S: Simd> StageContext<'_, S> {
    pub fn delta_rule(&mut self, stage: &FusedDelta, cache: LayerCache, mode: DeltaMode) {
        let Self { simd, step, buffers, .. } = *self;
        let Delta { value_heads, key_dim, value_dim, .. } = stage.delta;
        let inputs =
            DeltaInputs { qkv: buffers.input(stage.qkv), a: buffers.input(stage.a), b: buffers.input(stage.b) };
        let gate = stage.gate.map(|value| buffers.input(value));
        let out = buffers.output(stage.out);
        let value_tiles = value_dim.div_ceil(LANES);
        let state_len = value_tiles * key_dim;

        self.pool.run(step.spans.len() * value_heads, |scratch, task| {
            let span = &step.spans[task / value_heads];
            let head = task % value_heads;
            // SAFETY: a checked step gives each span its own slot, and each task has its own head.
            let state = unsafe { cache.state(span.slot, head * state_len, state_len) };
            if span.position == 0 {
                state.fill([0.0; LANES]);
            }
            let memory = scratch.floats.take(Chunk::memory_len(key_dim, value_tiles));
            let mut chunk = Chunk::new(key_dim, value_tiles, memory);
            // A span that verifies draft tokens needs the state after each of them.
            let chunk_rows = if span.saved_states.is_empty() { CHUNK } else { 1 };
            for (index, first_row) in span.rows.clone().step_by(chunk_rows).enumerate() {
                let rows = first_row..span.rows.end.min(first_row + chunk_rows);
                chunk.load(simd, &stage.delta, inputs, head, rows.clone());
                let is_chunked = mode == DeltaMode::Chunked && rows.len() == CHUNK;
                match (stage.delta.skip(), is_chunked) {
                    (None, true) => chunk.run_chunked(simd, state),
                    (None, false) => chunk.run_recurrent(simd, state, rows.len()),
                    (Some(skip), true) => chunk.scan_chunked(simd, state, skip[head]),
                    (Some(skip), false) => chunk.scan_recurrent(simd, state, skip[head], rows.len()),
                }
                if let Some(&slot) = step.saved_states(span).get(index) {
                    // SAFETY: a checked step also gives each saved state its own slot.
                    unsafe { cache.state(slot, head * state_len, state_len) }.copy_from_slice(state);
                }
                vectorized!(simd, {
                    for (row, result) in rows.zip(chunk.values.chunks(value_tiles)) {
                        // SAFETY: each task has its own head of its span's rows.
                        let y = unsafe { out.slice_mut(row, head * value_dim, value_dim) };
                        normalize(simd, stage.norm.as_ref(), &result.as_flattened()[..value_dim], y);
                        if let Some(gate) = gate {
                            mul_assign(y, gate.head(row, head, value_dim));
                        }
                    }
                });
            }
        });
    }
}

/// `y = x / (|x| · divisor)`.
#[inline(always)]
fn l2_normalize<S: Simd>(simd: S, x: &[f32], divisor: f32, y: &mut [f32]) {
    let length = (sum_of_squares(simd, x) + Delta::EPSILON).sqrt() * divisor;
    scale_into(x, 1.0 / length, y);
}

impl<'a> Chunk<'a> {
    /// The vectors of memory that a chunk needs.
    fn memory_len(key_dim: usize, value_tiles: usize) -> usize {
        let tokens = 2 * key_dim + CHUNK * value_tiles;
        let scratch = 2 * key_dim + CHUNK + 2 * CHUNK * (1 + value_tiles);
        tokens + scratch
    }

    fn new(key_dim: usize, value_tiles: usize, memory: &'a mut [Lanes]) -> Self {
        let (keys_and_queries, memory) = memory.split_at_mut(2 * key_dim);
        let (values, scratch) = memory.split_at_mut(CHUNK * value_tiles);
        let keys_and_queries = keys_and_queries.as_flattened_mut();
        Self { key_dim, value_tiles, keys_and_queries, values, log_decays: [0.0; CHUNK], betas: [0.0; CHUNK], scratch }
    }

    /// Fetches some rows' inputs for one value head.
    fn load<S: Simd>(&mut self, simd: S, delta: &Delta, inputs: DeltaInputs, head: usize, rows: Range<usize>) {
        let Delta { key_heads, key_dim, value_dim, .. } = *delta;
        let key_head = delta.key_head(head);
        let query_divisor = (key_dim as f32).sqrt();
        let value_start = 2 * key_heads * key_dim + head * value_dim;
        let (keys, queries) = self.keys_and_queries.split_at_mut(CHUNK * key_dim);
        vectorized!(simd, {
            for (token, row) in rows.enumerate() {
                let key = inputs.qkv.head(row, key_heads + key_head, key_dim);
                let query = inputs.qkv.head(row, key_head, key_dim);
                if let StateUpdate::DeltaRule = delta.update {
                    l2_normalize(simd, key, 1.0, &mut keys[token * key_dim..]);
                    l2_normalize(simd, query, query_divisor, &mut queries[token * key_dim..]);
                } else {
                    keys[token * key_dim..][..key_dim].copy_from_slice(key);
                    queries[token * key_dim..][..key_dim].copy_from_slice(query);
                }
                let value = &inputs.qkv.row(row)[value_start..][..value_dim];
                for (to, from) in self.values[token * self.value_tiles..].iter_mut().zip(value.chunks(LANES)) {
                    *to = simd.load_partial(from).to_array();
                }
                self.log_decays[token] = delta.log_decay(head, inputs.a.row(row)[head]);
                self.betas[token] = delta.strength(head, inputs.b.row(row)[head]);
            }
        })
    }

    /// For each token in turn: `Δ = β (v − decay · Sᵀk)`, `S = decay · S + k Δᵀ`, and the result is `Sᵀq`.
    fn run_recurrent<S: Simd>(&mut self, simd: S, state: &mut [Lanes], token_count: usize) {
        let (keys, queries) = self.keys_and_queries.split_at(CHUNK * self.key_dim);
        let decays = self.log_decays.map(f32::exp);
        vectorized!(simd, {
            for (tile, state) in state.chunks_mut(self.key_dim).enumerate() {
                let tokens = keys.chunks(self.key_dim).zip(queries.chunks(self.key_dim)).take(token_count);
                for (token, (key, query)) in tokens.enumerate() {
                    let decay = simd.splat(decays[token]);
                    let value = &mut self.values[token * self.value_tiles + tile];
                    let mut predicted = simd.splat(0.0);
                    for (state, &key) in state.iter().zip(key) {
                        predicted = simd.load(state).mul_add(simd.splat(key), predicted);
                    }
                    let delta = (simd.load(value) - predicted * decay) * simd.splat(self.betas[token]);
                    let mut result = simd.splat(0.0);
                    for (state, (&key, &query)) in state.iter_mut().zip(key.iter().zip(query)) {
                        let updated = delta.mul_add(simd.splat(key), simd.load(state) * decay);
                        *state = updated.to_array();
                        result = updated.mul_add(simd.splat(query), result);
                    }
                    *value = result.to_array();
                }
            }
        })
    }

    /// Runs a whole chunk. With `M[i][j]` the decay from token `j` to token `i`, and `E[i]` that from before the chunk:
    ///
    /// - `Δ[i] = β[i] (v[i] − E[i] Sᵀk[i] − Σ_{j<i} M[i][j] (k[i]·k[j]) Δ[j])`
    /// - `o[i] = E[i] Sᵀq[i] + Σ_{j≤i} M[i][j] (q[i]·k[j]) Δ[j]`
    /// - `S = E[last] S + Σ M[last][j] k[j] Δ[j]ᵀ`
    fn run_chunked<S: Simd>(&mut self, simd: S, state: &mut [Lanes]) {
        let Self { key_dim, value_tiles, .. } = *self;
        let (transposed_keys, scratch) = self.scratch.split_at_mut(key_dim);
        let (state_update, scratch) = scratch.split_at_mut(key_dim);
        let (deltas, scratch) = scratch.split_at_mut(CHUNK);
        let (key_dots, state_dots) = scratch.split_at_mut(2 * CHUNK);
        transpose_keys(self.keys_and_queries, transposed_keys);
        // Both results have a row for each key and then for each query: its dot products with the keys, and with `S`.
        let keys_and_queries = Lhs { data: self.keys_and_queries, stride: key_dim, rows: 2 * CHUNK };
        gemm(simd, keys_and_queries, Rhs { data: transposed_keys, stride: 0, tiles: 1 }, key_dim, key_dots, 1);
        let old_state = Rhs { data: state, stride: key_dim, tiles: value_tiles };
        gemm(simd, keys_and_queries, old_state, key_dim, state_dots, value_tiles);
        let ChunkDecays { from_start, to_end } = apply_decays(&self.log_decays, key_dots);

        vectorized!(simd, {
            for (tile, state) in state.chunks_mut(key_dim).enumerate() {
                for i in 0..CHUNK {
                    let value = &mut self.values[i * value_tiles + tile];
                    let decay = simd.splat(from_start[i]);
                    let mut predicted = simd.load(&state_dots[i * value_tiles + tile]) * decay;
                    let mut result = simd.load(&state_dots[(CHUNK + i) * value_tiles + tile]) * decay;
                    for j in 0..i {
                        predicted = simd.load(&deltas[j]).mul_add(simd.splat(key_dots[i][j]), predicted);
                        result = simd.load(&deltas[j]).mul_add(simd.splat(key_dots[CHUNK + i][j]), result);
                    }
                    let delta = (simd.load(value) - predicted) * simd.splat(self.betas[i]);
                    deltas[i] = delta.to_array();
                    *value = delta.mul_add(simd.splat(key_dots[CHUNK + i][i]), result).to_array();
                }

                for j in 0..CHUNK {
                    deltas[j] = (simd.load(&deltas[j]) * simd.splat(to_end[j])).to_array();
                }
                advance_state(simd, state, from_start[CHUNK - 1], transposed_keys, deltas, state_update);
            }
        })
    }

    /// Mamba-2, for each token in turn: `S = decay · S + k (β v)ᵀ`, and the result is `Sᵀq + skip · v`.
    fn scan_recurrent<S: Simd>(&mut self, simd: S, state: &mut [Lanes], skip: f32, token_count: usize) {
        let (keys, queries) = self.keys_and_queries.split_at(CHUNK * self.key_dim);
        vectorized!(simd, {
            let tokens = keys.chunks(self.key_dim).zip(queries.chunks(self.key_dim)).take(token_count);
            for (token, (key, query)) in tokens.enumerate() {
                let decay = simd.splat(self.log_decays[token].exp());
                for (tile, state) in state.chunks_mut(self.key_dim).enumerate() {
                    let value = &mut self.values[token * self.value_tiles + tile];
                    let written = simd.load(value) * simd.splat(self.betas[token]);
                    let mut result = simd.load(value) * simd.splat(skip);
                    for (state, (&key, &query)) in state.iter_mut().zip(key.iter().zip(query)) {
                        let updated = written.mul_add(simd.splat(key), simd.load(state) * decay);
                        *state = updated.to_array();
                        result = updated.mul_add(simd.splat(query), result);
                    }
                    *value = result.to_array();
                }
            }
        })
    }

    /// Mamba-2, for a whole chunk. It is [`Self::run_chunked`] with `Δ[i] = β[i] v[i]`, and with the skip connection.
    fn scan_chunked<S: Simd>(&mut self, simd: S, state: &mut [Lanes], skip: f32) {
        let Self { key_dim, value_tiles, .. } = *self;
        let (transposed_keys, scratch) = self.scratch.split_at_mut(key_dim);
        let (state_update, scratch) = scratch.split_at_mut(key_dim);
        let (written, scratch) = scratch.split_at_mut(CHUNK);
        let (key_dots, state_dots) = scratch.split_at_mut(CHUNK);
        transpose_keys(self.keys_and_queries, transposed_keys);
        let queries = Lhs { data: &self.keys_and_queries[CHUNK * key_dim..], stride: key_dim, rows: CHUNK };
        gemm(simd, queries, Rhs { data: transposed_keys, stride: 0, tiles: 1 }, key_dim, key_dots, 1);
        let old_state = Rhs { data: state, stride: key_dim, tiles: value_tiles };
        gemm(simd, queries, old_state, key_dim, state_dots, value_tiles);
        let ChunkDecays { from_start, to_end } = apply_decays(&self.log_decays, key_dots);

        vectorized!(simd, {
            for (tile, state) in state.chunks_mut(key_dim).enumerate() {
                for i in 0..CHUNK {
                    let value = &mut self.values[i * value_tiles + tile];
                    written[i] = (simd.load(value) * simd.splat(self.betas[i])).to_array();
                    let mut result = simd.load(&state_dots[i * value_tiles + tile]) * simd.splat(from_start[i]);
                    for j in 0..=i {
                        result = simd.load(&written[j]).mul_add(simd.splat(key_dots[i][j]), result);
                    }
                    *value = simd.load(value).mul_add(simd.splat(skip), result).to_array();
                }

                for j in 0..CHUNK {
                    written[j] = (simd.load(&written[j]) * simd.splat(to_end[j])).to_array();
                }
                advance_state(simd, state, from_start[CHUNK - 1], transposed_keys, written, state_update);
            }
        })
    }
}

/// Turns a chunk's keys, with which `keys` begins, into a vector of tokens for each key dimension.
#[inline(always)]
fn transpose_keys(keys: &[f32], transposed: &mut [Lanes]) {
    for (token, key) in keys.chunks(transposed.len()).take(CHUNK).enumerate() {
        for (column, &key) in transposed.iter_mut().zip(key) {
            column[token] = key;
        }
    }
}

/// `S = decay · S + Σ k[j] written[j]ᵀ`, for one tile of a state. `scratch` is as long as that tile.
#[inline(always)]
fn advance_state<S: Simd>(
    simd: S,
    state: &mut [Lanes],
    decay: f32,
    transposed_keys: &[Lanes],
    written: &[Lanes],
    scratch: &mut [Lanes],
) {
    let keys = Lhs { data: transposed_keys.as_flattened(), stride: CHUNK, rows: transposed_keys.len() };
    gemm(simd, keys, Rhs { data: written, stride: 0, tiles: 1 }, CHUNK, scratch, 1);
    for (state, update) in state.iter_mut().zip(&*scratch) {
        *state = simd.load(state).mul_add(simd.splat(decay), simd.load(update)).to_array();
    }
}

/// The decays across a chunk, in the terms of [`Chunk::run_chunked`].
struct ChunkDecays {
    /// `E[i]`.
    from_start: [f32; CHUNK],
    /// `M[last][j]`.
    to_end: [f32; CHUNK],
}

/// Multiplies each [`CHUNK`] rows of dot products with the keys by `M`, which also masks later tokens.
///
/// It uses running products. Unlike differences of running sums of logarithms, they stay exact after a decay that
/// forgets everything.
#[inline(always)]
fn apply_decays(log_decays: &[f32; CHUNK], key_dots: &mut [Lanes]) -> ChunkDecays {
    let mut from_start = [0.0; CHUNK];
    // This is row `i` of `M`.
    let mut to_token = [0.0; CHUNK];
    for i in 0..CHUNK {
        let decay = log_decays[i].exp();
        from_start[i] = decay * if i == 0 { 1.0 } else { from_start[i - 1] };
        to_token = to_token.map(|earlier| earlier * decay);
        to_token[i] = 1.0;
        for dots in key_dots.chunks_exact_mut(CHUNK) {
            mul_assign(&mut dots[i], &to_token);
        }
    }
    ChunkDecays { from_start, to_end: to_token }
}
