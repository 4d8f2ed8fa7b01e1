//! The checks pass a sound device, and catch faulty ones.

use super::*;
use lowbeam_engine::Sampler;
use lowbeam_plan::{Capacity, Executor, NO_SAMPLE, Plan, SAMPLED, SampleParams, Step, Ticket, reference::Reference};

/// The reference, picking tokens, with a change to each step before it runs.
#[derive(Clone, Copy)]
struct Faulty(fn(&mut Step));

struct Machine {
    fault: Faulty,
    inner: Box<dyn Executor>,
    width: usize,
    picks: [Vec<u32>; 2],
    logits: Vec<f32>,
}

impl Backend for Faulty {
    fn describe(&self) -> String {
        "faulty".into()
    }

    fn preferred_rows(&self) -> usize {
        128
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> lowbeam_plan::Result<Box<dyn Executor>> {
        let (inner, width) = (Reference.compile(plan, capacity)?, plan.output_width());
        Ok(Box::new(Machine { fault: *self, inner, width, picks: Default::default(), logits: Vec::new() }))
    }
}

impl Executor for Machine {
    fn submit(&mut self, step: &Step) -> lowbeam_plan::Result<Ticket> {
        let mut step = step.clone();
        self.fault.0(&mut step);
        let picks = std::mem::take(&mut step.samples);
        for token in step.tokens.iter_mut().filter(|token| **token >= SAMPLED) {
            *token = self.picks[1][(*token - SAMPLED) as usize];
        }
        let ticket = self.inner.submit(&step)?;
        let pick = |(row, pick): (&[f32], &SampleParams)| match row.iter().all(|logit| logit.is_finite()) {
            true => Sampler::default().apply(row, pick, &step.penalized_tokens),
            false => NO_SAMPLE,
        };
        self.picks.swap(0, 1);
        self.logits = self.inner.wait(ticket)?.to_vec();
        self.picks[1] = self.logits.chunks(self.width).zip(&picks).map(pick).collect();
        Ok(ticket)
    }

    fn wait(&mut self, ticket: Ticket) -> lowbeam_plan::Result<&[f32]> {
        self.inner.wait(ticket)
    }

    fn logits_of(&mut self, outputs: std::ops::Range<usize>) -> lowbeam_plan::Result<&[f32]> {
        Ok(&self.logits[outputs.start * self.width..outputs.end * self.width])
    }

    fn samples_tokens(&self) -> bool {
        true
    }

    fn wait_for_samples(&mut self, ticket: Ticket) -> lowbeam_plan::Result<&[u32]> {
        // The reference keeps only its last step.
        Ok(&self.picks[usize::from(self.inner.wait(ticket).is_ok())])
    }
}

fn failures(mut checks: Vec<Check>, only: &str, fault: fn(&mut Step)) -> Vec<String> {
    checks.retain(|check| check.name.contains(only));
    assert!(!checks.is_empty());
    let mut report = Report::default();
    checks
        .iter()
        .zip(run_all(&checks, &Faulty(fault), 2, || ()))
        .for_each(|(check, outcome)| report.add(&check.name, outcome));
    report.failures.into_iter().map(|failure| format!("{}: {}", failure.name, failure.cause)).collect()
}

macro_rules! each_pick {
    ($pick:ident => $change:expr) => {
        |step| step.samples.iter_mut().for_each(|$pick| $change)
    };
}

#[test]
fn picks_within_the_slack_pass() {
    assert!(picks::are_made_by(&Faulty(|_| {})).unwrap() && !picks::are_made_by(&Reference).unwrap());
    assert_eq!(failures(picks::checks(), "9 at a time", each_pick!(pick => pick.uniform *= 1.0 - 9e-5)), [""; 0]);
    assert_eq!(failures(picks::checks(), "384", each_pick!(pick => pick.min_p *= 1.0 + 9e-5)), [""; 0]);
}

#[test]
fn each_setting_that_a_device_gets_wrong_is_caught() {
    let faults: [fn(&mut Step); 9] = [
        each_pick!(pick => pick.uniform *= 0.998),
        each_pick!(pick => pick.temperature *= 1.02),
        each_pick!(pick => pick.top_k += usize::from(pick.top_k > 1)),
        each_pick!(pick => pick.top_p *= 1.01),
        each_pick!(pick => pick.min_p *= 0.9),
        each_pick!(pick => pick.repetition_penalty = 1.0),
        each_pick!(pick => pick.presence_penalty = 0.0),
        |step| step.penalized_tokens.iter_mut().for_each(|(_, count)| *count = (*count).min(1)),
        |step| step.tokens.iter_mut().filter(|_| !step.samples.is_empty()).for_each(|token| *token %= 8),
    ];
    for (i, fault) in faults.into_iter().enumerate() {
        assert_eq!(failures(picks::checks(), "384", fault).len(), 2, "fault {i}");
    }
    let in_order: fn(&mut Step) = |step| {
        (0..).zip(&mut step.tokens).filter(|(_, token)| **token >= SAMPLED).for_each(|(i, token)| *token = SAMPLED | i)
    };
    assert_eq!(failures(picks::checks(), "ahead, 9", in_order).len(), 1);
}

#[test]
fn wrong_results_and_panics_are_failures() {
    assert_eq!(failures(fixtures::checks().collect(), "", |_| {}), [""; 0]);
    assert_eq!(failures(fixtures::checks().collect(), "", |step| step.tokens.reverse()).len(), 6);
    let wrong = failures(conformance(false), "embed f16", |step| step.tokens.reverse());
    assert!(wrong[0].starts_with("embed f16: all at once: an error of"), "{wrong:?}");
    assert_eq!(failures(conformance(false), "embed f16", |_| panic!()), ["embed f16: the back end panicked"]);
}
