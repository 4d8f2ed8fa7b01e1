//! GGUF, versions 2 and 3.
//!
//! A file has the magic `GGUF`, a `u32` version, the `u64` numbers of tensors and of metadata keys, the metadata, a
//! tensor info for each tensor, padding to the alignment, and the payloads. All is little-endian.

mod metadata;
mod new_metadata;
mod pre_tokenizer;
mod scales;
mod tensor_info;
mod text;
mod write;

pub use new_metadata::{GgufMetadata, GgufValue};
pub use write::{GgufEntry, GgufWriter};

use crate::{
    Checkpoint, Fault, Format, InFile, MAX_TENSORS, Result, damaged, ensure, json,
    mapped::MappedFile,
    reader::{Reader, subrange},
    shards::{self, ShardPosition},
};
use lowbeam_codec::printable;
use metadata::{MAX_KEYS, Metadata};
use serde_json::Value;
use std::path::Path;
use tensor_info::{TensorInfo, recognise_old_q2_0};

const MAGIC_LEN: usize = 4;
/// The alignment of the payloads where the metadata gives none.
const DEFAULT_ALIGNMENT: u64 = 32;

/// Opens the model that a GGUF file is all or part of.
pub(crate) fn open(path: &Path) -> Result<Checkpoint> {
    let position = read_position(path).in_file(path)?;
    let paths = shards::all_paths(path, position)?;
    let mut checkpoint = Checkpoint::empty(Format::Gguf, paths.clone());
    for (position, path) in shards::with_positions(&paths) {
        read_shard(path, position, &mut checkpoint).in_file(path)?;
    }
    let found = checkpoint.entry_count() as u64;
    if paths.len() > 1
        && let Some(listed) = checkpoint.config["split.tensors.count"].as_u64()
        && listed != found
    {
        let message = format!("the parts hold {found} tensors, not {listed}; download them all again");
        return Err(Fault(message).in_file(path));
    }
    scales::fold_into_weights(&mut checkpoint).in_file(path)?;
    Ok(checkpoint)
}

/// Whether the start of a GGUF file goes as far as the end of its tensor infos, or as far as a fault in them.
pub(crate) fn has_whole_header(start: &[u8]) -> bool {
    let read = Header::read(start).and_then(|header| {
        let mut reader = header.tensor_infos;
        (0..header.tensor_count).try_for_each(|_| TensorInfo::read(&mut reader).map(drop))
    });
    !read.is_err_and(|fault| Reader::ran_out(&fault))
}

fn read_position(path: &Path) -> Result<ShardPosition, Fault> {
    let file = MappedFile::open_as(path, Format::Gguf)?;
    Header::read(file.bytes())?.position()
}

/// Adds a shard's tensors to the checkpoint. All else comes from the first shard.
fn read_shard(path: &Path, position: ShardPosition, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    let file = MappedFile::open_as(path, Format::Gguf)?;
    let header = Header::read(file.bytes())?;
    header.position()?.check_is(position)?;
    let data_start = header.read_tensors(&file, checkpoint)?;
    if position.is_first() {
        checkpoint.text = text::read(&header.metadata)?;
        checkpoint.config = header.metadata.config;
    }
    file.release(0..data_start);
    Ok(())
}

/// A file, read as far as the end of its metadata.
struct Header<'a> {
    metadata: Metadata<'a>,
    key_count: usize,
    /// This stands at the first key.
    entries: Reader<'a>,
    tensor_count: usize,
    /// This stands at the first tensor info.
    tensor_infos: Reader<'a>,
}

impl<'a> Header<'a> {
    fn read(file: &'a [u8]) -> Result<Self, Fault> {
        let mut reader = Reader::new(&file[MAGIC_LEN..]);
        let version = reader.u32()?;
        ensure!(!matches!(version.swap_bytes(), 1..=3), "this GGUF is big-endian; get the usual little-endian file");
        ensure!(matches!(version, 2 | 3), "GGUF version {version} is not supported; get a file of version 2 or 3");
        let tensor_count = reader.count("tensors", MAX_TENSORS)?;
        let key_count = reader.count("keys", MAX_KEYS)?;
        let entries = reader;
        let metadata = Metadata::read(&mut reader, key_count)?;
        Ok(Header { metadata, key_count, entries, tensor_count, tensor_infos: reader })
    }

    fn whole_number(&self, key: &str) -> Result<Option<u64>, Fault> {
        json::field(&self.metadata.config, key, "a whole number", Value::as_u64)
    }

    fn position(&self) -> Result<ShardPosition, Fault> {
        match self.whole_number("split.count")? {
            // A file that was merged from shards has a count of 0.
            None | Some(0 | 1) => Ok(ShardPosition::ONLY),
            Some(count) => {
                let index = self.whole_number("split.no")?.unwrap_or(0);
                Ok(ShardPosition { number: index.saturating_add(1), count })
            }
        }
    }

    fn alignment(&self) -> Result<usize, Fault> {
        let stated = self.whole_number("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        // The specification allows any multiple of 8, and llama.cpp any power of two.
        match u32::try_from(stated) {
            Ok(alignment) if (alignment > 0 && alignment.is_multiple_of(8)) || alignment.is_power_of_two() => {
                Ok(alignment as usize)
            }
            _ => damaged!("the alignment {stated} is no 32-bit multiple of 8 or power of two"),
        }
    }

    /// Adds the file's tensors to the checkpoint, and returns the offset at which their payloads start.
    fn read_tensors(&self, file: &MappedFile, checkpoint: &mut Checkpoint) -> Result<usize, Fault> {
        let mut reader = self.tensor_infos;
        // The count is untrusted, so no room is reserved for it.
        let mut infos = Vec::new();
        for _ in 0..self.tensor_count {
            infos.push(TensorInfo::read(&mut reader)?);
        }
        infos.sort_by_key(|info| (info.offset, info.len));

        let alignment = self.alignment()?;
        let file_len = file.bytes().len();
        let data = (file_len - reader.unread_len()).next_multiple_of(alignment)..file_len;
        recognise_old_q2_0(&mut infos, alignment, data.len());
        let mut expected_offset = 0;
        for TensorInfo { name, kind, shape, offset, len } in infos {
            let Some(payload) = subrange(&data, offset, len) else {
                damaged!("tensor {} lies past the end of the file", printable(name));
            };
            // Without hashes, a gap or an overlap is the only sign of a wrong offset, shape or type.
            if offset != expected_offset {
                damaged!("tensor {} does not start where the one before it ends", printable(name));
            }
            expected_offset = (offset + len).next_multiple_of(alignment);
            checkpoint.add(name, kind, shape, file.payload(payload, None))?;
        }
        Ok(data.start)
    }
}
