//! One device's part of a plan: the stages whose weights and cache it holds, and the memory that it may take.
//!
//! Every device has the whole plan, and so the same values, stages and buffers. A [`Step`](crate::Step) names the
//! stages to run, and the host carries the values that pass between devices.

use crate::{Error, Plan, Remedy, Result, State, Value, WeightId, stage::Stage};
use lowbeam_codec::Matrix;
use std::collections::BTreeSet;

impl Plan {
    /// The same plan, for a device that runs only these of its stages.
    pub fn holding<'a>(&self, stages: impl Iterator<Item = &'a Stage>) -> Plan {
        let mut held_nodes = vec![false; self.nodes.len()];
        for value in stages.flat_map(|stage| self.values_within(stage)) {
            held_nodes[value.0] = true;
        }
        let mut plan = self.clone();
        plan.options.held_nodes = Some(held_nodes.into());
        plan
    }

    /// Caps the bytes that the weights, the activations and the cache take together.
    pub fn with_memory_cap(mut self, bytes: Option<usize>) -> Plan {
        self.options.memory_cap = bytes;
        self
    }

    /// The matrices that this device needs, each once and in order.
    pub fn held_weights(&self) -> impl Iterator<Item = (WeightId, &Matrix)> {
        let ids: BTreeSet<WeightId> = self.held_ops().flat_map(|op| op.weights().iter().copied()).collect();
        ids.into_iter().map(|id| (id, &self.weights[id.0]))
    }

    /// Has the device leave these matrices outside its own memory, and read them whenever a step needs them. A CPU
    /// [leaves them in their mapped file](crate::Backend::can_leave_in_file), and a GPU in the host's memory.
    pub fn with_offloaded_weights(mut self, weights: BTreeSet<WeightId>) -> Plan {
        self.options.offloaded_weights = weights.into();
        self
    }

    /// Has a GPU compile the kernels for every size of step ahead of their use, and not when a step first needs them.
    pub fn with_precompiled_kernels(mut self, wanted: bool) -> Plan {
        self.options.precompiles_kernels = wanted;
        self
    }

    pub fn precompiles_kernels(&self) -> bool {
        self.options.precompiles_kernels
    }

    /// Gives the device so many bytes in which to keep the most recent of its offloaded experts.
    pub fn with_expert_cache(mut self, bytes: usize) -> Plan {
        self.options.expert_cache_bytes = bytes;
        self
    }

    pub fn expert_cache_bytes(&self) -> usize {
        self.options.expert_cache_bytes
    }

    /// Whether this device leaves a matrix outside its own memory.
    pub fn is_offloaded(&self, weight: WeightId) -> bool {
        self.options.offloaded_weights.contains(&weight)
    }

    /// Those of the [held matrices](Self::held_weights) that take this device's memory.
    pub fn resident_weights(&self) -> impl Iterator<Item = (WeightId, &Matrix)> {
        self.held_weights().filter(|&(id, _)| !self.is_offloaded(id))
    }

    /// The bytes that the memory cap still allows once `taken` bytes are in use.
    pub fn memory_left_after(&self, taken: usize) -> Result<usize> {
        let cap = self.options.memory_cap.unwrap_or(usize::MAX);
        cap.checked_sub(taken).ok_or_else(|| {
            let taken_mb = taken.div_ceil(1_000_000);
            let cap_mb = cap.div_ceil(1_000_000);
            Error::new(format!("weights and activations take {taken_mb} MB of a device that is capped at {cap_mb} MB"))
                .with_remedies(&[Remedy::RaiseMemoryCap])
        })
    }

    /// The state that a stage keeps. Fusion puts at most one op with a state in a stage.
    pub fn state_of(&self, stage: &Stage) -> Option<State> {
        self.values_within(stage).into_iter().find_map(|value| self.nodes[value.0].op.state())
    }

    /// The values of all ops that were fused into a stage, its outputs included.
    fn values_within(&self, stage: &Stage) -> Vec<Value> {
        let stage_inputs = stage.inputs();
        let mut unvisited = stage.outputs();
        let mut values = Vec::new();
        while let Some(value) = unvisited.pop() {
            values.push(value);
            let op_inputs = self.nodes[value.0].op.inputs();
            unvisited.extend(op_inputs.into_iter().filter(|input| !stage_inputs.contains(input)));
        }
        values
    }
}
