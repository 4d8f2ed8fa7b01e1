//! The contract between the engine and a device.

use crate::{CacheKind, Error, ExpertTraffic, Plan, Remedy, Result, Skill, Step, Value, stage::Stage};
use lowbeam_codec::Matrix;
use std::ops::Range;

/// The most that steps will ask of a compiled plan. Pages and slots cost nothing until a step names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// The tokens in a step.
    pub rows: usize,
    /// The rows of logits in a step.
    pub outputs: usize,
    /// The positions in a sequence.
    pub context: usize,
    /// The pages of the KV cache of full attention.
    pub pages: usize,
    /// The pages of the KV cache of sliding-window attention.
    pub window_pages: usize,
    /// The slots for recurrent states, those of state checkpoints included.
    pub slots: usize,
}

/// The bytes that one unit of each [`CacheKind`] takes, and the room for them.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheMemory {
    pub page: usize,
    pub window_page: usize,
    pub slot: usize,
    /// The bytes to which pages and slots together may safely grow, in any mix, if that is known.
    pub room: Option<usize>,
}

impl CacheMemory {
    /// The bytes of one unit of a kind.
    pub fn bytes(&self, kind: CacheKind) -> usize {
        match kind {
            CacheKind::Page => self.page,
            CacheKind::WindowPage => self.window_page,
            CacheKind::Slot => self.slot,
        }
    }
}

/// How much longer a step of a few rows takes than a step of one row, as shares of the latter. Speculative decoding
/// weighs draft tokens by this.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RowCosts {
    /// The cost of having more than one row at all.
    pub fixed: f32,
    /// The cost of each further row.
    pub per_row: f32,
}

/// The coarsest number format to which a back end rounds the *weights* of a matmul, from the finest to the coarsest.
/// A back end only states this fact. The conformance cases say what error each format may cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MatmulPrecision {
    /// The weights keep the values of their codec.
    Exact,
    F16,
    /// The result is rounded to f16 too.
    F16WithResult,
    Bf16,
    /// 8-bit integers with one scale for each row.
    Int8,
}

/// A device, with the kernels to run plans on it.
pub trait Backend {
    /// The device and its kernels, in a few words for the user.
    fn describe(&self) -> String;

    /// The number of tokens in a step at which prefill is fastest.
    fn preferred_rows(&self) -> usize;

    /// The most tokens that a step of this plan can have, whatever the memory.
    fn max_rows(&self, _: &Plan) -> usize {
        usize::MAX
    }

    /// The prefill batch size for a plan, where the user gives none.
    fn default_rows(&self, plan: &Plan) -> usize {
        self.preferred_rows().min(self.max_rows(plan))
    }

    /// The number of prompt tokens whose prefill takes about as long as a decode step.
    fn interleaved_rows(&self) -> usize {
        (self.preferred_rows() / 16).max(1)
    }

    fn row_costs(&self) -> RowCosts {
        RowCosts { fixed: 0.0, per_row: 1.0 }
    }

    fn matmul_precision(&self) -> MatmulPrecision {
        MatmulPrecision::Exact
    }

    /// The most floating-point operations a second that its matmuls could reach, if that is known.
    fn peak_flops(&self) -> Option<f64> {
        None
    }

    /// The bytes that a model could take: no more than `cap`, nor than the device's own free memory if it tells that.
    fn free_memory(&self, cap: Option<usize>) -> Option<usize> {
        cap
    }

    /// Whether it is a GPU whose memory is the host's, as on Apple silicon, a Jetson or any integrated GPU. What a
    /// model takes there is then missing to the CPU, and the other way round.
    fn shares_host_memory(&self) -> bool {
        false
    }

    /// About how many bytes a matrix takes on the device.
    fn weight_bytes(&self, matrix: &Matrix) -> usize {
        matrix.stored_bytes()
    }

    /// Whether it can use a matrix that [stays in its mapped file](Plan::with_offloaded_weights), with the same
    /// results.
    fn can_leave_in_file(&self, _: &Matrix) -> bool {
        false
    }

    /// Loads the weights that the plan [holds](Plan::holds), checks their hashes, and prepares the kernels.
    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>>;

    /// Whether it can run a stage that keeps no state, as the prefill device beside another.
    fn takes(&self, _: &Plan, _: &Stage) -> bool {
        true
    }

    /// Compiles a plan as the prefill device. The plan holds only some blocks of stateless stages, each given as a
    /// range of stage indices. A device with a memory of its own needs room for the weights of two blocks.
    fn assist(&self, plan: &Plan, capacity: Capacity, _blocks: &[Range<usize>]) -> Result<Assistant> {
        Ok(Assistant { executor: self.compile(plan, capacity)?, stage: Box::new(|_| Ok(())) })
    }
}

/// A compiled prefill device. While the executor runs one block, another thread may upload the weights of the next.
pub struct Assistant {
    /// Uploads a block's weights, and returns when they are there. Even and odd blocks use different buffers.
    pub stage: Box<dyn FnMut(usize) -> Result<()> + Send>,
    pub executor: Box<dyn Executor>,
}

/// Names a submitted step, so that its results can be asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub u64);

/// An entry of a profile: the time for which one kernel or stage held up its step.
#[derive(Clone, Debug)]
pub struct Interval {
    pub name: String,
    /// The name of its device, if there are several.
    pub lane: String,
    /// The seconds from the start of the profile.
    pub start: f64,
    pub seconds: f64,
}

/// A compiled plan with its KV cache. Steps run in the order of submission, from whichever thread holds it.
pub trait Executor: Send {
    /// Starts a step; a back end on the host also finishes it. A step may have no rows and only copy states. After a
    /// failure, nothing that the step would have written can be trusted.
    fn submit(&mut self, step: &Step) -> Result<Ticket>;

    /// The logits of the step last submitted, with a row for each of its outputs. The caller must check them for NaN.
    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]>;

    /// Sets the first rows of a value that the next step reads and does not make: a [named input](Plan::named_input),
    /// or a value from before its [part](Step::part).
    fn write(&mut self, _: Value, _numbers: &[f32]) -> Result<()> {
        Err(Error::new("this device takes no activations from the host"))
    }

    /// Waits for the last step, and copies out the first rows of a value that it made: a
    /// [named output](Plan::named_output), or a value for the stages after its [part](Step::part).
    fn read(&mut self, _: Value, _numbers: &mut [f32]) -> Result<()> {
        Err(Error::new("this device gives no activations to the host"))
    }

    /// The engine asks this once, right after compiling.
    fn cache_memory(&self) -> CacheMemory {
        CacheMemory::default()
    }

    /// Gives memory to a page or a slot ahead of the step that first names it. Unlike a failed step, a refusal harms
    /// nothing: the caller can make do with the pages and slots that it has.
    fn allocate(&mut self, _: CacheKind, _number: u32) -> Result<()> {
        Ok(())
    }

    /// Puts a skill of the compiled plan in a slot from 1 to [`SKILL_SLOTS`](crate::SKILL_SLOTS), or empties the slot.
    /// After a failure the slot is empty.
    fn set_skill(&mut self, _slot: u32, _skill: Option<&Skill>) -> Result<()> {
        Err(Error::new("this device takes no skills"))
    }

    /// Whether steps may have [`Step::samples`]. The next step can then be submitted before its tokens are known.
    fn samples_tokens(&self) -> bool {
        false
    }

    /// The tokens that one of the last two steps sampled, with [`NO_SAMPLE`](crate::NO_SAMPLE) where a logit was not
    /// finite. A step without samples gives none.
    fn wait_for_samples(&mut self, _: Ticket) -> Result<&[u32]> {
        Err(Error::new("this device does not sample tokens"))
    }

    /// Some rows of the last step's logits, before any penalty or temperature. That step must have had samples, and
    /// [`wait_for_samples`](Self::wait_for_samples) must have returned them.
    fn logits_of(&mut self, _outputs: Range<usize>) -> Result<&[f32]> {
        Err(Error::new("this device does not sample tokens"))
    }

    /// Times each kernel of the steps that follow, which may slow them.
    fn start_profile(&mut self) -> Result<()> {
        Err(Error::new("this device has no profiler").with_remedies(&[Remedy::UseCpu, Remedy::UseGpu]))
    }

    /// Ends the profile, and returns it.
    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        Ok(Vec::new())
    }

    /// Measures the device's memory bandwidth in bytes a second, which is the limit of decoding.
    fn measure_bandwidth(&mut self) -> Option<f64> {
        None
    }

    /// What has become of the experts that steps have needed since the last call, if a GPU has any in the host's
    /// memory.
    fn take_expert_traffic(&mut self) -> Option<ExpertTraffic> {
        None
    }
}
