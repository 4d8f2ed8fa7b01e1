//! GGUF v2 and v3: metadata, a list of tensors, padding, and the payloads.

mod metadata;
mod text;

use crate::{
    Checkpoint, Fault, Format, InFile, MAX_NAME_LEN, MAX_TENSORS, Result, damaged, ensure, json,
    mapped::Mapped,
    parts::{self, Place},
    reader::{Reader, within},
};
use lowbeam_codec::{Codec, printable};
use metadata::{MAX_KEYS, Metadata};
use serde_json::Value;
use std::path::Path;

pub(crate) fn open(path: &Path) -> Result<Checkpoint> {
    let place = Mapped::open_as(path, Format::Gguf).and_then(|file| Header::read(&file)?.place()).in_file(path)?;
    let paths = parts::siblings(path, place)?;
    let mut checkpoint = Checkpoint::new(Format::Gguf, paths.clone());
    for (i, path) in paths.iter().enumerate() {
        let mut read = || {
            let file = Mapped::open_as(path, Format::Gguf)?;
            let header = Header::read(&file)?;
            header.place()?.check(i, paths.len())?;
            let data_start = header.read_tensors(&file, &mut checkpoint)?;
            if i == 0 {
                checkpoint.text = text::read(&header.metadata)?;
                checkpoint.config = header.metadata.config;
            }
            file.release(0..data_start);
            Ok::<_, Fault>(())
        };
        read().in_file(path)?;
    }
    let (found, listed) = (checkpoint.entries(), checkpoint.config["split.tensors.count"].as_u64());
    if let Some(listed) = listed.filter(|&listed| paths.len() > 1 && listed != found as u64) {
        return Err(Fault(format!("the parts hold {found} tensors, not {listed}; download them all again")).at(path));
    }
    Ok(checkpoint)
}

struct Header<'a> {
    metadata: Metadata<'a>,
    tensor_count: usize,
    /// At the list of tensors.
    reader: Reader<'a>,
}

impl<'a> Header<'a> {
    fn read(file: &'a Mapped) -> Result<Self, Fault> {
        let mut reader = Reader(&file.bytes()[4..]);
        let version = reader.u32()?;
        ensure!(!matches!(version.swap_bytes(), 1..=3), "this GGUF is big-endian; get the usual little-endian file");
        ensure!(matches!(version, 2 | 3), "GGUF version {version} is not supported; get a file of version 2 or 3");
        let (tensor_count, key_count) = (reader.count("tensors", MAX_TENSORS)?, reader.count("keys", MAX_KEYS)?);
        Ok(Header { metadata: Metadata::read(&mut reader, key_count)?, tensor_count, reader })
    }

    fn number(&self, key: &str) -> Result<Option<u64>, Fault> {
        json::field(&self.metadata.config, key, "a whole number", Value::as_u64)
    }

    fn place(&self) -> Result<Place, Fault> {
        // A file merged from parts has a count of 0.
        Ok(match self.number("split.count")? {
            None | Some(0 | 1) => Place::ALONE,
            Some(count) => Place { no: self.number("split.no")?.unwrap_or(0).saturating_add(1), count },
        })
    }

    /// Returns where the payloads start.
    fn read_tensors(&self, file: &Mapped, checkpoint: &mut Checkpoint) -> Result<usize, Fault> {
        let mut reader = self.reader;
        let mut records = (0..self.tensor_count).map(|_| Record::read(&mut reader)).collect::<Result<Vec<_>, _>>()?;
        let alignment = self.number("general.alignment")?.unwrap_or(32);
        // The specification allows the one, and llama.cpp the other.
        let is_valid = |n: &u32| *n > 0 && n.is_multiple_of(8) || n.is_power_of_two();
        let Some(alignment) = u32::try_from(alignment).ok().filter(is_valid).map(|n| n as usize) else {
            damaged!("the alignment {alignment} is no 32-bit multiple of 8 or power of two");
        };
        let file_len = file.bytes().len();
        let data = (file_len - reader.0.len()).next_multiple_of(alignment)..file_len;
        records.sort_by_key(|record| (record.offset, record.len));
        let mut used = 0;
        for Record { name, codec, shape, offset, len } in records {
            let Some(range) = within(&data, offset, len) else {
                damaged!("tensor {} lies past the end of the file", printable(name));
            };
            // Without hashes, a gap or an overlap is the only sign of a wrong offset, shape or type.
            if offset != used {
                damaged!("tensor {} does not start where the one before it ends", printable(name));
            }
            used = (offset + len).next_multiple_of(alignment);
            checkpoint.add(name, codec, shape, file.slice(range, None))?;
        }
        Ok(data.start)
    }
}

struct Record<'a> {
    name: &'a str,
    /// `None` is a table.
    codec: Option<Codec>,
    shape: Vec<usize>,
    offset: usize,
    len: usize,
}

impl<'a> Record<'a> {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Fault> {
        let name = metadata::text(reader, MAX_NAME_LEN)?;
        let dimensions = reader.u32()?;
        if dimensions > 4 {
            damaged!("tensor {} has {dimensions} dimensions", printable(name));
        }
        let mut shape = (0..dimensions).map(|_| reader.size()).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        let (codec, len) = match reader.u32()? {
            // Integers of 8, 16, 32 and 64 bits.
            id @ 24..=27 => (None, shape.iter().fold(1 << (id - 24), |len: usize, &side| len.saturating_mul(side))),
            id => {
                let codec = codec(name, id)?;
                let len = codec.payload_len(&shape);
                let len = len.map_err(|error| Fault::damage(format!("tensor {}: {error}", printable(name))))?;
                (Some(codec), len.expect("GGUF codecs have fixed sizes"))
            }
        };
        Ok(Record { name, codec, shape, offset: reader.size()?, len })
    }
}

fn codec(name: &str, id: u32) -> Result<Codec, Fault> {
    let unsupported = |kind: &str| {
        let name = printable(name);
        Err(Fault(format!("tensor {name} has the unsupported type {kind}; use a Q4_K_M, Q4_0, Q6_K or Q8_0 file")))
    };
    match id {
        0 => Ok(Codec::F32),
        1 => Ok(Codec::F16),
        2 => Ok(Codec::Q4_0),
        3 => Ok(Codec::Q4_1),
        6 => Ok(Codec::Q5_0),
        7 => Ok(Codec::Q5_1),
        8 => Ok(Codec::Q8_0),
        10 => Ok(Codec::Q2K),
        11 => Ok(Codec::Q3K),
        12 => Ok(Codec::Q4K),
        13 => Ok(Codec::Q5K),
        14 => Ok(Codec::Q6K),
        20 => Ok(Codec::Iq4Nl),
        23 => Ok(Codec::Iq4Xs),
        30 => Ok(Codec::Bf16),
        34 => Ok(Codec::Tq1_0),
        35 => Ok(Codec::Tq2_0),
        39 => Ok(Codec::GgufMxfp4),
        9 => unsupported("Q8_1"),
        15 => unsupported("Q8_K"),
        16 => unsupported("IQ2_XXS"),
        17 => unsupported("IQ2_XS"),
        18 => unsupported("IQ3_XXS"),
        19 => unsupported("IQ1_S"),
        21 => unsupported("IQ3_S"),
        22 => unsupported("IQ2_S"),
        28 => unsupported("F64"),
        29 => unsupported("IQ1_M"),
        40 => unsupported("NVFP4"),
        41 => unsupported("Q1_0"),
        _ => unsupported(&format!("number {id}")),
    }
}
