//! What the headers of a model's files tell, before its weights are downloaded. The code that would load the model
//! reads them, so the verdicts are the same.

use super::{
    download::{from_hub, hub},
    model_files::ModelFiles,
    modelfile::Modelfile,
    source::locate_with,
};
use crate::{
    error::{ErrorKind, OrKind, Result},
    text::Tokenizer,
};
use lowbeam_format::Checkpoint;
use lowbeam_hub::{HeaderCheck, Inspected, Preview};
use std::path::Path;

/// Refuses a model on the hub that could not run.
pub(super) const HEADER_CHECK: HeaderCheck = HeaderCheck {
    locate: lowbeam_format::locate_header,
    judge: |preview| judge(preview).map_err(|error| error.to_string()),
};

/// The files at `preview` have their headers, and zeros in place of their weights.
fn judge(preview: &Path) -> Result<()> {
    let mut checkpoint = Checkpoint::open_headers(preview).or_kind(ErrorKind::Model)?;
    // Whether a skill or a LoRA adapter can run depends on its base.
    if checkpoint.is_skill() || checkpoint.is_adapter() {
        return Ok(());
    }
    let text_assets = std::mem::take(&mut checkpoint.text);
    lowbeam_models::check_headers(checkpoint).or_kind(ErrorKind::Model)?;
    Tokenizer::new(&text_assets)?;
    Ok(())
}

/// A model that is opened only to be described, and so need not be downloaded.
pub struct ModelHeaders {
    files: ModelFiles,
    /// The temporary files of a model that is not downloaded. It comes after `files`, which has them mapped.
    preview: Option<Preview>,
}

impl ModelHeaders {
    /// Takes what [`ModelFiles::open`] does. For a hub name that is not in the cache, it fetches only the headers and
    /// the small files, and leaves the cache as it is.
    pub fn open(source: &Path) -> Result<Self> {
        let mut found = None;
        let located =
            locate_with(source, |name| match hub()?.inspect(name, HEADER_CHECK.locate).map_err(from_hub)? {
                Inspected::Cached(path) => Ok(path),
                Inspected::OnHub(preview) => Ok(found.insert(preview).path().to_owned()),
            })?;
        let Some(preview) = found else { return Ok(Self { files: ModelFiles::open_located(located)?, preview: None }) };

        let opened = Checkpoint::open_headers(preview.path()).or_kind(ErrorKind::Model);
        let mut checkpoint =
            opened.map_err(|error| preview.without_folder(&error.to_string())).or_kind(ErrorKind::Model)?;
        lowbeam_models::replace_absent_values(&mut checkpoint);
        for file in &mut checkpoint.files {
            *file = preview.without_folder(&file.to_string_lossy()).into();
        }
        let files =
            ModelFiles { checkpoint, path: preview.path().to_owned(), modelfile: Modelfile::default(), mmproj: None };
        Ok(Self { files, preview: Some(preview) })
    }

    /// As [`ModelFiles::with_mmproj`].
    pub fn with_mmproj(self, path: &Path) -> Result<Self> {
        Ok(Self { files: self.files.with_mmproj(path)?, preview: self.preview })
    }

    /// The model. Unless it [is downloaded](Self::is_downloaded), its weights mean nothing.
    pub fn files(&self) -> &ModelFiles {
        &self.files
    }

    /// Whether the weights are on this machine.
    pub fn is_downloaded(&self) -> bool {
        self.preview.is_none()
    }

    /// Whether the sizes of some tensors are guesses. Those of a codec of variable length depend on their weights.
    pub fn has_guessed_sizes(&self) -> bool {
        let mut tensors = self.files.checkpoint.tensors.values();
        !self.is_downloaded() && tensors.any(|tensor| matches!(tensor.codec().payload_len(tensor.shape()), Ok(None)))
    }
}
