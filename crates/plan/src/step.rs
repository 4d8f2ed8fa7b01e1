//! One step's work: a ragged batch of rows. Prefill, decode and the verification of draft tokens are shapes of it.

use crate::{Images, RopePosition};
use std::ops::Range;

/// The positions in one page of the KV cache. Attention also splits its sums at pages, whatever the batch.
pub const PAGE_TOKENS: usize = 64;

/// In place of a token id, `SAMPLED | i` stands for the token that the step before samples for its output `i`.
pub const SAMPLED: u32 = 1 << 31;

/// A device writes this in place of a sampled token where the logits are not all finite.
pub const NO_SAMPLE: u32 = u32::MAX;

/// The most draft tokens that a span verifies. With the token before them they fill a GPU's bucket of 8 rows.
pub const MAX_DRAFT: usize = 7;

/// A batch of tokens from any number of sequences.
///
/// It consists of flat lists, so that a caller can refill it without allocating, and a device can take it in one copy.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The spans' tokens, one after another. A plan with no token embedding reads only their number.
    pub tokens: Vec<u32>,
    pub spans: Vec<Span>,
    /// The spans' block tables, and their lists of [saved states](Span::saved_states).
    pub pages: Vec<u32>,
    /// The rows whose logits are wanted, in ascending order.
    pub outputs: Vec<u32>,
    /// Recurrent states to copy before the step runs, as `(from, to)` slots. This saves and restores state checkpoints.
    /// The copies run in this order, so one may read what an earlier one wrote.
    pub state_copies: Vec<(u32, u32)>,
    /// This is empty, or has an entry for each output. Then the device samples tokens, and returns logits only on
    /// request. A token of the next step may be [`SAMPLED`].
    pub samples: Vec<SampleParams>,
    /// The tokens that the samples penalise, each with its count in the answer, which is 0 if only the prompt has it.
    pub penalized_tokens: Vec<(u32, u32)>,
    /// Whether it runs the plan's MTP head, and not the model.
    pub drafting: bool,
    /// The indices of the fused stages to run, if not all. Unless the range ends at [`Step::END`], the step is not
    /// over: it gets no ticket of its own, and the samples of the step before stay.
    pub part: Option<Range<usize>>,
}

/// How a device samples one token. It gives the token that the engine's sampler would with the same settings.
#[derive(Clone, Debug)]
pub struct SampleParams {
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// A random number in `[0, 1)`. The token is the one at which the cumulative probability, by id, passes it.
    pub uniform: f64,
    /// A range within [`Step::penalized_tokens`], which names no token twice.
    pub penalized_tokens: Range<usize>,
}

impl SampleParams {
    /// Takes the token with the greatest logit, with no penalties.
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 1,
        top_p: 1.0,
        min_p: 0.0,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        uniform: 0.0,
        penalized_tokens: 0..0,
    };
}

/// Consecutive tokens of one sequence. A sequence has at most one span in a step.
#[derive(Clone, Debug, Default)]
pub struct Span {
    pub rows: Range<usize>,
    /// The position of the first row. At 0, the recurrent state starts afresh.
    pub position: usize,
    /// The block table, as a range within [`Step::pages`]. Entry `i` is the page that holds the positions from
    /// `i · PAGE_TOKENS` on. It is empty if no layer has full attention.
    pub pages: Range<usize>,
    /// The block table of the sliding-window layers. Entries that lie wholly before the window are never read.
    pub window_pages: Range<usize>,
    /// The slot that holds the sequence's recurrent state.
    pub slot: u32,
    /// A range within [`Step::pages`]. It is empty, or has a slot for each row but the last, which gets a copy of the
    /// state after that row. The engine rolls back to one of them when a draft token is rejected.
    pub saved_states: Range<usize>,
    /// The executor's slot of the sequence's skill, or 0 for the base model. Spans of one skill are best put together.
    pub skill: u32,
    /// When drafting, this is the row of the step before whose hidden state the span's first row starts from. Its other
    /// rows take those that follow.
    pub mtp_hidden_row: usize,
    /// All of its sequence's images. Those before the span still decide its RoPE positions.
    pub images: Images,
}

/// Where some spans begin within their step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StepOffset {
    /// The number of tokens before them.
    pub rows: usize,
    /// The number of outputs before them.
    pub outputs: usize,
}

impl Span {
    /// The position after the last row.
    pub fn end(&self) -> usize {
        self.position + self.rows.len()
    }

    /// The position in its sequence of one of the step's rows.
    pub fn position_of(&self, row: usize) -> usize {
        self.position + row - self.rows.start
    }

    /// The RoPE position of one of the step's rows.
    pub fn rope_position_of(&self, row: usize) -> RopePosition {
        self.images.rope_position(self.position_of(row))
    }

    /// Whether any of its rows belongs to an image.
    pub fn has_image_rows(&self) -> bool {
        !self.images.within(self.position..self.end()).is_empty()
    }
}

impl Step {
    /// As the end of a range of stages, this lies past the last stage of any plan.
    pub const END: usize = usize::MAX;

    /// A part that runs no stage, and only copies recurrent states.
    pub fn of_copies(state_copies: Vec<(u32, u32)>) -> Self {
        Self { state_copies, part: Some(0..0), ..Self::default() }
    }

    /// Empties it, and keeps its memory.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.spans.clear();
        self.pages.clear();
        self.outputs.clear();
        self.state_copies.clear();
        self.samples.clear();
        self.penalized_tokens.clear();
        self.drafting = false;
        self.part = None;
    }

    /// The indices of the stages that it runs.
    pub fn stages(&self) -> Range<usize> {
        self.part.clone().unwrap_or(0..Self::END)
    }

    /// Whether it runs to the logits.
    pub fn ends(&self) -> bool {
        self.stages().end == Self::END
    }

    /// Adds a span, with logits for its last `outputs` tokens. `block_tables` has that of the full pages, and then
    /// that of the window pages.
    pub fn push(
        &mut self,
        tokens: &[u32],
        position: usize,
        block_tables: [&[u32]; 2],
        slot: u32,
        outputs: usize,
    ) -> &mut Span {
        let rows = append(&mut self.tokens, tokens);
        let pages = append(&mut self.pages, block_tables[0]);
        let window_pages = append(&mut self.pages, block_tables[1]);
        let first_output = rows.end - outputs.min(rows.len());
        self.outputs.extend((first_output..rows.end).map(|row| row as u32));
        self.spans.push(Span { rows, position, pages, window_pages, slot, ..Span::default() });
        self.spans.last_mut().expect("a span has just been added")
    }

    /// Gives the last span its [`saved_states`](Span::saved_states).
    pub fn save_states(&mut self, slots: &[u32]) {
        let range = append(&mut self.pages, slots);
        if let Some(span) = self.spans.last_mut() {
            span.saved_states = range;
        }
    }

    /// The slots that get the recurrent state after each of a span's rows but the last.
    pub fn saved_states(&self, span: &Span) -> &[u32] {
        &self.pages[span.saved_states.clone()]
    }

    /// The block table that a layer with or without a sliding window uses for a span.
    pub fn block_table(&self, span: &Span, windowed: bool) -> &[u32] {
        let range = if windowed { &span.window_pages } else { &span.pages };
        &self.pages[range.clone()]
    }

    /// The span that a row belongs to.
    pub fn span_of(&self, row: usize) -> &Span {
        &self.spans[self.spans.partition_point(|span| span.rows.end <= row)]
    }

    /// The position of each row.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(|span| span.position..span.end())
    }

    /// For each row, the RoPE position of the token that lies `lag` positions before it, or else of the first token.
    pub fn rope_positions(&self, lag: usize) -> impl Iterator<Item = RopePosition> {
        self.spans.iter().flat_map(move |span| {
            (span.position..span.end()).map(move |position| span.images.rope_position(position.saturating_sub(lag)))
        })
    }

    /// Groups neighbouring spans that can run one stage together. `replaces_stage` says whether the skill in a slot has
    /// its own version of that stage. Each group comes with that slot, or with 0 if it uses the base model's version.
    pub fn runs(&self, replaces_stage: impl Fn(u32) -> bool + Copy) -> impl Iterator<Item = (u32, Range<usize>)> {
        let version = move |span: &Span| if span.skill > 0 && replaces_stage(span.skill) { span.skill } else { 0 };
        let mut next_span = 0;
        self.spans.chunk_by(move |a, b| version(a) == version(b)).map(move |group| {
            let spans = next_span..next_span + group.len();
            next_span = spans.end;
            (version(&group[0]), spans)
        })
    }

    /// Makes some spans a step of their own, with no samples or state copies, and says where they begin in this one.
    pub fn slice(&self, spans: Range<usize>) -> (Step, StepOffset) {
        let first_row = self.spans[spans.start].rows.start;
        let end_row = self.spans[spans.end - 1].rows.end;
        let outputs_before = |row: usize| self.outputs.partition_point(|&output| (output as usize) < row);
        let outputs = outputs_before(first_row)..outputs_before(end_row);
        let offset = StepOffset { rows: first_row, outputs: outputs.start };
        let shifted =
            |span: &Span| Span { rows: span.rows.start - first_row..span.rows.end - first_row, ..span.clone() };
        let step = Step {
            tokens: self.tokens[first_row..end_row].to_vec(),
            spans: self.spans[spans].iter().map(shifted).collect(),
            pages: self.pages.clone(),
            outputs: self.outputs[outputs].iter().map(|row| row - first_row as u32).collect(),
            drafting: self.drafting,
            ..Step::default()
        };
        (step, offset)
    }

    /// Makes some rows a step of their own, with no outputs or state copies. They must not cut a span that saves
    /// states.
    pub fn rows(&self, rows: Range<usize>) -> Step {
        let mut spans = Vec::new();
        for span in &self.spans {
            let start = span.rows.start.max(rows.start);
            let end = span.rows.end.min(rows.end);
            if start < end {
                let position = span.position_of(start);
                spans.push(Span { rows: start - rows.start..end - rows.start, position, ..span.clone() });
            }
        }
        Step { tokens: self.tokens[rows].to_vec(), spans, pages: self.pages.clone(), ..Step::default() }
    }
}

/// Appends items to a list, and returns where they are.
fn append(list: &mut Vec<u32>, items: &[u32]) -> Range<usize> {
    let start = list.len();
    list.extend_from_slice(items);
    start..list.len()
}
