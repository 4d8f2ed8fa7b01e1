//! CMF, GGUF and safetensors, parsed and validated into one [`Checkpoint`], and writers of the first two.
//! Internal to lowbeam.
//!
//! Files are untrusted. Every count and offset is checked against the file's size before anything is allocated for it.

mod base_name;
mod cmf;
mod error;
mod folder;
mod gguf;
mod hash;
mod header;
mod hugging_face;
mod json;
mod mapped;
mod partial;
mod reader;
mod shards;
mod sniff;
mod text;

pub use cmf::{CmfHeader, CmfWriter, Lineage, SOURCE_CONFIG_KEY};
pub use error::{Error, Result};
pub use gguf::{GgufEntry, GgufMetadata, GgufValue, GgufWriter};
pub use hash::hash64;
pub use header::locate_header;
pub use hugging_face::{Module, Pipeline};
pub use partial::PartialFile;
pub use text::{GgufVocabulary, SamplingDefaults, TextAssets, Vocabulary};

use error::{Fault, InFile, damaged, ensure};
use lowbeam_codec::{Codec, Tensor, printable};
use mapped::{MappedFile, MappedPayload};
use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

/// The most tensors in a checkpoint. The largest MoE models have about 200,000.
const MAX_TENSORS: usize = 1 << 20;
/// The longest name of a tensor, in bytes.
const MAX_NAME_LEN: usize = 1024;

/// The kind of files that a checkpoint was read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    HuggingFace,
    Gguf,
    Cmf,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Format::HuggingFace => "safetensors",
            Format::Gguf => "GGUF",
            Format::Cmf => "CMF",
        })
    }
}

/// The contents of a model's files, whatever their format. The files stay mapped, and no weight has been read yet.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub format: Format,
    /// Every weight file, with the shards in order.
    pub files: Vec<PathBuf>,
    /// For Hugging Face this is `config.json`, and for CMF the whole header. For GGUF it is a flat object of the
    /// metadata under its own keys, without the tokenizer's arrays. Numbers that JSON lacks are the strings `"NaN"`,
    /// `"Infinity"` and `"-Infinity"`.
    pub config: serde_json::Value,
    /// The weights by their names in the file, which hold no control characters. Shapes are outermost first.
    /// A quantised matrix that the file has in several parts is one tensor here, under the name of the float matrix.
    pub tensors: BTreeMap<String, Tensor>,
    /// The names of the integer and boolean tensors. They are not weights, so a model must knowingly skip or refuse
    /// them.
    pub tables: Vec<String>,
    /// The values of those tables that are short lists of 64-bit integers, as the constants of a hash are.
    pub integers: BTreeMap<String, Vec<u64>>,
    /// For each quantised matrix that cannot be read, the cause and the remedy. A model that does not skip such a
    /// matrix must refuse the checkpoint with that message.
    pub refusals: BTreeMap<String, String>,
    pub text: TextAssets,
    /// Only a folder with the files of sentence-transformers has it.
    pub pipeline: Option<Pipeline>,
    /// What a standalone skill recognises its base by. Only CMF files have it.
    pub lineage: Lineage,
}

/// What an entry in a file's list of tensors holds.
#[derive(Clone, Copy)]
enum EntryKind {
    Weights(Codec),
    /// Integers or booleans, of which only the name is kept. See [`Checkpoint::tables`].
    Table,
}

impl Checkpoint {
    /// Opens a `.cmf`, `.gguf` or `.safetensors` file (any shard of a set), a Hugging Face folder, or a folder with one
    /// such model in it. A file's format is told by its content.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return folder::open(path);
        }
        let file = MappedFile::open(path).in_file(path)?;
        match sniff::format(file.bytes()).in_file(path)? {
            Format::HuggingFace => hugging_face::open_file(path),
            Format::Gguf => gguf::open(path),
            Format::Cmf => cmf::open(path, cmf::Payloads::Present),
        }
    }

    /// Opens a model or an adapter whose files have only the bytes that [`locate_header`] names, and zeros elsewhere.
    /// The tensors have their names, shapes and codecs, and values that mean nothing.
    pub fn open_headers(path: &Path) -> Result<Self> {
        if MappedFile::open_as(path, Format::Cmf).is_ok() {
            return cmf::open(path, cmf::Payloads::Absent);
        }
        Self::open_skill(path)
    }

    /// Opens a LoRA adapter as PEFT saves it (the folder, or a file in it), or else whatever [`open`](Self::open) does.
    /// An adapter's `config` is its `adapter_config.json`.
    pub fn open_skill(path: &Path) -> Result<Self> {
        match hugging_face::open_adapter(path)? {
            Some(adapter) => Ok(adapter),
            None => Self::open(path),
        }
    }

    /// Whether `path` is one of its files, under any name. In a Hugging Face folder, that includes all its
    /// configuration and its tokenizer.
    pub fn has_file(&self, path: &Path) -> bool {
        let Ok(target) = path.canonicalize() else { return false };
        let mut files = self.files.clone();
        if self.format == Format::HuggingFace
            && let Some(weights) = self.files.first()
        {
            files.extend(hugging_face::text_files_beside(weights));
        }
        files.iter().any(|file| file.canonicalize().is_ok_and(|file| file == target))
    }

    /// Whether it is a standalone CMF skill, which opens (for `info` and `verify`) but is no model.
    pub fn is_skill(&self) -> bool {
        self.format == Format::Cmf && cmf::is_standalone_skill(&self.config)
    }

    /// Whether it is a LoRA adapter, from PEFT or in GGUF.
    pub fn is_adapter(&self) -> bool {
        match self.format {
            Format::HuggingFace => self.files.iter().any(|file| file.ends_with(hugging_face::ADAPTER_WEIGHTS)),
            Format::Gguf => self.config["general.type"] == "adapter",
            Format::Cmf => false,
        }
    }

    /// Whether it is a GGUF with only a vision tower, or one for sound.
    pub fn is_mmproj(&self) -> bool {
        self.format == Format::Gguf && self.config["general.architecture"] == "clip"
    }

    /// Reads the settings of transformers' image processor, if it is from a folder that has them.
    pub fn image_processor_config(&self) -> Result<Option<serde_json::Value>> {
        match (self.format, self.files.first()) {
            (Format::HuggingFace, Some(weights)) => hugging_face::image_processor_config(weights),
            _ => Ok(None),
        }
    }

    /// A checkpoint with nothing in it yet, for a reader to fill.
    fn empty(format: Format, files: Vec<PathBuf>) -> Self {
        Checkpoint {
            format,
            files,
            config: serde_json::Value::Null,
            tensors: BTreeMap::new(),
            tables: Vec::new(),
            integers: BTreeMap::new(),
            refusals: BTreeMap::new(),
            text: TextAssets::default(),
            pipeline: None,
            lineage: Lineage::default(),
        }
    }

    fn entry_count(&self) -> usize {
        self.tensors.len() + self.tables.len()
    }

    /// Adds one entry of a file, after checking its name and that its payload fits its shape.
    fn add(&mut self, name: &str, kind: EntryKind, shape: Vec<usize>, payload: MappedPayload) -> Result<(), Fault> {
        ensure!(self.entry_count() < MAX_TENSORS, "the model has more than {MAX_TENSORS} tensors, which is the limit");
        if name.len() > MAX_NAME_LEN || name.contains(char::is_control) {
            damaged!("the tensor name \"{}\" has control characters or over {MAX_NAME_LEN} bytes", printable(name));
        }
        match kind {
            EntryKind::Table => self.tables.push(name.into()),
            EntryKind::Weights(codec) => {
                let tensor = Tensor::new(name, codec, shape, Arc::new(payload)).map_err(Fault::damage)?;
                if self.tensors.insert(name.into(), tensor).is_some() {
                    damaged!("tensor {} occurs twice", printable(name));
                }
            }
        }
        Ok(())
    }
}

/// The bytes of a table with this shape. A size beyond `usize` saturates, and so matches no payload.
fn table_len(shape: &[usize], element_len: usize) -> usize {
    shape.iter().fold(element_len, |len, &side| len.saturating_mul(side))
}
