//! The contract between the engine and a device.

use crate::{Error, Plan, Result, Skill, Step, Value, stage::Stage};
use lowbeam_codec::Matrix;
use std::ops::Range;

/// The most that steps will ask of a compiled plan. Pages and slots cost nothing until a step names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Tokens in a step.
    pub rows: usize,
    /// Rows of logits in a step.
    pub outputs: usize,
    /// Positions in a sequence.
    pub context: usize,
    pub pages: usize,
    pub window_pages: usize,
    /// Recurrent states, checkpoints included.
    pub slots: usize,
}

/// The three kinds of thing that a cache is made of. Each kind is numbered by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheKind {
    /// The keys and values of some positions, for all layers of full attention.
    Page,
    /// The same for the layers with a sliding window.
    WindowPage,
    /// The recurrent state of one sequence.
    Slot,
}

/// What the cache costs, in bytes, and the room for it.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheMemory {
    pub page: usize,
    pub window_page: usize,
    pub slot: usize,
    /// What pages and slots together may safely grow to, in any mix, if that is known.
    pub room: Option<usize>,
}

pub trait Backend {
    /// The device and its kernels, in a few words for the user.
    fn describe(&self) -> String;

    /// The tokens in a step at which prefill is fastest.
    fn preferred_rows(&self) -> usize;

    /// The tokens of a prompt that take about as long as a step of decoding.
    fn interleaved_rows(&self) -> usize {
        (self.preferred_rows() / 16).max(1)
    }

    /// What a step of a few rows takes beyond one of a single row, as shares of that: once, and for each further row.
    fn row_costs(&self) -> [f32; 2] {
        [0.0, 1.0]
    }

    /// The relative error that its number formats add to a product, if that is more than f32's own.
    fn rounding(&self) -> f32 {
        0.0
    }

    /// The most floating-point operations a second that its products could reach, if that is known.
    fn peak_flops(&self) -> Option<f64> {
        None
    }

    /// What a model could take under a cap, and of the device's own memory if it has one and tells.
    fn free_memory(&self, cap: Option<usize>) -> Option<usize> {
        cap
    }

    /// About what a matrix takes on the device.
    fn weight_bytes(&self, matrix: &Matrix) -> usize {
        matrix.stored_bytes()
    }

    /// Loads the weights that the plan [holds](Plan::holds), checking their hashes, and prepares the kernels.
    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>>;

    /// Whether it can run a stage that keeps no state, as a second engine.
    fn takes(&self, _: &Plan, _: &Stage) -> bool {
        true
    }

    /// Compiles a plan that holds only some blocks of such stages. A device with a memory of its own needs room for two.
    fn assist(&self, plan: &Plan, capacity: Capacity, _blocks: &[Range<usize>]) -> Result<Assistant> {
        Ok(Assistant { executor: self.compile(plan, capacity)?, stage: Box::new(|_| Ok(())) })
    }
}

/// A second engine. While the executor runs one block, another thread may stage the next.
pub struct Assistant {
    /// Puts a block's weights in the buffer of its parity, and returns when they are there.
    pub stage: Box<dyn FnMut(usize) -> Result<()> + Send>,
    pub executor: Box<dyn Executor>,
}

/// Names a submitted step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub u64);

/// The time that one kernel or stage held up its step.
#[derive(Clone, Debug)]
pub struct Interval {
    pub name: String,
    /// Its device, if there are several.
    pub lane: String,
    /// Seconds from the start of the profile.
    pub start: f64,
    pub seconds: f64,
}

/// A compiled plan with its cache. Steps run in the order of submission, from whichever thread holds it.
pub trait Executor: Send {
    /// Starts a step; a host back end also finishes it. A step may have no rows and only copy states.
    /// After a failure, nothing that the step would have written can be trusted.
    fn submit(&mut self, step: &Step) -> Result<Ticket>;

    /// The logits of the step last submitted, a row for each of its outputs. They may be NaN: the caller checks.
    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]>;

    /// Sets the first rows of a value that the next [part](Step::part) reads, and does not make.
    fn write(&mut self, _: Value, _numbers: &[f32]) -> Result<()> {
        Err(Error("this device cannot share a model with another".into()))
    }

    /// Waits for the last part, and copies out the first rows of a value that it made for later stages.
    fn read(&mut self, _: Value, _numbers: &mut [f32]) -> Result<()> {
        Err(Error("this device cannot share a model with another".into()))
    }

    /// Asked once, right after compiling.
    fn cache_memory(&self) -> CacheMemory {
        CacheMemory::default()
    }

    /// Gives memory to a page or a slot ahead of the step that first names it. Unlike a failed step, a refusal harms
    /// nothing: the caller can make do with those that it has.
    fn allocate(&mut self, _: CacheKind, _number: u32) -> Result<()> {
        Ok(())
    }

    /// Puts a skill of the compiled plan in a slot, from 1 to [`SKILL_SLOTS`](crate::SKILL_SLOTS), or empties that. After
    /// a failure the slot is empty.
    fn set_skill(&mut self, _slot: u32, _skill: Option<&Skill>) -> Result<()> {
        Err(Error("this device takes no skills".into()))
    }

    /// Whether steps may have [`Step::picks`], and so be submitted before the tokens of the step before are known.
    fn picks_tokens(&self) -> bool {
        false
    }

    /// The tokens that one of the last two steps picked: [`NO_PICK`](crate::NO_PICK) where a logit was not finite.
    /// A step with no picks gives none.
    fn wait_for_picks(&mut self, _: Ticket) -> Result<&[u32]> {
        Err(Error("this device does not pick tokens".into()))
    }

    /// Some rows of logits of the step last submitted, which had picks and has been waited for with `wait_for_picks`.
    /// No penalty or temperature has touched them.
    fn logits_of(&mut self, _outputs: Range<usize>) -> Result<&[f32]> {
        Err(Error("this device does not pick tokens".into()))
    }

    /// Times each kernel of the steps that follow, which may slow them.
    fn start_profile(&mut self) -> Result<()> {
        Err(Error("this device has no profiler: use --device cpu, cuda or wgpu".into()))
    }

    /// Ends the profile.
    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        Ok(Vec::new())
    }

    /// Measures how fast the device reads its memory, in bytes a second: the limit of decoding.
    fn measure_bandwidth(&mut self) -> Option<f64> {
        None
    }
}
