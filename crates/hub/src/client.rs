//! The hub's HTTP interface.

use std::{collections::BTreeSet, thread, time::Duration};

use ureq::{
    Agent, Body,
    http::{Method, Request, Response, Uri},
    tls::{RootCerts, TlsConfig},
};

use crate::{Error, HubName, Options, Result, blob::is_hash, cache::MAX_JSON_BYTES, name::is_commit};

/// Failures in a row, with nothing gained between them, after which we give up.
const MAX_ATTEMPTS: u32 = 5;
const MAX_REDIRECTS: usize = 10;
/// The hub's own limit on a repository.
const MAX_FILES: usize = 100_000;

/// Why an attempt failed.
pub(crate) enum Failure {
    /// The network or the server may do better next time.
    Passing(String),
    Lasting(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

/// A file on the hub.
pub(crate) struct Remote<'a> {
    pub file: &'a str,
    pub url: String,
    /// SHA-256 for a large file, else the SHA-1 of its git blob; hexadecimal, so safe as a file name.
    pub hash: String,
    pub bytes: u64,
}

pub(crate) struct Client<'a> {
    options: &'a Options,
    endpoint: &'a str,
    origin: Origin,
    agent: Agent,
}

impl<'a> Client<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        let endpoint = options.endpoint.trim_end_matches('/');
        let origin = Origin::of(endpoint)
            .ok_or_else(|| Error(format!("HF_ENDPOINT is {endpoint:?}; set it to an address like https://host")))?;
        if options.token.iter().any(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error("the hub token holds spaces or odd characters; copy it again into HF_TOKEN".into()));
        }
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        #[cfg(any(windows, target_os = "macos"))]
        let tls = tls.provider(ureq::tls::TlsProvider::NativeTls);
        #[cfg(not(any(windows, target_os = "macos")))]
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
        let tls = tls.unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let timeout = Some(options.timeout);
        let mut config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("lowbeam/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_recv_response(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout);
        if ["localhost", "127.0.0.1", "[::1]"].contains(&origin.host.as_str()) {
            config = config.proxy(None);
        }
        Ok(Self { options, endpoint, origin, agent: config.build().into() })
    }

    /// The commit that the name's revision stands for, and its files.
    pub fn listing(&self, name: &HubName) -> Result<(String, BTreeSet<String>)> {
        #[derive(serde::Deserialize)]
        struct Model {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(serde::Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = format!("{}/api/models/{}/revision/{}", self.endpoint, name.repo, escape(name.revision(), b""));
        let text = self.retry(|_| {
            let mut body = self.request(Method::GET, &url, 0, |_| false)?.into_body();
            body.with_config().limit(MAX_JSON_BYTES).read_to_vec().map_err(|error| self.failure(error))
        })?;
        let model = serde_json::from_slice(&text)
            .ok()
            .filter(|model: &Model| is_commit(&model.sha) && model.siblings.len() <= MAX_FILES)
            .ok_or_else(|| self.not_a_hub(&format!("a commit with at most {MAX_FILES} files")))?;
        Ok((model.sha, model.siblings.into_iter().map(|sibling| sibling.rfilename).collect()))
    }

    /// A file's hash and size. For a large file the hub gives them as it redirects to a store, whose own ETag is
    /// something else; otherwise they are the plain headers of the last response.
    pub fn describe<'f>(&self, repo: &str, commit: &str, file: &'f str) -> Result<Remote<'f>> {
        let url = format!("{}/{repo}/resolve/{commit}/{}", self.endpoint, escape(file, b"/"));
        let (mut linked_etag, mut linked_size) = (None, None);
        let response = self.retry(|_| {
            self.request(Method::HEAD, &url, 0, |response| {
                linked_etag = linked_etag.take().or(header(response, "x-linked-etag").map(str::to_owned));
                linked_size = linked_size.take().or(header(response, "x-linked-size").map(str::to_owned));
                linked_etag.is_some() && linked_size.is_some()
            })
        });
        let response = response.map_err(|error| Error(format!("{file}: {error}")))?;
        let etag = linked_etag.as_deref().or(header(&response, "etag"));
        let hash = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')).filter(|hash| is_hash(hash));
        let bytes = linked_size.as_deref().or(header(&response, "content-length")).and_then(|size| size.parse().ok());
        match (hash, bytes) {
            (Some(hash), Some(bytes)) => Ok(Remote { file, url, hash: hash.to_owned(), bytes }),
            _ => Err(self.not_a_hub(&format!("the hash and size of {file}"))),
        }
    }

    /// Asks for the bytes from `offset` on. Returns the offset at which the body really starts.
    pub fn open(&self, url: &str, offset: u64) -> Result<(u64, Body), Failure> {
        let mut response = self.request(Method::GET, url, offset, |response| offset > 0 && response.status() == 416)?;
        if response.status() == 416 {
            response = self.request(Method::GET, url, 0, |_| false)?;
        }
        let start = match header(&response, "content-range") {
            _ if response.status() != 206 => Some(0),
            range => range.and_then(|range| range.strip_prefix("bytes ")?.split('-').next()?.parse().ok()),
        };
        let start =
            start.filter(|&start| start <= offset).ok_or_else(|| self.not_a_hub("the range that was asked for"))?;
        Ok((start, response.into_body()))
    }

    /// Repeats `attempt` while its failures may pass. It sets its argument if it got further than ever before.
    pub fn retry<T>(&self, mut attempt: impl FnMut(&mut bool) -> Result<T, Failure>) -> Result<T> {
        let mut failures = 0;
        loop {
            let mut advanced = false;
            let why = match attempt(&mut advanced) {
                Ok(value) => return Ok(value),
                Err(Failure::Lasting(error)) => return Err(error),
                Err(Failure::Passing(why)) => why,
            };
            failures = if advanced { 1 } else { failures + 1 };
            if failures == MAX_ATTEMPTS {
                let remedy = "check the connection and try again: the download resumes";
                return Err(Error(format!("{why} ({MAX_ATTEMPTS} attempts); {remedy}")));
            }
            thread::sleep(self.options.retry_pause.saturating_mul(1 << (failures - 1)));
        }
    }

    /// Follows redirects until a success, or until `enough` accepts a response. We follow them ourselves, to read
    /// their headers and to keep the token at home.
    fn request(
        &self,
        method: Method,
        url: &str,
        offset: u64,
        mut enough: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let origin = Origin::of(&url)
                .filter(|origin| origin.secure || !self.origin.secure)
                .ok_or_else(|| self.not_a_hub("a redirect to a valid and equally secure address"))?;
            let mut request = Request::builder().method(method.clone()).uri(&url).header("accept-encoding", "identity");
            if let Some(token) = self.options.token.as_ref().filter(|_| origin == self.origin) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            let request = request.body(()).map_err(|error| Error(error.to_string()))?;
            let response = self.agent.run(request).map_err(|error| self.failure(error))?;
            if enough(&response) || response.status().is_success() {
                return Ok(response);
            }
            match header(&response, "location") {
                Some(location) if response.status().is_redirection() => url = origin.join(&url, location),
                _ => return Err(self.refusal(&response, &origin)),
            }
        }
        Err(self.not_a_hub(&format!("an answer within {MAX_REDIRECTS} redirects")).into())
    }

    fn failure(&self, error: ureq::Error) -> Failure {
        match error {
            ureq::Error::BodyExceedsLimit(limit) => self.not_a_hub(&format!("at most {} MiB", limit >> 20)).into(),
            error => Failure::Passing(format!("cannot reach {}: {error}", self.origin.host)),
        }
    }

    fn refusal(&self, response: &Response<Body>, from: &Origin) -> Failure {
        let (answer, wait) =
            (format!("{} answered {}", from.host, response.status()), asked_wait(response).unwrap_or(0));
        let remedy = match (response.status().as_u16(), header(response, "x-error-code")) {
            (429, _) if wait > self.options.timeout.as_secs() => {
                &format!("try again in {wait} seconds; with HF_TOKEN, the hub allows more requests")
            }
            (408 | 429 | 500.., _) => {
                thread::sleep(Duration::from_secs(wait).min(self.options.timeout));
                return Failure::Passing(answer);
            }
            (_, Some("GatedRepo")) => "the model is gated: accept its terms on its page, then set HF_TOKEN",
            (_, Some("RevisionNotFound")) => "there is no such revision: check what follows the @",
            (401 | 403 | 404, _) if self.options.token.is_some() => {
                "check the name, and that HF_TOKEN is valid and has access to the model"
            }
            (401 | 403 | 404, _) => "check the name; a private or gated model needs HF_TOKEN",
            _ => "check HF_ENDPOINT",
        };
        Error(format!("{answer}; {remedy}")).into()
    }

    fn not_a_hub(&self, expected: &str) -> Error {
        Error(format!("{} did not give {expected}; check HF_ENDPOINT and any proxy", self.origin.host))
    }
}

#[derive(PartialEq)]
struct Origin {
    secure: bool,
    host: String,
    port: u16,
}

impl Origin {
    fn of(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let secure = Some(uri.scheme_str()?).filter(|scheme| ["http", "https"].contains(scheme))? == "https";
        let port = uri.port_u16().unwrap_or(if secure { 443 } else { 80 });
        Some(Self { secure, host: uri.host()?.to_ascii_lowercase(), port })
    }

    /// Resolves a `Location` header against `url`, which is at this origin.
    fn join(&self, url: &str, location: &str) -> String {
        let scheme = if self.secure { "https" } else { "http" };
        if location.split(['/', '?']).next().is_some_and(|first| first.contains(':')) {
            location.to_owned()
        } else if location.starts_with("//") {
            format!("{scheme}:{location}")
        } else {
            let uri: Uri = url.parse().unwrap_or_default();
            let authority = uri.authority().map_or("", |authority| authority.as_str());
            match location.strip_prefix('/') {
                Some(path) => format!("{scheme}://{authority}/{path}"),
                None => {
                    format!("{scheme}://{authority}{}/{location}", uri.path().rsplit_once('/').unwrap_or_default().0)
                }
            }
        }
    }
}

/// The seconds after which the server would have the request again: as in `"api";r=0;t=55`, or plainly.
fn asked_wait(response: &Response<Body>) -> Option<u64> {
    let limit = header(response, "ratelimit").filter(|_| response.status() == 429);
    let reset = limit.and_then(|limit| limit.split(';').find_map(|part| part.trim().strip_prefix("t=")));
    reset.or(header(response, "retry-after"))?.trim().parse().ok()
}

fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// Percent-encodes all but the unreserved characters and `keep`.
fn escape(text: &str, keep: &[u8]) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) || keep.contains(&byte);
    text.bytes().map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}
