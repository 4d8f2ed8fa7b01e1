//! `convert`, on the fixtures.

use crate::support::*;
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

fn out(scratch: &Scratch) -> PathBuf {
    scratch.path().join("out.cmf")
}

fn convert(model: impl AsRef<OsStr>, scratch: &Scratch, args: &[&str]) -> Command {
    let mut command = lowbeam("convert", model, args);
    command.arg("-o").arg(out(scratch));
    command
}

/// Each tensor's codec and error by name, and the notes.
fn report(mut command: Command) -> (BTreeMap<String, (String, f64)>, String) {
    let (stdout, stderr) = command.arg("--json").succeeds();
    let report: Value = serde_json::from_str(&stdout).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let entry = |tensor: &Value| (text(&tensor["name"]), (text(&tensor["codec"]), tensor["error"].as_f64().unwrap()));
    (report["tensors"].as_array().unwrap().iter().map(entry).collect(), stderr)
}

fn open(path: &Path) -> lowbeam_format::Checkpoint {
    lowbeam_format::Checkpoint::open(path).unwrap()
}

#[test]
fn every_source_keeps_its_logits_and_its_prompt_in_f32() {
    let scratch = Scratch::new();
    let messages = scratch.write("messages.json", json!([{"role": "user", "content": "Hé, 12  <b>!"}]).to_string());
    crate::fixtures::for_each_model(|model, record, _| {
        let mut command = convert(model, &scratch, &["--codec", "f32"]);
        if model.to_string_lossy().contains("gpt2") {
            return assert_has(&command.fails(1), &["CMF cannot describe gpt2"]);
        }
        command.succeeds();
        let got = logits(out(&scratch), record, &["--device", "reference"]).json();
        let (got, expected) = (numbers(&got["last_logits"]), numbers(&record["last_logits"]));
        assert!(
            got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-3),
            "{model:?}"
        );
        let prompt = |model: &Path| lowbeam("tokenize", model, &["--messages", &messages]).output().unwrap().stdout;
        assert_eq!(text(&prompt(&out(&scratch))), text(&prompt(model)), "{model:?}");
    });
}

#[test]
fn every_codec_has_less_error_than_cortiq_and_reports_it() {
    let scratch = Scratch::new();
    let source = open(&fixture("hf/qwen3"));
    for codec in ["q8_row", "q8_2f", "q4t", "q4tp", "vbit", "q2tp", "q1", "q1g", "q1t", "mxfp4"] {
        let args: &[_] = if codec == "vbit" { &["--codec", "vbit_ro", "--bits", "4.5"] } else { &["--codec", codec] };
        let (reported, _) = report(convert(fixture("hf/qwen3"), &scratch, args));
        lowbeam("verify", out(&scratch), &[]).succeeds();
        let (written, mut sums) = (open(&out(&scratch)), [0.0; 2]);
        for theirs in read_json(&fixture(&format!("cmf/qwen3-{codec}.json")))["tensors"].as_array().unwrap() {
            let name = theirs["name"].as_str().unwrap();
            let [old, new] = [&source, &written].map(|file| file.tensors[name].to_f32().unwrap());
            let misses: f64 = old.iter().zip(new).map(|(old, new)| f64::from(old - new).powi(2)).sum();
            let error = (misses / old.iter().map(|&old| f64::from(old).powi(2)).sum::<f64>()).sqrt();
            assert!((reported[name].1 - error).abs() < 1e-6, "{codec}: {name}");
            if theirs["dtype"].as_str().unwrap().starts_with(codec) && reported[name].0.starts_with(codec) {
                sums = [sums[0] + error, sums[1] + theirs["source_error"].as_f64().unwrap()];
            }
        }
        // One bit leaves nothing to choose, and eight little.
        let bound = if ["q1", "q1g", "q8_row", "q8_2f"].contains(&codec) { 1.01 } else { 1.0 };
        assert!(sums[0] > 0.0 && sums[0] < bound * sums[1], "{codec}: {sums:?}");
    }
}

#[test]
fn the_bytes_do_not_depend_on_the_run_or_the_threads() {
    let scratch = Scratch::new();
    let bytes = |threads| {
        let args = ["--keep", "experts=vbit_ro", "--keep", "embed=q8_2f", "--threads", threads];
        let (stdout, stderr) = convert(fixture("hf/qwen3_5_moe"), &scratch, &args).succeeds();
        let bytes = fs::read(out(&scratch)).unwrap();
        assert_has(&stdout, &[&format!("({} bytes)", bytes.len()), "bits a weight", "largest errors", "% in model."]);
        assert_has(&stderr, &["converting: 100%"]);
        bytes
    };
    assert!(bytes("1") == bytes("5"));
    assert_eq!(files_in(scratch.path()), [out(&scratch)]);
}

#[test]
fn ternary_and_binary_models_lose_nothing() {
    type Level = fn(f32) -> f32;
    let cases: [(Level, &[&str]); 2] =
        [(f32::signum, &["q1g", "q1", "q1t"]), (|w| if w.abs() < 0.05 { 0.0 } else { w.signum() }, &["q1t"])];
    for (level, codecs) in cases {
        let model = Scratch::with_checkpoint("qwen3");
        model.edit_weights("proj.weight", |i, w| level(w) * (0.03 + (i / 128 % 7) as f32 * 0.011));
        for codec in codecs {
            let (tensors, notes) = report(convert(model.path(), &model, &["--codec", codec]));
            assert!(tensors.values().all(|(_, error)| *error == 0.0) && !notes.contains("useless"), "{codec}: {notes}");
            assert_eq!(tensors["model.layers.0.mlp.up_proj.weight"].0, *codec);
        }
        assert_has(&report(convert(model.path(), &model, &[])).1, &[&format!("{} would hold its layers", codecs[0])]);
    }
}

#[test]
fn patterns_fallbacks_and_ruinous_choices_are_reported() {
    let scratch = Scratch::new();
    let args = ["--codec", "q1", "--keep", "mlp=q4tp", "--keep", "layers.1.*down=bf16"];
    let (tensors, notes) = report(convert(fixture("hf/qwen3"), &scratch, &args));
    let codec = |name: &str| tensors[&format!("model.{name}.weight")].0.as_str();
    let names = ["layers.0.self_attn.q_proj", "layers.0.mlp.down_proj", "layers.1.mlp.down_proj", "embed_tokens"];
    assert_eq!(names.map(codec), ["q1", "q4tp", "bf16", "q8_2f"]);
    assert_has(&notes[..notes.find("converting").unwrap()], &["useless", "q8_2f holds model.embed_tokens"]);

    let (_, notes) = report(convert(fixture("hf/qwen3_unaligned"), &scratch, &[]));
    assert_has(&notes, &["q4tp needs a multiple of 32 columns, so q8_2f holds"]);
    let (_, notes) = report(convert(fixture("gguf/llama-Q4_0.gguf"), &scratch, &[]));
    assert_has(&notes, &["already quantised (Q4_0)"]);
    let (tensors, notes) = report(convert(scratch.unpack("qwen3-skills"), &scratch, &[]));
    assert!(tensors.values().all(|(_, error)| *error == 0.0) && notes.contains("left out skills"), "{notes}");
}

#[test]
fn ends_templates_and_sampling_defaults_carry_over() {
    let model = Scratch::with_checkpoint("qwen3");
    model.write("generation_config.json", r#"{"eos_token_id": [7, 2, 9], "temperature": 0.6, "top_k": 20}"#);
    model.edit_json("tokenizer_config.json", |config| {
        let named = |name, template| json!({"name": name, "template": template});
        config["chat_template"] = json!([named("default", "{{ 1 }}"), named("tool_use", "{{ 2 }}")]);
    });
    convert(model.path(), &model, &[]).succeeds();
    let [old, new] = [open(model.path()).text, open(&out(&model)).text];
    assert!([2, 7, 9].iter().all(|id| new.eos_ids.contains(id)));
    assert_eq!((new.sampling.temperature, new.sampling.top_k), (Some(0.6), Some(20)));
    assert_eq!((new.chat_template.as_deref(), &*new.named_templates["tool_use"]), (Some("{{ 1 }}"), "{{ 2 }}"));
    assert_eq!(
        (old.special_tokens, format!("{:?}", old.vocabulary)),
        (new.special_tokens, format!("{:?}", new.vocabulary))
    );
}

#[test]
fn a_draft_head_carries_over() {
    let model = Scratch::with_checkpoint("qwen3_5");
    let bytes = fs::read(model.path().join("model.safetensors")).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let mut header: serde_json::Map<_, _> = serde_json::from_slice(&bytes[8..start]).unwrap();
    let layer = header.iter().filter_map(|(name, tensor)| Some((name.split_once("layers.2.")?.1, &tensor["shape"])));
    let mut head: Vec<_> = layer.map(|(name, shape)| (format!("layers.0.{name}"), shape.clone())).collect();
    head.extend(["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"].map(|n| (format!("{n}.weight"), json!([96]))));
    head.push(("fc.weight".into(), json!([96, 192])));
    let mut data = bytes[start..].to_vec();
    for (name, shape) in &head {
        let offsets = [data.len(), data.len() + 2 * numbers(shape).iter().product::<f64>() as usize];
        header.insert(format!("mtp.{name}"), json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets}));
        data.resize(offsets[1], 0x3c);
    }
    let header = Value::Object(header).to_string();
    model.write("model.safetensors", [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat());

    let again = Scratch::new();
    for (source, scratch) in [(model.path().to_owned(), &model), (out(&model), &again)] {
        let (tensors, notes) = report(convert(source, scratch, &[]));
        assert_eq!(tensors.keys().filter(|name| name.starts_with("model.mtp.")).count(), head.len());
        assert!(tensors["model.mtp.eh_proj.weight"].0 == "q4tp" && !notes.contains("left out"), "{notes}");
        assert_eq!(open(&out(scratch)).config["arch"]["mtp"]["num_layers"], 1);
    }
}

#[test]
fn refusals_leave_the_folder_as_it_was() {
    let (scratch, model) = (Scratch::new(), Scratch::with_checkpoint("qwen3"));
    scratch.write("out.cmf", "older");
    let short = model.write("short.txt", "Too short.");
    let cases: [(&[&str], &str); 12] = [
        (&["--size", "10kB"], "needs at least"),
        (&["--size", "big"], "such as 90MB"),
        (&["--size", "1GiB", "--codec", "q4tp"], "--codec"),
        (&["--paths", "2"], "only blr has paths"),
        (&["--calibrate", &short], "give at least 128"),
        (&["--calibrate", "self", "--calibration-tokens", "5"], "512 to 1048576"),
        (&["--calibration-tokens", "5000"], "needs a calibration"),
        (&["--codec", "Q4_K"], "not written"),
        (&["--bits", "3"], "bits of q4tp are fixed"),
        (&["--codec", "vbit_ro", "--bits", "NaN"], "from 3.5 to 8.5"),
        (&["--keep", "nowhere=f16"], "no matrix matches \"nowhere\""),
        (&["--keep", "mlp"], "a pattern and a codec"),
    ];
    for (args, words) in cases {
        assert_has(&convert(model.path(), &scratch, args).fails(2), &[words]);
    }
    let to = |path: &Path| lowbeam("convert", model.path(), &["-o", path.to_str().unwrap()]);
    assert_has(&to(&scratch.path().join("no/out.cmf")).fails(1), &["folder does not exist"]);
    assert_has(&to(scratch.path()).fails(1), &["not a regular file"]);
    assert_has(&to(&model.path().join("model.safetensors")).fails(2), &["the model itself"]);
    model.edit_weights("layers.1.mlp.down_proj.weight", |i, w| if i == 99 { f32::NAN } else { w });
    assert_has(&convert(model.path(), &scratch, &["--codec", "f16"]).fails(1), &["layers.1.mlp.down_proj", "NaN"]);
    assert_has(&convert(model.path(), &scratch, &[]).fails(1), &["NaN", "lowbeam verify"]);

    let cancel = lowbeam::Cancel::new();
    let conversion = lowbeam::Converter::new().cancel(cancel.clone()).prepare(fixture("hf/qwen3"), out(&scratch));
    let cancelled = conversion.unwrap().run(|_, done, total| {
        if 2 * done > total {
            cancel.cancel()
        }
    });
    assert_eq!(cancelled.unwrap_err().kind(), lowbeam::ErrorKind::Cancelled);
    assert_eq!((files_in(scratch.path()), fs::read(out(&scratch)).unwrap()), (vec![out(&scratch)], b"older".into()));
}

fn sample_text(scratch: &Scratch, from: usize) -> String {
    let line = |i: usize| format!("The ferry {i} leaves the harbour at {}:{}.\n", i * 7 % 24, i * 13 % 60);
    scratch.write(&format!("text{from}"), (from..from + 160).map(line).collect::<String>())
}

/// Of the converted file from the original, on a text that calibration has not seen.
fn divergence(model: &Path, scratch: &Scratch) -> f64 {
    let args = ["--text", &sample_text(scratch, 1000), "--windows", "2", "--json", "--device", "cpu", "--against"];
    lowbeam("eval", out(scratch), &args).arg(model).json()["kl"].as_f64().unwrap()
}

#[test]
fn calibration_brings_every_family_nearer_to_its_original() {
    let scratch = Scratch::new();
    let text = sample_text(&scratch, 0);
    for model in ["hf/qwen2", "hf/gemma3", "hf/qwen3_moe", "hf/qwen3_5", "hf/qwen3_5_moe", "gguf/llama-Q8_0.gguf"] {
        let [plain, calibrated] = [&[][..], &["--calibrate", &text]].map(|args| {
            convert(fixture(model), &scratch, args).succeeds();
            divergence(&fixture(model), &scratch)
        });
        assert!(calibrated < 0.8 * plain, "{model}: {calibrated}, and {plain} without");
    }
}

#[test]
fn calibrated_bytes_do_not_depend_on_the_run_or_the_threads() {
    let scratch = Scratch::new();
    let bytes = |threads| {
        let args = ["--size", "330kB", "--keep", "o_proj=blr", "--calibration-tokens", "1024", "--threads", threads];
        let notes = convert(fixture("hf/qwen3_5_moe"), &scratch, &args).succeeds().1;
        assert_has(&notes, &["the model writes its own", "writing a text: 100%", "surveying", "converting: 100%"]);
        fs::read(out(&scratch)).unwrap()
    };
    assert!(bytes("1") == bytes("3"));
}

#[test]
fn a_size_is_kept_and_more_of_it_gives_a_better_model() {
    let (scratch, model) = (Scratch::new(), fixture("hf/qwen3"));
    let (text, mut last) = (sample_text(&scratch, 0), f64::INFINITY);
    for size in [220_000, 280_000, 360_000] {
        let args = ["--size", &size.to_string(), "--calibrate", &text, "--keep", "layers.0.*v_proj=q8_row"];
        let (tensors, _) = report(convert(&model, &scratch, &args));
        assert_eq!(tensors["model.layers.0.self_attn.v_proj.weight"].0, "q8_row");
        let (bytes, kl) = (fs::metadata(out(&scratch)).unwrap().len(), divergence(&model, &scratch));
        assert!((size * 3 / 4..=size).contains(&bytes) && kl < last, "{size}: {bytes} bytes, KL {kl} after {last}");
        last = kl;
    }
}

#[test]
fn blr_takes_its_bits_and_paths_and_gains_from_calibration() {
    let (scratch, model) = (Scratch::new(), fixture("hf/qwen3"));
    let name = "model.layers.0.mlp.up_proj.weight";
    let run = |args: &[&str]| {
        let (tensors, notes) = report(convert(&model, &scratch, &[&["--codec", "blr"], args].concat()));
        assert_has(&notes, &["useless"]);
        let tensor = open(&out(&scratch)).tensors[name].clone();
        let bits = 8.0 * tensor.payload_len() as f64 / tensor.shape().iter().product::<usize>() as f64;
        (tensor.to_bytes().unwrap()[2], bits, tensors[name].1, divergence(&model, &scratch))
    };
    let [half, two] = [run(&[]), run(&["--bits", "2", "--paths", "2"])];
    assert!(half.0 == 1 && (0.4..=0.56).contains(&half.1) && half.2 < 0.9, "{half:?}");
    assert!(two.0 == 2 && (1.7..=2.01).contains(&two.1) && two.2 < 0.55, "{two:?}");
    let calibrated = run(&["--bits", "2", "--paths", "2", "--calibrate", &sample_text(&scratch, 0)]);
    assert!(calibrated.3 < 0.8 * two.3, "{calibrated:?}, and {two:?} without");
}
