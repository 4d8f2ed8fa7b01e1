//! What a scheduler of many sequences asks of an executor, beyond the right numbers.

use super::draft::Draft;
use lowbeam_plan::{Attention, Backend, Capacity, Conv, Error, Executor, Result, SAMPLED, SampleParams, Step, ensure};

/// Far more than any device could hold: only what is used may cost anything.
const GENEROUS: Capacity =
    Capacity { rows: 16, outputs: 16, context: 1 << 18, pages: 1 << 30, window_pages: 1 << 30, slots: 1 << 30 };

/// Checks the order of state copies and, on a device that picks tokens, steps that mix picks with prefill.
pub fn check_steps(backend: &dyn Backend) -> Result<()> {
    let plan = Draft::build(&|d| {
        let (x, weights) = (d.input(16, 1.0)?, d.vector(16 * 4, 0.0, 1.0));
        let x = d.plan.conv(x, Conv { taps: 4, weights })?;
        let attention =
            Attention { heads: 1, kv_heads: 1, head_dim: 16, value_dim: 16, scale: 0.25, window: None, softcap: None };
        d.plan.attention(x, x, x, attention)
    })?;
    let mut executor = backend.compile(&plan, GENEROUS)?;
    let memory = executor.cache_memory();
    let told = memory.page > 0 && memory.window_page == 0 && memory.slot > 0 && memory.room != Some(0);
    ensure!(told, "a model with pages and states has {memory:?}");
    let elsewhere = std::thread::spawn(move || {
        copy_states(executor.as_mut())?;
        if executor.samples_tokens() { mix_picks(executor.as_mut()) } else { Ok(()) }
    });
    elsewhere.join().map_err(|_| Error::new("the executor panicked on another thread"))?
}

/// Each span is its tokens, position, page, slot and outputs.
fn step_of(spans: &[(&[u32], usize, u32, u32, usize)]) -> Step {
    let mut step = Step::default();
    for &(tokens, position, page, slot, outputs) in spans {
        step.push(tokens, position, [&[page], &[]], slot, outputs);
    }
    step
}

fn logits(executor: &mut dyn Executor, step: &Step) -> Result<Vec<f32>> {
    let ticket = executor.submit(step)?;
    Ok(executor.wait(ticket)?.to_vec())
}

fn copy_states(executor: &mut dyn Executor) -> Result<()> {
    let prompts = step_of(&[(&[1, 2, 3], 0, 0, 0, 0), (&[4, 5, 6], 0, 1, 1, 0)]);
    let next = |slots: [u32; 2]| step_of(&[(&[7], 3, 0, slots[0], 1), (&[8], 3, 1, slots[1], 1)]);
    executor.submit(&prompts)?;
    let wanted = logits(executor, &next([0, 1]))?;
    executor.submit(&prompts)?;
    let state_copies = vec![(0, 2), (2, 3), (1, 0), (3, 1), (0, 2), (1, 3)];
    let found = logits(executor, &Step { state_copies, ..next([3, 2]) })?;
    ensure!(found == wanted, "a chain of state copies did not run in its order");
    Ok(())
}

fn mix_picks(executor: &mut dyn Executor) -> Result<()> {
    let steps = |token: u32| {
        [
            step_of(&[(&[1, 2], 0, 1, 1, 0)]),
            step_of(&[(&[3, 4], 2, 1, 1, 0), (&[5, 6, 7], 0, 0, 0, 1)]),
            step_of(&[(&[8, 9], 0, 2, 2, 0), (&[token], 3, 0, 0, 1), (&[10, 11], 4, 1, 1, 1)]),
            step_of(&[(&[12], 2, 2, 2, 0)]),
        ]
    };
    let mut ahead = steps(SAMPLED);
    // The penalty bans the tokens that it names, which are the first half of a row.
    let width = ahead[..2].iter().try_fold(0, |_, step| logits(executor, step).map(|row| row.len()))?;
    let best = |row: &[f32]| (width / 2..width).rev().max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap_or(0) as u32;
    let greedy = SampleParams {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repetition_penalty: 1.3,
        presence_penalty: 1e4,
        frequency_penalty: 0.0,
        uniform: 0.0,
        penalized_tokens: 0..width / 2,
    };
    for step in &mut ahead[1..3] {
        step.penalized_tokens = (0..width as u32 / 2).map(|token| (token, 1)).collect();
        step.samples = vec![greedy.clone(); step.outputs.len()];
    }
    ahead[2].samples[0].temperature = 1.0;

    let (mut last, mut picks) = (None, Vec::new());
    for step in &ahead {
        if let Some(before) = last.replace(executor.submit(step)?) {
            picks.push(executor.wait_for_samples(before)?.to_vec());
        }
    }
    picks.extend(last.map(|last| executor.wait_for_samples(last).map(<[u32]>::to_vec)).transpose()?);
    ensure!(picks.iter().map(Vec::len).eq([0, 1, 2, 0]), "steps of 0, 1, 2 and 0 outputs picked {picks:?}");
    let plain = steps(picks[1][0]).iter().map(|step| logits(executor, step)).collect::<Result<Vec<_>>>()?;
    let (first, second) = plain[2].split_at(width);
    ensure!([picks[1][0], picks[2][1]] == [best(&plain[1]), best(second)], "steps with prefill picked {picks:?}");

    for step in &ahead[..3] {
        let ticket = executor.submit(step)?;
        executor.wait_for_samples(ticket)?;
    }
    let raw = executor.logits_of(1..2)? == second && executor.logits_of(0..1)? == first;
    ensure!(raw, "the logits of a step with picks are not those of the same step without");
    ensure!(executor.logits_of(1..3).is_err(), "a step of 2 outputs gave the logits of a third");
    Ok(())
}
