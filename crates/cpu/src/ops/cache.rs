//! One head's share of a cache page.
//!
//! Keys and values are 16- or 8-bit integers with an f32 scale for each vector, so they cannot overflow. Both
//! are laid out as [`gemm`](crate::gemm::gemm) reads them. In order: the scales of the keys and of the values, the
//! keys as `[4 tiles of positions][head_dim][16]`, and the values as `[tiles of head_dim][64 positions][16]`.

use crate::gemm::Element;
use crate::math::quantum;
use crate::memory::Shared;
use crate::simd::{Floats, LANES, Lanes, Simd};
use bytemuck::{cast_slice, cast_slice_mut};
use lowbeam_plan::PAGE_TOKENS;

pub const PAGE_TILES: usize = PAGE_TOKENS / LANES;

/// The unit of a page: 16 integers.
pub trait Words: Element + Send + Sync {
    const MOST: f32;
    const SCALE_UNITS: usize = 2 * PAGE_TOKENS * size_of::<f32>() / size_of::<Self>();

    /// `word` is within `±MOST`.
    fn set(&mut self, lane: usize, word: i16);

    /// The units that one head takes.
    #[inline(always)]
    fn head_units(head_dim: usize) -> usize {
        Self::SCALE_UNITS + PAGE_TILES * head_dim + head_dim.div_ceil(LANES) * PAGE_TOKENS
    }
}

macro_rules! words {
    ($type:ty) => {
        impl Words for [$type; LANES] {
            const MOST: f32 = <$type>::MAX as f32;

            #[inline(always)]
            fn set(&mut self, lane: usize, word: i16) {
                self[lane] = word as $type;
            }
        }
    };
}
words!(i16);
words!(i8);

pub fn head_bytes(head_dim: usize, byte_cache: bool) -> usize {
    LANES * if byte_cache { <[i8; LANES]>::head_units(head_dim) } else { 2 * <[i16; LANES]>::head_units(head_dim) }
}

pub struct HeadPage<'a, W> {
    pub key_scales: &'a [Lanes],
    pub value_scales: &'a [Lanes],
    pub keys: &'a [W],
    pub values: &'a [W],
}

impl<'a, W: Words> HeadPage<'a, W> {
    /// # Safety
    /// No task may be writing this head of the page.
    #[inline(always)]
    pub unsafe fn new(page: &Shared<'a, W>, start: usize, head_dim: usize) -> Self {
        // SAFETY: the caller's promise.
        let (scales, rest) = unsafe { page.view(start, W::head_units(head_dim)) }.split_at(W::SCALE_UNITS);
        let ((key_scales, value_scales), (keys, values)) =
            (cast_slice(scales).split_at(PAGE_TILES), rest.split_at(PAGE_TILES * head_dim));
        Self { key_scales, value_scales, keys, values }
    }
}

/// Stores the key and value of position `slot` in one head's units.
#[inline(always)]
pub fn store<S: Simd, W: Words>(s: S, head: &mut [W], slot: usize, key: &[f32], value: &[f32]) {
    let (scales, rest) = head.split_at_mut(W::SCALE_UNITS);
    let (scales, (keys, values)) = (cast_slice_mut::<_, f32>(scales), rest.split_at_mut(PAGE_TILES * key.len()));
    let ((key_scale, key_inverse), (value_scale, value_inverse)) =
        (scale_of(s, key, W::MOST), scale_of(s, value, W::MOST));
    (scales[slot], scales[PAGE_TOKENS + slot]) = (key_scale, value_scale);
    let keys = keys[slot / LANES * key.len()..][..key.len()].chunks_mut(LANES);
    for (tile, (keys, (key, value))) in keys.zip(key.chunks(LANES).zip(value.chunks(LANES))).enumerate() {
        let words = (s.read(key) * s.splat(key_inverse)).to_i16();
        keys.iter_mut().zip(words).for_each(|(keys, word)| keys.set(slot % LANES, word));
        let (stored, words) =
            (&mut values[tile * PAGE_TOKENS + slot], (s.read(value) * s.splat(value_inverse)).to_i16());
        words.into_iter().enumerate().for_each(|(lane, word)| stored.set(lane, word));
    }
}

#[inline(always)]
fn scale_of<S: Simd>(s: S, x: &[f32], most: f32) -> (f32, f32) {
    let mut peak = s.splat(0.0);
    for x in x.chunks(LANES) {
        peak = peak.max_abs(s.read(x));
    }
    quantum(peak.greatest_abs(), most)
}
