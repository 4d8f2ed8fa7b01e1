//! One model's way through one block. Each linear input that is captured is kept, and the run continues from there, so
//! that no matmul of a dense block is done twice.

use super::runner::{Block, BlockRunner, Known, LinearInput, NO_OVERRIDES, Overrides, Start};
use crate::Result;
use lowbeam_plan::Value;
use std::borrow::Cow;

/// The overrides may grow from call to call, but only by matrices that come after all that has been captured.
pub struct BlockRun<'a> {
    runner: &'a BlockRunner<'a>,
    block: Block,
    /// The activations of the block's input.
    hidden: &'a [f32],
    known: Known,
}

/// The routing of a block's tokens to its experts. It is computed when it is first needed and then kept, so that an
/// expert's rows are the same tokens in the original model and in the quantised one.
#[derive(Default)]
pub struct Routing {
    /// Each token's row has the indices of its experts, and then as many weights.
    rows: Option<Vec<f32>>,
}

impl<'a> BlockRun<'a> {
    pub(super) fn new(runner: &'a BlockRunner<'a>, block: Block, hidden: &'a [f32]) -> Self {
        Self { runner, block, hidden, known: Known::new() }
    }

    /// The same run on the tokens of a [shorter runner](BlockRunner::of_first_tokens), as it was before the op that
    /// makes `value`.
    pub fn rewound(&self, runner: &'a BlockRunner<'a>, value: Value) -> Self {
        let len = |value: Value| runner.window * runner.width(value);
        let known = self.known.range(..value).map(|(&value, rows)| (value, rows[..len(value)].to_vec())).collect();
        Self { runner, block: self.block, hidden: &self.hidden[..len(self.block.input)], known }
    }

    /// The activations of one of the block's linear inputs. For an expert they are those of the tokens that are routed
    /// to it, of which there may be none.
    pub fn capture(
        &mut self,
        input: &LinearInput,
        routing: &mut Routing,
        overrides: &Overrides,
    ) -> Result<Cow<'_, [f32]>> {
        let Some(expert) = input.expert else {
            let activations = self.compute(input.value, overrides)?;
            self.known.insert(input.value, activations);
            return Ok(Cow::from(&self.known[&input.value]));
        };
        let routes = match &mut routing.rows {
            Some(routes) => routes,
            unknown => unknown.insert(self.compute(expert.route, overrides)?),
        };
        let width = self.runner.width(self.block.input);
        let mut routed_hidden = Vec::new();
        for (row, route) in self.hidden.chunks(width).zip(routes.chunks(self.runner.width(expert.route))) {
            let chosen_experts = &route[..route.len() / 2];
            if chosen_experts.contains(&(expert.index as f32)) {
                routed_hidden.extend_from_slice(row);
            }
        }
        if routed_hidden.is_empty() {
            return Ok(Cow::default());
        }
        let part = self.runner.plan.cut(Some(self.block.input), input.value, Some(expert.index))?;
        let start = Start::Activations { hidden: &routed_hidden, width, known: &Known::new() };
        Ok(self.runner.collect(part, start, overrides)?.into())
    }

    /// The activations of the block's output.
    pub fn output(&self, overrides: &Overrides) -> Result<Vec<f32>> {
        self.compute(self.block.output, overrides)
    }

    /// Takes the original model past the block: returns its output, and has the runner keep any of its keys and values
    /// that later blocks read. Those must then be run on the same tokens.
    pub fn advance(&self) -> Result<Vec<f32>> {
        for value in self.runner.plan.shared_keys_and_values().into_keys() {
            if (self.block.input..self.block.output).contains(&value) {
                let activations = self.compute(value, NO_OVERRIDES)?;
                self.runner.shared_kv.borrow_mut().insert(value, activations);
            }
        }
        self.output(NO_OVERRIDES)
    }

    fn compute(&self, value: Value, overrides: &Overrides) -> Result<Vec<f32>> {
        let Self { runner, block, hidden, known } = self;
        let known_values: Vec<Value> = known.keys().copied().collect();
        let part = runner.plan.cut_with_known(Some(block.input), &known_values, value, None)?;
        runner.collect(part, Start::Activations { hidden, width: runner.width(block.input), known }, overrides)
    }
}
