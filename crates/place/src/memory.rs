//! Estimates of the memory that a stage takes on a device, from which placement is decided before anything is loaded.

use lowbeam_plan::{Backend, Plan, State, WeightId, stage::Stage};

/// The recurrent states to leave room for: that of one sequence, and its state checkpoints.
const RECURRENT_STATES: usize = 12;

/// A sliding-window layer gets room for so many windows, since state checkpoints keep earlier ones.
const WINDOWS: usize = 4;

/// The matrices that a stage reads.
pub fn weights_of(stage: &Stage) -> Vec<WeightId> {
    match stage {
        Stage::Embed { table, .. } => vec![*table],
        Stage::Projections(projections) => projections.weight_lists().flatten().copied().collect(),
        _ => Vec::new(),
    }
}

/// The bytes of some stages' weights. A matrix counts once for each stage that uses it.
pub fn weight_bytes(plan: &Plan, stages: &[Stage], device: &dyn Backend) -> usize {
    stages.iter().flat_map(weights_of).map(|id| device.weight_bytes(&plan.weights()[id.0])).sum()
}

/// The bytes of a stage's KV cache or recurrent state, for one sequence of so many tokens and its state checkpoints.
/// A quarter is added for what else shares that room.
pub fn cache_bytes(plan: &Plan, stage: &Stage, tokens: usize) -> usize {
    let bytes = match plan.state_of(stage) {
        Some(state @ State::KvCache(cache)) => {
            let positions = cache.window.map_or(tokens, |window| WINDOWS * window.min(tokens));
            let bytes_per_number = if plan.has_int8_kv_cache() { 1 } else { 2 };
            positions * state.number_count() * bytes_per_number
        }
        Some(state @ State::IndexKeys { .. }) => tokens * state.number_count() * size_of::<f32>(),
        Some(state @ (State::ConvHistory { .. } | State::LinearAttention { .. })) => {
            RECURRENT_STATES * state.number_count() * size_of::<f32>()
        }
        None => 0,
    };
    bytes + bytes / 4
}
