//! Multiplies one tile of a matrix in a GPU's layout by one row of activations. `layout.rs` in the `gpu` crate
//! describes a tile.

use super::codes::{self, Dots};
use super::input::InputChunk;
use super::scales::{Sums, TileScales};
use lowbeam_cpu::simd::{Floats, Lanes, Simd};
use lowbeam_cpu::{PREFETCH_BYTES, Prefetcher};
use lowbeam_gpu::kernel::pack::Sections;
use lowbeam_gpu::kernel::{ScaleKind, TILE_HEADER_BYTES, TILE_ROWS};

/// The rows' headers expect a GPU's reading of codes as subnormal f16.
const SUBNORMAL_STEP: f32 = 1.0 / (1 << 24) as f32;

/// Returns the results of the tile's 16 rows. `matrix` begins with the packed matrix, whose layout has plain chunks.
pub fn multiply_tile<S: Simd>(simd: S, sections: &Sections, matrix: &[u8], tile: usize, x: &[InputChunk]) -> Lanes {
    let layout = &sections.layout;
    let chunk_bytes = layout.chunk_bytes();
    let code_bytes = layout.code_bytes();
    let tile_bytes = x.len() * chunk_bytes;
    let first_chunk = sections.rows.div_ceil(TILE_ROWS) * TILE_HEADER_BYTES + tile * tile_bytes;
    let chunks = &matrix[first_chunk..][..tile_bytes];
    let header_bytes = &matrix[tile * TILE_HEADER_BYTES..][..TILE_HEADER_BYTES];
    let headers: &[[f32; 4]] = bytemuck::cast_slice(header_bytes);

    // A thread mostly takes the next tile next.
    Prefetcher { next: header_bytes.as_ptr_range().end, pace: TILE_HEADER_BYTES }.advance_any_pace(simd);
    let mut prefetcher = Prefetcher { next: chunks.as_ptr().wrapping_add(PREFETCH_BYTES), pace: chunk_bytes };
    let dot_codes = codes::kernel(layout);
    let codebook = layout.codebook.unwrap_or_default();
    let scales = TileScales::new(layout, headers);
    let mut sums: Sums<S> = [[simd.load(&Lanes::default()); 2]; 2];
    let mut dots: Dots<S> = [sums; 2];
    for (chunk, x) in chunks.chunks_exact(chunk_bytes).zip(x) {
        prefetcher.advance_any_pace(simd);
        let (codes, chunk_scales) = chunk.split_at(code_bytes);
        dot_codes(simd, &codebook, bytemuck::cast_slice(codes), x, &mut dots);
        scales.accumulate(simd, chunk_scales, x, &dots, &mut sums);
    }

    std::array::from_fn(|row| {
        let [scale_factor, _, result_factor, _] = headers[row];
        let scale_factor = if layout.scales == ScaleKind::Ladder { 1.0 } else { scale_factor };
        let quad = &sums[row / 4 % 2][row / 8].to_array()[4 * (row % 4)..][..4];
        quad.iter().sum::<f32>() * (scale_factor * SUBNORMAL_STEP) * result_factor
    })
}
