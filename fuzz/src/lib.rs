//! What the fuzz targets share.
//!
//! The input for a model file is only its headers, so that no mutation is wasted on weights. Zeros fill the rest.

use lowbeam_format::{Checkpoint, TextAssets};
use lowbeam_text::{ChatTemplate, RenderOptions, Tokenizer, Tool, Tools};
use serde_json::json;
use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    sync::LazyLock,
};

/// The length of every model file.
pub const FILE_BYTES: u64 = 2 << 20;

pub static LLAMA: LazyLock<Checkpoint> = LazyLock::new(|| Checkpoint::open(&fixture("hf/llama")).unwrap());

/// The folder where this process writes the files that it then loads.
pub static SCRATCH: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("target/scratch/{}", std::process::id()));
    fs::create_dir_all(&folder).unwrap();
    folder
});

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

/// Writes a file of `parts` in the scratch folder, pads it with zeros to `len` bytes, and returns its path.
pub fn write(name: &str, parts: &[&[u8]], len: u64) -> PathBuf {
    let path = SCRATCH.join(name);
    let bytes = parts.concat();
    // Some file systems flush a file that is truncated and written again.
    let _ = fs::remove_file(&path);
    let mut file = File::create(&path).unwrap();
    file.write_all(&bytes).unwrap();
    file.set_len(len.max(bytes.len() as u64)).unwrap();
    path
}

/// Writes a config and a safetensors file in the scratch folder. `data` is the config, a zero byte and the header,
/// and then perhaps another zero byte and the start of the tensors' data.
pub fn write_folder(data: &[u8], config_name: &str, weights_name: &str) {
    let (config, rest) = split_at_zero(data);
    let (header, payloads) = split_at_zero(rest);
    write(config_name, &[config], 0);

    // The file ends where the header says that its last tensor does, unless that is too far.
    let tensors: serde_json::Map<_, _> = serde_json::from_slice(header).unwrap_or_default();
    let data_len = tensors.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64()).max().unwrap_or(0);
    let header_len = header.len() as u64;
    write(weights_name, &[&header_len.to_le_bytes(), header, payloads], 8 + header_len + data_len.min(FILE_BYTES));
}

/// Returns what comes before the first zero byte and what comes after it. With no zero byte, the second part is empty.
pub fn split_at_zero(data: &[u8]) -> (&[u8], &[u8]) {
    match data.iter().position(|&byte| byte == 0) {
        Some(zero) => (&data[..zero], &data[zero + 1..]),
        None => (data, &[]),
    }
}

/// Does all that loading does before a back end reads the matrices, and the check before a download.
pub fn load(path: &Path) {
    let _ = Checkpoint::open_headers(path).and_then(lowbeam_models::check_headers);
    let Ok(checkpoint) = Checkpoint::open(path) else { return };
    let _ = lowbeam_models::build(&checkpoint);
    let _ = lowbeam_models::build_with_head(&checkpoint);
    for skill in checkpoint.skills() {
        if let Ok(tensors) = checkpoint.skill_tensors(skill) {
            let _ = lowbeam_models::replace(&checkpoint, &checkpoint, &tensors);
        }
    }
    if let Ok(mut tokenizer) = Tokenizer::new(&checkpoint.text) {
        let _ = tokenizer.encode_raw("Hello, 歪 <s>  12").map(|ids| tokenizer.decode(&ids));
        let _ = ChatTemplate::new(&checkpoint.text, &mut tokenizer);
    }
}

/// Repacks the first and the last row of each quantised matrix.
pub fn repack(path: &Path) {
    let Ok(checkpoint) = Checkpoint::open(path) else { return };
    for tensor in checkpoint.tensors.values().filter(|tensor| !tensor.codec().is_float()) {
        let matrix = tensor.matrix().unwrap();
        if let Ok(rows) = matrix.select_rows([0, matrix.rows() - 1]).unwrap().open() {
            rows.take_rows(0, &mut vec![0.0; 2 * matrix.cols()]);
        }
    }
}

/// Returns the Llama fixture's tokenizer files, with `source` as the chat template.
pub fn with_template(source: &str) -> TextAssets {
    TextAssets { chat_template: Some(source.into()), ..LLAMA.text.clone() }
}

pub fn with_generation_prompt() -> RenderOptions {
    RenderOptions { add_generation_prompt: true, ..RenderOptions::default() }
}

pub fn tools() -> Tools {
    let parameters =
        json!({ "type": "object", "properties": { "a": { "type": "string" }, "b": { "type": "integer" } } });
    let tool = |name: &str, parameters| Tool { name: name.into(), description: None, parameters, strict: false };
    Tools { list: vec![tool("f", Some(parameters)), tool("g", None)], ..Tools::default() }
}

/// A syntax for each format of calls, as the part of a template that renders a call and as an answer that makes one.
pub const CALLS: [(&str, &str); 10] = [
    (
        r#"<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</tool_call>"#,
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"x\", \"b\": 1}}\n</tool_call>",
    ),
    (
        "<tool_call><function={{ f.name }}>{% for k, v in f.arguments | items %}<parameter={{ k }}>{{ v }}{% endfor %}",
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n\
         <parameter=b>\n1\n</parameter>\n</function>\n</tool_call>",
    ),
    (
        r#"<|python_tag|>{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}"#,
        r#"<|python_tag|>{"name": "f", "parameters": {"a": "x"}}"#,
    ),
    (
        r#"[TOOL_CALLS][{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}]"#,
        r#"[TOOL_CALLS][{"name": "f", "arguments": {"b": 1}}, {"name": "g", "arguments": {}}]"#,
    ),
    ("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", r#"[TOOL_CALLS]f[ARGS]{"a": "\u00e9\n"}"#),
    ("<|tool_call>call:{{ f.name }}{a:1}", r#"<|tool_call>call:f{a:<|"|>x<|"|>,b:[1,{c:None}]}<tool_call|>"#),
    (
        "<|tool_call_start|>[{{ f.name }}(a=1)]",
        r"<|tool_call_start|>[f(a='it's \u00e9', b={'c': True}), g()]<|tool_call_end|>",
    ),
    (
        "<tool_call>{{ f.name }}<arg_key>a</arg_key><arg_value>",
        "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value></tool_call>",
    ),
    (
        r#"<minimax:tool_call><invoke name="{{ f.name }}"><parameter name="a">"#,
        r#"<minimax:tool_call><invoke name="f"><parameter name="b">1</parameter></invoke></minimax:tool_call>"#,
    ),
    (
        "to=functions.{{ f.name }}<|channel|>commentary json<|message|>{}",
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant to=functions.f<|message|>{\"b\": 1}",
    ),
];

/// Returns a chat template that knows of reasoning and tools, and renders each tool call with `call`.
pub fn template(call: &str) -> String {
    let calls = format!("{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}");
    let turn = "{{ m.role.upper() }}: {{ (m.content or '').split('</think>')[-1].strip() }}";
    ["{{ tools | tojson }}{% for m in messages %}", turn, &calls, "{% endfor %}"].concat()
}
