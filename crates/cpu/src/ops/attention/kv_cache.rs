//! The layout of one KV head in a page of the KV cache.
//!
//! Keys and values are 16- or 8-bit integers with an f32 scale for each key and each value, so they cannot overflow.
//! Both lie as [`gemm`](crate::gemm::gemm) reads its right operand. A head has, in this order:
//!
//! 1. the 64 scales of the keys, and the 64 of the values
//! 2. the keys, as `[4 tiles of positions][key_dim][16]`
//! 3. the values, as `[tiles of value_dim][64 positions][16]`, unless they are the keys

use crate::gemm::Element;
use crate::math::QuantScale;
use crate::simd::{Floats, LANES, Lanes, Simd};
use bytemuck::{bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use lowbeam_plan::{KvCache, PAGE_TOKENS, Plan, Sparsity};

/// The tiles of 16 positions in a page.
pub const PAGE_TILES: usize = PAGE_TOKENS / LANES;

/// Sixteen cached integers, which are the unit of a page.
pub trait KvVector: Element + Send + Sync {
    const MAX_LEVEL: f32;
    /// The room that a head's scales take, in these units.
    const SCALE_VECTORS: usize = 2 * PAGE_TOKENS * size_of::<f32>() / size_of::<Self>();

    /// `level` must lie within `±MAX_LEVEL`.
    fn set(&mut self, lane: usize, level: i16);

    /// Lane `j` of vector `i` becomes lane `i` of vector `j`.
    fn transpose(square: [Self; LANES]) -> [Self; LANES];

    /// The room that one head takes in a page, in these units.
    #[inline(always)]
    fn head_len(key_dim: usize, value_dim: usize) -> usize {
        Self::SCALE_VECTORS + PAGE_TILES * key_dim + value_dim.div_ceil(LANES) * PAGE_TOKENS
    }
}

macro_rules! impl_kv_vector {
    ($type:ty) => {
        impl KvVector for [$type; LANES] {
            const MAX_LEVEL: f32 = <$type>::MAX as f32;

            #[inline(always)]
            fn set(&mut self, lane: usize, level: i16) {
                self[lane] = level as $type;
            }

            #[inline(always)]
            fn transpose(mut square: [Self; LANES]) -> [Self; LANES] {
                // Each round interleaves the two halves of all 256 numbers, which compilers turn into shuffles.
                for _ in 0..LANES.ilog2() {
                    let before = square;
                    let (first, second) = before.as_flattened().split_at(LANES * LANES / 2);
                    let pairs = square.as_flattened_mut().as_chunks_mut::<2>().0;
                    for ((pair, &first), &second) in pairs.iter_mut().zip(first).zip(second) {
                        *pair = [first, second];
                    }
                }
                square
            }
        }
    };
}
impl_kv_vector!(i16);
impl_kv_vector!(i8);

/// The bytes that one layer takes in a page.
pub fn kv_cache_bytes(plan: &Plan, cache: &KvCache) -> usize {
    fn bytes_in<V: KvVector>(cache: &KvCache) -> usize {
        cache.kv_heads * V::head_len(cache.key_dim, cache.stored_value_dim()) * size_of::<V>()
    }
    if plan.has_int8_kv_cache() { bytes_in::<[i8; LANES]>(cache) } else { bytes_in::<[i16; LANES]>(cache) }
}

/// One KV head of one page, for reading.
pub struct HeadPage<'a, V> {
    pub key_scales: &'a [Lanes],
    pub value_scales: &'a [Lanes],
    pub keys: &'a [V],
    pub values: &'a [V],
}

impl<'a, V: KvVector> HeadPage<'a, V> {
    #[inline(always)]
    pub fn new(head: &'a [V], key_dim: usize) -> Self {
        let (scales, levels) = head.split_at(V::SCALE_VECTORS);
        let (key_scales, value_scales) = cast_slice(scales).split_at(PAGE_TILES);
        let (keys, values) = levels.split_at(PAGE_TILES * key_dim);
        let value_scales = if values.is_empty() { key_scales } else { value_scales };
        Self { key_scales, value_scales, keys, values }
    }

    /// Lays the keys out as values: one tile of their dimensions, for the tiles of positions that `out` has room for.
    #[inline(always)]
    pub fn keys_as_values(&self, tile: usize, out: &mut [V]) {
        let keys_by_tile = self.keys.chunks(self.keys.len() / PAGE_TILES);
        for (keys, out) in keys_by_tile.zip(out.as_chunks_mut::<LANES>().0) {
            let dimensions = &keys[tile * LANES..];
            *out = V::transpose(std::array::from_fn(|index| dimensions.get(index).copied().unwrap_or(V::zeroed())));
        }
    }
}

/// Quantises a key and a value into one head of a page. `offset` is their position within the page. `value` is
/// empty if the key serves as the value.
#[inline(always)]
pub fn store<S: Simd, V: KvVector>(simd: S, head: &mut [V], offset: usize, key: &[f32], value: &[f32]) {
    let (scales, levels) = head.split_at_mut(V::SCALE_VECTORS);
    let scales = cast_slice_mut::<_, f32>(scales);
    let (keys, values) = levels.split_at_mut(PAGE_TILES * key.len());

    // A key goes into one lane of `key_dim` vectors.
    let QuantScale { scale, inverse } = quant_scale(simd, key, V::MAX_LEVEL);
    scales[offset] = scale;
    let key_tile = &mut keys[offset / LANES * key.len()..][..key.len()];
    for (stored, key) in key_tile.chunks_mut(LANES).zip(key.chunks(LANES)) {
        let levels = (simd.load_partial(key) * simd.splat(inverse)).to_i16();
        for (stored, level) in stored.iter_mut().zip(levels) {
            stored.set(offset % LANES, level);
        }
    }

    // A value fills one vector in each tile.
    let QuantScale { scale, inverse } = quant_scale(simd, value, V::MAX_LEVEL);
    scales[PAGE_TOKENS + offset] = scale;
    for (tile, value) in value.chunks(LANES).enumerate() {
        let stored = &mut values[tile * PAGE_TOKENS + offset];
        let levels = (simd.load_partial(value) * simd.splat(inverse)).to_i16();
        for (lane, level) in levels.into_iter().enumerate() {
            stored.set(lane, level);
        }
    }
}

/// Copies [`Sparsity::RUN_LEN`] positions from one head of a page to another. Both offsets are multiples of that.
#[inline(always)]
pub fn copy_run<V: KvVector>(source: &[V], from: usize, destination: &mut [V], to: usize, key_dim: usize) {
    const RUN_LEN: usize = Sparsity::RUN_LEN;
    let (scales, levels) = source.split_at(V::SCALE_VECTORS);
    let (keys, values) = levels.split_at(PAGE_TILES * key_dim);
    let (new_scales, new_levels) = destination.split_at_mut(V::SCALE_VECTORS);
    let (new_keys, new_values) = new_levels.split_at_mut(PAGE_TILES * key_dim);

    let scale_rows = cast_slice::<_, f32>(scales).chunks(PAGE_TOKENS);
    for (new, old) in cast_slice_mut::<_, f32>(new_scales).chunks_mut(PAGE_TOKENS).zip(scale_rows) {
        new[to..][..RUN_LEN].copy_from_slice(&old[from..][..RUN_LEN]);
    }
    let lane_bytes = size_of::<V>() / LANES;
    let key_tile = &keys[from / LANES * key_dim..][..key_dim];
    for (new, old) in new_keys[to / LANES * key_dim..].iter_mut().zip(key_tile) {
        let lanes = &bytes_of(old)[from % LANES * lane_bytes..][..RUN_LEN * lane_bytes];
        bytes_of_mut(new)[to % LANES * lane_bytes..][..RUN_LEN * lane_bytes].copy_from_slice(lanes);
    }
    for (new, old) in new_values.chunks_mut(PAGE_TOKENS).zip(values.chunks(PAGE_TOKENS)) {
        new[to..][..RUN_LEN].copy_from_slice(&old[from..][..RUN_LEN]);
    }
}

#[inline(always)]
fn quant_scale<S: Simd>(simd: S, x: &[f32], max_level: f32) -> QuantScale {
    let mut max_abs = simd.splat(0.0);
    for chunk in x.chunks(LANES) {
        max_abs = max_abs.max_abs(simd.load_partial(chunk));
    }
    QuantScale::new(max_abs.reduce_max_abs(), max_level)
}
