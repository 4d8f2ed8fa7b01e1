//! The stages that one expert computes for one token.

use lowbeam_gpu::SlotMatrix;
use lowbeam_plan::{ExpertLayer, Plan, Value, stage::Stage};

/// Routed matmuls and their epilogues, which read one value of the tokens and leave one for the later stages.
pub struct Network {
    pub(super) stages: Vec<Stage>,
    /// It has a row for each token.
    pub input: Value,
    pub input_width: usize,
    /// It has a row for each choice.
    pub output: Value,
}

impl Network {
    /// That of a layer, or `None` if the CPU has no kernel for one of its stages or layouts.
    pub fn of(plan: &Plan, all_stages: &[Stage], layer: &ExpertLayer, matrices: &[SlotMatrix]) -> Option<Self> {
        let is_in_plain_basis = layer.weights().all(|id| plan.weights()[id.0].input_transform().is_none());
        if !is_in_plain_basis || !matrices.iter().all(|matrix| matrix.sections.layout.has_plain_chunks()) {
            return None;
        }
        let is_routed = |stage: &&Stage| plan.shape(stage.outputs()[0]).choices.is_some();
        let stages: Vec<Stage> = all_stages[layer.stages.clone()].iter().filter(is_routed).cloned().collect();
        let input = stages[0].inputs()[0];
        let output = stages[stages.len() - 1].outputs()[0];
        let made: Vec<Value> = stages.iter().flat_map(Stage::outputs).collect();

        let has_kernel = |stage: &Stage| match stage {
            Stage::Projections(fused) => {
                let only_multiply = fused.projections.iter().all(|one| one.bias.is_none() && one.plus.is_none());
                only_multiply && (fused.x == input || made.contains(&fused.x))
            }
            Stage::ExpertEpilogue(_) => stage.inputs().iter().all(|x| *x == layer.route || made.contains(x)),
            _ => false,
        };
        let mut read_later = all_stages[layer.stages.end..].iter().flat_map(Stage::inputs);
        let leaves_one_value = read_later.all(|value| value == output || !made.contains(&value));
        let input_shape = plan.shape(input);
        let can_run = stages.iter().all(has_kernel) && leaves_one_value && input_shape.choices.is_none();
        can_run.then_some(Self { stages, input, input_width: input_shape.width, output })
    }
}
