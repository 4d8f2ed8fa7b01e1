//! Continuous batching with chunked prefill: what each running sequence gets of the next step.
//!
//! Every decoding sequence gets its row. Prefilling sequences share the rest of the step by *cost*, which counts a row
//! at the start of a sequence as 1 and grows with the row's position. Beside a short request, long prompts get about
//! half of the time, however deep they are.
//!
//! Some models need each image whole in one step. A chunk with no room for all of one ends before it, and the image
//! then gets a step of its own.

use crate::{
    Layout, Limits,
    resources::Resources,
    sequence::Sequence,
    span::{ScheduledSpan, SpanSize},
};
use lowbeam_plan::{Capacity, PAGE_TOKENS};

/// While any sequence decodes, a step's rows are divided by this, so that prefill delays its tokens less.
const MIXED_STEP_DIVISOR: usize = 4;
/// A prompt is long if it costs more than this many full steps.
const LONG_PROMPT_STEPS: usize = 2;
/// The number of decode steps that earn a long prompt one chunk, at the start of a sequence.
const STEPS_PER_CHUNK: usize = 4;

/// Shares out each step among the running sequences.
pub(super) struct Batcher {
    layout: Layout,
    capacity: Capacity,
    limits: Limits,
    /// The cost that long prompts have earned and not yet spent. It is negative after a chunk that cost more than they
    /// had, and `None` unless a long prompt prefills beside a short request.
    long_prompt_credit: Option<isize>,
    /// The spans of the step that is being filled. The list keeps its memory from step to step.
    spans: Vec<ScheduledSpan>,
}

/// An amount of a step: one that is used, or one that is available.
#[derive(Clone, Copy, Default)]
struct Load {
    rows: usize,
    outputs: usize,
    cost: usize,
}

impl Load {
    fn add(&mut self, other: Self) {
        self.rows += other.rows;
        self.outputs += other.outputs;
        self.cost += other.cost;
    }

    fn saturating_sub(self, other: Self) -> Self {
        Self {
            rows: self.rows.saturating_sub(other.rows),
            outputs: self.outputs.saturating_sub(other.outputs),
            cost: self.cost.saturating_sub(other.cost),
        }
    }
}

/// The bounds on one chunk of prefill.
struct ChunkBudget {
    available: Load,
    /// The chunk gets this many of the available rows, whatever they cost.
    min_rows: usize,
    /// Whether the step will be full whatever its rows cost. It is then shared out by rows.
    ignores_depth: bool,
}

impl Batcher {
    pub fn new(layout: Layout, capacity: Capacity, limits: Limits) -> Self {
        Self { layout, capacity, limits, long_prompt_credit: None, spans: Vec::new() }
    }

    /// Returns the next step's spans. Each running sequence must have the memory for its next token already.
    pub fn fill_step(&mut self, running: &mut [Sequence], resources: &mut Resources) -> &mut [ScheduledSpan] {
        self.spans.clear();
        if self.schedule_image(running, resources) {
            return &mut self.spans;
        }
        let decode = self.schedule_decode(running, resources);
        self.schedule_prefill(running, decode, resources);
        // A back end runs neighbouring spans of one skill together.
        self.spans.sort_by_key(|span| running[span.index].skill_slot);
        &mut self.spans
    }

    /// Gives the whole step to the first sequence in rank that stands at an image which must stay whole, and says
    /// whether there is one. Its chunk ends with the image if others wait, so that they get the next step.
    fn schedule_image(&mut self, running: &mut [Sequence], resources: &mut Resources) -> bool {
        let is_at_image = |&index: &usize| running[index].is_prefilling() && running[index].min_span_rows() > 1;
        let first = (0..running.len()).filter(is_at_image).min_by_key(|&index| running[index].rank());
        let Some(index) = first else { return false };
        let Capacity { rows, outputs, .. } = self.capacity;
        let available = Load { rows, outputs, cost: if running.len() == 1 { rows } else { 0 } };
        let budget = ChunkBudget { available, min_rows: running[index].min_span_rows(), ignores_depth: false };
        self.schedule_chunk(running, index, budget, resources);
        true
    }

    /// Gives a row to each decoding sequence, and to as many of its draft tokens as there is room for.
    fn schedule_decode(&mut self, running: &mut [Sequence], resources: &mut Resources) -> Load {
        let mut room_for_drafts = self.capacity.outputs.min(self.capacity.rows) - running.len();
        if self.layout.recurrent {
            room_for_drafts = room_for_drafts.min(self.limits.saves);
        }
        let mut used = Load::default();
        for (index, sequence) in running.iter_mut().enumerate() {
            if !sequence.is_decoding() {
                continue;
            }
            let rollback_slots = resources.reserve_draft_tokens(sequence, room_for_drafts);
            let draft_tokens = sequence.draft.tokens.len();
            room_for_drafts -= draft_tokens;

            let size = next_span(sequence, SpanSize { rows: 1, outputs: 1 });
            let rows = size.rows + draft_tokens;
            let cost = rows * self.layout.row_cost(sequence.computed_tokens());
            used.add(Load { rows, outputs: size.outputs + draft_tokens, cost });
            self.spans.push(ScheduledSpan { index, size, rollback_slots });
        }
        used
    }

    /// Fills the rest of the step with chunks of prefill. The first in rank is sure of half of that room. The others go
    /// cheapest first, so that a long prompt holds up neither streams nor short requests.
    fn schedule_prefill(&mut self, running: &mut [Sequence], decode: Load, resources: &mut Resources) {
        let mut prefilling = self.choose_prefilling(running, decode);
        let Some(first) = prefilling.iter().copied().min_by_key(|&index| running[index].rank()) else { return };
        prefilling.retain(|&index| index != first);
        prefilling.sort_by_key(|&index| self.remaining_cost(&running[index]));

        let step_rows = self.step_rows(decode.rows);
        let whole_step = Load { rows: step_rows, outputs: self.capacity.outputs, cost: step_rows - decode.rows };
        let reserved = whole_step.cost.div_ceil(2).min(self.remaining_cost(&running[first]));
        let open_to_others = whole_step.saturating_sub(Load { rows: reserved, outputs: 1, cost: reserved });
        let min_rows_of_first = if self.limits.sequences == 1 {
            // No other request can run beside it, so smaller chunks would help nobody.
            step_rows
        } else if decode.rows == 0 {
            MIXED_STEP_DIVISOR * self.min_chunk_rows()
        } else {
            self.min_chunk_rows()
        };
        let ignores_depth = min_rows_of_first >= step_rows;

        // The step's cost is for prefill alone, while its rows and outputs include those of decoding.
        let mut used = Load { cost: 0, ..decode };
        for index in prefilling {
            let budget = ChunkBudget { available: open_to_others.saturating_sub(used), min_rows: 0, ignores_depth };
            used.add(self.schedule_chunk(running, index, budget, resources));
        }
        // The first in rank comes last, so that it also gets what the others have left.
        let available = whole_step.saturating_sub(used);
        let budget = ChunkBudget { available, min_rows: min_rows_of_first, ignores_depth };
        self.schedule_chunk(running, first, budget, resources);
    }

    /// The indices of the prefilling sequences that may have a chunk in this step.
    ///
    /// While a short request runs, long prompts earn about as much credit in each step as decoding takes. They sit out
    /// until that pays for a chunk that is large enough to be efficient.
    fn choose_prefilling(&mut self, running: &[Sequence], decode: Load) -> Vec<usize> {
        let mut prefilling: Vec<usize> = (0..running.len()).filter(|&index| running[index].is_prefilling()).collect();
        let long_prompts = prefilling.iter().map(|&index| &running[index]).filter(|sequence| self.is_long(sequence));
        if let Some(deepest) = long_prompts.map(Sequence::computed_tokens).max()
            && running.iter().any(|sequence| sequence.pending_tokens() > 0 && !self.is_long(sequence))
        {
            let chunk_cost = (self.min_chunk_rows() * self.layout.row_cost(deepest)) as isize;
            let saved = self.long_prompt_credit.unwrap_or(0).min(chunk_cost);
            let credit = saved + (self.limits.interleaved_rows + decode.cost) as isize;
            self.long_prompt_credit = Some(credit);
            if credit < chunk_cost {
                prefilling.retain(|&index| !self.is_long(&running[index]));
            }
        } else {
            self.long_prompt_credit = None;
        }
        prefilling
    }

    /// Gives a prefilling sequence the largest chunk that its budget and the memory allow, and returns what it used.
    fn schedule_chunk(
        &mut self,
        running: &mut [Sequence],
        index: usize,
        budget: ChunkBudget,
        resources: &mut Resources,
    ) -> Load {
        let ChunkBudget { available, min_rows, ignores_depth } = budget;
        let sequence = &mut running[index];
        let start = sequence.computed_tokens();

        let credit = self.long_prompt_credit.filter(|_| self.is_long(sequence));
        let row_cost = if ignores_depth && credit.is_none() { 1 } else { self.layout.row_cost(start) };
        let max_cost = credit.map_or(available.cost, |credit| available.cost.min(credit.max(0) as usize));
        let max_rows = (max_cost / row_cost).max(min_rows).min(available.rows);

        let wanted = next_span(sequence, SpanSize { rows: max_rows, outputs: available.outputs });
        let end = resources.reserve_span(sequence, start + wanted.rows);
        let size = next_span(sequence, SpanSize { rows: end - start, outputs: available.outputs });
        if size.rows > 0 {
            self.spans.push(ScheduledSpan { index, size, rollback_slots: Vec::new() });
        }

        let cost = size.rows * row_cost;
        if let Some(credit) = credit {
            self.long_prompt_credit = Some(credit - cost as isize);
        }
        Load { rows: size.rows, outputs: size.outputs, cost }
    }

    /// The most rows in a step with prefill. A mixed step is smaller, but has at least a page of rows, and as many for
    /// prefill as for decoding.
    fn step_rows(&self, decode_rows: usize) -> usize {
        if decode_rows == 0 {
            return self.capacity.rows;
        }
        let mixed_rows = (self.capacity.rows / MIXED_STEP_DIVISOR).max(PAGE_TOKENS);
        mixed_rows.max((2 * decode_rows).next_power_of_two()).min(self.capacity.rows)
    }

    /// The fewest rows of prefill that are worth a step.
    fn min_chunk_rows(&self) -> usize {
        (STEPS_PER_CHUNK * self.limits.interleaved_rows).min(self.capacity.rows)
    }

    /// Whether the uncached part of a prompt is so much work that a wait for others adds little to it.
    fn is_long(&self, sequence: &Sequence) -> bool {
        let cached_tokens = sequence.cached_tokens.unwrap_or(0);
        let mean_row_cost = self.layout.row_cost(cached_tokens.midpoint(sequence.prompt_len));
        (sequence.prompt_len - cached_tokens) * mean_row_cost > LONG_PROMPT_STEPS * self.capacity.rows
    }

    /// About what the rest of a sequence's prefill costs.
    fn remaining_cost(&self, sequence: &Sequence) -> usize {
        let pending = sequence.pending_tokens();
        pending * self.layout.row_cost(sequence.computed_tokens() + pending / 2)
    }
}

/// A sequence's largest next span within `max`. A span also ends wherever a state checkpoint is due, but never within
/// an image that must stay whole.
fn next_span(sequence: &Sequence, max: SpanSize) -> SpanSize {
    let start = sequence.computed_tokens();
    let mut end = sequence.len().min(start + max.rows);
    for &checkpoint in &sequence.checkpoint_positions {
        if checkpoint > start {
            end = end.min(sequence.span_end_from(checkpoint));
        }
    }
    let first_output = sequence.first_output_position().map_or(usize::MAX, |position| position.max(start));
    end = end.min(first_output.saturating_add(max.outputs));
    if let Some(image) = sequence.image_in_the_way(end) {
        end = image.start.max(start);
    }
    SpanSize { rows: end - start, outputs: end.saturating_sub(first_output) }
}
