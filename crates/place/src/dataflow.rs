//! Which values pass from one range of a plan's stages to the next, and so from device to device.

use lowbeam_plan::{Buffers, Capacity, Plan, Shape, Step, Value, fuse, stage::Stage};
use std::{collections::HashMap, ops::Range};

/// A plan's fused stages, and the lifetimes of their results.
pub struct Dataflow {
    /// The model's stages, and then those of any MTP head.
    pub stages: Vec<Stage>,
    /// The number of the model's stages.
    pub model_stage_count: usize,
    /// This has an entry for each value that a stage of the model makes.
    lifetimes: HashMap<Value, Lifetime>,
}

struct Lifetime {
    /// The index of the stage that makes the value.
    made_by: usize,
    /// The index of the last stage that uses it. A named output has none, since the host reads it after the step.
    last_use: Option<usize>,
    shape: Shape,
}

/// Consecutive stages that run on one device.
pub struct Segment {
    /// If they end the step, the range ends at [`Step::END`].
    pub stages: Range<usize>,
    /// What they read from earlier stages, or from the plan's named inputs.
    pub inputs: Vec<Transfer>,
    /// What they make for later stages, or for the plan's named outputs.
    pub outputs: Vec<Transfer>,
    /// The inputs that nothing reads after these stages.
    pub dead_inputs: Vec<Value>,
}

/// A value that the host copies to or from a device.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub value: Value,
    pub shape: Shape,
}

impl Transfer {
    /// How many numbers the value has in a step.
    pub fn len_in(&self, step: &Step) -> usize {
        self.shape.row_count(step.tokens.len(), step.outputs.len()) * self.shape.width
    }

    /// How many numbers the value has for one token.
    pub fn len_per_token(&self) -> usize {
        self.shape.row_count(1, 1) * self.shape.width
    }
}

impl Dataflow {
    pub fn new(plan: &Plan) -> Self {
        let stages = fuse(plan);
        let model_stage_count = stages.partition_point(|stage| plan.runs(stage.outputs()[0], false));
        let mut lifetimes = HashMap::new();
        for (index, stage) in stages[..model_stage_count].iter().enumerate() {
            for output in stage.outputs() {
                lifetimes.insert(output, Lifetime { made_by: index, last_use: Some(index), shape: plan.shape(output) });
            }
            for input in stage.inputs() {
                lifetimes.entry(input).and_modify(|lifetime| lifetime.last_use = Some(index));
            }
        }
        for (_, output) in plan.named_outputs() {
            lifetimes.entry(output).and_modify(|lifetime| lifetime.last_use = None);
        }
        Self { stages, model_stage_count, lifetimes }
    }

    /// About how many bytes a device needs for activations.
    pub fn activation_bytes(&self, plan: &Plan, capacity: Capacity) -> usize {
        // The kernels' scratch memory takes about half as much again as the values themselves.
        const BYTES_PER_NUMBER: usize = size_of::<f32>() * 3 / 2;
        BYTES_PER_NUMBER * Buffers::new(plan, &self.stages, capacity).lengths.iter().sum::<usize>()
    }

    pub fn is_named_output(&self, value: Value) -> bool {
        self.lifetimes.get(&value).is_some_and(|lifetime| lifetime.last_use.is_none())
    }

    /// Finds what some of the model's stages exchange with the rest.
    pub fn segment(&self, range: Range<usize>) -> Segment {
        let stages = &self.stages[range.start..range.end.min(self.model_stage_count)];
        // The host has the named inputs from the start, so no device hands them on.
        let is_named_input = |value: Value| matches!(self.stages[self.lifetimes[&value].made_by], Stage::Input { .. });
        let is_from_outside = |value: Value| self.lifetimes[&value].made_by < range.start || is_named_input(value);
        let is_used_later = |value: Value| self.lifetimes[&value].last_use.is_none_or(|stage| stage >= range.end);
        let transfer = |value: Value| Transfer { value, shape: self.lifetimes[&value].shape };

        let mut inputs: Vec<Value> = stages.iter().flat_map(Stage::inputs).collect();
        inputs.retain(|&value| is_from_outside(value));
        inputs.sort_unstable();
        inputs.dedup();
        let mut outputs: Vec<Value> = stages.iter().flat_map(Stage::outputs).collect();
        outputs.retain(|&value| is_used_later(value) && !is_named_input(value));
        Segment {
            dead_inputs: inputs.iter().copied().filter(|&value| !is_used_later(value)).collect(),
            inputs: inputs.into_iter().map(transfer).collect(),
            outputs: outputs.into_iter().map(transfer).collect(),
            stages: range,
        }
    }
}
