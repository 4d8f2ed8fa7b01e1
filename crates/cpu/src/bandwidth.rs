//! Measures memory bandwidth, the limit of decoding, by reading the weights and doing next to nothing with them.

use crate::prefetch::PREFETCH_BYTES;
use crate::simd::{Floats, Lanes, Simd, vectorized};
use crate::threads::Pool;
use crate::weights::Arena;
use std::time::Instant;

const TASK_BYTES: usize = 256 << 10;
/// A pass reads at most this much, which is several times any processor's cache.
const MAX_BYTES: usize = 2 << 30;
const PASSES: usize = 9;

/// The best of several passes, in bytes a second.
pub fn measure<S: Simd>(simd: S, pool: &mut Pool, arena: &Arena) -> f64 {
    let chunks: Vec<&[u8]> =
        arena.contents().flat_map(|bytes| bytes.chunks(TASK_BYTES)).take(MAX_BYTES / TASK_BYTES).collect();
    let bytes: usize = chunks.iter().map(|chunk| chunk.len()).sum();
    let mut best = 0.0;
    for _ in 0..PASSES {
        let start = Instant::now();
        pool.run(chunks.len(), |_, task| read_all(simd, chunks[task]));
        best = f64::max(best, bytes as f64 / start.elapsed().as_secs_f64());
    }
    best
}

fn read_all<S: Simd>(simd: S, bytes: &[u8]) {
    vectorized!(simd, {
        let mut max = simd.splat(0.0);
        for line in bytemuck::cast_slice::<_, Lanes>(bytes) {
            simd.prefetch(line.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
            max = max.max_abs(simd.load(line));
        }
        std::hint::black_box(max.reduce_max_abs());
    })
}
