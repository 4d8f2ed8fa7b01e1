//! Device memory: one arena for all that a model loads, and pools that grow with the cache.

use crate::driver::{Allocation, Stream};
use lowbeam_gpu::{DeviceMemory, SMALLER_MODEL};
use lowbeam_plan::Remedy;
use lowbeam_plan::Result;

/// Small things share blocks of this size; the driver would round each up to 2 MiB.
pub const BLOCK_BYTES: usize = 64 << 20;
pub const GRAIN_BYTES: usize = 2 << 20;

pub struct Arena<'a> {
    stream: &'a Stream,
    /// The size of its shared blocks.
    block_bytes: usize,
    pub blocks: Vec<Allocation>,
    /// The rest of the last shared block.
    free: std::ops::Range<u64>,
    /// Of all its blocks.
    pub bytes: usize,
}

impl<'a> Arena<'a> {
    pub fn new(stream: &'a Stream, block_bytes: usize) -> Self {
        Self { stream, block_bytes, blocks: Vec::new(), free: 0..0, bytes: 0 }
    }
}

impl DeviceMemory for Arena<'_> {
    fn zeroed(&mut self, bytes: usize) -> Result<u64> {
        let size = bytes.max(1).next_multiple_of(256);
        if size as u64 > self.free.end - self.free.start {
            let shared = size <= self.block_bytes / 16;
            let bytes = if shared { self.block_bytes } else { size };
            let block = self.stream.allocate(bytes, "the next part of the model", SMALLER_MODEL)?;
            self.bytes += bytes.next_multiple_of(GRAIN_BYTES);
            let address = block.address();
            self.blocks.push(block);
            if !shared {
                return Ok(address);
            }
            self.free = address..address + self.block_bytes as u64;
        }
        self.free.start += size as u64;
        Ok(self.free.start - size as u64)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        let address = self.zeroed(bytes.len())?;
        self.stream.upload(address, bytes).map(|()| address)
    }
}

/// Numbered pieces of one size, each given memory when first named: cache pages, or recurrent states.
pub struct Slabs {
    pub bytes: usize,
    addresses: Vec<u64>,
    spare: Vec<u64>,
    blocks: Vec<Allocation>,
}

impl Slabs {
    pub fn new(bytes: usize) -> Self {
        Self { bytes: bytes.next_multiple_of(256), addresses: Vec::new(), spare: Vec::new(), blocks: Vec::new() }
    }

    /// Several come at a time, so that decoding seldom stops to allocate.
    fn each_block(&self) -> usize {
        (BLOCK_BYTES / self.bytes.max(1)).clamp(1, 64)
    }

    /// The bytes of one piece, with its share of what the driver adds to a block.
    pub fn cost(&self) -> usize {
        let block = self.each_block() * self.bytes;
        let rounded = if block < GRAIN_BYTES { block.next_power_of_two() } else { block.next_multiple_of(GRAIN_BYTES) };
        if self.bytes == 0 { 0 } else { rounded.div_ceil(self.each_block()) }
    }

    pub fn address(&mut self, number: u32, stream: &Stream) -> Result<u64> {
        let number = number as usize;
        self.addresses.resize(self.addresses.len().max(number + 1), 0);
        if self.addresses[number] == 0 {
            if self.spare.is_empty() {
                let count = self.each_block();
                let remedy = &[Remedy::SmallerContext, Remedy::FewerSequences, Remedy::SmallerModel];
                let block = stream.allocate(count * self.bytes, "more of the cache", remedy)?;
                self.spare.extend((0..count).rev().map(|i| block.address() + (i * self.bytes) as u64));
                self.blocks.push(block);
            }
            self.addresses[number] = self.spare.pop().unwrap_or_default();
        }
        Ok(self.addresses[number])
    }
}
