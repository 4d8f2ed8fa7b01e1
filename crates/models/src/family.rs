//! What a model family's file provides.

use crate::builder::{Dimensions, ModelBuilder};
use crate::config::Config;
use crate::weights::{Layout, Weights};
use crate::{Error, Result};
use lowbeam_plan::Value;

/// A family of models that share a forward pass. `families/mod.rs` lists them all.
pub struct Family {
    /// Its `model_type` in Hugging Face configs. The text model inside a multimodal one adds `_text`.
    pub name: &'static str,
    /// How the names of its classes in transformers begin, as in `LlamaForCausalLM`.
    pub class: &'static str,
    /// Its `general.architecture` in GGUF.
    pub gguf_name: &'static str,
    /// How Hugging Face checkpoints name and store its tensors.
    pub hf_layout: Layout,
    /// How llama.cpp's converter names and stores its tensors.
    pub gguf_layout: Layout,
    /// Reads the text model's `config.json`.
    pub from_hf: fn(&Config) -> Result<Box<dyn Architecture>>,
    /// Reads the GGUF metadata under `gguf_name`. GGUF tells some things only by which tensors exist. A key that this
    /// leaves unread refuses the file.
    pub from_gguf: fn(&Config, &mut Weights) -> Result<Box<dyn Architecture>>,
    /// The keys that make a tiny Llama's `config.json`, of this hidden size, one with all that marks the family. The
    /// conformance cases run that model on every back end.
    pub tiny_config: fn(usize) -> serde_json::Value,
}

/// One model of a family, with its config read.
pub trait Architecture {
    fn dimensions(&self) -> Dimensions;

    /// Adds the ops from the token ids to the logits, and returns the logits.
    fn forward(&self, model: &mut ModelBuilder) -> Result<Value>;

    /// Adds the multi-token prediction head, after `forward`. It returns the draft logits.
    fn mtp_head(&self, _model: &mut ModelBuilder) -> Result<Value> {
        Err(Error::new("lowbeam runs none for this family"))
    }
}
