//! Chooses each stage's device, from what the user asks and what fits.
//!
//! Devices take consecutive layers in their order. GPUs are filled evenly if they hold everything. Otherwise they
//! [leave experts in the host's memory](super::on_host), if they can. Else the CPU gets the embedding, then the experts
//! of as few layers as will do, and then as few whole layers. If it has no room for those, it
//! [leaves some weights in the file](super::in_file).
//!
//! The choice is a function of the members' sizes and the [`Wishes`]. It asks the system nothing, and opens no weight.

use super::Split;
use super::in_file::{InFile, Room};
use super::on_host::{ExpertRoom, OnHost};
use super::sections::{EMBEDDING, SectionBytes, Sections, StageSection};
use crate::Member;
use crate::dataflow::Dataflow;
use crate::memory::{cache_bytes, weight_bytes};
use lowbeam_plan::{Capacity, Error, Plan, Remedy, Result, ensure};

/// What the user has asked of a split, and what else limits it.
pub struct Wishes {
    /// The number of layers of each member. That of the last, which also gets the head, may be left out.
    pub layers: Option<Vec<usize>>,
    /// Whether all routed experts go to the CPU, even if they would fit a GPU.
    pub experts_on_host: bool,
    /// Whether to use no more GPUs than are needed.
    pub fewest: bool,
    /// The tokens of KV cache to leave room for.
    pub cache_tokens: usize,
    /// The bytes that something else, such as a draft model, will take on the first member.
    pub reserved: usize,
    /// Whether the first member is the only device that the user has named. It then gets layers even if its size is
    /// unknown, which no other GPU does.
    pub first_is_named_alone: bool,
    /// The host's free bytes, if they are known. They limit the CPU, and a GPU with unified memory shares them.
    pub host_memory: Option<usize>,
}

/// Where each section of a model goes.
struct Assignment {
    /// For each section, the index of its member.
    section_owners: Vec<usize>,
    /// So many of the first sections have their experts on their own device. The CPU has those of the others.
    sections_with_experts: usize,
}

/// Shares a plan out among members. Those that get no stage are left out of the split.
pub fn arrange(plan: &Plan, capacity: Capacity, mut members: Vec<Member>, wishes: &Wishes) -> Result<Split> {
    let dataflow = Dataflow::new(plan);
    let sections = Sections::new(plan, &dataflow.stages);
    let planner = Planner::new(plan, &dataflow, &sections, capacity, &members, wishes);
    ensure!(!wishes.experts_on_host || sections.has_experts(), "the model has no experts to leave on the CPU");

    let sections_with_experts = if wishes.experts_on_host { 0 } else { sections.count() };
    let first_is_enough = wishes.fewest && !wishes.experts_on_host && planner.fits_first_member(plan, &dataflow);
    let mut overfills_host = false;
    let assignment = if let Some(layer_counts) = &wishes.layers {
        Assignment {
            section_owners: planner.owners_by_counts(layer_counts, sections.layer_count)?,
            sections_with_experts,
        }
    } else if members.len() == 1 || first_is_enough {
        Assignment { section_owners: vec![0; sections.count()], sections_with_experts: sections.count() }
    } else if let Some(assignment) = planner.search(sections_with_experts, wishes.fewest) {
        assignment
    } else {
        overfills_host = true;
        planner.without_host_cap().search(sections_with_experts, wishes.fewest).ok_or_else(|| planner.shortage())?
    };
    let has_experts_on_cpu = assignment.sections_with_experts < sections.count();
    let offloading = has_experts_on_cpu.then(|| planner.offload(plan, &dataflow, &sections, &assignment, wishes));
    let (assignment, on_host) = offloading.flatten().unwrap_or((assignment, vec![OnHost::default(); members.len()]));
    let owner_of = |stage: &StageSection| match planner.host {
        Some(host) if stage.is_experts && stage.section >= assignment.sections_with_experts => host,
        _ => assignment.section_owners[stage.section],
    };
    let stage_owners: Vec<usize> = sections.by_stage.iter().map(owner_of).collect();

    let used: Vec<usize> = (0..members.len()).filter(|member| stage_owners.contains(member)).collect();
    let choose_in_file = |&member: &usize| {
        let owned = dataflow.stages.iter().zip(&stage_owners).filter(|&(_, &owner)| owner == member);
        let stages: Vec<_> = owned.map(|(stage, _)| stage).collect();
        let room = planner.room_of(member, wishes);
        InFile::choose(plan, &stages, members[member].backend.as_ref(), wishes.cache_tokens, room)
    };
    let in_file: Vec<InFile> = used.iter().map(choose_in_file).collect();
    if overfills_host && used.iter().zip(&in_file).any(|(&member, left)| members[member].is_host && left.exceeds_cap) {
        return Err(planner.shortage());
    }

    members[0].cap = members[0].cap.map(|cap| cap.saturating_sub(wishes.reserved));
    let index_among_used = |&member: &usize| used.partition_point(|&other| other < member);
    Ok(Split {
        members: used.iter().map(|&member| members[member].clone()).collect(),
        descriptions: used.iter().map(|&member| sections.describe(&stage_owners, member)).collect(),
        stage_owners: Some(stage_owners.iter().map(index_among_used).collect()),
        in_file,
        streamed_rows: on_host.iter().any(|on_host| !on_host.is_empty()).then_some(capacity.rows),
        on_host: used.iter().map(|&member| on_host[member].clone()).collect(),
    })
}

/// The most bytes that a plan's weights may take on a member, if [`arrange`] is to keep them all in its memory beside
/// so many tokens of KV cache. It is `None` if the member's size is unknown.
pub fn room_for_weights(
    plan: &Plan,
    capacity: Capacity,
    member: &Member,
    cache_tokens: usize,
    host_memory: Option<usize>,
) -> Option<usize> {
    let room = Room {
        under_cap: member.backend.free_memory(member.cap),
        in_host: host_memory.filter(|_| member.uses_host_memory()),
    };
    room.under_cap.or(room.in_host)?;
    let dataflow = Dataflow::new(plan);
    let kv_cache_bytes: usize = dataflow.stages.iter().map(|stage| cache_bytes(plan, stage, cache_tokens)).sum();
    Some(room.least(true).saturating_sub(dataflow.activation_bytes(plan, capacity) + kv_cache_bytes))
}

/// What each member has room for, and what each section would take there. Members go by their indices.
#[derive(Clone)]
struct Planner<'a> {
    members: &'a [Member],
    /// The first member that is the CPU.
    host: Option<usize>,
    /// The size of each section on each member, as `bytes[member][section]`.
    bytes: Vec<Vec<SectionBytes>>,
    /// The bytes that each member has for weights and cache.
    rooms: Vec<usize>,
    /// Where a GPU has unified memory, the bytes that all members in the host's memory have together.
    unified_room: Option<usize>,
    /// What each member needs for activations.
    activation_bytes: usize,
}

impl<'a> Planner<'a> {
    fn new(
        plan: &Plan,
        dataflow: &Dataflow,
        sections: &Sections,
        capacity: Capacity,
        members: &'a [Member],
        wishes: &Wishes,
    ) -> Self {
        let activation_bytes = dataflow.activation_bytes(plan, capacity);
        let mut bytes = Vec::new();
        let mut rooms = Vec::new();
        for (index, member) in members.iter().enumerate() {
            let section_bytes = sections.bytes(plan, &dataflow.stages, member.backend.as_ref(), wishes.cache_tokens);
            let free = member.backend.free_memory(member.cap).map(|free| free / member.memory_sharers(members));
            let reserved = if index == 0 { wishes.reserved } else { 0 };
            let is_named_alone = wishes.first_is_named_alone && member.name == members[0].name;
            rooms.push(match free {
                Some(free) => free.saturating_sub(activation_bytes + reserved),
                // Such a device is taken to hold the whole model, and refuses it while loading if it cannot.
                None if member.is_host || is_named_alone => total_bytes(&section_bytes),
                None => 0,
            });
            bytes.push(section_bytes);
        }
        let host = members.iter().position(|member| member.is_host);
        let unified_room = unified_room(members, wishes, activation_bytes);
        Self { members, host, bytes, rooms, unified_room, activation_bytes }
    }

    /// The same, if the CPU's cap allowed the whole model.
    fn without_host_cap(&self) -> Self {
        let mut planner = self.clone();
        if let Some(host) = self.host {
            planner.rooms[host] = self.model_bytes(host);
        }
        planner
    }

    /// The limits on what a member keeps in memory.
    fn room_of(&self, index: usize, wishes: &Wishes) -> Room {
        let member = &self.members[index];
        let reserved = if self.members[0].uses_host_memory() { wishes.reserved } else { 0 };
        let share_of_host = |free: usize| free.saturating_sub(reserved) / member.memory_sharers(self.members);
        Room {
            under_cap: member.cap.map(|_| self.rooms[index]),
            in_host: wishes.host_memory.map(|free| share_of_host(free).saturating_sub(self.activation_bytes)),
        }
    }

    fn section_count(&self) -> usize {
        self.bytes[0].len()
    }

    /// What all sections together would take on a member.
    fn model_bytes(&self, member: usize) -> usize {
        total_bytes(&self.bytes[member])
    }

    /// Whether a member is a CPU beside some GPU, and so gets only what the GPUs cannot hold.
    fn is_last_resort(&self, member: usize) -> bool {
        self.members[member].is_host && self.members.iter().any(|other| !other.is_host)
    }

    /// Whether the first member can hold the model alone. It then needs a tied embedding only once.
    fn fits_first_member(&self, plan: &Plan, dataflow: &Dataflow) -> bool {
        let backend = self.members[0].backend.as_ref();
        let distinct_bytes: usize = plan.held_weights().map(|(_, matrix)| backend.weight_bytes(matrix)).sum();
        let counted_twice = weight_bytes(plan, &dataflow.stages, backend).saturating_sub(distinct_bytes);
        self.model_bytes(0) - counted_twice <= self.rooms[0]
    }

    /// The member of each section, when the user has given the numbers of layers.
    fn owners_by_counts(&self, counts: &[usize], layer_count: usize) -> Result<Vec<usize>> {
        let member_count = self.members.len();
        let given = counts.len();
        ensure!(
            (member_count - 1..=member_count).contains(&given),
            [Remedy::ChangeLayerSplit],
            "{member_count} devices need a number of layers each, but {given} are given"
        );
        let sum = counts.iter().copied().fold(0, usize::saturating_add);
        let last_takes_the_rest = given < member_count;
        ensure!(
            sum == layer_count || (sum < layer_count && last_takes_the_rest),
            [Remedy::ChangeLayerSplit],
            "the split adds up to {sum}, but the model has {layer_count} layers"
        );

        let embedding_owner = self.host.unwrap_or(0);
        let mut owners = vec![embedding_owner];
        for (member, &count) in counts.iter().enumerate() {
            owners.extend(std::iter::repeat_n(member, count));
        }
        owners.resize(self.section_count(), member_count - 1);
        Ok(owners)
    }

    /// Finds the assignment that leaves the least to the CPU, if any fits.
    fn search(&self, sections_with_experts: usize, fewest_gpus: bool) -> Option<Assignment> {
        // If the CPU takes part anyway, for the experts, it also gets the embedding.
        let embedding_owner = self.host.filter(|_| sections_with_experts < self.section_count());
        let least_members = if fewest_gpus { 1 } else { self.members.len() };
        for member_count in least_members..=self.members.len() {
            if let Some(assignment) = self.fill_evenly(member_count, sections_with_experts, embedding_owner) {
                return Some(assignment);
            }
        }
        let host = self.host?;
        let by_moving_experts =
            first_success(sections_with_experts, |moved| self.fill_with_host(0, sections_with_experts - moved));
        by_moving_experts.or_else(|| first_success(self.model_bytes(host), |bytes| self.fill_with_host(bytes, 0)))
    }

    /// In place of an assignment that gives experts to the CPU, finds one whose GPUs run all layers and leave experts
    /// in the host's memory. The CPU gets at most the embedding.
    fn offload(
        &self,
        plan: &Plan,
        dataflow: &Dataflow,
        sections: &Sections,
        usual: &Assignment,
        wishes: &Wishes,
    ) -> Option<(Assignment, Vec<OnHost>)> {
        let host = self.host?;
        let layers = plan.expert_layers(&dataflow.stages);
        let try_owners = |section_owners: Vec<usize>| {
            if layers.is_empty() || section_owners[EMBEDDING + 1..].contains(&host) {
                return None;
            }
            let dense_bytes = |member: usize| -> usize {
                let owned = self.bytes[member].iter().zip(&section_owners).filter(|&(_, &owner)| owner == member);
                owned.map(|(section, _)| section.dense).sum()
            };
            let mut host_room = self.room_of(host, wishes).least(true).checked_sub(dense_bytes(host))?;
            let mut on_host = vec![OnHost::default(); self.members.len()];
            for (index, member) in self.members.iter().enumerate() {
                let mut owned = layers.clone();
                owned.retain(|layer| section_owners[sections.by_stage[layer.stages.start].section] == index);
                if !owned.is_empty() {
                    let room =
                        ExpertRoom { on_gpu: self.rooms[index].checked_sub(dense_bytes(index))?, on_host: host_room };
                    on_host[index] =
                        OnHost::choose(plan, &dataflow.stages, &owned, member, room, wishes.experts_on_host)?;
                    host_room -= on_host[index].bytes;
                }
            }
            Some((Assignment { section_owners, sections_with_experts: sections.count() }, on_host))
        };
        if wishes.layers.is_some() {
            return try_owners(usual.section_owners.clone());
        }
        let unlimited = self.without_host_cap();
        let fill = |embedding_owner| unlimited.fill_evenly(self.members.len(), 0, embedding_owner);
        [None, Some(host)].into_iter().find_map(|embedding_owner| try_owners(fill(embedding_owner)?.section_owners))
    }

    /// Fills the GPUs among the first `member_count` members to the same share of their room, as small as will do.
    fn fill_evenly(
        &self,
        member_count: usize,
        sections_with_experts: usize,
        embedding_owner: Option<usize>,
    ) -> Option<Assignment> {
        const SHARES: usize = 1024;
        first_success(SHARES, |shares| {
            let budget = |member: usize| {
                let room = self.rooms[member];
                let takes_part = member < member_count && !self.is_last_resort(member);
                if takes_part { room.min(room.div_ceil(SHARES) * shares) } else { 0 }
            };
            self.fill(budget, sections_with_experts, embedding_owner)
        })
    }

    /// Fills the GPUs wholly. The CPU gets the embedding, and at most `host_bytes` of other sections.
    fn fill_with_host(&self, host_bytes: usize, sections_with_experts: usize) -> Option<Assignment> {
        let budget = |member: usize| {
            if self.is_last_resort(member) { self.rooms[member].min(host_bytes) } else { self.rooms[member] }
        };
        self.fill(budget, sections_with_experts, self.host)
    }

    /// Gives each member in turn as many sections as its budget of bytes allows. The embedding, if it has an owner, and
    /// the experts that are left to the CPU count against no budget, but the CPU must have room for them.
    fn fill(
        &self,
        budget: impl Fn(usize) -> usize,
        sections_with_experts: usize,
        embedding_owner: Option<usize>,
    ) -> Option<Assignment> {
        let mut section_owners = Vec::new();
        let mut used_bytes = vec![0; self.members.len()];
        let mut extra_host_bytes = 0;
        if let Some(host) = embedding_owner {
            section_owners.push(host);
            extra_host_bytes += self.bytes[host][EMBEDDING].dense;
        }

        let mut member = 0;
        for section in section_owners.len()..self.section_count() {
            let keeps_experts = section < sections_with_experts;
            let cost = |member: usize| {
                let SectionBytes { dense, experts } = self.bytes[member][section];
                if keeps_experts { dense + experts } else { dense }
            };
            member = (member..self.members.len()).find(|&next| used_bytes[next] + cost(next) <= budget(next))?;
            used_bytes[member] += cost(member);
            section_owners.push(member);
            if !keeps_experts && let Some(host) = self.host {
                extra_host_bytes += self.bytes[host][section].experts;
            }
        }
        if let Some(host) = self.host {
            used_bytes[host] += extra_host_bytes;
        }
        self.host_has_room(&used_bytes).then_some(Assignment { section_owners, sections_with_experts })
    }

    /// Whether the CPU, and any unified memory, have room if each member holds so many bytes.
    fn host_has_room(&self, used_bytes: &[usize]) -> bool {
        let in_host_memory = self.members.iter().zip(used_bytes).filter(|(member, _)| member.uses_host_memory());
        let unified_bytes: usize = in_host_memory.map(|(_, bytes)| bytes).sum();
        let cpu_has_room = self.host.is_none_or(|host| used_bytes[host] <= self.rooms[host]);
        cpu_has_room && self.unified_room.is_none_or(|room| unified_bytes <= room)
    }

    /// The error for a model that does not fit.
    fn shortage(&self) -> Error {
        const MB: usize = 1_000_000;
        let mut rooms = Vec::new();
        let mut sharer_names = Vec::new();
        let mut sharers_room = 0;
        for (member, &room) in self.members.iter().zip(&self.rooms) {
            rooms.push(format!("{} MB on {}", room / MB, member.name));
            if member.uses_host_memory() {
                sharer_names.push(member.name.as_str());
                sharers_room += room;
            }
        }
        let needed = self.model_bytes(0).div_ceil(MB);
        if let Some(room) = self.unified_room.filter(|&room| room < sharers_room) {
            let sharers = sharer_names.join(" and ");
            let cause = format!("the model and its cache need about {needed} MB, but {sharers} share {} MB", room / MB);
            return Error::new(cause).with_remedies(&[Remedy::SmallerModel, Remedy::SmallerContext]);
        }
        let rooms = rooms.join(" and ");
        let remedy = if self.host.is_some() { Remedy::RaiseMemoryCap } else { Remedy::AddCpu };
        Error::new(format!("the model and its cache need about {needed} MB in whole layers, but there are {rooms}"))
            .with_remedies(&[remedy, Remedy::SmallerContext])
    }
}

fn total_bytes(sections: &[SectionBytes]) -> usize {
    sections.iter().map(|section| section.dense + section.experts).sum()
}

/// The bytes for weights and cache in the one pool that a GPU with unified memory shares with other members. It is
/// `None` if there is no such GPU, if it shares with none, or if the host's memory is unknown.
fn unified_room(members: &[Member], wishes: &Wishes, activation_bytes: usize) -> Option<usize> {
    let sharer_count = members.iter().filter(|member| member.uses_host_memory()).count();
    let gpus: Vec<&Member> = members.iter().filter(|member| member.backend.shares_host_memory()).collect();
    if gpus.is_empty() || sharer_count < 2 {
        return None;
    }
    // A GPU may have more than the host has free, where the firmware has set memory aside for it.
    let gpu_budgets = gpus.iter().filter_map(|gpu| gpu.backend.free_memory(None));
    let pool = gpu_budgets.fold(wishes.host_memory?, usize::max);
    let reserved = if members[0].uses_host_memory() { wishes.reserved } else { 0 };
    Some(pool.saturating_sub(sharer_count * activation_bytes + reserved))
}

/// What `attempt` gives for the least number up to `most` at which it succeeds. This is a binary search, so it must
/// succeed at all greater numbers too.
fn first_success<T>(most: usize, attempt: impl Fn(usize) -> Option<T>) -> Option<T> {
    let mut low = 0;
    let mut high = most;
    while low < high {
        let middle = low.midpoint(high);
        if attempt(middle).is_some() {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    attempt(high)
}
