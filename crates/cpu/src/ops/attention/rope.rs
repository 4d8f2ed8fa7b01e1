//! QK-norm and RoPE for the heads that go into attention, with cos and sin computed once for all layers.

use crate::math::normalize;
use crate::simd::Simd;
use lowbeam_plan::stage::{AttentionInput, FusedAttention};
use lowbeam_plan::{Norm, Rope, RopePosition, Step};

/// RoPE's cos and sin at the positions of the present step, for each distinct [`Rope`] that has been met.
#[derive(Default)]
pub struct RopeCache {
    positions: Vec<RopePosition>,
    tables: Vec<RopeTable>,
}

struct RopeTable {
    rope: Rope,
    /// For each row, the cosine of each pair and then the sine of each.
    cos_sin: Vec<f32>,
}

/// What is done to each query, or to each key, before attention.
#[derive(Clone, Copy)]
pub struct HeadTransform<'a> {
    norm: Option<&'a Norm>,
    /// The pairs that RoPE rotates, which are none without it.
    pairs: usize,
    cos_sin: &'a [f32],
}

impl RopeCache {
    /// The transforms of a stage's queries and of its keys, at the positions of a step.
    pub fn transforms<'a>(
        &'a mut self,
        stage: &'a FusedAttention,
        step: &Step,
    ) -> (HeadTransform<'a>, HeadTransform<'a>) {
        if !step.rope_positions(0).eq(self.positions.iter().copied()) {
            self.positions.clear();
            self.positions.extend(step.rope_positions(0));
            for table in &mut self.tables {
                table.fill(&self.positions);
            }
        }
        let query_table = stage.q.rope.as_ref().map(|rope| self.find_or_add(rope));
        let key_table = stage.k.rope.as_ref().map(|rope| self.find_or_add(rope));
        (self.transform(&stage.q, query_table), self.transform(&stage.k, key_table))
    }

    /// The index of a RoPE's table.
    fn find_or_add(&mut self, rope: &Rope) -> usize {
        if let Some(index) = self.tables.iter().position(|table| table.rope == *rope) {
            return index;
        }
        let mut table = RopeTable { rope: rope.clone(), cos_sin: Vec::new() };
        table.fill(&self.positions);
        self.tables.push(table);
        self.tables.len() - 1
    }

    fn transform<'a>(&'a self, input: &'a AttentionInput, table: Option<usize>) -> HeadTransform<'a> {
        let norm = input.norm.as_ref();
        match table.map(|index| &self.tables[index]) {
            Some(table) => HeadTransform { norm, pairs: table.rope.frequencies.len(), cos_sin: &table.cos_sin },
            None => HeadTransform { norm, pairs: 0, cos_sin: &[] },
        }
    }
}

impl RopeTable {
    fn fill(&mut self, positions: &[RopePosition]) {
        let pairs = self.rope.frequencies.len();
        self.cos_sin.resize(positions.len() * 2 * pairs, 0.0);
        for (row, &position) in self.cos_sin.chunks_mut(2 * pairs).zip(positions) {
            for pair in 0..pairs {
                let (cos, sin) = self.rope.cos_sin(position, pair);
                row[pair] = cos;
                row[pairs + pair] = sin;
            }
        }
    }
}

impl HeadTransform<'_> {
    /// `y = rope(norm(x))` for one head of a row.
    #[inline(always)]
    pub fn apply<S: Simd>(self, simd: S, row: usize, x: &[f32], y: &mut [f32]) {
        normalize(simd, self.norm, x, y);
        let (firsts, seconds) = y.split_at_mut(self.pairs);
        let (cos, sin) = self.cos_sin[row * 2 * self.pairs..].split_at(self.pairs);
        for ((first, second), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(cos.iter().zip(sin)) {
            let rotated_first = *first * cos - *second * sin;
            *second = *second * cos + *first * sin;
            *first = rotated_first;
        }
    }
}
