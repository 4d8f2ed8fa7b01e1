//! How a file lays out its codes, and the copying of those that lie row by row.

use super::Stack;
use crate::{Result, ensure, layout::repacked::NVFP4_BLOCK_LEN};
use std::fmt;

/// ggml's block of NVFP4 has four scales, and then the codes of 64 weights.
const GGUF_NVFP4_COLS: usize = 64;
const GGUF_NVFP4_BYTES: usize = 36;

/// What one code is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Int { bits: usize },
    E4m3,
    E2m1,
}

impl Element {
    pub fn bits(self) -> usize {
        match self {
            Self::Int { bits } => bits,
            Self::E4m3 => 8,
            Self::E2m1 => 4,
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int { bits } => write!(f, "{bits}-bit integers"),
            Self::E4m3 => f.write_str("FP8"),
            Self::E2m1 => f.write_str("FP4"),
        }
    }
}

/// A *stream* is a row's unsigned codes with no gaps, the first in the lowest bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeLayout {
    /// Each row's stream, one after another.
    Rows,
    /// A signed byte for each integer, whatever its bits.
    SignedBytes,
    /// `[words, rows]`: the first 32 bits of every row's stream, then the next 32 of every one, and so on.
    Gptq,
    /// `[columns, rows / 8]`: each 32-bit word has the 4-bit codes of eight rows.
    Awq,
    /// ggml's blocks of NVFP4.
    GgufNvfp4,
}

impl CodeLayout {
    /// The bytes of all codes, unless the layout cannot hold them. The columns must suit the codec.
    pub(super) fn len(self, element: Element, stack: Stack) -> Option<usize> {
        let Stack { matrices, rows, cols } = stack;
        let weights = matrices * rows * cols;
        let is_int = matches!(element, Element::Int { .. });
        let streams_len = weights * element.bits() / 8;
        match self {
            Self::Rows => Some(streams_len),
            Self::SignedBytes => is_int.then_some(weights),
            Self::Gptq => (is_int && matrices == 1).then_some(streams_len),
            Self::Awq => {
                (element == Element::Int { bits: 4 } && matrices == 1 && rows.is_multiple_of(8)).then_some(streams_len)
            }
            Self::GgufNvfp4 => (element == Element::E2m1 && cols.is_multiple_of(GGUF_NVFP4_COLS))
                .then_some(weights / GGUF_NVFP4_COLS * GGUF_NVFP4_BYTES),
        }
    }

    /// Whether each row's codes are spread over the whole tensor.
    pub(super) fn is_transposed(self) -> bool {
        matches!(self, Self::Gptq | Self::Awq)
    }
}

/// Makes a stream of a row of signed bytes, which must fit so many bits.
pub(super) fn pack_signed_bytes(bits: usize, signed: &[u8], stream: &mut [u8]) -> Result<()> {
    let offset = 1 << (bits - 1);
    if bits == 8 {
        stream.iter_mut().zip(signed).for_each(|(code, byte)| *code = byte.wrapping_add(offset));
        return Ok(());
    }
    let all_bits = signed.iter().fold(0, |all, byte| all | byte.wrapping_add(offset));
    ensure!(all_bits >> bits == 0, "a weight does not fit the config's {bits} bits; download the model again");
    for (eight, out) in signed.as_chunks::<8>().0.iter().zip(stream.chunks_exact_mut(bits)) {
        let word = eight.iter().rev().fold(0, |word, byte| (word << bits) | u64::from(byte.wrapping_add(offset)));
        out.copy_from_slice(&word.to_le_bytes()[..bits]);
    }
    Ok(())
}

/// Splits a row of ggml's blocks into its scales and its stream. In a block, byte `i` of each eight has the codes `i`
/// and `i + 8`.
pub(super) fn split_gguf_nvfp4(blocks: &[u8], scales: &mut [u8], stream: &mut [u8]) {
    const SCALES: usize = GGUF_NVFP4_COLS / NVFP4_BLOCK_LEN;
    let outs = scales.as_chunks_mut::<SCALES>().0.iter_mut().zip(stream.as_chunks_mut::<{ GGUF_NVFP4_COLS / 2 }>().0);
    for (block, (scales, stream)) in blocks.as_chunks::<GGUF_NVFP4_BYTES>().0.iter().zip(outs) {
        scales.copy_from_slice(&block[..SCALES]);
        for (&eight, out) in block[SCALES..].as_chunks().0.iter().zip(stream.as_chunks_mut().0) {
            let both = u64::from_le_bytes(eight);
            *out = (gather_low_nibbles(both) | (gather_low_nibbles(both >> 4) << 32)).to_le_bytes();
        }
    }
}

/// The low nibbles of eight bytes, side by side in 32 bits.
#[inline]
fn gather_low_nibbles(bytes: u64) -> u64 {
    let nibbles = bytes & 0x0f0f_0f0f_0f0f_0f0f;
    let pairs = (nibbles | (nibbles >> 4)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs | (pairs >> 8)) & 0x0000_ffff_0000_ffff;
    (fours | (fours >> 16)) & 0xffff_ffff
}
