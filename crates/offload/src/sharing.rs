//! Divides the experts that the cache lacks between the link to the GPU and the CPU.

/// The CPU multiplies about so many rows by an expert in the time that it takes to read it.
const ROWS_PER_READ: f64 = 4.0;
/// The CPU's speed until it has been timed.
const FIRST_CPU_BYTES_PER_SECOND: f64 = 30e9;
/// The weight of each new timing in the estimate of the CPU's speed.
const SMOOTHING: f64 = 0.05;
/// One timing counts as no more than so many times the estimate, since a thread may have lost its core.
const MAX_SURPRISE: f64 = 2.0;
/// While the CPU gets no work, it is taken to be faster by this share at each layer, and so is tried again in the end.
const OPTIMISM: f64 = 0.002;
/// Over a slow link no copy pays at once. This share of the CPU's time goes to copies all the same, or the cache would
/// never follow the router.
const REFRESH_SHARE: f64 = 0.1;

pub struct Sharing {
    pub link_bytes_per_second: f64,
    pub cpu_bytes_per_second: f64,
    /// Whether the CPU can compute while the link copies.
    is_concurrent: bool,
    /// Whether the estimate of the CPU's speed follows its timings.
    adapts: bool,
    /// The seconds that have been saved up for copies which only refresh the cache.
    refresh_seconds: f64,
}

impl Sharing {
    pub fn new(link_bytes_per_second: f64, is_concurrent: bool) -> Self {
        let cpu_bytes_per_second = FIRST_CPU_BYTES_PER_SECOND;
        Self { link_bytes_per_second, cpu_bytes_per_second, is_concurrent, adapts: true, refresh_seconds: 0.0 }
    }

    /// Takes both to be equally fast.
    pub fn even() -> Self {
        Self { adapts: false, ..Self::new(FIRST_CPU_BYTES_PER_SECOND, true) }
    }

    /// How many of the misses to copy, from the first on. `rows` has the number of each one's rows, the greatest first.
    pub fn fetch_count(&mut self, rows: &[usize], expert_bytes: usize, has_cache: bool) -> usize {
        let copy_seconds = expert_bytes as f64 / self.link_bytes_per_second;
        let read_seconds = expert_bytes as f64 / self.cpu_bytes_per_second;
        let mut cpu_seconds = read_seconds * reads(rows);
        let mut best = (cpu_seconds, 0);
        for (count, rows) in (1..).zip(rows) {
            cpu_seconds -= read_seconds * reads(&[*rows]);
            let link_seconds = count as f64 * copy_seconds;
            let seconds = if self.is_concurrent { link_seconds.max(cpu_seconds) } else { link_seconds + cpu_seconds };
            if seconds <= best.0 {
                best = (seconds, count);
            }
        }
        let (seconds, count) = best;
        if self.adapts && count > 0 && count == rows.len() {
            self.cpu_bytes_per_second *= 1.0 + OPTIMISM;
        }
        if count > 0 || rows.is_empty() || !has_cache {
            return count;
        }
        self.refresh_seconds += REFRESH_SHARE * seconds;
        let refreshes = self.refresh_seconds >= copy_seconds;
        if refreshes {
            self.refresh_seconds = 0.0;
        }
        refreshes.into()
    }

    /// Notes how long the CPU has taken for experts with so many rows each.
    pub fn record_cpu_time(&mut self, rows: &[usize], expert_bytes: usize, seconds: f64) {
        if self.adapts {
            let expected_seconds = reads(rows) * expert_bytes as f64 / self.cpu_bytes_per_second;
            let surprise = (seconds / expected_seconds).min(MAX_SURPRISE);
            self.cpu_bytes_per_second /= 1.0 + SMOOTHING * (surprise - 1.0);
        }
    }
}

/// The CPU's work for experts with so many rows each, as a number of reads of an expert.
fn reads(rows: &[usize]) -> f64 {
    rows.iter().map(|&rows| (rows as f64 / ROWS_PER_READ).max(1.0)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: usize = 3_000_000;

    #[test]
    fn misses_are_shared_in_the_ratio_of_the_speeds() {
        assert_eq!(Sharing::new(30e9, true).fetch_count(&[1; 8], BYTES, true), 4);
        assert_eq!(Sharing::new(10e9, true).fetch_count(&[1; 8], BYTES, true), 2);
        assert_eq!(Sharing::new(10e9, true).fetch_count(&[], BYTES, true), 0);
    }

    #[test]
    fn a_link_that_the_cpu_must_feed_gets_only_experts_with_many_rows() {
        assert_eq!(Sharing::new(5e9, false).fetch_count(&[90, 40, 20, 1], BYTES, false), 2);
    }

    #[test]
    fn a_slow_link_still_refreshes_a_cache() {
        let fetched = |has_cache| {
            let mut sharing = Sharing::new(1e9, true);
            (0..1000).map(|_| sharing.fetch_count(&[1; 3], BYTES, has_cache)).sum::<usize>()
        };
        assert!((8..=10).contains(&fetched(true)));
        assert_eq!(fetched(false), 0);
    }

    #[test]
    fn the_cpu_gets_work_again_after_a_busy_spell() {
        let mut sharing = Sharing::new(30e9, true);
        for _ in 0..200 {
            sharing.record_cpu_time(&[1; 4], BYTES, 1.0);
        }
        assert_eq!(sharing.fetch_count(&[1; 8], BYTES, true), 8);
        for _ in 0..5000 {
            let computed = 8 - sharing.fetch_count(&[1; 8], BYTES, true);
            if computed > 0 {
                sharing.record_cpu_time(&[1; 8][..computed], BYTES, (computed * BYTES) as f64 / 90e9);
            }
        }
        assert_eq!(sharing.fetch_count(&[1; 8], BYTES, true), 2);
    }
}
