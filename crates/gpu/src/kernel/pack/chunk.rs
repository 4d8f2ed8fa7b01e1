//! Writes one row's codes and scales into the chunks of its tile. `layout.rs` says which lane reads what.

use crate::kernel::layout::{CHUNK_COLUMNS, LANE_COLUMNS, Layout, QUAD_LANES, QUADS, ScaleKind, TILE_ROWS, low_bits};
use crate::kernel::schedule::WARP_THREADS;
use lowbeam_codec::{Row, Scales};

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
}

/// The index among a chunk's words of one of a lane's `words`, if those lie in planes of four, two and one.
#[inline]
pub fn lane_word_index(words: usize, word: usize, lane: usize) -> usize {
    let (plane_start, plane_words) = match word {
        _ if word < words & !3 => (word & !3, 4),
        _ if word < words & !1 => (words & !3, 2),
        _ => (words & !1, 1),
    };
    WARP_THREADS * plane_start + lane * plane_words + word - plane_start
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
    if layout.bytewise {
        write_groups(layout, codes, row_index, chunks, compress::<BITS, 8>);
    } else {
        write_groups(layout, codes, row_index, chunks, compress::<BITS, 16>);
    }
}

#[inline(always)]
fn write_groups<const WORDS: usize>(
    layout: &Layout,
    codes: &[u8],
    row_index: usize,
    chunks: &mut [u8],
    words_of: impl Fn(&[u8; LANE_COLUMNS]) -> [u32; WORDS],
) {
    let first = Share::of(row_index, 0, layout);
    let groups = codes.as_chunks::<LANE_COLUMNS>().0;
    for (chunk, groups) in chunks.chunks_exact_mut(layout.chunk_bytes()).zip(groups.chunks(QUAD_LANES)) {
        for (lane, group) in (first.lane..).zip(groups) {
            Share { lane, ..first }.write_words(chunk, words_of(group));
        }
    }
}

/// Compresses a group's codes into `BITS` words, each of which has fields of `FIELD` bits. The codes are dealt to the
/// fields in turn, and fill one word after another. Their high bits, if they have any, follow in words of their own.
#[inline(always)]
fn compress<const BITS: usize, const FIELD: usize>(group: &[u8; LANE_COLUMNS]) -> [u32; BITS] {
    let mut words = [0; BITS];
    if BITS == 8 {
        for (word, &four) in words.iter_mut().zip(group.as_chunks().0) {
            let four = u32::from_le_bytes(four);
            let middle_swapped = four & 0xff00_00ff | four >> 8 & 0xff00 | four << 8 & 0xff_0000;
            *word = if FIELD == 8 { four } else { middle_swapped };
        }
        return words;
    }
    let low = const { low_bits(BITS) };
    let high = BITS - low;
    for (index, &octet) in group.as_chunks().0.iter().enumerate() {
        let octet = u64::from_le_bytes(octet);
        words[index * low / 4] |= deal_octet::<FIELD>(octet, low) << (index * low % 4 * FIELD / 4);
        if high > 0 {
            words[low + index * high / 4] |= deal_octet::<FIELD>(octet >> low, high) << (index * high % 4 * FIELD / 4);
        }
    }
    words
}

/// Deals the low `bits` of each of eight bytes to the fields of a word in turn. `bits` is at most 4.
#[inline(always)]
fn deal_octet<const FIELD: usize>(octet: u64, bits: usize) -> u32 {
    let mask = (1 << bits) - 1;
    if FIELD == 8 {
        let codes = octet & (mask * 0x0101_0101_0101_0101);
        return (codes | codes >> (32 - bits)) as u32;
    }
    // The product has a copy of each second byte at the right place in its top 16 bits. No two copies overlap.
    let gather = 1 << 48 | 1 << (32 + bits) | 1 << (16 + 2 * bits) | 1 << (3 * bits);
    let every_second = |bytes: u64| ((bytes & (mask * 0x0001_0001_0001_0001)).wrapping_mul(gather) >> 48) as u32;
    every_second(octet) | every_second(octet >> 8) << 16
}

/// A part of each chunk that has an entry for each lane, or for each few neighbouring lanes.
#[derive(Clone, Copy)]
struct Entries {
    /// The offset of the first within a chunk.
    start: usize,
    /// The bytes of each.
    bytes: usize,
    /// The lanes that share one.
    lanes: usize,
}

/// One row's view of the chunks of its tile.
struct RowChunks<'a> {
    chunks: &'a mut [u8],
    chunk_bytes: usize,
    quad: usize,
    groups: usize,
}

impl RowChunks<'_> {
    /// Calls `write` for each entry that the row has, with the index of its first group and the bytes from it on.
    #[inline(always)]
    fn for_each(&mut self, entries: Entries, write: impl Fn(usize, &mut [u8])) {
        let quad_entries = QUAD_LANES / entries.lanes;
        for entry in 0..quad_entries {
            let offset = entries.start + (self.quad * quad_entries + entry) * entries.bytes;
            let group_indices = (entry * entries.lanes..self.groups).step_by(QUAD_LANES);
            for (group_index, chunk) in group_indices.zip(self.chunks.chunks_mut(self.chunk_bytes)) {
                write(group_index, &mut chunk[offset..]);
            }
        }
    }
}

/// Writes a row's scales, mins and zero points, apart from what its header or a grid's strings hold. Those of a lane's
/// two rows alternate, and signed bytes are stored plus 128.
pub fn write_scales(layout: &Layout, scales: Scales, row: &Row, row_index: usize, chunks: &mut [u8]) {
    let Row { halves, half_mins, subs, sub_mins, .. } = row;
    let Share { lane, lane_row, .. } = Share::of(row_index, 0, layout);
    let chunk_bytes = layout.chunk_bytes();
    let mut chunks = RowChunks { chunks, chunk_bytes, quad: lane / QUAD_LANES, groups: row.codes.len() / LANE_COLUMNS };

    let (lane_bytes, quad_bytes) = layout.scale_bytes();
    let lanes = layout.sharing_lanes();
    let own = Entries { start: layout.code_bytes(), bytes: lane_bytes, lanes: 1 };
    let shared =
        Entries { start: own.start + WARP_THREADS * lane_bytes, bytes: quad_bytes * lanes / QUAD_LANES, lanes };
    let groups_per_f16 = match scales {
        Scales::Half { group, .. } | Scales::ZeroPoint { group } => usize::from(group) / LANE_COLUMNS,
        _ => SUPER_BLOCK_COLUMNS / LANE_COLUMNS,
    };
    let has_min = layout.has_min;
    let write_f16s = |index: usize, entry: &mut [u8]| {
        entry[2 * lane_row..][..2].copy_from_slice(&halves[index].to_le_bytes());
        if has_min {
            entry[4 + 2 * lane_row..][..2].copy_from_slice(&half_mins[index].to_le_bytes());
        }
    };

    match layout.scales {
        ScaleKind::Group => chunks.for_each(own, write_f16s),
        ScaleKind::Ladder => chunks.for_each(own, |group, entry| entry[lane_row] = subs[group]),
        ScaleKind::E4m3 => chunks.for_each(own, |group, entry| {
            for half in 0..2 {
                entry[2 * half + lane_row] = subs[2 * group + half];
            }
        }),
        ScaleKind::TwoLevel32 => chunks.for_each(own, |group, entry| {
            entry[lane_row] = subs[group] ^ 128;
            if has_min {
                entry[2 + lane_row] = sub_mins[group];
            }
        }),
        ScaleKind::TwoLevel16 => chunks.for_each(own, |group, entry| {
            for half in 0..2 {
                let block = 2 * group + half;
                entry[2 * half + lane_row] =
                    if has_min { subs[block] | sub_mins[block] << 4 } else { subs[block] ^ 128 };
            }
        }),
        // A lane has no scales of its own in these.
        ScaleKind::Floats | ScaleKind::Row | ScaleKind::Group64 | ScaleKind::Wide => {}
        ScaleKind::OddSteps32 | ScaleKind::OddSteps16 => {}
    }
    if quad_bytes > 0 {
        chunks.for_each(shared, |group, entry| write_f16s(group / groups_per_f16, entry));
    }
    if layout.has_zero_point {
        let zero_points = Entries { start: chunk_bytes - layout.zero_point_bytes(), bytes: 2, lanes };
        chunks.for_each(zero_points, |group, entry| entry[lane_row] = sub_mins[group / groups_per_f16]);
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
