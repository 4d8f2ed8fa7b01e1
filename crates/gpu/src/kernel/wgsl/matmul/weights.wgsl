// Loads from a repacked weight matrix. `layout.rs` describes the bytes, and `pack` writes them.
//
// A tile is 16 rows, and a chunk is 128 columns of a tile. A matrix holds, in order: a header for each row; the column
// factors and the table of a grid, if any; the chunks, tile after tile; the outliers, if any. Offsets count vectors of
// 16 bytes.
//
// A warp loads a chunk. Its lane 4g + t holds a group of 32 columns, 32t to 32t + 31, of two rows: g, for which the
// functions take `half` = 0, and g + 8, for which they take 1. The four lanes with the same g are a quad.
//
// A kernel is compiled for one layout, which these constants describe:
//   BITS              the bits of a code; 16 for f16 weights, and 8 with a grid or a trellis
//   ODD_BITS          whether that is odd. A lane then loads its codes two words at a time.
//   CODE_VECTORS      otherwise, the vectors of codes that a lane loads
//   FRAGMENT_WORDS    the words that a lane's codes take
//   SCALES_OFFSET     where a chunk's scales begin
//   CHUNK_VECTORS     the size of a chunk
//   LANE_SCALE_BYTES  the bytes of scales that each lane has to itself in a chunk
//   QUAD_SCALE_BYTES  those that the four lanes of a quad share
//   SHARING_LANES     the lanes that share an f16 scale. With 2, each half of a quad has half of its bytes.
//   ZERO_POINTS       whether each such scale has a zero point. Those are the last bytes of a chunk.
//   GRID              whether a lane has the bits that `grid.wgsl` decodes, in place of codes
//   SYMBOL_BITS       the bits of a symbol, if it has those that `trellis.wgsl` decodes, and otherwise 0
//   LANE_WORDS        the whole words that a lane has with a grid or a trellis, and otherwise 0. They lie in planes:
//                     LANE_VECTORS of four words, then PAIR_WORDS (2 or 0), and then SINGLE_WORDS (1 or 0).
//   TAIL_BITS         the further bits that a lane has with a grid
//   BIT_PLANES        whether the rows differ in width, and a lane has what `bit_planes.wgsl` decodes
//   GRID_VECTORS      the size of the grid's table
//   COLUMN_FACTORS    whether each column has an f16 factor
//   OUTLIERS          whether each row has a list of corrections to single weights
// `dequantize.wgsl` lists those that say what the codes mean.

#include "common/math.wgsl"
#include "common/prelude.wgsl"
#if BIT_PLANES
    #include "matmul/bit_planes.wgsl"
#end

@group(0) @binding(3) var<storage, read> first_bank: array<vec4<u32>>;
@group(0) @binding(4) var<storage, read> second_bank: array<vec4<u32>>;

struct Matrix {
    // 0 for the first bank, and 1 for the second, which holds the second matrix of a pair.
    side: u32,
    // Where it begins in its bank.
    base: u32,
    tiles: u32,
    // The chunks of each tile.
    chunks: u32,
}

// One lane's share of a chunk.
struct WeightFragment {
    // The codes of its first row, and then those of its second.
    words: array<u32, FRAGMENT_WORDS>,
    lane_scales: vec2<u32>,
    quad_scales: vec2<u32>,
    #if ZERO_POINTS
        // A byte for each of its rows.
        zero_points: u32,
    #end
    #if GRID
        // Has the grid's table. Indices are looked up only when they are used, so that no load waits for another here.
        matrix: Matrix,
    #end
}

alias FragmentPointer = ptr<function, WeightFragment>;

// x multiplies the stored scales. For a ladder, a scale is instead 2^(x + rung · y). z multiplies the row's results.
alias RowHeader = vec4<f32>;

struct Outlier {
    column: u32,
    amount: f32,
}

// A matrix's handle is its address, with the index of its layout in the low byte.
fn matrix_at(side: u32, handle: Address, rows: u32, cols: u32) -> Matrix {
    return Matrix(side, handle.x / 256u * 16u, div_ceil(rows, 16u), div_ceil(cols, 128u));
}

fn matrix_vector(matrix: Matrix, offset: u32) -> vec4<u32> {
    if matrix.side == 0u {
        return first_bank[matrix.base + offset];
    }
    return second_bank[matrix.base + offset];
}

// Loads a word of the array that begins at `offset`.
fn matrix_word(matrix: Matrix, offset: u32, index: u32) -> u32 {
    if matrix.side == 0u {
        return first_bank[matrix.base + offset + index / 4u][index % 4u];
    }
    return second_bank[matrix.base + offset + index / 4u][index % 4u];
}

fn row_header(matrix: Matrix, row: u32) -> RowHeader {
    return bitcast<vec4<f32>>(matrix_vector(matrix, row));
}

fn four_column_factors(matrix: Matrix, column: u32) -> vec4<f32> {
    let low = matrix_word(matrix, 16u * matrix.tiles, column / 2u);
    let high = matrix_word(matrix, 16u * matrix.tiles, column / 2u + 1u);
    return unpack_halves(low, high);
}

// These are left in f16.
fn eight_column_factors(matrix: Matrix, column: u32) -> vec4<u32> {
    return matrix_vector(matrix, 16u * matrix.tiles + column / 8u);
}

// A tile's headers and a chunk's column factors both take 16 vectors.
fn grid_offset(matrix: Matrix) -> u32 {
    return 16u * (matrix.tiles + COLUMN_FACTORS * matrix.chunks);
}

fn chunk_offset(matrix: Matrix, tile: u32, chunk: u32) -> u32 {
    return grid_offset(matrix) + GRID_VECTORS + (tile * matrix.chunks + chunk) * CHUNK_VECTORS;
}

// Loads an entry of an array whose entries have 0, 2, 4 or 8 bytes.
fn load_scales(matrix: Matrix, offset: u32, entry_bytes: u32, index: u32) -> vec2<u32> {
    if entry_bytes == 0u {
        return vec2<u32>();
    }
    if entry_bytes == 2u {
        return vec2(matrix_word(matrix, offset, index / 2u) >> (index % 2u * 16u), 0u);
    }
    if entry_bytes == 4u {
        return vec2(matrix_word(matrix, offset, index), 0u);
    }
    return vec2(matrix_word(matrix, offset, 2u * index), matrix_word(matrix, offset, 2u * index + 1u));
}

// Loads a lane's words from the chunk at `offset`.
fn load_codes(fragment: FragmentPointer, matrix: Matrix, offset: u32, lane: u32) {
    #if LANE_WORDS
        #for vector LANE_VECTORS
            let words_$vector = matrix_vector(matrix, offset + 32u * $vector + lane);
            #for i 4
                (*fragment).words[4 * $vector + $i] = words_$vector[$i];
            #end
        #end
        const PAIR_START = 4u * LANE_VECTORS;
        #for i PAIR_WORDS
            (*fragment).words[PAIR_START + $i] = matrix_word(matrix, offset + 8u * PAIR_START, 2u * lane + $i);
        #end
        #if SINGLE_WORDS
            (*fragment).words[LANE_WORDS - 1u] = matrix_word(matrix, offset + 8u * (LANE_WORDS - 1u), lane);
        #end
        let planes_end = offset + 8u * LANE_WORDS;
        #if GRID
            #if TAIL_BITS
                let tail_start = lane * TAIL_BITS;
                var tail = matrix_word(matrix, planes_end, tail_start / 32u) >> (tail_start % 32u);
                if 32u % TAIL_BITS != 0u {
                    // The shift is made in two steps, since it may be by 32.
                    let next_word = matrix_word(matrix, planes_end, tail_start / 32u + 1u);
                    tail |= (next_word << 1u) << (31u - tail_start % 32u);
                }
                (*fragment).words[LANE_WORDS] = tail;
            #end
            (*fragment).matrix = matrix;
        #else
            // These are a trellis's edges, before the lane's columns and after them.
            #for i 2
                (*fragment).words[LANE_WORDS + $i] = matrix_word(matrix, planes_end, 8u * (lane % 4u + $i) + lane / 4u);
            #end
        #end
    #else
        #if ODD_BITS
            #for pair BITS
                (*fragment).words[2 * $pair] = matrix_word(matrix, offset + 16u * $pair, 2u * lane);
                (*fragment).words[2 * $pair + 1] = matrix_word(matrix, offset + 16u * $pair, 2u * lane + 1u);
            #end
        #else
            #for vector CODE_VECTORS
                let words_$vector = matrix_vector(matrix, offset + 32u * $vector + lane);
                #for i 4
                    (*fragment).words[4 * $vector + $i] = words_$vector[$i];
                #end
            #end
        #end
    #end
}

fn load_fragment(matrix: Matrix, tile: u32, chunk: u32, lane: u32) -> WeightFragment {
    var fragment: WeightFragment;
    #if BIT_PLANES
        let offset = placed_chunk_offset(matrix, tile, chunk);
        load_planes(&fragment, matrix, tile, offset, lane);
    #else
        let offset = chunk_offset(matrix, tile, chunk);
        load_codes(&fragment, matrix, offset, lane);
    #end
    fragment.lane_scales = load_scales(matrix, offset + SCALES_OFFSET, LANE_SCALE_BYTES, lane);
    let quads_offset = offset + SCALES_OFFSET + 2u * LANE_SCALE_BYTES;
    let scale_index = lane / SHARING_LANES;
    fragment.quad_scales = load_scales(matrix, quads_offset, QUAD_SCALE_BYTES * SHARING_LANES / 4u, scale_index);
    #if ZERO_POINTS
        fragment.zero_points = load_scales(matrix, quads_offset + QUAD_SCALE_BYTES / 2u, 2u, scale_index).x;
    #end
    return fragment;
}

// The outliers are stored as compressed sparse rows, after the last tile. Those of this row are entries x to y − 1.
fn outlier_range(matrix: Matrix, row: u32) -> vec2<u32> {
    if OUTLIERS == 0u {
        return vec2<u32>();
    }
    let first = matrix_word(matrix, chunk_offset(matrix, matrix.tiles, 0u), row);
    let end = matrix_word(matrix, chunk_offset(matrix, matrix.tiles, 0u), row + 1u);
    return vec2(first, end);
}

// The entries follow the rows' starts, which take a word for each row of each tile and two more.
fn outlier_at(matrix: Matrix, index: u32) -> Outlier {
    let offset = chunk_offset(matrix, matrix.tiles, 0u) + 4u * matrix.tiles;
    let column = matrix_word(matrix, offset, 2u * index + 2u);
    let amount = bitcast<f32>(matrix_word(matrix, offset, 2u * index + 3u));
    return Outlier(column, amount);
}
