//! Attention over the paged KV cache, a page at a time.
//!
//! A query's softmax over one page gives a partial result that depends on nothing else, and a query's partial results
//! are merged in the order of the pages. So the pages can be shared among threads, or the queries batched, and the bits
//! stay the same.
//!
//! A row of sparse attention gathers the positions that it sees into pages of its own, one at a time, and attends to
//! those as if they were a whole sequence.

mod indexer;
mod kv_cache;
mod rope;
mod softmax;

pub use indexer::index_keys_bytes;
pub use kv_cache::kv_cache_bytes;

use super::buffers::StepBuffers;
use super::{LayerCache, StageContext};
use crate::int16;
use crate::math::{mul_assign, normalize};
use crate::memory::{AlignedBuffer, SharedSlice, reserve};
use crate::simd::{LANES, Lanes, Simd, vectorized};
use crate::threads::Pool;
use bytemuck::cast_slice_mut;
use kv_cache::{HeadPage, KvVector, PAGE_TILES};
use lowbeam_plan::stage::FusedAttention;
use lowbeam_plan::{Attention, PAGE_TOKENS, Sparsity, Step};
use rope::RopeCache;
use softmax::{Queries, attend_page, finish_partial, merge_partials, partial_len};
use std::marker::PhantomData;
use std::ops::Range;

/// About this many queries meet a page together.
const BLOCK_QUERIES: usize = 48;

/// The memory that attention keeps from step to step.
#[derive(Default)]
pub struct AttentionWorkspace {
    rope: RopeCache,
    /// `[KV head][row][query head of the GQA group][head_dim]`, after the norm and RoPE.
    queries: AlignedBuffer,
    blocks: Vec<QueryBlock>,
    /// With split-K, the partial results of every block over each of its pages.
    partials: AlignedBuffer,
}

/// A task's work: consecutive rows of one span, whose positions lie in one page, for one KV head.
struct QueryBlock {
    span: usize,
    kv_head: usize,
    rows: Range<usize>,
    /// The entries of the block table that the rows see.
    pages: Range<usize>,
    /// The number of pages that the blocks before it see.
    pages_before: usize,
    /// This is present if it is one row that sees only some blocks. Its `pages` are then those that it gathers.
    sparsity: Option<Sparsity>,
}

/// Cuts a step into blocks of at most `max_rows` rows, and returns the number of pages that they see in all.
fn cut_into_blocks(
    attention: &Attention,
    sparsity: Option<Sparsity>,
    step: &Step,
    max_rows: usize,
    blocks: &mut Vec<QueryBlock>,
) -> usize {
    blocks.clear();
    let mut page_count = 0;
    let first_sparse_position = sparsity.map_or(usize::MAX, Sparsity::first_sparse_position);
    for kv_head in 0..attention.kv_heads {
        for (index, span) in step.spans.iter().enumerate() {
            let mut row = span.rows.start;
            while row < span.rows.end {
                let position = span.position_of(row);
                let left_in_page = PAGE_TOKENS - position % PAGE_TOKENS;
                let dense_rows = first_sparse_position.saturating_sub(position);
                let end = span.rows.end.min(row + max_rows.min(left_in_page).min(dense_rows.max(1)));
                let sparsity = sparsity.filter(|_| dense_rows == 0);
                let last_visible = attention.last_visible(span.position_of(end - 1), span);
                let pages = match sparsity {
                    Some(sparsity) => 0..sparsity.visible_count(position).div_ceil(PAGE_TOKENS),
                    None => attention.first_visible(position) / PAGE_TOKENS..last_visible / PAGE_TOKENS + 1,
                };
                let pages_before = reserve(&mut page_count, pages.len());
                blocks.push(QueryBlock { span: index, kv_head, rows: row..end, pages, pages_before, sparsity });
                row = end;
            }
        }
    }
    page_count
}

impl<S: Simd> StageContext<'_, S> {
    pub fn attention(&mut self, stage: &FusedAttention, cache: LayerCache, workspace: &mut AttentionWorkspace) {
        if self.buffers.model.has_int8_kv_cache() {
            AttentionLayer::<S, [i8; LANES]>::new(self, stage, cache).run(self.pool, workspace);
        } else {
            AttentionLayer::<S, [i16; LANES]>::new(self, stage, cache).run(self.pool, workspace);
        }
    }
}

/// One attention stage in one step, over a KV cache that is made of `V`.
struct AttentionLayer<'a, S, V> {
    simd: S,
    stage: &'a FusedAttention,
    step: &'a Step,
    buffers: &'a StepBuffers<'a>,
    cache: LayerCache<'a>,
    /// The query heads that share each KV head.
    gqa_group: usize,
    /// The vectors that a KV head takes in a page.
    head_len: usize,
    /// The vectors of scratch memory for matmuls in 16-bit integers, if it takes those.
    int16_scratch_len: Option<usize>,
    vector: PhantomData<V>,
}

impl<'a, S: Simd, V: KvVector> AttentionLayer<'a, S, V> {
    fn new<'c: 'a>(context: &StageContext<'c, S>, stage: &'a FusedAttention, cache: LayerCache<'a>) -> Self {
        let StageContext { simd, step, buffers, .. } = *context;
        let Attention { heads, kv_heads, head_dim, .. } = stage.attention;
        let head_len = V::head_len(head_dim, stage.attention.stored_value_dim());
        let takes_int16 = context.weights.arena.extensions.int16
            && !buffers.model.has_int8_kv_cache()
            && head_dim <= int16::MAX_DEPTH;
        let for_keys = int16::scratch_len(PAGE_TILES, head_dim);
        let for_values = int16::scratch_len(stage.attention.value_dim.div_ceil(LANES), PAGE_TOKENS);
        let int16_scratch_len = takes_int16.then_some(for_keys.max(for_values));
        Self {
            simd,
            stage,
            step,
            buffers,
            cache,
            gqa_group: heads / kv_heads,
            head_len,
            int16_scratch_len,
            vector: PhantomData,
        }
    }

    fn run(&self, pool: &mut Pool, workspace: &mut AttentionWorkspace) {
        let AttentionWorkspace { rope, queries, blocks, partials } = workspace;
        let attention = &self.stage.attention;
        let rows = self.step.tokens.len();
        let queries = queries.take::<f32>(rows * attention.heads * attention.head_dim);
        cut_into_blocks(attention, None, self.step, PAGE_TOKENS, blocks);
        self.write_cache_and_queries(pool, blocks, rope, queries);

        let block_rows = (BLOCK_QUERIES / self.gqa_group).clamp(1, PAGE_TOKENS).next_power_of_two();
        let sparsity = self.stage.selection.map(|(_, sparsity)| sparsity);
        let page_count = cut_into_blocks(attention, sparsity, self.step, block_rows, blocks);
        // A few long sequences that decode would leave threads idle, so their pages become tasks.
        let is_decode = rows == self.step.spans.len();
        let has_idle_threads = pool.threads() > 1 && blocks.len() < 4 * pool.threads();
        if is_decode && has_idle_threads && page_count > 2 * blocks.len() {
            let partials = partials.take(page_count * self.gqa_group * partial_len(attention));
            self.attend_split_k(pool, blocks, queries, page_count, partials);
            self.finish_blocks(pool, blocks, queries, Some(partials));
        } else {
            self.finish_blocks(pool, blocks, queries, None);
        }
    }

    /// The page at one entry of a block's block table, and the index at which its KV head begins there.
    #[inline(always)]
    fn locate_head(&self, block: &QueryBlock, page: usize) -> (SharedSlice<'a, V>, usize) {
        let block_table = self.step.block_table(&self.step.spans[block.span], self.stage.attention.window.is_some());
        let start = self.cache.start_byte / size_of::<V>() + block.kv_head * self.head_len;
        (self.cache.slabs.share(block_table[page]), start)
    }

    /// Where a block's queries lie in [`AttentionWorkspace::queries`].
    #[inline(always)]
    fn query_range(&self, block: &QueryBlock) -> Range<usize> {
        let row_len = self.gqa_group * self.stage.attention.head_dim;
        let start = (block.kv_head * self.step.tokens.len() + block.rows.start) * row_len;
        start..start + block.rows.len() * row_len
    }

    /// Applies QK-norm and RoPE, sorts the queries by KV head, and writes the keys and the values to the cache. Each
    /// block must have all of its span's rows in its page.
    fn write_cache_and_queries(
        &self,
        pool: &mut Pool,
        blocks: &[QueryBlock],
        rope: &mut RopeCache,
        queries: &mut [f32],
    ) {
        let Self { simd, stage, step, buffers, gqa_group, .. } = *self;
        let head_dim = stage.attention.head_dim;
        let value_dim = stage.attention.stored_value_dim();
        let (query_transform, key_transform) = rope.transforms(stage, step);
        let q = buffers.input(stage.q.x);
        let k = buffers.input(stage.k.x);
        let v = buffers.input(stage.v);
        let queries = SharedSlice::new(queries);
        pool.run(blocks.len(), |scratch, task| {
            let block = &blocks[task];
            let own_page = step.spans[block.span].position_of(block.rows.start) / PAGE_TOKENS;
            let (page, head_start) = self.locate_head(block, own_page);
            // SAFETY: a checked step writes each page from one span, so each head of it belongs to one block.
            let head = unsafe { page.slice_mut(head_start, self.head_len) };
            let query_range = self.query_range(block);
            // SAFETY: no two blocks have the same rows of the same KV head.
            let queries = unsafe { queries.slice_mut(query_range.start, query_range.len()) };
            let (key, value) = scratch.floats.take(head_dim + value_dim).split_at_mut(head_dim);
            vectorized!(simd, {
                for (row, queries) in block.rows.clone().zip(queries.chunks_mut(gqa_group * head_dim)) {
                    let raw_queries = q.head(row, block.kv_head, gqa_group * head_dim);
                    for (x, y) in raw_queries.chunks(head_dim).zip(queries.chunks_mut(head_dim)) {
                        query_transform.apply(simd, row, x, y);
                    }
                    key_transform.apply(simd, row, k.head(row, block.kv_head, head_dim), key);
                    if !stage.attention.values_are_keys {
                        normalize(simd, stage.v_norm.as_ref(), v.head(row, block.kv_head, value_dim), value);
                    }
                    let offset = step.spans[block.span].position_of(row) % PAGE_TOKENS;
                    kv_cache::store(simd, head, offset, key, value);
                }
            })
        });
    }

    /// The vectors of scratch memory that [`attend_block`](Self::attend_block) needs.
    fn scratch_len(&self, block: &QueryBlock) -> usize {
        let gathered_len = (self.head_len * size_of::<V>()).div_ceil(size_of::<Lanes>());
        block.rows.len() * self.gqa_group * PAGE_TILES
            + self.int16_scratch_len.unwrap_or(0)
            + block.sparsity.map_or(0, |_| gathered_len)
    }

    /// A block's KV head in one entry of its block table.
    fn stored_head(&self, block: &QueryBlock, page: usize) -> &'a [V] {
        let (memory, head_start) = self.locate_head(block, page);
        // SAFETY: the job that writes the cache has ended.
        unsafe { memory.slice(head_start, self.head_len) }
    }

    /// Fills `head` with one page of the positions that a sparse row sees.
    fn gather_page(&self, block: &QueryBlock, page: usize, head: &mut [V]) {
        let Some((selection, sparsity)) = self.stage.selection else { return };
        let selection = self.buffers.input(selection).row(block.rows.start);
        let position = self.step.spans[block.span].position_of(block.rows.start);
        let indices = page * PAGE_TOKENS..sparsity.visible_count(position).min((page + 1) * PAGE_TOKENS);
        for index in indices.step_by(Sparsity::RUN_LEN) {
            let source = sparsity.visible_position(selection, position, index);
            let stored = self.stored_head(block, source / PAGE_TOKENS);
            kv_cache::copy_run(stored, source % PAGE_TOKENS, head, index % PAGE_TOKENS, self.stage.attention.head_dim);
        }
    }

    /// Computes the partial results of a block's queries over one of its pages.
    fn attend_block(
        &self,
        block: &QueryBlock,
        page: usize,
        queries: &[f32],
        scratch: &mut [Lanes],
        partials: &mut [Lanes],
    ) {
        let attention = &self.stage.attention;
        let (scores, rest) = scratch.split_at_mut(block.rows.len() * self.gqa_group * PAGE_TILES);
        let (int16_scratch, gathered) = rest.split_at_mut(self.int16_scratch_len.unwrap_or(0));
        let scratch = (scores, self.int16_scratch_len.and(Some(int16_scratch)));
        let span = &self.step.spans[block.span];
        let mut position = span.position_of(block.rows.start);
        let head = match block.sparsity {
            Some(sparsity) => {
                let gathered = &mut cast_slice_mut(gathered)[..self.head_len];
                self.gather_page(block, page, gathered);
                position = sparsity.visible_count(position) - 1;
                gathered
            }
            None => self.stored_head(block, page),
        };
        let head = HeadPage::new(head, attention.head_dim);
        let queries = Queries { data: &queries[self.query_range(block)], position, span };
        attend_page(self.simd, attention, queries, &head, page * PAGE_TOKENS, scratch, partials);
    }

    /// Split-K for decoding, where each block is one row: a task for each page of each block.
    fn attend_split_k(
        &self,
        pool: &mut Pool,
        blocks: &[QueryBlock],
        queries: &[f32],
        page_count: usize,
        partials: &mut [Lanes],
    ) {
        let task_len = self.gqa_group * partial_len(&self.stage.attention);
        let partials = SharedSlice::new(partials);
        pool.run(page_count, |scratch, task| {
            let block = &blocks[blocks.partition_point(|block| block.pages_before <= task) - 1];
            let page = block.pages.start + task - block.pages_before;
            // SAFETY: each task has its own partials.
            let partials = unsafe { partials.slice_mut(task * task_len, task_len) };
            self.attend_block(block, page, queries, scratch.floats.take(self.scratch_len(block)), partials);
        });
    }

    /// Merges each block's pages, and writes the gated results. It computes each page's partial results on the way,
    /// unless split-K has left them in `split_k_partials`.
    fn finish_blocks(
        &self,
        pool: &mut Pool,
        blocks: &[QueryBlock],
        queries: &[f32],
        split_k_partials: Option<&[Lanes]>,
    ) {
        let Self { simd, stage, buffers, gqa_group, .. } = *self;
        let value_dim = stage.attention.value_dim;
        let partial_len = partial_len(&stage.attention);
        let gate = stage.gate.map(|value| buffers.input(value));
        let out = buffers.output(stage.out);
        pool.run(blocks.len(), |scratch, task| {
            let block = &blocks[task];
            let query_count = block.rows.len() * gqa_group;
            let memory = scratch.floats.take::<Lanes>(self.scratch_len(block) + 2 * query_count * partial_len);
            let (scratch, memory) = memory.split_at_mut(self.scratch_len(block));
            let (merged, page_partials) = memory.split_at_mut(query_count * partial_len);
            merged.fill([0.0; LANES]);
            for (index, page) in block.pages.clone().enumerate() {
                if let Some(partials) = split_k_partials {
                    let start = (block.pages_before + index) * gqa_group * partial_len;
                    merge_partials(simd, partial_len, &partials[start..], merged);
                } else {
                    self.attend_block(block, page, queries, scratch, page_partials);
                    merge_partials(simd, partial_len, page_partials, merged);
                }
            }
            vectorized!(simd, {
                for (query, partial) in merged.chunks(partial_len).enumerate() {
                    let row = block.rows.start + query / gqa_group;
                    let head = block.kv_head * gqa_group + query % gqa_group;
                    // SAFETY: each head of each row belongs to one block.
                    let y = unsafe { out.slice_mut(row, head * value_dim, value_dim) };
                    finish_partial(partial, stage.sinks.as_ref().map(|sinks| sinks[head]), y);
                    if let Some(gate) = gate {
                        mul_assign(y, gate.head(row, head, value_dim));
                    }
                }
            })
        });
    }
}
