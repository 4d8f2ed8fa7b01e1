//! Orthogonal transforms of a matmul's input, for weights that are stored in another basis than the model's own.

use crate::{Result, ensure};
use std::sync::Arc;

/// The longest block of a Hadamard transform. It must fit the shared memory of any GPU.
pub const MAX_HADAMARD_BLOCK_LEN: usize = 2048;

/// The map `T` for which a matrix is `stored · T`. It permutes the inputs, flips some of their signs, and then applies
/// the normalised Walsh–Hadamard transform to each block of them. Cloning is cheap.
///
/// GPTQ's act-order has only the permutation. Bonsai 2 has the signs and the Hadamard transform.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InputTransform {
    sources: Arc<[u32]>,
    block_len: usize,
}

impl InputTransform {
    /// Marks the [sources](Self::sources) whose sign is flipped. It is also the sign bit of an f32.
    pub const NEGATED: u32 = 1 << 31;

    /// Stored column `i` belongs to input `order[i]`.
    pub fn permutation(order: Vec<u32>) -> Result<Self> {
        Self::hadamard(order, None, 1)
    }

    /// Takes the inputs in this `order`, negates those at whose new place `negated` is set, and transforms each block.
    pub fn hadamard(order: Vec<u32>, negated: Option<&[bool]>, block_len: usize) -> Result<Self> {
        let width = order.len();
        ensure!(
            block_len.is_power_of_two() && block_len <= MAX_HADAMARD_BLOCK_LEN,
            "a Hadamard block of {block_len} is not a power of two up to the limit of {MAX_HADAMARD_BLOCK_LEN}"
        );
        ensure!(width.is_multiple_of(block_len), "{width} inputs are not whole Hadamard blocks of {block_len}");
        ensure!(is_permutation(&order), "the order of {width} inputs does not have each of them once");
        let mut sources = order;
        if let Some(negated) = negated {
            ensure!(negated.len() == width, "{} signs do not fit {width} inputs", negated.len());
            for (source, _) in sources.iter_mut().zip(negated).filter(|(_, is_negated)| **is_negated) {
                *source |= Self::NEGATED;
            }
        }
        Ok(Self { sources: sources.into(), block_len })
    }

    pub fn width(&self) -> usize {
        self.sources.len()
    }

    /// For each stored column, the index of its input, perhaps with [`NEGATED`](Self::NEGATED).
    pub fn sources(&self) -> &[u32] {
        &self.sources
    }

    /// The length of a Hadamard block, which is 1 for a plain permutation.
    pub fn block_len(&self) -> usize {
        self.block_len
    }

    /// Writes `T · x`, which the stored weights multiply.
    #[inline(always)]
    pub fn apply(&self, x: &[f32], out: &mut [f32]) {
        for (out, &source) in out.iter_mut().zip(self.sources()) {
            *out = flip_sign(x[(source & !Self::NEGATED) as usize], source);
        }
        hadamard_blocks(out, self.block_len);
    }

    /// Turns a stored row of weights into the row that it stands for. That is `Tᵀ`, which is also the inverse of `T`.
    pub fn restore(&self, row: &mut [f32]) {
        let mut stored = row.to_vec();
        hadamard_blocks(&mut stored, self.block_len);
        for (&value, &source) in stored.iter().zip(self.sources()) {
            row[(source & !Self::NEGATED) as usize] = flip_sign(value, source);
        }
    }
}

fn is_permutation(order: &[u32]) -> bool {
    let mut is_missing = vec![true; order.len()];
    let take = |&index: &u32| {
        index < InputTransform::NEGATED && is_missing.get_mut(index as usize).is_some_and(std::mem::take)
    };
    order.iter().all(take)
}

#[inline(always)]
fn flip_sign(value: f32, source: u32) -> f32 {
    f32::from_bits(value.to_bits() ^ (source & InputTransform::NEGATED))
}

/// The fast Walsh–Hadamard transform of each block, in Sylvester's order, and scaled to be orthogonal.
#[inline(always)]
fn hadamard_blocks(values: &mut [f32], block_len: usize) {
    if block_len == 1 {
        return;
    }
    // The short distances are given as constants, so that the compiler can vectorise across the pairs.
    butterflies(values, 1);
    if block_len > 2 {
        butterflies(values, 2);
    }
    if block_len > 4 {
        butterflies(values, 4);
    }
    for stage in 3..block_len.ilog2() {
        butterflies(values, 1 << stage);
    }
    let scale = (block_len as f32).sqrt().recip();
    for value in values {
        *value *= scale;
    }
}

/// Replaces each pair of values that lie so far apart by their sum and their difference.
#[inline(always)]
fn butterflies(values: &mut [f32], distance: usize) {
    for pairs in values.chunks_exact_mut(2 * distance) {
        let (firsts, seconds) = pairs.split_at_mut(distance);
        for (first, second) in firsts.iter_mut().zip(seconds) {
            let difference = *first - *second;
            *first += *second;
            *second = difference;
        }
    }
}
