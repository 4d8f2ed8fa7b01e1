//! What a scheduler of many sequences asks of an executor, beyond the right numbers.

use super::random_plan::RandomPlan;
use lowbeam_plan::{Attention, Backend, Capacity, Conv, Error, Executor, Result, SAMPLED, SampleParams, Step, ensure};

/// This is far more than any device could hold, so only the pages and slots that are used may cost anything.
const GENEROUS: Capacity =
    Capacity { rows: 16, outputs: 16, context: 1 << 18, pages: 1 << 30, window_pages: 1 << 30, slots: 1 << 30 };

/// The width of the plan's values, and so its number of logits.
const WIDTH: usize = 16;

/// Checks the order of state copies and, on a device that samples tokens, steps that mix sampling with prefill.
pub fn check_steps(backend: &dyn Backend) -> Result<()> {
    let plan = RandomPlan::build(|plan| {
        let x = plan.input(WIDTH, 1.0)?;
        let weights = plan.vector(WIDTH * 4, 0.0, 1.0);
        let x = plan.builder.conv(x, Conv { taps: 4, weights, bias: None })?;
        let attention = Attention {
            heads: 1,
            kv_heads: 1,
            head_dim: WIDTH,
            value_dim: WIDTH,
            scale: 0.25,
            window: None,
            softcap: None,
            values_are_keys: false,
            bidirectional: false,
            sees_whole_images: false,
        };
        plan.builder.attention(x, x, x, attention)
    })?;
    let mut executor = backend.compile(&plan, GENEROUS)?;
    let memory = executor.cache_memory();
    let is_plausible = memory.page > 0 && memory.window_page == 0 && memory.slot > 0 && memory.room != Some(0);
    ensure!(is_plausible, "a model with pages and states has {memory:?}");

    // The engine too runs an executor on another thread than the one that compiled it.
    let other_thread = std::thread::spawn(move || {
        check_state_copies(executor.as_mut())?;
        if executor.samples_tokens() { check_sampling(executor.as_mut()) } else { Ok(()) }
    });
    other_thread.join().map_err(|_| Error::new("the executor panicked on another thread"))?
}

/// A span of a sequence that fits in one page.
#[derive(Clone, Copy)]
struct ShortSpan<'a> {
    tokens: &'a [u32],
    position: usize,
    page: u32,
    slot: u32,
    outputs: usize,
}

impl<'a> ShortSpan<'a> {
    /// A span with no logits. The sequence's number is also that of its page and of its slot.
    fn new(sequence: u32, position: usize, tokens: &'a [u32]) -> Self {
        Self { tokens, position, page: sequence, slot: sequence, outputs: 0 }
    }

    /// Asks for the logits of its last token.
    fn with_logits(self) -> Self {
        Self { outputs: 1, ..self }
    }
}

fn step_of(spans: &[ShortSpan]) -> Step {
    let mut step = Step::default();
    for span in spans {
        step.push(span.tokens, span.position, [&[span.page], &[]], span.slot, span.outputs);
    }
    step
}

fn logits(executor: &mut dyn Executor, step: &Step) -> Result<Vec<f32>> {
    let ticket = executor.submit(step)?;
    Ok(executor.wait(ticket)?.to_vec())
}

/// Two sequences must go on alike whether their states stay in place, or pass through a chain of copies.
fn check_state_copies(executor: &mut dyn Executor) -> Result<()> {
    let prefill = step_of(&[ShortSpan::new(0, 0, &[1, 2, 3]), ShortSpan::new(1, 0, &[4, 5, 6])]);
    let first = ShortSpan::new(0, 3, &[7]).with_logits();
    let second = ShortSpan::new(1, 3, &[8]).with_logits();
    executor.submit(&prefill)?;
    let expected = logits(executor, &step_of(&[first, second]))?;

    executor.submit(&prefill)?;
    let mut decode = step_of(&[ShortSpan { slot: 3, ..first }, ShortSpan { slot: 2, ..second }]);
    decode.state_copies = vec![(0, 2), (2, 3), (1, 0), (3, 1), (0, 2), (1, 3)];
    ensure!(logits(executor, &decode)? == expected, "a chain of state copies did not run in its order");
    Ok(())
}

/// Steps of 0, 1, 2 and 0 outputs. In the third, sequence 0 decodes `token` between two sequences that prefill.
fn mixed_steps(token: u32) -> [Step; 4] {
    [
        step_of(&[ShortSpan::new(1, 0, &[1, 2])]),
        step_of(&[ShortSpan::new(1, 2, &[3, 4]), ShortSpan::new(0, 0, &[5, 6, 7]).with_logits()]),
        step_of(&[
            ShortSpan::new(2, 0, &[8, 9]),
            ShortSpan::new(0, 3, &[token]).with_logits(),
            ShortSpan::new(1, 4, &[10, 11]).with_logits(),
        ]),
        step_of(&[ShortSpan::new(2, 2, &[12])]),
    ]
}

/// Tokens below this are banned by a penalty, so that the sampled token is not simply the best of its row.
const FIRST_ALLOWED_TOKEN: usize = WIDTH / 2;

/// The mixed steps with a sample for each output. All are greedy but the first of the third step.
fn sampling_steps() -> [Step; 4] {
    let greedy = SampleParams {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repetition_penalty: 1.3,
        presence_penalty: 1e4,
        frequency_penalty: 0.0,
        uniform: 0.0,
        penalized_tokens: 0..FIRST_ALLOWED_TOKEN,
    };
    let mut steps = mixed_steps(SAMPLED);
    for step in &mut steps[1..3] {
        step.penalized_tokens = (0..FIRST_ALLOWED_TOKEN as u32).map(|token| (token, 1)).collect();
        step.samples = vec![greedy.clone(); step.outputs.len()];
    }
    steps[2].samples[0].temperature = 1.0;
    steps
}

/// The token that greedy sampling must give. A tie goes to the lower id.
fn best_allowed_token(logits: &[f32]) -> u32 {
    let allowed = (FIRST_ALLOWED_TOKEN..WIDTH).rev();
    allowed.max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0) as u32
}

/// Submits each step before it asks for the tokens of the one before, as the engine does. Returns each step's tokens.
fn sample_a_step_ahead(executor: &mut dyn Executor, steps: &[Step]) -> Result<Vec<Vec<u32>>> {
    let mut tokens = Vec::new();
    let mut pending = None;
    for step in steps {
        let ticket = executor.submit(step)?;
        if let Some(previous) = pending.replace(ticket) {
            tokens.push(executor.wait_for_samples(previous)?.to_vec());
        }
    }
    if let Some(last) = pending {
        tokens.push(executor.wait_for_samples(last)?.to_vec());
    }
    Ok(tokens)
}

/// Compares steps that sample on the device with the same steps when they return logits.
fn check_sampling(executor: &mut dyn Executor) -> Result<()> {
    // Steps that sample must also work after steps that did not.
    for step in &mixed_steps(SAMPLED)[..2] {
        logits(executor, step)?;
    }
    let steps = sampling_steps();
    let sampled = sample_a_step_ahead(executor, &steps)?;
    ensure!(sampled.iter().map(Vec::len).eq([0, 1, 2, 0]), "steps of 0, 1, 2 and 0 outputs sampled {sampled:?}");

    let mut step_logits = Vec::new();
    for step in &mixed_steps(sampled[1][0]) {
        step_logits.push(logits(executor, step)?);
    }
    let (first_row, second_row) = step_logits[2].split_at(WIDTH);
    let are_best =
        sampled[1][0] == best_allowed_token(&step_logits[1]) && sampled[2][1] == best_allowed_token(second_row);
    ensure!(are_best, "steps with prefill sampled {sampled:?}");

    for step in &steps[..3] {
        let ticket = executor.submit(step)?;
        executor.wait_for_samples(ticket)?;
    }
    let are_unpenalised = executor.logits_of(1..2)? == second_row && executor.logits_of(0..1)? == first_row;
    ensure!(are_unpenalised, "the logits of a step with samples are not those of the same step without");
    ensure!(executor.logits_of(1..3).is_err(), "a step of 2 outputs gave the logits of a third");
    Ok(())
}
