//! How large a model's KV cache is to be: by itself, beside other models, and in an estimate.
//!
//! By itself, a model's cache may grow into all free memory. In a shared [`MemoryBudget`](crate::MemoryBudget) it has
//! a size that depends only on the model and its options, so that it behaves alike whatever else is loaded.

use super::builder::ModelBuilder;
use crate::{
    device::{Demands, DeviceEstimate, MemoryEstimate, Reservation},
    error::{Error, ErrorKind, Result},
};
use lowbeam_engine::{Layout, Limits};
use lowbeam_plan::{Capacity, MAX_DRAFT};

pub(super) const DEFAULT_SEQUENCES: usize = 32;
/// The tokens of KV cache that a model is sure to get room for, unless its context length was asked for.
const DEFAULT_ASSURED_CONTEXT: usize = 4096;
/// A recurrent model needs a saved state for each draft token. It gets room for the full drafts of so many sequences.
const FULLY_DRAFTING_SEQUENCES: usize = 2;
/// A bounded KV cache holds one whole context, or so many tokens if that is more and the sequences can use them.
const BOUNDED_CACHE_TOKENS: usize = 16_384;
/// A bounded cache has a state checkpoint for each sequence, and at least one to start from and one for the next turn.
const MIN_BOUNDED_CHECKPOINTS: usize = 2;
/// Beside a bounded KV cache, skills get its bytes divided by this.
const BOUNDED_SKILL_DIVISOR: usize = 8;

impl ModelBuilder {
    /// The part of the context that comes before all else when memory is short.
    pub(super) fn assured_context(&self, context: usize) -> usize {
        self.context.unwrap_or(context.min(DEFAULT_ASSURED_CONTEXT))
    }

    /// What the engine is to make room for, on a back end whose best prefill batch size is `preferred_rows`.
    pub(super) fn limits(&self, context: usize, preferred_rows: usize) -> Limits {
        let sequences = self.sequences.unwrap_or(DEFAULT_SEQUENCES);
        Limits {
            least_context: self.assured_context(context),
            cache_tokens: self.cache_tokens,
            saves: MAX_DRAFT * sequences.min(FULLY_DRAFTING_SEQUENCES),
            skill_bytes: self.skill_memory,
            ..Limits::new(context, sequences, self.chunk.unwrap_or(preferred_rows).max(self.tower_needs.step_rows))
        }
    }

    /// Reserves the model's share of the budget, if there is one, and returns the limits that keep it to that share.
    pub(super) fn reserve(
        &self,
        layout: &Layout,
        asked: Limits,
        demands: &Demands,
    ) -> Result<(Limits, Option<Reservation>)> {
        if self.placement.budget.is_none() {
            return Ok((asked, None));
        }
        let limits = bounded(layout, asked, demands);
        let capacity = layout.capacity(limits);
        let later_bytes = limits.skill_bytes.unwrap_or(0).saturating_add(self.tower_needs.bytes);
        let reservation = self.reserve_capacity(capacity, later_bytes, demands)?;
        // A model that has a device to itself and still lacks room takes what there is, as it would without a budget.
        let limits = if demands.has_room_for(capacity) { limits } else { asked };
        Ok((limits, reservation))
    }

    /// Reserves what a model of this capacity takes of the budget, if there is one. `later_bytes` are for what may come
    /// after the load: skills, and a vision tower.
    pub(super) fn reserve_capacity(
        &self,
        capacity: Capacity,
        later_bytes: usize,
        demands: &Demands,
    ) -> Result<Option<Reservation>> {
        let Some(budget) = &self.placement.budget else { return Ok(None) };
        // No other model should have to go for one that cannot fit anyway.
        for device in demands.estimate(capacity, String::new()).devices {
            check_weights_fit(&device, budget.size_of(&device.device))?;
        }
        budget.reserve(demands.claims(capacity, later_bytes)).map(Some).map_err(Error::crowded_out)
    }
}

/// What a model needs for a bounded KV cache, or for as much of one as fits. It fails if the weights do not fit.
pub(super) fn estimate(layout: &Layout, asked: Limits, demands: &Demands, placement: String) -> Result<MemoryEstimate> {
    let limits = bounded(layout, asked, demands);
    let mut capacity = layout.capacity(limits);
    if !demands.has_room_for(capacity) {
        capacity = layout.capacity(layout.fit(asked, demands.cache_memory(capacity)));
    }
    estimate_with(capacity, demands, placement)
}

/// What a model of this capacity needs. It fails if the weights do not fit.
pub(super) fn estimate_with(capacity: Capacity, demands: &Demands, placement: String) -> Result<MemoryEstimate> {
    let estimate = demands.estimate(capacity, placement);
    for device in &estimate.devices {
        check_weights_fit(device, device.free_bytes)?;
    }
    Ok(estimate)
}

/// Refuses a model whose weights and activations alone take more than a device's bytes, if those are known.
fn check_weights_fit(device: &DeviceEstimate, device_bytes: Option<usize>) -> Result<()> {
    let needed_bytes = device.weight_bytes + device.scratch_bytes;
    let Some(device_bytes) = device_bytes.filter(|&bytes| bytes < needed_bytes) else { return Ok(()) };
    let message = format!(
        "weights and activations need about {} MB, but {} has {} MB; choose a smaller model or --codec, or more \
         memory with --device or --max-memory",
        needed_bytes.div_ceil(1_000_000),
        device.device,
        device_bytes / 1_000_000
    );
    Err(Error::new(ErrorKind::Model, message))
}

/// The limits with a size for everything that would otherwise grow into the free memory.
fn bounded(layout: &Layout, asked: Limits, demands: &Demands) -> Limits {
    let mut limits = Limits { checkpoints: asked.sequences.max(MIN_BOUNDED_CHECKPOINTS), ..asked };
    if layout.full_attention && asked.cache_tokens.is_none() {
        let usable_tokens = asked.context.saturating_mul(asked.sequences);
        limits.cache_tokens = Some(usable_tokens.min(BOUNDED_CACHE_TOKENS).max(asked.context));
    }
    let cache_bytes = demands.cache_bytes(layout.capacity(limits));
    Limits { skill_bytes: asked.skill_bytes.or(Some(cache_bytes / BOUNDED_SKILL_DIVISOR)), ..limits }
}
