//! One head's share of a cache page.
//!
//! Keys and values are 16-bit integers with an f32 scale for each vector: as small as f16, and unable to overflow. Both
//! are laid out as [`gemm`](crate::gemm::gemm) reads them. In order: the scales of the keys and of the values, the
//! keys as `[4 tiles of positions][head_dim][16]`, and the values as `[tiles of head_dim][64 positions][16]`.

use crate::math::quantum;
use crate::memory::Shared;
use crate::simd::{Floats, LANES, Lanes, Simd};
use bytemuck::{cast_slice, cast_slice_mut};
use lowbeam_plan::PAGE_TOKENS;

/// The unit of a page.
pub type Words = [i16; LANES];

pub const PAGE_TILES: usize = PAGE_TOKENS / LANES;
const SCALE_UNITS: usize = 2 * PAGE_TOKENS * size_of::<f32>() / size_of::<Words>();

/// The units that one head takes.
pub fn head_units(head_dim: usize) -> usize {
    SCALE_UNITS + PAGE_TILES * head_dim + head_dim.div_ceil(LANES) * PAGE_TOKENS
}

pub struct HeadPage<'a> {
    pub key_scales: &'a [Lanes],
    pub value_scales: &'a [Lanes],
    pub keys: &'a [Words],
    pub values: &'a [Words],
}

impl<'a> HeadPage<'a> {
    /// # Safety
    /// No task may be writing this head of the page.
    #[inline(always)]
    pub unsafe fn new(page: &Shared<'a, Words>, start: usize, head_dim: usize) -> Self {
        // SAFETY: the caller's promise.
        let (scales, rest) = unsafe { page.view(start, head_units(head_dim)) }.split_at(SCALE_UNITS);
        let ((key_scales, value_scales), (keys, values)) =
            (cast_slice(scales).split_at(PAGE_TILES), rest.split_at(PAGE_TILES * head_dim));
        Self { key_scales, value_scales, keys, values }
    }
}

/// Stores the key and value of position `slot` in one head's units.
#[inline(always)]
pub fn store<S: Simd>(s: S, head: &mut [Words], slot: usize, key: &[f32], value: &[f32]) {
    let (scales, rest) = head.split_at_mut(SCALE_UNITS);
    let (scales, (keys, values)) = (cast_slice_mut::<_, f32>(scales), rest.split_at_mut(PAGE_TILES * key.len()));
    let ((key_scale, key_inverse), (value_scale, value_inverse)) = (scale_of(s, key), scale_of(s, value));
    (scales[slot], scales[PAGE_TOKENS + slot]) = (key_scale, value_scale);
    let keys = keys[slot / LANES * key.len()..][..key.len()].chunks_mut(LANES);
    for (tile, (keys, (key, value))) in keys.zip(key.chunks(LANES).zip(value.chunks(LANES))).enumerate() {
        let words = (s.read(key) * s.splat(key_inverse)).to_i16();
        keys.iter_mut().zip(words).for_each(|(keys, word)| keys[slot % LANES] = word);
        values[tile * PAGE_TOKENS + slot] = (s.read(value) * s.splat(value_inverse)).to_i16();
    }
}

#[inline(always)]
fn scale_of<S: Simd>(s: S, x: &[f32]) -> (f32, f32) {
    let mut peak = s.splat(0.0);
    for x in x.chunks(LANES) {
        peak = peak.max_abs(s.read(x));
    }
    quantum(peak.greatest_abs(), i16::MAX.into())
}
