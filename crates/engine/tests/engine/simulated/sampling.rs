//! Makes any executor one that samples tokens itself, as a GPU does. It keeps only what the contract promises: the
//! samples of the last two steps, and the logits of the last.

use lowbeam_engine::{Layout, Sampler};
use lowbeam_plan::{CacheKind, Executor, NO_SAMPLE, Result, SAMPLED, Skill, Step, Ticket, ensure};
use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

/// What a [`SamplingDevice`] has done, and how it is to fail.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingLog {
    pub steps: usize,
    pub rows: usize,
    /// The steps that were submitted before the host knew all of their tokens.
    pub early_steps: usize,
    /// The rows of logits that the host fetched from steps that sampled.
    pub fetched_logits: usize,
    /// The step, counting from 1, whose samples never come.
    pub lost_step: Option<usize>,
}

pub struct SamplingDevice {
    inner: Box<dyn Executor>,
    /// The logits in a row.
    width: usize,
    /// The inner executor's ticket for the last step.
    inner_ticket: Option<Ticket>,
    /// The samples of the last even and the last odd step.
    samples: [Vec<u32>; 2],
    log: Arc<Mutex<SamplingLog>>,
}

impl SamplingDevice {
    pub fn boxed(inner: Box<dyn Executor>, layout: Layout) -> Box<Self> {
        let width = layout.logits;
        Box::new(Self { inner, width, inner_ticket: None, samples: Default::default(), log: Arc::default() })
    }

    pub fn log(&self) -> Arc<Mutex<SamplingLog>> {
        self.log.clone()
    }

    fn steps(&self) -> usize {
        self.log.lock().unwrap().steps
    }

    fn last_logits(&mut self) -> Result<&[f32]> {
        self.inner.wait(self.inner_ticket.expect("a step has been submitted"))
    }

    /// Replaces a reference to a sample of the last step by that token.
    fn resolve(&self, token: u32) -> u32 {
        let Some(output) = token.checked_sub(SAMPLED) else { return token };
        match self.samples[self.steps() % 2][output as usize] {
            NO_SAMPLE => 0,
            sampled => sampled,
        }
    }
}

impl Executor for SamplingDevice {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        assert!(step.samples.is_empty() || step.samples.len() == step.outputs.len());
        let tokens = step.tokens.iter().map(|&token| self.resolve(token)).collect();
        self.inner_ticket = Some(self.inner.submit(&Step { tokens, samples: Vec::new(), ..step.clone() })?);

        let width = self.width;
        let mut samples = Vec::new();
        for (logits, params) in self.last_logits()?.chunks(width).zip(&step.samples) {
            if logits.iter().all(|logit| logit.is_finite()) {
                samples.push(Sampler::default().apply(logits, params, &step.penalized_tokens));
            } else {
                samples.push(NO_SAMPLE);
            }
        }

        let mut log = self.log.lock().unwrap();
        log.steps += 1;
        log.rows += step.tokens.len();
        if step.tokens.iter().any(|&token| token >= SAMPLED) {
            log.early_steps += 1;
        }
        self.samples[log.steps % 2] = samples;
        Ok(Ticket(log.steps as u64))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        let steps = self.steps();
        assert!(ticket.0 == steps as u64 && self.samples[steps % 2].is_empty(), "these logits are not kept");
        self.last_logits()
    }

    fn logits_of(&mut self, outputs: Range<usize>) -> Result<&[f32]> {
        self.log.lock().unwrap().fetched_logits += outputs.len();
        let numbers = outputs.start * self.width..outputs.end * self.width;
        Ok(&self.last_logits()?[numbers])
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        self.inner.set_skill(slot, skill)
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        self.inner.allocate(kind, number)
    }

    fn samples_tokens(&self) -> bool {
        true
    }

    fn wait_for_samples(&mut self, ticket: Ticket) -> Result<&[u32]> {
        let log = self.log.lock().unwrap();
        let step = ticket.0 as usize;
        assert!(step + 2 > log.steps, "these samples are not kept");
        ensure!(log.lost_step != Some(step), "the device is gone");
        Ok(&self.samples[step % 2])
    }
}
