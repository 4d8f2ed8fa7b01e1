//! Where a CMF file may be written.

use crate::{Error, ErrorKind, Result};
use lowbeam_format::Checkpoint;
use std::path::Path;

/// Refuses a name that promises another format.
pub(crate) fn check_name(output: &Path) -> Result<()> {
    let extension = output.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    if ["gguf", "safetensors"].contains(&extension.as_str()) {
        let better = output.with_extension("cmf");
        let message = format!("lowbeam writes CMF files, not {extension}; name the output {}", better.display());
        return Err(Error::new(ErrorKind::InvalidOption, message));
    }
    Ok(())
}

/// Refuses to overwrite any part of a model that is being read.
pub(crate) fn check_apart(source: &Checkpoint, output: &Path) -> Result<()> {
    if source.has_file(output) {
        let message = format!("{} is the model itself, or a part of it; write to another file", output.display());
        return Err(Error::new(ErrorKind::InvalidOption, message));
    }
    Ok(())
}
