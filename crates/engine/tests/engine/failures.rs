//! What ends a request early, and whom else it harms.

use crate::probe::Probe;
use crate::simulated::{FAULT, HYBRID, HashingDevice, POISON, engine, sampling_engine};
use crate::{request, run, run_cold};
use lowbeam_engine::{Ending, Engine, Layout, Limits, Request, Usage};

/// One engine that samples on the host and one that samples on the device, both with all three kinds of state.
fn engines(context: usize, sequences: usize) -> [Engine; 2] {
    let layout = Layout { window: Some(8), ..HYBRID };
    let limits = Limits::new(context, sequences, 32);
    let (on_device, _) = sampling_engine(HashingDevice::boxed(layout, limits), layout, limits);
    [engine(layout, limits), on_device]
}

#[test]
fn the_context_ends_an_answer_and_refuses_a_prompt() {
    for mut engine in engines(10, 1) {
        let mut refusal = |prompt| Probe::start(&mut engine, request(prompt, 100)).error();
        assert!(refusal(&[1; 11]).contains("11 tokens, but the context holds 10"));
        assert!(refusal(&[]).contains("no tokens"));
        assert!(refusal(&[1, 10]).contains("token id 10"));

        let probe = Probe::start(&mut engine, request(&[1; 7], 100));
        while engine.step() {}
        assert_eq!(probe.ending(), Some(Ending::ContextFull));
        assert_eq!(probe.token_count(), 4);
    }
}

#[test]
fn bad_logits_and_a_failed_logits_processor_fail_only_their_request() {
    for mut engine in engines(100, 3) {
        let sound = request(&[1, 2], 3);
        let expected = run_cold(&mut engine, &sound);

        let poisoned = Probe::start(&mut engine, request(&[1, POISON, 3], 3));
        assert_eq!(run_cold(&mut engine, &sound), expected);
        assert!(poisoned.error().contains("NaN or infinity at position 2"));

        let processed = Probe::start(&mut engine, Request { has_logits_processor: true, ..sound.clone() });
        processed.state().forced_token = Some(99);
        assert_eq!(run_cold(&mut engine, &sound), expected);
        assert_eq!(processed.error(), "no token fits");

        assert_eq!(engine.usage().pages, 0);
    }
}

#[test]
fn a_failed_step_fails_those_who_run_and_leaves_no_cache_to_trust() {
    for mut engine in engines(100, 2) {
        run(&mut engine, request(&[3; 80], 1));
        let bystander = Probe::start(&mut engine, request(&[1, 2], 2));
        let culprit = Probe::start(&mut engine, request(&[1, FAULT], 2));
        let queued = Probe::start(&mut engine, request(&[1, 3], 2));
        engine.step();
        assert_eq!(bystander.error(), "the device is gone");
        assert_eq!(culprit.error(), "the device is gone");
        assert_eq!(engine.usage(), Usage { waiting: 1, totals: engine.usage().totals, ..Usage::default() });
        while engine.step() {}
        assert_eq!(queued.ending(), Some(Ending::Done));
    }
}

#[test]
fn samples_that_never_come_are_an_error() {
    let limits = Limits::new(100, 2, 32);
    let (mut engine, log) = sampling_engine(HashingDevice::boxed(HYBRID, limits), HYBRID, limits);
    log.lock().unwrap().lost_step = Some(3);
    let probe = Probe::start(&mut engine, request(&[1], 10));
    while engine.step() {}
    assert_eq!(probe.error(), "the device is gone");
    assert_eq!(probe.token_count(), 2);
    assert_eq!(engine.usage().pages, 0);
}
