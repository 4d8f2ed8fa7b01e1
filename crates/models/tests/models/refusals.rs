//! What cannot be run rightly is refused, by name and on one line.

use crate::common::Fixture;
use lowbeam_models::build;
use lowbeam_plan::Op;
use serde_json::{Value, json};

#[test]
fn hugging_face_features() {
    for (name, patch, word) in [
        ("llama", json!({"model_type": "mamba"}), "mamba"),
        ("llama", json!({"model_type": null}), "model_type"),
        ("llama", json!({"architectures": ["LlamaForSequenceClassification"]}), "SequenceClassification"),
        ("llama", json!({"rope_scaling": {"rope_type": "longrope"}}), "longrope"),
        ("llama_linear", json!({"rope_scaling": {"type": "dynamic"}}), "dynamic"),
        ("llama_yarn", json!({"rope_scaling": {"llama_4_scaling_beta": 0.1}}), "llama_4_scaling_beta"),
        ("qwen3", json!({"rope_parameters": {"rope_type": "spiral"}}), "spiral"),
        ("gemma3", json!({"rope_parameters": {"sliding_attention": {"rope_type": "spiral"}}}), "spiral"),
        ("gemma3", json!({"rope_parameters": {"rope_theta": 5e5}}), "rope_parameters.rope_theta"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("llama", json!({"hidden_act": "xielu"}), "xielu"),
        ("llama", json!({"no_rope_layers": [1, 0]}), "no_rope_layers"),
        ("qwen3", json!({"is_causal": false}), "is_causal"),
        ("qwen3", json!({"layer_types": ["full_attention", "chunked_attention"]}), "chunked_attention"),
        ("qwen3", json!({"layer_types": ["full_attention", "sliding_attention"]}), "sliding_attention"),
        ("qwen3", json!({"layer_types": ["full_attention"]}), "layer_types"),
        ("qwen3_5", json!({"output_gate_type": "sigmoid"}), "output_gate_type"),
        ("qwen3_5", json!({"hidden_act": "gelu"}), "hidden_act"),
        ("qwen3_moe", json!({"num_experts_per_tok": 9}), "9 of 8 experts"),
        ("gemma3_wrapped", json!({"text_config": {"use_bidirectional_attention": true}}), "bidirectional"),
        ("gemma3_wrapped", json!({"text_config": {"model_type": "llama"}}), "text_config.model_type"),
        ("gpt2", json!({"scale_attn_by_inverse_layer_idx": true}), "scale_attn_by_inverse_layer_idx"),
        ("gpt2", json!({"add_cross_attention": true}), "add_cross_attention"),
    ] {
        Fixture::open(&format!("hf/{name}")).set(patch).assert_refused(&[word]);
    }
}

#[test]
fn gguf_features() {
    for (key, value, word) in [
        ("general.architecture", json!("rwkv7"), "rwkv7"),
        ("general.type", json!("adapter"), "adapter"),
        ("prism.hadamard.version", json!(3), "prism.hadamard.version"),
        ("prism.shear", json!(true), "prism.shear"),
        ("llama.rope.scaling.type", json!("longrope"), "longrope"),
        ("llama.attention.causal", json!(false), "causal"),
        ("llama.attention.value_length", json!(16), "value_length"),
        ("llama.attention.head_count_kv", json!([2, 1]), "head_count_kv"),
        ("llama.attention.max_alibi_bias", json!(8.0), "max_alibi_bias"),
        ("llama.expert_count", json!(8), "expert_used_count"),
        ("llama.pooling_type", json!(1), "pooling_type"),
    ] {
        Fixture::open("gguf/llama-f16").set(json!({key: value})).assert_refused(&[word]);
    }
}

#[test]
fn cmf_features() {
    let flags = "mla g3n qwen4_exp deepseek_v41 attention_heads_per_layer kv_heads_per_layer v_head_dim \
        global_head_dim num_global_kv_heads global_partial_rotary_factor local_partial_rotary_factor no_rope_layers \
        attention_sink attn_v_norm qk_norm_after_rope head_clusters loop_final_norm invented_next_year";
    let mut fixture = Fixture::open("cmf/qwen3_5-q4tp");
    let header = fixture.checkpoint.config.clone();
    let others = [
        (json!({"arch_name": "gemma2"}), "gemma2"),
        (json!({"arch_name": "gpt2"}), "gpt2"),
        (json!({"num_loops": 2}), "num_loops"),
        (json!({"invented_next_year": 0}), "invented_next_year"),
        (json!({"linear_core": {"invented": 1}}), "linear_core.invented"),
        (json!({"moe": {"top_k": 1, "invented": 1}}), "moe.invented"),
        (json!({"global_partial_rotary_factor": 0}), "global_partial_rotary_factor"),
        (json!({"norm_style": "olmo"}), "olmo"),
        (json!({"hidden_act": "situ"}), "situ"),
        (json!({"linear_core": {"kind": "vmf_phase"}}), "vmf_phase"),
        (json!({"linear_num_value_heads": 2}), "linear_num_value_heads"),
        (json!({"moe": {"top_k": 1, "router_resonance": true}}), "moe.router_resonance"),
        (json!({"layer_types": ["Kda", "Kda", "FullAttention", "Kda"]}), "Kda"),
        (json!({"layer_types": vec!["SlidingAttention"; 4]}), "sliding_window"),
        (json!({"rope_freq_factors": [1, 2]}), "rope_freq_factors"),
    ];
    for (patch, word) in flags.split_whitespace().map(|key| (json!({key: true}), key)).chain(others) {
        fixture.checkpoint.config = header.clone();
        fixture = fixture.set(json!({"arch": patch}));
        fixture.assert_refused(&[word]);
    }
}

#[test]
fn a_billion_layers() {
    for (name, patch) in [
        ("hf/qwen3_5", json!({"num_hidden_layers": 1 << 30})),
        ("hf/gpt2", json!({"n_layer": 1 << 30})),
        ("gguf/llama-f16", json!({"llama.block_count": 1 << 30})),
        ("cmf/qwen3-q4tp", json!({"arch": {"num_layers": 1 << 30}})),
    ] {
        Fixture::open(name).set(patch).assert_refused(&["1073741824", "1024"]);
    }
}

#[test]
fn a_huge_recurrent_state() {
    let patch = json!({"linear_num_value_heads": 1024, "linear_key_head_dim": 1024, "linear_value_head_dim": 1024});
    Fixture::open("hf/qwen3_5").set(patch).assert_refused(&["state", "limit"]);
}

#[test]
fn a_config_that_disagrees_with_the_tensors() {
    for (patch, word) in [
        (json!({"num_hidden_layers": 1}), "model.layers.1.input_layernorm.weight and 8 more would go unused"),
        (json!({"num_hidden_layers": 3}), "lacks tensor model.layers.2.input_layernorm.weight"),
        (json!({"intermediate_size": 64}), "gate_proj.weight has shape [192, 128], but the config needs [64, 128]"),
        (json!({"num_key_value_heads": 4}), "k_proj.weight"),
        (json!({"vocab_size": 385}), "embed_tokens"),
        (json!({"attention_bias": true}), "q_proj.bias"),
    ] {
        Fixture::open("hf/llama").set(patch).assert_refused(&[word]);
    }
}

#[test]
fn unused_tensors() {
    for (name, tensor) in [
        ("hf/llama", "model.layers.0.self_attn.q_norm.weight"),
        ("hf/llama", "skill.harbour.model.norm.weight"),
        ("hf/gpt2", "h.0.attn.q_attn.bias"),
        ("gguf/qwen3_5_moe-bf16", "blk.4.attn_norm.weight"),
        ("cmf/qwen3-q4tp", "model.layers.0.self_attn.sinks"),
    ] {
        Fixture::open(name).insert(tensor, &[32], &[1.0; 32]).assert_refused(&[tensor, "unused"]);
    }
    let mut fixture = Fixture::open("hf/llama");
    fixture.checkpoint.tables.push("token\nmap".into());
    fixture.assert_refused(&["token", "unused"]);
    let twice = Fixture::open("hf/gpt2").insert("transformer.ln_f.bias", &[64], &[0.0; 64]);
    twice.assert_refused(&["ln_f.bias", "two names"]);
}

#[test]
fn small_tensors_that_are_not_numbers() {
    let norm = "model.layers.0.linear_attn.norm.weight";
    let decay = "model.layers.0.linear_attn.A_log";
    Fixture::open("hf/qwen3_5").insert(norm, &[32], &[f32::NAN; 32]).assert_refused(&[norm, "NaN"]);
    Fixture::open("hf/qwen3_5").insert(decay, &[4], &[100.0; 4]).assert_refused(&[decay]);
    Fixture::open("gguf/llama-f16")
        .insert("rope_freqs.weight", &[16], &[0.0; 16])
        .assert_refused(&["frequency factors"]);
}

const ONE_OF_EACH: &[&str] = &[
    "hf/llama",
    "hf/llama_yarn",
    "hf/qwen2_sliding",
    "hf/qwen3_5_moe",
    "hf/gemma3_wrapped",
    "hf/gpt2",
    "hf/mistral3",
    "hf/qwen3_next",
    "hf/phi3",
    "hf/muse_glimmer",
    "hf/laguna",
    "hf/glm4_moe",
    "hf/deepseek_v3",
    "gguf/deepseek_v3-bf16",
    "hf/lfm2_moe",
    "gguf/lfm3-bf16",
    "gguf/laguna-bf16",
    "gguf/muse_glimmer-bf16",
    "gguf/llama_yarn-bf16",
    "gguf/qwen3_5-bf16",
    "gguf/qwen3_moe-bf16",
    "gguf/gemma3_wrapped-bf16",
    "gguf/gpt2-bf16",
    "cmf/gemma3-q4tp",
    "cmf/qwen3_5-q4tp",
    "cmf/qwen3_moe-q4tp",
];

#[test]
fn each_tensor_is_needed_in_its_shape() {
    for name in ONE_OF_EACH {
        let mut fixture = Fixture::open(name);
        // GGUF has no key that says whether the head is tied.
        let spare = ["dummy", "mtp.", "enorm", ".attn.bias", "masked_bias"];
        let needed = |tensor: &String| tensor != "output.weight" && !spare.iter().any(|word| tensor.contains(word));
        for (tensor, whole) in fixture.checkpoint.tensors.clone().into_iter().filter(|(tensor, _)| needed(tensor)) {
            fixture.name = format!("{name} with a damaged {tensor}");
            for shape in [&[][..], &[3], &[3, 5], &[3, 5, 7]] {
                fixture = fixture.insert(&tensor, shape, &vec![-1.0; shape.iter().product()]);
                fixture.assert_refused(&[]);
            }
            fixture.checkpoint.tensors.remove(&tensor);
            fixture.assert_refused(&[]);
            fixture.checkpoint.tensors.insert(tensor, whole);
        }
    }
}

/// The JSON pointer of every value under `at`.
fn pointers(value: &Value, at: String) -> Vec<String> {
    let inner = value.as_object().into_iter().flatten().flat_map(|(key, value)| pointers(value, format!("{at}/{key}")));
    inner.chain([at.clone()]).collect()
}

#[test]
fn no_value_of_any_key_panics_or_makes_a_plan_that_is_not_finite() {
    let long = "line\n".repeat(1000);
    let odd =
        json!([0, 1, 3, -1, 1024, 1 << 19, 1 << 24, u64::MAX, 1e-300, 1e-6, 0.5, 1e6, 1e300, long, null, true, [], {}]);
    let sound = |op: &Op| match op {
        Op::Rope { rope, .. } => rope.magnitude.is_finite() && rope.frequencies.iter().all(|f| f.is_finite()),
        Op::Attention { attention, .. } => attention.scale.is_normal(),
        Op::Norm { norm, .. } => norm.epsilon.is_normal(),
        Op::Embed { scale, .. } => scale.is_normal(),
        _ => true,
    };
    for name in ONE_OF_EACH {
        let mut fixture = Fixture::open(name);
        let config = fixture.checkpoint.config.clone();
        for pointer in pointers(&config, String::new()) {
            for value in odd.as_array().unwrap() {
                fixture.checkpoint.config = config.clone();
                *fixture.checkpoint.config.pointer_mut(&pointer).unwrap() = value.clone();
                match build(&fixture.checkpoint) {
                    Ok(model) => assert!(model.plan.nodes().iter().all(|node| sound(&node.op)), "{name}{pointer}"),
                    Err(error) => {
                        // The list of families is ours, so no file can make it longer.
                        let message = error.to_string();
                        let without_list = message.split(": lowbeam runs ").next().unwrap();
                        assert!(message.lines().count() == 1 && without_list.len() < 500, "{pointer}: {error}");
                    }
                }
            }
        }
    }
}

#[test]
fn qwen4_with_an_unknown_size_of_block_or_another_hash() {
    let dense = json!({"qwen4exp.attention.compress_ratios": [0, 0]});
    Fixture::open("gguf/qwen4_exp-bf16").set(dense).assert_refused(&["compress_ratios", "convert again"]);
    Fixture::open("hf/qwen4_exp").set(json!({"seed": 5})).assert_refused(&["layer_multipliers"]);
    Fixture::open("hf/qwen4_exp").set(json!({"indexer_kv_heads": 2})).assert_refused(&["indexer_kv_heads"]);
    Fixture::open("hf/qwen4_exp").set(json!({"indexer_budget": 50})).assert_refused(&["indexer_budget"]);
}
