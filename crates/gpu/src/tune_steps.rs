//! The steps that the tuner replays: for each shape a cache of its own, filled from random tokens.

use crate::kernel::{Schedule, Spec};
use crate::schedules::Choices;
use crate::tune::{Shape, Tunable};
use crate::tune_search::Bench;
use lowbeam_plan::reference::Reference;
use lowbeam_plan::{Backend, Capacity, Executor, Index, PAGE_TOKENS, Plan, Result, SampleParams, Step};
use rayon::prelude::*;
use std::collections::HashMap;
use std::time::Instant;

/// A time is the mean of as many steps as take so long.
const SAMPLE_SECONDS: f64 = 0.02;
/// The rows of a prefill whose logits are compared.
const CHECKED_ROWS: usize = 8;
const FILL_ROWS: usize = 512;
/// Few enough for the reference to run any model.
const REFERENCE_ROWS: usize = 4;
const GREEDY: SampleParams = SampleParams {
    temperature: 0.0,
    top_k: 1,
    top_p: 1.0,
    min_p: 0.0,
    repetition_penalty: 1.0,
    presence_penalty: 0.0,
    frequency_penalty: 0.0,
    uniform: 0.0,
    penalized_tokens: 0..0,
};

pub struct Steps<'a> {
    device: &'a dyn Tunable,
    plan: &'a Plan,
    executor: Box<dyn Executor>,
    replays: Vec<Replay>,
    /// What the executor's programs were made with.
    current: Choices,
    rng: fastrand::Rng,
    next_page: u32,
    origin: Instant,
}

struct Replay {
    /// As the engine would run it.
    timed: Step,
    /// The same spans, from the same recurrent state each time, and with logits.
    checked: Step,
    /// Its logits with the default schedules.
    expected: Vec<f32>,
    /// The least seconds of a step so far. It sets the steps in a sample, which are then as many for both rivals.
    shortest: f64,
}

/// A tunable kernel of a step.
pub struct Launched {
    pub name: String,
    pub spec: Spec,
    pub share: f64,
}

impl<'a> Steps<'a> {
    pub fn new(device: &'a dyn Tunable, plan: &'a Plan, shapes: &[Shape]) -> Result<Self> {
        let most = |least: usize, count: fn(&Shape) -> usize| shapes.iter().map(count).fold(least, usize::max);
        let (batch, outputs) = (most(1, |shape| shape.batch), most(CHECKED_ROWS, |shape| shape.batch));
        let pages = 1 + shapes.iter().map(|shape| shape.batch * shape.end().div_ceil(PAGE_TOKENS)).sum::<usize>();
        let capacity = Capacity {
            rows: most(outputs, |shape| shape.rows().max(shape.depth.min(FILL_ROWS))),
            outputs,
            context: most(REFERENCE_ROWS, Shape::end),
            pages: if plan.has_full_attention() { pages } else { 0 },
            window_pages: plan.window().map_or(0, |_| pages),
            slots: if plan.is_recurrent() { batch + shapes.len() } else { 0 },
        };
        let (executor, rng) = (device.compile(plan, capacity)?, fastrand::Rng::with_seed(0));
        let (replays, current) = Default::default();
        let mut steps = Self { device, plan, executor, replays, current, rng, next_page: 1, origin: Instant::now() };
        device.schedules().try_out(Some(Choices::new()));
        for (index, shape) in shapes.iter().enumerate() {
            let replay = steps.prepare(shape, (batch + index) as u32)?;
            steps.replays.push(replay);
        }
        Ok(steps)
    }

    fn tokens(&mut self, count: usize) -> Vec<u32> {
        let vocabulary = self.plan.table_rows(Index::Token).unwrap_or(self.plan.output_width());
        (0..count).map(|_| self.rng.u32(..vocabulary as u32)).collect()
    }

    /// Recurrent states are large, so a shape's sequences all start from the one in the slot `snapshot`.
    fn prepare(&mut self, shape: &Shape, snapshot: u32) -> Result<Replay> {
        let mut timed = Step::default();
        for slot in 0..shape.batch as u32 {
            let pages: Vec<u32> = (self.next_page..).take(shape.end().div_ceil(PAGE_TOKENS)).collect();
            self.next_page += pages.len() as u32;
            for (index, chunk) in self.tokens(shape.depth).chunks(FILL_ROWS).enumerate() {
                let mut fill = Step::default();
                fill.push(chunk, index * FILL_ROWS, [&pages; 2], snapshot, 1);
                logits(self.executor.as_mut(), &fill)?;
            }
            timed.push(&self.tokens(shape.tokens), shape.depth, [&pages; 2], slot, 1);
        }
        let mut checked = timed.clone();
        // Other tokens, so that a kernel which skips a result does not find the right one left there.
        timed.tokens = self.tokens(shape.rows());
        timed.samples = vec![GREEDY; shape.batch];
        if shape.depth > 0 && self.plan.is_recurrent() {
            checked.state_copies = (0..shape.batch as u32).map(|slot| (snapshot, slot)).collect();
        }
        if shape.tokens > 1 {
            // A stride that is no power of two meets different rows of the kernels' tiles.
            let stride = (shape.rows() / CHECKED_ROWS).saturating_sub(2) | 1;
            checked.outputs = (0..shape.rows() as u32).rev().step_by(stride).take(CHECKED_ROWS).collect();
            checked.outputs.reverse();
        }
        let expected = logits(self.executor.as_mut(), &checked)?.to_vec();
        Ok(Replay { timed, checked, expected, shortest: SAMPLE_SECONDS })
    }

    /// How far each row of a short prompt, and of a token after it, is from the reference's, with the default schedules.
    pub fn reference_errors(&mut self) -> Result<Vec<f32>> {
        self.choose(&Choices::new());
        let (tokens, rows) = (self.tokens(REFERENCE_ROWS), REFERENCE_ROWS);
        let step = |rows: std::ops::Range<usize>| {
            let mut step = Step::default();
            step.push(&tokens[rows.clone()], rows.start, [&[0]; 2], 0, rows.len());
            step
        };
        let mut found = logits(self.executor.as_mut(), &step(0..rows - 1))?.to_vec();
        found.extend(logits(self.executor.as_mut(), &step(rows - 1..rows))?);
        let capacity = Capacity { rows, outputs: rows, context: rows, pages: 1, window_pages: 1, slots: 1 };
        let mut reference = Reference.compile(self.plan, capacity)?;
        Ok(row_errors(&found, logits(reference.as_mut(), &step(0..rows))?, self.plan.output_width()))
    }

    /// The tunable specs of a shape's step for logits.
    pub fn checked_specs(&mut self, shape: usize) -> Result<Vec<Spec>> {
        self.device.schedules().try_out(Some(self.current.clone()));
        logits(self.executor.as_mut(), &self.replays[shape].checked)?;
        Ok(self.device.schedules().take_launched().into_iter().map(|(_, spec)| spec).filter(Spec::is_tunable).collect())
    }

    /// The tunable kernels of a shape, with their shares of a profile or, if the device has none, of the weights.
    pub fn launched(&mut self, shape: usize, choices: &Choices) -> Result<Vec<Launched>> {
        self.current = choices.clone();
        self.device.schedules().try_out(Some(choices.clone()));
        // Some drivers compile a kernel only when it first runs.
        self.replay(shape, 1)?;
        let profiled = self.executor.start_profile().is_ok();
        let replayed = self.replay(shape, 3);
        let intervals = if profiled { self.executor.take_profile()? } else { Vec::new() };
        replayed?;
        let launches = self.device.schedules().take_launched();
        let mut times = HashMap::<&str, (f64, f64)>::new();
        for interval in &intervals {
            let (seconds, calls) = times.entry(&interval.name).or_default();
            (*seconds, *calls) = (*seconds + interval.seconds, *calls + 1.0);
        }
        let weight = |(name, spec): &(String, Spec)| match spec {
            _ if !times.is_empty() => times.get(name.as_str()).map_or(0.0, |(seconds, calls)| seconds / calls),
            Spec::Gemv(product) | Spec::Gemm(product) => {
                product.parts.iter().map(|part| (part.rows * part.cols) << usize::from(part.paired)).sum::<usize>()
                    as f64
            }
            // As much as its output projection.
            Spec::Attention(layer) => ((layer.head_dim * layer.gqa_group * layer.kv_heads) as f64).powi(2),
            _ => 0.0,
        };
        let (total, mut kernels) = (launches.iter().map(weight).sum::<f64>().max(1e-12), Vec::<Launched>::new());
        for launch @ (name, spec) in launches.iter().filter(|(_, spec)| spec.is_tunable()) {
            let share = weight(launch) / total;
            match kernels.iter_mut().find(|kernel| kernel.spec == *spec) {
                Some(kernel) => kernel.share += share,
                None => kernels.push(Launched { name: name.clone(), spec: spec.clone(), share }),
            }
        }
        Ok(kernels)
    }

    fn choose(&mut self, choices: &Choices) {
        if self.current != *choices {
            self.current = choices.clone();
            self.device.schedules().try_out(Some(choices.clone()));
        }
    }

    /// Each step is submitted before the last is waited for, as in the engine. Returns the mean seconds of a step,
    /// without the encoding of the first, which the engine would hide too.
    fn replay(&mut self, shape: usize, count: usize) -> Result<f64> {
        let step = &self.replays[shape].timed;
        let mut ticket = self.executor.submit(step)?;
        let start = Instant::now();
        for _ in 1..count {
            let last = std::mem::replace(&mut ticket, self.executor.submit(step)?);
            self.executor.wait_for_samples(last)?;
        }
        self.executor.wait_for_samples(ticket)?;
        Ok(start.elapsed().as_secs_f64() / count as f64)
    }
}

impl Bench for Steps<'_> {
    fn time(&mut self, shape: usize, choices: &Choices) -> Result<f64> {
        self.choose(choices);
        // The first step makes the program.
        self.replay(shape, 1)?;
        let shortest = self.replays[shape].shortest;
        let seconds = self.replay(shape, (SAMPLE_SECONDS / shortest).ceil().clamp(1.0, 256.0) as usize)?;
        self.replays[shape].shortest = shortest.min(seconds);
        Ok(seconds)
    }

    fn error(&mut self, shape: usize, choices: &Choices) -> Result<f32> {
        self.choose(choices);
        let Replay { checked, expected, .. } = &self.replays[shape];
        Ok(largest(&row_errors(logits(self.executor.as_mut(), checked)?, expected, self.plan.output_width())))
    }

    fn precompile(&mut self, spec: &Spec, schedules: &[Schedule]) {
        let device = self.device;
        schedules.par_iter().for_each(|schedule| device.precompile(spec, schedule));
    }

    fn now(&self) -> f64 {
        self.origin.elapsed().as_secs_f64()
    }
}

impl Drop for Steps<'_> {
    fn drop(&mut self) {
        self.device.schedules().try_out(None);
    }
}

fn logits<'a>(executor: &'a mut dyn Executor, step: &Step) -> Result<&'a [f32]> {
    let ticket = executor.submit(step)?;
    executor.wait(ticket)
}

/// Each row's RMS error, over the standard deviation of its expected logits.
fn row_errors(found: &[f32], expected: &[f32], width: usize) -> Vec<f32> {
    let error = |(found, expected): (&[f32], &[f32])| {
        let mean = expected.iter().map(|&x| f64::from(x)).sum::<f64>() / width as f64;
        let spread: f64 = expected.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum();
        (found.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>() / spread).sqrt() as f32
    };
    found.par_chunks(width).zip(expected.par_chunks(width)).map(error).collect()
}

/// NaN if any is.
pub fn largest(errors: &[f32]) -> f32 {
    errors.iter().map(|error| error.abs()).max_by(f32::total_cmp).unwrap_or(f32::NAN)
}
