//! Hugging Face folders: shards, the files beside the weights, and what is refused.

use crate::{Folder, assert_refused, assert_same_tensors, fixture};
use lowbeam_format::{Checkpoint, Format, Vocabulary};
use serde_json::{Value, json};
use std::fs;

const INDEX: &str = "model.safetensors.index.json";

fn safetensors(header: Value, data: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[test]
fn shards_open_with_or_without_their_index() {
    let folder = Folder::with_hf("qwen2");
    let single = Checkpoint::open(&fixture("hf/qwen2")).unwrap();
    folder.remove("model.safetensors");
    let mut index = json!({});
    let paths = [1, 2].map(|number| {
        let name = format!("model-0000{number}-of-00002.safetensors");
        let mut header = json!({});
        let mut data = Vec::new();
        for tensor in single.tensors.values().skip(number - 1).step_by(2) {
            let offsets = [data.len(), data.len() + tensor.payload_len()];
            header[tensor.name()] = json!({"dtype": "BF16", "shape": tensor.shape(), "data_offsets": offsets});
            index["weight_map"][tensor.name()] = json!(name);
            data.extend(tensor.to_bytes().unwrap());
        }
        folder.write(&name, safetensors(header, &data))
    });
    assert_same_tensors(&folder.open(), &single);
    folder.write("consolidated.safetensors", "another copy of the weights, which the index leaves out");
    folder.write(INDEX, index.to_string());
    assert_same_tensors(&folder.open(), &single);
    assert_eq!(Checkpoint::open(&paths[1]).unwrap().files, paths);

    for (file, words) in [("model-00001-of-00002.safetensors", "not in this file"), ("../x.safetensors", "outside")] {
        index["weight_map"]["extra"] = json!(file);
        folder.write(INDEX, index.to_string());
        assert_refused(folder.path(), &[words]);
    }
    index["weight_map"].as_object_mut().unwrap().remove("extra");
    folder.write(INDEX, index.to_string());
    fs::remove_file(&paths[1]).unwrap();
    assert_refused(folder.path(), &["model-00002-of-00002.safetensors", "part 2 of 2 is missing"]);
}

#[test]
fn end_tokens_are_merged_from_every_place() {
    let folder = Folder::with_hf("llama");
    for (config, generation, ids) in [
        (json!({"eos_token_id": [0, 2]}), json!({}), &[0, 2][..]),
        (json!({"eos_token_id": null}), json!({"eos_token_id": [0, 2]}), &[0, 2]),
        (json!({"eos_token_id": -1, "text_config": {"eos_token_id": 7}}), json!({"eos_token_id": [1, 7]}), &[7, 1]),
    ] {
        folder.write("config.json", config.to_string());
        folder.write("generation_config.json", generation.to_string());
        assert_eq!(folder.open().text.eos_ids, ids);
    }
    folder.write("generation_config.json", r#"{"eos_token_id": "</s>\n"}"#);
    assert_refused(folder.path(), &["generation_config.json", "eos_token_id must be a token id"]);
}

#[test]
fn sampling_defaults_are_read() {
    let folder = Folder::with_hf("llama");
    folder.write("generation_config.json", r#"{"do_sample": true, "temperature": 0.6, "top_k": -1, "top_p": 1}"#);
    let sampling = folder.open().text.sampling;
    assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), (Some(0.6), Some(0), Some(1.0)));
    folder.write("generation_config.json", r#"{"do_sample": false, "temperature": 0.6}"#);
    assert_eq!(folder.open().text.sampling.temperature, Some(0.0));
    folder.write("generation_config.json", r#"{"temperature": NaN}"#);
    assert_refused(folder.path(), &["temperature must be a number, not \"NaN\""]);
}

#[test]
fn pythons_numbers_a_bom_and_crlf_are_accepted() {
    let folder = Folder::with_hf("llama");
    folder.write("config.json", "\u{feff}\r\n{\"a\": [-Infinity, Infinity],\r\n\"é\\\" NaN\\\\\": NaN}\r\n\r\n");
    folder.write("chat_template.jinja", "\u{feff}<s>{{ a }}\r\nb");
    folder.write("tokenizer.json", "\u{feff}{}");
    let checkpoint = folder.open();
    assert_eq!(checkpoint.config, json!({"a": ["-Infinity", "Infinity"], "é\" NaN\\": "NaN"}));
    assert_eq!(checkpoint.text.chat_template.unwrap(), "<s>{{ a }}\nb");
    assert!(matches!(checkpoint.text.vocabulary, Some(Vocabulary::Json(json)) if json == "{}"));
}

#[test]
fn one_tiktoken_file_stands_in_for_a_missing_tokenizer_json() {
    let folder = Folder::with_hf("qwen4");
    folder.write("qwen.tiktoken", "YQ== 0\n");
    assert!(matches!(folder.open().text.vocabulary, Some(Vocabulary::Json(_))));
    folder.remove("tokenizer.json");
    let text = folder.open().text;
    assert!(matches!(text.vocabulary, Some(Vocabulary::Tiktoken(lines)) if lines == "YQ== 0\n"));
    assert_eq!(text.model_type.as_deref(), Some("qwen4_text"));
    folder.write("tiktoken.model", "Yg== 0\n");
    assert_refused(folder.path(), &["several tiktoken"]);
}

#[test]
fn blank_lines_after_a_templates_last_block_are_dropped() {
    let folder = Folder::with_hf("llama");
    for (saved, read) in [("{% endif %}\r\n\r\n  \n", "{% endif %}\n"), ("{{ a }}\n\n", "{{ a }}\n\n")] {
        folder.write("chat_template.jinja", saved);
        assert_eq!(folder.open().text.chat_template.unwrap(), read);
    }
}

#[test]
fn templates_are_found_in_transformers_order() {
    let folder = Folder::with_hf("llama");
    let templates = || {
        let text = folder.open().text;
        json!([text.chat_template, text.named_templates.get("tool_use")])
    };
    folder.write("tokenizer_config.json", "{}");
    assert_eq!(templates(), json!([null, null]));
    folder.write("chat_template.json", r#"{"chat_template": "A"}"#);
    assert_eq!(templates(), json!(["A", null]));
    let list = json!([{"name": "tool_use", "template": "C"}, {"name": "default", "template": "B"}]);
    folder.write("tokenizer_config.json", json!({"chat_template": list}).to_string());
    assert_eq!(templates(), json!(["B", "C"]));
    folder.write("chat_template.jinja", "D");
    folder.write("additional_chat_templates/tool_use.jinja", "E");
    assert_eq!(templates(), json!(["D", "E"]));
}

#[test]
fn special_tokens_come_from_both_files() {
    let folder = Folder::with_hf("llama");
    let mut config = json!({"bos_token": {"content": "<b>"}, "eos_token": "<e>", "add_bos_token": true});
    folder.write("special_tokens_map.json", r#"{"eos_token": {"content": "<old>"}, "pad_token": null}"#);
    folder.write("tokenizer_config.json", config.to_string());
    assert_eq!(json!(folder.open().text.special_tokens), json!({"bos_token": "<b>", "eos_token": "<old>"}));
    config["added_tokens_decoder"] = json!({});
    folder.write("tokenizer_config.json", config.to_string());
    let text = folder.open().text;
    assert_eq!((text.special_tokens["eos_token"].as_str(), text.add_bos), ("<e>", Some(true)));
}

#[test]
fn tables_are_listed_and_bad_records_refused() {
    let folder = Folder::with_hf("llama");
    let write = |name: &str, dtype: &str, shape: Value, offsets: [u64; 2]| {
        let header = json!({"__metadata__": {}, name: {"dtype": dtype, "shape": shape, "data_offsets": offsets}});
        folder.write("model.safetensors", safetensors(header, &1.5f32.to_le_bytes()))
    };
    write("mask", "BOOL", json!([2, 2]), [0, 4]);
    assert_eq!(folder.open().tables, ["mask"]);
    write("scalar", "F32", json!([]), [0, 4]);
    assert_eq!(folder.open().tensors["scalar"].to_f32().unwrap(), [1.5]);
    assert_refused(&write("w", "F8_E5M2", json!([4]), [0, 4]), &["tensor w has the unsupported type F8_E5M2"]);
    assert_refused(&write("w", "I32", json!([2]), [0, 4]), &["4 bytes of tensor w do not fit"]);
    assert_refused(&write("w", "F32", json!([2]), [0, 4]), &["4 bytes do not hold"]);
    assert_refused(&write("w", "F32", json!([1u64 << 60, 16]), [0, 4]), &["too large"]);
    assert_refused(&write("w", "F32", json!([2]), [0, u64::MAX]), &["past the end"]);
    assert_refused(&write("w", "F16", json!([1]), [0, 2]), &["2 bytes follow"]);
    assert_refused(&write("w\n", "\x1b[31m", json!([1]), [0, 4]), &["w\\n", "\\u{1b}[31m"]);
    assert_refused(&write("w", "F32", json!("\n"), [0, 4]), &["bad header"]);
}

#[test]
fn other_folders_open_or_say_what_to_do() {
    let folder = Folder::with_hf("llama");
    folder.write("config.json", "[".repeat(100_000));
    assert_refused(folder.path(), &["config.json: invalid JSON"]);
    folder.write("config.json", vec![b' '; 17 << 20]);
    assert_refused(folder.path(), &["config.json", "the limit is 16 MiB"]);
    folder.remove("config.json");
    assert_refused(folder.path(), &["config.json: this file is missing"]);
    folder.remove("model.safetensors");
    assert_refused(folder.path(), &["no .safetensors, .gguf or .cmf file"]);
    folder.write("pytorch_model.bin", "PK\x03\x04");
    assert_refused(folder.path(), &["PyTorch", "save_pretrained"]);
    let gguf = fs::read(fixture("gguf/llama-Q4_0.gguf")).unwrap();
    folder.write("a.gguf", &gguf);
    folder.write("mmproj-a.gguf", "");
    assert_eq!(folder.open().format, Format::Gguf);
    folder.write("b.gguf", &gguf);
    assert_refused(folder.path(), &["several models", "a.gguf, b.gguf"]);
}
