//! What is peculiar to DeepSeek V3 and GLM-4.7-Flash.

use crate::common::Fixture;
use lowbeam_codec::Codec;
use serde_json::json;

#[test]
fn the_kv_cache_holds_one_latent_and_one_rotated_key_for_a_token() {
    let plan = lowbeam_models::random("glm-4.7-flash", Codec::Q4_0).unwrap().plan;
    let numbers: Vec<usize> = plan.states().map(|(_, state)| state.number_count()).collect();
    assert_eq!(numbers, [512 + 64; 47]);
}

#[test]
fn an_older_gguf_has_one_tensor_for_the_keys_and_values_of_all_heads() {
    let folder = Fixture::open("hf/deepseek_v3");
    let mut fixture = Fixture::open("gguf/deepseek_v3-bf16")
        .unset(&["deepseek2.attention.key_length_mla", "deepseek2.attention.value_length_mla"])
        .set(json!({"deepseek2.attention.key_length": 24, "deepseek2.attention.value_length": 24}));
    fixture.checkpoint.tensors.retain(|name, _| !name.contains("attn_k_b") && !name.contains("attn_v_b"));
    for layer in 0..2 {
        let joint = &folder.checkpoint.tensors[&format!("model.layers.{layer}.self_attn.kv_b_proj.weight")];
        fixture = fixture.insert(&format!("blk.{layer}.attn_kv_b.weight"), joint.shape(), &joint.to_f32().unwrap());
    }
    fixture.assert_results();
}

#[test]
fn a_gguf_of_deepseek_v2_is_refused() {
    let mut fixture = Fixture::open("gguf/glm4_moe_lite-bf16");
    fixture.checkpoint.tensors.retain(|name, _| !name.contains("exp_probs_b"));
    fixture.assert_refused(&["DeepSeek V2"]);
}
