//! What loading puts on a device.

use crate::support::*;
use lowbeam_gpu::{DeviceMemory, DeviceModel};
use lowbeam_plan::{Result, Section, fuse};
use std::collections::BTreeSet;
use std::ops::Range;

/// Gives distinct addresses, and counts the matrices.
#[derive(Default)]
struct CountingMemory {
    last_address: u64,
    matrices: usize,
}

impl DeviceMemory for CountingMemory {
    fn zeroed(&mut self, _: usize) -> Result<u64> {
        self.last_address += 256;
        Ok(self.last_address)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        self.zeroed(bytes.len())
    }

    fn upload_matrix(&mut self, bytes: &[u8]) -> Result<u64> {
        self.matrices += 1;
        self.upload(bytes)
    }
}

/// A tied LM head shares the embedding's matrix, and an MTP head shares both.
#[test]
fn each_matrix_is_uploaded_once() {
    for family in lowbeam_models::TINY_FAMILIES {
        let plan = tiny(family);
        let mut memory = CountingMemory::default();
        DeviceModel::load(&plan, CAPACITY, &CUDA, &mut memory).unwrap();
        assert_eq!(memory.matrices, plan.weights().len(), "{family}");
    }
}

/// One block's weights are copied while the block before it runs, so those two must not share memory.
#[test]
fn the_streamed_blocks_of_a_prefill_device_take_two_sets_of_regions_in_turn() {
    let plan = tiny("gemma3");
    let stages = fuse(&plan);
    let is_in = |stage: usize, layer: usize| plan.section(stages[stage].outputs()[0]) == Section::Layer(layer);
    let stages_of = |layer: usize| -> Range<usize> {
        let indices: Vec<usize> = (0..stages.len()).filter(|&stage| is_in(stage, layer)).collect();
        indices[0]..indices[indices.len() - 1] + 1
    };
    let blocks = [0, 1, 2].map(stages_of);
    let layers = plan.holding(stages[blocks[0].start..blocks[2].end].iter());

    let mut memory = CountingMemory::default();
    let (_, weights) = DeviceModel::load_staged(&layers, CAPACITY, &CUDA, &mut memory, Some(&blocks)).unwrap();
    let addresses = |block: usize| weights[block].iter().map(|(address, _)| *address).collect::<BTreeSet<u64>>();
    let layer_matrices = 7;
    assert_eq!(addresses(0).len(), layer_matrices);
    assert!(addresses(1).is_disjoint(&addresses(0)));
    assert_eq!(addresses(2), addresses(0));
    assert_eq!(memory.matrices, 2 * layer_matrices);
}
