// Reads the batch metadata: the counts, rows and spans of the step. A span is consecutive tokens of one sequence.
//
// A CUDA graph is replayed for any step that fits its bucket, so a grid may be larger than the step. Each kernel reads
// the true counts from here.

#include "common/prelude.cuh"

// `index` is one of the COUNT_OF_ constants.
INLINE u32 count_of(const Batch& batch, u32 index) {
    return batch.words[index];
}

INLINE Row row_at(const Batch& batch, u32 index) {
    return ((const Row*)(batch.words + HEADER_WORDS))[index];
}

// The slot that gets a copy of the recurrent state after this row of the span, so that draft tokens can be rolled back.
INLINE u8* saved_state(const Batch& batch, const Span& span, u32 row) {
    return ((u8* const*)(batch.words + span.saved_states))[row];
}

// Finds the span that a block works on, by binary search. Each row has `items_per_row` items, and each span is cut into
// blocks of `block_items`, with one spare block for its remainder. Sets `first_item` to the block's first item within
// the span, which may lie past the span's end.
INLINE Span find_span(const Batch& batch, u32 block, u32 items_per_row, u32 block_items, u32& first_item) {
    u32 low = 0;
    u32 high = batch.words[COUNT_OF_SPANS];
    while (high - low > 1) {
        const u32 middle = (low + high) / 2;
        if (batch.spans[middle].first_row * items_per_row / block_items + middle <= block) {
            low = middle;
        } else {
            high = middle;
        }
    }
    first_item = (block - (batch.spans[low].first_row * items_per_row / block_items + low)) * block_items;
    return batch.spans[low];
}
