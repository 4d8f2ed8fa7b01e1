//! The little that the client needs to do with URLs.

use ureq::http::Uri;

/// A URL's scheme, host and port. The token is sent only to the endpoint's own origin.
#[derive(PartialEq)]
pub(crate) struct Origin {
    pub is_https: bool,
    /// In lower case.
    pub host: String,
    port: u16,
}

impl Origin {
    /// Returns `None` for anything but an absolute `http` or `https` URL.
    pub fn parse(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let is_https = match uri.scheme_str()? {
            "https" => true,
            "http" => false,
            _ => return None,
        };
        let port = uri.port_u16().unwrap_or(if is_https { 443 } else { 80 });
        Some(Self { is_https, host: uri.host()?.to_ascii_lowercase(), port })
    }

    pub fn is_loopback(&self) -> bool {
        ["localhost", "127.0.0.1", "[::1]"].contains(&self.host.as_str())
    }

    /// Resolves a `Location` header against `url`, which is at this origin.
    pub fn resolve(&self, url: &str, location: &str) -> String {
        let has_scheme = location.split(['/', '?']).next().is_some_and(|first| first.contains(':'));
        if has_scheme {
            return location.to_owned();
        }
        let scheme = if self.is_https { "https" } else { "http" };
        if location.starts_with("//") {
            return format!("{scheme}:{location}");
        }
        let uri: Uri = url.parse().unwrap_or_default();
        let authority = uri.authority().map_or("", |authority| authority.as_str());
        if location.starts_with('/') {
            return format!("{scheme}://{authority}{location}");
        }
        let (folder, _file) = uri.path().rsplit_once('/').unwrap_or_default();
        format!("{scheme}://{authority}{folder}/{location}")
    }
}

/// Percent-encodes all but the unreserved characters, so that the text is one segment of a path.
pub(crate) fn escape_segment(text: &str) -> String {
    let is_unreserved = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    let escape = |byte| if is_unreserved(byte) { char::from(byte).into() } else { format!("%{byte:02X}") };
    text.bytes().map(escape).collect()
}

/// Percent-encodes each segment of a path, and keeps the slashes.
pub(crate) fn escape_path(path: &str) -> String {
    path.split('/').map(escape_segment).collect::<Vec<_>>().join("/")
}
