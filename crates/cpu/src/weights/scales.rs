//! A tile's scales. They are stored as compactly as their codec has them, with 16 rows side by side, and expanded to
//! f32 for each use.
//!
//! The stored form is a list of 16-bit words and then a list of bytes. In the terms of [`Row`]:
//!
//! | [`Scales`] | Words | Bytes |
//! | --- | --- | --- |
//! | `Row` | `halves` | |
//! | `Half` | `halves`, `half_mins` | |
//! | `ZeroPoint` | `halves` | `sub_mins` |
//! | `OddSteps` (IQ types) | `halves` | `subs`, two to a byte |
//! | `TwoLevel` (K-quants) | `halves`, `half_mins` | `subs`, `sub_mins`; Q2_K has a nibble of each in a byte |
//! | `Ladder` | `halves`, then the rungs in `subs`, three to a word | |
//! | `Exponent`, `E4m3` | | `subs` |

use super::q8::GROUP;
use crate::math::{exp2, exp2_fast};
use crate::prefetch::{PREFETCH_BYTES, Prefetcher};
use crate::simd::{E4M3_DIVISOR, Floats, LANES, Lanes, Simd, vectorized};
use bytemuck::{cast_ref, cast_slice, cast_slice_mut};
use half::f16;
use lowbeam_codec::{Row, Scales};

/// The columns under one f16 scale of a K-quant or an IQ type.
const SUPER_BLOCK: usize = 256;

/// A ladder has this many rungs, so the number of one takes 5 bits.
const RUNGS: u16 = 32;
const RUNGS_PER_WORD: usize = 3;

/// Bytes are loaded as signed, so unsigned ones that can pass 127 are stored less this.
const BYTE_BIAS: u8 = 128;

/// What the layout of a matrix's scales depends on in that of its codes.
#[derive(Clone, Copy)]
pub struct ScaledCodes {
    /// The columns under one expanded scale.
    pub cols_per_scale: usize,
    /// The stored bytes of one group of a tile's codes.
    pub group_bytes: usize,
    /// See [`CodeLayout::centring`](super::codes::CodeLayout::centring).
    pub centring: u8,
}

/// How a matrix's scales are stored, and what they expand to.
#[derive(Clone, Copy, Debug)]
pub struct ScaleLayout {
    kind: Scales,
    /// The stored 16-bit words of each row.
    words: usize,
    /// The stored bytes of each row.
    bytes: usize,
    /// The columns under one expanded scale.
    cols_per_scale: usize,
    /// The expanded scales of each row.
    pub count: usize,
    /// See [`ScaledCodes::centring`].
    centring: f32,
    /// The bytes to prefetch with each expanded scale, in proportion to the time that it takes.
    prefetch_pace: usize,
    /// How far ahead of a tile's first byte its prefetching begins.
    pub prefetch_distance: usize,
}

/// One tile's stored scales.
#[derive(Clone, Copy)]
struct StoredScales<'a> {
    words: &'a [[f16; LANES]],
    bytes: &'a [[i8; LANES]],
}

impl ScaleLayout {
    /// The layout for rows of `cols` weights, if [`expand`](Self::expand) can give the scales that `codes` need.
    pub fn new(kind: Scales, cols: usize, codes: ScaledCodes) -> Option<Self> {
        let cols_per_scale = codes.cols_per_scale;
        if !can_expand(kind, cols, cols_per_scale) {
            return None;
        }
        let groups = cols.div_ceil(GROUP);
        let count = groups * GROUP / cols_per_scale;
        let lists = if kind.has_min() { 2 } else { 1 };
        let words = match kind {
            Scales::Row => 1,
            Scales::Half { group, .. } => lists * cols.div_ceil(group.into()),
            Scales::ZeroPoint { group } => cols.div_ceil(group.into()),
            Scales::TwoLevel { .. } | Scales::OddSteps { .. } => lists * cols / SUPER_BLOCK,
            Scales::Ladder { .. } => 2 + groups.div_ceil(RUNGS_PER_WORD),
            Scales::Exponent | Scales::E4m3 => 0,
        };
        let bytes = match kind {
            Scales::Row | Scales::Half { .. } | Scales::Ladder { .. } => 0,
            Scales::ZeroPoint { .. } => words,
            Scales::OddSteps { .. } => count / 2,
            Scales::TwoLevel { group: 16, .. } | Scales::Exponent | Scales::E4m3 => count,
            Scales::TwoLevel { .. } => lists * count,
        };
        // Scales that are slow to expand also prefetch a share of the codes.
        let code_bytes_per_scale = codes.group_bytes * cols_per_scale / GROUP;
        let slow_pace = match kind {
            Scales::Ladder { .. } => code_bytes_per_scale * 3 / 8,
            Scales::TwoLevel { .. } | Scales::E4m3 => code_bytes_per_scale * 5 / 16,
            Scales::OddSteps { .. } => code_bytes_per_scale / 8,
            _ => 0,
        };
        let prefetch_pace = slow_pace.max((LANES * (2 * words + bytes)).div_ceil(count));
        let centring = codes.centring.into();
        Some(Self {
            kind,
            words,
            bytes,
            cols_per_scale,
            count,
            centring,
            prefetch_pace,
            prefetch_distance: PREFETCH_BYTES,
        })
    }

    /// The vectors that a tile's scales and minima expand to.
    pub fn expanded_len(&self) -> usize {
        if self.kind.has_min() { 2 * self.count } else { self.count }
    }

    /// The stored bytes of a tile's scales. It is a multiple of 32, so that the codes after them stay aligned.
    pub fn tile_bytes(&self) -> usize {
        (LANES * (2 * self.words + self.bytes)).next_multiple_of(32)
    }

    /// Stores one row's scales in one lane of a tile.
    pub fn pack(&self, lane: usize, row: &Row, stored: &mut [u8]) {
        let (words, bytes) = stored.split_at_mut(2 * LANES * self.words);
        let mut words = cast_slice_mut::<_, [u16; LANES]>(words).iter_mut().map(|words| &mut words[lane]);
        let bytes = bytes.as_chunks_mut::<LANES>().0.iter_mut().map(|bytes| &mut bytes[lane]);

        let has_half_mins = matches!(self.kind, Scales::Half { min: true, .. } | Scales::TwoLevel { min: true, .. });
        let half_mins = if has_half_mins { &row.half_mins[..] } else { &[] };
        for (half, word) in row.halves.iter().chain(half_mins).zip(&mut words) {
            *word = half.to_bits();
        }
        match self.kind {
            Scales::Row | Scales::Half { .. } => {}
            Scales::Ladder { .. } => {
                for (word, rungs) in words.zip(row.subs.chunks(RUNGS_PER_WORD)) {
                    *word = rungs.iter().rev().fold(0, |word, &rung| RUNGS * word + u16::from(rung));
                }
            }
            Scales::TwoLevel { group: 16, min: true } => {
                for (byte, (sub_scale, sub_min)) in bytes.zip(row.subs.iter().zip(&row.sub_mins)) {
                    *byte = (sub_scale | sub_min << 4).wrapping_sub(BYTE_BIAS);
                }
            }
            Scales::ZeroPoint { .. } => {
                for (byte, zero_point) in bytes.zip(&row.sub_mins) {
                    *byte = zero_point.wrapping_sub(BYTE_BIAS);
                }
            }
            Scales::OddSteps { .. } => {
                for (byte, [first, second]) in bytes.zip(row.subs.as_chunks().0) {
                    *byte = (first | second << 4).wrapping_sub(BYTE_BIAS);
                }
            }
            Scales::TwoLevel { .. } | Scales::E4m3 => {
                for (byte, &sub) in bytes.zip(row.subs.iter().chain(&row.sub_mins)) {
                    *byte = sub;
                }
            }
            Scales::Exponent => {
                for (byte, exponent) in bytes.zip(&row.subs) {
                    *byte = exponent.wrapping_sub(BYTE_BIAS);
                }
            }
        }
    }

    /// Fills [`count`](Self::count) scales and, if the codec has them, as many minima. It prefetches as it goes, and
    /// returns the address at which that should continue.
    pub fn expand<S: Simd>(&self, simd: S, stored: &[u8], scales: &mut [Lanes], minima: &mut [Lanes]) -> *const u8 {
        let (words, bytes) = stored.split_at(2 * LANES * self.words);
        let lists = StoredScales { words: cast_slice(words), bytes: cast_slice(bytes) };
        vectorized!(simd, {
            let mut prefetcher =
                Prefetcher { next: stored.as_ptr().wrapping_add(self.prefetch_distance), pace: self.prefetch_pace };
            match self.kind {
                Scales::Row => scales.fill(simd.load_f16(&lists.words[0]).to_array()),
                Scales::Half { group, .. } => {
                    self.expand_halves(simd, lists, group.into(), &mut prefetcher, scales, minima)
                }
                Scales::TwoLevel { .. } => self.expand_two_level(simd, lists, &mut prefetcher, scales, minima),
                Scales::ZeroPoint { group } => {
                    self.expand_zero_points(simd, lists, group.into(), &mut prefetcher, scales, minima)
                }
                Scales::OddSteps { .. } => self.expand_odd_steps(simd, lists, &mut prefetcher, scales),
                Scales::E4m3 => {
                    for (code, out) in lists.bytes.iter().zip(scales) {
                        prefetcher.advance::<1>(simd);
                        *out = (simd.load_e4m3(code) * simd.splat(E4M3_DIVISOR)).to_array();
                    }
                }
                Scales::Ladder { zero_rung } => expand_ladder(simd, lists, zero_rung, &mut prefetcher, scales),
                Scales::Exponent => {
                    for (exponent, out) in lists.bytes.iter().zip(scales) {
                        prefetcher.advance::<1>(simd);
                        *out = simd.load_i8(exponent).max(simd.splat(-127.0)).pow2().to_array();
                    }
                }
            }
            prefetcher.next
        })
    }

    /// Shifting the index of an expanded scale by this gives that of the word which covers `cols_per_word` columns.
    #[inline(always)]
    fn word_shift(&self, cols_per_word: usize) -> u32 {
        cols_per_word.ilog2() - self.cols_per_scale.ilog2()
    }

    #[inline(always)]
    fn expand_halves<S: Simd>(
        &self,
        simd: S,
        StoredScales { words, .. }: StoredScales,
        group_size: usize,
        prefetcher: &mut Prefetcher,
        scales: &mut [Lanes],
        minima: &mut [Lanes],
    ) {
        let shift = self.word_shift(group_size);
        let has_min = self.kind.has_min();
        let first_minimum = self.words / 2;
        let centring = simd.splat(self.centring);
        for (i, out) in scales.iter_mut().enumerate() {
            prefetcher.advance::<1>(simd);
            let scale = simd.load_f16(&words[i >> shift]);
            *out = scale.to_array();
            if has_min {
                let minimum = simd.load_f16(&words[first_minimum + (i >> shift)]);
                minima[i] = scale.mul_add(centring, minimum).to_array();
            }
        }
    }

    #[inline(always)]
    fn expand_zero_points<S: Simd>(
        &self,
        simd: S,
        StoredScales { words, bytes }: StoredScales,
        group_size: usize,
        prefetcher: &mut Prefetcher,
        scales: &mut [Lanes],
        minima: &mut [Lanes],
    ) {
        let shift = self.word_shift(group_size);
        let centre = simd.splat(self.centring - f32::from(BYTE_BIAS));
        for (i, (scale_out, minimum_out)) in scales.iter_mut().zip(minima).enumerate() {
            prefetcher.advance::<1>(simd);
            let scale = simd.load_f16(&words[i >> shift]);
            *scale_out = scale.to_array();
            *minimum_out = (scale * (centre - simd.load_i8(&bytes[i >> shift]))).to_array();
        }
    }

    #[inline(always)]
    fn expand_odd_steps<S: Simd>(
        &self,
        simd: S,
        StoredScales { words, bytes }: StoredScales,
        prefetcher: &mut Prefetcher,
        scales: &mut [Lanes],
    ) {
        let pairs_per_word = SUPER_BLOCK / self.cols_per_scale / 2;
        let super_blocks = bytes.chunks(pairs_per_word).zip(scales.as_chunks_mut().0.chunks_mut(pairs_per_word));
        for (word, (bytes, pairs)) in words.iter().zip(super_blocks) {
            let unit = simd.load_f16(word);
            let step = unit + unit;
            // The bias of a byte takes 8 off its upper nibble. All these products and sums are exact.
            let second_base = step.mul_add(simd.splat((BYTE_BIAS / 16).into()), unit);
            for (byte, [first_out, second_out]) in bytes.iter().zip(pairs) {
                // One cache line covers the pace of both scales.
                prefetcher.advance::<1>(simd);
                prefetcher.advance::<0>(simd);
                let (second, first) = div_rem(simd, simd.load_i8(byte), 16.0);
                *first_out = first.mul_add(step, unit).to_array();
                *second_out = second.mul_add(step, second_base).to_array();
            }
        }
    }

    #[inline(always)]
    fn expand_two_level<S: Simd>(
        &self,
        simd: S,
        StoredScales { words, bytes }: StoredScales,
        prefetcher: &mut Prefetcher,
        scales: &mut [Lanes],
        minima: &mut [Lanes],
    ) {
        let shift = self.word_shift(SUPER_BLOCK);
        let has_min = self.kind.has_min();
        let has_nibbles = matches!(self.kind, Scales::TwoLevel { group: 16, min: true });
        let first_minimum = self.words / 2;
        let count = self.count;
        let centring = simd.splat(self.centring);
        for (i, out) in scales.iter_mut().enumerate() {
            prefetcher.advance::<2>(simd);
            let mut sub_scale = simd.load_i8(&bytes[i]);
            let mut sub_min = simd.splat(0.0);
            if has_nibbles {
                (sub_min, sub_scale) = div_rem(simd, sub_scale + simd.splat(BYTE_BIAS.into()), 16.0);
            } else if has_min {
                sub_min = simd.load_i8(&bytes[count + i]);
            }
            let scale = simd.load_f16(&words[i >> shift]) * sub_scale;
            *out = scale.to_array();
            if has_min {
                let negated_minimum = simd.load_f16(&words[first_minimum + (i >> shift)]) * sub_min;
                minima[i] = (scale * centring - negated_minimum).to_array();
            }
        }
    }
}

/// Whether stored scales of this kind can be expanded to one for each `cols_per_scale` columns.
fn can_expand(kind: Scales, cols: usize, cols_per_scale: usize) -> bool {
    let Some(group_size) = kind.group_size() else { return true };
    match kind {
        // One of these may serve several expanded scales, which find it by a shift.
        Scales::Half { .. } | Scales::ZeroPoint { .. } => group_size >= GROUP && group_size.is_power_of_two(),
        // The other kinds have one stored number for each expanded scale.
        Scales::TwoLevel { .. } | Scales::OddSteps { .. } => {
            group_size == cols_per_scale && cols.is_multiple_of(SUPER_BLOCK)
        }
        Scales::Row | Scales::Ladder { .. } | Scales::Exponent | Scales::E4m3 => group_size == cols_per_scale,
    }
}

/// `scale = 2^(lowest + rung · step)`. With `zero_rung`, rung 0 is a scale of 0, and the others are halved.
#[inline(always)]
fn expand_ladder<S: Simd>(
    simd: S,
    StoredScales { words, .. }: StoredScales,
    zero_rung: bool,
    prefetcher: &mut Prefetcher,
    scales: &mut [Lanes],
) {
    let mut lowest = simd.load_f16(&words[0]);
    let step = simd.load_f16(&words[1]);
    if zero_rung {
        lowest = lowest - step - simd.splat(1.0);
    }
    let highest = step.mul_add(simd.splat((RUNGS - 1).into()), lowest);
    let suits_fast_exp = lowest.max_abs(highest).reduce_max_abs() < 126.0;
    for (word, scales) in words[2..].iter().zip(scales.chunks_mut(RUNGS_PER_WORD)) {
        let mut packed_rungs = simd.load_i16(cast_ref(word));
        for out in scales {
            prefetcher.advance::<2>(simd);
            let (later_rungs, rung) = div_rem(simd, packed_rungs, RUNGS.into());
            packed_rungs = later_rungs;
            let exponent = rung.mul_add(step, lowest);
            let mut scale = if suits_fast_exp { exp2_fast(simd, exponent) } else { exp2(simd, exponent) };
            if zero_rung {
                scale = scale * rung.min(simd.splat(1.0));
            }
            *out = scale.to_array();
        }
    }
}

/// The quotient and the remainder of whole numbers divided by a power of two.
#[inline(always)]
fn div_rem<S: Simd>(simd: S, x: S::F, divisor: f32) -> (S::F, S::F) {
    // The offset makes rounding to nearest round down.
    let quotient = x.mul_add(simd.splat(1.0 / divisor), simd.splat(0.5 / divisor - 0.5)).round();
    (quotient, quotient.mul_add(simd.splat(-divisor), x))
}
