//! Block tables, which map a sequence's positions to pages of the KV cache.

use super::pool::{Pool, Pools};
use crate::scope::Origin;
use lowbeam_plan::{PAGE_TOKENS, Span, Step};

/// The first position of the page that holds `position`.
pub(crate) fn page_start(position: usize) -> usize {
    position / PAGE_TOKENS * PAGE_TOKENS
}

/// All that a model keeps after some tokens, for a running sequence or a cached prefix. It holds a reference to each
/// of its pages and to its state slot, so it must be [released](Self::release) and not merely dropped.
#[derive(Default)]
pub(crate) struct BlockTables {
    /// The number of tokens that have been computed. The tables may have further pages, reserved for later tokens.
    pub len: usize,
    /// The table of the full-attention layers. It is empty if the model has none.
    pub full: BlockTable,
    /// The table of the sliding-window layers. It is empty if the model has none.
    pub window: BlockTable,
    /// The slot of the recurrent state, if the model has one.
    pub state_slot: Option<u32>,
    pub origin: Origin,
}

impl BlockTables {
    /// Adds a span of `tokens` from `position` on to a step, with logits for the last `outputs` of them. The memory
    /// that the step uses for them must be reserved.
    pub fn push_span<'a>(&self, step: &'a mut Step, position: usize, tokens: &[u32], outputs: usize) -> &'a mut Span {
        step.push(tokens, position, self.tables_up_to(position + tokens.len()), self.slot_in_step(), outputs)
    }

    /// The entries for the positions before `end`, as a step takes them: the full-attention ones, and the window's.
    pub fn tables_up_to(&self, end: usize) -> [&[u32]; 2] {
        [self.full.entries_up_to(end), self.window.entries_up_to(end)]
    }

    /// The state slot that a span names. A model without recurrent state does not read it.
    pub fn slot_in_step(&self) -> u32 {
        self.state_slot.unwrap_or(0)
    }

    pub fn release(mut self, pools: &mut Pools) {
        self.full.truncate(0, &mut pools.pages);
        self.window.truncate(0, &mut pools.window_pages);
        if let Some(slot) = self.state_slot {
            pools.state_slots.release(slot);
        }
    }
}

/// Entry `i` is the page that holds the positions from `i · PAGE_TOKENS` on.
#[derive(Default)]
pub(crate) struct BlockTable {
    entries: Vec<u32>,
    /// The entries before this one are stale: the sliding window has passed them, and their pages have been released.
    first_live: usize,
}

impl BlockTable {
    /// The number of entries, stale ones included.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The position after the last one that has a page.
    pub fn covered_tokens(&self) -> usize {
        self.entries.len() * PAGE_TOKENS
    }

    pub fn first_live(&self) -> usize {
        self.first_live
    }

    /// The pages to which it holds a reference.
    pub fn live_pages(&self) -> &[u32] {
        &self.entries[self.first_live..]
    }

    /// The entries for the positions before `end`, or all if it has fewer.
    fn entries_up_to(&self, end: usize) -> &[u32] {
        &self.entries[..end.div_ceil(PAGE_TOKENS).min(self.entries.len())]
    }

    /// Appends a page, and takes over the caller's reference to it.
    pub fn push(&mut self, page: u32) {
        self.entries.push(page);
    }

    /// Releases the pages that the first `tokens` positions do not need, the last page first.
    pub fn truncate(&mut self, tokens: usize, pool: &mut Pool) {
        let kept = self.entries_up_to(tokens).len();
        for &page in self.entries[kept.max(self.first_live)..].iter().rev() {
            pool.release(page);
        }
        self.entries.truncate(kept);
        self.first_live = self.first_live.min(kept);
    }

    /// Releases the pages of the entries before `first_live`.
    pub fn release_before(&mut self, first_live: usize, pool: &mut Pool) {
        for &page in &self.entries[self.first_live..first_live] {
            pool.release(page);
        }
        self.first_live = first_live;
    }

    /// Makes a second table of the first `tokens` positions, with references of its own to the same pages.
    pub fn share(&self, tokens: usize, pool: &mut Pool) -> Self {
        let entries = self.entries_up_to(tokens).to_vec();
        let shared = Self { first_live: self.first_live.min(entries.len()), entries };
        for &page in shared.live_pages() {
            pool.retain(page);
        }
        shared
    }
}
