//! The engine's end of a generation, on the model's thread. It applies the logits processors (biases and grammars),
//! turns sampled tokens into parts, and decides when the answer is over.

use super::{
    options::{GenerateOptions, LogitBias},
    part::{Finish, Part, Token},
    repetition::LoopDetector,
};
use crate::{
    cancel::Cancel,
    error::{Error, ErrorKind, OrKind, Result, with_option_names},
    model::Model,
    worker::mailbox::Sender,
};
use lowbeam_engine::{Client, Ending, Interest, log_probabilities};
use lowbeam_text::{Form, Piece, Reader};
use std::vec;

/// What the caller's end of a generation hears from the engine's.
pub(super) enum Event {
    /// The request has a sequence slot, and found so much of its prompt in the prefix cache.
    Started {
        cached_tokens: usize,
    },
    /// So many tokens of the prompt are in the KV cache now.
    Prefilled {
        tokens: usize,
    },
    Part(Part),
    /// This is the last event.
    End(Result<Finish>),
}

impl From<Piece> for Event {
    fn from(piece: Piece) -> Self {
        Self::Part(match piece {
            Piece::Text(text) => Part::Text(text),
            Piece::Reasoning(text) => Part::Reasoning(text),
            Piece::Call(name) => Part::ToolCall(name),
            Piece::Arguments(text) => Part::ToolArguments(text),
        })
    }
}

/// The engine calls this with each thing that happens to one request.
pub(super) struct GenerationClient {
    events: Sender<Event>,
    cancel: Cancel,
    /// A model with no tokenizer has none.
    detokenizer: Option<Detokenizer>,
    logit_biases: Vec<LogitBias>,
    /// How many of the likeliest tokens to list beside each sampled one, if log-probabilities are wanted.
    top_logprobs: Option<usize>,
    prompt_logprobs: Option<PromptLogprobs>,
    /// Only an answer that nothing else would end before the context does is watched for loops.
    loop_detector: Option<LoopDetector>,
    /// Why the client has asked for no more tokens, once it has.
    stop_reason: Option<Result<Finish>>,
}

/// The work that is left for [`GenerateOptions::prompt_logprobs`].
struct PromptLogprobs {
    /// The prompt's tokens that have yet to get their log-probabilities.
    unscored: vec::IntoIter<u32>,
    /// How many of the likeliest tokens to list beside each.
    top: usize,
}

/// Turns tokens into text, reasoning and tool calls. Its reader also holds the grammar, if the answer has one.
struct Detokenizer {
    reader: Reader,
    ignore_eos: bool,
}

impl Detokenizer {
    /// It is `None` for a model with no tokenizer, unless the options need one.
    fn new(model: &Model, prompt: &[u32], form: Form, options: &GenerateOptions) -> Result<Option<Self>> {
        let constraint = options.constraint.as_ref().map(|constraint| &constraint.0);
        let needs_text = !options.stops.is_empty() || constraint.is_some();
        let tokenizer = match model.tokenizer() {
            Ok(tokenizer) => tokenizer.inner.clone(),
            Err(error) if needs_text => return Err(error),
            Err(_) => return Ok(None),
        };
        let reader =
            Reader::new(tokenizer, prompt, &options.stops, form, constraint).or_kind(ErrorKind::InvalidInput)?;
        if options.ignore_eos && reader.is_guided() {
            let message = "ignore_eos cannot go with tools or a constraint, whose answers must be able to end";
            return Err(Error::invalid_option(message));
        }
        Ok(Some(Self { reader, ignore_eos: options.ignore_eos }))
    }

    /// Takes the next token, and adds whatever it releases to `pieces`. Returns why the answer ends, if it does.
    fn push(&mut self, id: u32, pieces: &mut Vec<Piece>) -> lowbeam_text::Result<Option<Finish>> {
        let is_eos = !self.ignore_eos && self.reader.is_eos(id);
        if !is_eos {
            pieces.extend(self.reader.push(id)?);
        }
        if is_eos || self.reader.is_over() {
            pieces.extend(self.reader.end()?);
            return Ok(Some(Finish::EndOfText));
        }
        Ok(self.reader.stopped().then_some(Finish::StopString))
    }
}

impl GenerationClient {
    pub fn new(
        model: &Model,
        prompt: &[u32],
        form: Form,
        options: &GenerateOptions,
        events: Sender<Event>,
    ) -> Result<Self> {
        let detokenizer = Detokenizer::new(model, prompt, form, options)?;
        let mut prompt_logprobs = None;
        if let Some(top) = options.prompt_logprobs {
            let mut unscored = Vec::from(prompt).into_iter();
            // No logits come before the first token, so it has no log-probability.
            if let Some(id) = unscored.next() {
                events.send([Event::Part(Part::PromptToken(Token { id, logprob: None, top: Vec::new() }))]);
            }
            prompt_logprobs = Some(PromptLogprobs { unscored, top });
        }
        let may_loop = options.max_tokens.is_none() && options.constraint.is_none() && !options.ignore_eos;
        Ok(Self {
            events,
            cancel: options.cancel.clone(),
            detokenizer,
            logit_biases: options.logit_biases(model.shared.layout.logits, &model.shared.sampling.suppress_tokens)?,
            top_logprobs: options.logprobs,
            prompt_logprobs,
            loop_detector: may_loop.then(LoopDetector::default),
            stop_reason: None,
        })
    }

    /// Whether it must see the logits of each sampled token, which makes the host sample in place of a GPU.
    pub fn needs_logits(&self) -> bool {
        let has_grammar = self.detokenizer.as_ref().is_some_and(|detokenizer| detokenizer.reader.is_guided());
        has_grammar || self.top_logprobs.is_some() || !self.logit_biases.is_empty()
    }

    /// The keywords of the answer's JSON schemas that its grammar does not enforce.
    pub fn unenforced_keywords(&self) -> Vec<&'static str> {
        self.detokenizer.as_ref().map_or_else(Vec::new, |detokenizer| detokenizer.reader.unenforced())
    }
}

/// A token with its log-probability under `logits`, and the `top` likeliest tokens.
fn scored_token(id: u32, logits: &[f32], top: usize) -> Token {
    let (logprob, top) = log_probabilities(logits, id, top);
    Token { id, logprob: Some(logprob), top }
}

impl Client for GenerationClient {
    fn interest(&self) -> Interest {
        if self.cancel.is_cancelled() || self.events.backlog().is_none() { Interest::Gone } else { Interest::Now }
    }

    fn started(&mut self, cached_tokens: usize) {
        self.events.send([Event::Started { cached_tokens }]);
    }

    fn progress(&mut self, tokens: usize) {
        self.events.send([Event::Prefilled { tokens }]);
    }

    /// Gets the logits at a position of the prompt, which score the token after it.
    fn logits(&mut self, logits: &[f32]) {
        let Some(PromptLogprobs { unscored, top }) = &mut self.prompt_logprobs else { return };
        if let Some(id) = unscored.next() {
            self.events.send([Event::Part(Part::PromptToken(scored_token(id, logits, *top)))]);
        }
    }

    /// Applies the logit biases, and then masks the tokens that the grammar forbids.
    fn process_logits(&mut self, logits: &mut [f32]) -> std::result::Result<(), String> {
        for &LogitBias { token, bias } in &self.logit_biases {
            // A ban must not overflow to minus infinity.
            logits[token] = (logits[token] + bias).max(f32::MIN);
        }
        if let Some(detokenizer) = &mut self.detokenizer {
            detokenizer.reader.mask(logits).map_err(|error| with_option_names(&error))?;
        }
        Ok(())
    }

    /// Takes a sampled token, and returns whether the answer goes on.
    fn token(&mut self, id: u32, logits: Option<&[f32]>) -> bool {
        let token = match (logits, self.top_logprobs) {
            (Some(logits), Some(top)) => scored_token(id, logits, top),
            _ => Token { id, logprob: None, top: Vec::new() },
        };
        let mut pieces = Vec::new();
        if let Some(detokenizer) = &mut self.detokenizer {
            self.stop_reason = detokenizer.push(id, &mut pieces).or_kind(ErrorKind::InvalidInput).transpose();
        }
        let is_looping = self.loop_detector.as_mut().is_some_and(|detector| detector.push(id));
        if is_looping && self.stop_reason.is_none() {
            self.stop_reason = Some(Ok(Finish::Repetition));
        }
        let token_event = Event::Part(Part::Token(token));
        self.events.send([token_event].into_iter().chain(pieces.into_iter().map(Event::from)));
        self.stop_reason.is_none()
    }

    fn end(mut self: Box<Self>, outcome: lowbeam_engine::Result<Ending>) {
        let finish = match outcome {
            Ok(Ending::Done) => Ok(Finish::MaxTokens),
            Ok(Ending::ContextFull) => Ok(Finish::ContextFull),
            Ok(Ending::Stopped | Ending::Abandoned) => self.stop_reason.take().unwrap_or(Ok(Finish::Cancelled)),
            Err(error) => Err(Error::from_engine(error)),
        };
        let mut last_events = Vec::new();
        // An answer that is cut short releases the text that was held back, such as the start of a stop string.
        let is_cut_short = finish.as_ref().is_ok_and(|&finish| finish != Finish::EndOfText);
        if is_cut_short && let Some(detokenizer) = &mut self.detokenizer {
            last_events.extend(detokenizer.reader.cut().into_iter().map(Event::from));
        }
        last_events.push(Event::End(finish));
        self.events.close(last_events);
    }
}
