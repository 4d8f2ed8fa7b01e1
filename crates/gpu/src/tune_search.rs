//! The search among schedules, and the rules by which one wins. It knows a device only as a [`Bench`].
//!
//! Kernels overlap and disturb one another, so every time here is that of a whole step.

use crate::kernel::{Schedule, Spec};
use crate::schedules::Choices;
use lowbeam_plan::{Error, Result};
use serde::Serialize;

/// The least noise that is assumed, as a share of a step's time.
const LEAST_NOISE: f64 = 0.002;
/// A candidate whose first time is so much over the incumbent's last gets no second.
const CLEAR_LOSS: f64 = 1.02;
const DUEL_ROUNDS: usize = 5;
const FINAL_ROUNDS: usize = 9;
/// The most candidates that are compiled side by side, a core each.
const COMPILED_TOGETHER: usize = 16;

/// Runs steps of some shapes, by number.
pub trait Bench {
    /// The seconds of a step.
    fn time(&mut self, shape: usize, choices: &Choices) -> Result<f64>;
    /// How far a step's logits are from those of the default schedules; NaN if they are not finite.
    fn error(&mut self, shape: usize, choices: &Choices) -> Result<f32>;
    fn precompile(&mut self, spec: &Spec, schedules: &[Schedule]);
    /// Seconds since any fixed time.
    fn now(&self) -> f64;
}

/// The search for one kernel's schedule, in steps of one shape.
#[derive(Debug, Serialize)]
pub struct Kernel {
    pub name: String,
    /// Its number among the shapes.
    pub shape: usize,
    /// Of the step's time at the start.
    pub share: f64,
    pub candidates: usize,
    pub tried: usize,
    /// The candidates that did not compile or launch, and the first one's error.
    pub failed: usize,
    pub failure: Option<String>,
    /// The candidates whose logits disagreed.
    pub wrong: usize,
    /// The largest finite error of any candidate's logits.
    pub error: f32,
    /// How much faster its winners made the step, together.
    pub gain: f64,
    pub before: Schedule,
    pub after: Schedule,
    #[serde(skip)]
    pub(crate) spec: Spec,
    #[serde(skip)]
    queue: Vec<Schedule>,
}

impl Kernel {
    pub(crate) fn new(
        name: String,
        shape: usize,
        share: f64,
        spec: Spec,
        before: &Schedule,
        mut queue: Vec<Schedule>,
    ) -> Self {
        queue.retain(|schedule| schedule != before);
        let (candidates, before, after) = (queue.len(), before.clone(), before.clone());
        Self {
            name,
            shape,
            share,
            candidates,
            tried: 0,
            failed: 0,
            failure: None,
            wrong: 0,
            error: 0.0,
            gain: 0.0,
            before,
            after,
            spec,
            queue,
        }
    }

    /// Its claim on the time that is left. The root leaves the small kernels some.
    fn claim(&self) -> f64 {
        if self.tried < self.candidates { self.share.max(1e-4).sqrt() } else { 0.0 }
    }
}

/// Two sets of choices, timed in turns.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    /// The median seconds of the old.
    pub old: f64,
    /// The median of the rounds' ratios of speed, less 1.
    pub gain: f64,
    /// Twice their median deviation.
    pub noise: f64,
}

impl Comparison {
    fn of(rounds: &[[f64; 2]]) -> Self {
        let gains = rounds.iter().map(|[old, new]| old / new - 1.0);
        let gain = median(gains.clone());
        let noise = LEAST_NOISE.max(2.0 * median(gains.map(|own| (own - gain).abs())));
        Self { old: median(rounds.iter().map(|[old, _]| *old)), gain, noise }
    }

    pub fn new_seconds(&self) -> f64 {
        self.old / (1.0 + self.gain)
    }

    fn faster(&self) -> bool {
        self.gain > self.noise
    }

    fn slower(&self) -> bool {
        self.gain < -self.noise
    }
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

pub struct Search<'a> {
    pub bench: &'a mut dyn Bench,
    /// The tunable specs that each shape launches.
    pub launched: Vec<Vec<Spec>>,
    pub tolerance: f32,
    /// A schedule for each of those specs.
    pub best: Choices,
}

impl Search<'_> {
    /// Each kernel, the largest share first, gets its part of the time that is left; what they leave goes round again.
    pub fn run(&mut self, kernels: &mut [Kernel], seconds: f64, progress: &mut dyn FnMut(f64, &str)) -> Result<()> {
        kernels.sort_by(|a, b| b.share.total_cmp(&a.share));
        let (start, all) = (self.bench.now(), kernels.iter().map(|kernel| kernel.candidates).sum::<usize>());
        let (end, mut tried) = (start + seconds, 0);
        for index in (0..kernels.len()).cycle() {
            let (now, claims) = (self.bench.now(), kernels[index..].iter().map(Kernel::claim).sum::<f64>());
            if now >= end || tried == all {
                break;
            }
            let (kernel, mut incumbent) = (&mut kernels[index], None);
            let mut until = now + (end - now) * kernel.claim() / claims;
            while kernel.tried < kernel.candidates {
                progress(((self.bench.now() - start) / seconds).max(tried as f64 / all as f64).min(1.0), &kernel.name);
                // Compiling does not count against its part, or it might never time what it compiled.
                until = end.min(until + self.precompile(kernel));
                self.try_next(kernel, &mut incumbent)?;
                tried += 1;
                if self.bench.now() >= until {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Compiles the next candidates if none is ready, and returns the seconds that it took.
    fn precompile(&mut self, kernel: &Kernel) -> f64 {
        let (start, rest) = (self.bench.now(), &kernel.queue[kernel.tried..]);
        let together = rayon::current_num_threads().min(COMPILED_TOGETHER);
        if kernel.tried.is_multiple_of(together) {
            self.bench.precompile(&kernel.spec, &rest[..rest.len().min(together)]);
        }
        self.bench.now() - start
    }

    /// `incumbent` is the last time of a step with the best choices.
    fn try_next(&mut self, kernel: &mut Kernel, incumbent: &mut Option<f64>) -> Result<()> {
        let (schedule, mut trial) = (kernel.queue[kernel.tried].clone(), self.best.clone());
        kernel.tried += 1;
        trial.insert(kernel.spec.clone(), schedule.clone());
        match self.judge(kernel, &trial, incumbent) {
            Ok(true) => self.best = trial,
            Ok(false) => {}
            Err(cause) => {
                // A device that no longer runs the incumbent is lost.
                let lost = |_| Error::new(format!("the device failed in {} with {schedule:?}: {cause}", kernel.name));
                *incumbent = Some(self.bench.time(kernel.shape, &self.best).map_err(lost)?);
                kernel.failed += 1;
                kernel.failure.get_or_insert(cause.to_string());
            }
        }
        Ok(())
    }

    /// A winner is right and faster in its own shape, and right and no slower in any other that launches it.
    fn judge(&mut self, kernel: &mut Kernel, trial: &Choices, incumbent: &mut Option<f64>) -> Result<bool> {
        if *trial == self.best || !self.agrees(kernel, kernel.shape, trial)? {
            return Ok(false);
        }
        let first = self.bench.time(kernel.shape, trial)?;
        if incumbent.is_some_and(|old| first > CLEAR_LOSS * old) {
            return Ok(false);
        }
        let best = self.best.clone();
        let mut rounds = vec![[self.bench.time(kernel.shape, &best)?, first]];
        while rounds.len() < DUEL_ROUNDS && Comparison::of(&rounds).gain > LEAST_NOISE / 2.0 {
            rounds.push(self.round(kernel.shape, [&best, trial], rounds.len())?);
        }
        let duel = Comparison::of(&rounds);
        *incumbent = Some(duel.old);
        if !duel.faster() {
            return Ok(false);
        }
        for other in 0..self.launched.len() {
            let shares = other != kernel.shape && self.launched[other].contains(&kernel.spec);
            if shares
                && (!self.agrees(kernel, other, trial)? || self.compare(other, [&best, trial], DUEL_ROUNDS)?.slower())
            {
                return Ok(false);
            }
        }
        *incumbent = Some(duel.new_seconds());
        kernel.gain = (1.0 + kernel.gain) * (1.0 + duel.gain) - 1.0;
        Ok(true)
    }

    fn agrees(&mut self, kernel: &mut Kernel, shape: usize, trial: &Choices) -> Result<bool> {
        let error = self.bench.error(shape, trial)?;
        let agrees = error <= self.tolerance;
        kernel.error = kernel.error.max(error);
        kernel.wrong += usize::from(!agrees);
        Ok(agrees)
    }

    /// The two take turns at going first, which cancels a drift of the clock.
    fn round(&mut self, shape: usize, sides: [&Choices; 2], number: usize) -> Result<[f64; 2]> {
        let mut times = [0.0; 2];
        for side in [1 - number % 2, number % 2] {
            times[side] = self.bench.time(shape, sides[side])?;
        }
        Ok(times)
    }

    fn compare(&mut self, shape: usize, sides: [&Choices; 2], rounds: usize) -> Result<Comparison> {
        let rounds: Vec<_> = (0..rounds).map(|number| self.round(shape, sides, number)).collect::<Result<_>>()?;
        Ok(Comparison::of(&rounds))
    }

    /// The kernels of a shape whose best schedules are not those of `old`.
    pub fn changed(&self, shape: usize, old: &Choices) -> usize {
        self.launched[shape].iter().filter(|spec| self.best[spec] != old[spec]).count()
    }

    /// Compares the best choices with older ones, at length.
    pub fn measure(&mut self, shape: usize, old: &Choices) -> Result<Comparison> {
        if self.changed(shape, old) == 0 {
            return Ok(Comparison { gain: 0.0, ..self.compare(shape, [old, old], DUEL_ROUNDS)? });
        }
        self.compare(shape, [old, &self.best.clone()], FINAL_ROUNDS)
    }

    /// Takes back each change unless some shape that launches it is faster than at the start, and none slower.
    pub fn settle(&mut self, start: &Choices) -> Result<Vec<Comparison>> {
        let shapes = 0..self.launched.len();
        let mut results: Vec<_> = shapes.clone().map(|shape| self.measure(shape, start)).collect::<Result<_>>()?;
        loop {
            let stays = |spec: &Spec| {
                let mut own = results.iter().zip(&self.launched).filter(|(_, specs)| specs.contains(spec));
                own.clone().any(|(result, _)| result.faster()) && !own.any(|(result, _)| result.slower())
            };
            let undone: Vec<_> = start.iter().filter(|(spec, old)| self.best[spec] != **old && !stays(spec)).collect();
            if undone.is_empty() {
                return Ok(results);
            }
            self.best.extend(undone.iter().map(|&(spec, old)| (spec.clone(), old.clone())));
            for shape in shapes.clone() {
                if undone.iter().any(|(spec, _)| self.launched[shape].contains(spec)) {
                    results[shape] = self.measure(shape, start)?;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedules::tests::attention;

    const BROKEN: usize = 100;
    const WRONG: usize = 101;
    const NOT_FINITE: usize = 102;
    const FATAL: usize = 103;

    /// Two kernels, whose schedules are told apart by their stages. A step's time is `cost(shape, stages)`, within 1%.
    struct Fake {
        cost: fn(usize, [usize; 2]) -> f64,
        clock: f64,
        rng: fastrand::Rng,
        lost: bool,
    }

    fn specs() -> [Spec; 2] {
        [1, 2].map(|kv_heads| attention(kv_heads, false))
    }

    fn stages(choices: &Choices) -> [usize; 2] {
        specs().map(|spec| choices[&spec].stages)
    }

    impl Bench for Fake {
        fn time(&mut self, shape: usize, choices: &Choices) -> Result<f64> {
            lowbeam_plan::ensure!(!self.lost, "lost");
            self.clock += 1.0;
            Ok((self.cost)(shape, stages(choices)) * (1.0 + 0.01 * self.rng.f64()))
        }

        fn error(&mut self, _: usize, choices: &Choices) -> Result<f32> {
            self.lost |= stages(choices)[0] == FATAL;
            match stages(choices)[0] {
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

    /// Both kernels start at 1 stage and are searched in shape 0; shape 1 launches the second too.
    fn tune(cost: fn(usize, [usize; 2]) -> f64, queue: &[usize], seconds: f64) -> Result<([usize; 2], Vec<Kernel>)> {
        let schedule = |stages| Schedule { stages, ..Schedule::default() };
        let kernel = |(spec, share)| {
            Kernel::new("k".into(), 0, share, spec, &schedule(1), queue.iter().copied().map(schedule).collect())
        };
        let mut kernels: Vec<_> = specs().into_iter().zip([0.8, 0.2]).map(kernel).collect();
        let start: Choices = specs().map(|spec| (spec, schedule(1))).into();
        let mut bench = Fake { cost, clock: 0.0, rng: fastrand::Rng::with_seed(1), lost: false };
        let launched = vec![specs().into(), specs()[1..].into()];
        let mut search = Search { bench: &mut bench, launched, tolerance: 0.01, best: start.clone() };
        search.run(&mut kernels, seconds, &mut |done, _| assert!((0.0..=1.0).contains(&done)))?;
        assert!(search.settle(&start)?.iter().all(|result| !result.slower()));
        Ok((stages(&search.best), kernels))
    }

    #[test]
    fn recovers_the_best_from_a_bad_start() {
        let cost = |_, [a, b]: [usize; 2]| (4 + a.abs_diff(6) + b.abs_diff(3)) as f64;
        assert_eq!(tune(cost, &[8, 2, 7, 6, 3, 5, 4], 1e6).unwrap().0, [6, 3]);
    }

    #[test]
    fn noise_changes_nothing() {
        assert_eq!(tune(|_, _| 1.0, &(2..60).collect::<Vec<_>>(), 1e6).unwrap().0, [1, 1]);
    }

    #[test]
    fn a_faster_candidate_must_also_compile_and_be_right() {
        let (best, kernels) = tune(|_, [a, _]| 1.0 / a as f64, &[BROKEN, WRONG, 2, NOT_FINITE], 1e6).unwrap();
        assert_eq!((best, kernels[0].failed, kernels[0].wrong, kernels[0].tried), ([2, 1], 1, 2, 4));
        assert!(tune(|_, _| 1.0, &[FATAL], 1e6).unwrap_err().to_string().contains("no such instruction"));
    }

    #[test]
    fn one_shape_does_not_gain_at_the_cost_of_another() {
        let cost = |shape, [_, b]: [usize; 2]| if shape == 0 { 1.0 / b as f64 } else { b.max(2) as f64 };
        assert_eq!(tune(cost, &[3, 2, 4], 1e6).unwrap().0, [1, 2]);
    }

    #[test]
    fn a_win_that_does_not_last_is_taken_back() {
        let choices = |stages| Choices::from(specs().map(|spec| (spec, Schedule { stages, ..Schedule::default() })));
        let cost = |shape, [a, b]: [usize; 2]| if shape == 0 { a as f64 } else { 1.0 / b as f64 };
        let mut bench = Fake { cost, clock: 0.0, rng: fastrand::Rng::with_seed(1), lost: false };
        let launched = specs().map(|spec| vec![spec]).into();
        let mut search = Search { bench: &mut bench, launched, tolerance: 0.01, best: choices(2) };
        let results = search.settle(&choices(1)).unwrap();
        assert_eq!((stages(&search.best), results[0].gain, results[1].faster()), ([1, 2], 0.0, true));
    }

    #[test]
    fn the_budget_is_kept_and_shared() {
        let (_, kernels) = tune(|_, [a, b]| (a + b) as f64, &(2..90).collect::<Vec<_>>(), 30.0).unwrap();
        let [large, small] = [0, 1].map(|i| kernels[i].tried);
        assert!(large > small && small > 0 && large + small <= 30, "{large} and {small}");
    }
}
