//! What the engine needs to know of a plan, and the room that follows from it.

use lowbeam_plan::{CacheMemory, Capacity, Index, Op, PAGE_TOKENS, Plan};

/// The most bytes of logits that a step returns, unless its sequences need more for one row each.
const LOGITS_BYTES: usize = 32 << 20;
/// The most prefixes that are kept: so many for each sequence, and at least so many. It bounds the search for one.
const PREFIXES_PER_SEQUENCE: usize = 8;
const LEAST_PREFIXES: usize = 64;
/// Checkpoints that come before a long context: one to start from, and one for the next turn.
const BASIC_CHECKPOINTS: usize = 2;
/// Attention does its multiply-adds at about half the rate of the products with weights.
const ATTENTION_SLOWNESS: usize = 2;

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
    /// The position at which a token's attention takes as long as all the rest of its work.
    pub attention_parity: usize,
}

/// What the user asks room for.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Positions in a sequence.
    pub context: usize,
    /// The part of the context that comes before all else when memory is short, further sequences included.
    pub least_context: usize,
    /// Sequences that run at one time.
    pub sequences: usize,
    /// Tokens in a step: the size of a chunk of prefill.
    pub rows: usize,
    /// The tokens of a prompt that take about as long as a step of decoding.
    pub interleaved_rows: usize,
    /// Positions in the cache, over all sequences. By default, as many as they can use and the memory holds.
    pub cache_tokens: Option<usize>,
    /// The guesses in a step, if the model is recurrent: each needs a state of its own.
    pub saves: usize,
    /// The states that the prefix cache may keep while all sequences run, if the model forgets.
    pub checkpoints: usize,
    /// The bytes for skills. By default, an eighth of the room for the cache.
    pub skill_bytes: Option<usize>,
}

impl Limits {
    pub const fn new(context: usize, sequences: usize, rows: usize) -> Self {
        let prefixes = PREFIXES_PER_SEQUENCE * sequences;
        Self {
            context,
            least_context: context,
            sequences,
            rows,
            interleaved_rows: rows,
            cache_tokens: None,
            saves: 0,
            checkpoints: if prefixes > LEAST_PREFIXES { prefixes } else { LEAST_PREFIXES },
            skill_bytes: None,
        }
    }

    pub(crate) fn max_prefixes(&self) -> usize {
        (PREFIXES_PER_SEQUENCE * self.sequences).max(LEAST_PREFIXES)
    }
}

/// Memory that is being shared out.
struct Budget(usize);

impl Budget {
    /// Takes up to `wanted` things of `cost` bytes each, for at most `most` bytes, and returns how many it got.
    fn take(&mut self, wanted: usize, cost: usize, most: usize) -> usize {
        let count = self.0.min(most).checked_div(cost).unwrap_or(wanted).min(wanted);
        self.0 -= count * cost;
        count
    }

    /// Takes what cannot be done without, even if it is not there.
    fn insist(&mut self, bytes: usize) {
        self.0 = self.0.saturating_sub(bytes);
    }
}

/// The pages that a run of positions may touch, since it may begin anywhere in a page.
fn pages_of_run(positions: usize) -> usize {
    positions.div_ceil(PAGE_TOKENS) + 1
}

impl Layout {
    pub fn of(plan: &Plan) -> Self {
        let products_per_position = |op: &Op| match op {
            Op::Attention { attention, .. } if attention.window.is_none() => 2 * attention.heads * attention.head_dim,
            _ => 0,
        };
        let attention: usize = plan.nodes().iter().map(|node| products_per_position(&node.op)).sum();
        let parity = plan.multiply_adds_per_token().checked_div(ATTENTION_SLOWNESS * attention);
        Self {
            full_attention: plan.has_full_attention(),
            window: plan.window(),
            recurrent: plan.is_recurrent(),
            vocabulary: plan.table_rows(Index::Token).unwrap_or(plan.output_width()),
            logits: plan.output_width(),
            // A tiny model's steps are all overhead, which small chunks would only multiply.
            attention_parity: parity.unwrap_or(usize::MAX).max(1024),
        }
    }

    /// Room for every sequence to run and, if the model forgets, for the checkpoints.
    pub fn capacity(&self, limits: Limits) -> Capacity {
        let Limits { sequences, cache_tokens, .. } = limits;
        let pages = cache_tokens.map(|tokens| tokens.div_ceil(PAGE_TOKENS)).filter(|_| self.full_attention);
        let context = pages.map_or(limits.context, |pages| limits.context.min(pages * PAGE_TOKENS));
        let rows = limits.rows.min(context.saturating_mul(sequences)).max(sequences);
        let states = sequences + limits.checkpoints;
        Capacity {
            rows,
            outputs: (LOGITS_BYTES / size_of::<f32>() / self.logits).clamp(sequences, rows),
            context,
            pages: pages.unwrap_or(if self.full_attention { sequences * context.div_ceil(PAGE_TOKENS) } else { 0 }),
            window_pages: self.window.map_or(0, |_| states * self.window_pages_per_state(context) + pages_of_run(rows)),
            slots: if self.recurrent { states + limits.saves } else { 0 },
        }
    }

    /// Lowers the limits to what the memory holds, which goes to these in turn:
    ///
    /// 1. one sequence with the least context;
    /// 2. the states of further sequences, and of two checkpoints, up to half of all;
    /// 3. one whole context;
    /// 4. the states of guesses, and room for skills;
    /// 5. further checkpoints, up to half of what is left, and further pages. Either gets what the other cannot use.
    pub fn fit(&self, asked: Limits, memory: CacheMemory) -> Limits {
        let Some(room) = memory.room else { return asked };
        let capacity = self.capacity(asked);
        let state_bytes = memory.slot + self.window_pages_per_state(capacity.context) * memory.window_page;
        let pages_of = |tokens: usize| tokens.min(capacity.context).div_ceil(PAGE_TOKENS).min(capacity.pages);
        let mut budget = Budget(room - asked.skill_bytes.unwrap_or(0).min(room - room / 8));

        budget.insist(state_bytes + pages_of_run(capacity.rows) * memory.window_page);
        let mut pages = match asked.cache_tokens {
            Some(_) => capacity.pages,
            None => budget.0.checked_div(memory.page).unwrap_or(usize::MAX).min(pages_of(asked.least_context)).max(1),
        };
        budget.insist(pages * memory.page);

        let mut further_states = asked.sequences - 1 + asked.checkpoints.min(BASIC_CHECKPOINTS);
        let mut most_states = usize::MAX;
        if let Some(tokens) = asked.cache_tokens.filter(|_| !self.full_attention && self.window.is_some()) {
            let window_pages = (tokens / PAGE_TOKENS).saturating_sub(pages_of_run(capacity.rows));
            most_states = (window_pages / self.window_pages_per_state(capacity.context)).max(1);
            further_states = further_states.min(most_states - 1);
        }
        let mut states =
            1 + budget.take(further_states, state_bytes, if self.full_attention { room / 2 } else { room });
        let sequences = states.min(asked.sequences);

        pages += budget.take(pages_of(asked.context).saturating_sub(pages), memory.page, room);
        let saves = budget.take(asked.saves, memory.slot, room);
        if asked.skill_bytes.is_none() {
            budget.insist(room / 8);
        }

        let missing_pages = capacity.pages.saturating_sub(pages);
        let for_checkpoints = (budget.0 / 2).max(budget.0.saturating_sub(missing_pages.saturating_mul(memory.page)));
        let missing_states = (sequences + asked.checkpoints).min(most_states).saturating_sub(states);
        states += budget.take(missing_states, state_bytes, for_checkpoints);
        pages += budget.take(missing_pages, memory.page, room);
        Limits { sequences, saves, checkpoints: states - sequences, cache_tokens: Some(pages * PAGE_TOKENS), ..asked }
    }

    /// Whether returning to an earlier position can need a checkpoint.
    pub fn forgets(&self) -> bool {
        self.recurrent || self.window.is_some()
    }

    /// What a token at this position costs, in tokens at the start of a sequence.
    pub(crate) fn row_cost(&self, position: usize) -> usize {
        1 + (2 * position / self.attention_parity).div_ceil(2)
    }

    /// The first window page that a token at `position` reads.
    pub(crate) fn first_window_page(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
    }

    fn window_pages_per_state(&self, context: usize) -> usize {
        self.window.map_or(0, |window| pages_of_run(window.min(context)))
    }
}
