// The arithmetic of f16 and of the tensor cores. `tensor_cores.cpp` has it, so that it is optimised only once.

#pragma once
#include "block.h"
#pragma GCC visibility push(default)

namespace tensor_cores {

float widen(u16 half);
u16 narrow(double number);

// What the words of an `mma`'s operands hold.
enum class Elements { F16, TF32, U8_S8, BITS };

// Adds this lane's share of a · b to `sums`, which are floats or integers as the elements are. The lane has so many
// `rows`, and for each of them a word of `a` for each of the `b_words`.
void multiply(Elements elements, void* sums, int rows, const u32* a, const u32* b, int b_words);

// Likewise for one warp's 16 rows of a `wgmma`, whose `b` has so many `columns` and lies in shared memory.
void multiply_shared(float* const* sums, int columns, const u32* a, u64 descriptor, bool is_transposed);

// Loads this lane's four words of an `a` that lies in shared memory.
void load_shared(u32* a, u64 descriptor, bool is_transposed);

}  // namespace tensor_cores

#pragma GCC visibility pop
