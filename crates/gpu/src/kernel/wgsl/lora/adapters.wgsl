// What `shrink.wgsl` and `expand.wgsl` share: how a row finds its own LoRA adapter of a matrix. The rows of one step
// can have different adapters. In both kernels, the grid's z runs over the sides, which are the matrices of fused
// projections.
//
// A skill's adapters are one run of 16-byte vectors. It begins with an entry for each matrix of the model, whose four
// words are the offsets of `down` and `up`, the rank and the factor. `down` (LoRA's A) is [rank][columns, padded to a
// multiple of 8], and `up` (LoRA's B) is [rank / 8][rows][8]. Both are f16.

#include "common/batch.wgsl"

struct Adapter {
    // These are indices into `heap_vectors`.
    down: u32,
    up: u32,
    // A multiple of 8, which is 0 if the row has no adapter.
    rank: u32,
    factor: f32,
}

// In a MoE layer, each token has a row for each of its experts.
fn adapter_of(row: u32, side: u32) -> Adapter {
    let token = row / args.choices;
    var batch_row = token;
    if args.count_index == COUNT_OF_OUTPUTS {
        batch_row = word(args.batch.outputs, token);
    }
    let adapters = span_at(row_at(batch_row).span).adapters / 16u;
    if adapters == 0u {
        return Adapter();
    }
    let expert = u32(load_float_or(args.route, row + token * args.choices, 0.0));
    let entry = heap_vectors[adapters + args.sides[side].entry + expert];
    return Adapter(adapters + entry.x, adapters + entry.y, entry.z, bitcast<f32>(entry.w));
}
