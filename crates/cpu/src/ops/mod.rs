//! The fused stages of a plan. Each is a method of [`StageContext`] that runs a few jobs on the thread pool.

mod attention;
mod buffers;
mod conv;
mod delta;
mod projections;
mod rows;
mod streams;

pub use attention::{AttentionWorkspace, index_keys_bytes, kv_cache_bytes};
pub use buffers::{ActivationLayout, ActivationMemory, StepBuffers};
pub use conv::PackedConv;
pub use delta::DeltaMode;
pub use projections::{Lora, ProjectionWorkspace};

use crate::memory::Slabs;
use crate::simd::Lanes;
use crate::threads::Pool;
use crate::weights::Weights;
use lowbeam_plan::{Step, WeightId};
use std::collections::HashMap;

/// One skill's LoRAs, by the matrix that each adapts.
pub type SkillLoras = HashMap<WeightId, Lora>;

/// What every stage runs with.
pub struct StageContext<'a, S> {
    pub simd: S,
    pub pool: &'a mut Pool,
    pub weights: &'a Weights,
    /// The LoRAs in each skill slot.
    pub loras: &'a [SkillLoras],
    /// The step, or those of its spans that run this version of the stage.
    pub step: &'a Step,
    pub buffers: &'a StepBuffers<'a>,
}

/// One layer's part of every page of the KV cache, or of every sequence's recurrent state.
#[derive(Clone, Copy)]
pub struct LayerCache<'a> {
    pub slabs: &'a Slabs,
    /// Where the layer's part begins in each slab.
    pub start_byte: usize,
}

impl<'a> LayerCache<'a> {
    /// `len` vectors of the layer's recurrent state in a sequence slot, from vector `start` on.
    ///
    /// # Safety
    /// No other task may use those vectors of that slot.
    #[inline(always)]
    unsafe fn state(self, slot: u32, start: usize, len: usize) -> &'a mut [Lanes] {
        // SAFETY: the caller has these vectors to itself.
        unsafe { self.slabs.share(slot).slice_mut(self.start_byte / size_of::<Lanes>() + start, len) }
    }
}
