//! A client that streams completions of random token ids from an OpenAI-compatible server, and times their events.

use crate::endpoint::Endpoint;
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Value, json};
use std::{
    io::{BufRead, BufReader},
    ops::Range,
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

/// These ids are ordinary tokens in any vocabulary.
const ORDINARY_IDS: Range<u32> = 16..256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3600);

/// The requests of one test.
#[derive(Clone, Copy, Serialize)]
pub struct Workload {
    /// The requests that are sent at once.
    pub streams: usize,
    /// The tokens that all prompts of a run start with.
    pub prefix_tokens: usize,
    /// The tokens that each prompt has for itself, after those.
    pub prompt_tokens: usize,
    /// The tokens in each answer.
    pub new_tokens: usize,
}

impl Workload {
    /// The tokens in one prompt and its answer.
    pub fn tokens_per_stream(&self) -> usize {
        self.prefix_tokens + self.prompt_tokens + self.new_tokens
    }
}

/// The times of one streamed answer.
pub struct StreamTiming {
    pub sent: Instant,
    /// When each token came. There is at least one.
    pub token_times: Vec<Instant>,
    /// The prompt's tokens that the server says it found in its prefix cache.
    pub cached_tokens: u64,
}

impl StreamTiming {
    pub fn first_token(&self) -> Instant {
        self.token_times[0]
    }

    pub fn last_token(&self) -> Instant {
        self.token_times[self.token_times.len() - 1]
    }

    /// The time to first token (TTFT).
    pub fn first_token_ms(&self) -> f64 {
        1e3 * (self.first_token() - self.sent).as_secs_f64()
    }
}

/// What is needed of a server-sent event of `/v1/completions`.
#[derive(Deserialize)]
struct CompletionEvent {
    #[serde(default)]
    choices: Vec<IgnoredAny>,
    usage: Option<Value>,
    error: Option<Value>,
}

pub struct Client {
    endpoint: Endpoint,
    model: String,
}

impl Client {
    /// Asks the server for its models, and takes the first.
    pub fn connect(url: &str, key: Option<&str>) -> Result<Self> {
        let endpoint = Endpoint::new(url, key, REQUEST_TIMEOUT);
        let body = successful_body(endpoint.get("/v1/models"), &endpoint.base_url)?.read_to_vec()?;
        let models: Value = serde_json::from_slice(&body).unwrap_or_default();
        let Some(model) = models["data"][0]["id"].as_str() else {
            bail!("{url} lists no model; give the address of an OpenAI-compatible server");
        };
        Ok(Self { endpoint, model: model.to_owned() })
    }

    /// Sends one of the workload's requests alone.
    pub fn send_one(&self, prefix: &[u32], workload: Workload) -> Result<StreamTiming> {
        self.stream(&self.request_body(prefix, workload), workload.new_tokens)
    }

    /// Sends all of the workload's requests at once, each from a thread of its own.
    pub fn send_wave(&self, prefix: &[u32], workload: Workload) -> Result<Vec<StreamTiming>> {
        let all_ready = Barrier::new(workload.streams);
        let send = || {
            let body = self.request_body(prefix, workload);
            all_ready.wait();
            self.stream(&body, workload.new_tokens)
        };
        thread::scope(|scope| {
            let threads: Vec<_> = (0..workload.streams).map(|_| scope.spawn(send)).collect();
            threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a stream's thread failed"))?).collect()
        })
    }

    fn request_body(&self, prefix: &[u32], workload: Workload) -> String {
        let prompt = [prefix, &random_ids(workload.prompt_tokens)].concat();
        let body = json!({
            "model": self.model,
            "prompt": prompt,
            "max_tokens": workload.new_tokens,
            "temperature": 0,
            "repetition_penalty": 1,
            "ignore_eos": true,
            "stream": true,
            "stream_options": { "include_usage": true },
        });
        body.to_string()
    }

    /// Sends a request and reads its answer, which must have `expected_tokens`.
    fn stream(&self, request_body: &str, expected_tokens: usize) -> Result<StreamTiming> {
        let sent = Instant::now();
        let response = self.endpoint.post("/v1/completions", request_body);
        let events = BufReader::new(successful_body(response, &self.endpoint.base_url)?.into_reader());

        let mut token_times = Vec::new();
        let mut usage = Value::Null;
        for line in events.lines() {
            let line = line.context("the stream broke off")?;
            let received = Instant::now();
            let Some(data) = line.strip_prefix("data:").filter(|data| data.trim() != "[DONE]") else { continue };
            let event: CompletionEvent =
                serde_json::from_str(data).context("the server sent an event that is no completion")?;
            if let Some(error) = event.error {
                bail!("the server failed: {}", error["message"]);
            }
            if !event.choices.is_empty() {
                token_times.push(received);
            }
            usage = event.usage.unwrap_or(usage);
        }
        let generated = &usage["completion_tokens"];
        ensure!(
            *generated == expected_tokens && !token_times.is_empty(),
            "the server made {generated} of {expected_tokens} tokens; is its context enough?"
        );
        // An event past the last token has only the reason for the end.
        token_times.truncate(expected_tokens);
        let cached_tokens = usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0);
        Ok(StreamTiming { sent, token_times, cached_tokens })
    }
}

/// The body of a successful response. For any other, the error quotes the server's own message.
fn successful_body(response: Result<ureq::http::Response<ureq::Body>, ureq::Error>, url: &str) -> Result<ureq::Body> {
    let (head, mut body) = response.with_context(|| format!("cannot reach {url}"))?.into_parts();
    if !head.status.is_success() {
        let error: Value = serde_json::from_slice(&body.read_to_vec()?).unwrap_or_default();
        bail!("the server answered {}: {}", head.status, error["error"]["message"].as_str().unwrap_or("no reason"));
    }
    Ok(body)
}

/// Random token ids. They are not seeded, since a server that had seen a prompt before would find it in its cache.
pub fn random_ids(count: usize) -> Vec<u32> {
    (0..count).map(|_| fastrand::u32(ORDINARY_IDS)).collect()
}
