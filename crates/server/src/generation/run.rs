//! A job under way: polls its generations, gathers their parts into answers, and reports each change.

use super::{
    answer::{Answer, Block, BlockKind, Change, EndReason},
    job::{Input, Job, ToolName},
};
use crate::{
    error::{Error, Result},
    served::NamedModel,
    telemetry::{GenerationSummary, Latencies, RequestLog, Timing, Usage, unix_seconds},
};
use lowbeam::{Finish, Generation, Model, Part, Token};
use std::{
    task::{Context, Poll},
    time::Instant,
};

/// The most parts taken from one generation before other connections get the thread.
const MAX_PARTS_PER_POLL: usize = 64;
const RUN_ID_CHARS: usize = 24;
/// Mistral's templates take only tool call ids of nine letters and digits.
const BLOCK_ID_CHARS: usize = 9;

/// A callback that is told of each change, with the index of its answer.
pub type OnChange<'a> = dyn FnMut(&Run, usize, Change) + 'a;

/// A job whose generations have all been started. Dropping it stops the work, and completes the request's log entry.
pub struct Run {
    /// The part of the reply's id that follows the protocol's prefix.
    pub id: String,
    /// In seconds since 1970.
    pub created: u64,
    /// The name that the model is served under.
    pub model_name: String,
    /// Those to the first input, then those to the second, and so on.
    pub answers: Vec<Answer>,
    model: Model,
    job: Job,
    /// One for each answer, which is `None` once that has ended. After a failure the list is empty.
    generations: Vec<Option<Generation<'static>>>,
    /// One for each answer.
    timings: Vec<Timing>,
    latencies: Latencies,
    log: RequestLog,
}

impl Run {
    pub(super) fn new(
        target: NamedModel,
        job: Job,
        generations: Vec<Generation<'static>>,
        latencies: Latencies,
        log: RequestLog,
    ) -> Self {
        let empty_answer = |generation: &Generation| Answer {
            prompt_tokens: generation.prompt_tokens(),
            line_limits: job.line_limits,
            ..Answer::default()
        };
        Self {
            id: job.affinity_key.clone().unwrap_or_default() + &random_id(RUN_ID_CHARS),
            created: unix_seconds(),
            model_name: target.name,
            answers: generations.iter().map(empty_answer).collect(),
            timings: vec![Timing::new(log.arrived()); generations.len()],
            latencies,
            log,
            model: target.model,
            // The prompts may be megabytes, and are no longer needed.
            job: Job { inputs: Vec::new(), ..job },
            generations: generations.into_iter().map(Some).collect(),
        }
    }

    /// The tokens so far. A prompt counts once, however many answers it has.
    pub fn usage(&self) -> Usage {
        let first_answers = || self.answers.iter().step_by(self.job.answers_per_input);
        Usage {
            prompt_tokens: first_answers().map(|answer| answer.prompt_tokens).sum(),
            cached_tokens: first_answers().map(|answer| answer.cached_tokens).sum(),
            generated_tokens: self.answers.iter().map(|answer| answer.tokens.len()).sum(),
            reasoning_tokens: self.answers.iter().map(|answer| answer.reasoning_tokens).sum(),
        }
    }

    /// A token's bytes, or `token_id:N` if the model has no tokenizer.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        match self.model.tokenizer() {
            Ok(tokenizer) => tokenizer.bytes(id),
            Err(_) => format!("token_id:{id}").into_bytes(),
        }
    }

    /// A prompt's text, with any control tokens spelled out. A conversation has none.
    pub fn prompt_text(&self, input: &Input) -> Option<String> {
        let ids = match input {
            Input::Text(text) => return Some(text.clone()),
            Input::Ids(ids) => ids,
            Input::Infill(prompt) => &prompt.ids,
            Input::Conversation(_) => return None,
        };
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.token_bytes(id)).collect();
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The timing of the answer with this index.
    pub fn timing(&self, index: usize) -> Timing {
        self.timings[index]
    }

    /// Takes in the parts that are ready. The run is ready once all answers have ended, or one has failed.
    pub fn poll(&mut self, context: &mut Context, on_change: &mut OnChange) -> Poll<Result<()>> {
        for index in 0..self.generations.len() {
            if let Err(error) = self.poll_answer(index, context, on_change) {
                self.generations.clear();
                self.log.set_error(&error);
                return Poll::Ready(Err(error));
            }
        }
        if self.generations.iter().all(Option::is_none) { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    /// [`poll`](Self::poll) for a caller that wants only the finished answers.
    pub fn poll_unstreamed(&mut self, context: &mut Context) -> Poll<Result<()>> {
        self.poll(context, &mut |_, _, _| {})
    }

    fn poll_answer(&mut self, index: usize, context: &mut Context, on_change: &mut OnChange) -> Result<()> {
        for _ in 0..MAX_PARTS_PER_POLL {
            let Some(generation) = &mut self.generations[index] else { return Ok(()) };
            let polled = generation.poll_part(context);
            self.answers[index].cached_tokens = generation.cached_tokens();
            if let Some(prefilled) = generation.prefilled_tokens() {
                self.timings[index].started.get_or_insert_with(Instant::now);
                let is_mid_prefill = generation.cached_tokens() < prefilled && prefilled < generation.prompt_tokens();
                if polled.is_pending() && is_mid_prefill {
                    self.log.prefill_progress(prefilled, generation.prompt_tokens());
                }
            }
            match polled {
                Poll::Pending => {
                    on_change(self, index, Change::Idle);
                    return Ok(());
                }
                Poll::Ready(Some(part)) => self.add_part(index, part.map_err(Error::failed)?, on_change),
                Poll::Ready(None) => {
                    let finish = generation.finish();
                    let reason = self.end_reason(index, finish)?;
                    self.end_answer(index, reason, on_change);
                }
            }
        }
        // More parts may be ready, so this task must be polled again.
        context.waker().wake_by_ref();
        Ok(())
    }

    fn add_part(&mut self, index: usize, part: Part, on_change: &mut OnChange) {
        match part {
            Part::PromptToken(token) => self.answers[index].scored_prompt.push(token),
            Part::Token(token) => {
                self.record_token_time(index);
                self.answers[index].tokens.push(token);
                on_change(self, index, Change::Token);
            }
            Part::Text(text) => {
                let end = self.answers[index].line_limits.find_end(&text, self.timings[index].decode());
                self.ensure_block(index, BlockKind::Text, on_change);
                self.append_text(index, &text[..end.unwrap_or(text.len())], on_change);
                if end.is_some() {
                    self.end_answer(index, EndReason::MaxTokens, on_change);
                }
            }
            Part::Reasoning(text) => {
                let answer = &mut self.answers[index];
                answer.reasoning_tokens += answer.unreported_tokens().len();
                let is_over_budget = self.job.reasoning_budget.is_some_and(|budget| answer.reasoning_tokens > budget);
                self.ensure_block(index, BlockKind::Reasoning, on_change);
                self.append_text(index, &text, on_change);
                if is_over_budget {
                    self.end_answer(index, EndReason::MaxTokens, on_change);
                }
            }
            Part::ToolCall(name) => {
                self.answers[index].tool_calls += 1;
                let tool = match self.job.tool_names.get(&name) {
                    Some(tool) => tool.clone(),
                    // The model may call a tool that the request does not have.
                    None => ToolName { name, namespace: None, is_custom: false },
                };
                self.open_block(index, BlockKind::ToolCall(tool), on_change);
            }
            Part::ToolArguments(text) => self.append_text(index, &text, on_change),
            _ => {}
        }
    }

    fn record_token_time(&mut self, index: usize) {
        let timing = &mut self.timings[index];
        let now = Instant::now();
        match timing.last_token.replace(now) {
            Some(previous) => self.latencies.inter_token.observe((now - previous).as_secs_f64()),
            None => self.latencies.first_token.observe((now - timing.arrived).as_secs_f64()),
        }
        timing.first_token.get_or_insert(now);
    }

    /// Opens a block of this kind, unless the last block is one.
    fn ensure_block(&mut self, index: usize, kind: BlockKind, on_change: &mut OnChange) {
        if self.answers[index].blocks.last().is_none_or(|block| block.kind != kind) {
            self.open_block(index, kind, on_change);
        }
    }

    /// Closes the last block, if there is one, and opens another.
    fn open_block(&mut self, index: usize, kind: BlockKind, on_change: &mut OnChange) {
        self.report_last_block(index, Change::BlockClosed, on_change);
        let answer = &mut self.answers[index];
        let tokens = answer.reported_tokens..answer.reported_tokens;
        answer.blocks.push(Block { kind, id: random_id(BLOCK_ID_CHARS), text: String::new(), tokens });
        self.report_last_block(index, Change::BlockOpened, on_change);
    }

    /// Appends text to the last block, along with the tokens that have come since the text before.
    fn append_text(&mut self, index: usize, text: &str, on_change: &mut OnChange) {
        let token_count = self.answers[index].tokens.len();
        if let Some(block) = self.answers[index].blocks.last_mut() {
            block.text += text;
            block.tokens.end = token_count;
        }
        self.report_last_block(index, |block| Change::TextAdded(block, text), on_change);
        self.answers[index].reported_tokens = token_count;
    }

    fn end_answer(&mut self, index: usize, reason: EndReason, on_change: &mut OnChange) {
        self.generations[index] = None;
        self.answers[index].end = Some(reason);
        self.latencies.observe_generation(&self.timings[index], self.answers[index].tokens.len());
        self.report_last_block(index, Change::BlockClosed, on_change);
        on_change(self, index, Change::Ended);
    }

    fn report_last_block<'a>(
        &'a self,
        index: usize,
        change: impl FnOnce(&'a Block) -> Change<'a>,
        on_change: &mut OnChange,
    ) {
        if let Some(block) = self.answers[index].blocks.last() {
            on_change(self, index, change(block));
        }
    }

    /// Translates the library's reason for the end of a generation.
    fn end_reason(&self, index: usize, finish: Option<Finish>) -> Result<EndReason> {
        let answer = &self.answers[index];
        match finish {
            // The calls before a stop string are whole too, and a client runs them only for this reason.
            Some(Finish::EndOfText | Finish::StopString) if answer.tool_calls > 0 => Ok(EndReason::ToolCalls),
            Some(Finish::EndOfText) => Ok(EndReason::EndOfText),
            Some(Finish::StopString) => Ok(match self.matched_stop_string(&answer.tokens) {
                Some(stop) if self.job.is_json => EndReason::StopStringInJson(stop),
                Some(stop) => EndReason::StopString(stop),
                None => EndReason::EndOfText,
            }),
            Some(Finish::MaxTokens) => Ok(EndReason::MaxTokens),
            Some(Finish::ContextFull) => Ok(EndReason::ContextFull),
            Some(Finish::Repetition) => Ok(EndReason::Repetition),
            Some(Finish::Cancelled) => Err(Error::shutting_down()),
            _ => Err(Error::new(500, "the generation ended without a reason")),
        }
    }

    /// The first stop string that the last token completes. Of several that end at the same byte, it is the longest.
    fn matched_stop_string(&self, tokens: &[Token]) -> Option<String> {
        let stops = &self.job.stop_strings;
        let (last, earlier) = tokens.split_last()?;
        // A stop string spans at most as many tokens as it has bytes.
        let longest_stop = stops.iter().map(String::len).max()?;
        let recent = &earlier[earlier.len().saturating_sub(longest_stop)..];
        let mut bytes: Vec<u8> = recent.iter().flat_map(|token| self.token_bytes(token.id)).collect();
        for byte in self.token_bytes(last.id) {
            bytes.push(byte);
            let matches = stops.iter().filter(|stop| bytes.ends_with(stop.as_bytes()));
            if let Some(stop) = matches.max_by_key(|stop| stop.len()) {
                return Some(stop.clone());
            }
        }
        None
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let first = &self.answers[0];
        let has_failed = self.generations.is_empty();
        let unfinished = if has_failed { "error" } else { "hung_up" };
        let finish = first.finish_detail().or(first.finish_reason()).unwrap_or(unfinished);
        self.log.set_generation(GenerationSummary { usage: self.usage(), timing: self.timings[0], finish });
    }
}

/// On a server without a key, only its id keeps a stored reply from others. So ids come from the system's generator.
fn random_id(length: usize) -> String {
    const ALPHABET: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
    let mut bytes = vec![0; length];
    getrandom::fill(&mut bytes).expect("the system has a source of random numbers");
    bytes.into_iter().map(|byte| char::from(ALPHABET[usize::from(byte) % ALPHABET.len()])).collect()
}
