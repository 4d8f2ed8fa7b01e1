//! An answer as it is made.

use crate::{Cancel, Chat, GenerateOptions, Model, Result, model::Sequence};
use lowbeam_engine::{Event, Request, Status};
use lowbeam_text::TextStream;
use std::fmt;

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it.
    EndOfText,
    /// A stop string came.
    StopString,
    /// It reached [`GenerateOptions::max_tokens`].
    MaxTokens,
    /// The context is full.
    ContextFull,
    /// Its [`Cancel`] flag was set.
    Cancelled,
    /// The iterator returned an error.
    Failed,
}

/// An answer, as an iterator over its pieces of text. The model runs inside `next`, so dropping it stops the work.
#[must_use = "nothing is generated until pieces are taken"]
pub struct Generation<'chat> {
    /// Until the answer ends.
    sequence: Option<Sequence>,
    stream: Option<TextStream>,
    ignore_eos: bool,
    cancel: Cancel,
    prompt_tokens: usize,
    cached_tokens: usize,
    tokens: Vec<u32>,
    text: String,
    finish: Option<Finish>,
    /// Gets the answer and the cache at the end.
    pub(crate) chat: Option<&'chat mut Chat>,
}

impl Generation<'_> {
    pub(crate) fn start(model: &Model, request: Request, options: &GenerateOptions) -> Result<Self> {
        options.check()?;
        let tokenizer = if options.stops.is_empty() { model.tokenizer().ok() } else { Some(model.tokenizer()?) };
        let (sampling, max_tokens) = (options.sampling(&model.0.sampling)?, options.max_tokens.unwrap_or(usize::MAX));
        let sequence = model.start(&Request { sampling, max_tokens, ..request })?;
        Ok(Self {
            stream: tokenizer.map(|tokenizer| TextStream::new(tokenizer.inner.clone(), request.prompt, &options.stops)),
            ignore_eos: options.ignore_eos,
            cancel: options.cancel.clone(),
            prompt_tokens: request.prompt.len(),
            cached_tokens: sequence.cached,
            sequence: Some(sequence),
            tokens: Vec::new(),
            text: String::new(),
            finish: None,
            chat: None,
        })
    }

    /// Runs to the end and returns the whole answer, with any pieces already taken.
    pub fn text(&mut self) -> Result<String> {
        self.try_for_each(|piece| piece.map(drop))?;
        Ok(self.text.clone())
    }

    /// The tokens generated so far, the one that ended the answer included.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Why the answer ended, once it has.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// The length of the prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// The tokens of the prompt that were in the cache and are not read again.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// Runs one step, adds to the text whatever is safe to show, and says whether that ends the answer.
    fn advance(&mut self, sequence: &Sequence) -> Result<Option<Finish>> {
        if self.cancel.is_cancelled() {
            return Ok(Some(Finish::Cancelled));
        }
        let mut picked = None;
        let status = sequence.step(|event| {
            if let Event::Token(token) = event {
                picked = Some(token);
            }
        })?;
        self.tokens.extend(picked);
        if let (Some(token), Some(stream)) = (picked, &mut self.stream) {
            if !self.ignore_eos && sequence.model.tokenizer()?.inner.is_eos(token) {
                return Ok(Some(Finish::EndOfText));
            }
            self.text += &stream.push(token);
            if stream.stopped() {
                return Ok(Some(Finish::StopString));
            }
        }
        Ok(match status {
            Status::Running => None,
            Status::ContextFull => Some(Finish::ContextFull),
            Status::Done => Some(Finish::MaxTokens),
            Status::Failed | Status::Parked => Some(Finish::Failed),
        })
    }

    fn end(&mut self, sequence: Sequence, finish: Finish) {
        self.finish = Some(finish);
        if let Some(chat) = self.chat.take() {
            let answered = finish != Finish::Failed && !(finish == Finish::Cancelled && self.text.is_empty());
            chat.end_turn(sequence, answered.then_some(&self.text));
        }
    }
}

impl Iterator for Generation<'_> {
    /// Never an empty text. An error is the last item.
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let shown = self.text.len();
        while self.text.len() == shown {
            let sequence = self.sequence.take()?;
            match self.advance(&sequence) {
                Ok(None) => self.sequence = Some(sequence),
                Ok(Some(finish)) => {
                    self.text.extend(self.stream.as_mut().map(TextStream::finish));
                    self.end(sequence, finish);
                }
                Err(error) => {
                    self.end(sequence, Finish::Failed);
                    return Some(Err(error));
                }
            }
        }
        Some(Ok(self.text[shown..].to_owned()))
    }
}

impl Drop for Generation<'_> {
    fn drop(&mut self) {
        if let Some(sequence) = self.sequence.take() {
            self.end(sequence, Finish::Cancelled);
        }
    }
}

impl fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Generation").field("text", &self.text).field("finish", &self.finish).finish_non_exhaustive()
    }
}
