//! Binary and ternary tiles times one or two rows. Their tiles are so light that a pass to expand the scales, or a call
//! for each tile, would cost as much as the products. The results have the bits that a panel would give.
//!
//! Signs are not multiplied but looked up. A nibble holds the signs of four columns, so a table of 16 entries has every
//! signed sum of those activations, and one byte shuffle reads it for all 16 rows. To fit bytes without rounding, the
//! tables sum `127 ± x`, one of them its low nibbles and another its high ones.

use super::blocks::{Block, GROUP};
use super::outliers::{Outliers, add_outliers};
use super::products::add_ternary_group;
use super::{Ahead, Input, PREFETCH_BYTES};
use crate::simd::{Bytes, Floats, LANES, Lanes, Quads, Simd, vectorized};
use bytemuck::{Pod, Zeroable, cast, cast_slice};
use half::f16;
use lowbeam_codec::{Levels, Scales, Scheme};

/// What each activation is raised by in the tables.
const BIAS: u8 = 127;

/// The tables of a [`Block`], by the nibble of the signs that indexes them and then by the nibble that they sum.
/// Entry `16i + signs` is for columns `i`, `4 + i`, `8 + i` and `12 + i` of that half of the block.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct SignTables([[Quads; 2]; 2]);

/// For each of an entry's four terms: where it lies among eight `127 + x` followed by the same eight `127 − x`.
const TERMS: [Quads; 4] = {
    let (mut terms, mut at) = ([[0; 64]; 4], 0);
    while at < 4 * 64 {
        let (term, entry) = (at / 64, at % 64);
        terms[term][entry] = (4 * (term % 2) + entry / 16 + if entry >> term & 1 == 1 { 0 } else { 8 }) as u8;
        at += 1;
    }
    terms
};

pub fn tabulate<S: Simd>(s: S, blocks: &[Block], tables: &mut [SignTables]) {
    const ONES: u64 = u64::MAX / 255;
    vectorized!(s, {
        for (block, tables) in blocks.iter().zip(tables) {
            // Eight bytes at a time. Activations lie within ±127, so nothing borrows.
            let mut raised = [[0; 2]; 4];
            for (raised, x) in raised.iter_mut().zip(cast::<_, [u64; 4]>(block.quads)) {
                let plus = (x ^ (128 * ONES)).wrapping_sub(ONES);
                *raised = [plus, (2 * u64::from(BIAS) * ONES).wrapping_sub(plus)];
            }
            let raised = s.load_bytes(&cast(raised));
            let nibbles: [[[u8; 16]; 4]; 2] = cast([raised.field(0, 15).to_array(), raised.field(4, 15).to_array()]);
            for half in 0..2 {
                for (table, nibbles) in tables.0[half].iter_mut().zip(&nibbles) {
                    let mut sum = s.load_bytes(&TERMS[0]).look_up(&nibbles[2 * half]);
                    for term in 1..4 {
                        sum = sum.plus(s.load_bytes(&TERMS[term]).look_up(&nibbles[2 * half + term / 2]));
                    }
                    *table = sum.to_array();
                }
            }
        }
    })
}

/// The layout of a tile that has a kernel here: f16 scales, then codes.
#[derive(Clone, Copy)]
pub struct Narrow {
    /// Otherwise ternary.
    pub signs: bool,
    /// From the number of a group to that of its scale.
    shift: u32,
    groups: usize,
    scale_bytes: usize,
}

impl Narrow {
    pub fn new(scheme: Scheme, cols: usize, scale_bytes: usize) -> Option<Self> {
        let signs = match (scheme.bits, scheme.levels) {
            (1, Levels::Table([-1, 1, ..])) => true,
            (2, Levels::Offset(1)) => false,
            _ => return None,
        };
        let shift = match scheme.scales {
            Scales::Row => usize::BITS - 1,
            Scales::Half { group, min: false } => (usize::from(group) / GROUP).ilog2(),
            _ => return None,
        };
        Some(Self { signs, shift, groups: cols.div_ceil(GROUP), scale_bytes })
    }

    /// For each of the consecutive tiles in `stored`, its product with each row of blocks. `outliers` come with the
    /// number of the first tile.
    pub fn multiply<S: Simd>(
        self,
        s: S,
        stored: &[u8],
        outliers: Option<(&Outliers, usize)>,
        x: Input,
        out: &mut [Lanes],
    ) {
        let kernel = match (self.signs, outliers.is_some()) {
            (true, false) => Self::run::<S, 1, 2, false>,
            (true, true) => Self::run::<S, 1, 2, true>,
            (false, false) => Self::run::<S, 2, 3, false>,
            (false, true) => Self::run::<S, 2, 3, true>,
        };
        kernel(self, s, stored, outliers, x, out)
    }

    /// `LINES` cache lines cover a group with its scale. Outliers are spread over the groups, so that they are worked on
    /// while the codes are on their way from memory.
    fn run<S: Simd, const BITS: usize, const LINES: usize, const OUTLIERS: bool>(
        self,
        s: S,
        stored: &[u8],
        outliers: Option<(&Outliers, usize)>,
        x: Input,
        out: &mut [Lanes],
    ) {
        let Self { shift, groups, scale_bytes, .. } = self;
        let tile_bytes = scale_bytes + groups * BITS * size_of::<Quads>();
        let (pace, rows) = (tile_bytes.div_ceil(groups), x.blocks.len() / groups);
        vectorized!(s, {
            for (t, (tile, out)) in stored.chunks_exact(tile_bytes).zip(out.chunks_exact_mut(rows)).enumerate() {
                let outliers = outliers.filter(|_| OUTLIERS).map_or(&[][..], |(all, first)| all.of(first + t));
                let (scales, codes) = tile.split_at(scale_bytes);
                let scales = cast_slice::<_, [f16; LANES]>(scales);
                let codes = &codes.as_chunks::<64>().0.as_chunks::<BITS>().0[..groups];
                for (row, out) in out.iter_mut().enumerate() {
                    let blocks = &x.blocks[row * groups..][..groups];
                    let tables = if BITS == 1 { &x.tables[row * groups..][..groups] } else { &[] };
                    // The stream is asked for from beyond the scales, which the tile before has asked for.
                    let mut ahead = Ahead { next: tile.as_ptr().wrapping_add(scale_bytes + PREFETCH_BYTES), pace };
                    let floats = if OUTLIERS { &x.floats.data[row * x.floats.stride..] } else { &[] };
                    let (mut shares, mut apart) =
                        (outliers.chunks(outliers.len().div_ceil(groups).max(1)), [0.0; LANES]);
                    let mut total = s.splat(0.0);
                    for g in 0..groups {
                        ahead.advance::<LINES>(s);
                        if OUTLIERS && let Some(share) = shares.next() {
                            add_outliers(s, share, floats, &mut apart);
                        }
                        let scale = s.load_f16(&scales[g >> shift]);
                        total = match codes[g].as_slice().try_into() {
                            Ok(pairs) => add_ternary_group(s, pairs, scale, &blocks[g], total),
                            Err(_) => signed_sums(s, &codes[g][0], &tables[g])
                                .mul_add(scale * s.splat(blocks[g].scale), total),
                        };
                    }
                    *out = (if OUTLIERS { total + s.load(&apart) } else { total }).to_array();
                }
            }
        })
    }
}

/// One group's products, in steps of its block.
#[inline(always)]
fn signed_sums<S: Simd>(s: S, signs: &Quads, SignTables([first, second]): &SignTables) -> S::F {
    let signs = s.load_bytes(signs);
    let (a, b) = (signs.field(0, 15), signs.field(4, 15));
    let low = a.look_up_each(&first[0]).plus(b.look_up_each(&second[0]));
    let high = a.look_up_each(&first[1]).plus(b.look_up_each(&second[1]));
    s.add_nibble_sums(low, high, GROUP as i16 * i16::from(BIAS))
}
