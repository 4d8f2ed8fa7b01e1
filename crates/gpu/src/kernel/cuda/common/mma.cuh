// The warp-wide tensor-core instructions: `mma`, which computes c += a · b, and `ldmatrix`, which loads its operands.
//
// The accumulator `c` is 16 × 8. Lane 4g + t holds columns 2t and 2t + 1: those of row g in c[0] and c[1], and those of
// row g + 8 in c[2] and c[3]. SM 7.5 has only smaller shapes, so there each function takes several instructions.

#include "common/prelude.cuh"

// `a` is 16 × 16 and `b` is 16 × 8, both in f16.
INLINE void mma_f16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if SM_ARCH >= 80
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLL
    for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#endif
}

// `a` is 16 × 32 unsigned bytes, and `b` is 32 × 8 signed ones.
INLINE void mma_int8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if SM_ARCH >= 80
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLL
    for (int i = 0; i < 4; i++) {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
            : "r"(a[i]), "r"(i / 2 ? b1 : b0));
    }
#endif
}

// Loads four 8 × 8 matrices of 16-bit numbers from shared memory. Each lane gives the address of one of their 32 rows.
template <bool TRANSPOSED = false>
INLINE void ldmatrix_x4(u32 (&fragment)[4], const u8* row) {
    if (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                     : "r"(shared_address(row))
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                     : "r"(shared_address(row))
                     : "memory");
    }
}

// Loads two such matrices. The first 16 lanes give the `shared_address` of their rows.
template <bool TRANSPOSED>
INLINE void ldmatrix_x2(u32 (&fragment)[2], u32 row) {
    if (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                     : "=r"(fragment[0]), "=r"(fragment[1])
                     : "r"(row)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                     : "=r"(fragment[0]), "=r"(fragment[1])
                     : "r"(row)
                     : "memory");
    }
}
