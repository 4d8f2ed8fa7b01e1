//! A tile's integer codes, and their products with 8-bit activations.
//!
//! A group of 16 rows by 32 columns is 8 vectors of [`Quads`], stored in as many vectors as a code has bits: a plane of
//! 8 bits takes 8, one of 4 bits takes 4, and so on. Products are summed in i16 lanes that may wrap on the
//! way. They start from minus the levels' offset times the activations' sum, so they end on the true sum, which fits.
//!
//! Codes of one bit are stored before [`Bytes::interleave`], which is how `narrow` looks them up.

use super::Ahead;
use super::squares::Widened;
use crate::math::quantum;
use crate::simd::{Bytes, Floats, LANES, Lanes, Quads, Simd, unrolled, vectorized};
use bytemuck::{Pod, Zeroable};
use lowbeam_codec::{Levels, Scales, Scheme};

pub const GROUP: usize = 32;

/// A tile's stored codes, and what to ask for while reading them.
pub(super) type Streamed<'a> = (&'a [Quads], Ahead);

/// A tile's unpacked codes, and the tile itself. The one after it is asked for while they are multiplied.
pub(super) type Panel<'a> = (&'a [Quads], &'a [u8]);

/// How a group is cut into sums that fit an i16.
type Split = u8;
/// One sum: levels within ±16.
const WHOLE: Split = 0;
/// A sum and a scale for each 16 columns: levels within ±32.
const HALVES: Split = 1;
/// A sum for the high nibbles and one for the low, unless the sums are wide: any level.
const NIBBLES: Split = 2;

/// 32 activations as `scale · quads`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub(super) quads: [[i8; 4]; 8],
    pub(super) scale: f32,
    /// Where each of the split's sums starts.
    starts: [[i16; 2]; 2],
    /// The activations' total for each weight scale, to meet the minima.
    totals: [f32; 2],
}

/// What [`Block`]s depend on: matrices that agree in it can share them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Diet {
    split: Split,
    offset: u8,
}

#[derive(Clone, Copy, Debug)]
pub struct Codes {
    pub bits: usize,
    pub diet: Diet,
    /// What is taken off the levels to centre them; the minima make up for it.
    pub centring: u8,
    /// From a stored code to `level + offset`.
    table: Option<[u8; 16]>,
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
    fn tables<S: Simd>(&self) -> [[u8; 16]; 2] {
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

    /// A tile times one row of activations, straight from the stored codes.
    pub(super) fn multiply_one<S: Simd>(&self, s: S, stored: Streamed, scales: &[Lanes], x: &[Block]) -> Lanes {
        specialised!(self, multiply_stored(s, self.tables::<S>(), stored, scales, x))
    }

    /// Widens a tile's codes to a byte each, once for many rows of activations.
    pub(super) fn unpack<S: Simd>(&self, s: S, stored: &[Quads], panel: &mut [Quads]) {
        specialised!(self, unpack_stored(s, self.tables::<S>(), stored, panel))
    }

    /// An arranged panel times each row of `x`, with the bits that `multiply_one` would give.
    pub(super) fn multiply_many<S: Simd>(&self, s: S, panel: Panel, scales: &[Lanes], x: &[Block], out: &mut [Lanes]) {
        match self.diet.split {
            WHOLE => multiply_panel::<S, WHOLE>(s, panel, scales, x, out),
            HALVES => multiply_panel::<S, HALVES>(s, panel, scales, x, out),
            _ => multiply_panel::<S, NIBBLES>(s, panel, scales, x, out),
        }
    }

    /// Adds each minimum times the total of its activations.
    pub fn add_minima<S: Simd>(&self, s: S, minima: &[Lanes], x: &[Block], out: &mut [Lanes]) {
        let halved = usize::from(self.diet.split == HALVES);
        vectorized!(s, {
            for (x, out) in x.chunks_exact(minima.len() >> halved).zip(out) {
                let mut sum = s.load(out);
                for (i, minimum) in minima.iter().enumerate() {
                    sum = s.load(minimum).mul_add(s.splat(x[i >> halved].totals[i & halved]), sum);
                }
                *out = sum.to_array();
            }
        })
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

impl Diet {
    /// Rounds `x · factors` to 8 bits, with a scale for each 32; and likewise what that misses, unless `rest` is empty.
    pub fn quantize<S: Simd>(self, s: S, x: &[f32], factors: Option<&[f32]>, blocks: &mut [Block], rest: &mut [Block]) {
        vectorized!(s, {
            for (g, (x, block)) in x.chunks(GROUP).zip(blocks).enumerate() {
                let middle = x.len().min(LANES);
                let (mut a, mut b) = (s.read(x), s.read(&x[middle..]));
                if let Some(factors) = factors {
                    (a, b) = (a * s.read(&factors[g * GROUP..]), b * s.read(&factors[g * GROUP + middle..]));
                }
                *block = self.block(s, a, b);
                if let Some(rest) = rest.get_mut(g) {
                    let ([first, second], scale) = (bytemuck::cast::<_, [_; 2]>(block.quads), s.splat(block.scale));
                    *rest = self.block(s, a - s.load_i8(&first) * scale, b - s.load_i8(&second) * scale);
                }
            }
        })
    }

    #[inline(always)]
    fn block<S: Simd>(self, s: S, a: S::F, b: S::F) -> Block {
        let offset = i16::from(self.offset);
        let start = |sums: [i16; 2], offset: i16| match S::WIDE_SUMS {
            true => bytemuck::cast(i32::from(sums[0] + sums[1]) * -i32::from(offset)),
            false => [sums[0] * -offset, sums[1] * -offset],
        };
        let (scale, inverse) = quantum(a.max_abs(b).greatest_abs(), 127.0);
        let (quads, [first, second]) = (a * s.splat(inverse)).to_i8(b * s.splat(inverse));
        let whole = [first[0] + second[0], first[1] + second[1]];
        let (starts, totals) = match self.split {
            WHOLE => ([start(whole, offset); 2], [whole; 2]),
            HALVES => ([start(first, offset), start(second, offset)], [first, second]),
            _ if S::WIDE_SUMS => ([start(whole, offset - i16::from(flip::<S>(NIBBLES))); 2], [whole; 2]),
            _ => ([start(whole, offset & 15), start(whole, offset >> 4)], [whole; 2]),
        };
        let total = |sums: [i16; 2]| scale * f32::from(sums[0] + sums[1]);
        Block { quads: bytemuck::cast(quads), scale, starts, totals: [total(totals[0]), total(totals[1])] }
    }
}

/// One group of codes, stored or unpacked.
trait Group<S: Simd> {
    /// Adds the products of columns `16 · half` to `16 · half + 15`; under [`NIBBLES`], of one `part` of their codes.
    fn dot<const ROWS: usize>(&self, s: S, at: [usize; 2], sums: &mut [S::Sums; ROWS], x: [&[[i8; 4]; 4]; ROWS]);
}

struct Stored<'a, const BITS: usize, const TABLED: bool>(&'a [Quads; BITS], &'a [[u8; 16]; 2]);

impl<S: Simd, const BITS: usize, const TABLED: bool> Group<S> for Stored<'_, BITS, TABLED> {
    #[inline(always)]
    fn dot<const ROWS: usize>(
        &self,
        s: S,
        [part, half]: [usize; 2],
        sums: &mut [S::Sums; ROWS],
        x: [&[[i8; 4]; 4]; ROWS],
    ) {
        unrolled!(j in [0, 1, 2, 3] {
            let codes = self.quads(s, part, 4 * half + j);
            for row in 0..ROWS {
                sums[row] = s.dot(sums[row], codes, &x[row][j]);
            }
        });
    }
}

impl<const BITS: usize, const TABLED: bool> Stored<'_, BITS, TABLED> {
    /// Columns `4j..4j + 4` as `level + offset`; under [`NIBBLES`], the low (`part` 0) or high nibble of that.
    #[inline(always)]
    fn quads<S: Simd>(&self, s: S, part: usize, j: usize) -> S::B {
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

impl<S: Simd> Group<S> for &[Quads] {
    #[inline(always)]
    fn dot<const ROWS: usize>(
        &self,
        s: S,
        [part, half]: [usize; 2],
        sums: &mut [S::Sums; ROWS],
        x: [&[[i8; 4]; 4]; ROWS],
    ) {
        s.dot_panel(sums, &self.as_chunks().0[2 * part + half], x);
    }
}

/// Adds one group's products with `ROWS` rows of activations. Every integer product has the bits of this one.
#[inline(always)]
fn add_group<S: Simd, const SPLIT: Split, const ROWS: usize>(
    s: S,
    group: impl Group<S>,
    scales: &[Lanes],
    x: [&Block; ROWS],
    totals: &mut [S::F; ROWS],
) {
    let (nibbles, mut low) = (parts_in_panel::<S>(SPLIT) == 2, [s.splat(0.0); ROWS]);
    if nibbles && ROWS == 1 {
        // One row has registers for both sums, and so needs to keep no codes from one to the other.
        let mut sums = [[s.start_sums(&x[0].starts[0])], [s.start_sums(&x[0].starts[1])]];
        unrolled!(i in [0, 1, 2, 3] {
            group.dot(s, [i % 2, i / 2], &mut sums[i % 2], [&x[0].quads.as_chunks().0[i / 2]]);
        });
        let sum = s.finish_sums(sums[0][0], 1) + s.finish_sums(sums[1][0], 16);
        totals[0] = sum.mul_add(s.load(&scales[0]) * s.splat(x[0].scale), totals[0]);
        return;
    }
    unrolled!(part in [0, 1] {
        if part == 0 || SPLIT == HALVES || nibbles {
            let mut sums = [s.start_sums(&[0; 2]); ROWS];
            for row in 0..ROWS {
                sums[row] = s.start_sums(&x[row].starts[part]);
            }
            unrolled!(half in [0, 1] {
                if SPLIT != HALVES || half == part {
                    let mut own = [&[[0; 4]; 4]; ROWS];
                    for row in 0..ROWS {
                        own[row] = &x[row].quads.as_chunks().0[half];
                    }
                    group.dot(s, [if nibbles { part } else { 0 }, half], &mut sums, own);
                }
            });
            let scale = s.load(&scales[if SPLIT == HALVES { part } else { 0 }]);
            for row in 0..ROWS {
                let sum = s.finish_sums(sums[row], if nibbles && part == 1 { 16 } else { 1 });
                if nibbles && part == 0 {
                    low[row] = sum;
                } else {
                    // Both are whole numbers, so their sum is that of whole bytes.
                    let sum = if nibbles { low[row] + sum } else { sum };
                    totals[row] = sum.mul_add(scale * s.splat(x[row].scale), totals[row]);
                }
            }
        }
    });
}

/// `total` plus one ternary group's products with one row.
#[inline(always)]
pub(super) fn add_ternary_group<S: Simd>(s: S, codes: &[Quads; 2], scale: S::F, x: &Block, total: S::F) -> S::F {
    let mut totals = [total];
    add_group::<S, WHOLE, 1>(s, Stored::<2, false>(codes, &[[0; 16]; 2]), &[scale.to_array()], [x], &mut totals);
    totals[0]
}

const fn scales_per_group(split: Split) -> usize {
    if split == HALVES { 2 } else { 1 }
}

const fn parts_in_panel<S: Simd>(split: Split) -> usize {
    if split == NIBBLES && !S::WIDE_SUMS { 2 } else { 1 }
}

/// What is taken off whole bytes of codes where they are multiplied as signed.
const fn flip<S: Simd>(split: Split) -> u8 {
    if split == NIBBLES && S::SIGNED_CODES { 128 } else { 0 }
}

/// Twice, it changes nothing.
#[inline(always)]
fn flipped<S: Simd>(s: S, codes: S::B, split: Split) -> S::B {
    if flip::<S>(split) == 0 { codes } else { codes.plus(s.load_bytes(&[128; 64])) }
}

fn multiply_stored<S: Simd, const BITS: usize, const TABLED: bool, const SPLIT: Split>(
    s: S,
    tables: [[u8; 16]; 2],
    (stored, ahead): Streamed,
    scales: &[Lanes],
    x: &[Block],
) -> Lanes {
    vectorized!(s, {
        let (mut total, mut ahead) = ([s.splat(0.0)], ahead);
        for ((group, scales), x) in stored.as_chunks().0.iter().zip(scales.chunks_exact(scales_per_group(SPLIT))).zip(x)
        {
            let group = Stored::<BITS, TABLED>(group, &tables);
            ahead.advance::<BITS>(s);
            add_group::<S, SPLIT, 1>(s, group, scales, [x], &mut total);
        }
        total[0].to_array()
    })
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

fn multiply_panel<S: Simd, const SPLIT: Split>(
    s: S,
    (panel, tile): Panel,
    scales: &[Lanes],
    mut x: &[Block],
    mut out: &mut [Lanes],
) {
    // Asking for the next tile slows a band a little, so the first 8 to 15 rows do all of that.
    let (groups, plain) = (x.len() / out.len(), out.len().saturating_sub(8) / 8 * 8);
    let first = out.len() - plain;
    let bands = if S::ROOMY { first.count_ones() as usize } else { first / 4 + (first % 4).count_ones() as usize };
    let mut ahead = Ahead { next: tile.as_ptr_range().end, pace: tile.len().div_ceil(bands * groups) };
    macro_rules! bands_of {
        ($rows:literal, $asks:literal, $kept:expr) => {
            let own = out.split_off_mut(..(out.len() - $kept) / $rows * $rows).unwrap_or_default();
            let blocks = x.split_off(..own.len() * groups).unwrap_or_default();
            if !own.is_empty() {
                multiply_bands::<S, SPLIT, $rows, $asks>(s, (panel, &mut ahead), scales, blocks, own.as_chunks_mut().0);
            }
        };
    }
    if S::ROOMY {
        bands_of!(8, true, plain);
    }
    bands_of!(4, true, plain);
    bands_of!(2, true, plain);
    bands_of!(1, true, plain);
    if S::ROOMY {
        bands_of!(8, false, 0);
    } else {
        bands_of!(4, false, 0);
    }
}

fn multiply_bands<S: Simd, const SPLIT: Split, const ROWS: usize, const ASKS: bool>(
    s: S,
    (panel, stream): (&[Quads], &mut Ahead),
    scales: &[Lanes],
    x: &[Block],
    out: &mut [[Lanes; ROWS]],
) {
    vectorized!(s, {
        let (groups, mut ahead) = (scales.len() / scales_per_group(SPLIT), *stream);
        for (x, out) in x.chunks_exact(ROWS * groups).zip(out) {
            let mut totals = [s.splat(0.0); ROWS];
            let weights =
                panel.chunks_exact(8 * parts_in_panel::<S>(SPLIT)).zip(scales.chunks_exact(scales_per_group(SPLIT)));
            for (g, (group, scales)) in weights.enumerate() {
                // SAFETY: `x` has `ROWS · groups` blocks, and the scales end at `g = groups`.
                let blocks = std::array::from_fn(|row| unsafe { x.get_unchecked(row * groups + g) });
                if ASKS {
                    ahead.advance_freely(s);
                }
                add_group::<S, SPLIT, ROWS>(s, group, scales, blocks, &mut totals);
            }
            for row in 0..ROWS {
                out[row] = totals[row].to_array();
            }
        }
        *stream = ahead;
    })
}
