//! Runs a model a block at a time over all the calibration tokens, so that only one block is ever in memory.

use crate::{Result, algebra::not_finite};
use lowbeam_codec::Tensor;
use lowbeam_engine::is_finite;
use lowbeam_plan::{Backend, CUT_INPUT, Capacity, Op, PAGE_TOKENS, Plan, Step, Value};
use std::collections::{BTreeMap, HashMap};

/// Matrices by name that stand in for the model's own.
pub type Swaps = HashMap<String, Tensor>;

pub struct Blocks<'a> {
    pub plan: &'a Plan,
    pub backend: &'a dyn Backend,
    /// The tokens of each sequence.
    pub window: usize,
}

/// The ops after one joint, up to the next; or after the last, up to the logits.
#[derive(Clone, Copy)]
pub struct Block {
    pub from: Value,
    pub to: Value,
}

/// The matrices that read one value, or one expert's rows of it.
pub struct Site<'a> {
    pub x: Value,
    /// The route, and the expert.
    pub expert: Option<(Value, usize)>,
    /// Each with its op.
    pub names: Vec<(&'a str, Value)>,
}

/// What a part of the model starts from.
#[derive(Clone, Copy)]
enum Input<'a> {
    Tokens(&'a [u32]),
    /// The rows of the residual boundary at which the plan was cut.
    Activations(&'a [f32]),
}

impl Input<'_> {
    fn row_count(self, plan: &Plan) -> usize {
        match self {
            Self::Tokens(tokens) => tokens.len(),
            Self::Activations(rows) => {
                plan.named_input(CUT_INPUT).map_or(0, |value| rows.len() / plan.shape(value).width)
            }
        }
    }
}

impl<'a> Blocks<'a> {
    /// The layers' blocks, and the head's.
    pub fn list(&self) -> (Vec<Block>, Block) {
        let joints = self.plan.residual_boundaries();
        let layers = joints.windows(2).map(|two| Block { from: two[0], to: two[1] }).collect();
        (layers, Block { from: joints[joints.len() - 1], to: self.plan.output() })
    }

    /// The name of the table that tokens are looked up in.
    pub fn embedding(&self) -> &'a str {
        self.plan.weights()[self.plan.nodes()[0].op.weights()[0].0].name()
    }

    /// In running order.
    pub fn sites(&self, block: Block) -> Vec<Site<'a>> {
        let mut sites = BTreeMap::<_, Vec<_>>::new();
        for at in block.from.0 + 1..=block.to.0 {
            let op = &self.plan.nodes()[at].op;
            for (index, id) in op.weights().iter().enumerate() {
                let expert = if let Op::Experts { route, .. } = op { Some((*route, index)) } else { None };
                sites.entry((op.inputs()[0], expert)).or_default().push((self.plan.weights()[id.0].name(), Value(at)));
            }
        }
        sites.into_iter().map(|((x, expert), names)| Site { x, expert, names }).collect()
    }

    pub fn width(&self, value: Value) -> usize {
        self.plan.shape(value).width
    }

    /// The rows of the first joint.
    pub fn embed(&self, tokens: &[u32], swaps: &Swaps) -> Result<Vec<f32>> {
        self.collect(self.plan.cut(None, self.plan.residual_boundaries()[0], None)?, Input::Tokens(tokens), swaps)
    }

    /// The rows of `to`, from those of the block's first joint.
    pub fn run(&self, block: Block, input: &[f32], to: Value, swaps: &Swaps) -> Result<Vec<f32>> {
        self.collect(self.plan.cut(Some(block.from), to, None)?, Input::Activations(input), swaps)
    }

    /// The block's results, a window at a time: logits are too large to keep.
    pub fn stream(&self, block: Block, input: &[f32], swaps: &Swaps, each: &mut dyn FnMut(&[f32])) -> Result<()> {
        self.execute(self.plan.cut(Some(block.from), block.to, None)?, Input::Activations(input), swaps, each)
    }

    /// What a site reads; an expert's site, only the rows routed to it. The first such tap of a block fills `routes`, and
    /// later ones keep to that.
    pub fn tap(
        &self,
        block: Block,
        input: &[f32],
        site: &Site,
        routes: &mut Vec<f32>,
        swaps: &Swaps,
    ) -> Result<Vec<f32>> {
        let Some((route, expert)) = site.expert else { return self.run(block, input, site.x, swaps) };
        if routes.is_empty() {
            *routes = self.run(block, input, route, swaps)?;
        }
        let rows = input.chunks(self.width(block.from)).zip(routes.chunks(self.width(route)));
        let chosen = rows.filter(|(_, route)| route[..route.len() / 2].contains(&(expert as f32)));
        let input: Vec<f32> = chosen.flat_map(|(row, _)| row).copied().collect();
        if input.is_empty() {
            return Ok(input);
        }
        self.collect(self.plan.cut(Some(block.from), site.x, Some(expert))?, Input::Activations(&input), swaps)
    }

    fn collect(&self, plan: Plan, input: Input, swaps: &Swaps) -> Result<Vec<f32>> {
        let mut all = Vec::with_capacity(input.row_count(&plan) * plan.output_width());
        self.execute(plan, input, swaps, &mut |rows| all.extend_from_slice(rows))?;
        Ok(all)
    }

    fn execute(&self, mut plan: Plan, input: Input, swaps: &Swaps, each: &mut dyn FnMut(&[f32])) -> Result<()> {
        plan.map_weights(|matrix, _| match swaps.get(matrix.name()) {
            Some(tensor) => Ok(matrix.over(tensor)?),
            None if matrix.codec().is_float() => Ok(matrix.clone()),
            // The original is what all else is measured against, so its inputs must not be rounded.
            None => Ok(Tensor::view(matrix.name(), matrix.clone(), None)?.matrix()?),
        })?;
        let (rows, pages) = (self.window, self.window.div_ceil(PAGE_TOKENS));
        let capacity = Capacity { rows, outputs: rows, context: rows, pages, window_pages: pages, slots: 1 };
        let (mut executor, table) = (self.backend.compile(&plan, capacity)?, Vec::from_iter(0..pages as u32));
        // A plan that starts from activations reads only the number of its tokens.
        let placeholders = vec![0; input.row_count(&plan)];
        let tokens = if let Input::Tokens(tokens) = input { tokens } else { &placeholders };
        for (index, window) in tokens.chunks(self.window).enumerate() {
            if let (Input::Activations(rows), Some(value)) = (input, plan.named_input(CUT_INPUT)) {
                let width = plan.shape(value).width;
                executor.write(value, &rows[index * self.window * width..][..window.len() * width])?;
            }
            let mut step = Step::default();
            step.push(window, 0, [&table[..window.len().div_ceil(PAGE_TOKENS)]; 2], 0, window.len());
            let ticket = executor.submit(&step)?;
            let results = executor.wait(ticket)?;
            if !is_finite(results) {
                return Err(not_finite());
            }
            each(results);
        }
        Ok(())
    }
}

/// `a − b`.
pub fn difference(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}
