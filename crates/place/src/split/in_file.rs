//! Chooses the weights that a CPU with too little memory leaves in their mapped file.
//!
//! Only weights of which a token reads a small part are worth leaving there. The embedding tables go first, and then
//! the routed experts of as few layers as will do, from the last layer down.

use super::sections::describe_layers;
use crate::memory::{cache_bytes, weights_of};
use lowbeam_plan::{Backend, Plan, Section, WeightId, stage::Stage};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// This much of the host's free memory is left to the rest of the program, and to the pages that are being read.
const HOST_RESERVE_BYTES: usize = 256 << 20;
/// Once experts are read from the file, the host's free memory divided by this is left, if that is more. The page cache
/// keeps the most recent experts there, and other programs may take it back.
const PAGE_CACHE_DIVISOR: usize = 8;

/// The bytes that a member has for its weights and its cache. Either limit may be unknown.
#[derive(Clone, Copy)]
pub struct Room {
    pub under_cap: Option<usize>,
    pub in_host: Option<usize>,
}

/// The weights that one member leaves in the file.
#[derive(Clone, Default)]
pub struct InFile {
    pub weights: BTreeSet<WeightId>,
    groups: Vec<Group>,
    /// Whether the rest, with the cache, still exceeds the member's cap.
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
        let cache_bytes: usize = stages.iter().map(|stage| cache_bytes(plan, stage, cache_tokens)).sum();
        let fits_cap = |weight_bytes: usize| room.under_cap.is_none_or(|cap| weight_bytes + cache_bytes <= cap);

        let mut chosen = Self::default();
        let mut resident_bytes: usize = held.iter().map(bytes_of).sum();
        for (group, weights) in candidates(plan, stages, device) {
            let fits_host = room.in_host.is_none_or(|free| {
                let page_cache_bytes = if chosen.has_experts() { free / PAGE_CACHE_DIVISOR } else { 0 };
                resident_bytes + cache_bytes + HOST_RESERVE_BYTES.max(page_cache_bytes) <= free
            });
            if fits_host && fits_cap(resident_bytes) {
                break;
            }
            resident_bytes -= weights.difference(&chosen.weights).map(bytes_of).sum::<usize>();
            chosen.weights.extend(weights);
            chosen.groups.push(group);
        }
        Self { exceeds_cap: !fits_cap(resident_bytes), ..chosen }
    }

    fn has_experts(&self) -> bool {
        self.groups.iter().any(|group| matches!(group, Group::Experts(_)))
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
