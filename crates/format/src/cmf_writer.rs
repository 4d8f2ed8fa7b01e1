//! Writes a CMF file, one tensor at a time: envelope, header, directory, payloads, tokenizer.
//!
//! The first three hold hashes, so they are written last, into room that was left for them.

use crate::PartialFile;
use crate::{
    Checkpoint, Fault, InFile, Result, TextAssets, Vocabulary,
    cmf::{self, DTYPES, LOWBEAM_ONLY, SKILL_FILE, SOURCE_CONFIG_KEY, names_a_base},
    ensure, hash64, json,
};
use lowbeam_codec::{Codec, Tensor};
use serde_json::{Value, json};
use std::{
    io::{self, BufWriter, Read, Seek, Write},
    path::{Path, PathBuf},
};

const ENVELOPE: usize = 128;
const RECORD: usize = 56;
const PAGE: u64 = 4096;
/// Payloads from this size on start on a page, and the others on a multiple of 64.
const LARGE: usize = 16_384;

/// All of a CMF file but its tensors.
pub struct CmfHeader<'a> {
    pub arch: &'a Value,
    /// The main codec. It is only a label.
    pub codec: Codec,
    /// An object, to which the sampling defaults are added.
    pub provenance: Value,
    /// The vocabulary, if there is one, must be a `tokenizer.json`.
    pub text: &'a TextAssets,
}

/// A file under a temporary name, which is removed unless [`finish`](Self::finish) succeeds.
pub struct CmfWriter {
    file: BufWriter<PartialFile>,
    path: PathBuf,
    header: Vec<u8>,
    tokenizer: Vec<u8>,
    records: Vec<u8>,
    names: Vec<u8>,
    features: u32,
    /// Where the payloads start, and where the last one ends.
    data: u64,
    end: u64,
}

impl CmfWriter {
    /// Fails if no file could be written there. It leaves nothing behind.
    pub fn check(path: &Path) -> Result<()> {
        temporary(path).map(drop).in_file(path)
    }

    /// Leaves room for the directory of the tensors with these names.
    pub fn create<'a>(path: &Path, header: CmfHeader, names: impl Iterator<Item = &'a str>) -> Result<Self> {
        let tokenizer = match &header.text.vocabulary {
            Some(Vocabulary::Json(text)) => text.as_bytes().to_vec(),
            Some(Vocabulary::Gguf(_)) => {
                return Err(Fault("CMF needs its tokenizer as a tokenizer.json".into()).at(path));
            }
            None => Vec::new(),
        };
        Self::with_header(path, header.json(), tokenizer, names)
    }

    pub(crate) fn with_header<'a>(
        path: &Path,
        mut header: Value,
        tokenizer: Vec<u8>,
        names: impl Iterator<Item = &'a str>,
    ) -> Result<Self> {
        let create = || {
            header["section_hashes"] =
                json!({"vocab": (!tokenizer.is_empty()).then(|| format!("{:016x}", hash64(&tokenizer)))});
            let mut features = 1;
            if names_a_base(&header) {
                features |= SKILL_FILE;
            }
            if header["arch"].get(SOURCE_CONFIG_KEY).is_some() {
                features |= LOWBEAM_ONLY;
            }
            let header = header.to_string().into_bytes();
            json::check_len("the header", header.len() as u64, json::MAX_CONFIG_LEN)?;
            let directory = 16 + names.map(|name| RECORD + name.len()).sum::<usize>();
            let data = ((ENVELOPE + header.len() + directory) as u64).next_multiple_of(PAGE);
            let (file, path) = (BufWriter::new(temporary(path)?), path.into());
            let (records, names) = Default::default();
            Ok::<_, Fault>(Self { file, path, header, tokenizer, records, names, features, data, end: 0 })
        };
        let mut writer = create().in_file(path)?;
        writer.append(writer.data, &[]).map_err(unwritable).in_file(path)?;
        Ok(writer)
    }

    /// The finished file will have at most these bytes, plus the [`room`](Self::room) of each tensor still to come.
    pub fn size(&self) -> u64 {
        self.end.next_multiple_of(PAGE) + self.tokenizer.len() as u64
    }

    pub fn room(payload_len: usize) -> u64 {
        (payload_len as u64).next_multiple_of(PAGE)
    }

    pub fn add(&mut self, tensor: &Tensor) -> Result<()> {
        self.add_record(tensor).in_file(&self.path)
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
        self.finish_after(|temporary_path| check(&cmf::open(temporary_path)?))
    }

    /// Completes the file, and renames it if `inspect` accepts it at its temporary path.
    fn finish_after(self, inspect: impl FnOnce(&Path) -> Result<()>) -> Result<u64> {
        let path = self.path.clone();
        let size = self.end + self.tokenizer.len() as u64;
        let file = self.complete().in_file(&path)?;
        inspect(file.temporary_path())?;
        file.finish().map_err(unwritable).in_file(&path)?;
        Ok(size)
    }

    /// Writes all that is still missing: the tokenizer at the end, and the front of the file.
    fn complete(mut self) -> Result<PartialFile, Fault> {
        let front = self.front();
        ensure!(front.len() as u64 <= self.data, "more tensors were written than announced");
        self.file.write_all(&self.tokenizer).map_err(unwritable)?;
        self.file.rewind().map_err(unwritable)?;
        self.file.write_all(&front).map_err(unwritable)?;
        self.file.into_inner().map_err(|error| unwritable(error.into_error()))
    }

    fn add_record(&mut self, tensor: &Tensor) -> Result<(), Fault> {
        let (name, codec, shape) = (tensor.name(), tensor.codec(), tensor.shape());
        let dtype = DTYPES.iter().find(|(_, listed)| *listed == codec).filter(|_| shape.len() <= 6);
        let &(dtype, _) = dtype.ok_or_else(|| Fault(format!("CMF cannot hold the tensor {tensor:?}")))?;
        let payload = tensor.to_bytes().map_err(|error| Fault(error.to_string()))?;
        let start = self.end.next_multiple_of(if payload.len() >= LARGE { PAGE } else { 64 });
        self.append(start, &payload).map_err(unwritable)?;

        self.records.extend((self.names.len() as u32).to_le_bytes());
        self.records.extend((name.len() as u16).to_le_bytes());
        self.records.extend([dtype, shape.len() as u8]);
        self.records.extend((0..6).flat_map(|i| (*shape.get(i).unwrap_or(&0) as u32).to_le_bytes()));
        self.records.extend([start - self.data, payload.len() as u64, hash64(&payload)].map(u64::to_le_bytes).concat());
        self.names.extend(name.as_bytes());
        self.features |= u32::from(matches!(codec, Codec::Vbit | Codec::Q8TwoField)) << 2;
        Ok(())
    }

    /// Writes zeros up to `start`, and then the bytes.
    fn append(&mut self, start: u64, bytes: &[u8]) -> io::Result<()> {
        io::copy(&mut io::repeat(0).take(start - self.end), &mut self.file)?;
        self.end = start + bytes.len() as u64;
        self.file.write_all(bytes)
    }

    /// The envelope, the header and the directory.
    fn front(&self) -> Vec<u8> {
        let counts = [self.records.len() / RECORD, 16 + self.records.len()].map(|n| (n as u64).to_le_bytes());
        let directory = [counts.as_flattened(), &self.records, &self.names].concat();
        let (header_len, tokenizer_len) = (self.header.len() as u64, self.tokenizer.len() as u64);
        let pairs = [
            [ENVELOPE as u64, header_len],
            [ENVELOPE as u64 + header_len, directory.len() as u64],
            [self.data, self.end - self.data],
            [0, 0],
            [if tokenizer_len > 0 { self.end } else { 0 }, tokenizer_len],
            [0, 0],
            [hash64(&self.header), hash64(&directory)],
        ];
        let mut front = b"CMF\x01".to_vec();
        front.extend([2, 0, self.features].map(u32::to_le_bytes).concat());
        front.extend(pairs.as_flattened().iter().flat_map(|word| word.to_le_bytes()));
        [&front[..], &self.header, &directory].concat()
    }
}

impl CmfHeader<'_> {
    fn json(self) -> Value {
        let Self { arch, codec, mut provenance, text } = self;
        // The format allows only these labels.
        let label = match codec {
            Codec::F32 | Codec::F16 | Codec::Bf16 | Codec::Q8Row | Codec::Q8TwoField => &codec.name().to_uppercase(),
            Codec::Q4Block | Codec::Q4Tiled | Codec::Q4tp | Codec::Q2tp | Codec::Mxfp4 => "Q4_BLOCK",
            _ => "VBIT",
        };
        provenance["sampling"] = text.sampling.json();
        let mut transformers = text.tokenizer_config.clone();
        transformers.as_object_mut().map(|config| config.shift_remove("chat_template"));
        json!({
            "format": "cmf",
            "version": 2,
            "arch": arch,
            "quant_type": label,
            "provenance": provenance,
            "tokenizer_config": {
                "chat_template": text.chat_template.as_ref().or(text.named_templates.get("default")),
                "eos_token_ids": text.eos_ids,
                "bos_token_id": text.bos_id,
                "pad_token_id": text.pad_id,
                // What the format has no keys for. Other readers ignore it.
                "lowbeam": {
                    "add_bos": text.add_bos,
                    "special_tokens": text.special_tokens,
                    "named_templates": text.named_templates,
                    "transformers": transformers,
                },
            },
        })
    }
}

fn temporary(path: &Path) -> Result<PartialFile, Fault> {
    PartialFile::create(path).map_err(|error| match error.kind() {
        io::ErrorKind::Other => Fault(error.to_string()),
        _ => unwritable(error),
    })
}

fn unwritable(error: io::Error) -> Fault {
    Fault(format!("cannot be written ({}); make room there, or choose another place", error.kind()))
}
