//! The transport: connections, guards, bodies and streams.

mod exchange;
pub mod guard;
mod intake;
pub mod listen;
pub mod routes;
mod socket;
mod stream;

use crate::{error::Error, log::RequestLog};
use axum::{
    body::Body,
    extract::Request,
    http::{HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};

/// The response header that names the fields of a request that were ignored.
const IGNORED: &str = "lowbeam-ignored";

fn respond(content_type: &'static str, body: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, content_type)], body.into()).into_response()
}

fn json(body: impl Into<Body>) -> Response {
    respond("application/json", body)
}

fn refuse(path: &str, error: &Error) -> Response {
    let mut response = json(error.for_path(path).to_string());
    *response.status_mut() = StatusCode::from_u16(error.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response.extensions_mut().insert(error.clone());
    let (name, value) = match error.status {
        401 => (header::WWW_AUTHENTICATE, "Bearer"),
        429 | 503 => (header::RETRY_AFTER, "1"),
        _ => return response,
    };
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}

/// Gives each request its line in the log.
async fn log(mut request: Request, next: Next) -> Response {
    let log = RequestLog::new(Some(format!("{} {}", request.method(), request.uri().path())));
    request.extensions_mut().insert(log.clone());
    let response = next.run(request).await;
    response.extensions().get::<Error>().into_iter().for_each(|error| log.fail(error));
    log.set_status(response.status().as_u16());
    response
}
