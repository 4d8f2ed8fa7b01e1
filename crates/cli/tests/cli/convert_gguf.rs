//! `convert` to GGUF. The GGUF fixtures, which llama.cpp's converter wrote, say what is right.

use crate::support::*;
use lowbeam_format::{Checkpoint, Vocabulary};
use serde_json::{Value, json};
use std::{ffi::OsStr, path::PathBuf, process::Command};

fn out(scratch: &Scratch) -> PathBuf {
    scratch.path().join("out.gguf")
}

fn convert(model: impl AsRef<OsStr>, scratch: &Scratch, args: &[&str]) -> Command {
    let mut command = lowbeam("convert", model, args);
    command.arg("-o").arg(out(scratch));
    command
}

fn kl(report: &Value) -> f64 {
    report["quality"]["kl"].as_f64().unwrap()
}

/// A text that fills more windows than the tests calibrate on.
fn calibration_text(scratch: &Scratch) -> String {
    let line = |index: usize| format!("In the year {index} there were {} others who went over.\n", index * index);
    scratch.write("text.txt", (0..100).map(line).collect::<String>())
}

#[test]
fn a_folder_becomes_what_the_converter_of_llama_cpp_writes() {
    let scratch = Scratch::new();
    for name in [
        "llama-f16",
        "llama_yarn-bf16",
        "qwen2-bf16",
        "qwen3_unaligned-bf16",
        "qwen3_moe-bf16",
        "gemma2-bf16",
        "gemma3_wrapped-bf16",
    ] {
        let (folder, codec) = name.split_once('-').unwrap();
        convert(fixture("hf").join(folder), &scratch, &["--codec", codec]).succeeds();
        let ours = Checkpoint::open(&out(&scratch)).unwrap();
        let theirs = Checkpoint::open(&fixture(&format!("gguf/{name}.gguf"))).unwrap();

        assert!(ours.tensors.keys().eq(theirs.tensors.keys()), "{name}: {:?}", ours.tensors.keys());
        for (tensor, expected) in ours.tensors.values().zip(theirs.tensors.values()) {
            assert_eq!((tensor.codec(), tensor.shape()), (expected.codec(), expected.shape()), "{name}: {tensor:?}");
            let mut pairs = tensor.to_f32().unwrap().into_iter().zip(expected.to_f32().unwrap());
            assert!(pairs.all(|(got, wanted)| (got - wanted).abs() <= 1e-6 * wanted.abs()), "{name}: {tensor:?}");
        }
        // The last two are never read: the model has no dense layer, and the other is the default.
        let others =
            ["general.name", "general.size_label", "qwen3moe.feed_forward_length", "tokenizer.ggml.add_space_prefix"];
        for (key, value) in theirs.config.as_object().unwrap() {
            assert!(
                others.contains(&key.as_str()) || ours.config[key] == *value,
                "{name}: {key} is {}",
                ours.config[key]
            );
        }
        let lists = |checkpoint: Checkpoint| match checkpoint.text.vocabulary {
            Some(Vocabulary::Gguf(vocabulary)) => (vocabulary.tokens, vocabulary.token_types, vocabulary.merges),
            _ => panic!("{name} has no vocabulary"),
        };
        assert_eq!(lists(ours), lists(theirs), "{name}");
    }
}

#[test]
fn every_gguf_keeps_its_keys_and_its_tensors_and_stays_the_same_model() {
    let scratch = Scratch::new();
    let is_gguf = |path: &PathBuf| path.extension() == Some("gguf".as_ref());
    for source in files_in(&fixture("gguf")).into_iter().filter(is_gguf) {
        let mut command = convert(&source, &scratch, &["--codec", "Q8_0", "--json"]);
        if path_text(&source).contains("hadamard") {
            assert_has(&command.fails(1), &["Hadamard basis", "write CMF"]);
            continue;
        }
        let report = command.json();
        let is_copy = report["quality"].is_null() && source.ends_with("llama-Q8_0.gguf");
        // Even 8 bits change which experts a random model chooses. Rows in a wrong place would give over 1.
        assert!(is_copy || kl(&report) < 0.1, "{source:?}: {}", report["quality"]);

        let mut theirs = Checkpoint::open(&source).unwrap();
        let ours = Checkpoint::open(&out(&scratch)).unwrap();
        theirs.config["general.file_type"] = json!(7);
        theirs.config["general.quantization_version"] = json!(2);
        theirs.config.as_object_mut().unwrap().retain(|key, _| !key.starts_with("quantize."));
        assert_eq!(ours.config, theirs.config, "{source:?}");
        let same_shape =
            |(name, tensor): (&String, &lowbeam_codec::Tensor)| ours.tensors[name].shape() == tensor.shape();
        assert!(theirs.tensors.iter().all(same_shape), "{source:?}");
    }
}

#[test]
fn the_default_mix_has_the_types_of_llama_quantize() {
    let scratch = Scratch::new();
    let source = fixture("gguf/llama_wide-Q4_K_M.gguf");
    let types = |path: &PathBuf| -> Vec<_> {
        Checkpoint::open(path).unwrap().tensors.values().map(|tensor| format!("{tensor:?}")).collect()
    };
    let floats = Scratch::new();
    convert(&source, &floats, &["--codec", "f16"]).succeeds();
    convert(out(&floats), &scratch, &[]).succeeds();
    assert_eq!(types(&out(&scratch)), types(&source));

    let printed = convert(fixture("hf/qwen3"), &scratch, &["--keep", "blk.0.ffn_up=Q4_1"]).succeeds();
    assert_has(&printed.stderr, &["Q4_K needs a multiple of 256 columns, so Q5_0 holds"]);
    assert_has(&printed.stdout, &["source", "Q4_1", "a built-in sample", "same top token", "verdict", "lowbeam run "]);
}

#[test]
fn calibration_lowers_the_divergence_that_eval_finds() {
    let scratch = Scratch::new();
    let text = calibration_text(&scratch);
    for source in ["hf/qwen3_moe", "gguf/qwen3_5_moe-bf16.gguf"].map(fixture) {
        let against = path_text(&source);
        let eval = || {
            let args = ["--text", &text, "--against", &against, "--windows", "2", "--json"];
            lowbeam("eval", out(&scratch), &args).json()["kl"].as_f64().unwrap()
        };
        convert(&source, &scratch, &["--codec", "Q4_0"]).succeeds();
        let plain = eval();
        let args = ["--codec", "Q4_0", "--calibrate", &text, "--calibration-tokens", "1024", "--json"];
        let report = convert(&source, &scratch, &args).json();
        let calibrated = eval();
        assert!(calibrated < 0.8 * plain, "{source:?}: {calibrated} against {plain}");
        // The report scores other windows of the same text.
        assert_has(report["quality"]["text"].as_str().unwrap(), &["calibration left out"]);
        assert!((0.5..3.0).contains(&(kl(&report) / calibrated)), "{source:?}: {} against {calibrated}", kl(&report));
    }
}

#[test]
fn a_size_is_met_and_more_bytes_give_a_better_model() {
    let scratch = Scratch::new();
    let text = calibration_text(&scratch);
    let source = fixture("hf/qwen3_moe");
    let least = convert(&source, &scratch, &["--codec", "Q4_0", "--json"]).json()["bytes"].as_u64().unwrap();
    let [small, large] = [least + least / 20, least + least / 2].map(|size| {
        let args = ["--size", &size.to_string(), "--calibrate", &text, "--calibration-tokens", "512", "--json"];
        let report = convert(&source, &scratch, &args).json();
        assert!((size * 9 / 10..=size).contains(&out(&scratch).metadata().unwrap().len()), "{size}");
        kl(&report)
    });
    assert!(large < 0.8 * small, "{large} against {small}");
}

#[test]
fn a_sentencepiece_tokenizer_keeps_its_tokens() {
    let model = Scratch::with_checkpoint("gemma2");
    let mut tokens: Vec<String> = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"].map(String::from).into();
    tokens.extend((0..256).map(|byte| format!("<0x{byte:02X}>")));
    tokens.extend(["▁", "a", "b", "c", "ab", "bc", "▁a", "▁▁"].map(String::from));
    model.edit_json("tokenizer.json", |tokenizer| {
        tokenizer["normalizer"] = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
        tokenizer["pre_tokenizer"] = Value::Null;
        let spaces = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
        tokenizer["decoder"] =
            json!({"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]});
        tokenizer["model"]["byte_fallback"] = json!(true);
        tokenizer["model"]["vocab"] = tokens.iter().zip(0..).map(|(token, id)| (token.as_str(), id)).collect();
        // The order of the merges is not that of the ids.
        tokenizer["model"]["merges"] = json!([["▁", "▁"], ["b", "c"], ["a", "b"], ["▁", "a"]]);
    });
    convert(model.path(), &model, &["--codec", "f16"]).succeeds();
    let tokenize = |path: &OsStr| lowbeam("tokenize", path, &["--raw", "abc ab   a é"]).succeeds().stdout;
    assert_eq!(tokenize(out(&model).as_ref()), tokenize(model.path().join("model.safetensors").as_ref()));
}

#[test]
fn only_added_tokens_may_lie_past_the_embedding() {
    let model = Scratch::with_checkpoint("qwen3");
    let rows = read_json(&model.path().join("config.json"))["vocab_size"].as_u64().unwrap();
    model.edit_json("tokenizer.json", |tokenizer| {
        let added_tokens = tokenizer["added_tokens"].as_array_mut().unwrap();
        let mut token = added_tokens[0].clone();
        token["id"] = json!(rows);
        token["content"] = json!("<image_soft_token>");
        added_tokens.push(token);
    });
    convert(model.path(), &model, &["--codec", "f16"]).succeeds();
    model.edit_json("tokenizer.json", |tokenizer| tokenizer["model"]["vocab"]["word"] = json!(rows + 1));
    let source = model.path().join("model.safetensors");
    assert_has(&convert(source, &model, &["--codec", "f16"]).fails(1), &["cannot hold a tokenizer"]);
}

#[test]
fn no_pattern_quantises_the_token_types() {
    let scratch = Scratch::new();
    convert(fixture("encoders/bert.gguf"), &scratch, &["--keep", "weight=Q8_0"]).succeeds();
    assert!(Checkpoint::open(&out(&scratch)).unwrap().tensors["token_types.weight"].codec().is_float());
}

#[test]
fn what_gguf_cannot_hold_is_refused_by_name_and_leaves_no_file() {
    let scratch = Scratch::new();
    let cases: [(&str, &[&str], i32, &str); 9] = [
        ("hf/gpt2", &[], 1, "this one is gpt2"),
        ("hf/qwen2_sliding", &[], 1, "GGUF cannot describe this model"),
        ("hf/gemma3", &[], 1, "GGUF cannot describe this model"),
        ("hf/qwen3", &["--codec", "q4tp"], 2, "does not write q4tp to GGUF"),
        ("hf/qwen3", &["--codec", "IQ2_M"], 2, "does not write IQ2_M to GGUF"),
        ("hf/qwen3", &["--keep", "down_proj=Q8_0"], 2, "no matrix matches"),
        ("hf/qwen3", &["--bits", "4"], 2, "are fixed"),
        ("hf/qwen3", &["--size", "10kB"], 2, "needs at least"),
        ("hf/qwen3", &["--mmproj", "tower.gguf"], 2, "holds no vision tower"),
    ];
    for (source, args, code, words) in cases {
        assert_has(&convert(fixture(source), &scratch, args).fails(code), &[words]);
    }
    let model = Scratch::with_checkpoint("qwen3");
    model.edit_json("tokenizer.json", |tokenizer| tokenizer["pre_tokenizer"]["add_prefix_space"] = json!(true));
    assert_has(&convert(model.path(), &scratch, &[]).fails(1), &["this tokenizer splits text unlike any"]);
    assert!(files_in(scratch.path()).is_empty());
}
