//! The engine with no model: an executor whose cache holds hashes, so that any wrong page or state shows.

use crate::{Outcome, cold, finish};
use lowbeam_engine::{Engine, Error, Layout, Limits, Request, Sampling, SequenceId, Status, Usage};
use lowbeam_plan::{Capacity, Executor, PAGE_TOKENS, Step, Ticket, ensure};
use std::collections::{HashMap, HashSet};

const VOCABULARY: usize = 8;
/// Makes the logits NaN from its position on. No logits favour it.
pub const POISON: u32 = 8;
/// Makes the step fail.
const FAULT: u32 = 9;

fn mix(a: u64, b: u64) -> u64 {
    (a.rotate_left(23) ^ b).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

struct Hasher {
    layout: Layout,
    capacity: Capacity,
    /// By kind, page and offset.
    entries: HashMap<(bool, u32, usize), u32>,
    states: HashMap<u32, u64>,
    logits: Vec<f32>,
}

impl Executor for Hasher {
    fn submit(&mut self, step: &Step) -> lowbeam_plan::Result<Ticket> {
        ensure!(!step.tokens.contains(&FAULT), "the device is gone");
        assert!(step.tokens.len() <= self.capacity.rows && step.outputs.len() <= self.capacity.outputs);
        let mut touched = HashSet::new();
        for &(from, to) in &step.state_copies {
            assert!(touched.insert(from) && touched.insert(to), "copies must not depend on their order");
            self.states.insert(to, self.states[&from]);
        }
        self.logits.clear();
        let windows = [self.layout.full_attention.then_some(usize::MAX), self.layout.window];
        for span in &step.spans {
            assert!(span.end() <= self.capacity.context);
            for row in span.rows.clone() {
                let (position, token) = (span.position_of(row), step.tokens[row]);
                let (mut hash, mut poisoned) = (position as u64, false);
                for (windowed, window) in [false, true].into_iter().zip(windows) {
                    let Some(window) = window else { continue };
                    let key = |p: usize| (windowed, step.table(span, windowed)[p / PAGE_TOKENS], p % PAGE_TOKENS);
                    self.entries.insert(key(position), token);
                    if step.outputs.contains(&(row as u32)) {
                        for seen in ((position + 1).saturating_sub(window)..=position).map(|p| self.entries[&key(p)]) {
                            (hash, poisoned) = (mix(hash, seen.into()), poisoned || seen == POISON);
                        }
                    }
                }
                if self.layout.recurrent {
                    let state = mix(if position == 0 { 0 } else { self.states[&span.slot] }, token.into());
                    self.states.insert(span.slot, state);
                    hash = mix(hash, state);
                }
                if step.outputs.contains(&(row as u32)) {
                    let logit = |i| if poisoned { f32::NAN } else { (mix(hash, i) >> 44) as f32 / 1e6 };
                    self.logits.extend((0..VOCABULARY as u64).map(logit));
                }
            }
        }
        Ok(Ticket(0))
    }

    fn wait(&mut self, _: Ticket) -> lowbeam_plan::Result<&[f32]> {
        Ok(&self.logits)
    }
}

pub fn layout(full_attention: bool, window: Option<usize>, recurrent: bool) -> Layout {
    Layout { full_attention, window, recurrent, vocabulary: VOCABULARY + 2, logits: VOCABULARY }
}

pub fn hasher(layout: Layout, limits: Limits) -> Box<dyn Executor> {
    let (entries, states, logits) = Default::default();
    Box::new(Hasher { layout, capacity: layout.capacity(limits), entries, states, logits })
}

pub fn engine(layout: Layout, context: usize, sequences: usize, rows: usize) -> Engine {
    let limits = Limits { context, sequences, rows };
    Engine::with_executor(hasher(layout, limits), layout, limits)
}

pub fn tokens(rng: &mut fastrand::Rng, count: usize) -> Vec<u32> {
    (0..count).map(|_| rng.u32(..VOCABULARY as u32)).collect()
}

/// A conversation that keeps asking, cutting back and hanging up.
#[derive(Default)]
struct Client {
    id: Option<SequenceId>,
    history: Vec<u32>,
    seen: Outcome,
    expected: Option<Outcome>,
}

#[test]
fn any_mix_of_requests_equals_cold_runs_and_leaks_nothing() {
    const CONTEXT: usize = 400;
    let mut reused = 0;
    for seed in 0..120 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let window = rng.bool().then(|| rng.choice([1, 16, 64, 65, 150, 1000]).unwrap());
        let layout = layout(window.is_none() || rng.bool(), window, rng.bool());
        let mut engine = self::engine(layout, CONTEXT, 3, rng.choice([7, 64, 100, 512]).unwrap());
        let mut alone = self::engine(layout, CONTEXT, 1, 512);
        let mut clients: [Client; 4] = Default::default();
        for _ in 0..150 {
            let client = &mut clients[rng.usize(..4)];
            if let Some(expected) = &client.expected {
                let ended = engine.status(client.id.unwrap()) != Some(Status::Running);
                assert!(expected.tokens.starts_with(&client.seen.tokens), "seed {seed}");
                assert!(expected.logits.starts_with(&client.seen.logits), "seed {seed}");
                assert!(!ended || *expected == client.seen, "seed {seed}");
                if ended || rng.u8(..4) == 0 {
                    engine.park(client.id.unwrap());
                    client.history.extend(std::mem::take(&mut client.seen).tokens);
                    client.expected = None;
                }
            } else {
                let prompt = &mut client.history;
                prompt.truncate(prompt.len().saturating_sub(rng.choice([0, 0, 1, 5, 30, 200]).unwrap()));
                let added = rng.choice([0, 1, 20, 64, 130]).unwrap().max(prompt.is_empty().into());
                prompt.extend(tokens(rng, added));
                prompt.truncate(CONTEXT);
                let request = Request {
                    prompt,
                    max_tokens: rng.usize(..6),
                    sampling: Sampling { temperature: rng.f32(), seed, ..Sampling::default() },
                    logits_from: Some(prompt.len().saturating_sub(rng.usize(..4))),
                    boundary: rng.bool().then(|| prompt.len().saturating_sub(rng.usize(..8))),
                    resume: client.id,
                };
                match engine.start(&request) {
                    Ok(id) => {
                        reused += engine.cached(id);
                        (client.id, client.expected) = (Some(id), Some(cold(&mut alone, &request)));
                    }
                    Err(error) => assert!(matches!(error, Error::Busy(3)), "{error}"),
                }
            }
            let ids: Vec<_> = clients.iter().filter_map(|client| client.id).filter(|_| rng.u8(..4) > 0).collect();
            let step = engine.step(&ids, |id, event| {
                clients.iter_mut().find(|client| client.id == Some(id)).unwrap().seen.record(event);
            });
            step.unwrap();
        }
        clients.iter().filter_map(|client| client.id).for_each(|id| engine.release(id));
        assert_eq!(engine.usage(), Usage::default(), "seed {seed}");
    }
    assert!(reused > 50_000, "{reused}");
}

#[test]
fn a_new_prompt_reuses_as_much_as_the_model_allows() {
    let prompt = tokens(&mut fastrand::Rng::with_seed(1), 300);
    // The first prompt is 200 tokens with a boundary at 100; the second agrees with it on `shared`.
    let cases = [
        (layout(true, None, false), [(200, 200), (199, 199), (110, 110), (50, 50)]),
        (layout(true, Some(16), false), [(200, 200), (199, 199), (110, 100), (50, 0)]),
        (layout(true, None, true), [(200, 200), (199, 100), (110, 100), (50, 0)]),
    ];
    for (layout, expectations) in cases {
        for (shared, reused) in expectations {
            let mut engine = engine(layout, 512, 1, 64);
            let first = Request { prompt: &prompt[..200], boundary: Some(100), ..Request::default() };
            let id = engine.start(&first).unwrap();
            finish(&mut engine, &[id]);
            engine.park(id);
            let mut second = prompt.clone();
            second[shared] ^= 1;
            let id = engine.start(&Request { prompt: &second, resume: Some(id), ..Request::default() }).unwrap();
            assert_eq!(engine.cached(id), reused, "{layout:?}, {shared} shared");
        }
    }
}

#[test]
fn window_pages_are_freed_as_the_window_moves() {
    let mut engine = engine(layout(false, Some(100), false), 4096, 1, 64);
    let id = engine.start(&Request { prompt: &[1; 2000], max_tokens: 200, ..Request::default() }).unwrap();
    while engine.step(&[id], |_, _| {}).unwrap() > 0 {
        assert!(engine.usage().window_pages <= 3);
    }
    assert_eq!((engine.cached(id), engine.usage().pages), (2199, 0));
}

#[test]
fn a_long_prompt_does_not_stall_a_decoding_sequence() {
    let mut engine = engine(layout(true, None, false), 1024, 2, 32);
    let long = engine.start(&Request { prompt: &[1; 1000], max_tokens: 1, ..Request::default() }).unwrap();
    let short = engine.start(&Request { prompt: &[2], max_tokens: 100, ..Request::default() }).unwrap();
    for step in 1..=10 {
        assert_eq!(engine.step(&[long, short], |_, _| {}).unwrap(), 32);
        assert_eq!((engine.cached(short), engine.cached(long)), (step, 31 * step));
    }
}

#[test]
fn the_context_ends_an_answer_and_refuses_a_prompt() {
    let mut engine = engine(layout(true, None, false), 10, 1, 32);
    let request = |prompt| Request { prompt, max_tokens: 100, ..Request::default() };
    let error = engine.start(&request(&[1; 11])).unwrap_err().to_string();
    assert!(error.contains("11 tokens") && error.contains("holds 10"), "{error}");
    assert!(matches!(engine.start(&request(&[])), Err(Error::EmptyPrompt)));
    assert!(matches!(engine.start(&request(&[1, 10])), Err(Error::UnknownToken { token: 10, vocabulary: 10 })));
    let id = engine.start(&request(&[1; 7])).unwrap();
    assert_eq!(finish(&mut engine, &[id])[0].tokens.len(), 4);
    assert_eq!(engine.status(id), Some(Status::ContextFull));
}

#[test]
fn logits_that_are_not_finite_fail_only_their_sequence() {
    let mut engine = engine(layout(true, None, true), 100, 3, 32);
    let request = |prompt| Request { prompt, max_tokens: 3, ..Request::default() };
    let expected = cold(&mut engine, &request(&[1, 2]));
    let ids = [&[1, POISON, 3][..], &[1, 2]].map(|prompt| engine.start(&request(prompt)).unwrap());
    let mut seen = Outcome::default();
    let error = engine.step(&ids, |_, event| seen.record(event)).unwrap_err();
    assert!(matches!(error, Error::NotFinite { sequence, position: 2 } if sequence == ids[0]));
    assert_eq!((engine.status(ids[0]), engine.cached(ids[0])), (Some(Status::Failed), 0));
    seen.tokens.extend(&finish(&mut engine, &ids)[1].tokens);
    assert_eq!(seen, expected);
}

#[test]
fn a_failed_step_leaves_no_cache_to_trust() {
    let mut engine = engine(layout(true, Some(8), true), 100, 2, 32);
    let ids = [&[1, 2], &[1, FAULT]].map(|prompt| engine.start(&Request { prompt, ..Request::default() }).unwrap());
    assert_eq!(engine.step(&ids, |_, _| {}).unwrap_err().to_string(), "the device is gone");
    assert_eq!(ids.map(|id| engine.status(id)), [Some(Status::Failed); 2]);
    assert_eq!(engine.usage(), Usage::default());
}

#[test]
fn a_step_returns_a_bounded_amount_of_logits() {
    let layout = Layout { logits: 248_320, ..layout(true, None, false) };
    let outputs = |sequences| layout.capacity(Limits { context: 4096, sequences, rows: 512 }).outputs;
    assert_eq!((outputs(1), outputs(64)), (33, 64));
}
