//! Requests to a running server, for the commands that are its clients.

use std::time::Duration;
use ureq::{Agent, Body, http::Response};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A server's address and key. Requests go straight there, with no proxy and no redirect, each on a new connection. A
/// response of any status is no error.
pub struct Endpoint {
    agent: Agent,
    /// The server's URL, without `/v1`.
    pub base_url: String,
    /// The value of the `Authorization` header.
    authorization: String,
}

impl Endpoint {
    /// `url` may lack its scheme, and may end in `/v1`. `timeout` is for the whole of each request.
    pub fn new(url: &str, key: Option<&str>, timeout: Duration) -> Self {
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_global(Some(timeout))
            .max_idle_connections(0)
            .build();
        let scheme = if url.contains("://") { "" } else { "http://" };
        Self {
            agent: config.into(),
            base_url: format!("{scheme}{}", url.trim_end_matches('/').trim_end_matches("/v1")),
            authorization: format!("Bearer {}", key.unwrap_or("none")),
        }
    }

    pub fn get(&self, path: &str) -> Result<Response<Body>, ureq::Error> {
        self.agent.get(format!("{}{path}", self.base_url)).header("authorization", &self.authorization).call()
    }

    pub fn post(&self, path: &str, json: &str) -> Result<Response<Body>, ureq::Error> {
        let request = self.agent.post(format!("{}{path}", self.base_url)).content_type("application/json");
        request.header("authorization", &self.authorization).send(json)
    }
}
