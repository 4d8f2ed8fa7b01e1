//! Where each stage's state lies within a page of the KV cache, or within a sequence's recurrent state.

use crate::{CacheKind, KvCacheId, Plan, State, stage::Stage};
use std::collections::HashMap;

/// One stage's part of every page, or of every state slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheRegion {
    pub kind: CacheKind,
    /// The offset in bytes from the start of the page or slot.
    pub start: usize,
    pub bytes: usize,
}

/// The regions of all stages that a device holds, packed one after another.
#[derive(Clone, Debug, Default)]
pub struct CacheLayout {
    by_stage: Vec<Option<CacheRegion>>,
    /// Each region once, though stages that share a KV cache have the same one.
    distinct: Vec<CacheRegion>,
}

impl CacheLayout {
    /// `region_bytes` gives the size of a state in the back end's own format: for one page, or for one sequence.
    pub fn new(plan: &Plan, stages: &[Stage], region_bytes: impl Fn(&State) -> usize) -> Self {
        let mut layout = Self::default();
        let mut kv_regions: HashMap<KvCacheId, CacheRegion> = HashMap::new();
        for stage in stages {
            let state = plan.state_of(stage).filter(|_| plan.holds(stage.outputs()[0]));
            let region = state.map(|state| {
                let mut append = || layout.append(state.kind(), region_bytes(&state));
                match state {
                    State::KvCache(cache) => *kv_regions.entry(cache.id).or_insert_with(append),
                    State::IndexKeys { .. } | State::ConvHistory { .. } | State::LinearAttention { .. } => append(),
                }
            });
            layout.by_stage.push(region);
        }
        layout
    }

    /// The region of the stage with this index, if it keeps a state on this device.
    pub fn region(&self, stage: usize) -> Option<CacheRegion> {
        self.by_stage[stage]
    }

    /// Every region, once.
    pub fn regions(&self) -> &[CacheRegion] {
        &self.distinct
    }

    /// The size of one page or slot of this kind, which is 0 if the device holds no such state.
    pub fn bytes(&self, kind: CacheKind) -> usize {
        let last = self.distinct.iter().rfind(|region| region.kind == kind);
        last.map_or(0, |region| region.start + region.bytes)
    }

    fn append(&mut self, kind: CacheKind, bytes: usize) -> CacheRegion {
        let region = CacheRegion { kind, start: self.bytes(kind), bytes };
        self.distinct.push(region);
        region
    }
}
