//! The causal convolution. Its state is each tile of channels' last `taps − 1` inputs, oldest first.

use super::Context;
use crate::math::activate;
use crate::memory::Slabs;
use crate::simd::{Floats, LANES, Lanes, Simd, vectorized};
use lowbeam_plan::{Activation, Conv, Value};

const TASK_TILES: usize = 32;

/// The taps as `[tile of channels][tap]`.
pub struct Taps {
    taps: usize,
    weights: Vec<Lanes>,
}

impl Taps {
    pub fn new(conv: &Conv) -> Self {
        let taps = conv.taps;
        let mut weights = vec![[0.0; LANES]; (conv.weights.len() / taps).div_ceil(LANES) * taps];
        for (channel, own) in conv.weights.chunks(taps).enumerate() {
            (0..taps).for_each(|tap| weights[channel / LANES * taps + tap][channel % LANES] = own[tap]);
        }
        Self { taps, weights }
    }
}

impl<S: Simd> Context<'_, S> {
    /// The layer's state begins at vector `start` of each of `states`.
    pub fn convolve(
        &mut self,
        [x, out]: [Value; 2],
        conv: &Taps,
        activation: Option<Activation>,
        states: &Slabs,
        start: usize,
    ) {
        let Self { s, step, values, .. } = *self;
        let (x, out, kept) = (values.input(x), values.output(out), conv.taps - 1);
        let tiles = x.width.div_ceil(LANES);
        let tasks = tiles.div_ceil(TASK_TILES);
        self.pool.run(step.spans.len() * tasks, |_, task| {
            let (span, first) = (&step.spans[task / tasks], task % tasks * TASK_TILES);
            let count = TASK_TILES.min(tiles - first);
            // SAFETY: a checked step gives each span its own slot, and each task has its own channels.
            let state = unsafe { states.share::<Lanes>(span.slot).part(start + first * kept, count * kept) };
            if span.position == 0 {
                state.fill([0.0; LANES]);
            }
            vectorized!(s, {
                for row in span.rows.clone() {
                    for tile in first..first + count {
                        let (taps, past) =
                            (&conv.weights[tile * conv.taps..], &mut state[(tile - first) * kept..][..kept]);
                        let mut newer = s.read(&x.row(row)[tile * LANES..]);
                        let mut sum = newer * s.load(&taps[kept]);
                        for (past, tap) in past.iter_mut().zip(taps).rev() {
                            let older = s.load(past);
                            (*past, newer, sum) = (newer.to_array(), older, older.mul_add(s.load(tap), sum));
                        }
                        // SAFETY: each task has its own channels of its span's rows.
                        s.write(unsafe { out.part(row, tile * LANES, LANES) }, activate(s, activation, sum));
                    }
                    if let Some(&slot) = step.saved_states(span).get(row - span.rows.start) {
                        // SAFETY: as for the span's own slot.
                        unsafe { states.share::<Lanes>(slot).part(start + first * kept, state.len()) }
                            .copy_from_slice(state);
                    }
                }
            })
        });
    }
}
