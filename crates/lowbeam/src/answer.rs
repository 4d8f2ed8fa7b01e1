//! A generation's other end, on the worker's thread: it steers the picks and turns tokens into parts.

use crate::{Cancel, Error, Finish, GenerateOptions, Model, Part, Result, Token, mailbox::Sender};
use lowbeam_engine::{Client, Ending, Interest, log_probabilities};
use lowbeam_text::{TextStream, Tokenizer};
use std::sync::Arc;

/// What a generation hears from the worker.
pub(crate) enum News {
    Started { cached: usize },
    Part(Part),
    End(Result<Finish>),
}

pub(crate) struct Answer {
    news: Sender<News>,
    /// A model with no tokenizer has no text.
    text: Option<(Arc<Tokenizer>, TextStream)>,
    ignore_eos: bool,
    cancel: Cancel,
    logprobs: Option<usize>,
    biases: Vec<(u32, f32)>,
    /// Why it wanted no more tokens.
    stop: Option<Finish>,
}

impl Answer {
    pub fn new(model: &Model, prompt: &[u32], options: &GenerateOptions, news: Sender<News>) -> Result<Self> {
        let tokenizer = if options.stops.is_empty() { model.tokenizer().ok() } else { Some(model.tokenizer()?) };
        let text = tokenizer.map(|tokenizer| tokenizer.inner.clone());
        Ok(Self {
            news,
            text: text.map(|tokenizer| (tokenizer.clone(), TextStream::new(tokenizer, prompt, &options.stops))),
            ignore_eos: options.ignore_eos,
            cancel: options.cancel.clone(),
            logprobs: options.logprobs,
            biases: options.biases(model.0.layout.logits)?,
            stop: None,
        })
    }

    /// Whether it needs the logits of each pick.
    pub fn is_steered(&self) -> bool {
        self.logprobs.is_some() || !self.biases.is_empty()
    }

    /// The text that a token releases.
    fn read(&mut self, id: u32) -> Option<String> {
        let (tokenizer, stream) = self.text.as_mut()?;
        if !self.ignore_eos && tokenizer.is_eos(id) {
            self.stop = Some(Finish::EndOfText);
            return None;
        }
        let text = stream.push(id);
        self.stop = stream.stopped().then_some(Finish::StopString);
        Some(text)
    }
}

fn text_news(text: Option<String>) -> Option<News> {
    text.filter(|text| !text.is_empty()).map(|text| News::Part(Part::Text(text)))
}

impl Client for Answer {
    fn interest(&self) -> Interest {
        if self.cancel.is_cancelled() || self.news.backlog().is_none() { Interest::Gone } else { Interest::Now }
    }

    fn started(&mut self, cached: usize) {
        self.news.send([News::Started { cached }]);
    }

    fn steer(&mut self, row: &mut [f32]) -> std::result::Result<(), String> {
        for &(token, bias) in &self.biases {
            row[token as usize] = (row[token as usize] + bias).max(f32::MIN);
        }
        Ok(())
    }

    fn token(&mut self, id: u32, logits: Option<&[f32]>) -> bool {
        let (logprob, top) = logits.zip(self.logprobs).map(|(row, top)| log_probabilities(row, id, top)).unzip();
        let token = News::Part(Part::Token(Token { id, logprob, top: top.unwrap_or_default() }));
        let text = text_news(self.read(id));
        self.news.send([token].into_iter().chain(text));
        self.stop.is_none()
    }

    fn end(mut self: Box<Self>, outcome: lowbeam_engine::Result<Ending>) {
        let finish = outcome.map_err(Error::engine).map(|ending| match ending {
            Ending::Done => Finish::MaxTokens,
            Ending::ContextFull => Finish::ContextFull,
            Ending::Stopped | Ending::Abandoned => self.stop.unwrap_or(Finish::Cancelled),
        });
        let held = self.text.as_mut().filter(|_| finish.is_ok()).map(|(_, stream)| stream.finish());
        self.news.close(text_news(held).into_iter().chain([News::End(finish)]));
    }
}
