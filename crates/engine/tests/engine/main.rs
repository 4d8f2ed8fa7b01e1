mod drafts;
mod failures;
mod fairness;
mod memory;
mod prefixes;
mod reference;
mod sampling;
mod scheduling;
mod simulated;

use lowbeam_engine::{Client, Ending, Engine, Interest, Record, Request, Result};
use std::sync::{Arc, Mutex, MutexGuard};

/// Runs a request alone, from an empty cache.
fn cold(engine: &mut Engine, request: &Request) -> Record {
    engine.record([Request { transient: true, ..request.clone() }]).unwrap().remove(0)
}

fn request(prompt: &[u32], max_tokens: usize) -> Request {
    Request { prompt: prompt.to_vec(), max_tokens, ..Request::default() }
}

/// A client that a test can watch and direct while it runs.
#[derive(Clone, Default)]
struct Probe(Arc<Mutex<Seen>>);

#[derive(Default)]
struct Seen {
    record: Record,
    outcome: Option<Result<Ending>>,
    interest: Option<Interest>,
    /// It stops after so many tokens.
    enough: Option<usize>,
    /// Its steering allows only this token, or fails if there is no such.
    forced: Option<usize>,
}

impl Probe {
    fn start(engine: &mut Engine, request: Request) -> Self {
        let probe = Self::default();
        engine.add(request, Box::new(probe.clone()));
        probe
    }

    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.0.lock().unwrap()
    }

    fn error(&self) -> String {
        self.seen().outcome.clone().unwrap().unwrap_err().to_string()
    }

    fn ending(&self) -> Option<Ending> {
        self.seen().outcome.clone().map(Result::unwrap)
    }
}

impl Client for Probe {
    fn interest(&self) -> Interest {
        self.seen().interest.unwrap_or(Interest::Now)
    }

    fn started(&mut self, cached: usize) {
        self.seen().record.cached = cached;
    }

    fn logits(&mut self, row: &[f32]) {
        self.seen().record.logits.push(row.to_vec());
    }

    fn steer(&mut self, row: &mut [f32]) -> std::result::Result<(), String> {
        if let Some(token) = self.seen().forced {
            row.fill(f32::MIN);
            *row.get_mut(token).ok_or("no token fits")? = 0.0;
        }
        Ok(())
    }

    fn token(&mut self, id: u32, _: Option<&[f32]>) -> bool {
        let mut seen = self.seen();
        seen.record.tokens.push(id);
        seen.enough != Some(seen.record.tokens.len())
    }

    fn end(self: Box<Self>, outcome: Result<Ending>) {
        self.seen().outcome = Some(outcome);
    }
}
