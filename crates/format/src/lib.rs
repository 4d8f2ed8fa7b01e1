//! CMF, GGUF and safetensors, parsed and validated into one [`Checkpoint`], and a writer of CMF. Internal to lowbeam.
//!
//! Files are untrusted. Every count and offset is checked against the file's size before anything is allocated for it.

mod base_name;
mod cmf;
mod cmf_skills;
mod cmf_writer;
mod error;
mod folder;
mod gguf;
mod hash;
mod hugging_face;
mod json;
mod mapped;
mod partial;
mod parts;
mod reader;
mod safetensors;
mod sniff;
mod text;

pub use cmf::SOURCE_CONFIG_KEY;
pub use cmf_skills::Lineage;
pub use cmf_writer::{CmfHeader, CmfWriter};
pub use error::{Error, Result};
pub use hash::hash64;
pub use partial::PartialFile;
pub use text::{GgufVocabulary, SamplingDefaults, TextAssets, Vocabulary};

use error::{Fault, InFile, damaged, ensure};
use lowbeam_codec::{Codec, Tensor, printable};
use mapped::{Mapped, Slice};
use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

/// The most tensors in a checkpoint. The largest mixtures of experts have about 200,000.
const MAX_TENSORS: usize = 1 << 20;
/// The longest name of a tensor, in bytes.
const MAX_NAME_LEN: usize = 1024;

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

#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub format: Format,
    /// Every weight file, shards in order.
    pub files: Vec<PathBuf>,
    /// Hugging Face: `config.json`. CMF: the whole header. GGUF: a flat object of the metadata under its own keys, less
    /// the tokenizer's arrays. Numbers that JSON lacks are the strings `"NaN"`, `"Infinity"` and `"-Infinity"`.
    pub config: serde_json::Value,
    /// By the names in the file, which hold no control characters; shapes outermost first.
    pub tensors: BTreeMap<String, Tensor>,
    /// Entries that are not weights (integer or boolean tables), which the model must knowingly skip or refuse.
    pub tables: Vec<String>,
    pub text: TextAssets,
    pub lineage: Lineage,
}

impl Checkpoint {
    /// Opens a `.cmf`, `.gguf` or `.safetensors` file (any shard of a set), a Hugging Face folder, or a folder with one
    /// such model in it. A file's format is told by its content.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return folder::open(path);
        }
        let file = Mapped::open(path).in_file(path)?;
        match sniff::format(file.bytes()).in_file(path)? {
            Format::HuggingFace => hugging_face::open_file(path),
            Format::Gguf => gguf::open(path),
            Format::Cmf => cmf::open(path),
        }
    }

    /// Whether `path` is one of its files, under any name. In a Hugging Face folder, that includes all its configuration
    /// and its tokenizer.
    pub fn has_file(&self, path: &Path) -> bool {
        let Ok(target) = path.canonicalize() else { return false };
        let mut files = self.files.clone();
        if let Some(first) = self.files.first().filter(|_| self.format == Format::HuggingFace) {
            let folders = [".", "additional_chat_templates"].map(|name| first.with_file_name(name));
            let entries = folders.iter().filter_map(|folder| folder.read_dir().ok()).flatten().flatten();
            let is_read = |file: &PathBuf| {
                ["json", "jinja", "txt", "model"].iter().any(|known| file.extension() == Some(known.as_ref()))
            };
            files.extend(entries.map(|entry| entry.path()).filter(is_read));
        }
        files.iter().any(|file| file.canonicalize().is_ok_and(|file| file == target))
    }

    /// Whether it is a standalone CMF skill, which opens (for `info` and `verify`) but is no model.
    pub fn is_skill(&self) -> bool {
        self.format == Format::Cmf && cmf::names_a_base(&self.config)
    }

    /// Opens a LoRA as PEFT saves it (the folder, or a file in it), or else whatever [`open`](Self::open) does. A LoRA's
    /// `config` is its `adapter_config.json`.
    pub fn open_skill(path: &Path) -> Result<Self> {
        hugging_face::open_adapter(path)?.map_or_else(|| Self::open(path), Ok)
    }

    /// Whether it is a LoRA, from PEFT or in GGUF.
    pub fn is_adapter(&self) -> bool {
        match self.format {
            Format::HuggingFace => self.files.iter().any(|file| file.ends_with(hugging_face::ADAPTER)),
            Format::Gguf => self.config["general.type"] == "adapter",
            Format::Cmf => false,
        }
    }

    fn new(format: Format, files: Vec<PathBuf>) -> Self {
        let (config, tensors, tables, text, lineage) = Default::default();
        Checkpoint { format, files, config, tensors, tables, text, lineage }
    }

    fn entries(&self) -> usize {
        self.tensors.len() + self.tables.len()
    }

    /// Adds a tensor, or with no codec a table.
    fn add(&mut self, name: &str, codec: Option<Codec>, shape: Vec<usize>, payload: Slice) -> Result<(), Fault> {
        ensure!(self.entries() < MAX_TENSORS, "the model has more than {MAX_TENSORS} tensors, which is the limit");
        if name.len() > MAX_NAME_LEN || name.contains(char::is_control) {
            damaged!("the tensor name \"{}\" has control characters or over {MAX_NAME_LEN} bytes", printable(name));
        }
        let Some(codec) = codec else {
            self.tables.push(name.into());
            return Ok(());
        };
        let tensor = Tensor::new(name, codec, shape, Arc::new(payload)).map_err(Fault::damage)?;
        if self.tensors.insert(name.into(), tensor).is_some() {
            damaged!("tensor {} occurs twice", printable(name));
        }
        Ok(())
    }
}
