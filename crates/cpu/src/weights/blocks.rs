//! Activations rounded to 8 bits, with the sums that their products with a layout of codes need.

use crate::math::quantum;
use crate::simd::{Floats, LANES, Simd, vectorized};
use bytemuck::{Pod, Zeroable};

pub const GROUP: usize = 32;

/// How a group is cut into sums that fit an i16.
pub type Split = u8;
/// One sum: levels within ±16.
pub const WHOLE: Split = 0;
/// A sum and a scale for each 16 columns: levels within ±32.
pub const HALVES: Split = 1;
/// A sum for the high nibbles and one for the low, unless the sums are wide: any level.
pub const NIBBLES: Split = 2;

/// 32 activations as `scale · quads`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub(super) quads: [[i8; 4]; 8],
    pub(super) scale: f32,
    /// Where each of the split's sums starts.
    pub(super) starts: [[i16; 2]; 2],
    /// The activations' total for each weight scale, to meet the minima.
    pub(super) totals: [f32; 2],
}

/// What [`Block`]s depend on: matrices that agree in it can share them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Diet {
    pub(super) split: Split,
    pub(super) offset: u8,
}

impl Diet {
    /// Rounds `x · factors` to 8 bits, with a scale for each 32; and likewise what that misses, unless `rest` is empty.
    pub fn quantize<S: Simd>(self, s: S, x: &[f32], factors: Option<&[f32]>, blocks: &mut [Block], rest: &mut [Block]) {
        vectorized!(s, {
            for (g, (x, block)) in x.chunks(GROUP).zip(blocks).enumerate() {
                let middle = x.len().min(LANES);
                let (mut a, mut b) = (s.read(x), s.read(&x[middle..]));
                if let Some(factors) = factors {
                    (a, b) = (a * s.read(&factors[g * GROUP..]), b * s.read(&factors[g * GROUP + middle..]));
                }
                *block = self.block(s, a, b);
                if let Some(rest) = rest.get_mut(g) {
                    let ([first, second], scale) = (bytemuck::cast::<_, [_; 2]>(block.quads), s.splat(block.scale));
                    *rest = self.block(s, a - s.load_i8(&first) * scale, b - s.load_i8(&second) * scale);
                }
            }
        })
    }

    #[inline(always)]
    fn block<S: Simd>(self, s: S, a: S::F, b: S::F) -> Block {
        let offset = i16::from(self.offset);
        let start = |sums: [i16; 2], offset: i16| match S::WIDE_SUMS {
            true => bytemuck::cast(i32::from(sums[0] + sums[1]) * -i32::from(offset)),
            false => [sums[0] * -offset, sums[1] * -offset],
        };
        let (scale, inverse) = quantum(a.max_abs(b).greatest_abs(), 127.0);
        let (quads, [first, second]) = (a * s.splat(inverse)).to_i8(b * s.splat(inverse));
        let whole = [first[0] + second[0], first[1] + second[1]];
        let (starts, totals) = match self.split {
            WHOLE => ([start(whole, offset); 2], [whole; 2]),
            HALVES => ([start(first, offset), start(second, offset)], [first, second]),
            _ if S::WIDE_SUMS => ([start(whole, offset - i16::from(flip::<S>(NIBBLES))); 2], [whole; 2]),
            _ => ([start(whole, offset & 15), start(whole, offset >> 4)], [whole; 2]),
        };
        let total = |sums: [i16; 2]| scale * f32::from(sums[0] + sums[1]);
        Block { quads: bytemuck::cast(quads), scale, starts, totals: [total(totals[0]), total(totals[1])] }
    }
}

/// What is taken off whole bytes of codes where they are multiplied as signed.
pub const fn flip<S: Simd>(split: Split) -> u8 {
    if split == NIBBLES && S::SIGNED_CODES { 128 } else { 0 }
}
