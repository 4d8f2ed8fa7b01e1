// The macros and constants that every kernel uses.
//
// A kernel is compiled by NVRTC for one shape and one schedule. `files.rs` resolves its `#include`s, and `mod.rs`
// puts two things before it:
// - `#define`s. Each kernel's header lists its own. All kernels get these:
//     SM_ARCH        the SM architecture whose instructions may be used: 75, 80, 90 or 100
//     THREADS        the threads of a block
//     BLOCKS_PER_SM  the blocks that must fit an SM together, which limits their registers
//     SHARED_BYTES   the dynamic shared memory with which it is launched
// - The types that it shares with the host, which are declared and documented in `kernel/args/`: the integer types, its
//   `Args`, the structs within those, and the records of the batch metadata.
//
// The stages of the largest kernels are `.inc` files, which are included in the body of one function and share its
// variables. NVRTC optimises each function by itself before it inlines it, so as functions they would get other machine
// code than that which the schedules were timed with, and for attention a tenth more of it.
//
// The kernels write a lane of a warp as 4g + t, as the PTX manual does for tensor-core fragments. The four lanes with
// the same g are a quad.

#define INLINE __device__ __forceinline__
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)

// Begins the definition of the kernel's entry point, which knows its arguments as `args`.
#define KERNEL(threads, blocks_per_sm) \
    extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm) main_kernel(const __grid_constant__ Args args)

// Stands for a missing row, expert or token.
constexpr u32 NONE = 0xFFFFFFFF;
// The mask with which all lanes take part in a shuffle or a vote.
constexpr u32 FULL_WARP = 0xFFFFFFFF;

constexpr u32 constexpr_min(u32 a, u32 b) {
    return a < b ? a : b;
}

constexpr u32 div_ceil(u32 count, u32 size) {
    return (count + size - 1) / size;
}

// The block's dynamic shared memory. A kernel with a `Shared` struct casts it to that.
extern __shared__ __align__(1024) u8 shared[];

// The 32-bit address by which PTX instructions name a place in shared memory.
INLINE u32 shared_address(const void* pointer) {
    return (u32)__cvta_generic_to_shared(pointer);
}

INLINE void prefetch_to_l2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
