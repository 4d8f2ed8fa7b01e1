// The layout of the activations that `prepare.wgsl` writes and `gemm.wgsl` reads.
//
// Each row takes a slot. In a dense layer its slot is its index, and in a MoE layer `sort.wgsl` groups the slots by
// expert. `args.slots` has two words for each: a factor for its results, and its output row, or NONE if it is empty.
//
// The f16 numbers lie in whole cooperative matrices, of MMA_SIDE slots by MMA_SIDE columns, each of them slot by slot.
// Within a chunk the columns are permuted, so that the lanes that dequantise the weights write side by side.

#include "common/prelude.wgsl"

// Turns a chunk's [group of 32][vector of the group][4] into [vector of the group][group][4].
fn permuted_column(column: u32) -> u32 {
    return column / 128u * 128u + column % 32u / 4u * 16u + column % 128u / 32u * 4u + column % 4u;
}

// The index of one f16 number. `column` must already be permuted.
fn operand_index(width: u32, slot: u32, column: u32) -> u32 {
    let slots_start = slot / MMA_SIDE * MMA_SIDE * div_ceil(width, 128u) * 128u;
    return slots_start + (column / MMA_SIDE * MMA_SIDE + slot % MMA_SIDE) * MMA_SIDE + column % MMA_SIDE;
}
