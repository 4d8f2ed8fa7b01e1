//! Writes one row's codes and scales into the chunks of its tile. `layout.rs` says which lane reads what.

use crate::kernel::layout::{CHUNK_COLUMNS, LANE_COLUMNS, Layout, QUAD_LANES, ScaleKind, TILE_ROWS, low_bits};
use crate::kernel::schedule::WARP_THREADS;
use lowbeam_codec::{Row, Scales};

const QUADS: usize = WARP_THREADS / QUAD_LANES;
/// The columns that share an f16 scale in a K-quant or an IQ type.
const SUPER_BLOCK_COLUMNS: usize = 256;

/// Where one group of one row lies among the chunks of its tile.
pub struct Share {
    /// The offset of its chunk in bytes.
    pub chunk_start: usize,
    pub lane: usize,
    /// Which of the lane's two rows it belongs to: 0 or 1.
    pub lane_row: usize,
}

impl Share {
    #[inline]
    pub fn of(row_index: usize, group_index: usize, layout: &Layout) -> Self {
        Self {
            chunk_start: group_index / QUAD_LANES * layout.chunk_bytes(),
            lane: row_index % QUADS * QUAD_LANES + group_index % QUAD_LANES,
            lane_row: row_index % TILE_ROWS / QUADS,
        }
    }

    /// Stores the group's `WORDS` words of codes. A lane loads the words of its two rows in vectors of four or two, and
    /// the lanes' vectors are interleaved so that a warp's loads are coalesced.
    #[inline]
    pub fn write_words<const WORDS: usize>(&self, chunks: &mut [u8], words: [u32; WORDS]) {
        let vector_words = if WORDS.is_multiple_of(2) { 4 } else { 2 };
        for (lane_word, word) in (self.lane_row * WORDS..).zip(words) {
            let vector = lane_word / vector_words * WARP_THREADS + self.lane;
            let offset = self.chunk_start + 4 * (vector * vector_words + lane_word % vector_words);
            chunks[offset..][..4].copy_from_slice(&word.to_le_bytes());
        }
    }

    /// The bytes from its lane's own scales on, and those from the scales that it shares on.
    #[inline]
    fn scales<'a>(&self, chunks: &'a mut [u8], layout: &Layout) -> (&'a mut [u8], &'a mut [u8]) {
        let (lane_bytes, quad_bytes) = layout.scale_bytes();
        let scales = &mut chunks[self.chunk_start + layout.code_bytes()..];
        let (lanes, quads) = scales.split_at_mut(WARP_THREADS * lane_bytes);
        let first_sharing_lane = self.lane - self.lane % layout.sharing_lanes();
        (&mut lanes[self.lane * lane_bytes..], &mut quads[first_sharing_lane * quad_bytes / QUAD_LANES..])
    }

    /// The offset of its zero point.
    #[inline]
    fn zero_point_offset(&self, layout: &Layout) -> usize {
        let start = self.chunk_start + layout.chunk_bytes() - layout.zero_point_bytes();
        start + self.lane / layout.sharing_lanes() * 2 + self.lane_row
    }
}

/// Writes a row's codes, which come a byte each.
pub fn write_codes(layout: &Layout, codes: &[u8], row_index: usize, chunks: &mut [u8]) {
    let write = match layout.bits {
        1 => write_codes_of::<1>,
        2 => write_codes_of::<2>,
        3 => write_codes_of::<3>,
        4 => write_codes_of::<4>,
        5 => write_codes_of::<5>,
        6 => write_codes_of::<6>,
        8 => write_codes_of::<8>,
        bits => unreachable!("`Layout::of` refuses codes of {bits} bits"),
    };
    write(layout, codes, row_index, chunks);
}

/// Orders the codes so that one shift and mask of a word gives two neighbouring columns in its halves or, in a bytewise
/// layout, four in its bytes.
fn write_codes_of<const BITS: usize>(layout: &Layout, codes: &[u8], row_index: usize, chunks: &mut [u8]) {
    for (group_index, group) in codes.as_chunks::<LANE_COLUMNS>().0.iter().enumerate() {
        let words = if layout.bytewise {
            compress::<BITS, 8>(bytemuck::cast(*group))
        } else {
            let pairs: [[u8; 2]; 16] = bytemuck::cast(*group);
            compress::<BITS, 16>(pairs.map(|[even, odd]| u32::from(even) | u32::from(odd) << 16))
        };
        Share::of(row_index, group_index, layout).write_words(chunks, words);
    }
}

/// Compresses a group's codes into `BITS` words. They come as `FIELD` words, with one code in each field of `FIELD`
/// bits. Each code stays in its field, where those of successive words are laid side by side. The codes' high bits, if
/// they have any, follow in words of their own.
#[inline(always)]
fn compress<const BITS: usize, const FIELD: usize>(spread: [u32; FIELD]) -> [u32; BITS] {
    let low = const { low_bits(BITS) };
    let high = BITS - low;
    let one_in_each_field = u32::MAX / ((1 << FIELD) - 1);
    let mask = |bits: usize| one_in_each_field * ((1 << bits) - 1);

    let mut words = [0; BITS];
    for (index, codes) in spread.into_iter().enumerate() {
        words[index * low / FIELD] |= (codes & mask(low)) << (index * low % FIELD);
        if high > 0 {
            words[low + index * high / FIELD] |= (codes >> low & mask(high)) << (index * high % FIELD);
        }
    }
    words
}

/// Writes a row's scales, mins and zero points, apart from what its header or a grid's strings hold. Those of a lane's
/// two rows alternate, and signed bytes are stored plus 128.
pub fn write_scales(layout: &Layout, scales: Scales, row: &Row, row_index: usize, chunks: &mut [u8]) {
    let columns_per_f16 = match scales {
        Scales::Half { group, .. } | Scales::ZeroPoint { group } => group.into(),
        _ => SUPER_BLOCK_COLUMNS,
    };
    for group_index in 0..row.codes.len() / LANE_COLUMNS {
        let share = Share::of(row_index, group_index, layout);
        let lane_row = share.lane_row;
        let index = group_index * LANE_COLUMNS / columns_per_f16;
        if layout.has_zero_point {
            chunks[share.zero_point_offset(layout)] = row.sub_mins[index];
        }
        let (own, shared) = share.scales(chunks, layout);
        let write_f16s = |place: &mut [u8]| {
            place[2 * lane_row..][..2].copy_from_slice(&row.halves[index].to_le_bytes());
            if layout.has_min {
                place[4 + 2 * lane_row..][..2].copy_from_slice(&row.half_mins[index].to_le_bytes());
            }
        };
        match layout.scales {
            ScaleKind::Floats | ScaleKind::Row => return,
            ScaleKind::Group => write_f16s(own),
            ScaleKind::Group64 | ScaleKind::Wide | ScaleKind::OddSteps32 | ScaleKind::OddSteps16 => write_f16s(shared),
            ScaleKind::E4m3 => {
                for half in 0..2 {
                    own[2 * half + lane_row] = row.subs[2 * group_index + half];
                }
            }
            ScaleKind::Ladder => own[lane_row] = row.subs[group_index],
            ScaleKind::TwoLevel32 => {
                own[lane_row] = row.subs[group_index] ^ 128;
                if layout.has_min {
                    own[2 + lane_row] = row.sub_mins[group_index];
                }
                write_f16s(shared);
            }
            ScaleKind::TwoLevel16 => {
                for half in 0..2 {
                    let block = 2 * group_index + half;
                    own[2 * half + lane_row] =
                        if layout.has_min { row.subs[block] | row.sub_mins[block] << 4 } else { row.subs[block] ^ 128 };
                }
                write_f16s(shared);
            }
        }
    }
}

/// The index at which a column's factor is stored. CUDA's lanes each read 8 of their group's at a time, side by side.
pub fn column_factor_index(layout: &Layout, column: usize) -> usize {
    if layout.bytewise {
        return column;
    }
    let chunk_start = column / CHUNK_COLUMNS * CHUNK_COLUMNS;
    let quad_lane = column % CHUNK_COLUMNS / LANE_COLUMNS;
    let load = column % LANE_COLUMNS / 8;
    chunk_start + (load * QUAD_LANES + quad_lane) * 8 + column % 8
}
