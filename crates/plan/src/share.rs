//! One device's share of a plan: the stages whose weights and cache it holds, and the memory that it may take.
//!
//! Every device has the whole plan, and so the same values, stages and buffers. A [`Step`](crate::Step) names the stages
//! to run, and the host carries the values that pass between devices.

use crate::{Error, Plan, Result, Value, WeightId, stage::Stage};
use lowbeam_codec::Matrix;
use std::{collections::BTreeSet, sync::Arc};

#[derive(Clone, Debug, Default)]
pub(crate) struct Share {
    /// By node; by default, all.
    held: Option<Arc<[bool]>>,
    bytes: Option<usize>,
}

impl Plan {
    /// The same plan, for a device that runs only these of its stages.
    pub fn holding<'a>(&self, stages: impl Iterator<Item = &'a Stage>) -> Plan {
        let mut held = vec![false; self.nodes.len()];
        for stage in stages {
            let (inputs, mut open) = (stage.inputs(), stage.outputs());
            while let Some(value) = open.pop() {
                held[value.0] = true;
                open.extend(self.nodes[value.0].op.inputs().into_iter().filter(|input| !inputs.contains(input)));
            }
        }
        Plan { share: Share { held: Some(held.into()), ..self.share }, ..self.clone() }
    }

    /// Caps what the weights, the activations and the cache take together.
    pub fn within(mut self, bytes: Option<usize>) -> Plan {
        self.share.bytes = bytes;
        self
    }

    pub fn holds(&self, value: Value) -> bool {
        self.share.held.as_ref().is_none_or(|held| held[value.0])
    }

    /// Each once, in order.
    pub fn held_weights(&self) -> impl Iterator<Item = (WeightId, &Matrix)> {
        let ids: BTreeSet<WeightId> = self.ops().flat_map(|op| op.weights().iter().copied()).collect();
        ids.into_iter().map(|id| (id, &self.weights[id.0]))
    }

    /// What the cap leaves of itself, once so many bytes are taken.
    pub fn left_after(&self, taken: usize) -> Result<usize> {
        let cap = self.share.bytes.unwrap_or(usize::MAX);
        cap.checked_sub(taken).ok_or_else(|| {
            let [taken, cap] = [taken, cap].map(|bytes| bytes.div_ceil(1_000_000));
            Error(format!(
                "weights and activations take {taken} MB of a device that is capped at {cap} MB: raise --max-memory"
            ))
        })
    }
}
