//! Chooses the routed experts that a GPU with too little memory leaves in the host's.
//!
//! They go a layer at a time, from the last layer down. The memory that this frees is a cache of the most recent of
//! them. A layer that goes costs every step a wait for its router, and a larger cache saves misses. So as few layers go
//! as will let the cache hold about half of theirs.

use super::sections::describe_layers;
use crate::Member;
use lowbeam_plan::{Backend, Capacity, Executor, ExpertLayer, MatmulPrecision, Plan, Result, Section, WeightId};
use lowbeam_plan::{fuse, stage::Stage};
use std::collections::{BTreeMap, BTreeSet};

/// Further layers leave the GPU until the cache holds the experts that have left divided by this.
const CACHED_EXPERTS_DIVISOR: usize = 2;
/// Prefill copies one layer while another runs.
const STREAMED_LAYERS: usize = 2;

/// A way to run a GPU's part of a plan with some experts in the host's memory.
pub trait Offload: Send + Sync {
    /// Whether a layer's experts can lie there. Without a cache, the GPU keeps no expert from one step to the next.
    fn takes(&self, plan: &Plan, stages: &[Stage], layer: &ExpertLayer, has_cache: bool) -> bool;

    /// Compiles a plan that has [offloaded](Plan::with_offloaded_weights) such layers.
    fn compile(&self, plan: &Plan, capacity: Capacity, has_cache: bool) -> Result<Box<dyn Executor>>;
}

/// The experts that one GPU leaves in the host's memory.
#[derive(Clone, Default)]
pub struct OnHost {
    weights: BTreeSet<WeightId>,
    /// The numbers of their layers, in order.
    layers: Vec<usize>,
    /// What they take of the host's memory.
    pub bytes: usize,
    /// How many of their layers have each size. Only layers of one size can share slots.
    layer_sizes: BTreeMap<usize, usize>,
    /// The GPU's memory for them.
    slot_bytes: usize,
    has_cache: bool,
}

/// The bytes within which a GPU's experts must be placed.
#[derive(Clone, Copy)]
pub struct ExpertRoom {
    /// What its other weights and its KV cache leave.
    pub on_gpu: usize,
    pub on_host: usize,
}

impl OnHost {
    /// Chooses among the layers that a GPU runs. With `leaves_all`, every one goes and none is cached. It is `None` if
    /// the experts cannot be placed so.
    pub fn choose(
        plan: &Plan,
        stages: &[Stage],
        layers: &[ExpertLayer],
        gpu: &Member,
        room: ExpertRoom,
        leaves_all: bool,
    ) -> Option<Self> {
        let offload = gpu.offload.as_ref()?;
        let mut chosen = Self { has_cache: !leaves_all, ..Self::default() };
        let mut resident_bytes: usize = layers.iter().map(|layer| bytes_of(plan, layer, gpu)).sum();
        for layer in layers.iter().rev() {
            let wanted_bytes = chosen.bytes_of_layers(STREAMED_LAYERS).max(chosen.bytes / CACHED_EXPERTS_DIVISOR);
            if !leaves_all && resident_bytes + wanted_bytes <= room.on_gpu {
                break;
            }
            let bytes = bytes_of(plan, layer, gpu);
            if chosen.bytes + bytes <= room.on_host && offload.takes(plan, stages, layer, chosen.has_cache) {
                chosen.add(plan, layer, bytes);
                resident_bytes -= bytes;
            }
        }
        let wanted_bytes = if leaves_all { chosen.bytes_of_layers(STREAMED_LAYERS) } else { chosen.bytes };
        let free_bytes = room.on_gpu.checked_sub(resident_bytes)?;
        // The cache would take all that is free. So the KV cache gets one layer's bytes to grow into, if they can be
        // spared.
        let layer_bytes = chosen.layer_sizes.keys().next().copied().unwrap_or(0);
        let spare_bytes = free_bytes.saturating_sub(chosen.bytes_of_layers(STREAMED_LAYERS)).min(layer_bytes);
        chosen.slot_bytes = (free_bytes - spare_bytes).min(wanted_bytes);
        let is_as_asked = !leaves_all || resident_bytes == 0;
        (is_as_asked && chosen.slot_bytes >= chosen.bytes_of_layers(1)).then_some(chosen)
    }

    fn add(&mut self, plan: &Plan, layer: &ExpertLayer, bytes: usize) {
        self.weights.extend(layer.weights());
        if let Section::Layer(number) = plan.section(layer.route) {
            self.layers.insert(0, number);
        }
        self.bytes += bytes;
        *self.layer_sizes.entry(bytes).or_default() += 1;
    }

    /// The bytes of so many layers of each size.
    fn bytes_of_layers(&self, count: usize) -> usize {
        self.layer_sizes.iter().map(|(bytes, layers)| bytes * count.min(*layers)).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.weights.is_empty()
    }

    /// Puts the choice in the GPU's plan.
    pub fn apply_to(&self, plan: Plan) -> Plan {
        plan.with_offloaded_weights(self.weights.clone()).with_expert_cache(self.slot_bytes)
    }

    /// Compiles a plan to which the choice has been [applied](Self::apply_to).
    pub fn compile(&self, gpu: &Member, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        match gpu.offload.as_ref().filter(|_| !self.is_empty()) {
            Some(offload) => offload.compile(plan, capacity, self.has_cache),
            None => gpu.backend.compile(plan, capacity),
        }
    }

    /// Words to follow the GPU's description. They may be none.
    pub fn describe(&self) -> String {
        let Some(layers) = describe_layers(&self.layers) else { return String::new() };
        match self.has_cache {
            true => {
                let percent = 100 * self.slot_bytes / self.bytes;
                format!(", caching {percent}% of the experts of {layers} from the host's memory")
            }
            false => format!(", leaving the experts of {layers} in the host's memory"),
        }
    }
}

fn bytes_of(plan: &Plan, layer: &ExpertLayer, gpu: &Member) -> usize {
    layer.weights().map(|id| gpu.backend.weight_bytes(&plan.weights()[id.0])).sum()
}

/// A GPU that leaves all experts of any plan in the host's memory, with a cache of two thirds of them. That is for
/// checking it.
pub struct AllOnHost(pub Member);

impl Backend for AllOnHost {
    fn describe(&self) -> String {
        format!("{}, caching experts from the host's memory", self.0.backend.describe())
    }

    fn preferred_rows(&self) -> usize {
        self.0.backend.preferred_rows()
    }

    fn max_rows(&self, plan: &Plan) -> usize {
        self.0.backend.max_rows(plan)
    }

    fn matmul_precision(&self) -> MatmulPrecision {
        self.0.backend.matmul_precision()
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        let stages = fuse(plan);
        let mut on_host = OnHost { has_cache: true, ..OnHost::default() };
        for layer in plan.expert_layers(&stages) {
            if self.0.offload.as_ref().is_some_and(|offload| offload.takes(plan, &stages, &layer, true)) {
                on_host.add(plan, &layer, bytes_of(plan, &layer, &self.0));
            }
        }
        on_host.slot_bytes = on_host.bytes * 2 / 3;
        on_host.compile(&self.0, &on_host.apply_to(plan.clone()), capacity)
    }
}
