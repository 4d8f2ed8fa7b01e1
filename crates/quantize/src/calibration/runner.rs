//! Runs a model one block at a time over all the calibration tokens, so that only one block is ever in memory.
//!
//! A *residual boundary* is a value that alone carries all that later ops need. The first is the finished embedding,
//! which may be a sum of several, and the others are the residual stream after each attention or feed-forward block.
//! Activations are rows of f32, one for each token. Per-layer embeddings, and the keys and values of a shared KV cache,
//! are always those of the original model.

use super::block_run::BlockRun;
use crate::{Error, Hardware, Result, floats, hardware::WindowExecutor};
use lowbeam_codec::Tensor;
use lowbeam_engine::{Softmax, is_finite};
use lowbeam_plan::{CUT_INPUT, Op, Plan, Section, Value, WeightId, WeightRole, known_input_name};
use rayon::prelude::*;
use std::{cell::RefCell, collections::BTreeMap};

/// Matrices, by name, that are run in place of the model's own.
pub type Overrides = BTreeMap<String, Tensor>;

/// Runs the original model.
pub const NO_OVERRIDES: &Overrides = &Overrides::new();

/// The activations of some values.
pub(super) type Known = BTreeMap<Value, Vec<f32>>;

pub struct BlockRunner<'a> {
    pub plan: &'a Plan,
    pub hardware: Hardware<'a>,
    /// The calibration tokens. A block's activations are those of the first of these, whose n-grams it may embed. If
    /// it has more rows, the tokens repeat.
    pub tokens: Vec<u32>,
    /// Each run of so many tokens is a sequence of its own, from position 0.
    pub window: usize,
    /// The keys and values that [`BlockRun::advance`] has kept.
    pub(super) shared_kv: RefCell<Known>,
}

/// The ops after one residual boundary, up to the next or, after the last, up to the logits.
#[derive(Clone, Copy)]
pub struct Block {
    pub input: Value,
    pub output: Value,
}

/// A value that matrices are applied to. They all share its statistics, as Q, K and V do.
pub struct LinearInput<'a> {
    pub value: Value,
    /// An expert's matrices read only the rows that are routed to it.
    pub expert: Option<Expert>,
    pub readers: Vec<Reader<'a>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Expert {
    /// The value that says which experts each token goes to.
    pub route: Value,
    pub index: usize,
}

/// One matrix that is applied to a [`LinearInput`].
pub struct Reader<'a> {
    pub name: &'a str,
    /// The value that its op makes.
    pub output: Value,
}

/// What a part of the model starts from.
#[derive(Clone, Copy)]
pub(super) enum Start<'a> {
    Tokens(&'a [u32]),
    /// The activations of the residual boundary at which the plan was cut, the numbers in each of their rows, and the
    /// later values that are known.
    Activations {
        hidden: &'a [f32],
        width: usize,
        known: &'a Known,
    },
}

impl Start<'_> {
    fn token_count(self) -> usize {
        match self {
            Self::Tokens(tokens) => tokens.len(),
            Self::Activations { hidden, width, .. } => hidden.len() / width,
        }
    }
}

impl<'a> BlockRunner<'a> {
    pub fn new(plan: &'a Plan, hardware: Hardware<'a>, tokens: Vec<u32>, window: usize) -> Self {
        Self { plan, hardware, tokens, window, shared_kv: RefCell::default() }
    }

    /// A runner for activations that are any number of versions of this one's first tokens, up to a window of them.
    pub fn of_first_tokens(&self, count: usize) -> Self {
        let window = count.min(self.window);
        Self::new(self.plan, self.hardware, self.tokens[..window].to_vec(), window)
    }

    /// The attention and feed-forward blocks, in running order.
    pub fn layer_blocks(&self) -> Vec<Block> {
        self.plan.residual_boundaries().windows(2).map(|pair| Block { input: pair[0], output: pair[1] }).collect()
    }

    /// The final norm and the LM head.
    pub fn head_block(&self) -> Block {
        let last_boundary = self.plan.residual_boundaries().pop().expect("the embedding is a residual boundary");
        Block { input: last_boundary, output: self.plan.output() }
    }

    pub fn token_embedding_name(&self) -> &'a str {
        self.name_of_role(WeightRole::TokenEmbedding).expect("every language model has a token embedding")
    }

    /// With tied embeddings, this is the name of the token embedding.
    pub fn lm_head_name(&self) -> &'a str {
        self.name_of_role(WeightRole::LmHead).unwrap_or_else(|| self.token_embedding_name())
    }

    fn name_of_role(&self, role: WeightRole) -> Option<&'a str> {
        let weights = self.plan.weights();
        (0..weights.len()).find(|&index| self.plan.role(WeightId(index)) == role).map(|index| weights[index].name())
    }

    /// The inputs of a block's matrices, in running order. Those of latent attention's heads are not calibrated.
    pub fn linear_inputs(&self, block: Block) -> Vec<LinearInput<'a>> {
        let mut readers_by_input: BTreeMap<(Value, Option<Expert>), Vec<Reader>> = BTreeMap::new();
        for node in block.input.0 + 1..=block.output.0 {
            let op = &self.plan.nodes()[node].op;
            // The table of per-layer embeddings is looked up in the first block, and has no input.
            if self.plan.is_matmul_by_head(op) || matches!(op, Op::Embed { .. }) {
                continue;
            }
            for (index, weight) in op.weights().iter().enumerate() {
                let expert = match op {
                    Op::Experts { route, .. } => Some(Expert { route: *route, index }),
                    _ => None,
                };
                let reader = Reader { name: self.plan.weights()[weight.0].name(), output: Value(node) };
                readers_by_input.entry((op.inputs()[0], expert)).or_default().push(reader);
            }
        }
        readers_by_input.into_iter().map(|((value, expert), readers)| LinearInput { value, expert, readers }).collect()
    }

    /// The numbers in each row of a value.
    pub fn width(&self, value: Value) -> usize {
        self.plan.shape(value).width
    }

    /// The activations of the first residual boundary.
    pub fn embed(&self, tokens: &[u32], overrides: &Overrides) -> Result<Vec<f32>> {
        let first_boundary = self.plan.residual_boundaries()[0];
        self.collect(self.plan.cut(None, first_boundary, None)?, Start::Tokens(tokens), overrides)
    }

    /// Begins a run through a block, from the activations of its input.
    pub fn start<'r>(&'r self, block: Block, hidden: &'r [f32]) -> BlockRun<'r> {
        BlockRun::new(self, block, hidden)
    }

    /// Runs the LM head on the last residual boundary, and passes on one window's predictions at a time. All the logits
    /// would be too large to keep.
    pub fn predict(
        &self,
        hidden: &[f32],
        overrides: &Overrides,
        on_window: &mut dyn FnMut(Vec<Softmax>),
    ) -> Result<()> {
        let head = self.head_block();
        let start = Start::Activations { hidden, width: self.width(head.input), known: &Known::new() };
        let vocabulary = self.width(head.output);
        self.execute(self.plan.cut(Some(head.input), head.output, None)?, start, overrides, &mut |logits| {
            on_window(logits.par_chunks(vocabulary).map(|row| Softmax::new(row.to_vec())).collect());
        })
    }

    /// Runs a part of the model, and returns its output for all tokens.
    pub(super) fn collect(&self, part: Plan, start: Start, overrides: &Overrides) -> Result<Vec<f32>> {
        // Touching fresh memory takes longer than a GPU needs to fill it, so the threads share that.
        const TASK_LEN: usize = 1 << 18;
        let mut output = vec![0.0; start.token_count() * part.output_width()];
        let mut filled = 0;
        self.execute(part, start, overrides, &mut |rows| {
            let tasks = output[filled..][..rows.len()].par_chunks_mut(TASK_LEN).zip(rows.par_chunks(TASK_LEN));
            tasks.for_each(|(out, rows)| out.copy_from_slice(rows));
            filled += rows.len();
        })?;
        Ok(output)
    }

    /// Compiles a part of the model, and runs it with one step for each window.
    fn execute(
        &self,
        mut part: Plan,
        start: Start,
        overrides: &Overrides,
        on_window: &mut dyn FnMut(&[f32]),
    ) -> Result<()> {
        let has_lm_head = part.section(part.output()) == Section::LmHead;
        let gpu = self.hardware.gpu_for(&part);
        part.map_weights(|original, role| {
            let replacement = overrides.get(original.name());
            let matrix = replacement.map_or(Ok(original.clone()), |tensor| original.over(tensor))?;
            // A table that is only looked up in meets no activations, and would be large as floats.
            let is_looked_up = role == WeightRole::TokenEmbedding && !has_lm_head;
            // A back end rounds the activations that meet quantised weights. The original is what all else is measured
            // against, so a quantised one runs as floats. On a GPU all does, so that every layer has the same kernels.
            if matrix.codec().is_float() || is_looked_up || (replacement.is_some() && gpu.is_none()) {
                return Ok(matrix);
            }
            floats::into_tensor(matrix.name(), matrix.cols(), floats::decode(&matrix)?)?.matrix()
        })?;
        let mut executor = match gpu {
            Some(gpu) => WindowExecutor::on_gpu(gpu, &part, self.window)?,
            None => WindowExecutor::on_cpu(self.hardware.cpu, &part, self.window)?,
        };
        // The executor has its own copy of the weights.
        let input_widths: Vec<(String, Value, usize)> =
            part.named_inputs().map(|(name, input)| (name.into(), input, part.shape(input).width)).collect();
        drop(part);

        // The rows of one expert are of other tokens than these, but such a part reads only their number.
        let tokens = match start {
            Start::Tokens(tokens) => tokens.to_vec(),
            Start::Activations { .. } => self.tokens.iter().copied().cycle().take(start.token_count()).collect(),
        };
        let shared_kv = self.shared_kv.borrow();
        let mut inputs: BTreeMap<String, &[f32]> = BTreeMap::new();
        if let Start::Activations { hidden, known, .. } = start {
            inputs.insert(CUT_INPUT.into(), hidden);
            inputs.extend(shared_kv.iter().chain(known).map(|(&value, rows)| (known_input_name(value), &rows[..])));
        }
        for (index, window) in tokens.chunks(self.window).enumerate() {
            // A part that only embeds n-grams has no input.
            for (name, input, width) in &input_widths {
                executor.write(*input, &inputs[name][index * self.window * width..][..window.len() * width])?;
            }
            let output = executor.run(window)?;
            if !is_finite(output) {
                return Err(Error::NotFinite);
            }
            on_window(output);
        }
        Ok(())
    }
}
