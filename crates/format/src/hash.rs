//! CMF's hash64. It catches flipped bits but not reordered words, so equal hashes do not mean equal tensors.

use rayon::prelude::*;
use std::ops::Range;

/// Bytes that one thread hashes at a time: a whole number of words.
const CHUNK: usize = 1 << 20;

pub fn hash64(bytes: &[u8]) -> u64 {
    hash64_in_chunks(bytes, |_| ())
}

/// Hashes in parallel, and calls `done` with each range that it has finished reading.
pub(crate) fn hash64_in_chunks(bytes: &[u8], done: impl Fn(Range<usize>) + Sync) -> u64 {
    let chunks = bytes.par_chunks(CHUNK).enumerate().map(|(i, chunk)| {
        let (words, rest) = chunk.as_chunks::<8>();
        let last = (!rest.is_empty()).then(|| std::array::from_fn(|i| *rest.get(i).unwrap_or(&0)));
        let places = words.iter().chain(&last).zip((i * CHUNK / 8) as u64..);
        let sum = places.fold(0, |sum, (&word, place)| {
            sum ^ mix(u64::from_le_bytes(word)) ^ place.wrapping_mul(0x9E37_79B9_7F4A_7C15)
        });
        done(i * CHUNK..i * CHUNK + chunk.len());
        sum
    });
    mix(bytes.len() as u64 ^ chunks.reduce(|| 0, |a, b| a ^ b))
}

fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 33)).wrapping_mul(0xFF51_AFD7_ED55_8CCD);
    x = (x ^ (x >> 33)).wrapping_mul(0xC4CE_B9FE_1A85_EC53);
    x ^ (x >> 33)
}
