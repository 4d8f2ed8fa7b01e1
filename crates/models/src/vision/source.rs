//! A tower's keys and tensors, translated from each format to those of llama.cpp's mmproj files.

use super::towers::{self, TowerKind};
use crate::config::{Config, shown};
use crate::load::hf;
use crate::{Error, Result};
use lowbeam_codec::Tensor;
use lowbeam_error::ensure;
use lowbeam_format::{Checkpoint, Format};
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;

/// The key of a CMF header's `arch` that holds a tower's keys.
pub const CMF_KEY: &str = "vision_tower";
const PROJECTOR_TYPE: &str = "projector_type";

/// Ollama's name for a key, and llama.cpp's.
const OLLAMA_KEYS: [(&str, &str); 2] = [("shortest_edge", "image_min_pixels"), ("longest_edge", "image_max_pixels")];

#[derive(Clone)]
pub struct TowerSource {
    /// The keys under `clip.vision.`. Some are lowbeam's own, for what llama.cpp has built in.
    pub keys: Map<String, Value>,
    pub tensors: BTreeMap<String, Tensor>,
}

/// Whether an mmproj file would have a tensor of this name for images. It may have others for sound.
pub fn is_in_mmproj(name: &str) -> bool {
    name.starts_with("v.") || (name.starts_with("mm.") && !name.starts_with("mm.a."))
}

pub(super) fn is_in(model: &Checkpoint) -> bool {
    model.tensors.keys().any(|name| is_in_mmproj(name) || hf::is_for_images(name))
}

impl TowerSource {
    pub(super) fn of_mmproj(file: &Checkpoint) -> Result<Self> {
        ensure!(file.is_mmproj(), "this is no mmproj file: give the GGUF whose name has \"mmproj\" in it");
        let mut keys = keys_under(&file.config, "clip.vision.");
        ensure!(!keys.is_empty(), "the mmproj file has no vision tower: use the model's own");
        // A file with a tower for sound too names each one's type under its own prefix.
        keys.entry(PROJECTOR_TYPE).or_insert(file.config["clip.projector_type"].clone());
        Self::with_tensors(keys, file, &[])
    }

    /// The tower in the files of a model of this family.
    pub(super) fn of_model(model: &Checkpoint, family: &str) -> Result<Self> {
        let kind = towers::of_family(family);
        match model.format {
            Format::HuggingFace => Self::of_hugging_face(model, kind?),
            Format::Gguf => Self::of_ollama(model, kind?),
            Format::Cmf => {
                let keys = model.config["arch"][CMF_KEY].as_object().cloned().unwrap_or_default();
                Self::with_tensors(keys, model, &[])
            }
        }
    }

    fn of_hugging_face(model: &Checkpoint, kind: &TowerKind) -> Result<Self> {
        if let Some((_, refusal)) = model.refusals.iter().find(|(name, _)| hf::is_for_images(name)) {
            return Err(Error::new(refusal));
        }
        let Some(processor) = model.image_processor_config()? else {
            return Err(Error::new(
                "its folder lacks preprocessor_config.json: put that there, which `lowbeam pull NAME` does for a model \
                 from the hub",
            ));
        };
        let processor = Config::new(&processor)?;
        let config = Config::new(&model.config)?;
        let vision = config.required("vision_config", config.section("vision_config")?)?;
        let keys = (kind.keys_from_hf)(&towers::HfConfigs { config, vision, processor: processor.clone() })?;

        let mut source = Self::with_tensors(Map::new(), model, kind.hf_names)?;
        source.keys.insert(PROJECTOR_TYPE.into(), kind.projector_type.into());
        for name in kind.hf_zero_centered_norms {
            if let Some(tensor) = source.tensors.get_mut(*name) {
                let weights: Vec<f32> = tensor.to_f32()?.iter().map(|weight| 1.0 + weight).collect();
                *tensor = Tensor::from_f32(*name, vec![weights.len()], &weights);
            }
        }
        Ok(source.with_defaults(keys).with_defaults(colour_keys(&processor)?))
    }

    /// Ollama keeps a tower in its model's GGUF, with keys under the architecture's name.
    fn of_ollama(model: &Checkpoint, kind: &TowerKind) -> Result<Self> {
        let architecture = model.config["general.architecture"].as_str().unwrap_or_default();
        let mut keys = keys_under(&model.config, &format!("{architecture}.vision."));
        keys.extend(keys_under(&model.config, &format!("{architecture}.mm.")));
        for (ollama_key, usual_key) in OLLAMA_KEYS {
            if let Some(value) = keys.remove(ollama_key).filter(|value| value != 0) {
                keys.insert(usual_key.into(), value);
            }
        }
        keys.insert(PROJECTOR_TYPE.into(), kind.projector_type.into());
        Self::with_tensors(keys, model, kind.ollama_names)
    }

    /// Takes a file's tensors that are for images. In their names, each first text of `synonyms` becomes the second.
    fn with_tensors(keys: Map<String, Value>, file: &Checkpoint, synonyms: &[(&str, &str)]) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for (name, tensor) in file.tensors.iter().filter(|(name, _)| is_in_mmproj(name) || hf::is_for_images(name)) {
            let name = name.strip_prefix("model.").unwrap_or(name).to_owned();
            let name = synonyms.iter().fold(name, |name, (from, to)| name.replace(from, to));
            let is_new = tensors.insert(name.clone(), tensor.renamed(&name)).is_none();
            ensure!(is_new, "the checkpoint holds {} under two names", shown(name));
        }
        Ok(Self { keys, tensors })
    }

    /// Fills absent keys from an object.
    pub(super) fn with_defaults(mut self, defaults: Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            self.keys.entry(key).or_insert(value.clone());
        }
        self
    }

    pub(super) fn kind(&self) -> Result<&'static TowerKind> {
        towers::of_projector_type(self.keys.get(PROJECTOR_TYPE).and_then(Value::as_str).unwrap_or("none"))
    }
}

fn keys_under(metadata: &Value, prefix: &str) -> Map<String, Value> {
    let entries = metadata.as_object().into_iter().flatten();
    entries.filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.to_owned(), value.clone()))).collect()
}

/// The settings that all of transformers' image processors spell alike.
fn colour_keys(processor: &Config) -> Result<Value> {
    processor.expect("do_resize", true)?;
    processor.expect("do_rescale", true)?;
    processor.optional_number("rescale_factor", 1.0 / 255.01..=1.0 / 254.99)?;
    let resample = processor.get("resample");
    Ok(match processor.optional_flag("do_normalize")? {
        Some(false) => json!({"resample": resample, "image_mean": [0, 0, 0], "image_std": [1, 1, 1]}),
        _ => json!({
            "resample": resample, "image_mean": processor.get("image_mean"), "image_std": processor.get("image_std"),
        }),
    })
}
