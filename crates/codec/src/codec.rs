//! The list of codecs, with their names, legal shapes, sizes and schemes. `layout/` describes their bytes.

use crate::{
    BLOCK_LEN, Error, Result, SUPER_BLOCK_LEN, ensure, printable,
    scheme::{Levels, Scales, Scheme},
    strips::Strips,
};
use std::{fmt, str::FromStr};

/// The longest side of a matrix, since rows and columns are indexed with `u32`.
const MAX_SIDE: usize = u32::MAX as usize;
/// The most elements in a tensor. It keeps every size computed from a shape far from overflow.
const MAX_ELEMENTS: usize = usize::MAX >> if usize::BITS == 64 { 24 } else { 4 };

/// Declares the enum, its list and its names together, so that none can miss a codec.
macro_rules! codecs {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)+) => {
        /// How a tensor's weights are stored: a float type or a quantisation type.
        ///
        /// `Display` and `FromStr` use the users' names, such as `q4tp`, `q8_2f`, `Q4_0` and `Q4_K`. Parsing ignores
        /// case, except between CMF's `mxfp4` and GGUF's `MXFP4`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Codec { $($(#[$doc])* $variant,)+ }

        impl Codec {
            pub const ALL: &[Codec] = &[$(Codec::$variant,)+];

            pub fn name(self) -> &'static str {
                match self { $(Codec::$variant => $name,)+ }
            }
        }
    };
}

codecs! {
    F32 = "f32",
    F16 = "f16",
    Bf16 = "bf16",

    // CMF's codecs follow.
    /// 8 bits, with a scale for each row.
    Q8Row = "q8_row",
    /// 8 bits, with a scale for each row and a factor for each column.
    Q8TwoField = "q8_2f",
    /// 4 bits, in blocks of the flattened tensor.
    Q4Block = "q4_block",
    /// 4 bits, with each block's scale beside its codes.
    Q4Tiled = "q4t",
    /// 4 bits, with each block's scale on its row's ladder.
    Q4tp = "q4tp",
    /// 2 bits, with each block's scale on its row's ladder.
    Q2tp = "q2tp",
    /// 3 to 8 bits, chosen for each row.
    Vbit = "vbit",
    /// vbit with a table of its rows' offsets.
    VbitRo = "vbit_ro",
    /// Signs.
    Q1 = "q1",
    /// Signs, with outliers.
    Q1s = "q1s",
    /// Signs, in blocks of 128.
    Q1g = "q1g",
    /// Ternary, with outliers.
    Q1t = "q1t",
    /// 4-bit floats, with a power of two for each block.
    Mxfp4 = "mxfp4",
    /// Binary low rank: one or two products of two sign matrices.
    Blr = "blr",

    // GGUF's codecs follow, under ggml's names. They must stay last, with `Q4_0` first among them.
    Q4_0 = "Q4_0",
    Q4_1 = "Q4_1",
    Q5_0 = "Q5_0",
    Q5_1 = "Q5_1",
    Q8_0 = "Q8_0",
    Q2K = "Q2_K",
    Q3K = "Q3_K",
    Q4K = "Q4_K",
    Q5K = "Q5_K",
    Q6K = "Q6_K",
    Iq4Nl = "IQ4_NL",
    Iq4Xs = "IQ4_XS",
    Tq1_0 = "TQ1_0",
    Tq2_0 = "TQ2_0",
    GgufMxfp4 = "MXFP4",
}

use Codec::*;

/// The codebook of the 1-bit codecs.
const SIGN_CODEBOOK: [i8; 16] = [-1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
/// q2tp's levels of ±0.5 and ±1.5, doubled to make them integers.
const Q2TP_CODEBOOK: [i8; 16] = [-3, -1, 1, 3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
/// The 4-bit floats (E2M1), doubled to make them integers. ggml calls this `kvalues_mxfp4`.
const FP4_CODEBOOK: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
/// ggml's `kvalues_iq4nl`.
const IQ4_CODEBOOK: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The bits of a block's rung in q4tp and q2tp.
pub(crate) const RUNG_BITS: usize = 5;

impl Codec {
    /// The bytes of a payload with this shape (outermost first), or `None` if they depend on its contents. Fails for a
    /// shape that the codec cannot hold.
    pub fn payload_len(self, shape: &[usize]) -> Result<Option<usize>> {
        let Sides { rows, cols } = Sides::of_shape(shape)?;
        ensure!(self.is_float() || rows * cols > 0, "{self} cannot hold the empty shape {shape:?}");
        let multiple = self.col_multiple();
        ensure!(
            cols.is_multiple_of(multiple),
            "{self} needs a multiple of {multiple} columns, but the shape is {shape:?}"
        );
        Ok(match self {
            Vbit | VbitRo | Q1s | Q1t | Blr => None,
            // Each block has its nibbles and an f16 scale.
            Q4Block => Some((BLOCK_LEN / 2 + 2) * (rows * cols).div_ceil(BLOCK_LEN)),
            // An f16 factor for each column follows the strips.
            Q8TwoField => Some(self.strips_len(rows, cols) + 2 * cols),
            _ => Some(self.strips_len(rows, cols)),
        })
    }

    /// The columns of a matrix must be a multiple of this.
    pub fn col_multiple(self) -> usize {
        match self {
            F32 | F16 | Bf16 | Q8Row | Q8TwoField | Q4Block => 1,
            Blr => 8,
            Q1g => 128,
            Q2K | Q3K | Q4K | Q5K | Q6K | Iq4Xs | Tq1_0 | Tq2_0 => SUPER_BLOCK_LEN,
            _ => BLOCK_LEN,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, F32 | F16 | Bf16)
    }

    /// Whether [`Matrix::encode`](crate::Matrix::encode) can write it. vbit_ro is left out, since an
    /// [`Encoder`](crate::Encoder) must be given its widths.
    pub fn can_encode(self) -> bool {
        self.is_float() || matches!(self, Q8Row | Q8TwoField) || (self.encoded_block_len().is_some() && self != VbitRo)
    }

    /// The weights of a block, in the codecs for which an [`Encoder`](crate::Encoder) searches each block's scale.
    pub fn encoded_block_len(self) -> Option<usize> {
        matches!(self, Q4Tiled | Q4tp | Q2tp | VbitRo | Q1 | Q1g | Q1t | Mxfp4).then(|| self.col_multiple())
    }

    /// Whether it is one of ggml's quantisation types.
    pub(crate) fn is_gguf(self) -> bool {
        self >= Q4_0
    }

    /// Whether some blocks lie partly in one row and partly in the next. Only q4_block allows that.
    pub(crate) fn straddles_rows(self, cols: usize) -> bool {
        self == Q4Block && !cols.is_multiple_of(BLOCK_LEN)
    }

    /// The bytes that each row has in each strip. This does not apply to blocks that straddle rows.
    pub(crate) fn strips(self, cols: usize) -> Strips<usize> {
        let blocks = cols / BLOCK_LEN;
        let rungs_len = (RUNG_BITS * blocks).div_ceil(8);
        let main_only = |main| Strips { main, scales: 0, tail: 0 };
        let with_scales = |main, scales| Strips { main, scales, tail: 0 };
        // These codecs keep each block's or super-block's scales and codes together, in so many bytes.
        let interleaved = |bytes: usize| main_only(cols / self.col_multiple() * bytes);
        match self {
            F32 => main_only(4 * cols),
            F16 | Bf16 => main_only(2 * cols),
            Q8Row | Q8TwoField => with_scales(cols, 2),
            Q4Block => with_scales(cols / 2, cols / 16),
            Q4tp => Strips { main: cols / 2, scales: 4, tail: rungs_len },
            Q2tp => Strips { main: cols / 4, scales: 4, tail: rungs_len },
            Vbit | VbitRo => with_scales(1, cols / 16),
            Q1g => with_scales(cols / 8, cols / 64),
            Mxfp4 => with_scales(cols / 2, blocks),
            Blr => main_only(0),
            Q1 | Q1s => interleaved(6),
            Q1t => interleaved(9),
            GgufMxfp4 => interleaved(17),
            Q4Tiled | Q4_0 | Iq4Nl => interleaved(18),
            Q4_1 => interleaved(20),
            Q5_0 => interleaved(22),
            Q5_1 => interleaved(24),
            Q8_0 => interleaved(34),
            Tq1_0 => interleaved(54),
            Tq2_0 => interleaved(66),
            Q2K => interleaved(84),
            Q3K => interleaved(110),
            Iq4Xs => interleaved(136),
            Q4K => interleaved(144),
            Q5K => interleaved(176),
            Q6K => interleaved(210),
        }
    }

    /// The bytes of all strips of a matrix together.
    pub(crate) fn strips_len(self, rows: usize, cols: usize) -> usize {
        rows * self.strips(cols).total()
    }

    /// The scheme of its planes. It is `None` for the floats, and for vbit, where it depends on the row.
    pub(crate) fn scheme(self) -> Option<Scheme> {
        use Levels::{Offset, Table};
        use Scales::{Exponent, Half, Ladder, Row, TwoLevel};
        let (bits, levels, scales) = match self {
            F32 | F16 | Bf16 | Vbit | VbitRo => return None,
            Q8Row | Q8TwoField => (8, Offset(128), Row),
            Q4Block | Q4Tiled | Q4_0 => (4, Offset(8), Half { group: 32, min: false }),
            Q4tp => (4, Offset(8), Ladder { zero_rung: false }),
            Q2tp => (2, Table(Q2TP_CODEBOOK), Ladder { zero_rung: true }),
            Q1 | Q1s => (1, Table(SIGN_CODEBOOK), Half { group: 32, min: false }),
            Q1g => (1, Table(SIGN_CODEBOOK), Half { group: 128, min: false }),
            Q1t => (2, Offset(1), Half { group: 32, min: false }),
            Mxfp4 | GgufMxfp4 => (4, Table(FP4_CODEBOOK), Exponent),
            Blr => (1, Table(SIGN_CODEBOOK), Row),
            Q4_1 => (4, Offset(0), Half { group: 32, min: true }),
            Q5_0 => (5, Offset(16), Half { group: 32, min: false }),
            Q5_1 => (5, Offset(0), Half { group: 32, min: true }),
            Q8_0 => (8, Offset(128), Half { group: 32, min: false }),
            Q2K => (2, Offset(0), TwoLevel { group: 16, min: true }),
            Q3K => (3, Offset(4), TwoLevel { group: 16, min: false }),
            Q4K => (4, Offset(0), TwoLevel { group: 32, min: true }),
            Q5K => (5, Offset(0), TwoLevel { group: 32, min: true }),
            Q6K => (6, Offset(32), TwoLevel { group: 16, min: false }),
            Iq4Nl => (4, Table(IQ4_CODEBOOK), Half { group: 32, min: false }),
            Iq4Xs => (4, Table(IQ4_CODEBOOK), TwoLevel { group: 32, min: false }),
            Tq1_0 | Tq2_0 => (2, Offset(1), Half { group: 256, min: false }),
        };
        Some(Scheme { bits, levels, scales })
    }
}

/// A shape as a matrix: the last dimension is the columns, and all others are flattened into the rows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Sides {
    pub rows: usize,
    pub cols: usize,
}

impl Sides {
    /// Fails for a shape beyond the limits. A scalar has one row and one column.
    pub fn of_shape(shape: &[usize]) -> Result<Self> {
        let (&cols, outer) = shape.split_last().unwrap_or((&1, &[]));
        let rows = outer.iter().fold(1usize, |rows, &side| rows.saturating_mul(side));
        ensure!(
            rows.max(cols) <= MAX_SIDE && rows.saturating_mul(cols) <= MAX_ELEMENTS,
            "the shape {shape:?} is too large (at most {MAX_SIDE} rows or columns, and {MAX_ELEMENTS} elements)"
        );
        Ok(Self { rows, cols })
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Codec {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let exact = Codec::ALL.iter().find(|codec| codec.name() == name);
        let in_any_case = Codec::ALL.iter().find(|codec| codec.name().eq_ignore_ascii_case(name));
        if let Some(&codec) = exact.or(in_any_case) {
            return Ok(codec);
        }
        if name.eq_ignore_ascii_case("q4_tiled") {
            return Ok(Q4Tiled);
        }
        let names: Vec<_> = Codec::ALL.iter().map(|codec| codec.name()).collect();
        Err(Error::new(format!("unknown codec \"{}\"; use one of {}", printable(name), names.join(", "))))
    }
}
