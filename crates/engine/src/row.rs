//! Loops over a whole row of logits. They work in lanes, so that the compiler vectorises them, and in a fixed order, so
//! that every machine gets the same bits.

const LANES: usize = 16;

/// Folds each lane on its own. Lane `i` gets the numbers at `i`, `i + LANES`, and so on.
fn fold_lanes(row: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let (chunks, rest) = row.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        lanes = std::array::from_fn(|i| combine(lanes[i], chunk[i]));
    }
    for (lane, &x) in lanes.iter_mut().zip(rest) {
        *lane = combine(*lane, x);
    }
    lanes
}

/// Whether no number is infinite or NaN.
pub fn is_finite(row: &[f32]) -> bool {
    // Zero times a number is zero; times infinity or NaN it is NaN.
    fold_lanes(row, 0.0, |sum, x| sum + x * 0.0).iter().all(|&lane| lane == 0.0)
}

pub(crate) fn max(row: &[f32]) -> f32 {
    let lanes = fold_lanes(row, f32::MIN, |max, x| if x > max { x } else { max });
    lanes.into_iter().fold(f32::MIN, f32::max)
}

/// The index of the largest number, and of the first if several are equal.
pub(crate) fn argmax(row: &[f32]) -> usize {
    let mut first = None;
    visit_at_least(row, max(row), |index, _| {
        first.get_or_insert(index);
        f32::INFINITY
    });
    first.unwrap_or(0)
}

/// The sum of the numbers that are at least `threshold`.
pub(crate) fn sum_at_least(row: &[f32], threshold: f32) -> f32 {
    fold_lanes(row, 0.0, |sum, x| sum + if x >= threshold { x } else { 0.0 }).iter().sum()
}

/// Calls `visit(index, number)`, in order, for the numbers that are at least `threshold`. Each call returns the
/// threshold for the rest of the row; infinity skips all that are finite.
pub(crate) fn visit_at_least(row: &[f32], mut threshold: f32, mut visit: impl FnMut(usize, f32) -> f32) {
    let mut scan = |start: usize, chunk: &[f32], threshold: &mut f32| {
        for (offset, &x) in chunk.iter().enumerate() {
            if x >= *threshold {
                *threshold = visit(start + offset, x);
            }
        }
    };
    let (chunks, rest) = row.as_chunks::<LANES>();
    for (chunk_index, chunk) in chunks.iter().enumerate() {
        // Unlike `any`, this has no branches, so one vector comparison skips a chunk.
        if chunk.iter().fold(false, |any, &x| any | (x >= threshold)) {
            scan(chunk_index * LANES, chunk, &mut threshold);
        }
    }
    scan(row.len() - rest.len(), rest, &mut threshold);
}

/// The natural logarithm of a token's probability, and the `top` likeliest tokens with theirs, best first.
pub fn log_probabilities(row: &[f32], token: u32, top: usize) -> (f32, Vec<(u32, f32)>) {
    let max_logit = max(row);
    let lane_sums = fold_lanes(row, 0.0, |sum, x| sum + exp(x - max_logit));
    let log_sum = lane_sums.into_iter().map(f64::from).sum::<f64>().ln() as f32;
    let log_softmax = |logit: f32| logit - max_logit - log_sum;

    let mut best: Vec<(u32, f32)> = Vec::with_capacity(top + 1);
    visit_at_least(row, f32::MIN, |id, logit| {
        let rank = best.partition_point(|&(_, other)| other >= logit);
        best.insert(rank, (id as u32, logit));
        best.truncate(top);
        // Once the list is full, only a logit that reaches its last can enter.
        if best.len() < top { f32::MIN } else { best.last().map_or(f32::INFINITY, |&(_, least)| least) }
    });
    for (_, logit) in &mut best {
        *logit = log_softmax(*logit);
    }
    (log_softmax(row[token as usize]), best)
}

/// `e^x` for `x ≤ 0`, within a few units in the last place, and 0 below `e^-80`. Unlike the system's, it vectorises
/// and is the same everywhere, which keeps a seed's tokens the same.
///
/// It writes `x = n · ln 2 + r` with a whole `n`, takes `e^r` from a Taylor series, and multiplies by `2^n`.
pub(crate) fn exp(x: f32) -> f32 {
    const MIN_ARGUMENT: f32 = -80.0;
    /// Adding 1.5 · 2^23 rounds to a whole number, and leaves that in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    /// `ln 2` in two parts. The first has so few bits that `n` times it is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    /// The highest power comes first.
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    const EXPONENT_BIAS: u32 = 127;
    const MANTISSA_BITS: u32 = 23;

    let bounded = if x > MIN_ARGUMENT { x } else { MIN_ARGUMENT };
    let shifted = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let n = shifted - ROUNDER;
    let r = bounded - n * LN_2_HIGH - n * LN_2_LOW;
    let series = TAYLOR[1..].iter().fold(TAYLOR[0], |sum, coefficient| sum * r + coefficient);
    let two_to_n = f32::from_bits(shifted.to_bits().wrapping_add(EXPONENT_BIAS) << MANTISSA_BITS);
    if x > MIN_ARGUMENT { series * two_to_n } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_matches_the_system() {
        assert_eq!(exp(0.0), 1.0);
        assert_eq!(exp(-100.0), 0.0);
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        for x in (0..79_000).map(|i| i as f32 * -1e-3) {
            assert!((exp(x) / x.exp() - 1.0).abs() < 1e-6, "{x}");
        }
    }

    #[test]
    fn log_probabilities_are_those_of_the_softmax() {
        const SHIFT: f32 = 7.0;
        let row = [0.1f32, 0.4, 0.05, 0.25, 0.2].map(|probability| probability.ln() + SHIFT);
        for (top, expected_ids) in [(0, &[][..]), (2, &[1, 3]), (9, &[1, 3, 4, 0, 2])] {
            let (of_token, best) = log_probabilities(&row, 2, top);
            assert!((of_token.exp() - 0.05).abs() < 1e-6);
            assert!(best.iter().map(|(id, _)| id).eq(expected_ids));
            assert!(best.iter().all(|&(id, found)| (found + SHIFT - row[id as usize]).abs() < 1e-5));
        }
    }

    #[test]
    fn every_index_in_a_row_is_looked_at() {
        for len in [1, 15, 16, 17, 50] {
            for index in 0..len {
                let mut row = vec![-f32::MAX / 2.0; len];
                row[index] = -1.0;
                row[len - 1] = -1.0;
                assert!(is_finite(&row));
                assert_eq!(argmax(&row), index);
                for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                    row[index] = bad;
                    assert!(!is_finite(&row));
                }
            }
        }
    }
}
