// Reads the batch metadata: the counts, rows and spans of the step. A span is consecutive tokens of one sequence.
//
// A list of dispatches is replayed for any step that fits its bucket, so a grid may be larger than the step. Each
// kernel reads the true counts from here.

#include "common/prelude.wgsl"

// `index` is one of the COUNT_OF_ constants.
fn count_of(index: u32) -> u32 {
    return word(args.batch.words, index);
}

fn row_at(index: u32) -> Row {
    return load_row(args.batch.words, HEADER_WORDS + ROW_WORDS * index);
}

fn span_at(index: u32) -> Span {
    return load_span(args.batch.spans + vec2(4u * SPAN_WORDS * index, 0u), 0u);
}

// The same for a whole block, whose barriers may then depend on the span's rows and position.
fn uniform_span_at(thread: u32, index: u32) -> Span {
    var span = span_at(index);
    span.first_row = as_uniform(thread, span.first_row);
    span.row_count = as_uniform(thread, span.row_count);
    span.position = as_uniform(thread, span.position);
    return span;
}

// The slot that gets a copy of the recurrent state after this row of the span, so that draft tokens can be rolled back.
fn saved_state(span: Span, row: u32) -> u32 {
    return word(args.batch.words, span.saved_states + 2u * row);
}

// Finds the span that a block works on, by binary search. Each row has `items_per_row` items, and each span is cut into
// blocks of `block_items`, with one spare block for its remainder. Returns the span's index in x, and in y the block's
// first item within the span, which may lie past the span's end.
fn find_span(block: u32, items_per_row: u32, block_items: u32) -> vec2<u32> {
    var low = 0u;
    var high = count_of(COUNT_OF_SPANS);
    while high - low > 1u {
        let middle = (low + high) / 2u;
        if span_at(middle).first_row * items_per_row / block_items + middle <= block {
            low = middle;
        } else {
            high = middle;
        }
    }
    let first_block = span_at(low).first_row * items_per_row / block_items + low;
    return vec2(low, (block - first_block) * block_items);
}
