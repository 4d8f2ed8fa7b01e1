//! Every request gets its share of the sequence slots, the pages and the steps.

use crate::probe::Probe;
use crate::simulated::{FULL_ATTENTION, engine, random_tokens};
use crate::{request, run_cold, take_busy_steps};
use lowbeam_engine::{Ending, Engine, Layout, Limits, Request};

/// Several answers to one prompt.
struct Group {
    request: Request,
    probes: Vec<Probe>,
}

impl Group {
    fn token_count(&self) -> usize {
        self.probes.iter().map(Probe::token_count).sum()
    }
}

fn rows_so_far(engine: &Engine) -> u64 {
    engine.usage().totals.rows
}

/// Whatever groups run already, a further one has a token within a few steps, and the slots are then shared evenly. No
/// answer changes for having been preempted.
#[test]
fn every_group_gets_its_share_of_the_sequence_slots() {
    for seed in 0..40 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let layout = Layout { window: rng.bool().then_some(16), recurrent: rng.bool(), ..FULL_ATTENTION };
        let slots = rng.usize(4..17);
        let mut shared = engine(layout, Limits { checkpoints: rng.usize(..4), ..Limits::new(512, slots, 256) });
        let mut groups = Vec::new();
        for group_id in 0..4 {
            let request = Request { group: Some(group_id), ..request(&random_tokens(rng, 5), 200) };
            let answers = slots + rng.usize(..8);
            let probes = (0..answers).map(|_| Probe::start(&mut shared, request.clone())).collect();
            groups.push(Group { request, probes });
            take_busy_steps(&mut shared, 4);

            let tokens_before: Vec<usize> = groups.iter().map(Group::token_count).collect();
            shared.step();
            let even_share = slots / groups.len();
            for (group, before) in groups.iter().zip(tokens_before) {
                let share = group.token_count() - before;
                assert!((even_share..=even_share + 1).contains(&share), "seed {seed}: {share} of {slots}");
            }
        }
        while shared.step() {}
        for group in groups {
            let expected = run_cold(&mut engine(layout, Limits::new(512, 1, 256)), &group.request).tokens;
            assert!(group.probes.iter().all(|probe| probe.tokens() == expected), "seed {seed}");
        }
    }
}

#[test]
fn a_group_gives_up_pages_as_well_as_sequence_slots() {
    let mut engine = engine(FULL_ATTENTION, Limits { cache_tokens: Some(1024), ..Limits::new(1024, 32, 512) });
    for token in 0..8 {
        Probe::start(&mut engine, Request { group: Some(0), ..request(&[token; 100], 900) });
    }
    take_busy_steps(&mut engine, 10);
    let other = Probe::start(&mut engine, request(&[1, 2].repeat(250), 2));
    take_busy_steps(&mut engine, 10);
    assert_eq!(other.ending(), Some(Ending::Done));
}

/// Small requests keep coming, and each would outlast the wait. They pass the large one while it has no room, and cost
/// it no step once it has.
#[test]
fn a_request_with_no_room_is_passed_and_never_starves() {
    for seed in 0..20 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let limits = Limits { cache_tokens: Some(2048), ..Limits::new(2048, 64, 2048) };
        let mut engine = engine(Layout { recurrent: rng.bool(), ..FULL_ATTENTION }, limits);
        let first = Probe::start(&mut engine, request(&random_tokens(rng, 1000), rng.usize(20..60)));
        let large = Probe::start(&mut engine, request(&random_tokens(rng, 1900), 1));
        let mut small = Vec::new();
        while first.ending().is_none() {
            small.push(Probe::start(&mut engine, request(&random_tokens(rng, 10), 500)));
            engine.step();
        }
        assert!(small[0].token_count() > 10, "seed {seed}");
        assert_eq!(large.ending(), None, "seed {seed}");
        for _ in 0..8 {
            Probe::start(&mut engine, request(&random_tokens(rng, 10), 500));
            engine.step();
        }
        assert_eq!(large.ending(), Some(Ending::Done), "seed {seed}");
    }
}

/// An engine that has prefilled at least `depth` tokens of a long prompt.
fn engine_at_depth(depth: u64) -> Engine {
    let mut engine = engine(FULL_ATTENTION, Limits { interleaved_rows: 8, ..Limits::new(16_384, 2, 512) });
    Probe::start(&mut engine, request(&[1; 16_000], 1));
    while rows_so_far(&engine) < depth {
        engine.step();
    }
    engine
}

#[test]
fn a_long_prompt_gets_fewer_rows_the_deeper_they_lie_and_fewer_still_beside_a_short_request() {
    const DEPTHS: [u64; 3] = [0, 1000, 8000];
    let rows_in_one_step_alone = |depth| {
        let mut engine = engine_at_depth(depth);
        let before = rows_so_far(&engine);
        assert!(engine.step());
        rows_so_far(&engine) - before
    };
    assert_eq!(DEPTHS.map(rows_in_one_step_alone), [512, 256, 128]);

    let rows_in_40_steps_beside_a_stream = |depth| {
        let mut engine = engine_at_depth(depth);
        let stream = Probe::start(&mut engine, request(&[2], 100));
        let before = rows_so_far(&engine);
        take_busy_steps(&mut engine, 40);
        assert_eq!(stream.token_count(), 40);
        rows_so_far(&engine) - before - 40
    };
    assert_eq!(DEPTHS.map(rows_in_40_steps_beside_a_stream), [360, 180, 32]);
}

/// Long requests alone have nobody to make way for, so nearly every step that has a prompt left to prefill is full.
#[test]
fn long_prompts_among_themselves_keep_the_steps_full() {
    let layout = Layout { attention_parity: 11_800, ..FULL_ATTENTION };
    let mut engine = engine(layout, Limits { interleaved_rows: 128, ..Limits::new(8320, 8, 2048) });
    for token in 0..8 {
        Probe::start(&mut engine, request(&[token; 8192], 128));
    }
    let mut step_sizes = Vec::new();
    while rows_so_far(&engine) < 8 * 8192 - 2048 {
        let before = rows_so_far(&engine);
        engine.step();
        step_sizes.push(rows_so_far(&engine) - before);
    }
    let small_steps = step_sizes.iter().filter(|&&rows| rows < 512).count();
    assert!(10 * small_steps < step_sizes.len(), "{step_sizes:?}");
}
