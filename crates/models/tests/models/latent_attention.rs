//! What is peculiar to DeepSeek V3 and GLM-4.7-Flash.

use crate::common::Fixture;
use lowbeam_codec::{Codec, Tensor};
use lowbeam_plan::{ExpertGroups, Op};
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

#[test]
fn a_gguf_of_the_size_of_v3_that_records_no_groups_has_those_of_v3() {
    const LAYERS: usize = 61;
    const COPIES_OF_EXPERTS: usize = 32;
    let groups_with = |dense_layers: usize| {
        let mut fixture = Fixture::open("gguf/deepseek_v3-bf16")
            .unset(&["deepseek2.expert_group_count", "deepseek2.expert_group_used_count"])
            .set(json!({
                "deepseek2.block_count": dense_layers + 1, "deepseek2.leading_dense_block_count": dense_layers,
                "deepseek2.expert_count": 256,
            }));
        let tensors = &mut fixture.checkpoint.tensors;
        for (name, mut tensor) in std::mem::take(tensors) {
            if ["_exps.", "ffn_gate_inp.", "exp_probs_b."].iter().any(|part| name.contains(part)) {
                let mut shape = tensor.shape().to_vec();
                shape[0] *= COPIES_OF_EXPERTS;
                tensor = Tensor::from_f32(&name, shape, &tensor.to_f32().unwrap().repeat(COPIES_OF_EXPERTS));
            }
            match name.strip_prefix("blk.0.") {
                Some(part) => {
                    tensors.extend((0..dense_layers).map(|layer| (format!("blk.{layer}.{part}"), tensor.clone())))
                }
                None => tensors.extend([(name.replace("blk.1.", &format!("blk.{dense_layers}.")), tensor)]),
            }
        }
        let groups_of = |op: &Op| if let Op::Route { route, .. } = op { route.groups } else { None };
        fixture.model().plan.nodes().iter().find_map(|node| groups_of(&node.op))
    };
    assert_eq!(groups_with(LAYERS - 1), Some(ExpertGroups { count: 8, kept: 4 }));
    assert_eq!(groups_with(1), None);
}
