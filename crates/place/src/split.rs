//! A plan whose stages lie on several devices, which take their turns in each step.

use crate::Member;
use crate::flow::{Carried, Flow, Part};
use crate::timeline::Timeline;
use lowbeam_plan::{
    Backend, CacheKind, CacheMemory, Capacity, Executor, Interval, MatmulPrecision, Plan, Result, RowCosts, Skill,
    Step, Ticket, Value, ensure,
};
use std::{collections::HashMap, ops::Range};

pub struct Split {
    pub(crate) members: Vec<Member>,
    /// The member of each stage of one plan. Without it they take the stages of any plan in turn.
    pub(crate) owners: Option<Vec<usize>>,
    /// What each member holds, in words.
    pub(crate) shares: Vec<String>,
}

impl Split {
    /// Changes device at every stage: the slowest split, and the hardest test.
    pub fn in_turn(members: Vec<Member>) -> Self {
        Self { shares: vec!["stages in turn".into(); members.len()], members, owners: None }
    }

    /// Which stages are the CPU's.
    pub fn on_host(&self) -> Vec<bool> {
        self.owners.iter().flatten().map(|&owner| self.members[owner].is_host).collect()
    }

    /// Those that have some stage.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    fn backends(&self) -> impl Iterator<Item = &(dyn Backend + Send + Sync)> {
        self.members.iter().map(|member| member.backend.as_ref())
    }
}

impl Backend for Split {
    fn describe(&self) -> String {
        if let [only] = &self.members[..] {
            return only.backend.describe();
        }
        let shares = self.backends().zip(&self.shares).map(|(own, share)| format!("{} with {share}", own.describe()));
        shares.collect::<Vec<_>>().join("; ")
    }

    fn preferred_rows(&self) -> usize {
        self.backends().map(|own| own.preferred_rows()).min().unwrap_or(1)
    }

    fn interleaved_rows(&self) -> usize {
        self.backends().map(|own| own.interleaved_rows()).min().unwrap_or(1)
    }

    fn row_costs(&self) -> RowCosts {
        let mut greatest = RowCosts::default();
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
        self.members[0].backend.peak_flops().filter(|_| self.members.len() == 1)
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        if let [only] = &self.members[..] {
            return only.backend.compile(&plan.clone().with_memory_cap(only.cap), capacity);
        }
        let flow = Flow::new(plan)?;
        // A draft head recalls what the model's last stages left on their device.
        let with_head = plan
            .mtp_head()
            .and_then(|head| flow.stages.iter().position(|own| own.inputs().contains(&head.model_hidden)));
        let in_turn =
            || (0..flow.stages.len()).map(|at| at.min(with_head.unwrap_or(at)) % self.members.len()).collect();
        let owners: Vec<usize> = self.owners.clone().unwrap_or_else(in_turn);
        let mut devices = Vec::new();
        for (index, member) in self.members.iter().enumerate() {
            let own = flow.stages.iter().zip(&owners).filter(|(_, owner)| **owner == index).map(|(stage, _)| stage);
            let sharers = member.sharers(&self.members);
            let share = plan.holding(own).with_memory_cap(member.cap.map(|cap| cap / sharers));
            let executor = member.backend.compile(&share, capacity)?;
            let lane = if sharers > 1 { format!("{} #{}", member.name, index + 1) } else { member.name.clone() };
            devices.push(Device { lane, executor, share, sharers });
        }
        let (parts, carried, step, timeline) = Default::default();
        Ok(Box::new(Machine { flow, owners, devices, parts, carried, step, timeline }))
    }
}

struct Device {
    lane: String,
    executor: Box<dyn Executor>,
    share: Plan,
    sharers: usize,
}

struct Machine {
    flow: Flow,
    owners: Vec<usize>,
    devices: Vec<Device>,
    /// By their stages. Steps name the same few again and again.
    parts: HashMap<Range<usize>, Part>,
    carried: Carried,
    /// The step that is running, as the devices get it.
    step: Step,
    timeline: Timeline,
}

impl Machine {
    /// The one that makes the logits.
    fn last(&self) -> usize {
        self.owners[self.flow.count - 1]
    }

    /// The runs of one device's stages among these.
    fn runs(&self, stages: Range<usize>) -> Vec<Range<usize>> {
        let mut start = stages.start;
        let run = |owners: &[usize]| {
            start += owners.len();
            start - owners.len()..if start == self.flow.count { stages.end } else { start }
        };
        self.owners[stages.start..stages.end.min(self.flow.count)].chunk_by(|a, b| a == b).map(run).collect()
    }
}

impl Executor for Machine {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        ensure!(step.samples.is_empty(), "a step has picks that its device cannot make");
        self.step.clone_from(step);
        if !step.state_copies.is_empty() {
            let copies = Step::of_copies(std::mem::take(&mut self.step.state_copies));
            self.devices.iter_mut().try_for_each(|device| device.executor.submit(&copies).map(drop))?;
        }
        if step.drafting {
            let last = self.last();
            return self.devices[last].executor.submit(&self.step);
        }
        let mut ticket = Ticket(0);
        for run in self.runs(step.stages()) {
            let Device { lane, executor, .. } = &mut self.devices[self.owners[run.start]];
            let part = self.parts.entry(run.clone()).or_insert_with(|| self.flow.part(run));
            ticket =
                self.timeline.time(lane, "layers", || self.carried.run(executor.as_mut(), &mut self.step, part))?;
            self.carried.leave(part);
        }
        // What the caller wrote, it writes again for the next part that needs it.
        let whole = self.parts.entry(step.stages()).or_insert_with(|| self.flow.part(step.stages()));
        whole.inputs.iter().for_each(|&(value, _)| self.carried.forget(value));
        Ok(ticket)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        let last = self.last();
        let device = &mut self.devices[last];
        self.timeline.time(&device.lane, "logits", || device.executor.wait(ticket))
    }

    fn write(&mut self, value: Value, numbers: &[f32]) -> Result<()> {
        self.carried.make(value, numbers.len()).copy_from_slice(numbers);
        Ok(())
    }

    fn read(&mut self, value: Value, numbers: &mut [f32]) -> Result<()> {
        let own = self.carried.get(value);
        ensure!(own.len() == numbers.len(), "the last part has not left that value");
        numbers.copy_from_slice(own);
        self.carried.forget(value);
        Ok(())
    }

    /// The costs add up. The room is that at which the first device would be full, of whichever kind it has most of.
    fn cache_memory(&self) -> CacheMemory {
        let own: Vec<_> = self.devices.iter().map(|device| (device.executor.cache_memory(), device.sharers)).collect();
        let costs = |memory: &CacheMemory| [memory.page, memory.window_page, memory.slot];
        let totals = [0, 1, 2].map(|kind| own.iter().map(|(memory, _)| costs(memory)[kind]).sum::<usize>());
        let rooms = own.iter().filter_map(|(memory, sharers)| Some((costs(memory), memory.room? / sharers)));
        let limits = rooms.flat_map(|(costs, room)| {
            let kinds = costs.into_iter().zip(totals).filter(|&(cost, _)| cost > 0);
            kinds.map(move |(cost, total)| (room / cost).saturating_mul(total))
        });
        CacheMemory { page: totals[0], window_page: totals[1], slot: totals[2], room: limits.min() }
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        self.devices.iter_mut().try_for_each(|device| device.executor.allocate(kind, number))
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        let set = |device: &mut Device| {
            device.executor.set_skill(slot, skill.map(|own| own.for_partition(&device.share)).as_ref())
        };
        let outcome = self.devices.iter_mut().try_for_each(set);
        self.devices
            .iter_mut()
            .filter(|_| outcome.is_err())
            .try_for_each(|device| device.executor.set_skill(slot, None))?;
        outcome
    }

    fn start_profile(&mut self) -> Result<()> {
        self.timeline = Timeline::started();
        Ok(())
    }

    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        Ok(self.timeline.take())
    }
}
