//! Times the main kernels at the sizes of real models, as shares of the device's peak.
//!
//! Each plan repeats one op, every time over other weights or another state, so that no hardware cache holds them all.

use anyhow::{Context, Result, ensure};
use lowbeam_codec::{Codec, Matrix, Tensor};
use lowbeam_plan::{
    Attention, Backend, Builder, Capacity, Delta, Executor, HeadOrder, Index, PAGE_TOKENS, StateUpdate, Step, Value,
};
use std::time::{Duration, Instant};

const CODECS: [Codec; 11] = {
    use Codec::*;
    [F16, Q8_0, Q8TwoField, Q6K, Q4K, Q4_0, Q4tp, Q2tp, Q1t, Q1, Blr]
};
const MAX_MATMUL_ROWS: usize = 512;
const MATMUL_ROWS: [usize; 4] = [1, 8, 64, MAX_MATMUL_ROWS];
const HEAD_DIM: usize = 128;
const VOCABULARY: usize = 16;

/// The best of so many steps counts, or the best of as many as start within the time.
const MAX_STEPS: usize = 20;
const MAX_TIME: Duration = Duration::from_millis(300);

/// The kernels that only carry values into and out of the op. Their time does not count.
const UNTIMED_KERNELS: [&str; 3] = ["embed", "elementwise", "gather"];

/// The request by which [`request_seconds`] compares devices has a prompt of so many tokens, and an answer of so many.
const REQUEST_PROMPT_TOKENS: f64 = 512.0;
const REQUEST_ANSWER_TOKENS: f64 = 256.0;
/// That request is timed with so many steps of decoding at once, and one step of prefill with so many rows.
const REQUEST_DECODE_STEPS: usize = 8;
const REQUEST_PREFILL_ROWS: usize = 64;
/// The best of so many rounds counts, or of two if they are slow. The first also compiles the kernels.
const REQUEST_ROUNDS: usize = 3;

/// How large the trials are on one kind of device.
#[derive(Clone, Copy)]
struct Sizes {
    /// The side of a square matrix.
    side: usize,
    /// A plan repeats its op until a step reads so many bytes, but at most `max_repeats` times.
    step_bytes: usize,
    max_repeats: usize,
    /// The query heads of attention, and the value heads of the delta rule.
    heads: usize,
    /// The tokens in the KV cache, when attention is timed with a long context.
    depth: usize,
    /// The tokens in a step of prefill.
    prefill_rows: usize,
}

const CPU_SIZES: Sizes =
    Sizes { side: 2048, step_bytes: 64 << 20, max_repeats: 32, heads: 16, depth: 2048, prefill_rows: 256 };
const GPU_SIZES: Sizes =
    Sizes { side: 4096, step_bytes: 256 << 20, max_repeats: 192, heads: 32, depth: 16_384, prefill_rows: 2048 };

impl Sizes {
    fn kv_heads(&self) -> usize {
        self.heads / 4
    }

    fn random_matrix(&self, codec: Codec, seed: u64) -> Result<Matrix> {
        Ok(Tensor::random("weights", codec, self.side, self.side, seed)?.matrix()?)
    }
}

#[derive(Clone, Copy)]
enum TimedOp {
    Linear(Codec),
    Attention,
    Delta,
}

/// One op to time, in each of several shapes of step.
pub struct Trial {
    pub name: String,
    op: TimedOp,
    sizes: Sizes,
}

/// A step of one sequence.
#[derive(Clone, Copy)]
struct StepShape {
    rows: usize,
    /// The number of tokens before the step.
    depth: usize,
}

/// The least that one op must do in a step.
struct Work {
    /// The bytes of weights, of KV cache at 16 bits, or of recurrent state that it moves.
    bytes: usize,
    /// Twice its multiply-adds, where that number means something.
    operations: Option<usize>,
}

/// The speed of one op in one shape of step. The fields' names are those of the JSON of `lowbeam check`.
#[derive(serde::Serialize)]
pub struct Timing {
    pub name: String,
    pub rows: usize,
    /// The number of tokens before the step.
    pub depth: usize,
    pub microseconds: f64,
    pub bytes_per_second: f64,
    /// That as a share of the measured memory bandwidth.
    pub bus_share: Option<f64>,
    /// The floating-point operations a second.
    pub flops: Option<f64>,
    /// That as a share of the device's peak.
    pub flops_share: Option<f64>,
}

/// All trials, in the sizes for a GPU or for a CPU.
pub fn trials(on_gpu: bool) -> Vec<Trial> {
    let sizes = if on_gpu { GPU_SIZES } else { CPU_SIZES };
    let Sizes { side, heads, .. } = sizes;
    let trial = |name: String, op: TimedOp| Trial { name: format!("time {name}"), op, sizes };
    let mut trials = Vec::new();
    for codec in CODECS {
        trials.push(trial(format!("linear {codec} {side}x{side}"), TimedOp::Linear(codec)));
    }
    trials.push(trial(format!("attention {heads}/{} heads of {HEAD_DIM}", sizes.kv_heads()), TimedOp::Attention));
    trials.push(trial(format!("delta rule, {heads} heads of {HEAD_DIM}"), TimedOp::Delta));
    trials
}

/// Runs trials until one fails, and calls `on_done` after each. What has been measured by then stays in `timings`.
pub fn measure(trials: &[Trial], backend: &dyn Backend, timings: &mut Vec<Timing>, on_done: impl Fn()) -> Result<()> {
    let Some(first) = trials.first() else { return Ok(()) };
    let bandwidth = memory_bandwidth(backend, first.sizes)?;
    for trial in trials {
        trial.time(backend, bandwidth, timings).with_context(|| trial.name.clone())?;
        on_done();
    }
    Ok(())
}

/// About how long a device would take for a usual request to a model of 128 MiB in Q4_0, which is more than a
/// processor's cache holds. It is for comparing devices, takes about a second, and needs no profiler.
pub fn request_seconds(backend: &dyn Backend) -> Result<f64> {
    let sizes = Sizes { step_bytes: 128 << 20, ..GPU_SIZES };
    let trial = Trial { name: String::new(), op: TimedOp::Linear(Codec::Q4_0), sizes };
    let mut executor = trial.compile(backend, trial.repeats()?)?;
    let decode = seconds_per_token(executor.as_mut(), 1, REQUEST_DECODE_STEPS)?;
    let prefill = seconds_per_token(executor.as_mut(), REQUEST_PREFILL_ROWS, 1)?;
    Ok(REQUEST_PROMPT_TOKENS * prefill + REQUEST_ANSWER_TOKENS * decode)
}

/// Times steps of so many rows by the host's clock. As in the engine, the host does not wait between them.
fn seconds_per_token(executor: &mut dyn Executor, rows: usize, steps: usize) -> Result<f64> {
    let shape = StepShape { rows, depth: 0 };
    let mut best = f64::MAX;
    for round in 0..REQUEST_ROUNDS {
        let start = Instant::now();
        for _ in 1..steps {
            executor.submit(&step_of(shape))?;
        }
        run_step(executor, shape)?;
        best = best.min(start.elapsed().as_secs_f64());
        if round > 0 && start.elapsed() > MAX_TIME {
            break;
        }
    }
    Ok(best / (rows * steps) as f64)
}

/// The CPU measures its bandwidth by reading a plan's weights, so this gives it a large plan.
fn memory_bandwidth(backend: &dyn Backend, sizes: Sizes) -> Result<Option<f64>> {
    let sizes = Sizes { step_bytes: GPU_SIZES.step_bytes, ..sizes };
    let trial = Trial { name: String::new(), op: TimedOp::Linear(Codec::F16), sizes };
    Ok(trial.compile(backend, trial.repeats()?)?.measure_bandwidth())
}

impl Trial {
    fn time(&self, backend: &dyn Backend, bandwidth: Option<f64>, timings: &mut Vec<Timing>) -> Result<()> {
        let repeats = self.repeats()?;
        let mut executor = self.compile(backend, repeats)?;
        let shapes = self.step_shapes();
        // The first shape is the deepest, so this fills the cache or the state for all of them.
        let prefill_rows = self.sizes.prefill_rows;
        for depth in (0..shapes[0].depth).step_by(prefill_rows) {
            run_step(executor.as_mut(), StepShape { rows: prefill_rows, depth })?;
        }

        for shape in shapes {
            let seconds = best_step_seconds(executor.as_mut(), shape)? / repeats as f64;
            let work = self.work(shape)?;
            let bytes_per_second = work.bytes as f64 / seconds;
            let flops = work.operations.map(|operations| operations as f64 / seconds);
            timings.push(Timing {
                name: self.name.clone(),
                rows: shape.rows,
                depth: shape.depth,
                microseconds: 1e6 * seconds,
                bytes_per_second,
                bus_share: bandwidth.map(|bandwidth| bytes_per_second / bandwidth),
                flops,
                flops_share: flops.zip(backend.peak_flops()).map(|(flops, peak)| flops / peak),
            });
        }
        Ok(())
    }

    fn step_shapes(&self) -> Vec<StepShape> {
        let Sizes { depth, prefill_rows, .. } = self.sizes;
        let decode = |depth| StepShape { rows: 1, depth };
        let prefill = |depth| StepShape { rows: prefill_rows, depth };
        match self.op {
            TimedOp::Linear(_) => MATMUL_ROWS.map(|rows| StepShape { rows, depth: 0 }).to_vec(),
            TimedOp::Attention => vec![decode(depth), prefill(0), prefill(depth)],
            TimedOp::Delta => vec![decode(prefill_rows), prefill(0)],
        }
    }

    fn work(&self, StepShape { rows, depth }: StepShape) -> Result<Work> {
        let Sizes { side, heads, .. } = self.sizes;
        Ok(match self.op {
            TimedOp::Linear(codec) => Work {
                bytes: self.sizes.random_matrix(codec, 0)?.stored_bytes(),
                // blr never multiplies by the matrix that it stands for.
                operations: (codec != Codec::Blr).then_some(2 * rows * side * side),
            },
            TimedOp::Attention => {
                let keys_and_values = 2 * (depth + rows) * self.sizes.kv_heads() * HEAD_DIM;
                let query_key_pairs = rows * depth + rows * (rows + 1) / 2;
                // Each pair takes one dot product for its score, and one for its value.
                let operations = 4 * query_key_pairs * heads * HEAD_DIM;
                Work { bytes: keys_and_values * size_of::<u16>(), operations: Some(operations) }
            }
            TimedOp::Delta => {
                // The state is read and written once. A token multiplies it by its key and its query, and updates it.
                let state_len = heads * HEAD_DIM * HEAD_DIM;
                Work { bytes: 2 * state_len * size_of::<f32>(), operations: Some(6 * rows * state_len) }
            }
        })
    }

    /// How often the plan repeats the op.
    fn repeats(&self) -> Result<usize> {
        let bytes = self.work(StepShape { rows: 1, depth: self.sizes.depth })?.bytes;
        Ok(self.sizes.step_bytes.div_ceil(bytes).min(self.sizes.max_repeats))
    }

    fn compile(&self, backend: &dyn Backend, repeats: usize) -> Result<Box<dyn Executor>> {
        let mut builder = Builder::default();
        let result = match self.op {
            TimedOp::Linear(codec) => repeat_matmul(&mut builder, self.sizes, codec, repeats)?,
            TimedOp::Attention => repeat_attention(&mut builder, self.sizes, repeats)?,
            TimedOp::Delta => repeat_delta_rule(&mut builder, self.sizes, repeats)?,
        };
        let outputs = builder.gather(result)?;
        let plan = builder.finish(outputs)?;

        let Sizes { depth, prefill_rows, .. } = self.sizes;
        let rows = if let TimedOp::Linear(_) = self.op { MAX_MATMUL_ROWS } else { prefill_rows };
        let context = depth + prefill_rows;
        let capacity = Capacity { rows, outputs: 1, context, pages: context / PAGE_TOKENS, window_pages: 0, slots: 1 };
        Ok(backend.compile(&plan, capacity)?)
    }
}

/// A value whose numbers are about 1 in size.
fn random_input(builder: &mut Builder, width: usize, seed: u64) -> Result<Value> {
    let table = builder.weight(Tensor::random("input", Codec::F32, VOCABULARY, width, seed)?.matrix()?);
    Ok(builder.embed(table, Index::Token, (width as f32).sqrt())?)
}

fn repeat_matmul(builder: &mut Builder, sizes: Sizes, codec: Codec, repeats: usize) -> Result<Value> {
    let mut x = random_input(builder, sizes.side, 1)?;
    for seed in 0..repeats as u64 {
        let weight = builder.weight(sizes.random_matrix(codec, seed)?);
        x = builder.linear(x, weight, None)?;
    }
    Ok(x)
}

/// Each layer's result is the next one's queries. All have the same keys and values, but a KV cache each.
fn repeat_attention(builder: &mut Builder, sizes: Sizes, repeats: usize) -> Result<Value> {
    let attention = Attention {
        heads: sizes.heads,
        kv_heads: sizes.kv_heads(),
        head_dim: HEAD_DIM,
        value_dim: HEAD_DIM,
        scale: (HEAD_DIM as f32).powf(-0.5),
        window: None,
        softcap: None,
        values_are_keys: false,
        bidirectional: false,
        sees_whole_images: false,
    };
    let mut x = random_input(builder, attention.heads * HEAD_DIM, 1)?;
    let k = random_input(builder, attention.kv_heads * HEAD_DIM, 2)?;
    let v = random_input(builder, attention.kv_heads * HEAD_DIM, 3)?;
    for _ in 0..repeats {
        x = builder.attention(x, k, v, attention)?;
    }
    Ok(x)
}

/// All layers have the same inputs. Their results are summed, since a plan does not run what nothing reads.
fn repeat_delta_rule(builder: &mut Builder, Sizes { heads, .. }: Sizes, repeats: usize) -> Result<Value> {
    let delta = Delta {
        key_heads: heads / 2,
        value_heads: heads,
        key_dim: HEAD_DIM,
        value_dim: HEAD_DIM,
        order: HeadOrder::Grouped,
        decay: vec![-0.1; heads].into(),
        dt_bias: vec![0.0; heads].into(),
        update: StateUpdate::DeltaRule,
    };
    let mut sum = random_input(builder, heads * HEAD_DIM, 1)?;
    let qkv = random_input(builder, 2 * heads * HEAD_DIM, 2)?;
    let a = random_input(builder, heads, 3)?;
    let b = random_input(builder, heads, 4)?;
    for _ in 0..repeats {
        let mixed = builder.delta(qkv, a, b, delta.clone())?;
        sum = builder.add(sum, mixed)?;
    }
    Ok(sum)
}

/// Runs one step several times, and returns the least time that its kernels took.
fn best_step_seconds(executor: &mut dyn Executor, shape: StepShape) -> Result<f64> {
    executor.start_profile()?;
    // This step prepares the kernels, and its time does not count.
    run_step(executor, shape)?;
    let start = Instant::now();
    let mut timed_steps = 0;
    while timed_steps == 0 || (timed_steps < MAX_STEPS && start.elapsed() < MAX_TIME) {
        run_step(executor, shape)?;
        timed_steps += 1;
    }

    let mut kernels = executor.take_profile()?;
    kernels.retain(|kernel| !UNTIMED_KERNELS.contains(&kernel.name.as_str()));
    let kernels_per_step = kernels.len() / (timed_steps + 1);
    ensure!(kernels_per_step > 0, "the profile has no kernels");
    let steps = kernels.chunks_exact(kernels_per_step).skip(1);
    Ok(steps.map(|step| step.iter().map(|kernel| kernel.seconds).sum()).fold(f64::MAX, f64::min))
}

fn step_of(StepShape { rows, depth }: StepShape) -> Step {
    let tokens: Vec<u32> = (0..rows).map(|row| (row % VOCABULARY) as u32).collect();
    let block_table: Vec<u32> = (0..(depth + rows).div_ceil(PAGE_TOKENS) as u32).collect();
    let mut step = Step::default();
    step.push(&tokens, depth, [&block_table, &[]], 0, 1);
    step
}

fn run_step(executor: &mut dyn Executor, shape: StepShape) -> Result<()> {
    let ticket = executor.submit(&step_of(shape))?;
    executor.wait(ticket)?;
    Ok(())
}
