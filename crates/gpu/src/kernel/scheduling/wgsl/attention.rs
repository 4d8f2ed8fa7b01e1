//! The schedules of WGSL's attention. A block reads a page of keys at a time, with four threads for each key.

use super::common::{TEAM, with_threads};
use crate::kernel::schedule::Schedule;
use crate::kernel::spec::AttentionSpec;
use crate::kernel::target::{Target, WgslFeatures};
use lowbeam_plan::{PAGE_TOKENS, Result, ensure};

const THREADS: usize = 4 * PAGE_TOKENS;
/// Each query has a team of threads, and so have the new key and the new value.
const MAX_QUERIES: usize = THREADS / TEAM - 2;
/// The most queries in a block that are worth proposing.
const USEFUL_QUERIES: usize = 8;
const MAX_SEGMENT_TILES: usize = 1024;
const MAX_DECODE_SPLITS: usize = 1024;

pub fn shared_bytes(schedule: &Schedule, attention: &AttentionSpec) -> usize {
    let &Schedule { threads, queries, .. } = schedule;
    let dim = attention.padded_dim();
    let heads = (queries + 2) * dim;
    let team_sums = 3 * threads;
    let partial_scores = (queries * threads).max(4 * dim + 4);
    let scores_and_peaks = queries * (PAGE_TOKENS + 4);
    let value_scales = PAGE_TOKENS + 8;
    4 * (heads + team_sums + partial_scores + scores_and_peaks + value_scales)
}

pub fn check(schedule: &Schedule, attention: &AttentionSpec) -> Result<()> {
    let &Schedule { threads, tokens: tile_keys, splits, queries, segment_tiles, .. } = schedule;
    ensure!(
        threads == THREADS && tile_keys == PAGE_TOKENS,
        "attention needs {THREADS} threads and tiles of {PAGE_TOKENS} keys"
    );
    ensure!(
        (1..=MAX_QUERIES).contains(&queries),
        "{queries} queries a block are outside the limit of 1 to {MAX_QUERIES}"
    );
    ensure!(
        (1..=MAX_SEGMENT_TILES).contains(&segment_tiles),
        "a segment has a limit of 1 to {MAX_SEGMENT_TILES} tiles"
    );
    let max_splits = if attention.decoding { MAX_DECODE_SPLITS } else { 1 };
    ensure!((1..=max_splits).contains(&splits), "{splits} splits are outside the limit of 1 to {max_splits}");
    Ok(())
}

pub fn proposals(attention: &AttentionSpec, target: &Target, features: WgslFeatures) -> Vec<Schedule> {
    let fitted = &target.profile().attention_splits;
    let splits = if attention.decoding {
        let blocks = attention.tokens * attention.kv_heads;
        (fitted.decode_blocks_per_sm * target.multiprocessors / blocks).clamp(1, fitted.max_decode_splits)
    } else {
        1
    };
    let base = Schedule { tokens: PAGE_TOKENS, splits, ..with_threads(THREADS) };
    let mut schedules = Vec::new();
    for queries in preferred_queries(attention, target, features) {
        schedules.extend([2, 4, 1, 8].map(|segment_tiles| Schedule { queries, segment_tiles, ..base.clone() }));
    }
    schedules
}

/// The queries in a block, in order of preference. An emulated device prefers few, which make a shorter kernel.
fn preferred_queries(attention: &AttentionSpec, target: &Target, features: WgslFeatures) -> [usize; 3] {
    if !attention.uses_decode_kernel(target.profile()) {
        return if features.emulated { [2, USEFUL_QUERIES, 1] } else { [USEFUL_QUERIES, USEFUL_QUERIES / 2, 1] };
    }
    // The queries of one key/value head are shared evenly among as few blocks as will do.
    let group = attention.gqa_group;
    let even_share = group.div_ceil(group.div_ceil(USEFUL_QUERIES));
    // Reading a few pages once for each query costs less than leaving the device empty.
    let all_queries = attention.tokens * attention.kv_heads * group;
    let has_idle_sms = attention.short_context && all_queries <= target.multiprocessors;
    if features.emulated || has_idle_sms {
        [1, even_share.div_ceil(2), even_share]
    } else {
        [even_share, even_share.div_ceil(2), 1]
    }
}
