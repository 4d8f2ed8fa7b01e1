// The layout of the activations that `prepare.wgsl` writes and the GEMMs on cooperative matrices read.
//
// Each row takes a slot. In a dense layer its slot is its index, and in a MoE layer `sort.wgsl` groups the slots by
// expert. `args.slots` has two words for each: a factor for its results, and its output row, or NONE if it is empty.
//
// The f16 numbers lie in pieces of PIECE_SLOTS slots by MMA_SIDE columns, each of them slot by slot. MMA_SIDE is the
// side of a cooperative matrix. Within a chunk the columns are permuted, to suit the lanes that dequantise the weights.

#include "common/prelude.wgsl"

// The place, among a chunk's vectors of four columns, of vector `j` of a group of 32 columns. Each half of the chunk
// has the same half of every group. With the padding of a row in shared memory, no two of 16 lanes write to one bank.
fn permuted_vector(group: u32, j: u32) -> u32 {
    return j / 4u * 16u + group / 2u * 8u + j % 4u * 2u + group % 2u;
}

// A vector has its columns in the order 0, 2, 1, 3.
fn permuted_column(column: u32) -> u32 {
    let vector = permuted_vector(column % 128u / 32u, column % 32u / 4u);
    return column / 128u * 128u + 4u * vector + column % 2u * 2u + column % 4u / 2u;
}

// The index of one f16 number. `column` must already be permuted.
fn operand_index(width: u32, slot: u32, column: u32) -> u32 {
    let slots_start = slot / PIECE_SLOTS * PIECE_SLOTS * div_ceil(width, 128u) * 128u;
    return slots_start + (column / MMA_SIDE * PIECE_SLOTS + slot % PIECE_SLOTS) * MMA_SIDE + column % MMA_SIDE;
}
