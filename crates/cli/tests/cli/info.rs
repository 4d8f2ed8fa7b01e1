//! What `info` says of a model on this machine.

use crate::support::*;
use serde_json::json;
use std::fs;

#[test]
fn the_kv_cache_is_sized_by_the_context() {
    let model = fixture("hf/llama");
    let config = read_json(&model.join("config.json"));
    let size = |key: &str| config[key].as_u64().unwrap();
    // A token has a key and a value of 16-bit numbers, for each KV head of each layer.
    let head_size = size("hidden_size") / size("num_attention_heads");
    let token_bytes = 2 * 2 * head_size * size("num_key_value_heads") * size("num_hidden_layers");
    let kv_cache_bytes = |context: &str| {
        let report = lowbeam("info", &model, &["--device", "cpu", "-c", context, "--json"]).json();
        assert_eq!((&report["cannot_run"], &report["context"]), (&json!(null), &config["max_position_embeddings"]));
        report["needs"]["devices"][0]["kv_cache_bytes"].as_u64().unwrap()
    };
    // Each head also has its scales.
    let per_token = (kv_cache_bytes("8k") - kv_cache_bytes("4k")) / 4096;
    assert!((token_bytes..token_bytes * 5 / 4).contains(&per_token), "{per_token} for {token_bytes}");
    let shown = lowbeam("info", &model, &["--device", "cpu", "-c", "4k"]).succeeds().stdout;
    assert_has(&shown, &["runs here", "yes, on cpu", "KV cache for 4096 tokens"]);
    let cramped = lowbeam("info", &model, &["--device", "cpu", "-c", "1M", "--max-memory", "50MB"]).succeeds().stdout;
    assert_has(&cramped, &["only with a context of", "not 1048576"]);
}

#[test]
fn a_model_that_does_not_run_here_is_still_described() {
    let untokenized = Scratch::with_checkpoint("llama");
    fs::remove_file(untokenized.path().join("tokenizer.json")).unwrap();
    let cases = [
        (fixture("hf/llama"), ["--max-memory", "100KB"], "--max-memory"),
        (fixture("hf/llama"), ["--device", "cuda"], "cuda:0 cannot be used"),
        (untokenized.path().to_owned(), ["--device", "cpu"], "tokenizer"),
    ];
    for (model, options, cause) in cases {
        let report = lowbeam("info", &model, &options).arg("--json").json();
        assert_eq!((&report["family"], &report["needs"]), (&json!("llama"), &json!(null)));
        assert_has(report["cannot_run"].as_str().unwrap(), &[cause]);
        assert_has(&lowbeam("run", &model, &options).arg("Hi").fails(1), &[cause]);
    }
    assert_has(&lowbeam("info", fixture("hf/llama"), &["--context", "0"]).fails(2), &["context"]);
}
