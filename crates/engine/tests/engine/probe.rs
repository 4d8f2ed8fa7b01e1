//! A client that a test can watch and direct while its request runs.

use lowbeam_engine::{Client, Ending, Engine, Interest, Record, Request, Result};
use std::sync::{Arc, Mutex, MutexGuard};

#[derive(Clone)]
pub struct Probe(Arc<Mutex<ProbeState>>);

pub struct ProbeState {
    pub record: Record,
    pub outcome: Option<Result<Ending>>,
    pub interest: Interest,
    /// It stops the request after this many tokens.
    pub stop_after: Option<usize>,
    /// Its logits processor allows only this token, or fails if there is no such token.
    pub forced_token: Option<usize>,
}

impl Probe {
    /// Adds a request to the engine, with a new probe as its client.
    pub fn start(engine: &mut Engine, request: Request) -> Self {
        let state = ProbeState {
            record: Record::default(),
            outcome: None,
            interest: Interest::Now,
            stop_after: None,
            forced_token: None,
        };
        let probe = Self(Arc::new(Mutex::new(state)));
        engine.add(request, Box::new(probe.clone()));
        probe
    }

    pub fn state(&self) -> MutexGuard<'_, ProbeState> {
        self.0.lock().unwrap()
    }

    pub fn tokens(&self) -> Vec<u32> {
        self.state().record.tokens.clone()
    }

    pub fn token_count(&self) -> usize {
        self.state().record.tokens.len()
    }

    /// The message of the error with which the request must have ended.
    pub fn error(&self) -> String {
        self.state().outcome.clone().unwrap().unwrap_err().to_string()
    }

    /// How the request has ended, if it has. It must not have failed.
    pub fn ending(&self) -> Option<Ending> {
        self.state().outcome.clone().map(Result::unwrap)
    }
}

impl Client for Probe {
    fn interest(&self) -> Interest {
        self.state().interest
    }

    fn started(&mut self, cached: usize) {
        self.state().record.cached = cached;
    }

    fn logits(&mut self, row: &[f32]) {
        self.state().record.logits.push(row.to_vec());
    }

    fn process_logits(&mut self, row: &mut [f32]) -> std::result::Result<(), String> {
        if let Some(token) = self.state().forced_token {
            row.fill(f32::MIN);
            *row.get_mut(token).ok_or("no token fits")? = 0.0;
        }
        Ok(())
    }

    fn token(&mut self, id: u32, _: Option<&[f32]>) -> bool {
        let mut state = self.state();
        state.record.tokens.push(id);
        state.stop_after != Some(state.record.tokens.len())
    }

    fn end(self: Box<Self>, outcome: Result<Ending>) {
        self.state().outcome = Some(outcome);
    }
}
