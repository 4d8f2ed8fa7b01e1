//! Products of many rows on AMX. Activations and weights, with their scales applied, are rounded to bf16, so that a sum
//! stays in the unit over all its groups. Where 8 bits are too few, each side has a second plane, of what the first
//! missed.
//!
//! A task widens a few groups of all its tiles at a time, and every 32 rows of activations meet those in the cache.

use super::blocks::GROUP;
use crate::memory::{Aligned, Shared};
use crate::simd::amx::{Amx, Line, Square, Sums};
use crate::simd::{Floats, LANES, Lanes, Simd, vectorized};
use bytemuck::Zeroable;
use std::ops::Range;

/// From this many rows, the unit makes up for the widening of the weights.
pub const LEAST_ROWS: usize = 48;

/// The tiles that share each reading of the activations.
pub const MOST_TILES: usize = 8;

/// The groups of which 32 rows of activations fit the first cache.
const DEPTH: usize = 16;

/// How one matrix is multiplied.
#[derive(Clone, Copy)]
pub struct Squares {
    pub amx: Amx,
    pub groups: usize,
    /// Of the activations, and of the weights: 1 or 2.
    pub planes: [usize; 2],
}

/// Where a few groups of one tile's weights go.
pub struct Widened<'a> {
    squares: &'a mut [Square],
    /// Which half of each square.
    half: usize,
    fine: bool,
}

/// The nearest bf16 numbers. What is not finite, or beyond 10³³, becomes NaN.
#[inline(always)]
fn rounded<S: Simd>(s: S, x: S::F) -> S::F {
    x.mul_add(s.splat(-65536.0), x * s.splat(65537.0))
}

#[inline(always)]
fn bits<S: Simd>(x: S::F) -> Line {
    bytemuck::cast(x.to_array())
}

impl Widened<'_> {
    /// Stores columns `2 · pair` and the next, counting from the first of these groups.
    #[inline(always)]
    pub fn put<S: Simd>(&mut self, s: S, pair: usize, [a, b]: [S::F; 2]) {
        let (group, line, near) = (pair / 16, 16 * self.half + pair % 16, [rounded(s, a), rounded(s, b)]);
        self.squares[group][line] = interleaved::<S>(near);
        if self.fine {
            self.squares[DEPTH + group][line] = interleaved::<S>([rounded(s, a - near[0]), rounded(s, b - near[1])]);
        }
    }
}

#[inline(always)]
fn interleaved<S: Simd>([first, second]: [S::F; 2]) -> Line {
    let (first, mut line) = (bits::<S>(first), bits::<S>(second));
    for lane in 0..LANES {
        line[lane] = line[lane] & 0xFFFF_0000 | first[lane] >> 16;
    }
    line
}

impl Squares {
    /// The squares that so many rows of activations take: by 32 rows, by plane, and by group.
    pub fn len(self, rows: usize) -> usize {
        rows.div_ceil(32) * self.planes[0] * self.groups
    }

    /// Rounds `x · factors`, which are a row's columns from group `first` on, into the squares from `start` on.
    ///
    /// # Safety
    /// No other task may fill these groups of this row.
    pub unsafe fn fill<S: Simd>(
        self,
        s: S,
        (lines, start): (&Shared<Line>, usize),
        [row, first]: [usize; 2],
        x: &[f32],
        factors: Option<&[f32]>,
    ) {
        vectorized!(s, {
            for (g, x) in x.chunks(GROUP).enumerate() {
                let middle = x.len().min(LANES);
                let mut rest = [s.read(x), s.read(&x[middle..])];
                if let Some(factors) = factors {
                    rest = [rest[0] * s.read(&factors[g * GROUP..]), rest[1] * s.read(&factors[g * GROUP + middle..])];
                }
                for plane in 0..self.planes[0] {
                    let mut halves = [[0u16; LANES]; 2];
                    for i in 0..2 {
                        let near = rounded(s, rest[i]);
                        let whole = bits::<S>(near);
                        for lane in 0..LANES {
                            halves[i][lane] = (whole[lane] >> 16) as u16;
                        }
                        rest[i] = rest[i] - near;
                    }
                    let square = start + (row / 32 * self.planes[0] + plane) * self.groups + first + g;
                    // SAFETY: a line is one group of one row, which the caller has to itself.
                    let line = unsafe { lines.part(32 * square + row % 32, 1) };
                    line[0] = bytemuck::cast(halves);
                }
            }
        })
    }

    /// For each tile, its results for each of `rows` rows of `x`. `widen` is given a tile's number and some groups.
    pub fn multiply<S: Simd>(
        self,
        s: S,
        (x, rows): (&[Square], usize),
        [weights, sums]: [&mut Aligned; 2],
        out: &mut [Lanes],
        mut widen: impl FnMut(usize, Range<usize>, Widened),
    ) {
        let (tiles, bands, each) = (out.len() / rows, rows.div_ceil(32), self.planes[1] * DEPTH);
        let pairs = tiles.div_ceil(2);
        // Rows and tiles beyond the last hold anything, and their sums are dropped.
        let (weights, sums) = (weights.take::<Square>(pairs * each), sums.take::<Sums>(bands * pairs));
        sums.fill(Sums::zeroed());
        let terms = &[[0, 0], [1, 0], [0, 1]][..self.planes[0] + self.planes[1] - 1];
        let unit = self.amx.unit();
        for first in (0..self.groups).step_by(DEPTH) {
            let depth = DEPTH.min(self.groups - first);
            for tile in 0..tiles {
                let squares = &mut weights[tile / 2 * each..][..each];
                widen(tile, first..first + depth, Widened { squares, half: tile % 2, fine: self.planes[1] > 1 });
            }
            let start = |band: usize, plane: usize| (band * self.planes[0] + plane) * self.groups + first;
            for (band, sums) in sums.chunks_mut(pairs).enumerate() {
                for &[x_plane, plane] in terms {
                    let next = if band + 1 < bands { start(band + 1, x_plane) } else { start(0, x_plane) + DEPTH };
                    let (own, next) = (&x[start(band, x_plane)..][..depth], x.as_ptr().wrapping_add(next).cast::<u8>());
                    for (pair, sums) in sums.iter_mut().enumerate() {
                        let weights = &weights[pair * each + plane * DEPTH..][..depth];
                        unit.multiply(s, own, weights, sums, next.wrapping_add(512 * depth * (pair % 4)));
                    }
                }
            }
        }
        for (tile, out) in out.chunks_mut(rows).enumerate() {
            for (i, out) in out.chunks_mut(16).enumerate() {
                out.copy_from_slice(&sums[i / 2 * pairs + tile / 2][i % 2][tile % 2][..out.len()]);
            }
        }
    }
}
