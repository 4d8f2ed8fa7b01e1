//! Identifies a GGUF file.

use super::{AUDIO_TOWER, Description, Identified, MTP_TABLES, VISION_TOWER, hadamard, hf, ollama};
use crate::config::Config;
use crate::family::{Architecture, Family};
use crate::formats::gguf::mtp_blocks;
use crate::vision::is_in_mmproj;
use crate::weights::{Stored, Weights};
use crate::{Result, families};

/// The names that converters have given to the usual order of weights.
const USUAL_DATA_LAYOUTS: &[&str] = &["reference", "Meta AI original pth"];

/// The prefixes of keys that a family may leave unread: the tensors' shapes repeat them, or they do not bear on text.
const HARMLESS_KEYS: &[&str] = &[
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "vision.",
    "audio.",
    "mm.",
];

pub(super) fn identify(metadata: &Config, stored: &mut Stored) -> Result<Identified> {
    let (family, config) = family_and_config(metadata)?;
    hadamard::apply_to_gguf(metadata, &config, stored)?;
    stored.skip(AUDIO_TOWER, |name| name.starts_with("a.") || name.starts_with("mm.a."));
    // Ollama leaves some of a tower's tensors the names that they have in transformers.
    stored.skip(VISION_TOWER, |name| is_in_mmproj(name) || hf::is_for_images(name));
    stored.skip(MTP_TABLES, |name| name.contains(".nextn.embed_tokens.") || name.contains(".nextn.shared_head_head."));
    ollama::translate_tensors(metadata, stored)?;
    let mtp_prefixes = mtp_blocks(&config)?.map(|block| format!("blk.{block}.")).collect();
    Ok(Identified { family, layout: family.gguf_layout, description: Description::Gguf(config), mtp_prefixes })
}

/// Finds the metadata's family, and the keys under its architecture's name.
pub fn family_and_config(metadata: &Config) -> Result<(&'static Family, Config)> {
    metadata.expect("general.type", "model")?;
    metadata.expect("general.quantization_version", 2)?;
    let architecture = metadata.text("general.architecture")?;
    let family = families::of_gguf_metadata(metadata, ollama::usual_architecture(architecture))?;
    let config = ollama::translate_keys(architecture, metadata.under(&format!("{architecture}.")))?;
    config.expect("attention.causal", true)?;
    if let Some(data_layout) = config.optional_text("tensor_data_layout")?
        && !USUAL_DATA_LAYOUTS.contains(&data_layout)
    {
        return Err(config.unsupported("tensor_data_layout", data_layout));
    }
    Ok((family, config))
}

pub fn read_architecture(family: &Family, config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let architecture = (family.from_gguf)(config, weights)?;
    config.refuse_unread(HARMLESS_KEYS)?;
    Ok(architecture)
}
