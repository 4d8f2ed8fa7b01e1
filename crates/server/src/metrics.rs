//! Prometheus's text format, under vLLM's names wherever it has one.

use crate::job::Served;

pub fn render(served: &Served) -> String {
    let now = served.model.activity();
    let name = served.names[0].replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let model = format!("model_name=\"{name}\"");
    let mut text = String::new();
    let mut add = |kind: &str, name: &str, help: &str, labels: &str, value: f64| {
        text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{name}{{{labels}}} {value}\n");
    };
    let usage = now.used_pages as f64 / now.pages.max(1) as f64;
    for (name, help, value) in [
        ("vllm:num_requests_running", "Generations in the batch.", now.running as f64),
        ("vllm:num_requests_waiting", "Generations in the queue.", now.waiting as f64),
        ("vllm:kv_cache_usage_perc", "The share of the cache that running generations hold, from 0 to 1.", usage),
        ("lowbeam:resident_skills", "Skills on the device.", now.resident_skills as f64),
        ("vllm:gpu_cache_usage_perc", "The older name of vllm:kv_cache_usage_perc.", usage),
    ] {
        add("gauge", name, help, &model, value);
    }
    let cache = format!("block_size=\"{}\",num_gpu_blocks=\"{}\"", now.page_tokens, now.pages);
    add("gauge", "vllm:cache_config_info", "The tokens in a page of the cache, and its pages.", &cache, 1.0);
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
        add("counter", name, help, &model, value as f64);
    }
    text
}
