//! The banks and the heap of a model and its skills.

use crate::device::{Buffer, Device};
use lowbeam_plan::{Remedy, Result, ensure};
use std::collections::BTreeMap;
use std::ops::Range;
use wgpu::BufferUsages;

/// Every address is a multiple of this.
pub const ALIGNMENT: usize = 256;

/// The usage of a buffer that kernels write, and that is copied when it grows.
pub const GROWING_USAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

/// A heap grows by this much more than it must, so that a little more batch metadata does not make it grow again.
const HEAP_SLACK_BYTES: usize = 1 << 20;

pub struct Store {
    pub heap: Buffer,
    /// The ranges of the heap that the model and its skills have, by their starts.
    heap_ranges: BTreeMap<usize, Range<usize>>,
    /// The banks by their numbers, which count from 1. A skill that has gone leaves gaps.
    pub banks: BTreeMap<usize, Buffer>,
}

/// What the loading of a model or a skill took from a [`Store`].
#[derive(Default)]
pub struct Allocations {
    pub bank_numbers: Vec<usize>,
    pub heap_starts: Vec<usize>,
}

impl Store {
    pub fn new(device: &Device) -> Result<Self> {
        // Address 0 is null, so the first range is never given out.
        let heap_ranges = BTreeMap::from([(0, 0..ALIGNMENT)]);
        Ok(Self { heap: allocate_heap(device, ALIGNMENT)?, heap_ranges, banks: BTreeMap::new() })
    }

    /// The bytes of all its buffers.
    pub fn bytes(&self) -> usize {
        self.heap.bytes() + self.banks.values().map(Buffer::bytes).sum::<usize>()
    }

    /// The same once the heap has grown by the steps' scratch memory, which takes about half as much again as the
    /// activations. Placement counts on the same.
    pub fn bytes_with_scratch(&self) -> usize {
        let heap_bytes = self.persistent_bytes() + self.persistent_bytes() / 2;
        self.bytes() + heap_bytes.saturating_sub(self.heap.bytes())
    }

    /// The end of all that stays in the heap from one step to the next. A step's scratch memory begins here.
    pub fn persistent_bytes(&self) -> usize {
        self.heap_ranges.last_key_value().map_or(0, |(_, last)| last.end)
    }

    /// Takes the first gap of the heap that is large enough and follows a range that starts at `search_from` or later.
    /// Returns its start. The heap's buffer does not grow before [`reserve_heap`](Self::reserve_heap).
    pub fn take_heap_range(&mut self, bytes: usize, search_from: usize) -> usize {
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let mut gap_starts = self.heap_ranges.range(search_from..).map(|(_, range)| range.end);
        let is_free = |&start: &usize| self.heap_ranges.range(start..start + bytes).next().is_none();
        let start = gap_starts.find(is_free).expect("all is free after the last range");
        self.heap_ranges.insert(start, start..start + bytes);
        start
    }

    /// Makes the heap at least this large, and keeps its persistent bytes. Returns whether it is now a new buffer.
    pub fn reserve_heap(&mut self, device: &Device, bytes: usize) -> Result<bool> {
        if bytes <= self.heap.bytes() {
            return Ok(false);
        }
        let with_slack = (bytes + HEAP_SLACK_BYTES).min(device.capabilities.binding_bytes).max(bytes);
        let new_heap = allocate_heap(device, with_slack)?;
        copy_start(device, &self.heap, &new_heap, self.persistent_bytes().min(self.heap.bytes()))?;
        self.heap = new_heap;
        Ok(true)
    }

    /// Gives the bank the first number that is free, and returns that.
    pub fn add_bank(&mut self, bank: Buffer) -> usize {
        let number = (1..).find(|number| !self.banks.contains_key(number)).expect("there are only so many banks");
        self.banks.insert(number, bank);
        number
    }

    pub fn free(&mut self, allocations: &Allocations) {
        for number in &allocations.bank_numbers {
            self.banks.remove(number);
        }
        for start in &allocations.heap_starts {
            self.heap_ranges.remove(start);
        }
    }
}

fn allocate_heap(device: &Device, bytes: usize) -> Result<Buffer> {
    let limit = device.capabilities.binding_bytes;
    ensure!(
        bytes <= limit,
        [Remedy::SmallerPrefillBatch],
        "a step needs {} MB of activations and LoRA adapters, but {} binds at most {} MB",
        bytes.div_ceil(1_000_000),
        device.adapter,
        limit.div_ceil(1_000_000)
    );
    device.allocate(bytes, GROWING_USAGE, "activations")
}

/// Copies the first bytes of a buffer to the one that replaces it, and waits for that.
pub fn copy_start(device: &Device, old: &Buffer, new: &Buffer, bytes: usize) -> Result<()> {
    device.transfer("growing a buffer", |encoder| encoder.copy_buffer_to_buffer(old, 0, new, 0, bytes as u64))
}
