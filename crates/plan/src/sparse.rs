//! Block-sparse attention. An *indexer* scores the whole blocks of positions that a token could see, and the token
//! attends only to the best of them, and to the *tail*: the positions after its last whole block.

use crate::{Builder, Norm, NormKind, Op, PAGE_TOKENS, Result, Rope, Shape, Value, ensure};

/// How many positions a token of sparse attention sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sparsity {
    /// The positions in a block. It divides a page, and is a multiple of [`Sparsity::RUN_LEN`].
    pub block_len: usize,
    /// The most whole blocks that a token sees.
    pub kept_blocks: usize,
}

impl Sparsity {
    /// Back ends gather keys and values in runs of so many positions.
    pub const RUN_LEN: usize = 4;

    /// The whole blocks up to and including a position.
    pub fn whole_blocks(self, position: usize) -> usize {
        (position + 1) / self.block_len
    }

    /// The first position whose token does not see all that came before it. That is also the most that any token sees.
    pub fn first_sparse_position(self) -> usize {
        (self.kept_blocks + 1) * self.block_len - 1
    }

    /// The number of positions that the token at a position sees.
    pub fn visible_count(self, position: usize) -> usize {
        self.whole_blocks(position).min(self.kept_blocks) * self.block_len + (position + 1) % self.block_len
    }

    /// The one with this index among the positions that the token at `position` sees. `selection` is the token's row of
    /// the indexer's result.
    pub fn visible_position(self, selection: &[f32], position: usize, index: usize) -> usize {
        if position < self.first_sparse_position() {
            return index;
        }
        let selected = selection.get(index / self.block_len);
        let block = selected.map_or(self.whole_blocks(position), |&block| block as usize);
        block * self.block_len + index % self.block_len
    }
}

/// Selects the blocks that each token attends to, as in Qwen Sparse Attention (QSA).
///
/// A token has several query heads and one key. A block's key is the mean of its tokens' keys, normalised, and rotated
/// as at its first position. Its score is the sum over the heads of `relu(query · key)`. A tie goes to the earlier
/// block.
#[derive(Clone, Debug, PartialEq)]
pub struct Indexer {
    pub heads: usize,
    /// This and `key_norm` are RMSNorms of one head, with no bias.
    pub query_norm: Norm,
    pub key_norm: Norm,
    pub rope: Rope,
    pub sparsity: Sparsity,
}

impl Indexer {
    /// A GPU's thread keeps a sum for each head.
    pub const MAX_HEADS: usize = 64;

    pub fn head_dim(&self) -> usize {
        self.rope.head_dim
    }

    /// Fills a row of the result from the scores of more blocks than are kept. `order` is scratch memory of their
    /// length.
    pub fn select(scores: &[f32], order: &mut [u32], selection: &mut [f32]) {
        for (block, entry) in order.iter_mut().enumerate() {
            *entry = block as u32;
        }
        let best_first = |a: &u32, b: &u32| scores[*b as usize].total_cmp(&scores[*a as usize]).then(a.cmp(b));
        let (best, ..) = order.select_nth_unstable_by(selection.len(), best_first);
        best.sort_unstable();
        for (selected, &block) in selection.iter_mut().zip(&*best) {
            *selected = block as f32;
        }
    }
}

impl Builder {
    /// Returns the selection that [`sparse_attention`](Self::sparse_attention) takes.
    pub fn select_blocks(&mut self, q: Value, k: Value, indexer: Indexer) -> Result<Value> {
        const RUN_LEN: usize = Sparsity::RUN_LEN;
        const MAX_HEADS: usize = Indexer::MAX_HEADS;
        let Sparsity { block_len, kept_blocks } = indexer.sparsity;
        let heads = indexer.heads;
        let head_dim = indexer.head_dim();
        ensure!(
            block_len.is_multiple_of(RUN_LEN) && PAGE_TOKENS.is_multiple_of(block_len),
            "sparse attention needs blocks of a power of two from {RUN_LEN} to {PAGE_TOKENS} keys, not {block_len}"
        );
        ensure!(
            heads <= MAX_HEADS && head_dim.is_multiple_of(4),
            "an indexer needs at most {MAX_HEADS} heads of a multiple of 4 values, not {heads} of {head_dim}"
        );
        indexer.rope.check()?;
        for norm in [&indexer.query_norm, &indexer.key_norm] {
            let fits = norm.kind == NormKind::Rms && norm.bias.is_none() && norm.weight.len() == head_dim;
            ensure!(fits, "an indexer's norms must be RMSNorms of {head_dim} weights");
        }
        self.expect_width("the indexer's queries", q, heads * head_dim)?;
        let shape = self.expect_width("the indexer's keys", k, head_dim)?;
        self.push(Op::SelectBlocks { q, k, indexer }, Shape { width: kept_blocks, ..shape })
    }
}
