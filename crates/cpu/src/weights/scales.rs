//! A tile's scales: stored as compactly as their codec has them, 16 rows side by side, and expanded to f32 for each use.
//!
//! The stored form is a list of 16-bit words (`halves`, then `half_mins`, then a ladder's rungs, three to a word) and a
//! list of bytes (`subs`, then `sub_mins`; where both are nibbles they share a byte).

use super::blocks::GROUP;
use super::codes::Codes;
use super::{Ahead, PREFETCH_BYTES};
use crate::math::{exp2, exp2_rough};
use crate::simd::{Floats, LANES, Lanes, Simd, vectorized};
use bytemuck::{cast_ref, cast_slice, cast_slice_mut};
use lowbeam_codec::{Row, Scales};

const SUPER_GROUP: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct ScaleLayout {
    kind: Scales,
    /// Stored words and bytes for each row.
    words: usize,
    bytes: usize,
    /// The columns under an expanded scale, and the number of those.
    span: usize,
    pub count: usize,
    centring: f32,
    /// The bytes of the stream to ask for with each expanded scale: about the share of the time that it takes.
    pace: usize,
}

impl ScaleLayout {
    pub fn new(kind: Scales, cols: usize, codes: &Codes) -> Self {
        let (groups, span) = (cols.div_ceil(GROUP), codes.scale_span());
        let planes = |min: bool| 1 + usize::from(min);
        let (words, bytes) = match kind {
            Scales::Row => (1, 0),
            Scales::Half { group, min } => (planes(min) * cols.div_ceil(group.into()), 0),
            Scales::TwoLevel { group, min } => {
                (planes(min) * cols / SUPER_GROUP, planes(min && group != 16) * cols / usize::from(group))
            }
            Scales::Ladder { .. } => (2 + groups.div_ceil(3), 0),
            Scales::Exponent => (0, groups),
        };
        let count = groups * GROUP / span;
        let pace = match kind {
            Scales::Ladder { .. } => 24 * codes.bits,
            Scales::TwoLevel { .. } => span * codes.bits * 5 / 8,
            _ => 0,
        };
        let pace = pace.max((LANES * (2 * words + bytes)).div_ceil(count));
        Self { kind, words, bytes, span, count, centring: codes.centring.into(), pace }
    }

    /// The expanded scales and minima of a tile.
    pub fn len(&self) -> usize {
        self.count << usize::from(self.has_minima())
    }

    fn has_minima(&self) -> bool {
        matches!(self.kind, Scales::Half { min: true, .. } | Scales::TwoLevel { min: true, .. })
    }

    /// A multiple of 32, so that the codes after the scales stay aligned.
    pub fn tile_bytes(&self) -> usize {
        (LANES * (2 * self.words + self.bytes)).next_multiple_of(32)
    }

    pub fn pack(&self, lane: usize, row: &Row, stored: &mut [u8]) {
        let (words, bytes) = stored.split_at_mut(2 * LANES * self.words);
        let mut words = cast_slice_mut::<_, [u16; LANES]>(words).iter_mut().map(|words| &mut words[lane]);
        let bytes = bytes.as_chunks_mut::<LANES>().0.iter_mut().map(|bytes| &mut bytes[lane]);
        let halves = if self.kind == Scales::Exponent { &[][..] } else { &row.halves };
        let half_mins = if self.has_minima() { &row.half_mins[..] } else { &[] };
        halves.iter().chain(half_mins).zip(&mut words).for_each(|(half, word)| *word = half.to_bits());
        // Bytes are read back as signed: unsigned ones that can pass 127 are stored less 128.
        match self.kind {
            Scales::Row | Scales::Half { .. } => {}
            Scales::Ladder { .. } => {
                let join = |rungs: &[u8]| rungs.iter().rev().fold(0, |word, &rung| 32 * word + u16::from(rung));
                words.zip(row.subs.chunks(3)).for_each(|(word, rungs)| *word = join(rungs));
            }
            Scales::TwoLevel { group: 16, min: true } => {
                bytes
                    .zip(row.subs.iter().zip(&row.sub_mins))
                    .for_each(|(byte, (sub, min))| *byte = (sub | min << 4) ^ 128);
            }
            Scales::TwoLevel { .. } => {
                bytes.zip(row.subs.iter().chain(&row.sub_mins)).for_each(|(byte, sub)| *byte = *sub)
            }
            Scales::Exponent => bytes.zip(&row.subs).for_each(|(byte, sub)| *byte = sub ^ 128),
        }
    }

    /// Fills `count` scales and, if the codec has them, `count` minima. Returns how far the stream was asked for.
    pub fn expand<S: Simd>(&self, s: S, stored: &[u8], scales: &mut [Lanes], minima: &mut [Lanes]) -> *const u8 {
        let (words, bytes) = stored.split_at(2 * LANES * self.words);
        let (words, bytes) = (cast_slice::<_, [half::f16; LANES]>(words), cast_slice::<_, [i8; LANES]>(bytes));
        // From the number of an expanded scale to that of the stored one over `group` columns.
        let shift = |group: usize| group.ilog2() - self.span.ilog2();
        vectorized!(s, {
            let mut ahead = Ahead { next: stored.as_ptr().wrapping_add(PREFETCH_BYTES), pace: self.pace };
            let centring = s.splat(self.centring);
            match self.kind {
                Scales::Row => scales.fill(s.load_f16(&words[0]).to_array()),
                Scales::Half { group, min } => {
                    let shift = shift(group.into());
                    for (i, out) in scales.iter_mut().enumerate() {
                        ahead.advance::<1>(s);
                        let scale = s.load_f16(&words[i >> shift]);
                        *out = scale.to_array();
                        if min {
                            minima[i] =
                                scale.mul_add(centring, s.load_f16(&words[self.words / 2 + (i >> shift)])).to_array();
                        }
                    }
                }
                Scales::TwoLevel { group, min } => {
                    let shift = shift(SUPER_GROUP);
                    for (i, out) in scales.iter_mut().enumerate() {
                        ahead.advance::<2>(s);
                        let (sub_min, sub) = match (min, group) {
                            (true, 16) => divide(s, s.load_i8(&bytes[i]) + s.splat(128.0), 16.0),
                            (true, _) => (s.load_i8(&bytes[self.count + i]), s.load_i8(&bytes[i])),
                            (false, _) => (s.splat(0.0), s.load_i8(&bytes[i])),
                        };
                        let scale = s.load_f16(&words[i >> shift]) * sub;
                        *out = scale.to_array();
                        if min {
                            minima[i] = (scale * centring
                                - s.load_f16(&words[self.words / 2 + (i >> shift)]) * sub_min)
                                .to_array();
                        }
                    }
                }
                Scales::Ladder { zero_rung } => {
                    let (low, step) = (s.load_f16(&words[0]), s.load_f16(&words[1]));
                    let low = if zero_rung { low - step - s.splat(1.0) } else { low };
                    let tame = low.max_abs(step.mul_add(s.splat(31.0), low)).greatest_abs() < 126.0;
                    for (word, scales) in words[2..].iter().zip(scales.chunks_mut(3)) {
                        let mut rest = s.load_i16(cast_ref(word));
                        for out in scales {
                            ahead.advance::<2>(s);
                            let rung;
                            (rest, rung) = divide(s, rest, 32.0);
                            let exponent = rung.mul_add(step, low);
                            let scale = if tame { exp2_rough(s, exponent) } else { exp2(s, exponent) };
                            *out = (if zero_rung { scale * rung.min(s.splat(1.0)) } else { scale }).to_array();
                        }
                    }
                }
                Scales::Exponent => {
                    for (exponent, out) in bytes.iter().zip(scales) {
                        ahead.advance::<1>(s);
                        *out = s.load_i8(exponent).max(s.splat(-127.0)).pow2().to_array();
                    }
                }
            }
            ahead.next
        })
    }
}

/// The quotient and remainder of whole numbers by a power of two.
#[inline(always)]
fn divide<S: Simd>(s: S, x: S::F, by: f32) -> (S::F, S::F) {
    let quotient = x.mul_add(s.splat(1.0 / by), s.splat(0.5 / by - 0.5)).round();
    (quotient, quotient.mul_add(s.splat(-by), x))
}
