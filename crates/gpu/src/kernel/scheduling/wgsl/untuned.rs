//! The WGSL kernels that take too little of a step to be tuned. Rules give each its threads.

use super::common::{TEAM, block_sum_bytes, with_threads};
use crate::kernel::schedule::{Schedule, WARP_THREADS};
use crate::kernel::spec::{OperandFormat, Spec, transform_run_cols};
use crate::kernel::target::WgslFeatures;
use lowbeam_plan::{Error, Result, ensure};

const MAX_CONV_TOKENS: usize = 64;
const MAX_DELTA_TOKENS: usize = 16;
const MIN_SAMPLE_THREADS: usize = 64;

pub fn proposals(spec: &Spec, features: WgslFeatures) -> Vec<Schedule> {
    match *spec {
        Spec::StoreKv(_) => vec![with_threads(128), with_threads(32)],
        Spec::Conv { taps, decoding, .. } => {
            vec![Schedule { tokens: if decoding { 1 } else { taps.max(8) }, ..with_threads(128) }]
        }
        Spec::Delta { value_dim, decoding, .. } => delta_proposals(value_dim, decoding, features),
        Spec::Sample => vec![with_threads(features.max_threads.min(1024)), with_threads(256)],
        // A thread takes a group of 32 columns. An emulated device gets one kernel for all widths.
        Spec::Prepare { format: OperandFormat::Plain, .. } if features.emulated => vec![with_threads(WARP_THREADS)],
        Spec::Prepare { format: OperandFormat::Plain, width, .. } => {
            vec![with_threads(width.div_ceil(32).next_power_of_two().clamp(WARP_THREADS, 256))]
        }
        // A thread takes 8 columns at a time.
        Spec::Prepare { width, .. } => {
            [512, 256].map(|most| with_threads(width.div_ceil(8).next_power_of_two().clamp(WARP_THREADS, most))).into()
        }
        Spec::Elementwise { block_cols: cols } | Spec::Spread { width: cols } => {
            vec![with_threads(cols.div_ceil(4).next_power_of_two().clamp(WARP_THREADS, 256))]
        }
        Spec::Sort { .. } | Spec::Transform { .. } | Spec::Bandwidth => vec![with_threads(256)],
        // A thread has one bin of a byte's histogram.
        Spec::SelectBlocks(_) => vec![with_threads(256)],
        // A block takes one token, with a thread for each expert.
        Spec::Route { experts, .. } => {
            vec![Schedule { tokens: 1, ..with_threads(experts.next_power_of_two().clamp(WARP_THREADS, 256)) }]
        }
        _ => vec![with_threads(64)],
    }
}

/// The delta rule has a thread for each value dimension. When decoding, it has that many for each split of the keys'.
fn delta_proposals(value_dim: usize, decoding: bool, features: WgslFeatures) -> Vec<Schedule> {
    let value_threads = value_dim.next_multiple_of(WARP_THREADS);
    if decoding {
        return [4, 2, 1].map(|splits| Schedule { tokens: 1, splits, ..with_threads(splits * value_threads) }).into();
    }
    let max_tokens = if features.emulated { 2 } else { 8 };
    [max_tokens, max_tokens / 2, 1].map(|tokens| Schedule { tokens, ..with_threads(value_threads) }).into()
}

pub fn check(schedule: &Schedule, spec: &Spec) -> Result<()> {
    let &Schedule { threads, tokens, splits, team, .. } = schedule;
    match *spec {
        Spec::StoreKv(_) => ensure!(team == TEAM, "a team must be {TEAM} threads"),
        Spec::Conv { taps, decoding, .. } => {
            let allowed = if decoding { 1..=1 } else { taps.max(2)..=MAX_CONV_TOKENS };
            ensure!(
                allowed.contains(&tokens),
                "a block's rows must cover the taps, up to a limit of {MAX_CONV_TOKENS}"
            );
        }
        Spec::Delta { value_dim, decoding, .. } => {
            ensure!(
                schedule.warps().is_multiple_of(splits) && (decoding || splits == 1),
                "{splits} splits must divide the warps, and are limited to 1 unless decoding"
            );
            ensure!(threads / splits >= value_dim, "{threads} threads are too few for {value_dim} value dimensions");
            ensure!(
                (1..=MAX_DELTA_TOKENS).contains(&tokens),
                "{tokens} tokens at a time are outside the limit of 1 to {MAX_DELTA_TOKENS}"
            );
        }
        Spec::Sample => ensure!(threads >= MIN_SAMPLE_THREADS, "sampling needs at least {MIN_SAMPLE_THREADS} threads"),
        Spec::Transform { block_len } => {
            let pairs = transform_run_cols(block_len) / 2;
            ensure!(pairs.is_multiple_of(threads), "{threads} threads cannot share {pairs} pairs of columns evenly");
        }
        Spec::RopeTable | Spec::DeltaChunks { .. } | Spec::DeltaScan { .. } | Spec::Timestamp => {
            return Err(Error::new("this kernel exists only for CUDA"));
        }
        _ => {}
    }
    Ok(())
}

pub fn shared_bytes(schedule: &Schedule, spec: &Spec) -> usize {
    let &Schedule { threads, tokens, splits, .. } = schedule;
    match spec {
        // Each team holds a head, and each thread three sums.
        Spec::StoreKv(attention) => 4 * (threads / TEAM * attention.padded_dim() + 3 * threads),
        // Each thread and each split leaves at most four numbers.
        Spec::Delta { decoding: true, .. } => 16 * (threads + splits + 8),
        // Each token has its query, its key, its values, and 20 factors and sums.
        Spec::Delta { key_dim, .. } => 4 * tokens * (2 * key_dim.next_multiple_of(4) + threads + 20),
        // Each expert and each group has one word in the router, and each expert two in the sort.
        Spec::Route { experts, groups } => {
            let group_count = groups.map_or(0, |groups| groups.count);
            block_sum_bytes(threads) + 4 * (experts.next_multiple_of(4) + group_count.next_multiple_of(4))
        }
        Spec::Sort { experts } => 8 * experts.next_multiple_of(4),
        // It holds a histogram of 2,048 bins, and that histogram's sums.
        Spec::Sample => block_sum_bytes(threads) + 4 * (2048 + 68),
        &Spec::Transform { block_len } => block_sum_bytes(threads) + 4 * transform_run_cols(block_len),
        Spec::IndexKeys(indexer) => block_sum_bytes(threads) + 4 * indexer.head_dim,
        // Each thread has a bin and two counts.
        Spec::SelectBlocks(_) => 4 * (3 * threads + 4),
        _ => block_sum_bytes(threads),
    }
}
