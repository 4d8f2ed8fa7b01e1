//! A pipeline split: a plan whose stages lie on several devices, which take their turns in each step.

mod arrange;
mod executor;
mod in_file;
mod on_host;
mod sections;

pub use arrange::{Wishes, arrange, room_for_weights};
pub use on_host::{AllOnHost, Offload};

use crate::dataflow::Dataflow;
use crate::{Footprint, Member};
use executor::{Partition, SplitExecutor};
use in_file::InFile;
use lowbeam_plan::{Backend, Capacity, Executor, MatmulPrecision, MtpHead, Plan, Result, RowCosts};
use on_host::OnHost;

/// Each token has its own experts to fetch, so a further row costs a step nearly as much as the first.
const OFFLOADED_ROW_COSTS: RowCosts = RowCosts { fixed: 0.0, per_row: 0.6 };

/// A back end that runs each stage on one of its members.
pub struct Split {
    members: Vec<Member>,
    /// For each stage of one plan, the index of the member that runs it. Without this, the members take the stages of
    /// any plan in turn.
    stage_owners: Option<Vec<usize>>,
    /// What each member holds, in words for the user.
    descriptions: Vec<String>,
    /// What each member leaves in the model's file.
    in_file: Vec<InFile>,
    /// What each member leaves in the host's memory.
    on_host: Vec<OnHost>,
    /// The prefill batch size for which room was left, if some member leaves experts there.
    streamed_rows: Option<usize>,
}

impl Split {
    /// Changes device at every stage. This is the slowest split, and the hardest test.
    pub fn in_turn(members: Vec<Member>) -> Self {
        let descriptions = vec!["stages in turn".into(); members.len()];
        let in_file = vec![InFile::default(); members.len()];
        let on_host = vec![OnHost::default(); members.len()];
        Self { descriptions, in_file, on_host, streamed_rows: None, members, stage_owners: None }
    }

    /// The bytes of the experts that GPUs leave in the host's memory. They are in no [footprint](Self::footprints).
    pub fn offloaded_bytes(&self) -> usize {
        self.on_host.iter().map(|on_host| on_host.bytes).sum()
    }

    /// Whether some weights stay in the model's file, for want of memory.
    pub fn reads_from_file(&self) -> bool {
        self.in_file.iter().any(|in_file| !in_file.is_empty())
    }

    /// For each stage, whether the CPU runs it. A split [in turn](Self::in_turn) knows no plan, and gives no entries.
    pub fn on_host(&self) -> Vec<bool> {
        let owners = self.stage_owners.as_deref().unwrap_or_default();
        owners.iter().map(|&owner| self.members[owner].is_host).collect()
    }

    /// The members that have been given some stage.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// About what each of the [`members`](Self::members) needs for its stages.
    pub fn footprints(&self, plan: &Plan, capacity: Capacity) -> Vec<Footprint> {
        let dataflow = Dataflow::new(plan);
        let owners = self.owners(plan, &dataflow);
        let footprint = |(index, member): (usize, &Member)| {
            let part = self.part_of(plan, &dataflow, &owners, index);
            let footprint = Footprint::of(&part, member.backend.as_ref(), capacity);
            Footprint { file_bytes: if member.is_host { footprint.file_bytes } else { 0 }, ..footprint }
        };
        self.members.iter().enumerate().map(footprint).collect()
    }

    /// For each stage, the index of the member that runs it.
    fn owners(&self, plan: &Plan, dataflow: &Dataflow) -> Vec<usize> {
        self.stage_owners.clone().unwrap_or_else(|| self.owners_in_turn(plan, dataflow))
    }

    fn backends(&self) -> impl Iterator<Item = &(dyn Backend + Send + Sync)> {
        self.members.iter().map(|member| member.backend.as_ref())
    }

    /// Deals the stages to the members in turn. An MTP head starts from the hidden state that the model has left on
    /// its own device, so all stages from the first that reads that state go to one member.
    fn owners_in_turn(&self, plan: &Plan, dataflow: &Dataflow) -> Vec<usize> {
        let stages = &dataflow.stages;
        let first_reader = |head: MtpHead| stages.iter().position(|stage| stage.inputs().contains(&head.model_hidden));
        let last_turn = plan.mtp_head().and_then(first_reader).unwrap_or(stages.len());
        (0..stages.len()).map(|stage| stage.min(last_turn) % self.members.len()).collect()
    }

    /// The plan as one member compiles it: holding only the stages that it owns.
    fn part_of(&self, plan: &Plan, dataflow: &Dataflow, owners: &[usize], member: usize) -> Plan {
        let owned = dataflow.stages.iter().zip(owners).filter(|&(_, &owner)| owner == member);
        self.with_offloads(plan.holding(owned.map(|(stage, _)| stage)), member)
    }

    /// Marks the weights that a member leaves outside its own memory.
    fn with_offloads(&self, plan: Plan, member: usize) -> Plan {
        if self.on_host[member].is_empty() {
            self.in_file[member].apply_to(plan)
        } else {
            self.on_host[member].apply_to(plan)
        }
    }

    /// The same in words, to follow the member's description.
    fn describe_offloads(&self, member: usize) -> String {
        self.in_file[member].describe() + &self.on_host[member].describe()
    }
}

impl Backend for Split {
    fn describe(&self) -> String {
        if let [only] = &self.members[..] {
            return only.backend.describe() + &self.describe_offloads(0);
        }
        let mut phrases = Vec::new();
        for (index, (backend, part)) in self.backends().zip(&self.descriptions).enumerate() {
            phrases.push(format!("{} with {part}{}", backend.describe(), self.describe_offloads(index)));
        }
        phrases.join("; ")
    }

    fn preferred_rows(&self) -> usize {
        self.streamed_rows.or(self.backends().map(|backend| backend.preferred_rows()).min()).unwrap_or(1)
    }

    fn max_rows(&self, plan: &Plan) -> usize {
        self.backends().map(|backend| backend.max_rows(plan)).min().unwrap_or(1)
    }

    fn interleaved_rows(&self) -> usize {
        self.backends().map(|backend| backend.interleaved_rows()).min().unwrap_or(1)
    }

    fn row_costs(&self) -> RowCosts {
        let mut greatest = if self.streamed_rows.is_some() { OFFLOADED_ROW_COSTS } else { RowCosts::default() };
        for costs in self.backends().map(|backend| backend.row_costs()) {
            greatest.fixed = greatest.fixed.max(costs.fixed);
            greatest.per_row = greatest.per_row.max(costs.per_row);
        }
        greatest
    }

    fn matmul_precision(&self) -> MatmulPrecision {
        self.backends().map(|backend| backend.matmul_precision()).max().unwrap_or(MatmulPrecision::Exact)
    }

    fn peak_flops(&self) -> Option<f64> {
        if let [only] = &self.members[..] { only.backend.peak_flops() } else { None }
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        if let [only] = &self.members[..] {
            let plan = self.with_offloads(plan.clone().with_memory_cap(only.cap), 0);
            return self.on_host[0].compile(only, &plan, capacity);
        }
        let dataflow = Dataflow::new(plan);
        let owners = self.owners(plan, &dataflow);
        let mut partitions = Vec::new();
        for (index, member) in self.members.iter().enumerate() {
            let memory_sharers = member.memory_sharers(&self.members);
            let cap = member.cap.map(|cap| cap / memory_sharers);
            let plan = self.part_of(plan, &dataflow, &owners, index).with_memory_cap(cap);
            let executor = self.on_host[index].compile(member, &plan, capacity)?;
            let lane = if memory_sharers > 1 { format!("{} #{}", member.name, index + 1) } else { member.name.clone() };
            let uses_host_memory = member.uses_host_memory();
            partitions.push(Partition { executor, plan, lane, memory_sharers, uses_host_memory });
        }
        Ok(Box::new(SplitExecutor::new(dataflow, owners, partitions)))
    }
}
