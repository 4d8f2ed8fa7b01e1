//! How a text model takes an image's embeddings. Its plan has these features only if it is loaded with a tower.

use crate::config::Config;
use crate::limits::{MAX_HEAD_DIM, MAX_WIDTH};
use crate::{Result, encoder, load};
use lowbeam_error::ensure;
use lowbeam_format::{Checkpoint, Format};
use serde_json::{Value, json};

/// These keys stand among a tower's own, so that a CMF file keeps them.
pub(super) const MROPE_SECTIONS: &str = "decoder.mrope_sections";
pub(super) const IS_BIDIRECTIONAL: &str = "decoder.bidirectional";

#[derive(Clone, Copy, Default)]
pub struct ImageInput {
    /// The first layers, after each of which a further part of the image's features is added (DeepStack).
    pub deepstack_layers: usize,
    /// With interleaved M-RoPE, how many pairs turn by the time, the row and the column.
    pub mrope_sections: Option<[usize; 3]>,
    pub(crate) bidirectional: BidirectionalLayers,
}

/// The layers in which an image's tokens see its later tokens too.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum BidirectionalLayers {
    #[default]
    None,
    Sliding,
    All,
}

impl ImageInput {
    pub(crate) fn sees_whole_images(&self, window: Option<usize>) -> bool {
        match self.bidirectional {
            BidirectionalLayers::None => false,
            BidirectionalLayers::Sliding => window.is_some(),
            BidirectionalLayers::All => true,
        }
    }
}

/// What a tower must know about its text model.
pub(super) struct Decoder {
    pub family: &'static str,
    pub hidden: usize,
    /// Those of the keys above that its config gives.
    pub keys: Value,
}

impl Decoder {
    pub fn of(model: &Checkpoint) -> Result<Self> {
        ensure!(!encoder::is_encoder(model), "lowbeam embeds and reranks only text");
        let (family, config) = load::family_and_config(model)?;
        let hidden = match config.optional_size("embedding_length", MAX_WIDTH)? {
            Some(hidden) => hidden,
            None => config.size("hidden_size", MAX_WIDTH)?,
        };
        // GGUF does not say. Of the published Gemma 4s, those with per-layer embeddings are the causal ones.
        let is_bidirectional = match config.get("embedding_length") {
            Some(_) => config.count("embedding_length_per_layer_input", MAX_WIDTH)? == 0,
            None => {
                const KEY: &str = "use_bidirectional_attention";
                let default = (family.name == "gemma4_unified").then_some("vision");
                config.with_defaults(json!({KEY: default})).get(KEY).is_some_and(|value| value == "vision")
            }
        };
        let mut keys = json!({});
        if family.name.starts_with("gemma4") {
            keys[IS_BIDIRECTIONAL] = is_bidirectional.into();
        } else if family.name.starts_with("qwen") {
            let default = if family.name.starts_with("qwen3_vl") { [24, 20, 20] } else { [11, 11, 10] };
            keys[MROPE_SECTIONS] = stated_mrope_sections(model, &config).unwrap_or(json!(default));
        }
        Ok(Self { family: family.name, hidden, keys })
    }
}

fn stated_mrope_sections(model: &Checkpoint, config: &Config) -> Option<Value> {
    let in_section = |key| config.get(key)?.get("mrope_section");
    let of_ollama = || {
        let architecture = model.config["general.architecture"].as_str().filter(|_| model.format == Format::Gguf)?;
        model.config.get(format!("{architecture}.mrope_sections"))
    };
    let of_hf = in_section("rope_scaling").or_else(|| in_section("rope_parameters"));
    of_hf.or_else(|| config.get("rope.dimension_sections")).or_else(of_ollama).cloned()
}

/// GGUF has a fourth section, which is empty.
pub(super) fn mrope_sections(keys: &Config) -> Result<[usize; 3]> {
    let pairs = |value: &Value| Some(value.as_u64()?.min(MAX_HEAD_DIM as u64) as usize);
    match keys.required(MROPE_SECTIONS, keys.entries(MROPE_SECTIONS, pairs)?)?[..] {
        [time, rows, columns] | [time, rows, columns, 0] => Ok([time, rows, columns]),
        ref other => Err(keys.unsupported(MROPE_SECTIONS, json!(other))),
    }
}
