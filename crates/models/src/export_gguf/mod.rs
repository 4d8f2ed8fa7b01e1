//! Describes a model as the metadata and the tensors of a GGUF file. The matrices stay unread.
//!
//! A GGUF keeps its own. Any other checkpoint is respelled as llama.cpp's converter would (`keys` and `tensors`), and
//! the model is built again from that and compared.

mod keys;
mod tensors;

use crate::load::{build, build_with_whole_head};
use crate::model::Model;
use crate::weights::{Container, MatrixRecord};
use crate::{Error, Result, Role};
use lowbeam_codec::{Matrix, Tensor};
use lowbeam_error::ensure;
use lowbeam_format::{Checkpoint, Format, GgufMetadata};
use std::collections::HashMap;

/// The families whose keys `keys` knows.
const RESPELLED_FAMILIES: &[&str] = &["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3"];

pub struct GgufExport {
    /// For a source that is no GGUF, this lacks the tokenizer.
    pub metadata: GgufMetadata,
    pub tensors: Vec<GgufTensor>,
    /// The model without its MTP head. Its matrices are views of the tensors, or of their parts, of the same names.
    pub model: Model,
}

pub struct GgufTensor {
    /// If it has parts and is in floats, only its name and its shape count.
    pub stored: Tensor,
    /// Packed experts have different inputs, so each one's matrix is a tensor of its own here, in the order of the
    /// rows. Any other tensor is its own only part.
    pub parts: Vec<Tensor>,
    /// It is [`Role::Vector`] for all that the model does not use as a matrix.
    pub role: Role,
}

pub fn export_gguf(checkpoint: &Checkpoint) -> Result<GgufExport> {
    let source = build(checkpoint)?;
    if checkpoint.format == Format::Gguf {
        return keep(checkpoint, source);
    }
    let family = &source.family;
    ensure!(
        RESPELLED_FAMILIES.contains(&family.as_str()) && source.encoder.is_none(),
        "lowbeam writes GGUF from a GGUF, or from generating models of the families {}, and this one is {family}: \
         write CMF, or convert the GGUF that llama.cpp's convert_hf_to_gguf.py makes",
        RESPELLED_FAMILIES.join(", ")
    );
    respell(checkpoint, &source)
        .map_err(|error| error.map_cause(|cause| format!("GGUF cannot describe this model, so write CMF: {cause}")))
}

fn keep(checkpoint: &Checkpoint, mut model: Model) -> Result<GgufExport> {
    if let Some(table) = checkpoint.tables.first() {
        return Err(Error::new(format!(
            "tensor {table} holds integers, which lowbeam cannot write to GGUF: write CMF"
        )));
    }
    ensure!(
        model.plan.weights().iter().all(|matrix| matrix.input_transform().is_none()),
        "lowbeam cannot write weights in a Hadamard basis to GGUF: write CMF"
    );
    // Every tensor is carried over, whether the model uses it or not.
    model.skipped.clear();
    let with_head = build_with_whole_head(checkpoint, None).ok().flatten();
    let metadata = GgufMetadata::read(&checkpoint.files[0])?;
    assemble(checkpoint, metadata, model, with_head.as_ref(), |record| Ok(record.matrix.clone()))
}

fn respell(checkpoint: &Checkpoint, source: &Model) -> Result<GgufExport> {
    let metadata = keys::describe(checkpoint, source)?;
    let mut respelled = metadata.to_checkpoint()?;
    respelled.tensors = tensors::respell(source)?;
    let mut model = build(&respelled)?;
    if let Some(difference) = source.plan.first_difference(&model.plan) {
        return Err(Error::new(difference));
    }
    model.skipped = source.skipped.clone();
    let by_name: HashMap<String, &MatrixRecord> =
        source.origin.weights.matrices().map(|record| (record.key.canonical_name(), record)).collect();
    assemble(&respelled, metadata, model, None, |record| {
        let name = record.key.canonical_name();
        by_name.get(&name).map(|original| original.matrix.clone()).ok_or_else(|| Error::new(format!("it lacks {name}")))
    })
}

/// Finds each tensor's role and parts. `expert_weights` gives the values of one expert's matrix.
fn assemble(
    checkpoint: &Checkpoint,
    metadata: GgufMetadata,
    mut model: Model,
    with_head: Option<&Model>,
    expert_weights: impl Fn(&MatrixRecord) -> Result<Matrix>,
) -> Result<GgufExport> {
    let origin = with_head.unwrap_or(&model).origin.clone();
    let mut records_by_tensor: HashMap<&str, Vec<&MatrixRecord>> = HashMap::new();
    for record in origin.weights.matrices() {
        records_by_tensor.entry(record.matrix.name()).or_default().push(record);
    }

    let mut tensors = Vec::new();
    // For each tensor of experts, the view that the plan has of each part, with the part.
    let mut replacements: HashMap<&str, Vec<(&Matrix, Tensor)>> = HashMap::new();
    for (name, stored) in &checkpoint.tensors {
        let mut records = records_by_tensor.remove(name.as_str()).unwrap_or_default();
        // A tensor that fuses a sensitive matrix with others is quantised, as llama.cpp does it.
        let roles = records.iter().map(|record| Role::from(record.role));
        let role = roles.min_by_key(|&role| role == Role::Sensitive).unwrap_or(Role::Vector);
        let mut parts = vec![stored.clone()];
        if records.first().is_some_and(|record| matches!(record.container, Some(Container::Experts { .. }))) {
            // The sort is stable, so in a fused tensor each expert's gate stays before its up projection.
            records.sort_by_key(|record| record.key.expert);
            parts.clear();
            for (index, record) in records.into_iter().enumerate() {
                let part = Tensor::view(format!("{name}[{index}]"), expert_weights(record)?, None)?;
                replacements.entry(name).or_default().push((&record.matrix, part.clone()));
                parts.push(part);
            }
        }
        tensors.push(GgufTensor { stored: stored.clone(), parts, role });
    }
    model.plan.map_weights(|matrix, _| {
        let mut parts = replacements.get(matrix.name()).into_iter().flatten();
        parts.find(|(view, _)| view.is(matrix)).map_or_else(|| Ok(matrix.clone()), |(_, part)| part.matrix())
    })?;
    Ok(GgufExport { metadata, tensors, model })
}
