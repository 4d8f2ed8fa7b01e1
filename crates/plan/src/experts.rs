//! The routed experts of each MoE layer, which a device that is too small may leave in another memory.

use crate::{Plan, Value, WeightId, stage::Stage};
use std::ops::Range;

/// The matmuls of one layer's routed experts.
#[derive(Clone, Debug)]
pub struct ExpertLayer {
    /// The router's choices.
    pub route: Value,
    /// The stages from the first of those matmuls to the last.
    pub stages: Range<usize>,
    /// A list for each projection, such as the gate, the up and the down. Each has a matrix for every expert.
    pub projections: Vec<Vec<WeightId>>,
}

impl ExpertLayer {
    pub fn expert_count(&self) -> usize {
        self.projections[0].len()
    }

    pub fn weights(&self) -> impl Iterator<Item = WeightId> {
        self.projections.iter().flatten().copied()
    }
}

/// Where the experts that steps have needed were found, if they lie in the host's memory. An expert counts once for
/// each step in which any token chose it.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpertTraffic {
    /// Those that the GPU's expert cache had.
    pub hits: u64,
    /// Those that were copied to the GPU.
    pub fetched: u64,
    /// Those that the CPU computed.
    pub computed: u64,
    /// The speed of copies to the GPU.
    pub link_bytes_per_second: f64,
    /// The speed at which the CPU has lately read experts.
    pub cpu_bytes_per_second: f64,
}

impl Plan {
    /// The MoE layers among a plan's fused stages, in order. Those of an MTP head are left out.
    pub fn expert_layers(&self, stages: &[Stage]) -> Vec<ExpertLayer> {
        let mut layers: Vec<ExpertLayer> = Vec::new();
        for (index, stage) in stages.iter().enumerate() {
            let Stage::Projections(fused) = stage else { continue };
            let Some(route) = fused.route else { continue };
            if self.is_head_route(route) || !self.runs(fused.projections[0].out, false) {
                continue;
            }
            let projections = fused.weight_lists().filter(|list| !list.is_empty()).map(<[WeightId]>::to_vec);
            match layers.last_mut().filter(|layer| layer.route == route) {
                Some(layer) => {
                    layer.stages.end = index + 1;
                    layer.projections.extend(projections);
                }
                None => {
                    layers.push(ExpertLayer { route, stages: index..index + 1, projections: projections.collect() })
                }
            }
        }
        layers
    }
}
