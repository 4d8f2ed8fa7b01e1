//! The middleware that decides who may ask. It checks the `Host`, the `Origin` and the API key, and answers for CORS.

use super::{
    page::PAGE_FILES,
    response::{IGNORED_HEADER, error_response},
};
use crate::{
    error::{Error, Result},
    sites::AllowedSites,
};
use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use sha2::{Digest, Sha256};
use std::sync::Arc;
use subtle::ConstantTimeEq;

/// A digest of a request's API key, which is what its stored replies and its cached prefixes belong to.
#[derive(Clone)]
pub struct Owner(pub String);

/// What a request must show to be let in.
#[derive(Default)]
pub struct Guard {
    /// The SHA-256 of each API key. Digests all have one length, so comparing them does not give away a key's.
    key_digests: Vec<[u8; 32]>,
    pub sites: AllowedSites,
}

impl Guard {
    pub fn add_key(&mut self, key: &str) {
        self.key_digests.push(Sha256::digest(key).into());
    }

    fn check_site(&self, headers: &HeaderMap) -> Result<()> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        self.sites.check(text(header::HOST).as_deref(), text(header::ORIGIN).as_deref())
    }

    /// A server that needs no key takes any, and still keeps their owners apart.
    fn check_key(&self, headers: &HeaderMap) -> Result<Owner> {
        let offered_keys = [bearer_token(headers), headers.get("x-api-key").map(HeaderValue::as_bytes)];
        let mut offered_digests = offered_keys.into_iter().flatten().map(Sha256::digest);
        let accepted = if self.key_digests.is_empty() {
            offered_digests.next().or_else(|| Some(Sha256::digest("")))
        } else {
            offered_digests.find(|offered| self.key_digests.iter().any(|key| offered[..].ct_eq(key).into()))
        };
        if let Some(digest) = accepted {
            return Ok(Owner(format!("{digest:x}")));
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or as `x-api-key`";
        Err(Error::new(401, message).code("invalid_api_key"))
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"Bearer ";
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME).then_some(token)
}

/// Probes and scrapers have no key, and the chat page must load before it can ask for one.
fn needs_no_key(path: &str) -> bool {
    ["/health", "/metrics"].contains(&path) || PAGE_FILES.iter().any(|file| file.path == path)
}

/// The middleware. A request whose key it has checked goes on with its [`Owner`] as an extension.
pub async fn check(State(guard): State<Arc<Guard>>, mut request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let headers = request.headers();
    if let Err(error) = guard.check_site(headers) {
        return error_response(path, &error);
    }
    let origin = headers.get(header::ORIGIN).cloned();
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        cors_preflight(headers)
    } else if needs_no_key(path) {
        next.run(request).await
    } else {
        match guard.check_key(headers) {
            Ok(owner) => {
                request.extensions_mut().insert(owner);
                next.run(request).await
            }
            Err(error) => error_response(path, &error),
        }
    };
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    if let Some(origin) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(IGNORED_HEADER));
    }
    response
}

/// Lets an origin that has passed the check send whatever headers it asks for.
fn cors_preflight(request_headers: &HeaderMap) -> Response {
    let mut response = StatusCode::NO_CONTENT.into_response();
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST, DELETE"));
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    if let Some(requested) = request_headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, requested.clone());
    }
    response
}
