//! The keys of CMF's header that no CMF fixture uses. CMF keeps Hugging Face's tensors, so those fixtures stand in.

use crate::common::{Fixture, assert_close};
use lowbeam_format::Format;
use lowbeam_plan::Op;
use serde_json::{Value, json};

/// A Hugging Face fixture under a CMF header with its sizes and the given keys.
fn as_cmf(name: &str, arch: Value) -> Fixture {
    let mut fixture = Fixture::open(name).rename(|name| {
        let name = name.replace("model.language_model.", "model.").replace("language_model.", "");
        if name.starts_with("mtp.") { format!("model.{name}") } else { name }
    });
    fixture.checkpoint.tensors.retain(|name, _| !name.contains("dummy"));
    let outer = &fixture.checkpoint.config;
    let config = outer.get("text_config").unwrap_or(outer);
    let layers = config["num_hidden_layers"].as_u64().unwrap() as usize;
    let mut common = json!({
        "arch_name": outer["model_type"], "num_layers": layers, "num_kv_heads": config["num_key_value_heads"],
        "head_dim": config.get("head_dim").unwrap_or(&json!(16)), "layer_types": vec!["FullAttention"; layers],
        "tie_word_embeddings": true,
    });
    for key in
        ["hidden_size", "num_attention_heads", "vocab_size", "rms_norm_eps", "max_position_embeddings", "rope_theta"]
    {
        common[key] = config[key].clone();
    }
    fixture.checkpoint.format = Format::Cmf;
    fixture.checkpoint.config = json!({"arch": common});
    fixture.set(json!({"arch": arch}))
}

#[test]
fn yarn() {
    let yarn = json!({"factor": 4, "original_max_position_embeddings": 128, "attention_factor": 0.1 * 4f64.ln() + 1.0});
    as_cmf("hf/llama_yarn", json!({"yarn": yarn})).assert_results();
}

#[test]
fn tagged_layers_win_over_the_pattern() {
    let kinds = ["FullAttention", "SlidingAttention", "SlidingAttention"];
    let arch = json!({"layer_types": kinds, "sliding_window": 20, "sliding_window_pattern": 2});
    as_cmf("hf/qwen2_sliding", arch).assert_results();
}

#[test]
fn frequency_factors_spare_local_layers_with_their_own_base() {
    let arch = json!({
        "norm_style": "gemma", "hidden_act": "gelu_tanh", "embed_multiplier": 8, "sliding_window": 16,
        "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_freq_factors": vec![8; 8],
    });
    as_cmf("hf/gemma3_wrapped", arch).assert_results();
}

#[test]
fn dense_layers_among_experts() {
    as_cmf("hf/qwen3_moe_sharded", json!({"moe": {"num_experts": 64, "top_k": 3}})).assert_results();
}

#[test]
fn a_shared_expert_and_a_prediction_head() {
    let arch = json!({
        "norm_style": "gemma", "partial_rotary_factor": 0.25, "mtp": {"num_layers": 1},
        "layer_types": ["LinearAttention", "FullAttention", "LinearAttention"],
        "linear_core": {"kind": "gated_delta_net", "num_heads": 6, "value_head_dim": 16},
        "linear_conv_kernel_dim": 4, "linear_num_key_heads": 2, "linear_key_head_dim": 32,
        "moe": {"num_experts": 4, "top_k": 2, "norm_topk_prob": true, "shared_expert_intermediate_size": 64},
    });
    as_cmf("hf/qwen3_5_moe", arch).assert_results();
}

#[test]
fn logits_are_multiplied_and_then_capped() {
    let arch = json!({"logit_multiplier": 0.5, "final_logit_softcapping": 2, "num_loops": 1, "unheard_of": false});
    let fixture = Fixture::open("cmf/qwen3-f16").set(json!({"arch": arch}));
    let expected: Vec<_> =
        fixture.recorded("last_logits").iter().map(|logit| 2.0 * (logit * 0.5 / 2.0).tanh()).collect();
    assert_close(&fixture.name, &fixture.last_logits(), &expected);
}

#[test]
fn routing_and_score_caps_reach_the_plan() {
    let arch = json!({"attn_logit_softcapping": 50, "moe": {"router_sigmoid": true, "routed_scaling_factor": 2.5}});
    let fixture = Fixture::open("cmf/qwen3_moe-q4tp").set(json!({"arch": arch}));
    let biased = |fixture: Fixture, i| fixture.insert(&format!("model.layers.{i}.mlp.expert_bias"), &[8], &[0.25; 8]);
    let model = (0..2).fold(fixture, biased).model();
    let set = |op: &Op| match op {
        Op::Route { route, .. } => route.sigmoid && route.scale == 2.5 && route.bias.as_deref() == Some(&[0.25; 8]),
        Op::Attention { attention, .. } => attention.softcap == Some(50.0),
        _ => false,
    };
    assert_eq!(model.plan.nodes().iter().filter(|node| set(&node.op)).count(), 4);
}

#[test]
fn a_pruned_layer_equals_one_with_silenced_neurons() {
    let hidden = 128;
    let width = 256;
    let kept = 100;
    let [gate, up, down] = ["gate", "up", "down"].map(|side| format!("model.layers.1.mlp.{side}_proj.weight"));
    let whole = Fixture::open("cmf/qwen3-f16");
    let narrow: Vec<_> = whole.values(&down).chunks(width).flat_map(|row| row[..kept].to_vec()).collect();
    let pruned = Fixture::open("cmf/qwen3-f16")
        .insert(&gate, &[kept, hidden], &whole.values(&gate)[..kept * hidden])
        .insert(&up, &[kept, hidden], &whole.values(&up)[..kept * hidden])
        .insert(&down, &[hidden, kept], &narrow);
    let mut silenced = whole.values(&up);
    silenced[kept * hidden..].fill(0.0);
    assert_close("pruned", &pruned.last_logits(), &whole.insert(&up, &[width, hidden], &silenced).last_logits());
}

/// The header is as cortiq's converter writes it. The fixture's n-grams start anew at token 2.
fn qwen4_as_cmf() -> Fixture {
    let arch = json!({
        "arch_name": "qwen4_exp_text", "norm_style": "gemma", "tie_word_embeddings": false, "intermediate_size": 32,
        "layer_types": ["LinearAttention", "FullAttention"], "rope_theta": 1e4, "partial_rotary_factor": 0.5,
        "attention_sink": false, "linear_core": {"kind": "gated_delta_net", "num_heads": 4, "value_head_dim": 16},
        "linear_conv_kernel_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        "linear_key_head_dim": 16, "linear_value_head_dim": 16,
        "moe": {
            "num_experts": 4, "top_k": 2, "moe_intermediate_size": 32, "norm_topk_prob": true,
            "shared_expert_intermediate_size": 32,
        },
        "qwen4_exp": {
            "hc_count": 4, "hc_lowrank": 32, "indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 16,
            "indexer_budget": 48, "indexer_compress_ratio": 4, "ple_layer_ids": [1], "ple_embed_dim": 128,
            "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 2, "ngram_vocab_size_base": 50,
            "make_ngram_vocab_size_divisible_by": 128, "split_ngram_parts": 3, "seed": 1234,
        },
    });
    let tokens = json!({"pad_token_id": 2, "bos_token_id": 0, "eos_token_ids": [1]});
    let mut fixture = as_cmf("hf/qwen4_exp", arch).set(json!({"tokenizer_config": tokens}));
    fixture.checkpoint.tables.clear();
    fixture.checkpoint.integers.clear();
    fixture
}

#[test]
fn cortiqs_keys_for_qwen4_are_read_and_can_be_converted() {
    let fixture = qwen4_as_cmf();
    fixture.assert_results();
    lowbeam_models::export(&fixture.checkpoint).unwrap();
    qwen4_as_cmf().set(json!({"arch": {"qwen4_exp": {"hc_sinkhorn": 3}}})).assert_refused(&["qwen4_exp.hc_sinkhorn"]);
    qwen4_as_cmf().set(json!({"arch": {"sliding_window": 16}})).assert_refused(&["sliding_window"]);
}
