//! The tokens that a device samples, against those that the host samples from the same logits. Their kind is `pick`.

use super::Check;
use crate::conformance::WrongResult;
use anyhow::{Result, ensure};
use fastrand::Rng;
use lowbeam_codec::{Codec, Tensor};
use lowbeam_engine::{Engine, Limits, Request, Sampler, Sampling};
use lowbeam_plan::{Backend, Builder, Capacity, Executor, Index, NO_SAMPLE, SampleParams, Step};
use std::cmp::Ordering;

/// How far the random draw, top-p or min-p may be moved for the host to agree, since a device sums in another order.
const SLACK: f64 = 1e-4;

/// The rows of the table of logits. They are peaked and flat in turn, and those of the second half have many ties.
const ROWS: usize = 9;
/// This row has a NaN, and so must give no token.
const NAN_ROW: usize = ROWS - 1;

/// How often each row is sampled with each setting.
const DRAWS: usize = 3;
const ANSWER_TOKENS: usize = 30;

/// Whether a back end samples tokens itself.
pub fn is_done_by(backend: &dyn Backend) -> Result<bool> {
    Ok(compile_logit_table(backend, &[1.0; 8 * ROWS])?.samples_tokens())
}

pub fn checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for batch in [1, ROWS] {
        for vocabulary in [384, 151_936] {
            let name = format!("pick from {vocabulary} logits, {batch} at a time");
            checks.push(Check::pass_or_fail(name, move |backend| check_settings(backend, vocabulary, batch)));
        }
        let name = format!("pick a step ahead, {batch} at a time");
        checks.push(Check::pass_or_fail(name, move |backend| check_generation(backend, batch)));
    }
    checks
}

/// Each of the sampler's settings by itself, and a few together.
fn settings() -> Vec<Sampling> {
    let greedy = Sampling::default();
    let warm = Sampling { temperature: 0.8, ..greedy };
    let mut all = vec![greedy];
    all.extend([0.05, 1.0, 2.5].map(|temperature| Sampling { temperature, ..warm }));
    all.extend([1, 40, 600, 5000].map(|top_k| Sampling { top_k, ..warm }));
    all.extend([0.0, 0.5, 0.95].map(|top_p| Sampling { top_p, ..warm }));
    all.extend([0.05, 0.9].map(|min_p| Sampling { min_p, ..warm }));
    all.extend([40, 5000].map(|top_k| Sampling { top_k, top_p: 0.9, min_p: 0.02, repetition_penalty: 1.13, ..warm }));
    for unpenalised in [greedy, warm] {
        all.push(Sampling { repetition_penalty: 1.37, ..unpenalised });
        all.push(Sampling { presence_penalty: 1.9, ..unpenalised });
        all.push(Sampling { frequency_penalty: 0.71, ..unpenalised });
    }
    all
}

/// A table of `[ROWS, vocabulary]` logits.
fn random_logits(random: &mut Rng, vocabulary: usize) -> Vec<f32> {
    let mut logits = Vec::new();
    for row in 0..ROWS {
        let is_peaked = row.is_multiple_of(2);
        let has_ties = row >= ROWS / 2;
        for _ in 0..vocabulary {
            let bell_shaped = (0..4).map(|_| random.f32() - 0.5).sum::<f32>();
            // The best logit of a flat row is negative, and the repetition penalty treats such logits differently.
            let logit = if is_peaked { 4.0 * bell_shaped.powi(3) } else { bell_shaped - 5.0 };
            logits.push(if has_ties { (4.0 * logit).round() / 4.0 } else { logit });
        }
    }
    logits[(NAN_ROW + 1) * vocabulary - 3] = f32::NAN;
    logits
}

/// Compiles a model whose logits after token `i` are row `i` of a table.
fn compile_logit_table(backend: &dyn Backend, logits: &[f32]) -> Result<Box<dyn Executor>> {
    let mut builder = Builder::default();
    let table = builder.weight(Tensor::from_f32("logits", vec![ROWS, logits.len() / ROWS], logits).matrix()?);
    let rows = builder.embed(table, Index::Token, 1.0)?;
    let outputs = builder.gather(rows)?;
    let capacity = Capacity { rows: ROWS, outputs: ROWS, context: 1, pages: 0, window_pages: 0, slots: 0 };
    Ok(backend.compile(&builder.finish(outputs)?, capacity)?)
}

/// A step whose outputs are these rows of the table.
fn step_of(rows: &[usize]) -> Step {
    let mut step = Step::default();
    for &row in rows {
        step.push(&[row as u32], 0, [&[], &[]], 0, 1);
    }
    step
}

/// Samples every row of a table with every setting, `batch` rows in a step.
fn check_settings(backend: &dyn Backend, vocabulary: usize, batch: usize) -> Result<()> {
    let mut random = Rng::with_seed(vocabulary as u64);
    let mut executor = compile_logit_table(backend, &random_logits(&mut random, vocabulary))?;
    let all_rows: Vec<usize> = (0..ROWS).collect();

    // The host samples from the device's own logits, which the device may have rounded.
    let ticket = executor.submit(&step_of(&all_rows))?;
    let logits: Vec<Vec<f32>> = executor.wait(ticket)?.chunks(vocabulary).map(<[f32]>::to_vec).collect();
    let are_finite = logits.iter().map(|row| row.iter().all(|logit| logit.is_finite()));
    let nan_stayed = are_finite.eq((0..ROWS).map(|row| row != NAN_ROW));
    ensure!(nan_stayed, WrongResult("the NaN in one row of a table did not stay in that row".into()));
    let histories: Vec<Vec<u32>> = logits.iter().map(|row| random_history(&mut random, row)).collect();

    let settings = settings();
    let mut sampler = Sampler::default();
    for round in 0..DRAWS * settings.len() {
        for rows in all_rows.chunks(batch) {
            let mut step = step_of(rows);
            for &row in rows {
                let sampling = Sampling { seed: random.u64(..), ..settings[(round + row) % settings.len()] };
                let history = histories[row].split_at(ANSWER_TOKENS);
                step.samples.push(sampler.describe(&sampling, history, 0, vocabulary, &mut step.penalized_tokens));
            }
            let ticket = executor.submit(&step)?;
            let tokens = executor.wait_for_samples(ticket)?;
            ensure!(tokens.len() == rows.len(), "{} samples gave {} tokens", rows.len(), tokens.len());

            for ((&row, params), &token) in rows.iter().zip(&step.samples).zip(tokens) {
                let mut sample_on_host = |params: &SampleParams| {
                    if row == NAN_ROW { NO_SAMPLE } else { sampler.apply(&logits[row], params, &step.penalized_tokens) }
                };
                let wanted = sample_on_host(params);
                let agrees = token == wanted || is_within_slack(token, params, &mut sample_on_host);
                ensure!(agrees, WrongResult(format!("row {row} gave token {token}, not {wanted}, for {params:?}")));
            }
        }
    }
    Ok(())
}

/// A prompt and an answer of equal lengths. Two in three of the tokens are so likely that their penalties matter.
fn random_history(random: &mut Rng, logits: &[f32]) -> Vec<u32> {
    const LIKELY_TOKENS: usize = 20;
    let mut best_first: Vec<u32> = (0..logits.len() as u32).collect();
    best_first.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    let token_at = |position: usize| {
        let candidates = if position.is_multiple_of(3) { best_first.len() } else { LIKELY_TOKENS };
        best_first[random.usize(..candidates)]
    };
    (0..2 * ANSWER_TOKENS).map(token_at).collect()
}

/// Whether the host samples `token` once the draw, and perhaps one filter, is moved within [`SLACK`].
fn is_within_slack(token: u32, params: &SampleParams, sample: &mut impl FnMut(&SampleParams) -> u32) -> bool {
    let mut variants = vec![params.clone()];
    for shift in [-SLACK as f32, SLACK as f32] {
        if params.top_p < 1.0 {
            variants.push(SampleParams { top_p: (params.top_p + shift).max(0.0), ..params.clone() });
        }
        if params.min_p > 0.0 {
            variants.push(SampleParams { min_p: params.min_p + shift, ..params.clone() });
        }
    }
    variants.into_iter().any(|variant| some_near_draw_gives(token, variant, sample))
}

/// Looks for such a draw by bisection, which works because a greater draw never gives a lower token id.
fn some_near_draw_gives(token: u32, mut params: SampleParams, sample: &mut impl FnMut(&SampleParams) -> u32) -> bool {
    const BISECTIONS: usize = 30;
    let mut low = (params.uniform - SLACK).max(0.0);
    let mut high = (params.uniform + SLACK).min(1.0);
    for _ in 0..BISECTIONS {
        params.uniform = f64::midpoint(low, high);
        match sample(&params).cmp(&token) {
            Ordering::Equal => return true,
            Ordering::Less => low = params.uniform,
            Ordering::Greater => high = params.uniform,
        }
    }
    false
}

/// Generates greedy answers that cross a page boundary. They must be the same whether the host samples for all
/// sequences, for none, or for some.
fn check_generation(backend: &dyn Backend, batch: usize) -> Result<()> {
    let plan = lowbeam_models::random_tiny("qwen3_5", Codec::Q4tp)?.plan;
    let mut engine = Engine::new(backend, &plan, Limits::new(128, batch, 512))?;
    let vocabulary = plan.output_width() as u32;
    let mut random = Rng::with_seed(1);
    let random_prompt = |sequence: usize| (0..50 - sequence).map(|_| random.u32(..vocabulary)).collect();
    let prompts: Vec<Vec<u32>> = (0..batch).map(random_prompt).collect();

    let mut generate = |samples_on_host: fn(usize) -> bool| {
        engine.record(prompts.iter().enumerate().map(|(sequence, prompt)| Request {
            prompt: prompt.clone(),
            // Sequences leave from the middle of the batch, so the samples of the others change places.
            max_tokens: ANSWER_TOKENS + sequence * 5 % batch,
            has_logits_processor: samples_on_host(sequence),
            transient: true,
            ..Request::default()
        }))
    };
    let on_host = generate(|_| true)?;
    let on_device = generate(|_| false)?;
    let on_both = generate(|sequence| sequence % 3 == 1)?;
    for records in [on_device, on_both] {
        for (record, host_record) in records.iter().zip(&on_host) {
            let found = &record.tokens;
            let wanted = &host_record.tokens;
            ensure!(found == wanted, WrongResult(format!("the device sampled {found:?}, but the host {wanted:?}")));
        }
    }
    Ok(())
}
