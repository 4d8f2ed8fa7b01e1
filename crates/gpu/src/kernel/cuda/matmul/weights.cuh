// Addresses within a repacked weight matrix. `layout.rs` describes the bytes, and `pack` writes them.
//
// A tile is 16 rows, and a chunk is 128 columns of a tile. A matrix holds, in order: a header for each row; the column
// factors, if any; the chunks, tile after tile; the outliers, if any.
//
// The type `L` is one of the generated structs `Layout0`, `Layout1` and so on, whose constants describe a layout:
//   BITS              the bits of a code; 16 for f16 weights, and 8 for a grid or a trellis once it is decoded
//   FLOAT_CODES       whether a code is an E4M3 number, as in FP8
//   GRID_ENTRIES      the entries of its grid, or 0 if it has none; `grid.cuh` lists the other constants of a grid
//   SYMBOL_BITS       the bits of a symbol of its trellis, or 0 if it has none: see `trellis.cuh`
//   BIT_PLANES        whether the rows differ in width, so that tiles differ in size: see `bit_planes.cuh`
//   CODE_BYTES        the bytes of a chunk that come before its scales
//   SCALES            one of the SCALES_ constants below
//   LANE_SCALE_BYTES  the bytes of scales that each lane has to itself in a chunk
//   QUAD_SCALE_BYTES  those that the four lanes of a quad share
//   SHARING_LANES     the neighbouring lanes that have the same f16 scale
//   ZERO_POINT_BYTES  the bytes of a chunk's zero points, which take the place of OFFSET if there are any
//   OFFSET            a weight is `scale · (code − OFFSET) + minimum`
//   HAS_MIN           whether groups have a minimum
//   ZERO_RUNG         whether rung 0 of a ladder stands for a scale of 0
//   HAS_CODEBOOK      whether a code is first looked up in the 16 bytes of CODEBOOK_0 to CODEBOOK_3
//   SMALL_CODEBOOK    whether all of those are under 128
//   COLUMN_FACTORS    whether each column has an f16 factor
//   OUTLIERS          whether each row has a list of corrections to single weights

#include "common/cp_async.cuh"
#include "common/math.cuh"

// How a layout stores its scales. The numbers are those of `ScaleKind` in Rust.
constexpr int SCALES_FLOATS = 0;         // The weights are f16, and have none.
constexpr int SCALES_ROW = 1;            // There is only the row's, in its header.
constexpr int SCALES_GROUP = 2;          // An f16 for each 32 columns.
constexpr int SCALES_WIDE = 3;           // An f16 for each 128 columns.
constexpr int SCALES_LADDER = 4;         // A byte for each 32 columns, the rung, which goes into the exponent.
constexpr int SCALES_TWO_LEVEL_32 = 5;   // An f16 times an integer for each 32 columns, as in Q4_K.
constexpr int SCALES_TWO_LEVEL_16 = 6;   // An f16 times an integer for each 16 columns, as in Q6_K.
constexpr int SCALES_GROUP_64 = 7;       // An f16 for each 64 columns.
constexpr int SCALES_E4M3 = 8;           // An 8-bit float for each 16 columns, as in NVFP4.
constexpr int SCALES_ODD_STEPS_32 = 9;   // An f16 times an odd number for each 32 columns, as in IQ3_S.
constexpr int SCALES_ODD_STEPS_16 = 10;  // An f16 times an odd number for each 16 columns, as in IQ2_XS.

template <class L>
constexpr bool HAS_SCALES_OF_16 =
    L::SCALES == SCALES_TWO_LEVEL_16 || L::SCALES == SCALES_E4M3 || L::SCALES == SCALES_ODD_STEPS_16;

struct __align__(16) RowHeader {
    // Multiplies the stored scales. For a ladder, a scale is instead 2^(scale + rung · ladder_step).
    float scale;
    // With BIT_PLANES, its bytes are instead the places of the row's extra planes.
    float ladder_step;
    // Multiplies the row's results.
    float result_factor;
    // With BIT_PLANES, where the tile's chunks lie.
    u32 tile_place;
};

// The size of each of a tile's chunks, from its `tile_place`.
INLINE u32 placed_chunk_bytes(u32 tile_place) {
    return 16 * (tile_place & 255);
}

// The offset of one of them from the matrix's first.
INLINE u64 placed_chunk_offset(u32 tile_place, u32 tile_chunks, u32 chunk) {
    return 16ull * (tile_place >> 8) * tile_chunks + chunk * placed_chunk_bytes(tile_place);
}

struct Outlier {
    u32 column;
    float amount;
};

// A matrix's handle is its address, with the index of its layout among the kernel's in the low byte.
constexpr u64 LAYOUT_INDEX_MASK = 255;

// The offset in bytes of a column's f16 in a row of activations or column factors. Each chunk's 256 bytes are permuted,
// so that the lanes of a quad read neighbouring pieces of 16 bytes.
INLINE u32 permuted_offset(u32 column) {
    return column / 128 * 256 + column % 32 / 8 * 64 + column % 128 / 32 * 16 + column % 8 * 2;
}

// Loads a lane's WORDS from a chunk that has the lanes' vectors of four words, then those of two, and then single ones.
template <int WORDS>
INLINE void load_lane_words(u32* words, const u8* chunk, u32 lane) {
    constexpr int PAIR_START = WORDS & ~3;
    constexpr int SINGLE_START = WORDS & ~1;
    UNROLL
    for (int i = 0; i < WORDS / 4; i++) {
        copy_words(words + 4 * i, ((const uint4*)chunk)[32 * i + lane]);
    }
    if constexpr (WORDS & 2) {
        copy_words(words + PAIR_START, ((const uint2*)(chunk + 128 * PAIR_START))[lane]);
    }
    if constexpr (WORDS & 1) {
        words[SINGLE_START] = ((const u32*)(chunk + 128 * SINGLE_START))[lane];
    }
}

template <class L>
struct Matrix {
    // A chunk is its codes, the lanes' scales, the quads' scales and the zero points. Any extra bit planes follow, for
    // which CHUNK_BYTES has the most room that they can take.
    static constexpr int ZERO_POINTS_START = L::CODE_BYTES + 32 * L::LANE_SCALE_BYTES + 8 * L::QUAD_SCALE_BYTES;
    static constexpr int MIN_CHUNK_BYTES = ZERO_POINTS_START + L::ZERO_POINT_BYTES;
    static constexpr int CHUNK_BYTES = MIN_CHUNK_BYTES + (L::BIT_PLANES ? 5 * 256 : 0);
    // A chunk in shared memory, followed by its column factors.
    static constexpr int STAGE_BYTES = CHUNK_BYTES + (L::COLUMN_FACTORS ? 256 : 0);

    const u8* base;
    u32 tiles;
    // The chunks of each tile.
    u32 chunks;

    INLINE Matrix(u64 handle, u32 rows, u32 cols)
        : base((const u8*)(handle & ~LAYOUT_INDEX_MASK)), tiles((rows + 15) / 16), chunks((cols + 127) / 128) {}

    INLINE const RowHeader* headers(u32 tile) const {
        return (const RowHeader*)base + 16 * tile;
    }

    // A tile's headers and a chunk's column factors both take 256 bytes.
    INLINE const u8* column_factors(u32 chunk) const {
        return base + 256 * (tiles + chunk);
    }

    INLINE const u8* first_chunk() const {
        return column_factors(L::COLUMN_FACTORS ? chunks : 0);
    }

    INLINE const u8* chunk(u32 tile, u32 chunk) const {
        if constexpr (L::BIT_PLANES) {
            return first_chunk() + placed_chunk_offset(headers(tile)->tile_place, chunks, chunk);
        }
        return first_chunk() + (u64)(tile * chunks + chunk) * CHUNK_BYTES;
    }

    INLINE u32 chunk_bytes(u32 tile) const {
        return L::BIT_PLANES ? placed_chunk_bytes(headers(tile)->tile_place) : CHUNK_BYTES;
    }

    // A warp starts copying a chunk to shared memory. Each lane's addresses are 16 bytes past those of the lane before.
    INLINE static void fetch_chunk(u32 destination, const u8* chunk, u32 chunk_bytes, const u8* column_factors) {
        cp_async_bytes<MIN_CHUNK_BYTES, 32, CHUNK_BYTES>(destination, chunk, threadIdx.x % 32, chunk_bytes);
        if (L::COLUMN_FACTORS) {
            cp_async_bytes<256, 32>(destination + CHUNK_BYTES, column_factors, threadIdx.x % 32);
        }
    }

    // The sum of a row's outliers, each times `activation_at(column)`. They are stored as compressed sparse rows.
    template <class F>
    INLINE float dot_outliers(u32 row, F activation_at) const {
        float sum = 0;
        if (L::OUTLIERS) {
            const u32* row_starts = (const u32*)chunk(tiles, 0);
            const Outlier* outliers = (const Outlier*)(row_starts + 16 * tiles + 2);
            for (u32 i = row_starts[row]; i < row_starts[row + 1]; i++) {
                sum = fmaf(outliers[i].amount, activation_at(outliers[i].column), sum);
            }
        }
        return sum;
    }
};

// What the LoRA adapters add to a result. `side` is 1 for the second matrix of a pair. Adding −0 changes no bit.
INLINE float lora_addend(const Part& part, int side, u32 index) {
    return part.addends[side] ? part.addends[side][index] : -0.0f;
}
