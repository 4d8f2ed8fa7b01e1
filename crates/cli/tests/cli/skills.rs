//! `--skill`, with LoRAs that PEFT has run and skills that cortiq has made.

use crate::{fixtures::assert_same_tokens, support::*};
use serde_json::{Value, json};
use std::{fs, path::Path};

/// The reference gives the record's results, and the CPU comes close.
pub fn assert_results(model: &Path, skill: impl AsRef<Path>, record: &Value) {
    let skill = skill.as_ref();
    let run = |device| logits(model, record, &["-n", "8", "--device", device, "--skill"]).arg(skill).json();
    let got = run("reference");
    let label = format!("{skill:?} on {model:?}");
    assert_numbers_match(&got, record, "last_logits", &label);
    assert_numbers_match(&got, record, "logsumexp", &label);
    assert_same_tokens(skill, &got, record, 2e-3);
    assert!(relative_error(&run("cpu"), record) <= 0.15, "{label}");
}

/// A copy of a LoRA, to change.
fn copy(lora: &str) -> Scratch {
    let scratch = Scratch::new();
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        scratch.write(file, fs::read(fixture("lora").join(lora).join(file)).unwrap());
    }
    scratch
}

#[test]
fn a_lora_in_either_format_gives_the_logits_of_peft_on_a_base_in_any() {
    let scratch = Scratch::new();
    let mut count = 0;
    for folder in files_in(&fixture("lora")) {
        let record = read_json(&folder.join("expected.json"));
        let name = record["base"].as_str().unwrap();
        let cmf = scratch.path().join("base.cmf");
        let base = fixture("hf").join(name);
        let converted =
            lowbeam("convert", &base, &["--codec", "f32", "-o"]).arg(&cmf).output().unwrap().status.success();
        let ggufs = ["bf16", "f16"].map(|codec| fixture(&format!("gguf/{name}-{codec}.gguf")));
        let gguf = ggufs.into_iter().find(|file| file.exists());
        for base in [Some(base), gguf, converted.then_some(cmf)].into_iter().flatten() {
            for lora in [folder.clone(), folder.join("adapter.gguf")].iter().filter(|lora| lora.exists()) {
                assert_results(&base, lora, &record);
                count += 1;
            }
        }
    }
    assert!(count >= 30, "only {count} pairs");
}

#[test]
fn a_lora_over_any_codec_equals_the_same_merged_into_floats() {
    let scratch = Scratch::new();
    let lora = fixture("lora/qwen3-plain");
    let prompt = read_json(&lora.join("expected.json"));
    let merged = scratch.path().join("merged.cmf");
    for codec in ["q4tp", "q8_2f", "vbit", "q1t_outliers", "blr"] {
        let base = scratch.unpack(&format!("qwen3-{codec}"));
        lowbeam("skill", "create", &["--codec", "f32"])
            .arg(&base)
            .arg("--from")
            .arg(&lora)
            .arg("-o")
            .arg(&merged)
            .succeeds();
        let run = |skill: &Path| logits(&base, &prompt, &["--device", "reference", "--skill"]).arg(skill).json();
        let plain = logits(&base, &prompt, &["--device", "reference"]).json();
        assert!(
            relative_error(&run(&lora), &run(&merged)) < 1e-4 && relative_error(&run(&lora), &plain) > 0.1,
            "{codec}"
        );
    }
}

#[test]
fn the_skills_of_cortiq_give_their_recorded_results() {
    let scratch = Scratch::new();
    for name in ["qwen3-skills", "qwen3-appended"] {
        let model = scratch.unpack(name);
        let record = read_json(&fixture(&format!("cmf/{name}.json")));
        assert!(record["skills"].as_object().unwrap().len() >= 2);
        for (skill, results) in record["skills"].as_object().unwrap() {
            let mut results = results.clone();
            results["input_ids"] = record["input_ids"].clone();
            assert_results(&model, skill, &results);
        }
        assert_has(&lowbeam("run", &model, &["Hi", "--skill", "harbor"]).fails(1), &["harbor", "harbour, orchard"]);
    }
    let skill = scratch.unpack("qwen3-standalone_skill");
    let record = read_json(&fixture("cmf/qwen3-standalone_skill.json"));
    assert_results(&scratch.unpack("qwen3-q4tp"), &skill, &record);
    for other in [scratch.unpack("qwen3-q8_2f"), fixture("hf/qwen3")] {
        assert_has(&lowbeam("run", other, &["Hi", "--skill"]).arg(&skill).fails(1), &["ferry", "another base"]);
    }
}

#[test]
fn run_eval_and_bench_take_a_skill() {
    let scratch = Scratch::new();
    let model = fixture("hf/qwen3");
    let lora = fixture("lora/qwen3-plain");
    let lora = lora.to_str().unwrap();
    let text = scratch.write("text.txt", "The ferry leaves at seven. ".repeat(90));
    let runs: [(_, &[_]); 2] = [("run", &["Hi", "-n", "20", "--seed", "1"]), ("eval", &["--text", &text, "--json"])];
    for (command, args) in runs {
        let plain = lowbeam(command, &model, args).succeeds();
        let skilled = lowbeam(command, &model, args).args(["--skill", lora]).succeeds();
        assert_ne!(plain.stdout, skilled.stdout);
    }
    let args = ["--skill", lora, "--skill", lora, "--batch", "3", "-n", "4", "--verify", "3", "-r", "1"];
    assert_has(&lowbeam("bench", &model, &args).succeeds().stdout, &["tg4"]);
}

#[test]
fn what_is_no_lora_of_this_base_is_refused_by_name() {
    let refusal =
        |base: &str, skill: &Path| lowbeam("logits", fixture(base), &["--ids", "1", "--skill"]).arg(skill).fails(1);
    let cases: [(_, _, &[_]); 5] = [
        ("hf/qwen3_unaligned", "lora/qwen3-plain", &["qwen3-plain", "layers.0.", "shape"]),
        ("hf/gpt2", "lora/qwen3-plain", &["qwen3-plain", "another base"]),
        ("hf/qwen3", "lora/llama-plain/adapter.gguf", &["adapter.gguf", "another base"]),
        ("hf/qwen3", "hf/qwen3", &["skill create"]),
        ("hf/qwen3", "lora/nowhere/at/all", &["nowhere"]),
    ];
    for (base, skill, words) in cases {
        assert_has(&refusal(base, &fixture(skill)), words);
    }
    let settings = [
        ("use_dora", json!(true), "use_dora"),
        ("bias", json!("all"), "bias"),
        ("peft_type", json!("IA3"), "IA3"),
        ("init_lora_weights", json!("pissa_niter_4"), "pissa"),
        ("lora_alpha", json!("six"), "lora_alpha"),
        ("alpha_pattern", json!({"(": 1}), "regular expression"),
    ];
    for (key, value, cause) in settings {
        let lora = copy("qwen3-plain");
        lora.edit_json("adapter_config.json", |config| config[key] = value);
        assert_has(&refusal("hf/qwen3", lora.path()), &[cause]);
    }
    assert_has(&lowbeam("run", fixture("lora/qwen3-plain"), &["Hi"]).fails(1), &["adapter", "--skill"]);
}

#[test]
fn a_lora_is_read_however_its_settings_were_saved() {
    let lora = copy("llama-patterns");
    let record = read_json(&fixture("lora/llama-patterns/expected.json"));
    let settings = fs::read_to_string(lora.path().join("adapter_config.json")).unwrap();
    lora.write("adapter_config.json", format!("\u{feff}\n{settings}\n\n").replace('\n', "\r\n"));
    assert_results(&fixture("hf/llama"), lora.path().join("adapter_model.safetensors"), &record);
}

#[test]
fn a_lora_that_names_another_base_gets_a_warning() {
    let scratch = Scratch::with_copy_of(&fixture("lora/qwen3-plain"));
    let notes =
        || lowbeam("run", fixture("hf/qwen3"), &["Hi", "-n", "1", "--skill"]).arg(scratch.path()).succeeds().stderr;
    assert!(!notes().contains("trained on"));
    scratch.edit_json("adapter_config.json", |config| config["base_model_name_or_path"] = "Qwen/Qwen3-Base".into());
    assert_has(&notes(), &["trained on Qwen/Qwen3-Base"]);
}

#[test]
fn a_lora_over_quantised_safetensors_equals_the_same_over_their_decoded_weights() {
    const HIDDEN: usize = 64;
    const RANK: usize = 2;
    let scratch = Scratch::new();
    let config = json!({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["o_proj"]});
    scratch.write("adapter_config.json", config.to_string());
    let name = |half: &str| format!("base_model.model.model.layers.0.self_attn.o_proj.lora_{half}.weight");
    let len = 4 * RANK * HIDDEN;
    let header = json!({
        name("A"): {"dtype": "F32", "shape": [RANK, HIDDEN], "data_offsets": [0, len]},
        name("B"): {"dtype": "F32", "shape": [HIDDEN, RANK], "data_offsets": [len, 2 * len]},
    })
    .to_string();
    let values: Vec<u8> = (0..2 * RANK * HIDDEN).flat_map(|i| ((i * i) as f32).sin().to_le_bytes()).collect();
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &values].concat();
    scratch.write("adapter_model.safetensors", file);

    let floats = Scratch::new();
    let decoded = floats.path().join("decoded.cmf");
    for name in ["awq", "gptq_act_order", "modelopt_mixed"] {
        let base = fixture("quantized/models").join(name);
        let mut record = read_json(&base.join("expected.json"));
        lowbeam("convert", &base, &["--codec", "f32", "-o"]).arg(&decoded).succeeds();
        let adapted = logits(&decoded, &record, &["--device", "reference", "--skill"]).arg(scratch.path()).json();
        assert!(relative_error(&adapted, &record) > 0.3, "{name}");
        record["last_logits"] = adapted["last_logits"].clone();
        for (device, tolerance) in [("reference", 1e-4), ("cpu", 0.15)] {
            let got = logits(&base, &record, &["--device", device, "--skill"]).arg(scratch.path()).json();
            assert!(relative_error(&got, &record) <= tolerance, "{name} on {device}");
        }
    }
}
