//! Speed, measured as llama-bench measures it, on the steps that every answer takes.

use crate::{
    Error, ErrorKind, Model, OpTime, Result,
    builder::{MAX_CONTEXT, MAX_SEQUENCES},
    error::{OrKind, check_count},
    profile,
};
use lowbeam_engine::{Engine, Guesses, Layout, Request};
use lowbeam_plan::{MAX_DRAFT, PAGE_TOKENS, Plan, Skill, State};
use serde::Serialize;
use std::{sync::Arc, time::Instant};

const MAX_REPETITIONS: usize = 10_000;
/// A cached key or value counts as 16 bits, whatever the device keeps, so that shares of the bus compare.
const CACHE_ENTRY_BYTES: usize = 2;

/// One test of speed: a warm-up, then timed repetitions on random prompts.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Benchmark {
    decode: bool,
    tokens: usize,
    depth: usize,
    batch: usize,
    repetitions: usize,
    profile: bool,
    verified: usize,
}

/// The result of a [`Benchmark`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Measurement {
    /// `pp512` for reading 512 tokens, `tg128` for generating 128.
    pub test: String,
    /// The median of the samples.
    pub tokens_per_second: f64,
    /// Each repetition's tokens a second, over all sequences.
    pub samples: Vec<f64>,
    /// The tokens that each sequence had in the cache beforehand.
    pub depth: usize,
    /// The sequences that ran together.
    pub batch: usize,
    /// The device and its kernels.
    pub device: String,
    /// Prefill: twice the multiply-adds with weights, in billions a second.
    pub gflops: Option<f64>,
    /// Decode: the weights, cache and state that the steps must move, in bytes a second.
    pub bytes_per_second: Option<f64>,
    /// Decode: how fast the device was measured to read its memory.
    pub bus_bytes_per_second: Option<f64>,
    /// Decode: the first of those over the second. It can pass 1 when the model fits in a processor's cache.
    pub bus_share: Option<f64>,
    /// The time by op, longest first, if [`Benchmark::profile`] asked for it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub profile: Vec<OpTime>,
}

impl Benchmark {
    /// Reads a prompt of `tokens`, and picks the token after it.
    pub fn prefill(tokens: usize) -> Self {
        Self { decode: false, tokens, depth: 0, batch: 1, repetitions: 5, profile: false, verified: 1 }
    }

    /// Generates `tokens` greedily, one a step.
    pub fn decode(tokens: usize) -> Self {
        Self { decode: true, ..Self::prefill(tokens) }
    }

    /// Starts from a cache of so many tokens, whose reading is not timed.
    pub fn depth(self, tokens: usize) -> Self {
        Self { depth: tokens, ..self }
    }

    /// Runs so many sequences together. The model needs as many [`sequences`](crate::ModelBuilder::sequences).
    pub fn batch(self, sequences: usize) -> Self {
        Self { batch: sequences, ..self }
    }

    /// The timed runs: 5 by default.
    pub fn repetitions(self, repetitions: usize) -> Self {
        Self { repetitions, ..self }
    }

    /// Makes each step of decoding verify so many tokens, at most 8, of which all but the first are wrong guesses.
    pub fn verify(self, tokens: usize) -> Self {
        Self { verified: tokens, ..self }
    }

    /// Adds a run, after the timed ones, in which each op is timed.
    pub fn profile(self, profile: bool) -> Self {
        Self { profile, ..self }
    }

    /// The [`context`](crate::ModelBuilder::context) that the model needs.
    pub fn context(&self) -> usize {
        self.depth.saturating_add(self.tokens)
    }

    /// Runs the test. It empties the prefix cache, and any other generation would be timed with it.
    pub fn run(&self, model: &Model) -> Result<Measurement> {
        self.run_mixed(std::slice::from_ref(model))
    }

    /// The same with [skills](Model::skill) of one base, which the sequences take in turn.
    pub fn run_mixed(&self, models: &[Model]) -> Result<Measurement> {
        let model = models.first().filter(|first| models.iter().all(|other| Arc::ptr_eq(&first.0, &other.0)));
        let model = model.ok_or("give at least one model, and all of one base").or_kind(ErrorKind::InvalidOption)?;
        let skills: Vec<_> = models.iter().map(Model::applied).collect();
        check_count("the tokens to verify", self.verified, MAX_DRAFT + 1)?;
        check_count("the tokens of a test", self.tokens, MAX_CONTEXT)?;
        check_count("the batch", self.batch, MAX_SEQUENCES)?;
        check_count("the repetitions", self.repetitions, MAX_REPETITIONS)?;
        if self.context() > model.context() {
            let (tokens, context) = (self.context(), model.context());
            return Err(Error::engine(lowbeam_engine::Error::PromptTooLong { tokens, context }));
        }
        let (test, layout) = (*self, model.0.layout);
        let (samples, profile) = model.0.worker.with(move |engine| {
            engine.forget();
            let measured = test.measure(engine, layout, &skills);
            engine.forget();
            measured
        })?;
        Ok(Measurement { profile, ..self.summarise(model, samples) })
    }

    fn measure(
        &self,
        engine: &mut Engine,
        layout: Layout,
        skills: &[Option<Arc<Skill>>],
    ) -> Result<(Vec<f64>, Vec<OpTime>)> {
        let (pages, places) = (engine.capacity().pages, engine.places());
        if self.batch > places || (1..self.batch * self.context().div_ceil(PAGE_TOKENS)).contains(&pages) {
            let (batch, context) = (self.batch, self.context());
            let message = format!("the model has no room for {batch} sequences of {context} tokens; lower either");
            return Err(Error::new(ErrorKind::Busy, message));
        }
        let mut rng = fastrand::Rng::with_seed(0);
        let mut random = |count: usize| (0..count).map(|_| rng.u32(..layout.vocabulary as u32)).collect::<Vec<_>>();
        let prefixes: Vec<_> = (0..self.batch).map(|_| random(self.depth)).collect();
        let (fresh, max_tokens) = if self.decode { (1, self.tokens) } else { (self.tokens, 1) };
        // Returns the tokens a second, and any profile.
        let mut run = |profiled: bool| -> Result<(f64, Vec<OpTime>)> {
            // Most of the depth comes from the prefix cache, unless that takes more snapshots than there is room for.
            let afresh = layout.forgets() && self.batch > 1;
            if afresh {
                engine.forget();
            }
            let boundaries = Vec::from_iter(afresh.then_some(0));
            let reach = |(prefix, skill): (&Vec<u32>, _)| Request {
                prompt: prefix.clone(),
                skill,
                boundaries: boundaries.clone(),
                ..Request::default()
            };
            engine
                .record(prefixes.iter().zip(skills.iter().cloned().cycle()).filter(|_| self.depth > 0).map(reach))
                .map_err(Error::engine)?;
            let request = |(prefix, skill): (&Vec<u32>, _)| Request {
                prompt: [prefix.clone(), random(fresh)].concat(),
                max_tokens,
                transient: true,
                skill,
                guesses: (self.verified > 1).then(|| Guesses { answer: random(max_tokens), length: self.verified - 1 }),
                ..Request::default()
            };
            let requests: Vec<_> = prefixes.iter().zip(skills.iter().cloned().cycle()).map(request).collect();
            if profiled {
                engine.executor().start_profile().or_kind(ErrorKind::Device)?;
            }
            let (steps, began) = (engine.usage().totals.steps, Instant::now());
            let records = engine.record(requests);
            let speed = (self.batch * self.tokens) as f64 / began.elapsed().as_secs_f64();
            let intervals = profiled.then(|| engine.executor().take_profile()).transpose();
            if records.map_err(Error::engine)?.iter().any(|record| record.cached != self.depth) {
                return Err(Error::new(
                    ErrorKind::Busy,
                    "the cache is too small to keep the depth; lower it or the batch",
                ));
            }
            let steps = (engine.usage().totals.steps - steps) as usize;
            Ok((speed, profile::by_op(intervals.or_kind(ErrorKind::Device)?.unwrap_or_default(), steps)))
        };
        // The warm-up is a whole run, since a GPU prepares each size of step, and each page, when it first meets it.
        run(false)?;
        let samples = (0..self.repetitions).map(|_| Ok(run(false)?.0)).collect::<Result<_>>()?;
        Ok((samples, if self.profile { run(true)?.1 } else { Vec::new() }))
    }

    fn summarise(&self, model: &Model, samples: Vec<f64>) -> Measurement {
        let mut sorted = samples.clone();
        sorted.sort_by(f64::total_cmp);
        let speed = (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0;
        let (costs, batch) = (&model.0.costs, self.batch as f64);
        let step_bytes = costs.weight_bytes as f64 + batch * costs.cache_bytes(self.depth + self.tokens / 2) as f64;
        let moved = self.decode.then_some(step_bytes * speed / batch);
        let measure = |engine: &mut Engine| Ok(engine.executor().measure_bandwidth());
        let bus = moved.and_then(|_| *model.0.bandwidth.get_or_init(|| model.0.worker.with(measure).ok()?));
        Measurement {
            test: format!("{}{}", if self.decode { "tg" } else { "pp" }, self.tokens),
            tokens_per_second: speed,
            samples,
            depth: self.depth,
            batch: self.batch,
            device: model.device().to_owned(),
            gflops: (!self.decode).then_some(2e-9 * costs.products as f64 * speed),
            bytes_per_second: moved,
            bus_bytes_per_second: bus,
            bus_share: moved.zip(bus).map(|(moved, bus)| moved / bus),
            profile: Vec::new(),
        }
    }
}

/// The least work that a token takes.
pub(crate) struct Costs {
    weight_bytes: usize,
    products: usize,
    /// Each attention layer's bytes a position, and the positions that it sees at most.
    attention: Vec<(usize, usize)>,
    /// The recurrent state, read and written.
    state_bytes: usize,
}

impl Costs {
    pub fn of(plan: &Plan) -> Self {
        let (mut attention, mut state) = (Vec::new(), 0);
        for (_, kept) in plan.states().filter(|&(value, _)| plan.runs(value, false)) {
            match kept {
                State::KvCache(cache) => {
                    attention.push((kept.number_count() * CACHE_ENTRY_BYTES, cache.window.unwrap_or(usize::MAX)));
                }
                State::ConvHistory { .. } | State::LinearAttention { .. } => state += kept.number_count(),
            }
        }
        let state_bytes = 2 * state * size_of::<f32>();
        Self { weight_bytes: plan.bytes_per_token(), products: plan.multiply_adds_per_token(), attention, state_bytes }
    }

    fn cache_bytes(&self, positions: usize) -> usize {
        self.state_bytes + self.attention.iter().map(|&(bytes, window)| bytes * positions.min(window)).sum::<usize>()
    }
}
