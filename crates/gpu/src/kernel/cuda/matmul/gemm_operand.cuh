// The layout of the activations that `prepare.cu` writes and `gemm.cu` reads.
//
// Each row takes a slot. In a dense layer its slot is its index, and in a MoE layer `sort.cu` groups the slots by
// expert. The f16 numbers lie as [half of a chunk][slot][128 bytes], in the order in which the `mma` steps of
// `dequantize.cuh` take them. The eight 16-byte pieces are XORed with the slot: the 128-byte swizzle that `wgmma`
// expects, which also spares `ldmatrix` any bank conflicts.

#include "common/prelude.cuh"

struct __align__(8) Slot {
    // Multiplies the row's results.
    float factor;
    // The output row, or NONE if the slot is empty.
    u32 row;
};

// The offset in bytes of one number.
INLINE u64 operand_offset(u32 slot_count, u32 slot, u32 column) {
    const u32 piece = column % 32 / 2;
    const u64 line = (u64)(column / 128 * 2 + piece / 8) * slot_count + slot;
    return line * 128 + (piece % 8 ^ slot % 8) * 16 + column % 128 / 32 * 4 + column % 2 * 2;
}
