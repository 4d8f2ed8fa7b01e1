//! The search among schedules, and the rules by which one wins. It knows a device only as a [`Bench`].
//!
//! Kernels overlap and disturb one another, so every time here is that of a whole step.

use super::comparison::{Comparison, LEAST_NOISE, Round};
use super::report::Kernel;
use crate::kernel::{Schedule, Spec};
use crate::schedules::Choices;
use lowbeam_plan::{Error, Result};

/// A candidate whose first time is so many times the incumbent's last gets no second.
const CLEAR_LOSS: f64 = 1.02;
/// The rounds in which a candidate meets the incumbent.
const DUEL_ROUNDS: usize = 5;
/// The rounds in which the result of the search meets its start.
const FINAL_ROUNDS: usize = 9;
/// The most candidates that are compiled in parallel, each on a core of its own.
const COMPILED_TOGETHER: usize = 16;

/// Runs steps of some shapes, which it knows by their indices.
pub trait Bench {
    /// The seconds of a step.
    fn time(&mut self, shape: usize, choices: &Choices) -> Result<f64>;

    /// How far a step's logits are from those of the default schedules. This is NaN if they are not finite.
    fn error(&mut self, shape: usize, choices: &Choices) -> Result<f32>;

    /// May compile some candidates ahead of their use.
    fn precompile(&mut self, spec: &Spec, schedules: &[Schedule]);

    /// The seconds since any fixed time.
    fn now(&self) -> f64;
}

pub struct Search<'a> {
    pub bench: &'a mut dyn Bench,
    /// The tunable specs that each shape launches.
    pub specs_by_shape: Vec<Vec<Spec>>,
    /// The largest [error](Bench::error) that a candidate may have.
    pub tolerance: f32,
    /// The incumbents: the best schedule so far for each of those specs.
    pub best: Choices,
}

impl Search<'_> {
    /// Searches for so many seconds, or until all candidates are tried. Each kernel in turn, the largest share first,
    /// gets its part of the time that is left. What they leave goes round again.
    pub fn run(&mut self, kernels: &mut [Kernel], seconds: f64, progress: &mut dyn FnMut(f64, &str)) -> Result<()> {
        kernels.sort_by(|a, b| b.share.total_cmp(&a.share));
        let start = self.bench.now();
        let deadline = start + seconds;
        let candidates: usize = kernels.iter().map(|kernel| kernel.candidates).sum();
        let mut tried = 0;
        for index in (0..kernels.len()).cycle() {
            let now = self.bench.now();
            if now >= deadline || tried == candidates {
                break;
            }
            let remaining_claims: f64 = kernels[index..].iter().map(time_claim).sum();
            let kernel = &mut kernels[index];
            let mut turn_end = now + (deadline - now) * time_claim(kernel) / remaining_claims;
            let mut incumbent_seconds = None;
            while kernel.tried < kernel.candidates {
                let share_of_time = (self.bench.now() - start) / seconds;
                let share_of_candidates = tried as f64 / candidates as f64;
                progress(share_of_time.max(share_of_candidates).min(1.0), &kernel.name);
                // Compiling does not count against a kernel's turn, or it might never time what it has compiled.
                turn_end = deadline.min(turn_end + self.precompile(kernel));
                self.try_next(kernel, &mut incumbent_seconds)?;
                tried += 1;
                if self.bench.now() >= turn_end {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Compiles the next candidates if none is ready, and returns the seconds that it took.
    fn precompile(&mut self, kernel: &Kernel) -> f64 {
        let start = self.bench.now();
        let batch = rayon::current_num_threads().min(COMPILED_TOGETHER);
        if kernel.tried.is_multiple_of(batch) {
            let untried = &kernel.queue[kernel.tried..];
            self.bench.precompile(&kernel.spec, &untried[..untried.len().min(batch)]);
        }
        self.bench.now() - start
    }

    /// Tries a kernel's next candidate. `incumbent_seconds` is the last time of a step with the best choices.
    fn try_next(&mut self, kernel: &mut Kernel, incumbent_seconds: &mut Option<f64>) -> Result<()> {
        let candidate = kernel.queue[kernel.tried].clone();
        kernel.tried += 1;
        let mut trial = self.best.clone();
        trial.insert(kernel.spec.clone(), candidate.clone());
        match self.wins(kernel, &trial, incumbent_seconds) {
            Ok(true) => self.best = trial,
            Ok(false) => {}
            Err(cause) => {
                // A device that no longer runs the incumbent is lost.
                let Ok(seconds) = self.bench.time(kernel.shape, &self.best) else {
                    return Err(Error::new(format!(
                        "the device failed in {} with {candidate:?}: {cause}",
                        kernel.name
                    )));
                };
                *incumbent_seconds = Some(seconds);
                kernel.failed += 1;
                kernel.failure.get_or_insert(cause.to_string());
            }
        }
        Ok(())
    }

    /// A winner is right and faster in its own shape, and right and no slower in any other shape that launches it.
    fn wins(&mut self, kernel: &mut Kernel, trial: &Choices, incumbent_seconds: &mut Option<f64>) -> Result<bool> {
        if *trial == self.best || !self.agrees(kernel, kernel.shape, trial)? {
            return Ok(false);
        }
        let first_seconds = self.bench.time(kernel.shape, trial)?;
        if incumbent_seconds.is_some_and(|incumbent| first_seconds > CLEAR_LOSS * incumbent) {
            return Ok(false);
        }
        let duel = self.duel(kernel.shape, trial, first_seconds)?;
        *incumbent_seconds = Some(duel.old_seconds);
        if !duel.is_faster() || self.harms_another_shape(kernel, trial)? {
            return Ok(false);
        }
        *incumbent_seconds = Some(duel.new_seconds());
        kernel.gain = (1.0 + kernel.gain) * (1.0 + duel.gain) - 1.0;
        Ok(true)
    }

    /// Times a trial, which has been timed once, against the incumbents. It stops as soon as the trial is not ahead.
    fn duel(&mut self, shape: usize, trial: &Choices, first_seconds: f64) -> Result<Comparison> {
        let mut rounds = vec![Round { old: self.bench.time(shape, &self.best)?, new: first_seconds }];
        while rounds.len() < DUEL_ROUNDS && Comparison::of(&rounds).gain > LEAST_NOISE / 2.0 {
            rounds.push(time_round(self.bench, shape, &self.best, trial, rounds.len())?);
        }
        Ok(Comparison::of(&rounds))
    }

    fn harms_another_shape(&mut self, kernel: &mut Kernel, trial: &Choices) -> Result<bool> {
        for shape in 0..self.specs_by_shape.len() {
            if shape == kernel.shape || !self.specs_by_shape[shape].contains(&kernel.spec) {
                continue;
            }
            if !self.agrees(kernel, shape, trial)?
                || compare(self.bench, shape, &self.best, trial, DUEL_ROUNDS)?.is_slower()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a trial's logits are within the tolerance. The kernel's record notes their error.
    fn agrees(&mut self, kernel: &mut Kernel, shape: usize, trial: &Choices) -> Result<bool> {
        let error = self.bench.error(shape, trial)?;
        let agrees = error <= self.tolerance;
        kernel.error = kernel.error.max(error);
        kernel.wrong += usize::from(!agrees);
        Ok(agrees)
    }

    /// The number of a shape's kernels whose best schedules are not those of `old`.
    pub fn count_changed(&self, shape: usize, old: &Choices) -> usize {
        self.specs_by_shape[shape].iter().filter(|spec| self.best[spec] != old[spec]).count()
    }

    /// Compares the best choices with older ones, at length.
    pub fn measure(&mut self, shape: usize, old: &Choices) -> Result<Comparison> {
        if self.count_changed(shape, old) == 0 {
            // There is no gain, but the report still wants the speed and its noise.
            return Ok(Comparison { gain: 0.0, ..compare(self.bench, shape, old, old, DUEL_ROUNDS)? });
        }
        compare(self.bench, shape, old, &self.best, FINAL_ROUNDS)
    }

    /// Takes back each change unless some shape that launches it is faster than at the start, and none is slower.
    /// Returns how each shape then compares with the start.
    pub fn settle(&mut self, start: &Choices) -> Result<Vec<Comparison>> {
        let shapes = 0..self.specs_by_shape.len();
        let mut results = shapes.clone().map(|shape| self.measure(shape, start)).collect::<Result<Vec<_>>>()?;
        loop {
            let is_undone = |spec: &&Spec| self.best[*spec] != start[*spec] && !self.pays(spec, &results);
            let undone: Vec<&Spec> = start.keys().filter(is_undone).collect();
            if undone.is_empty() {
                return Ok(results);
            }
            for &spec in &undone {
                self.best.insert(spec.clone(), start[spec].clone());
            }
            for shape in shapes.clone() {
                if undone.iter().any(|spec| self.specs_by_shape[shape].contains(spec)) {
                    results[shape] = self.measure(shape, start)?;
                }
            }
        }
    }

    /// Whether, of the shapes that launch a spec, some are faster and none is slower.
    fn pays(&self, spec: &Spec, results: &[Comparison]) -> bool {
        let mut launching = results.iter().zip(&self.specs_by_shape).filter(|(_, specs)| specs.contains(spec));
        launching.clone().any(|(result, _)| result.is_faster()) && !launching.any(|(result, _)| result.is_slower())
    }
}

/// A kernel's weight in sharing out the time that is left. The square root leaves the small kernels some.
fn time_claim(kernel: &Kernel) -> f64 {
    if kernel.tried < kernel.candidates { kernel.share.max(1e-4).sqrt() } else { 0.0 }
}

fn compare(bench: &mut dyn Bench, shape: usize, old: &Choices, new: &Choices, rounds: usize) -> Result<Comparison> {
    let rounds = (0..rounds).map(|number| time_round(bench, shape, old, new, number)).collect::<Result<Vec<_>>>()?;
    Ok(Comparison::of(&rounds))
}

/// The two take turns at going first, which cancels a drift of the device's clock.
fn time_round(bench: &mut dyn Bench, shape: usize, old: &Choices, new: &Choices, number: usize) -> Result<Round> {
    if number.is_multiple_of(2) {
        let new = bench.time(shape, new)?;
        let old = bench.time(shape, old)?;
        Ok(Round { old, new })
    } else {
        let old = bench.time(shape, old)?;
        let new = bench.time(shape, new)?;
        Ok(Round { old, new })
    }
}
