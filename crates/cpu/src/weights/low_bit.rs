//! The GEMV of binary and ternary weights, for one or two rows of activations.
//!
//! Their tiles are so light that a pass to expand the scales, or a call for each tile, would cost as much as the dot
//! products. So this kernel reads the f16 scales in place, and takes many tiles. It gives the bits of the general GEMM.

use super::int_kernels::add_ternary_group;
use super::operands::MatmulInput;
use super::outliers::{Outliers, add_outliers};
use super::q8::GROUP;
use super::sign_tables::dot_signs;
use crate::prefetch::{PREFETCH_BYTES, Prefetcher};
use crate::simd::{Floats, LANES, Lanes, Quads, Simd, vectorized};
use bytemuck::cast_slice;
use half::f16;
use lowbeam_codec::{Levels, Scales, Scheme};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LowBitKind {
    /// The levels are −1 and 1.
    Binary,
    /// The levels are −1, 0 and 1.
    Ternary,
}

/// The kernel's view of a tile, which has f16 scales and then codes.
#[derive(Clone, Copy)]
pub struct LowBitGemv {
    pub kind: LowBitKind,
    /// Shifting the index of a group by this gives that of its scale.
    scale_shift: u32,
    groups: usize,
    /// The bytes of a tile's scales.
    scale_bytes: usize,
}

/// The outliers of some consecutive tiles.
#[derive(Clone, Copy)]
pub struct TileOutliers<'a> {
    pub all: &'a Outliers,
    pub first_tile: usize,
}

impl LowBitGemv {
    /// The kernel for a scheme, if it suits that.
    pub fn new(scheme: Scheme, cols: usize, scale_bytes: usize) -> Option<Self> {
        let kind = match (scheme.bits, scheme.levels) {
            (1, Levels::Table([-1, 1, ..])) => LowBitKind::Binary,
            (2, Levels::Offset(1)) => LowBitKind::Ternary,
            _ => return None,
        };
        let scale_shift = match scheme.scales {
            // This takes every group to scale 0.
            Scales::Row => usize::BITS - 1,
            Scales::Half { group, min: false } if group.is_power_of_two() => {
                (usize::from(group) / GROUP).checked_ilog2()?
            }
            _ => return None,
        };
        Some(Self { kind, scale_shift, groups: cols.div_ceil(GROUP), scale_bytes })
    }

    /// Multiplies the consecutive tiles in `stored` by each row of blocks. `out` is `[tile][row]`.
    pub fn multiply<S: Simd>(
        self,
        simd: S,
        stored: &[u8],
        outliers: Option<TileOutliers>,
        x: MatmulInput,
        out: &mut [Lanes],
    ) {
        let kernel = match (self.kind, outliers) {
            (LowBitKind::Binary, None) => Self::kernel::<S, 1, 2, false>,
            (LowBitKind::Binary, Some(_)) => Self::kernel::<S, 1, 2, true>,
            (LowBitKind::Ternary, None) => Self::kernel::<S, 2, 3, false>,
            (LowBitKind::Ternary, Some(_)) => Self::kernel::<S, 2, 3, true>,
        };
        kernel(self, simd, stored, outliers, x, out)
    }

    /// `LINES` cache lines cover a group with its scale. A tile's outliers are spread over its groups, so that they are
    /// worked on while the codes are on their way from memory.
    fn kernel<S: Simd, const BITS: usize, const LINES: usize, const HAS_OUTLIERS: bool>(
        self,
        simd: S,
        stored: &[u8],
        outliers: Option<TileOutliers>,
        x: MatmulInput,
        out: &mut [Lanes],
    ) {
        let Self { scale_shift, groups, scale_bytes, .. } = self;
        let tile_bytes = scale_bytes + groups * BITS * size_of::<Quads>();
        let pace = tile_bytes.div_ceil(groups);
        let rows = x.blocks.len() / groups;
        vectorized!(simd, {
            for (index, (tile, out)) in stored.chunks_exact(tile_bytes).zip(out.chunks_exact_mut(rows)).enumerate() {
                let outliers = match outliers {
                    Some(TileOutliers { all, first_tile }) if HAS_OUTLIERS => all.in_tile(first_tile + index),
                    _ => &[],
                };
                let (scales, codes) = tile.split_at(scale_bytes);
                let scales = cast_slice::<_, [f16; LANES]>(scales);
                let codes: &[[Quads; BITS]] = &codes.as_chunks().0.as_chunks().0[..groups];
                for (row, out) in out.iter_mut().enumerate() {
                    let blocks = &x.blocks[row * groups..][..groups];
                    let sign_tables = if BITS == 1 { &x.sign_tables[row * groups..][..groups] } else { &[] };
                    // Prefetching starts beyond the scales, which the tile before has covered.
                    let mut prefetcher =
                        Prefetcher { next: tile.as_ptr().wrapping_add(scale_bytes + PREFETCH_BYTES), pace };
                    let floats = if HAS_OUTLIERS { &x.floats.data[row * x.floats.stride..] } else { &[] };
                    let mut outlier_shares = outliers.chunks(outliers.len().div_ceil(groups).max(1));
                    let mut outlier_sums = [0.0; LANES];
                    let mut total = simd.splat(0.0);
                    for group in 0..groups {
                        prefetcher.advance::<LINES>(simd);
                        if HAS_OUTLIERS && let Some(share) = outlier_shares.next() {
                            add_outliers(simd, share, floats, &mut outlier_sums);
                        }
                        let scale = simd.load_f16(&scales[group >> scale_shift]);
                        // This is decided at compile time: a ternary group has two vectors, and a binary one has one.
                        if let Ok(ternary_codes) = codes[group].as_slice().try_into() {
                            total = add_ternary_group(simd, ternary_codes, scale, &blocks[group], total);
                        } else {
                            let sums = dot_signs(simd, &codes[group][0], &sign_tables[group]);
                            total = sums.mul_add(scale * simd.splat(blocks[group].scale), total);
                        }
                    }
                    if HAS_OUTLIERS {
                        total = total + simd.load(&outlier_sums);
                    }
                    *out = total.to_array();
                }
            }
        })
    }
}
