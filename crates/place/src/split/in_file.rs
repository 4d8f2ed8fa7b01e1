//! Chooses the weights that a CPU with too little memory leaves in their mapped file.
//!
//! Only weights of which a token reads a small part are worth leaving there. The embedding tables go first, and then
//! the routed experts of as few layers as will do, from the last layer down. The memory that remains is a cache of
//! the most recent of those experts, and it is to hold half of them if it can.

use super::sections::describe_layers;
use crate::memory::{cache_bytes, weights_of};
use lowbeam_plan::{Backend, Plan, Section, WeightId, stage::Stage};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// This much of the host's free memory is left to the rest of the program, and to the pages that are being read.
const HOST_RESERVE_BYTES: usize = 192 << 20;
/// Once experts are read from the file, the host's free memory divided by this is left, if that is more. Other
/// programs need the machine too, and the KV cache may grow there.
const HOST_RESERVE_DIVISOR: usize = 8;
/// Further layers leave the memory until the expert cache holds the experts in the file divided by this.
const CACHED_EXPERTS_DIVISOR: usize = 2;

/// The bytes that a member has for its weights and its cache. Either limit may be unknown.
#[derive(Clone, Copy)]
pub struct Room {
    pub under_cap: Option<usize>,
    pub in_host: Option<usize>,
}

impl Room {
    /// The lower of the limits, with the host's less its reserve, which is larger if experts would fill the memory.
    pub fn least(self, is_filled: bool) -> usize {
        let less_reserve = |free: usize| {
            let share = if is_filled { free / HOST_RESERVE_DIVISOR } else { 0 };
            free.saturating_sub(HOST_RESERVE_BYTES.max(share))
        };
        [self.under_cap, self.in_host.map(less_reserve)].into_iter().flatten().min().unwrap_or(usize::MAX)
    }
}

/// The weights that one member leaves in the file.
#[derive(Clone, Default)]
pub struct InFile {
    weights: BTreeSet<WeightId>,
    groups: Vec<Group>,
    expert_cache_bytes: usize,
    /// Whether the other weights, with the KV cache, still exceed the member's cap.
    pub exceeds_cap: bool,
}

/// Weights that are left in the file together. Groups are taken in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Embeddings,
    Experts(Reverse<Section>),
}

impl InFile {
    /// Chooses for a member that runs these stages, with a cache for so many tokens. If nothing makes them fit, all
    /// that can stay in the file does.
    pub fn choose(plan: &Plan, stages: &[&Stage], device: &dyn Backend, cache_tokens: usize, room: Room) -> Self {
        let bytes_of = |id: &WeightId| device.weight_bytes(&plan.weights()[id.0]);
        let held: BTreeSet<WeightId> = stages.iter().flat_map(|stage| weights_of(stage)).collect();
        let kv_cache_bytes: usize = stages.iter().map(|stage| cache_bytes(plan, stage, cache_tokens)).sum();
        let room_for_weights = |expert_bytes| room.least(expert_bytes > 0).saturating_sub(kv_cache_bytes);

        let mut chosen = Self::default();
        let mut resident_bytes: usize = held.iter().map(bytes_of).sum();
        // These are the bytes of the experts that stay in the file.
        let mut expert_bytes = 0;
        for (group, weights) in candidates(plan, stages, device) {
            if resident_bytes + expert_bytes / CACHED_EXPERTS_DIVISOR <= room_for_weights(expert_bytes) {
                break;
            }
            let group_bytes: usize = weights.difference(&chosen.weights).map(bytes_of).sum();
            resident_bytes -= group_bytes;
            if group != Group::Embeddings {
                expert_bytes += group_bytes;
            }
            chosen.weights.extend(weights);
            chosen.groups.push(group);
        }
        Self {
            expert_cache_bytes: room_for_weights(expert_bytes).saturating_sub(resident_bytes).min(expert_bytes),
            exceeds_cap: room.under_cap.is_some_and(|cap| resident_bytes + kv_cache_bytes > cap),
            ..chosen
        }
    }

    pub fn is_empty(&self) -> bool {
        self.weights.is_empty()
    }

    /// Puts the choice in the member's plan.
    pub fn apply_to(&self, plan: Plan) -> Plan {
        plan.with_offloaded_weights(self.weights.clone()).with_expert_cache(self.expert_cache_bytes)
    }

    /// Words to follow the member's description, as in ", reading the embedding from the file". They may be none.
    pub fn describe(&self) -> String {
        let mut phrases = Vec::new();
        let mut layers = Vec::new();
        for group in &self.groups {
            match group {
                Group::Embeddings => phrases.push("the embedding".to_owned()),
                Group::Experts(Reverse(Section::Layer(layer))) => layers.insert(0, *layer),
                Group::Experts(_) => phrases.push("the MTP head's experts".to_owned()),
            }
        }
        phrases.extend(describe_layers(&layers).map(|layers| format!("the experts of {layers}")));
        if phrases.is_empty() { String::new() } else { format!(", reading {} from the file", phrases.join(" and ")) }
    }
}

/// The weights of some stages that can stay in the file. No group is empty.
fn candidates(plan: &Plan, stages: &[&Stage], device: &dyn Backend) -> BTreeMap<Group, BTreeSet<WeightId>> {
    let group_of = |stage: &Stage| match stage {
        Stage::Embed { .. } => Some(Group::Embeddings),
        Stage::Projections(projections) if projections.route.is_some_and(|route| !plan.is_head_route(route)) => {
            Some(Group::Experts(Reverse(plan.section(stage.outputs()[0]))))
        }
        _ => None,
    };
    // An embedding that is also this member's LM head is read whole for every token.
    let dense_stages = stages.iter().filter(|stage| group_of(stage).is_none());
    let read_whole: BTreeSet<WeightId> = dense_stages.flat_map(|stage| weights_of(stage)).collect();

    let mut groups: BTreeMap<Group, BTreeSet<WeightId>> = BTreeMap::new();
    for stage in stages {
        let Some(group) = group_of(stage) else { continue };
        for id in weights_of(stage) {
            if !read_whole.contains(&id) && device.can_leave_in_file(&plan.weights()[id.0]) {
                groups.entry(group).or_default().insert(id);
            }
        }
    }
    groups
}
