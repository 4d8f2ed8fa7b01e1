//! Runs a model a block at a time over all the calibration tokens, so that only one block is ever in memory.

use crate::{Result, algebra::not_finite};
use lowbeam_codec::Tensor;
use lowbeam_engine::is_finite;
use lowbeam_plan::{Backend, Capacity, Op, PAGE_TOKENS, Plan, Step, Value};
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

impl<'a> Blocks<'a> {
    /// The layers' blocks, and the head's.
    pub fn list(&self) -> (Vec<Block>, Block) {
        let joints = self.plan.joints();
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
        self.collect(self.plan.cut(None, self.plan.joints()[0], None)?, tokens, swaps)
    }

    /// The rows of `to`, from those of the block's first joint.
    pub fn run(&self, block: Block, input: &[f32], to: Value, swaps: &Swaps) -> Result<Vec<f32>> {
        let (plan, tokens) = self.cut(block, input, to, None)?;
        self.collect(plan, &tokens, swaps)
    }

    /// The block's results, a window at a time: logits are too large to keep.
    pub fn stream(&self, block: Block, input: &[f32], swaps: &Swaps, each: &mut dyn FnMut(&[f32])) -> Result<()> {
        let (plan, tokens) = self.cut(block, input, block.to, None)?;
        self.execute(plan, &tokens, swaps, each)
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
        let (plan, tokens) = self.cut(block, &input, site.x, Some(expert))?;
        self.collect(plan, &tokens, swaps)
    }

    fn cut(&self, block: Block, input: &[f32], to: Value, expert: Option<usize>) -> Result<(Plan, Vec<u32>)> {
        let (width, count) = (self.width(block.from), input.len() / self.width(block.from));
        let rows = Tensor::from_f32("activations", vec![count, width], input).matrix()?;
        Ok((self.plan.cut(Some((block.from, rows)), to, expert)?, (0..count as u32).collect()))
    }

    fn collect(&self, plan: Plan, tokens: &[u32], swaps: &Swaps) -> Result<Vec<f32>> {
        let mut all = Vec::with_capacity(tokens.len() * plan.output_width());
        self.execute(plan, tokens, swaps, &mut |rows| all.extend_from_slice(rows))?;
        Ok(all)
    }

    fn execute(&self, mut plan: Plan, tokens: &[u32], swaps: &Swaps, each: &mut dyn FnMut(&[f32])) -> Result<()> {
        plan.map_weights(|matrix| match swaps.get(matrix.name()) {
            Some(tensor) => Ok(matrix.over(tensor)?),
            None if matrix.codec().is_float() => Ok(matrix.clone()),
            // The original is what all else is measured against, so its inputs must not be rounded.
            None => Ok(Tensor::view(matrix.name(), matrix.clone(), None)?.matrix()?),
        })?;
        let (rows, pages) = (self.window, self.window.div_ceil(PAGE_TOKENS));
        let capacity = Capacity { rows, outputs: rows, context: rows, pages, window_pages: pages, slots: 1 };
        let (mut executor, table) = (self.backend.compile(&plan, capacity)?, Vec::from_iter(0..pages as u32));
        for window in tokens.chunks(self.window) {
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
