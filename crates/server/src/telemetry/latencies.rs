//! Prometheus histograms of latencies, under vLLM's names.

use super::timing::Timing;
use prometheus::{Histogram, HistogramOpts};
use std::time::Duration;

/// The upper bounds of the buckets for the time of one token, in seconds.
const TOKEN_BUCKETS: [f64; 16] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 40.0];
/// The upper bounds of the buckets for a request or one of its phases, in seconds.
const REQUEST_BUCKETS: [f64; 18] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0, 2560.0];

/// The histograms. Clones share their counts.
#[derive(Clone)]
pub struct Latencies {
    pub first_token: Histogram,
    pub inter_token: Histogram,
    per_token: Histogram,
    end_to_end: Histogram,
    queue: Histogram,
    inference: Histogram,
    prefill: Histogram,
    decode: Histogram,
}

impl Default for Latencies {
    fn default() -> Self {
        let per_token = |name, help| histogram(name, help, &TOKEN_BUCKETS);
        let per_request = |name, help| histogram(name, help, &REQUEST_BUCKETS);
        Self {
            first_token: per_request("time_to_first_token", "From arrival to the first token."),
            inter_token: per_token("inter_token_latency", "From one token to the next."),
            per_token: per_token("request_time_per_output_token", "A generation's mean inter-token latency."),
            end_to_end: per_request("e2e_request_latency", "From arrival to the last token."),
            queue: per_request("request_queue_time", "From arrival to a sequence slot."),
            inference: per_request("request_inference_time", "From a sequence slot to the last token."),
            prefill: per_request("request_prefill_time", "From a sequence slot to the first token."),
            decode: per_request("request_decode_time", "From the first token to the last."),
        }
    }
}

impl Latencies {
    /// Records the phases of a generation that has ended.
    pub fn observe_generation(&self, timing: &Timing, generated_tokens: usize) {
        let observe = |histogram: &Histogram, time: Duration| histogram.observe(time.as_secs_f64());
        observe(&self.queue, timing.queue());
        observe(&self.prefill, timing.prefill());
        observe(&self.decode, timing.decode());
        observe(&self.inference, timing.prefill() + timing.decode());
        observe(&self.end_to_end, timing.queue() + timing.prefill() + timing.decode());
        if generated_tokens > 1 {
            observe(&self.per_token, timing.decode().div_f64((generated_tokens - 1) as f64));
        }
    }

    pub fn histograms(&self) -> [&Histogram; 8] {
        let Self { first_token, inter_token, per_token, end_to_end, queue, inference, prefill, decode } = self;
        [first_token, inter_token, per_token, end_to_end, queue, inference, prefill, decode]
    }
}

fn histogram(name: &str, help: &str, buckets: &[f64]) -> Histogram {
    let options = HistogramOpts::new(format!("vllm:{name}_seconds"), help).buckets(buckets.into());
    Histogram::with_opts(options).expect("the names and buckets are valid")
}
