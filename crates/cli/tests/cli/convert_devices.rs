//! `convert --device` and `--fit`.

use crate::{
    convert::{convert, divergence, out, sample_text},
    support::*,
};
use serde_json::Value;
use std::{fs, path::Path};

/// Calibrates on the CPU and on wgpu, and compares the two models' divergences.
fn assert_wgpu_calibrates_as_well(model: &Path, args: &[&str]) {
    let scratch = Scratch::new();
    let text = sample_text(&scratch, 0);
    let calibrate_on = |device: &str| {
        let args = [&["--calibrate", &text, "--calibration-tokens", "1024", "--device", device], args].concat();
        let notes = convert(model, &scratch, &args).succeeds().stderr;
        assert!(notes.contains("the model runs on wgpu") == (device == "wgpu") && !notes.contains("scored"), "{notes}");
        divergence(model, &scratch)
    };
    let on_cpu = calibrate_on("cpu");
    let on_gpu = calibrate_on("wgpu");
    assert!(
        on_gpu != on_cpu && (0.7..1.4).contains(&(on_gpu / on_cpu)),
        "{model:?}: {on_gpu}, and {on_cpu} on the CPU"
    );
}

#[test]
fn a_gpu_calibrates_as_well_as_the_cpu_though_activations_are_beyond_f16() {
    if !has_wgpu() {
        return;
    }
    // This is the same model, but its MLPs' inputs are a million times as large. Only floats hold such small weights.
    const FACTOR: f32 = (1 << 20) as f32;
    let model = Scratch::with_checkpoint("qwen3");
    model.edit_weights("post_attention_layernorm.weight", |_, weight| weight * FACTOR);
    model.edit_weights("gate_proj.weight", |_, weight| weight / FACTOR);
    model.edit_weights("up_proj.weight", |_, weight| weight / FACTOR);
    assert_wgpu_calibrates_as_well(model.path(), &["--keep", "gate_proj=bf16", "--keep", "up_proj=bf16"]);
}

#[test]
#[ignore = "it takes minutes on lavapipe"]
fn a_gpu_calibrates_every_kind_of_layer() {
    assert_wgpu_calibrates_as_well(&fixture("hf/qwen3"), &["--size", "230kB"]);
    for family in ["qwen3_5_moe", "gemma4", "gpt_oss", "deepseek_v3", "nemotron_h_moe", "qwen4_exp", "gpt2"] {
        assert_wgpu_calibrates_as_well(&fixture(&format!("hf/{family}")), &[]);
    }
}

/// What `info` estimates for a model on one device.
fn needs(model: &Path, args: &[&str]) -> Value {
    let info = lowbeam("info", model, args).arg("--json").json();
    assert_eq!(info["needs"]["devices"].as_array().map(Vec::len), Some(1), "{info}");
    info["needs"].clone()
}

#[test]
fn a_model_that_is_to_fit_loads_whole_and_fills_its_room() {
    let scratch = Scratch::new();
    let model = fixture("hf/qwen3");
    let text = sample_text(&scratch, 0);
    let fit = |cap: u64, context: &str| {
        let args = ["--fit", context, "--max-memory", &cap.to_string(), "--calibrate", &text];
        let mut command = convert(&model, &scratch, &args);
        command.args(["--calibration-tokens", "512", "--device", "cpu"]);
        command
    };
    // A cap that is ample tells what all but the weights take.
    const AMPLE: u64 = 50_000_000;
    let notes = fit(AMPLE, "256").succeeds().stderr;
    let (_, rest) = notes.split_once("cpu has room for ").unwrap();
    let megabytes: f64 = rest.split_once(" MB of weights beside a context of 256").unwrap().0.parse().unwrap();
    let unquantised_bytes = fs::metadata(out(&scratch)).unwrap().len();

    let cap = AMPLE - (megabytes * 1e6 / 0.98) as u64 + 330_000;
    fit(cap, "256").succeeds();
    let bytes = fs::metadata(out(&scratch)).unwrap().len();
    assert!((200_000..unquantised_bytes).contains(&bytes), "{bytes} of {unquantised_bytes}");
    let args = ["--device", "cpu", "--max-memory", &cap.to_string(), "--context", "256"];
    let needs = needs(&out(&scratch), &args);
    assert!(needs["context"] == 256 && needs["devices"][0]["file_bytes"] == 0, "{needs}");
    let notes = lowbeam("run", out(&scratch), &["Hello", "-n", "2"]).args(args).succeeds().stderr;
    assert!(!notes.contains("KV cache"), "{notes}");

    assert_has(&fit(cap, "8k").fails(2), &["context of 8192", "too little", "shorter context"]);
    assert_has(&convert(&model, &scratch, &["--fit", "--size", "1GB"]).fails(2), &["--size"]);
    assert_has(&convert(&model, &scratch, &["--max-memory", "1GB"]).fails(2), &["required"]);
    assert_has(&convert(&model, &scratch, &["--device", "cuda"]).fails(1), &["cuda:0 cannot be used"]);
}
