//! Builds HTTP responses.

use crate::error::Error;
use axum::{
    body::Body,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};

/// The response header that names the fields of a request that were ignored.
pub const IGNORED_HEADER: &str = "lowbeam-ignored";

pub fn typed_response(content_type: &'static str, body: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, content_type)], body.into()).into_response()
}

pub fn json_response(body: impl Into<Body>) -> Response {
    typed_response("application/json", body)
}

/// The error in the shape of the protocol that `path` belongs to. The response also carries it as an extension, for the
/// log.
pub fn error_response(path: &str, error: &Error) -> Response {
    let mut response = json_response(error.json_for_path(path).to_string());
    *response.status_mut() = StatusCode::from_u16(error.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response.extensions_mut().insert(error.clone());
    let headers = response.headers_mut();
    if error.status == 401 {
        headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    } else if matches!(error.status, 429 | 503) {
        headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}
