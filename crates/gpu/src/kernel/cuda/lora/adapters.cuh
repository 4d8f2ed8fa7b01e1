// What `shrink.cu` and `expand.cu` share: how a row finds its own LoRA adapter of a matrix. The rows of one step can
// have different adapters. In both kernels, the grid's z runs over the sides, which are the matrices of fused
// projections.
//
// A skill's adapters are one run of 16-byte units. It begins with an entry for each matrix of the model, whose four
// words are the offsets of `down` and `up`, the rank and the factor. `down` (LoRA's A) is [rank][columns, padded to a
// multiple of 8], and `up` (LoRA's B) is [rank / 8][rows][8]. Both are f16.

#include "common/batch.cuh"

struct Adapter {
    const uint4* down;
    const uint4* up;
    // A multiple of 8, which is 0 if the row has no adapter.
    u32 rank;
    float factor;
};

// In a MoE layer, each token has a row for each of its experts.
INLINE u32 total_rows(const Args& args) {
    return count_of(args.batch, args.count_index) * args.choices;
}

// Where `down · x` lies for a row and this block's side.
INLINE float* shrunk_row(const Args& args, u32 row) {
    return args.middle + ((u64)row * gridDim.z + blockIdx.z) * args.rank;
}

INLINE Adapter adapter_of(const Args& args, u32 row) {
    const u32 token = row / args.choices;
    const Span* spans = args.batch.spans;
    const u32 batch_row = args.count_index != COUNT_OF_TOKENS ? args.batch.outputs[token] : token;
    const uint4* adapters = spans[row_at(args.batch, batch_row).span].adapters;
    if (!adapters) {
        return {};
    }
    const u32 first_entry = args.sides[blockIdx.z].entry;
    const u32 expert = args.route ? (u32)args.route[row + token * args.choices] : 0;
    const uint4 entry = adapters[first_entry + expert];
    return {adapters + entry.x, adapters + entry.y, entry.z, __uint_as_float(entry.w)};
}
