//! The one copy of the offloaded experts, in the host's memory and in the GPU's layout.

use lowbeam_cpu::Region;
use lowbeam_gpu::kernel::pack::Packer;
use lowbeam_gpu::{OffloadedLayer, SMALLER_MODEL};
use lowbeam_plan::{Plan, Result, check_host_memory};
use rayon::prelude::*;
use std::sync::Arc;

/// The experts of one layer, each as it would lie in a slot.
pub struct PackedExperts {
    pub memory: Arc<Region>,
    expert_bytes: usize,
}

impl PackedExperts {
    /// Reads and packs them on all cores.
    pub fn new(plan: &Plan, layer: &OffloadedLayer) -> Result<Self> {
        let expert_bytes = layer.expert_bytes();
        let bytes = expert_bytes * layer.experts.expert_count();
        check_host_memory(bytes, "the experts that the GPU has no room for", SMALLER_MODEL)?;
        let mut memory = Region::new(bytes)?;
        memory.get_mut(0..bytes).par_chunks_mut(expert_bytes).enumerate().try_for_each(
            |(expert, out)| -> Result<()> {
                for (weights, matrix) in layer.experts.projections.iter().zip(&layer.matrices) {
                    let id = weights[expert];
                    let opened = plan.weights()[id.0].in_stored_basis().open()?;
                    Packer::new(&opened, &matrix.sections)
                        .pack_into(&mut out[matrix.offset..][..matrix.sections.bytes()]);
                    plan.report_loaded(id);
                }
                Ok(())
            },
        )?;
        Ok(Self { memory: Arc::new(memory), expert_bytes })
    }

    pub fn expert(&self, expert: usize) -> &[u8] {
        self.memory.get(expert * self.expert_bytes..(expert + 1) * self.expert_bytes)
    }
}
