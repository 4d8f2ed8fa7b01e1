//! One step's work: a ragged batch of rows. Decoding and prefill are only different shapes of it.

use std::ops::Range;

/// Positions in one page of the key/value cache. Attention also splits its sums here, whatever the batch.
pub const PAGE_TOKENS: usize = 64;

/// In place of a token, `PICKED | i` is the one that the step before picks for its output `i`.
pub const PICKED: u32 = 1 << 31;

/// What is picked from logits that are not all finite.
pub const NO_PICK: u32 = u32::MAX;

/// The most guessed tokens that a span verifies. With the token before them they fill a bucket of a GPU.
pub const MAX_DRAFT: usize = 7;

/// Flat lists, so that a caller can refill one step without allocating and a device can take it in one copy.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The spans' tokens, one after another.
    pub tokens: Vec<u32>,
    pub spans: Vec<Span>,
    /// The spans' page tables, and their lists of slots.
    pub pages: Vec<u32>,
    /// The rows whose logits are wanted, ascending.
    pub outputs: Vec<u32>,
    /// Recurrent states to copy before the step runs, as (from, to) slots: snapshots and their return. Any number
    /// may come, and they run in this order, so one may read what an earlier one wrote.
    pub state_copies: Vec<(u32, u32)>,
    /// None, or one for each output: the device then returns tokens, and logits only on request. Spans may have
    /// any length and no output, and any token may be [`PICKED`] if the step just before has that pick.
    pub picks: Vec<Pick>,
    /// The picks' penalised tokens, each with its count in the answer (0 if it is only in the prompt).
    pub seen: Vec<(u32, u32)>,
    /// Whether it runs the plan's draft head, and not the model.
    pub drafting: bool,
    /// The fused stages to run, if not all. Unless the range ends at `usize::MAX`, the step is not over: it gets no ticket
    /// of its own, and the picks of the step before stay.
    pub part: Option<Range<usize>>,
}

/// How a device picks a token: as the engine's sampler would, with the same settings.
#[derive(Clone, Debug)]
pub struct Pick {
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// The draw, in `[0, 1)`: the token is that at which the running sum of probabilities, by id, passes it.
    pub point: f64,
    /// Within [`Step::seen`], with no token twice.
    pub seen: Range<usize>,
}

/// Consecutive tokens of one sequence. A sequence has at most one span in a step.
#[derive(Clone, Debug, Default)]
pub struct Span {
    pub rows: Range<usize>,
    /// The position of the first row. At 0 the recurrent state starts afresh.
    pub position: usize,
    /// Within [`Step::pages`]: entry `i` is the full page of positions from `i · PAGE_TOKENS`. Empty if unused.
    pub pages: Range<usize>,
    /// Likewise for window pages, which are numbered apart. Entries wholly before the window are never read.
    pub window_pages: Range<usize>,
    /// Where the sequence keeps its recurrent state.
    pub slot: u32,
    /// Within [`Step::pages`]: none, or for each row but the last, a slot that also gets the state after that row.
    pub saves: Range<usize>,
    /// The executor's slot of its skill, or 0. Spans of one skill are best put together.
    pub skill: u32,
    /// When drafting: the row of the step before that its first row recalls. The others recall those that follow.
    pub recalls: usize,
}

impl Span {
    /// The position after the last row.
    pub fn end(&self) -> usize {
        self.position + self.rows.len()
    }

    pub fn position_of(&self, row: usize) -> usize {
        self.position + row - self.rows.start
    }
}

impl Step {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.spans.clear();
        self.pages.clear();
        self.outputs.clear();
        self.state_copies.clear();
        self.picks.clear();
        self.seen.clear();
        (self.drafting, self.part) = (false, None);
    }

    /// A part that only copies states.
    pub fn of_copies(state_copies: Vec<(u32, u32)>) -> Self {
        Self { state_copies, part: Some(0..0), ..Self::default() }
    }

    pub fn stages(&self) -> Range<usize> {
        self.part.clone().unwrap_or(0..usize::MAX)
    }

    /// Whether it runs to the logits.
    pub fn ends(&self) -> bool {
        self.stages().end == usize::MAX
    }

    /// Adds a span, with logits for its last `outputs` tokens.
    pub fn push(
        &mut self,
        tokens: &[u32],
        position: usize,
        tables: [&[u32]; 2],
        slot: u32,
        outputs: usize,
    ) -> &mut Span {
        let append = |list: &mut Vec<u32>, items: &[u32]| {
            list.extend_from_slice(items);
            list.len() - items.len()..list.len()
        };
        let rows = append(&mut self.tokens, tokens);
        let [pages, window_pages] = tables.map(|table| append(&mut self.pages, table));
        self.outputs.extend((rows.end - outputs.min(rows.len())..rows.end).map(|row| row as u32));
        self.spans.push(Span { rows, position, pages, window_pages, slot, ..Span::default() });
        self.spans.last_mut().expect("just pushed")
    }

    /// Gives the last span its [`saves`](Span::saves).
    pub fn save_states(&mut self, slots: &[u32]) {
        self.spans
            .last_mut()
            .into_iter()
            .for_each(|span| span.saves = self.pages.len()..self.pages.len() + slots.len());
        self.pages.extend_from_slice(slots);
    }

    pub fn saves(&self, span: &Span) -> &[u32] {
        &self.pages[span.saves.clone()]
    }

    /// The runs of spans that can share a stage, each with the skill whose own stage it needs, or 0.
    pub fn runs(&self, has_own: impl Fn(u32) -> bool + Copy) -> impl Iterator<Item = (u32, Range<usize>)> {
        let own = move |span: &Span| if span.skill > 0 && has_own(span.skill) { span.skill } else { 0 };
        self.spans.chunk_by(move |a, b| own(a) == own(b)).scan(0, move |end, run| {
            *end += run.len();
            Some((own(&run[0]), *end - run.len()..*end))
        })
    }

    /// Some spans as a step of their own, with no picks or copies; and its first row and first output in this one.
    pub fn slice(&self, spans: Range<usize>) -> (Step, [usize; 2]) {
        let rows = self.spans[spans.start].rows.start..self.spans[spans.end - 1].rows.end;
        let [first, end] = [rows.start, rows.end].map(|row| self.outputs.partition_point(|&own| (own as usize) < row));
        let moved =
            |span: &Span| Span { rows: span.rows.start - rows.start..span.rows.end - rows.start, ..span.clone() };
        let step = Step {
            tokens: self.tokens[rows.clone()].to_vec(),
            spans: self.spans[spans].iter().map(moved).collect(),
            pages: self.pages.clone(),
            outputs: self.outputs[first..end].iter().map(|row| row - rows.start as u32).collect(),
            drafting: self.drafting,
            ..Step::default()
        };
        (step, [rows.start, first])
    }

    /// Some rows as a step of their own, with no outputs or copies. They must not cut a span that saves states.
    pub fn rows(&self, rows: Range<usize>) -> Step {
        let cut = |span: &Span| {
            let own = span.rows.start.max(rows.start)..span.rows.end.min(rows.end);
            let (start, end) = (own.start - rows.start, own.end.saturating_sub(rows.start));
            (start < end).then(|| Span { rows: start..end, position: span.position_of(own.start), ..span.clone() })
        };
        let spans = self.spans.iter().filter_map(cut).collect();
        Step { tokens: self.tokens[rows].to_vec(), spans, pages: self.pages.clone(), ..Step::default() }
    }

    pub fn span_of(&self, row: usize) -> &Span {
        &self.spans[self.spans.partition_point(|span| span.rows.end <= row)]
    }

    /// The page table that a layer with or without a sliding window uses for a span.
    pub fn table(&self, span: &Span, windowed: bool) -> &[u32] {
        &self.pages[if windowed { span.window_pages.clone() } else { span.pages.clone() }]
    }

    /// Each row's position.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(|span| span.position..span.end())
    }
}
