// Many rows of activations as the right operand of `gemm.wgsl`.
//
// A row takes a slot, which is a factor for its results and its output row, or NONE. The f16 numbers lie in whole
// cooperative matrices, slot by slot. Within a chunk the columns are reordered, so that the lanes that decode weights
// write side by side.

fn reordered(column: u32) -> u32 { return column / 128u * 128u + column % 32u / 4u * 16u + column % 128u / 32u * 4u + column % 4u; }

// In f16 numbers; `place` is a reordered column.
fn operand_index(width: u32, slot: u32, place: u32) -> u32 {
    return slot / SIDE * SIDE * blocks_of(width, 128u) * 128u + (place / SIDE * SIDE + slot % SIDE) * SIDE + place % SIDE;
}
