//! The bounds of a step.

use crate::{Capacity, Index, MAX_DRAFT, PAGE_TOKENS, PICKED, Plan, Result, SKILL_SLOTS, Span, Step, ensure};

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
    /// The rows that the last step left for a draft head, if the plan has one.
    left: Option<usize>,
    /// Which slots have a skill.
    skills: Vec<bool>,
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
            left: plan.draft_head().map(|_| 0),
            skills: (0..=SKILL_SLOTS).map(|slot| slot == 0).collect(),
        }
    }

    /// For a device that picks tokens.
    pub fn with_picks(self) -> Self {
        Self { picked: Some(0), ..self }
    }

    /// Notes whether a slot has a skill, and returns its index.
    pub fn set_skill(&mut self, slot: u32, filled: bool) -> Result<usize> {
        ensure!((1..=SKILL_SLOTS).contains(&(slot as usize)), "there is no slot {slot} for a skill");
        self.skills[slot as usize] = filled;
        Ok(slot as usize)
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
            let saves = step.pages.get(span.saves.clone()).map_or(usize::MAX, <[u32]>::len);
            ensure!(
                saves <= MAX_DRAFT && [0, span.rows.len() - 1].contains(&saves),
                "a span must save the state after each of at most {MAX_DRAFT} rows before its last, or none"
            );
            for &slot in step.saves(span).iter().chain([&span.slot]).filter(|_| self.recurrent) {
                ensure!((slot as usize) < capacity.slots, "state slot {slot} does not exist");
                self.written.push((2, slot));
            }
            ensure!(self.skills.get(span.skill as usize) == Some(&true), "slot {} has no skill", span.skill);
            let recalled = span.recalls.saturating_add(span.rows.len()) <= self.left.unwrap_or(0) && span.skill == 0;
            ensure!(recalled || !step.drafting, "a draft must recall rows of the step before, and have no skill");
        }
        ensure!(next == rows, "a step's spans must cover its rows in order");
        self.written.sort_unstable();
        ensure!(self.written.is_sorted_by(|a, b| a < b), "a step writes one page or state slot twice");
        if step.ends() {
            self.picked = self.picked.map(|_| step.picks.len());
            self.left = self.left.map(|_| if step.drafting { step.outputs.len() } else { rows });
        }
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
