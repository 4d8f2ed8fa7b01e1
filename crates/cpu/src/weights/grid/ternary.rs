//! Ternary codes at 7 bits for four, which decode to 2-bit codes with three byte shuffles.
//!
//! A byte of 2-bit codes is two *pairs* of them, and each pair is one of nine. Its 7-bit form has a nibble, and above
//! that three bits which name one of the first eight pairs:
//!
//! | Nibble | Low pair | High pair |
//! | --- | --- | --- |
//! | 0 to 8 | the nibble's | the three bits' |
//! | 9 | the three bits' | the ninth |
//! | 10 | the ninth | the ninth |
//!
//! A block is eight vectors of those, held in seven: the top bits of vector `k` are bit `k` of the eighth.

use crate::prefetch::Prefetcher;
use crate::simd::{Bytes, Quads, Simd, unrolled, vectorized};
use crate::weights::q8::GROUP;

pub const BLOCK_GROUPS: usize = 4;
pub const STORED_VECTORS: usize = 7;
const DECODED_VECTORS: usize = 2 * BLOCK_GROUPS;

/// The number of the ninth pair. That of any pair is its first code plus three times its second.
const NINTH: u8 = 8;

/// By the nibble: the pairs that it gives.
const NIBBLE_PAIRS: [u8; 16] = [0x0, 0x1, 0x2, 0x4, 0x5, 0x6, 0x8, 0x9, 0xA, 0xA0, 0xAA, 0, 0, 0, 0, 0];
/// By the nibble: the mask of the pair that it leaves to the three bits.
const OPEN_PAIR: [u8; 16] = [0xF0, 0xF0, 0xF0, 0xF0, 0xF0, 0xF0, 0xF0, 0xF0, 0xF0, 0x0F, 0, 0, 0, 0, 0, 0];
/// By the three bits: their pair, in both places.
const NAMED_PAIR: [u8; 16] = [0x00, 0x11, 0x22, 0x44, 0x55, 0x66, 0x88, 0x99, 0, 0, 0, 0, 0, 0, 0, 0];

/// Stores one row's codes in one lane of a tile.
pub fn pack(lane: usize, codes: &[u8], stored: &mut [Quads]) {
    let block_codes = codes.as_chunks::<{ BLOCK_GROUPS * GROUP }>().0;
    for (codes, block) in block_codes.iter().zip(stored.as_chunks_mut::<STORED_VECTORS>().0) {
        // Byte `c` of a lane has column `c` of each of its vector's four quads.
        let vectors: [[[u8; 4]; 4]; DECODED_VECTORS] = bytemuck::cast(*codes);
        let bytes = vectors.map(|quads| [0, 1, 2, 3].map(|c| encode(quads.map(|quad| quad[c]))));
        for (k, vector) in block.iter_mut().enumerate() {
            vector.as_chunks_mut().0[lane] = [0, 1, 2, 3].map(|c| bytes[k][c] | (bytes[STORED_VECTORS][c] >> k) << 7);
        }
    }
}

/// The 7-bit form of four codes.
#[inline(always)]
fn encode(codes: [u8; 4]) -> u8 {
    match (codes[0] + 3 * codes[1], codes[2] + 3 * codes[3]) {
        (NINTH, NINTH) => 10,
        (low, NINTH) => low << 4 | 9,
        (low, high) => high << 4 | low,
    }
}

/// Decodes whole blocks, and returns the prefetcher, advanced once for each group.
pub fn decode<S: Simd>(simd: S, stored: &[Quads], prefetcher: Prefetcher, decoded: &mut [Quads]) -> Prefetcher {
    vectorized!(simd, {
        // A copy inside the block stays in registers.
        let mut prefetcher = prefetcher;
        let blocks = stored.as_chunks::<STORED_VECTORS>().0;
        for (block, decoded) in blocks.iter().zip(decoded.as_chunks_mut::<DECODED_VECTORS>().0) {
            let mut eighth = simd.load_bytes(&[0; 64]);
            unrolled!(k in [0, 1, 2, 3, 4, 5, 6] {
                if k.is_multiple_of(2) {
                    prefetcher.advance::<1>(simd);
                }
                let bytes = simd.load_bytes(&block[k]);
                decoded[k] = decode_vector(bytes).to_array();
                eighth = eighth.or(bytes.shift_and_mask(7 - k as i32, 1 << k));
            });
            decoded[STORED_VECTORS] = decode_vector(eighth).to_array();
        }
        prefetcher
    })
}

/// The 2-bit codes that the low 7 bits of each byte stand for.
#[inline(always)]
fn decode_vector<B: Bytes>(bytes: B) -> B {
    let nibbles = bytes.shift_and_mask(0, 15);
    let named_pairs = bytes.shift_and_mask(4, 7).look_up(&NAMED_PAIR);
    nibbles.look_up(&NIBBLE_PAIRS).or(named_pairs.and(nibbles.look_up(&OPEN_PAIR)))
}
