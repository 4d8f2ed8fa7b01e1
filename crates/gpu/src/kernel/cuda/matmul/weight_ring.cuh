// A warp's cp.async pipeline for the weights of `gemv.cu`: a ring of STAGES buffers in shared memory.

#include "common/cp_async.cuh"
#include "matmul/weights.cuh"

// The warp reads a range of a stream of bytes. That stream is made of pieces of PIECE_BYTES, which lie PIECE_STRIDE
// pieces apart in memory. The stride is 1 unless the block takes only a slice of each tile's columns.
template <u32 STAGE_BYTES, u32 STAGES, u32 PIECE_BYTES, u32 PIECE_STRIDE>
struct WeightRing {
    const u8* buffers;
    // This lane's first 16 bytes of the next fetch.
    const u8* source;
    // The last fetch may pass the matrix's end, which is padded for that.
    int bytes_to_fetch;
    // The offset of the oldest stage within `buffers`.
    u32 oldest_offset = 0;
    u32 offset_in_piece;

    // `begin` and `end` count bytes of the stream that starts at `stream`.
    INLINE WeightRing(const u8* buffers, const u8* stream, u32 begin, u32 end)
        : buffers(buffers),
          source(stream + begin + begin / PIECE_BYTES * PIECE_BYTES * (PIECE_STRIDE - 1) + threadIdx.x % 32 * 16),
          bytes_to_fetch(end - begin), offset_in_piece(begin % PIECE_BYTES) {}

    // Moves on to the next stage, after a fetch of so many bytes.
    INLINE void advance(u32 bytes) {
        source += bytes;
        bytes_to_fetch -= bytes;
        oldest_offset = oldest_offset == (STAGES - 1) * STAGE_BYTES ? 0 : oldest_offset + STAGE_BYTES;
    }

    // Starts to refill the oldest stage, as one group of copies. The next stage is then the oldest.
    INLINE void refill() {
        if (bytes_to_fetch > 0) {
            const u32 destination = shared_address(buffers) + oldest_offset + threadIdx.x % 32 * 16;
            cp_async_bytes<STAGE_BYTES, 32>(destination, source, threadIdx.x % 32);
        }
        cp_async_commit();
        advance(STAGE_BYTES);
        if (PIECE_STRIDE > 1) {
            offset_in_piece += STAGE_BYTES;
            if (offset_in_piece == PIECE_BYTES) {
                offset_in_piece = 0;
                source += PIECE_BYTES * (PIECE_STRIDE - 1);
            }
        }
    }

    // Prefetches up to BYTES of what follows the ring's contents. Each lane takes a cache line of 128 bytes.
    template <int BYTES>
    INLINE void prefetch_ahead() const {
        const int lane = threadIdx.x % 32;
        UNROLL
        for (int offset = 0; offset < BYTES; offset += 32 * 128) {
            // `source` already includes 16 bytes for each lane.
            if (offset + 128 * lane < min(bytes_to_fetch, BYTES)) {
                prefetch_to_l2(source + offset + (128 - 16) * lane);
            }
        }
    }

    // Waits until the oldest stage is full, and returns it.
    INLINE const u8* wait_for_oldest() const {
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        return buffers + oldest_offset;
    }
};

// The same for a matrix whose tiles differ in size. A stage holds one chunk.
template <class L, u32 STAGES, u32 TILE_CHUNKS>
struct BitPlaneRing : WeightRing<Matrix<L>::CHUNK_BYTES, STAGES, 1, 1> {
    static constexpr u32 STAGE_BYTES = Matrix<L>::CHUNK_BYTES;

    // Lane i holds the `tile_place` of the block's tile i, so that the main loop never waits for one.
    u32 tile_places;
    // The tile of the next fetch among the block's, its chunks that are not yet fetched, and their size.
    u32 tile;
    u32 chunks_left;
    u32 chunk_bytes;

    // `begin` and `end` count chunks from the start of the block's first tile.
    INLINE BitPlaneRing(const u8* buffers, const Matrix<L>& matrix, u32 first_tile, u32 begin, u32 end)
        : WeightRing<STAGE_BYTES, STAGES, 1, 1>(buffers, matrix.first_chunk(), 0, 0),
          tile_places(matrix.headers(min(first_tile + threadIdx.x % 32, matrix.tiles - 1))->tile_place),
          tile(begin / TILE_CHUNKS), chunks_left(TILE_CHUNKS - begin % TILE_CHUNKS) {
        const u32 first_place = __shfl_sync(FULL_WARP, tile_places, tile % 32);
        const u32 last_place = __shfl_sync(FULL_WARP, tile_places, (end - 1) / TILE_CHUNKS % 32);
        const u64 begin_offset = placed_chunk_offset(first_place, TILE_CHUNKS, begin % TILE_CHUNKS);
        const u64 end_offset = placed_chunk_offset(last_place, TILE_CHUNKS, (end - 1) % TILE_CHUNKS + 1);
        chunk_bytes = placed_chunk_bytes(first_place);
        this->source += begin_offset;
        this->bytes_to_fetch = begin < end ? end_offset - begin_offset : 0;
    }

    INLINE void refill() {
        if (this->bytes_to_fetch > 0) {
            const u32 destination = shared_address(this->buffers) + this->oldest_offset + threadIdx.x % 32 * 16;
            Matrix<L>::fetch_chunk(destination, this->source, chunk_bytes, nullptr);
        }
        cp_async_commit();
        this->advance(chunk_bytes);
        if (--chunks_left == 0) {
            chunks_left = TILE_CHUNKS;
            chunk_bytes = placed_chunk_bytes(__shfl_sync(FULL_WARP, tile_places, ++tile % 32));
        }
    }
};
