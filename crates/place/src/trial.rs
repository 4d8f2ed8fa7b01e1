//! Before a second engine is trusted, it and the main device each run one block on the same random rows.

use crate::chunks::{LEAST_ROWS, blank};
use crate::flow::{Carried, Part};
use crate::pipeline::is_finite;
use lowbeam_plan::{Assistant, Executor, Op, PAGE_TOKENS, Plan, Result, Step, ensure};
use std::time::Instant;

/// The middle row's error, relative to its size. Both sides may round their inputs to 8 bits.
const TOLERANCE: f32 = 0.15;

/// The second engine must take no more than this share of the main device's time for a row.
const LEAD: f64 = 0.8;

pub struct Trial<'a> {
    pub plan: &'a Plan,
    pub main: &'a mut dyn Executor,
    pub second: &'a mut Assistant,
    /// The block's number, and the block.
    pub block: (usize, &'a Part),
    /// A bucket's.
    pub rows: usize,
}

impl Trial<'_> {
    pub fn check(&mut self) -> Result<()> {
        let ([expected, found], _) = self.run()?;
        let mut errors = vec![[0.0f64; 2]; self.rows];
        for &(value, _) in &self.block.1.outputs {
            let (expected, found) = (expected.get(value), found.get(value));
            // A model with a NaN among its weights gets that error from its first step.
            if !is_finite(expected) {
                return Ok(());
            }
            for (at, (&a, &b)) in expected.iter().zip(found).enumerate() {
                let [error, size] = &mut errors[at / (expected.len() / self.rows)];
                (*error, *size) = (*error + f64::from(a - b).powi(2), *size + f64::from(a).powi(2));
            }
        }
        let relative = |[error, size]: &[f64; 2]| (error / size.max(f64::MIN_POSITIVE)).sqrt().abs() as f32;
        let mut errors: Vec<f32> = errors.iter().map(relative).collect();
        errors.sort_by(f32::total_cmp);
        let error = errors[self.rows / 2];
        ensure!(error <= TOLERANCE, "its results differ from the main device's by {:.0}%", 100.0 * error);
        Ok(())
    }

    /// The fewest rows for which the second engine, staging included, is measured to be faster. [`Self::check`] has warmed both.
    pub fn least_rows(&mut self, most: usize) -> Result<usize> {
        let (_, [main, staging, second]) = self.run()?;
        let least = (staging * self.rows as f64 / (main - second)).ceil() as usize;
        let [main_ms, second_ms] = [main, staging + second].map(|seconds| 1e3 * seconds);
        ensure!(
            second <= LEAD * main && least <= most,
            "it is no faster: a layer of {} tokens took {second_ms:.1} ms against {main_ms:.1}",
            self.rows
        );
        Ok(least.max(LEAST_ROWS))
    }

    /// Both sides' results; and the seconds of the main device, of the staging and of the second engine.
    fn run(&mut self) -> Result<([Carried; 2], [f64; 3])> {
        let (mut results, (number, block)) = ([self.inputs(), self.inputs()], self.block);
        // No stage here touches the pages, but the main device wants a whole step.
        let (pages, mut step) = (Vec::from_iter(0..self.rows.div_ceil(PAGE_TOKENS) as u32), Step::default());
        step.push(&vec![0; self.rows], 0, [&pages; 2], 0, 0);
        let timed = |work: &mut dyn FnMut() -> Result<()>| {
            let start = Instant::now();
            work().map(|()| start.elapsed().as_secs_f64())
        };
        let seconds = [
            timed(&mut || results[0].run(self.main, &mut step, block).map(drop))?,
            timed(&mut || (self.second.stage)(number))?,
            timed(&mut || results[1].run(self.second.executor.as_mut(), &mut blank(self.rows), block).map(drop))?,
        ];
        Ok((results, seconds))
    }

    fn inputs(&self) -> Carried {
        let (mut carried, mut random) = (Carried::default(), fastrand::Rng::with_seed(1));
        let mut fill = |numbers: &mut [f32]| numbers.fill_with(|| 2.0 * random.f32() - 1.0);
        for &(value, shape) in &self.block.1.inputs {
            let numbers = carried.make(value, shape.row_count(self.rows, 0) * shape.width);
            fill(numbers);
            if let Op::Route { scores, route } = &self.plan.nodes()[value.0].op {
                let mut scores = vec![0.0; self.plan.shape(*scores).width];
                for row in numbers.chunks_mut(shape.width) {
                    fill(&mut scores);
                    route.choose(&scores, row);
                }
            }
        }
        carried
    }
}
