//! Fills `corpus/` from the fixtures.

use lowbeam_codec::{Codec, Tensor};
use lowbeam_format::hash64;
use lowbeam_fuzz::*;
use serde_json::{Value, json};
use std::{
    fs,
    io::Read,
    ops::Range,
    path::{Path, PathBuf},
};

/// Every fixture's GGUF header is shorter than this.
const GGUF_HEADER_BYTES: usize = 16 << 10;
/// A seed keeps the tensors' data of a safetensors file up to this size, since repacking checks scales and indices.
const MAX_PAYLOAD_BYTES: usize = 9 << 10;
/// The offset at which a seed says that its CMF tensor data starts.
const CMF_DATA_START: usize = 64 << 10;
const CMF_ENVELOPE_BYTES: usize = 128;
const CMF_ENTRY_BYTES: usize = 56;

/// Adds a seed made of `parts` to the corpus of `target`.
fn save(target: &str, parts: &[&[u8]]) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    let bytes = parts.concat();
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join(format!("{:x}", hash64(&bytes))), bytes).unwrap();
}

fn fixtures_in(folder: &str) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(fixture(folder)).unwrap().map(|entry| entry.unwrap().path())
}

fn read_u64(bytes: &[u8], offset: usize) -> usize {
    u64::from_le_bytes(bytes[offset..offset + 8].try_into().unwrap()) as usize
}

/// Saves a config and a safetensors header as `write_folder` reads them, if both files exist.
fn save_folder(target: &str, config: &Path, weights: &Path) {
    let Ok(config) = fs::read(config) else { return };
    let Ok(weights) = fs::read(weights) else { return };
    let header_len = read_u64(&weights, 0);
    let (header, payloads) = weights[8..].split_at(header_len);
    let payloads = if payloads.len() <= MAX_PAYLOAD_BYTES { payloads } else { &[] };
    save(target, &[&config, &[0], header, &[0], payloads]);
}

/// Saves the start of the file, if it exists and is a GGUF file.
fn save_gguf(target: &str, path: &Path) {
    let Ok(bytes) = fs::read(path) else { return };
    if bytes.starts_with(b"GGUF") {
        save(target, &[&bytes[..GGUF_HEADER_BYTES.min(bytes.len())]]);
    }
}

/// Returns a CMF file's envelope, header and directory. The header and the directory lose their hashes, so that a
/// mutation of them is still parsed. Each tensor gets the hash of zeros, since zeros will stand for its payload.
fn cmf_headers(file: &[u8]) -> Vec<u8> {
    // From byte 16 on, the envelope holds the offset and the length of each section.
    let section = |index: usize| -> Range<usize> {
        let start = read_u64(file, 16 + 16 * index);
        let len = read_u64(file, 24 + 16 * index);
        start..start + len
    };
    let header = &file[section(0)];
    let mut directory = file[section(1)].to_vec();
    let data_len = section(2).len();

    let tensor_count = read_u64(&directory, 0);
    for index in 0..tensor_count {
        let entry = 16 + CMF_ENTRY_BYTES * index;
        let payload_len = read_u64(&directory, entry + 40);
        let hash = hash64(&vec![0; payload_len]);
        directory[entry + 48..entry + 56].copy_from_slice(&hash.to_le_bytes());
    }

    let sections = [
        [CMF_ENVELOPE_BYTES, header.len()],
        [CMF_ENVELOPE_BYTES + header.len(), directory.len()],
        [CMF_DATA_START, data_len],
    ];
    let mut envelope = file[..16].to_vec();
    for &number in sections.as_flattened() {
        envelope.extend((number as u64).to_le_bytes());
    }
    envelope.resize(CMF_ENVELOPE_BYTES, 0);
    [&envelope, header, &directory].concat()
}

/// Returns a request body for each route, in the order in which `lowbeam_server::fuzz_request` numbers them.
fn requests() -> [Value; 11] {
    let schema = json!({
        "type": "object",
        "required": ["a"],
        "$defs": { "d": { "enum": [1, "x"] } },
        "properties": {
            "a": { "type": "array", "items": { "$ref": "#/$defs/d" }, "maxItems": 2 },
            "b": { "anyOf": [{ "type": "string", "pattern": "^a+$" }, { "type": "number", "minimum": 1 }] },
        },
    });
    let user = json!({ "role": "user", "content": [{ "type": "text", "text": "Hi" }] });
    let call = json!({ "id": "c", "type": "function", "function": { "name": "f", "arguments": "{}" } });

    let chat = json!({
        "messages": [
            user,
            { "role": "assistant", "tool_calls": [call] },
            { "role": "tool", "tool_call_id": "c", "content": "1" },
        ],
        "tools": [{ "type": "function", "function": { "name": "f", "parameters": schema, "strict": true } }],
        "tool_choice": "required",
        "n": 2,
        "logprobs": true,
        "top_logprobs": 2,
        "logit_bias": { "3": 1.5 },
        "temperature": 0.5,
        "top_p": 0.9,
        "seed": 1,
        "chat_template_kwargs": { "a": 1 },
    });
    let completions = json!({
        "prompt": ["a", "b"],
        "max_tokens": 2,
        "structured_outputs": { "grammar": "start: \"a\" /b+/" },
    });
    let responses = json!({
        "input": [
            { "role": "user", "content": "Hi" },
            { "type": "function_call", "call_id": "c", "name": "f", "arguments": "{}" },
            { "type": "function_call_output", "call_id": "c", "output": "1" },
        ],
        "instructions": "x",
        "text": { "format": { "type": "json_schema", "name": "s", "schema": schema } },
    });
    let messages = json!({
        "system": "x",
        "max_tokens": 2,
        "stop_sequences": ["a"],
        "tools": [{ "name": "f", "input_schema": schema }],
        "messages": [
            user,
            { "role": "assistant", "content": [{ "type": "tool_use", "id": "c", "name": "f", "input": {} }] },
            { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "c", "content": "1" }] },
        ],
    });
    let ollama_chat = json!({
        "messages": [user, { "role": "assistant", "tool_calls": [call] }, { "role": "tool", "tool_name": "f" }],
        "format": schema,
        "think": "low",
        "options": { "num_predict": 2, "stop": ["a"] },
    });
    let history: Vec<u32> = r#"{"texts":["a","b"]}"#.chars().map(u32::from).collect();
    let generate = json!({ "prompt": "a", "system": "x", "context": history, "raw": false, "keep_alive": "0s" });
    let completion = json!({ "prompt": [1, 40], "n_predict": 2, "n_probs": 1, "n_cmpl": 2, "response_fields": ["a"] });
    let infill = json!({ "input_prefix": "a", "input_suffix": "b", "input_extra": [{ "text": "c" }], "n_indent": 1 });
    let count_tokens = json!({ "messages": [user] });
    let tokenize = json!({ "prompt": "a", "add_special_tokens": false });
    let detokenize = json!({ "tokens": [1, 40] });
    [chat, completions, responses, messages, ollama_chat, generate, completion, infill, count_tokens, tokenize, detokenize]
}

fn seed_models() {
    for path in fixtures_in("gguf").chain(fixtures_in("ollama/blobs")) {
        save_gguf("gguf", &path);
    }
    for path in fixtures_in("cmf").filter(|path| path.extension().is_some_and(|extension| extension == "gz")) {
        let mut file = Vec::new();
        flate2::read::GzDecoder::new(fs::File::open(path).unwrap()).read_to_end(&mut file).unwrap();
        save("cmf", &[&cmf_headers(&file)]);
    }
    for folder in ["hf", "quantized/models", "quantized/matrices"].into_iter().flat_map(fixtures_in) {
        for config in ["config.json", "config.v5.json"] {
            save_folder("safetensors", &folder.join(config), &folder.join("model.safetensors"));
        }
        if let Ok(tokenizer) = fs::read(folder.join("tokenizer.json")) {
            save("tokenizer", &["Hello, 歪 <s>  12\n".as_bytes(), &[0], &tokenizer]);
        }
    }
}

/// Only Llama's adapters are seeds, since the target applies every adapter to that model.
fn seed_adapters() {
    for folder in fixtures_in("lora") {
        if folder.file_name().unwrap().to_str().unwrap().starts_with("llama") {
            save_folder("adapter", &folder.join("adapter_config.json"), &folder.join("adapter_model.safetensors"));
            save_gguf("adapter", &folder.join("adapter.gguf"));
        }
    }
}

fn seed_payloads() {
    for (index, &codec) in (0..).zip(Codec::ALL) {
        for cols_in_eights in [4, 32] {
            let tensor = Tensor::random("w", codec, 2, cols_in_eights as usize * 8, 0);
            if let Ok(payload) = tensor.and_then(|tensor| tensor.to_bytes()) {
                save("payload", &[&[index, 2, cols_in_eights], &payload]);
            }
        }
    }
}

fn seed_templates_and_answers() {
    for (index, (call, answer)) in (0..).zip(CALLS) {
        save("template", &[b"Hi <s>\0", template(call).as_bytes()]);
        // The target has two forms for each syntax: one with tools and one without.
        for form in [2 * index, 2 * index + 1] {
            save("answer", &[&[form], b"<think>a</think>\n\nSTO ", answer.as_bytes()]);
        }
    }
}

fn seed_names() {
    let layer = |kind: &str| {
        let media_type = format!("application/vnd.ollama.image.{kind}");
        json!({ "mediaType": media_type, "digest": format!("sha256:{}", "0".repeat(64)) })
    };
    let manifest = json!({ "config": layer("config"), "layers": [layer("model"), layer("params"), layer("system")] });
    for name in
        ["a/b:Q8_0@v1", "https://hf.co/a/b/blob/refs/pr/1/x%20y.gguf?show_file_info=z", "hf://a/b/c", "h:1/a/b:c"]
    {
        save("name", &[name.as_bytes(), &[0], manifest.to_string().as_bytes(), &[0], br#"{"stop": ["a"]}"#]);
    }
}

fn main() {
    seed_names();
    seed_models();
    seed_adapters();
    seed_payloads();
    seed_templates_and_answers();
    for (route, body) in (0..).zip(requests()) {
        save("request", &[&[route], body.to_string().as_bytes()]);
    }
}
