//! What a model makes of quantised safetensors. The command line's tests compare their logits.

use crate::common::Fixture;

#[test]
fn a_bias_that_the_config_lacks_is_ignored_only_if_it_is_zero() {
    let name = "model.layers.0.self_attn.o_proj.bias";
    let with_bias = |fixture: &str, value: f32| Fixture::open(fixture).insert(name, &[64], &[value; 64]);
    with_bias("quantized/models/gptq", 0.0).assert_results();
    with_bias("quantized/models/gptq", 0.5).assert_refused(&[name, "unused"]);
    with_bias("hf/qwen3_moe", 0.0).assert_refused(&[name, "unused"]);
}

#[test]
fn an_unreadable_matrix_refuses_the_model_unless_it_is_skipped() {
    let with_refusal = |name: &str| {
        let mut fixture = Fixture::open("quantized/models/mlx_mixed");
        fixture.checkpoint.refusals.insert(name.into(), "its cause".into());
        fixture
    };
    with_refusal("vision_tower.blocks.0.mlp.linear_fc2.weight").assert_results();
    with_refusal("mtp.fc.weight").assert_results();
    with_refusal("language_model.lm_head.weight").assert_refused(&["its cause"]);
}
