//! Lowers the indexer of sparse attention.
//!
//! 1. `index_keys` stores the step's keys, and pools those of each block that is now whole. A step whose rows all see
//!    every key needs no more.
//! 2. `score_blocks` scores the blocks for each *group* of consecutive rows of a span.
//! 3. `select_blocks` lists each row's best.
//!
//! A row has a score for every block of the context. So that those take little memory, a long prefill repeats the last
//! two launches for one batch of groups after another.

use super::context::Lowering;
use super::launch::Scratch;
use crate::kernel::args::{HeadSourceArgs, IndexerArgs, KvCacheArgs};
use crate::kernel::{IndexerSpec, Spec};
use crate::load::LoadedStage;
use lowbeam_plan::{Indexer, Result, Value};

/// The most scores in one batch of groups, unless one group has more.
const MAX_SCORES: usize = 16 << 20;
/// The blocks of `score_blocks` for each SM, among which the keys are shared out.
const SCORE_BLOCKS_PER_SM: usize = 8;

pub fn select_blocks(
    lowering: &mut Lowering,
    loaded: &LoadedStage,
    [q, k, out]: [Value; 3],
    indexer: &Indexer,
) -> Result<()> {
    let bucket = lowering.bucket;
    let sparsity = indexer.sparsity;
    let group_rows = if bucket.decoding { 1 } else { IndexerSpec::prefill_group_rows(indexer.heads) };
    let spec = IndexerSpec {
        heads: indexer.heads,
        head_dim: indexer.head_dim(),
        rope_pairs: indexer.rope.frequencies.len(),
        sparsity,
        group_rows,
    };
    let source = |x, lag, norm| HeadSourceArgs {
        tail: 0,
        x: lowering.address(x),
        cos_sin: lowering.cos_sin_address(&indexer.rope, lag),
        norm,
    };
    let (start, page_bytes) = lowering.cache_start_and_bytes();
    let mut args = IndexerArgs {
        batch: lowering.batch(),
        sources: [source(k, sparsity.block_len - 1, loaded.key_norm), source(q, 0, loaded.norm)],
        kv_cache: KvCacheArgs { start, page_bytes, kv_heads: 1, windowed: false },
        queries: lowering.scratch_numbers(Scratch::IndexQueries, bucket.rows * spec.heads * spec.head_dim),
        scores: 0,
        out: lowering.address(out),
        first_group: 0,
        max_blocks: lowering.model.context.div_ceil(sparsity.block_len),
    };
    let vectors = if lowering.is_sparse { 1 + spec.heads } else { 1 };
    let store_spec = Spec::IndexKeys(IndexerSpec { group_rows: 1, ..spec });
    lowering.launch("index keys", store_spec, args, |_| [bucket.rows, vectors, 1])?;
    if !lowering.is_sparse {
        return Ok(());
    }

    // A group's rows are of one span, so each span may leave a group partly empty.
    let groups = if group_rows == 1 { bucket.rows } else { bucket.rows / group_rows + bucket.spans };
    let batch_groups = (MAX_SCORES / (group_rows * args.max_blocks)).clamp(1, groups);
    args.scores = lowering.scratch_numbers(Scratch::BlockScores, batch_groups * group_rows * args.max_blocks);
    for first_group in (0..groups).step_by(batch_groups) {
        let group_count = batch_groups.min(groups - first_group);
        let key_splits = (SCORE_BLOCKS_PER_SM * lowering.target.multiprocessors).div_ceil(group_count);
        args = IndexerArgs { batch: lowering.batch(), first_group, ..args };
        lowering.launch("score blocks", Spec::ScoreBlocks(spec), args, |schedule| {
            [group_count, key_splits.min(args.max_blocks.div_ceil(schedule.threads)), 1]
        })?;
        args.batch = lowering.batch();
        lowering.launch("select blocks", Spec::SelectBlocks(spec), args, |_| [group_count, group_rows, 1])?;
    }
    Ok(())
}
