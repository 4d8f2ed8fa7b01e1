//! Writes a CMF file one tensor at a time, in the order envelope, header, directory, tensor data, tokenizer.
//!
//! The first three, the *front* of the file, depend on the tensors' hashes. So they are written last, into room that
//! was left for them.

use super::{
    MAGIC, MAX_DIMENSIONS, PAGE_LEN, PAYLOAD_ALIGNMENT, SOURCE_CONFIG_KEY, VERSION, dtypes, features, hex,
    is_standalone_skill, read, text,
};
use crate::{
    Checkpoint, Fault, InFile, PartialFile, Result, TextAssets, Vocabulary, ensure, hash64, json,
    partial::{create_partial_file, unwritable},
};
use lowbeam_codec::{Codec, Tensor};
use serde_json::{Value, json};
use std::{
    io::{self, BufWriter, Read, Seek, Write},
    ops::Range,
    path::{Path, PathBuf},
};

const ENVELOPE_LEN: usize = 128;
/// The directory starts with two `u64`: the number of tensors, and the offset of the names.
const DIRECTORY_PREFIX_LEN: usize = 16;
const RECORD_LEN: usize = 56;
/// A payload of at least this many bytes starts on a page.
const LARGE_PAYLOAD_LEN: usize = 16_384;
/// How the envelope locates a section that the file lacks.
const NO_SECTION: Range<u64> = 0..0;

/// All of a CMF file but its tensors.
pub struct CmfHeader<'a> {
    /// The description of the model.
    pub arch: &'a Value,
    /// The main codec. It is only a label: each tensor records its own.
    pub codec: Codec,
    /// An object that says how the file was made. The sampling defaults are added to it.
    pub provenance: Value,
    /// The vocabulary, if there is one, must be a `tokenizer.json`.
    pub text: &'a TextAssets,
}

impl CmfHeader<'_> {
    fn into_json(self) -> Value {
        let Self { arch, codec, mut provenance, text } = self;
        provenance["sampling"] = text.sampling.to_json();
        json!({
            "format": "cmf",
            "version": VERSION,
            "arch": arch,
            "quant_type": quant_type(codec),
            "provenance": provenance,
            "tokenizer_config": text::tokenizer_config(text),
        })
    }
}

/// The nearest of the few labels that the format allows.
fn quant_type(codec: Codec) -> String {
    match codec {
        Codec::F32 | Codec::F16 | Codec::Bf16 | Codec::Q8Row | Codec::Q8TwoField => codec.name().to_uppercase(),
        Codec::Q4Block | Codec::Q4Tiled | Codec::Q4tp | Codec::Q2tp | Codec::Mxfp4 => "Q4_BLOCK".into(),
        _ => "VBIT".into(),
    }
}

/// A CMF file under a temporary name, which is removed unless [`finish`](Self::finish) succeeds.
pub struct CmfWriter {
    file: BufWriter<PartialFile>,
    /// The name that the finished file gets.
    path: PathBuf,
    header: Vec<u8>,
    tokenizer: Vec<u8>,
    /// The directory's records and its pool of names, for the tensors so far.
    records: Vec<u8>,
    name_pool: Vec<u8>,
    features: u32,
    /// The offset of the tensor data. All before it is the room for the front.
    data_start: u64,
    /// The bytes written so far, that room included.
    written_len: u64,
}

impl CmfWriter {
    /// Fails if no file could be written there. It leaves nothing behind.
    pub fn check(path: &Path) -> Result<()> {
        create_partial_file(path).in_file(path)?;
        Ok(())
    }

    /// Starts a file, with room in its directory for tensors of these names.
    pub fn create<'a>(path: &Path, header: CmfHeader, names: impl Iterator<Item = &'a str>) -> Result<Self> {
        let tokenizer = tokenizer_section(header.text).in_file(path)?;
        Self::with_json_header(path, header.into_json(), tokenizer, names).in_file(path)
    }

    /// Like [`create`](Self::create), for a header that is complete but for its `section_hashes`.
    pub(super) fn with_json_header<'a>(
        path: &Path,
        mut header: Value,
        tokenizer: Vec<u8>,
        names: impl Iterator<Item = &'a str>,
    ) -> Result<Self, Fault> {
        let tokenizer_hash = (!tokenizer.is_empty()).then(|| hex(hash64(&tokenizer)));
        header["section_hashes"] = json!({"vocab": tokenizer_hash});
        let features = features_of_header(&header);
        let header = header.to_string().into_bytes();
        json::check_len("the header", header.len() as u64, json::MAX_CONFIG_LEN)?;

        let directory_len = DIRECTORY_PREFIX_LEN + names.map(|name| RECORD_LEN + name.len()).sum::<usize>();
        let data_start = (ENVELOPE_LEN + header.len() + directory_len).next_multiple_of(PAGE_LEN) as u64;
        let mut writer = Self {
            file: BufWriter::new(create_partial_file(path)?),
            path: path.into(),
            header,
            tokenizer,
            records: Vec::new(),
            name_pool: Vec::new(),
            features,
            data_start,
            written_len: 0,
        };
        writer.pad_to(data_start).map_err(unwritable)?;
        Ok(writer)
    }

    /// Where the file lies until it is finished.
    pub fn temporary_path(&self) -> &Path {
        self.file.get_ref().temporary_path()
    }

    /// The finished file will have at most these bytes, plus the [`room`](Self::room) of each tensor still to come.
    pub fn size(&self) -> u64 {
        self.written_len.next_multiple_of(PAGE_LEN as u64) + self.tokenizer.len() as u64
    }

    /// The most bytes that a payload adds to a file, with its padding.
    pub fn room(payload_len: usize) -> u64 {
        (payload_len as u64).next_multiple_of(PAGE_LEN as u64)
    }

    /// Writes one of the announced tensors. They may come in any order.
    pub fn add(&mut self, tensor: &Tensor) -> Result<()> {
        self.write_tensor(tensor).in_file(&self.path)
    }

    /// Gives the file its name, and returns its size.
    pub fn finish(self) -> Result<u64> {
        self.finish_after(|_| Ok(()))
    }

    /// Like [`finish`](Self::finish), but first opens the complete file under its temporary name and passes it to
    /// `check`. If that fails, its error is returned, nothing is left, and any old file of that name is untouched.
    ///
    /// `check` must not keep any of the tensors: they keep the file mapped, and Windows does not rename a mapped file.
    pub fn finish_checked(self, check: impl FnOnce(&Checkpoint) -> Result<()>) -> Result<u64> {
        self.finish_after(|temporary_path| check(&read::open(temporary_path, read::Payloads::Present)?))
    }

    /// Completes the file, and renames it if `inspect` accepts it at its temporary path.
    fn finish_after(self, inspect: impl FnOnce(&Path) -> Result<()>) -> Result<u64> {
        let path = self.path.clone();
        let size = self.written_len + self.tokenizer.len() as u64;
        let file = self.complete().in_file(&path)?;
        inspect(file.temporary_path())?;
        file.finish().map_err(unwritable).in_file(&path)?;
        Ok(size)
    }

    /// Writes all that is still missing: the tokenizer at the end, and the front of the file.
    fn complete(mut self) -> Result<PartialFile, Fault> {
        let front = self.front();
        ensure!(front.len() as u64 <= self.data_start, "more tensors were written than announced");
        self.file.write_all(&self.tokenizer).map_err(unwritable)?;
        self.file.rewind().map_err(unwritable)?;
        self.file.write_all(&front).map_err(unwritable)?;
        self.file.into_inner().map_err(|error| unwritable(error.into_error()))
    }

    /// Appends a tensor's payload to the file, and its record to the directory.
    fn write_tensor(&mut self, tensor: &Tensor) -> Result<(), Fault> {
        let shape = tensor.shape();
        let dtype = match dtypes::id(tensor.codec()) {
            Some(dtype) if shape.len() <= MAX_DIMENSIONS && tensor.is_self_contained() => dtype,
            _ => return Err(Fault(format!("CMF cannot hold the tensor {tensor:?}"))),
        };
        let payload = tensor.to_bytes()?;
        let alignment = if payload.len() >= LARGE_PAYLOAD_LEN { PAGE_LEN } else { PAYLOAD_ALIGNMENT };
        let start = self.written_len.next_multiple_of(alignment as u64);
        self.pad_to(start).map_err(unwritable)?;
        self.file.write_all(&payload).map_err(unwritable)?;
        self.written_len += payload.len() as u64;

        self.records.extend((self.name_pool.len() as u32).to_le_bytes());
        self.records.extend((tensor.name().len() as u16).to_le_bytes());
        self.records.extend([dtype, shape.len() as u8]);
        for index in 0..MAX_DIMENSIONS {
            let dimension = shape.get(index).copied().unwrap_or(0);
            self.records.extend((dimension as u32).to_le_bytes());
        }
        self.records.extend((start - self.data_start).to_le_bytes());
        self.records.extend((payload.len() as u64).to_le_bytes());
        self.records.extend(hash64(&payload).to_le_bytes());
        self.name_pool.extend(tensor.name().as_bytes());
        if matches!(tensor.codec(), Codec::Vbit | Codec::Q8TwoField) {
            self.features |= features::TWO_FIELD_CODECS;
        }
        if dtype >= dtypes::FIRST_OWN {
            self.features |= features::LOWBEAM_ONLY;
        }
        Ok(())
    }

    /// Writes zeros until the file has this length.
    fn pad_to(&mut self, len: u64) -> io::Result<()> {
        io::copy(&mut io::repeat(0).take(len - self.written_len), &mut self.file)?;
        self.written_len = len;
        Ok(())
    }

    fn directory(&self) -> Vec<u8> {
        let tensor_count = (self.records.len() / RECORD_LEN) as u64;
        let name_pool_offset = (DIRECTORY_PREFIX_LEN + self.records.len()) as u64;
        [&tensor_count.to_le_bytes()[..], &name_pool_offset.to_le_bytes(), &self.records, &self.name_pool].concat()
    }

    /// The envelope, the header and the directory.
    fn front(&self) -> Vec<u8> {
        let directory = self.directory();
        let section_at = |start: u64, bytes: &[u8]| start..start + bytes.len() as u64;
        let header_section = section_at(ENVELOPE_LEN as u64, &self.header);
        let directory_section = section_at(header_section.end, &directory);
        let data_section = self.data_start..self.written_len;
        let tokenizer_section =
            if self.tokenizer.is_empty() { NO_SECTION } else { section_at(self.written_len, &self.tokenizer) };
        let flags = 0u32;

        let mut front = MAGIC.to_vec();
        front.extend(VERSION.to_le_bytes());
        front.extend(flags.to_le_bytes());
        front.extend(self.features.to_le_bytes());
        // The missing sections are the task masks and the sparse index.
        for section in [header_section, directory_section, data_section, NO_SECTION, tokenizer_section, NO_SECTION] {
            front.extend(section.start.to_le_bytes());
            front.extend((section.end - section.start).to_le_bytes());
        }
        front.extend(hash64(&self.header).to_le_bytes());
        front.extend(hash64(&directory).to_le_bytes());
        front.extend(&self.header);
        front.extend(directory);
        front
    }
}

/// The bytes of the tokenizer's section, which is empty if there is no vocabulary.
pub(super) fn tokenizer_section(text: &TextAssets) -> Result<Vec<u8>, Fault> {
    match &text.vocabulary {
        Some(Vocabulary::Json(tokenizer)) => Ok(tokenizer.as_bytes().to_vec()),
        Some(Vocabulary::Gguf(_) | Vocabulary::Tiktoken(_)) => {
            Err(Fault::new("CMF needs its tokenizer as a tokenizer.json"))
        }
        None => Ok(Vec::new()),
    }
}

/// The feature bits that do not depend on the tensors.
fn features_of_header(header: &Value) -> u32 {
    let mut bits = features::TENSOR_DIRECTORY | features::of_basis(header);
    if is_standalone_skill(header) {
        bits |= features::SKILL_FILE;
    }
    if header["arch"].get(SOURCE_CONFIG_KEY).is_some() {
        bits |= features::LOWBEAM_ONLY;
    }
    bits
}
