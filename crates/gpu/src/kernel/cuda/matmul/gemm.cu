// GEMM: matrices of one layout times many rows of activations, on the tensor cores. One launch runs all the fused
// projections of an input, which are its parts, with `activation(y + bias) · times + plus` after. `weights.cuh` has the
// layout of the weights, and `gemm_operand.cuh` that of the activations, which `prepare.cu` has written.
//
// Grid: x runs over blocks of TOKENS slots, y over the parts' tiles, and z over the splits of split-K. A warp streams
// its tiles through a ring of its own and dequantises them in its registers. The block streams the activations through
// another ring.
//
// Order: a split is SEGMENTS runs of chunks, each summed in turn from zero. The segments are added in turn, by the one
// block that has them all or else by the last of the splits to finish. So the bits depend on the number of all
// segments, and on neither TOKENS nor the splits.
//
// Constants:
//   TOKENS        the slots of a block
//   WARP_TILES    the tiles of a warp; in a pair, they are the same tile of each matrix
//   STAGES        the chunks in each ring
//   PAIRED        whether all parts are pairs of matrices, as in SwiGLU; otherwise none is
//   KEEPS_TOTALS  The block has several segments and is the only split, so it adds them up in its registers.
//   ROUTED        This is the grouped GEMM of a MoE layer: each block of slots has an expert, from `sort.cu`.
//   SKIPS_QUARTERS
//                 An expert seldom fills its last block, so the quarters of the slots that have no rows are left out.
//   TWO_INPUTS, ACTIVATIONS, HAS_TIMES, HAS_PLUS, HAS_LORA
//                 These are as in `gemv.cu`.

#include "common/activation.cuh"
#include "common/batch.cuh"
#include "common/hopper.cuh"
#include "common/mma.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"
#include "matmul/gemm_shape.cuh"

// The part that has this block of the grid's y.
INLINE const Part& find_part(const Part (&parts)[MAX_PARTS], u32 block) {
    u32 index = 0;
    UNROLL
    for (int i = 1; i < MAX_PARTS; i++) {
        index += parts[i].first_block <= block;
    }
    return parts[index];
}

KERNEL(THREADS, BLOCKS_PER_SM) {
#include "matmul/gemm_prologue.inc"

#if SM_ARCH == 90
#include "matmul/gemm_main_loop_wgmma.inc"
#else
#include "matmul/gemm_main_loop_mma.inc"
#endif

#include "matmul/gemm_epilogue.inc"
}
