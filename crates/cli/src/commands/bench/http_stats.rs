//! `bench --serve`: streams completions of random token ids from a server, and times their events.

use crate::output::{bar, print_json, print_table};
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::{
    io::{BufRead, BufReader},
    ops::Range,
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

/// Ordinary tokens in any vocabulary.
const IDS: Range<u32> = 16..256;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Serialize)]
pub struct Test {
    pub streams: usize,
    /// The tokens that all prompts of a run start with.
    pub prefix_tokens: usize,
    /// Each prompt's own, after those.
    pub prompt_tokens: usize,
    pub new_tokens: usize,
}

#[derive(Serialize)]
struct Measurement {
    test: &'static str,
    #[serde(flatten)]
    settings: Test,
    /// Generated tokens, from the first request to the last event: the median of `samples`.
    tokens_per_second: f64,
    samples: Vec<f64>,
    /// The same with the prompts' tokens.
    total_tokens_per_second: f64,
    /// While every stream is decoding. None if they never all are.
    decode_tokens_per_second: Option<f64>,
    first_token_ms: Option<Percentiles>,
    inter_token_ms: Option<Percentiles>,
    /// The median for a lone request whose prefix the server has not seen.
    cold_first_token_ms: Option<f64>,
    /// The mean for a request, as the server reports it.
    cached_tokens: f64,
}

#[derive(Serialize)]
struct Percentiles {
    p50: f64,
    p90: f64,
    p99: f64,
}

/// One streamed answer.
struct Timing {
    sent: Instant,
    /// When each token came; at least one.
    tokens: Vec<Instant>,
    cached: u64,
}

impl Timing {
    fn first_token_ms(&self) -> f64 {
        1e3 * (self.tokens[0] - self.sent).as_secs_f64()
    }

    fn last(&self) -> Instant {
        self.tokens[self.tokens.len() - 1]
    }
}

pub struct Client {
    agent: ureq::Agent,
    base: String,
    authorization: String,
    model: Value,
}

impl Client {
    /// Takes the first model that the server lists.
    pub fn connect(url: &str, key: Option<&str>) -> Result<Self> {
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let config = config.timeout_connect(Some(CONNECT_TIMEOUT)).timeout_global(Some(REQUEST_TIMEOUT));
        let mut client = Self {
            agent: config.max_idle_connections(0).build().into(),
            base: url.trim_end_matches('/').trim_end_matches("/v1").to_owned(),
            authorization: format!("Bearer {}", key.unwrap_or("none")),
            model: Value::Null,
        };
        let request = client.agent.get(format!("{}/v1/models", client.base));
        let models = client.body(request.header("authorization", &client.authorization).call())?.read_to_vec()?;
        client.model = serde_json::from_slice::<Value>(&models).unwrap_or_default()["data"][0]["id"].clone();
        ensure!(client.model.is_string(), "{url} lists no model; give the address of an OpenAI-compatible server");
        Ok(client)
    }

    fn body(&self, response: Result<ureq::http::Response<ureq::Body>, ureq::Error>) -> Result<ureq::Body> {
        let (head, mut body) = response.with_context(|| format!("cannot reach {}", self.base))?.into_parts();
        if !head.status.is_success() {
            let error = serde_json::from_slice::<Value>(&body.read_to_vec()?).unwrap_or_default();
            bail!("the server answered {}: {}", head.status, error["error"]["message"].as_str().unwrap_or("no reason"));
        }
        Ok(body)
    }

    fn request(&self, prefix: &[u32], test: Test) -> String {
        let request = json!({
            "model": self.model,
            "prompt": ([prefix, &random_ids(test.prompt_tokens)].concat()),
            "max_tokens": test.new_tokens,
            "temperature": 0,
            "repetition_penalty": 1,
            "ignore_eos": true,
            "stream": true,
            "stream_options": { "include_usage": true },
        });
        request.to_string()
    }

    fn stream(&self, request: &str, wanted: usize) -> Result<Timing> {
        #[derive(Deserialize)]
        struct Event {
            #[serde(default)]
            choices: Vec<serde::de::IgnoredAny>,
            usage: Option<Value>,
            error: Option<Value>,
        }
        let post = self.agent.post(format!("{}/v1/completions", self.base)).content_type("application/json");
        let (sent, mut tokens, mut usage) = (Instant::now(), Vec::new(), Value::Null);
        let body = self.body(post.header("authorization", &self.authorization).send(request))?;
        for line in BufReader::new(body.into_reader()).lines() {
            let (line, now) = (line.context("the stream broke off")?, Instant::now());
            let Some(data) = line.strip_prefix("data:").filter(|data| data.trim() != "[DONE]") else { continue };
            let event: Event = serde_json::from_str(data).context("the server sent an event that is no completion")?;
            if let Some(error) = event.error {
                bail!("the server failed: {}", error["message"]);
            }
            tokens.extend(event.choices.first().map(|_| now));
            usage = event.usage.unwrap_or(usage);
        }
        let made = &usage["completion_tokens"];
        ensure!(
            *made == wanted && !tokens.is_empty(),
            "the server made {made} of {wanted} tokens; is its context enough?"
        );
        // An event past the last token has only the reason for the end.
        tokens.truncate(wanted);
        Ok(Timing { sent, tokens, cached: usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0) })
    }

    /// Sends all streams' requests at once.
    fn wave(&self, prefix: &[u32], test: Test) -> Result<Vec<Timing>> {
        let barrier = Barrier::new(test.streams);
        let stream = || {
            let request = self.request(prefix, test);
            barrier.wait();
            self.stream(&request, test.new_tokens)
        };
        thread::scope(|scope| {
            let threads: Vec<_> = (0..test.streams).map(|_| scope.spawn(stream)).collect();
            threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a stream's thread failed"))?).collect()
        })
    }

    fn measure(&self, test: Test, repetitions: usize) -> Result<Measurement> {
        let (mut waves, mut cold) = (Vec::new(), Vec::new());
        // The first run warms up. Each has a prefix of its own, which a lone request brings into the cache.
        for _ in 0..=repetitions {
            let prefix = random_ids(test.prefix_tokens);
            if !prefix.is_empty() {
                cold.push(self.stream(&self.request(&prefix, Test { new_tokens: 1, ..test }), 1)?.first_token_ms());
            }
            waves.push(self.wave(&prefix, test)?);
        }
        Ok(summarise(test, &waves[1..], cold.get(1..).unwrap_or_default()))
    }

    /// Prints what was measured, even if a later test fails.
    pub fn run(&self, tests: &[Test], repetitions: usize, as_json: bool) -> Result<()> {
        let (bar, mut results) = (bar("measuring", tests.len() as u64, "{pos} of {len} tests"), Vec::new());
        bar.tick();
        let outcome = tests.iter().try_for_each(|&test| {
            self.measure(test, repetitions).map(|result| results.push(result)).inspect(|()| bar.inc(1))
        });
        drop(bar);
        match (results.is_empty(), as_json) {
            (true, _) => outcome,
            (false, true) => print_json(&results).and(outcome),
            (false, false) => print(&results).and(outcome),
        }
    }
}

/// Not seeded, since a server that had seen a prompt before would find it in its cache.
fn random_ids(count: usize) -> Vec<u32> {
    (0..count).map(|_| fastrand::u32(IDS)).collect()
}

fn summarise(test: Test, waves: &[Vec<Timing>], cold: &[f64]) -> Measurement {
    let speed = |wave: &Vec<Timing>| {
        let time = wave.iter().map(Timing::last).max()? - wave.iter().map(|stream| stream.sent).min()?;
        Some((test.streams * test.new_tokens) as f64 / time.as_secs_f64())
    };
    let samples: Vec<f64> = waves.iter().filter_map(speed).collect();
    let tokens_per_second = median(samples.iter().copied()).unwrap_or(0.0);
    let all_tokens = test.prefix_tokens + test.prompt_tokens + test.new_tokens;
    let streams = || waves.iter().flatten();
    let gaps = streams().flat_map(|stream| stream.tokens.windows(2)).map(|two| 1e3 * (two[1] - two[0]).as_secs_f64());
    Measurement {
        test: "serve",
        settings: test,
        tokens_per_second,
        samples,
        total_tokens_per_second: tokens_per_second * all_tokens as f64 / test.new_tokens as f64,
        decode_tokens_per_second: median(waves.iter().filter_map(|wave| decode_speed(wave))),
        first_token_ms: percentiles(streams().map(Timing::first_token_ms)),
        inter_token_ms: percentiles(gaps),
        cold_first_token_ms: median(cold.iter().copied()),
        cached_tokens: streams().map(|stream| stream.cached as f64).sum::<f64>() / streams().count() as f64,
    }
}

/// The sum of the streams' speeds, from when the last of them has its first token until the first has its last.
fn decode_speed(wave: &[Timing]) -> Option<f64> {
    let window = wave.iter().map(|stream| stream.tokens[0]).max()?..=wave.iter().map(Timing::last).min()?;
    let speed = |stream: &Timing| {
        let within: Vec<_> = stream.tokens.iter().filter(|&time| window.contains(time)).collect();
        let time = **within.last()? - **within.first()?;
        (!time.is_zero()).then(|| (within.len() - 1) as f64 / time.as_secs_f64())
    };
    wave.iter().map(speed).sum()
}

/// Interpolated between the nearest ranks.
fn percentiles(values: impl Iterator<Item = f64>) -> Option<Percentiles> {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    let last = sorted.len().checked_sub(1)?;
    let [p50, p90, p99] = [0.5, 0.9, 0.99].map(|share| {
        let rank = share * last as f64;
        sorted[rank as usize] * (1.0 - rank.fract()) + sorted[rank.ceil() as usize] * rank.fract()
    });
    Some(Percentiles { p50, p90, p99 })
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    percentiles(values).map(|percentiles| percentiles.p50)
}

fn print(results: &[Measurement]) -> Result<()> {
    let number = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.1}"));
    let three = |of: &Option<Percentiles>| {
        of.as_ref().map_or("-".into(), |Percentiles { p50, p90, p99 }| format!("{p50:.1} {p90:.1} {p99:.1}"))
    };
    let row = |result: &Measurement| {
        let Test { streams, prefix_tokens, prompt_tokens, new_tokens } = result.settings;
        [
            streams.to_string(),
            format!("{prefix_tokens}+{prompt_tokens}+{new_tokens}"),
            number(Some(result.tokens_per_second)),
            number(result.decode_tokens_per_second),
            three(&result.first_token_ms),
            three(&result.inter_token_ms),
            number(result.cold_first_token_ms),
        ]
    };
    let header = [
        "streams",
        "prefix+prompt+new",
        "tokens/s",
        "decoding",
        "first token ms (p50 p90 p99)",
        "between tokens ms",
        "cold ms",
    ];
    print_table(&[header.map(String::from)].into_iter().chain(results.iter().map(row)).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decoding_counts_only_while_all_streams_decode() {
        let start = Instant::now();
        let stream = |times: [u64; 5]| {
            let tokens = times.map(|ms| start + Duration::from_millis(ms)).to_vec();
            Timing { sent: start, tokens, cached: 0 }
        };
        let test = Test { streams: 2, prefix_tokens: 0, prompt_tokens: 15, new_tokens: 5 };
        // The second prompt holds the first stream up; then each gets a token every 10 ms, and at last the second alone.
        let result =
            summarise(test, &[vec![stream([100, 214, 224, 234, 244]), stream([214, 224, 234, 244, 250])]], &[]);
        let first = result.first_token_ms.unwrap();
        let got = [result.tokens_per_second, result.total_tokens_per_second, result.decode_tokens_per_second.unwrap()];
        let got = [&got[..], &[first.p50, first.p90, result.inter_token_ms.unwrap().p50]].concat();
        for (got, expected) in got.iter().zip([40.0, 160.0, 200.0, 157.0, 202.6, 10.0]) {
            assert!((got - expected).abs() < 1e-6, "{got} is not {expected}");
        }
        assert_eq!(decode_speed(&[stream([1, 2, 3, 4, 5]), stream([6, 7, 8, 9, 10])]), None);
    }
}
