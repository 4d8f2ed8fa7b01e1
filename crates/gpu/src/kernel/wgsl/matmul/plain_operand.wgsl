// The layouts of the activations that `prepare_plain.wgsl` writes for the GEMMs without cooperative matrices.
//
// Slots are as in `gemm_operand.wgsl`, but have no factor. Each is padded with zeros to whole chunks. A group is 32
// columns, and indices count vectors of 16 bytes. There are two formats:
// - Floats are f32, as [slot][chunk][vector of a group][group].
// - Integers have 15 bits and a scale for each group, as [slot][chunk][GROUP_VECTORS][group]. The vectors are those of
//   an `IntegerInputs`, in its order.
// Either way, the four lanes of a quad load neighbouring vectors.

#include "common/prelude.wgsl"

const GROUP_VECTORS = 5u;
// What a group's greatest magnitude is scaled to. With levels of up to 8, a group's dot product then stays under 2^22.
const OPERAND_TOP = 16256.0;

// A group of activations. Each is `scale · (256 · high + low)`, where both bytes are signed.
struct IntegerInputs {
    // The bytes of the first 16 columns, and then those of the last 16.
    high_0: vec4<u32>,
    low_0: vec4<u32>,
    high_1: vec4<u32>,
    low_1: vec4<u32>,
    // x is the scale. y, z and w are the sums of the first 16 activations, of the last 16, and of all.
    stats: vec4<f32>,
}

// The index of the floats from `column` on, which must be a multiple of 4.
fn floats_index(slot: u32, column: u32) -> u32 {
    return (slot * div_ceil(args.width, 128u) + column / 128u) * 32u + column % 32u / 4u * 4u + column % 128u / 32u;
}

// The index of one of a group's vectors of integers.
fn integers_index(slot: u32, group: u32, vector: u32) -> u32 {
    return ((slot * div_ceil(args.width, 128u) + group / 4u) * GROUP_VECTORS + vector) * 4u + group % 4u;
}
