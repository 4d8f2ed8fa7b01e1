//! Fills `corpus/` from the fixtures.

use lowbeam_codec::{Codec, Tensor};
use lowbeam_format::hash64;
use lowbeam_fuzz::*;
use serde_json::{Value, json};
use std::{fs, io::Read, ops::Range, path::PathBuf};

/// Every fixture's GGUF header is shorter.
const GGUF_HEADER_BYTES: usize = 16 << 10;
const CMF_DATA_START: usize = 64 << 10;

fn save(target: &str, parts: &[&[u8]]) {
    let (folder, bytes) = (PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target), parts.concat());
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join(format!("{:x}", hash64(&bytes))), bytes).unwrap();
}

fn within(folder: &str) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(fixture(folder)).unwrap().map(|entry| entry.unwrap().path())
}

fn number(bytes: &[u8], at: usize) -> usize {
    u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap()) as usize
}

fn save_folder(target: &str, config: PathBuf, weights: PathBuf) {
    if let (Ok(config), Ok(weights)) = (fs::read(config), fs::read(weights)) {
        save(target, &[&config, &[0], &weights[8..8 + number(&weights, 0)]]);
    }
}

/// The header and the directory, with no hashes of their own, and with those of zeros for the tensors.
fn cmf_headers(file: &[u8]) -> Vec<u8> {
    let section = |index: usize| -> Range<usize> {
        let start = number(file, 16 + 16 * index);
        start..start + number(file, 24 + 16 * index)
    };
    let (header, mut directory) = (&file[section(0)], file[section(1)].to_vec());
    for entry in (0..number(&directory, 0)).map(|index| 16 + 56 * index) {
        let hash = hash64(&vec![0; number(&directory, entry + 40)]);
        directory[entry + 48..entry + 56].copy_from_slice(&hash.to_le_bytes());
    }
    let places = [128, header.len(), 128 + header.len(), directory.len(), CMF_DATA_START, section(2).len()];
    let places = places.map(|number| (number as u64).to_le_bytes()).concat();
    [&file[..16], &places, &[0; 64], header, &directory].concat()
}

fn requests() -> [Value; 7] {
    let schema = json!({ "type": "object", "required": ["a"], "$defs": { "d": { "enum": [1, "x"] } }, "properties": {
        "a": { "type": "array", "items": { "$ref": "#/$defs/d" }, "maxItems": 2 },
        "b": { "anyOf": [{ "type": "string", "pattern": "^a+$" }, { "type": "number", "minimum": 1 }] } } });
    let user = json!({ "role": "user", "content": [{ "type": "text", "text": "Hi" }] });
    let call = json!({ "id": "c", "type": "function", "function": { "name": "f", "arguments": "{}" } });
    [
        json!({ "messages": [user, { "role": "assistant", "tool_calls": [call] },
                             { "role": "tool", "tool_call_id": "c", "content": "1" }],
                "tools": [{ "type": "function", "function": { "name": "f", "parameters": schema, "strict": true } }],
                "tool_choice": "required", "n": 2, "logprobs": true, "top_logprobs": 2, "logit_bias": { "3": 1.5 },
                "temperature": 0.5, "top_p": 0.9, "seed": 1, "chat_template_kwargs": { "a": 1 } }),
        json!({ "prompt": ["a", "b"], "max_tokens": 2, "structured_outputs": { "grammar": "start: \"a\" /b+/" } }),
        json!({ "input": [{ "role": "user", "content": "Hi" },
                          { "type": "function_call", "call_id": "c", "name": "f", "arguments": "{}" },
                          { "type": "function_call_output", "call_id": "c", "output": "1" }],
                "instructions": "x", "text": { "format": { "type": "json_schema", "name": "s", "schema": schema } } }),
        json!({ "system": "x", "max_tokens": 2, "stop_sequences": ["a"], "tools": [{ "name": "f", "input_schema": schema }],
                "messages": [user, { "role": "assistant", "content": [{ "type": "tool_use", "id": "c", "name": "f", "input": {} }] },
                             { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "c", "content": "1" }] }] }),
        json!({ "messages": [user] }),
        json!({ "prompt": "a", "add_special_tokens": false }),
        json!({ "tokens": [1, 40] }),
    ]
}

fn main() {
    let gguf = |target, path| {
        if let Some(bytes) = fs::read(path).ok().filter(|bytes| bytes.starts_with(b"GGUF")) {
            save(target, &[&bytes[..GGUF_HEADER_BYTES.min(bytes.len())]]);
        }
    };
    within("gguf").for_each(|path| gguf("gguf", path));
    for path in within("cmf").filter(|path| path.extension().is_some_and(|extension| extension == "gz")) {
        let mut file = Vec::new();
        flate2::read::GzDecoder::new(fs::File::open(path).unwrap()).read_to_end(&mut file).unwrap();
        save("cmf", &[&cmf_headers(&file)]);
    }
    for folder in within("hf") {
        for config in ["config.json", "config.v5.json"] {
            save_folder("safetensors", folder.join(config), folder.join("model.safetensors"));
        }
        let text = "Hello, 歪 <s>  12\n".as_bytes();
        fs::read(folder.join("tokenizer.json")).iter().for_each(|file| save("tokenizer", &[text, &[0], file]));
    }
    for folder in within("lora").filter(|folder| folder.file_name().unwrap().to_str().unwrap().starts_with("llama")) {
        save_folder("adapter", folder.join("adapter_config.json"), folder.join("adapter_model.safetensors"));
        gguf("adapter", folder.join("adapter.gguf"));
    }
    for (index, &codec) in (0..).zip(Codec::ALL) {
        for cols in [4, 32] {
            let bytes = Tensor::random("w", codec, 2, cols as usize * 8, 0).and_then(|tensor| tensor.to_bytes());
            bytes.iter().for_each(|bytes| save("payload", &[&[index, 2, cols], bytes]));
        }
    }
    for (index, (call, answer)) in (0..).zip(CALLS) {
        save("template", &[b"Hi <s>\0", template(call).as_bytes()]);
        for form in [2 * index, 2 * index + 1] {
            save("answer", &[&[form], b"<think>a</think>\n\nSTO ", answer.as_bytes()]);
        }
    }
    (0..).zip(requests()).for_each(|(route, body)| save("request", &[&[route], body.to_string().as_bytes()]));
}
