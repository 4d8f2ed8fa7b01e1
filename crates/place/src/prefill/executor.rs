//! Runs steps on a main device and a prefill device. Short steps go straight to the main device, and the others are
//! cut into chunks for the pipeline.

use super::chunks::{self, Cut, MIN_CHUNK_ROWS};
use super::pipeline::{Chunk, Pipeline, PrefillFault};
use crate::host_values::HostValues;
use crate::timeline::Timeline;
use lowbeam_plan::{Assistant, CacheKind, CacheMemory, Error, Executor, Interval, Result, Skill, Step, Ticket};
use std::ops::Range;
use std::sync::Arc;

/// Tells the user of something that went wrong, and was made good.
pub type Warn = Arc<dyn Fn(&str) + Send + Sync>;

/// A prefill device that has passed its trial.
pub struct PrefillDevice {
    pub assistant: Assistant,
    /// A step must have at least so many prompt tokens for the device to be used.
    pub min_rows: usize,
}

/// Words the warnings about a prefill device.
pub struct Warnings {
    warn: Warn,
    main_name: String,
    prefill_name: String,
    has_warned_of_non_finite: bool,
}

impl Warnings {
    pub fn new(warn: Warn, main_name: &str, prefill_name: &str) -> Self {
        Self { warn, main_name: main_name.into(), prefill_name: prefill_name.into(), has_warned_of_non_finite: false }
    }

    fn failed(&self, cause: &Error) {
        let Self { warn, main_name: main, prefill_name: prefill, .. } = self;
        warn(&format!("the prefill device {prefill} failed, so {main} does its work from now on: {cause}"));
    }

    /// Warns only the first time.
    fn not_finite(&mut self) {
        let Self { warn, main_name: main, prefill_name: prefill, has_warned_of_non_finite } = self;
        if !*has_warned_of_non_finite {
            *has_warned_of_non_finite = true;
            warn(&format!(
                "the prefill device {prefill} gave results that are not finite; {main} redoes any such work"
            ));
        }
    }
}

pub struct AssistedExecutor {
    main: Box<dyn Executor>,
    /// There is none if it did not pass its trial, or has failed since.
    prefill: Option<PrefillDevice>,
    pipeline: Pipeline,
    /// The size of the chunks that stay on the main device.
    main_chunk_rows: usize,
    /// Whether the plan forbids a chunk to end within an image.
    needs_whole_images: bool,
    /// The chunks of earlier steps leave these, so that their memory is reused.
    spare_values: Vec<HostValues>,
    warnings: Warnings,
}

impl AssistedExecutor {
    pub fn new(
        main: Box<dyn Executor>,
        prefill: Option<PrefillDevice>,
        pipeline: Pipeline,
        main_chunk_rows: usize,
        needs_whole_images: bool,
        warnings: Warnings,
    ) -> Self {
        Self { main, prefill, pipeline, main_chunk_rows, needs_whole_images, spare_values: Vec::new(), warnings }
    }

    fn run_in_chunks(&mut self, step: &Step, chunks: &mut [Chunk]) -> Result<Ticket> {
        self.main.submit(&Step::of_copies(step.state_copies.clone()))?;
        let assistant = self.prefill.as_mut().map(|prefill| &mut prefill.assistant);
        for fault in self.pipeline.run_rounds(self.main.as_mut(), assistant, chunks)? {
            match fault {
                PrefillFault::NotFinite => self.warnings.not_finite(),
                PrefillFault::Failed(cause) => {
                    // Each chunk after a failure reports it again.
                    if self.prefill.take().is_some() {
                        self.warnings.failed(&cause);
                    }
                }
            }
        }
        self.pipeline.run_tail(self.main.as_mut(), step, chunks)
    }
}

impl Executor for AssistedExecutor {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        if step.drafting || step.tokens.len() < MIN_CHUNK_ROWS {
            return self.main.submit(step);
        }
        let min_rows = self.prefill.as_ref().map(|prefill| prefill.min_rows);
        let cuts = chunks::cut(step, min_rows, self.main_chunk_rows, self.needs_whole_images);
        if let [Cut { is_offloaded: false, .. }] = cuts[..] {
            return self.main.submit(step);
        }

        let mut chunks = Vec::new();
        for Cut { rows, is_offloaded } in cuts {
            let values = self.spare_values.pop().unwrap_or_default();
            chunks.push(Chunk { step: step.rows(rows), is_offloaded, values });
        }
        let ticket = self.run_in_chunks(step, &mut chunks);
        for Chunk { mut values, .. } in chunks {
            values.release_all();
            self.spare_values.push(values);
        }
        ticket
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        self.main.wait(ticket)
    }

    fn cache_memory(&self) -> CacheMemory {
        self.main.cache_memory()
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        self.main.allocate(kind, number)
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        self.main.set_skill(slot, skill)
    }

    fn samples_tokens(&self) -> bool {
        self.main.samples_tokens()
    }

    fn wait_for_samples(&mut self, ticket: Ticket) -> Result<&[u32]> {
        self.main.wait_for_samples(ticket)
    }

    fn logits_of(&mut self, outputs: Range<usize>) -> Result<&[f32]> {
        self.main.logits_of(outputs)
    }

    fn start_profile(&mut self) -> Result<()> {
        self.pipeline.timeline = Timeline::started();
        self.main.start_profile()
    }

    /// Returns the pipeline's lanes or, if no step was cut into chunks, the main device's own profile.
    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        let main_profile = self.main.take_profile()?;
        let lanes = self.pipeline.timeline.stop();
        Ok(if lanes.is_empty() { main_profile } else { lanes })
    }

    fn measure_bandwidth(&mut self) -> Option<f64> {
        self.main.measure_bandwidth()
    }
}
