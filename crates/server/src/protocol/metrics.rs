//! `/metrics`: Prometheus metrics, under vLLM's names wherever it has one.

use crate::registry::{self, ModelStatus};
use lowbeam::Activity;
use prometheus::{Gauge, IntCounter, Opts, Registry, Result, TextEncoder, proto::MetricFamily};
use std::collections::HashMap;

/// The page in Prometheus's text format, where each metric has a sample for each model.
pub fn render(models: &registry::Registry) -> Result<String> {
    let is_single = models.single_model().is_some();
    let mut families: Vec<MetricFamily> = Vec::new();
    for status in models.statuses() {
        for mut family in gather(&status, is_single)? {
            match families.iter_mut().find(|known| known.name() == family.name()) {
                Some(known) => known.mut_metric().extend(family.take_metric()),
                None => families.push(family),
            }
        }
    }
    TextEncoder::new().encode_to_string(&families)
}

/// One model's metrics. The model keeps the counts, so the registry is made afresh for each scrape.
fn gather(status: &ModelStatus, is_single: bool) -> Result<Vec<MetricFamily>> {
    let labels = HashMap::from([("model_name".into(), status.name().to_owned())]);
    let registry = Registry::new_custom(None, Some(labels))?;
    if !is_single {
        register_residence(&registry, status)?;
    }
    let Some(residence) = &status.residence else { return Ok(registry.gather()) };
    let activity = &residence.activity;
    register_gauges(&registry, activity)?;
    register_counters(&registry, activity)?;
    for histogram in residence.latencies.histograms() {
        registry.register(Box::new(histogram.clone()))?;
    }

    // As in vLLM, this one does not name a single model.
    let unlabelled = Registry::new();
    let cache_config = Opts::new("vllm:cache_config_info", "The tokens in a page of the KV cache, and its pages.")
        .const_label("block_size", activity.page_tokens.to_string())
        .const_label("num_gpu_blocks", activity.pages.to_string());
    register_gauge(if is_single { &unlabelled } else { &registry }, cache_config, 1.0)?;
    Ok([registry.gather(), unlabelled.gather()].concat())
}

/// The metrics that one of several models has even while it is not loaded.
fn register_residence(registry: &Registry, status: &ModelStatus) -> Result<()> {
    let gauge = |name: &str, help: &str, value: f64| register_gauge(registry, Opts::new(name, help), value);
    gauge("lowbeam:model_loaded", "1 if the model is loaded, or else 0.", f64::from(status.residence.is_some()))?;
    gauge("lowbeam:requests_waiting_for_model", "Requests that wait for its turn in memory.", status.waiting as f64)?;
    register_counter(registry, "lowbeam:model_loads_total", "Times that the model was loaded.", status.loads)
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

fn register_counter(registry: &Registry, name: &str, help: &str, value: u64) -> Result<()> {
    let counter = IntCounter::new(name, help)?;
    counter.inc_by(value);
    registry.register(Box::new(counter))
}

fn register_counters(registry: &Registry, activity: &Activity) -> Result<()> {
    let counter = |name: &str, help: &str, value: u64| register_counter(registry, name, help, value);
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
