//! Other spellings of the fixtures give the same logits.

use crate::common::{Fixture, assert_close};
use lowbeam_plan::Op;
use serde_json::json;

#[test]
fn rope_theta_at_the_top_or_inside_the_parameters() {
    let inside = json!({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}});
    Fixture::open("hf/qwen3").unset(&["rope_theta"]).set(inside.clone()).assert_results();
    Fixture::open("hf/qwen3").set(json!({"rope_theta": 500})).set(inside).assert_results();
    Fixture::open("hf/qwen3").set(json!({"rope_parameters": {"rope_type": "default"}})).assert_results();
    Fixture::open("hf/qwen3").set(json!({"rope_theta": 1_000_000, "rope_scaling": null})).assert_results();
}

#[test]
fn old_scaling_beside_new_parameters_keeps_their_base() {
    let inside = json!({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "linear", "factor": 1}});
    Fixture::open("hf/qwen3").unset(&["rope_theta"]).set(inside).assert_results();
}

#[test]
fn yarn_takes_its_factor_and_magnitude_in_several_ways() {
    let magnitude = 0.1 * 4f64.ln() + 1.0;
    for scaling in [
        json!({"factor": null}),
        json!({"attention_factor": magnitude, "beta_fast": 32, "beta_slow": 1, "truncate": true}),
        json!({"mscale": 2.0 + 0.1 * 4f64.ln(), "mscale_all_dim": 1}),
    ] {
        Fixture::open("hf/llama_yarn").set(json!({"rope_scaling": scaling})).assert_results();
    }
}

#[test]
fn yarn_stretches_the_context() {
    assert_eq!(Fixture::open("hf/llama_yarn").set(json!({"max_position_embeddings": 128})).model().context, 512);
}

#[test]
fn a_null_window_is_none_and_an_absent_one_the_default() {
    assert_eq!(Fixture::open("hf/mistral").set(json!({"sliding_window": null})).model().plan.window(), None);
    assert_eq!(Fixture::open("hf/mistral").unset(&["sliding_window"]).model().plan.window(), Some(4096));
}

#[test]
fn the_classes_name_their_tensors_differently() {
    Fixture::open("hf/gpt2").rename(|name| format!("transformer.{name}")).assert_results();
    let newer = |name: &str| format!("model.{}", name.replace("language_model.model.", "language_model."));
    Fixture::open("hf/gemma3_wrapped").rename(newer).assert_results();

    let mut wrapped = Fixture::open("hf/qwen3_5").rename(|name| name.replace("model.", "model.language_model."));
    wrapped.checkpoint.config = json!({"model_type": "qwen3_5", "text_config": wrapped.checkpoint.config});
    wrapped.assert_results();
}

#[test]
fn old_checkpoints_keep_their_frequencies() {
    let fixture = Fixture::open("hf/llama").insert("model.layers.0.self_attn.rotary_emb.inv_freq", &[16], &[1.0; 16]);
    fixture.assert_results();
    assert_eq!(fixture.model().skipped, ["the cached rotary frequencies (1 tensor)"]);
}

#[test]
fn a_stored_head_wins_over_a_tied_one() {
    Fixture::open("hf/llama").set(json!({"tie_word_embeddings": true})).assert_results();
}

#[test]
fn gemma_caps_its_logits() {
    for (name, key) in [("hf/gemma3", ""), ("gguf/gemma3_wrapped-bf16", "gemma3.")] {
        let fixture = Fixture::open(name).set(json!({ format!("{key}final_logit_softcapping"): 2.0 }));
        let capped: Vec<_> = fixture.recorded("last_logits").iter().map(|logit| 2.0 * (logit / 2.0).tanh()).collect();
        assert_close(name, &fixture.last_logits(), &capped);
    }
}

#[test]
fn gguf_gives_layer_kinds_as_a_period_or_a_list() {
    let gemma = |pattern| {
        Fixture::open("gguf/gemma3_wrapped-bf16").set(json!({"gemma3.attention.sliding_window_pattern": pattern}))
    };
    gemma(json!([true, true, true, true, true, false])).assert_results();
    let local = |op: &Op| matches!(op, Op::Attention { attention, .. } if attention.window.is_some());
    assert_eq!(gemma(json!(2)).model().plan.nodes().iter().filter(|node| local(&node.op)).count(), 3);

    let period = json!({"qwen35.full_attention_interval": 3});
    Fixture::open("gguf/qwen3_5-bf16").unset(&["qwen35.attention.recurrent_layers"]).set(period).assert_results();
}

#[test]
fn gguf_keys_that_change_nothing_are_accepted() {
    let keys = json!({"qwen2.expert_count": 0, "qwen2.pooling_type": 0, "qwen2.rope.scaling.factor": 0.0});
    Fixture::open("gguf/qwen2-bf16").set(keys).assert_results();
    let old = json!({"llama.rope.scale_linear": 2.5});
    let new = ["llama.rope.scaling.type", "llama.rope.scaling.factor"];
    Fixture::open("gguf/llama_linear-bf16").unset(&new).set(old).assert_results();
}

#[test]
fn gemma_with_62_layers_has_the_attention_scale_of_the_27b() {
    let mut fixture = Fixture::open("gguf/gemma3_wrapped-bf16").set(json!({"gemma3.block_count": 62}));
    for (name, tensor) in fixture.checkpoint.tensors.clone() {
        let Some(part) = name.strip_prefix("blk.0.") else { continue };
        fixture.checkpoint.tensors.extend((6..62).map(|layer| (format!("blk.{layer}.{part}"), tensor.clone())));
    }
    let scale = |op: &Op| if let Op::Attention { attention, .. } = op { Some(attention.scale) } else { None };
    let scales: Vec<_> = fixture.model().plan.nodes().iter().filter_map(|node| scale(&node.op)).collect();
    assert_close("a hidden size of 64 over 2 heads", &scales, &[32f32.sqrt().recip(); 62]);
}

#[test]
fn gguf_takes_yarns_attention_factor_as_transformers_does() {
    let with =
        |value: f64| Fixture::open("gguf/llama_yarn-bf16").set(json!({"llama.rope.scaling.yarn_attn_factor": value}));
    let source = Fixture::open("hf/llama_yarn");
    let key = if source.checkpoint.config["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" };
    let factor = source.checkpoint.config[key]["factor"].as_f64().unwrap();
    let source = source.set(json!({key: {"attention_factor": 1.5}}));
    assert_close("attention_factor", &with(1.5).last_logits(), &source.last_logits());
    with(1.0 / (1.0 + 0.1 * factor.ln())).assert_results();
}

/// mlx-lm adds 1 to the norm weights, moves the convolution's taps to the middle, and stacks each side of the experts.
#[test]
fn a_qwen3_5_folder_from_mlx_gives_the_logits_of_its_source() {
    for name in ["hf/qwen3_5", "hf/qwen3_5_moe"] {
        let mut fixture = Fixture::open(name);
        for (name, tensor) in std::mem::take(&mut fixture.checkpoint.tensors) {
            if name.contains("mtp.") || name.contains("visual.") {
                continue;
            }
            let name = format!("language_model.{}", name.replace("language_model.", ""));
            let mut shape = tensor.shape().to_vec();
            let mut values = tensor.to_f32().unwrap();
            if name.ends_with("conv1d.weight") {
                shape.swap(1, 2);
            } else if name.ends_with("norm.weight") && !name.contains("linear_attn") {
                for weight in &mut values {
                    *weight += 1.0;
                }
            }
            let stacked =
                |side: &str| format!("{}switch_mlp.{side}_proj.weight", name.split("experts.").next().unwrap());
            if name.ends_with("experts.gate_up_proj") {
                shape[1] /= 2;
                for (first, side) in ["gate", "up"].into_iter().enumerate() {
                    let of_side: Vec<f32> =
                        values.chunks(shape[1] * shape[2]).skip(first).step_by(2).flatten().copied().collect();
                    fixture = fixture.insert(&stacked(side), &shape, &of_side);
                }
            } else if name.ends_with("experts.down_proj") {
                fixture = fixture.insert(&stacked("down"), &shape, &values);
            } else {
                fixture = fixture.insert(&name, &shape, &values);
            }
        }
        assert_eq!(name.ends_with("moe"), fixture.checkpoint.tensors.keys().any(|name| name.contains("switch_mlp")));
        fixture.assert_results();
    }
}
