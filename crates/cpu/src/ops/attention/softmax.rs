//! The online softmax of flash attention: each query's partial result over one page, and the merging of those.
//!
//! A *partial* is the sum of the weighted values, as whole vectors, and then one vector of statistics. Scores are in
//! units of `ln 2`, so that the weights are powers of two.

use super::kv_cache::{HeadPage, KvVector, PAGE_TILES};
use crate::gemm::{Lhs, Rhs, gemm};
use crate::int16;
use crate::math::{activate, exp2, scale_into};
use crate::simd::{Floats, LANES, Lanes, Simd, vectorized};
use lowbeam_plan::{Activation, Attention, PAGE_TOKENS, Span};
use std::f32::consts::LOG2_E;
use std::ops::Range;

/// The lane of a partial's statistics that has the greatest score.
const MAX_SCORE: usize = 0;
/// The lane that has the sum of the weights, relative to the greatest score. It is 0 if no key was visible.
const WEIGHT_SUM: usize = 1;

/// The vectors in one query's partial.
#[inline(always)]
pub fn partial_len(attention: &Attention) -> usize {
    attention.value_dim.div_ceil(LANES) + 1
}

/// The queries of consecutive rows that share one KV head.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    /// `[row][query head of the GQA group][head_dim]`.
    pub data: &'a [f32],
    /// The position of the first row.
    pub position: usize,
    pub span: &'a Span,
}

/// Computes each query's partial over the page that begins at position `page_start`. `scores` is scratch memory for a
/// page of scores for each query. With `int16_scratch`, both matmuls are in 16-bit integers.
pub fn attend_page<S: Simd, V: KvVector>(
    simd: S,
    attention: &Attention,
    queries: Queries,
    page: &HeadPage<V>,
    page_start: usize,
    (scores, mut int16_scratch): (&mut [Lanes], Option<&mut [Lanes]>),
    partials: &mut [Lanes],
) {
    let mut gemm = |lhs: Lhs, rhs: Rhs<V>, depth, out: &mut [Lanes], out_stride| match &mut int16_scratch {
        Some(scratch) => int16::gemm(simd, lhs, rhs, depth, scratch, (out, out_stride)),
        None => gemm(simd, lhs, rhs, depth, out, out_stride),
    };
    let key_dim = attention.head_dim;
    let gqa_group = attention.heads / attention.kv_heads;
    let query_count = queries.data.len() / key_dim;
    let partial_len = partial_len(attention);
    // The offsets within the page that one of the rows sees.
    let visible = |row: usize| {
        let position = queries.position + row;
        let offset_of = |position: usize| position.saturating_sub(page_start).min(PAGE_TOKENS);
        let last = attention.last_visible(position, queries.span);
        offset_of(attention.first_visible(position))..offset_of(last + 1)
    };
    let visible_to_any = visible(0).start..visible(query_count / gqa_group - 1).end;

    let keys = Rhs { data: page.keys, stride: key_dim, tiles: visible_to_any.end.div_ceil(LANES) };
    gemm(Lhs { data: queries.data, stride: key_dim, rows: query_count }, keys, key_dim, scores, PAGE_TILES);

    vectorized!(simd, {
        let score_rows = scores.as_chunks_mut::<PAGE_TILES>().0.chunks_mut(gqa_group);
        for (row, (scores, partials)) in score_rows.zip(partials.chunks_mut(gqa_group * partial_len)).enumerate() {
            let visible = visible(row);
            for (scores, partial) in scores.iter_mut().zip(partials.chunks_mut(partial_len)) {
                scores_to_weights(simd, attention, page, &visible, scores, &mut partial[partial_len - 1]);
            }
        }
    });

    let first = visible_to_any.start;
    let weights = Lhs { data: &scores.as_flattened()[first..], stride: PAGE_TOKENS, rows: query_count };
    if attention.values_are_keys {
        return sum_weighted_keys(simd, weights, page, visible_to_any, partials, partial_len);
    }
    let values = Rhs { data: &page.values[first..], stride: PAGE_TOKENS, tiles: partial_len - 1 };
    gemm(weights, values, visible_to_any.len(), partials, partial_len);
}

/// Multiplies the weights of some positions of a page by their keys, which it transposes a few tiles at a time.
fn sum_weighted_keys<S: Simd, V: KvVector>(
    simd: S,
    weights: Lhs,
    page: &HeadPage<V>,
    positions: Range<usize>,
    partials: &mut [Lanes],
    partial_len: usize,
) {
    const TILES_AT_ONCE: usize = 4;
    let all_tiles = partial_len - 1;
    let mut transposed = [[V::zeroed(); PAGE_TOKENS]; TILES_AT_ONCE];
    for first_tile in (0..all_tiles).step_by(TILES_AT_ONCE) {
        let tiles = TILES_AT_ONCE.min(all_tiles - first_tile);
        vectorized!(simd, {
            for (tile, out) in (first_tile..).zip(&mut transposed[..tiles]) {
                page.keys_as_values(tile, &mut out[..positions.end.next_multiple_of(LANES)]);
            }
        });
        let values = Rhs { data: &transposed.as_flattened()[positions.start..], stride: PAGE_TOKENS, tiles };
        gemm(simd, weights, values, positions.len(), &mut partials[first_tile..], partial_len);
    }
}

/// Turns one query's dot products with the stored keys into the weights of the stored values, and sets its statistics.
#[inline(always)]
fn scores_to_weights<S: Simd>(
    simd: S,
    attention: &Attention,
    page: &HeadPage<impl KvVector>,
    visible: &Range<usize>,
    scores: &mut [Lanes; PAGE_TILES],
    statistics: &mut Lanes,
) {
    for tile in 0..PAGE_TILES {
        let dot = simd.load(&scores[tile]) * simd.load(&page.key_scales[tile]);
        let score = match attention.softcap {
            None => dot * simd.splat(attention.scale * LOG2_E),
            Some(cap) => {
                let capped = activate(simd, Some(Activation::Softcap(cap)), dot * simd.splat(attention.scale));
                capped * simd.splat(LOG2_E)
            }
        };
        scores[tile] = score.to_array();
    }
    mask(scores, visible, f32::NEG_INFINITY);

    let mut max = simd.splat(f32::MIN);
    for score in &*scores {
        max = simd.load(score).max(max);
    }
    let max_score = max.reduce_max();

    let mut weight_sum = simd.splat(0.0);
    for tile in 0..PAGE_TILES {
        let weight = exp2(simd, simd.load(&scores[tile]) - simd.splat(max_score));
        weight_sum = weight_sum + weight;
        scores[tile] = (weight * simd.load(&page.value_scales[tile])).to_array();
    }
    mask(scores, visible, 0.0);
    statistics[MAX_SCORE] = max_score;
    statistics[WEIGHT_SUM] = weight_sum.reduce_sum();
}

/// Overwrites what is not visible. Those positions hold whatever an earlier sequence left, which may be NaN, so
/// multiplying them by 0 would not do.
#[inline(always)]
fn mask(scores: &mut [Lanes; PAGE_TILES], visible: &Range<usize>, filler: f32) {
    if visible.len() < PAGE_TOKENS {
        scores.as_flattened_mut()[..visible.start].fill(filler);
        scores.as_flattened_mut()[visible.end..].fill(filler);
    }
}

/// Merges each query's partial over a further page into its partial over the pages before.
pub fn merge_partials<S: Simd>(simd: S, partial_len: usize, partials: &[Lanes], merged: &mut [Lanes]) {
    vectorized!(simd, {
        let value_tiles = partial_len - 1;
        for (new, old) in partials.chunks_exact(partial_len).zip(merged.chunks_exact_mut(partial_len)) {
            let new_sum = new[value_tiles][WEIGHT_SUM];
            if new_sum == 0.0 {
                continue;
            }
            let old_sum = old[value_tiles][WEIGHT_SUM];
            let new_max = new[value_tiles][MAX_SCORE];
            let old_max = old[value_tiles][MAX_SCORE];

            // The side with the lower maximum is scaled down to the other's.
            let lead = if old_sum == 0.0 { f32::INFINITY } else { new_max - old_max };
            let rescale = (-lead.abs()).exp2();
            let new_leads = lead > 0.0;
            let old_factor = if new_leads { rescale } else { 1.0 };
            let new_factor = if new_leads { 1.0 } else { rescale };
            for tile in 0..value_tiles {
                let addend = simd.load(&new[tile]) * simd.splat(new_factor);
                old[tile] = simd.load(&old[tile]).mul_add(simd.splat(old_factor), addend).to_array();
            }
            old[value_tiles][MAX_SCORE] = if new_leads { new_max } else { old_max };
            old[value_tiles][WEIGHT_SUM] = old_sum * old_factor + new_sum * new_factor;
        }
    })
}

/// Turns a query's partial over all its pages into the result of attention.
#[inline(always)]
pub fn finish_partial(partial: &[Lanes], sink: Option<f32>, y: &mut [f32]) {
    let statistics = &partial[partial.len() - 1];
    let sink_weight = sink.map_or(0.0, |sink| (sink * LOG2_E - statistics[MAX_SCORE]).exp2());
    let weight_sum = statistics[WEIGHT_SUM] + sink_weight;
    scale_into(partial.as_flattened(), 1.0 / weight_sum, y);
}
