//! A refusal or a failure, and its JSON in the shape of each protocol.

use crate::limits;
use lowbeam::{ContextOverflow, ErrorKind};
use serde_json::{Value, json};
use std::fmt::Display;

pub type Result<T> = std::result::Result<T, Error>;

/// Where a message is cut off. Messages quote what the client sent, which may be megabytes.
const MAX_MESSAGE_CHARS: usize = 2000;

/// The routes whose errors have llama-server's shape.
const LLAMA_PATHS: [&str; 4] = ["/completion", "/completions", "/infill", "/props"];

/// An error as a client is told of it.
#[derive(Clone, Debug)]
pub struct Error {
    /// The HTTP status.
    pub status: u16,
    pub message: String,
    /// The message without the client's text, which the log must never hold.
    pub log_message: String,
    /// The path of the request's field that is at fault, such as `messages[0].role`.
    pub param: Option<String>,
    /// A name that programs can match, such as `model_not_found`.
    pub code: Option<&'static str>,
    /// The sizes, if the prompt did not fit the context. Some protocols give them in their own way.
    overflow: Option<ContextOverflow>,
}

impl Error {
    /// Any text of the client's in `message` must stand in double quotes, as `{:?}` puts it, to stay out of the log.
    pub fn new(status: u16, message: impl Display) -> Self {
        let message = shorten(&message.to_string());
        let log_message = without_quoted_text(&message);
        Self { status, message, log_message, param: None, code: None, overflow: None }
    }

    /// A 400 that names the parameter.
    pub fn invalid(param: &str, problem: impl Display) -> Self {
        Self::new(400, format!("`{}`: {problem}", shorten(param))).param(param)
    }

    pub fn too_large() -> Self {
        let text = limits::JSON_BYTES >> 20;
        let all = limits::BODY_BYTES >> 20;
        Self::new(413, format!("the request is over the limit of {text} MiB, or {all} MiB with its images"))
    }

    pub fn shutting_down() -> Self {
        Self::new(503, "the server is shutting down; send the request again")
    }

    /// One refusal for all of a request's problems, or `None` if it has none. `unlisted` counts further problems that
    /// were not kept.
    pub fn combine(problems: &[Self], unlisted: usize) -> Option<Self> {
        let (first, others) = problems.split_first()?;
        if others.is_empty() {
            return Some(first.clone());
        }
        let list = |text_of: fn(&Self) -> &str| {
            let mut text = format!("the request has {} problems:", problems.len() + unlisted);
            for (number, problem) in (1..).zip(problems) {
                text += &format!(" ({number}) {}.", text_of(problem));
            }
            if unlisted > 0 {
                text += &format!(" And {unlisted} more.");
            }
            text
        };
        let message = list(|problem| &problem.message);
        let log_message = list(|problem| &problem.log_message);
        Some(Self { status: 400, message, log_message, ..first.clone() })
    }

    /// For a request that the library would not start.
    pub fn refused(error: lowbeam::Error) -> Self {
        if let Some(overflow) = error.context_overflow() {
            // Agents compact their conversation when they see OpenAI's words. Those of chat and of Responses differ,
            // so the message has both.
            let message = format!(
                "This model's maximum context length is {} tokens. However, your messages resulted in {} tokens. Your \
                 input exceeds the context window of this model; please reduce the length of the messages, or raise \
                 the server's --context.",
                overflow.context, overflow.prompt_tokens
            );
            return Self { overflow: Some(overflow), ..Self::new(400, message).code("context_length_exceeded") };
        }
        match error.kind() {
            ErrorKind::Busy => Self::new(429, error).code("queue_full"),
            ErrorKind::InvalidInput => Self::with_private_details(400, error),
            ErrorKind::InvalidOption | ErrorKind::Model => Self::new(400, error),
            _ => Self::new(500, error),
        }
    }

    /// For a request to a model that is for another task.
    pub fn wrong_task(error: lowbeam::Error) -> Self {
        Self::new(400, error).param("model").code("model_not_supported")
    }

    /// For a generation that ended in an error.
    pub fn failed(error: lowbeam::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidInput => Self::with_private_details(500, error).code("invalid_answer"),
            ErrorKind::OutOfMemory => Self::new(503, error).code("out_of_memory"),
            _ => Self::new(500, error),
        }
    }

    /// For a message that may show any part of a prompt or an answer after its first colon. The log gets only what
    /// comes before that. A colon that follows a tool's name in backticks does not count.
    fn with_private_details(status: u16, error: lowbeam::Error) -> Self {
        let mut error = Self::new(status, error);
        let mut colons = error.log_message.match_indices(": ").map(|(offset, _)| offset);
        if let Some(offset) = colons.find(|&offset| !error.log_message[..offset].ends_with('`')) {
            error.log_message.truncate(offset);
        }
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

    /// The JSON in the shape that a client of this URL path expects.
    pub fn json_for_path(&self, path: &str) -> Value {
        if path.starts_with("/v1/messages") {
            self.anthropic_json()
        } else if path.starts_with("/api/") {
            self.ollama_json()
        } else if LLAMA_PATHS.contains(&path) {
            self.llama_json()
        } else {
            self.openai_json()
        }
    }

    pub fn ollama_json(&self) -> Value {
        json!({ "error": self.message })
    }

    /// The shape of llama-server's own routes.
    pub fn llama_json(&self) -> Value {
        let kind = match self.status {
            _ if self.overflow.is_some() => "exceed_context_size_error",
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            429 | 503 => "unavailable_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let mut error = json!({ "code": self.status, "message": self.message, "type": kind });
        if let Some(ContextOverflow { prompt_tokens, context, .. }) = self.overflow {
            error["n_prompt_tokens"] = prompt_tokens.into();
            error["n_ctx"] = context.into();
        }
        json!({ "error": error })
    }

    pub fn openai_json(&self) -> Value {
        let kind = match self.status {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }

    /// The event for a stream of `/v1/responses`. The protocol has the cause at the top level, but the official client
    /// raises only on an `error` key, so the event has both.
    pub fn responses_event(&self, code: Option<&str>) -> Value {
        json!({
            "type": "error",
            "code": code,
            "message": self.message,
            "param": null,
            "error": self.openai_json()["error"],
        })
    }

    pub fn anthropic_json(&self) -> Value {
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
        // Claude Code compacts its conversation on these very words.
        if let Some(ContextOverflow { prompt_tokens, context, .. }) = self.overflow {
            error["message"] = format!("prompt is too long: {prompt_tokens} tokens > {context} maximum").into();
        }
        // The SDK sends a lost thread again on this code.
        if self.code == Some("thread_not_found") {
            error["details"] = json!({ "error_code": self.code });
        }
        json!({ "type": "error", "error": error })
    }
}

/// Replaces whatever stands in double quotes with `…`.
fn without_quoted_text(message: &str) -> String {
    let mut plain = String::new();
    let mut in_quotes = false;
    let mut characters = message.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' if in_quotes => in_quotes = false,
            '"' => {
                plain.push('…');
                in_quotes = true;
            }
            // The escaped character may be a quote, which then closes nothing.
            '\\' if in_quotes => {
                characters.next();
            }
            _ if in_quotes => {}
            _ => plain.push(character),
        }
    }
    plain
}

fn shorten(text: &str) -> String {
    match text.char_indices().nth(MAX_MESSAGE_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
