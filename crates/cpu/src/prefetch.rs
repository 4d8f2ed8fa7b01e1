//! Software prefetching of the weights. Decoding reads each weight once, so its speed is that of this stream.

use crate::memory::CACHE_LINE_BYTES;
use crate::simd::Simd;

/// How far ahead of a kernel its weights are prefetched: several times the memory's latency times its bandwidth.
pub const PREFETCH_BYTES: usize = 8192;

/// Prefetches at a steady pace, so that memory stays busy through every phase of a tile's work.
#[derive(Clone, Copy)]
pub struct Prefetcher {
    /// The next address to prefetch. It is never read, and so may lie outside any allocation.
    pub next: *const u8,
    /// The bytes to prefetch in each iteration of the kernel's loop.
    pub pace: usize,
}

impl Prefetcher {
    /// Prefetches one iteration's bytes with a fixed number of instructions. `LINES` cache lines must cover the pace.
    #[inline(always)]
    pub fn advance<const LINES: usize>(&mut self, simd: impl Simd) {
        for line in 0..LINES {
            simd.prefetch(self.next.wrapping_add(CACHE_LINE_BYTES * line));
        }
        self.next = self.next.wrapping_add(self.pace);
    }

    /// Prefetches one iteration's bytes, for a pace that has no bound at compile time.
    #[inline(always)]
    pub fn advance_any_pace(&mut self, simd: impl Simd) {
        for line in 0..self.pace.div_ceil(CACHE_LINE_BYTES) {
            simd.prefetch(self.next.wrapping_add(CACHE_LINE_BYTES * line));
        }
        self.next = self.next.wrapping_add(self.pace);
    }
}
