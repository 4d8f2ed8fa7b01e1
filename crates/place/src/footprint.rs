//! What one device's part of a plan takes of its memory, estimated before anything is loaded.

use crate::dataflow::Dataflow;
use lowbeam_plan::{Backend, CacheKind, CacheLayout, CacheMemory, Capacity, PAGE_TOKENS, Plan, State};

/// A back end may keep a scale for each key and each value of a head.
const SCALE_BYTES_PER_HEAD: usize = 2 * size_of::<f32>();

/// About what a device needs. Back ends differ from it by their padding.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// The weights that are in memory, those in a full expert cache included.
    pub weight_bytes: usize,
    /// The weights that are then only in their mapped file.
    pub file_bytes: usize,
    /// The activations, and the kernels' scratch memory.
    pub scratch_bytes: usize,
    /// The size of a page and of a slot. It has no room.
    pub cache_units: CacheMemory,
}

impl Footprint {
    /// The footprint of the stages that a plan [holds](Plan::holds).
    pub fn of(plan: &Plan, device: &dyn Backend, capacity: Capacity) -> Self {
        let dataflow = Dataflow::new(plan);
        let layout = CacheLayout::new(plan, &dataflow.stages, |state| state_bytes(plan, state));
        let held_bytes: usize = plan.held_weights().map(|(_, matrix)| device.weight_bytes(matrix)).sum();
        let resident_bytes: usize = plan.resident_weights().map(|(_, matrix)| device.weight_bytes(matrix)).sum();
        let weight_bytes = resident_bytes + plan.expert_cache_bytes();
        Self {
            weight_bytes,
            file_bytes: held_bytes - weight_bytes,
            scratch_bytes: dataflow.activation_bytes(plan, capacity),
            cache_units: CacheMemory {
                page: layout.bytes(CacheKind::Page),
                window_page: layout.bytes(CacheKind::WindowPage),
                slot: layout.bytes(CacheKind::Slot),
                room: None,
            },
        }
    }

    /// Adds something else that lies on the same device.
    pub fn add(&mut self, other: &Self) {
        self.weight_bytes += other.weight_bytes;
        self.file_bytes += other.file_bytes;
        self.scratch_bytes += other.scratch_bytes;
        self.cache_units.page += other.cache_units.page;
        self.cache_units.window_page += other.cache_units.window_page;
        self.cache_units.slot += other.cache_units.slot;
    }

    /// The bytes that do not depend on the size of the KV cache.
    pub fn fixed_bytes(&self) -> usize {
        self.weight_bytes + self.scratch_bytes
    }

    /// The bytes of the KV cache and the recurrent states, when all of a capacity is in use.
    pub fn cache_bytes(&self, capacity: Capacity) -> usize {
        let CacheMemory { page, window_page, slot, .. } = self.cache_units;
        let bytes = [
            page.saturating_mul(capacity.pages),
            window_page.saturating_mul(capacity.window_pages),
            slot.saturating_mul(capacity.slots),
        ];
        bytes.into_iter().fold(0, usize::saturating_add)
    }
}

/// The bytes of a state in one page or slot.
fn state_bytes(plan: &Plan, state: &State) -> usize {
    match state {
        State::KvCache(cache) => {
            let bytes_per_number = if plan.has_int8_kv_cache() { 1 } else { 2 };
            PAGE_TOKENS * (state.number_count() * bytes_per_number + cache.kv_heads * SCALE_BYTES_PER_HEAD)
        }
        State::IndexKeys { .. } => PAGE_TOKENS * state.number_count() * size_of::<f32>(),
        State::ConvHistory { .. } | State::LinearAttention { .. } => state.number_count() * size_of::<f32>(),
    }
}
