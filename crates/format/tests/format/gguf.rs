//! The GGUF reader, on fixtures and on files that the tests write.

use crate::{Folder, assert_refused, assert_same_tensors, fixture};
use lowbeam_codec::Codec;
use lowbeam_format::{Checkpoint, Vocabulary};
use serde_json::json;
use std::fs;

// These are the ids of the metadata's types.
const UINT8: u32 = 0;
const UINT16: u32 = 2;
const INT16: u32 = 3;
const UINT32: u32 = 4;
const INT32: u32 = 5;
const FLOAT32: u32 = 6;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

// These are the ids of the tensors' types.
const F32: u32 = 0;
const Q4_0: u32 = 2;
const Q8_0: u32 = 8;
const Q8_K: u32 = 15;
const I32: u32 = 26;
const Q2_0: u32 = 42;

/// Writes the files that no fixture has.
#[derive(Clone, Default)]
struct Gguf {
    keys: Vec<Vec<u8>>,
    records: Vec<Vec<u8>>,
    data: Vec<u8>,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Gguf {
    fn key(mut self, key: &str, type_id: u32, value: &[u8]) -> Self {
        self.keys.push([&string(key), &type_id.to_le_bytes()[..], value].concat());
        self
    }

    fn text(self, key: &str, value: &str) -> Self {
        self.key(key, STRING, &string(value))
    }

    fn int(self, key: &str, value: i32) -> Self {
        self.key(key, INT32, &value.to_le_bytes())
    }

    fn array(self, key: &str, type_id: u32, len: u64, values: &[u8]) -> Self {
        self.key(key, ARRAY, &[&type_id.to_le_bytes()[..], &len.to_le_bytes(), values].concat())
    }

    fn tensor(mut self, name: &str, type_id: u32, shape: &[usize], payload: &[u8]) -> Self {
        let mut record = string(name);
        record.extend((shape.len() as u32).to_le_bytes());
        record.extend(shape.iter().rev().flat_map(|&side| (side as u64).to_le_bytes()));
        record.extend(type_id.to_le_bytes());
        record.extend((self.data.len() as u64).to_le_bytes());
        self.records.push(record);
        self.data.extend(payload);
        self.data.resize(self.data.len().next_multiple_of(32), 0);
        self
    }

    fn bytes(self) -> Vec<u8> {
        let counts = [self.records.len(), self.keys.len()].map(|count| (count as u64).to_le_bytes()).concat();
        let mut bytes = [b"GGUF\x02\0\0\0".to_vec(), counts, self.keys.concat(), self.records.concat()].concat();
        bytes.resize(bytes.len().next_multiple_of(32), 0);
        [bytes, self.data].concat()
    }

    fn open(self) -> Checkpoint {
        let folder = Folder::new();
        folder.write("m.gguf", self.bytes());
        folder.open()
    }
}

/// A file with six tokens, of which `<|im_end|>` and `a` are not control tokens.
fn with_tokens() -> Gguf {
    let tokens = ["<s>", "</s>", "<end_of_turn>", "<|im_end|>", "a", "<stop>"].map(string).concat();
    let types = [3, 3, 3, 1, 1, 3].map(i32::to_le_bytes).concat();
    let file = Gguf::default().text("tokenizer.ggml.model", "llama");
    file.array("tokenizer.ggml.tokens", STRING, 6, &tokens).array("tokenizer.ggml.token_type", INT32, 6, &types)
}

#[test]
fn a_fixture_agrees_with_its_source() {
    let gguf = Checkpoint::open(&fixture("gguf/llama-Q4_0.gguf")).unwrap();
    let source = Checkpoint::open(&fixture("hf/llama")).unwrap();
    assert_eq!(gguf.config["llama.block_count"], source.config["num_hidden_layers"]);
    assert_eq!(gguf.config["llama.attention.layer_norm_rms_epsilon"], source.config["rms_norm_eps"]);
    assert!(gguf.config.get("tokenizer.ggml.tokens").is_none());
    assert_eq!(gguf.text.chat_template.unwrap(), source.text.chat_template.unwrap());
    assert_eq!(gguf.text.special_tokens["eos_token"], source.text.special_tokens["eos_token"]);
    let Some(Vocabulary::Gguf(vocabulary)) = gguf.text.vocabulary else { panic!("no vocabulary") };
    assert_eq!(vocabulary.tokens.len(), source.config["vocab_size"]);
}

#[test]
fn harmony_and_gemma4_end_their_turns_and_calls_but_not_each_message() {
    let tokens = ["<|end|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<tool_call|>", "<eos>"];
    let types = [3, 3, 3, 3, 4, 4, 1].map(i32::to_le_bytes).concat();
    let file = Gguf::default()
        .text("tokenizer.ggml.model", "gpt2")
        .array("tokenizer.ggml.tokens", STRING, 7, &tokens.map(string).concat())
        .array("tokenizer.ggml.token_type", INT32, 7, &types);
    let mut ends = file.open().text.eos_ids;
    ends.sort();
    assert_eq!(ends, [1, 2, 3, 4, 6]);
}

#[test]
fn end_tokens_templates_and_sampling_are_read() {
    let checkpoint = with_tokens()
        .int("tokenizer.ggml.eot_token_id", 5)
        .int("tokenizer.ggml.eos_token_id", 1)
        .int("tokenizer.ggml.eom_token_id", 5)
        .key("tokenizer.ggml.padding_token_id", UINT32, &[255; 4])
        .text("tokenizer.chat_template.tool_use", "T")
        .int("general.sampling.top_k", 64)
        .key("general.sampling.temp", FLOAT32, &0.7f32.to_le_bytes())
        .key("general.sampling.penalty_repeat", FLOAT32, &1.1f32.to_le_bytes())
        .array("x.heads", INT16, 2, &[4, 0, 255, 255])
        .key("x.limit", FLOAT32, &f32::INFINITY.to_le_bytes())
        .tensor("ids", I32, &[3], &[0; 12])
        .open();
    let text = &checkpoint.text;
    let sampling = &checkpoint.text.sampling;
    assert_eq!((&text.eos_ids[..], text.pad_id), (&[1, 5, 2][..], None));
    assert_eq!(text.named_templates["tool_use"], "T");
    assert_eq!((sampling.top_k, sampling.temperature, sampling.repetition_penalty), (Some(64), Some(0.7), Some(1.1)));
    assert_eq!((&checkpoint.config["x.heads"], &checkpoint.config["x.limit"]), (&json!([4, -1]), &json!("Infinity")));
    assert_eq!(checkpoint.tables, ["ids"]);
}

#[test]
fn what_the_specification_allows_and_llama_cpp_never_writes_is_read() {
    let inner = [0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 7, 7];
    let nested = Gguf::default().array("tool.lists", ARRAY, 2, &inner.repeat(2)).int("tool.next", 5).open();
    assert_eq!(nested.config["tool.next"], 5);

    let folder = Folder::new();
    let payload = 1.5f32.to_le_bytes();
    let mut bytes = Gguf::default().int("general.alignment", 40).tensor("w", F32, &[1], &[]).bytes();
    bytes.resize(120, 0);
    folder.write("m.gguf", [&bytes[..], &payload].concat());
    assert_eq!(folder.open().tensors["w"].to_f32().unwrap(), [1.5]);
}

#[test]
fn the_size_of_q2_0_tensors_shows_their_block_size() {
    // The first tensor takes the same padded room in either type, so the second must decide for both.
    let with_bytes_for_128 = |bytes: usize| {
        Gguf::default().tensor("v", Q2_0, &[128], &vec![0; bytes]).tensor("w", Q2_0, &[64, 128], &vec![0; 64 * bytes])
    };
    for (bytes, codec) in [(36, Codec::Q2_0), (34, Codec::Pq2_0)] {
        let checkpoint = with_bytes_for_128(bytes).open();
        assert_eq!([checkpoint.tensors["v"].codec(), checkpoint.tensors["w"].codec()], [codec; 2]);
    }
    assert_refused(&Folder::new().write("m.gguf", with_bytes_for_128(35).bytes()), &["past the end"]);
}

#[test]
fn only_phi_ends_a_turn_at_its_marker_and_strips_the_space_after_it() {
    let tokens = ["</s>", "<|endoftext|>", "<|user|>", "<|end|>", "a"].map(string).concat();
    for (architecture, eos_ids, rstrip_ids) in [("phi3", vec![3], vec![0, 2, 3]), ("llama", vec![], vec![])] {
        let file = Gguf::default().text("general.architecture", architecture).text("tokenizer.ggml.model", "llama");
        let text = file.array("tokenizer.ggml.tokens", STRING, 5, &tokens).open().text;
        let Some(Vocabulary::Gguf(vocabulary)) = text.vocabulary else { panic!("no vocabulary") };
        assert_eq!((text.eos_ids, vocabulary.rstrip_ids), (eos_ids, rstrip_ids));
    }
}

#[test]
fn a_file_may_have_no_tokenizer() {
    assert!(Gguf::default().open().text.vocabulary.is_none());
    for model in ["none", "no_vocab"] {
        assert!(Gguf::default().text("tokenizer.ggml.model", model).open().text.vocabulary.is_none());
    }
}

#[test]
fn bad_headers_are_refused() {
    let folder = Folder::new();
    let empty = Gguf::default;
    for (file, words) in [
        (empty().tensor("w", Q8_K, &[256], &[0; 292]), "tensor w has the unsupported type Q8_K"),
        (empty().tensor("w", Q4_0, &[33], &[0; 36]), "multiple of 32"),
        (empty().tensor("w", F32, &[1 << 31, 1 << 31, 4], &[]), "too large"),
        (empty().tensor("w", F32, &[1 << 30], &[]), "past the end"),
        (empty().tensor("w", F32, &[1; 5], &[0; 4]), "5 dimensions"),
        (empty().tensor("w", F32, &[1], &[0; 4]).tensor("w", F32, &[1], &[0; 4]), "occurs twice"),
        (empty().tensor("v", F32, &[16], &[0; 4]).tensor("w", F32, &[16], &[0; 64]), "does not start where"),
        (empty().tensor("a\n\x1b]0;b", F32, &[1], &[0; 4]), "a\\n\\u{1b}]0;b"),
        (empty().int("k\r\n", 1).int("k\r\n", 2), "k\\r\\n occurs twice"),
        (empty().int("general.alignment", 0), "alignment"),
        (empty().array("k", UINT8, 1 << 60, &[]), "claims 1152921504606846976 elements"),
        (empty().array("k", UINT8, 1 << 21, &vec![0; 1 << 21]), "limit of 1048576 elements"),
        (
            empty().array("k", ARRAY, 1, &[9, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0].repeat(99)),
            "nested beyond the limit of 8",
        ),
        (empty().int(&"k".repeat(1 << 16), 1), "claims 65536 bytes in a name"),
        (empty().tensor(&"w".repeat(1025), F32, &[1], &[0; 4]), "claims 1025 bytes in a name"),
        (empty().key("k", 13, &[0; 8]), "unknown type 13"),
        (empty().key("k", BOOL, &[2]), "truth value"),
        (empty().key("k", STRING, &[255; 8]), "cut short"),
        (empty().text("tokenizer.ggml.model", "gpt2"), "0 tokens"),
        (with_tokens().int("tokenizer.ggml.eos_token_id", 6), "not among the 6 tokens"),
        (with_tokens().array("tokenizer.ggml.scores", FLOAT32, 1, &[0; 4]), "1 scores"),
    ] {
        assert_refused(&folder.write("m.gguf", file.bytes()), &[words]);
    }
    for (offset, patch, words) in [
        (4, &[1, 0, 0, 0][..], "version 1"),
        (4, &[0, 0, 0, 3], "big-endian"),
        (8, &(1u64 << 60).to_le_bytes(), "claims 1152921504606846976 tensors"),
        (16, &(1u64 << 60).to_le_bytes(), "claims 1152921504606846976 keys"),
    ] {
        let mut bytes = empty().bytes();
        bytes[offset..offset + patch.len()].copy_from_slice(patch);
        assert_refused(&folder.write("m.gguf", bytes), &[words]);
    }
}

#[test]
fn a_split_file_opens_from_any_part_and_a_missing_one_is_named() {
    let folder = Folder::new();
    let single = Checkpoint::open(&fixture("gguf/llama-Q8_0.gguf")).unwrap();
    let write = |index: usize, skipped: usize| {
        let mut part = if index == 0 { with_tokens() } else { Gguf::default() }
            .key("split.no", UINT16, &[index as u8, 0])
            .key("split.count", UINT16, &[3, 0])
            .int("split.tensors.count", single.tensors.len() as i32);
        for tensor in single.tensors.values().skip(index).step_by(3).skip(skipped) {
            let type_id = if tensor.codec() == Codec::Q8_0 { Q8_0 } else { F32 };
            part = part.tensor(tensor.name(), type_id, tensor.shape(), &tensor.to_bytes().unwrap());
        }
        folder.write(&format!("m-0000{}-of-00003.gguf", index + 1), part.bytes())
    };
    let paths = [0, 1, 2].map(|index| write(index, 0));
    for path in [&paths[0], &paths[2], folder.path()] {
        let checkpoint = Checkpoint::open(path).unwrap();
        assert!(checkpoint.files == paths && checkpoint.text.vocabulary.is_some());
        assert_same_tensors(&checkpoint, &single);
    }
    write(1, 1);
    assert_refused(&paths[0], &["the parts hold"]);
    fs::remove_file(&paths[1]).unwrap();
    assert_refused(&paths[2], &["m-00002-of-00003.gguf", "part 2 of 3 is missing"]);
}
