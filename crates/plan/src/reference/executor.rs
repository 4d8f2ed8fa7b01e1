//! The reference's side of the [`Executor`] contract: steps, skills, and the host's inputs and outputs.

use super::forward::{Activations, Caches, Forward};
use super::matmul::LoadedPlan;
use crate::{
    CacheKind, CacheMemory, Capacity, Error, Executor, PAGE_TOKENS, Plan, Result, Skill, Step, StepCheck, Ticket,
    Value, available_memory, ensure,
};
use lowbeam_codec::Matrix;
use std::collections::HashMap;

pub struct Interpreter {
    base: LoadedPlan,
    /// The loaded skills, by slot.
    skills: HashMap<u32, LoadedPlan>,
    check: StepCheck,
    caches: Caches,
    /// The named inputs that the host has written for the next step.
    inputs: Activations,
    /// What the last step left: its logits, its named outputs, and the hidden states for an MTP head.
    results: Activations,
    last_step_was_drafting: bool,
    step_count: u64,
}

impl Interpreter {
    pub fn new(plan: &Plan, capacity: Capacity) -> Result<Self> {
        Ok(Self {
            base: LoadedPlan::new(plan)?,
            skills: HashMap::new(),
            check: StepCheck::new(plan, capacity),
            caches: Caches::default(),
            inputs: Activations::new(),
            results: Activations::new(),
            last_step_was_drafting: false,
            step_count: 0,
        })
    }

    /// The hidden state that a step of the model, or a drafting step, leaves for the MTP head.
    fn mtp_hidden_value(&self, drafting: bool) -> Option<Value> {
        let head = self.base.plan.mtp_head()?;
        Some(if drafting { head.draft_hidden } else { head.model_hidden })
    }

    /// The values that outlive a step, each once.
    fn result_values(&self, drafting: bool) -> Vec<Value> {
        let plan = &self.base.plan;
        let mut values = vec![plan.logits(drafting)];
        values.extend(self.mtp_hidden_value(drafting));
        if !drafting {
            values.extend(plan.named_outputs().map(|(_, value)| value));
        }
        values.sort_unstable();
        values.dedup();
        values
    }

    fn result(&self, value: Value) -> &[f32] {
        self.results.get(&value).map_or(&[], Vec::as_slice)
    }

    /// The rows of each named input that belong to a slice of the step, which begins at `first_row`.
    fn inputs_of(&self, slice: &Step, first_row: usize) -> Result<Activations> {
        let plan = &self.base.plan;
        let mut inputs = Activations::new();
        for (name, value) in plan.named_inputs().filter(|&(_, value)| plan.runs(value, slice.drafting)) {
            let width = plan.shape(value).width;
            let range = first_row * width..(first_row + slice.tokens.len()) * width;
            let rows = self.inputs.get(&value).and_then(|numbers| numbers.get(range));
            let rows =
                rows.ok_or_else(|| Error::new(format!("the input {name} has not been written for this step")))?;
            inputs.insert(value, rows.to_vec());
        }
        Ok(inputs)
    }
}

impl Executor for Interpreter {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.check.check(step)?;
        for states in self.caches.recurrent.values_mut() {
            for &(from, to) in &step.state_copies {
                states.copy(from, to);
            }
        }

        let previous_hidden = self.mtp_hidden_value(self.last_step_was_drafting);
        let mtp_hidden = previous_hidden.and_then(|value| self.results.remove(&value)).unwrap_or_default();
        let wanted = self.result_values(step.drafting);
        let mut results = Activations::new();
        for (slot, spans) in step.runs(|_| true) {
            let (slice, offset) = step.slice(spans);
            let activations = self.inputs_of(&slice, offset.rows)?;
            let model = self.skills.get(&slot).unwrap_or(&self.base);
            let forward = Forward { model, step: &slice, mtp_hidden: &mtp_hidden, activations };
            let activations = forward.run(&mut self.caches, &wanted);
            for value in &wanted {
                results.entry(*value).or_default().extend(&activations[value]);
            }
        }

        self.inputs.clear();
        self.results = results;
        self.last_step_was_drafting = step.drafting;
        self.step_count += 1;
        Ok(Ticket(self.step_count))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        ensure!(ticket.0 == self.step_count, "only the last step's logits are kept");
        Ok(self.result(self.base.plan.logits(self.last_step_was_drafting)))
    }

    fn write(&mut self, value: Value, numbers: &[f32]) -> Result<()> {
        let is_input = self.base.plan.named_inputs().any(|(_, input)| input == value);
        ensure!(
            is_input,
            "the reference back end takes only named inputs, and cannot share a model with another device"
        );
        self.inputs.insert(value, numbers.to_vec());
        Ok(())
    }

    fn read(&mut self, value: Value, numbers: &mut [f32]) -> Result<()> {
        let rows = self.result(value).get(..numbers.len());
        let rows =
            rows.ok_or_else(|| Error::new(format!("the last step left no value of {} numbers", numbers.len())))?;
        numbers.copy_from_slice(rows);
        Ok(())
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        self.check.set_skill(slot, false)?;
        self.skills.remove(&slot);
        if let Some(skill) = skill {
            self.skills.insert(slot, self.base.with_skill(skill)?);
            self.check.set_skill(slot, true)?;
        }
        Ok(())
    }

    fn cache_memory(&self) -> CacheMemory {
        let plan = &self.base.plan;
        let bytes_of = |kind: CacheKind| {
            let states = plan.states().filter(|(_, state)| state.kind() == kind);
            states.map(|(_, state)| state.number_count() * size_of::<f32>()).sum::<usize>()
        };
        // The weights stay in their mapped files, whose pages the system counts as available.
        let weight_bytes: usize = plan.weights().iter().map(Matrix::stored_bytes).sum();
        let room = available_memory().map(|bytes| bytes.saturating_sub(weight_bytes).max(bytes / 4) / 2);
        CacheMemory {
            page: PAGE_TOKENS * bytes_of(CacheKind::Page),
            window_page: PAGE_TOKENS * bytes_of(CacheKind::WindowPage),
            slot: bytes_of(CacheKind::Slot),
            room,
        }
    }
}
