//! The files that earlier releases wrote, in `tests/released`, still give the results that they gave then.

use crate::images::part;
use crate::support::*;
use serde_json::{Value, json};
use std::path::Path;

#[test]
fn what_each_release_wrote_gives_its_results() {
    let releases = Vec::from_iter(files_in(&fixture("../released")).into_iter().filter(|path| path.is_dir()));
    assert!(!releases.is_empty());
    for folder in releases {
        for record in read_json(&folder.join("expected.json")).as_array().unwrap() {
            let scratch = Scratch::new();
            let model = scratch.unpack_from(&folder, record["model"].as_str().unwrap());
            let mut command = logits(&model, record, &["--device", "reference"]);
            if let Some(file) = record["skill_file"].as_str() {
                command.arg("--skill").arg(scratch.unpack_from(&folder, file));
            } else if let Some(name) = record["skill"].as_str() {
                command.args(["--skill", name]);
            }
            assert!(relative_error(&command.json(), record) < 1e-4, "{command:?}");

            if let Some(expected) = record["logprob_after_image"].as_f64() {
                assert!((logprob_after_image(&model) - expected).abs() < 1e-3, "{}", record["model"]);
            }
            lowbeam("verify", &model, &[]).succeeds();
            let messages = scratch.write("messages.json", r#"[{"role": "user", "content": "Hello"}]"#);
            assert_eq!(
                lowbeam("tokenize", &model, &["--messages", &messages]).json()["input_ids"],
                record["input_ids"]
            );
        }
    }
}

/// That of the likeliest first token of the answer to a picture.
fn logprob_after_image(model: &Path) -> f64 {
    let messages = json!([{ "role": "user", "content": [part("wide.png")] }]);
    let request = json!({ "messages": messages, "logprobs": true, "max_tokens": 1, "temperature": 0 }).to_string();
    let output = lowbeam("run", model, &["--batch", "-", "--device", "reference"]).with_input(request.as_bytes());
    let line: Value = serde_json::from_slice(&output.stdout).unwrap();
    line["response"]["body"]["choices"][0]["logprobs"]["content"][0]["logprob"].as_f64().unwrap()
}
