//! Gives a model's tensors the names, the order of rows and the norm weights that llama.cpp's converter gives them.

use crate::export::is_copy_of_tied_embedding;
use crate::formats::gguf::ROPE_FACTORS;
use crate::model::Model;
use crate::rope::{RopeArgs, Scaling};
use crate::weights::{Channels, Layer, Layout, MatrixRecord, Parameter, TensorKey, VectorKind, VectorRecord};
use crate::{Error, Result};
use lowbeam_codec::{Codec, Tensor};
use lowbeam_error::ensure;
use lowbeam_plan::WeightRole;
use std::{collections::BTreeMap, sync::Arc};

/// The tensors by name. Those that pack experts have only their shapes, and hold zeros.
pub fn respell(model: &Model) -> Result<BTreeMap<String, Tensor>> {
    let record = &model.origin.weights;
    let layout = &model.origin.family.gguf_layout;
    let name_of = |key: TensorKey| {
        layout.name(key).ok_or_else(|| Error::new(format!("it has no name for {}", key.canonical_name())))
    };
    let mut tensors = Vec::new();
    let mut expert_shapes = BTreeMap::new();
    for parameter in &record.parameters {
        let name = name_of(parameter.key())?;
        match parameter {
            Parameter::Matrix(matrix) if is_copy_of_tied_embedding(matrix, record)? => {}
            Parameter::Matrix(MatrixRecord { key: TensorKey { expert: Some(expert), .. }, matrix, .. }) => {
                expert_shapes.insert(name, vec![expert + 1, matrix.rows(), matrix.cols()]);
            }
            Parameter::Matrix(matrix) => {
                let is_gemma2_head = matrix.role == WeightRole::LmHead && model.family == "gemma2";
                ensure!(!is_gemma2_head, "llama.cpp takes Gemma 2's embedding for its LM head");
                tensors.push(respell_matrix(name, matrix, layout)?);
            }
            Parameter::Vector(vector) if vector.kind == VectorKind::RopeFactors => {}
            Parameter::Vector(vector) => tensors.push(respell_vector(name, vector, &record.layout, layout)),
        }
    }
    if let Some(divisors) = rope_divisors(model)? {
        let name = name_of(TensorKey::new(ROPE_FACTORS, Layer::Model(0)))?;
        tensors.push(Tensor::from_f32(name, vec![divisors.len()], &divisors));
    }

    // Tensors of one length share their zeros, whose pages are never touched.
    let mut zeros_by_len = BTreeMap::new();
    for (name, shape) in expert_shapes {
        let len = 2 * shape.iter().product::<usize>();
        let zeros = zeros_by_len.entry(len).or_insert_with(|| Arc::new(vec![0u8; len]));
        tensors.push(Tensor::new(name, Codec::F16, shape, zeros.clone())?);
    }
    Ok(tensors.into_iter().map(|tensor| (tensor.name().into(), tensor)).collect())
}

fn respell_matrix(name: String, record: &MatrixRecord, layout: &Layout) -> Result<Tensor> {
    match (canonical_order(record.channels, layout, record.matrix.rows()), &record.whole_tensor) {
        (Some(order), _) => Tensor::view(name, record.matrix.select_rows(order)?, None),
        // A router stays a view, which makes it the f32 that llama.cpp wants.
        (None, Some(tensor)) if !record.role.is_sensitive() && tensor.input_transform().is_none() => {
            Ok(tensor.renamed(name))
        }
        (None, _) => Tensor::view(name, record.matrix.clone(), None),
    }
}

fn respell_vector(name: String, record: &VectorRecord, source_layout: &Layout, layout: &Layout) -> Tensor {
    let len = record.values.len();
    let order = canonical_order(record.channels, layout, len).unwrap_or_else(|| (0..len).collect());
    let is_less_one = record.kind == VectorKind::NormWeight && source_layout.zero_centered_norms;
    let value_of = |&channel: &usize| if is_less_one { 1.0 + record.values[channel] } else { record.values[channel] };
    Tensor::from_f32(name, vec![len], &order.iter().map(value_of).collect::<Vec<_>>())
}

/// For each channel as the layout stores it, which canonical one it is. There is no list if it is the same.
fn canonical_order(channels: Channels, layout: &Layout, len: usize) -> Option<Vec<usize>> {
    let stored_order = channels.stored_order(layout, len)?;
    let mut order: Vec<usize> = (0..len).collect();
    order.sort_by_key(|&channel| stored_order[channel]);
    Some(order)
}

/// What Llama 3's scaling divides RoPE's frequencies by. llama.cpp reads that only for Llama.
fn rope_divisors(model: &Model) -> Result<Option<Vec<f32>>> {
    let Some(used) = model.origin.ropes.first().filter(|_| model.origin.family.gguf_name == "llama") else {
        return Ok(None);
    };
    if !matches!(used.args.scaling, Scaling::Llama3 { .. }) {
        return Ok(used.args.divisors.clone());
    }
    let plain = RopeArgs::new(used.args.rotary_dim, used.args.base).build(used.rope.head_dim)?;
    Ok(Some(plain.frequencies.iter().zip(used.rope.frequencies.iter()).map(|(plain, scaled)| plain / scaled).collect()))
}
