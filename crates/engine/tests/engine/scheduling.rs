//! Who runs when, and that it never changes what they get.

use crate::simulated::{SKILL_BYTES, engine, hasher, layout, picker, picking, skill, tokens};
use crate::{Probe, cold, request};
use lowbeam_engine::{
    DraftModel, Drafter, Drafting, Ending, Engine, Guesses, Interest, Layout, Limits, Request, Sampling, Usage,
};

const CONTEXT: usize = 400;

fn random_request(rng: &mut fastrand::Rng, histories: &[Vec<u32>]) -> Request {
    let mut prompt = rng.choice(histories).unwrap().clone();
    prompt.truncate(prompt.len().saturating_sub(rng.choice([0, 0, 1, 5, 30, 200]).unwrap()));
    let added = rng.choice([0, 1, 20, 64, 130]).unwrap().max(prompt.is_empty().into());
    prompt.extend(tokens(rng, added));
    prompt.truncate(CONTEXT);
    let presence_penalty = if rng.u8(..8) == 0 { 0.3 } else { 0.0 };
    Request {
        max_tokens: rng.choice([0, 1, 2, 5, 70, 140]).unwrap(),
        sampling: Sampling {
            temperature: (2.0 * rng.f32() - 1.0).max(0.0),
            presence_penalty,
            seed: rng.u64(..),
            ..Sampling::default()
        },
        logits_from: (rng.u8(..8) == 0).then(|| prompt.len().saturating_sub(rng.usize(..4))),
        steered: rng.u8(..8) == 0,
        boundaries: (0..rng.usize(..3)).map(|_| rng.usize(..=prompt.len())).collect(),
        transient: rng.u8(..8) == 0,
        group: rng.choice([None, Some(0), Some(1)]).unwrap(),
        prompt,
        ..Request::default()
    }
}

/// Requests keep coming, continue each other, pause, stop early and hang up, with every kind of state, of device and of
/// draft, and with more skills than there is room for.
#[test]
fn any_mix_of_requests_equals_cold_runs_starves_nobody_and_leaks_nothing() {
    let (mut cached, mut preemptions, mut whole) = (0, 0, 0);
    let (mut right, mut wrong, mut loads) = (0, 0, 0);
    for seed in 0..60 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let window = rng.bool().then(|| rng.choice([1, 16, 64, 65, 150, 1000]).unwrap());
        let layout = layout(window.is_none() || rng.bool(), window, rng.bool());
        let limits = Limits {
            cache_tokens: rng.choice([Some(CONTEXT), Some(600), None]).unwrap().filter(|_| layout.full_attention),
            saves: rng.choice([0, 3, 16]).unwrap(),
            checkpoints: rng.choice([0, 2, 64]).unwrap(),
            interleaved_rows: rng.choice([4, 64]).unwrap(),
            skill_bytes: Some(rng.usize(..4) * SKILL_BYTES),
            ..Limits::new(CONTEXT, rng.usize(1..6), rng.choice([7, 64, 100, 512]).unwrap())
        };
        let mut alone = engine(layout, Limits::new(CONTEXT, 1, 512));
        let picks = rng.bool();
        let device =
            || if picks { picker(hasher(layout, limits), layout, Default::default()) } else { hasher(layout, limits) };
        // The draft model is the model itself, so it is right about greedy requests with no skill.
        let drafter =
            (seed % 3 == 0).then(|| Drafter::Model(Box::new(DraftModel::with_executor(device(), layout, limits))));
        let drafting = Drafting {
            lookup: rng.bool(),
            drafter,
            row_costs: lowbeam_plan::RowCosts { fixed: 0.0, per_row: 0.02 },
            drafter_cost: 0.01,
        };
        let mut engine = Engine::with_drafting(device(), layout, limits, drafting);
        let skills: Vec<_> = (0..seed % 2 * 3).map(|_| Some(skill())).chain([None, None]).collect();
        let (mut histories, mut live) = (vec![Vec::new(); 3], Vec::<(Probe, Request)>::new());
        // The steps for which the oldest request has been the oldest, and has wanted to run.
        let mut reign = 0;
        for round in 0.. {
            if round < 1000 && live.len() < 8 && rng.u8(..4) == 0 {
                let request =
                    Request { skill: rng.choice(&skills).unwrap().clone(), ..random_request(rng, &histories) };
                let guesses = (rng.u8(..3) == 0).then(|| {
                    let (answer, faults) = (cold(&mut alone, &request).tokens, rng.choice([0.0, 0.3, 1.0]).unwrap());
                    let answer = answer.iter().map(|token| token ^ u32::from(rng.f32() < faults)).collect();
                    Guesses { answer, length: rng.usize(1..9) }
                });
                let probe = Probe::start(&mut engine, Request { guesses, ..request.clone() });
                probe.seen().enough = (rng.u8(..4) == 0).then(|| rng.usize(1..70));
                live.push((probe, request));
            }
            for (at, (probe, _)) in live.iter().enumerate() {
                let interest = &mut probe.seen().interest;
                match rng.u16(..500) {
                    0 => *interest = Some(Interest::Gone),
                    1..4 if at > 0 => *interest = Some(Interest::Later),
                    4..30 => *interest = None,
                    _ => {}
                }
                reign *= usize::from(at > 0 || interest.is_none());
            }
            let busy = engine.step();
            assert!(busy || live.iter().all(|(probe, _)| probe.seen().interest.is_some() || probe.ending().is_some()));
            reign = if live.first().is_none_or(|(probe, _)| probe.ending().is_some()) { 0 } else { reign + 1 };
            // It may have to see off those who passed it while it paused, and then run its own tokens.
            assert!(reign < 3 * CONTEXT, "seed {seed}");
            for (probe, request) in live.extract_if(.., |(probe, _)| probe.ending().is_some()) {
                let (found, wanted) = (probe.seen().record.clone(), cold(&mut alone, &request));
                assert!(
                    wanted.tokens.starts_with(&found.tokens) && wanted.logits.starts_with(&found.logits),
                    "seed {seed}"
                );
                if matches!(probe.ending(), Some(Ending::Done | Ending::ContextFull)) {
                    assert_eq!((&found.tokens, &found.logits), (&wanted.tokens, &wanted.logits), "seed {seed}");
                    whole += 1;
                }
                histories[rng.usize(1..3)] = [request.prompt, found.tokens].concat();
            }
            if round >= 1000 && live.is_empty() {
                break;
            }
        }
        drop(skills);
        engine.step();
        let Usage { totals, skill_loads, .. } = engine.usage();
        assert_eq!(engine.usage().pinned_pages, 0, "seed {seed}");
        engine.forget();
        assert_eq!(engine.usage(), Usage { totals, skill_loads, ..Usage::default() }, "seed {seed}");
        (cached, preemptions) = (cached + totals.cached_tokens, preemptions + totals.preemptions);
        (right, wrong) = (right + totals.accepted_tokens, wrong + totals.drafted_tokens - totals.accepted_tokens);
        loads += skill_loads;
    }
    assert!(right > 5000 && wrong > 5000 && loads > 300, "{right}, {wrong}, {loads}");
    assert!(cached > 50_000 && preemptions > 100 && whole > 1000, "{cached}, {preemptions}, {whole}");
}

#[test]
fn a_long_prompt_stalls_neither_a_stream_nor_a_short_request() {
    let mut engine = engine(layout(true, None, false), Limits::new(8192, 3, 512));
    let long = Probe::start(&mut engine, request(&[1; 8000], 1));
    let stream = Probe::start(&mut engine, request(&[2], 100));
    let short = Probe::start(&mut engine, request(&[3; 100], 1));
    for step in 1..=10 {
        engine.step();
        assert!(stream.seen().record.tokens.len() == step && engine.usage().totals.rows <= 128 * step as u64);
        assert_eq!(short.ending().is_some(), step >= 2);
    }
    assert_eq!(long.ending(), None);
}

#[test]
fn a_stream_of_short_requests_does_not_starve_a_long_prompt() {
    let mut engine = engine(layout(true, None, false), Limits { cache_tokens: Some(2048), ..Limits::new(2048, 8, 64) });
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
    let mut engine = engine(layout(true, Some(16), true), Limits::new(4096, 2, 64));
    let probes = [&[1][..], &[2; 3000], &[3]].map(|prompt| Probe::start(&mut engine, request(prompt, 1000)));
    assert!(engine.step() && engine.step());
    assert_eq!((engine.usage().running, engine.usage().waiting), (2, 1));
    probes.iter().for_each(|probe| probe.seen().interest = Some(Interest::Gone));
    assert!(!engine.step() && probes.iter().all(|probe| probe.ending() == Some(Ending::Abandoned)));
}

#[test]
fn window_pages_are_freed_as_the_window_moves() {
    let mut engine = engine(layout(false, Some(100), false), Limits::new(4096, 1, 64));
    let probe = Probe::start(&mut engine, Request { transient: true, ..request(&[1; 2000], 200) });
    while engine.step() {
        assert!(engine.usage().window_pages <= 3);
    }
    assert_eq!(probe.seen().record.tokens.len(), 200);
}

#[test]
fn a_device_that_picks_is_a_step_ahead_and_sends_only_the_logits_that_are_needed() {
    let (layout, limits) = (layout(true, Some(16), true), Limits::new(300, 3, 64));
    let (mut engine, panel) = picking(hasher(layout, limits), layout, limits);
    engine.record([request(&[1, 2, 3], 50), request(&[4], 20)]).unwrap();
    let counts = || panel.lock().map(|panel| (panel.steps, panel.ahead, panel.rows, panel.logits)).unwrap();
    assert_eq!(counts(), (50, 49, 52 + 20, 0));

    let steered = Probe::start(&mut engine, Request { steered: true, ..request(&[5], 10) });
    steered.seen().forced = Some(6);
    engine.record([request(&[7], 30)]).unwrap();
    assert_eq!((counts(), &steered.seen().record.tokens), ((80, 49 + 19, 72 + 40, 10), &vec![6; 10]));
}

#[test]
fn a_step_returns_a_bounded_amount_of_logits() {
    let layout = Layout { logits: 248_320, ..layout(true, None, false) };
    let outputs = |sequences| layout.capacity(Limits::new(4096, sequences, 512)).outputs;
    assert_eq!((outputs(1), outputs(64)), (33, 64));
}

#[test]
fn requests_that_just_fill_the_cache_all_run_at_once() {
    let mut engine = engine(layout(true, None, false), Limits::new(176, 8, 2048));
    (0..8).for_each(|token| drop(Probe::start(&mut engine, request(&[token; 129], 48))));
    assert!(engine.step() && engine.usage().running == 8);
}
