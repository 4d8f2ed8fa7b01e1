//! What is particular to writing GGUF: its metadata, and the type of each tensor, from a `mix` or for a `size`.

mod mix;
mod size;

pub use mix::Mix;
pub use size::{SizeChoice, commonest_codec};

use crate::{
    Options, Result,
    codec_choice::{CodecChoice, check_patterns, note_misfits},
    target::Target,
};
use lowbeam_codec::{Codec, Tensor};
use lowbeam_format::{Checkpoint, Format, GgufEntry, GgufMetadata, GgufValue};
use lowbeam_models::{GgufTensor, Model, Role};
use lowbeam_plan::Op;
use mix::ModelShape;
use std::collections::BTreeMap;

/// ggml's `GGML_QNT_VERSION`.
const QUANTIZATION_VERSION: u32 = 2;
/// llama-quantize leaves the matrices whose names contain one of these as they are.
const KEPT_MATRICES: [&str; 4] = ["per_layer_model_proj", "indexer.q_proj", "indexer.k_proj", "engram_gate"];

/// A GGUF file whose types have been chosen.
pub struct GgufFile {
    pub model: Model,
    pub metadata: GgufMetadata,
    pub entries: Vec<GgufEntry>,
    /// The parts of all entries.
    pub tensors: Vec<(Tensor, Role)>,
    pub codecs: CodecChoice,
}

/// `name` is the model's, for a source that is no GGUF.
pub fn plan(checkpoint: &Checkpoint, name: &str, options: &Options) -> Result<GgufFile> {
    let mix = options.gguf_mix()?;
    let export = lowbeam_models::export_gguf(checkpoint)?;
    let model = export.model;
    let mut metadata = export.metadata;
    if checkpoint.format == Format::Gguf {
        // These tell how the source was quantised.
        metadata.remove_under("quantize.");
        // A model from Ollama's store may have its template beside the file. An encoder's is not for chats.
        if model.encoder.is_none() {
            metadata.add_template_if_missing(&checkpoint.text);
        }
    } else {
        metadata.set("general.name", GgufValue::Text(name));
        metadata.set_text(&lowbeam_text::for_gguf(&checkpoint.text, model.plan.output_width())?);
    }
    metadata.set("general.quantization_version", GgufValue::U32(QUANTIZATION_VERSION));

    let whole_tensors: Vec<_> = export.tensors.iter().map(|tensor| (tensor.stored.clone(), tensor.role)).collect();
    check_patterns(&whole_tensors, options)?;
    let shape = model_shape(&model, &export.tensors);
    let mut entries = Vec::new();
    let mut tensors = Vec::new();
    let mut targets = BTreeMap::new();
    let mut misfits = BTreeMap::<_, Vec<&str>>::new();
    for tensor in &export.tensors {
        let stored = &tensor.stored;
        let mut parts = std::slice::from_ref(stored);
        if let Some(wanted) = wanted_type(tensor, mix, &shape, options) {
            let codec = mix::fit_to_width(wanted, stored.matrix()?.cols());
            if codec != wanted {
                misfits.entry((wanted, codec)).or_default().push(stored.name());
            }
            // A tensor that is in its type already is copied, unless a size may yet give it another.
            if codec != stored.codec() || codec.is_float() || options.size.is_some() {
                parts = &tensor.parts;
                targets.extend(parts.iter().map(|part| (part.name().into(), Target::Fixed(codec))));
            }
        }
        let part_names = parts.iter().map(|part| part.name().into()).collect();
        entries.push(GgufEntry { name: stored.name().into(), shape: stored.shape().into(), parts: part_names });
        tensors.extend(parts.iter().map(|part| (part.clone(), tensor.role)));
    }

    let mut notes = note_misfits(misfits);
    if targets.values().any(|target| target.codec() == Codec::Q2K) {
        notes.push("Q2_K loses much of each weight, which ruins a small model".into());
    }
    let is_lossless = targets.values().all(|target| target.codec().is_float());
    Ok(GgufFile { model, metadata, entries, tensors, codecs: CodecChoice { targets, is_lossless, notes } })
}

/// Gives `None` for a tensor that is copied.
fn wanted_type(tensor: &GgufTensor, mix: Mix, shape: &ModelShape, options: &Options) -> Option<Codec> {
    let name = tensor.stored.name();
    // llama.cpp adds a row of the token types as it is stored, so it cannot run them quantised.
    if tensor.role == Role::Vector || name == "token_types.weight" {
        return None;
    }
    // Models such as gpt-oss are trained in MXFP4, so any other type would only add bytes or errors.
    let is_native = tensor.stored.codec() == Codec::GgufMxfp4;
    let is_kept = is_native || tensor.role == Role::Sensitive || KEPT_MATRICES.iter().any(|part| name.contains(part));
    let usual = if options.size.is_some() { mix.main } else { mix.type_of(name, shape) };
    options.kept_codec(name).or((!is_kept).then_some(usual))
}

fn model_shape(model: &Model, tensors: &[GgufTensor]) -> ModelShape {
    let names = || tensors.iter().map(|tensor| tensor.stored.name());
    let mut value_layers: Vec<usize> =
        names().filter(|name| mix::is_value_projection(name)).filter_map(mix::layer_of).collect();
    value_layers.sort_unstable();
    let has_tied_head = names().all(|name| name != "output.weight");
    let mut shape = ModelShape { layers: model.layers, gqa: 1, experts: 0, has_tied_head, value_layers };
    for node in model.plan.nodes() {
        match &node.op {
            Op::Attention { attention, .. } => shape.gqa = attention.heads / attention.kv_heads,
            op @ Op::Experts { weights, .. } if !model.plan.is_matmul_by_head(op) => shape.experts = weights.len(),
            _ => {}
        }
    }
    shape
}
