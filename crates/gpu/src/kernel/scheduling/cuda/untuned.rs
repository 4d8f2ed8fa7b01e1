//! The CUDA kernels that take too little of a step to be tuned. A rule gives each its threads.

use super::occupancy::{BLOCK_SUM_BYTES, MAX_THREADS};
use crate::kernel::schedule::{Schedule, WARP_THREADS};
use crate::kernel::spec::{Spec, transform_run_cols};
use crate::kernel::target::Target;
use lowbeam_plan::{Result, ensure};

/// The tokens that a block of the convolution or of the delta rule takes at a time, in a prefill.
const PREFILL_TOKENS: usize = 16;

/// Gives `None` for a kernel that CUDA cannot run, or that has a file of its own.
pub fn choose(spec: &Spec, target: &Target) -> Option<Schedule> {
    let with_threads = |threads| Schedule { threads, resident: 1, splits: 1, ..Schedule::default() };
    let threads_for_row = |width: usize| width.div_ceil(16).next_power_of_two().clamp(WARP_THREADS, 512);
    let schedule = match *spec {
        // The threads set the order of the norm's sum, which must be the GEMV's.
        Spec::Prepare { norm: Some(_), deterministic: true, .. } => with_threads(target.profile().gemv_threads),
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
        Spec::Elementwise { block_cols } | Spec::Spread { width: block_cols } => {
            with_threads(block_cols.div_ceil(2).next_power_of_two().clamp(WARP_THREADS, MAX_THREADS))
        }
        Spec::Sample | Spec::Sort { .. } | Spec::SelectBlocks(_) => with_threads(MAX_THREADS),
        Spec::Transform { .. } | Spec::Regroup | Spec::ImageFeatures | Spec::Bandwidth => with_threads(256),
        Spec::Embed(_) | Spec::ExpertEpilogue | Spec::Combine | Spec::Rope => with_threads(128),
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
            let queries_and_keys = 2 * PREFILL_TOKENS * (key_dim.next_multiple_of(32) + 8);
            let values = PREFILL_TOKENS * (value_dim.next_multiple_of(32) + 4);
            let token_by_token_matrices = 2 * PREFILL_TOKENS * (PREFILL_TOKENS + 8);
            let token_scalars = 3 * PREFILL_TOKENS;
            4 * (queries_and_keys + values + token_by_token_matrices + token_scalars)
        }
        // Each thread hands one vector to other warps.
        Spec::Prepare { hadamard_len: 1.., .. } => BLOCK_SUM_BYTES + 16 * schedule.threads,
        // Each expert has two words.
        Spec::Sort { experts } => 8 * experts,
        // Each warp leaves four sums.
        Spec::Shrink { .. } => BLOCK_SUM_BYTES + 16 * schedule.warps(),
        // It holds 16 ranks of each of 32 rows.
        Spec::Expand => 4 * 32 * 16,
        // It holds a histogram of 2,048 bins, two words for each of as many candidates, and the block's sums.
        Spec::Sample | Spec::SelectBlocks(_) => 3 * 4 * 2048 + 1024,
        Spec::IndexKeys(indexer) => BLOCK_SUM_BYTES + 4 * indexer.head_dim,
        &Spec::Transform { block_len } => BLOCK_SUM_BYTES + 4 * transform_run_cols(block_len),
        _ => BLOCK_SUM_BYTES,
    }
}
