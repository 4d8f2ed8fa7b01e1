//! Speed, measured as llama-bench measures it, on the steps that every answer takes.

use super::profile::{OpTime, time_by_op};
use crate::{
    error::{Error, ErrorKind, OrKind, Result},
    limits::{MAX_CONTEXT, MAX_SEQUENCES, check_count},
    model::Model,
};
use lowbeam_engine::{Engine, FixedDraft, Layout, Request, Sampling};
use lowbeam_plan::{ExpertTraffic, MAX_DRAFT, PAGE_TOKENS, Skill};
use serde::Serialize;
use std::{slice, sync::Arc, time::Instant};

const DEFAULT_REPETITIONS: usize = 5;
const MAX_REPETITIONS: usize = 10_000;
/// At this temperature all tokens are about equally likely, whatever the logits.
const UNIFORM_TEMPERATURE: f32 = 1e6;

/// What a benchmark times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Prefill,
    Decode,
}

/// One test of speed: a warm-up, then timed repetitions on random prompts.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Benchmark {
    phase: Phase,
    /// The tokens that each sequence prefills or generates.
    tokens: usize,
    /// The tokens that each sequence has in the KV cache beforehand.
    depth: usize,
    batch: usize,
    repetitions: usize,
    profile: bool,
    /// The tokens of each sequence in a decode step: the last one that was sampled, and any draft tokens.
    verified: usize,
}

/// The result of a [`Benchmark`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Measurement {
    /// `pp512` for prefilling 512 tokens, `tg128` for generating 128.
    pub test: String,
    /// The median of the samples.
    pub tokens_per_second: f64,
    /// Each repetition's tokens a second, over all sequences.
    pub samples: Vec<f64>,
    /// The tokens that each sequence had in the KV cache beforehand.
    pub depth: usize,
    /// The sequences that ran together.
    pub batch: usize,
    /// The device and its kernels.
    pub device: String,
    /// Prefill: twice the multiply-adds with weights, in billions a second.
    pub gflops: Option<f64>,
    /// Decode: the weights, KV cache and recurrent state that the steps must move, in bytes a second. Of a MoE
    /// model it counts the distinct experts that a step's tokens are expected to choose.
    pub bytes_per_second: Option<f64>,
    /// Decode: the device's memory bandwidth, as measured by reading.
    pub bus_bytes_per_second: Option<f64>,
    /// Decode: the share of that bandwidth that was reached. It can pass 1 when the model fits a processor's cache.
    pub bus_share: Option<f64>,
    /// Where the experts were found, if a GPU leaves some in the host's memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub experts: Option<ExpertShares>,
    /// The time by op, longest first, if [`Benchmark::profile`] asked for it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub profile: Vec<OpTime>,
}

/// What became of the offloaded experts that a benchmark's steps needed. The three shares add up to 1.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct ExpertShares {
    /// The share that the GPU's expert cache had.
    pub hit_rate: f64,
    /// The share that was copied to the GPU.
    pub fetched: f64,
    /// The share that the CPU computed.
    pub computed: f64,
    /// The speed of those copies, as measured at load.
    pub link_bytes_per_second: f64,
    /// The speed at which the CPU read its experts, if it had any.
    pub cpu_bytes_per_second: Option<f64>,
}

impl ExpertShares {
    fn of(traffic: ExpertTraffic) -> Self {
        let share = |count: u64| count as f64 / (traffic.hits + traffic.fetched + traffic.computed).max(1) as f64;
        Self {
            hit_rate: share(traffic.hits),
            fetched: share(traffic.fetched),
            computed: share(traffic.computed),
            link_bytes_per_second: traffic.link_bytes_per_second,
            cpu_bytes_per_second: (traffic.computed > 0).then_some(traffic.cpu_bytes_per_second),
        }
    }
}

impl Benchmark {
    /// Prefills a prompt of `tokens`, and samples the token after it.
    pub fn prefill(tokens: usize) -> Self {
        Self {
            phase: Phase::Prefill,
            tokens,
            depth: 0,
            batch: 1,
            repetitions: DEFAULT_REPETITIONS,
            profile: false,
            verified: 1,
        }
    }

    /// Generates `tokens`, one a step. They are sampled greedily, but for a MoE model at random: a greedy answer may
    /// loop, and then needs only a few experts.
    pub fn decode(tokens: usize) -> Self {
        Self { phase: Phase::Decode, ..Self::prefill(tokens) }
    }

    /// Starts from a KV cache of so many tokens, whose prefill is not timed.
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

    /// Makes each decode step verify so many tokens, at most 8. All but the first are draft tokens that get rejected.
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
        self.run_mixed(slice::from_ref(model))
    }

    /// Runs the test with [skills](Model::skill) of one base, which the sequences take in turn.
    pub fn run_mixed(&self, models: &[Model]) -> Result<Measurement> {
        let model = match models {
            [first, others @ ..] if others.iter().all(|other| Arc::ptr_eq(&first.shared, &other.shared)) => first,
            _ => return Err(Error::invalid_option("give at least one model, and all of one base")),
        };
        self.check(model)?;
        let test = *self;
        let layout = model.shared.layout;
        let skills: Vec<_> = models.iter().map(Model::request_skill).collect();
        let temperature = if model.shared.costs.has_routed_experts() { UNIFORM_TEMPERATURE } else { 0.0 };
        let timings = model.worker()?.with_engine(move |engine| {
            engine.forget();
            let timings = Runner::new(test, engine, layout, &skills, temperature).and_then(Runner::measure);
            engine.forget();
            timings
        })?;
        Ok(self.summarise(model, timings))
    }

    fn check(&self, model: &Model) -> Result<()> {
        check_count("the tokens to verify", self.verified, MAX_DRAFT + 1)?;
        check_count("the tokens of a test", self.tokens, MAX_CONTEXT)?;
        check_count("the batch", self.batch, MAX_SEQUENCES)?;
        check_count("the repetitions", self.repetitions, MAX_REPETITIONS)?;
        if self.context() > model.context() {
            let too_long = lowbeam_engine::Error::PromptTooLong { tokens: self.context(), context: model.context() };
            return Err(Error::from_engine(too_long));
        }
        Ok(())
    }

    fn summarise(&self, model: &Model, timings: Timings) -> Measurement {
        let tokens_per_second = median(&timings.samples);
        // The names of the tests are llama-bench's: "prompt processing" and "text generation".
        let abbreviation = match self.phase {
            Phase::Prefill => "pp",
            Phase::Decode => "tg",
        };
        let mut measurement = Measurement {
            test: format!("{abbreviation}{}", self.tokens),
            tokens_per_second,
            samples: timings.samples,
            depth: self.depth,
            batch: self.batch,
            device: model.device().to_owned(),
            gflops: None,
            bytes_per_second: None,
            bus_bytes_per_second: None,
            bus_share: None,
            experts: timings.expert_traffic.map(ExpertShares::of),
            profile: timings.profile,
        };
        let costs = &model.shared.costs;
        match self.phase {
            Phase::Prefill => measurement.gflops = Some(2e-9 * costs.multiply_adds as f64 * tokens_per_second),
            Phase::Decode => {
                let batch = self.batch as f64;
                let mean_length = self.depth + self.tokens / 2;
                let weight_bytes = costs.step_weight_bytes(self.batch * self.verified);
                let step_bytes = weight_bytes + batch * costs.sequence_bytes(mean_length) as f64;
                let bytes_per_second = step_bytes * tokens_per_second / batch;
                let bandwidth = memory_bandwidth(model);
                measurement.bytes_per_second = Some(bytes_per_second);
                measurement.bus_bytes_per_second = bandwidth;
                measurement.bus_share = bandwidth.map(|bandwidth| bytes_per_second / bandwidth);
            }
        }
        measurement
    }
}

/// There must be at least one sample.
fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

/// The device's memory bandwidth in bytes a second. It is measured once for each loaded model.
fn memory_bandwidth(model: &Model) -> Option<f64> {
    let measure = || model.worker().ok()?.with_engine(|engine| Ok(engine.executor().measure_bandwidth())).ok()?;
    *model.shared.memory_bandwidth.get_or_init(measure)
}

/// What the runs of a benchmark gave.
struct Timings {
    /// The tokens a second of each repetition.
    samples: Vec<f64>,
    /// That of the last repetition.
    expert_traffic: Option<ExpertTraffic>,
    profile: Vec<OpTime>,
}

/// Runs a benchmark on the model's thread, with the engine to itself.
struct Runner<'a> {
    test: Benchmark,
    engine: &'a mut Engine,
    layout: Layout,
    random: RandomTokens,
    sequences: Vec<Sequence>,
    temperature: f32,
}

/// What stays the same about one sequence of the batch in every run.
struct Sequence {
    /// The tokens that make up the depth.
    prefix: Vec<u32>,
    skill: Option<Arc<Skill>>,
}

struct RandomTokens {
    rng: fastrand::Rng,
    vocabulary: u32,
}

impl RandomTokens {
    fn take(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.rng.u32(..self.vocabulary)).collect()
    }
}

impl<'a> Runner<'a> {
    /// Fails unless all sequences of the batch can run at once.
    fn new(
        test: Benchmark,
        engine: &'a mut Engine,
        layout: Layout,
        skills: &[Option<Arc<Skill>>],
        temperature: f32,
    ) -> Result<Self> {
        let batch = test.batch;
        let context = test.context();
        // A model with no full attention has no such pages, and needs none.
        let pages = engine.capacity().pages;
        let lacks_pages = pages > 0 && pages < batch * context.div_ceil(PAGE_TOKENS);
        if batch > engine.sequence_slots() || lacks_pages {
            let message = format!("the model has no room for {batch} sequences of {context} tokens; lower either");
            return Err(Error::new(ErrorKind::Busy, message));
        }
        let mut random = RandomTokens { rng: fastrand::Rng::with_seed(0), vocabulary: layout.vocabulary as u32 };
        let mut sequences = Vec::new();
        for skill in skills.iter().cycle().take(batch) {
            sequences.push(Sequence { prefix: random.take(test.depth), skill: skill.clone() });
        }
        Ok(Self { test, engine, layout, random, sequences, temperature })
    }

    fn measure(mut self) -> Result<Timings> {
        // The warm-up is a whole run, since a GPU prepares each size of step, and each page, when it first meets it.
        let warm_up = self.prepare_run()?;
        self.time_run(warm_up)?;

        let mut samples = Vec::new();
        for _ in 0..self.test.repetitions {
            let requests = self.prepare_run()?;
            // What went before, such as the prefill of the depth, does not count.
            self.engine.executor().take_expert_traffic();
            samples.push(self.time_run(requests)?);
        }
        let expert_traffic = self.engine.executor().take_expert_traffic();
        let profile = if self.test.profile { self.profile_run()? } else { Vec::new() };
        Ok(Timings { samples, expert_traffic, profile })
    }

    /// Brings the depth into the prefix cache, and returns the requests to time.
    fn prepare_run(&mut self) -> Result<Vec<Request>> {
        self.cache_prefixes()?;
        let Benchmark { phase, tokens, verified, .. } = self.test;
        let prompt_tokens = if phase == Phase::Prefill { tokens } else { 1 };
        let max_tokens = if phase == Phase::Decode { tokens } else { 1 };
        let mut requests = Vec::new();
        for sequence in &self.sequences {
            let mut request = Request {
                prompt: [sequence.prefix.clone(), self.random.take(prompt_tokens)].concat(),
                max_tokens,
                sampling: Sampling {
                    temperature: self.temperature,
                    seed: self.random.rng.u64(..),
                    ..Sampling::default()
                },
                transient: true,
                skill: sequence.skill.clone(),
                ..Request::default()
            };
            if verified > 1 {
                // Random draft tokens are all but sure to be rejected.
                request.fixed_draft = Some(FixedDraft { answer: self.random.take(max_tokens), length: verified - 1 });
            }
            requests.push(request);
        }
        Ok(requests)
    }

    /// Prefills each sequence's prefix. After the first run, most of that comes from the prefix cache.
    fn cache_prefixes(&mut self) -> Result<()> {
        let mut boundaries = Vec::new();
        // For a batch, that reuse could take more state checkpoints than there is room for. So the cache is emptied,
        // and a lone boundary at 0 asks for no checkpoint inside the prefix.
        if self.layout.needs_checkpoints() && self.test.batch > 1 {
            self.engine.forget();
            boundaries.push(0);
        }
        let requests = self.sequences.iter().filter(|sequence| !sequence.prefix.is_empty()).map(|sequence| Request {
            prompt: sequence.prefix.clone(),
            skill: sequence.skill.clone(),
            boundaries: boundaries.clone(),
            ..Request::default()
        });
        self.engine.record(requests).map_err(Error::from_engine)?;
        Ok(())
    }

    /// Runs the requests to their end, and returns the tokens a second over all of them.
    fn time_run(&mut self, requests: Vec<Request>) -> Result<f64> {
        let start = Instant::now();
        let records = self.engine.record(requests).map_err(Error::from_engine)?;
        let seconds = start.elapsed().as_secs_f64();
        if records.iter().any(|record| record.cached != self.test.depth) {
            let message = "the KV cache is too small to keep the depth; lower it or the batch";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        Ok((self.test.batch * self.test.tokens) as f64 / seconds)
    }

    /// Makes one more run, in which the back end times each op.
    fn profile_run(&mut self) -> Result<Vec<OpTime>> {
        let requests = self.prepare_run()?;
        self.engine.executor().start_profile().or_kind(ErrorKind::Device)?;
        let steps_before = self.engine.usage().totals.steps;
        let outcome = self.time_run(requests);
        // This ends the profiling, which must happen even if the run has failed.
        let intervals = self.engine.executor().take_profile();
        outcome?;
        let steps = self.engine.usage().totals.steps - steps_before;
        Ok(time_by_op(intervals.or_kind(ErrorKind::Device)?, steps as usize))
    }
}
