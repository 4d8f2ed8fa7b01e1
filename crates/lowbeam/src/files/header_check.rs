//! Refuses a model on the hub by its headers, with the code that would load it.

use crate::{
    error::{ErrorKind, OrKind, Result},
    text::Tokenizer,
};
use lowbeam_format::Checkpoint;
use lowbeam_hub::HeaderCheck;
use std::path::Path;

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
