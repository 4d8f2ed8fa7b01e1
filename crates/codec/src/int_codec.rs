//! The family of codecs that holds the integer weights of AWQ, GPTQ, MLX and compressed-tensors.

use crate::{Error, Levels, Result, Scales, Scheme};
use std::sync::LazyLock;

const WIDTHS: [u8; 6] = [2, 3, 4, 5, 6, 8];
const GROUP_SIZES: [u8; 3] = [32, 64, 128];
const ZEROS: [Zero; 3] = [Zero::Symmetric, Zero::Point, Zero::Min];

/// Unsigned integer codes, with a scale for each group of columns. `layout/repacked.rs` describes the bytes.
///
/// Its name is like `int4_g128`, with `_zp` after it for zero points or `_min` for mins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct IntCodec {
    bits: u8,
    group: u8,
    zero: Zero,
}

/// Where the zero of a group's codes lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Zero {
    /// A weight is `(code − 2^(bits − 1)) · scale`.
    Symmetric,
    /// A weight is `(code − zero point) · scale`, with an integer for each group, as in AWQ.
    Point,
    /// A weight is `code · scale + min`, with a float for each group. MLX calls that the bias.
    Min,
}

impl IntCodec {
    /// Codes have 2, 3, 4, 5, 6 or 8 bits, and groups 32, 64 or 128 columns.
    pub fn new(bits: usize, group: usize, zero: Zero) -> Result<Self> {
        Self::all()
            .find(|codec| codec.bits() == bits && codec.group() == group && codec.zero == zero)
            .ok_or_else(|| Error::new(format!("integers of {bits} bits in groups of {group} are not supported")))
    }

    /// For constants, whose sizes a test checks.
    pub(crate) const fn known(bits: u8, group: u8, zero: Zero) -> Self {
        Self { bits, group, zero }
    }

    pub fn all() -> impl Iterator<Item = Self> {
        let of_group = |bits, group| ZEROS.map(|zero| Self { bits, group, zero });
        WIDTHS.into_iter().flat_map(move |bits| GROUP_SIZES.into_iter().flat_map(move |group| of_group(bits, group)))
    }

    pub fn bits(self) -> usize {
        self.bits.into()
    }

    pub fn group(self) -> usize {
        self.group.into()
    }

    pub fn zero(self) -> Zero {
        self.zero
    }

    pub(crate) fn name(self) -> &'static str {
        static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| IntCodec::all().map(IntCodec::spell).collect());
        &NAMES[Self::all().position(|codec| codec == self).expect("`new` makes no other codecs")]
    }

    fn spell(self) -> String {
        let suffix = match self.zero {
            Zero::Symmetric => "",
            Zero::Point => "_zp",
            Zero::Min => "_min",
        };
        format!("int{}_g{}{suffix}", self.bits, self.group)
    }

    pub(crate) fn scheme(self) -> Scheme {
        let group = self.group.into();
        let (offset, scales) = match self.zero {
            Zero::Symmetric => (1 << (self.bits - 1), Scales::Half { group, min: false }),
            Zero::Point => (0, Scales::ZeroPoint { group }),
            Zero::Min => (0, Scales::Half { group, min: true }),
        };
        Scheme { row_factor: true, ..Scheme::new(self.bits, Levels::Offset(offset), scales) }
    }
}
