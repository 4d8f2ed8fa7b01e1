//! Shares out the device's free memory among the context, further sequences, drafts, skills and state checkpoints.

use crate::layout::{Layout, Limits, SKILL_ROOM_DIVISOR, max_pages_touched};
use lowbeam_plan::{CacheMemory, Capacity, PAGE_TOKENS};

/// The checkpoints that come before a long context: one to start from, and one for the next turn.
const BASIC_CHECKPOINTS: usize = 2;
/// However much the user sets aside for skills, the KV cache keeps the room divided by this.
const MIN_CACHE_ROOM_DIVISOR: usize = 8;

/// The memory that has not been shared out yet.
struct MemoryBudget {
    bytes: usize,
}

impl MemoryBudget {
    /// Takes up to `wanted` items of `item_bytes` each, and returns how many it got.
    fn take(&mut self, wanted: usize, item_bytes: usize) -> usize {
        self.take_within(self.bytes, wanted, item_bytes)
    }

    /// Like [`take`](Self::take), but spends at most `max_bytes`.
    fn take_within(&mut self, max_bytes: usize, wanted: usize, item_bytes: usize) -> usize {
        let affordable = self.bytes.min(max_bytes).checked_div(item_bytes).unwrap_or(wanted);
        let count = affordable.min(wanted);
        self.bytes -= count * item_bytes;
        count
    }

    /// Takes what cannot be done without, even if it is not there.
    fn require(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_sub(bytes);
    }
}

impl Layout {
    /// Lowers the limits to what the memory holds. A *state* is what a sequence or a checkpoint has beside its
    /// full-attention pages: its window pages and its recurrent state. The memory goes to these in turn:
    ///
    /// 1. one sequence with the least context;
    /// 2. the states of further sequences, and of two checkpoints, up to half of all;
    /// 3. one whole context;
    /// 4. the rollback slots of draft tokens, and room for skills;
    /// 5. further checkpoints, up to half of what is left, and further pages. Either gets what the other cannot use.
    pub fn fit(&self, asked: Limits, memory: CacheMemory) -> Limits {
        let Some(room) = memory.room else { return asked };
        let capacity = self.capacity(asked);
        let state_bytes = memory.slot + self.window_pages_per_state(capacity.context) * memory.window_page;
        let max_states = self.max_states(asked, capacity);
        let pages_for = |tokens: usize| tokens.min(capacity.context).div_ceil(PAGE_TOKENS).min(capacity.pages);

        // Room that the user has set aside for skills comes before all else.
        let set_aside = asked.skill_bytes.unwrap_or(0).min(room - room / MIN_CACHE_ROOM_DIVISOR);
        let mut budget = MemoryBudget { bytes: room - set_aside };

        // 1. One sequence with the least context, or with the size of KV cache that the user has set.
        budget.require(state_bytes + max_pages_touched(capacity.rows) * memory.window_page);
        let mut pages = if asked.cache_tokens.is_some() {
            capacity.pages
        } else {
            let wanted = pages_for(asked.least_context);
            budget.bytes.checked_div(memory.page).unwrap_or(wanted).min(wanted).max(1)
        };
        budget.require(pages * memory.page);

        // 2. Further sequences, and the basic checkpoints.
        let basic_states = (asked.sequences + asked.checkpoints.min(BASIC_CHECKPOINTS)).min(max_states);
        let for_states = if self.full_attention { room / 2 } else { room };
        let mut states = 1 + budget.take_within(for_states, basic_states - 1, state_bytes);
        let sequences = states.min(asked.sequences);

        // 3. One whole context.
        pages += budget.take(pages_for(asked.context).saturating_sub(pages), memory.page);

        // 4. Rollback slots, and the default room for skills.
        let rollback_slots = budget.take(asked.saves, memory.slot);
        if asked.skill_bytes.is_none() {
            budget.require(room / SKILL_ROOM_DIVISOR);
        }

        // 5. Further checkpoints and further pages.
        let missing_pages = capacity.pages.saturating_sub(pages);
        let missing_states = (sequences + asked.checkpoints).min(max_states).saturating_sub(states);
        let not_needed_for_pages = budget.bytes.saturating_sub(missing_pages.saturating_mul(memory.page));
        let for_checkpoints = not_needed_for_pages.max(budget.bytes / 2);
        states += budget.take_within(for_checkpoints, missing_states, state_bytes);
        pages += budget.take(missing_pages, memory.page);

        Limits {
            sequences,
            saves: rollback_slots,
            checkpoints: states - sequences,
            cache_tokens: Some(pages * PAGE_TOKENS),
            ..asked
        }
    }

    /// The most states that there may be. If all attention has a sliding window, the size of KV cache that the user has
    /// set bounds them too.
    fn max_states(&self, asked: Limits, capacity: Capacity) -> usize {
        match asked.cache_tokens {
            Some(tokens) if !self.full_attention && self.window.is_some() => {
                let window_pages = (tokens / PAGE_TOKENS).saturating_sub(max_pages_touched(capacity.rows));
                (window_pages / self.window_pages_per_state(capacity.context)).max(1)
            }
            _ => asked.sequences + asked.checkpoints,
        }
    }
}
