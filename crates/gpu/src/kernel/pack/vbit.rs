//! Packs vbit, which has a term for each width of code. `bit_planes.rs` describes the layout of rows that differ.

use super::chunk::Share;
use super::matrix::{Packed, Shape};
use super::quantized::Quantized;
use crate::kernel::bit_planes::{COMMON_PLANES, EXTRA_PLANES, VECTOR_BYTES, transpose_bits};
use crate::kernel::layout::{
    CHUNK_COLUMNS, FETCH_BYTES, Layout, QUAD_LANES, ROW_HEADER_BYTES, TILE_HEADER_BYTES, TILE_ROWS, unsupported,
};
use crate::kernel::schedule::WARP_THREADS;
use crate::kernel::target::Target;
use lowbeam_codec::{Codec, Levels, OpenMatrix, Row, Scales, Scheme, Term};
use lowbeam_plan::{Result, ensure};
use rayon::prelude::*;

const SCALES: Scales = Scales::Half { group: 32, min: false };
/// The bytes of a chunk's scales.
const SCALE_BYTES: usize = 2 * TILE_ROWS * QUAD_LANES;
/// A header has 24 bits for the sum of the sizes of the earlier tiles' chunks, which is enough for so many rows.
const MAX_ROWS: usize = 1 << 20;

pub fn pack(matrix: &OpenMatrix, terms: &[Term], codec: Codec, target: &Target) -> Result<Packed> {
    let zero_code = |bits: u8| (1u8 << (bits - 1)) - 1;
    let can_widen = |term: &Term| {
        let Scheme { bits, levels, scales, .. } = term.outer.scheme();
        levels == Levels::Offset(zero_code(bits)) && scales == SCALES && term.outer.col_factors().is_none()
    };
    ensure!(terms.iter().all(can_widen), unsupported(codec, "rows that differ in more than their bits"));

    // Each row's term, and its index within that term. A term that lists no rows is the only one.
    let mut sources: Vec<(usize, usize)> = (0..matrix.rows()).map(|row_index| (0, row_index)).collect();
    for (term_index, term) in terms.iter().enumerate() {
        for (term_row, &row_index) in term.rows.iter().flatten().enumerate() {
            sources[row_index as usize] = (term_index, term_row);
        }
    }
    let widths: Vec<u8> = sources.iter().map(|&(term_index, _)| terms[term_index].outer.scheme().bits).collect();
    let has_one_width = widths.iter().all(|&width| width == widths[0]);
    ensure!(has_one_width || widths.len() <= MAX_ROWS, unsupported(codec, format!("more than {MAX_ROWS} rows")));
    let bits = if has_one_width { widths[0] } else { 8 };

    // Levels and scales are negated, which makes the offset a power of two.
    let unpack_row = |row_index: usize, row: &mut Row| {
        let (term_index, term_row) = sources[row_index];
        terms[term_index].outer.unpack_row(term_row, row);
        let top_code = u8::MAX >> (8 - widths[row_index]);
        let shift = bits - widths[row_index];
        row.codes.iter_mut().for_each(|code| *code = (top_code - *code) << shift);
        row.factor /= -f32::from(1u8 << shift);
    };
    let quantized = Quantized {
        codec,
        scheme: Scheme::new(bits, Levels::Offset(1 << (bits - 1)), SCALES),
        shape: Shape::unpadded(matrix.rows(), matrix.cols()),
        column_factors: None,
        unpack_row: &unpack_row,
    };
    let packed = quantized.pack(target)?;
    Ok(if has_one_width { packed } else { to_bit_planes(&packed, &widths) })
}

/// Where the rows of one tile have their extra planes.
struct TilePlaces {
    /// For each row, the place of its entry for each of the [`EXTRA_PLANES`], or 0.
    rows: [[u8; EXTRA_PLANES.len()]; TILE_ROWS],
    chunk_vectors: usize,
}

impl TilePlaces {
    fn new(layout: &Layout, widths: &[u8]) -> Self {
        let mut rows = [[0; EXTRA_PLANES.len()]; TILE_ROWS];
        let mut chunk_vectors = (layout.code_bytes() + SCALE_BYTES) / VECTOR_BYTES;
        for (index, planes) in EXTRA_PLANES.iter().enumerate() {
            for (places, &width) in rows.iter_mut().zip(widths) {
                if planes.end + usize::from(width) > 8 {
                    places[index] = chunk_vectors as u8;
                    chunk_vectors += planes.len();
                }
            }
        }
        Self { rows, chunk_vectors }
    }
}

/// Drops the planes of zeros from a matrix of 8-bit codes.
fn to_bit_planes(wide: &Packed, widths: &[u8]) -> Packed {
    let layout = Layout { bit_planes: true, ..wide.layout };
    let tile_chunks = wide.cols.div_ceil(CHUNK_COLUMNS);
    let tiles: Vec<TilePlaces> = widths.chunks(TILE_ROWS).map(|widths| TilePlaces::new(&layout, widths)).collect();
    let (wide_headers, wide_chunks) = wide.bytes.split_at(tiles.len() * TILE_HEADER_BYTES);

    let mut bytes = wide_headers.to_vec();
    let mut vectors_before = 0;
    for (tile, headers) in tiles.iter().zip(bytes.chunks_mut(TILE_HEADER_BYTES)) {
        let tile_place = (vectors_before << 8 | tile.chunk_vectors) as u32;
        for (places, header) in tile.rows.iter().zip(headers.chunks_mut(ROW_HEADER_BYTES)) {
            header[4..8].copy_from_slice(places);
            header[12..].copy_from_slice(&tile_place.to_le_bytes());
        }
        vectors_before += tile.chunk_vectors;
    }

    let wide_chunk_bytes = wide.layout.chunk_bytes();
    let convert_tile = |(tile, wide_tile): (&TilePlaces, &[u8])| -> Vec<u8> {
        let chunk_bytes = tile.chunk_vectors * VECTOR_BYTES;
        let mut chunks = vec![0; tile_chunks * chunk_bytes];
        for (chunk, wide_chunk) in chunks.chunks_mut(chunk_bytes).zip(wide_tile.chunks(wide_chunk_bytes)) {
            write_chunk(&layout, tile, wide_chunk, chunk);
        }
        chunks
    };
    let wide_tiles = wide_chunks.par_chunks(tile_chunks * wide_chunk_bytes);
    let converted: Vec<Vec<u8>> = tiles.par_iter().zip(wide_tiles).map(convert_tile).collect();
    bytes.reserve(vectors_before * tile_chunks * VECTOR_BYTES + FETCH_BYTES);
    converted.iter().for_each(|chunks| bytes.extend_from_slice(chunks));
    bytes.extend([0; FETCH_BYTES]);
    Packed { layout, rows: wide.rows, cols: wide.cols, bytes }
}

fn write_chunk(layout: &Layout, tile: &TilePlaces, wide_chunk: &[u8], chunk: &mut [u8]) {
    let (wide_codes, scales) = wide_chunk.split_at(wide_chunk.len() - SCALE_BYTES);
    chunk[layout.code_bytes()..][..SCALE_BYTES].copy_from_slice(scales);
    let (wide_vectors, _) = wide_codes.as_chunks::<VECTOR_BYTES>();
    for (row, places) in tile.rows.iter().enumerate() {
        for group in 0..QUAD_LANES {
            let share = Share::of(row, group, layout);
            let codes = [0, 1].map(|half| wide_vectors[(2 * share.lane_row + half) * WARP_THREADS + share.lane]);
            let planes = transpose_bits(bytemuck::cast(codes));
            share.write_words::<COMMON_PLANES>(chunk, std::array::from_fn(|index| planes[8 - COMMON_PLANES + index]));
            for (&place, range) in places.iter().zip(EXTRA_PLANES).filter(|&(&place, _)| place != 0) {
                let words: &[u8] = bytemuck::cast_slice(&planes[range]);
                chunk[usize::from(place) * VECTOR_BYTES + group * words.len()..][..words.len()].copy_from_slice(words);
            }
        }
    }
}
