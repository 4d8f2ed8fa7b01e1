//! How a matrix lies in GPU memory. [`pack`](crate::kernel::pack) writes it, and the templates' `weights` read it.
//!
//! A *tile* is 16 rows, and a *chunk* is 128 columns of a tile. A matrix has, in order:
//!
//! 1. a header of 16 bytes for each row;
//! 2. an f16 factor for each column, if it has those;
//! 3. the chunks, tile after tile;
//! 4. the outliers, if it has any.
//!
//! A warp reads a chunk at a time. Lane `4g + t` takes columns `32t` to `32t + 31` of rows `g` and `g + 8`, so the four
//! lanes of a *quad* have the same two rows. A chunk holds each lane's codes, then each lane's own scales, and then the
//! scales that each quad shares.

use lowbeam_codec::{Codec, Levels, Scales, Scheme};
use lowbeam_plan::{Error, Remedy, Result};

pub const TILE_ROWS: usize = 16;
pub const CHUNK_COLUMNS: usize = 128;

/// The bytes of the headers of a tile's rows.
pub(crate) const TILE_HEADER_BYTES: usize = 16 * TILE_ROWS;
/// The bytes of an f16 for each column of a chunk: its activations, or its column factors.
pub(crate) const CHUNK_INPUT_BYTES: usize = 2 * CHUNK_COLUMNS;
/// CUDA's GEMV fetches small chunks together, up to so many bytes. A matrix is padded by as much.
pub(crate) const FETCH_BYTES: usize = 1200;

/// What a kernel must know to read a matrix. Codecs that differ only in their files' byte order share a layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The bits of a code, or 16 for floats.
    pub(crate) bits: usize,
    pub(crate) scales: ScaleKind,
    /// Whether each scale comes with a min, the zero point of asymmetric quantisation.
    pub(crate) has_min: bool,
    /// Whether rung 0 of a ladder stands for a scale of zero.
    pub(crate) zero_rung: bool,
    /// A level is `code − offset`. The offset may be a half, so this is twice it.
    pub(crate) twice_offset: u16,
    /// For levels that are not evenly spaced, the code is first looked up here. Each entry is a level plus 128.
    pub(crate) codebook: Option<[u8; 16]>,
    pub(crate) column_factors: bool,
    pub(crate) outliers: bool,
    /// Whether codes are ordered for dot products of bytes (WGSL), and not for pairs of f16 (CUDA).
    pub(crate) bytewise: bool,
}

/// The ways of storing scales that the kernels can read. The templates' `weights` number them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ScaleKind {
    /// The weights are f16, and the row's header has a power of two.
    Floats,
    /// The row's header has its one scale.
    Row,
    /// Each 32 columns have an f16, and perhaps a min.
    Group,
    /// Each chunk has an f16 for each row.
    Wide,
    /// Each 32 columns have a byte, which counts steps in the exponent.
    Ladder,
    /// K-quants: each chunk has an f16 for each row, and each 32 columns a byte that multiplies it. Mins are alike.
    TwoLevel32,
    /// The same with a byte for each 16 columns. With mins, the scale and the min each take half of that byte.
    TwoLevel16,
}

/// The bits of a code that lie in its first plane. Codes of 3, 5 and 6 bits have the others in words of their own.
pub(crate) const fn low_bits(bits: usize) -> usize {
    match bits {
        3 => 2,
        5 | 6 => 4,
        _ => bits,
    }
}

impl Layout {
    pub const FLOATS: Self = Self {
        bits: 16,
        scales: ScaleKind::Floats,
        has_min: false,
        zero_rung: false,
        twice_offset: 0,
        codebook: None,
        column_factors: false,
        outliers: false,
        bytewise: false,
    };

    /// The layout for the codes and scales of one of `codec`'s schemes. It fails if the kernels cannot read all of that
    /// scheme.
    pub(crate) fn of(codec: Codec, scheme: Scheme, column_factors: bool, bytewise: bool) -> Result<Self> {
        if !matches!(scheme.bits, 1..=6 | 8) {
            return Err(unsupported(codec, format!("codes of {} bits", scheme.bits)));
        }
        if scheme.row_factor || scheme.grid.is_some() {
            return Err(unsupported(codec, "a grid or a factor for each row"));
        }
        let scales = scale_kind(codec, scheme.scales)?;
        let (twice_offset, codebook) = offset_and_codebook(codec, scheme)?;
        Ok(Self {
            bits: scheme.bits.into(),
            scales,
            has_min: scheme.scales.has_min(),
            zero_rung: scheme.scales == Scales::Ladder { zero_rung: true },
            twice_offset,
            codebook,
            column_factors,
            outliers: false,
            bytewise,
        })
    }

    /// What `code − offset` must be multiplied by to give one of `levels`. The rows' factors take this up.
    pub(crate) fn level_step(&self, levels: Levels) -> f32 {
        let replaces_codebook = matches!(levels, Levels::Table(_)) && self.codebook.is_none();
        if replaces_codebook { 2.0 } else { 1.0 }
    }

    /// The bytes of a chunk's scales that each lane has to itself, and those that each quad shares.
    pub(crate) fn scale_bytes(&self) -> (usize, usize) {
        let planes = 1 + usize::from(self.has_min);
        match self.scales {
            ScaleKind::Floats | ScaleKind::Row => (0, 0),
            ScaleKind::Group => (4 * planes, 0),
            ScaleKind::Wide => (0, 4),
            ScaleKind::Ladder => (2, 0),
            ScaleKind::TwoLevel32 => (2 * planes, 4 * planes),
            ScaleKind::TwoLevel16 => (4, 4 * planes),
        }
    }

    /// The bytes of a chunk's codes.
    pub(crate) fn code_bytes(&self) -> usize {
        TILE_ROWS * CHUNK_COLUMNS * self.bits / 8
    }

    /// The bytes of a chunk: its codes, and the scales of its 32 lanes and 8 quads.
    pub fn chunk_bytes(&self) -> usize {
        let (lane_bytes, quad_bytes) = self.scale_bytes();
        self.code_bytes() + 32 * lane_bytes + 8 * quad_bytes
    }

    /// The bytes of a chunk in the GEMM's shared memory, where its column factors lie beside it.
    pub(crate) fn staged_bytes(&self) -> usize {
        self.chunk_bytes() + if self.column_factors { CHUNK_INPUT_BYTES } else { 0 }
    }
}

/// The error for a codec that has something which the kernels lack.
pub(crate) fn unsupported(codec: Codec, feature: impl std::fmt::Display) -> Error {
    Error::new(format!("the GPU kernels cannot read {codec}, which has {feature}"))
        .with_remedies(&[Remedy::UseCpu, Remedy::Advice("convert the model to another quantisation type")])
}

fn scale_kind(codec: Codec, scales: Scales) -> Result<ScaleKind> {
    let refuse = |what: &str, group: usize| Err(unsupported(codec, format!("{what} for each {group} weights")));
    match scales {
        Scales::Row => Ok(ScaleKind::Row),
        Scales::Half { group, min } => match usize::from(group) {
            32 => Ok(ScaleKind::Group),
            group if min => refuse("a scale and a min", group),
            // A group of several chunks repeats its scale in each.
            group if group > 0 && group.is_multiple_of(CHUNK_COLUMNS) => Ok(ScaleKind::Wide),
            group => refuse("a scale", group),
        },
        Scales::Ladder { .. } | Scales::Exponent => Ok(ScaleKind::Ladder),
        Scales::TwoLevel { group: 16, .. } => Ok(ScaleKind::TwoLevel16),
        Scales::TwoLevel { group: 32, .. } => Ok(ScaleKind::TwoLevel32),
        Scales::TwoLevel { group, .. } => refuse("a sub-scale", group.into()),
        Scales::ZeroPoint { .. } | Scales::OddSteps { .. } | Scales::E4m3 => Err(unsupported(codec, "such scales")),
    }
}

/// The layout's `twice_offset` and `codebook`.
fn offset_and_codebook(codec: Codec, scheme: Scheme) -> Result<(u16, Option<[u8; 16]>)> {
    let bits = scheme.bits;
    match scheme.levels {
        // WGSL's dot products take codes of 8 bits as signed bytes.
        Levels::Offset(offset) if bits == 8 && offset != 128 => {
            Err(unsupported(codec, format!("codes of 8 bits with an offset of {offset}")))
        }
        Levels::Offset(offset) => Ok((2 * u16::from(offset), None)),
        // Levels such as −1 and 1 need no look-up, for they are `2 · (code − offset)`.
        Levels::Table(levels) if levels.get(..1 << bits).is_some_and(rise_in_twos) && levels[0] <= 0 => {
            Ok((levels[0].unsigned_abs().into(), None))
        }
        Levels::Table(levels) if bits == 4 => Ok((2 * 128, Some(levels.map(|level| level as u8 ^ 128)))),
        Levels::E4m3 => Err(unsupported(codec, "8-bit floats")),
        Levels::Table(_) => Err(unsupported(codec, format!("a codebook for codes of {bits} bits"))),
    }
}

fn rise_in_twos(levels: &[i8]) -> bool {
    levels.windows(2).all(|pair| pair[0].checked_add(2) == Some(pair[1]))
}

#[cfg(test)]
mod tests {
    use super::*;

    const Q4_0: Scheme = Scheme::new(4, Levels::Offset(8), Scales::Half { group: 32, min: false });
    const UNEVEN_LEVELS: Levels = Levels::Table([-9, -2, 1, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19]);

    fn layout(scheme: Scheme) -> Result<Layout> {
        Layout::of(Codec::Q4_0, scheme, false, false)
    }

    #[test]
    fn a_scheme_that_the_kernels_lack_is_refused_with_its_codec_and_a_remedy() {
        let with_scales = |scales| Scheme { scales, ..Q4_0 };
        let cases = [
            (with_scales(Scales::Half { group: 128, min: true }), "a scale and a min for each 128 weights"),
            (with_scales(Scales::Half { group: 16, min: true }), "a scale and a min for each 16 weights"),
            (with_scales(Scales::Half { group: 64, min: false }), "a scale for each 64 weights"),
            (with_scales(Scales::Half { group: 0, min: false }), "a scale for each 0 weights"),
            (with_scales(Scales::TwoLevel { group: 64, min: false }), "a sub-scale for each 64 weights"),
            (Scheme { bits: 0, ..Q4_0 }, "codes of 0 bits"),
            (Scheme { bits: 7, ..Q4_0 }, "codes of 7 bits"),
            (Scheme { bits: 8, ..Q4_0 }, "codes of 8 bits with an offset of 8"),
            (Scheme { bits: 2, levels: UNEVEN_LEVELS, ..Q4_0 }, "a codebook for codes of 2 bits"),
            (Scheme { bits: 5, levels: UNEVEN_LEVELS, ..Q4_0 }, "a codebook for codes of 5 bits"),
        ];
        for (scheme, feature) in cases {
            let error = layout(scheme).unwrap_err();
            assert_eq!(error.cause(), format!("the GPU kernels cannot read {}, which has {feature}", Codec::Q4_0));
            assert_eq!(error.remedies()[0], Remedy::UseCpu);
        }
    }

    #[test]
    fn a_min_always_has_room_in_the_chunk() {
        for group in 0..=256 {
            let halves = |min| Scales::Half { group, min };
            let two_levels = |min| Scales::TwoLevel { group: group as u8, min };
            for [without, with] in [[false, true].map(halves), [false, true].map(two_levels)] {
                let Ok(with_min) = layout(Scheme { scales: with, ..Q4_0 }) else { continue };
                let without_min = layout(Scheme { scales: without, ..Q4_0 }).unwrap();
                assert!(with_min.has_min && with_min.chunk_bytes() > without_min.chunk_bytes(), "{with:?}");
            }
        }
    }

    #[test]
    fn every_code_keeps_its_level() {
        let in_twos_from = |first: i8| Levels::Table(std::array::from_fn(|code| first + 2 * code as i8));
        for levels in [Levels::Offset(8), in_twos_from(-15), in_twos_from(0), in_twos_from(1), UNEVEN_LEVELS] {
            let layout = layout(Scheme { levels, ..Q4_0 }).unwrap();
            for code in 0..16 {
                let stored = layout.codebook.map_or(code, |codebook| codebook[usize::from(code)]);
                let level = (f32::from(stored) - f32::from(layout.twice_offset) / 2.0) * layout.level_step(levels);
                assert_eq!(level, levels.level(code) as f32, "code {code} of {levels:?}");
            }
        }
    }
}
