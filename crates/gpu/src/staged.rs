//! The weights of a device that assists with prefill. They stay on the host, packed, and each block of stages is copied in
//! its turn into one of two sets of regions: the even blocks share one, and the odd blocks the other.

use crate::DeviceMemory;
use lowbeam_plan::{Plan, Result, available_memory, ensure};
use std::ops::Range;

/// A block's matrices, each with the address that its kernels read it at.
pub type BlockWeights = Vec<(u64, Vec<u8>)>;

/// Stands between a model that is loading and the device's memory.
pub struct Staged<'a> {
    device: &'a mut dyn DeviceMemory,
    blocks: &'a [Range<usize>],
    block: usize,
    /// The size and the address of each region of the two sets, and the last block that took it.
    regions: [Vec<(usize, u64, usize)>; 2],
    pub images: Vec<BlockWeights>,
}

impl<'a> Staged<'a> {
    pub fn new(device: &'a mut dyn DeviceMemory, plan: &Plan, blocks: &'a [Range<usize>]) -> Result<Self> {
        let bytes: usize = plan.held_weights().map(|(_, matrix)| crate::weight_bytes(matrix)).sum();
        let [needed, free] = [bytes, available_memory().unwrap_or(usize::MAX)].map(|bytes| bytes.div_ceil(1_000_000));
        ensure!(
            needed <= free,
            "its copy of the weights needs {needed} MB of the host's memory, of which {free} are free"
        );
        Ok(Self {
            device,
            blocks,
            block: 0,
            regions: Default::default(),
            images: vec![BlockWeights::new(); blocks.len()],
        })
    }
}

impl DeviceMemory for Staged<'_> {
    fn zeroed(&mut self, bytes: usize) -> Result<u64> {
        self.device.zeroed(bytes)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        self.device.upload(bytes)
    }

    fn bank_bytes(&self) -> Option<usize> {
        self.device.bank_bytes()
    }

    fn begins_block(&mut self, stage: usize) -> bool {
        let found = self.blocks.binary_search_by_key(&stage, |block| block.start);
        self.block = found.unwrap_or(self.block);
        found.is_ok()
    }

    /// Layers are mostly alike, so after the first blocks every matrix finds a region of its own size.
    fn upload_matrix(&mut self, bytes: &[u8]) -> Result<u64> {
        let (block, regions) = (self.block, &mut self.regions[self.block % 2]);
        let suits = |(size, _, taker): &&mut (usize, u64, usize)| {
            *taker != block && (bytes.len()..2 * bytes.len()).contains(size)
        };
        let address = match regions.iter_mut().filter(suits).min() {
            Some((_, address, taker)) => {
                *taker = block;
                *address
            }
            None => self.device.upload_matrix(bytes).inspect(|&address| regions.push((bytes.len(), address, block)))?,
        };
        self.images[block].push((address, bytes.to_vec()));
        Ok(address)
    }
}
