//! Vector codebooks, which ggml calls *grids*. One index stands for the codes of 8 or 4 consecutive weights.
//!
//! A grid only compresses ordinary scalar codes. An entry holds each of its weights' codes but for the top bit, which
//! is a sign and is stored apart. So a back end decodes every grid in one way, and then multiplies as for any scheme.

mod tables;

use crate::Row;

/// The weights that share one byte of [`Row::signs`].
const WEIGHTS_PER_SIGN_BYTE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grid {
    /// The two IQ1 types have the same entries. The sign is that of the small shift which ggml calls the delta.
    Iq1S,
    Iq1M,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
    /// Any four ternary codes. The index is the number in base 3 whose lowest digit is the first code.
    Ternary,
}

/// How many of the signs are free, which is how many must be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Signs {
    /// The entries hold whole codes, and [`Row::signs`] is empty.
    None,
    /// Each 32 weights have the same sign.
    SharedBy32,
    /// Each 8 weights have the same sign.
    SharedBy8,
    /// Each byte of signs has an even number of bits set, so its top bit follows from the other seven.
    EvenParity,
    /// Each weight has a sign of its own.
    Free,
}

impl Grid {
    /// The weights of one entry: 8 or 4.
    pub const fn entry_len(self) -> usize {
        match self {
            Self::Iq1S | Self::Iq1M | Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => 8,
            Self::Iq3Xxs | Self::Iq3S | Self::Ternary => 4,
        }
    }

    /// The bits of an index: from 7 to 11.
    pub const fn index_bits(self) -> usize {
        self.entries().len().ilog2() as usize
    }

    /// The bits of a whole code, with any sign.
    pub const fn code_bits(self) -> u8 {
        match self {
            Self::Ternary => 2,
            Self::Iq1S | Self::Iq1M | Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => 3,
            Self::Iq3Xxs | Self::Iq3S => 4,
        }
    }

    pub const fn signs(self) -> Signs {
        match self {
            Self::Ternary => Signs::None,
            Self::Iq1S => Signs::SharedBy32,
            Self::Iq1M => Signs::SharedBy8,
            Self::Iq2Xxs | Self::Iq2Xs | Self::Iq3Xxs => Signs::EvenParity,
            Self::Iq2S | Self::Iq3S => Signs::Free,
        }
    }

    /// An entry for every index. It has 8 fields of 2 bits or 4 fields of 4 bits, the first weight's lowest. Each field
    /// is a code without its sign.
    pub const fn entries(self) -> &'static [u16] {
        match self {
            Self::Iq1S | Self::Iq1M => &tables::IQ1_S,
            Self::Iq2Xxs => &tables::IQ2_XXS,
            Self::Iq2Xs => &tables::IQ2_XS,
            Self::Iq2S => &tables::IQ2_S,
            Self::Iq3Xxs => &tables::IQ3_XXS,
            Self::Iq3S => &tables::IQ3_S,
            Self::Ternary => &TERNARY_ENTRIES,
        }
    }

    /// Writes a row's codes from its indices and signs.
    pub(crate) fn expand_codes(self, row: &mut Row) {
        let entries = self.entries();
        let sign_shift = self.code_bits() - 1;
        let entries_per_sign_byte = WEIGHTS_PER_SIGN_BYTE / self.entry_len();
        let all_codes = row.codes.as_chunks_mut::<WEIGHTS_PER_SIGN_BYTE>().0;
        let all_indices = row.indices.chunks_exact(entries_per_sign_byte);
        for ((codes, indices), &signs) in all_codes.iter_mut().zip(all_indices).zip(&row.signs) {
            let entry = |position: usize| u64::from(entries[usize::from(indices[position])]);
            let magnitudes = match entries_per_sign_byte {
                1 => spread_fields::<2>(entry(0)),
                _ => spread_fields::<4>(entry(0) | (entry(1) << 16)),
            };
            *codes = (magnitudes | (spread_fields::<1>(signs.into()) << sign_shift)).to_le_bytes();
        }
    }
}

/// Moves each of eight fields of `BITS` bits to the bottom of a byte of its own.
#[inline(always)]
fn spread_fields<const BITS: u32>(fields: u64) -> u64 {
    let low_bits = |count: u32| (1u64 << count) - 1;
    let in_halves = (fields | (fields << (32 - 4 * BITS))) & (low_bits(4 * BITS) * 0x0000_0001_0000_0001);
    let in_quarters = (in_halves | (in_halves << (16 - 2 * BITS))) & (low_bits(2 * BITS) * 0x0001_0001_0001_0001);
    (in_quarters | (in_quarters << (8 - BITS))) & (low_bits(BITS) * 0x0101_0101_0101_0101)
}

/// The index of four ternary codes in [`Grid::Ternary`].
#[inline]
pub(crate) fn ternary_index(codes: [u8; 4]) -> u16 {
    u16::from(codes[0] + 3 * codes[1] + 9 * codes[2] + 27 * codes[3])
}

/// The entries after the 81st repeat the first ones, and are never used.
const TERNARY_ENTRIES: [u16; 128] = {
    let mut entries = [0; 128];
    let mut index = 0;
    while index < 128 {
        entries[index as usize] =
            (index % 3) | ((index / 3 % 3) << 4) | ((index / 9 % 3) << 8) | ((index / 27 % 3) << 12);
        index += 1;
    }
    entries
};
