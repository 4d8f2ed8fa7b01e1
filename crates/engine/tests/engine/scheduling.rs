//! Who runs when, and what a step holds.

use crate::probe::Probe;
use crate::simulated::{FULL_ATTENTION, HYBRID, HashingDevice, SamplingLog, engine, sampling_engine};
use crate::{request, run, take_busy_steps};
use lowbeam_engine::{Ending, Interest, Layout, Limits, Request};

#[test]
fn a_long_prompt_stalls_neither_a_stream_nor_a_short_request() {
    let mut engine = engine(FULL_ATTENTION, Limits::new(8192, 3, 512));
    let long = Probe::start(&mut engine, request(&[1; 8000], 1));
    let stream = Probe::start(&mut engine, request(&[2], 100));
    let short = Probe::start(&mut engine, request(&[3; 100], 1));
    for step in 1..=10 {
        engine.step();
        assert_eq!(stream.token_count(), step);
        assert!(engine.usage().totals.rows <= 128 * step as u64);
        assert_eq!(short.ending().is_some(), step >= 2);
    }
    assert_eq!(long.ending(), None);
}

#[test]
fn a_stream_of_short_requests_does_not_starve_a_long_prompt() {
    let mut engine = engine(FULL_ATTENTION, Limits { cache_tokens: Some(2048), ..Limits::new(2048, 8, 64) });
    Probe::start(&mut engine, request(&[2; 600], 20));
    let long = Probe::start(&mut engine, request(&[1; 1800], 1));
    for _ in 0..100 {
        Probe::start(&mut engine, request(&[3; 60], 3));
        engine.step();
    }
    assert_eq!(long.ending(), Some(Ending::Done));
}

#[test]
fn a_client_that_goes_costs_no_further_step() {
    let mut engine = engine(Layout { window: Some(16), ..HYBRID }, Limits::new(4096, 2, 64));
    let probes = [&[1][..], &[2; 3000], &[3]].map(|prompt| Probe::start(&mut engine, request(prompt, 1000)));
    take_busy_steps(&mut engine, 2);
    assert_eq!(engine.usage().running, 2);
    assert_eq!(engine.usage().waiting, 1);
    for probe in &probes {
        probe.state().interest = Interest::Gone;
    }
    assert!(!engine.step());
    assert!(probes.iter().all(|probe| probe.ending() == Some(Ending::Abandoned)));
}

#[test]
fn window_pages_are_freed_as_the_window_moves() {
    let layout = Layout { full_attention: false, window: Some(100), ..FULL_ATTENTION };
    let mut engine = engine(layout, Limits::new(4096, 1, 64));
    let probe = Probe::start(&mut engine, Request { transient: true, ..request(&[1; 2000], 200) });
    while engine.step() {
        assert!(engine.usage().window_pages <= 3);
    }
    assert_eq!(probe.token_count(), 200);
}

#[test]
fn a_device_that_samples_is_a_step_ahead_and_sends_only_the_logits_that_are_needed() {
    let layout = Layout { window: Some(16), ..HYBRID };
    let limits = Limits::new(300, 3, 64);
    let (mut engine, log) = sampling_engine(HashingDevice::boxed(layout, limits), layout, limits);
    engine.record([request(&[1, 2, 3], 50), request(&[4], 20)]).unwrap();
    let expected = SamplingLog { steps: 50, early_steps: 49, rows: 52 + 20, fetched_logits: 0, lost_step: None };
    assert_eq!(*log.lock().unwrap(), expected);

    // While a request with a logits processor runs, the host waits for every step.
    let processed = Probe::start(&mut engine, Request { has_logits_processor: true, ..request(&[5], 10) });
    processed.state().forced_token = Some(6);
    run(&mut engine, request(&[7], 30));
    let expected = SamplingLog { steps: 80, early_steps: 49 + 19, rows: 72 + 40, fetched_logits: 10, lost_step: None };
    assert_eq!(*log.lock().unwrap(), expected);
    assert_eq!(processed.tokens(), [6; 10]);
}

#[test]
fn a_step_returns_a_bounded_amount_of_logits() {
    let layout = Layout { logits: 248_320, ..FULL_ATTENTION };
    let outputs = |sequences| layout.capacity(Limits::new(4096, sequences, 512)).outputs;
    assert_eq!(outputs(1), 33);
    assert_eq!(outputs(64), 64);
}

#[test]
fn the_chunks_of_a_prompt_whose_logits_are_reported_count_as_no_generated_tokens() {
    let mut engine = engine(FULL_ATTENTION, Limits::new(512, 1, 64));
    let record = run(&mut engine, Request { logits_from: Some(0), ..request(&[1; 300], 2) });
    assert_eq!(record.tokens.len(), 2);
    assert_eq!(engine.usage().totals.generated_tokens, 2);
}

#[test]
fn requests_that_just_fill_the_kv_cache_all_run_at_once() {
    let mut engine = engine(FULL_ATTENTION, Limits::new(176, 8, 2048));
    for token in 0..8 {
        Probe::start(&mut engine, request(&[token; 129], 48));
    }
    assert!(engine.step());
    assert_eq!(engine.usage().running, 8);
}
