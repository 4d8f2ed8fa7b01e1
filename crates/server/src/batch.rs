//! Requests from the lines of a file, with no HTTP. Input and output are those of OpenAI's batches.

use crate::{
    error::{Error, Result},
    job::Served,
    limits,
    log::{RequestLog, Told},
    protocol::{self, Defaults, Findings, Parse, Reply, chat, completions, fields::Object},
    run::{End, Run},
};
use lowbeam::{Cancel, Model};
use serde_json::{Value, json, value::RawValue};
use sha2::{Digest, Sha256};
use std::{
    collections::BTreeMap,
    future, io,
    task::{Context, Poll},
};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

/// How a file's requests are answered.
pub struct Batch {
    pub model: Model,
    pub name: String,
    /// Those that a request may name as its `model`.
    pub skills: Vec<(String, Model)>,
    /// The answers to keep under way. The model's queue must hold [`Batch::queue`] of that.
    pub window: usize,
    pub defaults: Defaults,
    /// Whether a bare `prompt` is continued as it is. Otherwise it is a user's message.
    pub raw: bool,
}

/// A request as a file has it.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    /// From 1: of its line or, in a JSON list, of its item.
    pub number: usize,
    pub text: &'a str,
}

impl Line<'_> {
    /// What its outcome is called.
    pub fn id(&self) -> String {
        format!("line-{}", self.number)
    }

    /// Ties an outcome to its request, however that is spaced and wherever it stands.
    pub fn hash(&self) -> String {
        let compact = serde_json::from_str::<Value>(self.text).map_or(self.text.into(), |value| value.to_string());
        format!("{:.16x}", Sha256::digest(compact))
    }

    pub fn custom_id(&self) -> Value {
        serde_json::from_str::<Value>(self.text).unwrap_or_default()["custom_id"].clone()
    }
}

/// The result of a request.
pub struct Outcome {
    /// Of the request, from 1.
    pub line: usize,
    pub json: Value,
    pub error: Option<String>,
    /// The fields that it is the first to have had ignored.
    pub ignored: Vec<String>,
    pub generated_tokens: usize,
    /// The answers that a limit ended.
    pub cut: usize,
    /// Those of them that had fallen into a loop.
    pub looped: usize,
}

struct Request<'a> {
    /// Among the requests, from 0.
    index: usize,
    line: Line<'a>,
    id: Value,
    ignored: Vec<String>,
    work: Result<(Run, Box<dyn Reply>)>,
}

impl Batch {
    /// The last request to enter the window may reach past it.
    pub fn queue(window: usize) -> usize {
        window + limits::ANSWERS
    }

    /// The requests of a text: one a line, or a JSON list of them.
    pub fn requests(text: &str) -> serde_json::Result<Vec<Line<'_>>> {
        let numbered = |(number, text)| Line { number, text };
        let lines: Vec<_> = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).map(numbered).collect();
        let is_json = |line: &Line| serde_json::from_str::<&RawValue>(line.text).is_ok();
        if !text.trim_start().starts_with('[') || (lines.len() > 1 && is_json(&lines[0])) {
            return Ok(lines);
        }
        let items: Vec<&RawValue> = serde_json::from_str(text)?;
        Ok((1..).zip(items.into_iter().map(RawValue::get)).map(numbered).collect())
    }

    /// Tells `ended` of each request as it ends, and gives `write` the outcomes in the order of the lines. Once `stop` is
    /// set, it writes those that have ended, and leaves out the rest.
    pub fn run<E: From<io::Error>>(
        &self,
        requests: &[Line],
        stop: &Cancel,
        mut ended: impl FnMut(),
        mut write: impl FnMut(Outcome) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let served = Served {
            defaults: self.defaults.clone(),
            closing: stop.clone(),
            ..Served::new(self.model.clone(), &self.name)
        };
        let told = Told::default();
        served.skills.all().extend(self.skills.iter().cloned());
        let mut lines = requests.iter().copied().enumerate();
        let (mut running, mut done, mut written) = (Vec::<Request>::new(), BTreeMap::new(), 0);
        let work = future::poll_fn(|context| {
            loop {
                let mut answers: usize = running.iter().map(Request::answers).sum();
                while answers < self.window
                    && !stop.is_cancelled()
                    && let Some((index, line)) = lines.next()
                {
                    let mut id = Value::Null;
                    let findings = Findings::default();
                    let work = self.start(&served, line.text, &findings, &mut id);
                    running.push(Request { index, line, id, ignored: told.new_among(&findings.ignored()), work });
                    answers += running.last().map_or(0, Request::answers);
                }
                if running.is_empty() {
                    return Poll::Ready(std::mem::take(&mut done).into_values().try_for_each(&mut write));
                }
                let before = running.len();
                running.retain_mut(|request| {
                    let Poll::Ready(outcome) = request.poll(context) else { return true };
                    if outcome.error.is_none() || !stop.is_cancelled() {
                        done.insert(request.index, outcome);
                        ended();
                    }
                    false
                });
                while let Some(outcome) = done.remove(&written) {
                    write(outcome)?;
                    written += 1;
                }
                if running.len() == before {
                    return Poll::Pending;
                }
            }
        });
        tokio::runtime::Builder::new_current_thread().build()?.block_on(work)
    }

    fn start(&self, served: &Served, line: &str, findings: &Findings, id: &mut Value) -> Result<(Run, Box<dyn Reply>)> {
        if line.len() > limits::BODY_BYTES {
            return Err(Error::new(413, format!("the line is over the limit of {} MiB", limits::BODY_BYTES >> 20)));
        }
        let mut request = Object::parse(line.as_bytes(), findings)?;
        *id = request.take("custom_id").map_or(Value::Null, |field| field.value);
        let parse = self.route(&mut request);
        findings.check()?;
        let (mut starting, reply) = protocol::Context { served, owner: "" }.read(parse, request)?;
        while !starting.is_done() {
            starting = starting.advance()?;
        }
        starting.unenforced().for_each(|name| findings.ignore(&name));
        Ok((starting.into_run(RequestLog::new(None)), reply))
    }

    /// Finds a line's route, and makes the line a request for it.
    fn route(&self, request: &mut Object) -> Parse {
        let mut is_chat = request.peek("messages").is_some() || !self.raw;
        if let Some(body) = request.take("body") {
            request.only("method", "POST", "must be POST");
            is_chat = request.need("url").and_then(|url| url.one_of(&[CHAT, COMPLETIONS])) == Some(CHAT);
            if let Some(body) = body.object() {
                *request = body;
            }
        } else if !is_chat && !self.defaults.parameters.contains_key("max_tokens") {
            request.fill("max_tokens", (-1).into());
        } else if is_chat
            && request.peek("messages").is_none()
            && let Some(prompt) = request.string("prompt")
        {
            request.fill("messages", json!([{ "role": "user", "content": prompt }]));
        }
        request.only("stream", false, "a file has no streams; leave it out");
        if is_chat { chat::parse } else { completions::parse }
    }
}

impl Request<'_> {
    fn answers(&self) -> usize {
        self.work.as_ref().map_or(1, |(run, _)| run.answers.len())
    }

    fn poll(&mut self, context: &mut Context) -> Poll<Outcome> {
        if let Ok((run, _)) = &mut self.work
            && let Err(error) = std::task::ready!(run.poll(context, &mut |_, _, _| {}))
        {
            self.work = Err(error);
        }
        let (status, body, error, generated_tokens, cut) = match &self.work {
            Ok((run, reply)) => {
                let body = serde_json::from_slice(&reply.whole(run)).expect("a reply is JSON");
                (200, body, None, run.usage().generated, run.answers.iter().filter(|answer| answer.is_cut()).count())
            }
            Err(error) => (error.status, error.openai(), Some(error.message.clone()), 0, 0),
        };
        let json = json!({
            "id": self.line.id(),
            "custom_id": self.id,
            "response": { "status_code": status, "body": body },
            "error": body.get("error"),
            "request_hash": self.line.hash(),
        });
        Poll::Ready(Outcome {
            line: self.line.number,
            json,
            error,
            ignored: std::mem::take(&mut self.ignored),
            generated_tokens,
            cut,
            looped: self
                .work
                .iter()
                .flat_map(|(run, _)| &run.answers)
                .filter(|it| matches!(it.end, Some(End::Repetition)))
                .count(),
        })
    }
}
