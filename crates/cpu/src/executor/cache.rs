//! The memory of an executor's KV cache and recurrent states.

use crate::memory::Slabs;
use crate::ops::{LayerCache, index_keys_bytes, kv_cache_bytes};
use crate::process::PerProcess;
use crate::simd::{LANES, Lanes};
use lowbeam_plan::stage::Stage;
use lowbeam_plan::{CacheKind, CacheLayout, HostBudget, PAGE_TOKENS, Plan, Remedy, Result, State, Step};

/// All executors of a process draw on the same host memory, so they share one budget.
static HOST_BUDGET: PerProcess<HostBudget> = PerProcess::new();

/// The pages and sequence slots. Each has its part for every layer, and gets its memory when it is first needed.
pub struct CacheStore {
    layout: CacheLayout,
    /// These are indexed by [`CacheKind`].
    slabs: [Slabs; 3],
    has_full_attention: bool,
    window: Option<usize>,
    is_recurrent: bool,
}

impl CacheStore {
    pub fn new(plan: &Plan, stages: &[Stage]) -> Self {
        let layout = CacheLayout::new(plan, stages, |state| state_bytes(plan, state));
        Self {
            slabs: CacheKind::ALL.map(|kind| Slabs::new(layout.bytes(kind))),
            layout,
            has_full_attention: plan.has_full_attention(),
            window: plan.window(),
            is_recurrent: plan.is_recurrent(),
        }
    }

    /// The bytes of one page or slot.
    pub fn bytes(&self, kind: CacheKind) -> usize {
        self.slabs[kind as usize].slab_bytes
    }

    /// The part that belongs to the stage with this index, which must keep a state.
    pub fn layer(&self, stage: usize) -> LayerCache<'_> {
        let region = self.layout.region(stage).expect("the layout has a region for each held stage with a state");
        LayerCache { slabs: &self.slabs[region.kind as usize], start_byte: region.start }
    }

    /// Gives memory to a page or a slot, unless that would get the process killed.
    pub fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        if kind == CacheKind::Slot && !self.is_recurrent {
            return Ok(());
        }
        let slabs = &mut self.slabs[kind as usize];
        // The lock is held until the memory has been touched, so that any other executor's check counts it as used.
        let mut budget = HOST_BUDGET.lock();
        budget.take(slabs.slab_bytes, "more of the KV cache", &[Remedy::SmallerContext])?;
        slabs.allocate(number)
    }

    /// Allocates the pages and slots that a checked step is the first to name, and does its state copies.
    pub fn prepare(&mut self, step: &Step) -> Result<()> {
        if self.has_full_attention {
            self.allocate_visible_pages(step, None)?;
        }
        if self.window.is_some() {
            self.allocate_visible_pages(step, self.window)?;
        }
        if self.is_recurrent {
            self.prepare_states(step)?;
        }
        Ok(())
    }

    /// Allocates the pages that the step reads in layers with this sliding window, or with none.
    fn allocate_visible_pages(&mut self, step: &Step, window: Option<usize>) -> Result<()> {
        let kind = if window.is_some() { CacheKind::WindowPage } else { CacheKind::Page };
        for span in &step.spans {
            let first_visible = window.map_or(0, |window| (span.position + 1).saturating_sub(window));
            let block_table = step.block_table(span, window.is_some());
            for &page in &block_table[first_visible / PAGE_TOKENS..span.end().div_ceil(PAGE_TOKENS)] {
                self.slabs[kind as usize].allocate(page)?;
            }
        }
        Ok(())
    }

    fn prepare_states(&mut self, step: &Step) -> Result<()> {
        let states = &mut self.slabs[CacheKind::Slot as usize];
        for &(from, to) in &step.state_copies {
            states.allocate(from)?;
            states.allocate(to)?;
        }
        for span in &step.spans {
            for &slot in step.saved_states(span) {
                states.allocate(slot)?;
            }
            states.allocate(span.slot)?;
        }
        // Copies cannot be repeated, so they come after everything that can fail.
        for &(from, to) in &step.state_copies {
            states.copy(from, to);
        }
        Ok(())
    }
}

/// The bytes that a state takes in one page, or in one sequence's slot.
fn state_bytes(plan: &Plan, state: &State) -> usize {
    match *state {
        State::KvCache(cache) => kv_cache_bytes(plan, &cache),
        State::IndexKeys { head_dim, sparsity } => index_keys_bytes(head_dim, sparsity),
        State::ConvHistory { channels, positions } => channels.div_ceil(LANES) * positions * size_of::<Lanes>(),
        State::LinearAttention { heads, key_dim, value_dim } => {
            heads * value_dim.div_ceil(LANES) * key_dim * size_of::<Lanes>()
        }
    }
}
