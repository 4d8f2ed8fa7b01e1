//! Seeded random skills of any plan, one or none for each of a script's three sequences.

use lowbeam_codec::{Codec, Matrix, Tensor};
use lowbeam_plan::{Adapter, Op, Plan, Result, Skill};

pub type Skills = [Option<Skill>; 3];

/// Two LoRAs that share only some matrices, with the base between them.
pub fn loras(plan: &Plan) -> Result<Skills> {
    Ok([Some(lora(plan, 1, &[16, 3, 40, 1])?), None, Some(lora(plan, 3, &[8])?)])
}

/// Some weights replaced, a LoRA, and all weights replaced.
pub fn mixed(plan: &Plan) -> Result<Skills> {
    Ok([Some(replace(plan, 3)?), Some(lora(plan, 2, &[5])?), Some(replace(plan, 1)?)])
}

fn lora(plan: &Plan, every: usize, ranks: &[usize]) -> Result<Skill> {
    let ops = plan.nodes()[..=plan.output().0].iter().map(|node| &node.op);
    let products = ops.filter(|op| !matches!(op, Op::Embed { .. })).flat_map(Op::weights);
    let adapters = products.step_by(every).zip(ranks.iter().cycle()).map(|(&id, &rank)| {
        let (matrix, seed) = (&plan.weights()[id.0], (id.0 * 8 + every) as u64);
        let down = Tensor::random("down", Codec::F16, rank, matrix.cols(), seed)?.matrix()?;
        let up = Tensor::random("up", Codec::F16, matrix.rows(), rank, !seed)?.matrix()?;
        Ok((id, Adapter { down, up, scale: 0.5 }))
    });
    Skill::new(plan, plan, adapters.collect::<Result<_>>()?)
}

/// Quantised matrices change their codec too, as those of real skills do.
fn replace(plan: &Plan, every: usize) -> Result<Skill> {
    let (mut changed, mut count) = (plan.clone(), 0);
    changed.map_weights(|old: &Matrix, _| {
        count += 1;
        if count % every > 0 {
            return Ok(old.clone());
        }
        let codec = if old.codec().is_float() { old.codec() } else { Codec::Q8TwoField };
        Ok(Tensor::random(old.name(), codec, old.rows(), old.cols(), count as u64)?.matrix()?)
    })?;
    Skill::new(plan, &changed, Default::default())
}
