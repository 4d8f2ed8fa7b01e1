//! Lays out a rounded row as ggml's blocks. The codec crate's `layout/gguf.rs` reads them, and lists their fields.

use super::{GgmlType, RoundedRow, SUPER_BLOCK_LEN, count_units, search::Grid};
use half::f16;
use lowbeam_codec::Codec::*;

/// Q3_K and IQ4_XS store each signed sub-scale plus this.
const SUB_SCALE_OFFSET: u8 = 32;
/// Q8_0's codes count from its lowest level, which is minus this.
const Q8_OFFSET: u8 = 127;

pub fn row(kind: &GgmlType, row: &RoundedRow) -> Vec<u8> {
    let mut out = Bytes::default();
    if kind.sub_scales.is_none() {
        for (&grid, codes) in row.grids.iter().zip(row.codes.chunks(kind.block_len)) {
            block(kind, grid, codes, &mut out);
        }
    } else {
        let grids = row.grids.chunks(SUPER_BLOCK_LEN / kind.block_len);
        for ((&units, grids), codes) in row.units.iter().zip(grids).zip(row.codes.chunks(SUPER_BLOCK_LEN)) {
            super_block(kind, units, grids, codes, &mut out);
        }
    }
    out.0
}

fn block(kind: &GgmlType, grid: Grid, codes: &[u8], out: &mut Bytes) {
    out.half(grid.scale);
    if kind.has_offset {
        out.half(grid.offset);
    }
    match kind.codec {
        Q8_0 => out.0.extend(codes.iter().map(|code| code.wrapping_sub(Q8_OFFSET))),
        Q5_0 | Q5_1 => {
            out.fields::<1, 1>(codes, 4);
            out.fields::<16, 4>(codes, 0);
        }
        _ => out.fields::<16, 4>(codes, 0),
    }
}

fn super_block(kind: &GgmlType, units: Grid, grids: &[Grid], codes: &[u8], out: &mut Bytes) {
    let sub_scales: Vec<u8> = grids.iter().map(|grid| count_units(grid.scale, units.scale) as i8 as u8).collect();
    let sub_mins: Vec<u8> = grids.iter().map(|grid| count_units(grid.offset, units.offset) as u8).collect();
    let raised_sub_scales: Vec<u8> = sub_scales.iter().map(|scale| scale.wrapping_add(SUB_SCALE_OFFSET)).collect();
    match kind.codec {
        Q2K => {
            out.0.extend(sub_scales.iter().zip(&sub_mins).map(|(scale, min)| scale | (min << 4)));
            out.fields::<32, 2>(codes, 0);
            out.half(units.scale);
            out.half(-units.offset);
        }
        Q3K => {
            out.fields::<32, 1>(codes, 2);
            out.fields::<32, 2>(codes, 0);
            out.fields::<8, 4>(&raised_sub_scales, 0);
            out.fields::<4, 2>(&raised_sub_scales, 4);
            out.half(units.scale);
        }
        Q4K | Q5K => {
            out.half(units.scale);
            out.half(-units.offset);
            for subs in [&sub_scales, &sub_mins] {
                out.0.extend((0..4).map(|i| subs[i] | ((subs[i + 4] >> 4) << 6)));
            }
            out.0.extend((4..8).map(|i| (sub_scales[i] & 15) | (sub_mins[i] << 4)));
            if kind.codec == Q5K {
                out.fields::<32, 1>(codes, 4);
            }
            out.fields::<32, 4>(codes, 0);
        }
        Q6K => {
            out.fields::<64, 4>(codes, 0);
            out.fields::<32, 2>(codes, 4);
            out.0.extend(sub_scales);
            out.half(units.scale);
        }
        Iq4Xs => {
            out.half(units.scale);
            out.fields::<1, 2>(&raised_sub_scales, 4);
            out.fields::<1, 4>(&raised_sub_scales, 0);
            out.fields::<16, 4>(codes, 0);
        }
        other => unreachable!("{other} has no super-blocks"),
    }
}

#[derive(Default)]
struct Bytes(Vec<u8>);

impl Bytes {
    fn half(&mut self, value: f32) {
        self.0.extend(f16::from_f32(value).to_le_bytes());
    }

    /// Appends `BITS` bits of each code, from bit `shift` up, in ggml's order: the first `RUN` codes go to the lowest
    /// field of as many bytes, the next `RUN` to the field above, and so on until those bytes are full.
    fn fields<const RUN: usize, const BITS: usize>(&mut self, codes: &[u8], shift: u32) {
        for run_codes in codes.chunks(RUN * 8 / BITS) {
            let mut run = [0; RUN];
            for (field, field_codes) in run_codes.chunks(RUN).enumerate() {
                for (byte, code) in run.iter_mut().zip(field_codes) {
                    *byte |= ((code >> shift) & ((1 << BITS) - 1)) << (field * BITS);
                }
            }
            self.0.extend(run);
        }
    }
}
