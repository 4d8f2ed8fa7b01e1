//! How a matrix lies in GPU memory. `cuda/weights.cuh` reads what [`pack`](crate::kernel::pack) writes.
//!
//! In order: a 16-byte header for each row; the column factors, if any; the chunks, tile after tile; the outliers, if
//! any. A chunk is 16 rows by 128 columns: each of 32 lanes' codes, then each lane's own scales, then those that four
//! lanes share.

use lowbeam_codec::{Levels, Scales, Scheme};

pub const TILE_ROWS: usize = 16;
pub const CHUNK_COLUMNS: usize = 128;

/// Chunks smaller than this are fetched together, and a matrix is padded by as much.
pub(crate) const BATCH_BYTES: usize = 1200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub(crate) bits: usize,
    pub(crate) scales: ScaleKind,
    pub(crate) minima: bool,
    pub(crate) zero_rung: bool,
    /// A level is `code − offset`, which may be a half.
    pub(crate) twice_offset: u16,
    /// Levels that are not evenly spaced: the code is first looked up here.
    pub(crate) table: Option<[u8; 16]>,
    pub(crate) column_factors: bool,
    pub(crate) outliers: bool,
    /// Whether codes are ordered for byte-wise dot products (WGSL), not for pairs of f16 (CUDA).
    pub(crate) bytewise: bool,
}

/// The bits of a code that lie in its first plane.
pub(crate) const fn low_bits(bits: usize) -> usize {
    match bits {
        3 => 2,
        5 | 6 => 4,
        _ => bits,
    }
}

/// Numbered as in `weights.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ScaleKind {
    Floats,
    Row,
    /// An f16 for each 32 columns.
    Group,
    /// An f16 for each chunk.
    Wide,
    /// A byte for each 32 columns, in the exponent.
    Ladder,
    TwoLevel32,
    TwoLevel16,
}

impl Layout {
    pub const FLOATS: Self = Self {
        bits: 16,
        scales: ScaleKind::Floats,
        minima: false,
        zero_rung: false,
        twice_offset: 0,
        table: None,
        column_factors: false,
        outliers: false,
        bytewise: false,
    };

    /// Also returns the distance between two levels, which the rows' factors take up.
    pub(crate) fn of(scheme: Scheme, column_factors: bool, bytewise: bool) -> (Self, f32) {
        let (scales, minima) = match scheme.scales {
            Scales::Row => (ScaleKind::Row, false),
            Scales::Half { group: 32, min } => (ScaleKind::Group, min),
            Scales::Half { .. } => (ScaleKind::Wide, false),
            Scales::Ladder { .. } | Scales::Exponent => (ScaleKind::Ladder, false),
            Scales::TwoLevel { group: 16, min } => (ScaleKind::TwoLevel16, min),
            Scales::TwoLevel { min, .. } => (ScaleKind::TwoLevel32, min),
        };
        let (twice_offset, table, unit) = match scheme.levels {
            Levels::Offset(offset) => (2 * u16::from(offset), None, 1.0),
            Levels::Table(levels)
                if levels[..1 << scheme.bits].windows(2).all(|two| two[0].checked_add(2) == Some(two[1])) =>
            {
                (levels[0].unsigned_abs().into(), None, 2.0)
            }
            Levels::Table(levels) => (256, Some(levels.map(|level| level as u8 ^ 128)), 1.0),
        };
        let (bits, zero_rung) = (scheme.bits.into(), scheme.scales == Scales::Ladder { zero_rung: true });
        (Self { bits, scales, minima, zero_rung, twice_offset, table, column_factors, outliers: false, bytewise }, unit)
    }

    /// The bytes of scales that a lane has to itself, and that it shares with three others.
    pub(crate) fn scale_bytes(&self) -> (usize, usize) {
        let planes = 1 + usize::from(self.minima);
        match self.scales {
            ScaleKind::Floats | ScaleKind::Row => (0, 0),
            ScaleKind::Group => (4 * planes, 0),
            ScaleKind::Wide => (0, 4),
            ScaleKind::Ladder => (2, 0),
            ScaleKind::TwoLevel32 => (2 * planes, 4 * planes),
            ScaleKind::TwoLevel16 => (4, 4 * planes),
        }
    }

    pub fn chunk_bytes(&self) -> usize {
        let (lane, quad) = self.scale_bytes();
        256 * self.bits + 32 * lane + 8 * quad
    }

    /// A chunk in shared memory, with its column factors.
    pub(crate) fn slot_bytes(&self) -> usize {
        self.chunk_bytes() + if self.column_factors { 2 * CHUNK_COLUMNS } else { 0 }
    }
}
