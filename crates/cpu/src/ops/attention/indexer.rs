//! The indexer of sparse attention. Its share of a page is in f32, and has in this order:
//!
//! 1. the blocks' keys, as `[head_dim][16]`, which is how [`gemm`] reads its right operand
//! 2. the keys of each block's tokens but the last, as `[block][token][head_dim]`

use super::AttentionWorkspace;
use crate::gemm::{Lhs, Rhs, gemm};
use crate::math::{add_assign, normalize, rotate_heads};
use crate::memory::SharedSlice;
use crate::ops::buffers::{InputRows, OutputRows};
use crate::ops::{LayerCache, StageContext};
use crate::simd::{Floats, LANES, Lanes, Simd, vectorized};
use crate::threads::task_range;
use lowbeam_plan::{Indexer, PAGE_TOKENS, Span, Sparsity, Value};
use std::ops::Range;

/// The rows of a span that meet each page together.
const SCORED_ROWS: usize = 32;
/// The pages that one task scores.
const TASK_PAGES: usize = 8;

/// The sizes of an indexer's share of a page.
#[derive(Clone, Copy)]
struct IndexPage {
    head_dim: usize,
    block_len: usize,
    /// The blocks in a page. They fill at most one tile.
    blocks: usize,
}

const _: () = assert!(PAGE_TOKENS / Sparsity::RUN_LEN <= LANES);

impl IndexPage {
    fn new(head_dim: usize, sparsity: Sparsity) -> Self {
        Self { head_dim, block_len: sparsity.block_len, blocks: PAGE_TOKENS / sparsity.block_len }
    }

    /// The numbers of the blocks' keys.
    fn tile_len(self) -> usize {
        LANES * self.head_dim
    }

    /// The numbers that each block has for the keys of its tokens.
    fn token_keys_len(self) -> usize {
        (self.block_len - 1) * self.head_dim
    }

    fn len(self) -> usize {
        self.tile_len() + self.blocks * self.token_keys_len()
    }
}

/// The bytes that one indexer takes in a page. They are whole vectors, as the share of the next layer needs.
pub fn index_keys_bytes(head_dim: usize, sparsity: Sparsity) -> usize {
    IndexPage::new(head_dim, sparsity).len().div_ceil(LANES) * size_of::<Lanes>()
}

/// One indexer in one step.
struct IndexLayer<'a> {
    indexer: &'a Indexer,
    page: IndexPage,
    cache: LayerCache<'a>,
    q: InputRows<'a>,
    k: InputRows<'a>,
    out: OutputRows<'a>,
}

impl<S: Simd> StageContext<'_, S> {
    pub fn select_blocks(
        &mut self,
        [q, k, out]: [Value; 3],
        indexer: &Indexer,
        cache: LayerCache,
        workspace: &mut AttentionWorkspace,
    ) {
        let Self { step, buffers, .. } = *self;
        let page = IndexPage::new(indexer.head_dim(), indexer.sparsity);
        let layer =
            IndexLayer { indexer, page, cache, q: buffers.input(q), k: buffers.input(k), out: buffers.output(out) };
        for span in &step.spans {
            self.store_keys(&layer, span);
            let dense_rows = indexer.sparsity.first_sparse_position().saturating_sub(span.position);
            for first_row in span.rows.clone().skip(dense_rows).step_by(SCORED_ROWS) {
                self.select_for_rows(&layer, span, first_row..span.rows.end.min(first_row + SCORED_ROWS), workspace);
            }
        }
    }

    /// A task takes the span's rows in one page.
    fn store_keys(&mut self, layer: &IndexLayer, span: &Span) {
        let Self { simd, step, .. } = *self;
        let IndexLayer { indexer, page, cache, k, .. } = *layer;
        let IndexPage { head_dim, block_len, .. } = page;
        let first_page = span.position / PAGE_TOKENS;
        self.pool.run(span.end().div_ceil(PAGE_TOKENS) - first_page, |scratch, task| {
            let page_start = (first_page + task) * PAGE_TOKENS;
            let memory = cache.slabs.share::<f32>(step.block_table(span, false)[first_page + task]);
            // SAFETY: a checked step writes each page from one span, and each of those pages has one task.
            let share = unsafe { memory.slice_mut(cache.start_byte / size_of::<f32>(), page.len()) };
            let (tile, token_keys) = share.split_at_mut(page.tile_len());
            let (mean, block_key) = scratch.floats.take::<f32>(2 * head_dim).split_at_mut(head_dim);
            vectorized!(simd, {
                for position in page_start.max(span.position)..span.end().min(page_start + PAGE_TOKENS) {
                    let key = k.row(span.rows.start + position - span.position);
                    let block = position % PAGE_TOKENS / block_len;
                    let earlier_keys = &mut token_keys[block * page.token_keys_len()..][..page.token_keys_len()];
                    if let Some(stored) = earlier_keys.chunks_mut(head_dim).nth(position % block_len) {
                        stored.copy_from_slice(key);
                        continue;
                    }
                    mean.copy_from_slice(key);
                    for earlier in earlier_keys.chunks(head_dim) {
                        add_assign(mean, earlier);
                    }
                    for sum in mean.iter_mut() {
                        *sum /= block_len as f32;
                    }
                    normalize(simd, Some(&indexer.key_norm), mean, block_key);
                    rotate_heads(&indexer.rope, span.images.rope_position(position + 1 - block_len), block_key);
                    for (lanes, number) in tile.chunks_mut(LANES).zip(&*block_key) {
                        lanes[block] = *number;
                    }
                }
            })
        });
    }

    /// Scores the blocks for some rows of a span, with tasks by pages, and then selects, with a task for each row.
    fn select_for_rows(
        &mut self,
        layer: &IndexLayer,
        span: &Span,
        rows: Range<usize>,
        workspace: &mut AttentionWorkspace,
    ) {
        let Self { simd, step, .. } = *self;
        let IndexLayer { indexer, page, cache, q, .. } = *layer;
        let queries = workspace.queries.take::<f32>(rows.len() * q.width);
        vectorized!(simd, {
            for (row, queries) in rows.clone().zip(queries.chunks_mut(q.width)) {
                normalize(simd, Some(&indexer.query_norm), q.row(row), queries);
                rotate_heads(&indexer.rope, span.rope_position_of(row), queries);
            }
        });
        let queries = Lhs { data: queries, stride: page.head_dim, rows: rows.len() * indexer.heads };

        let page_count = span.position_of(rows.end).div_ceil(PAGE_TOKENS);
        let row_len = page_count * page.blocks;
        let scores = SharedSlice::new(workspace.partials.take::<f32>(rows.len() * row_len));
        self.pool.run(page_count.div_ceil(TASK_PAGES), |scratch, task| {
            let dots = scratch.floats.take::<Lanes>(queries.rows);
            for page_index in task_range(task, TASK_PAGES, page_count) {
                let memory = cache.slabs.share::<Lanes>(step.block_table(span, false)[page_index]);
                // SAFETY: the job that writes the keys has ended.
                let tile = unsafe { memory.slice(cache.start_byte / size_of::<Lanes>(), page.head_dim) };
                gemm(simd, queries, Rhs { data: tile, stride: page.head_dim, tiles: 1 }, page.head_dim, dots, 1);
                vectorized!(simd, {
                    for (index, heads) in dots.chunks(indexer.heads).enumerate() {
                        let mut sum = simd.splat(0.0);
                        for dot in heads {
                            sum = sum + simd.load(dot).max(simd.splat(0.0));
                        }
                        // SAFETY: each task has its own pages.
                        let out = unsafe { scores.slice_mut(index * row_len + page_index * page.blocks, page.blocks) };
                        simd.store_partial(out, sum);
                    }
                })
            }
        });

        self.pool.run(rows.len(), |scratch, index| {
            let row = rows.start + index;
            // SAFETY: the job that writes the scores has ended.
            let scores = unsafe { scores.slice(index * row_len, indexer.sparsity.whole_blocks(span.position_of(row))) };
            // SAFETY: each row belongs to one task.
            let selection = unsafe { layer.out.slice_mut(row, 0, layer.out.width) };
            Indexer::select(scores, scratch.floats.take(scores.len()), selection);
        });
    }
}
