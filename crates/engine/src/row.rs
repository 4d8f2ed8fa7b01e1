//! Loops over a whole row of logits, in lanes so that the compiler vectorises them.

const LANES: usize = 16;

/// Folds each lane on its own. The order is fixed, so every machine gets the same bits.
fn fold(row: &[f32], start: f32, next: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let (chunks, rest) = row.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        lanes = std::array::from_fn(|i| next(lanes[i], chunk[i]));
    }
    lanes.iter_mut().zip(rest).for_each(|(lane, &x)| *lane = next(*lane, x));
    lanes
}

pub fn is_finite(row: &[f32]) -> bool {
    // Zero times a number is zero; times infinity or NaN it is NaN.
    fold(row, 0.0, |sum, x| sum + x * 0.0).iter().all(|&lane| lane == 0.0)
}

pub(crate) fn max(row: &[f32]) -> f32 {
    fold(row, f32::MIN, |max, x| if x > max { x } else { max }).into_iter().fold(f32::MIN, f32::max)
}

/// The first of the largest.
pub(crate) fn argmax(row: &[f32]) -> usize {
    let mut first = None;
    for_each_from(row, max(row), |at, _| {
        first.get_or_insert(at);
        f32::INFINITY
    });
    first.unwrap_or(0)
}

/// The sum of the numbers that are at least `floor`.
pub(crate) fn sum_from(row: &[f32], floor: f32) -> f32 {
    fold(row, 0.0, |sum, x| sum + if x >= floor { x } else { 0.0 }).iter().sum()
}

/// Visits, in order, the numbers that are at least `floor`. Each visit returns the floor for the rest.
pub(crate) fn for_each_from(row: &[f32], mut floor: f32, mut visit: impl FnMut(usize, f32) -> f32) {
    let (chunks, rest) = row.as_chunks::<LANES>();
    let mut scan = |start: usize, chunk: &[f32], floor: &mut f32| {
        for (i, &x) in chunk.iter().enumerate() {
            if x >= *floor {
                *floor = visit(start + i, x);
            }
        }
    };
    for (c, chunk) in chunks.iter().enumerate() {
        if chunk.iter().fold(false, |any, &x| any | (x >= floor)) {
            scan(c * LANES, chunk, &mut floor);
        }
    }
    scan(row.len() - rest.len(), rest, &mut floor);
}

/// The natural logarithm of a token's probability, and the `top` likeliest tokens with theirs, best first.
pub fn log_probabilities(row: &[f32], token: u32, top: usize) -> (f32, Vec<(u32, f32)>) {
    let peak = max(row);
    let log_sum = fold(row, 0.0, |sum, x| sum + exp(x - peak)).iter().copied().map(f64::from).sum::<f64>().ln() as f32;
    let mut best: Vec<(u32, f32)> = Vec::with_capacity(top + 1);
    for_each_from(row, f32::MIN, |id, logit| {
        best.insert(best.partition_point(|&(_, other)| other >= logit), (id as u32, logit));
        best.truncate(top);
        if best.len() < top { f32::MIN } else { best.last().map_or(f32::INFINITY, |&(_, least)| least) }
    });
    best.iter_mut().for_each(|(_, logit)| *logit = *logit - peak - log_sum);
    (row[token as usize] - peak - log_sum, best)
}

/// `e^x` for `x ≤ 0`, within a few units in the last place, and 0 below `e^-80`. Unlike the system's, it vectorises
/// and is the same everywhere, which keeps a seed's tokens the same.
pub(crate) fn exp(x: f32) -> f32 {
    /// Adding this rounds to an integer and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let bounded = if x > -80.0 { x } else { -80.0 };
    let shifted = bounded * std::f32::consts::LOG2_E + ROUND;
    let power = shifted - ROUND;
    let rest = bounded - power * LN_2[0] - power * LN_2[1];
    let series = TAYLOR[1..].iter().fold(TAYLOR[0], |sum, term| sum * rest + term);
    let scale = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x > -80.0 { series * scale } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_matches_the_system() {
        assert_eq!((exp(0.0), exp(-100.0), exp(f32::NEG_INFINITY)), (1.0, 0.0, 0.0));
        for x in (0..79_000).map(|i| i as f32 * -1e-3) {
            assert!((exp(x) / x.exp() - 1.0).abs() < 1e-6, "{x}");
        }
    }

    #[test]
    fn log_probabilities_are_those_of_the_softmax() {
        let row = [0.1f32, 0.4, 0.05, 0.25, 0.2].map(|p| p.ln() + 7.0);
        for (top, ids) in [(0, &[][..]), (2, &[1, 3]), (9, &[1, 3, 4, 0, 2])] {
            let (own, best) = log_probabilities(&row, 2, top);
            assert!((own.exp() - 0.05).abs() < 1e-6 && best.iter().map(|(id, _)| id).eq(ids));
            assert!(best.iter().all(|&(id, found)| (found + 7.0 - row[id as usize]).abs() < 1e-5));
        }
    }

    #[test]
    fn every_place_in_a_row_is_looked_at() {
        for len in [1, 15, 16, 17, 50] {
            for at in 0..len {
                let mut row = vec![-f32::MAX / 2.0; len];
                (row[at], row[len - 1]) = (-1.0, -1.0);
                assert!(is_finite(&row));
                assert_eq!(argmax(&row), at);
                for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                    row[at] = bad;
                    assert!(!is_finite(&row));
                }
            }
        }
    }
}
