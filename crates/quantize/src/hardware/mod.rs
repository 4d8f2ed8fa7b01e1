//! The devices on which a conversion runs parts of the model, and multiplies large matrices.

mod matmul;

pub use matmul::Multiplier;

use crate::{Error, Result};
use lowbeam_plan::{Backend, Capacity, Executor, Op, PAGE_TOKENS, Plan, Step, Value};

/// Both back ends should be deterministic.
#[derive(Clone, Copy)]
pub struct Hardware<'a> {
    pub cpu: &'a dyn Backend,
    /// This takes the matmuls, if it is there. It holds one part of the model at a time.
    pub gpu: Option<&'a dyn Backend>,
}

impl<'a> Hardware<'a> {
    pub(crate) fn multiplier(self) -> Multiplier<'a> {
        Multiplier { gpu: self.gpu }
    }

    /// The GPU, if a part of the model is to run there. One without a matmul would gain nothing, and one that looks
    /// rows up would need their whole table. A route stays too, since only the host's layout of it is defined.
    pub(crate) fn gpu_for(self, part: &Plan) -> Option<&'a dyn Backend> {
        let ops = || part.nodes().iter().map(|node| &node.op);
        let looks_up = ops().any(|op| matches!(op, Op::Embed { .. } | Op::NgramEmbed { .. }));
        // The last op only gathers the result.
        let makes_route = matches!(ops().nth_back(1), Some(Op::Route { .. }));
        self.gpu.filter(|_| ops().any(Op::is_matmul) && !looks_up && !makes_route)
    }

    /// The device for a model that runs whole: the GPU, if it has room to spare.
    pub(crate) fn for_whole_model(self, plan: &Plan) -> &'a dyn Backend {
        let has_room = |gpu: &&dyn Backend| {
            let bytes: usize = plan.weights().iter().map(|matrix| gpu.weight_bytes(matrix)).sum();
            gpu.free_memory(None).is_some_and(|free| bytes + bytes / 4 <= free)
        };
        self.gpu.filter(has_room).unwrap_or(self.cpu)
    }
}

/// A compiled plan, each of whose steps is a sequence of its own and outputs all its rows.
pub(crate) struct WindowExecutor {
    executor: Box<dyn Executor>,
    /// Says whose fault a failure is.
    blame: fn(lowbeam_error::Error) -> Error,
}

impl WindowExecutor {
    pub fn on_cpu(cpu: &dyn Backend, plan: &Plan, rows: usize) -> Result<Self> {
        Self::new(cpu, plan, rows, Error::Model)
    }

    pub fn on_gpu(gpu: &dyn Backend, plan: &Plan, rows: usize) -> Result<Self> {
        Self::new(gpu, plan, rows, Error::Gpu)
    }

    fn new(backend: &dyn Backend, plan: &Plan, rows: usize, blame: fn(lowbeam_error::Error) -> Error) -> Result<Self> {
        let pages = rows.div_ceil(PAGE_TOKENS);
        let capacity = Capacity { rows, outputs: rows, context: rows, pages, window_pages: pages, slots: 1 };
        Ok(Self { executor: backend.compile(plan, capacity).map_err(blame)?, blame })
    }

    /// Sets the rows of an input for the next run.
    pub fn write(&mut self, input: Value, rows: &[f32]) -> Result<()> {
        self.executor.write(input, rows).map_err(self.blame)
    }

    /// Returns the plan's output, with a row for each token.
    pub fn run(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        // Every window starts at position 0, with the same pages and the same slot.
        let pages: Vec<u32> = (0..tokens.len().div_ceil(PAGE_TOKENS) as u32).collect();
        let mut step = Step::default();
        step.push(tokens, 0, [&pages[..]; 2], 0, tokens.len());
        let ticket = self.executor.submit(&step).map_err(self.blame)?;
        self.executor.wait(ticket).map_err(self.blame)
    }
}
