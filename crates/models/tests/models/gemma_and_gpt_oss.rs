//! What is particular to Gemma 4 and gpt-oss.

use crate::common::Fixture;
use serde_json::json;

/// Each of these tensors is small, and would be easy to read and then forget.
#[test]
fn every_small_tensor_moves_the_logits() {
    for (name, prefix, endings) in [
        ("hf/gpt_oss_floats", "model.layers.0", &["self_attn.sinks", "mlp.router.bias"][..]),
        ("hf/gpt_oss", "model.layers.0.mlp.experts", &["gate_up_proj_bias", "down_proj_bias"]),
        ("hf/gemma4_moe", "model.layers.0", &["layer_scalar", "router.scale", "router.per_expert_scale"]),
        ("hf/gemma4", "model.language_model", &["per_layer_projection_norm.weight"]),
    ] {
        for ending in endings {
            let fixture = Fixture::open(name);
            let tensor = format!("{prefix}.{ending}");
            let shape = fixture.checkpoint.tensors[&tensor].shape().to_vec();
            let ones = vec![1.0; shape.iter().product()];
            assert_logits_move(fixture.insert(&tensor, &shape, &ones), &tensor);
        }
    }
}

#[test]
fn every_setting_moves_the_logits() {
    let whole_rope = json!({"rope_parameters": {"full_attention": {"partial_rotary_factor": 1}}});
    for (name, patch) in [
        ("hf/gpt_oss", json!({"swiglu_limit": 100})),
        ("hf/gpt_oss", json!({"swiglu_alpha": 1})),
        ("hf/gpt_oss", json!({"sliding_window": 100})),
        ("hf/gemma2", json!({"attn_logit_softcapping": 50})),
        ("hf/gemma4_moe", whole_rope),
    ] {
        assert_logits_move(Fixture::open(name).set(patch.clone()), &patch.to_string());
    }
}

fn assert_logits_move(fixture: Fixture, what: &str) {
    let changes = fixture.last_logits().into_iter().zip(fixture.recorded("last_logits")).map(|(new, old)| new - old);
    let greatest = changes.map(f32::abs).fold(0.0, f32::max);
    assert!(greatest > 0.02, "{what} moves the logits by only {greatest}");
}

#[test]
fn older_gguf_files_of_gpt_oss_get_the_models_own_yarn() {
    Fixture::open("gguf/gpt_oss-bf16").unset(&["gpt-oss.rope.scaling.yarn_truncate"]).assert_results();
}

#[test]
fn what_gemma4_cannot_honour_is_refused() {
    for (patch, word) in [
        (json!({"use_bidirectional_attention": "all"}), "use_bidirectional_attention"),
        (json!({"num_kv_shared_layers": 1}), "shares a KV cache"),
        (json!({"num_kv_shared_layers": 3}), "num_kv_shared_layers"),
        (json!({"per_layer_config": {"0": {"head_dim": 32}}}), "per_layer_config"),
        (json!({"per_layer_config": {"2": {"head_dim": 32}}}), "per_layer_config"),
        (json!({"per_layer_config": {"1": {"sliding_window": 8}}}), "sliding_window"),
        (json!({"rope_parameters": {"full_attention": {"invented": 2}}}), "invented"),
        (json!({"attention_k_eq_v": false}), "k_proj"),
    ] {
        Fixture::open("hf/gemma4_moe").set(patch).assert_refused(&[word]);
    }
    let uneven = json!({"gemma4.attention.head_count_kv": [1, 1, 2, 1, 1, 1]});
    Fixture::open("gguf/gemma4-bf16").set(uneven).assert_refused(&["head_count_kv", "differs"]);

    let mut without_divisors = Fixture::open("gguf/gemma4-bf16");
    without_divisors.checkpoint.tensors.retain(|name, _| name != "rope_freqs.weight");
    without_divisors.assert_refused(&["rope_freqs.weight"]);
}
