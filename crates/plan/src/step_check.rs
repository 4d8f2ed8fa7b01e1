//! Validates each step against the plan and the capacity that an executor was compiled for.

use crate::{
    CacheKind, Capacity, Index, MAX_DRAFT, PAGE_TOKENS, Plan, Result, SAMPLED, SKILL_SLOTS, Span, Step, ensure,
};

/// What every step of a compiled plan must keep to. Back ends check it first, and may then index without checks.
#[derive(Debug)]
pub struct StepCheck {
    capacity: Capacity,
    vocabulary: usize,
    max_positions: usize,
    has_full_attention: bool,
    window: Option<usize>,
    is_recurrent: bool,
    is_bidirectional: bool,
    image_width: usize,
    needs_whole_images: bool,
    /// For each slot, whether it holds a skill. Slot 0 is the base model.
    filled_skill_slots: Vec<bool>,
    /// How many tokens the last step sampled, if the device samples at all.
    last_sample_count: Option<usize>,
    /// How many hidden states the last step left for the MTP head, if the plan has one.
    last_hidden_rows: Option<usize>,
    /// The pages and slots that the present step writes. It is a field only so that its memory is reused.
    written: Vec<(CacheKind, u32)>,
}

impl StepCheck {
    pub fn new(plan: &Plan, capacity: Capacity) -> Self {
        Self {
            capacity,
            vocabulary: plan.table_rows(Index::Token).unwrap_or(usize::MAX),
            max_positions: plan.table_rows(Index::Position).unwrap_or(usize::MAX).min(capacity.context),
            has_full_attention: plan.has_full_attention(),
            window: plan.window(),
            is_recurrent: plan.is_recurrent(),
            is_bidirectional: plan.is_bidirectional(),
            image_width: plan.image_width(),
            needs_whole_images: plan.needs_whole_images(),
            filled_skill_slots: (0..=SKILL_SLOTS).map(|slot| slot == 0).collect(),
            last_sample_count: None,
            last_hidden_rows: plan.mtp_head().map(|_| 0),
            written: Vec::new(),
        }
    }

    /// Allows steps with [samples](Step::samples), for a device that can draw them.
    pub fn with_sampling(self) -> Self {
        Self { last_sample_count: Some(0), ..self }
    }

    /// Notes whether a slot holds a skill, and returns the slot as an index.
    pub fn set_skill(&mut self, slot: u32, filled: bool) -> Result<usize> {
        let index = slot as usize;
        ensure!((1..=SKILL_SLOTS).contains(&index), "there is no slot {slot} for a skill");
        self.filled_skill_slots[index] = filled;
        Ok(index)
    }

    /// Checks a step that is about to run, and notes what it leaves for the next one.
    pub fn check(&mut self, step: &Step) -> Result<()> {
        self.check_lists(step)?;

        self.written.clear();
        let mut next_row = 0;
        for span in &step.spans {
            let follows = span.rows.start == next_row && !span.rows.is_empty();
            ensure!(follows, "a step's spans must cover its rows in order");
            next_row = span.rows.end;
            self.check_span(step, span)?;
        }
        ensure!(next_row == step.tokens.len(), "a step's spans must cover its rows in order");
        self.written.sort_unstable_by_key(|&(kind, number)| (kind as usize, number));
        ensure!(self.written.is_sorted_by(|a, b| a != b), "a step writes one page or state slot twice");

        if step.ends() {
            if let Some(count) = &mut self.last_sample_count {
                *count = step.samples.len();
            }
            if let Some(rows) = &mut self.last_hidden_rows {
                *rows = if step.drafting { step.outputs.len() } else { step.tokens.len() };
            }
        }
        Ok(())
    }

    /// Checks the tokens, the outputs, the samples and the state copies.
    fn check_lists(&self, step: &Step) -> Result<()> {
        let Self { capacity, vocabulary, .. } = *self;
        let rows = step.tokens.len();
        let outputs = step.outputs.len();
        let fits = rows <= capacity.rows && outputs <= capacity.outputs;
        ensure!(fits, "a step of {rows} rows and {outputs} outputs exceeds {capacity:?}");

        for &token in &step.tokens {
            let is_sampled = token >= SAMPLED && ((token - SAMPLED) as usize) < self.last_sample_count.unwrap_or(0);
            let is_known = (token as usize) < vocabulary;
            ensure!(is_sampled || is_known, "token id {token} is outside the vocabulary of {vocabulary}");
        }

        let is_ascending = step.outputs.is_sorted_by(|a, b| a < b);
        let are_rows = step.outputs.iter().all(|&row| (row as usize) < rows);
        ensure!(is_ascending && are_rows, "a step's outputs must be its own rows, ascending");

        if !step.samples.is_empty() {
            let penalties_exist =
                step.samples.iter().all(|sample| step.penalized_tokens.get(sample.penalized_tokens.clone()).is_some());
            let can_sample = self.last_sample_count.is_some() && step.samples.len() == outputs && penalties_exist;
            ensure!(can_sample, "a step has samples that its device cannot draw");
        }

        for &(from, to) in &step.state_copies {
            let is_valid = from != to && (from.max(to) as usize) < capacity.slots;
            ensure!(is_valid, "a state copy needs two different slots below {}", capacity.slots);
        }
        Ok(())
    }

    fn check_span(&mut self, step: &Step, span: &Span) -> Result<()> {
        let max_positions = self.max_positions;
        let fits = span.position < max_positions && span.rows.len() <= max_positions - span.position;
        ensure!(fits, "a sequence is longer than the context of {max_positions} tokens");
        ensure!(span.position == 0 || !self.is_bidirectional, "an encoder must get each sequence whole, in one step");
        self.check_images(span)?;
        if self.has_full_attention {
            self.check_block_table(step, span, None)?;
        }
        if self.window.is_some() {
            self.check_block_table(step, span, self.window)?;
        }

        let saves_all_or_none = step
            .pages
            .get(span.saved_states.clone())
            .is_some_and(|slots| slots.is_empty() || (slots.len() == span.rows.len() - 1 && slots.len() <= MAX_DRAFT));
        ensure!(
            saves_all_or_none,
            "a span must save the state after each of at most {MAX_DRAFT} rows before its last, or none"
        );
        if self.is_recurrent {
            for &slot in step.saved_states(span).iter().chain([&span.slot]) {
                ensure!((slot as usize) < self.capacity.slots, "state slot {slot} does not exist");
                self.written.push((CacheKind::Slot, slot));
            }
        }

        let has_skill = self.filled_skill_slots.get(span.skill as usize) == Some(&true);
        ensure!(has_skill, "slot {} has no skill", span.skill);
        if step.drafting {
            let hidden_end = span.mtp_hidden_row.saturating_add(span.rows.len());
            let has_hidden = hidden_end <= self.last_hidden_rows.unwrap_or(0);
            ensure!(
                has_hidden && span.skill == 0,
                "a draft must start from rows of the step before, and have no skill"
            );
        }
        Ok(())
    }

    fn check_images(&self, span: &Span) -> Result<()> {
        let width = self.image_width;
        for image in span.images.within(span.position..span.end()) {
            let fits = image.embedding.features.len() == image.positions.len() * width;
            ensure!(fits, "an image must have the model's {width} features for each token");
        }
        let cuts_image = self.needs_whole_images && span.images.cut_at(span.end()).is_some();
        ensure!(!cuts_image, "this model attends both ways within an image, so a span cannot end there");
        Ok(())
    }

    /// Checks the block table of the layers with this sliding window, or with none.
    fn check_block_table(&mut self, step: &Step, span: &Span, window: Option<usize>) -> Result<()> {
        let (kind, range, page_count) = match window {
            None => (CacheKind::Page, &span.pages, self.capacity.pages),
            Some(_) => (CacheKind::WindowPage, &span.window_pages, self.capacity.window_pages),
        };
        let table = step.pages.get(range.clone()).unwrap_or_default();
        let first_visible = window.map_or(0, |window| (span.position + 1).saturating_sub(window));
        let end = span.end().div_ceil(PAGE_TOKENS);
        let read_pages = table.get(first_visible / PAGE_TOKENS..end);
        let is_valid = read_pages.is_some_and(|pages| pages.iter().all(|&page| (page as usize) < page_count));
        ensure!(is_valid, "a block table does not cover its sequence with pages below {page_count}");
        let written_pages = &table[span.position / PAGE_TOKENS..end];
        self.written.extend(written_pages.iter().map(|&page| (kind, page)));
        Ok(())
    }
}
