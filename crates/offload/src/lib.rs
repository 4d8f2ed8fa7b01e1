//! Runs a MoE model whose routed experts do not fit its GPU. Internal to lowbeam.
//!
//! The experts lie in the host's memory once, packed for the GPU (`store`), and the GPU keeps the most recent ones in
//! its slots (`cache`). The `executor` runs a step a layer at a time:
//!
//! - With few tokens, it waits for the router. Of the experts that the cache lacks, it copies some to the GPU, while
//!   the CPU computes the others from the same memory (`host`). `sharing` divides them so that both finish together.
//! - With many tokens, every expert is needed. So it copies all of the next layer's while the GPU runs this one.

// Kernels index several register arrays with one counter, which must stay a plain loop to be unrolled.
#![allow(clippy::needless_range_loop)]

mod cache;
mod executor;
mod host;
mod sharing;
mod store;

use executor::{OffloadExecutor, Policy};
use lowbeam_cpu::Cpu;
use lowbeam_gpu::{SlotBackend, SlotMatrix};
use lowbeam_place::Offload;
use lowbeam_plan::{Capacity, Executor, ExpertLayer, Plan, Result, stage::Stage};
use std::sync::Arc;

/// A step with so many rows for each expert streams whole layers, and does not ask which experts it needs.
const STREAMED_ROWS_PER_EXPERT: usize = 64;
/// The same for the conformance cases, whose steps are short.
const CHECKED_STREAMED_ROWS_PER_EXPERT: usize = 4;

/// One GPU, with the CPU that helps it.
#[derive(Clone)]
pub struct Offloader {
    gpu: Arc<dyn SlotBackend>,
    cpu: lowbeam_cpu::Options,
    is_checking: bool,
}

impl Offloader {
    pub fn new(gpu: Arc<dyn SlotBackend>, cpu: lowbeam_cpu::Options) -> Self {
        Self { gpu, cpu, is_checking: false }
    }

    /// Has even tiny models take every path, whatever is fastest: the cache, the link, the CPU and streaming.
    pub fn for_checking(self) -> Self {
        Self { is_checking: true, ..self }
    }

    /// The CPU rounds otherwise than the GPU, and what it gets depends on the cache and on the time that things take.
    fn may_use_cpu(&self) -> bool {
        !self.cpu.deterministic
    }
}

impl Offload for Offloader {
    fn takes(&self, plan: &Plan, stages: &[Stage], layer: &ExpertLayer, has_cache: bool) -> bool {
        let Some(matrices) = SlotMatrix::of_layer(plan, layer, &self.gpu.target()) else { return false };
        // Without the CPU, every miss is copied. That beats a CPU with its own layout only if misses are few and fast.
        let link_is_enough = self.is_checking || (has_cache && self.gpu.has_dma());
        link_is_enough || (self.may_use_cpu() && host::Network::of(plan, stages, layer, &matrices).is_some())
    }

    fn compile(&self, plan: &Plan, capacity: Capacity, has_cache: bool) -> Result<Box<dyn Executor>> {
        let cpu = self.may_use_cpu().then(|| Cpu::new(self.cpu)).transpose()?;
        let policy = Policy {
            has_cache,
            has_dma: self.gpu.has_dma(),
            shares_evenly: self.is_checking,
            streamed_rows_per_expert: match self.is_checking {
                true => CHECKED_STREAMED_ROWS_PER_EXPERT,
                false => STREAMED_ROWS_PER_EXPERT,
            },
        };
        Ok(Box::new(OffloadExecutor::new(self.gpu.compile_with_slots(plan, capacity)?, cpu, policy)?))
    }
}
