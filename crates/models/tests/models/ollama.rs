//! Ollama's dialect of GGUF gives the results of the checkpoints that Ollama converted.

use crate::common::{Fixture, assert_close, json, list, root};
use lowbeam_format::Checkpoint;
use lowbeam_models::Lora;
use serde_json::{Value, json};

/// The file that Ollama made of a Hugging Face fixture, with that fixture's results.
fn converted(model_and_tag: &str, source: &str) -> Fixture {
    let manifest = json(&format!("ollama/manifests/registry.ollama.ai/library/{model_and_tag}"));
    let blob = manifest["layers"][0]["digest"].as_str().unwrap().replace(':', "-");
    Fixture::converted(&format!("ollama/blobs/{blob}"), source)
}

/// The same for a file that is in no store.
fn in_dialect(source: &str) -> Fixture {
    Fixture::converted(&format!("ollama_dialect/{source}.gguf"), &format!("hf/{source}"))
}

fn gemma3() -> Fixture {
    converted("gemma3/tiny", "hf/gemma3_wrapped")
}

fn qwen3_5() -> Fixture {
    converted("qwen3.5/latest", "hf/qwen3_5_moe")
}

#[test]
fn files_that_ollama_wrote_give_the_results_of_transformers() {
    gemma3().assert_results();
    qwen3_5().assert_results();
    // The first files of the 4B state a shorter context.
    gemma3().set(json!({"gemma3.context_length": 8192})).assert_results();
    assert_eq!(gemma3().model().skipped, ["the vision tower (2 tensors)"]);
    assert_eq!(qwen3_5().model().skipped[1], "the multi-token prediction head (2 tensors)");
}

#[test]
fn they_convert_to_cmf() {
    for fixture in [gemma3(), qwen3_5()] {
        // An export compares its plan with the source's.
        assert_eq!(lowbeam_models::export(&fixture.checkpoint).unwrap().model.layers, fixture.model().layers);
    }
}

#[test]
fn so_do_those_of_the_other_families_that_ollama_spells_its_own_way() {
    for file in list("ollama_dialect", ".gguf") {
        let fixture = in_dialect(file.trim_start_matches("ollama_dialect/").trim_end_matches(".gguf"));
        fixture.assert_results();
        assert_eq!(lowbeam_models::export(&fixture.checkpoint).unwrap().model.layers, fixture.model().layers);
        assert!(fixture.checkpoint.text.notes.is_empty(), "{file} has no known pre-tokenizer");
    }
    assert_eq!(in_dialect("gemma4").model().skipped, ["the audio tower (1 tensor)", "the vision tower (1 tensor)"]);
}

/// These are the differences that the source of Ollama's converters and of its `llama/compat` shows.
#[test]
fn so_do_the_files_of_other_versions() {
    let yarn = ["type", "factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"];
    let yarn = yarn.map(|key| format!("mistral3.rope.scaling.{key}"));
    in_dialect("mistral3").unset(&yarn.each_ref().map(String::as_str)).assert_results();
    in_dialect("gemma4").set(json!({"gemma4.audio.block_count": 12})).assert_results();

    let expert_scales = |name: &str| name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale");
    Fixture::open("gguf/gemma4_moe-bf16").rename(expert_scales).assert_results();
    Fixture::open("gguf/lfm2-bf16").rename(|name| name.replace("token_embd_norm", "output_norm")).assert_results();

    let mut omni = in_dialect("nemotron_h_latent");
    let metadata = omni.checkpoint.config.to_string().replace("nemotron_h_moe", "nemotron_h_omni");
    omni.checkpoint.config = serde_json::from_str(&metadata).unwrap();
    omni.assert_results();
}

#[test]
fn a_text_only_gemma_is_scaled_by_its_context_and_loses_the_made_up_cap() {
    let usual = || Fixture::open("gguf/gemma3_wrapped-bf16");
    let scaling = ["gemma3.rope.scaling.type", "gemma3.rope.scaling.factor"];
    let early = |context: u32| {
        usual().unset(&scaling).unset(&["gemma3.rope.freq_base", "gemma3.rope.freq_base_swa"]).set(json!({
            "gemma3.rope.global.freq_base": 5e5, "gemma3.rope.local.freq_base": 2e4,
            "gemma3.final_logit_softcapping": 30, "gemma3.context_length": context,
        }))
    };
    let bases = || usual().set(json!({"gemma3.rope.freq_base": 5e5, "gemma3.rope.freq_base_swa": 2e4}));
    assert_close("scaled", &early(131_072).last_logits(), &bases().last_logits());
    assert_close("unscaled", &early(32_768).last_logits(), &bases().unset(&scaling).last_logits());
    assert_ne!(early(131_072).last_logits(), early(32_768).last_logits());

    // A file of llama.cpp's says all that it means.
    let long = usual().unset(&scaling).set(json!({"gemma3.context_length": 131_072}));
    assert_eq!(long.last_logits(), usual().unset(&scaling).last_logits());
}

#[test]
fn the_keys_of_the_other_families_are_understood() {
    let head_keys = json!({"llama.attention.head_dim": 32, "llama.rope.dimension_count": 24});
    Fixture::open("gguf/llama-f16").set(head_keys).assert_results();
    Fixture::open("gguf/qwen2-bf16").set(json!({"qwen2.rope.mrope_section": [4, 4, 4]})).assert_results();

    let router = |is_normalised: bool| {
        let gguf = Fixture::open("gguf/qwen3_moe-bf16").set(json!({"qwen3moe.norm_top_k_prob": is_normalised}));
        let source = Fixture::open("hf/qwen3_moe").set(json!({"norm_topk_prob": is_normalised}));
        assert_close("norm_top_k_prob", &gguf.last_logits(), &source.last_logits());
        gguf.last_logits()
    };
    assert_ne!(router(true), router(false));
}

#[test]
fn what_would_be_misread_is_refused() {
    let refused = |key: &str, value: Value| qwen3_5().set(json!({key: value})).assert_refused(&[key]);
    refused("qwen35moe.ssm.v_head_reordered", json!(false));
    refused("qwen35moe.attention.head_count_kv", json!([0, 1, 2]));
    refused("qwen35moe.attention.head_count_kv", json!([0, 0, 0]));
    refused("qwen35moe.attention.head_count_kv", json!([0, 1]));
    for (source, key, value) in [
        ("qwen3_next", "qwen3next.ssm.v_head_reordered", json!(true)),
        ("mistral3", "mistral3.rope.scaling.mscale", json!(0.7)),
        ("laguna", "laguna.rope.swa.scaling.factor", json!(2)),
        ("laguna", "laguna.attention.sink_enabled", json!(true)),
    ] {
        in_dialect(source).set(json!({key: value})).assert_refused(&[key]);
    }
    Fixture::open("gguf/llama_yarn-bf16").unset(&["general.name"]).assert_refused(&["Ollama", "biases"]);
}

#[test]
fn an_adapter_that_ollama_scrambled_is_refused() {
    let base = Fixture::open("gguf/llama-f16").model();
    let mut adapter = Checkpoint::open(&root().join("lora/llama-plain/adapter.gguf")).unwrap();
    adapter.config = json!({
        "general.architecture": "llama", "general.type": "adapter", "general.file_type": 1,
        "adapter.type": "lora", "adapter.lora.alpha": 6, "llama.attention.head_count": 4,
    });
    assert!(Lora::new(&base, &adapter).is_err_and(|error| error.to_string().contains("scrambled")));
    adapter.tensors.retain(|name, _| !name.contains("attn_q") && !name.contains("attn_k"));
    assert!(Lora::new(&base, &adapter).is_ok());
}
