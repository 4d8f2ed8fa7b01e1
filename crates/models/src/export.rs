//! Respells any checkpoint as CMF, from the record of what its model took. The matrices stay unread.
//!
//! An export checks itself: it builds the model again from the new header and tensors, and compares the two plans.

use crate::config::Config;
use crate::formats::cmf::{self, DESCRIBED_FAMILIES, GGUF_METADATA, HF_CONFIG, PLAIN_NORMS, ZERO_CENTERED_NORMS};
use crate::formats::gguf::ROPE_FACTORS;
use crate::load::{VISION_TOWER, build, build_with_whole_head, hadamard, mtp_layer_count};
use crate::model::Model;
use crate::vision::{self, Tower};
use crate::weights::{Layer, Layout, MatrixRecord, Parameter, Record, TensorKey, VectorKind, VectorRecord};
use crate::{Error, Result};
use lowbeam_codec::Tensor;
use lowbeam_format::{Checkpoint, Format, SOURCE_CONFIG_KEY};
use lowbeam_plan::WeightRole;
use serde_json::{Value, json};

/// What a converter must know about a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The token embedding, the LM head, or a shard of n-gram embeddings.
    Table,
    /// A matrix of a layer.
    Projection,
    /// A small matrix in which an error costs much, such as a router. See [`WeightRole::is_sensitive`].
    Sensitive,
    /// A large matrix of a vision tower.
    Tower,
    /// A norm's weight, a bias, a convolution's kernel, or any other tensor of a vision tower.
    Vector,
}

impl From<WeightRole> for Role {
    fn from(role: WeightRole) -> Self {
        if role.is_vocabulary_table() || role == WeightRole::NgramEmbedding {
            Self::Table
        } else if role.is_sensitive() {
            Self::Sensitive
        } else {
            Self::Projection
        }
    }
}

pub struct Export {
    /// The header's `arch`.
    pub arch: Value,
    /// The tensors in canonical form, in the order of their use.
    pub tensors: Vec<(Tensor, Role)>,
    /// The model that those two make, without its MTP head. Its matrices are views of the tensors of the same names,
    /// and its `skipped` is what the checkpoint holds and the tensors lack.
    pub model: Model,
}

impl Export {
    /// Adds the model's vision tower, with the keys and the names that it has in an mmproj file.
    pub fn add_tower(&mut self, tower: &Tower) {
        self.arch[vision::CMF_KEY] = tower.source.keys.clone().into();
        for (tensor, may_be_quantised) in tower.tensors() {
            self.tensors.push((tensor.clone(), if may_be_quantised { Role::Tower } else { Role::Vector }));
        }
        self.model.skipped.retain(|part| !part.starts_with(VISION_TOWER));
    }

    /// Whether a CMF file stores its norm weights as these tensors do.
    pub fn norms_match(&self, other: &Checkpoint) -> bool {
        (self.arch["norm_style"] == ZERO_CENTERED_NORMS) == (other.config["arch"]["norm_style"] == ZERO_CENTERED_NORMS)
    }
}

/// Describes the model by CMF's own keys if they can, and otherwise by the checkpoint's own config.
pub fn export(checkpoint: &Checkpoint) -> Result<Export> {
    let source = build(checkpoint)?;
    if source.encoder.is_some() {
        return Err(Error::new(
            "CMF cannot hold a model that embeds or reranks: quantise it as it loads, or use a GGUF",
        ));
    }
    // An MTP head that cannot be built is left out, and stays among what is skipped.
    let with_head = build_with_whole_head(checkpoint, None).ok().flatten();
    let whole = with_head.as_ref().unwrap_or(&source);

    let record = &whole.origin.weights;
    let zero_centered_norms = record.layout.zero_centered_norms || source.origin.family.hf_layout.zero_centered_norms;
    let tensors = canonical_tensors(record, zero_centered_norms)?;
    let mut summary = json!({
        "arch_name": source.family,
        "hidden_size": source.hidden,
        "num_layers": source.layers,
        "vocab_size": source.plan.output_width(),
        "norm_style": if zero_centered_norms { ZERO_CENTERED_NORMS } else { PLAIN_NORMS },
    });
    if with_head.is_some() {
        let declared = &checkpoint.config["arch"]["mtp"];
        summary["mtp"] =
            if declared.is_object() { declared.clone() } else { json!({"num_layers": mtp_layer_count(whole)}) };
    }

    let mut export = with_cmf_keys(&source, summary.clone(), tensors.clone())
        .or_else(|_| with_source_config(&source, checkpoint, summary, tensors))
        .map_err(|error| error.map_cause(|cause| format!("CMF cannot describe this model: {cause}")))?;
    export.model.skipped = whole.skipped.clone();
    Ok(export)
}

fn with_cmf_keys(source: &Model, mut arch: Value, mut tensors: Vec<(Tensor, Role)>) -> Result<Export> {
    if !DESCRIBED_FAMILIES.contains(&source.family.as_str()) {
        return Err(Error::new("its keys are not for this family"));
    }
    // These become a key.
    let rope_factors = TensorKey::new(ROPE_FACTORS, Layer::Model(0)).canonical_name();
    tensors.retain(|(tensor, _)| tensor.name() != rope_factors);
    let of_model = tensors.iter().map(|(tensor, _)| tensor).filter(|tensor| !tensor.name().starts_with("model.mtp."));
    cmf::arch::describe(&mut arch, source, &of_model.collect::<Vec<_>>())?;
    checked(source, arch, tensors)
}

fn with_source_config(
    source: &Model,
    checkpoint: &Checkpoint,
    mut arch: Value,
    tensors: Vec<(Tensor, Role)>,
) -> Result<Export> {
    let config = &checkpoint.config;
    let qwen4_config =
        if checkpoint.format == Format::Cmf { cmf::qwen4::hf_config(&Config::new(config)?)? } else { None };
    match checkpoint.format {
        Format::HuggingFace => arch[SOURCE_CONFIG_KEY] = json!({HF_CONFIG: config}),
        Format::Gguf => {
            // Ollama's name for the architecture may not be the family's.
            let prefix = format!("{}.", config["general.architecture"].as_str().unwrap_or_default());
            let mut metadata = config.as_object().cloned().unwrap_or_default();
            metadata.retain(|key, _| key == "general.architecture" || key.starts_with(&prefix));
            arch[SOURCE_CONFIG_KEY] = json!({GGUF_METADATA: metadata});
        }
        Format::Cmf if qwen4_config.is_some() => arch[SOURCE_CONFIG_KEY] = json!({HF_CONFIG: qwen4_config}),
        // Its header describes it already, in one way or the other.
        Format::Cmf => {
            let norm_style = arch["norm_style"].take();
            arch = config["arch"].clone();
            arch["norm_style"] = norm_style;
            // The canonical tensors are in the model's own basis.
            if let Some(keys) = arch.as_object_mut() {
                keys.remove(hadamard::CMF_KEY);
                keys.remove(vision::CMF_KEY);
            }
        }
    }
    checked(source, arch, tensors)
}

/// Builds the model that a header and tensors make, and fails unless it computes what the source does.
fn checked(source: &Model, arch: Value, tensors: Vec<(Tensor, Role)>) -> Result<Export> {
    let model = build(&Checkpoint {
        format: Format::Cmf,
        files: Vec::new(),
        config: json!({"arch": arch}),
        tensors: tensors.iter().map(|(tensor, _)| (tensor.name().into(), tensor.clone())).collect(),
        tables: Vec::new(),
        integers: Default::default(),
        refusals: Default::default(),
        text: Default::default(),
        pipeline: None,
        lineage: Default::default(),
    })?;
    match source.plan.first_difference(&model.plan) {
        Some(difference) => Err(Error::new(difference)),
        None => Ok(Export { arch, tensors, model }),
    }
}

fn canonical_tensors(record: &Record, zero_centered_norms: bool) -> Result<Vec<(Tensor, Role)>> {
    let mut tensors = Vec::new();
    for parameter in &record.parameters {
        match parameter {
            Parameter::Matrix(matrix) if is_copy_of_tied_embedding(matrix, record)? => {}
            Parameter::Matrix(matrix) => tensors.push((canonical_matrix(matrix, &record.layout)?, matrix.role.into())),
            Parameter::Vector(vector) => {
                tensors.push((canonical_vector(vector, &record.layout, zero_centered_norms), Role::Vector));
            }
        }
    }
    Ok(tensors)
}

fn canonical_matrix(record: &MatrixRecord, layout: &Layout) -> Result<Tensor> {
    let name = record.key.canonical_name();
    let matrix = record.matrix.clone();
    let channel_count = if record.channels.are_columns() { matrix.cols() } else { matrix.rows() };
    match (record.channels.stored_order(layout, channel_count), &record.whole_tensor) {
        (Some(order), _) if record.channels.are_columns() => Tensor::view(name, matrix, Some(order)),
        (Some(order), _) => Tensor::view(name, matrix.select_rows(order.iter().copied())?, None),
        // This keeps its codec, so a conversion to the same one copies it.
        (None, Some(tensor)) if tensor.shape().len() == 2 && tensor.is_self_contained() => Ok(tensor.renamed(name)),
        (None, _) => Tensor::view(name, matrix, None),
    }
}

fn canonical_vector(record: &VectorRecord, layout: &Layout, zero_centered_norms: bool) -> Tensor {
    // The logarithm of a decay of 0 is stored as this, whose exponential is 0 in f32.
    const LEAST_LOG: f64 = -200.0;
    let per_channel = if let VectorKind::ConvKernel { taps } = record.kind { taps } else { 1 };
    let channel_count = record.values.len() / per_channel;
    let mut values: Vec<f32> = match record.channels.stored_order(layout, channel_count) {
        Some(order) => {
            order.iter().flat_map(|channel| &record.values[channel * per_channel..][..per_channel]).copied().collect()
        }
        None => record.values.to_vec(),
    };
    for value in &mut values {
        match record.kind {
            VectorKind::NormWeight if zero_centered_norms && !layout.zero_centered_norms => *value -= 1.0,
            VectorKind::Decay if !layout.log_decay => *value = (-f64::from(*value)).ln().max(LEAST_LOG) as f32,
            _ => {}
        }
    }
    let shape = match record.kind {
        VectorKind::ConvKernel { taps } => vec![channel_count, 1, taps],
        _ => vec![channel_count],
    };
    Tensor::from_f32(record.key.canonical_name(), shape, &values)
}

/// Some checkpoints with tied embeddings store the LM head all the same. The new file need not hold it twice.
pub(crate) fn is_copy_of_tied_embedding(head: &MatrixRecord, record: &Record) -> Result<bool> {
    if head.role != WeightRole::LmHead || !record.ties_embeddings {
        return Ok(false);
    }
    let Some(embedding) = record.matrices().find(|matrix| matrix.role == WeightRole::TokenEmbedding) else {
        return Ok(false);
    };
    let head = head.matrix.open()?;
    let embedding = embedding.matrix.open()?;
    let mut head_row = vec![0.0; head.cols()];
    let mut embedding_row = vec![0.0; head.cols()];
    Ok((0..head.rows()).all(|row| {
        head.take_rows(row, &mut head_row);
        embedding.take_rows(row, &mut embedding_row);
        head_row == embedding_row
    }))
}
