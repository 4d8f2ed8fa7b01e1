//! Running requests to their ends and keeping all that they report, for checks and benchmarks.

use crate::{Client, Ending, Engine, Request, Result};
use std::sync::mpsc;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// The tokens of the prompt that were in the cache.
    pub cached: usize,
    pub tokens: Vec<u32>,
    pub logits: Vec<Vec<f32>>,
}

struct Recorder(Record, mpsc::Sender<Result<Record>>);

impl Client for Recorder {
    fn started(&mut self, cached: usize) {
        self.0.cached = cached;
    }

    fn logits(&mut self, row: &[f32]) {
        self.0.logits.push(row.to_vec());
    }

    fn token(&mut self, id: u32, _: Option<&[f32]>) -> bool {
        self.0.tokens.push(id);
        true
    }

    fn end(self: Box<Self>, outcome: Result<Ending>) {
        let Self(record, sender) = *self;
        let _ = sender.send(outcome.map(|_| record));
    }
}

impl Engine {
    /// Adds the requests and steps until there is nothing to do.
    pub fn record(&mut self, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Record>> {
        let mut receivers = Vec::new();
        for request in requests {
            let (sender, receiver) = mpsc::channel();
            self.add(request, Box::new(Recorder(Record::default(), sender)));
            receivers.push(receiver);
        }
        while self.step() {}
        receivers.iter().flat_map(mpsc::Receiver::try_recv).collect()
    }
}
