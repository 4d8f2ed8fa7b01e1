//! The hub's HTTP interface, with redirects and retries.

use std::{
    collections::BTreeSet,
    fmt::Display,
    io::{self, Read},
    ops::Range,
    thread,
    time::Duration,
};

use ureq::{
    Agent, Body,
    http::{Method, Request, Response, StatusCode},
    tls::{RootCerts, TlsConfig},
};

use crate::{
    Error, Result,
    disk::MAX_JSON_BYTES,
    hash::{is_blob_hash, is_commit},
    name::HubName,
    options::Options,
    url::{Origin, escape_path, escape_segment},
};

/// Failures in a row, with nothing gained between them, after which we give up.
const MAX_ATTEMPTS: u32 = 5;
const MAX_REDIRECTS: usize = 10;
/// The hub's own limit on a repository.
const MAX_FILES: usize = 100_000;
/// How much is read and thrown away to get at a small range, if the server ignores `Range`.
const MAX_SKIPPED_BYTES: u64 = 64 << 20;

/// Why an attempt failed.
pub(crate) enum Failure {
    /// The network or the server may do better next time. The text is the cause.
    Transient(String),
    Permanent(Error),
}

impl Failure {
    pub fn broken_off(cause: impl Display) -> Self {
        Self::Transient(format!("the download broke off: {cause}"))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

/// Counts failures in a row, and backs off exponentially between them.
pub(crate) struct Retries {
    first_pause: Duration,
    failures: u32,
}

impl Retries {
    /// Forgets the failures so far, after an attempt that made progress.
    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// Sleeps until the next attempt is due, or returns the error if there is to be none.
    pub fn pause_or_give_up(&mut self, failure: Failure) -> Result<()> {
        let cause = match failure {
            Failure::Permanent(error) => return Err(error),
            Failure::Transient(cause) => cause,
        };
        self.failures += 1;
        if self.failures == MAX_ATTEMPTS {
            let remedy = "check the connection and try again: the download resumes";
            return Err(Error::new(format!("{cause} ({MAX_ATTEMPTS} attempts); {remedy}")));
        }
        thread::sleep(self.first_pause.saturating_mul(1 << (self.failures - 1)));
        Ok(())
    }
}

/// A repository at one commit.
pub(crate) struct Listing {
    pub commit: String,
    /// The paths as the hub gives them, which may not be safe to save under.
    pub files: BTreeSet<String>,
}

/// A file on the hub.
pub(crate) struct RemoteFile<'a> {
    /// Its path in the repository.
    pub name: &'a str,
    pub url: String,
    /// The name of its blob. It has passed [`is_blob_hash`].
    pub hash: String,
    pub bytes: u64,
}

pub(crate) struct Client<'a> {
    options: &'a Options,
    /// The hub's address, without a final slash.
    endpoint: &'a str,
    origin: Origin,
    agent: Agent,
}

impl<'a> Client<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        let endpoint = options.endpoint.trim_end_matches('/');
        let origin = Origin::parse(endpoint).ok_or_else(|| {
            Error::new(format!("HF_ENDPOINT is {endpoint:?}; set it to an address like https://host"))
        })?;
        if let Some(token) = &options.token
            && !token.bytes().all(|byte| byte.is_ascii_graphic())
        {
            return Err(Error::new("the hub token holds spaces or odd characters; copy it again into HF_TOKEN".into()));
        }
        let agent = new_agent(&origin, options.timeout);
        Ok(Self { options, endpoint, origin, agent })
    }

    /// Asks for the commit that the name's revision stands for, and its files.
    pub fn listing(&self, name: &HubName) -> Result<Listing> {
        #[derive(serde::Deserialize)]
        struct ModelInfo {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(serde::Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = format!("{}/api/models/{}/revision/{}", self.endpoint, name.repo, escape_segment(name.revision()));
        let json = self.with_retries(|| {
            let mut body = self.get(&url)?.into_body();
            body.with_config().limit(MAX_JSON_BYTES).read_to_vec().map_err(|error| self.transport_failure(error))
        })?;
        match serde_json::from_slice::<ModelInfo>(&json) {
            Ok(info) if is_commit(&info.sha) && info.siblings.len() <= MAX_FILES => {
                let files = info.siblings.into_iter().map(|sibling| sibling.rfilename).collect();
                Ok(Listing { commit: info.sha, files })
            }
            _ => Err(self.unexpected_answer(&format!("a commit with at most {MAX_FILES} files"))),
        }
    }

    /// Asks for a file's hash and size. For a large file the hub gives them in `x-linked-*` headers as it redirects
    /// to a store, whose own ETag is something else. Otherwise they are the plain headers of the last response.
    pub fn describe<'f>(&self, repo: &str, commit: &str, file: &'f str) -> Result<RemoteFile<'f>> {
        let url = format!("{}/{repo}/resolve/{commit}/{}", self.endpoint, escape_path(file));
        let mut linked_etag = None;
        let mut linked_size = None;
        let response = self.with_retries(|| {
            self.request(Method::HEAD, &url, None, |response| {
                if linked_etag.is_none() {
                    linked_etag = header(response, "x-linked-etag").map(str::to_owned);
                }
                if linked_size.is_none() {
                    linked_size = header(response, "x-linked-size").map(str::to_owned);
                }
                linked_etag.is_some() && linked_size.is_some()
            })
        });
        let response = response.map_err(|error| error.about(file))?;
        let etag = linked_etag.as_deref().or(header(&response, "etag"));
        let hash = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')).filter(|hash| is_blob_hash(hash));
        let bytes = linked_size.as_deref().or(header(&response, "content-length")).and_then(|size| size.parse().ok());
        match (hash, bytes) {
            (Some(hash), Some(bytes)) => Ok(RemoteFile { name: file, url, hash: hash.to_owned(), bytes }),
            _ => Err(self.unexpected_answer(&format!("the hash and size of {file}"))),
        }
    }

    /// Asks for as much of a file from `offset` on as one request may. The body may start earlier and end later, so it
    /// comes with the range that it holds.
    pub fn open_from(&self, remote: &RemoteFile, offset: u64) -> Result<(Range<u64>, Body), Failure> {
        let end = offset.saturating_add(self.options.max_range_bytes.max(1)).min(remote.bytes);
        self.open_range(remote, offset..end)
    }

    /// Reads a small range of a file, with retries. Returns `None` if the server ignores `Range` and that is far in.
    pub fn read_range(&self, remote: &RemoteFile, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        if range.is_empty() {
            return Ok(Some(Vec::new()));
        }
        self.with_retries(|| {
            let (sent, body) = self.open_range(remote, range.clone())?;
            let skipped_bytes = range.start - sent.start;
            if skipped_bytes > MAX_SKIPPED_BYTES {
                return Ok(None);
            }
            let mut body = body.into_reader();
            io::copy(&mut body.by_ref().take(skipped_bytes), &mut io::sink()).map_err(Failure::broken_off)?;
            let mut bytes = vec![0; (range.end - range.start) as usize];
            body.read_exact(&mut bytes).map_err(Failure::broken_off)?;
            Ok(Some(bytes))
        })
    }

    /// `wanted` must lie in the file, and not be empty. The range that comes with the body contains it.
    fn open_range(&self, remote: &RemoteFile, wanted: Range<u64>) -> Result<(Range<u64>, Body), Failure> {
        let range_header = match wanted {
            Range { start, end } if end < remote.bytes => Some(format!("bytes={start}-{}", end - 1)),
            Range { start: 0, .. } => None,
            Range { start, .. } => Some(format!("bytes={start}-")),
        };
        let refuses_range = |response: &Response<Body>| {
            range_header.is_some() && response.status() == StatusCode::RANGE_NOT_SATISFIABLE
        };
        let mut response = self.request(Method::GET, &remote.url, range_header.as_deref(), refuses_range)?;
        if refuses_range(&response) {
            response = self.get(&remote.url)?;
        }
        if response.status() != StatusCode::PARTIAL_CONTENT {
            return Ok((0..remote.bytes, response.into_body()));
        }
        match content_range_start(&response) {
            Some(start) if start <= wanted.start => Ok((start..wanted.end, response.into_body())),
            _ => Err(self.unexpected_answer("the range that was asked for").into()),
        }
    }

    pub fn retries(&self) -> Retries {
        Retries { first_pause: self.options.retry_pause, failures: 0 }
    }

    /// Repeats `attempt` while its failures are transient.
    fn with_retries<T>(&self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        let mut retries = self.retries();
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => retries.pause_or_give_up(failure)?,
            }
        }
    }

    fn get(&self, url: &str) -> Result<Response<Body>, Failure> {
        self.request(Method::GET, url, None, |_| false)
    }

    /// Makes a request with this `Range` header, and follows redirects until there is a success or a response that
    /// `is_final`. We follow them ourselves, to read their headers and to keep the token from other origins.
    fn request(
        &self,
        method: Method,
        url: &str,
        range: Option<&str>,
        mut is_final: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let origin = Origin::parse(&url)
                .filter(|origin| origin.is_https || !self.origin.is_https)
                .ok_or_else(|| self.unexpected_answer("a redirect to a valid and equally secure address"))?;
            let mut request = Request::builder().method(method.clone()).uri(&url).header("accept-encoding", "identity");
            if let Some(token) = &self.options.token
                && origin == self.origin
            {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", range);
            }
            let request = request.body(()).map_err(|error| Error::new(error.to_string()))?;
            let response = self.agent.run(request).map_err(|error| self.transport_failure(error))?;
            if is_final(&response) || response.status().is_success() {
                return Ok(response);
            }
            match header(&response, "location") {
                Some(location) if response.status().is_redirection() => url = origin.resolve(&url, location),
                _ => return Err(self.status_failure(&response, &origin)),
            }
        }
        Err(self.unexpected_answer(&format!("an answer within {MAX_REDIRECTS} redirects")).into())
    }

    fn transport_failure(&self, error: ureq::Error) -> Failure {
        match error {
            ureq::Error::BodyExceedsLimit(limit) => {
                self.unexpected_answer(&format!("at most {} MiB", limit >> 20)).into()
            }
            error => Failure::Transient(format!("cannot reach {}: {error}", self.origin.host)),
        }
    }

    /// The failure for a response with an error status. For a transient one, this first sleeps for as long as the
    /// server asks, up to the timeout.
    fn status_failure(&self, response: &Response<Body>, sender: &Origin) -> Failure {
        let cause = format!("{} answered {}", sender.host, response.status());
        let wait_seconds = requested_wait_seconds(response).unwrap_or(0);
        let remedy = match (response.status().as_u16(), header(response, "x-error-code")) {
            (429, _) if wait_seconds > self.options.timeout.as_secs() => {
                &format!("try again in {wait_seconds} seconds; with HF_TOKEN, the hub allows more requests")
            }
            (408 | 429 | 500.., _) => {
                thread::sleep(Duration::from_secs(wait_seconds).min(self.options.timeout));
                return Failure::Transient(cause);
            }
            (_, Some("GatedRepo")) => "the model is gated: accept its terms on its page, then set HF_TOKEN",
            (_, Some("RevisionNotFound")) => "there is no such revision: check what follows the @",
            (401 | 403 | 404, _) if self.options.token.is_some() => {
                "check the name, and that HF_TOKEN is valid and has access to the model"
            }
            (401 | 403 | 404, _) => "check the name; a private or gated model needs HF_TOKEN",
            _ => "check HF_ENDPOINT",
        };
        Failure::Permanent(Error::new(format!("{cause}; {remedy}")))
    }

    /// The error for an answer that no hub would give.
    fn unexpected_answer(&self, expected: &str) -> Error {
        Error::new(format!("{} did not give {expected}; check HF_ENDPOINT and any proxy", self.origin.host))
    }
}

/// An agent that follows no redirects, treats no status as an error, and gives up after a silence of `timeout`.
fn new_agent(endpoint: &Origin, timeout: Duration) -> Agent {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    #[cfg(any(windows, target_os = "macos"))]
    let tls = tls.provider(ureq::tls::TlsProvider::NativeTls);
    #[cfg(not(any(windows, target_os = "macos")))]
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
    let tls = tls.unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    let timeout = Some(timeout);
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
    if endpoint.is_loopback() {
        config = config.proxy(None);
    }
    config.build().into()
}

/// How long the server asks us to wait. The hub says it in `RateLimit`, as in `"api";r=0;t=55`, and others say it in
/// `Retry-After`.
fn requested_wait_seconds(response: &Response<Body>) -> Option<u64> {
    let rate_limit = header(response, "ratelimit").filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS);
    let until_reset = rate_limit.and_then(|value| value.split(';').find_map(|part| part.trim().strip_prefix("t=")));
    until_reset.or(header(response, "retry-after"))?.trim().parse().ok()
}

/// The `START` of `Content-Range: bytes START-END/TOTAL`.
fn content_range_start(response: &Response<Body>) -> Option<u64> {
    header(response, "content-range")?.strip_prefix("bytes ")?.split('-').next()?.parse().ok()
}

fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}
