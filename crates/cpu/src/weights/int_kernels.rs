//! The GEMV and the GEMM of one tile's integer codes with 8-bit activations.
//!
//! A group's products are summed in integer lanes, which may wrap on the way. They start from minus the zero point
//! times the activations' sum, so they end on the true sum, which fits. That is then scaled and added in f32.

use super::codes::{CodeLayout, CodeTables, StoredGroup, call_specialised, panel_parts};
use super::q8::{GROUP_QUADS, Q8Block, Split, has_halves, is_widened, kernel_split, scales_per_group};
use super::q8::{HALVES, NIBBLES, WHOLE, WIDENED, WIDENED_HALVES};
use crate::prefetch::Prefetcher;
use crate::simd::{Floats, Lanes, Quads, Simd, unrolled, vectorized};

/// The activations of half a block.
type HalfBlock = [[i8; 4]; 4];

/// A tile that is ready for the GEMM.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    /// These are unpacked, and have been through [`Simd::reorder_panel`].
    pub codes: &'a [Quads],
    pub scales: &'a [Lanes],
}

/// Multiplies a tile by one row of activations, straight from the stored codes.
pub fn gemv<S: Simd>(
    simd: S,
    layout: &CodeLayout,
    stored: &[Quads],
    prefetcher: Prefetcher,
    scales: &[Lanes],
    x: &[Q8Block],
) -> Lanes {
    call_specialised!(layout, gemv_kernel::<S>(simd, layout.tables::<S>(), stored, prefetcher, scales, x))
}

/// Multiplies a panel by each row of `x`, with the bits that [`gemv`] would give. Meanwhile it prefetches the tile that
/// follows `stored_tile`.
pub fn gemm<S: Simd>(simd: S, layout: &CodeLayout, panel: Panel, stored_tile: &[u8], x: &[Q8Block], out: &mut [Lanes]) {
    match kernel_split::<S>(layout.activation_format.split) {
        WHOLE => gemm_in_bands::<S, WHOLE>(simd, panel, stored_tile, x, out),
        HALVES => gemm_in_bands::<S, HALVES>(simd, panel, stored_tile, x, out),
        WIDENED if const { !S::WIDE_SUMS } => gemm_in_bands::<S, WIDENED>(simd, panel, stored_tile, x, out),
        WIDENED_HALVES if const { !S::WIDE_SUMS } => {
            gemm_in_bands::<S, WIDENED_HALVES>(simd, panel, stored_tile, x, out)
        }
        _ => gemm_in_bands::<S, NIBBLES>(simd, panel, stored_tile, x, out),
    }
}

/// Completes the result of an asymmetric quantisation: adds each minimum times the sum of the activations under it.
pub fn add_minima<S: Simd>(simd: S, layout: &CodeLayout, minima: &[Lanes], x: &[Q8Block], out: &mut [Lanes]) {
    // A group has one minimum or two, so this serves as both the shift and the mask of a division by their number.
    let shift = if has_halves(layout.activation_format.split) { 1 } else { 0 };
    vectorized!(simd, {
        for (x, out) in x.chunks_exact(minima.len() >> shift).zip(out) {
            let mut sum = simd.load(out);
            for (i, minimum) in minima.iter().enumerate() {
                let activation_sum = x[i >> shift].activation_sums[i & shift];
                sum = simd.load(minimum).mul_add(simd.splat(activation_sum), sum);
            }
            *out = sum.to_array();
        }
    })
}

/// One group of codes, stored or in a panel.
trait CodeGroup<S: Simd> {
    /// Adds the products of one [part](panel_parts) of the codes, over one half of the columns, for each of some rows.
    fn dot<const SPLIT: Split, const ROWS: usize>(
        &self,
        simd: S,
        part: usize,
        half: usize,
        sums: &mut [S::Sums; ROWS],
        x: [&HalfBlock; ROWS],
    );
}

impl<S: Simd, const BITS: usize, const HAS_TABLE: bool> CodeGroup<S> for StoredGroup<'_, BITS, HAS_TABLE> {
    #[inline(always)]
    fn dot<const SPLIT: Split, const ROWS: usize>(
        &self,
        simd: S,
        part: usize,
        half: usize,
        sums: &mut [S::Sums; ROWS],
        x: [&HalfBlock; ROWS],
    ) {
        unrolled!(quad in [0, 1, 2, 3] {
            let codes = self.unpack_quad(simd, part, 4 * half + quad);
            for row in 0..ROWS {
                sums[row] = if const { is_widened(SPLIT) } {
                    simd.dot_widened(sums[row], codes, &x[row][quad])
                } else {
                    simd.dot(sums[row], codes, &x[row][quad])
                };
            }
        });
    }
}

impl<S: Simd> CodeGroup<S> for &[Quads] {
    #[inline(always)]
    fn dot<const SPLIT: Split, const ROWS: usize>(
        &self,
        simd: S,
        part: usize,
        half: usize,
        sums: &mut [S::Sums; ROWS],
        x: [&HalfBlock; ROWS],
    ) {
        let panel = &self.as_chunks().0[2 * part + half];
        if const { !is_widened(SPLIT) } {
            return simd.dot_panel(sums, panel, x);
        }
        unrolled!(quad in [0, 1, 2, 3] {
            let codes = simd.load_bytes(&panel[quad]);
            for row in 0..ROWS {
                sums[row] = simd.dot_widened(sums[row], codes, &x[row][quad]);
            }
        });
    }
}

/// Adds one group's dot products with `ROWS` rows of activations to `totals`. Every integer kernel has these bits.
#[inline(always)]
fn add_group<S: Simd, const SPLIT: Split, const ROWS: usize>(
    simd: S,
    group: impl CodeGroup<S>,
    scales: &[Lanes],
    x: [&Q8Block; ROWS],
    totals: &mut [S::F; ROWS],
) {
    let by_halves = const { has_halves(SPLIT) };
    let by_nibbles = const { panel_parts::<S>(SPLIT) == 2 };
    if const { panel_parts::<S>(SPLIT) == 2 && ROWS == 1 } {
        // One row has registers for both sums, and so need not keep any codes from one pass to the next.
        let block = x[0];
        let mut sums = [[simd.start_sums(&block.initial_sums[0])], [simd.start_sums(&block.initial_sums[1])]];
        unrolled!(half in [0, 1] {
            unrolled!(part in [0, 1] {
                group.dot::<SPLIT, 1>(simd, part, half, &mut sums[part], [&block.quads.as_chunks().0[half]]);
            });
        });
        let sum = simd.finish_sums(sums[0][0], 1) + simd.finish_sums(sums[1][0], 16);
        totals[0] = sum.mul_add(simd.load(&scales[0]) * simd.splat(block.scale), totals[0]);
        return;
    }

    // Each of the split's sums is a pass: there is one for the whole group, one for each half, or one for each nibble.
    let mut low_nibble_sums = [simd.splat(0.0); ROWS];
    unrolled!(pass in [0, 1] {
        if pass == 0 || by_halves || by_nibbles {
            let part = if by_nibbles { pass } else { 0 };
            let mut sums = [simd.start_sums(&[0; 2]); ROWS];
            for row in 0..ROWS {
                sums[row] = simd.start_sums(&x[row].initial_sums[pass]);
            }
            unrolled!(half in [0, 1] {
                if !by_halves || half == pass {
                    let mut half_blocks = [&[[0; 4]; 4]; ROWS];
                    for row in 0..ROWS {
                        half_blocks[row] = &x[row].quads.as_chunks().0[half];
                    }
                    group.dot::<SPLIT, ROWS>(simd, part, half, &mut sums, half_blocks);
                }
            });
            let scale = simd.load(&scales[if by_halves { pass } else { 0 }]);
            for row in 0..ROWS {
                let sum = if const { is_widened(SPLIT) } {
                    simd.finish_widened_sums(sums[row])
                } else {
                    simd.finish_sums(sums[row], if part == 1 { 16 } else { 1 })
                };
                if by_nibbles && pass == 0 {
                    low_nibble_sums[row] = sum;
                } else {
                    // Both nibbles' sums are whole numbers, so together they are exactly the sum of whole bytes.
                    let sum = if by_nibbles { low_nibble_sums[row] + sum } else { sum };
                    totals[row] = sum.mul_add(scale * simd.splat(x[row].scale), totals[row]);
                }
            }
        }
    });
}

/// `total` plus one ternary group's dot products with one row.
#[inline(always)]
pub fn add_ternary_group<S: Simd>(simd: S, codes: &[Quads; 2], scale: S::F, x: &Q8Block, total: S::F) -> S::F {
    let group = StoredGroup::<2, false> { vectors: codes, tables: &[[0; 16]; 2] };
    let mut totals = [total];
    add_group::<S, WHOLE, 1>(simd, group, &[scale.to_array()], [x], &mut totals);
    totals[0]
}

/// `total` plus the dot products with one row of a group of a panel, which has not been reordered.
#[inline(always)]
pub fn add_widened_group<S: Simd>(
    simd: S,
    codes: &[Quads; GROUP_QUADS],
    scale: &Lanes,
    x: &Q8Block,
    total: S::F,
) -> S::F {
    let mut totals = [total];
    add_group::<S, WIDENED, 1>(simd, &codes[..], std::slice::from_ref(scale), [x], &mut totals);
    totals[0]
}

fn gemv_kernel<S: Simd, const BITS: usize, const HAS_TABLE: bool, const SPLIT: Split>(
    simd: S,
    tables: CodeTables,
    stored: &[Quads],
    prefetcher: Prefetcher,
    scales: &[Lanes],
    x: &[Q8Block],
) -> Lanes {
    vectorized!(simd, {
        let mut total = [simd.splat(0.0)];
        // A copy inside the block stays in registers.
        let mut prefetcher = prefetcher;
        let weights = stored.as_chunks().0.iter().zip(scales.chunks_exact(scales_per_group(SPLIT)));
        for ((vectors, scales), block) in weights.zip(x) {
            let group = StoredGroup::<BITS, HAS_TABLE> { vectors, tables: &tables };
            prefetcher.advance::<BITS>(simd);
            add_group::<S, SPLIT, 1>(simd, group, scales, [block], &mut total);
        }
        total[0].to_array()
    })
}

/// Cuts the rows into *bands* of 8, 4, 2 or 1, each of which has its sums in registers for one sweep of the panel.
fn gemm_in_bands<S: Simd, const SPLIT: Split>(
    simd: S,
    panel: Panel,
    stored_tile: &[u8],
    mut x: &[Q8Block],
    mut out: &mut [Lanes],
) {
    // Prefetching slows a band a little, so the first 8 to 15 rows do all of it.
    let groups = x.len() / out.len();
    let later_rows = out.len().saturating_sub(8) / 8 * 8;
    let first_rows = out.len() - later_rows;
    let widest_band = if S::MANY_REGISTERS { 8 } else { 4 };
    let first_bands = first_rows / widest_band + (first_rows % widest_band).count_ones() as usize;
    let pace = stored_tile.len().div_ceil(first_bands * groups);
    let mut prefetcher = Prefetcher { next: stored_tile.as_ptr_range().end, pace };

    // Takes as many bands of one size off the front of `x` and `out` as there are before the rows to leave.
    macro_rules! run_bands {
        (rows: $rows:literal, prefetch: $prefetch:literal, leave: $leave:expr) => {
            let row_count = (out.len() - $leave) / $rows * $rows;
            let results = out.split_off_mut(..row_count).unwrap_or_default();
            let blocks = x.split_off(..row_count * groups).unwrap_or_default();
            if row_count > 0 {
                gemm_kernel::<S, SPLIT, $rows, $prefetch>(
                    simd,
                    panel,
                    &mut prefetcher,
                    blocks,
                    results.as_chunks_mut().0,
                );
            }
        };
    }
    if S::MANY_REGISTERS {
        run_bands!(rows: 8, prefetch: true, leave: later_rows);
    }
    run_bands!(rows: 4, prefetch: true, leave: later_rows);
    run_bands!(rows: 2, prefetch: true, leave: later_rows);
    run_bands!(rows: 1, prefetch: true, leave: later_rows);
    if S::MANY_REGISTERS {
        run_bands!(rows: 8, prefetch: false, leave: 0);
    } else {
        run_bands!(rows: 4, prefetch: false, leave: 0);
    }
}

/// Multiplies a panel by bands of `ROWS` rows.
fn gemm_kernel<S: Simd, const SPLIT: Split, const ROWS: usize, const PREFETCH: bool>(
    simd: S,
    Panel { codes, scales }: Panel,
    tile_prefetcher: &mut Prefetcher,
    x: &[Q8Block],
    out: &mut [[Lanes; ROWS]],
) {
    vectorized!(simd, {
        let groups = scales.len() / scales_per_group(SPLIT);
        // A copy inside the block stays in registers.
        let mut prefetcher = *tile_prefetcher;
        for (x, out) in x.chunks_exact(ROWS * groups).zip(out) {
            let mut totals = [simd.splat(0.0); ROWS];
            let code_groups = codes.chunks_exact(GROUP_QUADS * panel_parts::<S>(SPLIT));
            let weights = code_groups.zip(scales.chunks_exact(scales_per_group(SPLIT)));
            for (group, (codes, scales)) in weights.enumerate() {
                // SAFETY: `x` has `ROWS · groups` blocks, and the scales end at `group = groups`.
                let blocks = std::array::from_fn(|row| unsafe { x.get_unchecked(row * groups + group) });
                if PREFETCH {
                    prefetcher.advance_any_pace(simd);
                }
                add_group::<S, SPLIT, ROWS>(simd, codes, scales, blocks, &mut totals);
            }
            for row in 0..ROWS {
                out[row] = totals[row].to_array();
            }
        }
        *tile_prefetcher = prefetcher;
    })
}
