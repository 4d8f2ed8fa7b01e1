// Normalises rows and takes them to the basis in which a matrix is stored: a permutation with sign flips, and then the
// Walsh-Hadamard transform of each BLOCK_LEN columns. With `restores`, it takes an embedding's rows the other way.
//
// Grid: x runs over the rows of the result, and y over their runs of RUN_COLS columns.
// Order: a thread sums its columns in turn, then the lanes are added, and then the warps. The butterflies' distance
// grows from 1.
// Constants: BLOCK_LEN, and RUN_COLS, which is a multiple of it.

#include "common/batch.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"

constexpr u32 NEGATED = 1u << 31;
constexpr int THREAD_COLS = RUN_COLS / THREADS;

INLINE float flip_sign(float x, u32 source) {
    return source & NEGATED ? -x : x;
}

KERNEL(THREADS, 1) {
    const u32 row = blockIdx.x;
    const u32 first_column = blockIdx.y * RUN_COLS;
    const bool is_idle = row >= count_of(args.batch, args.count_index) * args.choices;
    pdl_wait_and_trigger(args.batch);
    if (is_idle) {
        return;
    }

    const float* x = args.x + (u64)(row / args.copies) * args.width;
    const u32 expert = args.route ? (u32)args.route[row / args.choices * args.choices + row] : 0;
    const u32* sources = args.sources + (u64)expert * args.width;
    float mean = 0;
    float inverse_rms = 1;
    if (args.norm.kind == LAYER) {
        for (u32 i = threadIdx.x; i < args.width; i += THREADS) {
            mean += x[i];
        }
        mean = block_reduce_sum<THREADS>(mean, (float*)shared) / args.width;
    }
    if (args.norm.kind != NO_NORM) {
        float sum_of_squares = 0;
        UNROLL_BY(8)
        for (u32 i = threadIdx.x; i < args.width; i += THREADS) {
            sum_of_squares = fmaf(x[i] - mean, x[i] - mean, sum_of_squares);
        }
        sum_of_squares = block_reduce_sum<THREADS>(sum_of_squares, (float*)shared + 32);
        inverse_rms = rsqrtf(sum_of_squares / args.width + args.norm.epsilon);
    }

    float* run = (float*)shared + 64;
    UNROLL
    for (int i = 0; i < THREAD_COLS; i++) {
        const u32 place = i * THREADS + threadIdx.x;
        const u32 column = min(first_column + place, args.width - 1);
        const u32 source = args.restores ? column : sources[column];
        const u32 input = source & ~NEGATED;
        float value = x[input];
        if (args.norm.kind != NO_NORM) {
            const float bias = args.norm.bias ? args.norm.bias[input] : 0;
            value = fmaf((value - mean) * inverse_rms, args.norm.weight[input], bias);
        }
        run[place] = flip_sign(value, source);
    }
    UNROLL
    for (u32 distance = 1; distance < BLOCK_LEN; distance *= 2) {
        __syncthreads();
        UNROLL
        for (int i = 0; i < THREAD_COLS / 2; i++) {
            const u32 pair = i * THREADS + threadIdx.x;
            const u32 place = pair / distance * distance + pair;
            const float first = run[place];
            const float second = run[place + distance];
            run[place] = first + second;
            run[place + distance] = first - second;
        }
    }
    __syncthreads();

    UNROLL
    for (int i = 0; i < THREAD_COLS; i++) {
        const u32 place = i * THREADS + threadIdx.x;
        const u32 column = first_column + place;
        if (column < args.width) {
            const u32 target = args.restores ? sources[column] : column;
            args.out[(u64)row * args.width + (target & ~NEGATED)] = flip_sign(run[place] * args.scale, target);
        }
    }
}
