//! Requests from the lines of a file, with no HTTP. Input and output are those of OpenAI's batches.

use crate::{
    error::{Error, Result},
    job::Served,
    limits,
    log::{RequestLog, Told},
    protocol::{self, Defaults, Findings, Parse, Reply, chat, completions, fields::Object},
    run::Run,
};
use lowbeam::Model;
use serde_json::{Value, json};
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
}

struct Request {
    /// Among the requests, from 0.
    index: usize,
    line: usize,
    id: Value,
    ignored: Vec<String>,
    work: Result<(Run, Box<dyn Reply>)>,
}

impl Batch {
    /// The last request to enter the window may reach past it.
    pub fn queue(window: usize) -> usize {
        window + limits::ANSWERS
    }

    /// The requests of a text, with their line numbers.
    pub fn requests(text: &str) -> impl Iterator<Item = (usize, &str)> {
        (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty())
    }

    /// Tells `ended` of each request as it ends, and gives `write` the outcomes in the order of the lines.
    pub fn run<E: From<io::Error>>(
        &self,
        text: &str,
        mut ended: impl FnMut(),
        mut write: impl FnMut(Outcome) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let served = Served { defaults: self.defaults.clone(), ..Served::new(self.model.clone(), &self.name) };
        let told = Told::default();
        served.skills.all().extend(self.skills.iter().cloned());
        let mut lines = Self::requests(text).enumerate();
        let (mut running, mut done, mut written) = (Vec::<Request>::new(), BTreeMap::new(), 0);
        let work = future::poll_fn(|context| {
            loop {
                let mut answers: usize = running.iter().map(Request::answers).sum();
                while answers < self.window
                    && let Some((index, (line, text))) = lines.next()
                {
                    let mut id = Value::Null;
                    let findings = Findings::default();
                    let work = self.start(&served, text, &findings, &mut id);
                    running.push(Request { index, line, id, ignored: told.new_among(&findings.ignored()), work });
                    answers += running.last().map_or(0, Request::answers);
                }
                if running.is_empty() {
                    return Poll::Ready(Ok(()));
                }
                let before = running.len();
                running.retain_mut(|request| {
                    let Poll::Ready(outcome) = request.poll(context) else { return true };
                    done.insert(request.index, outcome);
                    ended();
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

impl Request {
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
            "id": format!("line-{}", self.line),
            "custom_id": self.id,
            "response": { "status_code": status, "body": body },
            "error": body.get("error"),
        });
        Poll::Ready(Outcome {
            line: self.line,
            json,
            error,
            ignored: std::mem::take(&mut self.ignored),
            generated_tokens,
            cut,
        })
    }
}
