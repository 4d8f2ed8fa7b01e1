// Computes the RoPE cos and sin of each rotated pair at each row's position. All layers with the same RoPE share them.
//
// Grid: a block for each row.

#include "common/batch.cuh"
#include "common/pdl.cuh"

KERNEL(THREADS, 1) {
    pdl_wait_and_trigger(args.batch);
    if (blockIdx.x >= count_of(args.batch, COUNT_OF_TOKENS)) {
        return;
    }
    const Row row = row_at(args.batch, blockIdx.x);
    auto coordinate = [&](u32 axis) {
        return row.rope_positions != 0 ? args.batch.words[row.rope_positions + 3 * args.table_index + axis]
                                       : max(row.position, args.lag) - args.lag;
    };
    float magnitude = args.magnitude;
    if (args.temperature_period != 0) {
        magnitude *= 1 + args.temperature_beta * log1pf(float(coordinate(0) / args.temperature_period));
    }
    for (u32 pair = threadIdx.x; pair < args.pairs; pair += THREADS) {
        float sine;
        float cosine;
        const u32 position = coordinate(row.rope_positions != 0 && args.axes ? args.axes[pair] : 0);
        sincosf(position * args.frequencies[pair], &sine, &cosine);
        args.cos_sin[blockIdx.x * args.pairs + pair] = {cosine * magnitude, sine * magnitude};
    }
}
