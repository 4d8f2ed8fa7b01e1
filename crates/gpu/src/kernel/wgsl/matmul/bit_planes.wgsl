// Loads the bit planes of rows that differ in width, and turns them into ordinary 8-bit codes. `bit_planes.rs`
// describes the bytes. A fragment has the 8 planes of each of its rows, with zeros for those that the row lacks.

#include "matmul/weights.wgsl"

// Where a chunk begins, which the headers of its tile say.
fn placed_chunk_offset(matrix: Matrix, tile: u32, chunk: u32) -> u32 {
    let tile_place = matrix_word(matrix, 16u * tile, 3u);
    return chunk_offset(matrix, 0u, 0u) + (tile_place >> 8u) * matrix.chunks + (tile_place & 255u) * chunk;
}

// Loads a word of a row's entry at `place` in a chunk, or 0 if that says that there is none.
fn load_extra_plane(matrix: Matrix, offset: u32, place: u32, index: u32) -> u32 {
    if place == 0u {
        return 0u;
    }
    return matrix_word(matrix, offset + place, index);
}

// Loads a lane's planes from a tile's chunk at `offset`.
fn load_planes(fragment: FragmentPointer, matrix: Matrix, tile: u32, offset: u32, lane: u32) {
    #for half 2
        let places_$half = matrix_word(matrix, 16u * tile + 8u * $half + lane / 4u, 1u);
        #for i 3
        {
            const WORD = 3u * $half + $i;
            let place = extractBits(places_$half, 8u * $i, 8u);
            let common_plane = matrix_word(matrix, offset + 16u * (WORD / 2u), 2u * lane + WORD % 2u);
            (*fragment).words[8 * $half + 5 + $i] = common_plane;
            (*fragment).words[8 * $half + 4 - $i] = load_extra_plane(matrix, offset, place, lane % 4u);
        }
        #end
        #for i 2
            let low_plane_$half_$i = load_extra_plane(matrix, offset, places_$half >> 24u, lane % 4u * 2u + $i);
            (*fragment).words[8 * $half + $i] = low_plane_$half_$i;
        #end
    #end
}

// One step of a transposition of bits, between two words that are `distance` apart. `mask` has the bits whose index
// lacks that distance. Returns the new value of the word that leads to word `j`.
fn interleave(low: u32, high: u32, distance: u32, mask: u32, j: u32) -> u32 {
    let is_high = (j & distance) != 0u;
    return (select(low, low >> distance, is_high) & mask) | (select(high << distance, high, is_high) & ~mask);
}

// Returns the codes of the lane's columns 4j to 4j + 3. The compiler shares the steps among all j.
fn four_plane_codes(fragment: FragmentPointer, half: u32, j: u32) -> u32 {
    #for i 4
        let low_$i = (*fragment).words[8u * half + 2u * $i];
        let two_bits_$i = interleave(low_$i, (*fragment).words[8u * half + 2u * $i + 1u], 1u, 0x55555555u, j);
    #end
    let low_nibbles = interleave(two_bits_0, two_bits_1, 2u, 0x33333333u, j);
    let high_nibbles = interleave(two_bits_2, two_bits_3, 2u, 0x33333333u, j);
    return interleave(low_nibbles, high_nibbles, 4u, 0x0F0F0F0Fu, j);
}
