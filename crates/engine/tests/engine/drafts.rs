//! Guesses change the number of steps, and nothing else.

use crate::{cold, request, simulated};
use lowbeam_codec::Codec;
use lowbeam_engine::{DraftModel, Drafter, Drafting, Engine, Guesses, Layout, Limits, Request, Sampling};
use lowbeam_plan::{Backend, Executor, Plan, Result, Step, Ticket, reference::Reference};
use serde_json::{Value, from_value};
use std::{
    path::Path,
    sync::{Arc, Mutex},
};

const LIMITS: Limits = Limits { saves: 7, ..Limits::new(256, 1, 32) };

fn engine(plan: &Plan, drafter: Option<Drafter>) -> Engine {
    let executor = Reference.compile(plan, Layout::of(plan).capacity(LIMITS)).unwrap();
    Engine::with_drafting(executor, Layout::of(plan), LIMITS, Drafting { drafter, ..Drafting::default() })
}

#[test]
fn every_family_gives_its_own_text_whether_guesses_are_right_wrong_or_mixed() {
    let plain = request(&Vec::from_iter(10..60), 25);
    for family in lowbeam_models::TINY_FAMILIES {
        let plan = lowbeam_models::random_tiny(family, Codec::Bf16).unwrap().plan;
        let wanted = cold(&mut engine(&plan, None), &plain).tokens;
        // Every token, every third, or none is wrong.
        for (period, accepted) in [(1, 0), (3, 16), (100, 19)] {
            let answer = wanted.iter().enumerate().map(|(at, token)| token ^ u32::from(at % period == 0)).collect();
            let (mut engine, guesses) = (engine(&plan, None), Some(Guesses { answer, length: 4 }));
            assert_eq!(cold(&mut engine, &Request { guesses, ..plain.clone() }).tokens, wanted, "{family}");
            assert_eq!(engine.usage().totals.accepted_tokens, accepted, "{family}");
        }
        let mut engine =
            engine(&plan, Some(Drafter::Model(DraftModel::new(&Reference, &plan, LIMITS).unwrap().into())));
        assert_eq!(cold(&mut engine, &plain).tokens, wanted, "{family}");
        let totals = engine.usage().totals;
        assert_eq!((totals.drafted_tokens, totals.accepted_tokens), (21, 21), "{family} drafting for itself");
    }
}

/// Pearson's test of the second and third tokens, against the model's own probabilities.
#[test]
fn sampled_tokens_keep_their_distribution() {
    const DRAWS: u64 = 20_000;
    const TEMPERATURE: f32 = 0.5;
    let mut engine = simulated::engine(simulated::layout(true, None, true), LIMITS);
    let mut chances = |answer: &[u32]| {
        let prompt = [&[1, 2], answer].concat();
        let row =
            cold(&mut engine, &Request { logits_from: Some(prompt.len() - 1), ..request(&prompt, 0) }).logits.remove(0);
        let weights: Vec<f64> = row.iter().map(|logit| f64::from(logit / TEMPERATURE).exp()).collect();
        weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect::<Vec<_>>()
    };
    let mut expected = [0.0; 64];
    for [a, b, c] in (0..512).map(|all| [all / 64, all / 8 % 8, all % 8]) {
        let chance = chances(&[])[a as usize] * chances(&[a])[b as usize] * chances(&[a, b])[c as usize];
        expected[(8 * b + c) as usize] += DRAWS as f64 * chance;
    }
    let mut counts = [0.0; 64];
    for seed in 0..DRAWS {
        let sampling = Sampling { temperature: TEMPERATURE, seed, ..Sampling::default() };
        let guesses = Some(Guesses { answer: vec![0, 3, 5, 0], length: 2 });
        let tokens = cold(&mut engine, &Request { sampling, guesses, ..request(&[1, 2], 4) }).tokens;
        counts[(8 * tokens[1] + tokens[2]) as usize] += 1.0;
    }
    let statistic: f64 =
        counts.iter().zip(expected).map(|(count, mean): (&f64, _)| (count - mean).powi(2) / mean).sum();
    // With 63 degrees of freedom, chance passes 103 once in a thousand.
    assert!(statistic < 103.0 && engine.usage().totals.accepted_tokens > DRAWS / 10, "{statistic}");
}

/// Keeps the tokens of each step of the model.
struct Spy(Box<dyn Executor>, Arc<Mutex<Vec<Vec<u32>>>>);

impl Executor for Spy {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.1.lock().unwrap().extend((!step.drafting).then(|| step.tokens.clone()));
        self.0.submit(step)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        self.0.wait(ticket)
    }
}

#[test]
fn a_head_guesses_as_pytorch_does_and_keeps_nothing_of_wrong_guesses() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/draft_head");
    let read = |name| serde_json::from_slice::<Value>(&std::fs::read(folder.join(name)).unwrap()).unwrap();
    let (own, head) = (read("qwen3_5_mtp/expected.json"), read("expected.json"));
    let [prompt, greedy] = ["input_ids", "greedy_ids"].map(|key| from_value::<Vec<u32>>(own[key].clone()).unwrap());
    let best = |row: Vec<f32>| (0..).zip(row).max_by(|a, b| a.1.total_cmp(&b.1)).unwrap().0;
    let drafts: Vec<u32> = from_value::<Vec<_>>(head["drafts"].clone()).unwrap().into_iter().map(best).collect();
    let checkpoint = lowbeam_format::Checkpoint::open(&folder.join("qwen3_5_mtp")).unwrap();
    let plan = lowbeam_models::build_with_head(&checkpoint).unwrap().unwrap().plan;
    // The answer, and the steps after the prompt.
    let run = |prompt: &[u32]| {
        let (steps, layout) = (Arc::<Mutex<Vec<_>>>::default(), Layout::of(&plan));
        let spy = Spy(Reference.compile(&plan, layout.capacity(LIMITS)).unwrap(), steps.clone());
        let drafting = Drafting { drafter: Some(Drafter::Head), ..Drafting::default() };
        let answer =
            cold(&mut Engine::with_drafting(Box::new(spy), layout, LIMITS, drafting), &request(prompt, 20)).tokens;
        (answer, steps.lock().unwrap().split_off(prompt.len().div_ceil(LIMITS.rows)))
    };
    let (answer, steps) = run(&prompt);
    assert_eq!((&answer[..8], &steps[0][1..4]), (&greedy[..], &drafts[..]));
    for known in 1..6 {
        assert_eq!(run(&[&prompt, &greedy[..known]].concat()).1[0], steps[known]);
    }
}
