//! Memory planning for activations: values whose lifetimes do not overlap share a buffer.

use crate::{Capacity, Error, Op, Plan, Result, Value, stage::Stage};

/// Says which buffer holds each value.
///
/// A stage's outputs never share a buffer with each other or with its inputs, except that images' features are written
/// in place. A convolution's output also counts as an output of the stage that makes its input, so that one kernel may
/// make both. Whatever reads regrouped heads also counts as reading their sources, so that it may do so in their place.
#[derive(Clone, Debug)]
pub struct Buffers {
    /// The length of each buffer in f32 numbers, at full capacity.
    pub lengths: Vec<usize>,
    /// The buffer of each value. Values inside a fused stage have none.
    by_value: Vec<Option<usize>>,
}

/// The indices of the stage that first writes a value, and of the last one that reads it.
#[derive(Clone, Copy)]
struct Lifetime {
    first_write: usize,
    /// There is none if the value must outlive the step, as the logits do.
    last_read: Option<usize>,
}

impl Buffers {
    pub fn new(plan: &Plan, stages: &[Stage], capacity: Capacity) -> Self {
        let lifetimes = lifetimes(plan, stages);
        let mut lengths: Vec<usize> = Vec::new();
        let mut by_value = vec![None; plan.nodes().len()];
        // This is the lifetime of the value that each buffer was last given to.
        let mut occupants: Vec<Lifetime> = Vec::new();

        for value in stages.iter().flat_map(Stage::outputs) {
            // The MTP head reads either kind of hidden state from the same place.
            if let Some(head) = plan.mtp_head().filter(|head| head.draft_hidden == value) {
                by_value[value.0] = by_value[head.model_hidden.0];
                continue;
            }
            let lifetime = lifetimes[value.0];
            if let Op::ImageFeatures { x, .. } = plan.nodes()[value.0].op
                && let Some(buffer) = by_value[x.0]
            {
                occupants[buffer] = lifetime;
                by_value[value.0] = Some(buffer);
                continue;
            }
            let shape = plan.shape(value);
            let length = shape.row_count(capacity.rows, capacity.outputs) * shape.width;
            let is_free = |&buffer: &usize| occupants[buffer].last_read.is_some_and(|read| read < lifetime.first_write);
            let best_fit = (0..lengths.len()).filter(is_free).min_by_key(|&buffer| lengths[buffer].abs_diff(length));
            match best_fit {
                Some(buffer) => {
                    lengths[buffer] = lengths[buffer].max(length);
                    occupants[buffer] = lifetime;
                    by_value[value.0] = Some(buffer);
                }
                None => {
                    by_value[value.0] = Some(lengths.len());
                    lengths.push(length);
                    occupants.push(lifetime);
                }
            }
        }
        Self { lengths, by_value }
    }

    /// The buffer of a value that some stage makes.
    pub fn buffer_of(&self, value: Value) -> usize {
        self.by_value[value.0].expect("only the outputs of stages are asked for")
    }

    /// The buffer of a value of which the host wants to write or read `len` numbers, if it has so many.
    pub fn checked_buffer_of(&self, value: Value, len: usize) -> Result<usize> {
        let buffer = self.by_value.get(value.0).copied().flatten();
        let buffer = buffer.filter(|&buffer| len <= self.lengths[buffer]);
        buffer.ok_or_else(|| Error::new(format!("the device has no value of {len} numbers there")))
    }
}

/// The lifetime of each value that a stage makes.
fn lifetimes(plan: &Plan, stages: &[Stage]) -> Vec<Lifetime> {
    let mut lifetimes = vec![Lifetime { first_write: 0, last_read: None }; plan.nodes().len()];
    for (index, stage) in stages.iter().enumerate() {
        for input in stage.inputs() {
            lifetimes[input.0].last_read = Some(index);
            if let Op::Regroup { x, tail, .. } = plan.nodes()[input.0].op {
                for source in [x].into_iter().chain(tail) {
                    lifetimes[source.0].last_read = Some(index);
                }
            }
        }
        let first_write = match stage {
            // The host writes it before the first stage runs.
            Stage::Input { .. } | Stage::NgramEmbed { .. } => 0,
            Stage::Conv { x, .. } | Stage::ImageFeatures { x, .. } => lifetimes[x.0].first_write,
            _ => index,
        };
        for output in stage.outputs() {
            lifetimes[output.0].first_write = first_write;
        }
    }
    let model_hidden = plan.mtp_head().map(|head| head.model_hidden);
    for value in plan.named_outputs().map(|(_, value)| value).chain(model_hidden) {
        lifetimes[value.0].last_read = None;
    }
    lifetimes
}
