//! Choosing the sampler's settings: the caller's come first, then the model's, and then llama.cpp's defaults.

use lowbeam_engine::Sampling;
use lowbeam_format::SamplingDefaults;

/// For a model that recommends nothing. Small models loop when they are greedy, and ramble when nothing cuts off their
/// unlikely tokens.
const LLAMA_CPP_TEMPERATURE: f32 = 0.8;
const LLAMA_CPP_TOP_K: usize = 40;
const LLAMA_CPP_TOP_P: f32 = 0.95;
const LLAMA_CPP_MIN_P: f32 = 0.05;

/// Fills in each setting that the caller has not `chosen` from what is `recommended` by the model.
pub(super) fn resolve(chosen: &SamplingDefaults, recommended: &SamplingDefaults, seed: u64) -> Sampling {
    let mut fallback = recommended.clone();
    if !has_temperature_or_filter(chosen) && !has_temperature_or_filter(recommended) {
        fallback.temperature = Some(LLAMA_CPP_TEMPERATURE);
        fallback.top_k = Some(LLAMA_CPP_TOP_K);
        fallback.top_p = Some(LLAMA_CPP_TOP_P);
        fallback.min_p = Some(LLAMA_CPP_MIN_P);
    }
    // Greedy decoding would ignore a filter that the caller set.
    if fallback.temperature == Some(0.0) && has_filter(chosen) {
        fallback.temperature = None;
    }
    let off = Sampling::default();
    Sampling {
        temperature: chosen.temperature.or(fallback.temperature).unwrap_or(1.0),
        top_k: chosen.top_k.or(fallback.top_k).unwrap_or(off.top_k),
        top_p: chosen.top_p.or(fallback.top_p).unwrap_or(off.top_p),
        min_p: chosen.min_p.or(fallback.min_p).unwrap_or(off.min_p),
        repetition_penalty: chosen.repetition_penalty.or(fallback.repetition_penalty).unwrap_or(off.repetition_penalty),
        presence_penalty: chosen.presence_penalty.or(fallback.presence_penalty).unwrap_or(off.presence_penalty),
        frequency_penalty: chosen.frequency_penalty.or(fallback.frequency_penalty).unwrap_or(off.frequency_penalty),
        seed,
    }
}

fn has_filter(settings: &SamplingDefaults) -> bool {
    settings.top_k.is_some() || settings.top_p.is_some() || settings.min_p.is_some()
}

fn has_temperature_or_filter(settings: &SamplingDefaults) -> bool {
    settings.temperature.is_some() || has_filter(settings)
}
