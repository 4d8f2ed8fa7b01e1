//! How a plane's codes and scales make its weights. Back ends have kernels for schemes, and never for codecs.

use crate::{BLOCK_LEN, Grid, Trellis, fp8::e4m3_steps, layout::repacked::NVFP4_BLOCK_LEN};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    /// The bits of a code: 1, 2, 3, 4, 5, 6 or 8. Ternary codecs have 2, with `Offset(1)`.
    pub bits: u8,
    pub levels: Levels,
    pub scales: Scales,
    /// The grid, if rows also give their codes as its indices. Those take fewer bits than the codes do.
    pub grid: Option<Grid>,
    /// The trellis, if rows also give their codes as its symbols, which likewise take fewer bits.
    pub trellis: Option<Trellis>,
    /// Whether a row's [factor](crate::Row::factor) can differ from 1.
    pub row_factor: bool,
}

impl Scheme {
    /// A scheme with no grid, no trellis and no row factors.
    pub const fn new(bits: u8, levels: Levels, scales: Scales) -> Self {
        Self { bits, levels, scales, grid: None, trellis: None, row_factor: false }
    }
}

/// The map from a code to its level, the integer that the scale multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Levels {
    /// The level is `code − offset`. Signed bytes are re-based to `Offset(128)`. 8-bit vbit rows have `Offset(127)`, so
    /// their levels reach +128.
    Offset(u8),
    /// The level is `codebook[code]`, for at most 4 bits. Signs have `[-1, 1]`. The codebooks of q2tp and mxfp4 are
    /// doubled to make them integers, and their scales are halved to match.
    Table([i8; 16]),
    /// The code is an 8-bit float, and never NaN. The level is its value divided by [`E4M3_STEP`](crate::E4M3_STEP),
    /// which the row's factor undoes.
    E4m3,
}

impl Levels {
    #[inline]
    pub fn level(&self, code: u8) -> i32 {
        match self {
            Levels::Offset(offset) => i32::from(code) - i32::from(*offset),
            Levels::Table(codebook) => i32::from(codebook[usize::from(code & 15)]),
            Levels::E4m3 => e4m3_steps(code),
        }
    }
}

/// How a row's scales are stored. Each formula is for column `c`, and names the fields of [`Row`](crate::Row) that it
/// reads. `group` is the number of weights in a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scales {
    /// The whole row has one f16: `scale = halves[0]`.
    Row,
    /// Each block of 32, 64, 128 or 256 has an f16, or two: `scale = halves[c / group]`, `min = half_mins[c / group]`.
    Half { group: u16, min: bool },
    /// Each block of 32, 64 or 128 has an f16 and an integer zero point: `scale = halves[c / group]`,
    /// `min = −scale · sub_mins[c / group]`.
    ZeroPoint { group: u16 },
    /// ggml's K-quants. Each super-block has an f16 scale, and each of its blocks of 16 or 32 a sub-scale:
    /// `scale = halves[c / 256] · subs[c / group] as i8`, `min = −half_mins[c / 256] · sub_mins[c / group]`.
    /// With blocks of 16 and mins (Q2_K), `subs` and `sub_mins` are below 16.
    TwoLevel { group: u8, min: bool },
    /// The IQ types. Each super-block has an f16 scale, and each of its blocks of 16 or 32 an odd multiple of that:
    /// `scale = halves[c / 256] · (2 · subs[c / group] + 1)`. `subs` are below 16, and below 8 in the IQ1 types.
    OddSteps { group: u8 },
    /// NVFP4. Each 16 columns have an 8-bit float that is neither negative nor NaN: `scale = e4m3(subs[c / 16])`.
    E4m3,
    /// Each block has a 5-bit rung `k = subs[c / 32]` on the row's ladder: `scale = exp2(halves[0] + k · halves[1])`.
    /// With `zero_rung` (q2tp) the scale is 0 for `k = 0`, and otherwise `exp2(halves[0] + (k − 1) · halves[1]) / 2`.
    Ladder { zero_rung: bool },
    /// Each block has a power of two (E8M0): `scale = 2^(subs[c / 32] − 128)`. In CMF 255 means NaN, and such a matrix
    /// does not open.
    Exponent,
}

impl Scales {
    /// The number of columns that share a scale, unless the whole row does.
    pub fn group_size(self) -> Option<usize> {
        match self {
            Self::Row => None,
            Self::Half { group, .. } | Self::ZeroPoint { group } => Some(group.into()),
            Self::TwoLevel { group, .. } | Self::OddSteps { group } => Some(group.into()),
            Self::E4m3 => Some(NVFP4_BLOCK_LEN),
            Self::Ladder { .. } | Self::Exponent => Some(BLOCK_LEN),
        }
    }

    /// Whether each block also has a min, which is the zero point of asymmetric quantisation.
    pub fn has_min(self) -> bool {
        match self {
            Self::Half { min, .. } | Self::TwoLevel { min, .. } => min,
            Self::ZeroPoint { .. } => true,
            Self::Row | Self::OddSteps { .. } | Self::E4m3 | Self::Ladder { .. } | Self::Exponent => false,
        }
    }
}
