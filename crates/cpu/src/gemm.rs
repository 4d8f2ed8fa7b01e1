//! The f32 GEMM behind float weights, LoRAs, attention and the chunked delta rule.
//!
//! Each result is one chain of multiply-adds in the order of `k`, so its bits do not depend on the register blocking.

use crate::prefetch::PREFETCH_BYTES;
use crate::simd::{Floats, LANES, Lanes, Simd, vectorized};
use half::{bf16, f16};
use std::ops::Range;

/// Sixteen stored numbers that widen to a vector of f32.
pub trait Element: bytemuck::Pod {
    fn widen<S: Simd>(&self, simd: S) -> S::F;
}

macro_rules! impl_element {
    ($type:ty, $load:ident) => {
        impl Element for [$type; LANES] {
            #[inline(always)]
            fn widen<S: Simd>(&self, simd: S) -> S::F {
                simd.$load(self)
            }
        }
    };
}
impl_element!(f32, load);
impl_element!(f16, load_f16);
impl_element!(bf16, load_bf16);
impl_element!(i16, load_i16);
impl_element!(i8, load_i8);

/// The left operand, usually activations: rows of f32 numbers that begin `stride` apart.
#[derive(Clone, Copy)]
pub struct Lhs<'a> {
    pub data: &'a [f32],
    pub stride: usize,
    pub rows: usize,
}

impl<'a> Lhs<'a> {
    #[inline(always)]
    pub fn slice(self, rows: &Range<usize>) -> Self {
        Lhs { data: &self.data[rows.start * self.stride..], rows: rows.len(), ..self }
    }

    /// The first `width` numbers of a row.
    #[inline(always)]
    pub fn row(self, row: usize, width: usize) -> &'a [f32] {
        &self.data[row * self.stride..][..width]
    }
}

/// The right operand, packed in tiles of 16 outputs. `data[tile · stride + k]` has their 16 factors for input `k`.
#[derive(Clone, Copy)]
pub struct Rhs<'a, E> {
    pub data: &'a [E],
    pub stride: usize,
    pub tiles: usize,
}

/// `out[row · out_stride + tile] = Σ lhs[row][k] · rhs[tile][k]`, over `k` below `depth`.
pub fn gemm<S: Simd, E: Element>(simd: S, lhs: Lhs, rhs: Rhs<E>, depth: usize, out: &mut [Lanes], out_stride: usize) {
    let mut row = 0;
    while row < lhs.rows {
        let rest = lhs.slice(&(row..lhs.rows));
        let out = &mut out[row * out_stride..];
        // Few rows take more tiles at once, to keep enough independent sums in flight.
        row += match rest.rows {
            1 => gemm_rows::<S, E, 1, 4>(simd, rest, rhs, depth, out, out_stride),
            2 => gemm_rows::<S, E, 2, 2>(simd, rest, rhs, depth, out, out_stride),
            3 => gemm_rows::<S, E, 3, 2>(simd, rest, rhs, depth, out, out_stride),
            12.. if S::MANY_REGISTERS => gemm_rows::<S, E, 12, 1>(simd, rest, rhs, depth, out, out_stride),
            8.. if S::MANY_REGISTERS => gemm_rows::<S, E, 8, 1>(simd, rest, rhs, depth, out, out_stride),
            4 | 5 | 7 | 8 => gemm_rows::<S, E, 4, 1>(simd, rest, rhs, depth, out, out_stride),
            _ => gemm_rows::<S, E, 6, 1>(simd, rest, rhs, depth, out, out_stride),
        };
    }
}

/// Multiplies the first `ROWS` rows by all tiles, `TILES` at a time. Returns the number of rows done.
fn gemm_rows<S: Simd, E: Element, const ROWS: usize, const TILES: usize>(
    simd: S,
    lhs: Lhs,
    rhs: Rhs<E>,
    depth: usize,
    out: &mut [Lanes],
    out_stride: usize,
) -> usize {
    vectorized!(simd, {
        let mut tile = 0;
        while tile < rhs.tiles {
            let rest = Rhs { data: &rhs.data[tile * rhs.stride..], ..rhs };
            let out = &mut out[tile..];
            if TILES > 1 && rhs.tiles - tile >= TILES {
                microkernel::<S, E, ROWS, TILES>(simd, lhs, rest, depth, out, out_stride);
                tile += TILES;
            } else {
                microkernel::<S, E, ROWS, 1>(simd, lhs, rest, depth, out, out_stride);
                tile += 1;
            }
        }
    });
    ROWS
}

/// Multiplies the first `ROWS` rows by the first `TILES` tiles, with all the sums in registers.
#[inline(always)]
fn microkernel<S: Simd, E: Element, const ROWS: usize, const TILES: usize>(
    simd: S,
    lhs: Lhs,
    rhs: Rhs<E>,
    depth: usize,
    out: &mut [Lanes],
    out_stride: usize,
) {
    assert!((ROWS - 1) * lhs.stride + depth <= lhs.data.len() && (TILES - 1) * rhs.stride + depth <= rhs.data.len());
    let mut sums = [[simd.splat(0.0); TILES]; ROWS];
    for k in 0..depth {
        for tile in 0..TILES {
            // SAFETY: the assertion covers the last `k` of the last tile.
            let stored = unsafe { rhs.data.get_unchecked(tile * rhs.stride + k) };
            simd.prefetch((&raw const *stored).cast::<u8>().wrapping_add(PREFETCH_BYTES));
            let factors = stored.widen(simd);
            for row in 0..ROWS {
                // SAFETY: the assertion covers the last `k` of the last row.
                let x = unsafe { *lhs.data.get_unchecked(row * lhs.stride + k) };
                sums[row][tile] = factors.mul_add(simd.splat(x), sums[row][tile]);
            }
        }
    }
    for row in 0..ROWS {
        for tile in 0..TILES {
            out[row * out_stride + tile] = sums[row][tile].to_array();
        }
    }
}
