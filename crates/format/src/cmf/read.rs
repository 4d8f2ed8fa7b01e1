//! Reads a CMF file, or a set of shards, into a checkpoint.

use super::{MAGIC, MAX_DIMENSIONS, PAGE_LEN, PAYLOAD_ALIGNMENT, VERSION, dtypes, features, is_standalone_skill, text};
use crate::{
    Checkpoint, EntryKind, Fault, Format, InFile, MAX_TENSORS, Result, Vocabulary, damaged, ensure, hash64,
    json::{self, MAX_CONFIG_LEN, MAX_TOKENIZER_LEN},
    mapped::MappedFile,
    reader::{Reader, subrange},
    shards::{self, ShardPosition},
    table_len,
};
use lowbeam_codec::{Codec, Tensor, printable};
use serde_json::Value;
use std::{ops::Range, path::Path};

/// Tensors may share bytes, but together they may claim at most this many times the tensor data.
const MAX_SHARING: usize = 4;

/// Where the envelope has the offset and the length of the header, the directory and the tokenizer.
const HEADER_SECTION_FIELDS: [usize; 3] = [16, 32, 80];

/// Whether a file has its tensors' bytes, or zeros in their place.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Payloads {
    Present,
    Absent,
}

/// The sections that opening a file reads, if `start` holds its envelope. They are not checked.
pub(crate) fn header_ranges(start: &[u8]) -> Option<Vec<Range<u64>>> {
    let section = |field: usize| {
        let mut reader = Reader::new(start.get(field..)?);
        let offset = reader.u64().ok()?;
        Some(offset..offset.saturating_add(reader.u64().ok()?))
    };
    HEADER_SECTION_FIELDS.into_iter().map(section).collect()
}

/// Opens the model that a CMF file is all or part of.
pub(crate) fn open(path: &Path, payloads: Payloads) -> Result<Checkpoint> {
    let position = Shard::open(path).in_file(path)?.position;
    let paths = shards::all_paths(path, position)?;
    let mut checkpoint = Checkpoint::empty(Format::Cmf, paths.clone());
    for (position, path) in shards::with_positions(&paths) {
        read_shard(path, position, payloads, &mut checkpoint).in_file(path)?;
    }
    Ok(checkpoint)
}

/// Adds a shard's tensors to the checkpoint. All else comes from the first shard.
fn read_shard(
    path: &Path,
    position: ShardPosition,
    payloads: Payloads,
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    let shard = Shard::open(path)?;
    shard.position.check_is(position)?;
    shard.read_directory(payloads, checkpoint)?;
    if position.is_first() {
        checkpoint.text = text::read(&shard.header)?;
        checkpoint.text.vocabulary = shard.read_tokenizer()?;
        checkpoint.lineage.directory_hash = hash64(shard.directory());
        checkpoint.config = shard.header;
    }
    Ok(())
}

/// A file's first 128 bytes. The sections are ranges of bytes that are known to lie in the file.
struct Envelope {
    features: u32,
    header: Range<usize>,
    directory: Range<usize>,
    data: Range<usize>,
    tokenizer: Range<usize>,
}

impl Envelope {
    /// Also checks the header and the directory against their hashes.
    fn read(file: &[u8]) -> Result<Self, Fault> {
        let mut reader = Reader::new(&file[MAGIC.len()..]);
        let version = reader.u32()?;
        let _flags = reader.u32()?;
        let features = reader.u32()?;
        ensure!(version == VERSION, "CMF version {version} is not supported; convert the model to version {VERSION}");
        features::check_supported(features)?;

        let mut section = |name: &str| {
            let offset = reader.size()?;
            let len = reader.size()?;
            subrange(&(0..file.len()), offset, len)
                .ok_or_else(|| Fault::damage(format!("the {name} lies past the end of the file")))
        };
        let header = section("header")?;
        let directory = section("directory")?;
        let data = section("tensor data")?;
        let masks = section("mask section")?;
        let tokenizer = section("tokenizer")?;
        let _sparse_index = section("sparse index")?;
        if !masks.is_empty() {
            features::check_supported(features::TASK_MASKS)?;
        }
        if !data.start.is_multiple_of(PAGE_LEN) {
            damaged!("the tensor data is misaligned");
        }
        json::check_len("the header", header.len() as u64, MAX_CONFIG_LEN)?;
        check_hash("header", &file[header.clone()], reader.u64()?)?;
        check_hash("directory", &file[directory.clone()], reader.u64()?)?;
        Ok(Envelope { features, header, directory, data, tokenizer })
    }
}

/// One file of a model, with its header parsed.
struct Shard {
    file: MappedFile,
    envelope: Envelope,
    header: Value,
    position: ShardPosition,
}

impl Shard {
    fn open(path: &Path) -> Result<Self, Fault> {
        let file = MappedFile::open_as(path, Format::Cmf)?;
        let envelope = Envelope::read(file.bytes())?;
        let header_text = json::utf8_text("the header", file.bytes()[envelope.header.clone()].into())?;
        let header = json::parse_object(&header_text)?;
        if header["version"] != VERSION || !header["arch"].is_object() {
            damaged!("the header lacks `version` {VERSION} or `arch`");
        }
        if envelope.features & (features::HADAMARD_BASIS | features::AFFINE_Q2TP) != features::of_basis(&header) {
            damaged!("its feature bits and its header disagree on the basis of the weights");
        }
        if envelope.features & features::SKILL_FILE != 0 && !is_standalone_skill(&header) {
            damaged!("the file is marked as a skill but names no base");
        }
        let position = json::field(&header, "shard", "an object with `no` and `count`", |shard| {
            Some(ShardPosition { number: shard["no"].as_u64()?, count: shard["count"].as_u64()? })
        })?;
        Ok(Shard { file, envelope, header, position: position.unwrap_or(ShardPosition::ONLY) })
    }

    fn directory(&self) -> &[u8] {
        &self.file.bytes()[self.envelope.directory.clone()]
    }

    /// Adds every tensor to the checkpoint. A payload's hash is checked only when that tensor is loaded.
    fn read_directory(&self, payloads: Payloads, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
        let directory = self.directory();
        let data = &self.envelope.data;
        let mut reader = Reader::new(directory);
        let tensor_count = reader.count("tensors", MAX_TENSORS)?;
        let name_pool = reader.size()?..directory.len();
        let mut unclaimed_bytes = data.len().saturating_mul(MAX_SHARING);
        for _ in 0..tensor_count {
            let record = Record::read(&mut reader, directory, &name_pool)?;
            let is_aligned = record.offset.is_multiple_of(PAYLOAD_ALIGNMENT);
            let Some(payload) = subrange(data, record.offset, record.len).filter(|_| is_aligned) else {
                damaged!("tensor {} is misaligned or lies outside the tensor data", printable(record.name));
            };
            if record.len > unclaimed_bytes {
                damaged!("the tensors claim over {MAX_SHARING} times the bytes that there are");
            }
            unclaimed_bytes -= record.len;

            let (kind, shape) = record.kind_and_shape()?;
            checkpoint.lineage.add_tensor(record.name, record.hash);
            if payloads == Payloads::Absent
                && let (EntryKind::Weights(codec), &[rows, columns]) = (kind, &shape[..])
                && matches!(codec.payload_len(&shape), Ok(None))
            {
                // A codec of variable length has tables in its payload, which zeros would not pass for.
                let stand_in = Tensor::random(record.name, codec, rows, columns, 0).map_err(Fault::damage)?;
                checkpoint.tensors.insert(record.name.into(), stand_in);
                continue;
            }
            let hash = (payloads == Payloads::Present).then_some(record.hash);
            checkpoint.add(record.name, kind, shape, self.file.payload(payload, hash))?;
        }
        Ok(())
    }

    /// Copies the embedded `tokenizer.json`, if there is one, out of the file.
    fn read_tokenizer(&self) -> Result<Option<Vocabulary>, Fault> {
        let section = &self.envelope.tokenizer;
        if section.is_empty() {
            return Ok(None);
        }
        let bytes = &self.file.bytes()[section.clone()];
        json::check_len("the tokenizer", bytes.len() as u64, MAX_TOKENIZER_LEN)?;
        let parse_hash = |hash: &Value| u64::from_str_radix(hash.as_str()?, 16).ok();
        if let Some(hash) = json::field(&self.header["section_hashes"], "vocab", "a hexadecimal hash", parse_hash)? {
            check_hash("tokenizer", bytes, hash)?;
        }
        let tokenizer = json::utf8_text("the tokenizer", bytes.into())?;
        self.file.release(section.clone());
        Ok(Some(Vocabulary::Json(tokenizer)))
    }
}

/// One tensor's entry in the directory. Only its name has been checked.
struct Record<'a> {
    name: &'a str,
    dtype: u8,
    dimension_count: usize,
    dimensions: [usize; MAX_DIMENSIONS],
    /// Where the payload starts, in bytes from the start of the tensor data.
    offset: usize,
    len: usize,
    hash: u64,
}

impl<'a> Record<'a> {
    fn read(reader: &mut Reader, directory: &'a [u8], name_pool: &Range<usize>) -> Result<Self, Fault> {
        let name_offset = reader.u32()? as usize;
        let name_len = usize::from(u16::from_le_bytes(reader.array()?));
        let name_range = subrange(name_pool, name_offset, name_len);
        let Some(name) = name_range.and_then(|range| str::from_utf8(&directory[range]).ok()) else {
            damaged!("a tensor's name lies outside the directory or is not UTF-8");
        };
        let [dtype, dimension_count] = reader.array()?;
        let mut dimensions = [0; MAX_DIMENSIONS];
        for dimension in &mut dimensions {
            *dimension = reader.u32()? as usize;
        }
        let offset = reader.size()?;
        let len = reader.size()?;
        let hash = reader.u64()?;
        Ok(Record { name, dtype, dimension_count: dimension_count.into(), dimensions, offset, len, hash })
    }

    /// Checks that the dtype is known, and that it allows the shape.
    fn kind_and_shape(&self) -> Result<(EntryKind, Vec<usize>), Fault> {
        let Self { name, dtype, dimension_count, .. } = *self;
        let codec = dtypes::codec(dtype);
        let integer_len = dtypes::integer_len(dtype);
        ensure!(
            codec.is_some() || integer_len.is_some(),
            "tensor {} has the unknown CMF dtype {dtype}; use a q4tp or q8_2f file",
            printable(name)
        );
        // q4_block quantises the flattened tensor. All other quantised codecs go by rows.
        let must_be_matrix = codec.is_some_and(|codec| !codec.is_float() && codec != Codec::Q4Block);
        if dimension_count > MAX_DIMENSIONS || (must_be_matrix && dimension_count != 2) {
            damaged!("tensor {} has {dimension_count} dimensions", printable(name));
        }
        let shape = self.dimensions[..dimension_count].to_vec();
        if integer_len.is_some_and(|element_len| table_len(&shape, element_len) != self.len) {
            damaged!("table {} has the wrong length", printable(name));
        }
        Ok((codec.map_or(EntryKind::Table, EntryKind::Weights), shape))
    }
}

/// In the format, a hash of 0 means that none was recorded.
fn check_hash(section: &str, bytes: &[u8], recorded: u64) -> Result<(), Fault> {
    if recorded != 0 && recorded != hash64(bytes) {
        damaged!("the {section} does not match its hash");
    }
    Ok(())
}
