//! The transport: connections, guards, bodies and streams.

pub mod guard;
mod intake;
pub mod listen;
pub mod routes;
mod socket;
mod stream;

use crate::error::Error;
use axum::{
    body::Body,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use std::io::{self, Write};

fn respond(content_type: &'static str, body: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, content_type)], body.into()).into_response()
}

fn json(body: impl Into<Body>) -> Response {
    respond("application/json", body)
}

fn refuse(path: &str, error: &Error) -> Response {
    log(error);
    let mut response = json(error.for_path(path).to_string());
    *response.status_mut() = StatusCode::from_u16(error.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let (name, value) = match error.status {
        401 => (header::WWW_AUTHENTICATE, "Bearer"),
        429 | 503 => (header::RETRY_AFTER, "1"),
        _ => return response,
    };
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}

/// Only the server's own failures are logged. Other errors may quote a prompt or an answer.
fn log(error: &Error) {
    if error.status == 500 && error.code.is_none() {
        let _ = writeln!(io::stderr(), "error: a request failed: {}", error.message);
    }
}
