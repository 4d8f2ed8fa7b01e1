//! Seeded random traffic. Requests keep coming, continue each other, pause, stop early and hang up, with every kind of
//! state, of device and of drafting, with images, and with more skills than there is room for.

use crate::probe::Probe;
use crate::run_cold;
use crate::simulated::{
    HashingDevice, SKILL_BYTES, SamplingDevice, engine, images, random_layout, random_tokens, skill,
};
use fastrand::Rng;
use lowbeam_engine::{
    DraftModel, Drafter, Drafting, Ending, Engine, FixedDraft, Interest, Layout, Limits, Request, Sampling, Usage,
};
use lowbeam_plan::{Executor, Images, RowCosts, Skill};
use std::sync::Arc;

const CONTEXT: usize = 400;
/// New requests arrive in this many rounds, of one step each.
const ARRIVAL_ROUNDS: usize = 1000;
const MAX_LIVE_REQUESTS: usize = 8;
/// The seeds from this one on send images, and about half of their models need those whole.
const FIRST_SEED_WITH_IMAGES: u64 = 60;
const SEEDS: u64 = 90;

fn one_in(rng: &mut Rng, times: u8) -> bool {
    rng.u8(..times) == 0
}

/// A request that goes on from one of the histories, or from somewhat before its end.
fn random_request(rng: &mut Rng, histories: &[Vec<u32>]) -> Request {
    let mut prompt = rng.choice(histories).unwrap().clone();
    let dropped = rng.choice([0, 0, 1, 5, 30, 200]).unwrap();
    prompt.truncate(prompt.len().saturating_sub(dropped));
    let mut added = rng.choice([0, 1, 20, 64, 130]).unwrap();
    if prompt.is_empty() {
        added = added.max(1);
    }
    prompt.extend(random_tokens(rng, added));
    prompt.truncate(CONTEXT);

    let presence_penalty = if one_in(rng, 8) { 0.3 } else { 0.0 };
    Request {
        max_tokens: rng.choice([0, 1, 2, 5, 70, 140]).unwrap(),
        sampling: Sampling {
            // Half of the requests are greedy.
            temperature: (2.0 * rng.f32() - 1.0).max(0.0),
            presence_penalty,
            seed: rng.u64(..),
            ..Sampling::default()
        },
        logits_from: one_in(rng, 8).then(|| prompt.len().saturating_sub(rng.usize(..4))),
        has_logits_processor: one_in(rng, 8),
        boundaries: (0..rng.usize(..3)).map(|_| rng.usize(..=prompt.len())).collect(),
        transient: one_in(rng, 8),
        group: rng.choice([None, Some(0), Some(1)]).unwrap(),
        prompt,
        ..Request::default()
    }
}

/// Makes an image of each run of at least two zeros, up to `max_tokens` of them. Its content is mostly the same, so
/// that requests with a common history often have common images.
fn random_images(rng: &mut Rng, prompt: &[u32], max_tokens: usize) -> Images {
    let mut runs = Vec::new();
    let mut start = 0;
    for run in prompt.chunk_by(|a, b| a == b) {
        if run[0] == 0 && run.len() > 1 {
            runs.push((start, run.len().min(max_tokens), u8::from(one_in(rng, 12))));
        }
        start += run.len();
    }
    images(&runs)
}

fn random_engine(rng: &mut Rng, layout: Layout, seed: u64) -> Engine {
    let limits = Limits {
        cache_tokens: rng.choice([Some(CONTEXT), Some(600), None]).unwrap().filter(|_| layout.full_attention),
        saves: rng.choice([0, 3, 16]).unwrap(),
        checkpoints: rng.choice([0, 2, 64]).unwrap(),
        interleaved_rows: rng.choice([4, 64]).unwrap(),
        skill_bytes: Some(rng.usize(..4) * SKILL_BYTES),
        ..Limits::new(CONTEXT, rng.usize(1..6), rng.choice([7, 64, 100, 512]).unwrap())
    };
    let samples_on_device = rng.bool();
    let new_device = || -> Box<dyn Executor> {
        let device = HashingDevice::boxed(layout, limits);
        if samples_on_device { SamplingDevice::boxed(device, layout) } else { device }
    };
    // The draft model is the model itself, so it is right about greedy requests with no skill.
    let draft_model = seed.is_multiple_of(3).then(|| DraftModel::with_executor(new_device(), layout, limits));
    let drafting = Drafting {
        lookup: rng.bool(),
        drafter: draft_model.map(|model| Drafter::Model(Box::new(model))),
        row_costs: RowCosts { fixed: 0.0, per_row: 0.02 },
        drafter_cost: 0.01,
    };
    Engine::with_drafting(new_device(), layout, limits, drafting)
}

struct LiveRequest {
    probe: Probe,
    request: Request,
}

/// One seed's engine and clients.
struct Traffic {
    seed: u64,
    rng: Rng,
    engine: Engine,
    /// Runs one request at a time from an empty cache, which gives the expected answers.
    oracle: Engine,
    /// What a new request chooses its skill from.
    skills: Vec<Option<Arc<Skill>>>,
    /// The texts that new requests go on from. The first stays empty, and the others are ended requests.
    histories: Vec<Vec<u32>>,
    /// The oldest comes first.
    live: Vec<LiveRequest>,
    /// The steps for which the oldest request has been the oldest, and has wanted to run.
    steps_as_oldest: usize,
    /// The requests that ran to their own end.
    complete_answers: usize,
}

impl Traffic {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let layout = random_layout(&mut rng, &[1, 16, 64, 65, 150, 1000]);
        let needs_whole_images = seed >= FIRST_SEED_WITH_IMAGES && rng.bool();
        let layout = Layout { needs_whole_images, ..layout };
        let skill_count = if seed.is_multiple_of(2) { 0 } else { 3 };
        Self {
            seed,
            engine: random_engine(&mut rng, layout, seed),
            rng,
            oracle: engine(layout, Limits::new(CONTEXT, 1, 512)),
            skills: (0..skill_count).map(|_| Some(skill())).chain([None, None]).collect(),
            histories: vec![Vec::new(); 3],
            live: Vec::new(),
            steps_as_oldest: 0,
            complete_answers: 0,
        }
    }

    fn run(&mut self) {
        for round in 0.. {
            if round < ARRIVAL_ROUNDS && self.live.len() < MAX_LIVE_REQUESTS && one_in(&mut self.rng, 4) {
                self.add_request();
            }
            self.change_interests();
            self.step_and_check_progress();
            self.check_ended_requests();
            if round >= ARRIVAL_ROUNDS && self.live.is_empty() {
                break;
            }
        }
    }

    fn add_request(&mut self) {
        let rng = &mut self.rng;
        let skill = rng.choice(&self.skills).unwrap().clone();
        let mut request = Request { skill, ..random_request(rng, &self.histories) };
        if self.seed >= FIRST_SEED_WITH_IMAGES {
            let prompt = &mut request.prompt;
            let new_image = prompt.len().saturating_sub(rng.usize(..140))..prompt.len().saturating_sub(rng.usize(..40));
            prompt.get_mut(new_image).unwrap_or_default().fill(0);
            request.images = random_images(rng, prompt, self.engine.capacity().rows);
        }

        // Some bring their own draft tokens, of which none, some or all are wrong.
        let mut fixed_draft = None;
        if one_in(rng, 3) {
            let mut answer = run_cold(&mut self.oracle, &request).tokens;
            let error_rate = rng.choice([0.0, 0.3, 1.0]).unwrap();
            for token in &mut answer {
                if rng.f32() < error_rate {
                    *token ^= 1;
                }
            }
            fixed_draft = Some(FixedDraft { answer, length: rng.usize(1..9) });
        }

        let probe = Probe::start(&mut self.engine, Request { fixed_draft, ..request.clone() });
        probe.state().stop_after = one_in(rng, 4).then(|| rng.usize(1..70));
        self.live.push(LiveRequest { probe, request });
    }

    /// Now and then a client hangs up, pauses or resumes. The oldest never starts to pause.
    fn change_interests(&mut self) {
        for (index, live) in self.live.iter().enumerate() {
            let is_oldest = index == 0;
            let mut state = live.probe.state();
            match self.rng.u16(..500) {
                0 => state.interest = Interest::Gone,
                1..4 if !is_oldest => state.interest = Interest::Later,
                4..30 => state.interest = Interest::Now,
                _ => {}
            }
            if is_oldest && state.interest != Interest::Now {
                self.steps_as_oldest = 0;
            }
        }
    }

    fn step_and_check_progress(&mut self) {
        let is_busy = self.engine.step();
        let wants_to_run =
            |live: &LiveRequest| live.probe.ending().is_none() && live.probe.state().interest == Interest::Now;
        assert!(is_busy || !self.live.iter().any(wants_to_run), "seed {}", self.seed);

        if self.live.first().is_some_and(|oldest| oldest.probe.ending().is_none()) {
            self.steps_as_oldest += 1;
        } else {
            self.steps_as_oldest = 0;
        }
        // It may have to outlast those who passed it while it paused, and then run its own tokens.
        assert!(self.steps_as_oldest < 3 * CONTEXT, "seed {}", self.seed);
    }

    /// Each must have got the oracle's answer, or its start if the client cut it short.
    fn check_ended_requests(&mut self) {
        let seed = self.seed;
        for LiveRequest { probe, request } in self.live.extract_if(.., |live| live.probe.ending().is_some()) {
            let found = probe.state().record.clone();
            let expected = run_cold(&mut self.oracle, &request);
            assert!(expected.tokens.starts_with(&found.tokens), "seed {seed}");
            assert!(expected.logits.starts_with(&found.logits), "seed {seed}");
            if matches!(probe.ending(), Some(Ending::Done | Ending::ContextFull)) {
                assert_eq!(found.tokens, expected.tokens, "seed {seed}");
                assert_eq!(found.logits, expected.logits, "seed {seed}");
                self.complete_answers += 1;
            }
            self.histories[self.rng.usize(1..3)] = [request.prompt, found.tokens].concat();
        }
    }

    /// Once the skills are dropped and the prefix cache is empty, the engine must hold nothing.
    fn check_for_leaks(&mut self) {
        self.skills.clear();
        self.engine.step();
        let Usage { totals, skill_loads, pinned_pages, .. } = self.engine.usage();
        assert_eq!(pinned_pages, 0, "seed {}", self.seed);
        self.engine.forget();
        assert_eq!(self.engine.usage(), Usage { totals, skill_loads, ..Usage::default() }, "seed {}", self.seed);
    }
}

/// How often the traffic of all seeds has taken each path.
#[derive(Debug, Default)]
struct Coverage {
    cached_tokens: u64,
    preemptions: u64,
    complete_answers: usize,
    accepted_tokens: u64,
    rejected_tokens: u64,
    skill_loads: u64,
}

#[test]
fn any_mix_of_requests_equals_cold_runs_starves_nobody_and_leaks_nothing() {
    let mut coverage = Coverage::default();
    for seed in 0..SEEDS {
        let mut traffic = Traffic::new(seed);
        traffic.run();
        traffic.check_for_leaks();

        let Usage { totals, skill_loads, .. } = traffic.engine.usage();
        coverage.cached_tokens += totals.cached_tokens;
        coverage.preemptions += totals.preemptions;
        coverage.complete_answers += traffic.complete_answers;
        coverage.accepted_tokens += totals.accepted_tokens;
        coverage.rejected_tokens += totals.drafted_tokens - totals.accepted_tokens;
        coverage.skill_loads += skill_loads;
    }
    assert!(coverage.cached_tokens > 50_000, "{coverage:?}");
    assert!(coverage.preemptions > 100, "{coverage:?}");
    assert!(coverage.complete_answers > 1000, "{coverage:?}");
    assert!(coverage.accepted_tokens > 5000, "{coverage:?}");
    assert!(coverage.rejected_tokens > 5000, "{coverage:?}");
    assert!(coverage.skill_loads > 300, "{coverage:?}");
}
