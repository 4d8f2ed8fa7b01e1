// GEMV: matrices times one row of activations, or a few. One launch runs all the fused projections of an input, which
// are its parts, with the norm before them and `activation(y + bias) · times + plus` after. A part may be a pair of
// matrices, as in SwiGLU, whose second result takes the place of `times`.
//
// A decode step is a chain of these kernels, and for small matrices their instructions cost more than their bytes. So
// each part's shape is a compile-time constant. `weights.cuh` has the layout of the weights.
//
// Grid: x runs over the parts' blocks, among which each part's tiles are dealt evenly. y runs over the token's experts
// or over the K_SLICES. A block's chunks, tile after tile, are split among its warps in equal runs; in a pair, half of
// the warps take each matrix. `gemv_shape.cuh` computes that division.
//
// Order: a lane sums its groups of a tile in turn, then the lanes of a row are added, and then the warps in turn.
//
// Modes:
//   TOKENS         the rows of activations
//   DEQUANTIZE     The weights are dequantised to f16 as in `gemm.cu`, and each token takes a column of the `mma`.
//                  Otherwise there is one token, and integer codes take the path of `integer_dot.cuh`.
//   DETERMINISTIC  One token gets the same bits as from `gemm.cu`. A tile is cut into SEGMENTS, each of which is one
//                  warp's chain of `mma`s, and they are added in turn.
//   ROUTED         This is a MoE layer, so the router's result chooses the matrices.
//   K_SLICES       Split-K across launches: each slice of the columns gives a row of results of its own.
//   INPUT_SLICES   The input is the sum of so many rows, which a launch with K_SLICES left.
//   TWO_INPUTS     The matrices of a pair have different inputs, as in the second matmul of a low-rank codec.
//   NORM           the kind of norm: see `input_row.cuh`
//   HADAMARD_LEN   On the integer path, the normalised input goes through `hadamard.cuh`, unless this is 0.
//   ACTIVATIONS    a bit for each kind of activation among the parts
//   HAS_TIMES, HAS_PLUS, HAS_LORA  whether any part has `times`, `plus` or LoRA addends
//   CONV_TAPS      The first part's result also goes through `fused_conv.cuh`, unless this is 0.
//
// FOR_EACH_SHAPE lists the parts' shapes, and FOR_EACH_LAYOUT the layouts of their matrices.

#include "common/batch.cuh"
#include "common/pdl.cuh"
#include "matmul/fused_conv.cuh"
#include "matmul/gemv_shape.cuh"
#include "matmul/hadamard.cuh"

// The f16 path: dequantises a chunk, and adds its eight `mma` steps to `sums`. Quad g supplies the activations of token
// g, whose results are column g.
template <class L>
INLINE void accumulate_f16(float (&sums)[4], const WeightFragment<L>& weights, const float2 (&headers)[2],
                           const u8* activations) {
    UNROLL
    for (int i = 0; i < 4; i++) {
        const uint4 b = TOKENS == 1 || threadIdx.x % 32 < 4 * TOKENS ? ((const uint4*)activations)[4 * i] : uint4{};
        u32 a[4];
        weights.dequantize(a, 2 * i, headers);
        mma_f16(sums, a, b.x, b.y);
        weights.dequantize(a, 2 * i + 1, headers);
        mma_f16(sums, a, b.z, b.w);
    }
}

// All that one block does. `S` is the part's `GemvShape`, and `block` counts among the part's blocks.
template <class S>
INLINE void gemv_block(const Args& args, const Part& part, u32 block, const u64 (&handles)[2]) {
    using L = typename S::Layout;
    using Dot = IntegerDot<L>;
#include "matmul/gemv_prologue.inc"

#include "matmul/gemv_main_loop.inc"

#include "matmul/gemv_epilogue.inc"
}

// Finds a part's matrices, and runs the code for their layout. CHUNK_BYTES is that of the part's widest layout, which
// rules out most of the kernel's layouts at compile time. Only a MoE layer's experts can have narrower ones.
template <u32 ROWS, u32 COLS, u32 PAIRED, u32 BLOCKS, u32 CHUNK_BYTES>
INLINE void gemv_part(const Args& args, const Part& part, u32 block) {
    u64 handles[2] = {part.matrices[0], part.matrices[PAIRED]};
    if (ROUTED) {
        pdl_wait(args.batch);
        const u32 expert = args.route[blockIdx.y];
        UNROLL
        for (int side = 0; side <= PAIRED; side++) {
            handles[side] = ((const u64*)handles[side])[expert];
        }
    }
#define RUN_IF_LAYOUT(index, L) \
    if constexpr (Matrix<L>::CHUNK_BYTES == CHUNK_BYTES || (ROUTED && Matrix<L>::CHUNK_BYTES < CHUNK_BYTES)) { \
        if ((handles[0] & LAYOUT_INDEX_MASK) == index) { \
            return gemv_block<GemvShape<L, ROWS, COLS, PAIRED, BLOCKS>>(args, part, block, handles); \
        } \
    }
    FOR_EACH_LAYOUT(RUN_IF_LAYOUT)
}

KERNEL(THREADS, BLOCKS_PER_SM) {
    // Neighbouring parts of one shape share their code. Each of them has so many `blocks`.
#define RUN_IF_SHAPE(first_part, part_count, first_block, blocks, rows, cols, paired, chunk_bytes) \
    if (const u32 block = blockIdx.x - first_block; block < part_count * blocks) { \
        const Part& part = args.parts[first_part + block / blocks % part_count]; \
        return gemv_part<rows, cols, paired, blocks, chunk_bytes>(args, part, block % blocks); \
    }
    FOR_EACH_SHAPE(RUN_IF_SHAPE)
}
