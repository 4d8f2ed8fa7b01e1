//! Where the zero of each group of integer codes lies.

use super::{
    Stack,
    scales::{BlockValues, repeat_each},
    tile::AWQ_NIBBLE_OF_ROW,
};
use crate::{Storage, Zero};
use std::sync::Arc;

#[derive(Clone)]
pub enum Zeros {
    /// Floats have no zero points, and symmetric integers have their zero in the middle of their range.
    None,
    Points(ZeroPoints),
    /// Symmetric GPTQ stores its zero points all the same. They are only checked.
    Midpoints(ZeroPoints),
    /// MLX's biases, which have the type and the blocks of the scales.
    Mins(BlockValues),
}

/// An integer for each group of each row.
#[derive(Clone)]
pub struct ZeroPoints {
    pub layout: ZeroLayout,
    pub storage: Arc<dyn Storage>,
}

/// All but the last hold each group's zero points as a stream of bits over the rows, in 32-bit words.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ZeroLayout {
    /// `[groups, words]`, with a word's rows in AWQ's order.
    Awq,
    /// `[groups, words]`, with each zero point less 1.
    GptqV1,
    /// `[groups, words]`.
    GptqV2,
    /// `[words, groups]`, as in compressed-tensors.
    WordsFirst,
    /// `[rows, groups]`, as signed bytes.
    SignedBytes,
}

impl Zeros {
    pub(super) fn kind(&self) -> Zero {
        match self {
            Self::None | Self::Midpoints(_) => Zero::Symmetric,
            Self::Points(_) => Zero::Point,
            Self::Mins(_) => Zero::Min,
        }
    }

    /// Whether there is one for each of the scales.
    pub(super) fn fit(&self, scales: &BlockValues, bits: usize, stack: Stack) -> bool {
        let points = match self {
            Self::None => return true,
            Self::Mins(mins) => return mins.fits(stack) && mins.number == scales.number && mins.block == scales.block,
            Self::Points(points) | Self::Midpoints(points) => points,
        };
        let [_, groups] = scales.counts(stack);
        let len_for_group = match points.layout {
            ZeroLayout::SignedBytes => stack.matrices * stack.rows,
            ZeroLayout::Awq if bits != 4 => return false,
            _ if stack.matrices > 1 => return false,
            _ => size_of::<u32>() * (stack.rows * bits).div_ceil(32),
        };
        scales.block[0] == 1 && points.storage.bytes().len() == groups * len_for_group
    }

    pub(super) fn release(&self) {
        match self {
            Self::None => {}
            Self::Points(points) | Self::Midpoints(points) => points.storage.release(0..points.storage.bytes().len()),
            Self::Mins(mins) => mins.release(),
        }
    }
}

impl ZeroPoints {
    /// Fills `out` with the unsigned zero points of a row that has so many `groups`, each `repeats` times.
    pub(super) fn read_row(&self, bits: usize, row: usize, groups: usize, repeats: usize, out: &mut [u8]) {
        let bytes = self.storage.bytes();
        if self.layout == ZeroLayout::SignedBytes {
            let signed = &bytes[row * groups..][..groups];
            return repeat_each(signed.iter().map(|point| point.wrapping_add(1 << (bits - 1))), repeats, out);
        }

        let words = bytes.as_chunks().0;
        let words_per_group = words.len() / groups;
        let (group_stride, word_stride) = match self.layout {
            ZeroLayout::WordsFirst => (1, groups),
            _ => (words_per_group, 1),
        };
        let field = if self.layout == ZeroLayout::Awq { row / 8 * 8 + AWQ_NIBBLE_OF_ROW[row % 8] } else { row };
        let first_word = field * bits / 32;
        let shift = field * bits % 32;
        let mask = (1 << bits) - 1;
        // GPTQModel subtracts the 1 from all fields of a word at once, so a zero point of 0 borrows from the next
        // field. Adding likewise undoes that. With 3 bits, it wraps each field by itself.
        let (word_addend, field_addend) = match (self.layout, bits) {
            (ZeroLayout::GptqV1, 3) => (0, 1),
            (ZeroLayout::GptqV1, _) => (u32::MAX / mask, 0),
            _ => (0, 0),
        };
        let point_of_group = |group: usize| {
            let word = |index: usize| u32::from_le_bytes(words[group * group_stride + index * word_stride]);
            let mut point = word(first_word).wrapping_add(word_addend) >> shift;
            if shift + bits > 32 {
                point |= word(first_word + 1) << (32 - shift);
            }
            (point.wrapping_add(field_addend) & mask) as u8
        };
        repeat_each((0..groups).map(point_of_group), repeats, out);
    }
}
