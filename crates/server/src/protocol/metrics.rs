//! `/metrics`: Prometheus metrics, under vLLM's names wherever it has one.

use crate::served::ServedModel;
use lowbeam::Activity;
use prometheus::{Gauge, IntCounter, Opts, Registry, Result, TextEncoder};
use std::collections::HashMap;

/// The page in Prometheus's text format. The model keeps the counts, so the registry is made afresh for each scrape.
pub fn render(served: &ServedModel) -> Result<String> {
    let activity = served.model.activity();
    let labels = HashMap::from([("model_name".into(), served.names[0].clone())]);
    let registry = Registry::new_custom(None, Some(labels))?;
    register_gauges(&registry, &activity)?;
    register_counters(&registry, &activity)?;
    for histogram in served.latencies.histograms() {
        registry.register(Box::new(histogram.clone()))?;
    }

    // As in vLLM, this one does not name the model.
    let unlabelled = Registry::new();
    let cache_config = Opts::new("vllm:cache_config_info", "The tokens in a page of the KV cache, and its pages.")
        .const_label("block_size", activity.page_tokens.to_string())
        .const_label("num_gpu_blocks", activity.pages.to_string());
    register_gauge(&unlabelled, cache_config, 1.0)?;

    TextEncoder::new().encode_to_string(&[registry.gather(), unlabelled.gather()].concat())
}

fn register_gauges(registry: &Registry, activity: &Activity) -> Result<()> {
    let gauge = |name: &str, help: &str, value: f64| register_gauge(registry, Opts::new(name, help), value);
    let kv_usage = activity.used_pages as f64 / activity.pages.max(1) as f64;
    gauge("vllm:num_requests_running", "Generations in the batch.", activity.running as f64)?;
    gauge("vllm:num_requests_waiting", "Generations in the queue.", activity.waiting as f64)?;
    gauge("vllm:kv_cache_usage_perc", "The share of the KV cache that running generations hold, 0 to 1.", kv_usage)?;
    gauge("vllm:gpu_cache_usage_perc", "The older name of vllm:kv_cache_usage_perc.", kv_usage)?;
    gauge("lowbeam:resident_skills", "Skills (LoRA adapters) on the device.", activity.resident_skills as f64)
}

fn register_gauge(registry: &Registry, options: Opts, value: f64) -> Result<()> {
    let gauge = Gauge::with_opts(options)?;
    gauge.set(value);
    registry.register(Box::new(gauge))
}

fn register_counters(registry: &Registry, activity: &Activity) -> Result<()> {
    let counter = |name: &str, help: &str, value: u64| {
        let counter = IntCounter::new(name, help)?;
        counter.inc_by(value);
        registry.register(Box::new(counter))
    };
    counter("vllm:prompt_tokens_total", "Tokens in prompts, cached or not.", activity.prompt_tokens)?;
    counter("vllm:prefix_cache_queries_total", "Prompt tokens looked for in the cache.", activity.prompt_tokens)?;
    counter("vllm:prefix_cache_hits_total", "Prompt tokens found in the cache.", activity.cached_tokens)?;
    counter("vllm:generation_tokens_total", "Tokens generated.", activity.generated_tokens)?;
    counter("vllm:num_preemptions_total", "Times that a generation had to give up its pages.", activity.preemptions)?;
    counter("vllm:spec_decode_num_draft_tokens_total", "Draft tokens proposed.", activity.drafted_tokens)?;
    counter("vllm:spec_decode_num_accepted_tokens_total", "Draft tokens accepted.", activity.accepted_tokens)?;
    counter("lowbeam:skill_loads_total", "Times that a skill was put on the device.", activity.skill_loads)?;
    counter("lowbeam:steps_total", "Steps of the model.", activity.steps)
}
