//! An answer as it is made.

use crate::{
    Cancel, Chat, GenerateOptions, Model, Result,
    answer::{Answer, News},
    mailbox::{Receiver, block_on, mailbox},
};
use lowbeam_engine::{Request, Scope};
use lowbeam_text::Form;
use std::{
    fmt,
    task::{Context, Poll, ready},
};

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
    /// It had no limit of tokens, and repeated one cycle for hundreds of them.
    Repetition,
    /// Its [`Cancel`] flag was set.
    Cancelled,
    /// The iterator returned an error.
    Failed,
}

/// A piece of an answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Part {
    /// Each generated token comes before whatever text it releases. The one that ends the answer comes too.
    Token(Token),
    /// With [`GenerateOptions::prompt_logprobs`], each token of the prompt, before all other parts. The first has no
    /// log-probability.
    PromptToken(Token),
    /// More of the answer's text; never empty.
    Text(String),
    /// More of the reasoning that precedes the text, without its markers; never empty. A raw prompt has none.
    Reasoning(String),
    /// A new call of the tool with this name.
    ToolCall(String),
    /// More of the last call's arguments. Unless the answer is cut short, they join to a JSON object.
    ToolArguments(String),
}

/// A token of the answer, or of the prompt.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its number in the vocabulary.
    pub id: u32,
    /// With [`GenerateOptions::logprobs`], the logarithm of its probability by the model's own logits.
    pub logprob: Option<f32>,
    /// Likewise for the likeliest tokens, best first.
    pub top: Vec<(u32, f32)>,
}

/// An answer, as an iterator over its pieces of text. The model works on it, in one batch with any others, whether or
/// not it is read. Dropping it stops that work within a step.
#[must_use = "dropping it stops the work"]
pub struct Generation<'chat> {
    /// Until the answer ends.
    news: Option<Receiver<News>>,
    cancel: Cancel,
    prompt_tokens: usize,
    cached_tokens: usize,
    prefilled_tokens: Option<usize>,
    unenforced_keywords: Vec<&'static str>,
    tokens: Vec<u32>,
    text: String,
    finish: Option<Finish>,
    /// Gets the answer at the end.
    pub(crate) chat: Option<&'chat mut Chat>,
    /// Keeps the worker alive.
    _model: Model,
}

impl Generation<'_> {
    pub(crate) fn start(model: &Model, request: Request, form: Form, options: &GenerateOptions) -> Result<Self> {
        options.check()?;
        model.check(&request)?;
        let (sampling, max_tokens) = (options.sampling(&model.0.sampling)?, options.max_tokens.unwrap_or(usize::MAX));
        let (sender, news) = mailbox(model.0.worker.permit()?);
        let (answer, prompt_tokens) =
            (Answer::new(model, &request.prompt, form, options, sender)?, request.prompt.len());
        let unenforced_keywords = answer.unenforced_keywords();
        let steered = answer.is_steered();
        let logits_from = options.prompt_logprobs.map(|_| 0);
        let scope = Scope { salt: options.cache_salt.clone(), end_user: options.end_user.clone(), ..request.scope };
        let (skill, group) = (model.applied(), options.group);
        let request = Request { sampling, max_tokens, steered, logits_from, skill, scope, group, ..request };
        model.0.worker.add(request, answer);
        Ok(Self {
            news: Some(news),
            cancel: options.cancel.clone(),
            prompt_tokens,
            cached_tokens: 0,
            prefilled_tokens: None,
            unenforced_keywords,
            tokens: Vec::new(),
            text: String::new(),
            finish: None,
            chat: None,
            _model: model.clone(),
        })
    }

    /// Waits for the next part. An error is the last.
    pub fn next_part(&mut self) -> Option<Result<Part>> {
        block_on(|context| self.poll_part(context))
    }

    /// [`next_part`](Self::next_part) for any async runtime: `poll_fn(|context| answer.poll_part(context)).await`.
    pub fn poll_part(&mut self, context: &mut Context) -> Poll<Option<Result<Part>>> {
        while let Some(news) = &self.news {
            let news = match self.cancel.is_cancelled() {
                true => News::End(Ok(Finish::Cancelled)),
                false => ready!(news.poll(context)).unwrap_or_else(|error| News::End(Err(error))),
            };
            match news {
                News::Started { cached } => {
                    self.cached_tokens = cached;
                    self.prefilled_tokens = Some(cached);
                }
                News::Progress { tokens } => self.prefilled_tokens = Some(tokens),
                News::Part(part) => {
                    match &part {
                        Part::Token(token) => {
                            self.tokens.push(token.id);
                            self.prefilled_tokens = Some(self.prompt_tokens);
                        }
                        Part::Text(text) => self.text += text,
                        Part::PromptToken(_) | Part::Reasoning(_) | Part::ToolCall(_) | Part::ToolArguments(_) => {}
                    }
                    return Poll::Ready(Some(Ok(part)));
                }
                News::End(Ok(finish)) => self.end(finish),
                News::End(Err(error)) => {
                    self.end(Finish::Failed);
                    return Poll::Ready(Some(Err(error)));
                }
            }
        }
        Poll::Ready(None)
    }

    /// Waits for the end and returns the whole answer, with any pieces already taken.
    pub fn text(&mut self) -> Result<String> {
        self.try_for_each(|piece| piece.map(drop))?;
        Ok(self.text.clone())
    }

    /// The tokens taken so far, the one that ended the answer included.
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

    /// The tokens of the prompt that were in the cache and are not read again; known from the first part on.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// The tokens of the prompt that the model has read or found in the cache, as of the last poll. `None` while the
    /// generation waits in the queue.
    pub fn prefilled_tokens(&self) -> Option<usize> {
        self.prefilled_tokens
    }

    /// The keywords of its JSON schemas that cannot be enforced while sampling, such as `uniqueItems`. A finished answer
    /// that breaks one of a [`Constraint`](crate::Constraint) or of a [strict](crate::Tool::strict) tool is an error.
    pub fn unenforced_keywords(&self) -> &[&'static str] {
        &self.unenforced_keywords
    }

    fn end(&mut self, finish: Finish) {
        (self.news, self.finish) = (None, Some(finish));
        if let Some(chat) = self.chat.take() {
            let answered = finish != Finish::Failed && !(finish == Finish::Cancelled && self.text.is_empty());
            chat.end_turn(answered.then_some(&self.text));
        }
    }
}

impl Iterator for Generation<'_> {
    /// Never an empty text. An error is the last item.
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.next_part()? {
                Ok(Part::Text(text)) => return Some(Ok(text)),
                Ok(_) => {}
                Err(error) => return Some(Err(error)),
            }
        }
    }
}

impl Drop for Generation<'_> {
    fn drop(&mut self) {
        if self.news.is_some() {
            self.end(Finish::Cancelled);
        }
    }
}

impl fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Generation").field("text", &self.text).field("finish", &self.finish).finish_non_exhaustive()
    }
}
