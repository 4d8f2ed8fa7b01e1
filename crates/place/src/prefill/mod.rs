//! A main device, with a prefill device beside it to which it offloads the matmuls of prompts.
//!
//! The work is offloaded in *blocks*. A block is a run of stages that keep no state: from one attention layer's output
//! projection, through the feed-forward network, to the next layer's input projections. The main device keeps the KV
//! cache and the recurrent states. It also still holds all weights, and so can redo any block.

mod chunks;
mod executor;
mod pipeline;
mod trial;

pub(crate) use chunks::MAX_CHUNK_ROWS;
pub use executor::Warn;

use crate::Member;
use crate::dataflow::Dataflow;
use crate::memory::weight_bytes;
use chunks::MIN_CHUNK_ROWS;
use executor::{AssistedExecutor, PrefillDevice, Warnings};
use lowbeam_plan::stage::Stage;
use lowbeam_plan::{Backend, Capacity, Executor, MatmulPrecision, PAGE_TOKENS, Plan, Result, RowCosts, Rows};
use pipeline::Pipeline;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use trial::Trial;

/// The most rows of a trial that measures speed. They are enough to show that of each device.
const MAX_TRIAL_ROWS: usize = 256;

/// The prefill device gets one chunk at a time, and keeps no cache.
const PREFILL_CAPACITY: Capacity =
    Capacity { rows: MAX_CHUNK_ROWS, outputs: 1, context: MAX_CHUNK_ROWS, pages: 0, window_pages: 0, slots: 0 };

/// A back end made of a main device and a prefill device.
pub struct Assisted {
    main: Member,
    prefill: Member,
    /// For each stage, whether it may be offloaded. By default all may.
    allowed_stages: Option<Vec<bool>>,
    is_optional: bool,
    warn: Warn,
    /// What became of the prefill device in the plan compiled last, in words for the user.
    status: Mutex<String>,
}

impl Assisted {
    pub fn new(main: Member, prefill: Member, warn: Warn) -> Self {
        let status = Mutex::new(format!("prefill on {}", prefill.backend.describe()));
        Self { main, prefill, allowed_stages: None, is_optional: false, warn, status }
    }

    /// An optional prefill device is used only for prompts at which it is measured to gain. If it cannot be used, it is
    /// left out without an error.
    pub fn optional(self, is_optional: bool) -> Self {
        Self { is_optional, ..self }
    }

    /// Offloads only the stages whose entry is true.
    pub fn only(self, allowed_stages: Vec<bool>) -> Self {
        Self { allowed_stages: Some(allowed_stages), ..self }
    }

    /// About how much of its own memory a prefill device needs for a plan.
    pub fn bytes(plan: &Plan, prefill: &dyn Backend) -> Result<usize> {
        let dataflow = Dataflow::new(plan);
        let blocks = find_blocks(plan, &dataflow, prefill, None);
        let largest_block = blocks.into_iter().map(|block| weight_bytes(plan, &dataflow.stages[block], prefill)).max();
        // It holds two blocks at a time, and half a block is a margin.
        Ok(largest_block.unwrap_or(0) * 5 / 2 + dataflow.activation_bytes(plan, PREFILL_CAPACITY))
    }

    fn set_status(&self, status: String) {
        *self.status.lock().unwrap_or_else(PoisonError::into_inner) = status;
    }

    /// Compiles the blocks on the prefill device, and tries the middle one there and on the main device.
    fn start_prefill_device(
        &self,
        plan: &Plan,
        capacity: Capacity,
        dataflow: &Dataflow,
        blocks: &[Range<usize>],
        main: &mut dyn Executor,
    ) -> Result<PrefillDevice> {
        let stages = blocks.iter().flat_map(|block| &dataflow.stages[block.clone()]);
        let partition = plan.holding(stages).with_memory_cap(self.prefill.cap);
        let mut assistant = self.prefill.backend.assist(&partition, PREFILL_CAPACITY, blocks)?;

        let block_index = blocks.len() / 2;
        let block = &dataflow.segment(blocks[block_index].clone());
        let timed_rows = 1 << longest_span(plan, capacity).min(MAX_TRIAL_ROWS).ilog2();
        let rows = if self.is_optional { timed_rows } else { MIN_CHUNK_ROWS };
        let mut trial = Trial { plan, main, prefill: &mut assistant, block_index, block, rows };
        trial.check_results()?;
        let min_rows = if self.is_optional { trial.break_even_rows(capacity.rows)? } else { MIN_CHUNK_ROWS };
        Ok(PrefillDevice { assistant, min_rows })
    }
}

/// The most tokens that one sequence can have in a step.
fn longest_span(plan: &Plan, capacity: Capacity) -> usize {
    let rows = capacity.rows.min(capacity.context);
    if plan.has_full_attention() { rows.min(capacity.pages * PAGE_TOKENS) } else { rows }
}

/// The blocks that a prefill device can take, as ranges of stage indices. Each has at least one matmul.
fn find_blocks(
    plan: &Plan,
    dataflow: &Dataflow,
    prefill: &dyn Backend,
    allowed_stages: Option<&[bool]>,
) -> Vec<Range<usize>> {
    // The host writes and reads those for a whole step, which the pipeline would cut into chunks.
    if plan.named_inputs().next().is_some() || plan.named_outputs().next().is_some() {
        return Vec::new();
    }
    // Nor can an encoder's sequences be cut.
    if plan.is_bidirectional() {
        return Vec::new();
    }
    let can_offload = |&index: &usize| {
        let stage = &dataflow.stages[index];
        let is_stateless = matches!(
            stage,
            Stage::Projections(_)
                | Stage::Elementwise(_)
                | Stage::Slice { .. }
                | Stage::Route { .. }
                | Stage::ExpertEpilogue(_)
                | Stage::Combine { .. }
                | Stage::Spread(_)
                | Stage::Mix { .. }
                | Stage::StreamNorm { .. }
                | Stage::StreamGate { .. }
        );
        let runs_on_every_token = plan.shape(stage.outputs()[0]).rows == Rows::Tokens;
        let is_allowed = allowed_stages.is_none_or(|allowed| allowed[index]);
        // The matmuls of heads lie between stages that the main device keeps, and are too small to be worth the trip.
        let is_by_head = stage.inputs().into_iter().any(|input| plan.is_head_route(input));
        is_stateless && !is_by_head && runs_on_every_token && is_allowed && prefill.takes(plan, stage)
    };
    let indices: Vec<usize> = (0..dataflow.model_stage_count).filter(can_offload).collect();
    let runs = indices.chunk_by(|&a, &b| a + 1 == b).map(|run| run[0]..run[0] + run.len());
    runs.filter(|run| dataflow.stages[run.clone()].iter().any(|stage| matches!(stage, Stage::Projections(_)))).collect()
}

impl Backend for Assisted {
    fn describe(&self) -> String {
        format!("{}; {}", self.main.backend.describe(), self.status.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Each block's weights are uploaded once a step, so steps should be long. But a GPU as the main device must hold
    /// the activations of a whole step, and so gets shorter ones.
    fn preferred_rows(&self) -> usize {
        const HOST_ROWS: usize = 4096;
        let main_rows = self.main.backend.preferred_rows();
        if self.main.is_host { HOST_ROWS } else { main_rows.max(4 * main_rows.min(256)) }
    }

    fn max_rows(&self, plan: &Plan) -> usize {
        self.main.backend.max_rows(plan)
    }

    fn interleaved_rows(&self) -> usize {
        self.main.backend.interleaved_rows()
    }

    fn row_costs(&self) -> RowCosts {
        self.main.backend.row_costs()
    }

    fn matmul_precision(&self) -> MatmulPrecision {
        self.main.backend.matmul_precision().max(self.prefill.backend.matmul_precision())
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        let name = &self.prefill.name;
        let dataflow = Dataflow::new(plan);
        let blocks = find_blocks(plan, &dataflow, self.prefill.backend.as_ref(), self.allowed_stages.as_deref());
        let mut main = self.main.backend.compile(plan, capacity)?;
        if blocks.is_empty() {
            self.set_status(format!("no prefill on {name}, since it can take no part of this model"));
            return Ok(main);
        }
        if longest_span(plan, capacity) < MIN_CHUNK_ROWS {
            self.set_status(format!("no prefill on {name}, since no step has {MIN_CHUNK_ROWS} tokens"));
            return Ok(main);
        }

        let prefill = self.start_prefill_device(plan, capacity, &dataflow, &blocks, main.as_mut());
        match &prefill {
            Ok(PrefillDevice { min_rows, .. }) => {
                self.set_status(format!("prefill from {min_rows} tokens on {}", self.prefill.backend.describe()));
            }
            Err(cause) if self.is_optional => self.set_status(format!("no prefill on {name}, since {cause}")),
            Err(error) => {
                return Err(error.clone().map_cause(|cause| format!("{name} cannot be the prefill device: {cause}")));
            }
        }
        let pipeline = Pipeline::new(&dataflow, &blocks, &self.main.name, name);
        let warnings = Warnings::new(self.warn.clone(), &self.main.name, name);
        let main_chunk_rows = self.main.backend.preferred_rows();
        let whole_images = plan.needs_whole_images();
        Ok(Box::new(AssistedExecutor::new(main, prefill.ok(), pipeline, main_chunk_rows, whole_images, warnings)))
    }
}
