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

/// The file that [`convert`] writes.
pub fn out(scratch: &Scratch) -> PathBuf {
    scratch.path().join("out.cmf")
}

pub fn convert(model: impl AsRef<OsStr>, scratch: &Scratch, args: &[&str]) -> Command {
    let mut command = lowbeam("convert", model, args);
    command.arg("-o").arg(out(scratch));
    command
}

/// What `convert --json` says.
struct Report {
    tensors: BTreeMap<String, TensorReport>,
    /// All of stderr.
    notes: String,
}

struct TensorReport {
    codec: String,
    error: f64,
}

fn report(mut command: Command) -> Report {
    let printed = command.arg("--json").succeeds();
    let json: Value = serde_json::from_str(&printed.stdout).unwrap();
    let mut tensors = BTreeMap::new();
    for tensor in json["tensors"].as_array().unwrap() {
        let name = tensor["name"].as_str().unwrap().to_owned();
        let codec = tensor["codec"].as_str().unwrap().to_owned();
        tensors.insert(name, TensorReport { codec, error: tensor["error"].as_f64().unwrap() });
    }
    Report { tensors, notes: printed.stderr }
}

fn open(path: &Path) -> lowbeam_format::Checkpoint {
    lowbeam_format::Checkpoint::open(path).unwrap()
}

#[test]
fn every_source_keeps_its_logits_and_its_prompt_in_f32() {
    let scratch = Scratch::new();
    let messages = scratch.write("messages.json", json!([{"role": "user", "content": "Hé, 12  <b>!"}]).to_string());
    crate::fixtures::for_each_model(|model, record, _| {
        convert(model, &scratch, &["--codec", "f32"]).succeeds();
        let got = logits(out(&scratch), record, &["--device", "reference"]).json();
        assert_numbers_match(&got, record, "last_logits", &path_text(model));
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
        let reported = report(convert(fixture("hf/qwen3"), &scratch, args)).tensors;
        lowbeam("verify", out(&scratch), &[]).succeeds();
        let written = open(&out(&scratch));
        let mut our_errors = 0.0;
        let mut their_errors = 0.0;
        for theirs in read_json(&fixture(&format!("cmf/qwen3-{codec}.json")))["tensors"].as_array().unwrap() {
            let name = theirs["name"].as_str().unwrap();
            let old = source.tensors[name].to_f32().unwrap();
            let new = written.tensors[name].to_f32().unwrap();
            let squared_error: f64 = old.iter().zip(new).map(|(old, new)| f64::from(old - new).powi(2)).sum();
            let error = (squared_error / old.iter().map(|&old| f64::from(old).powi(2)).sum::<f64>()).sqrt();
            assert!((reported[name].error - error).abs() < 1e-6, "{codec}: {name}");
            if theirs["dtype"].as_str().unwrap().starts_with(codec) && reported[name].codec.starts_with(codec) {
                our_errors += error;
                their_errors += theirs["source_error"].as_f64().unwrap();
            }
        }
        // One bit leaves nothing to choose, and eight little.
        let bound = if ["q1", "q1g", "q8_row", "q8_2f"].contains(&codec) { 1.01 } else { 1.0 };
        assert!(our_errors > 0.0 && our_errors < bound * their_errors, "{codec}: {our_errors}, {their_errors}");
    }
}

#[test]
fn the_bytes_do_not_depend_on_the_run_or_the_threads() {
    let scratch = Scratch::new();
    let bytes = |threads| {
        let args = ["--keep", "experts=vbit_ro", "--keep", "embed=q8_2f", "--threads", threads];
        let Printed { stdout, stderr } = convert(fixture("hf/qwen3_5_moe"), &scratch, &args).succeeds();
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
            let Report { tensors, notes } = report(convert(model.path(), &model, &["--codec", codec]));
            assert!(
                tensors.values().all(|tensor| tensor.error == 0.0) && !notes.contains("useless"),
                "{codec}: {notes}"
            );
            assert_eq!(tensors["model.layers.0.mlp.up_proj.weight"].codec, *codec);
        }
        assert_has(
            &report(convert(model.path(), &model, &[])).notes,
            &[&format!("{} would hold its layers", codecs[0])],
        );
    }
}

#[test]
fn patterns_fallbacks_and_ruinous_choices_are_reported() {
    let scratch = Scratch::new();
    let args = ["--codec", "q1", "--keep", "mlp=q4tp", "--keep", "layers.1.*down=bf16"];
    let Report { tensors, notes } = report(convert(fixture("hf/qwen3"), &scratch, &args));
    let codec = |name: &str| tensors[&format!("model.{name}.weight")].codec.as_str();
    let names = ["layers.0.self_attn.q_proj", "layers.0.mlp.down_proj", "layers.1.mlp.down_proj", "embed_tokens"];
    assert_eq!(names.map(codec), ["q1", "q4tp", "bf16", "q8_2f"]);
    assert_has(&notes[..notes.find("converting").unwrap()], &["useless", "q8_2f holds model.embed_tokens"]);

    let Report { notes, .. } = report(convert(fixture("hf/qwen3_unaligned"), &scratch, &[]));
    assert_has(&notes, &["q4tp needs a multiple of 32 columns, so q8_2f holds"]);
    let Report { notes, .. } = report(convert(fixture("gguf/llama-Q4_0.gguf"), &scratch, &[]));
    assert_has(&notes, &["already quantised (Q4_0)"]);
    let Report { tensors, notes } = report(convert(scratch.unpack("qwen3-skills"), &scratch, &[]));
    assert!(tensors.values().all(|tensor| tensor.error == 0.0) && notes.contains("left out skills"), "{notes}");
}

#[test]
fn ends_templates_and_sampling_defaults_carry_over() {
    let model = Scratch::with_checkpoint("qwen3");
    let generation = r#"{"eos_token_id": [7, 2, 9], "temperature": 0.6, "top_k": 20, "suppress_tokens": [5, 6]}"#;
    model.write("generation_config.json", generation);
    model.edit_json("tokenizer_config.json", |config| {
        let named = |name, template| json!({"name": name, "template": template});
        config["chat_template"] = json!([named("default", "{{ 1 }}"), named("tool_use", "{{ 2 }}")]);
    });
    convert(model.path(), &model, &[]).succeeds();
    let old = open(model.path()).text;
    let new = open(&out(&model)).text;
    assert!([2, 7, 9].iter().all(|id| new.eos_ids.contains(id)));
    assert_eq!((new.sampling.temperature, new.sampling.top_k), (Some(0.6), Some(20)));
    assert_eq!(new.sampling.suppress_tokens, [5, 6]);
    assert_eq!((new.chat_template.as_deref(), &*new.named_templates["tool_use"]), (Some("{{ 1 }}"), "{{ 2 }}"));
    assert_eq!(
        (old.special_tokens, format!("{:?}", old.vocabulary)),
        (new.special_tokens, format!("{:?}", new.vocabulary))
    );
}

/// Gives a copy of the `qwen3_5` fixture an MTP head of constant weights, and returns the number of its tensors.
fn add_mtp_head(model: &Scratch) -> usize {
    let path = model.path().join("model.safetensors");
    let mut file = Safetensors::read(&path);
    // The head's one layer has the shapes of the model's layer 2.
    let mut shapes = Vec::new();
    for (name, tensor) in &file.header {
        if let Some((_, name_in_layer)) = name.split_once("layers.2.") {
            shapes.push((format!("layers.0.{name_in_layer}"), tensor["shape"].clone()));
        }
    }
    for norm in ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"] {
        shapes.push((format!("{norm}.weight"), json!([96])));
    }
    shapes.push(("fc.weight".into(), json!([96, 192])));
    for (name, shape) in &shapes {
        let start = file.data.len();
        let end = start + 2 * numbers(shape).iter().product::<f64>() as usize;
        let tensor = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]});
        file.header.insert(format!("mtp.{name}"), tensor);
        file.data.resize(end, 0x3c);
    }
    file.write(&path);
    shapes.len()
}

#[test]
fn an_mtp_head_carries_over() {
    let model = Scratch::with_checkpoint("qwen3_5");
    let head_tensors = add_mtp_head(&model);

    let again = Scratch::new();
    for (source, scratch) in [(model.path().to_owned(), &model), (out(&model), &again)] {
        let Report { tensors, notes } = report(convert(source, scratch, &[]));
        assert_eq!(tensors.keys().filter(|name| name.starts_with("model.mtp.")).count(), head_tensors);
        assert!(tensors["model.mtp.eh_proj.weight"].codec == "q4tp" && !notes.contains("left out"), "{notes}");
        assert_eq!(open(&out(scratch)).config["arch"]["mtp"]["num_layers"], 1);
    }
}

#[test]
fn refusals_leave_the_folder_as_it_was() {
    let scratch = Scratch::new();
    let model = Scratch::with_checkpoint("qwen3");
    scratch.write("out.cmf", "older");
    let short = model.write("short.txt", "Too short.");
    let cases: [(&[&str], &str); 14] = [
        (&["--size", "10kB"], "needs at least"),
        (&["--size", "big"], "such as 90MB"),
        (&["--size", "1GiB", "--codec", "q4tp"], "--codec"),
        (&["--paths", "2"], "only blr has paths"),
        (&["--calibrate", &short], "give at least 128"),
        (&["--calibrate", "self", "--calibration-tokens", "5"], "512 to 1048576"),
        (&["--calibration-tokens", "5000"], "needs a calibration"),
        (&["--codec", "Q4_K"], "not written"),
        (&["--bits", "3"], "bits of q4tp are fixed"),
        (&["--codec", "trellis", "--bits", "3.2"], "in steps of 0.5"),
        (&["--codec", "trellis4", "--bits", "3"], "bits of trellis4 are fixed"),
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
    assert_has(&to(&model.path().join("config.json")).fails(2), &["the model itself"]);
    assert_has(&to(&model.path().join("model.safetensors")).fails(2), &["writes CMF files", "model.cmf"]);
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

#[test]
fn a_finished_file_outlives_its_scoring() {
    let scratch = Scratch::new();
    let cancel = lowbeam::Cancel::new();
    let conversion = lowbeam::Converter::new().cancel(cancel.clone()).prepare(fixture("hf/qwen3"), out(&scratch));
    let converted = conversion.unwrap().run(|stage, _, _| {
        if stage == "scoring" {
            cancel.cancel()
        }
    });
    let converted = converted.unwrap();
    assert!(converted.quality.is_none());
    assert_has(&converted.notes[0], &["scoring was cancelled"]);
    lowbeam("verify", out(&scratch), &[]).succeeds();

    // Nothing runs this model before it is scored, and then it overflows.
    let model = Scratch::with_checkpoint("qwen3");
    model.edit_weights("model.norm.weight", |_, _| 3e38);
    let notes = convert(model.path(), &model, &["--codec", "f16"]).succeeds().stderr;
    assert_has(&notes, &["was written, but could not be scored", "NaN or infinity"]);
    assert!(out(&model).exists());
}

pub fn sample_text(scratch: &Scratch, from: usize) -> String {
    let line = |i: usize| format!("The ferry {i} leaves the harbour at {}:{}.\n", i * 7 % 24, i * 13 % 60);
    scratch.write(&format!("text{from}"), (from..from + 160).map(line).collect::<String>())
}

/// The KL divergence of the converted file from the original, on a text that calibration has not seen.
pub fn divergence(model: &Path, scratch: &Scratch) -> f64 {
    let args = ["--text", &sample_text(scratch, 1000), "--windows", "2", "--json", "--device", "cpu", "--against"];
    lowbeam("eval", out(scratch), &args).arg(model).json()["kl"].as_f64().unwrap()
}

#[test]
fn calibration_brings_every_family_nearer_to_its_original() {
    let scratch = Scratch::new();
    let text = sample_text(&scratch, 0);
    let dense = ["hf/qwen2", "hf/gemma3", "hf/gemma4", "hf/qwen3_5", "gguf/llama-Q8_0.gguf"];
    let sparse = [
        "hf/qwen3_moe",
        "hf/qwen3_5_moe",
        "hf/qwen4_exp",
        "hf/gemma4_moe",
        "hf/gpt_oss",
        "hf/nemotron_h_moe",
        "hf/deepseek_v3",
    ];
    for model in dense.into_iter().chain(sparse) {
        let divergence_with = |args: &[&str]| {
            convert(fixture(model), &scratch, args).succeeds();
            divergence(&fixture(model), &scratch)
        };
        let plain = divergence_with(&[]);
        let calibrated = divergence_with(&["--calibrate", &text]);
        assert!(calibrated < 0.8 * plain, "{model}: {calibrated}, and {plain} without");
    }
}

#[test]
fn layers_that_read_more_than_the_residual_stream_are_converted_but_not_to_a_size() {
    let scratch = Scratch::new();
    let model = fixture("hf/gemma4");
    convert(&model, &scratch, &["--codec", "q8_2f"]).succeeds();
    let kl = divergence(&model, &scratch);
    assert!(kl < 0.02, "{kl}");
    assert_has(&convert(&model, &scratch, &["--size", "300kB"]).fails(2), &["KV caches", "no size"]);
}

#[test]
fn calibrated_bytes_do_not_depend_on_the_run_or_the_threads() {
    let scratch = Scratch::new();
    let bytes = |threads| {
        let args = ["--size", "330kB", "--keep", "o_proj=blr", "--calibration-tokens", "1024", "--threads", threads];
        let notes = convert(fixture("hf/qwen3_5_moe"), &scratch, &args).succeeds().stderr;
        assert_has(&notes, &["the model writes its own", "writing a text: 100%", "surveying", "converting: 100%"]);
        fs::read(out(&scratch)).unwrap()
    };
    assert!(bytes("1") == bytes("3"));
}

#[test]
fn a_size_is_kept_and_more_of_it_gives_a_better_model() {
    let scratch = Scratch::new();
    let model = fixture("hf/qwen3");
    let text = sample_text(&scratch, 0);
    let mut last = f64::INFINITY;
    for size in [220_000, 280_000, 360_000] {
        let args = ["--size", &size.to_string(), "--calibrate", &text, "--keep", "layers.0.*v_proj=q8_row"];
        let Report { tensors, .. } = report(convert(&model, &scratch, &args));
        assert_eq!(tensors["model.layers.0.self_attn.v_proj.weight"].codec, "q8_row");
        let bytes = fs::metadata(out(&scratch)).unwrap().len();
        let kl = divergence(&model, &scratch);
        assert!((size * 3 / 4..=size).contains(&bytes) && kl < last, "{size}: {bytes} bytes, KL {kl} after {last}");
        last = kl;
    }
}

#[test]
fn trellis_takes_its_bits_and_beats_q4tp_at_four() {
    let scratch = Scratch::new();
    let model = fixture("hf/qwen3");
    let text = sample_text(&scratch, 0);
    let calibrated = |args: &[&str]| {
        let report = report(convert(&model, &scratch, &[&["--calibrate", &text], args].concat()));
        (report, divergence(&model, &scratch))
    };
    let (_, q4tp_kl) = calibrated(&[]);
    let (_, kl_at_4) = calibrated(&["--codec", "trellis", "--bits", "4"]);
    let (Report { tensors, notes }, kl_at_2) = calibrated(&["--codec", "trellis", "--bits", "2"]);
    assert!(kl_at_4 < q4tp_kl && q4tp_kl < kl_at_2, "{kl_at_4}, {q4tp_kl}, {kl_at_2}");
    assert_eq!(tensors["model.layers.0.mlp.up_proj.weight"].codec, "trellis2");
    assert_has(&notes, &["trellis4 holds model.embed_tokens.weight"]);

    // Other readers must refuse the file, by feature bit 31. The features follow the magic, the version and the flags.
    assert_eq!(fs::read(out(&scratch)).unwrap()[15] >> 7, 1);
    let again = Scratch::new();
    let Report { tensors, .. } = report(convert(out(&scratch), &again, &["--codec", "trellis2"]));
    assert!(tensors.values().all(|tensor| tensor.error == 0.0));
}

#[test]
fn a_size_gives_one_codec_to_the_matrices_of_one_kernel() {
    let scratch = Scratch::new();
    let model = fixture("hf/qwen3_moe");
    let args = ["--size", "340kB", "--calibration-tokens", "512"];
    let Report { tensors, .. } = report(convert(&model, &scratch, &args));
    for layer in 0..2 {
        let of_layer = tensors.iter().filter(|(name, _)| name.contains(&format!("layers.{layer}.mlp.experts.")));
        let mut codecs: Vec<_> = of_layer.filter(|(name, _)| !name.contains("down")).map(|(_, t)| &t.codec).collect();
        codecs.dedup();
        assert_eq!(codecs.len(), 1, "{codecs:?}");
    }
}

/// What became of one matrix in blr, and of the model.
#[derive(Debug)]
struct BlrResult {
    paths: u8,
    bits: f64,
    error: f64,
    divergence: f64,
}

#[test]
fn blr_takes_its_bits_and_paths_and_gains_from_calibration() {
    let scratch = Scratch::new();
    let model = fixture("hf/qwen3");
    let name = "model.layers.0.mlp.up_proj.weight";
    let run = |args: &[&str]| {
        let Report { tensors, notes } = report(convert(&model, &scratch, &[&["--codec", "blr"], args].concat()));
        assert_has(&notes, &["useless"]);
        let tensor = open(&out(&scratch)).tensors[name].clone();
        let bits = 8.0 * tensor.payload_len() as f64 / tensor.shape().iter().product::<usize>() as f64;
        // The third byte of a blr payload is its number of paths.
        let paths = tensor.to_bytes().unwrap()[2];
        BlrResult { paths, bits, error: tensors[name].error, divergence: divergence(&model, &scratch) }
    };
    let half = run(&[]);
    assert!(half.paths == 1 && (0.4..=0.56).contains(&half.bits) && half.error < 0.9, "{half:?}");
    let two = run(&["--bits", "2", "--paths", "2"]);
    assert!(two.paths == 2 && (1.7..=2.01).contains(&two.bits) && two.error < 0.55, "{two:?}");
    let calibrated = run(&["--bits", "2", "--paths", "2", "--calibrate", &sample_text(&scratch, 0)]);
    assert!(calibrated.divergence < 0.8 * two.divergence, "{calibrated:?}, and {two:?} without");
}
