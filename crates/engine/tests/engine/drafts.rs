//! Speculative decoding changes the number of steps, and nothing else.

use crate::{request, run_cold, simulated};
use lowbeam_codec::Codec;
use lowbeam_engine::{DraftModel, Drafter, Drafting, Engine, FixedDraft, Layout, Limits, Request, Sampling};
use lowbeam_plan::{Backend, Executor, Plan, Result, Step, Ticket, reference::Reference};
use serde_json::{Value, from_value};
use std::{
    path::Path,
    sync::{Arc, Mutex},
};

const LIMITS: Limits = Limits { saves: 7, ..Limits::new(256, 1, 32) };

fn reference_engine(plan: &Plan, drafter: Option<Drafter>) -> Engine {
    let layout = Layout::of(plan);
    let executor = Reference.compile(plan, layout.capacity(LIMITS)).unwrap();
    Engine::with_drafting(executor, layout, LIMITS, Drafting { drafter, ..Drafting::default() })
}

#[test]
fn every_family_gives_its_own_text_whether_draft_tokens_are_right_wrong_or_mixed() {
    let plain = request(&Vec::from_iter(10..60), 25);
    for family in lowbeam_models::TINY_FAMILIES {
        let plan = lowbeam_models::random_tiny(family, Codec::Bf16).unwrap().plan;
        let expected = run_cold(&mut reference_engine(&plan, None), &plain).tokens;

        // Every draft token is wrong, or every third, or none.
        for (error_period, accepted) in [(1, 0), (3, 16), (100, 19)] {
            let mut answer = expected.clone();
            for token in answer.iter_mut().step_by(error_period) {
                *token ^= 1;
            }
            let with_draft = Request { fixed_draft: Some(FixedDraft { answer, length: 4 }), ..plain.clone() };
            let mut engine = reference_engine(&plan, None);
            assert_eq!(run_cold(&mut engine, &with_draft).tokens, expected, "{family}");
            assert_eq!(engine.usage().totals.accepted_tokens, accepted, "{family}");
        }

        let draft_model = DraftModel::new(&Reference, &plan, LIMITS).unwrap();
        let mut engine = reference_engine(&plan, Some(Drafter::Model(Box::new(draft_model))));
        assert_eq!(run_cold(&mut engine, &plain).tokens, expected, "{family}");
        assert_eq!(engine.usage().totals.drafted_tokens, 21, "{family} drafting for itself");
        assert_eq!(engine.usage().totals.accepted_tokens, 21, "{family} drafting for itself");
    }
}

/// Pearson's test of the second and third tokens, against the model's own probabilities.
#[test]
fn sampled_tokens_keep_their_distribution() {
    const DRAWS: u64 = 20_000;
    const TEMPERATURE: f32 = 0.5;
    const PROMPT: [u32; 2] = [1, 2];
    const TOKENS: usize = simulated::HYBRID.logits;
    let mut engine = simulated::engine(simulated::HYBRID, LIMITS);

    let mut probability = |token: usize, answer: &[usize]| {
        let text: Vec<u32> = PROMPT.into_iter().chain(answer.iter().map(|&token| token as u32)).collect();
        let record = run_cold(&mut engine, &Request { logits_from: Some(text.len() - 1), ..request(&text, 0) });
        let weights: Vec<f64> = record.logits[0].iter().map(|logit| f64::from(logit / TEMPERATURE).exp()).collect();
        weights[token] / weights.iter().sum::<f64>()
    };
    // Both tables go by the second token, and then by the third.
    let mut expected = [0.0; TOKENS * TOKENS];
    for first in 0..TOKENS {
        for second in 0..TOKENS {
            for third in 0..TOKENS {
                let joint =
                    probability(first, &[]) * probability(second, &[first]) * probability(third, &[first, second]);
                expected[second * TOKENS + third] += DRAWS as f64 * joint;
            }
        }
    }
    let mut counts = [0.0_f64; TOKENS * TOKENS];
    for seed in 0..DRAWS {
        let sampling = Sampling { temperature: TEMPERATURE, seed, ..Sampling::default() };
        let draft = FixedDraft { answer: vec![0, 3, 5, 0], length: 2 };
        let tokens =
            run_cold(&mut engine, &Request { sampling, fixed_draft: Some(draft), ..request(&PROMPT, 4) }).tokens;
        counts[tokens[1] as usize * TOKENS + tokens[2] as usize] += 1.0;
    }

    let statistic: f64 = counts.iter().zip(expected).map(|(count, mean)| (count - mean).powi(2) / mean).sum();
    // With 63 degrees of freedom, chance passes 103 once in a thousand.
    assert!(statistic < 103.0, "{statistic}");
    assert!(engine.usage().totals.accepted_tokens > DRAWS / 10);
}

/// An executor that keeps the tokens of each step of the model, but not of the MTP head.
struct Spy {
    inner: Box<dyn Executor>,
    steps: Arc<Mutex<Vec<Vec<u32>>>>,
}

impl Executor for Spy {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        if !step.drafting {
            self.steps.lock().unwrap().push(step.tokens.clone());
        }
        self.inner.submit(step)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        self.inner.wait(ticket)
    }
}

struct HeadRun {
    answer: Vec<u32>,
    /// The tokens of each step after prefill: the last sampled one, and then the draft tokens.
    decode_steps: Vec<Vec<u32>>,
}

fn run_with_mtp_head(plan: &Plan, prompt: &[u32]) -> HeadRun {
    let layout = Layout::of(plan);
    let steps = Arc::new(Mutex::new(Vec::new()));
    let spy = Spy { inner: Reference.compile(plan, layout.capacity(LIMITS)).unwrap(), steps: steps.clone() };
    let drafting = Drafting { drafter: Some(Drafter::Head), ..Drafting::default() };
    let mut engine = Engine::with_drafting(Box::new(spy), layout, LIMITS, drafting);
    let answer = run_cold(&mut engine, &request(prompt, 20)).tokens;
    let prefill_steps = prompt.len().div_ceil(LIMITS.rows);
    let decode_steps = steps.lock().unwrap().split_off(prefill_steps);
    HeadRun { answer, decode_steps }
}

fn likeliest_token(logits: Vec<f32>) -> u32 {
    let (token, _) = (0..).zip(logits).max_by(|(_, a), (_, b)| a.total_cmp(b)).unwrap();
    token
}

#[test]
fn an_mtp_head_drafts_as_pytorch_does_and_keeps_nothing_of_rejected_tokens() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/draft_head");
    let read_json = |name| serde_json::from_slice::<Value>(&std::fs::read(folder.join(name)).unwrap()).unwrap();
    let model_record = read_json("qwen3_5_mtp/expected.json");
    let prompt: Vec<u32> = from_value(model_record["input_ids"].clone()).unwrap();
    let greedy: Vec<u32> = from_value(model_record["greedy_ids"].clone()).unwrap();
    let draft_logits: Vec<Vec<f32>> = from_value(read_json("qwen3_5_mtp-head.json")["drafts"].clone()).unwrap();
    let first_draft: Vec<u32> = draft_logits.into_iter().map(likeliest_token).collect();

    let checkpoint = lowbeam_format::Checkpoint::open(&folder.join("qwen3_5_mtp")).unwrap();
    let plan = lowbeam_models::build_with_head(&checkpoint).unwrap().unwrap().plan;
    let whole = run_with_mtp_head(&plan, &prompt);
    assert_eq!(whole.answer[..8], greedy);
    assert_eq!(whole.decode_steps[0][1..4], first_draft);

    // A run that has part of the answer in its prompt has rejected nothing, and must draft the same.
    for known in 1..6 {
        let resumed = run_with_mtp_head(&plan, &[&prompt, &greedy[..known]].concat());
        assert_eq!(resumed.decode_steps[0], whole.decode_steps[known]);
    }
}
