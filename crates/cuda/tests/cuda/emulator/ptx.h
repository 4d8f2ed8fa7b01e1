// The PTX instructions that the kernels use. `ptx.rs` turns each into a call of the function with its name, and with
// its operands in their order. A vector of registers is an array, which holds pointers if it is the destination.

#pragma once
#include "intrinsics.h"
#include "tensor_cores.h"

namespace ptx {

using tensor_cores::Elements;
using tensor_cores::narrow;
using tensor_cores::widen;

template <class T, int COUNT>
using Registers = const T (&)[COUNT];

// Stands for a result that is thrown away.
constexpr int _ = 0;
constexpr u64 globaltimer = 0;

// Launches run one after another, there is no cache, and the TMA and `wgmma` finish at once.
inline void griddepcontrol_launch_dependents() {}
inline void griddepcontrol_wait() {}
inline void prefetch_global_L2(u64) {}
inline void fence_proxy_async_shared_cta() {}
inline void wgmma_fence_sync_aligned() {}
inline void wgmma_commit_group_sync_aligned() {}

inline void wgmma_wait_group_sync_aligned(u32) {
    __syncwarp();
}

// Arithmetic.

inline void mov_u64(u64& d, u64 a) {
    d = a;
}

inline void mov_b32(u32& d, Registers<u16, 2> halves) {
    d = halves[0] | (u32)halves[1] << 16;
}

inline void setp_eq_u32(bool& d, u32 a, u32 b) {
    d = a == b;
}

inline void cvt_f32_f16(float& d, u16 a) {
    d = widen(a);
}

inline void cvt_rn_f16_f32(u16& d, float a) {
    d = narrow(a);
}

inline void cvt_rn_f16x2_f32(u32& d, float high, float low) {
    mov_b32(d, {narrow(low), narrow(high)});
}

inline void fma_rn_f16x2(u32& d, u32 a, u32 b, u32 c) {
    auto half = [&](int shift) { return narrow((double)widen(a >> shift) * widen(b >> shift) + widen(c >> shift)); };
    mov_b32(d, {half(0), half(16)});
}

inline void mul_rn_f16x2(u32& d, u32 a, u32 b) {
    constexpr u32 MINUS_ZEROS = 0x80008000;
    fma_rn_f16x2(d, a, b, MINUS_ZEROS);
}

inline float flush_to_zero(float x) {
    return fabsf(x) < 0x1p-126f ? 0 * x : x;
}

inline void ex2_approx_ftz_f32(float& d, float a) {
    d = flush_to_zero(__builtin_exp2f(a));
}

inline void rcp_approx_ftz_f32(float& d, float a) {
    d = flush_to_zero(1 / flush_to_zero(a));
}

inline void prmt_b32(u32& d, u32 low, u32 high, u32 selector) {
    u32 result = __byte_perm(low, high, selector);
    signed char* bytes = (signed char*)&result;
    for (int i = 0; i < 4; i++) {
        const bool spreads_top_bit = selector >> 4 * i & 8;
        bytes[i] >>= spreads_top_bit ? 7 : 0;
    }
    d = result;
}

// Bit 4a + 2b + c of `table` is the result for the bits a, b and c.
inline void lop3_b32(u32& d, u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int entry = 0; entry < 8; entry++) {
        if (table >> entry & 1) {
            result |= (entry & 4 ? a : ~a) & (entry & 2 ? b : ~b) & (entry & 1 ? c : ~c);
        }
    }
    d = result;
}

inline void dp4a_s32_s32(u32& d, u32 a, u32 b, u32 c) {
    d = c;
    for (int shift = 0; shift < 32; shift += 8) {
        d += (signed char)(a >> shift) * (signed char)(b >> shift);
    }
}

// The tensor cores.

#define MMA(shape, types, elements, Sum, rows, b_words) \
    inline void mma_sync_aligned_##shape##_row_col_##types(Registers<Sum*, 2 * rows> d, \
                                                           Registers<u32, rows * b_words> a, \
                                                           Registers<u32, b_words> b, Registers<Sum, 2 * rows> c) { \
        Sum sums[2 * rows]; \
        __builtin_memcpy(sums, c, sizeof(sums)); \
        tensor_cores::multiply(Elements::elements, sums, rows, a, b, b_words); \
        for (int i = 0; i < 2 * rows; i++) { \
            *d[i] = sums[i]; \
        } \
    }
MMA(m16n8k16, f32_f16_f16_f32, F16, float, 2, 2)
MMA(m16n8k8, f32_f16_f16_f32, F16, float, 2, 1)
MMA(m16n8k8, f32_tf32_tf32_f32, TF32, float, 2, 2)
MMA(m16n8k32, s32_u8_s8_s32, U8_S8, u32, 2, 2)
MMA(m8n8k16, s32_u8_s8_s32, U8_S8, u32, 1, 1)
MMA(m16n8k128, s32_b1_b1_s32_and_popc, BITS, u32, 2, 1)

// The first form has `a` in registers, and the second in shared memory.
#define WGMMA_OF(columns) \
    inline void wgmma_mma_async_sync_aligned_m64n##columns##k16_f32_f16_f16(Registers<float*, columns / 2> d, \
                                                                            Registers<u32, 4> a, u64 b, bool adds, \
                                                                            int a_sign, int b_sign, bool transposes) { \
        if (!adds || a_sign != 1 || b_sign != 1) { \
            block::fail("this form of wgmma is not emulated"); \
        } \
        tensor_cores::multiply_shared(d, columns, a, b, transposes); \
    } \
    inline void wgmma_mma_async_sync_aligned_m64n##columns##k16_f32_f16_f16(Registers<float*, columns / 2> d, u64 a, \
                                                                            u64 b, bool adds, int a_sign, int b_sign, \
                                                                            bool transposes_a, bool transposes_b) { \
        u32 words[4]; \
        tensor_cores::load_shared(words, a, transposes_a); \
        wgmma_mma_async_sync_aligned_m64n##columns##k16_f32_f16_f16(d, words, b, adds, a_sign, b_sign, transposes_b); \
    }
WGMMA_OF(8)
WGMMA_OF(16)
WGMMA_OF(32)
WGMMA_OF(48)
WGMMA_OF(64)
WGMMA_OF(80)
WGMMA_OF(96)
WGMMA_OF(128)
WGMMA_OF(144)
WGMMA_OF(160)
WGMMA_OF(256)

// Lanes 8i to 8i + 7 give the rows of matrix i.
template <int MATRICES, bool TRANSPOSED>
void ldmatrix(Registers<u32*, MATRICES> d, u32 address) {
    const u32 lane = threadIdx.x % 32;
    const bool gives_row = lane < 8 * MATRICES;
    __syncwarp();
    const u32* row = gives_row ? (const u32*)block::shared_at(address, 16, 16) : nullptr;
    const block::LaneWords* rows = block::gather(row, gives_row ? 4 : 0);
    for (int i = 0; i < MATRICES; i++) {
        auto column_entry = [&](u32 row) { return ((const u16*)rows[8 * i + row])[lane / 4]; };
        if (TRANSPOSED) {
            mov_b32(*d[i], {column_entry(lane % 4 * 2), column_entry(lane % 4 * 2 + 1)});
        } else {
            *d[i] = rows[8 * i + lane / 4][lane % 4];
        }
    }
}

#define ldmatrix_sync_aligned_m8n8_x2_shared_b16 ldmatrix<2, false>
#define ldmatrix_sync_aligned_m8n8_x4_shared_b16 ldmatrix<4, false>
#define ldmatrix_sync_aligned_m8n8_x2_trans_shared_b16 ldmatrix<2, true>
#define ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 ldmatrix<4, true>

// Asynchronous copies, and Hopper's barriers.

inline void cp_async_cg_shared_global(u32 destination, u64 source, u32 bytes) {
    block::start_copy(block::shared_at(destination, bytes, 16), (const u8*)source);
}

inline void cp_async_commit_group() {
    block::commit_copies();
}

inline void cp_async_wait_group(u32 pending) {
    block::finish_copies(pending);
}

inline void elect_sync(int, bool& is_chosen, u32) {
    __syncwarp();
    is_chosen = threadIdx.x % 32 == 0;
}

struct Barrier {
    u8 phase;
    u8 expected_arrivals;
    u16 missing_arrivals;
    int missing_bytes;

    static Barrier& at(u32 address) {
        return *(Barrier*)block::shared_at(address, sizeof(Barrier), 8);
    }

    void count(int arrivals, int bytes) {
        missing_arrivals -= arrivals;
        missing_bytes -= bytes;
        if (missing_arrivals == 0 && missing_bytes == 0) {
            phase ^= 1;
            missing_arrivals = expected_arrivals;
        }
    }
};

inline void mbarrier_init_shared_cta_b64(u32 barrier, u8 arrivals) {
    Barrier::at(barrier) = {0, arrivals, arrivals, 0};
}

inline void mbarrier_arrive_shared_cta_b64(int, u32 barrier) {
    Barrier::at(barrier).count(1, 0);
}

inline void mbarrier_arrive_expect_tx_shared_cta_b64(int, u32 barrier, int bytes) {
    Barrier::at(barrier).count(1, -bytes);
}

inline void mbarrier_try_wait_parity_shared_cta_b64(bool& is_done, u32 barrier, u32 parity) {
    block::wait_while(Barrier::at(barrier).phase, parity);
    is_done = true;
}

inline void cp_async_bulk_shared_cluster_global_mbarrier_complete_tx_bytes(u32 destination, u64 source, u32 bytes,
                                                                           u32 barrier) {
    __builtin_memcpy(block::shared_at(destination, bytes, 16), (const u8*)source, bytes);
    Barrier::at(barrier).count(0, bytes);
}

}  // namespace ptx
