//! Allocators of device memory: an arena for all that a model loads, and pools that grow with the KV cache.

use crate::driver::{Allocation, MemoryUsage, StagingMemory, Stream};
use lowbeam_gpu::{DeviceMemory, SMALLER_MODEL, UnpackedMatrix, UploadQueue};
use lowbeam_plan::{Plan, Remedy, Result};
use std::ops::Range;

/// The driver rounds each allocation up to a multiple of this.
pub const GRANULE_BYTES: usize = 2 << 20;
/// Small allocations therefore share blocks of this size.
pub const BLOCK_BYTES: usize = 64 << 20;
/// All addresses are aligned to this, which leaves the low byte of a matrix's handle free.
const ALIGNMENT: usize = 256;
/// What the CUDA graphs and kernels of all buckets may come to, with a larger buffer for the batch metadata.
const GRAPH_AND_KERNEL_BYTES: usize = 512 << 20;

/// The remedies if a step finds too little memory.
pub const SMALLER_STEP: &[Remedy] = &[Remedy::SmallerPrefillBatch, Remedy::FewerSequences];
const SMALLER_CACHE: &[Remedy] = &[Remedy::SmallerContext, Remedy::FewerSequences, Remedy::SmallerModel];

/// The bytes to leave free for later graphs and kernels, and for other programs that use the card.
pub fn headroom(usage: MemoryUsage) -> usize {
    GRAPH_AND_KERNEL_BYTES + usage.total / 50
}

/// A bump allocator for things that are all freed together, by dropping what [`finish`](Self::finish) returns.
pub struct Arena<'a> {
    stream: &'a Stream,
    /// The size of its shared blocks.
    block_bytes: usize,
    /// The addresses that are left in the last shared block.
    free: Range<u64>,
    queue: UploadQueue,
    allocations: Vec<Allocation>,
    /// What those take of the device's memory.
    pub used_bytes: usize,
}

impl<'a> Arena<'a> {
    pub fn new(stream: &'a Stream, block_bytes: usize) -> Self {
        Self { stream, block_bytes, free: 0..0, queue: UploadQueue::default(), allocations: Vec::new(), used_bytes: 0 }
    }

    /// Uploads the queued matrices, which are those of `plan`, and waits until all is on the device.
    pub fn finish(self, plan: &Plan) -> Result<Vec<Allocation>> {
        let stream = self.stream;
        self.queue.run(plan, |bytes| StagingMemory::new(stream.device(), bytes), |copies| stream.upload_all(copies))?;
        stream.synchronize()?;
        Ok(self.allocations)
    }

    fn allocate(&mut self, bytes: usize) -> Result<u64> {
        let allocation = self.stream.allocate(bytes, "the next part of the model", SMALLER_MODEL)?;
        let address = allocation.address();
        self.used_bytes += bytes.next_multiple_of(GRANULE_BYTES);
        self.allocations.push(allocation);
        Ok(address)
    }
}

impl DeviceMemory for Arena<'_> {
    fn zeroed(&mut self, bytes: usize) -> Result<u64> {
        let size = bytes.max(1).next_multiple_of(ALIGNMENT);
        if size as u64 > self.free.end - self.free.start {
            // Only a small thing starts a new block, so at most a sixteenth of the last one is wasted.
            if size > self.block_bytes / 16 {
                return self.allocate(size);
            }
            let block = self.allocate(self.block_bytes)?;
            self.free = block..block + self.block_bytes as u64;
        }
        let address = self.free.start;
        self.free.start += size as u64;
        Ok(address)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        let address = self.zeroed(bytes.len())?;
        self.stream.upload(address, bytes)?;
        Ok(address)
    }

    fn queue_matrix(&mut self, matrix: UnpackedMatrix) -> Result<Option<u64>> {
        let address = self.zeroed(matrix.sections.bytes())?;
        self.queue.push(address, matrix);
        Ok(Some(address))
    }
}

/// Numbered items of one size, each of which gets its memory when it is first named: the pages of the KV cache, or the
/// slots of recurrent state.
pub struct Pool {
    /// It is 0 if the model has no such items.
    pub item_bytes: usize,
    /// The address of each item, or 0 if it has none yet.
    addresses: Vec<u64>,
    /// The addresses that are allocated but belong to no item yet, with the lowest last.
    spare: Vec<u64>,
    blocks: Vec<Allocation>,
}

impl Pool {
    pub fn new(item_bytes: usize) -> Self {
        let item_bytes = item_bytes.next_multiple_of(ALIGNMENT);
        Self { item_bytes, addresses: Vec::new(), spare: Vec::new(), blocks: Vec::new() }
    }

    /// Several items are allocated at a time, so that decoding seldom stops for that.
    fn items_per_block(&self) -> usize {
        (BLOCK_BYTES / self.item_bytes.max(1)).clamp(1, 64)
    }

    /// The bytes of one item, with its share of what the driver adds to a block.
    pub fn item_cost(&self) -> usize {
        let block_cost = match self.items_per_block() * self.item_bytes {
            0 => 0,
            bytes if bytes < GRANULE_BYTES => bytes.next_power_of_two(),
            bytes => bytes.next_multiple_of(GRANULE_BYTES),
        };
        block_cost.div_ceil(self.items_per_block())
    }

    /// Returns an item's address, and allocates it if it has none.
    pub fn address(&mut self, number: u32, stream: &Stream) -> Result<u64> {
        let index = number as usize;
        if index >= self.addresses.len() {
            self.addresses.resize(index + 1, 0);
        }
        if self.addresses[index] == 0 {
            self.addresses[index] = self.take_spare(stream)?;
        }
        Ok(self.addresses[index])
    }

    fn take_spare(&mut self, stream: &Stream) -> Result<u64> {
        if let Some(address) = self.spare.pop() {
            return Ok(address);
        }
        let count = self.items_per_block();
        let block = stream.allocate(count * self.item_bytes, "more of the KV cache", SMALLER_CACHE)?;
        let first = block.address();
        self.spare.extend((1..count).rev().map(|i| first + (i * self.item_bytes) as u64));
        self.blocks.push(block);
        Ok(first)
    }
}
