// Hopper's asynchronous instructions: barriers in shared memory (`mbarrier`), bulk copies by the tensor memory
// accelerator (TMA), and what surrounds `wgmma`. That instruction names each of its accumulators, so `mod.rs`
// writes macros such as `WGMMA(d, a, b)` for the kernel's shape.

#include "common/prelude.cuh"

#if SM_ARCH == 90
// A phase of the barrier will end after so many ARRIVALS.
template <u32 ARRIVALS>
INLINE void mbarrier_init(u64* barrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "n"(ARRIVALS));
}

// Makes this thread's writes to shared memory visible to the TMA and to `wgmma`.
INLINE void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

INLINE void mbarrier_arrive(u64* barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Waits until the phase with this parity has ended.
INLINE void mbarrier_wait(u64* barrier, u32 parity) {
    asm volatile(
        "{.reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra WAIT;}" ::"r"(
            shared_address(barrier)),
        "r"(parity)
        : "memory");
}

// Starts a copy from global to shared memory. A whole warp calls this, and arrives once at the barrier, whose phase
// then also waits for the bytes.
template <u32 BYTES>
INLINE void tma_copy(void* destination, const void* source, u64* barrier) {
    asm volatile(
        "{.reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF; "
        "@chosen mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
        "@chosen cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];}" ::"r"(
            shared_address(destination)),
        "l"(source), "n"(BYTES), "r"(shared_address(barrier))
        : "memory");
}

// Describes an operand of `wgmma` in shared memory, whose rows of 128 swizzled bytes lie in groups of 8. Its address
// and offsets count in units of 16 bytes.
INLINE u64 wgmma_descriptor(const u8* operand) {
    constexpr int LEADING_OFFSET = 1 << 16;
    constexpr u64 STRIDE_OF_1024_BYTES = 64ull << 32;
    constexpr u64 SWIZZLE_128_BYTES = 1ull << 62;
    return (shared_address(operand) & 0x3FFFF) >> 4 | LEADING_OFFSET | STRIDE_OF_1024_BYTES | SWIZZLE_128_BYTES;
}

// Describes an operand that lies in matrices of 8 rows of 16 bytes. Those are `sum_stride` bytes apart along the
// dimension that is summed, and `stride` along the other.
INLINE u64 unswizzled_wgmma_descriptor(const void* operand, u32 sum_stride, u32 stride) {
    return (shared_address(operand) & 0x3FFFF) >> 4 | sum_stride / 16 << 16 | (u64)(stride / 16) << 32;
}

INLINE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// These emit no instruction, but keep the compiler from moving the register's computation or use past this point.
INLINE void pin_register(u32& x) {
    asm volatile("" : "+r"(x));
}

INLINE void pin_register(float& x) {
    asm volatile("" : "+f"(x));
}
#endif
