//! Every fixture gives what transformers recorded for it.

use crate::support::*;
use serde_json::Value;
use std::{
    fs,
    path::{Path, PathBuf},
};

/// Calls `check` with each model, its record, and whether its weights are floats.
pub fn for_each_model(check: impl Fn(&Path, &Value, bool)) {
    let records =
        |folder| files_in(&fixture(folder)).into_iter().filter(|path| path.extension() == Some("json".as_ref()));
    let name = |record: &Path| record.file_stem().unwrap().to_str().unwrap().to_owned();
    let mut count = 0;
    let mut visit = |model: PathBuf, record: &Path| {
        check(&model, &read_json(record), model.starts_with(fixture("hf")) || name(record).ends_with("f16"));
        count += 1;
    };
    for folder in ["hf", "quantized/models"].into_iter().flat_map(|parent| files_in(&fixture(parent))) {
        visit(folder.clone(), &folder.join("expected.json"));
    }
    for record in records("gguf") {
        visit(record.with_extension("gguf"), &record);
    }
    for record in records("cmf").filter(|record| read_json(record).get("base").is_none()) {
        let scratch = Scratch::new();
        visit(scratch.unpack(&name(&record)), &record);
    }
    assert!(count >= 50, "only {count} fixtures");
}

/// Compares the top tokens wherever their lead exceeds `margin`, and the greedy ones up to the first that does not.
pub fn assert_same_tokens(model: &Path, got: &Value, record: &Value, margin: f64) {
    let greedy = numbers(&record["greedy_margin"]).iter().take_while(|&&lead| lead > margin).count();
    assert_eq!(numbers(&got["greedy_ids"])[..greedy], numbers(&record["greedy_ids"])[..greedy], "{model:?}");
    for (position, lead) in record.get("top1_margin").map(numbers).unwrap_or_default().into_iter().enumerate() {
        assert!(lead <= margin || got["top1"][position] == record["top1"][position], "{model:?} at {position}");
    }
}

#[test]
fn the_reference_gives_the_recorded_logits() {
    for_each_model(|model, record, _| {
        let got = logits(model, record, &["-n", "8", "--device", "reference"]).json();
        assert_numbers_match(&got, record, "last_logits", &path_text(model));
        assert_numbers_match(&got, record, "logsumexp", &path_text(model));
        assert_eq!(numbers(&got["greedy_ids"]).len(), 8);
        assert_same_tokens(model, &got, record, 2e-3);
    });
}

#[test]
fn the_cpu_comes_close_to_the_recorded_logits() {
    for_each_model(|model, record, has_floats| {
        let got = logits(model, record, &["-n", "8", "--device", "cpu"]).json();
        let error = relative_error(&got, record);
        assert!(error <= if has_floats { 0.05 } else { 0.15 }, "{model:?}: {error}");
        assert_same_tokens(model, &got, record, 0.5);
    });
}

#[test]
fn every_fixture_verifies_and_describes_itself() {
    for_each_model(|model, record, _| {
        let hashed = model.extension() == Some("cmf".as_ref());
        let Printed { stdout, stderr } = lowbeam("verify", model, &[]).succeeds();
        assert_eq!(
            (stdout.contains("match their hashes"), stderr.contains("no hashes")),
            (hashed, !hashed),
            "{model:?}"
        );
        let info = lowbeam("info", model, &["--json"]).json();
        assert_eq!(info["vocabulary"], numbers(&record["last_logits"]).len(), "{model:?}");
    });
}

#[test]
fn tokenize_gives_the_recorded_prompt_in_every_format() {
    let scratch = Scratch::new();
    let others = [fixture("gguf/llama-f16.gguf"), scratch.unpack("qwen3-q4tp")];
    for model in files_in(&fixture("hf")).into_iter().chain(others) {
        let record = read_json(&if model.is_dir() { model.clone() } else { fixture("hf/llama") }.join("expected.json"));
        let file = scratch.write("messages.json", record["messages"].to_string());
        let got = lowbeam("tokenize", &model, &["--messages", &file]).json();
        assert_eq!((&got["prompt"], &got["input_ids"]), (&record["prompt"], &record["input_ids"]), "{model:?}");
    }
}

#[test]
fn messages_are_read_however_they_were_saved() {
    let scratch = Scratch::new();
    let model = fixture("hf/llama");
    let record = read_json(&model.join("expected.json"));
    let saved = format!("\u{feff}\n{:#}\n\n", record["messages"]).replace('\n', "\r\n");
    let utf16: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let tokenize = |content: &[u8]| lowbeam("tokenize", &model, &["--messages", &scratch.write("m.json", content)]);
    for content in [saved.as_bytes(), &utf16] {
        assert_eq!(tokenize(content).json()["input_ids"], record["input_ids"]);
    }
    let wrong: [(&[u8], &str); 6] = [
        (b"[]", "no messages"),
        (b"{}", "not a list"),
        (b"[\n{\"role\": }]", "line 2"),
        (br#"["Hello"]"#, "message 1 has no \"role\""),
        (br#"[{"role": "user", "text": "Hello"}]"#, "\"content\""),
        (b"[\n\"caf\xe9\"]", "line 2 is not UTF-8"),
    ];
    for (content, cause) in wrong {
        assert_has(&tokenize(content).fails(1), &["m.json", cause]);
    }
}

#[test]
fn deterministic_logits_depend_on_neither_threads_nor_chunks() {
    let scratch = Scratch::new();
    let record = read_json(&fixture("hf/llama/expected.json"));
    let quantised = ["gemma3-q4tp", "qwen3_5-q8_2f", "qwen3_moe-q4tp", "qwen3-blr"].map(|name| scratch.unpack(name));
    for model in quantised.into_iter().chain(["hf/qwen3_5_moe", "hf/gpt2", "gguf/llama_wide-Q4_K_M.gguf"].map(fixture))
    {
        let outputs = [("1", "256"), ("2", "1"), ("3", "7"), ("2", "65")].map(|(threads, chunk)| {
            logits(&model, &record, &["-n", "8", "--deterministic", "--threads", threads, "--chunk", chunk]).json()
        });
        assert!(outputs.iter().all(|output| *output == outputs[0]), "{model:?}");
    }
}

#[test]
fn an_instruction_set_can_be_forced() {
    let run = |isa| lowbeam("logits", fixture("hf/llama"), &["--ids", "1", "--device", "cpu", "--cpu-isa", isa]);
    assert_has(&run("portable").succeeds().stderr, &["portable kernels"]);
    assert_has(&run("mmx").fails(2), &["mmx", "avx2"]);
}

#[test]
fn quantising_while_loading_costs_what_the_codec_should() {
    for family in ["llama", "gpt2", "qwen3_5"] {
        let model = fixture("hf").join(family);
        let record = read_json(&model.join("expected.json"));
        let error = |codec| {
            relative_error(&logits(&model, &record, &["--codec", codec, "--device", "reference"]).json(), &record)
        };
        let fine = error("q8_2f");
        let coarse = error("q4tp");
        assert!(1e-4 < fine && fine < 0.1 && 3.0 * fine < coarse && coarse < 0.9, "{family}: {fine}, {coarse}");
    }
    let notes = lowbeam("logits", fixture("hf/qwen3_unaligned"), &["--ids", "1", "--codec", "q4tp"]).succeeds().stderr;
    assert_has(&notes, &["multiple of 32", "q8_2f"]);
    assert_has(
        &lowbeam("logits", fixture("hf/llama"), &["--ids", "1", "--codec", "Q4_K"]).fails(2),
        &["q4tp or q8_2f"],
    );
}

#[test]
fn a_split_gguf_runs_from_any_part_and_a_missing_one_is_named() {
    let scratch = Scratch::new();
    let record = read_json(&fixture("gguf/llama-Q4_0.json"));
    let copy = |part: &PathBuf| scratch.write(part.file_name().unwrap().to_str().unwrap(), fs::read(part).unwrap());
    let parts: Vec<_> = files_in(&fixture("gguf_split")).iter().map(copy).collect();
    let results = |model: &Path| {
        let answer = lowbeam("run", model, &["Hello", "-n", "8", "--seed", "1"]).succeeds().stdout;
        (logits(model, &record, &["-n", "8"]).json(), answer)
    };
    let whole = results(&fixture("gguf/llama-Q4_0.gguf"));
    for model in [parts[0].as_ref(), parts[2].as_ref(), scratch.path()] {
        assert_eq!(results(model), whole, "{model:?}");
    }
    fs::remove_file(&parts[1]).unwrap();
    for part in [&parts[0], &parts[2]] {
        for (command, args) in [("run", &["Hello"][..]), ("info", &[]), ("verify", &[])] {
            assert_has(&lowbeam(command, part, args).fails(1), &[&parts[1], "part 2 of 3 is missing"]);
        }
    }
}

#[test]
fn a_standalone_skill_is_described_but_does_not_run() {
    let scratch = Scratch::new();
    let skill = scratch.unpack("qwen3-standalone_skill");
    assert_eq!(lowbeam("info", &skill, &["--json"]).json()["family"], "skill");
    lowbeam("verify", &skill, &[]).succeeds();
    assert_has(&lowbeam("run", &skill, &["Hello"]).fails(1), &["skill", "not a model"]);
}
