//! The main kernels at the sizes of real models, as shares of the device's peak.
//!
//! Each plan repeats one op over weights or state of its own, more of them than any cache holds.

use anyhow::{Context, Result, ensure};
use lowbeam_codec::{Codec, Tensor};
use lowbeam_plan::{
    Attention, Backend, Builder, Capacity, Delta, Executor, HeadOrder, Index, PAGE_TOKENS, Plan, Step, Value,
};
use std::time::Instant;

const CODECS: [Codec; 11] = {
    use Codec::*;
    [F16, Q8_0, Q8TwoField, Q6K, Q4K, Q4_0, Q4tp, Q2tp, Q1t, Q1, Blr]
};
const LINEAR_ROWS: [usize; 4] = [1, 8, 64, 512];
const HEAD: usize = 128;
const VOCABULARY: usize = 16;
/// The best of so many steps counts, or of as many as start within the time.
const STEPS: usize = 20;
const SECONDS: f64 = 0.3;
/// The kernels that only carry values into and out of the op.
const PLUMBING: [&str; 3] = ["embed", "map", "gather"];

#[derive(Clone, Copy)]
struct Sizes {
    /// Of a square matrix.
    side: usize,
    /// What a plan should read in a step, unless that takes more than `most_ops`.
    bytes: usize,
    most_ops: usize,
    heads: usize,
    depth: usize,
    /// Tokens in a step of prefill.
    chunk: usize,
}

const CPU: Sizes = Sizes { side: 2048, bytes: 64 << 20, most_ops: 32, heads: 16, depth: 2048, chunk: 256 };
const GPU: Sizes = Sizes { side: 4096, bytes: 256 << 20, most_ops: 192, heads: 32, depth: 16_384, chunk: 2048 };

#[derive(Clone, Copy)]
enum Op {
    Linear(Codec),
    Attention,
    Delta,
}

pub struct Trial {
    pub name: String,
    op: Op,
    sizes: Sizes,
}

/// One op in one shape of step.
#[derive(serde::Serialize)]
pub struct Timing {
    pub name: String,
    pub rows: usize,
    pub depth: usize,
    pub microseconds: f64,
    pub bytes_per_second: f64,
    pub bus_share: Option<f64>,
    pub flops: Option<f64>,
    pub flops_share: Option<f64>,
}

pub fn trials(gpu: bool) -> Vec<Trial> {
    let sizes @ Sizes { side, heads, .. } = if gpu { GPU } else { CPU };
    let linears = CODECS.map(|codec| (format!("linear {codec} {side}x{side}"), Op::Linear(codec)));
    let attention = (format!("attention {heads}/{} heads of {HEAD}", heads / 4), Op::Attention);
    let delta = (format!("delta rule, {heads} heads of {HEAD}"), Op::Delta);
    let trial = |(name, op)| Trial { name: format!("time {name}"), op, sizes };
    linears.into_iter().chain([attention, delta]).map(trial).collect()
}

/// Adds to `timings` until one fails, and calls `done` after each.
pub fn measure(trials: &[Trial], backend: &dyn Backend, timings: &mut Vec<Timing>, done: impl Fn()) -> Result<()> {
    let Some(first) = trials.first() else { return Ok(()) };
    // The CPU times its bus on a plan's weights.
    let reader =
        Trial { name: String::new(), op: Op::Linear(Codec::F16), sizes: Sizes { bytes: GPU.bytes, ..first.sizes } };
    let bus = reader.compile(backend)?.0.measure_bandwidth();
    for trial in trials {
        trial.time(backend, bus, timings).with_context(|| trial.name.clone())?;
        done();
    }
    Ok(())
}

impl Trial {
    fn time(&self, backend: &dyn Backend, bus: Option<f64>, timings: &mut Vec<Timing>) -> Result<()> {
        let (mut executor, ops) = self.compile(backend)?;
        let Sizes { depth, chunk, .. } = self.sizes;
        let shapes = match self.op {
            Op::Linear(_) => LINEAR_ROWS.map(|rows| (rows, 0)).to_vec(),
            Op::Attention => vec![(1, depth), (chunk, 0), (chunk, depth)],
            Op::Delta => vec![(1, chunk), (chunk, 0)],
        };
        for position in (0..shapes[0].1).step_by(chunk) {
            run(executor.as_mut(), chunk, position)?;
        }
        for (rows, depth) in shapes {
            let seconds = best_step(executor.as_mut(), rows, depth)? / ops as f64;
            let (bytes, flops) = self.work(rows, depth)?;
            let (bytes_per_second, flops) = (bytes as f64 / seconds, flops.map(|flops| flops as f64 / seconds));
            timings.push(Timing {
                name: self.name.clone(),
                rows,
                depth,
                microseconds: 1e6 * seconds,
                bytes_per_second,
                bus_share: bus.map(|bus| bytes_per_second / bus),
                flops,
                flops_share: flops.zip(backend.peak_flops()).map(|(flops, peak)| flops / peak),
            });
        }
        Ok(())
    }

    /// The bytes of weights, of cache at 16 bits or of state that one op must move, and twice its multiply-adds.
    fn work(&self, rows: usize, depth: usize) -> Result<(usize, Option<usize>)> {
        let Sizes { side, heads, .. } = self.sizes;
        Ok(match self.op {
            Op::Linear(codec) => {
                let bytes = Tensor::random("weights", codec, side, side, 0)?.matrix()?.stored_bytes();
                // blr never multiplies by the matrix that it stands for.
                (bytes, (codec != Codec::Blr).then_some(2 * rows * side * side))
            }
            Op::Attention => {
                let pairs = rows * depth + rows * (rows + 1) / 2;
                (2 * (depth + rows) * (heads / 4) * HEAD * 2, Some(4 * pairs * heads * HEAD))
            }
            Op::Delta => (2 * heads * HEAD * HEAD * size_of::<f32>(), Some(6 * rows * heads * HEAD * HEAD)),
        })
    }

    /// Also returns how often the plan repeats the op.
    fn compile(&self, backend: &dyn Backend) -> Result<(Box<dyn Executor>, usize)> {
        let Sizes { bytes, most_ops, depth, chunk, .. } = self.sizes;
        let ops = bytes.div_ceil(self.work(1, depth)?.0).min(most_ops);
        let (rows, context) = (if let Op::Linear(_) = self.op { LINEAR_ROWS[3] } else { chunk }, depth + chunk);
        let capacity = Capacity { rows, outputs: 1, context, pages: context / PAGE_TOKENS, window_pages: 0, slots: 1 };
        Ok((backend.compile(&self.plan(ops)?, capacity)?, ops))
    }

    fn plan(&self, ops: usize) -> Result<Plan> {
        let (Sizes { side, heads, .. }, mut plan) = (self.sizes, Builder::default());
        let (kv_heads, width) = (heads / 4, heads * HEAD);
        let mut seed = 0;
        let mut input = |width: usize| -> Result<Value> {
            seed += 1;
            let table = plan.weight(Tensor::random("input", Codec::F32, VOCABULARY, width, seed)?.matrix()?);
            Ok(plan.embed(table, Index::Token, (width as f32).sqrt())?)
        };
        let widths: &[usize] = match self.op {
            Op::Linear(_) => &[side],
            Op::Attention => &[width, kv_heads * HEAD, kv_heads * HEAD],
            Op::Delta => &[width, 2 * width, heads, heads],
        };
        let inputs = widths.iter().map(|&width| input(width)).collect::<Result<Vec<_>>>()?;
        let mut x = inputs[0];
        for seed in 0..ops as u64 {
            x = match self.op {
                Op::Linear(codec) => {
                    let weight = plan.weight(Tensor::random("weights", codec, side, side, seed)?.matrix()?);
                    plan.linear(x, weight, None)?
                }
                Op::Attention => {
                    let scale = (HEAD as f32).powf(-0.5);
                    let attention = Attention {
                        heads,
                        kv_heads,
                        head_dim: HEAD,
                        value_dim: HEAD,
                        scale,
                        window: None,
                        softcap: None,
                    };
                    plan.attention(x, inputs[1], inputs[2], attention)?
                }
                Op::Delta => {
                    let [decay, dt_bias] = [-0.1, 0.0].map(|value| vec![value; heads].into());
                    let (key_heads, value_heads, order) = (heads / 2, heads, HeadOrder::Grouped);
                    let delta = Delta { key_heads, value_heads, key_dim: HEAD, value_dim: HEAD, order, decay, dt_bias };
                    let mixed = plan.delta(inputs[1], inputs[2], inputs[3], delta)?;
                    plan.add(x, mixed)?
                }
            };
        }
        let outputs = plan.gather(x)?;
        Ok(plan.finish(outputs)?)
    }
}

/// The least time that a step's kernels take.
fn best_step(executor: &mut dyn Executor, rows: usize, position: usize) -> Result<f64> {
    executor.start_profile()?;
    // The first step prepares the kernels.
    run(executor, rows, position)?;
    let (start, mut steps) = (Instant::now(), 1);
    while steps <= STEPS && (steps == 1 || start.elapsed().as_secs_f64() < SECONDS) {
        run(executor, rows, position)?;
        steps += 1;
    }
    let mut intervals = executor.take_profile()?;
    intervals.retain(|interval| !PLUMBING.contains(&interval.name.as_str()));
    ensure!(intervals.len() >= steps, "the profile has no kernels");
    let each = intervals.chunks_exact(intervals.len() / steps).skip(1);
    Ok(each.map(|step| step.iter().map(|interval| interval.seconds).sum()).fold(f64::MAX, f64::min))
}

fn run(executor: &mut dyn Executor, rows: usize, position: usize) -> Result<()> {
    let tokens: Vec<u32> = (0..rows).map(|row| (row % VOCABULARY) as u32).collect();
    let pages: Vec<u32> = (0..(position + rows).div_ceil(PAGE_TOKENS) as u32).collect();
    let mut step = Step::default();
    step.push(&tokens, position, [&pages, &[]], 0, 1);
    let ticket = executor.submit(&step)?;
    executor.wait(ticket)?;
    Ok(())
}
