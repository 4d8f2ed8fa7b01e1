//! A tile's integer codes: how they are stored, and unpacked into a panel.
//!
//! A group of 16 rows by 32 columns is 8 vectors of [`Quads`], stored in as many vectors as a code has bits: a plane of
//! 8 bits takes 8, one of 4 bits takes 4, and so on.
//!
//! Codes of one bit are stored before [`Bytes::interleave`], which is how `narrow` looks them up.

use super::blocks::{Diet, GROUP, HALVES, NIBBLES, Split, WHOLE, flip};
use super::squares::Widened;
use crate::simd::{Bytes, Floats, LANES, Lanes, Quads, Simd, unrolled, vectorized};
use lowbeam_codec::{Levels, Scales, Scheme};

#[derive(Clone, Copy, Debug)]
pub struct Codes {
    pub bits: usize,
    pub diet: Diet,
    /// What is taken off the levels to centre them; the minima make up for it.
    pub centring: u8,
    /// From a stored code to `level + offset`.
    pub table: Option<[u8; 16]>,
}

/// Calls a function with a layout's constants: bits, whether it has tables, and its split.
macro_rules! specialised {
    ($codes:expr, $function:ident($($argument:expr),*)) => {
        specialised!(@ $codes, $function, ($($argument),*), (1 true WHOLE) (2 false WHOLE) (2 true WHOLE) (2 false HALVES)
            (3 false WHOLE) (3 false HALVES) (4 false WHOLE) (4 true WHOLE) (4 true NIBBLES) (5 false WHOLE)
            (6 false HALVES) (8 false NIBBLES))
    };
    (@ $codes:expr, $function:ident, $arguments:tt, $(($bits:literal $tabled:literal $split:ident))*) => {
        match ($codes.bits, $codes.table.is_some(), $codes.diet.split) {
            $(($bits, $tabled, $split) => $function::<S, $bits, $tabled, $split> $arguments,)*
            _ => unreachable!("the conformance cases run every codec"),
        }
    };
}
pub(super) use specialised;

/// The planes of a code, from its low bits up, as (width, first bit, first stored vector).
const fn planes(bits: usize) -> &'static [(usize, usize, usize)] {
    match bits {
        1 => &[(1, 0, 0)],
        2 => &[(2, 0, 0)],
        3 => &[(2, 0, 0), (1, 2, 2)],
        4 => &[(4, 0, 0)],
        5 => &[(4, 0, 0), (1, 4, 4)],
        6 => &[(4, 0, 0), (2, 4, 4)],
        _ => &[(8, 0, 0)],
    }
}

impl Codes {
    pub fn new(scheme: Scheme) -> Self {
        let (bits, count) = (usize::from(scheme.bits), 1 << scheme.bits);
        let has_min = matches!(scheme.scales, Scales::Half { min: true, .. } | Scales::TwoLevel { min: true, .. });
        let centring = if has_min && bits == 5 { 16 } else { 0 };
        let (low, high) = match scheme.levels {
            Levels::Offset(offset) => (-i32::from(offset + centring), count as i32 - 1 - i32::from(offset + centring)),
            Levels::Table(table) => {
                table[..count].iter().fold((0, 0), |(low, high), &x| (low.min(x.into()), high.max(x.into())))
            }
        };
        let split = match high.max(-low) {
            ..=16 if !matches!(scheme.scales, Scales::TwoLevel { group: 16, .. }) => WHOLE,
            ..=32 => HALVES,
            _ => NIBBLES,
        };
        let table = match scheme.levels {
            Levels::Offset(_) => None,
            Levels::Table(table) => Some(table.map(|level| (i32::from(level) - low) as u8)),
        };
        Self { bits, diet: Diet { split, offset: -low as u8 }, centring, table }
    }

    /// The columns that share one entry of the expanded scales.
    pub fn scale_span(&self) -> usize {
        if self.diet.split == HALVES { GROUP / 2 } else { GROUP }
    }

    /// The vectors that one group takes in a panel.
    pub fn panel_vectors<S: Simd>(&self) -> usize {
        8 * parts_in_panel::<S>(self.diet.split)
    }

    /// For each part of the codes in a panel.
    pub fn tables<S: Simd>(&self) -> [[u8; 16]; 2] {
        let table = self.table.unwrap_or_default();
        match parts_in_panel::<S>(self.diet.split) {
            1 => [table.map(|code| code ^ flip::<S>(self.diet.split)); 2],
            _ => [table.map(|code| code & 15), table.map(|code| code >> 4)],
        }
    }

    /// Stores one row of a tile.
    pub fn pack(&self, lane: usize, codes: &[u8], stored: &mut [Quads]) {
        fn pack_row<const BITS: usize>(lane: usize, codes: &[u8], stored: &mut [[u32; LANES]]) {
            for (group, stored) in codes.as_chunks::<GROUP>().0.iter().zip(stored.as_chunks_mut::<BITS>().0) {
                let mut words = [0; BITS];
                for (j, quad) in bytemuck::cast::<_, [u32; 8]>(*group).into_iter().enumerate() {
                    for &(width, bit, first) in planes(BITS) {
                        words[first + j * width / 8] |=
                            ((quad >> bit) & (0x0101_0101 * ((1 << width) - 1))) << (j * width % 8);
                    }
                }
                if BITS == 1 {
                    let runs = bytemuck::cast_mut::<_, [[u8; LANES]; 4]>(&mut stored[0]);
                    runs.iter_mut().zip(words[0].to_ne_bytes()).for_each(|(run, byte)| run[lane] = byte);
                } else {
                    stored.iter_mut().zip(words).for_each(|(stored, word)| stored[lane] = word);
                }
            }
        }
        let by_bits =
            [pack_row::<1>, pack_row::<2>, pack_row::<3>, pack_row::<4>, pack_row::<5>, pack_row::<6>, pack_row::<8>];
        by_bits[self.bits.min(7) - 1](lane, codes, bytemuck::cast_slice_mut(stored));
    }

    /// Widens a tile's codes to a byte each, once for many rows of activations.
    pub(super) fn unpack<S: Simd>(&self, s: S, stored: &[Quads], panel: &mut [Quads]) {
        specialised!(self, unpack_stored(s, self.tables::<S>(), stored, panel))
    }

    /// A panel's weights, as floats. The scales and any minima are those of its own groups.
    pub(super) fn widen<S: Simd>(&self, s: S, panel: &[Quads], [scales, minima]: [&[Lanes]; 2], mut out: Widened) {
        let (offset, halved) = (-f32::from(self.diet.offset), usize::from(self.diet.split == HALVES));
        vectorized!(s, {
            for (g, group) in panel.chunks_exact(self.panel_vectors::<S>()).enumerate() {
                for j in 0..8 {
                    let at = (2 * g + j / 4) >> (1 - halved);
                    let (scale, minimum) = (s.load(&scales[at]), s.load(minima.get(at).unwrap_or(&[0.0; LANES])));
                    let (lowest, mut codes) = (scale.mul_add(s.splat(offset), minimum), s.load_bytes(&group[j]));
                    if let Some(high) = group.get(8 + j) {
                        codes = codes.or(s.load_bytes(high).field(-4, 0xF0));
                    }
                    codes = flipped(s, codes, self.diet.split);
                    let (words, mut columns) = (bytemuck::cast::<_, [u32; LANES]>(codes.to_array()), [lowest; 4]);
                    unrolled!(i in [0, 1, 2, 3] {
                        let mut levels = [0.0; LANES];
                        for lane in 0..LANES {
                            levels[lane] = (words[lane] >> (8 * i) & 255) as i32 as f32;
                        }
                        columns[i] = s.load(&levels).mul_add(scale, lowest);
                    });
                    out.put(s, 16 * g + 2 * j, [columns[0], columns[1]]);
                    out.put(s, 16 * g + 2 * j + 1, [columns[2], columns[3]]);
                }
            }
        })
    }

    /// One level of a panel, less the centring.
    pub fn level<S: Simd>(&self, panel: &[Quads], lane: usize, column: usize) -> f32 {
        let at = |part: usize| {
            panel[column / GROUP * self.panel_vectors::<S>() + 8 * part + column % GROUP / 4][4 * lane + column % 4]
        };
        let code = if self.panel_vectors::<S>() > 8 { at(0) | at(1) << 4 } else { at(0) ^ flip::<S>(self.diet.split) };
        f32::from(code) - f32::from(self.diet.offset)
    }
}

/// One group's codes, and their [`Codes::tables`].
pub struct Stored<'a, const BITS: usize, const TABLED: bool>(pub &'a [Quads; BITS], pub &'a [[u8; 16]; 2]);

impl<const BITS: usize, const TABLED: bool> Stored<'_, BITS, TABLED> {
    /// Columns `4j..4j + 4` as `level + offset`; under [`NIBBLES`], the low (`part` 0) or high nibble of that.
    #[inline(always)]
    pub fn quads<S: Simd>(&self, s: S, part: usize, j: usize) -> S::B {
        let planes = const { planes(BITS) };
        if BITS == 8 {
            let codes = s.load_bytes(&self.0[j]);
            return if S::WIDE_SUMS { flipped(s, codes, NIBBLES) } else { codes.field(4 * part as i32, 15) };
        }
        let low = self.plane(s, planes[0], j);
        let codes = if planes.len() > 1 { low.or(self.plane(s, planes[1], j)) } else { low };
        if TABLED { codes.look_up(&self.1[part]) } else { codes }
    }

    #[inline(always)]
    fn plane<S: Simd>(&self, s: S, (width, bit, first): (usize, usize, usize), j: usize) -> S::B {
        let stored = s.load_bytes(&self.0[first + j * width / 8]);
        (if BITS == 1 { stored.interleave() } else { stored })
            .field((j * width % 8) as i32 - bit as i32, ((1 << width) - 1) << bit)
    }
}

pub const fn parts_in_panel<S: Simd>(split: Split) -> usize {
    if split == NIBBLES && !S::WIDE_SUMS { 2 } else { 1 }
}

/// Twice, it changes nothing.
#[inline(always)]
fn flipped<S: Simd>(s: S, codes: S::B, split: Split) -> S::B {
    if flip::<S>(split) == 0 { codes } else { codes.plus(s.load_bytes(&[128; 64])) }
}

fn unpack_stored<S: Simd, const BITS: usize, const TABLED: bool, const SPLIT: Split>(
    s: S,
    tables: [[u8; 16]; 2],
    stored: &[Quads],
    panel: &mut [Quads],
) {
    vectorized!(s, {
        for (group, panel) in stored.as_chunks().0.iter().zip(panel.chunks_exact_mut(8 * parts_in_panel::<S>(SPLIT))) {
            let group = Stored::<BITS, TABLED>(group, &tables);
            for part in 0..parts_in_panel::<S>(SPLIT) {
                unrolled!(j in [0, 1, 2, 3, 4, 5, 6, 7] {
                    panel[8 * part + j] = group.quads(s, part, j).to_array();
                });
            }
        }
    })
}
