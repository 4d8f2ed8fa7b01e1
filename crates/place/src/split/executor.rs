//! Runs the steps of a pipeline split: each device runs its stages in turn, and the host carries the values between.

use crate::dataflow::{Dataflow, Segment};
use crate::host_values::HostValues;
use crate::timeline::Timeline;
use lowbeam_plan::{
    CacheKind, CacheMemory, Error, Executor, ExpertTraffic, Interval, Plan, Result, Skill, Step, Ticket, Value, ensure,
};
use std::{collections::HashMap, ops::Range};

/// One device's part of the model.
pub struct Partition {
    pub executor: Box<dyn Executor>,
    /// The plan that it was compiled with, which holds only its stages.
    pub plan: Plan,
    /// Its name in a profile.
    pub lane: String,
    /// How many partitions share its device's memory, itself included.
    pub memory_sharers: usize,
    /// Whether its cache takes the host's memory.
    pub uses_host_memory: bool,
}

pub struct SplitExecutor {
    dataflow: Dataflow,
    /// For each stage, the index of its partition.
    stage_owners: Vec<usize>,
    partitions: Vec<Partition>,
    /// The segments that steps have needed, by their stages. They need the same few again and again.
    segments: HashMap<Range<usize>, Segment>,
    values: HostValues,
    /// The step that is running, as the devices get it.
    step: Step,
    timeline: Timeline,
}

impl SplitExecutor {
    pub fn new(dataflow: Dataflow, stage_owners: Vec<usize>, partitions: Vec<Partition>) -> Self {
        Self {
            dataflow,
            stage_owners,
            partitions,
            segments: HashMap::new(),
            values: HostValues::default(),
            step: Step::default(),
            timeline: Timeline::default(),
        }
    }

    /// The index of the partition that makes the logits. It also holds any MTP head.
    fn last_partition(&self) -> usize {
        self.stage_owners[self.dataflow.model_stage_count - 1]
    }

    /// Cuts a range of stages wherever the device changes. If the range ends the step, so does its last piece.
    fn ranges_by_device(&self, stages: Range<usize>) -> Vec<Range<usize>> {
        let stage_count = self.dataflow.model_stage_count;
        let owners = &self.stage_owners[stages.start..stages.end.min(stage_count)];
        let mut ranges = Vec::new();
        let mut start = stages.start;
        for same_device in owners.chunk_by(|a, b| a == b) {
            let end = start + same_device.len();
            ranges.push(start..if end == stage_count { stages.end } else { end });
            start = end;
        }
        ranges
    }

    /// Runs some stages of the present step, which all lie on one device.
    fn run_on_device(&mut self, stages: Range<usize>) -> Result<Ticket> {
        let Partition { executor, lane, .. } = &mut self.partitions[self.stage_owners[stages.start]];
        let segment = self.segments.entry(stages.clone()).or_insert_with(|| self.dataflow.segment(stages));
        let ticket =
            self.timeline.time(lane, "layers", || self.values.run(executor.as_mut(), &mut self.step, segment))?;
        self.values.release_dead_inputs(segment);
        Ok(ticket)
    }

    /// Drops what the caller wrote for these stages. It writes those values again for any later step that needs them.
    fn release_written_values(&mut self, stages: Range<usize>) {
        let segment = self.segments.entry(stages.clone()).or_insert_with(|| self.dataflow.segment(stages));
        for input in &segment.inputs {
            if !self.dataflow.is_named_output(input.value) {
                self.values.release(input.value);
            }
        }
    }
}

impl Executor for SplitExecutor {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        ensure!(step.samples.is_empty(), "a step has samples that its device cannot draw");
        self.step.clone_from(step);
        // A device may get several parts of this step, but must copy its states only once.
        if !step.state_copies.is_empty() {
            let copies = Step::of_copies(std::mem::take(&mut self.step.state_copies));
            for partition in &mut self.partitions {
                partition.executor.submit(&copies)?;
            }
        }

        let mut ranges = if step.drafting { Vec::new() } else { self.ranges_by_device(step.stages()) };
        let Some(last_range) = ranges.pop() else {
            // The step runs none of the model's stages: it drafts, or only copies states.
            let last = self.last_partition();
            return self.partitions[last].executor.submit(&self.step);
        };
        for range in ranges {
            self.run_on_device(range)?;
        }
        let ticket = self.run_on_device(last_range)?;
        self.release_written_values(step.stages());
        Ok(ticket)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        let last = self.last_partition();
        let partition = &mut self.partitions[last];
        self.timeline.time(&partition.lane, "logits", || partition.executor.wait(ticket))
    }

    fn write(&mut self, value: Value, numbers: &[f32]) -> Result<()> {
        self.values.allocate(value, numbers.len()).copy_from_slice(numbers);
        Ok(())
    }

    fn read(&mut self, value: Value, numbers: &mut [f32]) -> Result<()> {
        let rows = self.values.get(value).get(..numbers.len());
        numbers.copy_from_slice(rows.ok_or_else(|| Error::new("the last step has not left that value"))?);
        if !self.dataflow.is_named_output(value) {
            self.values.release(value);
        }
        Ok(())
    }

    /// A page or a slot has a part on each device, so the sizes add up. The room is that at which some device would be
    /// full, if all of it went to the kind of which that device has the greatest share.
    fn cache_memory(&self) -> CacheMemory {
        let memories: Vec<_> = self.partitions.iter().map(|partition| partition.executor.cache_memory()).collect();
        let total_bytes = |kind| memories.iter().map(|memory| memory.bytes(kind)).sum::<usize>();

        // A partition's cache must fit its share of its device, and all caches in the host's memory must fit together.
        let mut pools = Vec::new();
        let mut host_pool = CacheMemory::default();
        for (partition, &memory) in self.partitions.iter().zip(&memories) {
            pools.push(CacheMemory { room: memory.room.map(|room| room / partition.memory_sharers), ..memory });
            if partition.uses_host_memory {
                host_pool.page += memory.page;
                host_pool.window_page += memory.window_page;
                host_pool.slot += memory.slot;
                host_pool.room = host_pool.room.max(memory.room);
            }
        }
        pools.push(host_pool);

        let mut limits = Vec::new();
        for memory in pools {
            let Some(room) = memory.room else { continue };
            for kind in CacheKind::ALL {
                if let Some(units_that_fit) = room.checked_div(memory.bytes(kind)) {
                    limits.push(units_that_fit.saturating_mul(total_bytes(kind)));
                }
            }
        }
        CacheMemory {
            page: total_bytes(CacheKind::Page),
            window_page: total_bytes(CacheKind::WindowPage),
            slot: total_bytes(CacheKind::Slot),
            room: limits.into_iter().min(),
        }
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        for partition in &mut self.partitions {
            partition.executor.allocate(kind, number)?;
        }
        Ok(())
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        let outcome = self.partitions.iter_mut().try_for_each(|partition| {
            let skill = skill.map(|skill| skill.for_partition(&partition.plan));
            partition.executor.set_skill(slot, skill.as_ref())
        });
        if outcome.is_err() {
            // After a failure the slot must be empty, also on the devices that had taken the skill.
            for partition in &mut self.partitions {
                partition.executor.set_skill(slot, None)?;
            }
        }
        outcome
    }

    /// The speeds are those of the last device.
    fn take_expert_traffic(&mut self) -> Option<ExpertTraffic> {
        let each = self.partitions.iter_mut().filter_map(|partition| partition.executor.take_expert_traffic());
        each.reduce(|sum, next| ExpertTraffic {
            hits: sum.hits + next.hits,
            fetched: sum.fetched + next.fetched,
            computed: sum.computed + next.computed,
            ..next
        })
    }

    fn start_profile(&mut self) -> Result<()> {
        self.timeline = Timeline::started();
        Ok(())
    }

    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        Ok(self.timeline.stop())
    }
}
