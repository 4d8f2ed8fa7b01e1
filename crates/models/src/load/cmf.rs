//! Identifies a CMF file. Its tensors are always in canonical form, whichever way its header describes the model.

use super::{Description, Identified, VISION_TOWER, gguf, hadamard, hf};
use crate::config::Config;
use crate::family::Family;
use crate::formats::cmf::{DESCRIBED_FAMILIES, GGUF_METADATA, HF_CONFIG, PLAIN_NORMS, ZERO_CENTERED_NORMS, qwen4};
use crate::weights::{Layout, Stored};
use crate::{Result, families, vision};
use lowbeam_error::ensure;
use lowbeam_format::SOURCE_CONFIG_KEY;

/// These stand beside a source's config for programs that only list files. The config says the same.
const SUMMARY_KEYS: &[&str] = &["arch_name", "hidden_size", "num_layers", "vocab_size", "mtp"];

pub(super) fn identify(header: &Config, stored: &mut Stored) -> Result<Identified> {
    let arch = header.required("arch", header.section("arch")?)?;
    hadamard::apply_to_cmf(&arch, stored)?;
    if arch.get(vision::CMF_KEY).is_some() {
        stored.skip(VISION_TOWER, vision::is_in_mmproj);
    }
    let zero_centered_norms = match arch.optional_text("norm_style")? {
        None | Some(PLAIN_NORMS) => false,
        Some(ZERO_CENTERED_NORMS) => true,
        Some(other) => return Err(arch.unsupported("norm_style", other)),
    };
    let (family, description) = match (arch.section(SOURCE_CONFIG_KEY)?, qwen4::hf_config(header)?) {
        (Some(source), _) => {
            arch.refuse_unknown(SUMMARY_KEYS)?;
            read_source_config(&source)?
        }
        (None, Some(config)) => read_hf_config(&Config::new(&config)?)?,
        (None, None) => {
            let family = families::of_model_type(arch.text("arch_name")?)?;
            ensure!(
                DESCRIBED_FAMILIES.contains(&family.name),
                "CMF's own keys cannot describe {}: make the file with `lowbeam convert`",
                family.name
            );
            (family, Description::CmfKeys(arch))
        }
    };
    // The tensors of the file's own skills are read when a skill is loaded.
    stored.ignore(|name| name.starts_with("skill."));
    let layout = Layout { zero_centered_norms, ..Layout::HF };
    Ok(Identified { family, layout, description, mtp_prefixes: vec!["model.mtp.".into()] })
}

fn read_source_config(source: &Config) -> Result<(&'static Family, Description)> {
    let identified = if let Some(metadata) = source.section(GGUF_METADATA)? {
        let (family, config) = gguf::family_and_config(&metadata)?;
        (family, Description::Gguf(config))
    } else {
        read_hf_config(&source.required(HF_CONFIG, source.section(HF_CONFIG)?)?)?
    };
    source.refuse_unknown(&[])?;
    Ok(identified)
}

fn read_hf_config(config: &Config) -> Result<(&'static Family, Description)> {
    let (family, text_config) = hf::family_and_text_config(config)?;
    Ok((family, Description::HuggingFace(text_config)))
}
