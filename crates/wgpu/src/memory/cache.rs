//! The KV cache and the recurrent states, which grow as sequences need them.
//!
//! A *unit* is a page of the KV cache or a state slot, and a region is one layer's share of each unit of a kind. Each
//! region has a buffer, which is an array with an entry for each unit. The engine's numbers for the units may be far
//! apart, so those get their indices in the order in which they are first named.

use super::store::{GROWING_USAGE, copy_start};
use crate::device::{Buffer, Device};
use lowbeam_gpu::DeviceModel;
use lowbeam_plan::{CacheKind, CacheRegion, Remedy, Result, check_host_memory, ensure};
use std::collections::HashMap;
use wgpu::{BufferUsages, CommandEncoder};

/// The room for the KV cache on a GPU that does not tell its memory.
const GUESSED_ROOM_BYTES: usize = 2 << 30;
/// Buffers of one kind that together are smaller than this grow by more than half.
const SMALL_CACHE_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct CacheBuffers {
    /// In the order of [`CacheKind::ALL`].
    units: [Units; 3],
    buffers: HashMap<CacheRegion, Buffer>,
}

/// The units of one kind.
#[derive(Default)]
struct Units {
    /// Each unit's index, by the engine's number for it.
    indices: HashMap<u32, usize>,
    /// The units that each of the kind's buffers has room for.
    capacity: usize,
}

impl CacheBuffers {
    /// A region has its buffer once any unit of its kind has been named and [reserved](Self::reserve).
    pub fn buffer(&self, region: CacheRegion) -> &Buffer {
        &self.buffers[&region]
    }

    /// Returns a unit's index, and gives it one if it has none. It has no memory before [`reserve`](Self::reserve).
    pub fn index_of(&mut self, kind: CacheKind, number: u32) -> usize {
        let indices = &mut self.units[kind as usize].indices;
        let next_index = indices.len();
        *indices.entry(number).or_insert(next_index)
    }

    /// Gives a unit its index and its memory, or else neither. Returns as [`reserve`](Self::reserve) does.
    pub fn allocate(
        &mut self,
        kind: CacheKind,
        number: u32,
        device: &Device,
        model: &DeviceModel,
        model_bytes: usize,
    ) -> Result<bool> {
        if model.cache_bytes[kind as usize] == 0 || self.units[kind as usize].indices.contains_key(&number) {
            return Ok(false);
        }
        self.index_of(kind, number);
        let reserved = self.reserve(device, model, model_bytes);
        if reserved.is_err() {
            self.units[kind as usize].indices.remove(&number);
        }
        reserved
    }

    /// Grows the buffers to hold every unit that has an index, for a model that takes `model_bytes` beside them.
    /// Returns whether any buffer is now a new one. After a failure, some may be new too.
    pub fn reserve(&mut self, device: &Device, model: &DeviceModel, model_bytes: usize) -> Result<bool> {
        let mut has_grown = false;
        for kind in CacheKind::ALL {
            let units = &self.units[kind as usize];
            if units.indices.len() > units.capacity {
                self.grow(kind, device, model, model_bytes)?;
                has_grown = true;
            }
        }
        Ok(has_grown)
    }

    /// The bytes to which the buffers may grow in all, for a model that takes `model_bytes` beside them.
    pub fn room(&self, device: &Device, model: &DeviceModel, model_bytes: usize) -> usize {
        let mut room = self.memory_limit(device, model, model_bytes);
        for kind in CacheKind::ALL {
            let unit_bytes = model.cache_bytes[kind as usize];
            if unit_bytes > 0 {
                room = room.min(max_bound_units(device, model, kind).saturating_mul(unit_bytes));
            }
        }
        room
    }

    /// What the device's memory and the model's cap allow the buffers to take.
    fn memory_limit(&self, device: &Device, model: &DeviceModel, model_bytes: usize) -> usize {
        let by_device = device.memory.free_for_kv_cache().map_or(GUESSED_ROOM_BYTES, |free| free + self.bytes());
        by_device.min(model.plan.memory_left_after(model_bytes).unwrap_or(0))
    }

    fn bytes(&self) -> usize {
        self.buffers.values().map(Buffer::bytes).sum()
    }

    fn grow(&mut self, kind: CacheKind, device: &Device, model: &DeviceModel, model_bytes: usize) -> Result<()> {
        let unit_bytes = model.cache_bytes[kind as usize];
        let needed = self.units[kind as usize].indices.len();
        let old_capacity = self.units[kind as usize].capacity;
        let max_units = max_bound_units(device, model, kind);
        let unit_name = if kind == CacheKind::Slot { "recurrent states" } else { "pages of the KV cache" };
        ensure!(
            needed <= max_units,
            [Remedy::SmallerContext, Remedy::FewerSequences],
            "a layer needs {needed} {unit_name}, but {} binds at most {max_units}",
            device.adapter
        );

        let memory_limit = self.memory_limit(device, model, model_bytes);
        let missing_bytes = (needed - old_capacity) * unit_bytes;
        if self.bytes() + missing_bytes > memory_limit {
            self.give_up_spare_units(device, model)?;
        }
        // Growing copies the buffers and ends all lists of dispatches, so it must be rare. But spare units take only
        // half of the memory that is left, since the other kinds may need it.
        let wanted = (needed + needed / 2).max(SMALL_CACHE_BYTES / unit_bytes).min(16 * needed);
        let affordable = needed + memory_limit.saturating_sub(self.bytes() + missing_bytes) / 2 / unit_bytes;
        let capacity = wanted.min(affordable).min(max_units);
        if device.adapter.shares_host_memory() {
            let added_bytes = (capacity - old_capacity) * unit_bytes;
            check_host_memory(added_bytes, "more of the KV cache", &[Remedy::SmallerContext])?;
        }
        self.resize(kind, capacity, device, model)
    }

    fn give_up_spare_units(&mut self, device: &Device, model: &DeviceModel) -> Result<()> {
        for kind in CacheKind::ALL {
            let units = &self.units[kind as usize];
            if units.capacity > units.indices.len() {
                self.resize(kind, units.indices.len(), device, model)?;
            }
        }
        Ok(())
    }

    /// Replaces a kind's buffers with ones of this capacity, and keeps what fits of their contents.
    fn resize(&mut self, kind: CacheKind, capacity: usize, device: &Device, model: &DeviceModel) -> Result<()> {
        let kept_units = capacity.min(self.units[kind as usize].capacity);
        // Both the old buffers and the new ones hold so many, so this is right after a failure too.
        self.units[kind as usize].capacity = kept_units;
        for region in regions_of(model, kind) {
            let buffer = device.allocate(capacity * region.bytes, GROWING_USAGE, "the KV cache")?;
            if let Some(old_buffer) = self.buffers.get(&region) {
                copy_start(device, old_buffer, &buffer, kept_units * region.bytes)?;
            }
            // The copy has ended, so this frees the old buffer, and only one layer's is ever held twice.
            self.buffers.insert(region, buffer);
        }
        self.units[kind as usize].capacity = capacity;
        Ok(())
    }

    /// Records copies of recurrent states, in their order, from the first slot of each pair to the second. The slots
    /// must have been reserved.
    pub fn copy_states(
        &mut self,
        copies: &[(u32, u32)],
        device: &Device,
        model: &DeviceModel,
        encoder: &mut CommandEncoder,
    ) -> Result<()> {
        for region in regions_of(model, CacheKind::Slot) {
            // A buffer cannot be copied onto itself, so the states pass through another.
            let usage = BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
            let staging = device.allocate(region.bytes, usage, "a recurrent state")?;
            let bytes = region.bytes as u64;
            for &(source_slot, destination_slot) in copies {
                let source = self.index_of(CacheKind::Slot, source_slot) as u64 * bytes;
                let destination = self.index_of(CacheKind::Slot, destination_slot) as u64 * bytes;
                encoder.copy_buffer_to_buffer(self.buffer(region), source, &staging, 0, bytes);
                encoder.copy_buffer_to_buffer(&staging, 0, self.buffer(region), destination, bytes);
            }
        }
        Ok(())
    }
}

fn regions_of(model: &DeviceModel, kind: CacheKind) -> impl Iterator<Item = CacheRegion> {
    model.cache_regions().filter(move |region| region.kind == kind)
}

/// The most units of a kind for which every layer's buffer still fits a binding.
fn max_bound_units(device: &Device, model: &DeviceModel, kind: CacheKind) -> usize {
    let largest_region = regions_of(model, kind).map(|region| region.bytes).max();
    device.capabilities.binding_bytes / largest_region.unwrap_or(1)
}
