//! The tensors of a CMF skill: those of a fine-tune that differ from its base's, or those that a LoRA adapter changes.

use crate::{Error, Result, encode, linalg::TINY, weight_count};
use lowbeam_codec::{Codec, Form, Matrix, OpenMatrix, Tensor};
use lowbeam_error::ensure;
use lowbeam_format::Checkpoint;
use lowbeam_models::{Export, Lora, Role, bake, exact_enough, export};
use lowbeam_plan::{Adapter, Skill};
use rayon::prelude::*;
use std::collections::BTreeMap;

const LM_HEAD: &str = "lm_head.weight";
/// In every codec that is written, each aligned run of so many weights shares a scale.
const BLOCK_LEN: usize = 32;

/// A tensor of a skill, which is still to be encoded.
pub enum Change {
    /// A small tensor that keeps its values exactly.
    Whole(Tensor),
    /// A matrix, and any LoRA adapter that is to be merged into it.
    Matrix(Matrix, Option<Adapter>),
}

/// The changes by the names of their tensors, and notes for the user.
type ChangesAndNotes = (BTreeMap<String, Change>, Vec<String>);

impl Change {
    /// Without a `codec`, floats stay as they are beside a base of floats, and all else gets 8 bits.
    pub fn encode(&self, name: &str, base: &Checkpoint, codec: Option<Codec>) -> Result<Tensor> {
        match self {
            Self::Whole(tensor) => Ok(encode::exactly(tensor)?.renamed(name)),
            Self::Matrix(matrix, adapter) => {
                let base_codec = base.tensors.get(name).map_or(matrix.codec(), Tensor::codec);
                let can_be_copied = matrix.codec().is_float() && base_codec.is_float() && adapter.is_none();
                let codec = codec.unwrap_or(if can_be_copied { matrix.codec() } else { exact_enough(base_codec) });
                ensure!(
                    codec.can_encode(),
                    Error::Option(format!("a skill cannot be written in {codec}; use q8_2f, q4tp or f16"))
                );
                Ok(bake(name, matrix, adapter.as_ref(), codec)?)
            }
        }
    }
}

/// Finds what `tuned`, a LoRA adapter or a fine-tuned model, changes in `base`. Returns the changes by the names of
/// their tensors, and notes for the user.
///
/// With the `original` that the base was converted from, a fine-tune is compared with that.
pub fn changes(base: &Checkpoint, tuned: &Checkpoint, original: Option<&Checkpoint>) -> Result<ChangesAndNotes> {
    let model = lowbeam_models::build(base)?;
    if tuned.is_adapter() {
        let lora = Lora::new(&model, tuned)?;
        let mut changes = BTreeMap::new();
        for (name, (matrix, adapter)) in lora.changes(base)? {
            changes.insert(name, Change::Matrix(matrix, adapter));
        }
        let mut notes: Vec<String> = lora.skipped.iter().map(|part| format!("left out {part}")).collect();
        notes.extend(tuned.base_warning(base));
        return Ok((changes, notes));
    }

    let tuned = export(tuned)?;
    let untuned_tensors = match original {
        Some(original) => {
            export(original)?.tensors.into_iter().map(|(tensor, _)| (tensor.name().into(), tensor)).collect()
        }
        None => base.tensors.clone(),
    };
    // This checks that the two models have the same ops.
    Skill::new(&model.plan, &tuned.model.plan, BTreeMap::new())?;
    ensure!(tuned.norms_match(base), "the base stores its norms in another style: convert it again");
    changes_of_fine_tune(tensors_by_base_name(&tuned, base)?, &untuned_tensors)
}

/// A fine-tune's tensors, under the names of the base's tensors that they would replace.
fn tensors_by_base_name<'a>(tuned: &'a Export, base: &Checkpoint) -> Result<BTreeMap<&'a str, &'a (Tensor, Role)>> {
    let can_be_replaced = |name: &str| {
        !name.starts_with("skill.") && !name.starts_with("model.mtp.") && !lowbeam_models::vision::is_in_mmproj(name)
    };
    let mut tensors = BTreeMap::new();
    for entry @ (tensor, _) in &tuned.tensors {
        if can_be_replaced(tensor.name()) {
            tensors.insert(tensor.name(), entry);
        }
    }
    // Where the fine-tune has no LM head of its own, its only table is the token embedding, which serves as one.
    if base.tensors.contains_key(LM_HEAD)
        && let Some(token_embedding) = tuned.tensors.iter().find(|(_, role)| *role == Role::Table)
    {
        tensors.entry(LM_HEAD).or_insert(token_embedding);
    }
    for name in base.tensors.keys().filter(|name| can_be_replaced(name)) {
        ensure!(
            tensors.contains_key(name.as_str()),
            "the fine-tune lacks the base's tensor {name}: it is of another model"
        );
    }
    Ok(tensors)
}

/// Keeps the tensors that differ from the untuned ones by more than quantisation.
fn changes_of_fine_tune(
    tuned_tensors: BTreeMap<&str, &(Tensor, Role)>,
    untuned_tensors: &BTreeMap<String, Tensor>,
) -> Result<ChangesAndNotes> {
    let mut changes = BTreeMap::new();
    let mut has_unchanged_projection = false;
    for (name, (tensor, role)) in tuned_tensors {
        if let Some(untuned) = untuned_tensors.get(name)
            && is_rounding_of(untuned, tensor)?
        {
            has_unchanged_projection |= *role == Role::Projection;
            continue;
        }
        let change = match role {
            Role::Vector | Role::Sensitive => Change::Whole(tensor.clone()),
            Role::Table | Role::Projection | Role::Tower => Change::Matrix(tensor.matrix()?, None),
        };
        changes.insert(name.into(), change);
    }
    ensure!(!changes.is_empty(), "no tensor of the fine-tune differs from the base's, so there is no skill to keep");
    let mut notes = Vec::new();
    if !has_unchanged_projection {
        notes.push(
            "every matrix differs from the base's; if that was calibrated, its original tells which were really tuned"
                .into(),
        );
    }
    Ok((changes, notes))
}

/// Whether `rounded` could have been made by rounding `exact` to the nearest.
fn is_rounding_of(rounded: &Tensor, exact: &Tensor) -> Result<bool> {
    if weight_count(rounded) != weight_count(exact) {
        return Ok(false);
    }
    let rounded_matrix = rounded.matrix()?.open()?;
    if rounded_matrix.is_transformed() {
        // Rounding in another basis keeps no order of the weights.
        return Ok(false);
    }
    if rounded.codec().is_float() {
        let rounded_again = exact.matrix()?.encode(rounded.codec())?.open()?;
        return Ok(float_bytes(&rounded_matrix).eq(float_bytes(&rounded_again)));
    }
    Ok(is_quantisation_of(&rounded_matrix, &exact.matrix()?.open()?))
}

fn float_bytes(matrix: &OpenMatrix) -> impl Iterator<Item = &u8> {
    (0..matrix.rows()).flat_map(|row| matrix.float_row(row))
}

/// The scales that an encoder chose cannot be known. But rounding to the nearest keeps the order of each block's
/// weights, whereas the slightest tuning moves some weight past a neighbour of another level.
fn is_quantisation_of(quantised: &OpenMatrix, exact: &OpenMatrix) -> bool {
    // Scaling all weights keeps their order too, so the sizes must also agree within this share.
    const SCALE_TOLERANCE: f64 = 0.03;
    /// One row's dot products with the exact weights.
    struct Dots {
        quantised: f64,
        exact: f64,
    }

    if quantised.cols() != exact.cols() {
        return false;
    }
    let col_factors = match quantised.form() {
        Form::Plane(plane) => plane.col_factors(),
        Form::Float(_) | Form::Sum(_) => None,
    };
    // The encoder rounded the weights after dividing them by the column factors.
    let read_row = |matrix: &OpenMatrix, row: usize| {
        let mut weights = vec![0.0; matrix.cols()];
        matrix.decode_row(row, &mut weights);
        if let Some(col_factors) = &col_factors {
            for (weight, factor) in weights.iter_mut().zip(col_factors) {
                *weight /= factor.max(TINY);
            }
        }
        weights
    };
    let compare_row = |row: usize| {
        let quantised_row = read_row(quantised, row);
        let exact_row = read_row(exact, row);
        let mut blocks = quantised_row.chunks(BLOCK_LEN).zip(exact_row.chunks(BLOCK_LEN));
        let dot = |weights: &[f32]| weights.iter().zip(&exact_row).map(|(a, b)| f64::from(a * b)).sum();
        blocks
            .all(|(quantised, exact)| keeps_order(quantised, exact))
            .then(|| Dots { quantised: dot(&quantised_row), exact: dot(&exact_row) })
    };
    let rows: Option<Vec<Dots>> = (0..quantised.rows()).into_par_iter().map(compare_row).collect();
    let Some(rows) = rows else { return false };
    let quantised_dot: f64 = rows.iter().map(|dots| dots.quantised).sum();
    let exact_dot: f64 = rows.iter().map(|dots| dots.exact).sum();
    (quantised_dot - exact_dot).abs() <= SCALE_TOLERANCE * exact_dot
}

/// Whether no two weights of a block have changed places in its order.
fn keeps_order(quantised: &[f32], exact: &[f32]) -> bool {
    // The margin is for scales that were rounded after they were used.
    let is_below = |a: f32, b: f32| b - a > 1e-3 * (a.abs() + b.abs());
    for (&quantised_a, &exact_a) in quantised.iter().zip(exact) {
        // The inner loop has no branch, so that it vectorises.
        let mut crossed = false;
        for (&quantised_b, &exact_b) in quantised.iter().zip(exact) {
            crossed |= is_below(exact_a, exact_b) & is_below(quantised_b, quantised_a);
        }
        if crossed {
            return false;
        }
    }
    true
}
