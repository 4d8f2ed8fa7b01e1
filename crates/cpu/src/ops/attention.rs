//! Attention over the paged cache, a page at a time.
//!
//! A query's softmax over one page gives a partial result that depends on nothing else, and a query's partial results
//! are merged in the order of the pages. So the pages can be shared among threads, or the queries batched, and the bits
//! stay the same.

use super::Context;
use super::cache::{self, HeadPage, PAGE_TILES, Words};
use crate::gemm::{Left, Right, gemm};
use crate::math::{activate, exp2, normalize, scale};
use crate::memory::{Aligned, Shared, Slabs};
use crate::simd::{Floats, LANES, Lanes, Simd, vectorized};
use lowbeam_plan::stage::{AttentionInput, FusedAttention};
use lowbeam_plan::{Activation, Attention, PAGE_TOKENS, Rope, Step};
use std::f32::consts::LOG2_E;
use std::ops::Range;

/// About the queries that meet a page together.
const UNIT_QUERIES: usize = 48;

#[derive(Default)]
pub struct Workspace {
    positions: Vec<usize>,
    /// The turns at those positions for each rotation met so far: for each row, the cosines and then the sines.
    turns: Vec<(Rope, Vec<f32>)>,
    /// `[kv head][row][query of the group][head_dim]`, ready for the keys.
    queries: Aligned,
    units: Vec<Unit>,
    partials: Aligned,
}

/// Rows of one span, within one page, for one key/value head.
struct Unit {
    span: usize,
    kv_head: usize,
    rows: Range<usize>,
    /// The pages that the rows see.
    pages: Range<usize>,
    /// The number of pages that the units before it see.
    pages_before: usize,
}

impl Workspace {
    fn turns_of(&mut self, heads: &AttentionInput, step: &Step) -> Option<usize> {
        if !step.positions().eq(self.positions.iter().copied()) {
            self.positions.clear();
            self.positions.extend(step.positions());
            self.turns.iter_mut().for_each(|(rope, turns)| fill_turns(rope, step, turns));
        }
        let rope = heads.rope.as_ref()?;
        Some(self.turns.iter().position(|(known, _)| known == rope).unwrap_or_else(|| {
            let mut turns = Vec::new();
            fill_turns(rope, step, &mut turns);
            self.turns.push((rope.clone(), turns));
            self.turns.len() - 1
        }))
    }

    /// Cuts the step into units of at most `most` rows, and returns the number of pages that they see.
    fn cut(&mut self, attention: &Attention, step: &Step, most: usize) -> usize {
        self.units.clear();
        let mut pages_before = 0;
        for kv_head in 0..attention.kv_heads {
            for (index, span) in step.spans.iter().enumerate() {
                let mut row = span.rows.start;
                while row < span.rows.end {
                    let position = span.position_of(row);
                    let end = span.rows.end.min(row + most.min(PAGE_TOKENS - position % PAGE_TOKENS));
                    let pages = attention.first_visible(position) / PAGE_TOKENS..position / PAGE_TOKENS + 1;
                    self.units.push(Unit { span: index, kv_head, rows: row..end, pages: pages.clone(), pages_before });
                    (row, pages_before) = (end, pages_before + pages.len());
                }
            }
        }
        pages_before
    }
}

fn fill_turns(rope: &Rope, step: &Step, turns: &mut Vec<f32>) {
    let half = rope.frequencies.len();
    turns.resize(step.tokens.len() * 2 * half, 0.0);
    for (turns, position) in turns.chunks_mut(2 * half).zip(step.positions()) {
        (0..half).for_each(|i| (turns[i], turns[half + i]) = rope.cos_sin(position as u32, i));
    }
}

/// `y = rope(norm(x))` for one head.
#[inline(always)]
fn prepare_head<S: Simd>(s: S, heads: &AttentionInput, turns: &[f32], row: usize, x: &[f32], y: &mut [f32]) {
    normalize(s, heads.norm.as_ref(), x, y);
    let half = heads.rope.as_ref().map_or(0, |rope| rope.frequencies.len());
    let ((first, second), (cos, sin)) = (y.split_at_mut(half), turns[row * 2 * half..].split_at(half));
    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

impl<S: Simd> Context<'_, S> {
    /// The layer's heads begin at byte `start` of each of `pages`.
    pub fn attend<W: Words>(&mut self, stage: &FusedAttention, pages: &Slabs, start: usize, work: &mut Workspace) {
        let Self { s, step, values, .. } = *self;
        let attention = &stage.attention;
        let (dim, group, count) = (attention.head_dim, attention.heads / attention.kv_heads, step.tokens.len());
        let page_of = |unit: &Unit, page: usize| {
            let table = step.block_table(&step.spans[unit.span], attention.window.is_some());
            (pages.share::<W>(table[page]), start / size_of::<W>() + unit.kv_head * W::head_units(dim))
        };
        let queries_of =
            |unit: &Unit| ((unit.kv_head * count + unit.rows.start) * group * dim, unit.rows.len() * group * dim);

        let turns = [&stage.q, &stage.k].map(|heads| work.turns_of(heads, step));
        work.cut(attention, step, PAGE_TOKENS);
        let [q_turns, k_turns] = turns.map(|index| index.map_or(&[][..], |index| &work.turns[index].1));
        let (q, k, v) = (values.input(stage.q.x), values.input(stage.k.x), values.input(stage.v));
        let queries = Shared::new(work.queries.take::<f32>(count * attention.heads * dim));
        self.pool.run(work.units.len(), |scratch, task| {
            let unit = &work.units[task];
            let ((page, start), (first, len), key) =
                (page_of(unit, unit.pages.end - 1), queries_of(unit), scratch.floats.take(dim));
            // SAFETY: a checked step writes each page from one span, so each head of it belongs to one unit; and no two
            // units have the same rows of the same head.
            let (head, queries) = unsafe { (page.part(start, W::head_units(dim)), queries.part(first, len)) };
            vectorized!(s, {
                for (row, queries) in unit.rows.clone().zip(queries.chunks_mut(group * dim)) {
                    for (x, y) in q.row(row)[unit.kv_head * group * dim..].chunks(dim).zip(queries.chunks_mut(dim)) {
                        prepare_head(s, &stage.q, q_turns, row, x, y);
                    }
                    prepare_head(s, &stage.k, k_turns, row, &k.row(row)[unit.kv_head * dim..][..dim], key);
                    let slot = step.spans[unit.span].position_of(row) % PAGE_TOKENS;
                    cache::store(s, head, slot, key, &v.row(row)[unit.kv_head * dim..][..dim]);
                }
            })
        });

        let seen = work.cut(attention, step, (UNIT_QUERIES / group).clamp(1, PAGE_TOKENS).next_power_of_two());
        let (units, queries) = (&work.units, &*work.queries.take::<f32>(count * attention.heads * dim));
        let stride = dim.div_ceil(LANES) + 1;
        let visit = |unit: &Unit, page: usize, scores: &mut [Lanes], partials: &mut [Lanes]| {
            let ((shared, start), (first, len)) = (page_of(unit, page), queries_of(unit));
            // SAFETY: the writing of the cache has ended.
            let head = unsafe { HeadPage::new(&shared, start, dim) };
            let position = step.spans[unit.span].position_of(unit.rows.start);
            visit_page(s, attention, &queries[first..][..len], [position, page * PAGE_TOKENS], &head, scores, partials);
        };

        // A few long sequences that decode would leave threads idle, so their pages become tasks.
        let threads = self.pool.threads();
        let by_page = count == step.spans.len() && threads > 1 && units.len() < 4 * threads && seen > 2 * units.len();
        let partials = work.partials.take::<Lanes>(if by_page { seen * group * stride } else { 0 });
        if by_page {
            let partials = Shared::new(partials);
            self.pool.run(seen, |scratch, task| {
                let unit = &units[units.partition_point(|unit| unit.pages_before <= task) - 1];
                // SAFETY: each task has its own part.
                let partials = unsafe { partials.part(task * group * stride, group * stride) };
                visit(
                    unit,
                    unit.pages.start + task - unit.pages_before,
                    scratch.floats.take(group * PAGE_TILES),
                    partials,
                );
            });
        }

        let (out, gate) = (values.output(stage.out), stage.gate.map(|gate| values.input(gate)));
        self.pool.run(units.len(), |scratch, task| {
            let (unit, queries) = (&units[task], units[task].rows.len() * group);
            let (scores, rest) =
                scratch.floats.take::<Lanes>(queries * (PAGE_TILES + 2 * stride)).split_at_mut(queries * PAGE_TILES);
            let (merged, fresh) = rest.split_at_mut(queries * stride);
            merged.fill([0.0; LANES]);
            for (i, page) in unit.pages.clone().enumerate() {
                if by_page {
                    merge(s, stride, &partials[(unit.pages_before + i) * group * stride..], merged);
                } else {
                    visit(unit, page, scores, fresh);
                    merge(s, stride, fresh, merged);
                }
            }
            vectorized!(s, {
                for (query, merged) in merged.chunks(stride).enumerate() {
                    let (row, column) = (unit.rows.start + query / group, (unit.kv_head * group + query % group) * dim);
                    // SAFETY: each head of each row belongs to one unit.
                    let y = unsafe { out.part(row, column, dim) };
                    scale(merged.as_flattened(), 1.0 / merged[stride - 1][TOTAL], y);
                    let gate = gate.map(|gate| &gate.row(row)[column..]).unwrap_or_default();
                    y.iter_mut().zip(gate).for_each(|(y, gate)| *y *= gate);
                }
            })
        });
    }
}

/// A partial result is the weighted values and then one more vector, with these lanes: the greatest score (in bits),
/// and the total of the weights relative to it, which is 0 if no key was seen.
const PEAK: usize = 0;
const TOTAL: usize = 1;

/// The partial results of consecutive rows' queries, from `position` on, over the page that begins at `base`.
fn visit_page<S: Simd>(
    s: S,
    attention: &Attention,
    queries: &[f32],
    [position, base]: [usize; 2],
    page: &HeadPage<impl Words>,
    scores: &mut [Lanes],
    partials: &mut [Lanes],
) {
    let (dim, group) = (attention.head_dim, attention.heads / attention.kv_heads);
    let (count, stride) = (queries.len() / dim, dim.div_ceil(LANES) + 1);
    let visible = |position: usize| {
        let slot = |position: usize| position.saturating_sub(base).min(PAGE_TOKENS);
        slot(attention.first_visible(position))..slot(position + 1)
    };
    let any = visible(position).start..visible(position + count / group - 1).end;

    let keys = Right { data: page.keys, stride: dim, tiles: any.end.div_ceil(LANES) };
    gemm(s, Left { data: queries, stride: dim, rows: count }, keys, dim, scores, PAGE_TILES);
    vectorized!(s, {
        let rows = scores.as_chunks_mut::<PAGE_TILES>().0.chunks_mut(group).zip(partials.chunks_mut(group * stride));
        for (row, (scores, partials)) in rows.enumerate() {
            let seen = visible(position + row);
            for (scores, partial) in scores.iter_mut().zip(partials.chunks_mut(stride)) {
                (partial[stride - 1][PEAK], partial[stride - 1][TOTAL]) =
                    soften(s, attention, page, seen.clone(), scores);
            }
        }
    });
    let weights = Left { data: &scores.as_flattened()[any.start..], stride: PAGE_TOKENS, rows: count };
    let values = Right { data: &page.values[any.start..], stride: PAGE_TOKENS, tiles: stride - 1 };
    gemm(s, weights, values, any.len(), partials, stride);
}

/// Turns one query's raw scores into the weights of the stored values, and returns their peak and total.
#[inline(always)]
fn soften<S: Simd>(
    s: S,
    attention: &Attention,
    page: &HeadPage<impl Words>,
    seen: Range<usize>,
    scores: &mut [Lanes; PAGE_TILES],
) -> (f32, f32) {
    // Unseen slots hold whatever an earlier sequence left, so they are overwritten and never merely multiplied.
    let mask = |scores: &mut [Lanes; PAGE_TILES], with: f32| {
        if seen.len() < PAGE_TOKENS {
            scores.as_flattened_mut()[..seen.start].fill(with);
            scores.as_flattened_mut()[seen.end..].fill(with);
        }
    };
    for tile in 0..PAGE_TILES {
        let score = s.load(&scores[tile]) * s.load(&page.key_scales[tile]);
        scores[tile] = match attention.softcap {
            None => score * s.splat(attention.scale * LOG2_E),
            Some(cap) => {
                activate(s, Some(Activation::Softcap(cap)), score * s.splat(attention.scale)) * s.splat(LOG2_E)
            }
        }
        .to_array();
    }
    mask(scores, f32::NEG_INFINITY);
    let (mut peak, mut total) = (s.splat(f32::MIN), s.splat(0.0));
    for score in &*scores {
        peak = s.load(score).max(peak);
    }
    let peak = peak.greatest();
    for tile in 0..PAGE_TILES {
        let weight = exp2(s, s.load(&scores[tile]) - s.splat(peak));
        total = total + weight;
        scores[tile] = (weight * s.load(&page.value_scales[tile])).to_array();
    }
    mask(scores, 0.0);
    (peak, total.sum())
}

fn merge<S: Simd>(s: S, stride: usize, partials: &[Lanes], merged: &mut [Lanes]) {
    vectorized!(s, {
        for (new, old) in partials.chunks_exact(stride).zip(merged.chunks_exact_mut(stride)) {
            let (new_tail, old_tail) = (&new[stride - 1], old[stride - 1]);
            if new_tail[TOTAL] == 0.0 {
                continue;
            }
            let lead = if old_tail[TOTAL] == 0.0 { f32::INFINITY } else { new_tail[PEAK] - old_tail[PEAK] };
            let lesser = (-lead.abs()).exp2();
            let (keep, take, peak) =
                if lead > 0.0 { (lesser, 1.0, new_tail[PEAK]) } else { (1.0, lesser, old_tail[PEAK]) };
            for tile in 0..stride - 1 {
                old[tile] = s.load(&old[tile]).mul_add(s.splat(keep), s.load(&new[tile]) * s.splat(take)).to_array();
            }
            (old[stride - 1][PEAK], old[stride - 1][TOTAL]) = (peak, old_tail[TOTAL] * keep + new_tail[TOTAL] * take);
        }
    })
}
