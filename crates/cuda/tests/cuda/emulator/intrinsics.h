// The keywords, types and built-in functions of CUDA C++ that the kernels use. Approximate functions are exact here.

#pragma once
#include "block.h"

#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition)

template <class T>
struct alignas(2 * sizeof(T)) Vector2 {
    T x, y;
};

template <class T>
struct alignas(4 * sizeof(T)) Vector4 {
    T x, y, z, w;
};

using uint2 = Vector2<u32>;
using uint4 = Vector4<u32>;
using float2 = Vector2<float>;
using float4 = Vector4<float>;

// Arithmetic.

#define erff __builtin_erff
#define expf __builtin_expf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define isfinite __builtin_isfinite
#define log1pf __builtin_log1pf
#define sincosf __builtin_sincosf
#define sqrtf __builtin_sqrtf
#define tanhf __builtin_tanhf
#define __expf __builtin_expf
#define __log2f __builtin_log2f
#define __popc __builtin_popcount
#define rsqrtf(x) (1 / __builtin_sqrtf(x))
#define __fadd_rn(a, b) ((float)(a) + (float)(b))
#define __fsub_rn(a, b) ((float)(a) - (float)(b))
#define __fmul_rn(a, b) ((float)(a) * (float)(b))
#define __fdividef(a, b) ((float)(a) / (float)(b))
#define __float_as_uint(x) __builtin_bit_cast(u32, (float)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (u32)(x))
#define __int_as_float __uint_as_float

template <class A, class B, class T = decltype(A() + B())>
T min(A a, B b) {
    return (T)b < (T)a || a != a ? b : a;
}

template <class A, class B, class T = decltype(A() + B())>
T max(A a, B b) {
    return (T)b > (T)a || a != a ? b : a;
}

// A GPU's conversions saturate, and turn NaN into 0.
inline long long saturate(double whole, double least, double greatest) {
    return whole != whole ? 0 : min(max(whole, least), greatest);
}

inline int __float2int_rn(float x) {
    return saturate(__builtin_rintf(x), -0x1p31, 0x1p31 - 1);
}

inline u32 __float2uint_rn(float x) {
    return saturate(__builtin_rintf(x), 0, 0x1p32 - 1);
}

inline u32 __float2uint_ru(float x) {
    return saturate(__builtin_ceilf(x), 0, 0x1p32 - 1);
}

inline int __clz(u32 x) {
    return x ? __builtin_clz(x) : 32;
}

inline u32 __umulhi(u32 a, u32 b) {
    return (u64)a * b >> 32;
}

inline u32 __funnelshift_l(u32 low, u32 high, u32 shift) {
    return ((u64)high << 32 | low) << shift % 32 >> 32;
}

inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) {
    return ((u64)high << 32 | low) >> shift % 32;
}

// Unlike `prmt`, it ignores the top bit of each of the selector's nibbles.
inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
    const u64 bytes = (u64)high << 32 | low;
    u32 result = 0;
    for (int i = 0; i < 4; i++) {
        result |= (u32)(u8)(bytes >> 8 * (selector >> 4 * i & 7)) << 8 * i;
    }
    return result;
}

// Memory. Only one thread runs at a time, so every access is atomic and coherent.

#define __ldg(pointer) (*(pointer))
#define __ldcg __ldg
#define __ldcs __ldg
#define __stcg(pointer, ...) (*(pointer) = __VA_ARGS__)
#define __threadfence()
#define __cvta_generic_to_shared(pointer) ((const u8*)(pointer) - shared)
#define __cvta_shared_to_generic(address) ((void*)(shared + (address)))

template <class T, class U>
T atomicAdd(T* place, U amount) {
    const T old = *place;
    *place += amount;
    return old;
}

inline u32 atomicInc(u32* place, u32 limit) {
    const u32 old = *place;
    *place = old >= limit ? 0 : old + 1;
    return old;
}

// Barriers, shuffles and votes. The kernels' masks always name the whole warp.

#define __syncthreads() block::barrier(false)
#define __syncthreads_or(vote) block::barrier(vote)
#define __syncthreads_and(vote) (!block::barrier(!(vote)))
#define __syncwarp() block::gather(nullptr, 0)

template <class T>
T value_of_lane(T x, u32 lane) {
    u32 words[2] = {};
    __builtin_memcpy(words, &x, sizeof(T));
    __builtin_memcpy(&x, block::gather(words, 2)[lane], sizeof(T));
    return x;
}

template <class T>
T __shfl_sync(u32, T x, u32 source, u32 width = 32) {
    return value_of_lane(x, threadIdx.x % 32 / width * width + source % width);
}

template <class T>
T __shfl_xor_sync(u32, T x, u32 distance) {
    return value_of_lane(x, threadIdx.x % 32 ^ distance);
}

template <class T>
T __shfl_up_sync(u32, T x, u32 distance, u32 width = 32) {
    return value_of_lane(x, threadIdx.x % 32 - (threadIdx.x % width >= distance ? distance : 0));
}

inline u32 __reduce_max_sync(u32, u32 x) {
    const block::LaneWords* lanes = block::gather(&x, 1);
    for (int lane = 0; lane < 32; lane++) {
        x = max(x, lanes[lane][0]);
    }
    return x;
}

#define __any_sync(mask, vote) (__reduce_max_sync(mask, (bool)(vote)) == 1)
#define __all_sync(mask, vote) (!__any_sync(mask, !(vote)))
#define __popc __builtin_popcount

inline u32 __ballot_sync(u32 mask, bool vote) {
    u32 lanes = (u32)vote << threadIdx.x % 32;
    for (u32 offset = 1; offset < 32; offset *= 2) {
        lanes |= __shfl_xor_sync(mask, lanes, offset);
    }
    return lanes;
}
