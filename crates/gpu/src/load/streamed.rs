//! The weights of a prefill device, which need not fit its memory.
//!
//! They stay on the host, packed, and each block of stages is copied to the device in its turn. The copies are
//! double-buffered: the even blocks share one set of regions of device memory, and the odd blocks another.

use super::memory::{DeviceMemory, weight_bytes};
use lowbeam_plan::{Plan, Result, available_memory, ensure};
use std::ops::Range;

/// The packed matrices of one block of stages, each with the address at which its kernels read it.
pub type BlockWeights = Vec<(u64, Vec<u8>)>;

/// Device memory that holds one matrix at a time.
struct Region {
    address: u64,
    bytes: usize,
    /// The last block that has put a matrix here.
    last_block: usize,
}

/// Stands between a model that is loading and the device's memory, and keeps the matrices back.
pub struct StreamedMemory<'a> {
    device: &'a mut dyn DeviceMemory,
    /// The stages of each block.
    blocks: &'a [Range<usize>],
    /// The index of the block that is loading.
    block: usize,
    /// The regions of the even blocks, and those of the odd blocks.
    regions: [Vec<Region>; 2],
    weights: Vec<BlockWeights>,
}

impl<'a> StreamedMemory<'a> {
    pub fn new(device: &'a mut dyn DeviceMemory, plan: &Plan, blocks: &'a [Range<usize>]) -> Result<Self> {
        let bytes: usize = plan.held_weights().map(|(_, matrix)| weight_bytes(matrix)).sum();
        let needed = bytes.div_ceil(1_000_000);
        let free = available_memory().unwrap_or(usize::MAX).div_ceil(1_000_000);
        ensure!(
            needed <= free,
            "its copy of the weights needs {needed} MB of the host's memory, of which {free} are free"
        );
        Ok(Self { device, blocks, block: 0, regions: Default::default(), weights: vec![Vec::new(); blocks.len()] })
    }

    /// The matrices of each block.
    pub fn into_weights(self) -> Vec<BlockWeights> {
        self.weights
    }
}

impl DeviceMemory for StreamedMemory<'_> {
    fn zeroed(&mut self, bytes: usize) -> Result<u64> {
        self.device.zeroed(bytes)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        self.device.upload(bytes)
    }

    /// Takes the smallest region that this block has not yet used and that the matrix fills by more than half, or else
    /// a new one. Layers are mostly alike, so after the first blocks every matrix finds a region of its own size.
    fn upload_matrix(&mut self, bytes: &[u8]) -> Result<u64> {
        let block = self.block;
        let regions = &mut self.regions[block % 2];
        let suitable_sizes = bytes.len()..2 * bytes.len();
        let best = regions
            .iter_mut()
            .filter(|region| region.last_block != block && suitable_sizes.contains(&region.bytes))
            .min_by_key(|region| (region.bytes, region.address));
        let address = match best {
            Some(region) => {
                region.last_block = block;
                region.address
            }
            None => {
                let address = self.device.upload_matrix(bytes)?;
                regions.push(Region { address, bytes: bytes.len(), last_block: block });
                address
            }
        };
        self.weights[block].push((address, bytes.to_vec()));
        Ok(address)
    }

    fn begins_block(&mut self, stage: usize) -> bool {
        let Ok(block) = self.blocks.binary_search_by_key(&stage, |block| block.start) else { return false };
        self.block = block;
        true
    }

    fn bank_bytes(&self) -> Option<usize> {
        self.device.bank_bytes()
    }
}
