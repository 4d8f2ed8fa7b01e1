// Arithmetic on f16 and on the bits of f32. NVRTC has no `cuda_fp16.h`, so a pair of f16 (a half2) travels as a u32.

#include "common/prelude.cuh"

constexpr float LOG2_E = 1.44269504f;
constexpr u32 INFINITY_BITS = 0x7F800000;
#define MINUS_INFINITY __uint_as_float(0xFF800000)
#define QUIET_NAN __uint_as_float(0x7FC00000)

INLINE u32 pack_half2(float low, float high) {
    u32 pair;
#if SM_ARCH >= 80
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
}

// `index` is 0 for the low half of the pair, and 1 for the high one.
INLINE float unpack_half(u32 pair, int index) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)(pair >> 16 * index)));
    return x;
}

INLINE u32 fma_half2(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

INLINE u32 mul_half2(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// Each of the selector's four low nibbles picks one of the 8 bytes. If its top bit is set, the byte's own top bit fills
// the result. `__byte_perm` lacks that, and so spends an instruction on masking a selector that is not a constant.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
}

// Takes the bits of `inside` where the mask has ones, and the others from `outside`. Written with ANDs, that would take
// two instructions, since each would have its own constant.
INLINE u32 select_bits(u32 mask, u32 inside, u32 outside) {
    asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(inside) : "r"(outside), "r"(mask));
    return inside;
}

INLINE void copy_words(u32* destination, uint4 vector) {
    destination[0] = vector.x;
    destination[1] = vector.y;
    destination[2] = vector.z;
    destination[3] = vector.w;
}

INLINE void copy_words(u32* destination, uint2 vector) {
    destination[0] = vector.x;
    destination[1] = vector.y;
}

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The bits of |x|. As integers they have the order of the magnitudes, and a NaN is the greatest.
INLINE u32 abs_bits(float x) {
    return __float_as_uint(x) & 0x7FFFFFFF;
}

// Returns the e for which `max_abs` · 2^−e lies in [2^(top − 1), 2^top), as far as f32 can undo that. Scaling by it
// keeps f16 from overflowing. `max_abs` comes from `abs_bits`.
INLINE int scaling_exponent(u32 max_abs, int top) {
    return max((int)(max_abs >> 23) - 126 - top, -100);
}

INLINE float power_of_two(int exponent) {
    return __int_as_float((exponent + 127) << 23);
}
