// Writes the features of images' tokens over their rows of `x`, or adds them to those. Other rows stay as they are.
//
// Grid: x runs over rows, and y over columns, a thread for each.

#include "common/batch.cuh"
#include "common/pdl.cuh"

KERNEL(THREADS, 1) {
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    const bool exists = blockIdx.x < count_of(args.batch, COUNT_OF_TOKENS) && column < args.width;
    const u32 features = exists ? row_at(args.batch, blockIdx.x).image_features : 0;
    pdl_wait_and_trigger(args.batch);
    if (features == 0) {
        return;
    }
    const float feature = __uint_as_float(args.batch.words[features + args.start + column]);
    float& x = args.x[(u64)blockIdx.x * args.width + column];
    x = args.start == 0 ? feature : x + feature;
}
