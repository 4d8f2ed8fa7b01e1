//! How a plane's codes and scales make its weights. Back ends have kernels for schemes, and never for codecs.

use crate::BLOCK_LEN;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    /// The bits of a code: 1, 2, 3, 4, 5, 6 or 8. Ternary codecs have 2, with `Offset(1)`.
    pub bits: u8,
    pub levels: Levels,
    pub scales: Scales,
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
}

impl Levels {
    #[inline]
    pub fn level(&self, code: u8) -> i32 {
        match self {
            Levels::Offset(offset) => i32::from(code) - i32::from(*offset),
            Levels::Table(codebook) => i32::from(codebook[usize::from(code & 15)]),
        }
    }
}

/// How a row's scales are stored. Each formula is for column `c`, and names the fields of [`Row`](crate::Row) that it
/// reads. `group` is the number of weights in a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scales {
    /// The whole row has one f16: `scale = halves[0]`.
    Row,
    /// Each block of 32, 128 or 256 has an f16, or two: `scale = halves[c / group]`, `min = half_mins[c / group]`.
    Half { group: u16, min: bool },
    /// ggml's K-quants. Each super-block has an f16 scale, and each of its blocks of 16 or 32 a sub-scale:
    /// `scale = halves[c / 256] · subs[c / group] as i8`, `min = −half_mins[c / 256] · sub_mins[c / group]`.
    /// With blocks of 16 and mins (Q2_K), `subs` and `sub_mins` are below 16.
    TwoLevel { group: u8, min: bool },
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
            Self::Half { group, .. } => Some(group.into()),
            Self::TwoLevel { group, .. } => Some(group.into()),
            Self::Ladder { .. } | Self::Exponent => Some(BLOCK_LEN),
        }
    }

    /// Whether each block also has a min, which is the zero point of asymmetric quantisation.
    pub fn has_min(self) -> bool {
        match self {
            Self::Half { min, .. } | Self::TwoLevel { min, .. } => min,
            Self::Row | Self::Ladder { .. } | Self::Exponent => false,
        }
    }
}
