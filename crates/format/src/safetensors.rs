//! One safetensors file: a `u64` length, a JSON table of that length, and the payloads with no gaps.

use crate::{
    Checkpoint, Fault, Format, MAX_TENSORS, damaged,
    mapped::Mapped,
    reader::{Reader, within},
};
use lowbeam_codec::{Codec, printable};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::{collections::BTreeMap, path::Path};

/// The largest header or index; the format's own limit is the same.
pub(crate) const MAX_HEADER_LEN: usize = 100 << 20;
/// The longest record of one tensor, which bounds its number of dimensions.
const MAX_RECORD_LEN: usize = 4096;

#[derive(Deserialize)]
struct Record {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [usize; 2],
}

pub(crate) fn read(path: &Path, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    let file = Mapped::open_as(path, Format::HuggingFace)?;
    let mut reader = Reader(file.bytes());
    let header_len = reader.count("bytes of JSON", MAX_HEADER_LEN)?;
    let unreadable = |error: serde_json::Error| Fault::damage(format!("bad header: {}", printable(&error.to_string())));
    let mut header: BTreeMap<String, &RawValue> =
        serde_json::from_slice(reader.take(header_len)?).map_err(unreadable)?;
    header.remove("__metadata__");
    if header.len() > MAX_TENSORS || header.values().any(|record| record.get().len() > MAX_RECORD_LEN) {
        damaged!("the header has over {MAX_TENSORS} tensors, or over {MAX_RECORD_LEN} bytes for one");
    }
    let records = header.iter().map(|(name, record)| Ok((name, serde_json::from_str(record.get())?)));
    let mut records: Vec<(_, Record)> = records.collect::<Result<_, _>>().map_err(unreadable)?;
    records.sort_by_key(|(_, record)| record.data_offsets);

    let (data, mut used) = (8 + header_len..file.bytes().len(), 0);
    for (name, Record { dtype, shape, data_offsets: [start, end] }) in records {
        if start != used || end < start {
            damaged!("tensor {} does not start where the one before it ends", printable(name));
        }
        let Some(range) = within(&data, start, end - start) else {
            damaged!("tensor {} lies past the end of the file", printable(name));
        };
        used = end;
        checkpoint.add(name, codec(name, &dtype)?, shape, file.slice(range, None))?;
    }
    if used != data.len() {
        damaged!("{} bytes follow the last tensor", data.len() - used);
    }
    Ok(())
}

/// `None` is a table.
fn codec(name: &str, dtype: &str) -> Result<Option<Codec>, Fault> {
    match dtype {
        "F32" => Ok(Some(Codec::F32)),
        "F16" => Ok(Some(Codec::F16)),
        "BF16" => Ok(Some(Codec::Bf16)),
        "BOOL" | "U8" | "I8" | "U16" | "I16" | "U32" | "I32" | "U64" | "I64" => Ok(None),
        _ => Err(Fault(format!(
            "tensor {} has the unsupported type {}; use the model's BF16, F16 or F32 checkpoint, or a GGUF",
            printable(name),
            printable(dtype)
        ))),
    }
}
