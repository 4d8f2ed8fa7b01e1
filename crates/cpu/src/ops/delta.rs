//! The gated delta rule, with a task for each value head of each sequence.
//!
//! A head's state is `[tile of value_dim][key_dim]` vectors. Tokens go one by one, or 16 at a time as matrix products.

use super::Context;
use crate::gemm::{Left, Right, gemm};
use crate::math::{normalize, scale, sum_of_squares};
use crate::memory::Slabs;
use crate::simd::{Floats, LANES, Lanes, Simd, vectorized};
use lowbeam_plan::{Activation, Delta, stage::FusedDelta};

const CHUNK: usize = LANES;

/// Up to [`CHUNK`] tokens of one head.
struct Chunk<'a> {
    key_dim: usize,
    /// Vectors in a value.
    tiles: usize,
    /// `CHUNK` keys and then `CHUNK` queries, scaled.
    keys_and_queries: &'a mut [f32],
    /// The values on the way in, the results on the way out.
    values: &'a mut [Lanes],
    log_decays: Lanes,
    strengths: Lanes,
}

impl<S: Simd> Context<'_, S> {
    /// The layer's state begins at vector `start` of each of `states`. Chunks round differently from single tokens.
    pub fn recur(&mut self, stage: &FusedDelta, states: &Slabs, start: usize, chunked: bool) {
        let Self { s, step, values, .. } = *self;
        let delta @ &Delta { key_heads, value_heads, key_dim, value_dim, .. } = &stage.delta;
        let (qkv, a, b) = (values.input(stage.qkv), values.input(stage.a), values.input(stage.b));
        let (gate, out) = (stage.gate.map(|gate| values.input(gate)), values.output(stage.out));
        let tiles = value_dim.div_ceil(LANES);
        self.pool.run(step.spans.len() * value_heads, |scratch, task| {
            let (span, head) = (&step.spans[task / value_heads], task % value_heads);
            // SAFETY: a checked step gives each span its own slot, and each task has its own head.
            let state =
                unsafe { states.share::<Lanes>(span.slot).part(start + head * tiles * key_dim, tiles * key_dim) };
            if span.position == 0 {
                state.fill([0.0; LANES]);
            }
            let room = scratch.floats.take::<Lanes>(2 * key_dim + CHUNK * tiles + Chunk::room(key_dim, tiles));
            let (keys_and_queries, room) = room.split_at_mut(2 * key_dim);
            let (keys_and_queries, (values, room)) =
                (keys_and_queries.as_flattened_mut(), room.split_at_mut(CHUNK * tiles));
            let mut chunk =
                Chunk { key_dim, tiles, keys_and_queries, values, log_decays: [0.0; CHUNK], strengths: [0.0; CHUNK] };
            let parts =
                [(0, key_heads + delta.key_head(head), 1.0), (CHUNK, delta.key_head(head), (key_dim as f32).sqrt())];
            let together = if span.saved_states.is_empty() { CHUNK } else { 1 };
            for (index, first) in span.rows.clone().step_by(together).enumerate() {
                let rows = first..span.rows.end.min(first + together);
                vectorized!(s, {
                    for (i, row) in rows.clone().enumerate() {
                        for (to, from, divisor) in parts {
                            let x = &qkv.row(row)[from * key_dim..][..key_dim];
                            let length = (sum_of_squares(s, x) + Delta::EPSILON).sqrt() * divisor;
                            scale(x, 1.0 / length, &mut chunk.keys_and_queries[(to + i) * key_dim..]);
                        }
                        let value = &qkv.row(row)[2 * key_heads * key_dim + head * value_dim..][..value_dim];
                        for (to, value) in chunk.values[i * tiles..].iter_mut().zip(value.chunks(LANES)) {
                            *to = s.read(value).to_array();
                        }
                        chunk.log_decays[i] = delta.log_decay(head, a.row(row)[head]);
                        chunk.strengths[i] = Activation::Sigmoid.apply(b.row(row)[head]);
                    }
                });
                if chunked && rows.len() == CHUNK {
                    chunk.at_once(s, state, room)
                } else {
                    chunk.one_by_one(s, state, rows.len())
                }
                if let Some(&slot) = step.saved_states(span).get(index) {
                    // SAFETY: as for the span's own slot.
                    unsafe { states.share::<Lanes>(slot).part(start + head * state.len(), state.len()) }
                        .copy_from_slice(state);
                }
                vectorized!(s, {
                    for (row, result) in rows.zip(chunk.values.chunks(tiles)) {
                        // SAFETY: each task has its own head of its span's rows.
                        let y = unsafe { out.part(row, head * value_dim, value_dim) };
                        normalize(s, stage.norm.as_ref(), &result.as_flattened()[..value_dim], y);
                        let gate = gate.map(|gate| &gate.row(row)[head * value_dim..]).unwrap_or_default();
                        y.iter_mut().zip(gate).for_each(|(y, gate)| *y *= gate);
                    }
                });
            }
        });
    }
}

impl Chunk<'_> {
    fn one_by_one<S: Simd>(&mut self, s: S, state: &mut [Lanes], count: usize) {
        let (keys, queries) = self.keys_and_queries.split_at(CHUNK * self.key_dim);
        let decays = self.log_decays.map(f32::exp);
        vectorized!(s, {
            for (tile, state) in state.chunks_mut(self.key_dim).enumerate() {
                for (i, (key, query)) in
                    keys.chunks(self.key_dim).zip(queries.chunks(self.key_dim)).take(count).enumerate()
                {
                    let (decay, value) = (s.splat(decays[i]), &mut self.values[i * self.tiles + tile]);
                    let (mut recalled, mut result) = (s.splat(0.0), s.splat(0.0));
                    for (state, &key) in state.iter().zip(key) {
                        recalled = s.load(state).mul_add(s.splat(key), recalled);
                    }
                    let change = (s.load(value) - recalled * decay) * s.splat(self.strengths[i]);
                    for (state, (&key, &query)) in state.iter_mut().zip(key.iter().zip(query)) {
                        let new = change.mul_add(s.splat(key), s.load(state) * decay);
                        (*state, result) = (new.to_array(), new.mul_add(s.splat(query), result));
                    }
                    *value = result.to_array();
                }
            }
        })
    }

    /// The vectors of scratch memory that `at_once` needs.
    fn room(key_dim: usize, tiles: usize) -> usize {
        2 * key_dim + 2 * CHUNK * (1 + tiles) + CHUNK
    }

    /// With `M[i][j]` the decay from token `j` to token `i`, and `E[i]` that from before the chunk:
    /// `Δ[i] = β[i] (v[i] − E[i] Sᵀk[i] − Σ_{j<i} M[i][j] (k[i]·k[j]) Δ[j])`,
    /// `o[i] = E[i] Sᵀq[i] + Σ_{j≤i} M[i][j] (q[i]·k[j]) Δ[j]` and `S = E[last] S + Σ M[last][j] k[j] Δ[j]ᵀ`.
    fn at_once<S: Simd>(&mut self, s: S, state: &mut [Lanes], room: &mut [Lanes]) {
        let Self { key_dim, tiles, .. } = *self;
        let (transposed, room) = room.split_at_mut(key_dim);
        let (update, room) = room.split_at_mut(key_dim);
        let (changes, room) = room.split_at_mut(CHUNK);
        let (overlaps, recalled) = room.split_at_mut(2 * CHUNK);
        for (i, key) in self.keys_and_queries.chunks(key_dim).take(CHUNK).enumerate() {
            transposed.iter_mut().zip(key).for_each(|(row, &key)| row[i] = key);
        }
        let both = Left { data: self.keys_and_queries, stride: key_dim, rows: 2 * CHUNK };
        gemm(s, both, Right { data: transposed, stride: 0, tiles: 1 }, key_dim, overlaps, 1);
        gemm(s, both, Right { data: state, stride: key_dim, tiles }, key_dim, recalled, tiles);

        // Running products, unlike differences of running sums, stay exact after a decay that forgets everything.
        let (mut from_start, mut between) = ([0.0; CHUNK], [0.0; CHUNK]);
        for i in 0..CHUNK {
            let decay = self.log_decays[i].exp();
            from_start[i] = decay * if i == 0 { 1.0 } else { from_start[i - 1] };
            between = between.map(|m| m * decay);
            between[i] = 1.0;
            for row in [i, CHUNK + i] {
                overlaps[row].iter_mut().zip(between).for_each(|(overlap, m)| *overlap *= m);
            }
        }
        vectorized!(s, {
            for (tile, state) in state.chunks_mut(key_dim).enumerate() {
                for i in 0..CHUNK {
                    let (value, start) = (&mut self.values[i * tiles + tile], s.splat(from_start[i]));
                    let mut known = s.load(&recalled[i * tiles + tile]) * start;
                    let mut result = s.load(&recalled[(CHUNK + i) * tiles + tile]) * start;
                    for j in 0..i {
                        known = s.load(&changes[j]).mul_add(s.splat(overlaps[i][j]), known);
                        result = s.load(&changes[j]).mul_add(s.splat(overlaps[CHUNK + i][j]), result);
                    }
                    let change = (s.load(value) - known) * s.splat(self.strengths[i]);
                    (changes[i], *value) =
                        (change.to_array(), change.mul_add(s.splat(overlaps[CHUNK + i][i]), result).to_array());
                }
                for j in 0..CHUNK {
                    changes[j] = (s.load(&changes[j]) * s.splat(between[j])).to_array();
                }
                let keys = Left { data: transposed.as_flattened(), stride: CHUNK, rows: key_dim };
                gemm(s, keys, Right { data: changes, stride: 0, tiles: 1 }, CHUNK, update, 1);
                for (state, update) in state.iter_mut().zip(&*update) {
                    *state = s.load(state).mul_add(s.splat(from_start[CHUNK - 1]), s.load(update)).to_array();
                }
            }
        })
    }
}
