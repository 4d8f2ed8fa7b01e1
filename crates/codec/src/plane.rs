//! The canonical form of every quantised codec, and the scalar decode of that form.

use crate::{
    Codec,
    float::widen,
    layout::{self, Part},
    payload::Payload,
    rows::Rows,
};
use half::f16;

/// What a back end repacks from: it knows these forms, never a codec.
pub enum Form<'a> {
    /// `F32`, `F16` or `Bf16`.
    Float(Codec),
    /// One plane with the matrix's own shape: every codec but those below.
    Plane(Plane<'a>),
    /// A sum of terms: blr (one a path), vbit (one a width), q4_block whose groups straddle rows (two, each with
    /// level 0 where the other has the weight).
    Sum(Vec<Term<'a>>),
}

/// `y[rows] += outer · (inner · x)`.
pub struct Term<'a> {
    pub inner: Option<Plane<'a>>,
    pub outer: Plane<'a>,
    /// The output that each row of `outer` adds to; `None` is all, in order.
    pub rows: Option<Vec<u32>>,
}

/// Integer codes with scales: `w[r][c] = (level(code[r][c]) · scale[r][g] + min[r][g]) · col_factor[c] + outlier`.
pub struct Plane<'a> {
    pub(crate) payload: &'a Payload,
    pub(crate) part: Part,
    pub(crate) rows: Rows,
}

impl Plane<'_> {
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn cols(&self) -> usize {
        self.part.cols(self.payload)
    }

    pub fn scheme(&self) -> Scheme {
        self.part.scheme(self.payload)
    }

    /// q8_2f's `t`, blr's `g`.
    pub fn col_factors(&self) -> Option<Vec<f32>> {
        self.part.col_factors(self.payload).map(|bytes| layout::halves(bytes).map(widen).collect())
    }

    /// The values of one row, without outliers.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        layout::decode_part(self.payload, self.part, self.rows.get(row), out);
    }

    /// Fills `out`, resizing its fields. Allocates nothing when `out` is reused.
    pub fn unpack_row(&self, row: usize, out: &mut Row) {
        self.part.unpack(self.payload, self.rows.get(row), out);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    /// 1, 2, 3, 4, 5, 6 or 8. Ternary codecs have 2, with `Offset(1)`.
    pub bits: u8,
    pub levels: Levels,
    pub scales: Scales,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Levels {
    /// `code − offset`. Signed bytes are re-based to `Offset(128)`. 8-bit vbit rows have `Offset(127)`, so their levels
    /// reach +128.
    Offset(u8),
    /// `table[code]`, for at most 4 bits: signs are `[-1, 1]`, q2tp `[-3, -1, 1, 3]`, mxfp4 twice its levels.
    Table([i8; 16]),
}

impl Levels {
    #[inline]
    pub fn level(&self, code: u8) -> i32 {
        match self {
            Levels::Offset(offset) => i32::from(code) - i32::from(*offset),
            Levels::Table(table) => i32::from(table[usize::from(code & 15)]),
        }
    }
}

/// How a row's scales are stored; each names the fields of [`Row`] that it fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scales {
    /// `scale = halves[0]`.
    Row,
    /// `scale = halves[c / group]`, `min = half_mins[c / group]`. `group` is 32, 128 or 256.
    Half { group: u16, min: bool },
    /// `scale = halves[c / 256] · subs[c / group] as i8`, `min = −half_mins[c / 256] · sub_mins[c / group]`.
    /// `group` is 16 or 32. With `group` 16 and `min` (Q2_K), `subs` and `sub_mins` are below 16.
    TwoLevel { group: u8, min: bool },
    /// With `k = subs[c / 32]` (5 bits), `scale = exp2(halves[0] + k · halves[1])`. With `zero_rung` (q2tp) it is 0 for
    /// `k = 0` and otherwise `exp2(halves[0] + (k − 1) · halves[1]) / 2`, since that table is doubled.
    Ladder { zero_rung: bool },
    /// `scale = 2^(subs[c / 32] − 128)`. In CMF 255 means NaN, and such a matrix does not open.
    Exponent,
}

impl Scales {
    /// The number of columns that share a scale, unless the whole row does.
    pub fn group_size(self) -> Option<usize> {
        match self {
            Self::Row => None,
            Self::Half { group, .. } => Some(group.into()),
            Self::TwoLevel { group, .. } => Some(group.into()),
            Self::Ladder { .. } | Self::Exponent => Some(32),
        }
    }

    /// Whether each group also has a minimum, which is the zero point of asymmetric quantisation.
    pub fn has_min(self) -> bool {
        match self {
            Self::Half { min, .. } | Self::TwoLevel { min, .. } => min,
            Self::Row | Self::Ladder { .. } | Self::Exponent => false,
        }
    }
}

/// One row of a plane, unpacked without loss.
#[derive(Clone, Debug, Default)]
pub struct Row {
    /// One a column, padded with any valid code to a multiple of 32.
    pub codes: Vec<u8>,
    pub halves: Vec<f16>,
    pub half_mins: Vec<f16>,
    pub subs: Vec<u8>,
    pub sub_mins: Vec<u8>,
    /// Column and the amount to add there (the outlier less the coded weight under it); each column at most once.
    pub outliers: Vec<(u32, f32)>,
}

impl Row {
    /// `level · scale + min` for the first `out.len()` columns, without column factors and outliers.
    pub(crate) fn decode(&self, scheme: Scheme, out: &mut [f32]) {
        let half = |i: usize| widen(self.halves[i]);
        let levels = &scheme.levels;
        match scheme.scales {
            Scales::Row => self.groups(levels, out.len(), out, |_| (half(0), 0.0)),
            Scales::Half { group, min } => {
                self.groups(levels, group.into(), out, |g| (half(g), if min { widen(self.half_mins[g]) } else { 0.0 }))
            }
            Scales::TwoLevel { group, min } => self.groups(levels, group.into(), out, |g| {
                let block = g * usize::from(group) / 256;
                let min = if min { -widen(self.half_mins[block]) * f32::from(self.sub_mins[g]) } else { 0.0 };
                (half(block) * f32::from(self.subs[g] as i8), min)
            }),
            Scales::Ladder { zero_rung } => {
                let ladder = ladder(self.halves[0], self.halves[1]);
                self.groups(levels, 32, out, |g| match (usize::from(self.subs[g]), zero_rung) {
                    (k, false) => (ladder[k], 0.0),
                    (0, true) => (0.0, 0.0),
                    (k, true) => (ladder[k - 1] / 2.0, 0.0),
                })
            }
            Scales::Exponent => self.groups(levels, 32, out, |g| match u32::from(self.subs[g]) {
                subnormal @ 0..2 => (f32::from_bits(1 << (21 + subnormal)), 0.0),
                e => (f32::from_bits((e - 1) << 23), 0.0),
            }),
        }
    }

    fn groups(&self, levels: &Levels, group: usize, out: &mut [f32], scale_and_min: impl Fn(usize) -> (f32, f32)) {
        for (g, (out, codes)) in out.chunks_mut(group).zip(self.codes.chunks(group)).enumerate() {
            let (scale, min) = scale_and_min(g);
            out.iter_mut().zip(codes).for_each(|(out, &code)| *out = levels.level(code) as f32 * scale + min);
        }
    }
}

/// The 32 scales of a q4tp row. `exp2` is taken in f64 and rounded once, so that every machine builds the same ladder.
pub(crate) fn ladder(lo: f16, step: f16) -> [f32; 32] {
    let [first, ratio] = [lo, step].map(|log| f64::from(widen(log)).exp2() as f32);
    let mut ladder = [first; 32];
    for k in 1..32 {
        ladder[k] = ladder[k - 1] * ratio;
    }
    ladder
}
