//! Tells whether saved work is that of this very conversion.

use super::{Conversion, DataSource};
use crate::{
    Options, Result,
    saved_work::{self, Key, SavedWork},
};
use lowbeam_codec::Tensor;
use lowbeam_format::Checkpoint;
use std::path::Path;

/// A device's free memory varies. A conversion that is to fit it resumes with its old size, if the new one differs by
/// no more than that divided by this.
const RESUMED_SIZE_DIVISOR: u64 = 20;

impl Conversion {
    /// Looks for what an interrupted conversion has left beside the new file's `path`, and adds notes on that.
    /// `hardware_identity` names the kinds of the devices that will calibrate. Call it before [`run`](Self::run).
    pub fn find_saved_work(&mut self, path: &Path, hardware_identity: &str) -> Result<()> {
        if self.data_source.is_some() {
            let mut work = SavedWork::open(path)?;
            if let Some(found) = work.found().filter(|_| self.device_to_fit.is_some())
                && let Some((old, new)) = found.size.zip(self.options.size)
                && old.abs_diff(new) <= old / RESUMED_SIZE_DIVISOR
                && found.key == self.key(found.size, hardware_identity)
            {
                self.options.size = found.size;
            }
            work.label.size = self.options.size;
            work.label.key = self.key(self.options.size, hardware_identity);
            let folder = work.folder().display();
            self.notes.push(if work.is_ours() {
                format!("resuming the interrupted conversion whose work is in {folder}")
            } else if work.found().is_some() {
                format!("{folder} is from another model, text, version, device or options, and will be replaced")
            } else {
                format!("the work is kept in {folder} until it is done, so the same command can resume it")
            });
            self.saved_work = Some(work);
        }
        self.notes.extend(saved_work::note_other_folders(path, self.saved_work.as_ref()));
        Ok(())
    }

    /// The key of this conversion, if it had that size.
    fn key(&self, size: Option<u64>, hardware_identity: &str) -> Key {
        // Builds between two releases have the same version, but hardly the same length.
        let program_len = std::env::current_exe().and_then(|path| path.metadata()).map(|file| file.len()).ok();
        let version = (env!("CARGO_PKG_VERSION"), program_len);
        let options = Options { size, ..self.options.clone() };
        let fitted = self.device_to_fit.as_ref().map(|device| device.describe());
        let tensors: Vec<&Tensor> = self.tensors.iter().map(|(tensor, _)| tensor).collect();
        // The tokenizer bears on the bytes only through these.
        let tokens = self.data_source.as_ref().map(|source| match source {
            DataSource::Text(dataset) => &dataset.tokens[..],
            DataSource::Model(generation) => generation.bos.as_slice(),
        });
        let inputs = (version, hardware_identity, options, fitted, &self.source_identity, tensors, tokens);
        saved_work::key_of(&format!("{inputs:?}"))
    }
}

/// Describes a source by its config, and by the name, the length and the time of change of each file of weights.
pub fn identity_of(checkpoint: &Checkpoint) -> String {
    let mut identity = checkpoint.config.to_string();
    for path in &checkpoint.files {
        let state = path.metadata().map(|file| (file.len(), file.modified().ok())).ok();
        identity += &format!("{:?} {state:?}", path.file_name());
    }
    identity
}
