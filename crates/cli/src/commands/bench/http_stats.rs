//! The figures of `bench --serve`, from the times at which tokens came.
//!
//! A *wave* is the streams of one repetition, whose requests were sent at once.

use super::http_client::{StreamTiming, Workload};
use serde::Serialize;

/// The result of one workload. Its fields are the keys of the JSON output.
#[derive(Serialize)]
pub struct ServeMeasurement {
    /// It is always `serve`.
    pub test: &'static str,
    #[serde(flatten)]
    pub workload: Workload,
    /// The median of `samples`.
    pub tokens_per_second: f64,
    /// Each wave's generated tokens a second, from its first request to its last token.
    pub samples: Vec<f64>,
    /// `tokens_per_second` with the prompts' tokens counted too.
    pub total_tokens_per_second: f64,
    /// The speed while every stream is decoding. There is none if they never all are.
    pub decode_tokens_per_second: Option<f64>,
    /// The time to first token (TTFT).
    pub first_token_ms: Option<Percentiles>,
    /// The inter-token latency (ITL).
    pub inter_token_ms: Option<Percentiles>,
    /// The median TTFT of a lone request whose prefix the server has not seen.
    pub cold_first_token_ms: Option<f64>,
    /// The mean tokens that a request found in the prefix cache, as the server reports them.
    pub cached_tokens: f64,
}

#[derive(Clone, Copy, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
}

pub fn summarise(workload: Workload, waves: &[Vec<StreamTiming>], cold_first_token_ms: &[f64]) -> ServeMeasurement {
    let samples: Vec<f64> = waves.iter().filter_map(|wave| overall_speed(wave, workload)).collect();
    let tokens_per_second = median(samples.iter().copied()).unwrap_or(0.0);
    let streams: Vec<&StreamTiming> = waves.iter().flatten().collect();
    let token_pairs = streams.iter().flat_map(|stream| stream.token_times.windows(2));
    let gaps_ms = token_pairs.map(|pair| 1e3 * (pair[1] - pair[0]).as_secs_f64());
    ServeMeasurement {
        test: "serve",
        workload,
        tokens_per_second,
        samples,
        total_tokens_per_second: tokens_per_second * workload.tokens_per_stream() as f64 / workload.new_tokens as f64,
        decode_tokens_per_second: median(waves.iter().filter_map(|wave| decode_speed(wave))),
        first_token_ms: percentiles(streams.iter().map(|stream| stream.first_token_ms())),
        inter_token_ms: percentiles(gaps_ms),
        cold_first_token_ms: median(cold_first_token_ms.iter().copied()),
        cached_tokens: streams.iter().map(|stream| stream.cached_tokens as f64).sum::<f64>() / streams.len() as f64,
    }
}

/// The generated tokens a second, from a wave's first request to its last token.
fn overall_speed(wave: &[StreamTiming], workload: Workload) -> Option<f64> {
    let start = wave.iter().map(|stream| stream.sent).min()?;
    let end = wave.iter().map(StreamTiming::last_token).max()?;
    Some((workload.streams * workload.new_tokens) as f64 / (end - start).as_secs_f64())
}

/// The sum of the streams' speeds while all of them decode: from when the last of them has its first token, until the
/// first of them has its last. There is none if any stream has fewer than two tokens in that time.
fn decode_speed(wave: &[StreamTiming]) -> Option<f64> {
    let start = wave.iter().map(StreamTiming::first_token).max()?;
    let end = wave.iter().map(StreamTiming::last_token).min()?;
    let mut total_speed = 0.0;
    for stream in wave {
        let times: Vec<_> = stream.token_times.iter().copied().filter(|time| (start..=end).contains(time)).collect();
        let duration = *times.last()? - *times.first()?;
        if duration.is_zero() {
            return None;
        }
        total_speed += (times.len() - 1) as f64 / duration.as_secs_f64();
    }
    Some(total_speed)
}

/// Each percentile is interpolated between the two nearest ranks. There are none of no values.
fn percentiles(values: impl Iterator<Item = f64>) -> Option<Percentiles> {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    let last_index = sorted.len().checked_sub(1)?;
    let quantile = |share: f64| {
        let rank = share * last_index as f64;
        sorted[rank as usize] * (1.0 - rank.fract()) + sorted[rank.ceil() as usize] * rank.fract()
    };
    Some(Percentiles { p50: quantile(0.5), p90: quantile(0.9), p99: quantile(0.99) })
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    percentiles(values).map(|percentiles| percentiles.p50)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::{Duration, Instant};

    #[track_caller]
    fn assert_close(got: f64, expected: f64) {
        assert!((got - expected).abs() < 1e-6, "{got} is not {expected}");
    }

    #[test]
    fn decoding_counts_only_while_all_streams_decode() {
        let sent = Instant::now();
        let stream = |milliseconds: [u64; 5]| {
            let token_times = milliseconds.map(|ms| sent + Duration::from_millis(ms)).to_vec();
            StreamTiming { sent, token_times, cached_tokens: 0 }
        };
        let workload = Workload { streams: 2, prefix_tokens: 0, prompt_tokens: 15, new_tokens: 5 };
        // The second prompt holds the first stream up. Then each gets a token every 10 ms, and the second ends alone.
        let wave = vec![stream([100, 214, 224, 234, 244]), stream([214, 224, 234, 244, 250])];
        let result = summarise(workload, &[wave], &[]);
        assert_close(result.tokens_per_second, 40.0);
        assert_close(result.total_tokens_per_second, 160.0);
        assert_close(result.decode_tokens_per_second.unwrap(), 200.0);
        assert_close(result.first_token_ms.unwrap().p50, 157.0);
        assert_close(result.first_token_ms.unwrap().p90, 202.6);
        assert_close(result.inter_token_ms.unwrap().p50, 10.0);
        assert_eq!(decode_speed(&[stream([1, 2, 3, 4, 5]), stream([6, 7, 8, 9, 10])]), None);
    }
}
