//! How fast the threads can read the weights while doing nothing with them: the limit of decoding.

use crate::ops::Scratch;
use crate::pool::Pool;
use crate::simd::{Floats, Lanes, Simd, vectorized};
use crate::weights::{Arena, PREFETCH_BYTES};
use std::time::Instant;

const TASK_BYTES: usize = 1 << 18;
/// Several times any processor's cache.
const MOST_TASKS: usize = (2 << 30) / TASK_BYTES;
const PASSES: usize = 9;

/// The best of several passes, in bytes a second.
pub fn measure<S: Simd>(s: S, pool: &mut Pool<Scratch>, arena: &Arena) -> f64 {
    let tasks: Vec<&[u8]> = arena.contents().flat_map(|bytes| bytes.chunks(TASK_BYTES)).take(MOST_TASKS).collect();
    let bytes: usize = tasks.iter().map(|task| task.len()).sum();
    let pass = |_| {
        let start = Instant::now();
        pool.run(tasks.len(), |_, task| {
            vectorized!(s, {
                let mut peak = s.splat(0.0);
                for line in bytemuck::cast_slice::<_, Lanes>(tasks[task]) {
                    s.prefetch(line.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
                    peak = peak.max_abs(s.load(line));
                }
                std::hint::black_box(peak.greatest_abs());
            })
        });
        bytes as f64 / start.elapsed().as_secs_f64()
    };
    (0..PASSES).map(pass).fold(0.0, f64::max)
}
