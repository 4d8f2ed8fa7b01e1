//! Regrouped heads that are never copied, because the kernel that reads them can find them in their sources.
//!
//! [`Buffers`](lowbeam_plan::Buffers) keeps those sources for as long as the heads are read.

use crate::load::{DeviceModel, LoadedStage};
use crate::step::GraphKey;
use lowbeam_plan::stage::{AttentionInput, Stage};
use lowbeam_plan::{Plan, Regroup, Value};
use std::collections::HashMap;

/// The inputs of a [`Stage::Regroup`].
#[derive(Clone, Copy)]
pub struct View {
    pub x: Value,
    pub tail: Option<Value>,
    pub regroup: Regroup,
}

impl View {
    /// Whether the heads lie exactly as `x` does, and only their shape differs.
    pub fn is_reshape(&self) -> bool {
        self.tail.is_none() && self.regroup.start == 0
    }
}

/// The outputs of a step's regroup stages that need no launch.
pub struct Views(HashMap<Value, View>);

impl Views {
    /// Unless the kernels `take_strides`, only reshapes are found.
    pub fn new(model: &DeviceModel, key: &GraphKey, take_strides: bool) -> Self {
        let mut views = HashMap::new();
        for (index, loaded) in model.stages.iter().enumerate() {
            let is_in_step = key.stages.contains(&index);
            // The kernels of LoRA adapters take no strides, and a skill's own matrices may need a transform first.
            let takes_strides = take_strides && !key.has_lora && key.runs_of(index).iter().all(|run| run.skill == 0);
            for input in loaded.stage.inputs() {
                if let Some(view) = views.get(&input)
                    && !(is_in_step && can_read(&model.plan, loaded, input, view, takes_strides))
                {
                    views.remove(&input);
                }
            }
            if is_in_step && let Stage::Regroup { x, tail, regroup, out } = loaded.stage {
                views.insert(out, View { x, tail, regroup });
            }
        }
        for (_, value) in model.plan.named_outputs() {
            views.remove(&value);
        }
        Self(views)
    }

    pub fn get(&self, value: Value) -> Option<View> {
        self.0.get(&value).copied()
    }
}

/// Whether a stage can read its input `value` as this view.
fn can_read(plan: &Plan, loaded: &LoadedStage, value: Value, view: &View, takes_strides: bool) -> bool {
    let Regroup { x_dim, start, .. } = view.regroup;
    match &loaded.stage {
        Stage::Projections(_) if view.is_reshape() => true,
        Stage::Projections(fused) if takes_strides => {
            // The kernels load four numbers at a time.
            let is_aligned = start.is_multiple_of(4) && x_dim.is_multiple_of(4);
            let has_row_for_each_head = plan.shape(value).choices.is_some();
            let is_no_residual = fused.projections.iter().all(|projection| projection.plus != Some(value));
            let is_untransformed = loaded.passes.iter().all(|pass| pass.transform.is_none());
            view.tail.is_none() && is_aligned && has_row_for_each_head && is_no_residual && is_untransformed
        }
        Stage::Attention(fused) if takes_strides && fused.attention.values_are_keys => {
            let joins_after_rope = |input: &AttentionInput| {
                input.x != value || input.rope.as_ref().is_some_and(|rope| 2 * rope.frequencies.len() == x_dim)
            };
            let has_same_heads = start == 0 && view.regroup.head_dim() == fused.attention.head_dim;
            has_same_heads && fused.gate != Some(value) && joins_after_rope(&fused.q) && joins_after_rope(&fused.k)
        }
        _ => false,
    }
}
