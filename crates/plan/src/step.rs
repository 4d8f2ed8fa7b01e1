//! One step's work: a ragged batch of rows. Decoding and prefill are only different shapes of it.

use crate::{Capacity, Index, Plan, Result, ensure};
use std::ops::Range;

/// Positions in one page of the key/value cache. Attention also splits its sums here, whatever the batch.
pub const PAGE_TOKENS: usize = 64;

/// In place of a token, `PICKED | i` is the one that the step before picks for its output `i`.
pub const PICKED: u32 = 1 << 31;

/// What is picked from logits that are not all finite.
pub const NO_PICK: u32 = u32::MAX;

/// Flat lists, so that a caller can refill one step without allocating and a device can take it in one copy.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The spans' tokens, one after another.
    pub tokens: Vec<u32>,
    pub spans: Vec<Span>,
    /// The spans' page tables.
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
    }

    /// Adds a span, with logits for its last `outputs` tokens.
    pub fn push(&mut self, tokens: &[u32], position: usize, tables: [&[u32]; 2], slot: u32, outputs: usize) {
        let append = |list: &mut Vec<u32>, items: &[u32]| {
            list.extend_from_slice(items);
            list.len() - items.len()..list.len()
        };
        let rows = append(&mut self.tokens, tokens);
        let [pages, window_pages] = tables.map(|table| append(&mut self.pages, table));
        self.outputs.extend((rows.end - outputs.min(rows.len())..rows.end).map(|row| row as u32));
        self.spans.push(Span { rows, position, pages, window_pages, slot });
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

/// What every step of a compiled plan must keep to. Back ends check it first, and may then index without checks.
#[derive(Debug)]
pub struct StepCheck {
    capacity: Capacity,
    vocabulary: usize,
    positions: usize,
    full: bool,
    window: Option<usize>,
    recurrent: bool,
    written: Vec<(u8, u32)>,
    /// The picks of the last step, if the device makes any.
    picked: Option<usize>,
}

impl StepCheck {
    pub fn new(plan: &Plan, capacity: Capacity) -> Self {
        Self {
            capacity,
            vocabulary: plan.table_rows(Index::Token).unwrap_or(usize::MAX),
            positions: plan.table_rows(Index::Position).unwrap_or(usize::MAX).min(capacity.context),
            full: plan.has_full_attention(),
            window: plan.window(),
            recurrent: plan.is_recurrent(),
            written: Vec::new(),
            picked: None,
        }
    }

    /// For a device that picks tokens.
    pub fn with_picks(self) -> Self {
        Self { picked: Some(0), ..self }
    }

    pub fn check(&mut self, step: &Step) -> Result<()> {
        let Self { capacity, vocabulary, positions, .. } = *self;
        let rows = step.tokens.len();
        let fits = rows <= capacity.rows && step.outputs.len() <= capacity.outputs;
        ensure!(fits, "a step of {rows} rows and {} outputs exceeds {capacity:?}", step.outputs.len());
        for &token in &step.tokens {
            let picked = token >= PICKED && ((token - PICKED) as usize) < self.picked.unwrap_or(0);
            ensure!(
                picked || (token as usize) < vocabulary,
                "token id {token} is outside the vocabulary of {vocabulary}"
            );
        }
        let ordered = step.outputs.is_sorted_by(|a, b| a < b) && step.outputs.iter().all(|&row| (row as usize) < rows);
        ensure!(ordered, "a step's outputs must be its own rows, ascending");
        let complete = step.picks.len() == step.outputs.len()
            && step.picks.iter().all(|pick| step.seen.get(pick.seen.clone()).is_some());
        ensure!(
            step.picks.is_empty() || (complete && self.picked.is_some()),
            "a step has picks that its device cannot make"
        );
        let slots = step.state_copies.iter().all(|&(from, to)| (from.max(to) as usize) < capacity.slots && from != to);
        ensure!(slots, "a state copy needs two different slots below {}", capacity.slots);

        self.written.clear();
        let mut next = 0;
        for span in &step.spans {
            ensure!(span.rows.start == next && !span.rows.is_empty(), "a step's spans must cover its rows in order");
            next = span.rows.end;
            let fits = span.position < positions && span.rows.len() <= positions - span.position;
            ensure!(fits, "a sequence is longer than the context of {positions} tokens");
            if self.full {
                self.check_table(step, span, None)?;
            }
            if self.window.is_some() {
                self.check_table(step, span, self.window)?;
            }
            if self.recurrent {
                ensure!((span.slot as usize) < capacity.slots, "state slot {} does not exist", span.slot);
                self.written.push((2, span.slot));
            }
        }
        ensure!(next == rows, "a step's spans must cover its rows in order");
        self.written.sort_unstable();
        ensure!(self.written.is_sorted_by(|a, b| a < b), "a step writes one page or state slot twice");
        self.picked = self.picked.map(|_| step.picks.len());
        Ok(())
    }

    fn check_table(&mut self, step: &Step, span: &Span, window: Option<usize>) -> Result<()> {
        let (range, count, first) = match window {
            None => (&span.pages, self.capacity.pages, 0),
            Some(window) => {
                (&span.window_pages, self.capacity.window_pages, (span.position + 1).saturating_sub(window))
            }
        };
        let table = step.pages.get(range.clone()).unwrap_or_default();
        let end = span.end().div_ceil(PAGE_TOKENS);
        let valid = end <= table.len() && table[first / PAGE_TOKENS..end].iter().all(|&page| (page as usize) < count);
        ensure!(valid, "a page table does not cover its sequence with pages below {count}");
        self.written
            .extend(table[span.position / PAGE_TOKENS..end].iter().map(|&page| (window.is_some().into(), page)));
        Ok(())
    }
}
