//! What loading puts on a device.

use crate::support::*;
use lowbeam_codec::{Codec, Matrix};
use lowbeam_gpu::kernel::Target;
use lowbeam_gpu::{DeviceMemory, DeviceModel, weight_bytes};
use lowbeam_plan::{Builder, Index, Result, Section, fuse};
use std::collections::BTreeSet;
use std::ops::Range;

/// Gives distinct addresses, and counts the matrices and the bytes that are uploaded.
#[derive(Default)]
struct CountingMemory {
    last_address: u64,
    matrices: usize,
    bytes: usize,
}

impl DeviceMemory for CountingMemory {
    fn zeroed(&mut self, _: usize) -> Result<u64> {
        self.last_address += 256;
        Ok(self.last_address)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        self.bytes += bytes.len();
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

/// The bytes that a matrix takes as both an embedding table and an LM head.
fn uploaded_bytes(matrix: &Matrix, target: &Target) -> Result<usize> {
    let mut builder = Builder::default();
    let weight = builder.weight(matrix.clone());
    let x = builder.embed(weight, Index::Token, 1.0)?;
    let x = builder.gather(x)?;
    let logits = builder.linear(x, weight, None)?;
    let mut memory = CountingMemory::default();
    DeviceModel::load(&builder.finish(logits)?, CAPACITY, target, &mut memory)?;
    Ok(memory.bytes)
}

#[test]
fn a_matrix_takes_at_most_a_tenth_more_than_its_file_and_about_what_is_estimated() {
    // An embedding table of the first two is held as f32. The others' codes are in base 3, and are held in 2 bits.
    const EXCEPTIONS: [Codec; 4] = [Codec::F32, Codec::Blr, Codec::Tq1_0, Codec::Q1t];
    for codec in Codec::every().filter(|codec| !EXCEPTIONS.contains(codec)) {
        // More rows would only make what a matrix has just once count for less.
        // All matrices of one width share a rotation.
        let matrix = random_matrix(codec, 256, 4096).in_stored_basis();
        // A trellis takes an eighth of a bit more for each weight, which at 1.5 bits is a twelfth.
        let max_growth = if codec.name() == "trellis1.5" { 1.11 } else { 1.1 };
        for target in [CUDA, WGSL] {
            let bytes = uploaded_bytes(&matrix, &target).unwrap();
            let growth = bytes as f64 / matrix.stored_bytes() as f64;
            assert!(growth <= max_growth, "{codec} takes {growth:.3} times its file");
            let of_estimate = bytes as f64 / weight_bytes(&matrix) as f64;
            assert!((0.95..=1.02).contains(&of_estimate), "{codec} takes {of_estimate:.3} times its estimate");
        }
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
