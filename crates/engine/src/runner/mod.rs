//! The model runner: builds a step from what was scheduled, submits it, and collects its outputs.
//!
//! A step's tokens count as computed as soon as it is submitted, since later steps run after it. If nothing in it needs
//! the host, it stays in flight while the next is built, on tokens that only the device knows. So there are at most two
//! steps at a time: the one in flight, and the one just submitted.

mod output;

use crate::{
    Layout, Sampler, Sampling,
    kv_cache::KvCacheManager,
    queue::Queue,
    resources::Resources,
    scheduler::{Scheduler, SchedulerOutput},
    sequence::Sequence,
    span::{ScheduledSpan, SubmittedSpan},
};
use lowbeam_plan::{Result, SAMPLED, Step, Ticket};
use output::{OutputProcessor, StepOutputs};

/// Submits the model's steps and waits for them. Its lists keep their memory, so a decode step allocates nothing here.
pub(crate) struct ModelRunner {
    layout: Layout,
    /// The step that is being built, or was submitted last.
    step: Step,
    /// One for each span of `step`, until that becomes the step in flight.
    submitted_spans: Vec<SubmittedSpan>,
    /// The step whose outputs have not been collected.
    in_flight: Option<SubmittedStep>,
    /// The spans of the step in flight. They stay after it has been collected, with what became of them.
    in_flight_spans: Vec<SubmittedSpan>,
    /// A copy of the tokens that the device sampled in the step that is being collected.
    sampled_tokens: Vec<u32>,
    /// Makes the parameters for sampling on the device.
    sampler: Sampler,
    output_processor: OutputProcessor,
    counters: RunnerCounters,
}

/// A step that the device has been given.
#[derive(Clone, Copy)]
pub(crate) struct SubmittedStep {
    ticket: Ticket,
    /// Whether tokens come back, and not logits.
    samples_on_device: bool,
    /// Whether the next step cannot be built until the host has seen this one's outputs.
    pub needs_host: bool,
}

/// The model runner's part of the [`Totals`](crate::Totals).
#[derive(Clone, Copy, Default)]
pub(crate) struct RunnerCounters {
    pub steps: u64,
    pub rows: u64,
    pub generated_tokens: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
}

/// What any of a step's spans with outputs needs.
#[derive(Default)]
struct OutputNeeds {
    logits_on_host: bool,
    only_a_token: bool,
    /// Penalties count the tokens so far, so the host must know them all before the next step.
    penalties: bool,
    draft_verification: bool,
}

impl OutputNeeds {
    fn add(&mut self, sequence: &Sequence) {
        self.logits_on_host |= sequence.samples_on_host();
        self.only_a_token |= !sequence.samples_on_host();
        self.penalties |= sequence.sampling.has_penalties();
        self.draft_verification |= !sequence.draft.tokens.is_empty();
    }
}

impl ModelRunner {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            step: Step::default(),
            submitted_spans: Vec::new(),
            in_flight: None,
            in_flight_spans: Vec::new(),
            sampled_tokens: Vec::new(),
            sampler: Sampler::default(),
            output_processor: OutputProcessor::default(),
            counters: RunnerCounters::default(),
        }
    }

    pub fn counters(&self) -> RunnerCounters {
        self.counters
    }

    pub fn has_step_in_flight(&self) -> bool {
        self.in_flight.is_some()
    }

    /// Builds a step and submits it. The caller must collect the step in flight before it puts this one in its place.
    pub fn submit(&mut self, scheduled: SchedulerOutput, resources: &mut Resources) -> Result<SubmittedStep> {
        let SchedulerOutput { spans, running, .. } = scheduled;
        self.step.clear();
        self.submitted_spans.clear();
        let mut needs = OutputNeeds::default();
        for span in spans.iter_mut() {
            let sequence = &mut running[span.index];
            self.add_span(span, sequence);
            if span.size.outputs > 0 {
                needs.add(sequence);
            }
        }
        // If every output is wanted as logits, they all come back at once, and the device does not sample.
        let samples_on_device = resources.device.samples_tokens() && (needs.only_a_token || !needs.logits_on_host);
        if samples_on_device {
            for span in spans.iter() {
                self.add_sample_params(span, &mut running[span.index]);
            }
        }
        resources.cache.move_state_copies_to(&mut self.step);

        let ticket = resources.device.submit(&self.step)?;
        self.counters.steps += 1;
        self.counters.rows += self.step.tokens.len() as u64;
        for span in spans.iter() {
            self.commit_span(span, &mut running[span.index], resources);
        }
        let needs_host = !samples_on_device || needs.logits_on_host || needs.penalties || needs.draft_verification;
        Ok(SubmittedStep { ticket, samples_on_device, needs_host })
    }

    /// Adds a sequence's next tokens and its draft tokens to the step.
    fn add_span(&mut self, span: &mut ScheduledSpan, sequence: &mut Sequence) {
        let start = sequence.computed_tokens();
        let end = start + span.size.rows;
        let draft_tokens = sequence.draft.tokens.len();
        let first_row = self.step.tokens.len();
        let first_output = self.step.outputs.len();

        // The token in flight and the draft tokens are appended for a moment, to make one slice without allocating.
        let known_tokens = sequence.tokens.len();
        if let Some(output) = sequence.output_in_flight {
            sequence.tokens.push(SAMPLED | output);
        }
        sequence.tokens.extend(&sequence.draft.tokens);
        let tokens = &sequence.tokens[start..end + draft_tokens];
        let added = sequence.blocks.push_span(&mut self.step, start, tokens, span.size.outputs + draft_tokens);
        if let Some(slot) = sequence.skill_slot {
            added.skill = slot;
        }
        added.images = sequence.images.clone();
        sequence.tokens.truncate(known_tokens);
        self.step.save_states(&span.rollback_slots);

        self.submitted_spans.push(SubmittedSpan {
            id: sequence.id,
            first_row,
            positions: start..end,
            outputs: first_output..first_output + span.size.outputs,
            draft_tokens,
            rollback_slots: std::mem::take(&mut span.rollback_slots),
            has_next_token: false,
            outcome: None,
        });
    }

    /// Tells the device how to sample from each output of a span that has not been committed yet.
    fn add_sample_params(&mut self, span: &ScheduledSpan, sequence: &mut Sequence) {
        // The device samples from every output. Where the host samples anyway, the cheapest settings will do.
        let sampling = if sequence.samples_on_host() { Sampling::default() } else { sequence.sampling };
        let end = sequence.computed_tokens() + span.size.rows;
        let answer_len = end.saturating_sub(sequence.prompt_len);
        let mut add_params = |tokens: &[u32], draw_index: usize| {
            let history = tokens.split_at(sequence.prompt_len);
            let penalized = &mut self.step.penalized_tokens;
            let params = self.sampler.describe(&sampling, history, draw_index, self.layout.logits, penalized);
            self.step.samples.push(params);
        };
        for _ in 0..span.size.outputs {
            add_params(&sequence.tokens, answer_len);
        }

        // The token after a draft token is sampled as if that had been accepted.
        let known_tokens = sequence.tokens.len();
        for (index, &draft_token) in sequence.draft.tokens.iter().enumerate() {
            sequence.tokens.push(draft_token);
            add_params(&sequence.tokens, answer_len + index + 1);
        }
        sequence.tokens.truncate(known_tokens);
    }

    /// Counts a submitted span's tokens as computed, and offers them to the prefix cache where they may be of use: at a
    /// state checkpoint, or after each chunk of prefill if the model needs no checkpoints.
    fn commit_span(&self, span: &ScheduledSpan, sequence: &mut Sequence, resources: &mut Resources) {
        let start = sequence.computed_tokens();
        let end = start + span.size.rows;
        // A span passes the checkpoints within an image that must stay whole. Only a recurrent state is lost by then.
        for &checkpoint in &sequence.checkpoint_positions {
            if start < checkpoint && checkpoint < end && !self.layout.recurrent {
                let device = resources.device.as_mut();
                resources.cache.publish_first(checkpoint, &sequence.tokens, &sequence.blocks, device);
            }
        }
        resources.cache.commit(&mut sequence.blocks, end);
        let should_publish = if self.layout.needs_checkpoints() {
            sequence.checkpoint_positions.contains(&end) && end <= sequence.tokens.len()
        } else {
            span.size.rows > 1 && !sequence.is_transient
        };
        if should_publish {
            resources.cache.publish(&sequence.tokens, &sequence.blocks, resources.device.as_mut());
        }
    }

    /// Makes the step that was just submitted the one in flight.
    pub fn set_in_flight(&mut self, step: SubmittedStep) {
        std::mem::swap(&mut self.submitted_spans, &mut self.in_flight_spans);
        self.in_flight = Some(step);
    }

    /// Tells each sequence which output of the step in flight is its next token, so that the next step can name it.
    pub fn note_tokens_in_flight(&self, running: &mut Queue) {
        for span in &self.in_flight_spans {
            if !span.outputs.is_empty()
                && let Some(sequence) = running.get_mut(span.id)
            {
                sequence.output_in_flight = Some(span.outputs.start as u32);
            }
        }
    }

    /// Waits for the step in flight, gives its outputs to its sequences, and rolls back rejected draft tokens.
    pub fn collect(&mut self, scheduler: &mut Scheduler, resources: &mut Resources) -> Result<()> {
        let Some(step) = self.in_flight.take() else { return Ok(()) };
        let device = resources.device.as_mut();
        let mut outputs = if step.samples_on_device {
            device.wait_for_samples(step.ticket)?.clone_into(&mut self.sampled_tokens);
            StepOutputs::Sampled { tokens: &self.sampled_tokens, device }
        } else {
            StepOutputs::Logits { rows: device.wait(step.ticket)?, width: self.layout.logits }
        };
        for span in &mut self.in_flight_spans {
            // A sequence that was preempted meanwhile still gets its token, but one that has ended does not.
            let Some(sequence) = scheduler.sequence_mut(span.id) else { continue };
            let accepted = self.output_processor.process(span, sequence, &mut outputs, &mut self.counters)?;
            if span.draft_tokens > 0 {
                roll_back(span, sequence, accepted, &mut resources.cache);
                self.counters.drafted_tokens += span.draft_tokens as u64;
                self.counters.accepted_tokens += accepted as u64;
            }
        }
        Ok(())
    }

    /// The spans of the step that was just collected.
    pub fn collected_spans(&mut self) -> &mut [SubmittedSpan] {
        &mut self.in_flight_spans
    }

    /// Frees the rollback slots of steps that will never be collected, because the device has failed.
    pub fn release_rollback_slots(&mut self, cache: &mut KvCacheManager) {
        for span in self.submitted_spans.iter_mut().chain(&mut self.in_flight_spans) {
            for slot in span.rollback_slots.drain(..) {
                cache.release_state_slot(slot);
            }
        }
    }
}

/// Keeps the first `accepted` of a span's draft tokens in the sequence's KV cache and state, and drops the others.
fn roll_back(span: &mut SubmittedSpan, sequence: &mut Sequence, accepted: usize, cache: &mut KvCacheManager) {
    // If all were accepted, the sequence's own slot has the right state.
    let saved_state = (accepted < span.rollback_slots.len()).then(|| span.rollback_slots.swap_remove(accepted));
    for slot in span.rollback_slots.drain(..) {
        cache.release_state_slot(slot);
    }
    cache.roll_back(&mut sequence.blocks, span.positions.end + accepted, saved_state);
    sequence.draft.record_verification(accepted);
}
