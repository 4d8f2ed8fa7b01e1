//! One safetensors file: a `u64` length, a JSON header of that length, and the payloads with no gaps between them.

use crate::{
    Checkpoint, EntryKind, Fault, Format, MAX_TENSORS, damaged,
    mapped::MappedFile,
    reader::{Reader, subrange},
};
use lowbeam_codec::{Codec, printable};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::{collections::BTreeMap, path::Path};

/// The largest header or index of shards. The format's own limit is the same.
pub(super) const MAX_HEADER_LEN: usize = 100 << 20;
/// The longest JSON of one tensor, which bounds its number of dimensions.
const MAX_RECORD_LEN: usize = 4096;

/// One tensor's entry in the header.
#[derive(Deserialize)]
struct HeaderEntry {
    dtype: String,
    shape: Vec<usize>,
    /// The start and the end of the payload, in bytes after the header.
    data_offsets: [usize; 2],
}

/// Adds the file's tensors to the checkpoint.
pub(super) fn read(path: &Path, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    let file = MappedFile::open_as(path, Format::HuggingFace)?;
    let mut reader = Reader::new(file.bytes());
    let header_len = reader.count("bytes of JSON", MAX_HEADER_LEN)?;
    let mut entries = parse_header(reader.take(header_len)?)?;
    entries.sort_by_key(|(_, entry)| entry.data_offsets);

    let file_len = file.bytes().len();
    let data = file_len - reader.unread_len()..file_len;
    let mut previous_end = 0;
    for (name, entry) in entries {
        let [start, end] = entry.data_offsets;
        if start != previous_end || end < start {
            damaged!("tensor {} does not start where the one before it ends", printable(&name));
        }
        let Some(payload) = subrange(&data, start, end - start) else {
            damaged!("tensor {} lies past the end of the file", printable(&name));
        };
        previous_end = end;
        checkpoint.add(&name, entry_kind(&name, &entry.dtype)?, entry.shape, file.payload(payload, None))?;
    }
    if previous_end != data.len() {
        damaged!("{} bytes follow the last tensor", data.len() - previous_end);
    }
    Ok(())
}

/// Each tensor's name and entry.
fn parse_header(header: &[u8]) -> Result<Vec<(String, HeaderEntry)>, Fault> {
    let bad_header = |error: serde_json::Error| Fault::damage(format!("bad header: {}", printable(&error.to_string())));
    // The entries stay unparsed until their sizes have been checked.
    let mut unparsed: BTreeMap<String, &RawValue> = serde_json::from_slice(header).map_err(bad_header)?;
    unparsed.remove("__metadata__");
    if unparsed.len() > MAX_TENSORS || unparsed.values().any(|entry| entry.get().len() > MAX_RECORD_LEN) {
        damaged!("the header has over {MAX_TENSORS} tensors, or over {MAX_RECORD_LEN} bytes for one");
    }
    let mut entries = Vec::new();
    for (name, entry) in unparsed {
        entries.push((name, serde_json::from_str(entry.get()).map_err(bad_header)?));
    }
    Ok(entries)
}

fn entry_kind(name: &str, dtype: &str) -> Result<EntryKind, Fault> {
    match dtype {
        "F32" => Ok(EntryKind::Weights(Codec::F32)),
        "F16" => Ok(EntryKind::Weights(Codec::F16)),
        "BF16" => Ok(EntryKind::Weights(Codec::Bf16)),
        "BOOL" | "U8" | "I8" | "U16" | "I16" | "U32" | "I32" | "U64" | "I64" => Ok(EntryKind::Table),
        _ => Err(Fault(format!(
            "tensor {} has the unsupported type {}; use the model's BF16, F16 or F32 checkpoint, or a GGUF",
            printable(name),
            printable(dtype)
        ))),
    }
}
