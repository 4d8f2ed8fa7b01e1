//! The random numbers of sampling. The generator keeps no state, so a token's number depends only on the seed and on
//! the token's index in the answer, and not on batching, preemption or draft tokens.

/// Number `index` of a seed's stream, in `[0, 1)`.
pub(super) fn uniform(seed: u64, index: u64) -> f64 {
    // The seed is mixed first, so that related seeds give unrelated streams.
    let bits = split_mix_64(split_mix_64(seed, 0), index);
    (bits >> (u64::BITS - f64::MANTISSA_DIGITS)) as f64 / (1u64 << f64::MANTISSA_DIGITS) as f64
}

/// Output number `index` of SplitMix64, from a starting state.
fn split_mix_64(state: u64, index: u64) -> u64 {
    let z = state.wrapping_add((index + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

#[cfg(test)]
mod tests {
    /// The values are those of Java's `SplittableRandom(1234567).nextLong()`.
    #[test]
    fn the_generator_is_split_mix_64() {
        let expected = [6457827717110365317, 3203168211198807973, 9817491932198370423];
        assert_eq!([0, 1, 2].map(|index| super::split_mix_64(1234567, index)), expected);
    }
}
