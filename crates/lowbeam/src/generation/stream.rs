//! The caller's end of a generation: the answer as a stream of parts.

use super::{
    client::{Event, GenerationClient},
    options::GenerateOptions,
    part::{Finish, Part},
};
use crate::{
    cancel::Cancel,
    error::Result,
    model::Model,
    text::Message,
    vision::PromptImages,
    worker::mailbox::{Receiver, block_on},
};
use lowbeam_engine::Request;
use lowbeam_plan::Images;
use lowbeam_text::Form;
use std::{
    fmt,
    task::{Context, Poll, ready},
};

/// An answer, as an iterator over its pieces of text. The model works on it, in one batch with any others, whether or
/// not it is read. Dropping it stops that work within a step.
#[must_use = "dropping it stops the work"]
pub struct Generation<'chat> {
    /// It is `None` once the answer has ended. Dropping it tells the engine to stop.
    events: Option<Receiver<Event>>,
    cancel: Cancel,
    prompt_tokens: usize,
    cached_tokens: usize,
    prefilled_tokens: Option<usize>,
    unenforced_keywords: Vec<&'static str>,
    tokens: Vec<u32>,
    text: String,
    finish: Option<Finish>,
    /// The messages of the chat that is waiting for this answer. The last of them is the user's question.
    pub(super) chat_history: Option<&'chat mut Vec<Message>>,
    /// Keeps the worker alive.
    _model: Model,
}

impl Generation<'_> {
    /// Completes a request that has its prompt, and hands it to the engine. `form` says how to parse the answer.
    pub(super) fn start(model: &Model, request: Request, form: Form, options: &GenerateOptions) -> Result<Self> {
        Self::start_with_images(model, request, PromptImages::default(), form, options)
    }

    /// The same for a prompt that may have images. They are encoded last, when nothing else can refuse the request.
    pub(super) fn start_with_images(
        model: &Model,
        mut request: Request,
        images: PromptImages,
        form: Form,
        options: &GenerateOptions,
    ) -> Result<Self> {
        let options = &options.with_defaults(&model.shared.answer_defaults);
        options.check()?;
        model.check(&request)?;
        request.sampling = options.sampling(&model.shared.sampling)?;
        request.max_tokens = options.max_tokens.unwrap_or(usize::MAX);
        request.skill = model.request_skill();
        request.scope.salt = options.cache_salt.clone();
        request.scope.end_user = options.end_user.clone();
        request.group = options.group;
        if options.prompt_logprobs.is_some() {
            request.logits_from = Some(0);
        }

        let (sender, events) = model.worker()?.open_mailbox()?;
        let client = GenerationClient::new(model, &request.prompt, form, options, sender)?;
        request.has_logits_processor = client.needs_logits();
        let prompt_tokens = request.prompt.len();
        let unenforced_keywords = client.unenforced_keywords();
        let encoded = match &model.shared.vision {
            Some(vision) => vision.encode(&images, &request.scope, &options.cancel)?,
            None => Some(Images::default()),
        };
        // If it was cancelled meanwhile, the engine never sees it, and the first poll ends it.
        if let Some(images) = encoded {
            model.worker()?.add(Request { images, ..request }, client);
        }
        Ok(Self {
            events: Some(events),
            cancel: options.cancel.clone(),
            prompt_tokens,
            cached_tokens: 0,
            prefilled_tokens: None,
            unenforced_keywords,
            tokens: Vec::new(),
            text: String::new(),
            finish: None,
            chat_history: None,
            _model: model.clone(),
        })
    }

    /// Waits for the next part. An error is the last.
    pub fn next_part(&mut self) -> Option<Result<Part>> {
        block_on(|context| self.poll_part(context))
    }

    /// [`next_part`](Self::next_part) for any async runtime: `poll_fn(|context| answer.poll_part(context)).await`.
    pub fn poll_part(&mut self, context: &mut Context) -> Poll<Option<Result<Part>>> {
        while let Some(events) = &self.events {
            if self.cancel.is_cancelled() {
                self.end(Finish::Cancelled);
                break;
            }
            match ready!(events.poll(context)) {
                Ok(Event::Started { cached_tokens }) => {
                    self.cached_tokens = cached_tokens;
                    self.prefilled_tokens = Some(cached_tokens);
                }
                Ok(Event::Prefilled { tokens }) => self.prefilled_tokens = Some(tokens),
                Ok(Event::Part(part)) => {
                    self.record(&part);
                    return Poll::Ready(Some(Ok(part)));
                }
                Ok(Event::End(Ok(finish))) => self.end(finish),
                Ok(Event::End(Err(error))) | Err(error) => {
                    self.end(Finish::Failed);
                    return Poll::Ready(Some(Err(error)));
                }
            }
        }
        Poll::Ready(None)
    }

    /// Waits for the end and returns the whole answer, with any pieces already taken.
    pub fn text(&mut self) -> Result<String> {
        while let Some(part) = self.next_part() {
            part?;
        }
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

    /// The tokens of the prompt that were in the prefix cache and need no prefill; known from the first part on.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// The tokens of the prompt that have been prefilled or found in the cache, as of the last poll. `None` while the
    /// generation waits in the queue.
    pub fn prefilled_tokens(&self) -> Option<usize> {
        self.prefilled_tokens
    }

    /// The keywords of its JSON schemas that cannot be enforced while sampling, such as `uniqueItems`. A finished
    /// answer that breaks one of a [`Constraint`](crate::Constraint) or of a [strict](crate::Tool::strict) tool is an
    /// error.
    pub fn unenforced_keywords(&self) -> &[&'static str] {
        &self.unenforced_keywords
    }

    /// Adds a part to the answer so far.
    fn record(&mut self, part: &Part) {
        match part {
            Part::Token(token) => {
                self.tokens.push(token.id);
                self.prefilled_tokens = Some(self.prompt_tokens);
            }
            Part::Text(text) => self.text += text,
            Part::PromptToken(_) | Part::Reasoning(_) | Part::ToolCall(_) | Part::ToolArguments(_) => {}
        }
    }

    /// Stops the work, and ends the chat's turn if there is one: it gains the answer, or else loses the question.
    fn end(&mut self, finish: Finish) {
        self.events = None;
        self.finish = Some(finish);
        let Some(history) = self.chat_history.take() else { return };
        let is_unanswered = finish == Finish::Failed || (finish == Finish::Cancelled && self.text.is_empty());
        if is_unanswered {
            history.pop();
        } else {
            history.push(Message::assistant(&self.text));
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
        if self.events.is_some() {
            self.end(Finish::Cancelled);
        }
    }
}

impl fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Generation").field("text", &self.text).field("finish", &self.finish).finish_non_exhaustive()
    }
}
