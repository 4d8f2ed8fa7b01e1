//! What the engine needs to know of a plan, and the room that follows from it.

use lowbeam_plan::{Capacity, Index, PAGE_TOKENS, Plan};

/// The most bytes of logits that a step returns, unless its sequences need more for one row each.
const LOGITS_BYTES: usize = 32 << 20;

/// The kinds of state that a model keeps, and the sizes of its two ends.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub full_attention: bool,
    pub window: Option<usize>,
    pub recurrent: bool,
    /// Token ids are below this.
    pub vocabulary: usize,
    /// The logits in a row.
    pub logits: usize,
}

/// What the user asks room for.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Positions in a sequence.
    pub context: usize,
    /// Sequences that have a cache at one time.
    pub sequences: usize,
    /// Tokens in a step: the size of a chunk of prefill.
    pub rows: usize,
}

impl Layout {
    pub fn of(plan: &Plan) -> Self {
        Self {
            full_attention: plan.has_full_attention(),
            window: plan.window(),
            recurrent: plan.is_recurrent(),
            vocabulary: plan.table_rows(Index::Token).unwrap_or(plan.output_width()),
            logits: plan.output_width(),
        }
    }

    /// Room for every sequence to fill the context and keep a snapshot.
    pub fn capacity(&self, limits: Limits) -> Capacity {
        let Limits { context, sequences, .. } = limits;
        let rows = limits.rows.min(context.saturating_mul(sequences)).max(sequences);
        let whole = context.div_ceil(PAGE_TOKENS);
        // A run of positions may begin anywhere in a page.
        let pages_of = |positions: usize| (positions.div_ceil(PAGE_TOKENS) + 1).min(whole);
        let windowed = |window: usize| pages_of(window.min(context) + rows) + pages_of(window.min(context));
        Capacity {
            rows,
            outputs: (LOGITS_BYTES / size_of::<f32>() / self.logits).clamp(sequences, rows),
            context,
            pages: if self.full_attention { sequences * whole } else { 0 },
            window_pages: sequences * self.window.map_or(0, windowed),
            slots: if self.recurrent { 2 * sequences } else { 0 },
        }
    }

    /// Whether returning to an earlier position can need a snapshot.
    pub fn forgets(&self) -> bool {
        self.recurrent || self.window.is_some()
    }

    /// The first window page that a token at `position` reads.
    pub(crate) fn first_window_page(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
    }
}
