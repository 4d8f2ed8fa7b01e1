//! The kinds of vision tower.

mod gemma4;
mod qwen;
mod siglip;

use super::Tower;
use super::builder::TowerBuilder;
use crate::config::{Config, shown};
use crate::{Error, Result};
use serde_json::Value;

/// Where two kinds serve one family, a tower in a model's own files is of the first.
const ALL: &[TowerKind] = &[siglip::IDEFICS3, siglip::GEMMA3, qwen::QWEN, gemma4::GEMMA4, gemma4::GEMMA4_UNIFIED];

pub struct TowerKind {
    /// Its `clip.projector_type` in an mmproj file.
    pub projector_type: &'static str,
    /// The families of its text models.
    pub families: &'static [&'static str],
    /// Parts of its tensors' names on Hugging Face, each with the part in an mmproj file. They are replaced in order.
    pub hf_names: &'static [(&'static str, &'static str)],
    /// The same for Ollama's files.
    pub ollama_names: &'static [(&'static str, &'static str)],
    /// The norm weights that Hugging Face stores less 1, by their names in an mmproj file.
    pub hf_zero_centered_norms: &'static [&'static str],
    /// Gives the keys of an mmproj file. Those that are null are left out.
    pub keys_from_hf: fn(&HfConfigs) -> Result<Value>,
    pub build: fn(&mut TowerBuilder) -> Result<Tower>,
}

/// What a Hugging Face folder says about a tower.
pub struct HfConfigs {
    /// The whole `config.json`.
    pub config: Config,
    /// Its `vision_config`.
    pub vision: Config,
    /// The settings of the image processor.
    pub processor: Config,
}

impl TowerKind {
    pub fn serves(&self, family: &str) -> bool {
        self.families.contains(&family)
    }
}

pub fn of_family(family: &str) -> Result<&'static TowerKind> {
    ALL.iter().find(|kind| kind.serves(family)).ok_or_else(|| unsupported(family))
}

pub fn of_projector_type(name: &str) -> Result<&'static TowerKind> {
    ALL.iter().find(|kind| kind.projector_type == name).ok_or_else(|| unsupported(name))
}

fn unsupported(name: &str) -> Error {
    Error::new(format!(
        "lowbeam does not run the vision tower of {}: use Qwen3-VL, Qwen3.5 or later, Gemma 3 or 4, or SmolVLM",
        shown(name)
    ))
}
