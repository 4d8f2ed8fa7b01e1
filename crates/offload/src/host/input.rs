//! Rounds a row of activations to 16-bit integers with a scale for each 32, as a GPU's GEMV does.

use bytemuck::{Pod, Zeroable};
use lowbeam_cpu::math::QuantScale;
use lowbeam_cpu::simd::{Floats, LANES, Lanes, Simd};
use lowbeam_gpu::kernel::CHUNK_COLUMNS;

/// The groups of 32 columns in a chunk. Lane `l` of a vector has group `l % GROUPS`.
pub const GROUPS: usize = 4;
const GROUP_COLUMNS: usize = CHUNK_COLUMNS / GROUPS;
/// A lane multiplies two columns at a time, and so takes this many steps for its group.
pub const STEPS: usize = GROUP_COLUMNS / 2;

/// The activations of one chunk's columns.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct InputChunk {
    /// The two integers of each step and group.
    pub pairs: [[[i16; 2]; GROUPS]; STEPS],
    /// The scale of each lane's integers.
    pub scales: Lanes,
    /// The sum of the first 16 of each lane's activations, and that of the last 16, after rounding.
    pub sums: [Lanes; 2],
}

/// Fills a chunk for each 128 numbers of `x`, and pads the last with zeros. `bytewise` is that of the layout.
#[inline(always)]
pub fn quantize<S: Simd>(simd: S, x: &[f32], bytewise: bool, chunks: &mut [InputChunk]) {
    for (index, chunk) in chunks.iter_mut().enumerate() {
        for group in 0..GROUPS {
            let start = index * CHUNK_COLUMNS + group * GROUP_COLUMNS;
            let first = simd.load_partial(&x[start.min(x.len())..]);
            let second = simd.load_partial(&x[(start + LANES).min(x.len())..]);
            let QuantScale { scale, inverse } =
                QuantScale::new(first.max_abs(second).reduce_max_abs(), i16::MAX.into());

            for (half, numbers) in [first, second].into_iter().enumerate() {
                let rounded = (numbers * simd.splat(inverse)).round();
                let sum = rounded.reduce_sum() * scale;
                for lane in (group..LANES).step_by(GROUPS) {
                    chunk.scales[lane] = scale;
                    chunk.sums[half][lane] = sum;
                }
                let integers = rounded.to_i16();
                let steps = &mut chunk.pairs[half * STEPS / 2..];
                for (quad, &[a, b, c, d]) in integers.as_chunks().0.iter().enumerate() {
                    // A bytewise word has four columns in its bytes, so each of its halves has every other one.
                    steps[2 * quad][group] = if bytewise { [a, c] } else { [a, b] };
                    steps[2 * quad + 1][group] = if bytewise { [b, d] } else { [c, d] };
                }
            }
        }
    }
}
