//! Drafting with the plan's own multi-token prediction (MTP) head.
//!
//! At each position the head takes the model's hidden state there and the token that follows, and predicts the token
//! after that. Its keys and values lie in the sequence's own pages. So it must run every row that the model has run,
//! whether or not a draft is wanted. It gives an image's tokens their RoPE positions, but embeds them as text.

use super::{DraftRequest, greedy::run_greedily};
use crate::{kv_cache::KvCacheManager, queue::Queue, span::SubmittedSpan};
use lowbeam_plan::{Executor, Result, Step};

/// A step of the head, with the request that each of its outputs serves.
struct HeadStep {
    step: Step,
    requests: Vec<DraftRequest>,
}

impl HeadStep {
    fn new() -> Self {
        Self { step: Step { drafting: true, ..Step::default() }, requests: Vec::new() }
    }
}

/// Runs the head over the spans of the step that has just been collected, and then once more for each further draft
/// token. `requests` must be in the order of `spans`.
pub(super) fn draft(
    spans: &[SubmittedSpan],
    requests: &[DraftRequest],
    running: &mut Queue,
    cache: &mut KvCacheManager,
    device: &mut dyn Executor,
) -> Result<()> {
    let layout = cache.layout();
    let mut current = first_step(spans, requests, running);
    while !current.step.tokens.is_empty() {
        let tokens = run_greedily(device, &mut current.step, layout.logits)?;
        let mut next = HeadStep::new();
        for (output, (request, token)) in current.requests.into_iter().zip(tokens).enumerate() {
            if token as usize >= layout.vocabulary {
                continue;
            }
            let sequence = &mut running.as_mut_slice()[request.index];
            sequence.draft.tokens.push(token);
            let drafted = sequence.draft.tokens.len();
            let end = sequence.computed_tokens() + drafted;
            if drafted < request.length && cache.reserve_pages(&mut sequence.blocks, end, device) {
                // The head now goes on from its own hidden state.
                let span = sequence.blocks.push_span(&mut next.step, end - 1, &[token], 1);
                span.mtp_hidden_row = output;
                span.images = sequence.images.clone();
                next.requests.push(request);
            }
        }
        current = next;
    }
    Ok(())
}

/// The step in which the head catches up with the model. It also gives the first draft token of each request.
fn first_step(spans: &[SubmittedSpan], requests: &[DraftRequest], running: &Queue) -> HeadStep {
    let mut first = HeadStep::new();
    let mut requests = requests.iter().peekable();
    for span in spans {
        let Some(index) = running.index_of(span.id) else { continue };
        let request = requests.next_if(|request| request.index == index);
        let sequence = &running[span.id];

        // Each computed position is paired with the token after it, as far as that is known.
        let start = span.positions.start;
        let end = sequence.computed_tokens().min(sequence.tokens.len() - 1);
        let next_tokens = &sequence.tokens[start + 1..end + 1];
        if next_tokens.is_empty() || sequence.logits_from.is_some() {
            continue;
        }
        let outputs = if request.is_some() { 1 } else { 0 };
        let tables = sequence.blocks.tables_up_to(sequence.computed_tokens());
        let head_span = first.step.push(next_tokens, start, tables, sequence.blocks.slot_in_step(), outputs);
        head_span.mtp_hidden_row = span.first_row;
        head_span.images = sequence.images.clone();
        if let Some(&request) = request {
            first.requests.push(request);
        }
    }
    first
}
