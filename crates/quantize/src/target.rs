//! What one matrix is to become.

use lowbeam_codec::Codec;

/// A codec with its settings. `bits` is the mean for a weight, scales included.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// Any codec whose size follows from the matrix's shape.
    Fixed(Codec),
    /// vbit_ro, which has a width for each row.
    Vbit { bits: f64 },
    /// Without a number of `paths`, it has one if that one's rank can be high enough.
    Blr { bits: f64, paths: Option<usize> },
}

impl Target {
    pub fn codec(self) -> Codec {
        match self {
            Self::Fixed(codec) => codec,
            Self::Vbit { .. } => Codec::VbitRo,
            Self::Blr { .. } => Codec::Blr,
        }
    }
}
