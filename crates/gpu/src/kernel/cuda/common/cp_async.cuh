// Copies from global to shared memory with `cp.async`. They run in the background, and complete in committed groups.
// SM 7.5 lacks that instruction, so there each copy is done at once and the commits and waits do nothing.
//
// A destination that is a u32 comes from `shared_address`.

#include "common/prelude.cuh"

INLINE void cp_async_16(u32 destination, const void* source) {
#if SM_ARCH >= 80
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
#else
    *(uint4*)__cvta_shared_to_generic(destination) = *(const uint4*)source;
#endif
}

// One thread's share of a copy of BYTES that COPIERS threads make together. `copier` is its index among them, and the
// addresses are those of its own first 16 bytes. The copy may be of more `bytes`, up to MAX_BYTES.
template <int BYTES, int COPIERS, int MAX_BYTES = BYTES>
INLINE void cp_async_bytes(u32 destination, const u8* source, u32 copier, u32 bytes = BYTES) {
    UNROLL
    for (int offset = 0; offset < MAX_BYTES; offset += 16 * COPIERS) {
        if (offset + 16 * COPIERS <= BYTES || offset + 16 * copier < bytes) {
            cp_async_16(destination + offset, source + offset);
        }
    }
}

// The whole block copies `bytes`, of which there are at most MAX_BYTES.
template <u32 MAX_BYTES>
INLINE void cp_async_by_block(void* destination, const void* source, u32 bytes) {
    UNROLL
    for (u32 offset = 0; offset < MAX_BYTES; offset += 16 * THREADS) {
        if (offset + 16 * threadIdx.x < bytes) {
            cp_async_16(shared_address(destination) + 16 * threadIdx.x + offset,
                        (const u8*)source + 16 * threadIdx.x + offset);
        }
    }
}

// Closes a group of copies, which may be empty.
INLINE void cp_async_commit() {
#if SM_ARCH >= 80
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most the PENDING newest of this thread's groups are unfinished.
template <int PENDING>
INLINE void cp_async_wait() {
#if SM_ARCH >= 80
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}
