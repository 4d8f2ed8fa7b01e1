//! Runs requests to their ends and keeps all that they report, for checks and benchmarks.

use crate::{Client, Ending, Engine, Request, Result};
use std::sync::mpsc;

/// All that one request has reported.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// The number of prompt tokens that were in the prefix cache.
    pub cached: usize,
    /// The sampled tokens.
    pub tokens: Vec<u32>,
    /// A row for each position from [`Request::logits_from`] on.
    pub logits: Vec<Vec<f32>>,
}

/// A client that fills a record, and sends it when the request ends.
struct Recorder {
    record: Record,
    sender: mpsc::Sender<Result<Record>>,
}

impl Client for Recorder {
    fn started(&mut self, cached: usize) {
        self.record.cached = cached;
    }

    fn logits(&mut self, row: &[f32]) {
        self.record.logits.push(row.to_vec());
    }

    fn token(&mut self, id: u32, _: Option<&[f32]>) -> bool {
        self.record.tokens.push(id);
        true
    }

    fn end(self: Box<Self>, outcome: Result<Ending>) {
        let Self { record, sender } = *self;
        // Sending fails only if nobody waits for the record any more.
        let _ = sender.send(outcome.map(|_| record));
    }
}

impl Engine {
    /// Adds the requests, steps until there is nothing to do, and returns their records in the same order.
    pub fn record(&mut self, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Record>> {
        let mut receivers = Vec::new();
        for request in requests {
            let (sender, receiver) = mpsc::channel();
            self.add(request, Box::new(Recorder { record: Record::default(), sender }));
            receivers.push(receiver);
        }
        while self.step() {}
        receivers.iter().filter_map(|receiver| receiver.try_recv().ok()).collect()
    }
}
