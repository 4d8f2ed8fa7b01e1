//! The CMF reader, on fixtures that are edited byte by byte.

use crate::{Folder, assert_refused, assert_same_tensors, cmf_bytes, fixture};
use lowbeam_format::{Checkpoint, Vocabulary, hash64};
use serde_json::{Value, json};
use std::{fs, ops::Range};

// These are offsets in the envelope. A section has its own offset there, and 8 bytes later its length.
const VERSION: usize = 0x04;
const FEATURES: usize = 0x0c;
pub const HEADER: usize = 0x10;
pub const DIRECTORY: usize = 0x20;
const DATA: usize = 0x30;
const MASKS: usize = 0x40;
const TOKENIZER: usize = 0x50;
pub const HASHES: Range<usize> = 0x70..0x80;

// These are offsets in a tensor's record.
const DTYPE: usize = 6;
const DIMENSION_COUNT: usize = 7;
const SHAPE: usize = 8;
const PAYLOAD_OFFSET: usize = 32;
const PAYLOAD_LEN: usize = 40;
const PAYLOAD_HASH: usize = 48;
const RECORD_LEN: usize = 56;

fn word(bytes: &[u8], offset: usize) -> usize {
    u64::from_le_bytes(bytes[offset..offset + 8].try_into().unwrap()) as usize
}

fn set_word(bytes: &mut [u8], offset: usize, value: u64) {
    bytes[offset..offset + 8].copy_from_slice(&value.to_le_bytes());
}

/// The bytes of the section that the envelope locates at this offset.
pub fn section(bytes: &[u8], offset: usize) -> Range<usize> {
    let start = word(bytes, offset);
    start..start + word(bytes, offset + 8)
}

/// The offset of the first tensor's record.
fn first_record(bytes: &[u8]) -> usize {
    section(bytes, DIRECTORY).start + 16
}

/// A fixture with no hashes of its header and directory, so that both can be edited.
fn editable() -> Vec<u8> {
    let mut bytes = cmf_bytes("qwen3-q4tp");
    bytes[HASHES].fill(0);
    bytes
}

/// That fixture with an edited header, which is appended to it.
fn with_header(edit: impl FnOnce(&mut Value)) -> Vec<u8> {
    let mut bytes = editable();
    let mut header = serde_json::from_slice(&bytes[section(&bytes, HEADER)]).unwrap();
    edit(&mut header);
    let start = bytes.len();
    let text = header.to_string();
    set_word(&mut bytes, HEADER, start as u64);
    set_word(&mut bytes, HEADER + 8, text.len() as u64);
    [bytes, text.into()].concat()
}

#[test]
fn hash64_gives_the_published_values() {
    let counting: Vec<u8> = (0..=255).collect();
    for (bytes, hash) in [
        (&b""[..], 0),
        (&[0], 0xb456bcfc34c2cb2c),
        (b"a", 0x247f1eaecb8be39a),
        (b"abcdefgh", 0x47da24881d1e74a9),
        (b"abcdefghi", 0x0a845f71003c71e6),
        (&counting, 0x9955bb876c0706bf),
        // From the fixtures' read_cmf.py; long enough for several threads.
        (&(0..3_000_005u64).map(|i| (i * i % 251) as u8).collect::<Vec<_>>(), 0x2807f7f557056747),
    ] {
        assert_eq!(hash64(bytes), hash);
    }
}

#[test]
fn the_text_settings_are_those_of_the_source() {
    let folder = Folder::new();
    folder.write(
        "m.cmf",
        with_header(|header| {
            header["tokenizer_config"]["eos_token_ids"] = json!([2, 0, 2]);
            header["provenance"]["sampling"] = json!({"temperature": 0.5, "top_k": 20});
        }),
    );
    let text = folder.open().text;
    let source = Checkpoint::open(&fixture("hf/qwen3")).unwrap().text;
    assert_eq!(text.eos_ids, [2, 0]);
    assert_eq!((text.sampling.temperature, text.sampling.top_k, text.sampling.top_p), (Some(0.5), Some(20), None));
    assert_eq!(text.chat_template.unwrap(), source.chat_template.unwrap());
    let source = fs::read_to_string(fixture("hf/qwen3/tokenizer.json")).unwrap();
    assert!(matches!(text.vocabulary, Some(Vocabulary::Json(json)) if json == source));
}

#[test]
fn a_flipped_byte_in_a_tensor_names_that_tensor() {
    let folder = Folder::new();
    let mut bytes = cmf_bytes("qwen3-q4tp");
    let offset = section(&bytes, DATA).start + word(&bytes, first_record(&bytes) + PAYLOAD_OFFSET) + 100;
    bytes[offset] ^= 4;
    folder.write("m.cmf", bytes);
    let checkpoint = folder.open();
    let failed: Vec<_> = checkpoint.tensors.values().filter(|tensor| tensor.verify().is_err()).collect();
    let [tensor] = failed[..] else { panic!("{failed:?}") };
    for error in [tensor.to_f32().err(), tensor.matrix().unwrap().open().err()] {
        assert!(error.unwrap().to_string().starts_with(&format!("tensor {}: its bytes do not match", tensor.name())));
    }
}

#[test]
fn a_flipped_byte_in_any_other_section_is_found_at_once() {
    let folder = Folder::new();
    let intact = cmf_bytes("qwen3-q4tp");
    for (offset, name) in [(HEADER, "header"), (DIRECTORY, "directory"), (TOKENIZER, "tokenizer")] {
        let mut bytes = intact.clone();
        bytes[section(&intact, offset).end - 9] ^= 1;
        assert_refused(&folder.write("m.cmf", bytes), &[&format!("the {name} does not match its hash")]);
    }
}

#[test]
fn features_that_we_lack_are_refused() {
    let folder = Folder::new();
    let intact = cmf_bytes("qwen3-sharded-00001-of-00003");
    for bit in (0..32).filter(|bit| ![0, 2, 6, 31].contains(bit)) {
        let mut bytes = intact.clone();
        bytes[FEATURES + bit / 8] |= 1 << (bit % 8);
        // Bits 7 and 8 are known, but go with a description of the basis in the header.
        let words = if matches!(bit, 7 | 8) { "disagree on the basis".into() } else { format!("feature bit {bit})") };
        assert_refused(&folder.write("m.cmf", bytes), &[&words]);
    }
    for (offset, value, words) in
        [(MASKS + 8, 8, "task masks"), (VERSION, 3, "CMF version 3"), (FEATURES, 0x41, "names no base")]
    {
        let mut bytes = intact.clone();
        bytes[offset] = value;
        assert_refused(&folder.write("m.cmf", bytes), &[words]);
    }
}

#[test]
fn bad_directories_are_refused() {
    let folder = Folder::new();
    let intact = editable();
    let directory = section(&intact, DIRECTORY).start;
    let record = first_record(&intact);
    let name_pool = directory + word(&intact, directory + 8);
    for (offset, patch, words) in [
        (directory, &(1u64 << 60).to_le_bytes()[..], "claims 1152921504606846976 tensors"),
        (directory + 8, &[255; 8], "name lies outside"),
        (record + DTYPE, &[7], "unknown CMF dtype 7"),
        (record + DTYPE, &[17], "wrong length"),
        (record + DIMENSION_COUNT, &[7], "7 dimensions"),
        (record + SHAPE, &[255; 8], "too large"),
        (record + PAYLOAD_OFFSET, &[1], "misaligned"),
        (record + PAYLOAD_LEN, &[1], "do not hold"),
        (record + RECORD_LEN, &intact[record..record + DTYPE], "occurs twice"),
        (name_pool, b"\x1b[2J\n", "\\u{1b}[2J\\n"),
    ] {
        let mut bytes = intact.clone();
        bytes[offset..offset + patch.len()].copy_from_slice(patch);
        assert_refused(&folder.write("m.cmf", bytes), &[words]);
    }
    let vast = with_header(|header| header["shard"] = json!({"no": 1, "count": 1u64 << 60}));
    assert_refused(&folder.write("m.cmf", vast), &["part 1 of 1152921504606846976"]);
}

#[test]
fn shards_open_from_any_part_and_a_missing_one_is_named() {
    let folder = Folder::new();
    let single = Folder::new();
    single.write("m.cmf", cmf_bytes("qwen3-q4tp"));
    let name = |number| format!("qwen3-sharded-0000{number}-of-00003");
    let paths = [1, 2, 3].map(|number| folder.write(&format!("{}.cmf", name(number)), cmf_bytes(&name(number))));
    for path in &paths {
        let checkpoint = Checkpoint::open(path).unwrap();
        assert!(checkpoint.files == paths && checkpoint.text.vocabulary.is_some());
        assert_same_tensors(&checkpoint, &single.open());
    }
    fs::copy(&paths[0], &paths[1]).unwrap();
    assert_refused(&paths[0], &[&name(2), "part 1 of 3, not part 2"]);
    fs::remove_file(&paths[1]).unwrap();
    assert_refused(&paths[2], &[&name(2), "part 2 of 3 is missing"]);
    assert_refused(&folder.write("renamed.cmf", cmf_bytes(&name(1))), &["must end in -00001-of-00003"]);
}

/// Linux reports how much of each mapping is resident.
#[cfg(target_os = "linux")]
#[test]
fn a_large_tensor_is_not_resident_after_it_has_been_verified_or_read() {
    const SIDE: usize = 4096;
    let folder = Folder::new();
    let mut bytes = editable();
    let payload = vec![0x3c; 2 * SIDE * SIDE];
    let start = bytes.len().next_multiple_of(4096);
    let record = first_record(&bytes);
    let data = section(&bytes, DATA).start;
    // The first tensor becomes an f16 matrix, whose payload is appended to the file.
    bytes[record + DTYPE..record + SHAPE].copy_from_slice(&[1, 2]);
    set_word(&mut bytes, record + SHAPE, (SIDE as u64) << 32 | SIDE as u64);
    set_word(&mut bytes, record + PAYLOAD_OFFSET, (start - data) as u64);
    set_word(&mut bytes, record + PAYLOAD_LEN, payload.len() as u64);
    set_word(&mut bytes, record + PAYLOAD_HASH, hash64(&payload));
    set_word(&mut bytes, DATA + 8, (start + payload.len() - data) as u64);
    bytes.resize(start, 0);
    let path = folder.write("m.cmf", [bytes, payload].concat()).canonicalize().unwrap();
    let resident_mib = || {
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let rss = maps.split_once(path.to_str().unwrap()).unwrap().1.split_once("Rss:").unwrap().1;
        rss.split_whitespace().next().unwrap().parse::<usize>().unwrap() >> 10
    };

    let checkpoint = folder.open();
    let tensor = checkpoint.tensors.values().find(|tensor| tensor.shape() == [SIDE, SIDE]).unwrap();
    let open = tensor.matrix().unwrap().open().unwrap();
    let mut values = [0.0; SIDE];
    assert!(resident_mib() < 12);
    for row in 0..SIDE {
        open.decode_row(row, &mut values);
    }
    assert!(resident_mib() >= 31 && values == [1.0 + 60.0 / 1024.0; SIDE]);
    for row in 0..SIDE {
        open.release_rows(row..row + 1);
    }
    assert!(resident_mib() < 12);
}
