//! Seeded random skills for any plan: LoRA adapters, and replaced weights.

use super::script::SEQUENCES;
use lowbeam_codec::{Codec, Tensor};
use lowbeam_plan::{Adapter, Plan, Result, Skill};
use std::collections::BTreeMap;

/// The skill of each of a script's sequences. One without a skill runs the base model.
pub type Skills = [Option<Skill>; SEQUENCES];

/// Two LoRA adapters that share only some matrices, with the base model between them.
pub fn loras(plan: &Plan) -> Result<Skills> {
    Ok([Some(lora(plan, 1, &[16, 3, 40, 1])?), None, Some(lora(plan, 3, &[8])?)])
}

/// A skill that replaces some weights, a LoRA adapter, and a skill that replaces all weights.
pub fn mixed(plan: &Plan) -> Result<Skills> {
    Ok([Some(replaced_weights(plan, 3)?), Some(lora(plan, 2, &[5])?), Some(replaced_weights(plan, 1)?)])
}

/// Adapts one in every `stride` of the matrices that the model multiplies by. They take the ranks in turn.
fn lora(plan: &Plan, stride: usize, ranks: &[usize]) -> Result<Skill> {
    let matmuls = plan.model_nodes().iter().filter(|node| node.op.is_matmul());
    let adapted = matmuls.flat_map(|node| node.op.weights()).step_by(stride);
    let mut adapters = BTreeMap::new();
    for (&id, &rank) in adapted.zip(ranks.iter().cycle()) {
        let matrix = &plan.weights()[id.0];
        let seed = (id.0 * 8 + stride) as u64;
        let down = Tensor::random("down", Codec::F16, rank, matrix.cols(), seed)?.matrix()?;
        let up = Tensor::random("up", Codec::F16, matrix.rows(), rank, !seed)?.matrix()?;
        adapters.insert(id, Adapter { down, up, scale: 0.5 });
    }
    Skill::new(plan, plan, adapters)
}

/// Replaces one in every `stride` matrices. Quantised ones change their codec too, as those of real skills do.
fn replaced_weights(plan: &Plan, stride: usize) -> Result<Skill> {
    let mut changed = plan.clone();
    let mut count = 0_usize;
    changed.map_weights(|old, _| {
        count += 1;
        if !count.is_multiple_of(stride) {
            return Ok(old.clone());
        }
        let codec = if old.codec().is_float() { old.codec() } else { Codec::Q8TwoField };
        Tensor::random(old.name(), codec, old.rows(), old.cols(), count as u64)?.matrix()
    })?;
    Skill::new(plan, &changed, BTreeMap::new())
}
