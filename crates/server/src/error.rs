//! A refusal or a failure, in OpenAI's shape or in Anthropic's.

use lowbeam::{ContextOverflow, ErrorKind};
use serde_json::{Value, json};
use std::fmt::Display;

pub type Result<T> = std::result::Result<T, Error>;

/// Messages quote what the client sent, which may be megabytes.
const QUOTED_CHARS: usize = 2000;

#[derive(Clone, Debug)]
pub struct Error {
    pub status: u16,
    pub message: String,
    /// The message without anything that it quotes, for the log.
    pub reason: String,
    pub param: Option<String>,
    pub code: Option<&'static str>,
    overflow: Option<ContextOverflow>,
}

impl Error {
    pub fn new(status: u16, message: impl Display) -> Self {
        let message = shorten(&message.to_string());
        Self { status, reason: without_quotes(&message), message, param: None, code: None, overflow: None }
    }

    /// A 400 that names the parameter.
    pub fn invalid(param: &str, problem: impl Display) -> Self {
        Self::new(400, format!("`{}`: {problem}", shorten(param))).param(param)
    }

    /// One refusal for all of a request's problems, of which some may be unlisted.
    pub fn join(problems: &[Self], unlisted: usize) -> Option<Self> {
        let (first, others) = problems.split_first()?;
        if others.is_empty() {
            return Some(first.clone());
        }
        let list = |text: fn(&Self) -> &str| {
            let numbered: String =
                (1..).zip(problems).map(|(n, problem)| format!(" ({n}) {}.", text(problem))).collect();
            let more = if unlisted > 0 { format!(" And {unlisted} more.") } else { String::new() };
            format!("the request has {} problems:{numbered}{more}", problems.len() + unlisted)
        };
        Some(Self { status: 400, message: list(|it| &it.message), reason: list(|it| &it.reason), ..first.clone() })
    }

    /// The library would not take the request.
    pub fn refused(error: lowbeam::Error) -> Self {
        if let Some(overflow) = error.context_overflow() {
            // Agents compact their conversation on OpenAI's words. Those of chat and of Responses differ.
            let message = format!(
                "This model's maximum context length is {} tokens. However, your messages resulted in {} tokens. Your \
                 input exceeds the context window of this model; please reduce the length of the messages, or raise the \
                 server's --context.",
                overflow.context, overflow.prompt_tokens
            );
            return Self { overflow: Some(overflow), ..Self::new(400, message).code("context_length_exceeded") };
        }
        match error.kind() {
            ErrorKind::Busy => Self::new(429, error).code("queue_full"),
            ErrorKind::InvalidInput => Self::about_text(400, error),
            ErrorKind::InvalidOption | ErrorKind::Model => Self::new(400, error),
            _ => Self::new(500, error),
        }
    }

    /// A generation ended in an error.
    pub fn failed(error: lowbeam::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidInput => Self::about_text(500, error).code("invalid_answer"),
            ErrorKind::OutOfMemory => Self::new(503, error).code("out_of_memory"),
            _ => Self::new(500, error),
        }
    }

    /// After its first colon, such a message may show any part of a prompt or an answer. A tool's name is not counted.
    fn about_text(status: u16, error: lowbeam::Error) -> Self {
        let mut error = Self::new(status, error);
        let details = error.reason.match_indices(": ").find(|&(at, _)| !error.reason[..at].ends_with('`'));
        error.reason.truncate(details.map_or(error.reason.len(), |(at, _)| at));
        error
    }

    pub fn status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    pub fn param(self, param: &str) -> Self {
        Self { param: Some(shorten(param)), ..self }
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// In the shape that the client of this path expects.
    pub fn for_path(&self, path: &str) -> Value {
        if path.starts_with("/v1/messages") { self.anthropic() } else { self.openai() }
    }

    pub fn openai(&self) -> Value {
        let kind = match self.status {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }

    /// In a stream of Responses. The event has the cause at its top, and the official client raises only on an `error` key.
    pub fn event(&self, code: Option<&str>) -> Value {
        json!({ "type": "error", "code": code, "message": self.message, "param": null, "error": self.openai()["error"] })
    }

    pub fn anthropic(&self) -> Value {
        let kind = match self.status {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            408 => "timeout_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let mut error = json!({ "type": kind, "message": self.message });
        // Claude Code compacts on these very words, and the SDK sends a lost thread again on this code.
        if let Some(ContextOverflow { prompt_tokens, context, .. }) = self.overflow {
            error["message"] = format!("prompt is too long: {prompt_tokens} tokens > {context} maximum").into();
        }
        if self.code == Some("thread_not_found") {
            error["details"] = json!({ "error_code": self.code });
        }
        json!({ "type": "error", "error": error })
    }
}

/// Takes out whatever stands in double quotes, which is how messages show a client's values.
fn without_quotes(message: &str) -> String {
    let mut plain = String::new();
    let mut is_quoted = false;
    let mut characters = message.chars();
    while let Some(c) = characters.next() {
        match c {
            '"' => {
                plain.extend((!is_quoted).then_some('…'));
                is_quoted = !is_quoted;
            }
            '\\' if is_quoted => drop(characters.next()),
            _ if is_quoted => {}
            _ => plain.push(c),
        }
    }
    plain
}

fn shorten(text: &str) -> String {
    text.char_indices().nth(QUOTED_CHARS).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}
