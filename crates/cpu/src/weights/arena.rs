//! The memory of the packed matrices.

use super::amx_gemm;
use crate::isa::MatmulExtensions;
use crate::memory::{CACHE_LINE_BYTES, Region};
use lowbeam_plan::Result;
use std::ops::Range;

const MIN_REGION_BYTES: usize = 64 << 20;

/// Holds matrices one after another, so that small ones too lie in huge pages.
pub struct Arena {
    regions: Vec<ArenaRegion>,
    /// About how many bytes are still to be allocated.
    expected_bytes: usize,
    /// What these matrices may be multiplied with.
    pub extensions: MatmulExtensions,
}

struct ArenaRegion {
    memory: Region,
    used_bytes: usize,
}

/// Where an allocation begins in its [`Arena`].
#[derive(Clone, Copy)]
pub(super) struct ArenaOffset {
    region: usize,
    start: usize,
}

impl Arena {
    pub(super) fn new(expected_bytes: usize, extensions: MatmulExtensions) -> Self {
        Self { regions: Vec::new(), expected_bytes, extensions }
    }

    /// All the bytes that the matrices take.
    pub fn contents(&self) -> impl Iterator<Item = &[u8]> {
        self.regions.iter().map(|region| region.memory.get(0..region.used_bytes))
    }

    /// How many of a matrix's tiles make one task, for `rows` rows of activations. Light tiles go together, until their
    /// work outweighs the handing out of tasks.
    pub fn tiles_per_task(&self, tile_count: usize, tile_bytes: usize, rows: usize, threads: usize) -> usize {
        const TASK_BYTES: usize = 12 << 10;
        const MAX_TILES: usize = 16;
        if self.extensions.amx.is_some() && rows >= amx_gemm::MIN_ROWS {
            // AMX takes tiles in pairs, and each thread should get two tasks or more.
            let pairs = tile_count / (2 * threads) / 2;
            return (2 * pairs).clamp(2, amx_gemm::MAX_TILES_PER_TASK);
        }
        (TASK_BYTES / (tile_bytes * rows)).clamp(1, MAX_TILES)
    }

    /// Zeroed memory that starts on a cache line.
    pub(super) fn allocate(&mut self, bytes: usize) -> Result<(ArenaOffset, &mut [u8])> {
        let fits = self.regions.last().is_some_and(|region| region.used_bytes + bytes <= region.memory.bytes());
        if !fits {
            // Padding makes packed matrices a little larger than stored ones.
            let size = (self.expected_bytes + self.expected_bytes / 16).max(bytes).max(MIN_REGION_BYTES);
            let memory = Region::new(size.next_multiple_of(CACHE_LINE_BYTES))?;
            self.regions.push(ArenaRegion { memory, used_bytes: 0 });
        }
        self.expected_bytes = self.expected_bytes.saturating_sub(bytes);
        let index = self.regions.len() - 1;
        let region = &mut self.regions[index];
        let start = region.used_bytes;
        region.used_bytes += bytes.next_multiple_of(CACHE_LINE_BYTES);
        Ok((ArenaOffset { region: index, start }, region.memory.get_mut(start..start + bytes)))
    }

    /// Some bytes of an allocation, counted from its start.
    pub(super) fn get(&self, offset: ArenaOffset, bytes: Range<usize>) -> &[u8] {
        self.regions[offset.region].memory.get(offset.start + bytes.start..offset.start + bytes.end)
    }
}
