//! `list`, `rm` and the suggestions for a mistyped model, on a cache in the layout of `huggingface_hub`.

use crate::support::*;
use serde_json::json;
use std::{fs, process::Command};

const GOOD: &str = "owner/Tiny-Llama-GGUF:Q8_0";
const BAD: &str = "owner/Tiny-Llama-GGUF:Q4_0";

/// A cache with one model that runs and one that does not. Its files are plain, as they are on Windows.
fn cache() -> Scratch {
    let cache = Scratch::new();
    let commit = "c".repeat(40);
    let repo = "models--owner--Tiny-Llama-GGUF";
    for folder in ["refs".to_owned(), format!("snapshots/{commit}")] {
        fs::create_dir_all(cache.path().join(repo).join(folder)).unwrap();
    }
    cache.write(&format!("{repo}/refs/main"), &commit);
    let whole = fs::read(fixture("gguf/llama-Q8_0.gguf")).unwrap();
    cache.write(&format!("{repo}/snapshots/{commit}/tiny-Q8_0.gguf"), &whole);
    cache.write(&format!("{repo}/snapshots/{commit}/tiny-Q4_0.gguf"), &whole[..whole.len() / 2]);
    cache
}

fn with_cache(cache: &Scratch, mut command: Command) -> Command {
    command.env("HF_HUB_CACHE", cache.path()).current_dir(cache.path());
    command
}

#[test]
fn list_marks_what_cannot_run_with_the_error_of_run() {
    let cache = cache();
    let listed = with_cache(&cache, bare("list")).arg("--json").json();
    assert_eq!((&listed[1]["name"], &listed[1]["cannot_run"]), (&json!(GOOD), &json!(null)));
    let cause = listed[0]["cannot_run"].as_str().unwrap();
    assert_has(&with_cache(&cache, lowbeam("run", BAD, &["Hi"])).fails(1), &[cause]);
    assert!(cause.starts_with("tiny-Q4_0.gguf"), "{cause}");
    let shown = with_cache(&cache, bare("ls")).succeeds().stdout;
    assert_eq!(shown.lines().map(|line| line.contains("cannot run: ")).collect::<Vec<_>>(), [true, false]);
}

#[test]
fn rm_says_what_it_freed_and_leaves_the_other_model() {
    let cache = cache();
    let rm = |name, args| with_cache(&cache, lowbeam("rm", name, args));
    let bytes = fs::metadata(fixture("gguf/llama-Q8_0.gguf")).unwrap().len() / 2;
    let removed = rm(BAD, &[]).succeeds();
    assert_eq!(removed.stdout, format!("removed {BAD}, which freed {:.2} KiB\n", bytes as f64 / 1024.0));
    assert_has(&removed.stderr, &["rm --all owner/Tiny-Llama-GGUF"]);
    assert_has(&rm(BAD, &[]).fails(1), &["not downloaded", GOOD]);
    with_cache(&cache, lowbeam("run", GOOD, &["Hi", "-n", "1"])).succeeds();
    rm("owner/Tiny-Llama-GGUF", &["--all"]).succeeds();
    assert!(files_in(cache.path()).is_empty());
}

#[test]
fn rm_refuses_paths_and_ollama_s_models() {
    let cache = cache();
    let path = with_cache(&cache, bare("list")).arg("--json").json()[0]["path"].take();
    fs::create_dir_all(cache.path().join("owner/Tiny-Llama-GGUF")).unwrap();
    let cases = [
        (path.as_str().unwrap(), "is a path"),
        ("owner/Tiny-Llama-GGUF", "write hf.co/owner/Tiny-Llama-GGUF"),
        ("ollama:gemma3:tiny", "`ollama rm gemma3:tiny`"),
        ("gemma3:tiny", "`ollama rm gemma3:tiny`"),
    ];
    for (name, remedy) in cases {
        let mut rm = with_cache(&cache, lowbeam("rm", name, &[]));
        assert_has(&rm.env("OLLAMA_MODELS", fixture("ollama")).fails(2), &[remedy]);
    }
    assert_eq!(with_cache(&cache, bare("list")).succeeds().stdout.lines().count(), 2);
}

#[test]
fn a_mistyped_model_gets_a_suggestion() {
    let cache = cache();
    cache.write("harbour-7b.gguf", "");
    let cases = [
        ("info", "owner/Tiny-Lama-GGUF:Q8_0", GOOD),
        ("run", "tiny-llama", GOOD),
        ("serve", "harbor-7b.gguf", "harbour-7b.gguf"),
        ("verify", "harbour-7b", "harbour-7b.gguf"),
        ("rm", "owner/tiny-lama-gguf", GOOD),
        ("run", "gema3", "ollama:gemma3:tiny"),
    ];
    for (command, typed, meant) in cases {
        let mut command = with_cache(&cache, lowbeam(command, typed, &[]));
        if command.get_args().any(|word| word == "serve") {
            command.arg("--port=0");
        }
        assert_has(&command.env("OLLAMA_MODELS", fixture("ollama")).fails(1), &["did you mean", meant]);
    }
    assert!(!with_cache(&cache, lowbeam("run", "orchard", &[])).fails(1).contains("did you mean"));
}
