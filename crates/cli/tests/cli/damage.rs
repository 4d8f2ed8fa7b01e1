//! Files that are wrong, and numbers that are extreme.

use crate::support::*;
use serde_json::json;
use std::fs;

#[test]
fn a_file_that_is_no_model_is_named_for_what_it_is() {
    let scratch = Scratch::new();
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 12345\n", "0".repeat(64));
    for (content, what) in [("<!DOCTYPE html><html>Sign in</html>", "HTML"), (&pointer, "LFS"), ("", "empty")] {
        for name in ["model.gguf", "model.cmf"] {
            let file = scratch.write(name, content);
            for (command, args) in [("run", &["Hello"][..]), ("info", &[]), ("verify", &[])] {
                assert_has(&lowbeam(command, &file, args).fails(1), &[name, what]);
            }
        }
    }
    assert_has(&lowbeam("run", scratch.path().join("gone.gguf"), &["Hello"]).fails(1), &["gone.gguf", "no such file"]);
}

#[test]
fn a_truncated_file_of_any_format_is_one_line_of_error() {
    let scratch = Scratch::with_checkpoint("llama");
    let gguf = scratch.write("model.gguf", fs::read(fixture("gguf/llama-Q4_0.gguf")).unwrap());
    for file in [gguf.into(), scratch.unpack("qwen3-q4tp"), scratch.path().join("model.safetensors")] {
        let whole = fs::read(&file).unwrap();
        for len in [3, 40, 1000, whole.len() / 2, whole.len() - 100] {
            fs::write(&file, &whole[..len]).unwrap();
            assert_has(&lowbeam("run", &file, &["Hello"]).fails(1), &[file.file_name().unwrap().to_str().unwrap()]);
        }
    }
}

#[test]
fn absurd_counts_and_unknown_features_are_refused() {
    let edits = [
        ("num_hidden_layers", json!(1 << 30), "1073741824"),
        ("rope_scaling", json!({ "rope_type": "spiral", "factor": 2.0 }), "spiral"),
        ("num_hidden_layers", json!(1), "model.layers.1."),
    ];
    for (key, value, named) in edits {
        let scratch = Scratch::with_checkpoint("llama");
        scratch.edit_json("config.json", |config| config[key] = value);
        assert_has(&lowbeam("run", scratch.path(), &["Hello"]).fails(1), &[named]);
    }
    let mut gguf = fs::read(fixture("gguf/llama-Q4_0.gguf")).unwrap();
    gguf[8..16].copy_from_slice(&(1u64 << 60).to_le_bytes());
    assert_has(&lowbeam("info", Scratch::new().write("model.gguf", gguf), &[]).fails(1), &["tensors"]);
}

#[test]
fn a_flipped_byte_in_a_cmf_tensor_fails_run_and_verify() {
    let scratch = Scratch::new();
    let file = scratch.unpack("qwen3-f16");
    let mut bytes = fs::read(&file).unwrap();
    // An f16 copy of the checkpoint: the tensor is found by its first weights.
    let record = read_json(&fixture("cmf/qwen3-f16.json"));
    let name = "model.layers.1.mlp.down_proj.weight";
    let tensor = record["tensors"].as_array().unwrap().iter().find(|tensor| tensor["name"] == name).unwrap();
    assert_eq!(numbers(&tensor["index"])[..3], [0.0, 1.0, 2.0]);
    let first: Vec<u8> =
        numbers(&tensor["value"])[..3].iter().flat_map(|&x| half::f16::from_f64(x).to_le_bytes()).collect();
    let tensor_start = bytes.windows(first.len()).position(|window| window == first).unwrap();
    bytes[tensor_start + 500] ^= 1;
    fs::write(&file, bytes).unwrap();
    for device in ["cpu", "reference"] {
        assert_has(&lowbeam("run", &file, &["Hello", "--device", device]).fails(1), &[name, "hash"]);
    }
    assert_has(&lowbeam("verify", &file, &[]).fails(1), &[name, "hash"]);
}

#[test]
fn one_nan_weight_is_an_error() {
    let tensors = [
        ("llama", "layers.0.self_attn.q_proj.weight"),
        ("llama", "layers.0.self_attn.k_proj.weight"),
        ("llama", "layers.1.mlp.gate_proj.weight"),
        ("llama", "layers.1.input_layernorm.weight"),
        ("llama", "lm_head.weight"),
        ("qwen3_moe", "layers.0.mlp.gate.weight"),
        ("qwen3_5", "layers.0.linear_attn.in_proj_a.weight"),
    ];
    for (family, tensor) in tensors {
        let scratch = Scratch::with_checkpoint(family);
        scratch.edit_weights(tensor, |index, weight| if index == 70 { f32::NAN } else { weight });
        for args in [["--device", "cpu"], ["--device", "reference"], ["--codec", "q4tp"]] {
            let error = lowbeam("run", scratch.path(), &["Hello"]).args(args).fails(1);
            assert!(error.contains("likely damaged") || error.contains(tensor), "{tensor}: {error}");
        }
        assert_has(&lowbeam("verify", scratch.path(), &[]).fails(1), &[tensor, "NaN"]);
    }
}

/// Powers of two that cancel change no result, but take a value in between far past f16's largest, 65,504.
#[test]
fn activations_past_f16_change_nothing() {
    const BIG: f32 = (1 << 20) as f32;
    let record = read_json(&fixture("hf/llama/expected.json"));
    let cases: [(&str, &[&str]); 5] = [
        ("up_proj.weight", &["down_proj.weight"]),
        ("v_proj.weight", &["o_proj.weight"]),
        ("k_proj.weight", &["q_proj.weight"]),
        ("q_proj.weight", &["k_proj.weight"]),
        ("post_attention_layernorm.weight", &["gate_proj.weight", "up_proj.weight"]),
    ];
    for (raised, lowered) in cases {
        let scratch = Scratch::with_checkpoint("llama");
        scratch.edit_weights(raised, |_, weight| weight * BIG);
        for tensor in lowered {
            scratch.edit_weights(tensor, |_, weight| weight / BIG);
        }
        for (device, limit) in [("reference", 1e-3), ("cpu", 0.05), ("cpu,cpu", 0.05)] {
            let error = relative_error(&logits(scratch.path(), &record, &["--device", device]).json(), &record);
            assert!(error < limit, "{raised} on {device}: {error}");
        }
    }
    let scratch = Scratch::with_checkpoint("llama");
    scratch.edit_weights("post_attention_layernorm.weight", |_, weight| weight * BIG);
    for codec in ["q4tp", "q8_2f"] {
        let on = |device| logits(scratch.path(), &record, &["--codec", codec, "--device", device]).json();
        assert!(relative_error(&on("cpu"), &on("reference")) < 0.15, "{codec}");
    }
}

#[test]
fn a_broken_template_or_no_tokenizer_fails_only_what_needs_them() {
    let scratch = Scratch::with_checkpoint("llama");
    let model = scratch.path();
    let without_text = || {
        lowbeam("logits", model, &["--ids", "1,2", "-n", "2"]).succeeds();
        lowbeam("bench", model, &["-p", "4", "-n", "0", "-r", "1"]).succeeds();
    };
    scratch.edit_json("tokenizer_config.json", |config| config["chat_template"] = json!("{% for turn in %}"));
    assert_has(&lowbeam("run", model, &["Hello"]).fails(1), &["template"]);
    lowbeam("run", model, &["Hello", "--raw", "-n", "2"]).succeeds();
    lowbeam("eval", model, &["--text", &scratch.write("text", "0123456789".repeat(60))]).succeeds();
    without_text();

    fs::remove_file(model.join("tokenizer.json")).unwrap();
    assert_has(&lowbeam("run", model, &["Hello", "--raw"]).fails(1), &["tokenizer"]);
    without_text();
}
