//! What a placed model asks of each of its devices, beside what they have free.

use super::budget::{Claim, Pool};
use lowbeam_place::{Footprint, Member};
use lowbeam_plan::{CacheMemory, Capacity, available_memory, host_cache_room};
use serde::Serialize;

/// About what a model takes of its devices' memory.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct MemoryEstimate {
    /// The context length, which is less than was asked for if the memory is short.
    pub context: usize,
    /// The devices and what each holds, in words.
    pub placement: String,
    /// Each device that holds a part of the model.
    pub devices: Vec<DeviceEstimate>,
}

/// About what a model takes of one device.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct DeviceEstimate {
    /// The device's name, such as `cuda:0`.
    pub device: String,
    /// Whether it is the CPU.
    pub is_cpu: bool,
    /// The weights in memory, with those of any draft model.
    pub weight_bytes: usize,
    /// The weights beyond those, for which there is no room. They are read from the model's file as they are needed,
    /// and are no part of the [total](Self::total_bytes).
    pub file_bytes: usize,
    /// The KV cache and the recurrent states, once they are full.
    pub kv_cache_bytes: usize,
    /// The activations and the kernels' scratch memory.
    pub scratch_bytes: usize,
    /// What the device had free without the model, within any cap, if that is known.
    pub free_bytes: Option<usize>,
}

impl DeviceEstimate {
    /// The weights, the full KV cache and the scratch memory together.
    pub fn total_bytes(&self) -> usize {
        self.kv_cache_bytes.saturating_add(self.weight_bytes + self.scratch_bytes)
    }
}

/// The demands of one model, with one entry for each device. Free memory is measured as they are added.
#[derive(Default)]
pub(crate) struct Demands {
    devices: Vec<Demand>,
}

struct Demand {
    member: Member,
    footprint: Footprint,
    /// What the device offers within its cap, apart from any limit of the host's memory.
    offered_bytes: Option<usize>,
    /// The host's free bytes, for a device that uses them.
    host_free_bytes: Option<usize>,
    /// Whether it is a GPU that has had to leave a part of the model to the CPU.
    is_too_small: bool,
}

impl Demands {
    /// Adds to what a device holds.
    pub fn add(&mut self, member: &Member, footprint: &Footprint) {
        self.entry(member).footprint.add(footprint);
    }

    /// Records that a GPU would hold more of the model if it had the room.
    pub fn mark_too_small(&mut self, gpu: &Member) {
        self.entry(gpu).is_too_small = true;
    }

    fn entry(&mut self, member: &Member) -> &mut Demand {
        let known = self.devices.iter().position(|demand| demand.member.name == member.name);
        let index = known.unwrap_or(self.devices.len());
        if known.is_none() {
            self.devices.push(Demand {
                member: member.clone(),
                footprint: Footprint::default(),
                offered_bytes: member.backend.free_memory(member.cap),
                host_free_bytes: if member.uses_host_memory() { available_memory() } else { None },
                is_too_small: false,
            });
        }
        &mut self.devices[index]
    }

    /// The size of a page and of a slot over all devices, and the room at which the first device would be full, if the
    /// cache grew in the proportions of `capacity`.
    pub fn cache_memory(&self, capacity: Capacity) -> CacheMemory {
        let whole_bytes = self.cache_bytes(capacity) as f64;
        let room_allowed_by = |demand: &Demand| {
            let share = demand.footprint.cache_bytes(capacity) as f64 / whole_bytes;
            let room = demand.cache_room()?;
            (share > 0.0).then_some((room as f64 / share) as usize)
        };
        CacheMemory { room: self.devices.iter().filter_map(room_allowed_by).min(), ..self.whole().cache_units }
    }

    /// The bytes of a full cache of this capacity, over all devices.
    pub fn cache_bytes(&self, capacity: Capacity) -> usize {
        self.whole().cache_bytes(capacity)
    }

    fn whole(&self) -> Footprint {
        let mut whole = Footprint::default();
        for demand in &self.devices {
            whole.add(&demand.footprint);
        }
        whole
    }

    /// Whether each device has room for its part of a full cache of this capacity.
    pub fn has_room_for(&self, capacity: Capacity) -> bool {
        self.devices.iter().all(|demand| demand.has_room_for(capacity))
    }

    /// What the model asks of a shared budget. `skill_bytes` are counted on the first device.
    pub fn claims(&self, capacity: Capacity, skill_bytes: usize) -> Vec<Claim> {
        let mut claims = Vec::new();
        let mut host_claim = Claim { pool: Pool::Host, bytes: 0, is_exclusive: false, free_bytes: host_cache_room(0) };
        for (index, demand) in self.devices.iter().enumerate() {
            let skill_bytes = if index == 0 { skill_bytes } else { 0 };
            let bytes = demand.with_overhead(demand.estimate(capacity).total_bytes().saturating_add(skill_bytes));
            // With more of the host's memory, fewer weights might stay in the file.
            let reads_from_file = demand.footprint.file_bytes > 0;
            host_claim.is_exclusive |= reads_from_file;
            let is_exclusive = demand.is_too_small || reads_from_file || !demand.has_room_for(capacity);
            let pool = Pool::Device(demand.member.name.clone());
            claims.push(Claim { pool, bytes, is_exclusive, free_bytes: demand.free_bytes() });
            if demand.member.uses_host_memory() {
                host_claim.bytes = host_claim.bytes.saturating_add(bytes);
            }
        }
        if host_claim.bytes > 0 {
            claims.push(host_claim);
        }
        claims
    }

    /// What the model takes with a cache of this capacity.
    pub fn estimate(&self, capacity: Capacity, placement: String) -> MemoryEstimate {
        let in_use = self.devices.iter().filter(|demand| demand.footprint.fixed_bytes() > 0);
        let devices = in_use.map(|demand| demand.estimate(capacity)).collect();
        MemoryEstimate { context: capacity.context, placement, devices }
    }

    /// The pools of memory that the model draws on.
    pub fn pools(&self) -> Vec<Pool> {
        self.devices.iter().flat_map(|demand| pools_of(&demand.member)).collect()
    }
}

/// The pools of memory that a device draws on.
pub(super) fn pools_of(member: &Member) -> Vec<Pool> {
    let mut pools = vec![Pool::Device(member.name.clone())];
    if member.uses_host_memory() {
        pools.push(Pool::Host);
    }
    pools
}

impl Demand {
    fn free_bytes(&self) -> Option<usize> {
        [self.offered_bytes, self.host_free_bytes].into_iter().flatten().min()
    }

    /// Adds what the device's allocator loses on a model of so many bytes, which it takes off any cap of that size.
    fn with_overhead(&self, bytes: usize) -> usize {
        let usable_bytes = self.member.backend.free_memory(Some(bytes)).unwrap_or(bytes);
        bytes.saturating_add(bytes.saturating_sub(usable_bytes))
    }

    /// The bytes that are left for the KV cache, if that is known.
    fn cache_room(&self) -> Option<usize> {
        let fixed_bytes = self.footprint.fixed_bytes();
        let within_device = self.offered_bytes.map(|offered| offered.saturating_sub(fixed_bytes));
        let within_host = if self.member.uses_host_memory() { host_cache_room(fixed_bytes) } else { None };
        [within_device, within_host].into_iter().flatten().min()
    }

    fn has_room_for(&self, capacity: Capacity) -> bool {
        self.cache_room().is_none_or(|room| self.footprint.cache_bytes(capacity) <= room)
    }

    fn estimate(&self, capacity: Capacity) -> DeviceEstimate {
        DeviceEstimate {
            device: self.member.name.clone(),
            is_cpu: self.member.is_host,
            weight_bytes: self.footprint.weight_bytes,
            file_bytes: self.footprint.file_bytes,
            kv_cache_bytes: self.footprint.cache_bytes(capacity),
            scratch_bytes: self.footprint.scratch_bytes,
            free_bytes: self.free_bytes(),
        }
    }
}
