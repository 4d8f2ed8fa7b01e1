// Sparse attention. A row sees KEPT_BLOCKS blocks of BLOCK_LEN positions, which an indexer has selected, and the tail
// after its last whole block. It gathers those keys and values, and attends to them as if they were a whole sequence.

#include "common/prelude.wgsl"

// The index of the last key among those that the row at a position sees. Without SPARSE that is the position.
fn last_seen_index(position: u32) -> u32 {
    #if SPARSE
        return min((position + 1u) / BLOCK_LEN, KEPT_BLOCKS) * BLOCK_LEN + (position + 1u) % BLOCK_LEN - 1u;
    #else
        return position;
    #end
}

#if SPARSE
    // The position of the key with an index among those that a row sees. An index past the last repeats the last.
    fn seen_position(row: u32, position: u32, wanted_index: u32) -> u32 {
        let index = min(wanted_index, last_seen_index(position));
        let whole_blocks = (position + 1u) / BLOCK_LEN;
        let selected = u32(load_float(args.selection, row * KEPT_BLOCKS + min(index / BLOCK_LEN, KEPT_BLOCKS - 1u)));
        let block = select(whole_blocks, selected, index < KEPT_BLOCKS * BLOCK_LEN);
        return select(index, block * BLOCK_LEN + index % BLOCK_LEN, whole_blocks > KEPT_BLOCKS);
    }
#end
