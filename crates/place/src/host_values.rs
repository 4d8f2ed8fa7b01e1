//! The activations that wait on the host between one device's stages and the next's.

use crate::dataflow::Segment;
use lowbeam_plan::{Executor, Result, Step, Ticket, Value, ensure};
use std::collections::HashMap;

/// The values of one step, or of one chunk of a step. It reuses its memory, so that decoding does not allocate.
#[derive(Default)]
pub struct HostValues {
    live: HashMap<Value, Vec<f32>>,
    spare_buffers: Vec<Vec<f32>>,
}

impl HostValues {
    /// A value's numbers, of which there are none if it is not here.
    pub fn get(&self, value: Value) -> &[f32] {
        self.live.get(&value).map_or(&[], Vec::as_slice)
    }

    /// Makes room for a value of `len` numbers, all of which the caller must overwrite.
    pub fn allocate(&mut self, value: Value, len: usize) -> &mut [f32] {
        self.release(value);
        let spare = &mut self.spare_buffers;
        let best_fit = (0..spare.len()).min_by_key(|&index| spare[index].len().abs_diff(len));
        let mut numbers = best_fit.map(|index| spare.swap_remove(index)).unwrap_or_default();
        numbers.resize(len, 0.0);
        self.live.entry(value).or_insert(numbers)
    }

    /// Writes a segment's inputs to a device, runs it there as a part of `step`, and reads its outputs back.
    ///
    /// The step may be padded to more rows than there are here. Then the last row is repeated.
    pub fn run(&mut self, executor: &mut dyn Executor, step: &mut Step, segment: &Segment) -> Result<Ticket> {
        for input in &segment.inputs {
            let len = input.len_in(step);
            let row_len = input.len_per_token();
            let numbers = self.live.entry(input.value).or_default();
            ensure!(numbers.len() >= len.min(row_len), "an input has not been written for this step");
            while numbers.len() < len {
                numbers.extend_from_within(numbers.len() - row_len..);
            }
            executor.write(input.value, &numbers[..len])?;
        }
        step.part = Some(segment.stages.clone());
        let ticket = executor.submit(step)?;
        for output in &segment.outputs {
            executor.read(output.value, self.allocate(output.value, output.len_in(step)))?;
        }
        Ok(ticket)
    }

    /// Drops the values that a segment was the last to read. After this, that segment cannot be run again.
    pub fn release_dead_inputs(&mut self, segment: &Segment) {
        for &value in &segment.dead_inputs {
            self.release(value);
        }
    }

    pub fn release(&mut self, value: Value) {
        if let Some(numbers) = self.live.remove(&value) {
            self.spare_buffers.push(numbers);
        }
    }

    pub fn release_all(&mut self) {
        self.spare_buffers.extend(self.live.drain().map(|(_, numbers)| numbers));
    }
}
