//! How a matrix lies in GPU memory. [`pack`](crate::kernel::pack) writes it, and the templates' `weights` read it.
//!
//! A *tile* is 16 rows, and a *chunk* is 128 columns of a tile. A matrix has, in order:
//!
//! 1. a header of 16 bytes for each row;
//! 2. an f16 factor for each column, if it has those;
//! 3. for WGSL, the table of its grid, if it has one;
//! 4. the chunks, tile after tile;
//! 5. the outliers, if it has any.
//!
//! A warp reads a chunk at a time. Lane `4g + t` takes columns `32t` to `32t + 31` of rows `g` and `g + 8`, so the four
//! lanes of a *quad* have the same two rows. A chunk holds each lane's codes, then each lane's own scales, then the
//! scales that each quad shares, and then any zero points. `grid_layout.rs` and `trellis_layout.rs` say what a grid and
//! a trellis have in place of codes, and `bit_planes.rs` how the chunks differ if each row has its own width of code.

use crate::kernel::bit_planes::{COMMON_PLANES, MAX_EXTRA_PLANE_BYTES};
use crate::kernel::grid_layout::GridLayout;
use crate::kernel::schedule::WARP_THREADS;
use crate::kernel::trellis_layout::TrellisLayout;
use lowbeam_codec::{Codec, E4M3_STEP, Levels, Scales, Scheme};
use lowbeam_plan::{Error, Remedy, Result, ensure};

pub const TILE_ROWS: usize = 16;
pub const CHUNK_COLUMNS: usize = 128;
/// The consecutive columns of a row that one lane reads. They are called a *group*.
pub(crate) const LANE_COLUMNS: usize = 32;
pub(crate) const QUAD_LANES: usize = CHUNK_COLUMNS / LANE_COLUMNS;
pub(crate) const QUADS: usize = WARP_THREADS / QUAD_LANES;

pub(crate) const ROW_HEADER_BYTES: usize = 16;
/// The bytes of the headers of a tile's rows.
pub const TILE_HEADER_BYTES: usize = ROW_HEADER_BYTES * TILE_ROWS;
/// The bytes of an f16 for each column of a chunk: its activations, or its column factors.
pub(crate) const CHUNK_INPUT_BYTES: usize = 2 * CHUNK_COLUMNS;
/// CUDA's GEMV fetches small chunks together, up to so many bytes. A matrix is padded by as much.
pub(crate) const FETCH_BYTES: usize = 1200;
/// An E4M3 float is so many times the f16 that has its sign, and its other bits moved up by 7.
pub(crate) const E4M3_IN_F16: f32 = 256.0;

/// What a kernel must know to read a matrix. Codecs that differ only in their files' byte order share a layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The bits of a code, or 16 for floats. A grid and a trellis stand for codes of 8 bits.
    pub bits: usize,
    pub scales: ScaleKind,
    /// Whether each scale comes with a min, the zero point of asymmetric quantisation.
    pub has_min: bool,
    /// Whether each f16 scale comes with a byte that is subtracted from its codes, as in AWQ. There is then no min.
    pub has_zero_point: bool,
    /// Whether rung 0 of a ladder stands for a scale of zero.
    pub zero_rung: bool,
    /// A level is `code − offset`. The offset may be a half, so this is twice it.
    pub twice_offset: u16,
    /// For levels that are not evenly spaced, the code is first looked up here. Each entry is a level plus 128.
    pub codebook: Option<[u8; 16]>,
    /// Whether the codes are E4M3 floats. A kernel moves their bits into an f16, which is a 256th of their value.
    pub(crate) float_codes: bool,
    pub(crate) grid: Option<GridLayout>,
    pub(crate) trellis: Option<TrellisLayout>,
    /// Whether codes of 8 bits are stored as bit planes, of which each row has only as many as its width.
    pub(crate) bit_planes: bool,
    pub(crate) column_factors: bool,
    pub(crate) outliers: bool,
    /// Whether codes are ordered for dot products of bytes (WGSL), and not for pairs of f16 (CUDA).
    pub bytewise: bool,
}

/// The ways of storing scales that the kernels can read. The templates' `weights` number them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScaleKind {
    /// The weights are f16, and the row's header has a power of two.
    Floats,
    /// The row's header has its one scale.
    Row,
    /// Each 32 columns have an f16, and perhaps a min.
    Group,
    /// Each chunk has an f16 for each row, and perhaps a min.
    Wide,
    /// Each 32 columns have a byte, which counts steps in the exponent.
    Ladder,
    /// K-quants: each chunk has an f16 for each row, and each 32 columns a byte that multiplies it. Mins are alike.
    TwoLevel32,
    /// The same with a byte for each 16 columns. With mins, the scale and the min each take half of that byte.
    TwoLevel16,
    /// Each 64 columns have an f16, and perhaps a min. A quad's scales are those of its two pairs of lanes in turn.
    Group64,
    /// NVFP4: each 16 columns have a byte, which is an unsigned E4M3 float.
    E4m3,
    /// The IQ types: each chunk has an f16 for each row, and each 32 columns an odd multiple of that. It is
    /// `2 · sub + 1`, and the sub-scales lie among the grid's indices.
    OddSteps32,
    /// The same with a sub-scale for each 16 columns.
    OddSteps16,
}

/// The bits of a code that lie in its first plane. Codes of 3, 5 and 6 bits have the others in words of their own.
pub const fn low_bits(bits: usize) -> usize {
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
        has_zero_point: false,
        zero_rung: false,
        twice_offset: 0,
        codebook: None,
        float_codes: false,
        grid: None,
        trellis: None,
        bit_planes: false,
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
        let scales = scale_kind(codec, scheme.scales)?;
        let grid = grid_layout(codec, scheme)?;
        let (twice_offset, codebook) = offset_and_codebook(codec, scheme)?;
        let has_zero_point = matches!(scheme.scales, Scales::ZeroPoint { .. });
        Ok(Self {
            bits: if grid.is_some() { 8 } else { scheme.bits.into() },
            scales,
            has_min: scheme.scales.has_min() && !has_zero_point,
            has_zero_point,
            zero_rung: scheme.scales == Scales::Ladder { zero_rung: true },
            twice_offset,
            codebook,
            float_codes: scheme.levels == Levels::E4m3,
            grid,
            trellis: scheme.trellis.map(TrellisLayout),
            bit_planes: false,
            column_factors,
            outliers: false,
            bytewise,
        })
    }

    /// Whether its weights are integers times scales, and so can meet integer activations.
    pub(crate) fn has_integer_codes(&self) -> bool {
        self.scales != ScaleKind::Floats && !self.float_codes
    }

    /// Whether its chunks hold plain integer codes, and with its headers say all about its weights.
    pub fn has_plain_chunks(&self) -> bool {
        let needs_decoding = self.grid.is_some() || self.trellis.is_some() || self.bit_planes;
        self.has_integer_codes() && !(needs_decoding || self.column_factors || self.outliers)
    }

    /// Whether each weight is a whole number times a scale that f16 holds exactly, with nothing added or multiplied in.
    pub(crate) fn is_whole_levels_times_f16(&self) -> bool {
        use ScaleKind::{E4m3, Group, Group64, Row, Wide};
        let has_whole_levels = self.has_integer_codes() && self.twice_offset.is_multiple_of(2);
        let has_further_terms = self.has_min || self.has_zero_point || self.column_factors;
        has_whole_levels && !has_further_terms && matches!(self.scales, Row | Group | Group64 | Wide | E4m3)
    }

    /// Whether each half of a lane's 32 columns has a scale of its own.
    pub(crate) fn has_scales_of_16(&self) -> bool {
        matches!(self.scales, ScaleKind::TwoLevel16 | ScaleKind::E4m3 | ScaleKind::OddSteps16)
    }

    /// What `code − offset`, or the f16 of a float code, must be multiplied by to give one of `levels`. The rows'
    /// factors take this up.
    pub(crate) fn level_step(&self, levels: Levels) -> f32 {
        match levels {
            Levels::E4m3 => E4M3_IN_F16 / E4M3_STEP,
            Levels::Table(_) if self.codebook.is_none() && self.grid.is_none() => 2.0,
            Levels::Table(_) | Levels::Offset(_) => 1.0,
        }
    }

    /// The bytes of a chunk's scales that each lane has to itself, and those that each quad shares.
    pub fn scale_bytes(&self) -> (usize, usize) {
        let planes = 1 + usize::from(self.has_min);
        match self.scales {
            ScaleKind::Floats | ScaleKind::Row => (0, 0),
            ScaleKind::Group => (4 * planes, 0),
            ScaleKind::Group64 => (0, 8 * planes),
            ScaleKind::Wide => (0, 4 * planes),
            ScaleKind::Ladder => (2, 0),
            ScaleKind::TwoLevel32 => (2 * planes, 4 * planes),
            ScaleKind::TwoLevel16 => (4, 4 * planes),
            ScaleKind::E4m3 => (4, 0),
            ScaleKind::OddSteps32 | ScaleKind::OddSteps16 => (0, 4),
        }
    }

    /// The neighbouring lanes that share an f16 scale, with its min or its zero point.
    pub(crate) fn sharing_lanes(&self) -> usize {
        match self.scales {
            ScaleKind::Group => 1,
            ScaleKind::Group64 => 2,
            _ => QUAD_LANES,
        }
    }

    /// The bytes of a chunk's zero points. The lanes that share a scale have one for each of their two rows.
    pub fn zero_point_bytes(&self) -> usize {
        if self.has_zero_point { 2 * WARP_THREADS / self.sharing_lanes() } else { 0 }
    }

    /// The words that a lane loads for the codes of its two rows.
    pub(crate) fn fragment_words(&self) -> usize {
        match (self.grid, self.trellis) {
            (Some(grid), _) => (2 * grid.row_bits()).div_ceil(32),
            (None, Some(trellis)) => trellis.middle_len() + 2,
            (None, None) => 2 * self.bits,
        }
    }

    /// The instructions that a warp spends on a chunk beyond those that the cost models' constants allow for.
    pub(crate) fn extra_decoding_instructions(&self) -> usize {
        if self.trellis.is_some() { TrellisLayout::HASH_INSTRUCTIONS } else { 0 }
    }

    /// The bytes before a chunk's scales: its codes, what a grid or a trellis has in their place, or the planes that
    /// all rows have.
    pub fn code_bytes(&self) -> usize {
        let group_bits = match (self.grid, self.trellis) {
            (Some(grid), _) => grid.row_bits(),
            (None, Some(trellis)) => return trellis.chunk_bytes(),
            (None, None) if self.bit_planes => COMMON_PLANES * LANE_COLUMNS,
            (None, None) => self.bits * LANE_COLUMNS,
        };
        TILE_ROWS * QUAD_LANES * group_bits / 8
    }

    /// The bytes of a chunk: its codes, the scales of its 32 lanes and 8 quads, and its zero points. With bit
    /// planes, this is the most that it can have.
    pub fn chunk_bytes(&self) -> usize {
        let (lane_bytes, quad_bytes) = self.scale_bytes();
        let extra_plane_bytes = if self.bit_planes { MAX_EXTRA_PLANE_BYTES } else { 0 };
        self.code_bytes() + 32 * lane_bytes + 8 * quad_bytes + self.zero_point_bytes() + extra_plane_bytes
    }

    /// The bytes of the grid's table that a matrix carries. CUDA's kernels have theirs in their source.
    pub(crate) fn table_bytes(&self) -> usize {
        self.grid.filter(|_| self.bytewise).map_or(0, |grid| grid.table_bytes())
    }

    /// The bytes of a whole matrix, without any outliers.
    pub(crate) fn matrix_bytes(&self, rows: usize, cols: usize) -> usize {
        let chunks = cols.div_ceil(CHUNK_COLUMNS);
        let tile_bytes = TILE_HEADER_BYTES + chunks * self.chunk_bytes();
        let factor_bytes = if self.column_factors { chunks * CHUNK_INPUT_BYTES } else { 0 };
        rows.div_ceil(TILE_ROWS) * tile_bytes + factor_bytes + self.table_bytes() + FETCH_BYTES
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
        Scales::Half { group, .. } | Scales::ZeroPoint { group } => match usize::from(group) {
            32 => Ok(ScaleKind::Group),
            64 => Ok(ScaleKind::Group64),
            // A group of several chunks repeats its scale in each.
            group if group > 0 && group.is_multiple_of(CHUNK_COLUMNS) => Ok(ScaleKind::Wide),
            group => refuse("a scale", group),
        },
        Scales::Ladder { .. } | Scales::Exponent => Ok(ScaleKind::Ladder),
        Scales::E4m3 => Ok(ScaleKind::E4m3),
        Scales::TwoLevel { group: 16, .. } => Ok(ScaleKind::TwoLevel16),
        Scales::TwoLevel { group: 32, .. } => Ok(ScaleKind::TwoLevel32),
        Scales::OddSteps { group: 16 } => Ok(ScaleKind::OddSteps16),
        Scales::OddSteps { group: 32 } => Ok(ScaleKind::OddSteps32),
        Scales::TwoLevel { group, .. } | Scales::OddSteps { group } => refuse("a sub-scale", group.into()),
    }
}

fn grid_layout(codec: Codec, scheme: Scheme) -> Result<Option<GridLayout>> {
    let Some(grid) = scheme.grid else {
        let has_odd_steps = matches!(scheme.scales, Scales::OddSteps { .. });
        ensure!(!has_odd_steps, unsupported(codec, "odd sub-scales but no grid"));
        return Ok(None);
    };
    let has_f16_scales = matches!(scheme.scales, Scales::OddSteps { .. } | Scales::Half { min: false, .. });
    let layout = GridLayout::of(grid, scheme).filter(|_| has_f16_scales);
    ensure!(layout.is_some(), unsupported(codec, "a grid with such levels or scales"));
    Ok(layout)
}

/// The layout's `twice_offset` and `codebook`.
fn offset_and_codebook(codec: Codec, scheme: Scheme) -> Result<(u16, Option<[u8; 16]>)> {
    let bits = scheme.bits;
    match scheme.levels {
        _ if scheme.grid.is_some() => Ok((2 * 128, None)),
        Levels::E4m3 => Ok((0, None)),
        // These codes are under 128, so they are signed bytes as they are.
        Levels::Offset(offset) if scheme.trellis.is_some() => Ok((2 * u16::from(offset), None)),
        // WGSL's dot products take codes of 8 bits as signed bytes, and only a min can make up for that.
        Levels::Offset(offset) if bits == 8 && offset != 128 && !(offset == 0 && scheme.scales.has_min()) => {
            Err(unsupported(codec, format!("codes of 8 bits with an offset of {offset}")))
        }
        Levels::Offset(offset) => Ok((2 * u16::from(offset), None)),
        // Levels such as −1 and 1 need no look-up, for they are `2 · (code − offset)`.
        Levels::Table(levels) if levels.get(..1 << bits).is_some_and(rise_in_twos) && levels[0] <= 0 => {
            Ok((levels[0].unsigned_abs().into(), None))
        }
        Levels::Table(levels) if bits == 4 => Ok((2 * 128, Some(levels.map(|level| level as u8 ^ 128)))),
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
        Layout::of(Codec::Q4_0, scheme, false, true)
    }

    #[test]
    fn a_scheme_that_the_kernels_lack_is_refused_with_its_codec_and_a_remedy() {
        let with_scales = |scales| Scheme { scales, ..Q4_0 };
        let cases = [
            (with_scales(Scales::Half { group: 16, min: true }), "a scale for each 16 weights"),
            (with_scales(Scales::ZeroPoint { group: 96 }), "a scale for each 96 weights"),
            (with_scales(Scales::OddSteps { group: 32 }), "odd sub-scales but no grid"),
            (Scheme { grid: Some(lowbeam_codec::Grid::Iq3S), ..Q4_0 }, "a grid with such levels or scales"),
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
