//! A generation's other end, on the worker's thread: it steers the picks and turns tokens into parts.

use crate::{
    Cancel, Error, ErrorKind, Finish, GenerateOptions, Model, Part, Result, Token, error::OrKind, mailbox::Sender,
    repetition::LoopDetector,
};
use lowbeam_engine::{Client, Ending, Interest, log_probabilities};
use lowbeam_text::{Form, Piece, Reader, Tokenizer};
use std::{sync::Arc, vec};

/// What a generation hears from the worker.
pub(crate) enum News {
    Started { cached: usize },
    Progress { tokens: usize },
    Part(Part),
    End(Result<Finish>),
}

pub(crate) struct Answer {
    news: Sender<News>,
    /// A model with no tokenizer has no text.
    text: Option<(Arc<Tokenizer>, Reader)>,
    ignore_eos: bool,
    cancel: Cancel,
    logprobs: Option<usize>,
    biases: Vec<(u32, f32)>,
    /// The prompt's tokens that have yet to get their log-probabilities, and how many likelier ones to list for each.
    unscored: Option<(vec::IntoIter<u32>, usize)>,
    /// Only for an answer that nothing else would end before the context does.
    loops: Option<LoopDetector>,
    /// Why it wanted no more tokens.
    stop: Option<Result<Finish>>,
}

impl Answer {
    pub fn new(
        model: &Model,
        prompt: &[u32],
        form: Form,
        options: &GenerateOptions,
        news: Sender<News>,
    ) -> Result<Self> {
        let constraint = options.constraint.as_ref().map(|constraint| &constraint.0);
        let needs_text = !options.stops.is_empty() || constraint.is_some();
        let tokenizer = if needs_text { Some(model.tokenizer()?) } else { model.tokenizer().ok() };
        let text = tokenizer.map(|tokenizer| {
            let reader = Reader::new(tokenizer.inner.clone(), prompt, &options.stops, form, constraint);
            reader.map(|reader| (tokenizer.inner.clone(), reader))
        });
        let text = text.transpose().or_kind(ErrorKind::InvalidInput)?;
        if options.ignore_eos && text.as_ref().is_some_and(|(_, reader)| reader.is_guided()) {
            let message = "ignore_eos cannot go with tools or a constraint, whose answers must be able to end";
            return Err(Error::new(ErrorKind::InvalidOption, message));
        }
        let mut unscored = options.prompt_logprobs.map(|top| (Vec::from(prompt).into_iter(), top));
        // No logits come before the first token.
        let first = unscored.as_mut().and_then(|(tokens, _)| tokens.next());
        news.send(first.map(|id| News::Part(Part::PromptToken(Token { id, logprob: None, top: Vec::new() }))));
        Ok(Self {
            news,
            unscored,
            text,
            ignore_eos: options.ignore_eos,
            cancel: options.cancel.clone(),
            logprobs: options.logprobs,
            biases: options.biases(model.0.layout.logits)?,
            loops: (options.max_tokens.is_none() && constraint.is_none() && !options.ignore_eos).then(Default::default),
            stop: None,
        })
    }

    /// Whether it needs the logits of each pick.
    pub fn is_steered(&self) -> bool {
        let is_guided = self.text.as_ref().is_some_and(|(_, reader)| reader.is_guided());
        is_guided || self.logprobs.is_some() || !self.biases.is_empty()
    }

    pub fn unenforced_keywords(&self) -> Vec<&'static str> {
        self.text.as_ref().map_or_else(Vec::new, |(_, reader)| reader.unenforced())
    }

    /// What a token releases.
    fn read(&mut self, id: u32) -> Vec<Piece> {
        let Some((tokenizer, reader)) = &mut self.text else { return Vec::new() };
        let mut pieces = Vec::new();
        let mut read = || -> lowbeam_text::Result<_> {
            let is_end = !self.ignore_eos && tokenizer.is_eos(id);
            if !is_end {
                pieces = reader.push(id)?;
            }
            if is_end || reader.is_over() {
                pieces.extend(reader.end()?);
                return Ok(Some(Finish::EndOfText));
            }
            Ok(reader.stopped().then_some(Finish::StopString))
        };
        self.stop = read().or_kind(ErrorKind::InvalidInput).transpose();
        pieces
    }
}

fn news_of(piece: Piece) -> News {
    News::Part(match piece {
        Piece::Text(text) => Part::Text(text),
        Piece::Reasoning(text) => Part::Reasoning(text),
        Piece::Call(name) => Part::ToolCall(name),
        Piece::Arguments(text) => Part::ToolArguments(text),
    })
}

impl Client for Answer {
    fn interest(&self) -> Interest {
        if self.cancel.is_cancelled() || self.news.backlog().is_none() { Interest::Gone } else { Interest::Now }
    }

    fn started(&mut self, cached: usize) {
        self.news.send([News::Started { cached }]);
    }

    fn progress(&mut self, tokens: usize) {
        self.news.send([News::Progress { tokens }]);
    }

    fn logits(&mut self, row: &[f32]) {
        let Some((tokens, top)) = &mut self.unscored else { return };
        let Some(id) = tokens.next() else { return };
        let (logprob, top) = log_probabilities(row, id, *top);
        self.news.send([News::Part(Part::PromptToken(Token { id, logprob: Some(logprob), top }))]);
    }

    fn steer(&mut self, row: &mut [f32]) -> std::result::Result<(), String> {
        for &(token, bias) in &self.biases {
            row[token as usize] = (row[token as usize] + bias).max(f32::MIN);
        }
        self.text.as_mut().map_or(Ok(()), |(_, reader)| reader.mask(row)).map_err(|error| error.to_string())
    }

    fn token(&mut self, id: u32, logits: Option<&[f32]>) -> bool {
        let (logprob, top) = logits.zip(self.logprobs).map(|(row, top)| log_probabilities(row, id, top)).unzip();
        let token = News::Part(Part::Token(Token { id, logprob, top: top.unwrap_or_default() }));
        let pieces = self.read(id);
        if self.loops.as_mut().is_some_and(|loops| loops.push(id)) {
            self.stop.get_or_insert(Ok(Finish::Repetition));
        }
        self.news.send([token].into_iter().chain(pieces.into_iter().map(news_of)));
        self.stop.is_none()
    }

    fn end(mut self: Box<Self>, outcome: lowbeam_engine::Result<Ending>) {
        let finish = outcome.map_err(Error::engine).and_then(|ending| match ending {
            Ending::Done => Ok(Finish::MaxTokens),
            Ending::ContextFull => Ok(Finish::ContextFull),
            Ending::Stopped | Ending::Abandoned => self.stop.take().unwrap_or(Ok(Finish::Cancelled)),
        });
        let is_cut = finish.as_ref().is_ok_and(|&finish| finish != Finish::EndOfText);
        let held = self.text.as_mut().filter(|_| is_cut).map(|(_, reader)| reader.cut());
        self.news.close(held.into_iter().flatten().map(news_of).chain([News::End(finish)]));
    }
}
