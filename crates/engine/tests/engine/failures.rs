//! What ends a request early, and whom else it harms.

use crate::simulated::{FAULT, POISON, engine, hasher, layout, picking};
use crate::{Probe, cold, request};
use lowbeam_engine::{Ending, Engine, Limits, Request, Usage};

/// One that picks on the host and one that picks on the device, with all three kinds of state.
fn engines(context: usize, sequences: usize) -> [Engine; 2] {
    let (layout, limits) = (layout(true, Some(8), true), Limits::new(context, sequences, 32));
    [engine(layout, limits), picking(hasher(layout, limits), layout, limits).0]
}

#[test]
fn the_context_ends_an_answer_and_refuses_a_prompt() {
    for mut engine in engines(10, 1) {
        let mut refusal = |prompt| Probe::start(&mut engine, request(prompt, 100)).error();
        assert!(refusal(&[1; 11]).contains("11 tokens, but the context holds 10"));
        assert!(refusal(&[]).contains("no tokens") && refusal(&[1, 10]).contains("token id 10"));
        let probe = Probe::start(&mut engine, request(&[1; 7], 100));
        while engine.step() {}
        assert_eq!((probe.ending(), probe.seen().record.tokens.len()), (Some(Ending::ContextFull), 4));
    }
}

#[test]
fn bad_logits_and_failed_steering_fail_only_their_request() {
    for mut engine in engines(100, 3) {
        let (sound, mut failed) = (request(&[1, 2], 3), Vec::new());
        let expected = cold(&mut engine, &sound);
        failed.push(Probe::start(&mut engine, request(&[1, POISON, 3], 3)));
        assert_eq!(cold(&mut engine, &sound), expected);
        failed.push(Probe::start(&mut engine, Request { steered: true, ..sound.clone() }));
        failed[1].seen().forced = Some(99);
        assert_eq!(cold(&mut engine, &sound), expected);
        assert!(failed[0].error().contains("NaN or infinity at position 2") && failed[1].error() == "no token fits");
        assert_eq!(engine.usage().pages, 0);
    }
}

#[test]
fn a_failed_step_fails_those_who_run_and_leaves_no_cache_to_trust() {
    for mut engine in engines(100, 2) {
        engine.record([request(&[3; 80], 1)]).unwrap();
        let [first, second, queued] =
            [[1, 2], [1, FAULT], [1, 3]].map(|prompt| Probe::start(&mut engine, request(&prompt, 2)));
        engine.step();
        assert_eq!([first.error(), second.error()], ["the device is gone"; 2]);
        assert_eq!(engine.usage(), Usage { waiting: 1, totals: engine.usage().totals, ..Usage::default() });
        while engine.step() {}
        assert_eq!(queued.ending(), Some(Ending::Done));
    }
}

#[test]
fn picks_that_never_come_are_an_error() {
    let (layout, limits) = (layout(true, None, true), Limits::new(100, 2, 32));
    let (mut engine, panel) = picking(hasher(layout, limits), layout, limits);
    panel.lock().unwrap().lost = Some(3);
    let probe = Probe::start(&mut engine, request(&[1], 10));
    while engine.step() {}
    assert_eq!((probe.error().as_str(), engine.usage().pages), ("the device is gone", 0));
    assert_eq!(probe.seen().record.tokens.len(), 2);
}
