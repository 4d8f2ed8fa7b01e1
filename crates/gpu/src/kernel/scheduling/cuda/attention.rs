//! The schedules of CUDA's attention. A block has one of two shapes:
//!
//! - In a large prefill, each warp has 16 queries of its own and reads all keys. On Hopper, four multiply together.
//! - Otherwise it has up to 16 queries, its warps share out the keys, and so may several blocks (flash decoding).
//!
//! With heads wider than 256, each such warp is several [value warps](AttentionSpec::value_warps).

use super::occupancy::{deepest_pipeline, shared_bytes_among};
use crate::kernel::schedule::{Schedule, WARP_THREADS};
use crate::kernel::spec::AttentionSpec;
use crate::kernel::target::Target;
use lowbeam_plan::{PAGE_TOKENS, Result, ensure};

/// The queries, and also the keys, that a warp multiplies at a time.
const MMA_SIDE: usize = 16;
/// The queries that the four warps of a warpgroup multiply at a time, and also the keys.
const WGMMA_SIDE: usize = 64;
/// The most lanes that normalise and rotate one head, where a key and its value must share a warp.
const MAX_TEAM: usize = 16;
/// A block that has 16 queries of the widest heads spends more time on loading, merging and writing them than on its
/// keys. So in a step that decodes few tokens, and leaves SMs free, each block takes only this many.
const FEW_QUERIES: usize = 4;
/// The most tokens of such a step.
const FEW_TOKENS: usize = 4;
/// Heads that are wider than this take more threads and registers.
const NARROW_HEAD_DIM: usize = 128;
/// The keys in a tile, in order of preference.
const TILE_KEYS: [usize; 2] = [64, 32];

/// The threads and the resident blocks that tuning tries for a large prefill.
const TUNED_PREFILL_BLOCKS: [(usize, usize); 5] = [(64, 1), (128, 1), (128, 3), (256, 1), (256, 2)];
const TUNED_SEGMENT_KEYS: [usize; 4] = [64, 128, 256, 512];

impl Schedule {
    /// Whether attention with this schedule takes `wgmma` on a GPU that has it.
    pub fn suits_wgmma(&self, attention: &AttentionSpec) -> bool {
        let has_whole_warpgroups = self.queries.is_multiple_of(WGMMA_SIDE) && self.tokens == WGMMA_SIDE;
        let fits_two_instructions = attention.padded_dim() <= 512 * attention.value_warps();
        has_whole_warpgroups && fits_two_instructions && !attention.decoding && !attention.int8_kv_cache
    }
}

fn has_few_queries(attention: &AttentionSpec) -> bool {
    attention.decoding && attention.tokens <= FEW_TOKENS && attention.value_warps() > 1
}

/// The queries of a block whose warps share out the keys.
fn shared_queries(attention: &AttentionSpec) -> usize {
    if has_few_queries(attention) { FEW_QUERIES } else { MMA_SIDE }
}

/// The queries of a block that follow from its threads and key warps.
pub fn block_queries(schedule: &Schedule, attention: &AttentionSpec) -> usize {
    shared_queries(attention) * (schedule.warps() / (schedule.key_warps.max(1) * attention.value_warps()))
}

/// Whether the block has the second shape. This is the kernel's `MERGES`.
fn merges(schedule: &Schedule, attention: &AttentionSpec) -> bool {
    schedule.key_warps > 1 || (attention.value_warps() > 1 && schedule.queries <= MMA_SIDE)
}

pub fn shared_bytes(schedule: &Schedule, attention: &AttentionSpec) -> usize {
    let dim = attention.padded_dim();
    let tiles = schedule.stages * schedule.tokens / MMA_SIDE * attention.block_bytes();
    // The warps' results, in f32, take the place of the tiles in the end.
    let warp_results = schedule.key_warps * MMA_SIDE * (4 * dim + 16);
    let queries = schedule.queries.next_multiple_of(MMA_SIDE) * (2 * dim + 4);
    let new_key_and_value = 4 * dim + 16;
    tiles.max(warp_results) + queries + new_key_and_value
}

pub fn check_team(schedule: &Schedule, attention: &AttentionSpec) -> Result<()> {
    let team = schedule.team;
    let pairs = attention.rope_pairs;
    let most = max_team(attention);
    ensure!(
        team.is_power_of_two() && team <= most && pairs.is_multiple_of(team),
        "a team must be a power of two, at most {most}, that divides the {pairs} rotated pairs, not {team}"
    );
    Ok(())
}

pub fn check(schedule: &Schedule, attention: &AttentionSpec) -> Result<()> {
    let &Schedule { threads, stages, splits, tokens: tile_keys, queries, key_warps, segment_tiles, .. } = schedule;
    check_team(schedule, attention)?;
    ensure!(
        stages > 0 && splits > 0 && segment_tiles > 0,
        "attention needs at least 1 stage, split and tile a segment"
    );
    ensure!(
        tile_keys >= MMA_SIDE && PAGE_TOKENS.is_multiple_of(tile_keys),
        "a tile must be 16, 32 or {PAGE_TOKENS} keys, to divide a page, not {tile_keys}"
    );
    ensure!(
        key_warps > 0 && tile_keys.is_multiple_of(MMA_SIDE * key_warps),
        "{key_warps} key warps cannot share a tile of {tile_keys} keys in blocks of {MMA_SIDE}"
    );
    let warp_set = WARP_THREADS * attention.value_warps();
    ensure!(threads.is_multiple_of(warp_set), "these heads need a multiple of {warp_set} threads, not {threads}");
    if merges(schedule, attention) {
        let required = warp_set * key_warps;
        ensure!(threads == required, "{key_warps} key warps need {required} threads, not {threads}");
    } else {
        ensure!(splits == 1 && !attention.deterministic, "split or deterministic attention needs at least 2 key warps");
    }
    let required = block_queries(schedule, attention);
    ensure!(queries == required, "{threads} threads in {key_warps} key warps take {required} queries, not {queries}");
    Ok(())
}

fn max_team(attention: &AttentionSpec) -> usize {
    if attention.values_are_keys && attention.value_warps() > 1 { WARP_THREADS } else { MAX_TEAM }
}

/// The lanes for one head. They must divide the rotated pairs, and must not vary with the batch where that would change
/// the bits.
fn team(attention: &AttentionSpec) -> usize {
    let wants_most = attention.decoding || attention.deterministic || attention.head_dim > NARROW_HEAD_DIM;
    let most = if wants_most { max_team(attention) } else { MAX_TEAM / 2 };
    // This is the greatest power of two that divides both.
    1 << (attention.rope_pairs | most).trailing_zeros()
}

pub fn choose_for_store_kv(attention: &AttentionSpec) -> Schedule {
    Schedule { threads: 128, resident: 1, splits: 1, team: team(attention), ..Schedule::default() }
}

pub fn choose(attention: &AttentionSpec, target: &Target) -> Option<Schedule> {
    let &AttentionSpec { tokens, gqa_group, kv_heads, .. } = attention;
    let fitted = &target.profile().attention_splits;
    let sms = target.multiprocessors;
    let splits = if attention.decoding {
        let blocks = tokens * gqa_group.div_ceil(shared_queries(attention)) * kv_heads;
        // An SM has room for only one block of the widest heads.
        let blocks_per_sm = if has_few_queries(attention) { 1 } else { fitted.decode_blocks_per_sm };
        (blocks_per_sm * sms / blocks).clamp(1, fitted.max_decode_splits)
    } else if attention.deterministic {
        1
    } else {
        let blocks = (tokens * gqa_group).div_ceil(MMA_SIDE) * kv_heads;
        if blocks > fitted.unsplit_prefill_blocks_per_sm * sms {
            return choose_for_large_prefill(attention, target);
        }
        // A few tokens after a long prefix, as in a chat, fill the GPU only if their keys are shared out.
        (fitted.prefill_blocks_per_sm * sms / blocks).clamp(1, fitted.max_prefill_splits)
    };
    // On the smallest cards, the widest heads leave room for no more than one key warp's share.
    let narrowest_tile = (attention.value_warps() > 1).then_some(MMA_SIDE);
    TILE_KEYS
        .into_iter()
        .chain(narrowest_tile)
        .find_map(|tile_keys| fit_shared_keys(attention, target, tile_keys, splits))
}

fn choose_for_large_prefill(attention: &AttentionSpec, target: &Target) -> Option<Schedule> {
    let base = Schedule {
        resident: 1,
        splits: 1,
        key_warps: 1,
        segment_tiles: 1,
        team: team(attention),
        ..Schedule::default()
    };
    let max_stages = target.profile().pipeline_depths.prefill_attention;
    let best_threads = if attention.head_dim > NARROW_HEAD_DIM { 256 } else { 128 };
    // Tiles of the widest heads are short, so that two of them fit and one can be fetched while the other is read. But
    // `wgmma` gains more than that.
    let blocks = match attention.value_warps() {
        1 => [(best_threads, 64), (128, 64), (128, 32), (64, 16)],
        _ if target.profile().has_wgmma && !attention.int8_kv_cache => [(256, 64), (256, 16), (128, 16), (64, 16)],
        _ => [(256, 32), (256, 16), (128, 16), (64, 16)],
    };
    blocks.into_iter().find_map(|(threads, tile_keys)| {
        let schedule = with_own_queries(&base, attention, threads, tile_keys);
        deepest_pipeline(&schedule, max_stages, |schedule| shared_bytes(schedule, attention) <= target.shared_bytes)
    })
}

/// The schedule whose warps share tiles of `tile_keys`, if it fits. It prefers to leave room on its SM for others.
fn fit_shared_keys(attention: &AttentionSpec, target: &Target, tile_keys: usize, splits: usize) -> Option<Schedule> {
    let fitted = &target.profile().attention_splits;
    let depths = &target.profile().pipeline_depths;
    // The results of a few queries cost little to merge, so shorter segments are worth it.
    let min_segment_keys = if has_few_queries(attention) { fitted.segment_keys / 2 } else { fitted.segment_keys };
    let segment_keys = if attention.deterministic { fitted.deterministic_segment_keys } else { min_segment_keys };
    let base = Schedule {
        resident: 1,
        queries: shared_queries(attention),
        splits,
        team: team(attention),
        ..Schedule::default()
    };
    let schedule = with_shared_keys(&base, attention, tile_keys, segment_keys);

    let deepest_among = |blocks: usize, max_stages: usize| {
        let room = shared_bytes_among(blocks, target);
        deepest_pipeline(&schedule, max_stages, |schedule| shared_bytes(schedule, attention) <= room)
    };
    let max_stages = if attention.int8_kv_cache { depths.int8_split_attention } else { depths.split_attention };
    let pipelined_among = |blocks: usize| deepest_among(blocks, max_stages).filter(|schedule| schedule.stages > 1);

    // A prefill has many short blocks, so more of them at once are worth fewer registers each.
    if !attention.decoding
        && attention.head_dim <= NARROW_HEAD_DIM
        && let Some(schedule) = pipelined_among(3)
    {
        return Some(Schedule { resident: 3, ..schedule });
    }
    pipelined_among(2).or_else(|| deepest_among(1, depths.split_attention))
}

/// Gives `base` a block in which each warp has its own queries.
fn with_own_queries(base: &Schedule, attention: &AttentionSpec, threads: usize, tile_keys: usize) -> Schedule {
    let queries = threads / (WARP_THREADS * attention.value_warps()) * MMA_SIDE;
    Schedule { threads, tokens: tile_keys, queries, ..base.clone() }
}

/// Gives `base` a block in which the warps share out each tile's keys.
fn with_shared_keys(base: &Schedule, attention: &AttentionSpec, tile_keys: usize, segment_keys: usize) -> Schedule {
    let key_warps = tile_keys / MMA_SIDE;
    let segment_tiles = segment_keys / tile_keys;
    let threads = key_warps * attention.value_warps() * WARP_THREADS;
    Schedule { threads, tokens: tile_keys, key_warps, segment_tiles, ..base.clone() }
}

/// Varies the default's depth, tiles and splits, but keeps its shape of block.
pub fn alternatives(default: &Schedule, attention: &AttentionSpec, target: &Target) -> Vec<Schedule> {
    let mut schedules = Vec::new();
    for stages in 1..=target.profile().pipeline_depths.split_attention {
        if !merges(default, attention) {
            for (threads, resident) in TUNED_PREFILL_BLOCKS {
                let base = Schedule { stages, resident, ..default.clone() };
                schedules.extend(TILE_KEYS.map(|tile_keys| with_own_queries(&base, attention, threads, tile_keys)));
            }
        } else {
            let split_counts = [default.splits, default.splits.div_ceil(2), 2 * default.splits];
            for tile_keys in TILE_KEYS {
                for segment_keys in TUNED_SEGMENT_KEYS {
                    let base = with_shared_keys(default, attention, tile_keys, segment_keys);
                    schedules.extend(split_counts.map(|splits| Schedule { stages, splits, ..base.clone() }));
                }
            }
        }
    }
    schedules
}
