//! CMF's hash64. It catches flipped bits but not reordered words, so equal hashes do not mean equal tensors.
//!
//! The bytes are read as little-endian 64-bit words, the last padded with zeros. Each word is mixed and combined with
//! its index, all are combined by XOR with the length, and the result is mixed once more. Since XOR has no order, any
//! number of threads can share the work.

use rayon::prelude::*;
use std::ops::Range;

const WORD_LEN: usize = 8;
/// The bytes that one thread hashes at a time, which are a whole number of words.
const CHUNK_LEN: usize = 1 << 20;
/// 2⁶⁴ over the golden ratio, which spreads a word's index over all bits.
const INDEX_MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;

pub fn hash64(bytes: &[u8]) -> u64 {
    hash64_in_chunks(bytes, |_| ())
}

/// Hashes in parallel, and calls `on_chunk_read` with each range of bytes that it has finished reading.
pub(crate) fn hash64_in_chunks(bytes: &[u8], on_chunk_read: impl Fn(Range<usize>) + Sync) -> u64 {
    let chunk_hashes = bytes.par_chunks(CHUNK_LEN).enumerate().map(|(index, chunk)| {
        let start = index * CHUNK_LEN;
        let hash = hash_words(chunk, (start / WORD_LEN) as u64);
        on_chunk_read(start..start + chunk.len());
        hash
    });
    mix(bytes.len() as u64 ^ chunk_hashes.reduce(|| 0, |a, b| a ^ b))
}

/// The XOR of the terms of a chunk whose first word has the index `first_index`.
fn hash_words(chunk: &[u8], first_index: u64) -> u64 {
    let term = |word: [u8; WORD_LEN], index: u64| mix(u64::from_le_bytes(word)) ^ index.wrapping_mul(INDEX_MULTIPLIER);
    let (words, tail) = chunk.as_chunks::<WORD_LEN>();
    let mut hash = words.iter().zip(first_index..).fold(0, |hash, (&word, index)| hash ^ term(word, index));
    if !tail.is_empty() {
        let mut padded = [0; WORD_LEN];
        padded[..tail.len()].copy_from_slice(tail);
        hash ^= term(padded, first_index + words.len() as u64);
    }
    hash
}

/// MurmurHash3's 64-bit finaliser.
fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 33)).wrapping_mul(0xFF51_AFD7_ED55_8CCD);
    x = (x ^ (x >> 33)).wrapping_mul(0xC4CE_B9FE_1A85_EC53);
    x ^ (x >> 33)
}
