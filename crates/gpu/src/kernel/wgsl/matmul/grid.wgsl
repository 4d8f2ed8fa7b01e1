// Decodes every grid, or vector codebook, to the levels of ordinary codes. `grid_layout.rs` describes a lane's bits,
// and `pack/grid.rs` the table, which lies in the matrix and is read through the cache.
//
// Constants, beside those of `weights.wgsl`:
//   ROW_BITS        the bits that a lane has for each of its rows: signs, then indices, and then sub-scales
//   SIGN_BITS       0; 1 or 4 if all 32 weights or each 8 share a sign; 28 or 32 if each weight has one
//   ENTRY_WEIGHTS   the weights that an index stands for: 8 or 4
//   INDEX_BITS      the bits of an index
//   SUB_SCALE_BITS  those of a sub-scale
//   SIGNS_SHIFT     whether the table has a field of 2 bits for each weight, whose level plus 128 is
//                   `FIRST_CODE + field · FIELD_STEP − sign · SIGN_SHIFT`. Otherwise it has levels, which signs negate.

#include "matmul/weights.wgsl"

const EACH_BYTE = 0x01010101u;

// Returns `count` bits of one of the lane's rows, from bit `first` on. All are constants once this is inlined.
fn grid_bits(fragment: FragmentPointer, half: u32, first: u32, count: u32) -> u32 {
    let start = half * ROW_BITS + first;
    let low = (*fragment).words[min(start / 32u, FRAGMENT_WORDS - 1u)] >> (start % 32u);
    let high = (*fragment).words[min(start / 32u + 1u, FRAGMENT_WORDS - 1u)] << ((32u - start % 32u) % 32u);
    return select(low, low | high, start % 32u + count > 32u) & (0xFFFFFFFFu >> ((32u - count) % 32u));
}

fn grid_sub_scale(fragment: FragmentPointer, half: u32, index: u32) -> u32 {
    const FIRST = SIGN_BITS + 32u / ENTRY_WEIGHTS * INDEX_BITS;
    return grid_bits(fragment, half, FIRST + index * SUB_SCALE_BITS, SUB_SCALE_BITS);
}

// Returns a bit in each byte, with the signs of the lane's columns 4j to 4j + 3.
fn four_grid_signs(fragment: FragmentPointer, half: u32, j: u32) -> u32 {
    #if SIGNS_SHIFT
        return grid_bits(fragment, half, j * SIGN_BITS / 8u, 1u) * EACH_BYTE;
    #else
        var signs = grid_bits(fragment, half, 0u, SIGN_BITS);
        if SIGN_BITS == 28u {
            // The top nibble becomes the parity of the seven others.
            var parity = signs ^ (signs << 16u);
            parity ^= parity << 8u;
            parity ^= parity << 4u;
            signs |= parity & 0xF0000000u;
        }
        return select((signs >> (j / 2u + j % 2u * 4u)) & EACH_BYTE, 0u, SIGN_BITS == 0u);
    #end
}

// Returns the levels of the same columns, as signed bytes.
fn four_grid_levels(fragment: FragmentPointer, half: u32, j: u32) -> u32 {
    const ENTRY_FOURS = ENTRY_WEIGHTS / 4u;
    let index = grid_bits(fragment, half, SIGN_BITS + j / ENTRY_FOURS * INDEX_BITS, INDEX_BITS);
    // This counts the table's weights in fours.
    let four = index * ENTRY_FOURS + j % ENTRY_FOURS;
    let signs = four_grid_signs(fragment, half, j);
    let matrix = (*fragment).matrix;
    #if SIGNS_SHIFT
        let fields = (matrix_word(matrix, grid_offset(matrix), four / 4u) >> (four % 4u * 2u)) & (3u * EACH_BYTE);
        return (FIRST_CODE * EACH_BYTE + fields * FIELD_STEP - signs * SIGN_SHIFT) ^ 0x80808080u;
    #else
        // No level that has a sign is zero, so nothing carries from one byte to the next.
        return (matrix_word(matrix, grid_offset(matrix), four) ^ (255u * signs)) + signs;
    #end
}
