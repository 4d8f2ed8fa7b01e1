//! The float matrix product behind float weights, attention and the chunked delta rule.
//!
//! Each result is one chain of multiply-adds in the order of `k`, so its bits do not depend on the register tile.

use crate::simd::{Floats, LANES, Lanes, Simd, vectorized};
use crate::weights::PREFETCH_BYTES;
use half::{bf16, f16};
use std::ops::Range;

/// Sixteen stored numbers that widen to a vector.
pub trait Element: bytemuck::Pod {
    fn widen<S: Simd>(&self, s: S) -> S::F;
}

macro_rules! element {
    ($type:ty, $load:ident) => {
        impl Element for [$type; LANES] {
            #[inline(always)]
            fn widen<S: Simd>(&self, s: S) -> S::F {
                s.$load(self)
            }
        }
    };
}
element!(f32, load);
element!(f16, load_f16);
element!(bf16, load_bf16);
element!(i16, load_i16);
element!(i8, load_i8);

/// Rows of f32 numbers, `stride` apart.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub data: &'a [f32],
    pub stride: usize,
    pub rows: usize,
}

impl Left<'_> {
    #[inline(always)]
    pub fn slice(self, rows: &Range<usize>) -> Self {
        Left { data: &self.data[rows.start * self.stride..], rows: rows.len(), ..self }
    }
}

/// Tiles of 16 columns: row `k` of tile `t` is `data[t · stride + k]`.
#[derive(Clone, Copy)]
pub struct Right<'a, E> {
    pub data: &'a [E],
    pub stride: usize,
    pub tiles: usize,
}

/// `out[row · out_stride + tile] = Σ left[row][k] · right[tile][k]` over `k` below `depth`.
pub fn gemm<S: Simd, E: Element>(
    s: S,
    left: Left,
    right: Right<E>,
    depth: usize,
    out: &mut [Lanes],
    out_stride: usize,
) {
    let mut row = 0;
    while row < left.rows {
        let (left, out) = (
            Left { data: &left.data[row * left.stride..], rows: left.rows - row, ..left },
            &mut out[row * out_stride..],
        );
        // Few rows take more tiles at once, to keep enough independent sums in flight.
        row += match left.rows {
            1 => band::<S, E, 1, 4>(s, left, right, depth, out, out_stride),
            2 => band::<S, E, 2, 2>(s, left, right, depth, out, out_stride),
            3 => band::<S, E, 3, 2>(s, left, right, depth, out, out_stride),
            12.. if S::ROOMY => band::<S, E, 12, 1>(s, left, right, depth, out, out_stride),
            8.. if S::ROOMY => band::<S, E, 8, 1>(s, left, right, depth, out, out_stride),
            4 | 5 | 7 | 8 => band::<S, E, 4, 1>(s, left, right, depth, out, out_stride),
            _ => band::<S, E, 6, 1>(s, left, right, depth, out, out_stride),
        };
    }
}

/// Does the first `ROWS` rows, and returns that number.
fn band<S: Simd, E: Element, const ROWS: usize, const TILES: usize>(
    s: S,
    left: Left,
    right: Right<E>,
    depth: usize,
    out: &mut [Lanes],
    out_stride: usize,
) -> usize {
    vectorized!(s, {
        let mut tile = 0;
        while tile < right.tiles {
            let (rest, out) = (Right { data: &right.data[tile * right.stride..], ..right }, &mut out[tile..]);
            if TILES > 1 && right.tiles - tile >= TILES {
                block::<S, E, ROWS, TILES>(s, left, rest, depth, out, out_stride);
                tile += TILES;
            } else {
                block::<S, E, ROWS, 1>(s, left, rest, depth, out, out_stride);
                tile += 1;
            }
        }
    });
    ROWS
}

#[inline(always)]
fn block<S: Simd, E: Element, const ROWS: usize, const TILES: usize>(
    s: S,
    left: Left,
    right: Right<E>,
    depth: usize,
    out: &mut [Lanes],
    out_stride: usize,
) {
    assert!(
        (ROWS - 1) * left.stride + depth <= left.data.len() && (TILES - 1) * right.stride + depth <= right.data.len()
    );
    let mut sums = [[s.splat(0.0); TILES]; ROWS];
    for k in 0..depth {
        for tile in 0..TILES {
            // SAFETY: asserted above.
            let stored = unsafe { right.data.get_unchecked(tile * right.stride + k) };
            s.prefetch((&raw const *stored).cast::<u8>().wrapping_add(PREFETCH_BYTES));
            let columns = stored.widen(s);
            for row in 0..ROWS {
                // SAFETY: asserted above.
                let x = unsafe { *left.data.get_unchecked(row * left.stride + k) };
                sums[row][tile] = columns.mul_add(s.splat(x), sums[row][tile]);
            }
        }
    }
    for row in 0..ROWS {
        for tile in 0..TILES {
            out[row * out_stride + tile] = sums[row][tile].to_array();
        }
    }
}
