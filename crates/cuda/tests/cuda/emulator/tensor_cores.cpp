// The layouts of fragments are those of the PTX manual, and the same for all shapes. Lane 4g + t holds
// - of the sums, columns 2t and 2t + 1 of row g, and then those of row g + 8;
// - of `a`, word t of each 4 words of row g and of row g + 8, in turn;
// - of `b`, word t of each 4 words of column g.
// A real tensor core adds in another order, and truncates where this rounds.

#include "tensor_cores.h"

namespace tensor_cores {
namespace {

// Without F16C, a conversion takes several times as long as a look-up.
struct Halves {
    float values[1 << 16];

    Halves() {
        for (u32 bits = 0; bits < 1 << 16; bits++) {
            values[bits] = __builtin_bit_cast(_Float16, (u16)bits);
        }
    }
} const HALVES;

float dot_f16(u32 a, u32 b) {
    return HALVES.values[a & 0xFFFF] * HALVES.values[b & 0xFFFF] + HALVES.values[a >> 16] * HALVES.values[b >> 16];
}

float dot_tf32(u32 a, u32 b) {
    return __builtin_bit_cast(float, a & 0xFFFFE000) * __builtin_bit_cast(float, b & 0xFFFFE000);
}

int dot_u8_s8(u32 a, u32 b) {
    int sum = 0;
    for (int shift = 0; shift < 32; shift += 8) {
        sum += (u8)(a >> shift) * (signed char)(b >> shift);
    }
    return sum;
}

int dot_bits(u32 a, u32 b) {
    return __builtin_popcount(a & b);
}

// The lanes give their words of `a` first, and those of `b` from this index on.
constexpr int B_START = 4;

// Adds the products of one of this lane's rows and a column, whose words come from `column_word(index)`.
template <auto DOT, class Sum, class F>
void add_products(Sum& sum, const block::LaneWords* lanes, int row, int rows, int words, F column_word) {
    const u32 g = threadIdx.x % 32 / 4;
    for (int word = 0; word < words; word++) {
        sum += DOT(lanes[4 * g + word % 4][word / 4 * rows + row], column_word(word));
    }
}

template <auto DOT, class Sum>
void multiply_as(Sum* sums, const block::LaneWords* lanes, int rows, int b_words) {
    for (int i = 0; i < 2 * rows; i++) {
        const u32 column = threadIdx.x % 4 * 2 + i % 2;
        auto column_word = [&](int word) { return lanes[4 * column + word % 4][B_START + word / 4]; };
        add_products<DOT>(sums[i], lanes, i / 2, rows, 4 * b_words, column_word);
    }
}

// Loads the 16 numbers of a row of a `wgmma`'s `a`, or of a column of its `b`.
void load_line(u32 (&words)[8], u64 descriptor, bool is_transposed, u32 line) {
    const u32 swizzle_mode = descriptor >> 62;
    if (swizzle_mode > 1 || (swizzle_mode == 1 && is_transposed)) {
        block::fail("this layout of an operand of wgmma is not emulated");
    }
    const u32 start = 16 * (descriptor & 0x3FFF) + line / 8 * 16 * (descriptor >> 32 & 0x3FFF);
    const u32 leading_offset = 16 * (descriptor >> 16 & 0x3FFF);
    for (u32 half = 0; half < 2; half++) {
        u16* numbers = (u16*)words + 8 * half;
        if (swizzle_mode == 1) {
            const u32 address = start + line % 8 * 128 + 16 * half;
            __builtin_memcpy(numbers, block::shared_at(address ^ (address >> 3 & 0x70), 16, 16), 16);
            continue;
        }
        const u16* matrix = (const u16*)block::shared_at(start + half * leading_offset, 128, 16);
        for (u32 i = 0; i < 8; i++) {
            numbers[i] = is_transposed ? matrix[8 * i + line % 8] : matrix[line % 8 * 8 + i];
        }
    }
}

}  // namespace

float widen(u16 half) {
    return HALVES.values[half];
}

u16 narrow(double number) {
    return __builtin_bit_cast(u16, (_Float16)number);
}

void multiply(Elements elements, void* sums, int rows, const u32* a, const u32* b, int b_words) {
    block::LaneWords words = {};
    __builtin_memcpy(words, a, sizeof(u32) * rows * b_words);
    __builtin_memcpy(words + B_START, b, sizeof(u32) * b_words);
    const block::LaneWords* lanes = block::gather(words, B_START + b_words);
    switch (elements) {
    case Elements::F16:
        return multiply_as<dot_f16>((float*)sums, lanes, rows, b_words);
    case Elements::TF32:
        return multiply_as<dot_tf32>((float*)sums, lanes, rows, b_words);
    case Elements::U8_S8:
        return multiply_as<dot_u8_s8>((int*)sums, lanes, rows, b_words);
    case Elements::BITS:
        return multiply_as<dot_bits>((int*)sums, lanes, rows, b_words);
    }
}

void multiply_shared(float* const* sums, int columns, const u32* a, u64 descriptor, bool is_transposed) {
    const block::LaneWords* lanes = block::gather(a, 4);
    for (int i = 0; i < columns / 4; i++) {
        u32 words[8];
        load_line(words, descriptor, is_transposed, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
        for (int row = 0; row < 2; row++) {
            add_products<dot_f16>(*sums[i / 2 * 4 + 2 * row + i % 2], lanes, row, 2, 8,
                                  [&](int word) { return words[word]; });
        }
    }
}

void load_shared(u32* a, u64 descriptor, bool is_transposed) {
    for (int row = 0; row < 2; row++) {
        u32 words[8];
        load_line(words, descriptor, is_transposed, threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * row);
        a[row] = words[threadIdx.x % 4];
        a[2 + row] = words[4 + threadIdx.x % 4];
    }
}

}  // namespace tensor_cores
