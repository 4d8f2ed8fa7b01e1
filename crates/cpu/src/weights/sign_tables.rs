//! Dot products with binary weights (±1) by table lookup, in place of multiplication.
//!
//! A nibble holds the signs of four columns. So a table of 16 entries has every signed sum of those four activations,
//! and one byte shuffle reads it for all 16 rows of a tile. To fit bytes without rounding, the tables sum `127 ± x`:
//! one of them the low nibbles of those terms, and another their high nibbles.

use super::q8::{GROUP, Q8Block};
use crate::simd::{Bytes, Quads, Simd, vectorized};
use bytemuck::{Pod, Zeroable, cast};

/// What each activation is raised by in the tables.
const BIAS: u8 = 127;

/// The tables of one [`Q8Block`], by the half of the block and then by the nibble that they sum, low first. Entry
/// `16i + signs` is for columns `i`, `4 + i`, `8 + i` and `12 + i` of that half.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct SignTables([[Quads; 2]; 2]);

/// For each of an entry's four terms, its index among eight `127 + x` that are followed by the same eight `127 − x`.
const TERM_INDICES: [Quads; 4] = {
    let mut indices = [[0; 64]; 4];
    let mut i = 0;
    while i < 4 * 64 {
        let term = i / 64;
        let entry = i % 64;
        let column = 4 * (term % 2) + entry / 16;
        let is_positive = entry >> term & 1 == 1;
        indices[term][entry] = (if is_positive { column } else { 8 + column }) as u8;
        i += 1;
    }
    indices
};

/// Makes the tables of each block.
pub fn fill_sign_tables<S: Simd>(simd: S, blocks: &[Q8Block], tables: &mut [SignTables]) {
    const EACH_BYTE: u64 = 0x0101_0101_0101_0101;
    vectorized!(simd, {
        for (block, tables) in blocks.iter().zip(tables) {
            // This takes eight activations at a time. They lie within ±127, so no byte borrows from the next.
            let mut terms = [[0; 2]; 4];
            for (terms, x) in terms.iter_mut().zip(cast::<_, [u64; 4]>(block.quads)) {
                let bias_plus_x = (x ^ (128 * EACH_BYTE)).wrapping_sub(EACH_BYTE);
                let bias_minus_x = (2 * u64::from(BIAS) * EACH_BYTE).wrapping_sub(bias_plus_x);
                *terms = [bias_plus_x, bias_minus_x];
            }
            let terms = simd.load_bytes(&cast(terms));
            let nibbles: [[[u8; 16]; 4]; 2] =
                cast([terms.shift_and_mask(0, 15).to_array(), terms.shift_and_mask(4, 15).to_array()]);
            for half in 0..2 {
                for (table, nibbles) in tables.0[half].iter_mut().zip(&nibbles) {
                    let mut sum = simd.load_bytes(&TERM_INDICES[0]).look_up(&nibbles[2 * half]);
                    for term in 1..4 {
                        let addend = simd.load_bytes(&TERM_INDICES[term]).look_up(&nibbles[2 * half + term / 2]);
                        sum = sum.wrapping_add(addend);
                    }
                    *table = sum.to_array();
                }
            }
        }
    })
}

/// The dot products of one group of stored signs with the block's integer activations.
#[inline(always)]
pub fn dot_signs<S: Simd>(simd: S, signs: &Quads, SignTables([first, second]): &SignTables) -> S::F {
    let signs = simd.load_bytes(signs);
    let first_signs = signs.shift_and_mask(0, 15);
    let second_signs = signs.shift_and_mask(4, 15);
    let low = first_signs.look_up_each(&first[0]).wrapping_add(second_signs.look_up_each(&second[0]));
    let high = first_signs.look_up_each(&first[1]).wrapping_add(second_signs.look_up_each(&second[1]));
    simd.add_nibble_sums(low, high, GROUP as i16 * i16::from(BIAS))
}
