//! A model's files, opened but not loaded.

use super::{
    download::Progress,
    modelfile::Modelfile,
    source::{Located, locate},
};
use crate::{
    error::{ErrorKind, OrKind, Result},
    text::Tokenizer,
};
use lowbeam_format::Checkpoint;
use lowbeam_models::vision::ImageInput;
use std::{
    fmt,
    path::{Path, PathBuf},
};

/// A model's plan and description, before any device has it. Its weights are still in their files.
pub(crate) use lowbeam_models::Model as PlannedModel;

/// A model's files with their headers parsed and checked. No weights are read.
pub struct ModelFiles {
    pub(crate) checkpoint: Checkpoint,
    /// The file or folder that was opened, which for a hub name is in the Hugging Face cache.
    pub(super) path: PathBuf,
    pub(crate) modelfile: Modelfile,
    /// The mmproj file that the user or Ollama's manifest names.
    pub(crate) mmproj: Option<PathBuf>,
}

impl ModelFiles {
    /// Opens a `.cmf`, `.gguf` or `.safetensors` file, a Hugging Face folder, `ollama:NAME:TAG`, or a hub name or
    /// address, which is downloaded unless it is in the cache.
    pub fn open(source: impl AsRef<Path>) -> Result<Self> {
        Self::open_with_progress(source, |_| {})
    }

    /// Like [`open`](Self::open), and reports on any download.
    pub fn open_with_progress(source: impl AsRef<Path>, mut progress: impl FnMut(Progress)) -> Result<Self> {
        Self::open_located(locate(source.as_ref(), &mut progress)?)
    }

    pub(super) fn open_located(located: Located) -> Result<Self> {
        match located {
            Located::Path(path) => {
                let checkpoint = Checkpoint::open(&path).or_kind(ErrorKind::Model)?;
                Ok(Self { checkpoint, path, modelfile: Modelfile::default(), mmproj: None })
            }
            Located::Ollama(model) => {
                let path = model.weights.clone();
                let mut checkpoint = Checkpoint::open(&path).or_kind(ErrorKind::Model)?;
                let mmproj = model.projector.clone();
                let modelfile = Modelfile::apply(*model, &mut checkpoint)?;
                Ok(Self { checkpoint, path, modelfile, mmproj })
            }
        }
    }

    /// Whether `path` is one of the model's files, under any name, and so must not be overwritten.
    pub fn has_file(&self, path: impl AsRef<Path>) -> bool {
        self.checkpoint.has_file(path.as_ref())
    }

    /// Builds the tokenizer, with the chat template.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let processor = self.find_tower(None).map(|found| found.tower.processor);
        Tokenizer::with_modelfile(&self.checkpoint.text, &self.modelfile, processor)
    }

    /// Builds the model's plan, without its MTP head. With `images` it takes those of its vision tower.
    pub(crate) fn build(&self, images: Option<ImageInput>) -> Result<PlannedModel> {
        lowbeam_models::build_for(&self.checkpoint, images).or_kind(ErrorKind::Model)
    }

    /// Builds the model's plan with its MTP head. It is `None` for a model that has no such head.
    pub(crate) fn build_with_mtp_head(&self, images: Option<ImageInput>) -> Result<Option<PlannedModel>> {
        lowbeam_models::build_with_head_for(&self.checkpoint, images).or_kind(ErrorKind::Model)
    }
}

impl fmt::Debug for ModelFiles {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ModelFiles").field("path", &self.path).finish_non_exhaustive()
    }
}
