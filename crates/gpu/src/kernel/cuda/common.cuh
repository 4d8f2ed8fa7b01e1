// What every kernel shares. LEVEL is the compute capability whose instructions may be used: 75, 80 or 90.
//
// A kernel is `main_kernel`, and takes one struct that begins with a Batch. From level 90 it starts while the kernel
// before it still runs: until `await_inputs` it may read only weights, the step, and what earlier steps wrote.
//
// The integer types, `Args`, the structs within it and the records of the batch metadata are generated from ../args/.

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define KERNEL(threads, blocks) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) main_kernel(const __grid_constant__ Args a)

constexpr u32 NONE = 0xFFFFFFFF;
constexpr float LOG2_E = 1.44269504f;
#define MINUS_INFINITY __uint_as_float(0xFF800000)

constexpr u32 least(u32 a, u32 b) { return a < b ? a : b; }
constexpr u32 div_ceil(u32 count, u32 size) { return (count + size - 1) / size; }

extern __shared__ __align__(1024) u8 shared[];

// `index` is one of the COUNT_OF_ constants.
INLINE u32 count_of(const Batch& batch, u32 index) { return batch.words[index]; }
INLINE Row row_at(const Batch& batch, u32 i) { return ((const Row*)(batch.words + HEADER_WORDS))[i]; }
INLINE u8* saved_state(const Batch& batch, const Span& span, u32 row) {
    return ((u8* const*)(batch.words + span.saved_states))[row];
}

// Spans have `each` items a row and are cut into blocks of `size` items. Gives the span of a block and the block's
// first item there, which may lie past the span's end.
INLINE Span locate(const Batch& batch, u32 block, u32 each, u32 size, u32& item) {
    u32 low = 0, high = batch.words[COUNT_OF_SPANS];
    while (high - low > 1) {
        u32 middle = (low + high) / 2;
        if (batch.spans[middle].first_row * each / size + middle <= block) low = middle; else high = middle;
    }
    item = (block - (batch.spans[low].first_row * each / size + low)) * size;
    return batch.spans[low];
}

// Once every block has called this or ended, the next kernel's blocks are placed, each on the emptiest multiprocessor.
// Calling it before the kernel before has ended may pile them up wherever that one ends first, which only short ones gain by.
INLINE void release_next_kernel() {
#if LEVEL >= 90
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The first block of every kernel must get here: that a kernel has ended then implies that all before it have.
INLINE void await_inputs(const Batch& batch, bool release = true) {
#if LEVEL >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    if (release) release_next_kernel();
    if (batch.timestamp && (blockIdx.x | blockIdx.y | blockIdx.z | threadIdx.x) == 0) {
        u64 now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) :: "memory");
        *batch.timestamp = now;
    }
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" :: "l"(address)); }

// Pairs of f16 numbers travel as u32.

INLINE u32 pack(float low, float high) {
    u32 pair;
#if LEVEL >= 80
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}" : "=r"(pair) : "f"(low), "f"(high));
#endif
    return pair;
}

INLINE float unpack(u32 pair, int which) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)(pair >> 16 * which)));
    return x;
}

INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

INLINE u32 mul_pairs(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Magnitudes as bits: their order is the same, and a NaN is the greatest.
INLINE u32 magnitude(float x) { return __float_as_uint(x) & 0x7FFFFFFF; }

// The e for which `peak` · 2^−e lies in [2^(top − 1), 2^top), within what f32 can undo. This keeps f16 from overflowing.
INLINE int excess(u32 peak, int top) { return max((int)(peak >> 23) - 126 - top, -100); }

INLINE float power_of_two(int e) { return __int_as_float((e + 127) << 23); }

template <int WIDTH = 32, class T> INLINE T lanes_sum(T x) {
    UNROLL for (int by = WIDTH / 2; by > 0; by /= 2) x += __shfl_xor_sync(NONE, x, by);
    return x;
}

template <int WIDTH = 32, class T> INLINE T lanes_max(T x) {
#if LEVEL >= 80
    if constexpr (WIDTH == 32 && sizeof(T) == 4 && T(-1) > 0) return __reduce_max_sync(NONE, x);
#endif
    UNROLL for (int by = WIDTH / 2; by > 0; by /= 2) x = max(x, __shfl_xor_sync(NONE, x, by));
    return x;
}

// `room` is 32 words, which must not be used again before another barrier.
template <int BLOCK> INLINE float block_sum(float x, float* room) {
    x = lanes_sum(x);
    if (threadIdx.x % 32 == 0) room[threadIdx.x % BLOCK / 32] = x;
    __syncthreads();
    return lanes_sum<BLOCK / 32>(room[threadIdx.x % (BLOCK / 32)]);
}

template <int BLOCK, class T> INLINE T block_max(T x, T* room) {
    x = lanes_max(x);
    if (threadIdx.x % 32 == 0) room[threadIdx.x / 32] = x;
    __syncthreads();
    return lanes_max(room[threadIdx.x % (BLOCK / 32)]);
}

// True in the last of `count` blocks to get here, which then sees what the others wrote. Leaves the counter at 0.
INLINE bool is_last_block(u32* counter, u32 count) {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(counter, count - 1) == count - 1;
        __threadfence();
    }
    return __syncthreads_or(last);
}

// `numerator / (1 + e^−x)`.
INLINE float logistic(float numerator, float x) { return __fmul_rn(numerator, __fdividef(1.0f, 1.0f + exp2_fast(-LOG2_E * x))); }

// KINDS has a bit for each kind that can occur. The last product is never fused with what follows, so all callers round alike.
template <u32 KINDS = NONE> INLINE float activate(Activation f, float x) {
    auto is = [&](u32 kind) { return KINDS == 1 << kind || ((KINDS >> kind & 1) && f.kind == kind); };
    if (is(SILU)) return logistic(x, x);
    if (is(GELU_TANH)) return logistic(x, 1.59576912f * fmaf(0.044715f * x * x, x, x));
    if (is(GELU_ERF)) return __fmul_rn(0.5f * x, 1.0f + erff(0.70710678f * x));
    if (is(SIGMOID)) return logistic(1.0f, x);
    if (is(SOFTCAP)) return __fmul_rn(f.constant, tanhf(x / f.constant));
    return is(SCALE) ? __fmul_rn(f.constant, x) : x;
}

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Copies 16 bytes to shared memory: in the background from level 80, where copies complete in committed groups.
INLINE void copy_16(u32 to, const void* from) {
#if LEVEL >= 80
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(to), "l"(from) : "memory");
#else
    *(uint4*)__cvta_shared_to_generic(to) = *(const uint4*)from;
#endif
}

// One thread's share, where `COUNT` threads copy `BYTES` together. The addresses are of its own first 16 bytes.
template <int BYTES, int COUNT> INLINE void copy_bytes(u32 to, const u8* from, u32 thread) {
    UNROLL for (int at = 0; at < BYTES; at += 16 * COUNT)
        if (at + 16 * COUNT <= BYTES || at + 16 * thread < BYTES) copy_16(to + at, from + at);
}

INLINE void commit_copies() {
#if LEVEL >= 80
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING> INLINE void await_copies() {
#if LEVEL >= 80
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

// c += a · b for 16 × 16 by 16 × 8. Lane 4g + t holds of `c` rows g and g + 8, at columns 2t and 2t + 1.
INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if LEVEL >= 80
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLL for (int half = 0; half < 2; half++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

// The same for 16 × 32 unsigned bytes by 32 × 8 signed ones.
INLINE void mma(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if LEVEL >= 80
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLL for (int i = 0; i < 4; i++)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};" : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1]) : "r"(a[i]), "r"(i / 2 ? b1 : b0));
#endif
}

// Four matrices of 8 × 8; each lane gives the address of one of their 32 rows.
template <bool TRANSPOSED = false> INLINE void load_matrices(u32 (&r)[4], const u8* row) {
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
            : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
            : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}
