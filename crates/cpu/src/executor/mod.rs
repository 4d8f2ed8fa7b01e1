//! A compiled plan: its stages, its memory, and the loop that runs a step.

mod cache;
mod profile;
mod stage;

use crate::ops::{ActivationLayout, ActivationMemory, DeltaMode, Lora, SkillLoras, StageContext};
use crate::simd::Simd;
use crate::threads::SharedPool;
use crate::weights::{ExpertCache, Weights};
use crate::{Cpu, bandwidth};
use cache::CacheStore;
use lowbeam_plan::{
    Buffers, CacheKind, CacheMemory, Capacity, Executor, Interval, NgramLookups, Plan, Remedy, Result, SKILL_SLOTS,
    Skill, Step, StepCheck, StepOffset, Ticket, Value, check_host_memory, ensure, fuse, host_cache_room,
};
use profile::Profile;
use stage::{CompiledStage, Workspaces};
use std::{collections::HashMap, sync::Arc, time::Instant};

/// Runs steps with the kernels of the instruction set `S`. A step has finished when `submit` returns.
pub struct CpuExecutor<S> {
    simd: S,
    delta_mode: DeltaMode,
    plan: Plan,
    step_check: StepCheck,
    stages: Vec<CompiledStage>,
    weights: Arc<Weights>,
    /// For each skill slot, what its skill has in place of the model's own.
    skills: Vec<Option<LoadedSkill>>,
    /// For each skill slot, the LoRAs that its skill adds.
    loras: Vec<SkillLoras>,
    pool: SharedPool,
    activations: ActivationMemory,
    workspaces: Workspaces,
    cache: CacheStore,
    ngrams: NgramLookups,
    /// The bytes that the plan's cap on memory leaves for the cache.
    cache_cap: usize,
    last_step: FinishedStep,
    profile: Option<Profile>,
}

/// The weights and stages that a skill replaces.
struct LoadedSkill {
    plan: Plan,
    weights: Weights,
    /// The stages that differ from the model's, by their index.
    stages: HashMap<usize, CompiledStage>,
}

/// Where a step has left its logits.
struct FinishedStep {
    ticket: Ticket,
    logits: Value,
    logit_rows: usize,
}

impl<S: Simd> CpuExecutor<S> {
    pub fn new(simd: S, cpu: &Cpu, plan: &Plan, capacity: Capacity) -> Result<Self> {
        let stages = fuse(plan);
        let activation_layout = ActivationLayout::new(Buffers::new(plan, &stages, capacity));
        let activation_bytes = activation_layout.bytes();

        // A model that cannot fit is refused before any time goes into repacking it.
        let resident_bytes: usize = plan.resident_weights().map(|(_, matrix)| matrix.stored_bytes()).sum();
        let stored_bytes = resident_bytes + plan.expert_cache_bytes();
        plan.memory_left_after(stored_bytes)?;
        let remedies = [Remedy::SmallerModel, Remedy::Advice("free some memory")];
        check_host_memory(stored_bytes + activation_bytes, "the model's weights and activations", &remedies)?;
        let weights = Arc::new(Weights::load(plan, None, cpu.extensions)?);
        let packed_bytes: usize = weights.arena.contents().map(<[u8]>::len).sum();
        let expert_cache = ExpertCache::new(plan, &weights)?;

        Ok(Self {
            simd,
            cache_cap: plan.memory_left_after(packed_bytes + plan.expert_cache_bytes() + activation_bytes)?,
            delta_mode: if cpu.deterministic { DeltaMode::Recurrent } else { DeltaMode::Chunked },
            plan: plan.clone(),
            step_check: StepCheck::new(plan, capacity),
            cache: CacheStore::new(plan, &stages),
            ngrams: NgramLookups::new(plan)?,
            stages: stages.into_iter().enumerate().map(|(index, stage)| CompiledStage::new(index, stage)).collect(),
            weights,
            skills: (0..=SKILL_SLOTS).map(|_| None).collect(),
            loras: (0..=SKILL_SLOTS).map(|_| SkillLoras::new()).collect(),
            pool: SharedPool::join(cpu.threads)?,
            activations: ActivationMemory::new(activation_layout)?,
            workspaces: Workspaces::new(expert_cache),
            last_step: FinishedStep { ticket: Ticket(0), logits: plan.output(), logit_rows: 0 },
            profile: None,
        })
    }

    /// Runs the stages of a checked step, in one turn at the thread pool.
    fn run_stages(&mut self, step: &Step) -> Result<()> {
        let mut pool = self.pool.take_turn()?;
        let model = &self.plan;
        let skills = &self.skills;
        let wanted = step.stages();
        for (index, base_stage) in self.stages.iter().enumerate().take(wanted.end).skip(wanted.start) {
            if !model.runs(base_stage.out, step.drafting) || !model.holds(base_stage.out) {
                continue;
            }
            // A stage that some skills replace runs once for each run of spans that have the same version of it.
            let replaces_stage =
                |slot: u32| skills[slot as usize].as_ref().is_some_and(|skill| skill.stages.contains_key(&index));
            for (slot, spans) in step.runs(replaces_stage) {
                let skill = skills[slot as usize].as_ref();
                let plan = skill.map_or(model, |skill| &skill.plan);
                let weights = skill.map_or(&*self.weights, |skill| &skill.weights);
                let compiled = skill.map_or(base_stage, |skill| &skill.stages[&index]);

                let slice = (spans.len() < step.spans.len()).then(|| step.slice(spans));
                let step = slice.as_ref().map_or(step, |(step, _)| step);
                let offset = slice.as_ref().map_or(StepOffset::default(), |(_, offset)| *offset);
                let buffers = &self.activations.for_stage(plan, model, step, offset);
                if buffers.row_count(compiled.out) == 0 {
                    continue;
                }

                let mut context =
                    StageContext { simd: self.simd, pool: &mut pool, weights, loras: &self.loras, step, buffers };
                let timing = self.profile.as_mut().map(|profile| (profile, Instant::now()));
                compiled.run(&mut context, &self.cache, &mut self.workspaces, self.delta_mode);
                if let Some((profile, began)) = timing {
                    profile.record(plan, &compiled.stage, began);
                }
            }
        }
        Ok(())
    }
}

impl<S: Simd> Executor for CpuExecutor<S> {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.step_check.check(step)?;
        self.cache.prepare(step)?;
        self.ngrams.run(step, &[], |value, numbers| {
            self.activations.value_mut(value, numbers.len())?.copy_from_slice(numbers);
            Ok(())
        })?;
        self.run_stages(step)?;
        if step.ends() {
            self.last_step = FinishedStep {
                ticket: Ticket(self.last_step.ticket.0 + 1),
                logits: self.plan.logits(step.drafting),
                logit_rows: step.outputs.len(),
            };
        }
        Ok(self.last_step.ticket)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        ensure!(ticket == self.last_step.ticket, "only the last step's logits are kept");
        Ok(self.activations.value(self.last_step.logits, self.last_step.logit_rows * self.plan.output_width()))
    }

    fn write(&mut self, value: Value, numbers: &[f32]) -> Result<()> {
        let buffer = self.activations.value_mut(value, numbers.len())?;
        self.pool.copy(numbers, buffer)
    }

    fn read(&mut self, value: Value, numbers: &mut [f32]) -> Result<()> {
        let buffer = self.activations.value_mut(value, numbers.len())?;
        self.pool.copy(buffer, numbers)
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        // The slot is emptied first, so that it stays empty after a failure.
        let slot_index = self.step_check.set_skill(slot, false)?;
        self.skills[slot_index] = None;
        self.loras[slot_index] = SkillLoras::new();
        let Some(skill) = skill else { return Ok(()) };

        let changed_stages = skill.stages(self.stages.iter().map(|compiled| &compiled.stage))?;
        let stages =
            changed_stages.into_iter().map(|(index, stage)| (index, CompiledStage::new(index, stage))).collect();
        let weights = Weights::load(skill.plan(), Some(self.weights.clone()), self.weights.arena.extensions)?;
        let mut loras = SkillLoras::new();
        for (&weight, adapter) in skill.adapters() {
            loras.insert(weight, Lora::new(adapter)?);
        }
        self.skills[slot_index] = Some(LoadedSkill { plan: skill.plan().clone(), weights, stages });
        self.loras[slot_index] = loras;
        self.step_check.set_skill(slot, true)?;
        Ok(())
    }

    fn cache_memory(&self) -> CacheMemory {
        // The activations and the expert cache are still untouched, so the system counts them as free.
        let host_room = host_cache_room(self.activations.bytes() + self.plan.expert_cache_bytes());
        CacheMemory {
            page: self.cache.bytes(CacheKind::Page),
            window_page: self.cache.bytes(CacheKind::WindowPage),
            slot: self.cache.bytes(CacheKind::Slot),
            room: Some(host_room.map_or(self.cache_cap, |room| room.min(self.cache_cap))),
        }
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        self.cache.allocate(kind, number)
    }

    fn start_profile(&mut self) -> Result<()> {
        self.profile = Some(Profile::start());
        Ok(())
    }

    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        Ok(self.profile.take().map(|profile| profile.intervals).unwrap_or_default())
    }

    fn measure_bandwidth(&mut self) -> Option<f64> {
        let mut pool = self.pool.take_turn().ok()?;
        // There is nothing to measure on if all weights are in their file.
        Some(bandwidth::measure(self.simd, &mut pool, &self.weights.arena)).filter(|&bandwidth| bandwidth > 0.0)
    }
}
