//! Models in a store that Ollama wrote, and what their Modelfiles say.

use crate::support::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::{fs, path::Path, process::Command};

const PERSONA: &str = "ollama:keeper/harbour";

fn from_store(store: &Path, mut command: Command) -> Command {
    command.env("OLLAMA_MODELS", store);
    command
}

fn ollama(subcommand: &str, name: &str, args: &[&str]) -> Command {
    from_store(&fixture("ollama"), lowbeam(subcommand, name, args))
}

/// A store whose model `ollama:m` is the Llama fixture with these further layers, each a kind and its content.
fn store_with(layers: &[(&str, Vec<u8>)]) -> Scratch {
    let store = Scratch::new();
    for folder in ["blobs", "manifests/registry.ollama.ai/library/m"] {
        fs::create_dir_all(store.path().join(folder)).unwrap();
    }
    let weights = ("model", fs::read(fixture("gguf/llama-f16.gguf")).unwrap());
    let mut listed = Vec::new();
    for (kind, content) in [weights].iter().chain(layers) {
        let hash = format!("{:x}", Sha256::digest(content));
        store.write(&format!("blobs/sha256-{hash}"), content);
        let media_type = format!("application/vnd.ollama.image.{kind}");
        listed.push(json!({"mediaType": media_type, "digest": format!("sha256:{hash}")}));
    }
    store.write("manifests/registry.ollama.ai/library/m/latest", json!({"layers": listed}).to_string());
    store
}

fn with_parameters(parameters: Value) -> Scratch {
    store_with(&[("params", parameters.to_string().into())])
}

fn prompt_of(name: &str, messages: Value) -> Value {
    let scratch = Scratch::new();
    let file = scratch.write("messages.json", messages.to_string());
    ollama("tokenize", name, &["--messages", &file]).json()["prompt"].take()
}

#[test]
fn the_models_are_listed_run_and_verified() {
    let listed = from_store(&fixture("ollama"), bare("list")).arg("--json").json().to_string();
    assert_has(&listed, &["ollama:gemma3:tiny", "ollama:keeper/harbour:latest", "ollama:qwen3.5:latest"]);
    for (name, source) in [("ollama:gemma3:tiny", "gemma3_wrapped"), ("ollama:qwen3.5", "qwen3_5_moe")] {
        let record = read_json(&fixture("hf").join(source).join("expected.json"));
        let got = from_store(&fixture("ollama"), logits(name, &record, &["--device", "reference"])).json();
        assert_numbers_match(&got, &record, "last_logits", name);
        assert_eq!(ollama("verify", name, &["--json"]).json()["hashed_files"], 1);
    }
}

#[test]
fn a_wrong_name_gets_the_right_ones() {
    assert_has(&ollama("run", "ollama:gemma3", &["Hi"]).fails(1), &["ollama:gemma3:tiny", "ollama pull gemma3:latest"]);
    assert_has(&ollama("run", "gemma3:tiny", &["Hi"]).fails(1), &["write ollama:gemma3:tiny"]);
    assert_has(&ollama("run", "keeper/harbour", &["Hi"]).fails(1), &["write ollama:keeper/harbour:latest"]);
    assert_has(&ollama("pull", "ollama:gemma3:4b", &[]).fails(2), &["ollama pull gemma3:4b"]);
}

#[test]
fn a_conversation_opens_as_the_modelfile_says_in_the_family_s_template() {
    let question = json!({"role": "user", "content": "Hi"});
    let expected = |system: &str| {
        let turns = [("system", system), ("user", "Who is there?"), ("assistant", "The ferry."), ("user", "Hi")];
        turns.map(|(role, text)| format!("<|im_start|>{role}\n{text}<|im_end|>\n")).concat() + "<|im_start|>assistant\n"
    };
    assert_eq!(prompt_of(PERSONA, json!([question])), expected("You keep the harbour."));
    assert_eq!(prompt_of(PERSONA, json!([{"role": "system", "content": "No."}, question])), expected("No."));
    let reasoning = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n";
    assert_eq!(prompt_of("ollama:qwen3.5", json!([question])), reasoning);

    let answer = ollama("run", PERSONA, &["Hi"]).succeeds();
    assert_has(&answer.stderr, &["lowbeam's own for ChatML", "not applied", "repeat_last_n", "pre-tokenizer"]);
    assert_eq!(answer.stdout, ollama("run", PERSONA, &["Hi", "--temperature=0", "-n", "7"]).succeeds().stdout);
    assert_ne!(answer.stdout, ollama("run", PERSONA, &["Hi", "-n", "20"]).succeeds().stdout);
    assert_has(&ollama("run", PERSONA, &[&"7 ".repeat(200)]).fails(1), &["300"]);
}

#[test]
fn parameters_are_defaults_and_a_bad_one_is_refused() {
    let run = |store: &Scratch, args: &[&str]| {
        let mut command = from_store(store.path(), lowbeam("run", "ollama:m", &["Hello", "-n", "24"]));
        command.args(args);
        command
    };
    let answer = |parameters, args| run(&with_parameters(parameters), args).succeeds().stdout;
    let greedy = answer(json!({}), &["--temperature=0"]);
    assert_eq!(answer(json!({"top_k": 1}), &[]), greedy);
    assert_ne!(answer(json!({"top_k": 1, "repeat_penalty": 0.5}), &[]), greedy);
    assert_eq!(answer(json!({"seed": 5.0}), &[]), answer(json!({}), &["--seed=5"]));

    let stop = greedy.matches(|c: char| c.is_ascii_lowercase()).nth(3).unwrap();
    let stop_start = greedy.find(stop).unwrap();
    let stops = || json!({"temperature": 0, "stop": ["<|im_start|>", stop]});
    assert_eq!(answer(stops(), &[]).trim_end(), greedy[..stop_start].trim_end());
    assert_eq!(answer(stops(), &["--stop", "never said"]), greedy);

    assert_has(&run(&with_parameters(json!({"top_p": 7})), &[]).fails(1), &["Modelfile", "top"]);
    assert_has(&run(&with_parameters(json!({"num_ctx": "4k"})), &[]).fails(1), &["num_ctx", "4k"]);
}

#[test]
fn an_adapter_is_applied_and_is_never_lost_in_a_conversion() {
    let adapter = || ("adapter", fs::read(fixture("lora/llama-plain/adapter.gguf")).unwrap());
    let store = store_with(&[adapter()]);
    let record = read_json(&fixture("lora/llama-plain/expected.json"));
    let got = from_store(store.path(), logits("ollama:m", &record, &["--device", "reference"])).json();
    assert!(relative_error(&got, &record) < 0.01);

    let output = path_text(store.path().join("m.cmf"));
    let convert = |store: &Path, name| from_store(store, lowbeam("convert", name, &["-o", &output]));
    assert_has(&convert(store.path(), "ollama:m").fails(1), &["adapter", "--skill"]);
    assert_has(&convert(&fixture("ollama"), PERSONA).succeeds().stderr, &["will not hold", "system prompt"]);
    let twice = store_with(&[adapter(), adapter()]);
    assert_has(&from_store(twice.path(), lowbeam("info", "ollama:m", &[])).fails(1), &["several adapters"]);
}
