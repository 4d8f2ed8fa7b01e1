//! Where an output file may be written.

use super::{download::Progress, source::resolve};
use crate::error::{Error, Result};
use lowbeam_format::Checkpoint;
use std::path::Path;

/// What a new file is to hold.
#[derive(Clone, Copy)]
pub(crate) enum Contents {
    Model,
    /// A skill, or a model with skills.
    Skills,
    DistilledModel,
}

/// Refuses a name for a CMF file that promises another format.
pub(crate) fn check_name(output: &Path, contents: Contents) -> Result<()> {
    let extension = output.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let what_is_written = match (contents, extension.as_str()) {
        (Contents::Model, "safetensors") => "lowbeam writes CMF files and GGUF",
        (Contents::Skills, "safetensors" | "gguf") => "for skills lowbeam writes CMF files",
        (Contents::DistilledModel, "safetensors" | "gguf") => "distill writes CMF files",
        _ => return Ok(()),
    };
    let better = output.with_extension("cmf");
    Err(Error::invalid_option(format!("{what_is_written}, not {extension}; name the output {}", better.display())))
}

/// Refuses to overwrite any part of a model or a skill that is being read.
pub(crate) fn check_apart(source: &Checkpoint, output: &Path) -> Result<()> {
    if source.has_file(output) {
        let what = if source.is_skill() || source.is_adapter() { "skill" } else { "model" };
        let message = format!("{} is the {what} itself, or a part of it; write to another file", output.display());
        return Err(Error::invalid_option(message));
    }
    Ok(())
}

/// Refuses to overwrite any part of a model or a skill that is yet to be loaded from a path or a hub name. A source
/// that cannot be opened passes, since loading it will report the cause before anything is written.
pub fn check_apart_from_source(source: &Path, output: &Path, mut progress: impl FnMut(Progress)) -> Result<()> {
    if !output.exists() {
        return Ok(());
    }
    let Ok(path) = resolve(source, &mut progress) else { return Ok(()) };
    // One folder can hold both a model and a LoRA adapter.
    for checkpoint in [Checkpoint::open(&path), Checkpoint::open_skill(&path)].iter().flatten() {
        check_apart(checkpoint, output)?;
    }
    Ok(())
}
