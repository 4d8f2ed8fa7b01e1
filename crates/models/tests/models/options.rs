//! The options that only some families have: each moves its fixture's logits, or is refused.

use crate::common::{Fixture, assert_close, logits};
use lowbeam_models::Model;
use serde_json::json;

/// The greatest difference from a fixture's record in `ln Σ exp(logits)`, over all positions of its prompt.
fn distance_from_record(model: &Model, fixture: &Fixture) -> f32 {
    let prompt: Vec<u32> = fixture.recorded("input_ids").into_iter().map(|id| id as u32).collect();
    let rows = logits(model, &[&prompt]);
    let found = rows.iter().map(|row| row.iter().map(|logit| logit.exp()).sum::<f32>().ln());
    found.zip(fixture.recorded("logsumexp")).map(|(found, recorded)| (found - recorded).abs()).fold(0.0, f32::max)
}

#[test]
fn each_option_moves_the_logits() {
    for (name, patch) in [
        ("mistral3", json!({"text_config": {"rope_parameters": {"llama_4_scaling_beta": 0}}})),
        ("mixtral", json!({"sliding_window": 24})),
        ("qwen3_next", json!({"norm_topk_prob": false})),
        ("phi3", json!({"sliding_window": null})),
        ("phi3", json!({"rope_scaling": {"attention_factor": 1}})),
        ("muse_glimmer", json!({"text_config": {"post_norm_eps": 1e-2}})),
        ("muse_glimmer", json!({"text_config": {"layer_rope_theta": [5e5, 5e5]}})),
        ("laguna", json!({"moe_routed_scaling_factor": 1})),
        ("laguna", json!({"sliding_window": 512})),
        ("glm4_moe", json!({"topk_group": 4})),
        ("deepseek_v3", json!({"topk_group": 4})),
        ("deepseek_v3", json!({"rope_interleave": false})),
        ("deepseek_v3", json!({"rope_scaling": {"mscale": 0.5, "mscale_all_dim": 0.5}})),
        ("minimax_m2", json!({"rotary_dim": 16})),
        ("lfm2_moe", json!({"norm_topk_prob": false})),
        ("nemotron_h", json!({"mlp_hidden_act": "silu"})),
        ("nemotron_h_moe", json!({"routed_scaling_factor": 1})),
        ("granitemoehybrid", json!({"position_embedding_type": "rope"})),
        ("lfm3", json!({"sliding_window": 256})),
        ("lfm3", json!({"rope_parameters": {"full_attention": {"partial_rotary_factor": 1}}})),
    ] {
        let fixture = Fixture::open(&format!("hf/{name}")).set(patch);
        assert!(distance_from_record(&fixture.model(), &fixture) > 0.02, "{}", fixture.name);
    }
}

#[test]
fn what_a_family_does_not_implement_is_refused() {
    for (name, patch, word) in [
        ("hf/mistral3", json!({"text_config": {"model_type": "mistral4"}}), "mistral4"),
        ("hf/mistral3", json!({"architectures": ["Mistral3Model"]}), "Mistral3Model"),
        ("hf/qwen3_vl_moe", json!({"text_config": {"norm_topk_prob": false}}), "norm_topk_prob"),
        ("hf/nemotron_h", json!({"time_step_limit": [0, 0.1]}), "time_step_limit"),
        ("hf/nemotron_h", json!({"hybrid_override_pattern": "M?*-"}), "hybrid_override_pattern"),
        ("hf/nemotron_h", json!({"n_groups": 3}), "4 heads cannot form 3"),
        ("hf/nemotron_h", json!({"use_conv_bias": false}), "conv1d.bias"),
        ("hf/granitemoehybrid", json!({"time_step_limit": [0.001, "Infinity"]}), "time_step_limit"),
        ("hf/granitemoehybrid", json!({"position_embedding_type": "alibi"}), "alibi"),
        ("hf/qwen3_next", json!({"mlp_only_layers": [1]}), "mlp_only_layers"),
        ("hf/qwen3_next", json!({"linear_num_key_heads": 4}), "6 value heads cannot share 4"),
        ("hf/phi3", json!({"rope_scaling": {"long_factor": [1, 2]}}), "6 positive numbers"),
        ("hf/phi3", json!({"rope_scaling": {"long_mscale": 1.2}}), "long_mscale"),
        ("hf/muse_glimmer", json!({"text_config": {"layer_rope_theta": [1e4, 0]}}), "layer_rope_theta"),
        ("hf/laguna", json!({"moe_router_logit_softcapping": 5}), "moe_router_logit_softcapping"),
        ("hf/laguna", json!({"gating": false}), "gating"),
        ("hf/laguna", json!({"num_attention_heads_per_layer": [4, 0]}), "num_attention_heads_per_layer"),
        ("hf/glm4_moe", json!({"n_group": 5}), "cannot form 5 groups"),
        ("hf/glm4_moe", json!({"n_group": 6, "topk_group": 1}), "from 1 of 6 groups"),
        ("hf/deepseek_v3", json!({"num_key_value_heads": 2}), "num_key_value_heads"),
        ("hf/deepseek_v3", json!({"moe_layer_freq": 2}), "moe_layer_freq"),
        ("hf/deepseek_v3", json!({"qk_rope_head_dim": 1}), "an even number"),
        ("hf/glm4_moe_lite", json!({"first_k_dense_replace": 0}), "first_k_dense_replace"),
        ("gguf/deepseek_v3-bf16", json!({"deepseek2.attention.key_length_mla": 8}), "too many"),
        ("hf/minimax_m2", json!({"qk_norm_type": "per_head"}), "qk_norm_type"),
        ("hf/lfm2", json!({"conv_bias": true}), "conv_bias"),
        ("gguf/lfm3-bf16", json!({"lfm3.attention.head_count_kv": [0, 2, 1]}), "head_count_kv"),
        ("gguf/glm4_moe-bf16", json!({"glm4moe.expert_gating_func": 1}), "expert_gating_func"),
    ] {
        Fixture::open(name).set(patch).assert_refused(&[word]);
    }
    let weighted = Fixture::open("gguf/muse_glimmer-bf16").insert("blk.1.attn_k_norm.weight", &[16], &[2.0; 16]);
    weighted.assert_refused(&["QK-norm"]);
}

/// With the two sets of factors swapped, only a long context gives the recorded results.
#[test]
fn longrope_takes_its_long_factors_for_a_context_over_the_original() {
    let folder = Fixture::open("hf/phi3");
    let factors = folder.checkpoint.config["rope_scaling"].clone();
    let swapped = json!({"short_factor": factors["long_factor"], "long_factor": factors["short_factor"]});
    let swap_names = |name: &str| {
        if name.contains("_long") { name.replace("_long", "_short") } else { name.replace("_short", "_long") }
    };
    for fixture in [folder.set(json!({"rope_scaling": swapped})), Fixture::open("gguf/phi3-bf16").rename(swap_names)] {
        assert_eq!(fixture.model().short_context, Some(128));
        let distance_at = |context| {
            let mut model = fixture.model();
            model.fit_to_context(context).unwrap();
            distance_from_record(&model, &fixture)
        };
        assert!(distance_at(128) > 0.02, "{}", fixture.name);
        assert_close(&fixture.name, &[distance_at(129)], &[0.0]);
    }
}

#[test]
fn experts_may_be_saved_as_transformers_holds_them() {
    Fixture::open("hf/mixtral").rename(|name| name.replace("block_sparse_moe", "mlp")).assert_results();

    let mut fixture = Fixture::open("hf/qwen3_vl_moe");
    for (name, tensor) in fixture.checkpoint.tensors.clone() {
        let &[experts, inputs, outputs] = tensor.shape() else { continue };
        let stored = tensor.to_f32().unwrap();
        let mut values = Vec::new();
        for expert in stored.chunks(inputs * outputs) {
            values.extend((0..outputs).flat_map(|output| expert.iter().skip(output).step_by(outputs)));
        }
        fixture = fixture.insert(&name, &[experts, outputs, inputs], &values);
    }
    fixture.assert_results();
}

#[test]
fn a_gguf_of_llama_with_experts_is_mixtral() {
    assert_eq!(Fixture::open("gguf/mixtral-bf16").model().family, "mixtral");
}

#[test]
fn the_first_lfm2_configs_list_only_their_attention_layers() {
    Fixture::open("hf/lfm2").unset(&["layer_types"]).set(json!({"full_attn_idxs": [1]})).assert_results();
}
