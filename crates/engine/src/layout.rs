//! What the engine needs to know of a plan, the limits that the user sets, and the capacity that follows from both.

use lowbeam_plan::{CacheMemory, Capacity, Index, Op, PAGE_TOKENS, Plan};

/// The most bytes of logits that a step returns, unless its sequences need more for one row each.
const MAX_LOGITS_BYTES: usize = 32 << 20;
/// The prefix cache has this many entries for each sequence slot, which bounds the time of a search.
const PREFIXES_PER_SEQUENCE: usize = 8;
/// The prefix cache has this many entries however few sequence slots there are.
const MIN_PREFIXES: usize = 64;
/// Attention does its multiply-adds at about half the rate of the matmuls with weights.
const ATTENTION_SLOWNESS: usize = 2;
/// A tiny model's steps are all overhead, which small chunks of prefill would only multiply. So its attention counts as
/// cheap up to this position.
const MIN_ATTENTION_PARITY: usize = 1024;
/// By default, skills get the room for the KV cache divided by this.
pub(crate) const SKILL_ROOM_DIVISOR: usize = 8;

/// The kinds of state that a model keeps, and the sizes of its input and output.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Whether any layer attends to all earlier positions.
    pub full_attention: bool,
    /// The number of positions in the sliding window, if any layer has one.
    pub window: Option<usize>,
    /// Whether any layer has a recurrent state, as linear attention and convolutions do.
    pub recurrent: bool,
    /// Token ids are below this.
    pub vocabulary: usize,
    /// The number of logits in a row.
    pub logits: usize,
    /// The position at which a token's attention takes as long as all the rest of its work.
    pub attention_parity: usize,
    /// The number of features for each token of an image. It is 0 if the model takes no images.
    pub image_width: usize,
    /// Whether an image's tokens see each other, so that no span may end within one.
    pub needs_whole_images: bool,
}

/// What the user asks room for.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most positions in a sequence.
    pub context: usize,
    /// The part of the context that comes before all else when memory is short, further sequences included.
    pub least_context: usize,
    /// The number of sequence slots: the most sequences that run at once.
    pub sequences: usize,
    /// The most tokens in a step, which is the largest chunk of prefill.
    pub rows: usize,
    /// The number of prompt tokens whose prefill takes about as long as a decode step.
    pub interleaved_rows: usize,
    /// The positions in the KV cache, over all sequences. By default, as many as they can use and the memory holds.
    pub cache_tokens: Option<usize>,
    /// The number of rollback slots. A recurrent model needs one for each draft token in a step.
    pub saves: usize,
    /// The number of state checkpoints that the prefix cache may keep while all sequences run, if the model needs them.
    pub checkpoints: usize,
    /// The bytes for skills. By default, an eighth of the room for the KV cache.
    pub skill_bytes: Option<usize>,
}

impl Limits {
    pub const fn new(context: usize, sequences: usize, rows: usize) -> Self {
        Self {
            context,
            least_context: context,
            sequences,
            rows,
            interleaved_rows: rows,
            cache_tokens: None,
            saves: 0,
            checkpoints: max_prefixes(sequences),
            skill_bytes: None,
        }
    }

    /// The most entries in the prefix cache.
    pub(crate) fn max_prefixes(&self) -> usize {
        max_prefixes(self.sequences)
    }

    /// The bytes that skills may take together, or `None` if nothing limits them.
    pub(crate) fn room_for_skills(&self, memory: CacheMemory) -> Option<usize> {
        self.skill_bytes.or(memory.room.map(|room| room / SKILL_ROOM_DIVISOR))
    }
}

const fn max_prefixes(sequences: usize) -> usize {
    let prefixes = PREFIXES_PER_SEQUENCE * sequences;
    if prefixes > MIN_PREFIXES { prefixes } else { MIN_PREFIXES }
}

/// The most pages that some consecutive positions touch, since they may begin anywhere in a page.
pub(crate) fn max_pages_touched(positions: usize) -> usize {
    positions.div_ceil(PAGE_TOKENS) + 1
}

/// The multiply-adds of full attention that a token does for each position before it.
fn attention_multiply_adds(op: &Op) -> usize {
    match op {
        Op::Attention { attention, .. } if attention.window.is_none() => 2 * attention.heads * attention.head_dim,
        _ => 0,
    }
}

impl Layout {
    pub fn of(plan: &Plan) -> Self {
        let per_position: usize = plan.nodes().iter().map(|node| attention_multiply_adds(&node.op)).sum();
        // Without full attention, no position reaches parity.
        let parity =
            plan.multiply_adds_per_token().checked_div(ATTENTION_SLOWNESS * per_position).unwrap_or(usize::MAX);
        Self {
            full_attention: plan.has_full_attention(),
            window: plan.window(),
            recurrent: plan.is_recurrent(),
            vocabulary: plan.table_rows(Index::Token).unwrap_or(plan.output_width()),
            logits: plan.output_width(),
            attention_parity: parity.max(MIN_ATTENTION_PARITY),
            image_width: plan.image_width(),
            needs_whole_images: plan.needs_whole_images(),
        }
    }

    /// The room for every sequence to run, and for the state checkpoints if the model needs them.
    pub fn capacity(&self, limits: Limits) -> Capacity {
        let sequences = limits.sequences;
        let cache_pages = limits.cache_tokens.filter(|_| self.full_attention).map(|tokens| self.pages_for(tokens));
        let context = cache_pages.map_or(limits.context, |pages| limits.context.min(pages * PAGE_TOKENS));
        let pages = cache_pages.unwrap_or(sequences * self.pages_for(context));
        let rows = limits.rows.min(context.saturating_mul(sequences)).max(sequences);
        let outputs = (MAX_LOGITS_BYTES / size_of::<f32>() / self.logits).clamp(sequences, rows);

        // Each running sequence and each checkpoint has a window and a recurrent state of its own.
        let states = sequences + limits.checkpoints;
        let window_pages = match self.window {
            Some(_) => states * self.window_pages_per_state(context) + max_pages_touched(rows),
            None => 0,
        };
        let slots = if self.recurrent { states + limits.saves } else { 0 };
        Capacity { rows, outputs, context, pages, window_pages, slots }
    }

    /// Whether the model needs state checkpoints to return to an earlier position. It does if it overwrites a recurrent
    /// state, or frees the pages behind a sliding window.
    pub fn needs_checkpoints(&self) -> bool {
        self.recurrent || self.window.is_some()
    }

    /// The number of full-attention pages that a sequence of `tokens` has.
    pub(crate) fn pages_for(&self, tokens: usize) -> usize {
        if self.full_attention { tokens.div_ceil(PAGE_TOKENS) } else { 0 }
    }

    /// The most window pages that a sequence of up to `tokens` holds between steps.
    pub(crate) fn window_pages_per_state(&self, tokens: usize) -> usize {
        self.window.map_or(0, |window| max_pages_touched(window.min(tokens)))
    }

    /// The bytes of KV cache and recurrent state that a sequence of `tokens` needs.
    pub(crate) fn bytes_for(&self, tokens: usize, memory: CacheMemory) -> usize {
        self.pages_for(tokens) * memory.page + self.window_pages_per_state(tokens) * memory.window_page + memory.slot
    }

    /// The first entry of the window's block table that the token at `position` reads.
    pub(crate) fn first_window_page(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
    }

    /// What a token at this position costs, in tokens at the start of a sequence. It is `1 + position /
    /// attention_parity`, rounded to the nearest whole number.
    pub(crate) fn row_cost(&self, position: usize) -> usize {
        1 + (2 * position / self.attention_parity).div_ceil(2)
    }
}
