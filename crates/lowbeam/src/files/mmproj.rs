//! Finds a model's vision tower: in its own files, or in an mmproj file that is named or lies beside it.

use super::model_files::ModelFiles;
use crate::{
    error::{Error, ErrorKind, OrKind, Result},
    text::check_image_tokens,
};
use lowbeam_error::printable;
use lowbeam_format::{Checkpoint, Format, Vocabulary};
use lowbeam_hub::{is_in_snapshot, mmproj_type_rank};
use lowbeam_models::vision::{ImageTokens, Tower};
use std::path::{Path, PathBuf};

/// A model's tower, and where it is from.
pub(crate) struct FoundTower {
    pub tower: Tower,
    /// Its file, unless it is in the model's own.
    pub mmproj: Option<PathBuf>,
    /// A warning if the file was found beside the model, and may be another's.
    pub note: Option<String>,
}

impl ModelFiles {
    /// Takes the vision tower from this mmproj file. It fails if that does not fit the model.
    pub fn with_mmproj(mut self, path: impl AsRef<Path>) -> Result<Self> {
        self.mmproj = Some(path.as_ref().to_owned());
        self.find_tower(None)?;
        Ok(self)
    }

    /// The tower, or why the model takes no images. `max_tokens` is the user's limit for an image.
    pub(crate) fn find_tower(&self, max_tokens: Option<usize>) -> Result<FoundTower> {
        if let Some(path) = &self.mmproj {
            return self.open_mmproj(path, max_tokens);
        }
        if Tower::is_in(&self.checkpoint) {
            let tower = Tower::new(&self.checkpoint, None, max_tokens).or_kind(ErrorKind::Model)?;
            return Ok(FoundTower { tower, mmproj: None, note: None });
        }
        let mut outcome = Err(Error::new(ErrorKind::Model, self.why_there_is_no_tower()));
        // The best of those that fit is kept, or else the first error.
        for (index, path) in self.mmproj_files_beside().iter().enumerate() {
            match self.open_mmproj(path, max_tokens) {
                Ok(found) if found.note.is_none() => return Ok(found),
                Ok(found) if outcome.is_err() => outcome = Ok(found),
                Err(error) if index == 0 => outcome = Err(error),
                _ => {}
            }
        }
        outcome
    }

    fn why_there_is_no_tower(&self) -> &'static str {
        match self.checkpoint.format {
            Format::Gguf => {
                "no mmproj file lies beside it; if the model has one, `lowbeam pull NAME` fetches it, or give it with \
                 --mmproj; otherwise use a model with a vision tower"
            }
            Format::HuggingFace | Format::Cmf => "it has no vision tower; leave them out, or use a model that has one",
        }
    }

    fn open_mmproj(&self, path: &Path, max_tokens: Option<usize>) -> Result<FoundTower> {
        let file = Checkpoint::open(path).or_kind(ErrorKind::Model)?;
        let tower = Tower::new(&self.checkpoint, Some(&file), max_tokens).or_kind(ErrorKind::Model);
        let tower = tower.and_then(|tower| self.check_vocabulary(tower.processor.tokens).map(|()| tower));
        let tower = tower.map_err(|error| Error::new(error.kind(), format!("{}: {error}", path.display())))?;
        let [own_name, model_name] = [&file, &self.checkpoint].map(|file| file.config["general.name"].as_str());
        let note = match (own_name, model_name) {
            (Some(own_name), Some(model_name)) if own_name != model_name && self.mmproj.is_none() => Some(format!(
                "images go through {}, which was made from \"{}\"; if that is another model, give --mmproj",
                path.display(),
                printable(own_name)
            )),
            _ => None,
        };
        Ok(FoundTower { tower, mmproj: Some(path.to_owned()), note })
    }

    /// A model for text alone may have the family and the width of a stray tower, but it lacks the tower's tokens.
    fn check_vocabulary(&self, tokens: &ImageTokens) -> Result<()> {
        let text = &self.checkpoint.text;
        // A GGUF lists its tokens, which saves building the tokenizer twice.
        if let Some(Vocabulary::Gguf(vocabulary)) = &text.vocabulary {
            return check_image_tokens(tokens, |wanted| vocabulary.tokens.iter().any(|token| token == wanted));
        }
        let tokenizer = lowbeam_text::Tokenizer::new(text).or_kind(ErrorKind::Model)?;
        check_image_tokens(tokens, |wanted| tokenizer.id(wanted).is_some())
    }

    /// The mmproj files in a GGUF's folder, best first. Shards often have a folder of their own, within that one, and
    /// so may any GGUF in a repository of the hub.
    fn mmproj_files_beside(&self) -> Vec<PathBuf> {
        let Checkpoint { format: Format::Gguf, files, .. } = &self.checkpoint else { return Vec::new() };
        let Ok(model) = std::path::absolute(&files[0]) else { return Vec::new() };
        let looks_above = files.len() > 1 || model.ancestors().nth(2).is_some_and(is_in_snapshot);
        let folders = model.ancestors().skip(1).take(if looks_above { 2 } else { 1 });
        let mut found = Vec::new();
        for entry in folders.filter_map(|folder| folder.read_dir().ok()).flatten().flatten() {
            let name = entry.file_name().to_string_lossy().to_lowercase().replace(['.', '_'], "-");
            if name.contains("mmproj") && name.ends_with("-gguf") && !name.starts_with('-') {
                found.push((mmproj_type_rank(&name), entry.path()));
            }
        }
        found.sort();
        found.into_iter().map(|(_, path)| path).collect()
    }
}
