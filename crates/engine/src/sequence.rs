//! A request, and how far it has come.

use crate::{
    Client, Ending, Layout, Request, Sampling,
    draft_state::DraftState,
    kv_cache::{BlockTables, page_start},
    scope::{ImageKey, Origin},
};
use lowbeam_plan::{Images, Skill};
use std::{ops::Range, sync::Arc};

/// Ids ascend in the order of arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SequenceId(pub u64);

/// The order in which sequences get sequence slots and memory. The lowest comes first: the first sequence of every
/// group before the second of any, and then the older before the younger.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub index_in_group: usize,
    pub id: SequenceId,
}

/// A request inside the engine, whether it is waiting or running.
pub(crate) struct Sequence {
    pub id: SequenceId,
    pub client: Box<dyn Client>,
    pub group: Option<u64>,
    /// The number of older sequences in its group that have not ended.
    pub index_in_group: usize,
    /// Whether its client has a backlog. A paused sequence is not scheduled, and is the first to be preempted.
    pub is_paused: bool,

    /// The prompt, and then the sampled tokens.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    pub images: Images,
    /// Whether no span may end within an image.
    needs_whole_images: bool,
    /// The most tokens to sample.
    pub max_tokens: usize,
    /// The most positions that the model can run.
    pub context: usize,
    /// While the device samples its next token, this is the index of that output in the step in flight.
    pub output_in_flight: Option<u32>,

    pub sampling: Sampling,
    /// The next position whose logits the client is to get, if it has asked for logits.
    pub logits_from: Option<usize>,
    pub has_logits_processor: bool,
    pub draft: DraftState,

    /// Its KV cache and recurrent state. They are empty while it waits.
    pub blocks: BlockTables,
    /// Decides whose cached prefixes it may use.
    pub origin: Origin,
    /// Whether it must leave nothing in the prefix cache.
    pub is_transient: bool,
    /// The page boundaries at which it leaves a state checkpoint in the prefix cache, if the model needs checkpoints.
    pub checkpoint_positions: Vec<usize>,
    /// The tokens of its prompt that were in the prefix cache when it first started, or `None` before that.
    pub cached_tokens: Option<usize>,

    pub skill: Option<Arc<Skill>>,
    /// The device's slot for its skill. It is valid only while the sequence runs.
    pub skill_slot: Option<u32>,
}

impl Sequence {
    /// The request must have passed its [check](Request::check).
    pub fn new(id: SequenceId, request: Request, client: Box<dyn Client>, layout: Layout, context: usize) -> Self {
        let skill_id = request.skill.as_ref().map(|skill| skill.id());
        Self {
            id,
            client,
            group: request.group,
            index_in_group: 0,
            is_paused: false,
            checkpoint_positions: checkpoint_positions(&request, layout),
            prompt_len: request.prompt.len(),
            tokens: request.prompt,
            max_tokens: request.max_tokens,
            context,
            output_in_flight: None,
            sampling: request.sampling,
            logits_from: request.logits_from,
            has_logits_processor: request.has_logits_processor,
            draft: DraftState::new(request.fixed_draft),
            blocks: BlockTables::default(),
            origin: Origin { skill_id, scope: request.scope, images: ImageKey::of_all(&request.images) },
            images: request.images,
            needs_whole_images: layout.needs_whole_images,
            is_transient: request.transient,
            cached_tokens: None,
            skill: request.skill,
            skill_slot: None,
        }
    }

    /// The number of its tokens, with the one that the device may be sampling.
    pub fn len(&self) -> usize {
        if self.output_in_flight.is_some() { self.tokens.len() + 1 } else { self.tokens.len() }
    }

    /// The number of tokens in its KV cache. Those of a step count as soon as it is submitted.
    pub fn computed_tokens(&self) -> usize {
        self.blocks.len
    }

    /// The number of tokens that the next steps can run, for a running sequence.
    pub fn pending_tokens(&self) -> usize {
        let is_sampling_last_token = self.output_in_flight.is_some() && self.ending_at(self.len()).is_some();
        if self.is_paused || is_sampling_last_token { 0 } else { self.len() - self.computed_tokens() }
    }

    /// Whether a running sequence has exactly one token to run. That may also be the last of its prompt.
    pub fn is_decoding(&self) -> bool {
        self.pending_tokens() == 1
    }

    /// Whether a running sequence has several tokens to run: of its prompt, or to recompute after preemption.
    pub fn is_prefilling(&self) -> bool {
        self.pending_tokens() > 1
    }

    /// The positions of the image, if any, that forbids a span to end before `end`.
    pub fn image_in_the_way(&self, end: usize) -> Option<Range<usize>> {
        self.images.cut_at(end).filter(|_| self.needs_whole_images)
    }

    /// The first position from `end` on before which a span may end.
    pub fn span_end_from(&self, end: usize) -> usize {
        self.image_in_the_way(end).map_or(end, |image| image.end)
    }

    /// The fewest tokens that its next span can have: one, or all that is left of an image that must stay whole.
    pub fn min_span_rows(&self) -> usize {
        self.span_end_from(self.computed_tokens() + 1) - self.computed_tokens()
    }

    /// Whether its logits must come to the host, even from a device that samples.
    pub fn samples_on_host(&self) -> bool {
        self.has_logits_processor || self.logits_from.is_some()
    }

    pub fn rank(&self) -> Rank {
        Rank { index_in_group: self.index_in_group, id: self.id }
    }

    /// Whether both are in one group. A sequence without a group is alone.
    pub fn shares_group_with(&self, other: &Self) -> bool {
        self.group.is_some() && self.group == other.group
    }

    /// The tokens that may come from the prefix cache. Logits are not cached, so a token whose logits are needed runs.
    pub fn reusable_tokens(&self) -> &[u32] {
        let last = self.tokens.len() - 1;
        let end = self.logits_from.map_or(last, |position| position.min(last));
        &self.tokens[..end]
    }

    /// Whether it may yet grow into a page that its tokens have not reached.
    pub fn may_need_another_page(&self) -> bool {
        // The last sampled token is never run, and so needs no room.
        let final_len = self.prompt_len.saturating_add(self.max_tokens.saturating_sub(1)).min(self.context);
        page_start(final_len - 1) >= self.tokens.len()
    }

    /// The first position whose logits are needed, to report them or to sample from them.
    pub fn first_output_position(&self) -> Option<usize> {
        if self.max_tokens == 0 {
            return self.logits_from;
        }
        let last = self.len() - 1;
        Some(self.logits_from.map_or(last, |position| position.min(last)))
    }

    /// How it ends, if it does once sampling has made it `len` tokens long.
    pub fn ending_at(&self, len: usize) -> Option<Ending> {
        if len - self.prompt_len >= self.max_tokens {
            Some(Ending::Done)
        } else if len > self.context {
            Some(Ending::ContextFull)
        } else {
            None
        }
    }
}

/// The page boundaries at or before a request's boundaries, or else before the end of its prompt.
fn checkpoint_positions(request: &Request, layout: Layout) -> Vec<usize> {
    let prompt_len = request.prompt.len();
    if !layout.needs_checkpoints() || request.transient {
        Vec::new()
    } else if request.boundaries.is_empty() {
        vec![page_start(prompt_len - 1)]
    } else {
        request.boundaries.iter().map(|&boundary| page_start(boundary.min(prompt_len))).collect()
    }
}
