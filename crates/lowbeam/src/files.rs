//! A model's files, opened but not loaded.

use crate::{Error, ErrorKind, Progress, Result, Tokenizer, download, error::OrKind};
use lowbeam_codec::Tensor;
use lowbeam_format::{Checkpoint, Format};
use rayon::prelude::*;
use serde::Serialize;
use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Path, PathBuf},
};

/// Rows that `verify` decodes before it lets their pages go.
const VERIFY_ROWS: usize = 4096;

/// A model's files with their headers parsed and checked. No weights are read.
pub struct ModelFiles {
    pub(crate) checkpoint: Checkpoint,
    path: PathBuf,
}

/// What a model is.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Info {
    /// `cmf`, `gguf` or `safetensors`.
    pub format: &'static str,
    /// The architecture, or `skill` for a standalone CMF skill, whose other figures of shape are 0.
    pub family: String,
    /// The number of layers.
    pub layers: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The logits that each position has.
    pub vocabulary: usize,
    /// The longest context that it was trained for.
    pub context: usize,
    /// The weights in all tensors.
    pub parameters: u64,
    /// The bytes that they take.
    pub bytes: u64,
    /// The tensors by codec, most bytes first.
    pub codecs: Vec<CodecShare>,
    /// Whether it brings a tokenizer.
    pub tokenizer: bool,
    /// Whether it brings a chat template.
    pub chat_template: bool,
    /// The parts that are left out when it runs.
    pub skipped: Vec<String>,
    /// The files of weights.
    pub files: Vec<String>,
}

/// The tensors of a model that are in one codec.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct CodecShare {
    /// The codec's name.
    pub codec: String,
    /// How many tensors there are.
    pub tensors: usize,
    /// The bytes that they take.
    pub bytes: u64,
}

/// What [`ModelFiles::verify`] could check.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// The tensors found to be finite: all of them.
    pub tensors: usize,
    /// Whether the tensors matched hashes of their own, which only CMF has.
    pub tensor_hashes: bool,
    /// The files that matched the hashes under which the Hugging Face cache keeps them.
    pub hashed_files: usize,
    /// The files of weights that no hash covers, in which damage can go unseen.
    pub unhashed_files: usize,
}

impl ModelFiles {
    /// Opens a `.cmf`, `.gguf` or `.safetensors` file, a Hugging Face folder, or a hub name, which is downloaded
    /// unless it is in the cache.
    pub fn open(source: impl AsRef<Path>) -> Result<Self> {
        Self::open_with_progress(source, |_| {})
    }

    /// Like [`open`](Self::open), and reports on any download.
    pub fn open_with_progress(source: impl AsRef<Path>, mut progress: impl FnMut(Progress)) -> Result<Self> {
        let path = download::resolve(source.as_ref(), &mut progress)?;
        Ok(Self { checkpoint: Checkpoint::open(&path).or_kind(ErrorKind::Model)?, path })
    }

    /// Whether `path` is one of the model's files, under any name, and so must not be overwritten.
    pub fn has_file(&self, path: impl AsRef<Path>) -> bool {
        self.checkpoint.has_file(path.as_ref())
    }

    /// Builds the tokenizer, with the chat template.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::new(&self.checkpoint.text)
    }

    /// Describes the model. It fails for one that could not run.
    pub fn info(&self) -> Result<Info> {
        let Checkpoint { format, files, tensors, text, .. } = &self.checkpoint;
        let mut info = Info {
            format: match format {
                Format::HuggingFace => "safetensors",
                Format::Gguf => "gguf",
                Format::Cmf => "cmf",
            },
            family: "skill".into(),
            tokenizer: text.vocabulary.is_some(),
            chat_template: text.chat_template.is_some(),
            files: files.iter().map(|file| file.display().to_string()).collect(),
            ..Info::default()
        };
        if !self.checkpoint.is_skill() {
            let model = crate::Draft::Auto.build(self, &mut Vec::new())?;
            (info.layers, info.hidden, info.context) = (model.layers, model.hidden, model.context);
            (info.vocabulary, info.family, info.skipped) = (model.plan.output_width(), model.family, model.skipped);
        }
        let mut codecs = BTreeMap::<_, CodecShare>::new();
        for tensor in tensors.values() {
            let share = codecs.entry(tensor.codec()).or_default();
            share.tensors += 1;
            share.bytes += tensor.payload_len() as u64;
            info.bytes += tensor.payload_len() as u64;
            info.parameters += tensor.shape().iter().product::<usize>() as u64;
        }
        info.codecs =
            codecs.into_iter().map(|(codec, share)| CodecShare { codec: codec.to_string(), ..share }).collect();
        info.codecs.sort_by_key(|share| std::cmp::Reverse(share.bytes));
        Ok(info)
    }

    /// Checks every hash that the files have, that every weight is finite, and that the tensors make up the model.
    /// `progress` gets the bytes of weights done and their total.
    pub fn verify(&self, mut progress: impl FnMut(u64, u64)) -> Result<Verification> {
        let Checkpoint { format, files, tensors, .. } = &self.checkpoint;
        let total = tensors.values().map(|tensor| tensor.payload_len() as u64).sum();
        let mut done = 0;
        for tensor in tensors.values() {
            progress(done, total);
            check_tensor(tensor)?;
            done += tensor.payload_len() as u64;
        }
        // A folder's configuration and tokenizer have hashes too.
        let beside = self.path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let mut hashed = BTreeSet::new();
        for file in beside.filter(|path| path.is_file()).chain(files.iter().cloned()).collect::<BTreeSet<_>>() {
            if lowbeam_hub::verify_cached(&file).or_kind(ErrorKind::Model)?.is_some() {
                hashed.insert(file);
            }
        }
        self.info()?;
        let tensor_hashes = *format == Format::Cmf;
        let unhashed_files = files.iter().filter(|&file| !tensor_hashes && !hashed.contains(file)).count();
        Ok(Verification { tensors: tensors.len(), tensor_hashes, hashed_files: hashed.len(), unhashed_files })
    }

    pub(crate) fn build(&self) -> Result<lowbeam_models::Model> {
        lowbeam_models::build(&self.checkpoint).or_kind(ErrorKind::Model)
    }
}

fn check_tensor(tensor: &Tensor) -> Result<()> {
    if is_finite(tensor).or_kind(ErrorKind::Model)? {
        return Ok(());
    }
    let message = format!("the tensor {} holds NaN or infinity; download or convert the model again", tensor.name());
    Err(Error::new(ErrorKind::Model, message))
}

/// Reading a tensor checks its hash.
fn is_finite(tensor: &Tensor) -> lowbeam_codec::Result<bool> {
    let finite = |values: &[f32]| values.iter().fold(true, |all, value| all & value.is_finite());
    if tensor.shape().len() < 2 || tensor.shape().contains(&0) {
        return Ok(finite(&tensor.to_f32()?));
    }
    let matrix = tensor.matrix()?.open()?;
    Ok((0..matrix.rows()).step_by(VERIFY_ROWS).all(|start| {
        let rows = start..matrix.rows().min(start + VERIFY_ROWS);
        let check = |values: &mut Vec<f32>, row| {
            matrix.decode_row(row, values);
            finite(values)
        };
        let all = rows.clone().into_par_iter().map_init(|| vec![0.0; matrix.cols()], check).all(|finite| finite);
        matrix.release_rows(rows);
        all
    }))
}

impl fmt::Debug for ModelFiles {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ModelFiles").field("path", &self.path).finish_non_exhaustive()
    }
}
