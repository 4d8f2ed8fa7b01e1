//! A tile's integer codes: how they are stored, and how they are unpacked into a panel.
//!
//! Unpacked, a group of 16 rows by 32 columns is 8 vectors of [`Quads`]. Stored, it is as many vectors as a code has
//! bits. A code is cut into one or two [`BitField`]s of 1, 2, 4 or 8 bits, so that no field straddles two bytes.
//!
//! Codes of one bit are stored as they are before [`Bytes::interleave`], which is how `sign_tables` looks them up.

use super::amx_gemm::AmxWeightWriter;
use super::q8::{ActivationFormat, GROUP, GROUP_QUADS, NIBBLES, Split, scales_per_group, sign_flip};
use super::q8::{HALVES, WHOLE, WIDENED, WIDENED_HALVES, kernel_split};
use crate::simd::{Bytes, Floats, LANES, Lanes, Portable, Quads, Simd, unrolled, vectorized};
use lowbeam_codec::{Levels, Scheme};

/// For each part of an unpacked code, the table that gives it from a stored code. See [`panel_parts`].
pub type CodeTables = [[u8; 16]; 2];

/// How a matrix's codes are stored, and what they mean.
#[derive(Clone, Copy, Debug)]
pub struct CodeLayout {
    pub bits: usize,
    pub activation_format: ActivationFormat,
    /// What is taken off the levels so that they allow a cheaper split. The minima make up for it.
    pub centring: u8,
    /// Maps a stored code to `level + zero point`, unless it is that already.
    table: Option<[u8; 16]>,
}

/// Calls `$kernel::<$simd, BITS, HAS_TABLE, SPLIT>(…)` with the constants of a [`CodeLayout`]. This is the list of the
/// layouts that kernels are compiled for, and [`CodeLayout::new`] refuses all others.
macro_rules! call_specialised {
    ($layout:expr, $kernel:ident::<$simd:ty> $arguments:tt) => {
        call_specialised!($layout, $kernel::<$simd> $arguments, else unreachable!("the layout was checked at load"))
    };
    ($layout:expr, $kernel:ident::<$simd:ty> $arguments:tt, else $fallback:expr) => {
        match ($layout.bits, $layout.has_table(), kernel_split::<$simd>($layout.activation_format.split)) {
            (1, true, WHOLE) => $kernel::<$simd, 1, true, WHOLE> $arguments,
            (2, false, WHOLE) => $kernel::<$simd, 2, false, WHOLE> $arguments,
            (2, true, WHOLE) => $kernel::<$simd, 2, true, WHOLE> $arguments,
            (2, false, HALVES) => $kernel::<$simd, 2, false, HALVES> $arguments,
            (3, false, WHOLE) => $kernel::<$simd, 3, false, WHOLE> $arguments,
            (3, false, HALVES) => $kernel::<$simd, 3, false, HALVES> $arguments,
            (4, false, WHOLE) => $kernel::<$simd, 4, false, WHOLE> $arguments,
            (4, true, WHOLE) => $kernel::<$simd, 4, true, WHOLE> $arguments,
            (4, true, HALVES) => $kernel::<$simd, 4, true, HALVES> $arguments,
            (4, true, NIBBLES) => $kernel::<$simd, 4, true, NIBBLES> $arguments,
            (4, true, WIDENED) if const { !<$simd>::WIDE_SUMS } => $kernel::<$simd, 4, true, WIDENED> $arguments,
            (4, true, WIDENED_HALVES) if const { !<$simd>::WIDE_SUMS } => {
                $kernel::<$simd, 4, true, WIDENED_HALVES> $arguments
            }
            (5, false, WHOLE) => $kernel::<$simd, 5, false, WHOLE> $arguments,
            (6, false, HALVES) => $kernel::<$simd, 6, false, HALVES> $arguments,
            (8, false, NIBBLES) => $kernel::<$simd, 8, false, NIBBLES> $arguments,
            _ => $fallback,
        }
    };
}
pub(super) use call_specialised;

/// Some bits of every code of a group. They fill `width` stored vectors, each byte of which has `8 / width` fields.
#[derive(Clone, Copy)]
struct BitField {
    width: usize,
    /// The place of its lowest bit in the code, which is also the index of its first stored vector.
    offset: usize,
}

impl BitField {
    /// The stored vector that has this field for one quad of columns.
    #[inline(always)]
    const fn vector(self, quad: usize) -> usize {
        self.offset + quad * self.width / 8
    }

    /// The place of the field in each byte of that vector.
    #[inline(always)]
    const fn shift(self, quad: usize) -> usize {
        quad * self.width % 8
    }
}

/// The fields of a code, from its low bits up.
const fn bit_fields(bits: usize) -> &'static [BitField] {
    match bits {
        1 => &[BitField { width: 1, offset: 0 }],
        2 => &[BitField { width: 2, offset: 0 }],
        3 => &[BitField { width: 2, offset: 0 }, BitField { width: 1, offset: 2 }],
        4 => &[BitField { width: 4, offset: 0 }],
        5 => &[BitField { width: 4, offset: 0 }, BitField { width: 1, offset: 4 }],
        6 => &[BitField { width: 4, offset: 0 }, BitField { width: 2, offset: 4 }],
        _ => &[BitField { width: 8, offset: 0 }],
    }
}

/// The bytes that a code becomes in a panel: two if its nibbles are multiplied apart, and otherwise one.
pub const fn panel_parts<S: Simd>(split: Split) -> usize {
    if split == NIBBLES && !S::WIDE_SUMS { 2 } else { 1 }
}

impl CodeLayout {
    /// The layout for a scheme's codes, if there are kernels for it.
    pub fn new(scheme: Scheme) -> Option<Self> {
        let bits = usize::from(scheme.bits);
        if !(1..=8).contains(&bits) {
            return None;
        }
        let code_count = 1 << bits;
        // Centred levels need fewer sums: those from 0 to 31 would need two, and those from −16 to 15 need one.
        let centring = if scheme.scales.has_min() && bits >= 5 { 1 << (bits - 1) } else { 0 };

        // The lowest level is at most 0, so that the zero point is an unsigned code.
        let mut lowest = 0;
        let mut highest = 0;
        match scheme.levels {
            Levels::Offset(offset) => {
                lowest = -(i32::from(offset) + i32::from(centring));
                highest = lowest + code_count as i32 - 1;
            }
            Levels::Table(table) => {
                for &level in table.get(..code_count)? {
                    lowest = lowest.min(level.into());
                    highest = highest.max(level.into());
                }
            }
            Levels::E4m3 => return None,
        }
        let has_half_scales = scheme.scales.group_size() == Some(GROUP / 2);
        let split = match highest.max(-lowest) {
            ..=16 if !has_half_scales => WHOLE,
            ..=32 => HALVES,
            33..=63 if has_half_scales => WIDENED_HALVES,
            33..=63 => WIDENED,
            _ => NIBBLES,
        };
        let table = match scheme.levels {
            Levels::Offset(_) | Levels::E4m3 => None,
            Levels::Table(table) => Some(table.map(|level| (i32::from(level) - lowest) as u8)),
        };
        let activation_format = ActivationFormat { split, zero_point: u8::try_from(-lowest).ok()? };
        Some(Self { bits, activation_format, centring, table }).filter(Self::has_kernels)
    }

    /// The layout of codes that something else decodes, and that exist only in a panel.
    pub fn of_panel(activation_format: ActivationFormat) -> Self {
        Self { bits: 8, activation_format, centring: 0, table: None }
    }

    fn has_kernels(&self) -> bool {
        fn is_listed<S: Simd, const BITS: usize, const HAS_TABLE: bool, const SPLIT: Split>(_: S) -> bool {
            true
        }
        call_specialised!(self, is_listed::<Portable>(Portable), else false)
    }

    pub fn has_table(&self) -> bool {
        self.table.is_some()
    }

    /// The columns that share one of the expanded scales.
    pub fn cols_per_scale(&self) -> usize {
        GROUP / scales_per_group(self.activation_format.split)
    }

    /// The vectors that one group takes in a panel.
    pub fn panel_vectors<S: Simd>(&self) -> usize {
        GROUP_QUADS * panel_parts::<S>(self.activation_format.split)
    }

    /// The lookup tables in the form that an instruction set's kernels need. A layout with no table never reads them.
    pub fn tables<S: Simd>(&self) -> CodeTables {
        let table = self.table.unwrap_or_default();
        let split = self.activation_format.split;
        if panel_parts::<S>(split) == 1 {
            [table.map(|code| code ^ sign_flip::<S>(split)); 2]
        } else {
            [table.map(|code| code & 15), table.map(|code| code >> 4)]
        }
    }

    /// Stores one row's codes, which are padded to whole groups, in one lane of a tile.
    pub fn pack(&self, lane: usize, codes: &[u8], stored: &mut [Quads]) {
        let pack_row = match self.bits {
            1 => pack_row::<1>,
            2 => pack_row::<2>,
            3 => pack_row::<3>,
            4 => pack_row::<4>,
            5 => pack_row::<5>,
            6 => pack_row::<6>,
            _ => pack_row::<8>,
        };
        pack_row(lane, codes, bytemuck::cast_slice_mut(stored));
    }

    /// Unpacks stored groups into a panel.
    pub fn unpack<S: Simd>(&self, simd: S, stored: &[Quads], panel: &mut [Quads]) {
        call_specialised!(self, unpack_groups::<S>(simd, self.tables::<S>(), stored, panel))
    }

    /// Dequantises a panel for AMX. The scales, and the minima if there are any, begin at the panel's first group.
    pub fn dequantize_panel<S: Simd>(
        &self,
        simd: S,
        panel: &[Quads],
        scales: &[Lanes],
        minima: &[Lanes],
        mut writer: AmxWeightWriter,
    ) {
        let ActivationFormat { split, zero_point } = self.activation_format;
        let level_of_code_0 = -f32::from(zero_point);
        // Shifting the number of a half group by this gives the number of its scale.
        let scale_shift = (2 / scales_per_group(split)).ilog2();
        vectorized!(simd, {
            for (group, vectors) in panel.chunks_exact(self.panel_vectors::<S>()).enumerate() {
                for quad in 0..GROUP_QUADS {
                    let scale_index = (2 * group + quad / 4) >> scale_shift;
                    let scale = simd.load(&scales[scale_index]);
                    let minimum = simd.load(minima.get(scale_index).unwrap_or(&[0.0; LANES]));
                    let weight_of_code_0 = scale.mul_add(simd.splat(level_of_code_0), minimum);

                    let mut codes = simd.load_bytes(&vectors[quad]);
                    if let Some(high_nibbles) = vectors.get(GROUP_QUADS + quad) {
                        codes = codes.or(simd.load_bytes(high_nibbles).shift_and_mask(-4, 0xF0));
                    }
                    let words: [u32; LANES] = bytemuck::cast(flip_signs(simd, codes, split).to_array());
                    let mut columns = [weight_of_code_0; 4];
                    unrolled!(column in [0, 1, 2, 3] {
                        let mut codes = [0.0; LANES];
                        for lane in 0..LANES {
                            codes[lane] = (words[lane] >> (8 * column) & 255) as i32 as f32;
                        }
                        columns[column] = simd.load(&codes).mul_add(scale, weight_of_code_0);
                    });
                    let pair = GROUP / 2 * group + 2 * quad;
                    writer.write_pair(simd, pair, columns[0], columns[1]);
                    writer.write_pair(simd, pair + 1, columns[2], columns[3]);
                }
            }
        })
    }

    /// One weight's level in a panel, less the centring.
    pub fn level<S: Simd>(&self, panel: &[Quads], lane: usize, column: usize) -> f32 {
        let ActivationFormat { split, zero_point } = self.activation_format;
        let vector = column / GROUP * self.panel_vectors::<S>() + column % GROUP / 4;
        let part = |part: usize| panel[vector + GROUP_QUADS * part][4 * lane + column % 4];
        let code = if panel_parts::<S>(split) == 2 { part(0) | part(1) << 4 } else { part(0) ^ sign_flip::<S>(split) };
        f32::from(code) - f32::from(zero_point)
    }
}

/// Packs one row. It handles the four codes of a quad at once, as the bytes of a word.
fn pack_row<const BITS: usize>(lane: usize, codes: &[u8], stored: &mut [[u32; LANES]]) {
    const EACH_BYTE: u32 = 0x0101_0101;
    for (group, vectors) in codes.as_chunks::<GROUP>().0.iter().zip(stored.as_chunks_mut::<BITS>().0) {
        let mut words = [0; BITS];
        for (quad, codes) in bytemuck::cast::<_, [u32; GROUP_QUADS]>(*group).into_iter().enumerate() {
            for field in bit_fields(BITS) {
                let mask = EACH_BYTE * ((1 << field.width) - 1);
                words[field.vector(quad)] |= ((codes >> field.offset) & mask) << field.shift(quad);
            }
        }
        if BITS == 1 {
            let runs = bytemuck::cast_mut::<_, [[u8; LANES]; 4]>(&mut vectors[0]);
            for (run, byte) in runs.iter_mut().zip(words[0].to_ne_bytes()) {
                run[lane] = byte;
            }
        } else {
            for (vector, word) in vectors.iter_mut().zip(words) {
                vector[lane] = word;
            }
        }
    }
}

/// One group of a tile's codes, as they are stored.
pub struct StoredGroup<'a, const BITS: usize, const HAS_TABLE: bool> {
    pub vectors: &'a [Quads; BITS],
    pub tables: &'a CodeTables,
}

impl<const BITS: usize, const HAS_TABLE: bool> StoredGroup<'_, BITS, HAS_TABLE> {
    /// Unpacks one quad of columns to `level + zero point`. Where a code has two [parts](panel_parts), part 0 is the
    /// low nibble of that, and part 1 the high one.
    #[inline(always)]
    pub fn unpack_quad<S: Simd>(&self, simd: S, part: usize, quad: usize) -> S::B {
        let fields = const { bit_fields(BITS) };
        if BITS == 8 {
            let codes = simd.load_bytes(&self.vectors[quad]);
            return if S::WIDE_SUMS {
                flip_signs(simd, codes, NIBBLES)
            } else {
                codes.shift_and_mask(4 * part as i32, 15)
            };
        }
        let mut codes = self.unpack_field(simd, fields[0], quad);
        if fields.len() > 1 {
            codes = codes.or(self.unpack_field(simd, fields[1], quad));
        }
        if HAS_TABLE { codes.look_up(&self.tables[part]) } else { codes }
    }

    /// One field of a quad's codes, moved to its place in them.
    #[inline(always)]
    fn unpack_field<S: Simd>(&self, simd: S, field: BitField, quad: usize) -> S::B {
        let mut stored = simd.load_bytes(&self.vectors[field.vector(quad)]);
        if BITS == 1 {
            stored = stored.interleave();
        }
        stored.shift_and_mask(field.shift(quad) as i32 - field.offset as i32, ((1 << field.width) - 1) << field.offset)
    }
}

/// Applies the [`sign_flip`], or undoes it.
#[inline(always)]
fn flip_signs<S: Simd>(simd: S, codes: S::B, split: Split) -> S::B {
    if sign_flip::<S>(split) == 0 { codes } else { codes.wrapping_add(simd.load_bytes(&[128; 64])) }
}

fn unpack_groups<S: Simd, const BITS: usize, const HAS_TABLE: bool, const SPLIT: Split>(
    simd: S,
    tables: CodeTables,
    stored: &[Quads],
    panel: &mut [Quads],
) {
    vectorized!(simd, {
        let panel_groups = panel.chunks_exact_mut(GROUP_QUADS * panel_parts::<S>(SPLIT));
        for (vectors, unpacked) in stored.as_chunks().0.iter().zip(panel_groups) {
            let group = StoredGroup::<BITS, HAS_TABLE> { vectors, tables: &tables };
            for part in 0..panel_parts::<S>(SPLIT) {
                unrolled!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                    unpacked[GROUP_QUADS * part + quad] = group.unpack_quad(simd, part, quad).to_array();
                });
            }
        }
    })
}
