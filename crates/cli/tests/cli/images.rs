//! Images on the command line. The `lowbeam` crate tests the towers' numbers.

use crate::support::*;
use lowbeam::Image;
use serde_json::{Value, json};
use std::fs;

pub const MODEL: &str = "images/qwen3_vl/hf";
const GREEDY: [&str; 4] = ["--temperature=0", "-n", "12", "--stats"];

pub fn picture(name: &str) -> String {
    path_text(fixture("images/pictures").join(name))
}

/// OpenAI's part for one of the pictures.
pub fn part(name: &str) -> Value {
    let url = Image::open(picture(name)).unwrap().to_data_url();
    json!({ "type": "image_url", "image_url": { "url": url } })
}

#[test]
fn tokenize_gives_the_prompt_of_transformers() {
    let mut record = read_json(&fixture("images/qwen3_vl/expected.json"));
    let names: Vec<String> = serde_json::from_value(record["pictures"].take()).unwrap();
    let contents = record["messages"].as_array_mut().unwrap().iter_mut().map(|message| &mut message["content"]);
    let places = contents.flat_map(|content| content.as_array_mut().unwrap()).filter(|part| part["type"] == "image");
    for (place, name) in places.zip(&names) {
        *place = part(name);
    }
    let scratch = Scratch::new();
    let messages = scratch.write("messages.json", record["messages"].to_string());
    assert_eq!(
        lowbeam("tokenize", fixture(MODEL), &["--messages", &messages]).json()["input_ids"],
        record["input_ids"]
    );
}

#[test]
fn run_puts_its_images_before_the_prompt_as_a_batch_file_can() {
    let images = ["--image", &picture("wide.png"), "--image", &picture("tall.webp"), "What?"];
    let Printed { stdout, stderr } = lowbeam("run", fixture(MODEL), &images).args(GREEDY).succeeds();

    let content = json!([part("wide.png"), part("tall.webp"), { "type": "text", "text": "What?" }]);
    let request = json!({ "messages": [{ "role": "user", "content": content }] }).to_string();
    let output = lowbeam("run", fixture(MODEL), &GREEDY).args(["--batch", "-"]).with_input(request.as_bytes());
    let line: Value = serde_json::from_slice(&output.stdout).unwrap();
    let body = &line["response"]["body"];
    assert_eq!(body["choices"][0]["message"]["content"], stdout.strip_suffix('\n').unwrap());
    assert_has(&stderr, &[&format!("prompt: {} tokens", body["usage"]["prompt_tokens"])]);
}

#[test]
fn a_gguf_sees_only_with_its_tower() {
    let scratch = Scratch::new();
    let model = scratch.write("model.gguf", fs::read(fixture("images/qwen3_vl/gguf/model.gguf")).unwrap());
    let tower = path_text(fixture("images/qwen3_vl/gguf/mmproj.gguf"));
    let run = |model: &str, args: &[&str]| {
        let mut command = lowbeam("run", model, &["--image", &picture("wide.png"), "-n", "1"]);
        command.args(args);
        command
    };
    let sees = |args: &[&str]| lowbeam("info", &model, &["--json"]).args(args).json()["images"] == true;
    assert!(!sees(&[]) && sees(&["--mmproj", &tower]));
    assert_has(&run(&model, &[]).fails(1), &["mmproj"]);
    run(&model, &["-mm", &tower]).succeeds();
    assert_has(&run(&tower, &[]).fails(1), &["--mmproj"]);

    let converted = path_text(scratch.path().join("seeing.cmf"));
    lowbeam("convert", &model, &["--mmproj", &tower, "-o", &converted]).succeeds();
    run(&converted, &[]).succeeds();
    assert_has(&run(&converted, &["--no-mmproj"]).fails(1), &["image"]);
    assert_has(&run(&converted, &["--image", &model]).fails(1), &["model.gguf", "not a PNG"]);
    run(&converted, &["--raw"]).fails(2);
}
