//! Runs of stages, and the values that the host carries between them.

use lowbeam_plan::{Buffers, Capacity, Executor, Plan, Result, Shape, Step, Ticket, Value, fuse, stage::Stage};
use std::{collections::HashMap, ops::Range};

pub struct Flow {
    /// The model's, and then those of any draft head.
    pub stages: Vec<Stage>,
    /// The number of the model's.
    pub count: usize,
    /// For each value that a stage of the model makes: that stage, the last that reads it, and its shape.
    lives: HashMap<Value, (usize, usize, Shape)>,
}

/// Consecutive stages, with what they read from those before and leave to those after.
#[derive(Clone)]
pub struct Part {
    pub stages: Range<usize>,
    pub inputs: Vec<(Value, Shape)>,
    pub outputs: Vec<(Value, Shape)>,
    /// The inputs that no later stage reads.
    spent: Vec<Value>,
}

impl Flow {
    pub fn new(plan: &Plan) -> Result<Self> {
        let (stages, mut lives) = (fuse(plan), HashMap::new());
        let count = stages.partition_point(|stage| plan.runs(stage.outputs()[0], false));
        for (at, stage) in stages[..count].iter().enumerate() {
            lives.extend(stage.outputs().into_iter().map(|out| (out, (at, at, plan.shape(out)))));
            stage.inputs().into_iter().for_each(|input| _ = lives.entry(input).and_modify(|life| life.1 = at));
        }
        for (_, value) in plan.named_outputs() {
            lives.entry(value).and_modify(|life| life.1 = Step::END);
        }
        Ok(Self { stages, count, lives })
    }

    /// In f32, and about half as much again for the kernels' scratch memory.
    pub fn activation_bytes(&self, plan: &Plan, capacity: Capacity) -> usize {
        6 * Buffers::new(plan, &self.stages, capacity).lengths.iter().sum::<usize>()
    }

    /// A range that ends the step stays open, as [`Step::part`] has it.
    pub fn part(&self, stages: Range<usize>) -> Part {
        let own = &self.stages[stages.start..stages.end.min(self.count)];
        // The host has the named inputs from the start, so no device hands them on.
        let is_named_input = |x: &Value| matches!(self.stages[self.lives[x].0], Stage::Input { .. });
        let is_from_outside = |x: &Value| self.lives[x].0 < stages.start || is_named_input(x);
        let mut read: Vec<_> = own.iter().flat_map(Stage::inputs).filter(is_from_outside).collect();
        read.sort_unstable();
        read.dedup();
        let (lasts, shaped) = (|x: &Value| self.lives[x].1 >= stages.end, |x: Value| (x, self.lives[&x].2));
        Part {
            outputs: own
                .iter()
                .flat_map(Stage::outputs)
                .filter(|x| lasts(x) && !is_named_input(x))
                .map(shaped)
                .collect(),
            spent: read.iter().copied().filter(|x| !lasts(x)).collect(),
            inputs: read.into_iter().map(shaped).collect(),
            stages,
        }
    }
}

/// The values of some rows, on the host.
#[derive(Default)]
pub struct Carried {
    live: HashMap<Value, Vec<f32>>,
    spare: Vec<Vec<f32>>,
}

pub fn len(shape: Shape, step: &Step) -> usize {
    shape.row_count(step.tokens.len(), step.outputs.len()) * shape.width
}

impl Carried {
    pub fn get(&self, value: Value) -> &[f32] {
        self.live.get(&value).map_or(&[], Vec::as_slice)
    }

    /// Room for a value, with anything in it.
    pub fn make(&mut self, value: Value, len: usize) -> &mut [f32] {
        self.forget(value);
        let nearest = (0..self.spare.len()).min_by_key(|&at| self.spare[at].len().abs_diff(len));
        let mut numbers = nearest.map(|at| self.spare.swap_remove(at)).unwrap_or_default();
        numbers.resize(len, 0.0);
        self.live.entry(value).or_insert(numbers)
    }

    /// Runs a part on a device. If the step has more rows than there are here, the last is repeated.
    pub fn run(&mut self, executor: &mut dyn Executor, step: &mut Step, part: &Part) -> Result<Ticket> {
        for &(value, shape) in &part.inputs {
            let (numbers, row) = (self.live.entry(value).or_default(), shape.row_count(1, 1) * shape.width);
            while numbers.len() < len(shape, step) {
                numbers.extend_from_within(numbers.len() - row..);
            }
            executor.write(value, &numbers[..len(shape, step)])?;
        }
        step.part = Some(part.stages.clone());
        let ticket = executor.submit(step)?;
        for &(value, shape) in &part.outputs {
            executor.read(value, self.make(value, len(shape, step)))?;
        }
        Ok(ticket)
    }

    /// Gives up what only this part still needed, once its results are sure.
    pub fn leave(&mut self, part: &Part) {
        part.spent.iter().for_each(|&value| self.forget(value));
    }

    pub fn forget(&mut self, value: Value) {
        self.spare.extend(self.live.remove(&value));
    }

    pub fn clear(&mut self) {
        self.spare.extend(self.live.drain().map(|(_, numbers)| numbers));
    }
}
