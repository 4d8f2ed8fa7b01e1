//! The causal depthwise convolution. Its state is `[tile of channels][taps − 1]` vectors: the last inputs, oldest
//! first.

use super::{LayerCache, StageContext};
use crate::math::activate;
use crate::simd::{Floats, LANES, Lanes, Simd, vectorized};
use crate::threads::task_range;
use lowbeam_plan::{Activation, Conv, Value, Vector};

/// The tiles of 16 channels that one task takes.
const TASK_TILES: usize = 32;

/// A convolution's kernel, with 16 channels side by side.
pub struct PackedConv {
    taps: usize,
    /// `[tile of channels][tap]`.
    weights: Vec<Lanes>,
    bias: Option<Vector>,
}

impl PackedConv {
    pub fn new(conv: &Conv) -> Self {
        let taps = conv.taps;
        let mut weights = vec![[0.0; LANES]; conv.channels().div_ceil(LANES) * taps];
        for (channel, channel_weights) in conv.weights.chunks(taps).enumerate() {
            for (tap, &weight) in channel_weights.iter().enumerate() {
                weights[channel / LANES * taps + tap][channel % LANES] = weight;
            }
        }
        Self { taps, weights, bias: conv.bias.clone() }
    }
}

impl<S: Simd> StageContext<'_, S> {
    /// A task takes some channels of one sequence through all its rows.
    pub fn conv(&mut self, x: Value, conv: &PackedConv, activation: Option<Activation>, out: Value, cache: LayerCache) {
        let Self { simd, step, buffers, .. } = *self;
        let x = buffers.input(x);
        let out = buffers.output(out);
        let history_len = conv.taps - 1;
        let tile_count = x.width.div_ceil(LANES);
        let tasks_per_span = tile_count.div_ceil(TASK_TILES);
        self.pool.run(step.spans.len() * tasks_per_span, |_, task| {
            let span = &step.spans[task / tasks_per_span];
            let tiles = task_range(task % tasks_per_span, TASK_TILES, tile_count);
            let state_start = tiles.start * history_len;
            // SAFETY: a checked step gives each span its own slot, and each task has its own channels.
            let state = unsafe { cache.state(span.slot, state_start, tiles.len() * history_len) };
            if span.position == 0 {
                state.fill([0.0; LANES]);
            }
            vectorized!(simd, {
                for row in span.rows.clone() {
                    for tile in tiles.clone() {
                        let history = &mut state[(tile - tiles.start) * history_len..][..history_len];
                        let input = simd.load_partial(&x.row(row)[tile * LANES..]);
                        let mut sum = convolve_and_shift(simd, &conv.weights[tile * conv.taps..], history, input);
                        if let Some(bias) = &conv.bias {
                            sum = sum + simd.load_partial(&bias[tile * LANES..]);
                        }
                        // SAFETY: each task has its own channels of its span's rows.
                        let y = unsafe { out.slice_mut(row, tile * LANES, LANES) };
                        simd.store_partial(y, activate(simd, activation, sum));
                    }
                    if let Some(&slot) = step.saved_states(span).get(row - span.rows.start) {
                        // SAFETY: a checked step also gives each saved state its own slot.
                        unsafe { cache.state(slot, state_start, state.len()) }.copy_from_slice(state);
                    }
                }
            })
        });
    }
}

/// Convolves 16 channels at one position, from the newest input to the oldest, and shifts `input` into the history.
#[inline(always)]
fn convolve_and_shift<S: Simd>(simd: S, weights: &[Lanes], history: &mut [Lanes], input: S::F) -> S::F {
    let mut sum = input * simd.load(&weights[history.len()]);
    let mut newer = input;
    for (past, weight) in history.iter_mut().zip(weights).rev() {
        let older = simd.load(past);
        sum = older.mul_add(simd.load(weight), sum);
        *past = newer.to_array();
        newer = older;
    }
    sum
}
