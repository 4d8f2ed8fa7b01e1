//! Prometheus metrics, under vLLM's names wherever it has one.

use crate::{job::Served, timing::Timing};
use prometheus::{Gauge, Histogram, HistogramOpts, IntCounter, Opts, Registry, TextEncoder};
use std::{collections::HashMap, time::Duration};

/// The upper bounds of the histograms' buckets, in seconds.
const TOKEN_BUCKETS: [f64; 16] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 40.0];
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
        let histogram = |name: &str, help: &str, buckets: &[f64]| {
            let options = HistogramOpts::new(format!("vllm:{name}_seconds"), help).buckets(buckets.into());
            Histogram::with_opts(options).expect("the names and buckets are valid")
        };
        Self {
            first_token: histogram("time_to_first_token", "From arrival to the first token.", &REQUEST_BUCKETS),
            inter_token: histogram("inter_token_latency", "From one token to the next.", &TOKEN_BUCKETS),
            per_token: histogram("request_time_per_output_token", "A generation's mean of that.", &TOKEN_BUCKETS),
            end_to_end: histogram("e2e_request_latency", "From arrival to the last token.", &REQUEST_BUCKETS),
            queue: histogram("request_queue_time", "From arrival to a place in the batch.", &REQUEST_BUCKETS),
            inference: histogram("request_inference_time", "From that to the last token.", &REQUEST_BUCKETS),
            prefill: histogram("request_prefill_time", "From that to the first token.", &REQUEST_BUCKETS),
            decode: histogram("request_decode_time", "From the first token to the last.", &REQUEST_BUCKETS),
        }
    }
}

impl Latencies {
    /// For a generation that has ended after so many tokens.
    pub fn observe(&self, timing: &Timing, tokens: usize) {
        let observe = |histogram: &Histogram, time: Duration| histogram.observe(time.as_secs_f64());
        observe(&self.queue, timing.queue());
        observe(&self.prefill, timing.prefill());
        observe(&self.decode, timing.decode());
        observe(&self.inference, timing.prefill() + timing.decode());
        observe(&self.end_to_end, timing.queue() + timing.prefill() + timing.decode());
        if tokens > 1 {
            observe(&self.per_token, timing.decode().div_f64((tokens - 1) as f64));
        }
    }
}

pub fn render(served: &Served) -> prometheus::Result<String> {
    let now = served.model.activity();
    let labels = HashMap::from([("model_name".into(), served.names[0].clone())]);
    let registry = Registry::new_custom(None, Some(labels))?;
    let gauge = |registry: &Registry, options: Opts, value: f64| {
        let gauge = Gauge::with_opts(options)?;
        gauge.set(value);
        registry.register(Box::new(gauge))
    };
    let usage = now.used_pages as f64 / now.pages.max(1) as f64;
    for (name, help, value) in [
        ("vllm:num_requests_running", "Generations in the batch.", now.running as f64),
        ("vllm:num_requests_waiting", "Generations in the queue.", now.waiting as f64),
        ("vllm:kv_cache_usage_perc", "The share of the cache that running generations hold, from 0 to 1.", usage),
        ("lowbeam:resident_skills", "Skills on the device.", now.resident_skills as f64),
        ("vllm:gpu_cache_usage_perc", "The older name of vllm:kv_cache_usage_perc.", usage),
    ] {
        gauge(&registry, Opts::new(name, help), value)?;
    }
    let cache = Opts::new("vllm:cache_config_info", "The tokens in a page of the cache, and its pages.")
        .const_label("block_size", now.page_tokens.to_string())
        .const_label("num_gpu_blocks", now.pages.to_string());
    // As in vLLM, this one does not name the model.
    let unlabelled = Registry::new();
    gauge(&unlabelled, cache, 1.0)?;
    for (name, help, value) in [
        ("vllm:prompt_tokens_total", "Tokens in prompts, cached or not.", now.prompt_tokens),
        ("vllm:prefix_cache_queries_total", "Prompt tokens looked for in the cache.", now.prompt_tokens),
        ("vllm:prefix_cache_hits_total", "Prompt tokens found in the cache.", now.cached_tokens),
        ("vllm:generation_tokens_total", "Tokens generated.", now.generated_tokens),
        ("vllm:num_preemptions_total", "Times that a generation gave up its pages and waited again.", now.preemptions),
        ("vllm:spec_decode_num_draft_tokens_total", "Tokens that were guessed.", now.drafted_tokens),
        ("vllm:spec_decode_num_accepted_tokens_total", "Guesses that were right.", now.accepted_tokens),
        ("lowbeam:skill_loads_total", "Times that a skill was put on the device.", now.skill_loads),
        ("lowbeam:steps_total", "Steps of the model.", now.steps),
    ] {
        let counter = IntCounter::new(name, help)?;
        counter.inc_by(value);
        registry.register(Box::new(counter))?;
    }
    let Latencies { first_token, inter_token, per_token, end_to_end, queue, inference, prefill, decode } =
        served.latencies.clone();
    for histogram in [first_token, inter_token, per_token, end_to_end, queue, inference, prefill, decode] {
        registry.register(Box::new(histogram))?;
    }
    TextEncoder::new().encode_to_string(&[registry.gather(), unlabelled.gather()].concat())
}
