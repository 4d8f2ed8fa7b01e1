//! Runs one step of a drafter, which always proposes its likeliest token.

use crate::{Sampler, Sampling, row};
use lowbeam_plan::{Executor, Result, Step};

/// Runs a step whose rows of logits are `width` long, and returns the likeliest token of each output. A device that
/// samples may return `NO_SAMPLE`, which lies outside every vocabulary.
pub(super) fn run_greedily(device: &mut dyn Executor, step: &mut Step, width: usize) -> Result<Vec<u32>> {
    if device.samples_tokens() {
        let greedy = Sampling::default();
        let params = Sampler::default().describe(&greedy, (&[], &[]), 0, width, &mut step.penalized_tokens);
        step.samples = vec![params; step.outputs.len()];
    }
    let ticket = device.submit(step)?;
    if step.outputs.is_empty() {
        Ok(Vec::new())
    } else if device.samples_tokens() {
        Ok(device.wait_for_samples(ticket)?.to_vec())
    } else {
        Ok(device.wait(ticket)?.chunks(width).map(|logits| row::argmax(logits) as u32).collect())
    }
}
