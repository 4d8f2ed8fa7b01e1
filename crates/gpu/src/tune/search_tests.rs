//! The search's rules, on a device that is only a cost function.
//!
//! There are two kernels, whose schedules differ only in their number of pipeline stages.

use super::report::Kernel;
use super::search::{Bench, Search};
use crate::kernel::{Schedule, Spec};
use crate::schedules::Choices;
use crate::schedules::tests::attention;
use lowbeam_plan::{Error, Result, ensure};

/// With so many stages the first kernel does not compile.
const BROKEN: usize = 100;
/// Its logits are wrong.
const WRONG: usize = 101;
/// Its logits are not finite.
const NOT_FINITE: usize = 102;
/// It loses the device.
const FATAL: usize = 103;

/// Enough seconds to try every candidate.
const UNLIMITED: f64 = 1e6;

/// A step's time, from its shape and the stages of both kernels.
type Cost = fn(usize, [usize; 2]) -> f64;

/// Its times are the cost with 1% of noise, and each takes a second to measure.
struct FakeDevice {
    cost: Cost,
    clock: f64,
    rng: fastrand::Rng,
    is_lost: bool,
}

impl FakeDevice {
    fn new(cost: Cost) -> Self {
        Self { cost, clock: 0.0, rng: fastrand::Rng::with_seed(1), is_lost: false }
    }
}

impl Bench for FakeDevice {
    fn time(&mut self, shape: usize, choices: &Choices) -> Result<f64> {
        ensure!(!self.is_lost, "lost");
        self.clock += 1.0;
        Ok((self.cost)(shape, stages_of(choices)) * (1.0 + 0.01 * self.rng.f64()))
    }

    fn error(&mut self, _: usize, choices: &Choices) -> Result<f32> {
        let [first, _] = stages_of(choices);
        self.is_lost |= first == FATAL;
        match first {
            BROKEN | FATAL => Err(Error::new("no such instruction")),
            WRONG => Ok(0.5),
            NOT_FINITE => Ok(f32::NAN),
            _ => Ok(1e-4),
        }
    }

    fn precompile(&mut self, _: &Spec, _: &[Schedule]) {}

    fn now(&self) -> f64 {
        self.clock
    }
}

fn specs() -> [Spec; 2] {
    [attention(1, false), attention(2, false)]
}

fn schedule(stages: usize) -> Schedule {
    Schedule { stages, ..Schedule::default() }
}

fn both_with(stages: usize) -> Choices {
    specs().map(|spec| (spec, schedule(stages))).into()
}

fn stages_of(choices: &Choices) -> [usize; 2] {
    specs().map(|spec| choices[&spec].stages)
}

#[derive(Debug)]
struct Outcome {
    stages: [usize; 2],
    kernels: [Kernel; 2],
}

/// Both kernels start at 1 stage and are searched in shape 0. Shape 1 launches the second too.
fn search(cost: Cost, candidates: impl IntoIterator<Item = usize>, seconds: f64) -> Result<Outcome> {
    let queue: Vec<Schedule> = candidates.into_iter().map(schedule).collect();
    let kernel = |spec: &Spec, share| Kernel::new("kernel".into(), 0, share, spec.clone(), &schedule(1), queue.clone());
    let [first, second] = specs();
    let mut kernels = [kernel(&first, 0.8), kernel(&second, 0.2)];
    let specs_by_shape = vec![vec![first, second.clone()], vec![second]];
    let mut device = FakeDevice::new(cost);
    let mut search = Search { bench: &mut device, specs_by_shape, tolerance: 0.01, best: both_with(1) };
    search.run(&mut kernels, seconds, &mut |done, _| assert!((0.0..=1.0).contains(&done)))?;
    assert!(search.settle(&both_with(1))?.iter().all(|result| !result.is_slower()));
    Ok(Outcome { stages: stages_of(&search.best), kernels })
}

#[test]
fn recovers_the_best_from_a_bad_start() {
    let cost: Cost = |_, [first, second]| (4 + first.abs_diff(6) + second.abs_diff(3)) as f64;
    assert_eq!(search(cost, [8, 2, 7, 6, 3, 5, 4], UNLIMITED).unwrap().stages, [6, 3]);
}

#[test]
fn noise_changes_nothing() {
    assert_eq!(search(|_, _| 1.0, 2..60, UNLIMITED).unwrap().stages, [1, 1]);
}

#[test]
fn a_faster_candidate_must_also_compile_and_be_right() {
    let outcome = search(|_, [first, _]| 1.0 / first as f64, [BROKEN, WRONG, 2, NOT_FINITE], UNLIMITED).unwrap();
    assert_eq!(outcome.stages, [2, 1]);
    assert_eq!(outcome.kernels[0].tried, 4);
    assert_eq!(outcome.kernels[0].failed, 1);
    assert_eq!(outcome.kernels[0].wrong, 2);
}

#[test]
fn a_lost_device_ends_the_search_with_the_cause() {
    let error = search(|_, _| 1.0, [FATAL], UNLIMITED).unwrap_err();
    assert!(error.to_string().contains("no such instruction"), "{error}");
}

#[test]
fn one_shape_does_not_gain_at_the_cost_of_another() {
    let cost: Cost = |shape, [_, second]| if shape == 0 { 1.0 / second as f64 } else { second.max(2) as f64 };
    assert_eq!(search(cost, [3, 2, 4], UNLIMITED).unwrap().stages, [1, 2]);
}

#[test]
fn a_win_that_does_not_last_is_taken_back() {
    // Each shape launches one kernel. A second stage makes the first slower, and the second faster.
    let cost: Cost = |shape, [first, second]| if shape == 0 { first as f64 } else { 1.0 / second as f64 };
    let mut device = FakeDevice::new(cost);
    let specs_by_shape = specs().map(|spec| vec![spec]).into();
    let mut search = Search { bench: &mut device, specs_by_shape, tolerance: 0.01, best: both_with(2) };
    let results = search.settle(&both_with(1)).unwrap();
    assert_eq!(stages_of(&search.best), [1, 2]);
    assert_eq!(results[0].gain, 0.0);
    assert!(results[1].is_faster());
}

#[test]
fn the_budget_is_kept_and_shared() {
    let outcome = search(|_, [first, second]| (first + second) as f64, 2..90, 30.0).unwrap();
    let [large, small] = outcome.kernels.map(|kernel| kernel.tried);
    assert!(large > small && small > 0 && large + small <= 30, "{large} and {small}");
}
