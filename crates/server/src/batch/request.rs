//! One request of a batch file, from its line to its outcome.

use super::{Batch, line::BatchLine};
use crate::{
    error::Result,
    generation::Run,
    protocol::{
        Findings, ParseFn, Reply, RequestContext, chat, completions,
        fields::{Object, check_size},
    },
    served::ServedModel,
    telemetry::{ReportedFields, RequestLog},
};
use serde_json::{Value, json};
use std::task::{Context, Poll, ready};

const CHAT_URL: &str = "/v1/chat/completions";
const COMPLETIONS_URL: &str = "/v1/completions";

/// The result of a request.
pub struct Outcome {
    /// The request's [`BatchLine::number`].
    pub line: usize,
    /// Its line of output.
    pub json: Value,
    /// The message, if it failed.
    pub error: Option<String>,
    /// Its fields that were ignored, unless an earlier request had them too.
    pub ignored: Vec<String>,
    pub generated_tokens: usize,
    /// How many of its answers were cut short.
    pub cut: usize,
    /// How many of those had fallen into a loop.
    pub looped: usize,
}

/// A request that has been started or refused, and has yet to give its outcome.
pub struct ActiveRequest<'a> {
    /// Its index among the requests of the batch.
    pub index: usize,
    line: BatchLine<'a>,
    hash: String,
    custom_id: Value,
    newly_ignored: Vec<String>,
    work: Result<Work>,
}

struct Work {
    run: Run,
    reply: Box<dyn Reply>,
}

impl<'a> ActiveRequest<'a> {
    /// Parses a line and starts its generations. A refusal is kept as the request's outcome.
    pub fn start(
        batch: &Batch,
        served: &ServedModel,
        reported: &ReportedFields,
        index: usize,
        line: BatchLine<'a>,
    ) -> Self {
        let json = line.parse();
        let hash = line.hash_parsed(json.as_ref());
        let findings = Findings::default();
        let mut custom_id = Value::Null;
        let work = to_object(line, json, &findings).and_then(|mut request| {
            if let Some(field) = request.take("custom_id") {
                custom_id = field.value;
            }
            start_work(batch, served, request)
        });
        Self { index, line, hash, custom_id, newly_ignored: reported.add(&findings.ignored()), work }
    }

    /// How much of the window it takes. A refused request counts as one answer.
    pub fn answer_count(&self) -> usize {
        self.work.as_ref().map_or(1, |work| work.run.answers.len())
    }

    pub fn poll(&mut self, context: &mut Context) -> Poll<Outcome> {
        if let Ok(work) = &mut self.work
            && let Err(error) = ready!(work.run.poll_unstreamed(context))
        {
            self.work = Err(error);
        }
        Poll::Ready(self.outcome())
    }

    fn outcome(&mut self) -> Outcome {
        let line = self.line.number;
        let ignored = std::mem::take(&mut self.newly_ignored);
        match &self.work {
            Ok(Work { run, reply }) => Outcome {
                line,
                json: self.output(200, serde_json::from_slice(&reply.whole_body(run)).expect("a reply is JSON")),
                error: None,
                ignored,
                generated_tokens: run.usage().generated_tokens,
                cut: run.answers.iter().filter(|answer| answer.is_cut_short()).count(),
                looped: run.answers.iter().filter(|answer| answer.has_looped()).count(),
            },
            Err(error) => Outcome {
                line,
                json: self.output(error.status, error.openai_json()),
                error: Some(error.message.clone()),
                ignored,
                generated_tokens: 0,
                cut: 0,
                looped: 0,
            },
        }
    }

    /// The line of output for a response with this HTTP status and body.
    fn output(&self, status: u16, body: Value) -> Value {
        json!({
            "id": self.line.id(),
            "custom_id": self.custom_id,
            "response": { "status_code": status, "body": body },
            "error": body.get("error"),
            "request_hash": self.hash,
        })
    }
}

/// `json` is the result of [`BatchLine::parse`].
fn to_object(line: BatchLine, json: Option<Value>, findings: &Findings) -> Result<Object> {
    match json {
        Some(json) => check_size(line.text.as_bytes()).and_then(|()| Object::from_json(json, findings)),
        // The routes' parser says what is wrong with the line, or else accepts it after a byte order mark.
        None => Object::parse(line.text.as_bytes(), findings),
    }
}

fn start_work(batch: &Batch, served: &ServedModel, mut request: Object) -> Result<Work> {
    let findings = request.findings.clone();
    let parse = route(batch, &mut request);
    let name = request.take_as::<String>("model").unwrap_or_default();
    findings.check()?;
    let target = served.resolve(&name).and_then(|name| served.named(name)).inspect_err(|_| request.accept_all())?;
    let (mut starting, reply) = RequestContext { served, target: &target, owner: "" }.prepare(parse, request)?;
    while !starting.all_started() {
        starting = starting.advance()?;
    }
    for keyword in starting.unenforced_keywords() {
        findings.ignore(&keyword);
    }
    Ok(Work { run: starting.into_run(RequestLog::silent()), reply })
}

/// Finds a line's route, and rewrites the line as a request for it. A line is OpenAI's wrapper with a `url` and a
/// `body`, or else a bare body with `messages` or a `prompt`.
fn route(batch: &Batch, request: &mut Object) -> ParseFn {
    let has_messages = request.peek("messages").is_some();
    let is_chat = if let Some(body) = request.take("body") {
        request.accept_only("method", "POST", "must be POST");
        let url = request.require("url").and_then(|url| url.one_of(&[CHAT_URL, COMPLETIONS_URL]));
        if let Some(body) = body.into_object() {
            *request = body;
        }
        url == Some(CHAT_URL)
    } else if has_messages {
        true
    } else if batch.raw {
        // A bare prompt has no limit of tokens, where the completions route has a small one by default.
        if !batch.defaults.parameters.contains_key("max_tokens") {
            request.set_default("max_tokens", (-1).into());
        }
        false
    } else {
        if let Some(prompt) = request.require_string("prompt") {
            request.set_default("messages", json!([{ "role": "user", "content": prompt }]));
        }
        true
    };
    request.accept_only("stream", false, "a file has no streams; leave it out");
    if is_chat { chat::parse } else { completions::parse }
}
