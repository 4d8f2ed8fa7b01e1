//! Weights in a Hadamard basis, as in PrismML's Bonsai 2. GGUF and CMF describe them by much the same keys.
//!
//! A listed matrix holds `W · D · H`, where `D` flips signs and `H` is the normalised Walsh–Hadamard transform of each
//! block of inputs. All matrices of one width have the same signs. An embedding is stored in the same way, and is
//! listed apart only because its rows need the inverse.

use crate::config::Config;
use crate::limits::{MAX_HEADS, MAX_WIDTH};
use crate::weights::{Channels, Layout, Stored, ValueHeads};
use crate::{Error, Result};
use lowbeam_codec::{InputTransform, MAX_HADAMARD_BLOCK_LEN, Tensor};
use lowbeam_error::ensure;
use serde_json::Value;
use std::collections::hash_map::{Entry, HashMap};

/// The key of the description in a CMF file's `arch`.
pub const CMF_KEY: &str = "prism_hadamard";

/// Gives each listed tensor its input transform. `config` has the keys under the architecture's name.
pub(super) fn apply_to_gguf(metadata: &Config, config: &Config, stored: &mut Stored) -> Result<()> {
    let prism = metadata.under("prism.");
    let keys = prism.under("hadamard.");
    prism.refuse_unread(&["hadamard."])?;
    if keys.keys().next().is_none() {
        return Ok(());
    }
    // Version 2 lets the LM head be the embedding. That needs nothing more here, since the transform goes with it.
    let version = keys.size("version", usize::MAX)?;
    ensure!(version <= 2, keys.unsupported("version", version));
    keys.flag("tied_output")?;
    let mut basis = Basis::read(&keys, "sign_widths", "sign_values")?;
    let has_grouped_heads = keys.flag("gdn_v_grouped")?;
    for name in listed_names(&keys, "weight_names")? {
        stored.replace(name, |tensor| {
            let width = width_of(tensor);
            let transform = if has_grouped_heads && name.contains(".ssm_out.") {
                basis.transform_in_order(grouped_head_order(config, width)?)?
            } else {
                basis.transform(width)?
            };
            tensor.with_input_transform(transform)
        })?;
    }
    keys.refuse_unknown(&[])
}

/// The same for CMF, where some q2tp tensors may also be declared ternary.
pub(super) fn apply_to_cmf(arch: &Config, stored: &mut Stored) -> Result<()> {
    let Some(keys) = arch.section(CMF_KEY)? else { return Ok(()) };
    keys.expect("version", 1)?;
    if let Some(affine) = keys.section("affine")? {
        affine.expect("version", 1)?;
        affine.require_text("profile", "q2tp_affine")?;
        affine.expect("group_size", 32)?;
        affine.expect("correction_scale", 0.5)?;
        for name in names(&affine, "target_names")? {
            stored.replace(name, Tensor::with_affine_levels)?;
        }
        affine.refuse_unknown(&[])?;
    }
    let mut basis = Basis::read(&keys, "widths", "signs")?;
    for name in listed_names(&keys, "forward_weight_names")? {
        // The lists keep the names that the tensors had before the conversion.
        let name = name.strip_prefix("language_model.").unwrap_or(name);
        stored.replace(name, |tensor| tensor.with_input_transform(basis.transform(width_of(tensor))?))?;
    }
    // CMF's value heads are always grouped, and rounding the activations to f16 is a back end's choice.
    keys.refuse_unknown(&["gdn_v_grouped", "activation_f16"])
}

struct Basis {
    block_len: usize,
    /// For each width, which inputs are negated. Without this, none are.
    negated: Option<HashMap<usize, Vec<bool>>>,
    /// The transforms that have been made so far, by their widths.
    transforms: HashMap<usize, InputTransform>,
}

impl Basis {
    fn read(keys: &Config, widths_key: &str, signs_key: &str) -> Result<Self> {
        keys.require_text("transform", "normalized-sylvester-walsh-hadamard")?;
        keys.require_text("axis", "input-last-dimension")?;
        let negated = match keys.text("sign_mode")? {
            "identity" => None,
            "explicit" => Some(read_signs(keys, widths_key, signs_key)?),
            other => return Err(keys.unsupported("sign_mode", other)),
        };
        Ok(Self { block_len: keys.size("block_size", MAX_HADAMARD_BLOCK_LEN)?, negated, transforms: HashMap::new() })
    }

    fn transform(&mut self, width: usize) -> Result<InputTransform> {
        if !self.transforms.contains_key(&width) {
            ensure!(width <= MAX_WIDTH, "a matrix in a Hadamard basis has more than {MAX_WIDTH} columns");
            self.transforms.insert(width, self.transform_in_order((0..width as u32).collect())?);
        }
        Ok(self.transforms[&width].clone())
    }

    fn transform_in_order(&self, order: Vec<u32>) -> Result<InputTransform> {
        let width = order.len();
        let lacks_signs =
            || Error::new(format!("the Hadamard basis lacks signs for {width} inputs: the file is damaged"));
        let negated = self.negated.as_ref().map(|by_width| by_width.get(&width).ok_or_else(lacks_signs)).transpose()?;
        InputTransform::hadamard(order, negated.map(Vec::as_slice), self.block_len)
    }
}

/// One list has the widths, and the other the signs of each width in turn.
fn read_signs(keys: &Config, widths_key: &str, signs_key: &str) -> Result<HashMap<usize, Vec<bool>>> {
    let read_width = |width: &Value| width.as_u64().filter(|&width| width <= MAX_WIDTH as u64);
    let widths = keys.required(widths_key, keys.entries(widths_key, read_width)?)?;
    let read_sign = |sign: &Value| sign.as_f64().filter(|sign| sign.abs() == 1.0).map(f64::is_sign_negative);
    let sign_count = widths.iter().sum::<u64>() as usize;
    let mut signs = keys.required(signs_key, keys.list(signs_key, sign_count, read_sign)?)?.into_iter();
    let mut by_width = HashMap::new();
    for width in widths.into_iter().map(|width| width as usize) {
        let Entry::Vacant(entry) = by_width.entry(width) else {
            return Err(Error::new(format!(
                "the Hadamard basis has signs for {width} inputs twice: the file is damaged"
            )));
        };
        entry.insert(signs.by_ref().take(width).collect());
    }
    Ok(by_width)
}

/// The names of the matrices under `forward_key`, of which there must be some, and those of the embeddings.
fn listed_names<'a>(keys: &'a Config, forward_key: &str) -> Result<Vec<&'a str>> {
    let forward = names(keys, forward_key)?;
    keys.required(forward_key, forward.first())?;
    Ok([forward, names(keys, "inverse_weight_names")?].concat())
}

fn names<'a>(keys: &'a Config, key: &str) -> Result<Vec<&'a str>> {
    Ok(keys.entries(key, Value::as_str)?.unwrap_or_default())
}

fn width_of(tensor: &Tensor) -> usize {
    tensor.shape().last().copied().unwrap_or(1)
}

/// A delta net's output projection was rotated while its columns had Hugging Face's order of value heads. The other
/// tensors of a GGUF have tiled heads, and so have that projection's inputs.
fn grouped_head_order(config: &Config, width: usize) -> Result<Vec<u32>> {
    let key_heads = config.size("ssm.group_count", MAX_HEADS)?;
    let value_heads = config.size("ssm.time_step_rank", MAX_HEADS)?;
    ensure!(
        width <= MAX_WIDTH && width.is_multiple_of(value_heads) && value_heads.is_multiple_of(key_heads),
        "{width} columns are not {value_heads} value heads over {key_heads} key heads"
    );
    let heads = ValueHeads { key_heads, value_heads, channels_per_head: width / value_heads };
    let order = Channels::ValueHeadColumns(heads).stored_order(&Layout::GGUF, width).expect("GGUF tiles its heads");
    Ok(order.iter().map(|&column| column as u32).collect())
}
