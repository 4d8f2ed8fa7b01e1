//! Every request gets its share of the places, the pages and the steps.

use crate::simulated::{engine, layout, tokens};
use crate::{Probe, cold, request};
use lowbeam_engine::{Ending, Limits, Request};

/// Whatever the groups that run already, a further one has a token within a few steps, and the places are then shared
/// evenly. No answer changes for having been preempted.
#[test]
fn every_request_gets_its_share_of_the_places() {
    for seed in 0..40 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let layout = layout(true, rng.bool().then_some(16), rng.bool());
        let places = rng.usize(4..17);
        let mut shared = engine(layout, Limits { checkpoints: rng.usize(..4), ..Limits::new(512, places, 256) });
        let mut groups: Vec<Vec<(Probe, Request)>> = Vec::new();
        for group in 0..4 {
            let asked = Request { group: Some(group), ..request(&tokens(rng, 5), 200) };
            let start = |_| (Probe::start(&mut shared, asked.clone()), asked.clone());
            groups.push((0..places + rng.usize(..8)).map(start).collect());
            (0..4).for_each(|_| assert!(shared.step()));

            let made = || groups.iter().map(|all| all.iter().map(|(probe, _)| probe.seen().record.tokens.len()).sum());
            let before: Vec<usize> = made().collect();
            shared.step();
            let shares: Vec<usize> = made().zip(before).map(|(after, before): (usize, _)| after - before).collect();
            let even = places / groups.len();
            assert!(shares.iter().all(|share| (even..=even + 1).contains(share)), "seed {seed}: {shares:?}");
        }
        while shared.step() {}
        for group in groups {
            let alone = cold(&mut engine(layout, Limits::new(512, 1, 256)), &group[0].1).tokens;
            assert!(group.iter().all(|(probe, _)| probe.seen().record.tokens == alone), "seed {seed}");
        }
    }
}

#[test]
fn a_group_gives_up_pages_as_well_as_places() {
    let mut engine =
        engine(layout(true, None, false), Limits { cache_tokens: Some(1024), ..Limits::new(1024, 32, 512) });
    for token in 0..8 {
        Probe::start(&mut engine, Request { group: Some(0), ..request(&[token; 100], 900) });
    }
    (0..10).for_each(|_| assert!(engine.step()));
    let other = Probe::start(&mut engine, request(&[1, 2].repeat(250), 2));
    (0..10).for_each(|_| assert!(engine.step()));
    assert_eq!(other.ending(), Some(Ending::Done));
}

/// Small requests keep coming, and each would outlast the wait. They pass the large one while it has no room, and cost it
/// no step once it has.
#[test]
fn a_request_with_no_room_is_passed_and_never_starves() {
    for seed in 0..20 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let limits = Limits { cache_tokens: Some(2048), ..Limits::new(2048, 64, 2048) };
        let mut engine = engine(layout(true, None, rng.bool()), limits);
        let first = Probe::start(&mut engine, request(&tokens(rng, 1000), rng.usize(20..60)));
        let large = Probe::start(&mut engine, request(&tokens(rng, 1900), 1));
        let mut small = Vec::new();
        while first.ending().is_none() {
            small.push(Probe::start(&mut engine, request(&tokens(rng, 10), 500)));
            engine.step();
        }
        assert!(small[0].seen().record.tokens.len() > 10 && large.ending().is_none(), "seed {seed}");
        for _ in 0..8 {
            small.push(Probe::start(&mut engine, request(&tokens(rng, 10), 500)));
            engine.step();
        }
        assert_eq!(large.ending(), Some(Ending::Done), "seed {seed}");
    }
}

#[test]
fn a_long_prompt_gets_fewer_rows_the_deeper_they_lie_and_fewer_still_beside_a_short_request() {
    // The rows of the prompt in the next step if it is alone, or else in the next 40.
    let rows_at = |depth: u64, with_stream: bool| {
        let limits = Limits { interleaved_rows: 8, ..Limits::new(16_384, 2, 512) };
        let mut engine = engine(layout(true, None, false), limits);
        Probe::start(&mut engine, request(&[1; 16_000], 1));
        while engine.usage().totals.rows < depth {
            engine.step();
        }
        let stream = with_stream.then(|| Probe::start(&mut engine, request(&[2], 100)));
        let before = engine.usage().totals.rows;
        (0..if with_stream { 40 } else { 1 }).for_each(|_| assert!(engine.step()));
        let streamed = stream.map_or(0, |stream| stream.seen().record.tokens.len() as u64);
        assert_eq!(streamed, 40 * u64::from(with_stream));
        engine.usage().totals.rows - before - streamed
    };
    assert_eq!([0, 1000, 8000].map(|depth| rows_at(depth, false)), [512, 256, 128]);
    assert_eq!([0, 1000, 8000].map(|depth| rows_at(depth, true)), [360, 180, 32]);
}

/// Long requests alone have nobody to make way for, so every step that has a prompt left to read is full.
#[test]
fn long_prompts_among_themselves_keep_the_steps_full() {
    let layout = lowbeam_engine::Layout { attention_parity: 11_800, ..layout(true, None, false) };
    let mut engine = engine(layout, Limits { interleaved_rows: 128, ..Limits::new(8320, 8, 2048) });
    (0..8).for_each(|token| drop(Probe::start(&mut engine, request(&[token; 8192], 128))));
    let mut sizes = Vec::new();
    while engine.usage().totals.rows < 8 * 8192 - 2048 {
        let before = engine.usage().totals.rows;
        engine.step();
        sizes.push(engine.usage().totals.rows - before);
    }
    assert!(10 * sizes.iter().filter(|&&rows| rows < 512).count() < sizes.len(), "{sizes:?}");
}
