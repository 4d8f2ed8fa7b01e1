//! How the memory is shared out, and what happens when the device has no more.

use crate::simulated::{Memory, engine, layout, limited_hasher, picker, tokens};
use crate::{Probe, cold, request};
use lowbeam_engine::{Drafting, Engine, Error, Limits, Request, Usage};
use lowbeam_plan::CacheMemory;

#[test]
fn optional_things_are_given_up_first() {
    let fit = |room, least_context| {
        let layout = layout(true, None, true);
        let asked = Limits { least_context, saves: 4, ..Limits::new(6400, 8, 64) };
        let limits = layout.fit(asked, CacheMemory { page: 10, window_page: 0, slot: 100, room: Some(room) });
        (layout.capacity(limits).context, limits.sequences, limits.saves, limits.checkpoints)
    };
    assert_eq!(fit(1 << 30, 640), (6400, 8, 4, 64));
    assert_eq!(fit(2400, 640), (6400, 8, 4, 2));
    assert_eq!(fit(2000, 640), (6400, 8, 0, 2));
    assert_eq!(fit(600, 640), (1280, 4, 0, 0));
    assert_eq!(fit(600, 6400), (3200, 1, 0, 0));
}

/// The costs are those of Qwen3.5-27B, and the room is what an 80 GB card has beside its weights.
#[test]
fn a_large_hybrid_has_room_for_many_short_sequences() {
    let layout = layout(true, None, true);
    let memory = CacheMemory { page: 4 << 20, window_page: 0, slot: 157_000_000, room: Some(60_000_000_000) };
    let limits = layout.fit(Limits { saves: 14, ..Limits::new(256, 128, 2048) }, memory);
    assert_eq!((limits.sequences, layout.capacity(limits).pages), (128, 512));
}

/// A neighbour takes and gives back memory at random. Only a request that cannot fit alone fails, and no answer changes.
#[test]
fn failed_allocations_evict_and_preempt_and_fail_only_what_cannot_fit_alone() {
    let (mut refusals, mut failures, mut answers) = (0, 0, 0);
    for seed in 0..150 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let window = rng.bool().then(|| rng.choice([16, 100]).unwrap());
        let layout = layout(window.is_none() || rng.bool(), window, rng.bool());
        let limits = Limits { saves: 4, ..Limits::new(512, rng.usize(1..7), rng.choice([16, 256]).unwrap()) };
        let memory = Memory::default();
        let mut device = limited_hasher(layout, limits, memory.clone());
        if rng.bool() {
            device = picker(device, layout, Default::default());
        }
        let drafting = Drafting {
            lookup: rng.bool(),
            row_costs: lowbeam_plan::RowCosts { fixed: 0.0, per_row: 0.02 },
            ..Drafting::default()
        };
        let mut shared = Engine::with_drafting(device, layout, limits, drafting);
        let mut alone = engine(layout, Limits::new(512, 1, 512));
        let mut live = Vec::new();
        for round in 0.. {
            assert!(round < 20_000, "seed {seed}");
            if round % 100 == 0 && round < 400 {
                memory.lock().unwrap().most = [rng.usize(1..10), rng.usize(1..8), rng.usize(..4)];
            }
            if round < 300 && rng.u8(..10) == 0 {
                let len = rng.usize(1..400);
                let asked = request(&tokens(rng, len), rng.usize(1..80));
                let asked = Request { transient: rng.bool(), group: rng.bool().then_some(0), ..asked };
                live.push((Probe::start(&mut shared, asked.clone()), asked));
            }
            let is_busy = shared.step();
            for (probe, asked) in live.extract_if(.., |(probe, _)| probe.seen().outcome.is_some()) {
                let (outcome, wanted) = (probe.seen().outcome.clone().unwrap(), cold(&mut alone, &asked).tokens);
                match outcome {
                    Ok(_) => {
                        assert_eq!(probe.seen().record.tokens, wanted, "seed {seed}");
                        answers += 1;
                    }
                    Err(Error::OutOfMemory { tokens, .. }) => {
                        let has = memory.lock().unwrap().allocated;
                        let window_pages = window.map_or(0, |window| window.min(tokens).div_ceil(64) + 1);
                        let needs = [tokens.div_ceil(64) * usize::from(layout.full_attention), window_pages];
                        let fits = has[0] >= needs[0] && has[1] >= needs[1] && has[2] >= layout.recurrent.into();
                        assert!(!fits && wanted.starts_with(&probe.seen().record.tokens), "seed {seed}");
                        failures += 1;
                    }
                    Err(other) => panic!("seed {seed}: {other}"),
                }
            }
            assert!(is_busy || live.is_empty(), "seed {seed}");
            if round >= 300 && live.is_empty() {
                break;
            }
        }
        shared.forget();
        assert_eq!(shared.usage(), Usage { totals: shared.usage().totals, ..Usage::default() }, "seed {seed}");
        refusals += memory.lock().unwrap().refusals;
    }
    assert!(refusals > 1000 && failures > 100 && answers > 2000, "{refusals}, {failures}, {answers}");
}

#[test]
fn a_request_that_cannot_fit_gets_the_numbers_and_fits_once_the_neighbour_has_gone() {
    let (layout, limits, memory) = (layout(true, None, false), Limits::new(1024, 2, 64), Memory::default());
    let mut engine = Engine::with_executor(limited_hasher(layout, limits, memory.clone()), layout, limits);
    memory.lock().unwrap().most[0] = 4;
    let [small, large] = [100, 600].map(|len| Probe::start(&mut engine, request(&vec![1; len], 50)));
    while engine.step() {}
    assert!(large.error().contains("600 tokens need 10 MB of KV cache, but it has 4 MB"), "{}", large.error());
    assert_eq!((small.seen().record.tokens.len(), engine.usage().totals.preemptions), (50, 0));
    memory.lock().unwrap().most[0] = 20;
    assert_eq!(cold(&mut engine, &request(&[1; 600], 50)).tokens.len(), 50);
}
