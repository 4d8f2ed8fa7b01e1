//! The tokens that a device picks, against those that the host picks from the same logits.

use super::Check;
use anyhow::{Result, ensure};
use fastrand::Rng;
use lowbeam_codec::{Codec, Tensor};
use lowbeam_engine::{Engine, Limits, Request, Sampler, Sampling};
use lowbeam_plan::{Backend, Builder, Capacity, Executor, Index, NO_SAMPLE, SampleParams, Step};

/// How far a draw, top-p or min-p may be moved for the host to agree: a device sums in another order.
const SLACK: f64 = 1e-4;
/// The rows of logits: peaked and flat in turn, the second half with many ties; then one with a NaN.
const ROWS: usize = 9;
const DRAWS: usize = 3;
const ANSWER_TOKENS: usize = 30;

pub fn are_made_by(backend: &dyn Backend) -> Result<bool> {
    Ok(look_up(backend, &[1.0; 8 * ROWS])?.samples_tokens())
}

pub fn checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for batch in [1, ROWS] {
        for width in [384, 151_936] {
            let name = format!("pick from {width} logits, {batch} at a time");
            checks.push(Check::new(name, move |backend| sample(backend, width, batch).map(|()| None)));
        }
        let name = format!("pick a step ahead, {batch} at a time");
        checks.push(Check::new(name, move |backend| generate(backend, batch).map(|()| None)));
    }
    checks
}

fn settings() -> Vec<Sampling> {
    let (greedy, warm) = (Sampling::default(), Sampling { temperature: 0.8, ..Sampling::default() });
    let mut all = vec![greedy];
    all.extend([0.05, 1.0, 2.5].map(|temperature| Sampling { temperature, ..warm }));
    all.extend([1, 40, 600, 5000].map(|top_k| Sampling { top_k, ..warm }));
    all.extend([0.0, 0.5, 0.95].map(|top_p| Sampling { top_p, ..warm }));
    all.extend([0.05, 0.9].map(|min_p| Sampling { min_p, ..warm }));
    all.extend([40, 5000].map(|top_k| Sampling { top_k, top_p: 0.9, min_p: 0.02, repetition_penalty: 1.13, ..warm }));
    for plain in [greedy, warm] {
        all.push(Sampling { repetition_penalty: 1.37, ..plain });
        all.push(Sampling { presence_penalty: 1.9, ..plain });
        all.push(Sampling { frequency_penalty: 0.71, ..plain });
    }
    all
}

fn random_logits(rng: &mut Rng, width: usize) -> Vec<f32> {
    let mut logit = |row: usize| {
        let bell = (0..4).map(|_| rng.f32() - 0.5).sum::<f32>();
        // The best of a flat row is negative, which the repetition penalty treats otherwise.
        let logit = if row.is_multiple_of(2) { 4.0 * bell.powi(3) } else { bell - 5.0 };
        if row >= ROWS / 2 { (4.0 * logit).round() / 4.0 } else { logit }
    };
    let mut logits: Vec<f32> = (0..ROWS * width).map(|at| logit(at / width)).collect();
    logits[ROWS * width - 3] = f32::NAN;
    logits
}

/// A model whose logits after token `i` are row `i`.
fn look_up(backend: &dyn Backend, logits: &[f32]) -> Result<Box<dyn Executor>> {
    let mut plan = Builder::default();
    let table = plan.weight(Tensor::from_f32("logits", vec![ROWS, logits.len() / ROWS], logits).matrix()?);
    let rows = plan.embed(table, Index::Token, 1.0)?;
    let outputs = plan.gather(rows)?;
    let capacity = Capacity { rows: ROWS, outputs: ROWS, context: 1, pages: 0, window_pages: 0, slots: 0 };
    Ok(backend.compile(&plan.finish(outputs)?, capacity)?)
}

fn sample(backend: &dyn Backend, width: usize, batch: usize) -> Result<()> {
    let (rng, settings, sampler) = (&mut Rng::with_seed(width as u64), settings(), &mut Sampler::default());
    let mut executor = look_up(backend, &random_logits(rng, width))?;
    let step_of = |rows: &[u32]| {
        let mut step = Step::default();
        rows.iter().for_each(|&row| _ = step.push(&[row], 0, [&[], &[]], 0, 1));
        step
    };
    // The host picks from the device's own logits, which it may have rounded.
    let all: [u32; ROWS] = std::array::from_fn(|row| row as u32);
    let ticket = executor.submit(&step_of(&all))?;
    let logits: Vec<Vec<f32>> = executor.wait(ticket)?.chunks(width).map(<[f32]>::to_vec).collect();
    let finite = logits.iter().map(|row| row.iter().all(|logit| logit.is_finite()));
    ensure!(
        finite.eq(all.map(|row| row as usize + 1 < ROWS)),
        "the NaN in one row of a table did not stay in that row"
    );
    let histories: Vec<_> = logits.iter().map(|row| history(rng, row)).collect();

    for round in 0..DRAWS * settings.len() {
        for rows in all.chunks(batch) {
            let mut step = step_of(rows);
            for &row in rows {
                let sampling = Sampling { seed: rng.u64(..), ..settings[(round + row as usize) % settings.len()] };
                let tokens = histories[row as usize].split_at(ANSWER_TOKENS);
                step.samples.push(sampler.describe(&sampling, tokens, 0, width, &mut step.penalized_tokens));
            }
            let ticket = executor.submit(&step)?;
            let tokens = executor.wait_for_samples(ticket)?;
            ensure!(tokens.len() == rows.len(), "{} picks gave {} tokens", rows.len(), tokens.len());
            for ((&row, pick), &token) in rows.iter().zip(&step.samples).zip(tokens) {
                let mut host = |pick: &SampleParams| match row as usize + 1 {
                    ROWS => NO_SAMPLE,
                    _ => sampler.apply(&logits[row as usize], pick, &step.penalized_tokens),
                };
                let wanted = host(pick);
                let agreed = token == wanted || is_near(token, pick, &mut host);
                ensure!(agreed, "row {row} gave token {token}, not {wanted}, for {pick:?}");
            }
        }
    }
    Ok(())
}

/// A prompt and an answer of equal lengths, mostly of tokens so likely that their penalties matter.
fn history(rng: &mut Rng, logits: &[f32]) -> Vec<u32> {
    let mut ids: Vec<u32> = (0..logits.len() as u32).collect();
    ids.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    (0..2 * ANSWER_TOKENS).map(|at| ids[rng.usize(..if at % 3 == 0 { ids.len() } else { 20 })]).collect()
}

/// Whether the host picks `token` once the draw, and perhaps one filter, is moved within [`SLACK`].
fn is_near(token: u32, pick: &SampleParams, host: &mut dyn FnMut(&SampleParams) -> u32) -> bool {
    let mut moved = vec![pick.clone()];
    for by in [-SLACK as f32, SLACK as f32] {
        moved.extend((pick.top_p < 1.0).then(|| SampleParams { top_p: (pick.top_p + by).max(0.0), ..pick.clone() }));
        moved.extend((pick.min_p > 0.0).then(|| SampleParams { min_p: pick.min_p + by, ..pick.clone() }));
    }
    // A later draw gives a later token.
    moved.into_iter().any(|mut pick| {
        let (mut low, mut high) = ((pick.uniform - SLACK).max(0.0), (pick.uniform + SLACK).min(1.0));
        (0..30).any(|_| {
            pick.uniform = f64::midpoint(low, high);
            let found = host(&pick);
            *if found < token { &mut low } else { &mut high } = pick.uniform;
            found == token
        })
    })
}

/// Greedy answers that cross a page, picked on the device and then on the host: for some, and for all.
fn generate(backend: &dyn Backend, batch: usize) -> Result<()> {
    let plan = lowbeam_models::random_tiny("qwen3_5", Codec::Q4tp)?.plan;
    let mut engine = Engine::new(backend, &plan, Limits::new(128, batch, 512))?;
    let (rng, vocabulary) = (&mut Rng::with_seed(1), plan.output_width() as u32);
    let prompts: Vec<Vec<u32>> = (0..batch).map(|i| (0..50 - i).map(|_| rng.u32(..vocabulary)).collect()).collect();
    let mut answer = |on_host: fn(usize) -> bool| {
        // Sequences leave from the middle, so the others' picks change places.
        engine.record(prompts.iter().cloned().enumerate().map(|(i, prompt)| {
            let max_tokens = ANSWER_TOKENS + i * 5 % batch;
            Request { prompt, max_tokens, steered: on_host(i), transient: true, ..Request::default() }
        }))
    };
    let wanted = answer(|_| true)?;
    for found in [answer(|_| false)?, answer(|i| i % 3 == 1)?] {
        for (found, wanted) in found.iter().map(|record| &record.tokens).zip(wanted.iter().map(|record| &record.tokens))
        {
            ensure!(found == wanted, "the device picked {found:?}, but the host {wanted:?}");
        }
    }
    Ok(())
}
