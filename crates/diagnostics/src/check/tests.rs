//! The checks pass a sound device, and catch faulty ones.

use super::{Check, Report, Verdict, check_briefly, conformance_checks, fixtures, run_all, sampling};
use lowbeam_engine::Sampler;
use lowbeam_plan::reference::Reference;
use lowbeam_plan::{Backend, Capacity, Executor, NO_SAMPLE, Plan, Result, SAMPLED, SampleParams, Step, Ticket};
use std::ops::Range;

/// A change to each step before it runs.
type Fault = fn(&mut Step);

/// The reference back end, made to sample tokens as a GPU does, with a fault.
struct FaultyBackend(Fault);

struct FaultyExecutor {
    fault: Fault,
    reference: Box<dyn Executor>,
    vocabulary: usize,
    last_logits: Vec<f32>,
    last_tokens: Vec<u32>,
    /// The tokens of the step before the last.
    earlier_tokens: Vec<u32>,
}

impl Backend for FaultyBackend {
    fn describe(&self) -> String {
        "faulty".into()
    }

    fn preferred_rows(&self) -> usize {
        128
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        Ok(Box::new(FaultyExecutor {
            fault: self.0,
            reference: Reference.compile(plan, capacity)?,
            vocabulary: plan.output_width(),
            last_logits: Vec::new(),
            last_tokens: Vec::new(),
            earlier_tokens: Vec::new(),
        }))
    }
}

impl Executor for FaultyExecutor {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        let mut step = step.clone();
        (self.fault)(&mut step);
        let samples = std::mem::take(&mut step.samples);
        for token in step.tokens.iter_mut().filter(|token| **token >= SAMPLED) {
            *token = self.last_tokens[(*token - SAMPLED) as usize];
        }
        let ticket = self.reference.submit(&step)?;
        self.last_logits = self.reference.wait(ticket)?.to_vec();

        let sample = |(logits, params): (&[f32], &SampleParams)| {
            let is_finite = logits.iter().all(|logit| logit.is_finite());
            if is_finite { Sampler::default().apply(logits, params, &step.penalized_tokens) } else { NO_SAMPLE }
        };
        let tokens = self.last_logits.chunks(self.vocabulary).zip(&samples).map(sample).collect();
        self.earlier_tokens = std::mem::replace(&mut self.last_tokens, tokens);
        Ok(ticket)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        self.reference.wait(ticket)
    }

    fn logits_of(&mut self, outputs: Range<usize>) -> Result<&[f32]> {
        Ok(&self.last_logits[outputs.start * self.vocabulary..outputs.end * self.vocabulary])
    }

    fn samples_tokens(&self) -> bool {
        true
    }

    fn wait_for_samples(&mut self, ticket: Ticket) -> Result<&[u32]> {
        // The reference accepts only the ticket of its last step.
        let is_last_step = self.reference.wait(ticket).is_ok();
        Ok(if is_last_step { &self.last_tokens } else { &self.earlier_tokens })
    }
}

/// Runs the checks whose names contain `only` on a device with a fault, and describes those that fail.
fn failures(mut checks: Vec<Check>, only: &str, fault: Fault) -> Vec<String> {
    checks.retain(|check| check.name.contains(only));
    assert!(!checks.is_empty());
    let mut report = Report::default();
    for (check, outcome) in checks.iter().zip(run_all(&checks, &FaultyBackend(fault), 2, || ())) {
        report.add(&check.name, outcome);
    }
    report.failures.into_iter().map(|failure| format!("{}: {}", failure.name, failure.cause)).collect()
}

const NO_FAILURES: [&str; 0] = [];

fn change_samples(step: &mut Step, change: fn(&mut SampleParams)) {
    for params in &mut step.samples {
        change(params);
    }
}

#[test]
fn samples_within_the_slack_pass() {
    assert!(sampling::is_done_by(&FaultyBackend(|_| {})).unwrap());
    assert!(!sampling::is_done_by(&Reference).unwrap());
    let moved_draw: Fault = |step| change_samples(step, |params| params.uniform *= 1.0 - 9e-5);
    assert_eq!(failures(sampling::checks(), "9 at a time", moved_draw), NO_FAILURES);
    let moved_min_p: Fault = |step| change_samples(step, |params| params.min_p *= 1.0 + 9e-5);
    assert_eq!(failures(sampling::checks(), "384", moved_min_p), NO_FAILURES);
}

#[test]
fn each_setting_that_a_device_gets_wrong_is_caught() {
    fn keep_one_token_too_many(params: &mut SampleParams) {
        if params.top_k > 1 {
            params.top_k += 1;
        }
    }
    fn count_each_token_once(step: &mut Step) {
        for (_, count) in &mut step.penalized_tokens {
            *count = (*count).min(1);
        }
    }
    fn hide_the_nan(step: &mut Step) {
        if !step.samples.is_empty() {
            for row in &mut step.tokens {
                *row %= 8;
            }
        }
    }
    let faults: [Fault; 9] = [
        |step| change_samples(step, |params| params.uniform *= 0.998),
        |step| change_samples(step, |params| params.temperature *= 1.02),
        |step| change_samples(step, keep_one_token_too_many),
        |step| change_samples(step, |params| params.top_p *= 1.01),
        |step| change_samples(step, |params| params.min_p *= 0.9),
        |step| change_samples(step, |params| params.repetition_penalty = 1.0),
        |step| change_samples(step, |params| params.presence_penalty = 0.0),
        count_each_token_once,
        hide_the_nan,
    ];
    for (index, fault) in faults.into_iter().enumerate() {
        assert_eq!(failures(sampling::checks(), "384", fault).len(), 2, "fault {index}");
    }
}

#[test]
fn a_device_that_gives_a_sampled_token_to_the_wrong_row_is_caught() {
    fn assume_that_rows_keep_their_places(step: &mut Step) {
        for (row, token) in step.tokens.iter_mut().enumerate() {
            if *token >= SAMPLED {
                *token = SAMPLED | row as u32;
            }
        }
    }
    assert_eq!(failures(sampling::checks(), "ahead, 9", assume_that_rows_keep_their_places).len(), 1);
}

#[test]
fn wrong_results_and_panics_are_failures() {
    let reverse_tokens: Fault = |step| step.tokens.reverse();
    assert_eq!(failures(fixtures::checks(), "", |_| {}), NO_FAILURES);
    assert_eq!(failures(fixtures::checks(), "", reverse_tokens).len(), 6);
    let wrong = failures(conformance_checks(false), "embed f16", reverse_tokens);
    assert!(wrong[0].starts_with("embed f16: all at once: an error of"), "{wrong:?}");
    assert_eq!(failures(conformance_checks(false), "embed f16", |_| panic!()), ["embed f16: the back end panicked"]);
}

#[test]
fn the_brief_check_tells_a_wrong_result_from_a_failure_to_run() {
    let verdict = |fault: Fault| check_briefly(&FaultyBackend(fault));
    assert!(matches!(verdict(|_| {}), Verdict::Passed));

    // Only the kernels for one row are wrong.
    let wrong_gemv = verdict(|step| {
        if let [token] = &mut step.tokens[..] {
            *token = u32::from(*token == 0);
        }
    });
    assert!(matches!(&wrong_gemv, Verdict::Wrong(cause) if cause.contains("decoding: an error of")), "{wrong_gemv:?}");
    let wrong_sampler = verdict(|step| change_samples(step, |params| params.presence_penalty = 0.0));
    assert!(matches!(&wrong_sampler, Verdict::Wrong(cause) if cause.starts_with("pick")), "{wrong_sampler:?}");

    let refused_steps = verdict(|step| step.tokens.push(0));
    assert!(matches!(refused_steps, Verdict::Unfinished(_)), "{refused_steps:?}");
}
