//! The tensors of a CMF skill: those of a fine-tune that differ from its base's, or those that a LoRA changes.

use crate::{Result, matrix::exact};
use lowbeam_codec::{Codec, Form, Matrix, Tensor};
use lowbeam_error::ensure;
use lowbeam_format::Checkpoint;
use lowbeam_models::{Lora, Role, bake, exact_enough, export};
use lowbeam_plan::{Adapter, Skill};
use rayon::prelude::*;
use std::collections::BTreeMap;

/// The weights that share a scale in every codec.
const GROUP: usize = 32;

/// A tensor that is still to be encoded.
pub enum Change {
    Whole(Tensor),
    Matrix(Matrix, Option<Adapter>),
}

impl Change {
    /// By default, floats stay as they are beside a base of floats, and all else gets 8 bits.
    pub fn encode(&self, name: &str, base: &Checkpoint, codec: Option<Codec>) -> Result<Tensor> {
        let (matrix, adapter) = match self {
            Self::Whole(tensor) => return Ok(exact(tensor)?.renamed(name)),
            Self::Matrix(matrix, adapter) => (matrix, adapter.as_ref()),
        };
        let old = base.tensors.get(name).map_or(matrix.codec(), Tensor::codec);
        let kept = Some(matrix.codec()).filter(|own| own.is_float() && old.is_float() && adapter.is_none());
        let codec = codec.or(kept).unwrap_or(exact_enough(old));
        ensure!(
            codec.can_encode(),
            crate::Error::Option(format!("a skill cannot be written in {codec}; use q8_2f, q4tp or f16"))
        );
        Ok(bake(name, matrix, adapter, codec)?)
    }
}

/// The changes by name, and notes for the user. With the `original` of the base, a fine-tune is compared with that.
pub fn changes(
    base: &Checkpoint,
    from: &Checkpoint,
    original: Option<&Checkpoint>,
) -> Result<(BTreeMap<String, Change>, Vec<String>)> {
    let model = lowbeam_models::build(base)?;
    if from.is_adapter() {
        let lora = Lora::new(&model, from)?;
        let changes =
            lora.changes(base)?.into_iter().map(|(name, (matrix, adapter))| (name, Change::Matrix(matrix, adapter)));
        let notes = lora.skipped.iter().map(|part| format!("left out {part}")).chain(from.base_warning(base));
        return Ok((changes.collect(), notes.collect()));
    }
    let (tuned, original) = (export(from)?, original.map(export).transpose()?);
    Skill::new(&model.plan, &tuned.model.plan, BTreeMap::new())?;
    ensure!(tuned.norms_match(base), "the base stores its norms in another style: convert it again");
    let known = original.map_or(base.tensors.clone(), |original| {
        original.tensors.into_iter().map(|(tensor, _)| (tensor.name().into(), tensor)).collect()
    });
    let is_own = |name: &str| !name.starts_with("skill.") && !name.starts_with("model.mtp.");
    let mut tensors: BTreeMap<_, _> =
        tuned.tensors.iter().filter(|own| is_own(own.0.name())).map(|own| (own.0.name(), own)).collect();
    if base.tensors.contains_key("lm_head.weight") {
        tensors.entry("lm_head.weight").or_insert(&tuned.tensors[0]);
    }
    if let Some(name) = base.tensors.keys().find(|name| is_own(name) && !tensors.contains_key(name.as_str())) {
        return Err(crate::Error::model(format!(
            "the fine-tune lacks the base's tensor {name}: it is of another model"
        )));
    }
    let (mut changes, mut same_matrices) = (BTreeMap::new(), 0);
    for (name, (tensor, role)) in tensors {
        if known.get(name).map_or(Ok(false), |old| is_rounding(old, tensor))? {
            same_matrices += usize::from(*role == Role::Projection);
            continue;
        }
        let is_small = matches!(role, Role::Vector | Role::Sensitive);
        changes.insert(
            name.into(),
            if is_small { Change::Whole(tensor.clone()) } else { Change::Matrix(tensor.matrix()?, None) },
        );
    }
    ensure!(!changes.is_empty(), "no tensor of the fine-tune differs from the base's, so there is no skill to keep");
    let all =
        "every matrix differs from the base's; if that was calibrated, its original tells which were really tuned";
    Ok((changes, Vec::from_iter((same_matrices == 0).then(|| all.into()))))
}

/// Whether `old` could have been made by rounding `new` to the nearest. That keeps the order within each group, and
/// the slightest tuning moves some weight past a neighbour of another level.
fn is_rounding(old: &Tensor, new: &Tensor) -> Result<bool> {
    let count = |tensor: &Tensor| tensor.shape().iter().product::<usize>();
    if count(old) != count(new) {
        return Ok(false);
    }
    if old.codec().is_float() {
        let rows = |tensor: &Tensor| tensor.matrix()?.encode(old.codec())?.open();
        let (old, new) = (rows(old)?, rows(new)?);
        let [old, new] = [&old, &new].map(|open| (0..open.rows()).flat_map(|row| open.float_row(row)));
        return Ok(old.eq(new));
    }
    let (old, new) = (old.matrix()?.open()?, new.matrix()?.open()?);
    let factors = if let Form::Plane(plane) = old.form() { plane.col_factors() } else { None };
    let of_row = |row: usize| {
        let [old, new] = [&old, &new].map(|matrix| {
            let mut values = vec![0.0; matrix.cols()];
            matrix.decode_row(row, &mut values);
            values.iter_mut().zip(factors.iter().flatten()).for_each(|(value, factor)| *value /= factor.max(1e-30));
            values
        });
        // The margin is for scales that were rounded after they were used.
        let below = |a: f32, b: f32| b - a > 1e-3 * (a.abs() + b.abs());
        let ordered = old.chunks(GROUP).zip(new.chunks(GROUP)).all(|(old, new)| {
            let pairs = || old.iter().zip(new);
            pairs().all(|(&a, &x)| !pairs().fold(false, |crossed, (&b, &y)| crossed | (below(x, y) & below(b, a))))
        });
        ordered.then(|| [&old, &new].map(|side| side.iter().zip(&new).map(|(a, b)| f64::from(a * b)).sum::<f64>()))
    };
    let rows =
        (old.cols() == new.cols()).then(|| (0..old.rows()).into_par_iter().map(of_row).collect::<Option<Vec<_>>>());
    let sums = rows.flatten().map(|rows| [0, 1].map(|i| rows.iter().map(|row| row[i]).sum::<f64>()));
    // Scaling keeps the order too.
    Ok(sums.is_some_and(|[along, whole]| (along - whole).abs() <= 0.03 * whole))
}
