// Sparse attention. A row sees KEPT_BLOCKS blocks of BLOCK_LEN positions, which an indexer has selected, and the tail
// after its last whole block. It gathers those keys and values, and attends to them as if they were a whole sequence.

#include "attention/kv_cache.cuh"
#include "common/cp_async.cuh"

// Positions are gathered in runs of so many, whose scales fill 16 bytes.
constexpr u32 RUN_LEN = 4;

// The keys that one row sees.
struct SparseKeys {
    const float* selection;
    u32 whole_blocks;
    // The index of the last of them.
    u32 last;

    INLINE SparseKeys(u32 row, u32 position, const float* selections)
        : selection(selections + (u64)row * KEPT_BLOCKS), whole_blocks((position + 1) / BLOCK_LEN),
          last(min(whole_blocks, (u32)KEPT_BLOCKS) * BLOCK_LEN + (position + 1) % BLOCK_LEN - 1) {}

    // The position of the key with an index. The runs past the last key repeat its run.
    INLINE u32 position_of(u32 index) const {
        index = min(index / RUN_LEN, last / RUN_LEN) * RUN_LEN + index % RUN_LEN;
        if (whole_blocks <= KEPT_BLOCKS) {
            return index;
        }
        const u32 block = index < KEPT_BLOCKS * BLOCK_LEN ? (u32)selection[index / BLOCK_LEN] : whole_blocks;
        return block * BLOCK_LEN + index % BLOCK_LEN;
    }

    // A warp starts copying the 16 keys from index `first` on, with their values and scales, to shared memory. The keys
    // and the values of a `KvBlock` are rows of 16 pieces of 16 bytes, and two lanes share each column of those.
    INLINE void gather(KvBlock& destination, u32 first, const KvCache& kv_cache, const Batch& batch, const Span& span,
                       u32 kv_head) const {
        constexpr u32 PIECE_ROWS = 2 * sizeof(KvVectors) / 256;
        const u32 column = threadIdx.x % 16;
        const u32 half = threadIdx.x / 16 % 2;
        const u32 position = position_of(first + column);
        const u8* source = (const u8*)find_kv_block(kv_cache, batch, span, kv_head, position);
        const u32 address = shared_address(&destination);
        UNROLL
        for (u32 row = 0; row < PIECE_ROWS; row += 2) {
            const u32 offset = 256 * (row + half);
            cp_async_16(address + offset + 16 * column, source + offset + 16 * (position % 16));
        }
        if (column % RUN_LEN == 0) {
            const u32 offset = 256 * PIECE_ROWS + 64 * half;
            cp_async_16(address + offset + 4 * column, source + offset + 4 * (position % 16));
        }
    }
};
