//! Matmuls in 16-bit integers, for vision towers. With AVX2 they take about half the time of those in f32.
//!
//! A run of numbers is scaled so that its Euclidean length is fixed, and then rounded. A dot product is at most the
//! product of two such lengths, so it fits an i32, whatever the numbers. The rounding errors are about those of f16.

use crate::gemm::{Element, Lhs, Rhs};
use crate::math::QuantScale;
use crate::simd::{Floats, LANES, Lanes, Pair, Pairs, Simd, vectorized};
use bytemuck::{cast_slice, cast_slice_mut};

/// The rows of a microkernel. Their sums, the weights and a product then fill AVX2's registers.
pub const ROWS: usize = 5;
/// The length to which both sides of a matmul may be scaled. No level then overflows an i16.
pub const FULL_LENGTH: f32 = 32_000.0;
/// The most depth of [`gemm`].
pub const MAX_DEPTH: usize = 128;

/// The scale that takes the Euclidean length of `x` to `length`.
#[inline(always)]
pub fn scale_of<S: Simd>(simd: S, x: &[f32], length: f32) -> QuantScale {
    let (whole, rest) = x.as_chunks::<LANES>();
    let mut squares = simd.splat(0.0);
    for chunk in whole {
        squares = simd.load(chunk).mul_add(simd.load(chunk), squares);
    }
    let rest_squares: f32 = rest.iter().map(|number| number * number).sum();
    QuantScale::new((squares.reduce_sum() + rest_squares).sqrt(), length)
}

/// Rounds `x · factor` to levels, with zeros up to a whole vector.
#[inline(always)]
pub fn round<S: Simd>(simd: S, x: &[f32], factor: f32, levels: &mut [[i16; LANES]]) {
    let (whole, rest) = x.as_chunks::<LANES>();
    for (levels, chunk) in levels.iter_mut().zip(whole) {
        *levels = (simd.load(chunk) * simd.splat(factor)).to_i16();
    }
    if !rest.is_empty() {
        levels[whole.len()] = (simd.load_partial(rest) * simd.splat(factor)).to_i16();
    }
}

/// The vectors of scratch memory that [`gemm`] needs.
pub fn scratch_len(tiles: usize, depth: usize) -> usize {
    tiles * depth.div_ceil(2)
}

/// Does as [`gemm::gemm`](crate::gemm::gemm) for a right operand of 16-bit integers, such as keys or values.
pub fn gemm<S: Simd, E: Element>(
    simd: S,
    lhs: Lhs,
    rhs: Rhs<E>,
    depth: usize,
    scratch: &mut [Lanes],
    (out, out_stride): (&mut [Lanes], usize),
) {
    let pairs = depth.div_ceil(2);
    let stored: &[[i16; LANES]] = cast_slice(rhs.data);
    let paired: &mut [Pairs] = cast_slice_mut(&mut scratch[..rhs.tiles * pairs]);
    // Each of the right operand's levels may be as large as an i16 is, so the left gets what remains of an i32.
    let length = FULL_LENGTH.min(2.0 * FULL_LENGTH / (depth as f32).sqrt());
    vectorized!(simd, {
        for tile in 0..rhs.tiles {
            let columns = &stored[tile * rhs.stride..][..depth];
            let (whole, rest) = columns.as_chunks::<2>();
            let paired = &mut paired[tile * pairs..];
            for (paired, [first, second]) in paired.iter_mut().zip(whole) {
                *paired = simd.pair_up(first, second);
            }
            if let [last] = rest {
                paired[whole.len()] = simd.pair_up(last, &[0; LANES]);
            }
        }
        let mut levels = [[[0; LANES]; MAX_DEPTH / LANES]; ROWS];
        let mut scales = [0.0; ROWS];
        let mut factors = [0.0; ROWS];
        for first_row in (0..lhs.rows).step_by(ROWS) {
            let rows = ROWS.min(lhs.rows - first_row);
            // All scales come first, so that their square roots and divisions overlap.
            for row in 0..rows {
                let QuantScale { scale, inverse } = scale_of(simd, lhs.row(first_row + row, depth), length);
                scales[row] = scale;
                factors[row] = inverse;
            }
            for row in 0..rows {
                round(simd, lhs.row(first_row + row, depth), factors[row], &mut levels[row]);
            }
            let mut x: [&[Pair]; ROWS] = [&[]; ROWS];
            for row in 0..ROWS {
                x[row] = cast_slice(&levels[row]);
            }
            for tile in 0..rhs.tiles {
                let sums = simd.dot_pairs(x, &paired[tile * pairs..][..pairs]);
                for row in 0..ROWS {
                    if row < rows {
                        out[(first_row + row) * out_stride + tile] = (sums[row] * simd.splat(scales[row])).to_array();
                    }
                }
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Isa, gemm, with_simd};

    #[test]
    fn it_agrees_with_the_f32_gemm_even_where_the_sums_are_largest() {
        const TILES: usize = 2;
        for isa in Isa::available() {
            for (rows, depth) in [(1, 1), (5, 37), (7, 64), (11, MAX_DEPTH)] {
                // In the first row and the first tile, all products are as large as they can be, and of one sign.
                let x: Vec<f32> = (0..rows * depth).map(|i| if i < depth { -3.0 } else { (i as f32).sin() }).collect();
                let level = |k: usize, lane: usize| if k < depth { i16::MIN } else { (k * 7919 + lane * 4099) as i16 };
                let stored: Vec<[i16; LANES]> =
                    (0..TILES * depth).map(|k| std::array::from_fn(|lane| level(k, lane))).collect();
                let lhs = Lhs { data: &x, stride: depth, rows };
                let rhs = Rhs { data: &stored, stride: depth, tiles: TILES };
                let mut scratch = vec![[0.0; LANES]; scratch_len(TILES, depth)];
                let mut found = vec![[0.0; LANES]; rows * TILES];
                let mut expected = found.clone();
                with_simd!(isa, simd => {
                    gemm(simd, lhs, rhs, depth, &mut scratch, (&mut found, TILES));
                    gemm::gemm(simd, lhs, rhs, depth, &mut expected, TILES);
                });
                for (found, expected) in found.as_flattened().iter().zip(expected.as_flattened()) {
                    let allowed = 1e-3 * (expected.abs() + 32_768.0 * (depth as f32).sqrt());
                    assert!((found - expected).abs() < allowed, "{isa}, depth {depth}: {found} is not {expected}");
                }
            }
        }
    }
}
