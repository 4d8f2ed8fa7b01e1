//! A device that picks tokens, and so is run ahead of the host, gives what picking on the host gives.

use crate::simulated::{self, POISON, hasher, layout, tokens};
use crate::{Outcome, cold, finish, reference};
use lowbeam_engine::{Engine, Error, Layout, Limits, Request, Sampler, Sampling, SequenceId, Status, Usage};
use lowbeam_plan::reference::Reference;
use lowbeam_plan::{Backend, Executor, NO_PICK, PICKED, Result, Step, Ticket, ensure};
use std::sync::{Arc, Mutex};

/// What a [`Picker`] has done, and how it is to fail.
#[derive(Default)]
struct Panel {
    steps: usize,
    rows: usize,
    /// Steps that had tokens of the step before.
    ahead: usize,
    refuses_ahead: bool,
    refuses_all: bool,
    /// The step whose picks never come.
    lost: Option<usize>,
}

/// Makes any executor one that picks tokens.
struct Picker {
    inner: Box<dyn Executor>,
    width: usize,
    last: Ticket,
    /// By the parity of their steps.
    picks: [Vec<u32>; 2],
    panel: Arc<Mutex<Panel>>,
}

impl Executor for Picker {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        let mut panel = self.panel.lock().unwrap();
        let ahead = step.tokens.iter().any(|&token| token >= PICKED);
        ensure!(!(panel.refuses_all || ahead && panel.refuses_ahead), "no memory for a page");
        let resolve = |&token: &u32| match token.checked_sub(PICKED).map(|i| self.picks[panel.steps % 2][i as usize]) {
            Some(NO_PICK) => 0,
            picked => picked.unwrap_or(token),
        };
        let plain = Step { tokens: step.tokens.iter().map(resolve).collect(), picks: Vec::new(), ..step.clone() };
        self.last = self.inner.submit(&plain)?;
        assert!(step.picks.is_empty() || step.picks.len() == step.outputs.len());
        let pick = |(row, pick): (&[f32], _)| match row.iter().all(|logit| logit.is_finite()) {
            true => Sampler::default().apply(row, pick, &step.seen),
            false => NO_PICK,
        };
        panel.steps += 1;
        panel.rows += step.tokens.len();
        panel.ahead += usize::from(ahead);
        self.picks[panel.steps % 2] =
            self.inner.wait(self.last)?.chunks(self.width).zip(&step.picks).map(pick).collect();
        Ok(Ticket(panel.steps as u64))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        let steps = self.panel.lock().unwrap().steps;
        assert!(ticket.0 == steps as u64 && self.picks[steps % 2].is_empty(), "these logits are not kept");
        self.inner.wait(self.last)
    }

    fn picks_tokens(&self) -> bool {
        true
    }

    fn wait_for_picks(&mut self, ticket: Ticket) -> Result<&[u32]> {
        let (panel, step) = (self.panel.lock().unwrap(), ticket.0 as usize);
        assert!(step + 2 > panel.steps, "these picks are not kept");
        ensure!(panel.lost != Some(step), "the device is gone");
        Ok(&self.picks[step % 2])
    }
}

fn picking(inner: Box<dyn Executor>, layout: Layout, limits: Limits) -> (Engine, Arc<Mutex<Panel>>) {
    let panel = Arc::<Mutex<Panel>>::default();
    let picker =
        Picker { inner, width: layout.logits, last: Ticket(0), picks: Default::default(), panel: panel.clone() };
    (Engine::with_executor(Box::new(picker), layout, limits), panel)
}

/// With all three kinds of state.
fn hashing(context: usize) -> (Engine, Arc<Mutex<Panel>>) {
    let (layout, limits) = (layout(true, Some(16), true), Limits { context, sequences: 3, rows: 64 });
    picking(hasher(layout, limits), layout, limits)
}

fn warm(prompt: &[u32], max_tokens: usize) -> Request<'_> {
    Request { prompt, max_tokens, sampling: Sampling { temperature: 1.0, ..Sampling::default() }, ..Request::default() }
}

#[derive(Default)]
struct Client {
    id: Option<SequenceId>,
    history: Vec<u32>,
    seen: Outcome,
    expected: Option<Outcome>,
}

/// Four clients share three sequences, and at any time ask, pause, stop early or hang up. Returns the answers that ended.
fn converse(seed: u64, context: usize, engine: &mut Engine, panel: &Mutex<Panel>, host: &mut Engine) -> usize {
    let (rng, mut ended) = (&mut fastrand::Rng::with_seed(seed), 0);
    let mut clients: [Client; 4] = Default::default();
    for _ in 0..120 {
        let client = &mut clients[rng.usize(..4)];
        if let Some(expected) = &client.expected {
            let whole = engine.status(client.id.unwrap()) != Some(Status::Running);
            assert!(expected.tokens.starts_with(&client.seen.tokens), "seed {seed}");
            assert!(expected.logits.starts_with(&client.seen.logits), "seed {seed}");
            assert!(!whole || *expected == client.seen, "seed {seed}");
            if whole || rng.u8(..3) == 0 {
                [Engine::release, Engine::park][rng.usize(..5).min(1)](engine, client.id.unwrap());
                client.history.extend(std::mem::take(&mut client.seen).tokens);
                (client.expected, ended) = (None, ended + usize::from(whole));
            }
        } else {
            let prompt = &mut client.history;
            prompt.truncate(prompt.len().saturating_sub(rng.choice([0, 0, 1, 2, 30, 200]).unwrap()));
            let added = rng.choice([0, 1, 2, 20, 64]).unwrap().max(prompt.is_empty().into());
            prompt.extend(tokens(rng, added));
            prompt.truncate(context - rng.usize(..5));
            let frequency_penalty = if rng.u8(..8) == 0 { 0.3 } else { 0.0 };
            let request = Request {
                prompt,
                max_tokens: rng.usize(..25),
                sampling: Sampling { temperature: rng.f32(), frequency_penalty, seed, ..Sampling::default() },
                logits_from: (rng.u8(..8) == 0).then(|| (prompt.len() + 8).saturating_sub(rng.usize(..12))),
                boundary: rng.bool().then(|| prompt.len().saturating_sub(rng.usize(..4))),
                resume: client.id,
            };
            match engine.start(&request) {
                Ok(id) => (client.id, client.expected) = (Some(id), Some(cold(host, &request))),
                Err(error) => assert!(matches!(error, Error::Busy(3)), "{error}"),
            }
        }
        let mut ids: Vec<_> = clients.iter().filter_map(|client| client.id).filter(|_| rng.u8(..5) > 0).collect();
        for _ in 0..rng.usize(..5) {
            panel.lock().unwrap().refuses_ahead = rng.u8(..8) == 0;
            rng.shuffle(&mut ids);
            let running = ids.iter().any(|&id| engine.status(id) == Some(Status::Running));
            let mut unanswered = ids.clone();
            let rows = engine.step(&ids, |id, event| {
                if matches!(event, lowbeam_engine::Event::Token(_)) {
                    unanswered.remove(unanswered.iter().position(|&other| other == id).expect("one token a step"));
                }
                clients.iter_mut().find(|client| client.id == Some(id)).unwrap().seen.record(event);
            });
            assert_eq!(rows.unwrap() > 0, running, "seed {seed}");
        }
    }
    clients.iter().filter_map(|client| client.id).for_each(|id| engine.release(id));
    assert_eq!(engine.usage(), Usage::default(), "seed {seed}");
    ended
}

#[test]
fn whatever_the_caller_does_next_the_tokens_are_the_hosts() {
    let (mut ended, mut ahead) = (0, 0);
    for seed in 0..150 {
        let rng = &mut fastrand::Rng::with_seed(!seed);
        let window = rng.bool().then(|| rng.choice([1, 16, 64, 65, 1000]).unwrap());
        let layout = layout(window.is_none() || rng.bool(), window, rng.bool());
        let limits = Limits { context: 200, sequences: 3, rows: rng.choice([3, 64, 512]).unwrap() };
        let (mut engine, panel) = picking(hasher(layout, limits), layout, limits);
        ended += converse(seed, 200, &mut engine, &panel, &mut simulated::engine(layout, 200, 1, 512));
        ahead += panel.lock().unwrap().ahead;
    }
    assert!(ended > 1000 && ahead > 5000, "{ended} answers, {ahead} steps ahead");
}

#[test]
fn steps_made_ahead_pass_the_reference() {
    for (seed, (window, recurrent)) in (0..).zip([(None, false), (Some(20), false), (None, true), (Some(70), true)]) {
        let plan = reference::plan(window, recurrent).unwrap();
        let (layout, limits) = (Layout::of(&plan), Limits { context: 150, sequences: 3, rows: 37 });
        let (mut engine, panel) = picking(Reference.compile(&plan, layout.capacity(limits)).unwrap(), layout, limits);
        converse(seed, 150, &mut engine, &panel, &mut Engine::new(&Reference, &plan, limits).unwrap());
        assert!(panel.lock().unwrap().ahead > 10);
    }
}

#[test]
fn the_device_is_always_a_step_ahead_and_runs_no_row_in_vain() {
    let (mut engine, panel) = hashing(30);
    let ids = [(5, 10), (1, 20), (20, 99)].map(|(len, count)| engine.start(&warm(&[1; 20][..len], count)).unwrap());
    let mut rows = 0;
    for call in 1..=20 {
        rows += engine.step(&ids, |_, _| {}).unwrap();
        assert_eq!(panel.lock().unwrap().steps, 20.min(call + 1));
    }
    assert_eq!(ids.map(|id| engine.status(id).unwrap()), [Status::Done, Status::Done, Status::ContextFull]);
    assert_eq!((rows, panel.lock().unwrap().rows), (14 + 20 + 30, 14 + 20 + 30));
}

#[test]
fn a_newcomer_falls_into_step_with_the_others() {
    let (mut engine, panel) = hashing(100);
    let first = engine.start(&warm(&[1], 50)).unwrap();
    engine.step(&[first], |_, _| {}).unwrap();
    let ids = [first, engine.start(&warm(&[2, 3], 49)).unwrap()];
    assert!(finish(&mut engine, &ids).iter().all(|outcome| outcome.tokens.len() == 49));
    assert_eq!(panel.lock().unwrap().steps, 51);
}

#[test]
fn no_pick_fails_only_its_sequence() {
    let (mut engine, _) = hashing(100);
    let expected = cold(&mut engine, &warm(&[1, 2], 9));
    let ids = [&[1, POISON, 3][..], &[1, 2]].map(|prompt| engine.start(&warm(prompt, 9)).unwrap());
    let mut seen = Outcome::default();
    let error = engine.step(&ids, |_, event| seen.record(event)).unwrap_err();
    assert!(matches!(error, Error::NotFinite { sequence, position: 2 } if sequence == ids[0]));
    assert_eq!((engine.status(ids[0]), engine.cached(ids[0])), (Some(Status::Failed), 0));
    seen.tokens.extend(&finish(&mut engine, &ids)[1].tokens);
    assert_eq!(seen, expected);
}

#[test]
fn a_step_that_cannot_be_submitted_fails_only_when_it_is_asked_for() {
    let (mut engine, panel) = hashing(100);
    let (id, mut seen) = (engine.start(&warm(&[1, 2], 9)).unwrap(), Outcome::default());
    engine.step(&[id], |_, event| seen.record(event)).unwrap();
    panel.lock().unwrap().refuses_all = true;
    engine.step(&[id], |_, event| seen.record(event)).unwrap();
    assert_eq!(engine.step(&[id], |_, event| seen.record(event)).unwrap_err().to_string(), "no memory for a page");
    assert_eq!((seen.tokens.len(), engine.status(id), engine.usage()), (2, Some(Status::Failed), Usage::default()));
}

#[test]
fn a_lost_step_leaves_no_cache_to_trust() {
    let (mut engine, panel) = hashing(100);
    panel.lock().unwrap().lost = Some(2);
    let [parked, paused] = [[1, 2], [3, 4]].map(|prompt| engine.start(&warm(&prompt, 9)).unwrap());
    engine.step(&[parked, paused], |_, _| {}).unwrap();
    engine.park(parked);
    let request = Request { resume: Some(parked), ..warm(&[1, 2, 3, 4], 9) };
    let resumed = engine.start(&request).unwrap();
    assert_eq!(engine.usage(), Usage::default());
    assert_eq!(finish(&mut engine, &[resumed]), [cold(&mut engine, &request)]);
    assert_eq!(engine.step(&[paused], |_, _| panic!("a token")).unwrap_err().to_string(), "the device is gone");
    assert_eq!(engine.status(paused), Some(Status::Failed));
}
