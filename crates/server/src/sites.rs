//! Keeps web pages from driving a local server, by checking the `Host` and `Origin` headers.
//!
//! A web page can reach a local server in two ways. A request to another origin carries the page's `Origin`. A page
//! whose own name has been rebound to this address (DNS rebinding) sends that name as `Host`; an IP address cannot be
//! rebound.

use crate::error::{Error, Result};
use std::net::{Ipv4Addr, Ipv6Addr};

/// The names that no web page can have: this machine's own, and what Docker's containers call their host.
const LOCAL_NAMES: [&str; 2] = ["localhost", "host.docker.internal"];

/// The hosts and origins that are allowed besides those that always are. In both lists, `*` allows any.
#[derive(Clone, Default)]
pub struct AllowedSites {
    /// Names without a port.
    pub hosts: Vec<String>,
    /// Each is a scheme and a host, with any port: `http://localhost:3000`.
    pub origins: Vec<String>,
}

impl AllowedSites {
    /// Checks the values of a request's `Host` and `Origin` headers.
    pub(crate) fn check(&self, host: Option<&str>, origin: Option<&str>) -> Result<()> {
        let host = host.ok_or_else(|| Error::new(400, "the request has no Host header"))?;
        self.check_host(host)?;
        if let Some(origin) = origin {
            self.check_origin(origin, host)?;
        }
        Ok(())
    }

    fn check_host(&self, host: &str) -> Result<()> {
        let name = without_port(host);
        let is_local = LOCAL_NAMES.iter().any(|local| local.eq_ignore_ascii_case(name));
        if is_ip_address(name) || is_local || is_listed(&self.hosts, name) {
            return Ok(());
        }
        let message = format!("the host {name:?} is not allowed; start the server with --allow-host to allow it");
        Err(Error::new(403, message).code("host_not_allowed"))
    }

    fn check_origin(&self, origin: &str, host: &str) -> Result<()> {
        let authority = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        let is_same_origin = authority.is_some_and(|authority| authority.eq_ignore_ascii_case(host));
        if is_same_origin || is_listed(&self.origins, origin) {
            return Ok(());
        }
        let message = format!("the origin {origin:?} is not allowed; start the server with --allow-origin to allow it");
        Err(Error::new(403, message).code("origin_not_allowed"))
    }
}

fn without_port(host: &str) -> &str {
    match host.rsplit_once(':') {
        Some((name, port)) if port.parse::<u16>().is_ok() => name,
        _ => host,
    }
}

/// In a `Host` header, an IPv6 address stands in square brackets.
fn is_ip_address(name: &str) -> bool {
    let in_brackets = name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
    name.parse::<Ipv4Addr>().is_ok() || in_brackets.is_some_and(|address| address.parse::<Ipv6Addr>().is_ok())
}

fn is_listed(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(name))
}
