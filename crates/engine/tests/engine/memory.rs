//! How the memory is shared out, and what happens when the device has no more.

use crate::probe::Probe;
use crate::simulated::{
    DeviceMemory, FULL_ATTENTION, HYBRID, HashingDevice, SamplingDevice, UnitCounts, engine, random_layout,
    random_tokens,
};
use crate::{request, run_cold};
use lowbeam_engine::{Drafting, Engine, Error, Layout, Limits, Request, Usage};
use lowbeam_plan::{CacheMemory, Executor, PAGE_TOKENS, RowCosts};
use std::sync::{Arc, Mutex};

/// What [`Layout::fit`] has granted.
#[derive(Debug, PartialEq)]
struct Granted {
    context: usize,
    sequences: usize,
    rollback_slots: usize,
    checkpoints: usize,
}

#[test]
fn optional_things_are_given_up_first() {
    let fit = |room, least_context| {
        let asked = Limits { least_context, saves: 4, ..Limits::new(6400, 8, 64) };
        let limits = HYBRID.fit(asked, CacheMemory { page: 10, window_page: 0, slot: 100, room: Some(room) });
        Granted {
            context: HYBRID.capacity(limits).context,
            sequences: limits.sequences,
            rollback_slots: limits.saves,
            checkpoints: limits.checkpoints,
        }
    };
    assert_eq!(fit(1 << 30, 640), Granted { context: 6400, sequences: 8, rollback_slots: 4, checkpoints: 64 });
    assert_eq!(fit(2400, 640), Granted { context: 6400, sequences: 8, rollback_slots: 4, checkpoints: 2 });
    assert_eq!(fit(2000, 640), Granted { context: 6400, sequences: 8, rollback_slots: 0, checkpoints: 2 });
    assert_eq!(fit(600, 640), Granted { context: 1280, sequences: 4, rollback_slots: 0, checkpoints: 0 });
    assert_eq!(fit(600, 6400), Granted { context: 3200, sequences: 1, rollback_slots: 0, checkpoints: 0 });
}

/// The costs are those of Qwen3.5-27B, and the room is what an 80 GB card has beside its weights.
#[test]
fn a_large_hybrid_has_room_for_many_short_sequences() {
    let memory = CacheMemory { page: 4 << 20, window_page: 0, slot: 157_000_000, room: Some(60_000_000_000) };
    let limits = HYBRID.fit(Limits { saves: 14, ..Limits::new(256, 128, 2048) }, memory);
    assert_eq!(limits.sequences, 128);
    assert_eq!(HYBRID.capacity(limits).pages, 512);
}

/// An engine with random limits, and the memory of its device.
fn random_engine(rng: &mut fastrand::Rng, layout: Layout) -> (Engine, Arc<Mutex<DeviceMemory>>) {
    let limits = Limits { saves: 4, ..Limits::new(512, rng.usize(1..7), rng.choice([16, 256]).unwrap()) };
    let hashing = HashingDevice::boxed(layout, limits);
    let memory = hashing.memory();
    let device: Box<dyn Executor> = if rng.bool() { SamplingDevice::boxed(hashing, layout) } else { hashing };
    let row_costs = RowCosts { fixed: 0.0, per_row: 0.02 };
    let drafting = Drafting { lookup: rng.bool(), row_costs, ..Drafting::default() };
    (Engine::with_drafting(device, layout, limits, drafting), memory)
}

fn random_request(rng: &mut fastrand::Rng) -> Request {
    let prompt_len = rng.usize(1..400);
    let plain = request(&random_tokens(rng, prompt_len), rng.usize(1..80));
    Request { transient: rng.bool(), group: rng.bool().then_some(0), ..plain }
}

/// Whether the memory that a device has given would hold one sequence of `tokens`.
fn fits_alone(layout: Layout, tokens: usize, allocated: UnitCounts) -> bool {
    let has_pages = !layout.full_attention || allocated.pages >= tokens.div_ceil(PAGE_TOKENS);
    let window_pages = layout.window.map_or(0, |window| window.min(tokens).div_ceil(PAGE_TOKENS) + 1);
    let has_slot = !layout.recurrent || allocated.slots >= 1;
    has_pages && allocated.window_pages >= window_pages && has_slot
}

/// Another process takes and frees memory at random. Only a request that cannot fit alone fails, and no answer changes.
#[test]
fn failed_allocations_evict_and_preempt_and_fail_only_what_cannot_fit_alone() {
    const ARRIVAL_ROUNDS: usize = 300;
    let mut refusals = 0;
    let mut failures = 0;
    let mut answers = 0;
    for seed in 0..150 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let layout = random_layout(rng, &[16, 100]);
        let (mut shared, memory) = random_engine(rng, layout);
        let mut oracle = engine(layout, Limits::new(512, 1, 512));
        let mut live = Vec::new();
        for round in 0.. {
            assert!(round < 20_000, "seed {seed}");
            if round % 100 == 0 && round <= ARRIVAL_ROUNDS {
                let limit =
                    UnitCounts { pages: rng.usize(1..10), window_pages: rng.usize(1..8), slots: rng.usize(..4) };
                memory.lock().unwrap().limit = Some(limit);
            }
            if round < ARRIVAL_ROUNDS && rng.u8(..10) == 0 {
                let request = random_request(rng);
                live.push((Probe::start(&mut shared, request.clone()), request));
            }
            let is_busy = shared.step();
            for (probe, request) in live.extract_if(.., |(probe, _)| probe.state().outcome.is_some()) {
                let outcome = probe.state().outcome.clone().unwrap();
                let expected = run_cold(&mut oracle, &request).tokens;
                match outcome {
                    Ok(_) => {
                        assert_eq!(probe.tokens(), expected, "seed {seed}");
                        answers += 1;
                    }
                    Err(Error::OutOfMemory { tokens, .. }) => {
                        assert!(!fits_alone(layout, tokens, memory.lock().unwrap().allocated), "seed {seed}");
                        assert!(expected.starts_with(&probe.tokens()), "seed {seed}");
                        failures += 1;
                    }
                    Err(other) => panic!("seed {seed}: {other}"),
                }
            }
            assert!(is_busy || live.is_empty(), "seed {seed}");
            if round >= ARRIVAL_ROUNDS && live.is_empty() {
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
fn a_request_that_cannot_fit_gets_the_numbers_and_fits_once_the_memory_is_free() {
    let limits = Limits::new(1024, 2, 64);
    let device = HashingDevice::boxed(FULL_ATTENTION, limits);
    let memory = device.memory();
    let limit_pages = |pages| memory.lock().unwrap().limit = Some(UnitCounts { pages, ..UnitCounts::default() });
    let mut engine = Engine::with_executor(device, FULL_ATTENTION, limits);

    limit_pages(4);
    let small = Probe::start(&mut engine, request(&[1; 100], 50));
    let large = Probe::start(&mut engine, request(&[1; 600], 50));
    while engine.step() {}
    assert!(large.error().contains("600 tokens need 10 MB of KV cache, but it has 4 MB"), "{}", large.error());
    assert_eq!(small.token_count(), 50);
    assert_eq!(engine.usage().totals.preemptions, 0);

    limit_pages(20);
    assert_eq!(run_cold(&mut engine, &request(&[1; 600], 50)).tokens.len(), 50);
}
