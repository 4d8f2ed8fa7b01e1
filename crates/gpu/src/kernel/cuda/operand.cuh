// Many rows of activations as the right operand of `gemm.cu`.
//
// A row takes a slot. The f16 numbers lie as [half chunk of 64][slot][128 bytes], in the order in which the products of
// `weights.cuh` take them, and with the 16-byte pieces swizzled by the slot as the tensor cores read them.

// `row` is the output row, or NONE in an empty slot. `factor` multiplies its results.
struct __align__(8) Slot { float factor; u32 row; };

INLINE u64 operand_offset(u32 slots, u32 slot, u32 column) {
    const u32 piece = column % 32 / 2;
    return ((u64)(column / 128 * 2 + piece / 8) * slots + slot) * 128 + (piece % 8 ^ slot % 8) * 16 + column % 128 / 32 * 4 + column % 2 * 2;
}
