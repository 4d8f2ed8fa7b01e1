//! Before a prefill device is trusted, it and the main device each run one block on the same random rows.

use super::chunks::{MIN_CHUNK_ROWS, blank_step};
use super::pipeline::has_finite_outputs;
use crate::dataflow::Segment;
use crate::host_values::HostValues;
use lowbeam_plan::{Assistant, Executor, Op, PAGE_TOKENS, Plan, Result, Step, ensure};
use std::time::Instant;

/// The most that the median row may differ, relative to its size. Both devices may round their inputs to 8 bits.
const TOLERANCE: f32 = 0.15;

/// The prefill device must take no more than this share of the main device's time for a block.
const MAX_TIME_SHARE: f64 = 0.8;

pub struct Trial<'a> {
    pub plan: &'a Plan,
    pub main: &'a mut dyn Executor,
    pub prefill: &'a mut Assistant,
    /// The place of `block` among the prefill device's blocks.
    pub block_index: usize,
    pub block: &'a Segment,
    /// The rows to run, which must be the size of a bucket.
    pub rows: usize,
}

/// What one run of the block on both devices gave.
struct Measurement {
    main_values: HostValues,
    prefill_values: HostValues,
    main_seconds: f64,
    upload_seconds: f64,
    prefill_seconds: f64,
}

impl Trial<'_> {
    /// Checks that both devices give about the same results.
    pub fn check_results(&mut self) -> Result<()> {
        let Measurement { main_values, prefill_values, .. } = self.run()?;
        // The prefill device is not to blame for a NaN among the weights. The model's first step will report it.
        if !has_finite_outputs(&main_values, self.block) {
            return Ok(());
        }
        let mut errors: Vec<f32> = (0..self.rows).map(|row| self.error(&main_values, &prefill_values, row)).collect();
        errors.sort_by(f32::total_cmp);
        let median = errors[self.rows / 2];
        ensure!(median <= TOLERANCE, "its results differ from the main device's by {:.0}%", 100.0 * median);
        Ok(())
    }

    /// Measures the fewest rows at which the prefill device is faster, with the upload of its weights. It is an error
    /// if no step has so many. [`check_results`](Self::check_results) must have warmed both devices up.
    pub fn break_even_rows(&mut self, max_step_rows: usize) -> Result<usize> {
        let Measurement { main_seconds, upload_seconds, prefill_seconds, .. } = self.run()?;
        let rows = self.rows;
        let break_even = (upload_seconds * rows as f64 / (main_seconds - prefill_seconds)).ceil() as usize;
        let main_ms = 1e3 * main_seconds;
        let prefill_ms = 1e3 * (upload_seconds + prefill_seconds);
        ensure!(
            prefill_seconds <= MAX_TIME_SHARE * main_seconds && break_even <= max_step_rows,
            "it is no faster: a layer of {rows} tokens took {prefill_ms:.1} ms against {main_ms:.1}"
        );
        Ok(break_even.max(MIN_CHUNK_ROWS))
    }

    /// The error in one row of all the block's outputs, relative to the size of that row.
    fn error(&self, expected: &HostValues, found: &HostValues, row: usize) -> f32 {
        let mut squared_error = 0.0;
        let mut squared_size = 0.0;
        for output in &self.block.outputs {
            let range = row * output.len_per_token()..(row + 1) * output.len_per_token();
            let expected_row = &expected.get(output.value)[range.clone()];
            let found_row = &found.get(output.value)[range];
            for (&expected, &found) in expected_row.iter().zip(found_row) {
                squared_error += f64::from(expected - found).powi(2);
                squared_size += f64::from(expected).powi(2);
            }
        }
        // `abs` clears the sign of a NaN, so that it sorts after every number.
        (squared_error / squared_size.max(f64::MIN_POSITIVE)).sqrt().abs() as f32
    }

    fn run(&mut self) -> Result<Measurement> {
        let mut main_values = self.random_inputs();
        let mut prefill_values = self.random_inputs();
        // No stage of a block touches the pages, but the main device accepts only a step that has them.
        let pages: Vec<u32> = (0..self.rows.div_ceil(PAGE_TOKENS) as u32).collect();
        let mut main_step = Step::default();
        main_step.push(&vec![0; self.rows], 0, [&pages; 2], 0, 0);
        let mut prefill_step = blank_step(self.rows);

        let Assistant { executor, stage: upload_weights } = &mut *self.prefill;
        let main_seconds = seconds_of(|| main_values.run(self.main, &mut main_step, self.block))?;
        let upload_seconds = seconds_of(|| upload_weights(self.block_index))?;
        let prefill_seconds = seconds_of(|| prefill_values.run(executor.as_mut(), &mut prefill_step, self.block))?;
        Ok(Measurement { main_values, prefill_values, main_seconds, upload_seconds, prefill_seconds })
    }

    /// The block's inputs, with the same numbers at every call.
    fn random_inputs(&self) -> HostValues {
        let mut random = fastrand::Rng::with_seed(1);
        let mut fill = |numbers: &mut [f32]| numbers.fill_with(|| 2.0 * random.f32() - 1.0);
        let mut values = HostValues::default();
        for input in &self.block.inputs {
            let numbers = values.allocate(input.value, self.rows * input.len_per_token());
            fill(numbers);
            // A route must name real experts, so it is made from random scores.
            if let Op::Route { scores, route } = &self.plan.nodes()[input.value.0].op {
                let mut scores = vec![0.0; self.plan.shape(*scores).width];
                for row in numbers.chunks_mut(input.shape.width) {
                    fill(&mut scores);
                    route.choose(&scores, row);
                }
            }
        }
        values
    }
}

fn seconds_of<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}
