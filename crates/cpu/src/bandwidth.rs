//! How fast the threads can read memory: the limit of decoding.

use crate::memory::Region;
use crate::pool::Pool;
use crate::simd::{Floats, Lanes, Simd, vectorized};
use crate::weights::PREFETCH_BYTES;
use lowbeam_plan::Result;
use std::time::Instant;

/// Larger than most last-level caches.
const BYTES: usize = 512 << 20;
const TASK_BYTES: usize = 1 << 20;
const PASSES: usize = 7;

/// The best of several passes, in bytes a second.
pub fn measure<S: Simd>(s: S, threads: usize) -> Result<f64> {
    let (mut pool, mut region) = (Pool::<()>::new(threads)?, Region::new(BYTES)?);
    region.get_mut::<f32>(0..BYTES / 4).fill(1.0);
    let lines = TASK_BYTES / size_of::<Lanes>();
    let pass = |_| {
        let start = Instant::now();
        pool.run(BYTES / TASK_BYTES, |_, task| {
            vectorized!(s, {
                let mut peak = s.splat(0.0);
                for line in region.get::<Lanes>(task * lines..(task + 1) * lines) {
                    s.prefetch(line.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
                    peak = peak.max(s.load(line));
                }
                std::hint::black_box(peak.sum());
            })
        });
        BYTES as f64 / start.elapsed().as_secs_f64()
    };
    Ok((0..PASSES).map(pass).fold(0.0, f64::max))
}
