//! What the engine needs to know of a plan, and the room that follows from it.

use lowbeam_plan::{CacheMemory, Capacity, Index, PAGE_TOKENS, Plan};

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
    /// Sequences that run at one time.
    pub sequences: usize,
    /// Tokens in a step: the size of a chunk of prefill.
    pub rows: usize,
    /// Positions in the cache, over all sequences. By default, as many as they can use and the memory holds.
    pub cache_tokens: Option<usize>,
    /// The guesses in a step, if the model is recurrent: each needs a state of its own.
    pub saves: usize,
    /// The bytes for skills. By default, an eighth of the room for the cache.
    pub skill_bytes: Option<usize>,
}

impl Limits {
    pub const fn new(context: usize, sequences: usize, rows: usize) -> Self {
        Self { context, sequences, rows, cache_tokens: None, saves: 0, skill_bytes: None }
    }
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

    /// Room for every sequence to run and, if the model forgets, for as many snapshots and two more.
    pub fn capacity(&self, limits: Limits) -> Capacity {
        let Limits { sequences, cache_tokens, .. } = limits;
        let pages = cache_tokens.map(|tokens| tokens.div_ceil(PAGE_TOKENS)).filter(|_| self.full_attention);
        let context = pages.map_or(limits.context, |pages| limits.context.min(pages * PAGE_TOKENS));
        let rows = limits.rows.min(context.saturating_mul(sequences)).max(sequences);
        let (whole, states) = (context.div_ceil(PAGE_TOKENS), 2 * sequences + 2);
        // A run of positions may begin anywhere in a page.
        let pages_of = |positions: usize| positions.div_ceil(PAGE_TOKENS) + 1;
        let windowed = |window: usize| states * pages_of(window.min(context)) + pages_of(rows);
        Capacity {
            rows,
            outputs: (LOGITS_BYTES / size_of::<f32>() / self.logits).clamp(sequences, rows),
            context,
            pages: pages.unwrap_or(if self.full_attention { sequences * whole } else { 0 }),
            window_pages: self.window.map_or(0, windowed),
            slots: if self.recurrent { states + limits.saves } else { 0 },
        }
    }

    /// Lowers the limits to what the memory holds. What each sequence needs whatever its length gets up to half.
    pub fn fit(&self, limits: Limits, memory: CacheMemory) -> Limits {
        let room = memory.room.unwrap_or(usize::MAX);
        let with = |sequences| self.capacity(Limits { sequences, ..limits });
        let fixed = |sequences| with(sequences).window_pages * memory.window_page + with(sequences).slots * memory.slot;
        let fits = |&sequences: &usize| match (self.full_attention, limits.cache_tokens) {
            (true, _) => fixed(sequences) <= room / 2,
            (false, None) => fixed(sequences) <= room,
            (false, Some(tokens)) => with(sequences).window_pages * PAGE_TOKENS <= tokens,
        };
        let sequences = (1..=limits.sequences).rev().find(fits).unwrap_or(1);
        let pages = (room.saturating_sub(fixed(sequences)) / memory.page.max(1)).min(self.capacity(limits).pages);
        Limits { sequences, cache_tokens: limits.cache_tokens.or(Some(pages.max(1) * PAGE_TOKENS)), ..limits }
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
