//! Runs the tuner's steps on a device. Each shape has pages of the KV cache to itself, filled from random tokens.

use super::report::Shape;
use super::search::Bench;
use crate::kernel::{Schedule, Spec};
use crate::schedules::{Choices, Schedules};
use lowbeam_plan::reference::Reference;
use lowbeam_plan::{Backend, Capacity, Executor, Index, Interval, PAGE_TOKENS, Plan, Result, SampleParams, Step};
use rayon::prelude::*;
use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

/// One time is the mean of as many steps as take so long.
const TIMING_SECONDS: f64 = 0.02;
const MAX_TIMED_STEPS: f64 = 256.0;
const PROFILED_STEPS: usize = 3;
/// The rows of a prefill whose logits are compared.
const CHECKED_ROWS: usize = 8;
/// The rows of the steps that fill the KV cache.
const FILL_ROWS: usize = 512;
/// The tokens that the reference back end runs. They are few enough for any model.
const REFERENCE_ROWS: usize = 4;

/// A back end whose kernels have schedules.
pub trait Tunable: Backend + Send + Sync {
    fn schedules(&self) -> &Schedules;

    /// May compile a kernel ahead of its use, on any thread. A failure shows when the kernel is used.
    fn precompile(&self, _: &Spec, _: &Schedule) {}
}

/// A model on a device, with steps of each shape. While it lives, the device uses trial schedules and not stored ones.
pub struct Replayer<'a> {
    device: &'a dyn Tunable,
    plan: &'a Plan,
    executor: Box<dyn Executor>,
    steps: Vec<ShapeSteps>,
    /// The schedules that the executor's graphs were made with.
    current: Choices,
    rng: fastrand::Rng,
    /// The first page that no shape has taken. Page 0 is for the comparison with the reference.
    next_page: u32,
    origin: Instant,
}

/// The two steps of one shape.
struct ShapeSteps {
    /// This is the step as the engine would run it.
    timed: Step,
    /// This has the same spans, starts from the same recurrent state each time, and returns logits.
    checked: Step,
    /// Those logits with the default schedules.
    expected_logits: Vec<f32>,
    /// The least time of a step so far. It sets how many steps are timed, which are then as many for both rivals.
    shortest_seconds: f64,
}

/// A tunable kernel of a step.
pub struct KernelShare {
    /// The name of its first launch.
    pub name: String,
    pub spec: Spec,
    /// The share of the step's time that all its launches take.
    pub share: f64,
}

impl<'a> Replayer<'a> {
    pub fn new(device: &'a dyn Tunable, plan: &'a Plan, shapes: &[Shape]) -> Result<Self> {
        let mut replayer = Self {
            device,
            plan,
            executor: device.compile(plan, capacity_for(plan, shapes))?,
            steps: Vec::new(),
            current: Choices::new(),
            rng: fastrand::Rng::with_seed(0),
            next_page: 1,
            origin: Instant::now(),
        };
        replayer.lower_anew(Choices::new());
        // The state slots after those of the sequences hold a checkpoint for each shape.
        for (checkpoint, shape) in (largest_batch(shapes) as u32..).zip(shapes) {
            let steps = replayer.prepare(shape, checkpoint)?;
            replayer.steps.push(steps);
        }
        Ok(replayer)
    }

    /// Recurrent states are large, so all sequences of a shape start from the one in the slot `checkpoint`.
    fn prepare(&mut self, shape: &Shape, checkpoint: u32) -> Result<ShapeSteps> {
        let slots = 0..shape.batch as u32;
        let mut checked = Step::default();
        for slot in slots.clone() {
            let pages = self.fill_kv_cache(shape, checkpoint)?;
            checked.push(&self.random_tokens(shape.tokens), shape.depth, [&pages; 2], slot, 1);
        }
        // The timed step has other tokens, so that a kernel which skips a result does not find the right one there.
        let tokens = self.random_tokens(shape.rows());
        let timed = Step { tokens, samples: vec![SampleParams::GREEDY; shape.batch], ..checked.clone() };
        if shape.depth > 0 && self.plan.is_recurrent() {
            checked.state_copies = slots.map(|slot| (checkpoint, slot)).collect();
        }
        if shape.tokens > 1 {
            // An odd stride meets different rows of the kernels' tiles.
            let stride = (shape.rows() / CHECKED_ROWS).saturating_sub(2) | 1;
            checked.outputs = (0..shape.rows() as u32).rev().step_by(stride).take(CHECKED_ROWS).collect();
            checked.outputs.reverse();
        }
        let expected_logits = run_for_logits(self.executor.as_mut(), &checked)?.to_vec();
        Ok(ShapeSteps { timed, checked, expected_logits, shortest_seconds: TIMING_SECONDS })
    }

    /// Takes pages for one sequence, prefills it to the shape's depth, and returns its block table.
    fn fill_kv_cache(&mut self, shape: &Shape, slot: u32) -> Result<Vec<u32>> {
        let pages: Vec<u32> = (self.next_page..).take(shape.end().div_ceil(PAGE_TOKENS)).collect();
        self.next_page += pages.len() as u32;
        for (index, chunk) in self.random_tokens(shape.depth).chunks(FILL_ROWS).enumerate() {
            let mut step = Step::default();
            step.push(chunk, index * FILL_ROWS, [&pages; 2], slot, 1);
            run_for_logits(self.executor.as_mut(), &step)?;
        }
        Ok(pages)
    }

    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        let vocabulary = self.plan.table_rows(Index::Token).unwrap_or(self.plan.output_width());
        (0..count).map(|_| self.rng.u32(..vocabulary as u32)).collect()
    }

    /// The default schedules' error against the reference, for each row of a short prompt and for a token after it.
    pub fn reference_errors(&mut self) -> Result<Vec<f32>> {
        self.use_schedules(&Choices::new());
        let rows = REFERENCE_ROWS;
        let tokens = self.random_tokens(rows);
        let step_of = |positions: Range<usize>| {
            let mut step = Step::default();
            step.push(&tokens[positions.clone()], positions.start, [&[0]; 2], 0, positions.len());
            step
        };
        let mut found = run_for_logits(self.executor.as_mut(), &step_of(0..rows - 1))?.to_vec();
        found.extend(run_for_logits(self.executor.as_mut(), &step_of(rows - 1..rows))?);
        let capacity = Capacity { rows, outputs: rows, context: rows, pages: 1, window_pages: 1, slots: 1 };
        let mut reference = Reference.compile(self.plan, capacity)?;
        let expected = run_for_logits(reference.as_mut(), &step_of(0..rows))?;
        Ok(row_errors(&found, expected, self.plan.output_width()))
    }

    /// The tunable specs that a shape's checked step launches. A candidate for any other could not be checked.
    pub fn checked_specs(&mut self, shape: usize) -> Result<Vec<Spec>> {
        self.lower_anew(self.current.clone());
        run_for_logits(self.executor.as_mut(), &self.steps[shape].checked)?;
        Ok(self.device.schedules().take_launches().into_iter().map(|(_, spec)| spec).filter(Spec::is_tunable).collect())
    }

    /// The tunable kernels of a shape's timed step, with their shares of a profile. If the device cannot make one, the
    /// shares are those of the weights.
    pub fn profile(&mut self, shape: usize, choices: &Choices) -> Result<Vec<KernelShare>> {
        self.lower_anew(choices.clone());
        // Some drivers compile a kernel only when it first runs.
        self.replay(shape, 1)?;
        let is_profiling = self.executor.start_profile().is_ok();
        let replayed = self.replay(shape, PROFILED_STEPS);
        // The profile must end even if a step has failed.
        let intervals = if is_profiling { self.executor.take_profile()? } else { Vec::new() };
        replayed?;
        Ok(kernel_shares(&self.device.schedules().take_launches(), &intervals))
    }

    fn use_schedules(&mut self, choices: &Choices) {
        if self.current != *choices {
            self.lower_anew(choices.clone());
        }
    }

    /// Makes the executor drop its graphs, and lower the next step with these schedules.
    fn lower_anew(&mut self, choices: Choices) {
        self.device.schedules().try_out(Some(choices.clone()));
        self.current = choices;
    }

    /// Runs a shape's timed step `count` times. As in the engine, each is submitted before the last is waited for.
    /// Returns the mean seconds of a step, without the encoding of the first, which the engine would hide too.
    fn replay(&mut self, shape: usize, count: usize) -> Result<f64> {
        let step = &self.steps[shape].timed;
        let mut ticket = self.executor.submit(step)?;
        let start = Instant::now();
        for _ in 1..count {
            let next_ticket = self.executor.submit(step)?;
            self.executor.wait_for_samples(ticket)?;
            ticket = next_ticket;
        }
        self.executor.wait_for_samples(ticket)?;
        Ok(start.elapsed().as_secs_f64() / count as f64)
    }
}

impl Bench for Replayer<'_> {
    fn time(&mut self, shape: usize, choices: &Choices) -> Result<f64> {
        self.use_schedules(choices);
        // The first step makes the graph.
        self.replay(shape, 1)?;
        let shortest = self.steps[shape].shortest_seconds;
        let count = (TIMING_SECONDS / shortest).ceil().clamp(1.0, MAX_TIMED_STEPS) as usize;
        let seconds = self.replay(shape, count)?;
        self.steps[shape].shortest_seconds = shortest.min(seconds);
        Ok(seconds)
    }

    fn error(&mut self, shape: usize, choices: &Choices) -> Result<f32> {
        self.use_schedules(choices);
        let steps = &self.steps[shape];
        let found = run_for_logits(self.executor.as_mut(), &steps.checked)?;
        Ok(largest_error(&row_errors(found, &steps.expected_logits, self.plan.output_width())))
    }

    fn precompile(&mut self, spec: &Spec, schedules: &[Schedule]) {
        let device = self.device;
        schedules.par_iter().for_each(|schedule| device.precompile(spec, schedule));
    }

    fn now(&self) -> f64 {
        self.origin.elapsed().as_secs_f64()
    }
}

impl Drop for Replayer<'_> {
    fn drop(&mut self) {
        self.device.schedules().try_out(None);
    }
}

fn largest_batch(shapes: &[Shape]) -> usize {
    shapes.iter().map(|shape| shape.batch).fold(1, usize::max)
}

fn capacity_for(plan: &Plan, shapes: &[Shape]) -> Capacity {
    let batch = largest_batch(shapes);
    let outputs = batch.max(CHECKED_ROWS);
    let most_rows = |shape: &Shape| shape.rows().max(shape.depth.min(FILL_ROWS));
    let pages = 1 + shapes.iter().map(|shape| shape.batch * shape.end().div_ceil(PAGE_TOKENS)).sum::<usize>();
    Capacity {
        rows: shapes.iter().map(most_rows).fold(outputs, usize::max),
        outputs,
        context: shapes.iter().map(Shape::end).fold(REFERENCE_ROWS, usize::max),
        pages: if plan.has_full_attention() { pages } else { 0 },
        window_pages: if plan.window().is_some() { pages } else { 0 },
        slots: if plan.is_recurrent() { batch + shapes.len() } else { 0 },
    }
}

fn run_for_logits<'a>(executor: &'a mut dyn Executor, step: &Step) -> Result<&'a [f32]> {
    let ticket = executor.submit(step)?;
    executor.wait(ticket)
}

/// Each tunable spec among a step's launches, in the order of their first appearance.
fn kernel_shares(launches: &[(String, Spec)], profile: &[Interval]) -> Vec<KernelShare> {
    let mean_seconds = mean_seconds_by_name(profile);
    let cost = |name: &str, spec: &Spec| {
        if profile.is_empty() { weight_count(spec) as f64 } else { mean_seconds.get(name).copied().unwrap_or(0.0) }
    };
    let total_cost = launches.iter().map(|(name, spec)| cost(name, spec)).sum::<f64>().max(1e-12);
    let mut kernels: Vec<KernelShare> = Vec::new();
    for (name, spec) in launches.iter().filter(|(_, spec)| spec.is_tunable()) {
        let share = cost(name, spec) / total_cost;
        match kernels.iter_mut().find(|kernel| kernel.spec == *spec) {
            Some(kernel) => kernel.share += share,
            None => kernels.push(KernelShare { name: name.clone(), spec: spec.clone(), share }),
        }
    }
    kernels
}

fn mean_seconds_by_name(profile: &[Interval]) -> HashMap<&str, f64> {
    let mut times: HashMap<&str, Vec<f64>> = HashMap::new();
    for interval in profile {
        times.entry(&interval.name).or_default().push(interval.seconds);
    }
    times.into_iter().map(|(name, times)| (name, times.iter().sum::<f64>() / times.len() as f64)).collect()
}

/// The weights that a launch reads, which stand in for its time.
fn weight_count(spec: &Spec) -> usize {
    match spec {
        Spec::Gemv(matmul) | Spec::Gemm(matmul) => {
            matmul.parts.iter().map(|part| part.rows * part.cols * part.matrices()).sum()
        }
        // Attention counts as much as its output projection.
        Spec::Attention(layer) => (layer.head_dim * layer.gqa_group * layer.kv_heads).pow(2),
        _ => 0,
    }
}

/// Each row's RMS error, over the standard deviation of its expected logits.
fn row_errors(found: &[f32], expected: &[f32], width: usize) -> Vec<f32> {
    let error = |(found, expected): (&[f32], &[f32])| {
        let mean = expected.iter().map(|&x| f64::from(x)).sum::<f64>() / width as f64;
        let squared_spread: f64 = expected.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum();
        let squared_error: f64 = found.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
        (squared_error / squared_spread).sqrt() as f32
    };
    found.par_chunks(width).zip(expected.par_chunks(width)).map(error).collect()
}

/// The largest of some errors, which is NaN if any is. The order used here puts a NaN last only if it has no sign.
pub fn largest_error(errors: &[f32]) -> f32 {
    errors.iter().map(|error| error.abs()).max_by(f32::total_cmp).unwrap_or(f32::NAN)
}
