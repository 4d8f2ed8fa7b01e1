//! The CUDA kernels that take too little of a step to be tuned. A rule gives each its threads.

use super::occupancy::{BLOCK_SUM_BYTES, MAX_THREADS, deepest_pipeline};
use crate::kernel::schedule::{Schedule, WARP_THREADS};
use crate::kernel::spec::{DELTA_CHUNK_BYTES, DELTA_CHUNK_TOKENS, Spec, transform_run_cols};
use crate::kernel::target::Target;
use lowbeam_plan::{Result, ensure};

/// The tokens that a block of the convolution takes at a time, in a prefill.
const PREFILL_TOKENS: usize = 16;
/// An H100 starts no more than a block a nanosecond, so kernels whose threads do little have blocks this large.
const BUSY_THREADS: usize = 256;
/// The most chunks in the cp.async pipeline of the chunked delta rule.
const DELTA_SCAN_STAGES: usize = 3;
/// One SM takes too long over the scattered writes of a sort, so this many share them.
const SORT_BLOCKS: usize = 16;
/// A radix select holds a histogram of 2,048 bins, the gaps of 4,096 candidates, and the block's sums.
const RADIX_SELECT_BYTES: usize = 3 * 4 * 2048 + 1024;

/// Gives `None` for a kernel that CUDA cannot run, or that has a file of its own.
pub fn choose(spec: &Spec, target: &Target) -> Option<Schedule> {
    let with_threads = |threads| Schedule { threads, resident: 1, splits: 1, ..Schedule::default() };
    let threads_for_row = |width: usize| width.div_ceil(16).next_power_of_two().clamp(WARP_THREADS, 512);
    let with_teams =
        |team: usize| Schedule { tokens: BUSY_THREADS.div_ceil(team), ..with_threads(team.max(BUSY_THREADS)) };
    let threads_for = |count: usize| count.next_power_of_two().clamp(WARP_THREADS, MAX_THREADS);
    let schedule = match *spec {
        // The threads set the order of the norm's sum, which must be the GEMV's.
        Spec::Prepare { norm: Some(_), deterministic: true, .. } => with_threads(target.profile().gemv_threads),
        Spec::Prepare { width, hadamard_len: 0, .. } => with_teams(threads_for_row(width)),
        // The threads' vectors of four must cover a whole Hadamard block.
        Spec::Prepare { width, hadamard_len, .. } => with_threads(threads_for_row(width).max(hadamard_len / 4)),
        Spec::Shrink { width, .. } => {
            let threads = threads_for_row(width);
            // Several resident blocks have few registers each, which lets them start beside the matmul before.
            Schedule { resident: (768 / threads).clamp(1, 8), ..with_threads(threads) }
        }
        Spec::Expand => Schedule { resident: 4, ..with_threads(128) },
        Spec::Conv { taps, decoding, .. } => {
            Schedule { tokens: if decoding { 1 } else { PREFILL_TOKENS.max(taps) }, ..with_threads(128) }
        }
        Spec::Delta { value_dim, .. } => with_threads(2 * value_dim.next_multiple_of(16)),
        Spec::DeltaChunks { .. } => with_threads(WARP_THREADS),
        // A warp takes 16 value dimensions, and a share of the keys'. Small blocks spread the few heads over more SMs.
        Spec::DeltaScan { key_dim, value_dim, .. } => {
            let key_warps = if key_dim.is_multiple_of(16) { 2 } else { 1 };
            let value_warps = if value_dim.is_multiple_of(32) { 2 } else { 1 };
            let schedule = Schedule { key_warps, ..with_threads(key_warps * value_warps * WARP_THREADS) };
            deepest_pipeline(&schedule, DELTA_SCAN_STAGES, |deep| shared_bytes(deep, spec) <= target.shared_bytes)
                .filter(|deepest| deepest.stages > 1)?
        }
        Spec::Elementwise { block_cols } => with_teams(threads_for(block_cols.div_ceil(4))),
        Spec::Spread { width } => with_threads(threads_for(width.div_ceil(4))),
        Spec::Combine => with_threads(BUSY_THREADS),
        Spec::Sample | Spec::SelectBlocks(_) => with_threads(MAX_THREADS),
        Spec::Sort { .. } => Schedule { splits: SORT_BLOCKS, ..with_threads(MAX_THREADS) },
        Spec::Transform { .. } | Spec::Regroup | Spec::ImageFeatures | Spec::Bandwidth => with_threads(256),
        Spec::Embed(_) | Spec::ExpertEpilogue | Spec::Rope => with_threads(128),
        Spec::IndexKeys(_) | Spec::ScoreBlocks(_) | Spec::Mix | Spec::StreamGate => with_threads(128),
        // Each warp takes a token.
        Spec::Route { .. } => Schedule { tokens: 4, ..with_threads(4 * WARP_THREADS) },
        Spec::RopeTable | Spec::Timestamp => with_threads(64),
        Spec::Merge { .. } | Spec::Gemv(_) | Spec::Gemm(_) | Spec::Attention(_) | Spec::StoreKv(_) => return None,
    };
    (schedule.threads <= MAX_THREADS).then_some(schedule)
}

pub fn check_conv(schedule: &Schedule, taps: usize, decoding: bool) -> Result<()> {
    let tokens = schedule.tokens;
    if decoding {
        ensure!(tokens == 1, "a decoding convolution takes 1 token a block, not {tokens}");
    } else {
        let min_tokens = taps.saturating_sub(1).max(2);
        ensure!(
            tokens >= min_tokens,
            "a convolution of {taps} taps needs at least {min_tokens} tokens a block, not {tokens}"
        );
    }
    Ok(())
}

pub fn shared_bytes(schedule: &Schedule, spec: &Spec) -> usize {
    match spec {
        Spec::Delta { key_dim, value_dim, .. } => {
            // Rows are padded so that they differ in their banks.
            let queries_and_keys = 2 * (key_dim.next_multiple_of(32) + 8);
            let values = value_dim.next_multiple_of(32) + 4;
            let decay_and_beta = 2;
            4 * DELTA_CHUNK_TOKENS * (queries_and_keys + values + decay_and_beta)
        }
        // It holds the matrix that it inverts.
        Spec::DeltaChunks { .. } => 4 * DELTA_CHUNK_TOKENS * DELTA_CHUNK_TOKENS,
        Spec::DeltaScan { key_dim, .. } => {
            let queries_and_keys = 2 * (key_dim + 8);
            let values = 16 * schedule.warps() / schedule.key_warps + 4;
            let stage_bytes = 4 * DELTA_CHUNK_TOKENS * (queries_and_keys + values) + DELTA_CHUNK_BYTES;
            // Each thread hands 16 sums to other warps.
            schedule.stages * stage_bytes + 4 * 16 * schedule.threads
        }
        Spec::Prepare { hadamard_len: 0, .. } | Spec::Elementwise { .. } => BLOCK_SUM_BYTES * schedule.teams(),
        // Each thread hands one vector to other warps.
        Spec::Prepare { .. } => BLOCK_SUM_BYTES + 16 * schedule.threads,
        // Each expert has two words.
        Spec::Sort { experts } => 8 * experts,
        // Each warp leaves four sums.
        Spec::Shrink { .. } => BLOCK_SUM_BYTES + 16 * schedule.warps(),
        // It holds 16 ranks of each of 32 rows.
        Spec::Expand => 4 * 32 * 16,
        Spec::SelectBlocks(_) => RADIX_SELECT_BYTES,
        // It also holds two words for each run of logits.
        Spec::Sample => RADIX_SELECT_BYTES + 8 * schedule.threads,
        Spec::IndexKeys(indexer) => BLOCK_SUM_BYTES + 4 * indexer.head_dim,
        &Spec::Transform { block_len } => BLOCK_SUM_BYTES + 4 * transform_run_cols(block_len),
        _ => BLOCK_SUM_BYTES,
    }
}
