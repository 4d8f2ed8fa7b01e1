//! The list of codecs, with their names, legal shapes, sizes and schemes. `layout/` describes their bytes.

use crate::{
    BLOCK_LEN, Error, Grid, IntCodec, Result, SUPER_BLOCK_LEN, Trellis, Zero, ensure,
    layout::repacked::{FP8_BLOCK_LEN, RowParts},
    printable,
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
        /// case, except between GGUF's `MXFP4` and `NVFP4` and their namesakes in lower case.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Codec {
            /// The integers of AWQ, GPTQ, MLX and compressed-tensors.
            Int(IntCodec),
            /// A trellis code, in a rotated basis.
            Trellis(Trellis),
            $($(#[$doc])* $variant,)+
        }

        impl Codec {
            /// Every codec, but of the integer ones and the trellis codes only a sample. [`every`](Self::every) has all.
            pub const ALL: &[Codec] = &[
                $(Codec::$variant,)+
                Codec::AWQ,
                Codec::GPTQ,
                Codec::MLX,
                Codec::Int(IntCodec::known(2, 128, Zero::Min)),
                Codec::Int(IntCodec::known(3, 32, Zero::Point)),
                Codec::Int(IntCodec::known(8, 64, Zero::Min)),
                Codec::TRELLIS,
                Codec::Trellis(Trellis::known(9)),
            ];

            pub fn name(self) -> &'static str {
                match self {
                    Codec::Int(int) => int.name(),
                    Codec::Trellis(trellis) => trellis.name(),
                    $(Codec::$variant => $name,)+
                }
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
    /// q2tp's bytes with levels from −1 to 2, which hold ternary weights exactly. A file's header declares it.
    Q2tpAffine = "q2tp_affine",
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

    // Quantised safetensors are repacked into these, into `Int` and into `Mxfp4`.
    /// 8-bit floats, with a scale for each row.
    Fp8 = "fp8",
    /// 8-bit floats, with a scale for each 128.
    Fp8Block = "fp8_block",
    /// 8-bit floats, with a power of two for each block.
    Mxfp8 = "mxfp8",
    /// 4-bit floats, with an 8-bit float for each 16 and a scale for each row.
    Nvfp4 = "nvfp4",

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
    Iq1S = "IQ1_S",
    Iq1M = "IQ1_M",
    Iq2Xxs = "IQ2_XXS",
    Iq2Xs = "IQ2_XS",
    Iq2S = "IQ2_S",
    Iq3Xxs = "IQ3_XXS",
    Iq3S = "IQ3_S",
    Q1_0 = "Q1_0",
    Q2_0 = "Q2_0",
    /// Q2_0 in blocks of 128, from PrismML's fork of llama.cpp.
    Pq2_0 = "PQ2_0",
    /// Ternary in base 3, from the same fork.
    Ptq1_0 = "PTQ1_0",
    GgufNvfp4 = "NVFP4",
    GgufFp8 = "F8_E4M3",
}

// The variant `Trellis` is written `Self::Trellis`, apart from the type of that name.
use Codec::*;

/// The codebook of the 1-bit codecs.
const SIGN_CODEBOOK: [i8; 16] = [-1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
/// q2tp's levels of ±0.5 and ±1.5, doubled to make them integers.
const Q2TP_CODEBOOK: [i8; 16] = [-3, -1, 1, 3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const Q2TP_AFFINE_CODEBOOK: [i8; 16] = [-2, 0, 2, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
/// The 4-bit floats (E2M1), doubled to make them integers. ggml calls this `kvalues_mxfp4`.
const FP4_CODEBOOK: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
/// ggml's `kvalues_iq4nl`.
const IQ4_CODEBOOK: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// In the codebooks of the grids, the upper half of the codes has the sign bit set. IQ1's levels are −8, 0 and 8, each
/// plus or minus a delta of 1.
const IQ1_CODEBOOK: [i8; 16] = [-7, 1, 9, 0, -9, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const IQ2_CODEBOOK: [i8; 16] = [8, 25, 43, 0, -8, -25, -43, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const IQ3_XXS_CODEBOOK: [i8; 16] = [4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62];
const IQ3_S_CODEBOOK: [i8; 16] = [1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15];

/// The bits of a block's rung in q4tp and q2tp.
pub(crate) const RUNG_BITS: usize = 5;

impl Codec {
    /// What each of these formats most often holds.
    const AWQ: Self = Int(IntCodec::known(4, 128, Zero::Point));
    const GPTQ: Self = Int(IntCodec::known(4, 128, Zero::Symmetric));
    const MLX: Self = Int(IntCodec::known(4, 64, Zero::Min));
    /// What the plain name `trellis` stands for.
    pub const TRELLIS: Self = Self::Trellis(Trellis::DEFAULT);

    /// Every codec, once.
    pub fn every() -> impl Iterator<Item = Self> {
        let single = Self::ALL.iter().copied().filter(|codec| !matches!(codec, Int(_) | Self::Trellis(_)));
        single.chain(IntCodec::all().map(Int)).chain(Trellis::all().map(Self::Trellis))
    }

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
            F32 | F16 | Bf16 | Q8Row | Q8TwoField | Q4Block | Fp8 | GgufFp8 => 1,
            Blr => 8,
            Int(int) => int.group(),
            Self::Trellis(_) => Trellis::COL_MULTIPLE,
            Q2_0 | GgufNvfp4 => 64,
            Q1g | Q1_0 | Pq2_0 | Ptq1_0 => 128,
            Fp8Block => FP8_BLOCK_LEN,
            Iq1S | Iq1M | Iq2Xxs | Iq2Xs | Iq2S | Iq3Xxs | Iq3S => SUPER_BLOCK_LEN,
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

    /// Whether it is one of those in `layout/repacked.rs`.
    pub(crate) fn is_repacked(self) -> bool {
        matches!(self, Int(_) | Fp8 | Fp8Block | Mxfp8 | Nvfp4)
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
            Q2tp | Q2tpAffine => Strips { main: cols / 4, scales: 4, tail: rungs_len },
            Vbit | VbitRo => with_scales(1, cols / 16),
            Q1g => with_scales(cols / 8, cols / 64),
            Mxfp4 => with_scales(cols / 2, blocks),
            Blr => main_only(0),
            Self::Trellis(trellis) => trellis.strips(cols),
            Int(_) | Fp8 | Fp8Block | Mxfp8 | Nvfp4 => main_only(RowParts::lens(self, cols).total()),
            GgufFp8 => main_only(cols),
            Q1 | Q1s => interleaved(6),
            Q1t => interleaved(9),
            GgufMxfp4 => interleaved(17),
            Q4Tiled | Q4_0 | Iq4Nl | Q1_0 | Q2_0 => interleaved(18),
            Q4_1 => interleaved(20),
            Q5_0 => interleaved(22),
            Q5_1 => interleaved(24),
            Ptq1_0 => interleaved(28),
            Q8_0 | Pq2_0 => interleaved(34),
            GgufNvfp4 => interleaved(36),
            Iq1S => interleaved(50),
            Tq1_0 => interleaved(54),
            Iq1M => interleaved(56),
            Tq2_0 | Iq2Xxs => interleaved(66),
            Iq2Xs => interleaved(74),
            Iq2S => interleaved(82),
            Q2K => interleaved(84),
            Iq3Xxs => interleaved(98),
            Q3K | Iq3S => interleaved(110),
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
    pub fn scheme(self) -> Option<Scheme> {
        use Levels::{Offset, Table};
        use Scales::{Exponent, Half, Ladder, OddSteps, Row, TwoLevel};
        let plain = Scheme::new;
        let with_row_factor = |bits, levels, scales| Scheme { row_factor: true, ..plain(bits, levels, scales) };
        let iq = |grid: Grid, codebook, group| Scheme {
            grid: Some(grid),
            ..with_row_factor(grid.code_bits(), Table(codebook), OddSteps { group })
        };
        Some(match self {
            F32 | F16 | Bf16 | Vbit | VbitRo => return None,
            Q8Row | Q8TwoField => plain(8, Offset(128), Row),
            Q4Block | Q4Tiled | Q4_0 => plain(4, Offset(8), Half { group: 32, min: false }),
            Q4tp => plain(4, Offset(8), Ladder { zero_rung: false }),
            Q2tp => plain(2, Table(Q2TP_CODEBOOK), Ladder { zero_rung: true }),
            Q2tpAffine => plain(2, Table(Q2TP_AFFINE_CODEBOOK), Ladder { zero_rung: true }),
            Q1 | Q1s => plain(1, Table(SIGN_CODEBOOK), Half { group: 32, min: false }),
            Q1g | Q1_0 => plain(1, Table(SIGN_CODEBOOK), Half { group: 128, min: false }),
            Q1t => plain(2, Offset(1), Half { group: 32, min: false }),
            Mxfp4 | GgufMxfp4 => plain(4, Table(FP4_CODEBOOK), Exponent),
            Blr => plain(1, Table(SIGN_CODEBOOK), Row),
            Q4_1 => plain(4, Offset(0), Half { group: 32, min: true }),
            Q5_0 => plain(5, Offset(16), Half { group: 32, min: false }),
            Q5_1 => plain(5, Offset(0), Half { group: 32, min: true }),
            Q8_0 => plain(8, Offset(128), Half { group: 32, min: false }),
            Q2K => plain(2, Offset(0), TwoLevel { group: 16, min: true }),
            Q3K => plain(3, Offset(4), TwoLevel { group: 16, min: false }),
            Q4K => plain(4, Offset(0), TwoLevel { group: 32, min: true }),
            Q5K => plain(5, Offset(0), TwoLevel { group: 32, min: true }),
            Q6K => plain(6, Offset(32), TwoLevel { group: 16, min: false }),
            Iq4Nl => plain(4, Table(IQ4_CODEBOOK), Half { group: 32, min: false }),
            Iq4Xs => plain(4, Table(IQ4_CODEBOOK), TwoLevel { group: 32, min: false }),
            Tq1_0 | Tq2_0 => plain(2, Offset(1), Half { group: 256, min: false }),
            Q2_0 => plain(2, Offset(1), Half { group: 64, min: false }),
            Pq2_0 => plain(2, Offset(1), Half { group: 128, min: false }),
            Ptq1_0 => Scheme { grid: Some(Grid::Ternary), ..plain(2, Offset(1), Half { group: 128, min: false }) },
            Iq1S => iq(Grid::Iq1S, IQ1_CODEBOOK, 32),
            Iq1M => iq(Grid::Iq1M, IQ1_CODEBOOK, 16),
            Iq2Xxs => iq(Grid::Iq2Xxs, IQ2_CODEBOOK, 32),
            Iq2Xs => iq(Grid::Iq2Xs, IQ2_CODEBOOK, 16),
            Iq2S => iq(Grid::Iq2S, IQ2_CODEBOOK, 16),
            Iq3Xxs => iq(Grid::Iq3Xxs, IQ3_XXS_CODEBOOK, 32),
            Iq3S => iq(Grid::Iq3S, IQ3_S_CODEBOOK, 32),
            Int(int) => int.scheme(),
            Self::Trellis(trellis) => trellis.scheme(),
            Fp8 | GgufFp8 => with_row_factor(8, Levels::E4m3, Row),
            Fp8Block => with_row_factor(8, Levels::E4m3, Half { group: 128, min: false }),
            Mxfp8 => with_row_factor(8, Levels::E4m3, Exponent),
            Nvfp4 | GgufNvfp4 => with_row_factor(4, Table(FP4_CODEBOOK), Scales::E4m3),
        })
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
        const ALIASES: [(&str, Codec); 5] = [
            ("q4_tiled", Q4Tiled),
            ("trellis", Codec::TRELLIS),
            ("awq", Codec::AWQ),
            ("gptq", Codec::GPTQ),
            ("mlx", Codec::MLX),
        ];
        let named: Vec<_> = Codec::every().map(|codec| (codec.name(), codec)).chain(ALIASES).collect();
        let exact = named.iter().find(|(known, _)| *known == name);
        let in_any_case = named.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        if let Some(&(_, codec)) = exact.or(in_any_case) {
            return Ok(codec);
        }
        let names: Vec<_> = Codec::ALL.iter().map(|codec| codec.name()).collect();
        Err(Error::new(format!("unknown codec \"{}\"; use one of {}", printable(name), names.join(", "))))
    }
}
