mod ahead;
mod reference;
mod sampling;
mod simulated;

use lowbeam_engine::{Engine, Event, Request, SequenceId};

/// What a sequence reported.
#[derive(Clone, Debug, Default, PartialEq)]
struct Outcome {
    tokens: Vec<u32>,
    logits: Vec<Vec<f32>>,
}

impl Outcome {
    fn record(&mut self, event: Event) {
        match event {
            Event::Token(token) => self.tokens.push(token),
            Event::Logits(row) => self.logits.push(row.to_vec()),
        }
    }
}

/// Runs the sequences together until all have ended.
fn finish(engine: &mut Engine, ids: &[SequenceId]) -> Vec<Outcome> {
    let mut outcomes = vec![Outcome::default(); ids.len()];
    let mut record = |id, event: Event| outcomes[ids.iter().position(|&other| other == id).unwrap()].record(event);
    while engine.step(ids, &mut record).unwrap() > 0 {}
    outcomes
}

/// Runs a request alone, from an empty cache.
fn cold(engine: &mut Engine, request: &Request) -> Outcome {
    let id = engine.start(&Request { resume: None, boundary: None, ..*request }).unwrap();
    let outcome = finish(engine, &[id]).remove(0);
    engine.release(id);
    outcome
}
