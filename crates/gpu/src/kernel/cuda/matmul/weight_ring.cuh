// A warp's cp.async pipeline for the weights of `gemv.cu`: a ring of STAGES buffers in shared memory.

#include "common/cp_async.cuh"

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

    // Starts to refill the oldest stage, as one group of copies. The next stage is then the oldest.
    INLINE void refill() {
        if (bytes_to_fetch > 0) {
            const u32 destination = shared_address(buffers) + oldest_offset + threadIdx.x % 32 * 16;
            cp_async_bytes<STAGE_BYTES, 32>(destination, source, threadIdx.x % 32);
        }
        cp_async_commit();
        source += STAGE_BYTES;
        bytes_to_fetch -= STAGE_BYTES;
        oldest_offset = oldest_offset == (STAGES - 1) * STAGE_BYTES ? 0 : oldest_offset + STAGE_BYTES;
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
