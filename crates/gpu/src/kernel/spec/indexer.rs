//! What the kernels of sparse attention's indexer are specialised to.

use lowbeam_plan::Sparsity;

/// The sums that a thread of `score_blocks` keeps, unless one row has more heads.
const THREAD_SUMS: usize = 32;
/// The most rows that a block of `score_blocks` takes.
const MAX_BLOCK_ROWS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IndexerSpec {
    pub heads: usize,
    pub head_dim: usize,
    /// The pairs of a head's numbers that RoPE rotates.
    pub rope_pairs: usize,
    pub sparsity: Sparsity,
    /// The consecutive rows of a span that are scored together, and so share their loads of the keys.
    pub group_rows: usize,
}

impl IndexerSpec {
    /// The `group_rows` for a step whose spans may have several rows.
    pub fn prefill_group_rows(heads: usize) -> usize {
        (THREAD_SUMS / heads).clamp(1, MAX_BLOCK_ROWS)
    }

    /// The constants of its kernels, which have the same names in both languages.
    pub(crate) fn constants(&self) -> [(&'static str, usize); 6] {
        [
            ("HEADS", self.heads),
            ("HEAD_DIM", self.head_dim),
            ("ROPE_PAIRS", self.rope_pairs),
            ("BLOCK_LEN", self.sparsity.block_len),
            ("KEPT_BLOCKS", self.sparsity.kept_blocks),
            ("GROUP_ROWS", self.group_rows),
        ]
    }
}
