// A warp's stream of weights through DEPTH slots of shared memory. It reads pieces that lie STRIDE pieces apart.

template <u32 SLOT, u32 DEPTH, u32 PIECE, u32 STRIDE> struct Ring {
    const u8 *slots, *next;
    int left;  // the bytes still to fetch; the last slot may pass the matrix's end, which is padded for that
    u32 at = 0, within;

    INLINE Ring(const u8* slots, const u8* source, u32 begin, u32 end)
        : slots(slots), next(source + begin + begin / PIECE * PIECE * (STRIDE - 1) + threadIdx.x % 32 * 16), left(end - begin), within(begin % PIECE) {}

    // Fetches into the oldest slot, as a group of copies, and goes on to the next.
    INLINE void advance() {
        if (left > 0) copy_bytes<SLOT, 32>(shared_address(slots) + at + threadIdx.x % 32 * 16, next, threadIdx.x % 32);
        commit_copies();
        next += SLOT, left -= SLOT, at = at == (DEPTH - 1) * SLOT ? 0 : at + SLOT;
        if (STRIDE > 1 && (within += SLOT) == PIECE) within = 0, next += PIECE * (STRIDE - 1);
    }

    // Has up to BYTES more brought to L2.
    template <int BYTES> INLINE void prefetch_next() const {
        const int lane = threadIdx.x % 32;
        UNROLL for (int i = 0; i < BYTES; i += 4096) if (i + 128 * lane < min(left, BYTES)) prefetch(next + i + 112 * lane);
    }

    // The oldest slot, once it is full.
    INLINE const u8* oldest() const {
        await_copies<DEPTH - 1>();
        __syncwarp();
        return slots + at;
    }
};
