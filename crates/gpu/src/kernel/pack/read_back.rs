//! Reads a packed matrix a weight at a time, from the descriptions in `layout.rs` and the files that it names alone.
//! No test machine needs a GPU for that, so it also covers CUDA's order of the bits.

use super::Packed;
use super::chunk::column_factor_index;
use crate::kernel::bit_planes::EXTRA_PLANES;
use crate::kernel::grid_layout::GridLayout;
use crate::kernel::layout::{Layout, ScaleKind, low_bits};
use half::f16;
use lowbeam_codec::Trellis;

/// One row of one lane's share of a chunk.
struct Group<'a> {
    layout: Layout,
    chunk: &'a [u8],
    lane: usize,
    lane_row: usize,
    /// With bit planes, the places of the row's extra ones.
    plane_places: [u8; 4],
}

/// The weight in a row and a column, without any outlier.
pub fn weight(packed: &Packed, row: usize, column: usize) -> f32 {
    let Packed { layout, ref bytes, .. } = *packed;
    let chunks = packed.cols.div_ceil(128);
    let factors = &bytes[16 * packed.rows.next_multiple_of(16)..];
    let first_chunk = usize::from(layout.column_factors) * 256 * chunks + layout.table_bytes();
    let header = &bytes[16 * row..][..16];
    let [_, plane_places, _, tile_place]: [u32; 4] = bytemuck::pod_read_unaligned(header);
    let chunk_start = match layout.bit_planes {
        true => 16 * ((tile_place >> 8) as usize * chunks + (tile_place & 255) as usize * (column / 128)),
        false => (row / 16 * chunks + column / 128) * layout.chunk_bytes(),
    };
    let group = Group {
        layout,
        chunk: &factors[first_chunk + chunk_start..],
        lane: row % 8 * 4 + column % 128 / 32,
        lane_row: row % 16 / 8,
        plane_places: plane_places.to_le_bytes(),
    };
    let [scale_factor, ladder_step, result_factor, _]: [f32; 4] = bytemuck::pod_read_unaligned(header);
    let (scale, min) = group.scale_and_min(column % 32 / 16, scale_factor, ladder_step);
    let column_factor =
        if layout.column_factors { half_at(factors, column_factor_index(&layout, column)) } else { 1.0 };
    let reading_factor = if layout.has_integer_codes() { 2f32.powi(-24) } else { 1.0 };
    (group.level(column % 32) * scale + min) * column_factor * reading_factor * result_factor
}

fn half_at(bytes: &[u8], index: usize) -> f32 {
    f16::from_le_bytes([bytes[2 * index], bytes[2 * index + 1]]).to_f32()
}

/// The number whose bit `i` is `bit_at(i)`.
fn number(bits: usize, bit_at: impl Fn(usize) -> usize) -> usize {
    (0..bits).map(|bit| bit_at(bit) << bit).sum()
}

/// The f16 that has the sign of an E4M3 float, and its other bits moved up by 7.
fn e4m3_in_f16(code: usize) -> f32 {
    f16::from_bits(((code & 0x80) << 8 | (code & 0x7F) << 7) as u16).to_f32()
}

impl Group<'_> {
    fn chunk_bit(&self, bit: usize) -> usize {
        usize::from(self.chunk[bit / 8] >> (bit % 8) & 1)
    }

    fn level(&self, column: usize) -> f32 {
        if let Some(grid) = &self.layout.grid {
            return grid.levels[self.grid_code(grid, column)].into();
        }
        if let Some(trellis) = self.layout.trellis {
            return f32::from(self.trellis_code(trellis.0, column)) - f32::from(self.layout.twice_offset) / 2.0;
        }
        if self.layout.bit_planes {
            return number(8, |plane| self.plane_bit(plane, column)) as f32 - 128.0;
        }
        let bits = self.layout.bits;
        let low = low_bits(bits);
        let code = self.plane_field(0, low, column) | self.plane_field(low, bits - low, column) << low;
        match self.layout.codebook {
            _ if bits == 16 => f16::from_bits(code as u16).to_f32(),
            _ if self.layout.float_codes => e4m3_in_f16(code),
            Some(codebook) => f32::from(codebook[code]) - 128.0,
            None => code as f32 - f32::from(self.layout.twice_offset) / 2.0,
        }
    }

    /// A column's bits in the plane of codes that begins at one of the row's words.
    fn plane_field(&self, first_word: usize, bits: usize, column: usize) -> usize {
        let word_fields = if self.layout.bytewise { 4 } else { 2 };
        let field_bits = 32 / word_fields;
        let place = column / word_fields * bits;
        let word = self.lane_row * self.layout.bits + first_word + place / field_bits;
        let vector_words = if self.layout.bits.is_multiple_of(2) { 4 } else { 2 };
        let chunk_word = (word / vector_words * 32 + self.lane) * vector_words + word % vector_words;
        let start = 32 * chunk_word + column % word_fields * field_bits + place % field_bits;
        number(bits, |bit| self.chunk_bit(start + bit))
    }

    /// One bit of a column's code, in a layout of bit planes.
    fn plane_bit(&self, plane: usize, column: usize) -> usize {
        let chunk_word = match EXTRA_PLANES.iter().zip(self.plane_places).find(|(planes, _)| planes.contains(&plane)) {
            Some((_, 0)) => return 0,
            Some((planes, place)) => 4 * usize::from(place) + self.lane % 4 * planes.len() + plane - planes.start,
            None => {
                let word = 3 * self.lane_row + plane - 5;
                (word / 2 * 32 + self.lane) * 2 + word % 2
            }
        };
        let byte = if self.layout.bytewise { column % 4 } else { [0, 2, 1, 3][column % 4] };
        self.chunk_bit(32 * chunk_word + 8 * byte + column / 4)
    }

    /// One of the bits that the lane has in planes of four words, of two and of one, and then in a tail.
    fn lane_bit(&self, words: usize, tail_bits: usize, bit: usize) -> usize {
        let planes = std::iter::repeat_n(128, words / 4).chain([32 * (words & 2), 32 * (words & 1), tail_bits]);
        let mut plane_start = 0;
        for plane_bits in planes {
            if bit < plane_start + plane_bits {
                return self.chunk_bit(32 * plane_start + self.lane * plane_bits + bit - plane_start);
            }
            plane_start += plane_bits;
        }
        unreachable!("the planes hold both rows")
    }

    fn trellis_code(&self, trellis: Trellis, column: usize) -> u8 {
        let symbol_bits = trellis.symbol_bits() as usize;
        let middle_len = symbol_bits - 1;
        // `place` counts from the highest bit of the edge before the lane's columns.
        let string_bit = |place: usize| {
            if (1..=middle_len).contains(&(place / 16)) {
                let from_highest = 16 * middle_len * self.lane_row + place - 16;
                return self.lane_bit(middle_len, 0, from_highest ^ 31);
            }
            let edge = self.lane % 4 + usize::from(place >= 16);
            let word = 32 * middle_len + 8 * edge + self.lane / 4;
            self.chunk_bit(32 * word + 16 * self.lane_row + 15 - place % 16)
        };
        let window_end = 16 + (column / 2 + 1) * symbol_bits;
        let window = number(16 + symbol_bits, |bit| string_bit(window_end - 1 - bit));
        trellis.codes(window as u32)[column % 2]
    }

    /// A field of the row's string of bits.
    fn grid_field(&self, grid: &GridLayout, start: usize, bits: usize) -> usize {
        let (words, tail_bits) = grid.words_and_tail_bits();
        number(bits, |bit| self.lane_bit(words, tail_bits, self.lane_row * grid.row_bits() + start + bit))
    }

    fn grid_code(&self, grid: &GridLayout, column: usize) -> usize {
        let index = self.grid_field(grid, grid.sign_bits + column / grid.entry_len * grid.index_bits, grid.index_bits);
        let field_bits = 16 / grid.entry_len;
        let field = (grid.grid.entries()[index] >> (column % grid.entry_len * field_bits)) % (1 << field_bits);
        let sign_at = |nibble: usize| self.grid_field(grid, 4 * nibble + column / 8, 1);
        let nibble = grid.sign_order(self.layout.bytewise).iter().position(|&place| place == column % 8).unwrap();
        let sign = match grid.sign_bits {
            0 | 1 => self.grid_field(grid, 0, grid.sign_bits),
            4 => sign_at(0),
            28 if nibble == 7 => (0..7).map(sign_at).sum::<usize>() % 2,
            _ => sign_at(nibble),
        };
        usize::from(field) | sign << (grid.grid.code_bits() - 1)
    }

    /// Those of the first or the second `half` of the 32 columns.
    fn scale_and_min(&self, half: usize, scale_factor: f32, ladder_step: f32) -> (f32, f32) {
        let Self { layout, lane, lane_row, .. } = *self;
        let (lane_bytes, quad_bytes) = layout.scale_bytes();
        let (lanes, quads) = self.chunk[layout.code_bytes()..].split_at(32 * lane_bytes);
        let own = &lanes[lane * lane_bytes..];
        let entry = lane / layout.sharing_lanes();
        let shared = &quads[entry * quad_bytes * layout.sharing_lanes() / 4..];
        let f16s = if layout.scales == ScaleKind::Group { own } else { shared };
        let scale = half_at(f16s, lane_row);
        let min = if layout.has_min { half_at(f16s, 2 + lane_row) } else { 0.0 };
        let byte = |pair: usize| own[2 * pair + lane_row];
        let (scale, min) = match layout.scales {
            ScaleKind::Floats => return (1.0, 0.0),
            ScaleKind::Ladder if layout.zero_rung && byte(0) == 0 => return (0.0, 0.0),
            ScaleKind::Ladder => return ((scale_factor + f32::from(byte(0)) * ladder_step).exp2(), 0.0),
            ScaleKind::Row => (1.0, 0.0),
            _ if layout.has_zero_point => (scale, -scale * f32::from(quads[8 * quad_bytes + 2 * entry + lane_row])),
            ScaleKind::Group | ScaleKind::Group64 | ScaleKind::Wide => (scale, min),
            ScaleKind::TwoLevel32 if layout.has_min => {
                (scale * (f32::from(byte(0)) - 128.0), -min * f32::from(byte(1)))
            }
            ScaleKind::TwoLevel32 => (scale * (f32::from(byte(0)) - 128.0), 0.0),
            ScaleKind::TwoLevel16 if layout.has_min => {
                (scale * f32::from(byte(half) & 15), -min * f32::from(byte(half) >> 4))
            }
            ScaleKind::TwoLevel16 => (scale * (f32::from(byte(half)) - 128.0), 0.0),
            ScaleKind::E4m3 => (e4m3_in_f16(byte(half).into()), 0.0),
            ScaleKind::OddSteps32 | ScaleKind::OddSteps16 => {
                let grid = layout.grid.unwrap();
                let start = grid.row_bits() - (grid.subs - half % grid.subs) * grid.sub_bits;
                (scale * (2 * self.grid_field(&grid, start, grid.sub_bits) + 1) as f32, 0.0)
            }
        };
        (scale * scale_factor, min * scale_factor)
    }
}
