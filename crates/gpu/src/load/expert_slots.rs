//! The device's side of experts that lie in the host's memory: *slots* that each hold any one expert, and the tables
//! through which the kernels find an expert's slot.
//!
//! The kernels do not know of this. Whoever runs a step must see to it that the experts which it chooses are in slots,
//! and in the tables. The handle of any other expert still points to some slot, so it gives wrong rows but no fault.

use super::memory::{DeviceMemory, bank_of};
use super::model::DeviceModel;
use super::passes::{Pass, Variant, load_passes};
use super::queue::DeviceCopy;
use super::weights::{DeviceMatrix, UploadedWeights, Uploader};
use crate::kernel::Target;
use crate::kernel::pack::Sections;
use lowbeam_plan::stage::{FusedProjections, Stage};
use lowbeam_plan::{Capacity, Error, Executor, ExpertLayer, Plan, Remedy, Result, WeightId, ensure};
use std::collections::BTreeSet;
use std::sync::Arc;

/// A matrix's address leaves its low byte to the handle.
const ALIGNMENT: usize = 256;
/// The most bytes of slots that are allocated in one piece.
const MAX_RUN_BYTES: usize = 1 << 30;

/// Memory of the host that nothing changes any more.
pub type HostBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// A GPU that can run a plan whose [offloaded weights](Plan::with_offloaded_weights) are experts.
pub trait SlotBackend: Send + Sync {
    fn target(&self) -> Target;

    /// Whether the GPU reads pinned memory by itself, while the host does other work.
    fn has_dma(&self) -> bool;

    /// Loads all but the offloaded experts, and allocates [their cache](Plan::expert_cache_bytes).
    fn compile_with_slots(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn SlotExecutor>>;
}

/// An executor whose [`ExpertSlots`] the caller fills.
pub trait SlotExecutor: Executor {
    fn model(&self) -> &DeviceModel;

    /// Pins memory for as long as the executor lives, which speeds up copies from it. The system may refuse that.
    fn pin(&mut self, memory: HostBytes) -> Result<()>;

    /// Queues a copy to the device. It runs after the steps that have been submitted, and before any later ones.
    fn upload(&mut self, address: u64, bytes: &[u8]) -> Result<()>;

    /// Copies to the device while the submitted steps still run, so those must read none of these addresses. All later
    /// steps and copies come after both.
    fn upload_beside(&mut self, copies: &[DeviceCopy]) -> Result<()>;

    /// Waits for the submitted steps and the queued copies.
    fn synchronize(&mut self) -> Result<()>;
}

#[derive(Clone, Default)]
pub struct ExpertSlots {
    /// The layers whose experts are offloaded, in order.
    pub layers: Vec<OffloadedLayer>,
    /// There is one for each size of expert.
    pub pools: Vec<SlotPool>,
}

/// Slots of one size. They are enough for all experts of any one layer that uses them.
#[derive(Clone)]
pub struct SlotPool {
    pub slot_bytes: usize,
    pub addresses: Vec<u64>,
}

#[derive(Clone)]
pub struct OffloadedLayer {
    pub experts: ExpertLayer,
    /// The index of its pool.
    pub pool: usize,
    /// How each of its projections lies in a slot.
    pub matrices: Vec<SlotMatrix>,
    /// The address of its [table of handles](Self::handles).
    pub table: u64,
}

#[derive(Clone, Copy)]
pub struct SlotMatrix {
    pub sections: Sections,
    /// Where it begins in its slot.
    pub offset: usize,
    /// The index of its layout in its pass, which is the low byte of a handle.
    layout_index: usize,
}

impl SlotMatrix {
    /// Those of a layer's projections. It is `None` unless all its experts are packed alike, whatever their weights.
    pub fn of_layer(plan: &Plan, layer: &ExpertLayer, target: &Target) -> Option<Vec<Self>> {
        let mut matrices = Vec::new();
        let mut offset = 0;
        for weights in &layer.projections {
            let first = &plan.weights()[weights[0].0];
            let has_one_codec = weights.iter().all(|id| plan.weights()[id.0].codec() == first.codec());
            let sections = Sections::of(first, target).ok()?.filter(|_| has_one_codec)?;
            let matrix = Self { sections, offset, layout_index: 0 };
            offset = matrix.end();
            matrices.push(matrix);
        }
        Some(matrices)
    }

    /// Where the next matrix of its slot begins.
    fn end(&self) -> usize {
        (self.offset + self.sections.bytes()).next_multiple_of(ALIGNMENT)
    }
}

impl OffloadedLayer {
    /// The bytes of one expert, in a slot and on the host alike.
    pub fn expert_bytes(&self) -> usize {
        self.matrices.last().map_or(0, SlotMatrix::end)
    }

    /// The matrix of the projection that has these weights.
    pub fn matrix_of(&self, weights: &[WeightId]) -> &SlotMatrix {
        &self.matrices[self.projection_of(weights)]
    }

    /// Its table, as `[projection][expert]`, given the address of each expert's slot.
    pub fn handles(&self, slot_of: impl Fn(usize) -> u64) -> Vec<u64> {
        let mut handles = Vec::new();
        for matrix in &self.matrices {
            let within_slot = (matrix.offset + matrix.layout_index) as u64;
            handles.extend((0..self.experts.expert_count()).map(|expert| slot_of(expert) + within_slot));
        }
        handles
    }

    fn projection_of(&self, weights: &[WeightId]) -> usize {
        let found = self.experts.projections.iter().position(|projection| projection == weights);
        found.expect("the weights are those of one of the layer's stages")
    }

    /// Makes the passes of one of its stages. They read its table, and any bank that has a slot of its pool.
    fn load_passes(&mut self, uploader: &mut Uploader, fused: &FusedProjections, pool: &SlotPool) -> Result<Vec<Pass>> {
        let lists: Vec<&[WeightId]> = fused.weight_lists().collect();
        let mut in_first_slot = UploadedWeights::default();
        for &weights in lists.iter().filter(|weights| !weights.is_empty()) {
            ensure!(
                uploader.row_pieces(weights[0], size_of::<half::f16>()).len() == 1,
                [Remedy::UseCpu],
                "{} is too large for this GPU's expert cache",
                uploader.plan.weights()[weights[0].0].name()
            );
            let SlotMatrix { sections: Sections { layout, rows, cols }, offset, .. } = *self.matrix_of(weights);
            let matrix = DeviceMatrix { address: pool.addresses[0] + offset as u64, layout, rows, cols };
            weights.iter().for_each(|&id| in_first_slot.assume_uploaded(id, matrix));
        }
        // Nothing else may take those for the experts' own addresses, as a skill's stages would.
        let Uploader { plan, target, .. } = *uploader;
        let mut passes =
            load_passes(&mut Uploader { plan, target, memory: uploader.memory, uploaded: in_first_slot }, fused)?;

        let has_banks = uploader.memory.bank_bytes().is_some();
        let banks: BTreeSet<usize> =
            pool.addresses.iter().map(|&slot| if has_banks { bank_of(slot) } else { 0 }).collect();
        for part in passes.iter_mut().flat_map(|pass| &mut pass.parts) {
            let variant = part.variants[0];
            part.variants = banks.iter().map(|&bank| Variant { banks: [bank; 2], ..variant }).collect();
            let first_list = part.epilogue.lora_side.expect("only blr has parts without a weight list");
            for side in 0..1 + usize::from(variant.paired) {
                let projection = self.projection_of(lists[first_list + side]);
                self.matrices[projection].layout_index = variant.layout;
                part.matrices[side] = self.table + (size_of::<u64>() * projection * self.experts.expert_count()) as u64;
            }
        }
        Ok(passes)
    }
}

impl ExpertSlots {
    /// Allocates the slots and the tables, and leaves the passes of the offloaded stages with the uploader.
    pub(super) fn load(uploader: &mut Uploader, stages: &[Stage]) -> Result<Self> {
        let plan = uploader.plan;
        let mut slots = Self::default();
        for experts in plan.expert_layers(stages) {
            if experts.weights().all(|id| plan.is_offloaded(id)) {
                slots.add_layer(uploader, experts)?;
            }
        }
        let counts = slots.slot_counts(plan.expert_cache_bytes());
        for (pool, count) in slots.pools.iter_mut().zip(counts) {
            pool.allocate(uploader.memory, count)?;
        }
        for layer in &mut slots.layers {
            for stage in &stages[layer.experts.stages.clone()] {
                if let Stage::Projections(fused) = stage
                    && fused.route == Some(layer.experts.route)
                {
                    let passes = layer.load_passes(uploader, fused, &slots.pools[layer.pool])?;
                    uploader.uploaded.offloaded_passes.push((fused.projections.clone(), passes));
                }
            }
        }
        Ok(slots)
    }

    fn add_layer(&mut self, uploader: &mut Uploader, experts: ExpertLayer) -> Result<()> {
        let matrices = SlotMatrix::of_layer(uploader.plan, &experts, uploader.target);
        let matrices = matrices.ok_or_else(|| Error::new("experts that differ in size cannot share a cache"))?;
        let table = uploader.memory.zeroed(size_of::<u64>() * experts.weights().count())?;
        let mut layer = OffloadedLayer { experts, pool: self.pools.len(), matrices, table };
        let slot_bytes = layer.expert_bytes();
        match self.pools.iter().position(|pool| pool.slot_bytes == slot_bytes) {
            Some(pool) => layer.pool = pool,
            None => self.pools.push(SlotPool { slot_bytes, addresses: Vec::new() }),
        }
        self.layers.push(layer);
        Ok(())
    }

    /// Each pool gets the slots of one layer, and from the bytes that remain, the same share of its other experts.
    fn slot_counts(&self, cache_bytes: usize) -> Vec<usize> {
        let mut least = vec![0; self.pools.len()];
        let mut most = vec![0; self.pools.len()];
        for layer in &self.layers {
            least[layer.pool] = layer.experts.expert_count().max(least[layer.pool]);
            most[layer.pool] += layer.experts.expert_count();
        }
        let bytes = |counts: &[usize]| -> usize {
            self.pools.iter().zip(counts).map(|(pool, count)| pool.slot_bytes * count).sum()
        };
        let spare_bytes = cache_bytes.min(bytes(&most)).saturating_sub(bytes(&least));
        let share = spare_bytes as f64 / (bytes(&most) - bytes(&least)).max(1) as f64;
        least.iter().zip(&most).map(|(least, most)| least + (share * (most - least) as f64) as usize).collect()
    }
}

impl SlotPool {
    fn allocate(&mut self, memory: &mut dyn DeviceMemory, count: usize) -> Result<()> {
        let run_bytes = memory.bank_bytes().unwrap_or(usize::MAX).min(MAX_RUN_BYTES);
        let slots_per_run = (run_bytes / self.slot_bytes).max(1);
        while self.addresses.len() < count {
            let run = slots_per_run.min(count - self.addresses.len());
            let start = memory.reserve_matrix(run * self.slot_bytes)?;
            self.addresses.extend((0..run).map(|slot| start + (slot * self.slot_bytes) as u64));
        }
        Ok(())
    }
}
