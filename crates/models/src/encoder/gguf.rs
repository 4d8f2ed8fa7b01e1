//! An encoder in a GGUF file. It records the pooling, but neither prompts nor whether to normalise.

use super::{Dense, Encoder, HeadActivation, Headless, PairFormat, Pooling, one_sided_window};
use crate::builder::Direction;
use crate::config::Config;
use crate::families::{self, encoders};
use crate::family::Family;
use crate::limits::MAX_CONTEXT;
use crate::load::gguf::read_architecture;
use crate::model::Model;
use crate::weights::{Stored, Weights};
use crate::{Error, Result};
use lowbeam_error::ensure;
use lowbeam_format::Checkpoint;

const GEMMA: &str = "gemma-embedding";
const QWEN3: &str = "qwen3";

// The values of `pooling_type`, which are llama.cpp's `llama_pooling_type`.
const POOLING_NONE: usize = 0;
const POOLING_MEAN: usize = 1;
const POOLING_CLS: usize = 2;
const POOLING_LAST: usize = 3;
const POOLING_RANK: usize = 4;

/// The family, if the file is an encoder.
pub(super) fn family(checkpoint: &Checkpoint) -> Option<&'static Family> {
    match checkpoint.config["general.architecture"].as_str()? {
        GEMMA => families::of_model_type("gemma3").ok(),
        QWEN3 if checkpoint.config["qwen3.pooling_type"].as_u64()? > 0 => families::of_model_type(QWEN3).ok(),
        architecture => encoders::ALL.iter().find(|family| family.gguf_name == architecture),
    }
}

pub(super) fn build(family: &'static Family, checkpoint: &Checkpoint, stored: &mut Stored) -> Result<(Model, Encoder)> {
    let metadata = Config::new(&checkpoint.config)?;
    metadata.expect("general.quantization_version", 2)?;
    let architecture = metadata.text("general.architecture")?;
    let mut config = metadata.under(&format!("{architecture}."));
    let direction = if architecture == QWEN3 { Direction::Causal } else { Direction::Bidirectional };
    config.expect("attention.causal", direction == Direction::Causal)?;

    // llama.cpp's server and Ollama both normalise.
    let mut encoder = Encoder { normalizes: true, max_tokens: MAX_CONTEXT, ..Encoder::default() };
    match config.count("pooling_type", POOLING_RANK)? {
        _ if Dense::is_stored(stored, "cls.output") => read_reranker(direction, stored, &mut encoder)?,
        POOLING_MEAN => encoder.pooling = Pooling::Mean,
        POOLING_CLS => encoder.pooling = Pooling::First,
        POOLING_LAST => encoder.pooling = Pooling::Last,
        POOLING_NONE => return Err(Error::new("the file names no pooling: run the model from its safetensors")),
        _ => return Err(Error::new("the file is a reranker without its head: run the model from its safetensors")),
    }
    if architecture == GEMMA {
        const WINDOW: &str = "attention.sliding_window";
        config.set(WINDOW, one_sided_window(config.size(WINDOW, MAX_CONTEXT)?));
        read_gemma_head(stored, &mut encoder)?;
    }
    // The head's tensors repeat what these say.
    for key in
        ["classifier.output_labels", "dense_2_feat_in", "dense_2_feat_out", "dense_3_feat_in", "dense_3_feat_out"]
    {
        config.remove(key);
    }

    stored.skip("the LM head", |name| name == "output.weight");
    let mut weights = Weights::new(stored, family.gguf_layout);
    let architecture = read_architecture(family, &config, &mut weights)?;
    Ok((Headless { architecture, direction }.build(family, weights)?, encoder))
}

fn read_reranker(direction: Direction, stored: &mut Stored, encoder: &mut Encoder) -> Result<()> {
    encoder.normalizes = false;
    if direction == Direction::Causal {
        let yes_and_no = Dense::take(stored, "cls.output", HeadActivation::Identity)?;
        encoder.head = vec![yes_and_no, Dense::difference(HeadActivation::Sigmoid)?];
        encoder.pooling = Pooling::Last;
        encoder.pair_format = Some(PairFormat::Template { add_generation_prompt: false });
        return Ok(());
    }
    ensure!(
        Dense::is_stored(stored, "cls"),
        "llama.cpp's converter has left out this reranker's pooler, so its scores would be wrong: run the model from \
         its safetensors"
    );
    let pooler = Dense::take(stored, "cls", HeadActivation::Tanh)?;
    encoder.head = vec![pooler, Dense::take(stored, "cls.output", HeadActivation::Sigmoid)?];
    encoder.pooling = Pooling::First;
    encoder.pair_format = Some(PairFormat::Separated);
    Ok(())
}

/// The converter writes the dense layers only on request.
fn read_gemma_head(stored: &mut Stored, encoder: &mut Encoder) -> Result<()> {
    if !Dense::is_stored(stored, "dense_2") {
        let note = "the file lacks EmbeddingGemma's dense layers, so its embeddings differ from the original's; \
                    convert it with --sentence-transformers-dense-modules";
        encoder.notes.push(note.into());
        return Ok(());
    }
    for stem in ["dense_2", "dense_3"] {
        encoder.head.push(Dense::take(stored, stem, HeadActivation::Identity)?);
    }
    Ok(())
}
