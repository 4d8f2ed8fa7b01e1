//! The list of codecs: names, legal shapes and sizes.

use crate::{Error, Levels, Result, Scales, Scheme, ensure, printable};
use std::{fmt, str::FromStr};

/// The longest side of a matrix, since rows and columns are indexed with `u32`.
const MAX_SIDE: usize = u32::MAX as usize;
/// The most elements in a tensor. It keeps every size computed from a shape far from overflow.
const MAX_ELEMENTS: usize = usize::MAX >> if usize::BITS == 64 { 24 } else { 4 };

macro_rules! codecs {
    ($($variant:ident $name:literal,)+) => {
        /// Display and FromStr use the users' names: `q4tp`, `q8_2f`, `Q4_0`, `Q4_K`. Parsing ignores case, except
        /// between CMF's `mxfp4` and GGUF's `MXFP4`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Codec { $($variant,)+ }

        impl Codec {
            pub const ALL: &[Codec] = &[$(Codec::$variant,)+];

            pub fn name(self) -> &'static str {
                match self { $(Codec::$variant => $name,)+ }
            }
        }
    };
}

codecs! {
    F32 "f32", F16 "f16", Bf16 "bf16",
    // CMF
    Q8Row "q8_row", Q8TwoField "q8_2f", Q4Block "q4_block", Q4Tiled "q4t", Q4tp "q4tp", Q2tp "q2tp", Vbit "vbit",
    VbitRo "vbit_ro", Q1 "q1", Q1s "q1s", Q1g "q1g", Q1t "q1t", Mxfp4 "mxfp4", Blr "blr",
    // GGUF
    Q4_0 "Q4_0", Q4_1 "Q4_1", Q5_0 "Q5_0", Q5_1 "Q5_1", Q8_0 "Q8_0", Q2K "Q2_K", Q3K "Q3_K", Q4K "Q4_K", Q5K "Q5_K",
    Q6K "Q6_K", Iq4Nl "IQ4_NL", Iq4Xs "IQ4_XS", Tq1_0 "TQ1_0", Tq2_0 "TQ2_0", GgufMxfp4 "MXFP4",
}

use Codec::*;

impl Codec {
    /// Payload bytes for a shape (outermost first), `None` where they vary; an error for a shape the codec cannot hold.
    pub fn payload_len(self, shape: &[usize]) -> Result<Option<usize>> {
        let (rows, cols) = sides(shape)?;
        ensure!(self.is_float() || rows * cols > 0, "{self} cannot hold the empty shape {shape:?}");
        let multiple = self.col_multiple();
        ensure!(
            cols.is_multiple_of(multiple),
            "{self} needs a multiple of {multiple} columns, but the shape is {shape:?}"
        );
        Ok(match self {
            Vbit | VbitRo | Q1s | Q1t | Blr => None,
            Q4Block => Some(18 * (rows * cols).div_ceil(32)),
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
            Q2K | Q3K | Q4K | Q5K | Q6K | Iq4Xs | Tq1_0 | Tq2_0 => 256,
            _ => 32,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, F32 | F16 | Bf16)
    }

    /// Whether [`Matrix::encode`](crate::Matrix::encode) can write it. vbit_ro also needs its widths chosen.
    pub fn can_encode(self) -> bool {
        self.is_float() || matches!(self, Q8Row | Q8TwoField) || (self.group().is_some() && self != VbitRo)
    }

    /// The weights that share a scale, in the codecs for which an [`Encoder`](crate::Encoder) searches scales by group.
    pub fn group(self) -> Option<usize> {
        matches!(self, Q4Tiled | Q4tp | Q2tp | VbitRo | Q1 | Q1g | Q1t | Mxfp4).then(|| self.col_multiple())
    }

    /// A payload starts with up to three strips, each holding a fixed number of bytes for every row in turn. These are
    /// those numbers. (A q4_block whose groups straddle rows has no strips.)
    pub(crate) fn strips(self, cols: usize) -> [usize; 3] {
        let rungs = (5 * (cols / 32)).div_ceil(8);
        let block_bytes = match self {
            Q8Row | Q8TwoField => return [cols, 2, 0],
            Q4Block => return [cols / 2, cols / 16, 0],
            Q4tp => return [cols / 2, 4, rungs],
            Q2tp => return [cols / 4, 4, rungs],
            Vbit | VbitRo => return [1, cols / 16, 0],
            Q1g => return [cols / 8, cols / 64, 0],
            Mxfp4 => return [cols / 2, cols / 32, 0],
            Blr => 0,
            F32 => 4,
            F16 | Bf16 => 2,
            Q1 | Q1s => 6,
            Q1t => 9,
            GgufMxfp4 => 17,
            Q4Tiled | Q4_0 | Iq4Nl => 18,
            Q4_1 => 20,
            Q5_0 => 22,
            Q5_1 => 24,
            Q8_0 => 34,
            Tq1_0 => 54,
            Tq2_0 => 66,
            Q2K => 84,
            Q3K => 110,
            Iq4Xs => 136,
            Q4K => 144,
            Q5K => 176,
            Q6K => 210,
        };
        [cols / self.col_multiple() * block_bytes, 0, 0]
    }

    pub(crate) fn strips_len(self, rows: usize, cols: usize) -> usize {
        rows * self.strips(cols).iter().sum::<usize>()
    }

    /// The scheme of its planes. `None` for the floats, and for vbit, where it depends on the row.
    pub(crate) fn scheme(self) -> Option<Scheme> {
        use Levels::{Offset, Table};
        const SIGNS: Levels = Table([-1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
        const ODD: Levels = Table([-3, -1, 1, 3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
        const FP4: Levels = Table([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);
        const IQ4: Levels = Table([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
        let half = |group, min| Scales::Half { group, min };
        let two_level = |group, min| Scales::TwoLevel { group, min };
        let (bits, levels, scales) = match self {
            F32 | F16 | Bf16 | Vbit | VbitRo => return None,
            Q8Row | Q8TwoField => (8, Offset(128), Scales::Row),
            Q4Block | Q4Tiled | Q4_0 => (4, Offset(8), half(32, false)),
            Q4tp => (4, Offset(8), Scales::Ladder { zero_rung: false }),
            Q2tp => (2, ODD, Scales::Ladder { zero_rung: true }),
            Q1 | Q1s => (1, SIGNS, half(32, false)),
            Q1g => (1, SIGNS, half(128, false)),
            Q1t => (2, Offset(1), half(32, false)),
            Mxfp4 | GgufMxfp4 => (4, FP4, Scales::Exponent),
            Blr => (1, SIGNS, Scales::Row),
            Q4_1 => (4, Offset(0), half(32, true)),
            Q5_0 => (5, Offset(16), half(32, false)),
            Q5_1 => (5, Offset(0), half(32, true)),
            Q8_0 => (8, Offset(128), half(32, false)),
            Q2K => (2, Offset(0), two_level(16, true)),
            Q3K => (3, Offset(4), two_level(16, false)),
            Q4K => (4, Offset(0), two_level(32, true)),
            Q5K => (5, Offset(0), two_level(32, true)),
            Q6K => (6, Offset(32), two_level(16, false)),
            Iq4Nl => (4, IQ4, half(32, false)),
            Iq4Xs => (4, IQ4, two_level(32, false)),
            Tq1_0 | Tq2_0 => (2, Offset(1), half(256, false)),
        };
        Some(Scheme { bits, levels, scales })
    }
}

/// A shape as rows and columns: the last dimension, and all the others flattened.
pub(crate) fn sides(shape: &[usize]) -> Result<(usize, usize)> {
    let (&cols, outer) = shape.split_last().unwrap_or((&1, &[]));
    let rows = outer.iter().fold(1usize, |rows, &side| rows.saturating_mul(side));
    ensure!(
        rows.max(cols) <= MAX_SIDE && rows.saturating_mul(cols) <= MAX_ELEMENTS,
        "the shape {shape:?} is too large (at most {MAX_SIDE} rows or columns, and {MAX_ELEMENTS} elements)"
    );
    Ok((rows, cols))
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Codec {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = || Codec::ALL.iter().copied();
        all()
            .find(|codec| codec.name() == name)
            .or_else(|| all().find(|codec| codec.name().eq_ignore_ascii_case(name)))
            .or_else(|| name.eq_ignore_ascii_case("q4_tiled").then_some(Q4Tiled))
            .ok_or_else(|| {
                let names: Vec<_> = all().map(Codec::name).collect();
                Error::new(format!("unknown codec \"{}\"; use one of {}", printable(name), names.join(", ")))
            })
    }
}
