//! Repacks matrices into a [`Layout`].
//!
//! Integer codes and their scales are kept exactly. Floats become f16 with a power of two for each row, which holds f16
//! and bf16 and gives f32 the precision of TF32.

use crate::kernel::Target;
use crate::kernel::layout::{BATCH_BYTES, CHUNK_COLUMNS, Layout, ScaleKind, TILE_ROWS};
use half::{f16, slice::HalfFloatSliceExt};
use lowbeam_codec::{Form, Levels, OpenMatrix, Plane, Row, Scales, Scheme, Term};
use rayon::prelude::*;

pub struct Packed {
    pub layout: Layout,
    pub rows: usize,
    pub cols: usize,
    pub bytes: Vec<u8>,
}

/// `outer · concat(inner · x)`: each inner matrix is padded with zero rows to whole chunks of the outer one.
pub struct LowRank {
    pub inner: Vec<Packed>,
    pub outer: Packed,
}

/// The matrix as one [`Packed`]. Sums of terms that fit no layout, blr among them, are expanded to floats.
pub fn whole(matrix: &OpenMatrix, target: &Target) -> Packed {
    match matrix.form() {
        Form::Plane(plane) => of_plane(&plane, plane.rows(), target),
        Form::Sum(terms) if terms.iter().all(|term| term.inner.is_none() && term.rows.is_some()) => {
            widest(matrix, &terms, target)
        }
        Form::Float(_) | Form::Sum(_) => floats(matrix),
    }
}

/// The two factors of a blr matrix, as sign bits. Its paths lie side by side, so that one product adds them.
pub fn low_rank(matrix: &OpenMatrix, target: &Target) -> Option<LowRank> {
    let Form::Sum(terms) = matrix.form() else { return None };
    let width = terms.first()?.outer.cols().next_multiple_of(CHUNK_COLUMNS);
    let inner = terms.iter().map(|term| Some(of_plane(term.inner.as_ref()?, width, target))).collect::<Option<_>>()?;
    let scheme = Scheme { scales: Scales::Half { group: CHUNK_COLUMNS as u16, min: false }, ..terms[0].outer.scheme() };
    let unpack = |r: usize, row: &mut Row| {
        let (mut codes, mut halves) = (Vec::with_capacity(terms.len() * width), Vec::new());
        for (i, term) in terms.iter().enumerate() {
            term.outer.unpack_row(r, row);
            codes.extend_from_slice(&row.codes);
            codes.resize((i + 1) * width, 0);
            halves.resize((i + 1) * width / CHUNK_COLUMNS, row.halves[0]);
        }
        (row.codes, row.halves) = (codes, halves);
    };
    let rows = matrix.rows();
    Some(LowRank { inner, outer: integers(target, scheme, [rows, rows, terms.len() * width], None, &unpack) })
}

fn of_plane(plane: &Plane, padded_rows: usize, target: &Target) -> Packed {
    let shape = [plane.rows(), padded_rows, plane.cols()];
    integers(target, plane.scheme(), shape, plane.col_factors(), &|r, row| plane.unpack_row(r, row))
}

/// vbit: every row at the widest row's width. Levels and scales are negated, which makes the offset a power of two.
fn widest(matrix: &OpenMatrix, terms: &[Term], target: &Target) -> Packed {
    let mut homes = vec![(0, 0); matrix.rows()];
    for (t, term) in terms.iter().enumerate() {
        term.rows.iter().flatten().enumerate().for_each(|(i, &row)| homes[row as usize] = (t, i));
    }
    let bits = terms.iter().map(|term| term.outer.scheme().bits).max().unwrap_or(8);
    let scheme =
        Scheme { bits, levels: Levels::Offset(1 << (bits - 1)), scales: Scales::Half { group: 32, min: false } };
    integers(target, scheme, [matrix.rows(), matrix.rows(), matrix.cols()], None, &|r, row| {
        let plane = &terms[homes[r].0].outer;
        plane.unpack_row(homes[r].1, row);
        let top = (1 << (bits - 1)) + ((1 << (plane.scheme().bits - 1)) - 1);
        row.codes.iter_mut().for_each(|code| *code = top - *code);
        row.halves.iter_mut().for_each(|scale| *scale = -*scale);
    })
}

/// The power of two that takes `peak` to between 2^(top − 1) and 2^top, within what f32 can undo.
fn lift(peak: f32, top: i32) -> i32 {
    if peak.is_normal() { (top + 126 - (peak.to_bits() >> 23) as i32).clamp(-100, 100) } else { 0 }
}

fn peak(values: impl IntoIterator<Item = f32>) -> f32 {
    f32::from_bits(values.into_iter().map(|x| x.abs().to_bits()).max().unwrap_or(0))
}

/// Calls `fill(scratch, row, chunks of its tile)` for each row, in parallel; it returns the row's header.
fn assemble<T: Default>(
    layout: Layout,
    [rows, padded_rows, cols]: [usize; 3],
    factors: &[f16],
    fill: impl Fn(&mut T, usize, &mut [u8]) -> [f32; 4] + Sync,
) -> Packed {
    let (tiles, tile_bytes) = (padded_rows.div_ceil(TILE_ROWS), cols.div_ceil(CHUNK_COLUMNS) * layout.chunk_bytes());
    let mut bytes = vec![0; 256 * tiles + 2 * factors.len() + tiles * tile_bytes + BATCH_BYTES];
    let (headers, rest) = bytes.split_at_mut(256 * tiles);
    let (stored_factors, chunks) = rest.split_at_mut(2 * factors.len());
    stored_factors.copy_from_slice(bytemuck::cast_slice(factors));
    let each = headers.par_chunks_mut(256).zip(chunks.par_chunks_mut(tile_bytes)).enumerate();
    each.for_each_init(T::default, |scratch, (tile, (headers, chunks))| {
        for (r, header) in (tile * TILE_ROWS..rows).zip(headers.chunks_mut(16)) {
            header.copy_from_slice(bytemuck::bytes_of(&fill(scratch, r, chunks)));
        }
    });
    Packed { layout, rows: padded_rows, cols, bytes }
}

/// Stores the `N` words of one lane's share of a row. A lane loads its words four or two at a time.
fn put_words<const N: usize>(chunk: &mut [u8], row: usize, quarter: usize, words: [u32; N]) {
    let (lane, vector) = (row % 8 * 4 + quarter, if N.is_multiple_of(2) { 4 } else { 2 });
    for (n, word) in (row % TILE_ROWS / 8 * N..).zip(words) {
        chunk[4 * ((n / vector * 32 + lane) * vector + n % vector)..][..4].copy_from_slice(&word.to_le_bytes());
    }
}

fn floats(matrix: &OpenMatrix) -> Packed {
    let (rows, cols) = (matrix.rows(), matrix.cols());
    assemble(Layout::FLOATS, [rows, rows, cols], &[], |(values, halves): &mut (Vec<f32>, Vec<f16>), r, chunks| {
        values.resize(cols.next_multiple_of(32), 0.0);
        halves.resize(values.len(), f16::ZERO);
        matrix.decode_row(r, &mut values[..cols]);
        let factor = 2f32.powi(lift(peak(values.iter().copied()), 15));
        values[..cols].iter_mut().for_each(|x| *x *= factor);
        halves.convert_from_f32_slice(values);
        for (g, group) in halves.as_chunks::<32>().0.iter().enumerate() {
            put_words::<16>(&mut chunks[g / 4 * Layout::FLOATS.chunk_bytes()..], r, g % 4, bytemuck::cast(*group));
        }
        [0.0, 0.0, factor.recip(), 0.0]
    })
}

/// One shift and mask of a word gives two neighbouring columns in its halves or, bytewise, four in its bytes. Codes of
/// 3, 5 and 6 bits have their high bits in words of their own.
fn put_codes<const BITS: usize>(codes: &[u8], row: usize, chunks: &mut [u8], layout: Layout) {
    let low = const { crate::kernel::layout::low_bits(BITS) };
    for (g, group) in codes.as_chunks::<32>().0.iter().enumerate() {
        let words = match layout.bytewise {
            true => join::<BITS, 8>(low, bytemuck::cast::<_, [u32; 8]>(*group)),
            false => join::<BITS, 16>(
                low,
                bytemuck::cast::<_, [[u8; 2]; 16]>(*group).map(|[even, odd]| u32::from(even) | u32::from(odd) << 16),
            ),
        };
        put_words(&mut chunks[g / 4 * layout.chunk_bytes()..], row, g % 4, words);
    }
}

/// Lays `N` words of codes, one in each field of `N` bits, side by side within those fields.
#[inline(always)]
fn join<const BITS: usize, const N: usize>(low: usize, spread: [u32; N]) -> [u32; BITS] {
    let (mut words, high, ones) = ([0; BITS], BITS - low, u32::MAX / ((1 << N) - 1));
    for (i, codes) in spread.into_iter().enumerate() {
        words[i * low / N] |= (codes & (ones * ((1 << low) - 1))) << (i * low % N);
        if high > 0 {
            words[low + i * high / N] |= (codes >> low & (ones * ((1 << high) - 1))) << (i * high % N);
        }
    }
    words
}

fn put_scales(layout: Layout, scales: Scales, row: &Row, r: usize, chunks: &mut [u8]) {
    let ((lane_bytes, quad_bytes), side) = (layout.scale_bytes(), r % TILE_ROWS / 8);
    let span = if let Scales::Half { group, .. } = scales { usize::from(group) } else { 256 };
    for g in 0..row.codes.len() / 32 {
        let (own, quad) = chunks[g / 4 * layout.chunk_bytes() + 256 * layout.bits..].split_at_mut(32 * lane_bytes);
        let (own, quad) = (&mut own[(r % 8 * 4 + g % 4) * lane_bytes..], &mut quad[r % 8 * quad_bytes..]);
        // Signed bytes are stored plus 128.
        let halves = match layout.scales {
            ScaleKind::Floats | ScaleKind::Row => return,
            ScaleKind::Group => own,
            ScaleKind::Wide => quad,
            ScaleKind::Ladder => {
                own[side] = row.subs[g];
                continue;
            }
            ScaleKind::TwoLevel32 => {
                own[side] = row.subs[g] ^ 128;
                if layout.minima {
                    own[2 + side] = row.sub_mins[g];
                }
                quad
            }
            ScaleKind::TwoLevel16 => {
                for half in 0..2 {
                    let sub = row.subs[2 * g + half];
                    own[2 * half + side] =
                        if layout.minima { sub | row.sub_mins[2 * g + half] << 4 } else { sub ^ 128 };
                }
                quad
            }
        };
        halves[2 * side..][..2].copy_from_slice(&row.halves[32 * g / span].to_le_bytes());
        if layout.minima {
            halves[4 + 2 * side..][..2].copy_from_slice(&row.half_mins[32 * g / span].to_le_bytes());
        }
    }
}

/// The first two numbers of a row's header, which raise its scales to just under 2^15, and the factor that undoes that.
fn raise(layout: Layout, scales: Scales, row: &Row) -> (f32, f32, f32) {
    let largest =
        |halves: &[f16]| f16::from_bits(halves.iter().map(|x| x.to_bits() & 0x7FFF).max().unwrap_or(0)).to_f32();
    let minimum = if layout.minima { largest(&row.half_mins) } else { 0.0 };
    let ladder = |low: f32, step: f32| {
        let top = f32::from(row.subs.iter().copied().max().unwrap_or(0));
        let e = lift(low.max(low + top * step).exp2(), 15);
        (low + e as f32, step, 2f32.powi(-e))
    };
    let peak = match scales {
        Scales::Row => return (16384.0, 0.0, row.halves[0].to_f32() / 16384.0),
        Scales::Exponent => return ladder(-128.0, 1.0),
        Scales::Ladder { zero_rung } => {
            let (low, step) = (row.halves[0].to_f32(), row.halves[1].to_f32());
            return ladder(if zero_rung { low - step - 1.0 } else { low }, step);
        }
        Scales::Half { .. } => largest(&row.halves).max(minimum / 256.0),
        Scales::TwoLevel { .. } => {
            (largest(&row.halves) * peak(row.subs.iter().map(|&sub| (sub as i8).into()))).max(minimum / 4.0)
        }
    };
    let factor = 2f32.powi(lift(peak, 15));
    (factor, 0.0, factor.recip())
}

/// `shape` is the rows, the rows with padding, and the columns.
fn integers(
    target: &Target,
    scheme: Scheme,
    shape: [usize; 3],
    factors: Option<Vec<f32>>,
    unpack: &(dyn Fn(usize, &mut Row) + Sync),
) -> Packed {
    let (layout, unit) = Layout::of(scheme, factors.is_some(), target.wgsl.is_some());
    let factor_lift = factors.as_ref().map_or(1.0, |factors| 2f32.powi(lift(peak(factors.iter().copied()), 11)));
    let mut halves = vec![f16::ZERO; factors.as_ref().map_or(0, |_| shape[2].next_multiple_of(CHUNK_COLUMNS))];
    for (c, factor) in factors.iter().flatten().enumerate() {
        let lane_order = c / 128 * 128 + c % 32 / 8 * 32 + c % 128 / 32 * 8 + c % 8;
        halves[if layout.bytewise { c } else { lane_order }] = f16::from_f32(factor * factor_lift);
    }
    let by_bits = [
        put_codes::<1>,
        put_codes::<2>,
        put_codes::<3>,
        put_codes::<4>,
        put_codes::<5>,
        put_codes::<6>,
        put_codes::<8>,
    ];
    let outliers = std::sync::Mutex::new(std::collections::BTreeMap::new());
    let mut packed = assemble(layout, shape, &halves, |row: &mut Row, r, chunks| {
        unpack(r, row);
        by_bits[layout.bits.min(7) - 1](&row.codes, r, chunks, layout);
        put_scales(layout, scheme.scales, row, r, chunks);
        if !row.outliers.is_empty() {
            outliers.lock().expect("no holder panics").insert(r, row.outliers.clone());
        }
        let (a, b, undo) = raise(layout, scheme.scales, row);
        [a, b, undo * 16_777_216.0 * unit / factor_lift, 0.0]
    });

    // Where each row's outliers start, then the (column, amount) pairs.
    let outliers = outliers.into_inner().expect("no holder panics");
    if !outliers.is_empty() {
        packed.layout.outliers = true;
        packed.bytes.truncate(packed.bytes.len() - BATCH_BYTES);
        let mut start = 0;
        for r in 0..shape[1].next_multiple_of(TILE_ROWS) + 2 {
            packed.bytes.extend(u32::to_le_bytes(start));
            start += outliers.get(&r).map_or(0, Vec::len) as u32;
        }
        let entries =
            outliers.values().flatten().flat_map(|(column, amount)| [column.to_le_bytes(), amount.to_le_bytes()]);
        packed.bytes.extend(entries.flatten().chain([0; BATCH_BYTES]));
    }
    packed
}
