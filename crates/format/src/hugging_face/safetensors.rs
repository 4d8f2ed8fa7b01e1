//! One safetensors file: a `u64` length, a JSON header of that length, and the payloads with no gaps between them.

use crate::{
    Checkpoint, EntryKind, Fault, Format, MAX_TENSORS, damaged,
    mapped::MappedFile,
    reader::{Reader, subrange},
    table_len,
};
use lowbeam_codec::{Codec, Storage, printable};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::{collections::BTreeMap, fmt, path::Path, sync::Arc};

/// The largest header or index of shards. The format's own limit is the same.
pub(super) const MAX_HEADER_LEN: usize = 100 << 20;
/// The longest JSON of one tensor, which bounds its number of dimensions.
const MAX_RECORD_LEN: usize = 4096;

/// The longest list of integers whose values are read with the header.
const MAX_INTEGERS: usize = 1024;

/// One tensor's entry in the header.
#[derive(Deserialize)]
struct HeaderEntry {
    dtype: String,
    shape: Vec<usize>,
    /// The start and the end of the payload, in bytes after the header.
    data_offsets: [usize; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dtype {
    F32,
    F16,
    Bf16,
    E4m3,
    E8m0,
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
}

/// A tensor as the file has it. Its bytes fill its shape.
#[derive(Clone)]
pub(super) struct Entry {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub storage: Arc<dyn Storage>,
}

pub(super) type Entries = BTreeMap<String, Entry>;

/// Adds the file's tensors to the checkpoint, and to `all_entries`, where quantised matrices find their parts.
pub(super) fn read(path: &Path, checkpoint: &mut Checkpoint, all_entries: &mut Entries) -> Result<(), Fault> {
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
        let (dtype, value_len) = Dtype::parse(&name, &entry.dtype)?;
        let kind = dtype.codec().map_or(EntryKind::Table, EntryKind::Weights);
        checkpoint.add(&name, kind, entry.shape.clone(), file.payload(payload.clone(), None))?;
        if payload.len() != table_len(&entry.shape, value_len) {
            damaged!("the {} bytes of tensor {} do not fit its type and shape", payload.len(), printable(&name));
        }
        if dtype == Dtype::I64 && matches!(entry.shape[..], [..=MAX_INTEGERS]) {
            let (values, _) = file.bytes()[payload.clone()].as_chunks();
            checkpoint.integers.insert(name.clone(), values.iter().copied().map(u64::from_le_bytes).collect());
        }
        if all_entries.contains_key(&name) {
            damaged!("tensor {} occurs twice", printable(&name));
        }
        all_entries.insert(name, Entry { dtype, shape: entry.shape, storage: Arc::new(file.payload(payload, None)) });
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

impl Dtype {
    /// Each type's name in a header, and the bytes of one value.
    const KNOWN: [(&str, Self, usize); 14] = [
        ("F32", Self::F32, 4),
        ("F16", Self::F16, 2),
        ("BF16", Self::Bf16, 2),
        ("F8_E4M3", Self::E4m3, 1),
        ("F8_E8M0", Self::E8m0, 1),
        ("BOOL", Self::Bool, 1),
        ("U8", Self::U8, 1),
        ("I8", Self::I8, 1),
        ("U16", Self::U16, 2),
        ("I16", Self::I16, 2),
        ("U32", Self::U32, 4),
        ("I32", Self::I32, 4),
        ("U64", Self::U64, 8),
        ("I64", Self::I64, 8),
    ];

    /// The type and the bytes of one value. `tensor` is for the message.
    fn parse(tensor: &str, name: &str) -> Result<(Self, usize), Fault> {
        let known = Self::KNOWN.into_iter().find(|&(known, ..)| known == name);
        known.map(|(_, dtype, len)| (dtype, len)).ok_or_else(|| {
            Fault(format!(
                "tensor {} has the unsupported type {}; use the model's BF16, F16 or F32 checkpoint, or a GGUF",
                printable(tensor),
                printable(name)
            ))
        })
    }

    /// The codec of the types that are weights by themselves.
    pub fn codec(self) -> Option<Codec> {
        match self {
            Self::F32 => Some(Codec::F32),
            Self::F16 => Some(Codec::F16),
            Self::Bf16 => Some(Codec::Bf16),
            _ => None,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, ..) = Self::KNOWN.into_iter().find(|(_, dtype, _)| dtype == self).expect("every type is listed");
        f.pad(name)
    }
}
