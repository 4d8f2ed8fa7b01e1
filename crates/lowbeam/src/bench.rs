//! Speed, measured as llama-bench measures it, on the steps that every answer takes.

use crate::{
    Error, ErrorKind, Model, OpTime, Result,
    builder::{MAX_CONTEXT, MAX_SEQUENCES},
    error::{OrKind, check_count},
    model::Sequence,
    profile,
};
use lowbeam_engine::{Request, SequenceId};
use lowbeam_plan::{Op, Plan};
use serde::Serialize;
use std::time::Instant;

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
        Self { decode: false, tokens, depth: 0, batch: 1, repetitions: 5, profile: false }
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

    /// Adds a run, after the timed ones, in which each op is timed.
    pub fn profile(self, profile: bool) -> Self {
        Self { profile, ..self }
    }

    /// The [`context`](crate::ModelBuilder::context) that the model needs.
    pub fn context(&self) -> usize {
        self.depth.saturating_add(self.tokens)
    }

    /// Runs the test.
    pub fn run(&self, model: &Model) -> Result<Measurement> {
        check_count("the tokens of a test", self.tokens, MAX_CONTEXT)?;
        check_count("the batch", self.batch, MAX_SEQUENCES)?;
        check_count("the repetitions", self.repetitions, MAX_REPETITIONS)?;
        if self.context() > model.context() {
            let (tokens, context) = (self.context(), model.context());
            return Err(Error::engine(lowbeam_engine::Error::PromptTooLong { tokens, context }));
        }
        let mut rng = fastrand::Rng::with_seed(0);
        let mut random = || rng.u32(..model.0.layout.vocabulary as u32);
        let mut prompts: Vec<Vec<u32>> = (0..self.batch).map(|_| (0..self.depth).map(|_| random()).collect()).collect();
        let mut sequences: Vec<Sequence> = Vec::new();
        // Returns to the depth, and starts the sequences with `fresh` tokens more.
        let mut start = |fresh: usize, max_tokens: usize| -> Result<Vec<SequenceId>> {
            let mut started = Vec::new();
            for (i, prompt) in prompts.iter_mut().enumerate() {
                prompt.truncate(self.depth);
                prompt.resize_with(self.depth + fresh, &mut random);
                let resume = sequences.get(i).inspect(|sequence| sequence.park()).map(|sequence| sequence.id);
                let boundary = Some(self.depth);
                started.push(model.start(&Request { prompt, max_tokens, boundary, resume, ..Request::default() })?);
            }
            debug_assert!(sequences.is_empty() || started.iter().all(|sequence| sequence.cached == self.depth));
            sequences = started;
            Ok(sequences.iter().map(|sequence| sequence.id).collect())
        };
        if self.depth > 0 {
            finish(model, &start(1, 0)?)?;
        }
        // Returns the rows a second, and the steps.
        let mut run = || -> Result<(f64, usize)> {
            let ids = if self.decode { start(1, self.tokens) } else { start(self.tokens, 1) }?;
            let began = Instant::now();
            let (rows, steps) = finish(model, &ids)?;
            Ok((rows as f64 / began.elapsed().as_secs_f64(), steps))
        };
        // The warm-up is a whole run, since a GPU prepares each size of step, and each page, when it first meets it.
        run()?;
        let samples = (0..self.repetitions).map(|_| Ok(run()?.0)).collect::<Result<_>>()?;
        let mut measurement = self.summarise(model, samples);
        if self.profile {
            model.engine().executor().start_profile().or_kind(ErrorKind::Device)?;
            let (ran, intervals) = (run(), model.engine().executor().take_profile());
            let (_, steps) = ran?;
            measurement.profile = profile::by_op(intervals.or_kind(ErrorKind::Device)?, steps);
        }
        Ok(measurement)
    }

    fn summarise(&self, model: &Model, samples: Vec<f64>) -> Measurement {
        let mut sorted = samples.clone();
        sorted.sort_by(f64::total_cmp);
        let speed = (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0;
        let (costs, batch) = (&model.0.costs, self.batch as f64);
        let step_bytes = costs.weight_bytes as f64 + batch * costs.cache_bytes(self.depth + self.tokens / 2) as f64;
        let moved = self.decode.then_some(step_bytes * speed / batch);
        let bus = moved.and_then(|_| *model.0.bandwidth.get_or_init(|| model.engine().executor().measure_bandwidth()));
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

/// Runs the sequences to their end, and returns the rows and the steps that ran.
fn finish(model: &Model, ids: &[SequenceId]) -> Result<(usize, usize)> {
    let (mut total, mut steps) = (0, 0);
    loop {
        match model.engine().step(ids, |_, _| {}).map_err(Error::engine)? {
            0 => return Ok((total, steps)),
            rows => (total, steps) = (total + rows, steps + 1),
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
        for node in plan.nodes() {
            match &node.op {
                Op::Attention { attention: layer, .. } => {
                    let bytes = 2 * layer.kv_heads * layer.head_dim * CACHE_ENTRY_BYTES;
                    attention.push((bytes, layer.window.unwrap_or(usize::MAX)));
                }
                Op::Conv { conv, .. } => state += node.shape.width * (conv.taps - 1),
                Op::Delta { delta, .. } => state += node.shape.width * delta.key_dim,
                _ => {}
            }
        }
        let state_bytes = 2 * state * size_of::<f32>();
        Self { weight_bytes: plan.bytes_per_token(), products: plan.products_per_token(), attention, state_bytes }
    }

    fn cache_bytes(&self, positions: usize) -> usize {
        self.state_bytes + self.attention.iter().map(|&(bytes, window)| bytes * positions.min(window)).sum::<usize>()
    }
}
