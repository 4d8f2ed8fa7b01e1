//! Who may ask: checks of `Host`, `Origin` and the API key.
//!
//! A web page can reach a local server in two ways. A request to another origin carries the page's `Origin`. A page
//! whose own name has been rebound to this address sends that name as `Host`; an IP address cannot be rebound.

use super::{IGNORED, refuse, routes};
use crate::error::{Error, Result};
use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use sha2::{Digest, Sha256};
use std::{
    net::{Ipv4Addr, Ipv6Addr},
    sync::Arc,
};
use subtle::ConstantTimeEq;

/// The names that no web page can have: this machine's own, and what Docker's containers call their host.
const LOCAL_NAMES: [&str; 2] = ["localhost", "host.docker.internal"];

/// A digest of a request's API key, which is what its stored replies and its cached prefixes belong to.
#[derive(Clone)]
pub struct Owner(pub String);

#[derive(Default)]
pub struct Guard {
    /// Digests all have one length, so comparing them does not give away a key's.
    keys: Vec<[u8; 32]>,
    pub hosts: Vec<String>,
    pub origins: Vec<String>,
}

impl Guard {
    pub fn add_key(&mut self, key: &str) {
        self.keys.push(Sha256::digest(key).into());
    }

    fn check_host(&self, host: &str) -> Result<()> {
        let name = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
        let bracketed = name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
        let address = name.parse::<Ipv4Addr>().is_ok() || bracketed.is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok());
        if address || LOCAL_NAMES.iter().any(|local| local.eq_ignore_ascii_case(name)) || lists(&self.hosts, name) {
            return Ok(());
        }
        let message = format!("the host {name:?} is not allowed; start the server with --allow-host to allow it");
        Err(Error::new(403, message).code("host_not_allowed"))
    }

    fn check_origin(&self, origin: &str, host: &str) -> Result<()> {
        let authority = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        if authority.is_some_and(|authority| authority.eq_ignore_ascii_case(host)) || lists(&self.origins, origin) {
            return Ok(());
        }
        let message = format!("the origin {origin:?} is not allowed; start the server with --allow-origin to allow it");
        Err(Error::new(403, message).code("origin_not_allowed"))
    }

    fn check_site(&self, headers: &HeaderMap) -> Result<()> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let host = text(header::HOST).ok_or_else(|| Error::new(400, "the request has no Host header"))?;
        self.check_host(&host)?;
        text(header::ORIGIN).map_or(Ok(()), |origin| self.check_origin(&origin, &host))
    }

    /// A server that needs no key takes any, and still keeps their owners apart.
    fn check_key(&self, headers: &HeaderMap) -> Result<Owner> {
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer ")).map(|(_, key)| key);
        let mut offered =
            bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes)).map(Sha256::digest);
        let accepted = match self.keys.is_empty() {
            false => offered.find(|offered| self.keys.iter().any(|key| offered[..].ct_eq(key).into())),
            true => offered.next().or_else(|| Some(Sha256::digest(""))),
        };
        if let Some(digest) = accepted {
            return Ok(Owner(format!("{digest:x}")));
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or as `x-api-key`";
        Err(Error::new(401, message).code("invalid_api_key"))
    }
}

fn lists(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(name))
}

pub async fn check(State(guard): State<Arc<Guard>>, mut request: Request, next: Next) -> Response {
    let (path, headers) = (request.uri().path(), request.headers());
    if let Err(error) = guard.check_site(headers) {
        return refuse(path, &error);
    }
    let origin = headers.get(header::ORIGIN).cloned();
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        preflight(headers)
    } else if routes::is_open(path) {
        next.run(request).await
    } else {
        match guard.check_key(headers) {
            Ok(owner) => {
                request.extensions_mut().insert(owner);
                next.run(request).await
            }
            Err(error) => refuse(path, &error),
        }
    };
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    if let Some(origin) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(IGNORED));
    }
    response
}

fn preflight(headers: &HeaderMap) -> Response {
    let allowed =
        [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"), (header::ACCESS_CONTROL_MAX_AGE, "600")];
    let asked = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    (StatusCode::NO_CONTENT, allowed, asked.map(|asked| [(header::ACCESS_CONTROL_ALLOW_HEADERS, asked)]), ())
        .into_response()
}
