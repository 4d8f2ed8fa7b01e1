//! The inner loop of the search: for each path, the symbols whose codes come nearest to its targets.
//!
//! The symbols are cut into [`SUBSETS`] runs, and each run gives its nearest. The distances are integers, so every
//! instruction set finds the same symbols.

use lowbeam_codec::Trellis;

/// The paths that are searched side by side.
pub const LANES: usize = 8;
/// The symbols that are found for each path.
pub const SUBSETS: usize = 4;
/// Targets are rounded to this fraction of a code.
const STEPS_PER_CODE: i32 = 8;
/// A *key* is a squared distance with a symbol in so many bits below it, so that the least key names the nearest.
const SYMBOL_FIELD_BITS: u32 = 10;
const SYMBOL_MASK: i32 = (1 << SYMBOL_FIELD_BITS) - 1;

/// What is searched for, with a lane for each path.
pub struct Query {
    /// The hash's product for symbol 0. Each further symbol adds the multiplier.
    pub first_products: [u32; LANES],
    /// The two targets, from [`round_target`].
    pub targets: [[i32; LANES]; 2],
}

pub type Symbols = [[u32; LANES]; SUBSETS];

/// A target, in codes, as a [`Query`] has it.
#[inline(always)]
pub fn round_target(target: f32) -> i32 {
    // Adding this leaves the nearest integer in the low bits of the sum.
    const ROUNDING_BIAS: f32 = 12_582_912.0;
    const LAST_CODE: f32 = 127.0;
    let target = if target < LAST_CODE { target } else { LAST_CODE };
    let target = if target > 0.0 { target } else { 0.0 };
    (target * STEPS_PER_CODE as f32 + ROUNDING_BIAS).to_bits() as i32 & 0xFFFF
}

#[inline(always)]
pub fn portable(trellis: Trellis, query: &Query) -> Symbols {
    let subset_len = (1 << trellis.symbol_bits()) / SUBSETS as u32;
    let mut symbols = Symbols::default();
    for (first, nearest) in (0..).step_by(subset_len as usize).zip(&mut symbols) {
        let mut least_keys = [i32::MAX; LANES];
        for symbol in first..first + subset_len {
            let step = trellis.multiplier().wrapping_mul(symbol);
            for (lane, least_key) in least_keys.iter_mut().enumerate() {
                let codes = Trellis::mix(query.first_products[lane].wrapping_add(step));
                let first_miss = (codes >> 16 & 255) as i32 * STEPS_PER_CODE - query.targets[0][lane];
                let second_miss = (codes >> 24) as i32 * STEPS_PER_CODE - query.targets[1][lane];
                let distance = first_miss * first_miss + second_miss * second_miss;
                *least_key = (*least_key).min(distance << SYMBOL_FIELD_BITS | symbol as i32);
            }
        }
        *nearest = least_keys.map(|key| (key & SYMBOL_MASK) as u32);
    }
    symbols
}

/// Gives the same as [`portable`], with both misses as the halves of a word.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx2")]
pub fn avx2(trellis: Trellis, query: &Query) -> Symbols {
    use bytemuck::cast;
    use std::arch::x86_64::*;
    // Each code goes to the upper byte of a half. Misses are then 32 times as large as in `portable`, which moves their
    // squares up by the bits of the symbol's field.
    const SPREAD_CODES: [i8; 16] = [-1, 2, -1, 3, -1, 6, -1, 7, -1, 10, -1, 11, -1, 14, -1, 15];
    let splat = |word: u32| _mm256_set1_epi32(word as i32);
    let first_targets = _mm256_slli_epi32::<5>(cast(query.targets[0]));
    let targets = _mm256_or_si256(first_targets, _mm256_slli_epi32::<21>(cast(query.targets[1])));

    let mut products: __m256i = cast(query.first_products);
    let mut symbol = _mm256_setzero_si256();
    let mut symbols = Symbols::default();
    for nearest in &mut symbols {
        let mut least_keys = _mm256_set1_epi32(i32::MAX);
        for _ in 0..(1 << trellis.symbol_bits()) / SUBSETS {
            let hash = _mm256_and_si256(products, splat(Trellis::HASH_MASK));
            let codes = _mm256_add_epi32(_mm256_mullo_epi32(hash, splat(Trellis::MIXER)), splat(Trellis::BIAS));
            let misses = _mm256_sub_epi16(_mm256_shuffle_epi8(codes, cast([SPREAD_CODES; 2])), targets);
            least_keys = _mm256_min_epi32(least_keys, _mm256_or_si256(_mm256_madd_epi16(misses, misses), symbol));
            products = _mm256_add_epi32(products, splat(trellis.multiplier()));
            symbol = _mm256_add_epi32(symbol, splat(1));
        }
        *nearest = cast(_mm256_and_si256(least_keys, _mm256_set1_epi32(SYMBOL_MASK)));
    }
    symbols
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_finds_the_nearest_symbol_of_each_subset() {
        let mut rng = fastrand::Rng::with_seed(1);
        for trellis in Trellis::all() {
            let windows: [u32; LANES] = std::array::from_fn(|_| trellis.next_window(rng.u32(..), 0));
            // Some targets lie beyond the codes.
            let targets = [(); 2].map(|()| [(); LANES].map(|()| round_target(200.0 * rng.f32() - 36.0)));
            let first_products = windows.map(|window| window.wrapping_mul(trellis.multiplier()));
            let query = Query { first_products, targets };

            let subset_len = (1 << trellis.symbol_bits()) / SUBSETS as u32;
            let nearest = |subset: usize, lane: usize| {
                let distance = |symbol: &u32| {
                    let codes = trellis.codes(windows[lane] | symbol);
                    (0..2).map(|i| (STEPS_PER_CODE * i32::from(codes[i]) - targets[i][lane]).pow(2)).sum::<i32>()
                };
                (subset as u32 * subset_len..).take(subset_len as usize).min_by_key(distance).unwrap()
            };
            let expected: Symbols = std::array::from_fn(|subset| std::array::from_fn(|lane| nearest(subset, lane)));
            assert_eq!(portable(trellis, &query), expected);
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") {
                // SAFETY: this CPU has AVX2.
                assert_eq!(unsafe { avx2(trellis, &query) }, expected);
            }
        }
    }
}
