//! A refusal or a failure, in OpenAI's shape or in Anthropic's.

use lowbeam::ErrorKind;
use serde_json::{Value, json};
use std::fmt::Display;

pub type Result<T> = std::result::Result<T, Error>;

/// Messages quote what the client sent, which may be megabytes.
const QUOTED_CHARS: usize = 2000;

#[derive(Clone, Debug)]
pub struct Error {
    pub status: u16,
    pub message: String,
    pub param: Option<String>,
    pub code: Option<&'static str>,
}

impl Error {
    pub fn new(status: u16, message: impl Display) -> Self {
        Self { status, message: shorten(&message.to_string()), param: None, code: None }
    }

    /// A 400 that names the parameter.
    pub fn invalid(param: &str, problem: impl Display) -> Self {
        Self::new(400, format!("`{}`: {problem}", shorten(param))).param(param)
    }

    /// The library would not take the request.
    pub fn refused(error: lowbeam::Error) -> Self {
        match error.kind() {
            ErrorKind::ContextExceeded => Self::new(400, error).code("context_length_exceeded"),
            ErrorKind::Busy => Self::new(429, error).code("queue_full"),
            ErrorKind::InvalidInput | ErrorKind::InvalidOption | ErrorKind::Model => Self::new(400, error),
            _ => Self::new(500, error),
        }
    }

    /// A generation ended in an error.
    pub fn failed(error: lowbeam::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidInput => Self::new(500, error).code("invalid_answer"),
            _ => Self::new(500, error),
        }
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
        json!({ "type": "error", "error": { "type": kind, "message": self.message } })
    }
}

fn shorten(text: &str) -> String {
    text.char_indices().nth(QUOTED_CHARS).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}
