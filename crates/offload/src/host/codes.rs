//! The exact dot products of one chunk's codes with integer activations.
//!
//! A vector stands for half of the warp that would read the chunk on a GPU, with a lane for each of its lanes. Each
//! step takes two codes of each lane, as numbers of 16 bits.

use super::input::{InputChunk, STEPS};
use lowbeam_cpu::simd::{Bytes, Quads, Simd};
use lowbeam_cpu::{unrolled, vectorized};
use lowbeam_gpu::kernel::{Layout, low_bits};

/// The most words that a lane has for its two rows.
const MAX_LANE_WORDS: usize = 16;

/// The dot products as `[half of the warp][row of the lane][first or last 16 of its columns]`.
pub type Dots<S> = [[[<S as Simd>::F; 2]; 2]; 2];

/// Takes any codebook, the chunk's codes and its activations.
pub type DotCodes<S> = fn(S, &[u8; 16], &[Quads], &InputChunk, &mut Dots<S>);

/// The kernel for a layout with plain chunks.
pub fn kernel<S: Simd>(layout: &Layout) -> DotCodes<S> {
    fn of_order<S: Simd, const FIELD: usize>(layout: &Layout) -> DotCodes<S> {
        match layout.bits {
            1 => dot_codes::<S, 1, FIELD, false>,
            2 => dot_codes::<S, 2, FIELD, false>,
            3 => dot_codes::<S, 3, FIELD, false>,
            4 if layout.codebook.is_some() => dot_codes::<S, 4, FIELD, true>,
            4 => dot_codes::<S, 4, FIELD, false>,
            5 => dot_codes::<S, 5, FIELD, false>,
            6 => dot_codes::<S, 6, FIELD, false>,
            8 => dot_codes::<S, 8, FIELD, false>,
            bits => unreachable!("no layout has codes of {bits} bits"),
        }
    }
    if layout.bytewise { of_order::<S, 8>(layout) } else { of_order::<S, 16>(layout) }
}

/// Each word has the codes of neighbouring columns in its fields of `FIELD` bits.
fn dot_codes<S: Simd, const BITS: usize, const FIELD: usize, const HAS_CODEBOOK: bool>(
    simd: S,
    codebook: &[u8; 16],
    codes: &[Quads],
    x: &InputChunk,
    dots: &mut Dots<S>,
) {
    vectorized!(simd, {
        let low = const { low_bits(BITS) };
        let high = BITS - low;
        let codes = &codes[..4 * BITS];
        let mut words = [simd.load_bytes(&codes[0]); MAX_LANE_WORDS];
        for half_warp in 0..2 {
            transpose::<S, BITS>(simd, codes, half_warp, &mut words);
            for lane_row in 0..2 {
                let words = &words[lane_row * BITS..][..BITS];
                let mut sums = [simd.start_sums(&[0, 0]); 2];
                unrolled!(step in [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15] {
                    // With fields of 8 bits, a word's even bytes and its odd ones take a step each.
                    let index = step * FIELD / 16;
                    let byte_shift = step * FIELD % 16;
                    let shift = (index * low % FIELD + byte_shift) as i32;
                    let mut pair = words[index * low / FIELD].shift_and_mask_u16(shift, (1 << low) - 1);
                    if const { BITS > low_bits(BITS) } {
                        let shift = (index * high % FIELD + byte_shift) as i32 - low as i32;
                        let word = words[low + index * high / FIELD];
                        pair = pair.or(word.shift_and_mask_u16(shift, ((1 << high) - 1) << low));
                    }
                    if HAS_CODEBOOK {
                        pair = pair.look_up(codebook).shift_and_mask_u16(0, 255);
                    }
                    let half = step / (STEPS / 2);
                    sums[half] = simd.dot_i16(sums[half], pair, &x.pairs[step]);
                });
                for half in 0..2 {
                    dots[half_warp][lane_row][half] = simd.finish_widened_sums(sums[half]);
                }
            }
        }
    });
}

/// Gives each of a lane's `2 · BITS` words a vector. In memory, a lane has four words together, or two if `BITS` is
/// odd.
#[inline(always)]
fn transpose<S: Simd, const BITS: usize>(
    simd: S,
    codes: &[Quads],
    half_warp: usize,
    words: &mut [S::B; MAX_LANE_WORDS],
) {
    let together = if BITS.is_multiple_of(2) { 4 } else { 2 };
    for load in 0..2 * BITS / together {
        let vectors = &codes[(2 * load + half_warp) * together..][..together];
        let words = &mut words[load * together..][..together];
        let [even, odd] = simd.load_bytes(&vectors[0]).deinterleave_words(simd.load_bytes(&vectors[1]));
        if together == 2 {
            [words[0], words[1]] = [even, odd];
        } else {
            let [next_even, next_odd] = simd.load_bytes(&vectors[2]).deinterleave_words(simd.load_bytes(&vectors[3]));
            [words[0], words[2]] = even.deinterleave_words(next_even);
            [words[1], words[3]] = odd.deinterleave_words(next_odd);
        }
    }
}
