//! Products of a tile's integer codes with 8-bit activations.
//!
//! They are summed in i16 lanes that may wrap on the way. They start from minus the levels' offset times the
//! activations' sum, so they end on the true sum, which fits.

use super::Ahead;
use super::blocks::{Block, HALVES, NIBBLES, Split, WHOLE};
use super::codes::{Codes, Stored, parts_in_panel, specialised};
use crate::simd::{Floats, Lanes, Quads, Simd, unrolled, vectorized};

/// A tile's stored codes, and what to ask for while reading them.
pub(super) type Streamed<'a> = (&'a [Quads], Ahead);

/// A tile's unpacked codes, and the tile itself. The one after it is asked for while they are multiplied.
pub(super) type Panel<'a> = (&'a [Quads], &'a [u8]);

impl Codes {
    /// A tile times one row of activations, straight from the stored codes.
    pub(super) fn multiply_one<S: Simd>(&self, s: S, stored: Streamed, scales: &[Lanes], x: &[Block]) -> Lanes {
        specialised!(self, multiply_stored(s, self.tables::<S>(), stored, scales, x))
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
}

/// One group of codes, stored or unpacked.
trait Group<S: Simd> {
    /// Adds the products of columns `16 · half` to `16 · half + 15`; under [`NIBBLES`], of one `part` of their codes.
    fn dot<const ROWS: usize>(&self, s: S, at: [usize; 2], sums: &mut [S::Sums; ROWS], x: [&[[i8; 4]; 4]; ROWS]);
}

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
