//! Writes a GGUF file of version 3.
//!
//! The length of the header does not depend on the tensors' types. So the payloads go behind the room for it in the
//! order in which they come, and the header is written last.

use super::{
    DEFAULT_ALIGNMENT,
    new_metadata::{GgufMetadata, GgufValue, string_bytes},
    tensor_info::ggml_type,
};
use crate::{
    Checkpoint, Fault, InFile, PartialFile, Result, ensure,
    partial::{create_partial_file, unwritable},
};
use lowbeam_codec::{Codec, Tensor};
use std::{
    collections::HashMap,
    io::{Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

const VERSION: u32 = 3;
const FILE_TYPE_KEY: &str = "general.file_type";

/// One tensor of the file. It comes as one part, or as several with the same number of rows, such as its experts.
#[derive(Clone)]
pub struct GgufEntry {
    pub name: String,
    /// The dimensions with the outermost first.
    pub shape: Vec<usize>,
    /// The names under which its parts are added, in the order of their rows.
    pub parts: Vec<String>,
}

pub struct GgufWriter {
    file: PartialFile,
    path: PathBuf,
    metadata: GgufMetadata,
    entries: Vec<GgufEntry>,
    /// For each part that is still to come, the index of its entry and its index there.
    missing_parts: HashMap<String, (usize, usize)>,
    /// This has an item for each entry, from when its first part has come.
    places: Vec<Option<Place>>,
    data_start: u64,
    data_len: u64,
}

#[derive(Clone, Copy)]
struct Place {
    codec: Codec,
    ggml_type: u32,
    /// This counts from the first payload.
    offset: u64,
}

impl GgufWriter {
    /// The bytes that a payload of this length adds to a file.
    pub fn room(payload_len: usize) -> u64 {
        (payload_len as u64).next_multiple_of(DEFAULT_ALIGNMENT)
    }

    /// Starts a file. Any keys about an older file's shards and alignment are left out.
    pub fn create(path: &Path, mut metadata: GgufMetadata, file_type: u32, entries: &[GgufEntry]) -> Result<Self> {
        metadata.remove_under("split.");
        metadata.remove_under("general.alignment");
        metadata.set(FILE_TYPE_KEY, GgufValue::U32(file_type));
        let infos_len: usize = entries.iter().map(|entry| entry.info(0, 0).len()).sum();

        let mut missing_parts = HashMap::new();
        for (entry_index, entry) in entries.iter().enumerate() {
            for (part_index, part) in entry.parts.iter().enumerate() {
                missing_parts.insert(part.clone(), (entry_index, part_index));
            }
        }
        Ok(Self {
            file: create_partial_file(path).in_file(path)?,
            path: path.into(),
            data_start: Self::room(header_start(&metadata, entries.len()).len() + infos_len),
            data_len: 0,
            metadata,
            places: vec![None; entries.len()],
            entries: entries.into(),
            missing_parts,
        })
    }

    /// Where the file lies until it is finished.
    pub fn temporary_path(&self) -> &Path {
        self.file.temporary_path()
    }

    /// The bytes that the file would have with no further entry.
    pub fn size(&self) -> u64 {
        self.data_start + self.data_len
    }

    /// Changes the file type, which is llama.cpp's `llama_ftype` and only informs.
    pub fn set_file_type(&mut self, file_type: u32) {
        self.metadata.set(FILE_TYPE_KEY, GgufValue::U32(file_type));
    }

    /// Writes a part. All parts of an entry must have one codec.
    pub fn add(&mut self, part: &Tensor) -> Result<()> {
        self.write_part(part).in_file(&self.path)
    }

    fn write_part(&mut self, part: &Tensor) -> Result<(), Fault> {
        let codec = part.codec();
        let Some(ggml_type) = ggml_type(codec).filter(|_| part.input_transform().is_none()) else {
            return Err(Fault(format!("GGUF cannot hold the tensor {part:?}")));
        };
        let Some((entry_index, part_index)) = self.missing_parts.remove(part.name()) else {
            return Err(Fault(format!("the file has no place for the tensor {part:?}")));
        };
        let entry = &self.entries[entry_index];
        let mut payload = part.to_bytes()?;
        let part_len = payload.len();
        let entry_len = part_len * entry.parts.len();
        let place = *self.places[entry_index].get_or_insert_with(|| {
            let offset = self.data_len;
            self.data_len += Self::room(entry_len);
            Place { codec, ggml_type, offset }
        });
        let fits = place.codec == codec && codec.payload_len(&entry.shape)? == Some(entry_len);
        ensure!(fits, "the tensor {part:?} does not fit its place in {}", entry.name);
        if part_index + 1 == entry.parts.len() {
            payload.resize(part_len + Self::room(entry_len) as usize - entry_len, 0);
        }
        self.write_at(self.data_start + place.offset + (part_index * part_len) as u64, &payload)
    }

    /// Writes the header, opens the file and has it checked. Only then does it get its name. Returns its size.
    pub fn finish_checked(mut self, check: impl FnOnce(&Checkpoint) -> Result<()>) -> Result<u64> {
        self.write_header().in_file(&self.path)?;
        check(&Checkpoint::open(self.file.temporary_path())?)?;
        let size = self.size();
        self.file.finish().map_err(unwritable).in_file(&self.path)?;
        Ok(size)
    }

    fn write_header(&mut self) -> Result<(), Fault> {
        if let Some(part) = self.missing_parts.keys().min() {
            return Err(Fault(format!("the tensor {part} was not written")));
        }
        // llama.cpp wants the tensors listed in the order of their payloads.
        let mut placed: Vec<(&Place, &GgufEntry)> = self.places.iter().flatten().zip(&self.entries).collect();
        placed.sort_by_key(|(place, _)| place.offset);
        let mut header = header_start(&self.metadata, self.entries.len());
        for (place, entry) in placed {
            header.extend(entry.info(place.ggml_type, place.offset));
        }
        header.resize(self.data_start as usize, 0);
        self.write_at(0, &header)
    }

    fn write_at(&mut self, position: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.file.seek(SeekFrom::Start(position)).and_then(|_| self.file.write_all(bytes)).map_err(unwritable)
    }
}

/// The header as far as the end of the metadata.
fn header_start(metadata: &GgufMetadata, tensor_count: usize) -> Vec<u8> {
    let mut start = b"GGUF".to_vec();
    start.extend(VERSION.to_le_bytes());
    start.extend((tensor_count as u64).to_le_bytes());
    start.extend((metadata.key_count() as u64).to_le_bytes());
    start.extend(metadata.to_bytes());
    start
}

impl GgufEntry {
    /// The bytes of its tensor info.
    fn info(&self, ggml_type: u32, offset: u64) -> Vec<u8> {
        let mut bytes = string_bytes(&self.name);
        bytes.extend((self.shape.len() as u32).to_le_bytes());
        bytes.extend(self.shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        bytes.extend(ggml_type.to_le_bytes());
        bytes.extend(offset.to_le_bytes());
        bytes
    }
}
