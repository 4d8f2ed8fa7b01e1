//! The engine's tests. Most run on simulated devices, with no model.

mod drafts;
mod failures;
mod fairness;
mod images;
mod memory;
mod prefixes;
mod probe;
mod reference;
mod sampling;
mod scheduling;
mod simulated;
mod traffic;

use lowbeam_engine::{Engine, Record, Request};

/// A greedy request.
fn request(prompt: &[u32], max_tokens: usize) -> Request {
    Request { prompt: prompt.to_vec(), max_tokens, ..Request::default() }
}

/// Runs a request to its end, together with any that the engine has already.
fn run(engine: &mut Engine, request: Request) -> Record {
    engine.record([request]).unwrap().remove(0)
}

/// Runs a request so that it leaves nothing in the prefix cache. On an engine that is used only in this way, every
/// request starts from an empty cache.
fn run_cold(engine: &mut Engine, request: &Request) -> Record {
    run(engine, Request { transient: true, ..request.clone() })
}

/// Takes some steps, each of which must find something to do.
fn take_busy_steps(engine: &mut Engine, count: usize) {
    for _ in 0..count {
        assert!(engine.step());
    }
}
