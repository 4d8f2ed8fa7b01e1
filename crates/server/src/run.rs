//! A job under way: its generations' parts, gathered into answers. Dropping it stops the work.

use crate::{
    error::{Error, Result},
    job::{Job, now},
    log::{RequestLog, Work},
    metrics::Latencies,
    protocol::tools::ToolName,
    timing::Timing,
};
use lowbeam::{Finish, Generation, Model, Part, Token};
use std::{
    ops::Range,
    task::{Context, Poll},
    time::Instant,
};

/// The parts taken from one generation before other connections get a turn.
const PARTS_A_TURN: usize = 64;

#[derive(Debug, PartialEq)]
pub enum Kind {
    Text,
    Reasoning,
    /// The block's text is the call's arguments.
    Call(ToolName),
}

/// A stretch of an answer that is all of one kind.
pub struct Block {
    pub kind: Kind,
    pub id: String,
    pub text: String,
    /// The answer's tokens that made it.
    pub tokens: Range<usize>,
}

#[derive(Debug, PartialEq)]
pub enum End {
    Done,
    Calls,
    Stop(String),
    /// A stop string within JSON, which is then unfinished.
    StopInJson(String),
    Length,
    ContextFull,
    /// It had fallen into a loop.
    Repetition,
}

#[derive(Default)]
pub struct Answer {
    pub blocks: Vec<Block>,
    pub tokens: Vec<Token>,
    /// The prompt's tokens, if their log-probabilities were asked for.
    pub prompt: Vec<Token>,
    /// The tokens before the last text that was reported.
    shown: usize,
    /// How many of the blocks are calls.
    pub calls: usize,
    pub end: Option<End>,
    reasoning_tokens: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
}

impl Answer {
    /// The tokens that have come since the last text.
    pub fn fresh(&self) -> &[Token] {
        &self.tokens[self.shown..]
    }

    /// All blocks of a kind, joined.
    pub fn joined(&self, kind: &Kind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| block.text.as_str()).collect()
    }

    /// Why it has ended, in OpenAI's words.
    pub fn finish_reason(&self) -> Option<&'static str> {
        self.end.as_ref().map(|end| match end {
            End::Done | End::Stop(_) => "stop",
            End::Calls => "tool_calls",
            End::Length | End::ContextFull | End::Repetition | End::StopInJson(_) => "length",
        })
    }

    /// What its finish reason leaves unsaid.
    pub fn finish_detail(&self) -> Option<&'static str> {
        matches!(self.end, Some(End::Repetition)).then_some("repetition")
    }

    /// Whether a limit ended it.
    pub fn is_cut(&self) -> bool {
        self.finish_reason() == Some("length")
    }
}

/// What has just happened to an answer. A block is always its last.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    Token,
    Open(&'a Block),
    More(&'a Block, &'a str),
    Close(&'a Block),
    End,
    /// Nothing else is ready for now.
    Pause,
}

#[derive(Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
    pub reasoning: usize,
}

/// Is told of each change, with the index of its answer.
pub type Report<'a> = dyn FnMut(&Run, usize, Change) + 'a;

pub struct Run {
    pub id: String,
    pub created: u64,
    /// The name that the model is served under.
    pub name: String,
    /// Those to the first input, then those to the second.
    pub answers: Vec<Answer>,
    model: Model,
    job: Job,
    generations: Vec<Option<Generation<'static>>>,
    /// One for each answer.
    timings: Vec<Timing>,
    latencies: Latencies,
    log: RequestLog,
}

impl Run {
    pub fn new(
        model: Model,
        name: String,
        job: Job,
        generations: Vec<Generation<'static>>,
        latencies: Latencies,
        log: RequestLog,
    ) -> Self {
        let answer = |of: &Generation| Answer { prompt_tokens: of.prompt_tokens(), ..Answer::default() };
        Self {
            id: job.route.clone().unwrap_or_default() + &random_id(24),
            created: now(),
            name,
            answers: generations.iter().map(answer).collect(),
            timings: vec![Timing::new(log.arrived()); generations.len()],
            latencies,
            log,
            model,
            job: Job { inputs: Vec::new(), ..job },
            generations: generations.into_iter().map(Some).collect(),
        }
    }

    /// A prompt counts once, however many answers it has.
    pub fn usage(&self) -> Usage {
        let prompts = || self.answers.iter().step_by(self.job.n);
        Usage {
            prompt: prompts().map(|answer| answer.prompt_tokens).sum(),
            cached: prompts().map(|answer| answer.cached_tokens).sum(),
            generated: self.answers.iter().map(|answer| answer.tokens.len()).sum(),
            reasoning: self.answers.iter().map(|answer| answer.reasoning_tokens).sum(),
        }
    }

    /// A token's bytes; its id in words if the model has no tokenizer.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        self.model.tokenizer().map_or_else(|_| format!("token_id:{id}").into_bytes(), |tokenizer| tokenizer.bytes(id))
    }

    /// Takes in the parts that are ready. It is ready once all answers have ended, or one has failed.
    pub fn poll(&mut self, context: &mut Context, report: &mut Report) -> Poll<Result<()>> {
        for index in 0..self.generations.len() {
            if let Err(error) = self.poll_answer(index, context, report) {
                self.generations.clear();
                self.log.fail(&error);
                return Poll::Ready(Err(error));
            }
        }
        if self.generations.iter().all(Option::is_none) { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn poll_answer(&mut self, index: usize, context: &mut Context, report: &mut Report) -> Result<()> {
        for _ in 0..PARTS_A_TURN {
            let Some(generation) = &mut self.generations[index] else { return Ok(()) };
            let polled = generation.poll_part(context);
            self.answers[index].cached_tokens = generation.cached_tokens();
            if let Some(read) = generation.prefilled_tokens() {
                self.timings[index].started.get_or_insert_with(Instant::now);
                if polled.is_pending() && generation.cached_tokens() < read && read < generation.prompt_tokens() {
                    self.log.progress(read, generation.prompt_tokens());
                }
            }
            let Poll::Ready(part) = polled else {
                report(self, index, Change::Pause);
                return Ok(());
            };
            match (part, generation.finish()) {
                (Some(part), _) => self.take(index, part.map_err(Error::failed)?, report),
                (None, finish) => self.end(index, self.explain(index, finish)?, report),
            }
        }
        context.waker().wake_by_ref();
        Ok(())
    }

    fn take(&mut self, index: usize, part: Part, report: &mut Report) {
        match part {
            Part::PromptToken(token) => self.answers[index].prompt.push(token),
            Part::Token(token) => {
                self.time_token(index);
                self.answers[index].tokens.push(token);
                report(self, index, Change::Token);
            }
            Part::Text(text) => self.write(index, Some(Kind::Text), &text, report),
            Part::Reasoning(text) => {
                let answer = &mut self.answers[index];
                answer.reasoning_tokens += answer.fresh().len();
                let spent = self.job.reasoning_budget.is_some_and(|budget| answer.reasoning_tokens > budget);
                self.write(index, Some(Kind::Reasoning), &text, report);
                if spent {
                    self.end(index, End::Length, report);
                }
            }
            Part::ToolCall(name) => {
                self.answers[index].calls += 1;
                let unlisted = || ToolName { name: name.clone(), namespace: None, is_custom: false };
                let tool = self.job.tool_names.get(&name).cloned().unwrap_or_else(unlisted);
                self.open(index, Kind::Call(tool), report);
            }
            Part::ToolArguments(text) => self.write(index, None, &text, report),
            _ => {}
        }
    }

    fn time_token(&mut self, index: usize) {
        let timing = &mut self.timings[index];
        let now = Instant::now();
        match timing.last_token.replace(now) {
            Some(previous) => self.latencies.inter_token.observe((now - previous).as_secs_f64()),
            None => self.latencies.first_token.observe((now - timing.arrived).as_secs_f64()),
        }
        timing.first_token.get_or_insert(now);
    }

    /// Adds to the last block, after opening another if that is not of the kind wanted.
    fn write(&mut self, index: usize, kind: Option<Kind>, text: &str, report: &mut Report) {
        let last = self.answers[index].blocks.last().map(|block| &block.kind);
        if let Some(kind) = kind.filter(|kind| last != Some(kind)) {
            self.open(index, kind, report);
        }
        let Answer { blocks, tokens, .. } = &mut self.answers[index];
        if let Some(block) = blocks.last_mut() {
            block.text += text;
            block.tokens.end = tokens.len();
        }
        self.report_block(index, |block| Change::More(block, text), report);
        self.answers[index].shown = self.answers[index].tokens.len();
    }

    fn open(&mut self, index: usize, kind: Kind, report: &mut Report) {
        self.report_block(index, Change::Close, report);
        let Answer { blocks, shown, .. } = &mut self.answers[index];
        // Mistral's templates take only call ids of nine letters and digits.
        blocks.push(Block { kind, id: random_id(9), text: String::new(), tokens: *shown..*shown });
        self.report_block(index, Change::Open, report);
    }

    fn end(&mut self, index: usize, end: End, report: &mut Report) {
        self.generations[index] = None;
        self.answers[index].end = Some(end);
        self.latencies.observe(&self.timings[index], self.answers[index].tokens.len());
        self.report_block(index, Change::Close, report);
        report(self, index, Change::End);
    }

    fn report_block<'a>(&'a self, index: usize, change: impl FnOnce(&'a Block) -> Change<'a>, report: &mut Report) {
        if let Some(block) = self.answers[index].blocks.last() {
            report(self, index, change(block));
        }
    }

    fn explain(&self, index: usize, finish: Option<Finish>) -> Result<End> {
        let answer = &self.answers[index];
        match finish {
            Some(Finish::EndOfText) => Ok(if answer.calls > 0 { End::Calls } else { End::Done }),
            // The calls before it are whole, and a client runs them only for this reason.
            Some(Finish::StopString) if answer.calls > 0 => Ok(End::Calls),
            Some(Finish::StopString) => {
                let end = if self.job.is_json { End::StopInJson } else { End::Stop };
                Ok(self.stop_in(&answer.tokens).map_or(End::Done, end))
            }
            Some(Finish::MaxTokens) => Ok(End::Length),
            Some(Finish::ContextFull) => Ok(End::ContextFull),
            Some(Finish::Repetition) => Ok(End::Repetition),
            Some(Finish::Cancelled) => Err(Error::new(503, "the server is shutting down; send the request again")),
            _ => Err(Error::new(500, "the generation ended without a reason")),
        }
    }

    /// The first stop string that the last token completes.
    fn stop_in(&self, tokens: &[Token]) -> Option<String> {
        let (last, earlier) = tokens.split_last()?;
        let longest = self.job.stops.iter().map(String::len).max()?;
        let earlier = &earlier[earlier.len().saturating_sub(longest)..];
        let mut bytes: Vec<u8> = earlier.iter().flat_map(|token| self.bytes(token.id)).collect();
        self.bytes(last.id).into_iter().find_map(|byte| {
            bytes.push(byte);
            self.job.stops.iter().filter(|stop| bytes.ends_with(stop.as_bytes())).max_by_key(|stop| stop.len()).cloned()
        })
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let unfinished = if self.generations.is_empty() { "error" } else { "hung_up" };
        let finish = self.answers[0].finish_detail().or(self.answers[0].finish_reason()).unwrap_or(unfinished);
        self.log.set_work(Work { usage: self.usage(), timing: self.timings[0], finish });
    }
}

/// On a server without a key, only its id keeps a stored reply from others. So ids come from the system's generator.
fn random_id(length: usize) -> String {
    const ALPHABET: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
    let mut bytes = vec![0; length];
    getrandom::fill(&mut bytes).expect("the system has a source of random numbers");
    bytes.into_iter().map(|byte| char::from(ALPHABET[usize::from(byte) % ALPHABET.len()])).collect()
}
