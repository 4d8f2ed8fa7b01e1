//! Quantised checkpoints, which store each matrix as several tensors. Those become one tensor of the checkpoint, under
//! the name that the float matrix had.
//!
//! All is decided by the config and by the tensors' names, types and shapes. Of their data, only act-order's group
//! indices are read here, and any values of those are accepted until the matrix is opened.

mod awq_gptq;
mod compressed;
mod config;
mod mlx;
mod parts;
mod scaled;

use super::safetensors::{Dtype, Entries, Entry};
use crate::{Checkpoint, Fault, InFile, Result, ensure};
use config::Method;
use lowbeam_codec::{QuantizedParts, Tensor, printable};
use parts::Parts;
use std::collections::{BTreeSet, btree_map::Entry::Vacant};
use std::path::Path;

/// The remedy for a quantisation that lowbeam does not run.
const OTHER_CHECKPOINT: &str = "use the model's float checkpoint, a GGUF, or an AWQ, GPTQ, MLX, FP8 or NVFP4 one";

/// The endings of the tensors that calibrate the quantisation of activations or of the KV cache. lowbeam has number
/// formats of its own for both, so these change nothing.
const CALIBRATION_ENDINGS: &[&str] = &[
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    ".activation_scale",
    "_activation_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
    ".k_zero_point",
    ".v_zero_point",
];

/// Replaces the parts of each quantised matrix by one tensor. `entries` are all that the checkpoint's files hold.
pub(super) fn assemble(folder: &Path, entries: &Entries, checkpoint: &mut Checkpoint) -> Result<()> {
    let (entries, shared_scales) = &with_scales_of_shards(entries);
    let mut used: BTreeSet<&str> = shared_scales.iter().map(String::as_str).collect();
    let mut refused = BTreeSet::new();
    let mut matrices = Vec::new();
    if let Some(method) = Method::read(folder, &checkpoint.config, entries)? {
        for name in entries.keys() {
            let Some(mut parts) = method.matrix_with(name, entries) else { continue };
            match method.tensor(&mut parts) {
                Ok(tensor) => {
                    used.extend(parts.taken);
                    matrices.push(tensor);
                }
                Err(Fault(refusal)) => {
                    refused.extend(parts.taken);
                    checkpoint.refusals.insert(parts.matrix_name, refusal);
                }
            }
        }
        let is_calibration = |name: &&str| CALIBRATION_ENDINGS.iter().any(|ending| name.ends_with(ending));
        used.extend(entries.keys().map(String::as_str).filter(is_calibration));
    }
    for (name, entry) in entries {
        if needs_a_method(name, entry) && !used.contains(name.as_str()) && !refused.contains(name.as_str()) {
            let cause = format!("tensor {} is quantised, but its scales or its config are missing", printable(name));
            checkpoint.refusals.insert(name.clone(), format!("{cause}; download all of the model's files"));
        }
    }

    checkpoint.tensors.retain(|name, _| !used.contains(name.as_str()));
    checkpoint.tables.retain(|name| !used.contains(name.as_str()));
    matrices.into_iter().try_for_each(|tensor| add_matrix(tensor, checkpoint)).in_file(folder)
}

/// The FP8 shards of a table, `TABLE.shard_N.weight`, may share one `TABLE.weight_scale`. Returns the entries with that
/// scale beside each shard, and the names of the shared scales.
fn with_scales_of_shards(entries: &Entries) -> (Entries, BTreeSet<String>) {
    let mut completed = entries.clone();
    let mut shared_scales = BTreeSet::new();
    for (name, entry) in entries {
        if let Some((table, _)) = name.rsplit_once(".shard_")
            && entry.dtype == Dtype::E4m3
            && let Some((scale_name, scale)) = entries.get_key_value(&format!("{table}.weight_scale"))
            && let Vacant(own_scale) = completed.entry(format!("{name}_scale"))
        {
            own_scale.insert(scale.clone());
            shared_scales.insert(scale_name.clone());
        }
    }
    (completed, shared_scales)
}

fn needs_a_method(name: &str, entry: &Entry) -> bool {
    entry.dtype == Dtype::E4m3 || name.ends_with(awq_gptq::CODES) || name.ends_with(scaled::PACKED_WEIGHT)
}

fn add_matrix(tensor: Tensor, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    let name = tensor.name().to_owned();
    let is_new = checkpoint.tensors.insert(name.clone(), tensor).is_none();
    ensure!(is_new, Fault::damage(format!("tensor {} is stored in two ways", printable(&name))));
    Ok(())
}

impl Method {
    /// The matrix that a tensor is a part of, if it is that one part by which this method's matrices are found.
    fn matrix_with<'a>(&self, name: &'a str, entries: &'a Entries) -> Option<Parts<'a>> {
        let of_module = |ending| Some(Parts::new(entries, name.strip_suffix(ending)?, ".weight"));
        match self {
            Method::Awq(_) | Method::Gptq(_) => of_module(awq_gptq::CODES),
            Method::Mlx(_) => of_module(mlx::SCALES),
            Method::Scaled(_) => scaled::matrix_with(name, entries),
            Method::GptOss => Some(Parts::new(entries, name.strip_suffix(scaled::BLOCKS)?, "")),
        }
    }

    fn tensor(&self, parts: &mut Parts) -> Result<Tensor, Fault> {
        let described: Result<QuantizedParts, Fault> = match self {
            Method::Awq(awq) => awq.describe(parts),
            Method::Gptq(gptq) => gptq.describe(parts),
            Method::Mlx(mlx) => mlx.describe(parts),
            Method::Scaled(scaled) => scaled.describe(parts),
            Method::GptOss => scaled::describe_blocks(parts),
        };
        let name = &parts.matrix_name;
        let described = described.map_err(|fault| Fault(format!("tensor {}: {}", printable(name), fault.0)))?;
        Ok(Tensor::from_parts(name, described)?)
    }
}
