//! The codecs that quantised safetensors are repacked into when they are opened. No file holds them.
//!
//! Each row has, in this order:
//!
//! 1. an f32, the [factor](Row::factor) of the whole row
//! 2. its scales
//! 3. in the integer codecs that have them, its zero points as bytes or its mins as f16
//! 4. its codes with no gaps, the first in the lowest bits of the first byte
//!
//! | Codec | Scales | Codes | A weight is the factor times |
//! | --- | --- | --- | --- |
//! | `int…` | an f16 for each group | unsigned integers | what [`Zero`] says |
//! | `fp8` | none | E4M3 | `code` |
//! | `fp8_block` | an f16 for each 128 | E4M3 | `code · scale` |
//! | `mxfp8` | an E8M0 byte for each 32 | E4M3 | `code · 2^(scale − 127)` |
//! | `nvfp4` | an E4M3 byte for each 16 | E2M1 | `code · scale` |

use super::bits::{halves, unpack_2_bit, unpack_4_bit};
use crate::{
    BLOCK_LEN, Codec, Row, Zero,
    fp8::{E4M3_STEP, unsigned_e4m3},
};
use half::f16;

pub(crate) const FP8_BLOCK_LEN: usize = 128;
pub(crate) const NVFP4_BLOCK_LEN: usize = 16;

/// Something for each part of a row: a length, or the bytes themselves.
#[derive(Clone, Copy)]
pub(crate) struct RowParts<T> {
    pub factor: T,
    pub scales: T,
    /// The zero points or the mins.
    pub zeros: T,
    pub codes: T,
}

impl RowParts<usize> {
    pub fn lens(codec: Codec, cols: usize) -> Self {
        let parts = |scales, zeros, codes| Self { factor: size_of::<f32>(), scales, zeros, codes };
        match codec {
            Codec::Int(int) => {
                let groups = cols / int.group();
                let zero_len = match int.zero() {
                    Zero::Symmetric => 0,
                    Zero::Point => 1,
                    Zero::Min => 2,
                };
                parts(2 * groups, zero_len * groups, cols / 8 * int.bits())
            }
            Codec::Fp8 => parts(0, 0, cols),
            Codec::Fp8Block => parts(2 * (cols / FP8_BLOCK_LEN), 0, cols),
            Codec::Mxfp8 => parts(cols / BLOCK_LEN, 0, cols),
            Codec::Nvfp4 => parts(cols / NVFP4_BLOCK_LEN, 0, cols / 2),
            _ => unreachable!("{codec} is not a repacked codec"),
        }
    }

    pub fn total(self) -> usize {
        self.factor + self.scales + self.zeros + self.codes
    }

    pub fn split(self, row: &[u8]) -> RowParts<&[u8]> {
        let (factor, rest) = row.split_at(self.factor);
        let (scales, rest) = rest.split_at(self.scales);
        let (zeros, codes) = rest.split_at(self.zeros);
        RowParts { factor, scales, zeros, codes }
    }

    pub fn split_mut(self, row: &mut [u8]) -> RowParts<&mut [u8]> {
        let (factor, rest) = row.split_at_mut(self.factor);
        let (scales, rest) = rest.split_at_mut(self.scales);
        let (zeros, codes) = rest.split_at_mut(self.zeros);
        RowParts { factor, scales, zeros, codes }
    }
}

pub(crate) fn unpack(codec: Codec, cols: usize, row: &[u8], out: &mut Row) {
    let parts = RowParts::lens(codec, cols).split(row);
    out.factor = f32::from_le_bytes(parts.factor.try_into().expect("the factor has four bytes"));
    match codec {
        Codec::Int(int) => {
            out.halves.extend(halves(parts.scales));
            match int.zero() {
                Zero::Symmetric => {}
                Zero::Point => out.sub_mins.extend_from_slice(parts.zeros),
                Zero::Min => out.half_mins.extend(halves(parts.zeros)),
            }
            unpack_bit_stream(int.bits(), parts.codes, &mut out.codes);
        }
        Codec::Fp8 => {
            out.halves.push(f16::ONE);
            unpack_e4m3(parts.codes, out);
        }
        Codec::Fp8Block => {
            out.halves.extend(halves(parts.scales));
            unpack_e4m3(parts.codes, out);
        }
        Codec::Mxfp8 => {
            out.subs.extend_from_slice(parts.scales);
            // `Scales::Exponent` is half of an E8M0's value.
            out.factor *= 2.0;
            unpack_e4m3(parts.codes, out);
        }
        Codec::Nvfp4 => {
            out.subs.extend(parts.scales.iter().map(|&scale| unsigned_e4m3(scale)));
            // The levels are twice the codes' values.
            out.factor /= 2.0;
            unpack_4_bit(parts.codes, &mut out.codes);
        }
        _ => unreachable!("{codec} is not a repacked codec"),
    }
}

/// Copies the codes, and makes the row's factor turn their levels into their values.
pub(crate) fn unpack_e4m3(codes: &[u8], out: &mut Row) {
    out.codes[..codes.len()].copy_from_slice(codes);
    out.factor *= E4M3_STEP;
}

fn unpack_bit_stream(bits: usize, bytes: &[u8], codes: &mut [u8]) {
    match bits {
        2 => unpack_2_bit(bytes, codes),
        3 => unpack_across_bytes::<3>(bytes, codes),
        4 => unpack_4_bit(bytes, codes),
        5 => unpack_across_bytes::<5>(bytes, codes),
        6 => unpack_across_bytes::<6>(bytes, codes),
        _ => codes.copy_from_slice(bytes),
    }
}

/// Each `BITS` bytes are one little-endian number that holds eight codes.
fn unpack_across_bytes<const BITS: usize>(bytes: &[u8], codes: &mut [u8]) {
    for (bytes, eight_codes) in bytes.as_chunks::<BITS>().0.iter().zip(codes.as_chunks_mut::<8>().0) {
        let word = bytes.iter().rev().fold(0, |word, &byte| (word << 8) | u64::from(byte));
        *eight_codes = std::array::from_fn(|i| ((word >> (BITS * i)) & ((1 << BITS) - 1)) as u8);
    }
}
