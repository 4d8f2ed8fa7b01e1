//! The tensors of a multi-token prediction head, named as those of a model with that one layer.

use crate::{Result, spec::Spec, stored::Stored};
use lowbeam_format::{Checkpoint, Format};

pub fn stored<'a>(checkpoint: &'a Checkpoint, spec: &Spec) -> Result<Stored<'a>> {
    let mut stored = Stored::new(checkpoint);
    if checkpoint.format == Format::Gguf {
        let block = format!("blk.{}.", spec.layers);
        stored.ignore(|name| !name.starts_with(&block));
        stored.rename(&block, "blk.0.")?;
        return Ok(stored);
    }
    stored.rename("model.mtp.", "mtp.")?;
    stored.ignore(|name| !name.starts_with("mtp."));
    let names = [
        ("mtp.layers.", "model.layers."),
        ("mtp.pre_fc_norm_embedding.", "mtp.enorm."),
        ("mtp.pre_fc_norm_hidden.", "mtp.hnorm."),
        ("mtp.fc.", "mtp.eh_proj."),
    ];
    names.into_iter().try_for_each(|(from, to)| stored.rename(from, to))?;
    Ok(stored)
}
