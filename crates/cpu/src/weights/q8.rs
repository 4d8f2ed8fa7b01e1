//! Activations quantised to 8 bits in blocks of 32, like ggml's Q8_1, with the sums that the integer kernels need.
//!
//! The kernels multiply unsigned codes, `level + zero point`. They make up for the zero point by starting each
//! accumulator at minus the zero point times the sum of the activations, which a block has ready.

use crate::math::QuantScale;
use crate::simd::{Floats, LANES, Simd, vectorized};
use bytemuck::{Pod, Zeroable};

/// The columns in a group of weights, and the activations in a block.
pub const GROUP: usize = 32;

/// The quads of four columns in a group.
pub const GROUP_QUADS: usize = GROUP / 4;

/// How a group's dot product is cut into sums that fit an i16. It is a number because it is used as a const generic.
pub type Split = u8;
/// There is one sum. Levels must lie within ±16.
pub const WHOLE: Split = 0;
/// Each 16 columns have their own sum, and their own weight scale. Levels must lie within ±32.
pub const HALVES: Split = 1;
/// The codes' low and high nibbles have a sum each, unless the instruction set has wide sums. Any levels will do.
pub const NIBBLES: Split = 2;
/// Like [`WHOLE`], but the products of each quad are widened to an i32 at once. Levels must lie within ±63.
pub const WIDENED: Split = 3;
/// Like [`HALVES`], and widened likewise.
pub const WIDENED_HALVES: Split = 4;

/// 32 activations, as `scale · quads`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q8Block {
    pub(super) quads: [[i8; 4]; GROUP_QUADS],
    pub(super) scale: f32,
    /// The starting value of each of the split's sums, which takes off the zero point.
    pub(super) initial_sums: [[i16; 2]; 2],
    /// The sum of the activations under each weight scale, which the weights' minima are multiplied by.
    pub(super) activation_sums: [f32; 2],
}

/// What a [`Q8Block`] depends on beside the activations. Matrices with the same format can share blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActivationFormat {
    pub(super) split: Split,
    /// The unpacked code that stands for level 0.
    pub(super) zero_point: u8,
}

impl ActivationFormat {
    /// Quantises `x · factors` into `blocks`. Unless `residuals` is empty, the remaining error is quantised into that.
    pub fn quantize<S: Simd>(
        self,
        simd: S,
        x: &[f32],
        factors: Option<&[f32]>,
        blocks: &mut [Q8Block],
        residuals: &mut [Q8Block],
    ) {
        vectorized!(simd, {
            for (group, (x, block)) in x.chunks(GROUP).zip(blocks).enumerate() {
                let [first, second] = load_group(simd, x, factors, group);
                *block = self.quantize_block(simd, first, second);
                if let Some(residual) = residuals.get_mut(group) {
                    let levels: [[i8; LANES]; 2] = bytemuck::cast(block.quads);
                    let scale = simd.splat(block.scale);
                    let first_error = first - simd.load_i8(&levels[0]) * scale;
                    let second_error = second - simd.load_i8(&levels[1]) * scale;
                    *residual = self.quantize_block(simd, first_error, second_error);
                }
            }
        })
    }

    /// Quantises the two halves of a group.
    #[inline(always)]
    fn quantize_block<S: Simd>(self, simd: S, first: S::F, second: S::F) -> Q8Block {
        let QuantScale { scale, inverse } = QuantScale::new(first.max_abs(second).reduce_max_abs(), 127.0);
        let (levels, half_sums) = (first * simd.splat(inverse)).to_i8(second * simd.splat(inverse));
        let whole_sums = [half_sums[0][0] + half_sums[1][0], half_sums[0][1] + half_sums[1][1]];

        let zero_point = i16::from(self.zero_point);
        let is_wide = S::WIDE_SUMS || is_widened(self.split);
        let initial = |sums, zero_point| initial_sum(sums, zero_point, is_wide);
        let initial_sums = match self.split {
            WHOLE | WIDENED => [initial(whole_sums, zero_point); 2],
            HALVES | WIDENED_HALVES => [initial(half_sums[0], zero_point), initial(half_sums[1], zero_point)],
            _ if S::WIDE_SUMS => [initial(whole_sums, zero_point - i16::from(sign_flip::<S>(NIBBLES))); 2],
            _ => [initial(whole_sums, zero_point & 15), initial(whole_sums, zero_point >> 4)],
        };
        let level_sums = if has_halves(self.split) { half_sums } else { [whole_sums; 2] };
        let dequantized = |sums: [i16; 2]| scale * f32::from(sums[0] + sums[1]);
        let activation_sums = [dequantized(level_sums[0]), dequantized(level_sums[1])];
        Q8Block { quads: bytemuck::cast(levels), scale, initial_sums, activation_sums }
    }
}

/// Loads the activations `x` of group number `group`, padded with zeros, and multiplies them by their columns' factors.
#[inline(always)]
pub fn load_group<S: Simd>(simd: S, x: &[f32], factors: Option<&[f32]>, group: usize) -> [S::F; 2] {
    let middle = x.len().min(LANES);
    let mut first = simd.load_partial(x);
    let mut second = simd.load_partial(&x[middle..]);
    if let Some(factors) = factors {
        first = first * simd.load_partial(&factors[group * GROUP..]);
        second = second * simd.load_partial(&factors[group * GROUP + middle..]);
    }
    [first, second]
}

/// `−zero_point · sums`, in the form that [`Simd::start_sums`] takes.
#[inline(always)]
fn initial_sum(sums: [i16; 2], zero_point: i16, is_wide: bool) -> [i16; 2] {
    if is_wide {
        bytemuck::cast(i32::from(sums[0] + sums[1]) * -i32::from(zero_point))
    } else {
        [sums[0] * -zero_point, sums[1] * -zero_point]
    }
}

/// What is taken off codes that fill a whole byte, where the instruction set multiplies them as signed.
pub const fn sign_flip<S: Simd>(split: Split) -> u8 {
    if split == NIBBLES && S::SIGNED_CODES { 128 } else { 0 }
}

/// The weight scales that a group has.
pub const fn scales_per_group(split: Split) -> usize {
    if has_halves(split) { 2 } else { 1 }
}

/// Whether each 16 columns have their own sum.
pub const fn has_halves(split: Split) -> bool {
    matches!(split, HALVES | WIDENED_HALVES)
}

pub const fn is_widened(split: Split) -> bool {
    matches!(split, WIDENED | WIDENED_HALVES)
}

/// The split whose kernels an instruction set runs. With wide sums there is nothing to widen, and so fewer kernels.
pub const fn kernel_split<S: Simd>(split: Split) -> Split {
    match split {
        WIDENED if S::WIDE_SUMS => WHOLE,
        WIDENED_HALVES if S::WIDE_SUMS => HALVES,
        _ => split,
    }
}
