//! Whether one set of schedules is faster than another, from times that are noisy.

/// The least noise that is assumed, as a share of a step's time.
pub const LEAST_NOISE: f64 = 0.002;

/// The seconds of a step with the old schedules and with the new, timed one after the other.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    pub old: f64,
    pub new: f64,
}

/// The outcome of some rounds.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    /// The median time with the old schedules.
    pub old_seconds: f64,
    /// The median of the rounds' ratios of speed, less 1.
    pub gain: f64,
    /// Twice the median deviation of those ratios.
    pub noise: f64,
}

impl Comparison {
    pub fn of(rounds: &[Round]) -> Self {
        let gains = rounds.iter().map(|round| round.old / round.new - 1.0);
        let gain = median(gains.clone());
        let deviation = median(gains.map(|round_gain| (round_gain - gain).abs()));
        let old_seconds = median(rounds.iter().map(|round| round.old));
        Self { old_seconds, gain, noise: LEAST_NOISE.max(2.0 * deviation) }
    }

    pub fn new_seconds(&self) -> f64 {
        self.old_seconds / (1.0 + self.gain)
    }

    pub fn is_faster(&self) -> bool {
        self.gain > self.noise
    }

    pub fn is_slower(&self) -> bool {
        self.gain < -self.noise
    }
}

/// There must be at least one value.
pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}
