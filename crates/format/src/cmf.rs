//! CMF v2: a 128-byte envelope that locates a JSON header, a directory, the payloads and a tokenizer.
//!
//! Sections may lie in any order and may overlap, as they do in a file that has been appended to.

use crate::{
    Checkpoint, Fault, Format, InFile, MAX_TENSORS, Result, SamplingDefaults, TextAssets, Vocabulary, damaged, ensure,
    hash64,
    json::{self, MAX_CONFIG_LEN, MAX_TOKENIZER_LEN},
    mapped::Mapped,
    parts::{self, Place},
    reader::{Reader, within},
};
use lowbeam_codec::{Codec, printable};
use serde::Deserialize;
use serde_json::Value;
use std::{ops::Range, path::Path};

const MASKS: u32 = 1 << 1;
pub(crate) const SKILL_FILE: u32 = 1 << 6;
/// Only lowbeam can read the file. Other readers do not know this bit, and so refuse the file.
pub(crate) const LOWBEAM_ONLY: u32 = 1 << 31;
/// The tensor directory, the two-field codecs, standalone skills, and lowbeam's extensions.
const KNOWN_FEATURES: u32 = 1 | (1 << 2) | SKILL_FILE | LOWBEAM_ONLY;

/// The key in the header's `arch` that holds the source model's configuration, where CMF's own keys cannot describe the
/// model. A file with this key is marked as one that only lowbeam can read.
pub const SOURCE_CONFIG_KEY: &str = "source_config";

/// Tensors may share bytes, but together they may claim at most this many times the data section.
const MAX_SHARING: usize = 4;

pub(crate) fn open(path: &Path) -> Result<Checkpoint> {
    let place = Shard::read(path).in_file(path)?.place;
    let paths = parts::siblings(path, place)?;
    let mut checkpoint = Checkpoint::new(Format::Cmf, paths.clone());
    for (i, path) in paths.iter().enumerate() {
        let mut read = || {
            let shard = Shard::read(path)?;
            shard.place.check(i, paths.len())?;
            shard.read_directory(&mut checkpoint)?;
            if i == 0 {
                checkpoint.text = shard.text()?;
                checkpoint.lineage.directory = hash64(&shard.file.bytes()[shard.directory.clone()]);
                checkpoint.config = shard.header;
            }
            Ok::<_, Fault>(())
        };
        read().in_file(path)?;
    }
    Ok(checkpoint)
}

/// Whether a header is that of a standalone skill.
pub(crate) fn names_a_base(header: &Value) -> bool {
    header["skills"].as_array().is_some_and(|skills| skills.iter().any(|skill| !skill["base_dir_hash"].is_null()))
}

struct Shard {
    file: Mapped,
    header: Value,
    place: Place,
    directory: Range<usize>,
    data: Range<usize>,
    vocab: Range<usize>,
}

impl Shard {
    fn read(path: &Path) -> Result<Self, Fault> {
        let file = Mapped::open_as(path, Format::Cmf)?;
        let bytes = file.bytes();
        let mut envelope = Reader(&bytes[4..]);
        let (version, _flags, features) = (envelope.u32()?, envelope.u32()?, envelope.u32()?);
        ensure!(version == 2, "CMF version {version} is not supported; convert the model to version 2");
        check_features(features)?;
        let mut section = |name: &str| {
            within(&(0..bytes.len()), envelope.size()?, envelope.size()?)
                .ok_or_else(|| Fault::damage(format!("the {name} lies past the end of the file")))
        };
        let (header, directory, data) = (section("header")?, section("directory")?, section("tensor data")?);
        let (masks, vocab, _index) = (section("mask section")?, section("tokenizer")?, section("sparse index")?);
        check_features(if masks.is_empty() { 0 } else { MASKS })?;
        if !data.start.is_multiple_of(4096) {
            damaged!("the tensor data is misaligned");
        }
        json::check_len("the header", header.len() as u64, MAX_CONFIG_LEN)?;
        check_hash("header", &bytes[header.clone()], envelope.u64()?)?;
        check_hash("directory", &bytes[directory.clone()], envelope.u64()?)?;

        let header = json::object(&json::text("the header", bytes[header].into())?)?;
        if header["version"] != 2 || !header["arch"].is_object() {
            damaged!("the header lacks `version` 2 or `arch`");
        }
        if features & SKILL_FILE != 0 && !names_a_base(&header) {
            damaged!("the file is marked as a skill but names no base");
        }
        let place = json::field(&header, "shard", "an object with `no` and `count`", |shard| {
            Some(Place { no: shard["no"].as_u64()?, count: shard["count"].as_u64()? })
        })?;
        Ok(Shard { file, header, place: place.unwrap_or(Place::ALONE), directory, data, vocab })
    }

    fn read_directory(&self, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
        let section = &self.file.bytes()[self.directory.clone()];
        let mut reader = Reader(section);
        let (count, pool) = (reader.count("tensors", MAX_TENSORS)?, reader.size()?);
        let mut budget = self.data.len().saturating_mul(MAX_SHARING);
        for _ in 0..count {
            let (name_start, name_len) = (reader.u32()? as usize, u16::from_le_bytes(reader.array()?));
            let name = within(&(pool..section.len()), name_start, name_len.into());
            let Some(name) = name.and_then(|name| str::from_utf8(&section[name]).ok()) else {
                damaged!("a tensor's name lies outside the directory or is not UTF-8");
            };
            let [dtype, dimensions] = reader.array()?;
            let mut shape = (0..6).map(|_| Ok(reader.u32()? as usize)).collect::<Result<Vec<_>, Fault>>()?;
            let (offset, len, hash) = (reader.size()?, reader.size()?, reader.u64()?);
            let Some(range) = within(&self.data, offset, len).filter(|_| offset.is_multiple_of(64)) else {
                damaged!("tensor {} is misaligned or lies outside the tensor data", printable(name));
            };
            let Some(left) = budget.checked_sub(len) else {
                damaged!("the tensors claim over {MAX_SHARING} times the bytes that there are");
            };
            budget = left;

            let codec = codec(name, dtype)?;
            let any_shape = codec.is_none_or(|codec| codec.is_float() || codec == Codec::Q4Block);
            if dimensions > 6 || (dimensions != 2 && !any_shape) {
                damaged!("tensor {} has {dimensions} dimensions", printable(name));
            }
            shape.truncate(dimensions.into());
            if table_width(dtype)
                .is_some_and(|width| shape.iter().fold(width, |n, &side| n.saturating_mul(side)) != len)
            {
                damaged!("table {} has the wrong length", printable(name));
            }
            checkpoint.lineage.note(name, hash);
            checkpoint.add(name, codec, shape, self.file.slice(range, Some(hash)))?;
        }
        Ok(())
    }

    fn text(&self) -> Result<TextAssets, Fault> {
        let config = &self.header["tokenizer_config"];
        let mut text = TextAssets {
            chat_template: json::field(config, "chat_template", "text", Value::as_str)?.map(str::to_owned),
            bos_id: json::token_id(config, "bos_token_id")?,
            pad_id: json::token_id(config, "pad_token_id")?,
            sampling: SamplingDefaults::read(&self.header["provenance"]["sampling"], str::to_owned)?,
            ..TextAssets::default()
        };
        text.add_eos(config, "eos_token_ids")?;
        // The format has no field for this; its own runtime goes by the name.
        let gemma = self.header["arch"]["arch_name"].as_str().is_some_and(|name| name.contains("gemma"));
        text.add_bos = (gemma && text.bos_id.is_some()).then_some(true);
        if let own @ Value::Object(_) = &config["lowbeam"] {
            let texts = |key| json::field(own, key, "texts by name", |texts| Deserialize::deserialize(texts).ok());
            text.add_bos = json::field(own, "add_bos", "true or false", Value::as_bool)?;
            text.special_tokens = texts("special_tokens")?.unwrap_or_default();
            text.named_templates = texts("named_templates")?.unwrap_or_default();
            text.tokenizer_config = own["transformers"].clone();
        }
        if !self.vocab.is_empty() {
            let bytes = &self.file.bytes()[self.vocab.clone()];
            json::check_len("the tokenizer", bytes.len() as u64, MAX_TOKENIZER_LEN)?;
            let hex = |hash: &Value| u64::from_str_radix(hash.as_str()?, 16).ok();
            let recorded = json::field(&self.header["section_hashes"], "vocab", "a hexadecimal hash", hex)?;
            check_hash("tokenizer", bytes, recorded.unwrap_or(0))?;
            text.vocabulary = Some(Vocabulary::Json(json::text("the tokenizer", bytes.into())?));
            self.file.release(self.vocab.clone());
        }
        Ok(text)
    }
}

/// A hash of 0 means that none was recorded.
fn check_hash(section: &str, bytes: &[u8], recorded: u64) -> Result<(), Fault> {
    if recorded != 0 && recorded != hash64(bytes) {
        damaged!("the {section} does not match its hash");
    }
    Ok(())
}

fn check_features(features: u32) -> Result<(), Fault> {
    let bit = (features & !KNOWN_FEATURES).trailing_zeros();
    let feature = match bit {
        u32::BITS => return Ok(()),
        1 | 3 | 5 => "task masks",
        4 => "hot packs",
        7 | 8 => "weights in a rotated basis",
        9 => "second-generation skills",
        10 => "automatic skill routing",
        11 => "a decision classifier",
        12 => "constant-memory attention",
        13 => "a genome",
        15 => "block diffusion",
        _ => "an unknown feature",
    };
    Err(Fault(format!(
        "this file needs {feature} (CMF feature bit {bit}), which lowbeam lacks; use a plain conversion"
    )))
}

fn table_width(dtype: u8) -> Option<usize> {
    [(6, 1), (17, 4), (18, 8)].into_iter().find_map(|(id, width)| (id == dtype).then_some(width))
}

/// The dtype id of each codec. Ids from 200 are reserved for lowbeam's own codecs, of which there are none yet; a file
/// that uses one must set [`LOWBEAM_ONLY`].
pub(crate) const DTYPES: &[(u8, Codec)] = &[
    (0, Codec::F32),
    (1, Codec::F16),
    (2, Codec::Bf16),
    (3, Codec::Q8Row),
    (4, Codec::Q4Block),
    (8, Codec::Vbit),
    (9, Codec::Q8TwoField),
    (10, Codec::VbitRo),
    (11, Codec::Q4Tiled),
    (12, Codec::Q1),
    (13, Codec::Q1s),
    (14, Codec::Q1t),
    (15, Codec::Q4tp),
    (16, Codec::Q2tp),
    (19, Codec::Blr),
    (20, Codec::Q1g),
    (21, Codec::Mxfp4),
];

/// `None` is a table.
fn codec(name: &str, dtype: u8) -> Result<Option<Codec>, Fault> {
    let codec = DTYPES.iter().find_map(|&(id, codec)| (id == dtype).then_some(codec));
    let known = codec.is_some() || table_width(dtype).is_some();
    ensure!(known, "tensor {} has the unknown CMF dtype {dtype}; use a q4tp or q8_2f file", printable(name));
    Ok(codec)
}
